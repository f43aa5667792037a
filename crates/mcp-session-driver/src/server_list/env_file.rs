//! The lines of an `envFile`. A value is text, as it is for VS Code: no shell reads it, so `$`, `\` and spaces stay.

/// Each variable's name and value, or the number of the first line that cannot be read.
pub(super) fn parse(text: &str) -> Result<Vec<(&str, String)>, usize> {
    let mut variables = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let line = line.trim();
        if !line.is_empty() && !line.starts_with('#') {
            variables.push(variable(line).ok_or(index + 1)?);
        }
    }
    Ok(variables)
}

fn variable(line: &str) -> Option<(&str, String)> {
    let line = line.strip_prefix("export ").unwrap_or(line);
    let (name, written) = line.split_once('=')?;
    let name = name.trim();
    if name.is_empty() {
        return None;
    }
    let quoted = written.trim_start();
    let value = match quoted.chars().next() {
        Some('"') => within(quoted, '"')?.replace(r"\n", "\n"),
        Some(quote @ ('\'' | '`')) => within(quoted, quote)?.to_owned(),
        _ => without_comment(written).to_owned(),
    };
    Some((name, value))
}

/// The text between the quote that starts `quoted` and the one that ends the value.
fn within(quoted: &str, quote: char) -> Option<&str> {
    let rest = quoted.strip_prefix(quote)?;
    let mut ends = rest.match_indices(quote).map(|(at, _)| at);
    let end = ends.find(|at| without_comment(&rest[at + 1..]).is_empty())?;
    Some(&rest[..end])
}

/// A `#` starts a comment only after white space, since a password may have one.
fn without_comment(text: &str) -> &str {
    let mut marks = text.match_indices('#').map(|(at, _)| at);
    let comment = marks.find(|at| text[..*at].ends_with(char::is_whitespace));
    text[..comment.unwrap_or(text.len())].trim()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_value_arrives_as_it_was_written() {
        for (line, value) in [
            ("K=ab$cd#9", "ab$cd#9"),
            (r#"K={"a":"b"}"#, r#"{"a":"b"}"#),
            (r"K=C:\Users\me", r"C:\Users\me"),
            ("export K = two words # why\r\n", "two words"),
            (r#"K="$a # b\nc" # "why""#, "$a # b\nc"),
            (r"K='it's\n'", r"it's\n"),
            ("K= # none", ""),
        ] {
            assert_eq!(parse(line), Ok(vec![("K", value.to_owned())]), "{line}");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for line in ["secret", "=secret", "K=\"open"] {
            assert_eq!(parse(&format!("# keys\n\n{line}")), Err(3));
        }
    }
}
