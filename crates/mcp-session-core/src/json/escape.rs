//! Writes text as the contents of a JSON string, with an escape for each of the [`line_breaks`] too.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64};

use super::block::{self, Block};
use super::line_breaks;
use super::strings::plain_len;

/// Appends `text` with its escapes, and with no quotes around it.
#[inline]
pub(super) fn escape(text: &str, out: &mut Vec<u8>) {
    if plain_len(text.as_bytes()) == text.len() && text.is_ascii() {
        out.extend_from_slice(text.as_bytes());
    } else {
        escape_in_blocks(text, out);
    }
}

fn escape_in_blocks(text: &str, out: &mut Vec<u8>) {
    let level = Level::new();
    // With no vector instructions, as in plain WebAssembly, blocks would only add work.
    if level.is_fallback() {
        return escape_bytewise(text, out);
    }
    dispatch!(level, simd => escape_with(simd, text, out));
}

fn escape_bytewise(text: &str, out: &mut Vec<u8>) {
    let may_need_escape =
        |byte| matches!(byte, b'"' | b'\\' | ..b' ') || line_breaks::may_start_with(byte);
    let mut rest = text;
    while let Some(at) = rest.bytes().position(may_need_escape) {
        let mut characters = rest[at..].chars();
        out.extend_from_slice(&rest.as_bytes()[..at]);
        if let Some(character) = characters.next() {
            write_character(character, out);
        }
        rest = characters.as_str();
    }
    out.extend_from_slice(rest.as_bytes());
}

#[inline(always)]
fn escape_with<S: Simd>(simd: S, text: &str, out: &mut Vec<u8>) {
    out.reserve(text.len() + text.len() / 8);
    let mut at = 0;
    while at < text.len() {
        let bytes = block::load(simd, &text.as_bytes()[at..]);
        let is_quote_or_backslash = bytes.simd_eq(b'"') | bytes.simd_eq(b'\\');
        let is_plain = !is_quote_or_backslash & bytes.simd_ge(b' ') & bytes.simd_lt(0x80);
        if is_plain.all_true() {
            out.extend_from_slice(bytes.as_array());
            at += block::LEN;
            continue;
        }
        let Some(stop) = escape_block(bytes, is_quote_or_backslash, out) else {
            at += block::LEN;
            continue;
        };
        let Some(rare) = text[at + stop..].chars().next() else {
            break;
        };
        write_character(rare, out);
        at += stop + rare.len_utf8();
    }
}

/// Writes a block up to its first rare character, or to the padding after the last byte, and says where that is.
/// It takes no branch for the common escapes, which come too irregularly to predict.
#[inline(always)]
fn escape_block<S: Simd>(
    bytes: Block<S>,
    mut is_escaped: mask8x64<S>,
    out: &mut Vec<u8>,
) -> Option<usize> {
    let all = |byte| Block::splat(bytes.simd, byte);
    let mut letters = bytes;
    for (control, letter) in [(b'\n', b'n'), (b'\r', b'r'), (b'\t', b't')] {
        let is_control = bytes.simd_eq(control);
        letters = is_control.select(all(letter), letters);
        is_escaped |= is_control;
    }
    let stops = block::find_controls(letters) | line_breaks::find_beyond_ascii(bytes);
    let written = block::before_first(stops);
    let backslashes = is_escaped.to_bitmask() & written;
    let end = out.len() + (written.count_ones() + backslashes.count_ones()) as usize;
    if stops != 0 && backslashes == 0 {
        // Where rare characters are many, they are close together, and little lies between them.
        out.extend_from_slice(bytes.as_array());
    } else {
        // Each byte gets a backslash or a NUL ahead of it, and then the NULs are left out.
        let (front, back) = is_escaped.select(all(b'\\'), all(0)).interleave(letters);
        block::append_kept(out, front, front.simd_ne(0));
        block::append_kept(out, back, back.simd_ne(0));
    }
    out.truncate(end);
    (stops != 0).then_some(stops.trailing_zeros() as usize)
}

fn write_character(character: char, out: &mut Vec<u8>) {
    match character {
        '"' | '\\' => out.extend_from_slice(&[b'\\', character as u8]),
        '\n' => out.extend_from_slice(br"\n"),
        '\r' => out.extend_from_slice(br"\r"),
        '\t' => out.extend_from_slice(br"\t"),
        '\u{8}' => out.extend_from_slice(br"\b"),
        '\u{c}' => out.extend_from_slice(br"\f"),
        _ if character < ' ' || line_breaks::BEYOND_ASCII.contains(&character) => {
            let digit = |shift: usize| b"0123456789abcdef"[character as usize >> shift & 0xf];
            out.extend_from_slice(&[b'\\', b'u', digit(12), digit(8), digit(4), digit(0)]);
        }
        _ => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The last few share their first bytes, or their last, with a line break.
    const PIECES: &[&str] = &[
        "a",
        "plain text, ",
        "\"",
        "\\",
        "\n",
        "\r",
        "\t",
        "\0",
        "\u{8}",
        "\u{c}",
        "\u{1f}",
        "\u{7f}",
        "\u{85}",
        "\u{2028}",
        "\u{2029}",
        "é",
        "©",
        "…",
        "—",
        "〨",
        "🚀",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_processor_writes_what_serde_json_does_but_for_line_breaks(
            pieces in prop::collection::vec(select(PIECES), 0..4),
            padding in 0..200_usize,
            copies in 1..40_usize,
        ) {
            let text = "x".repeat(padding) + &pieces.concat().repeat(copies);
            let quoted = serde_json::to_string(&text).unwrap();
            let theirs = &quoted[1..quoted.len() - 1];
            let expected = theirs
                .replace('\u{85}', r"\u0085")
                .replace('\u{2028}', r"\u2028")
                .replace('\u{2029}', r"\u2029");
            prop_assert_eq!(line_breaks::has_any(theirs.as_bytes()), theirs != expected);

            let mut outputs = [const { Vec::new() }; 3];
            escape(&text, &mut outputs[0]);
            dispatch!(Level::baseline(), simd => escape_with(simd, &text, &mut outputs[1]));
            escape_bytewise(&text, &mut outputs[2]);
            for output in outputs {
                prop_assert_eq!(String::from_utf8(output).unwrap(), &*expected);
            }
        }
    }
}
