//! Output for people and for pipes.

use std::fmt::Display;
use std::io::Write;

/// Writes a line to standard output. A reader that has gone, such as `head`, is no reason to fail.
pub(crate) fn print(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// A server's text, with the control characters that a terminal would obey written as escapes.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Valid JSON, in which a line break can only be white space.
pub(crate) fn on_one_line(json: &str) -> String {
    json.replace(['\r', '\n'], " ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_shown_and_not_obeyed() {
        assert_eq!(super::printable("a\x1b[2J\r\n\tb\r"), "a\\u{1b}[2J\n\tb\\r");
    }
}
