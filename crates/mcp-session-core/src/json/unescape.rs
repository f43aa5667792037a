//! Turns the contents of a JSON string into the text that they stand for.

use std::borrow::Cow;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64};

use super::block::{self, Block, Escapes};

/// Decoded bytes become text in pieces of about this length, which stay in the processor's cache.
const PIECE_BYTES: usize = 8192;

/// Each letter that can follow a backslash, and what it stands for. `"`, `\` and `/` stand for themselves.
const LETTERS: [(u8, u8); 5] = [
    (b'b', 0x08),
    (b'f', 0x0c),
    (b'n', b'\n'),
    (b'r', b'\r'),
    (b't', b'\t'),
];

/// `contents` is what lies between the quotes of a valid string.
pub(super) fn unescape(contents: &str) -> Option<Cow<'_, str>> {
    if memchr::memchr(b'\\', contents.as_bytes()).is_none() {
        return Some(Cow::Borrowed(contents));
    }
    let level = Level::new();
    // With no vector instructions, as in plain WebAssembly, blocks would only add work.
    let mut text = if level.is_fallback() {
        unescape_bytewise(contents.as_bytes())?
    } else {
        dispatch!(level, simd => unescape_with(simd, contents.as_bytes()))?
    };
    // Text that was written as `\u` escapes is far shorter than they were.
    if text.len() < text.capacity() - text.capacity() / 4 {
        text.shrink_to_fit();
    }
    Some(Cow::Owned(text))
}

fn unescape_bytewise(mut rest: &[u8]) -> Option<String> {
    let mut text = Vec::with_capacity(rest.len());
    while let Some(backslash) = memchr::memchr(b'\\', rest) {
        text.extend_from_slice(&rest[..backslash]);
        let (&escaped, after) = rest[backslash + 1..].split_first()?;
        if escaped == b'u' {
            rest = decode_unicode_escapes(after, &mut text)?;
            continue;
        }
        let letter = LETTERS.iter().find(|&&(letter, _)| letter == escaped);
        text.push(letter.map_or(escaped, |&(_, meaning)| meaning));
        rest = after;
    }
    text.extend_from_slice(rest);
    String::from_utf8(text).ok()
}

/// It takes no branch for the common escapes, which come too irregularly to predict.
#[inline(always)]
fn unescape_with<S: Simd>(simd: S, mut rest: &[u8]) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    let mut piece = Vec::with_capacity(rest.len().min(PIECE_BYTES) + 2 * block::LEN);
    let mut escapes = Escapes::default();
    while !rest.is_empty() {
        if piece.len() > PIECE_BYTES {
            move_whole_characters(&mut piece, &mut text)?;
        }
        let bytes = block::load(simd, rest);
        let backslashes = block::find(bytes, b'\\');
        let escaped = escapes.next(backslashes);
        // A block is decoded up to its first `\u`, or to the padding after the last byte.
        let unicode_escapes = escaped & block::find(bytes, b'u');
        let padding = block::find(bytes, 0);
        let stops = unicode_escapes | padding;
        let kept = (escaped | !backslashes) & block::before_first(stops);
        if stops != 0 && escaped & kept == 0 {
            // Where `\u` escapes are many, they are close together, and little lies between them.
            piece.extend_from_slice(&rest[..kept.count_ones() as usize]);
        } else {
            let decoded = replace_letters(bytes, mask8x64::from_bitmask(simd, escaped));
            block::append_kept(&mut piece, decoded, mask8x64::from_bitmask(simd, kept));
        }
        if stops == 0 {
            rest = &rest[block::LEN..];
            continue;
        }
        let Some(digits) = rest.get(stops.trailing_zeros() as usize + 1..) else {
            break;
        };
        rest = decode_unicode_escapes(digits, &mut piece)?;
        escapes = Escapes::default();
    }
    text.push_str(simdutf8::basic::from_utf8(&piece).ok()?);
    Some(text)
}

#[inline(always)]
fn replace_letters<S: Simd>(bytes: Block<S>, escaped: mask8x64<S>) -> Block<S> {
    let mut replaced = bytes;
    for (letter, meaning) in LETTERS {
        let meaning = Block::splat(bytes.simd, meaning);
        replaced = bytes.simd_eq(letter).select(meaning, replaced);
    }
    escaped.select(replaced, bytes)
}

/// The last character stays in `piece`, since a block may have ended inside it.
fn move_whole_characters(piece: &mut Vec<u8>, text: &mut String) -> Option<()> {
    let starts_character = |&byte: &u8| byte & 0b1100_0000 != 0b1000_0000;
    let last_start = piece.iter().rposition(starts_character)?;
    text.push_str(simdutf8::basic::from_utf8(&piece[..last_start]).ok()?);
    piece.drain(..last_start);
    Some(())
}

/// Decodes the escape whose `digits` follow a `\u`, and any more that come straight after it. Python writes
/// all text outside ASCII that way. Gives what is left.
fn decode_unicode_escapes<'a>(mut digits: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (character, rest) = unicode_escape(digits)?;
        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        match rest.strip_prefix(br"\u") {
            Some(next) => digits = next,
            None => return Some(rest),
        }
    }
}

/// The character whose `digits` follow a `\u`, and what comes after its whole escape.
fn unicode_escape(digits: &[u8]) -> Option<(char, &[u8])> {
    let unit = code_unit(digits)?;
    let rest = &digits[4..];
    if (0xd800..0xdc00).contains(&unit)
        && let Some(low @ 0xdc00..0xe000) = rest.strip_prefix(br"\u").and_then(code_unit)
    {
        let pair = char::decode_utf16([unit as u16, low as u16]).next()?.ok()?;
        return Some((pair, &rest[6..]));
    }
    let character = char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER);
    Some((character, rest))
}

/// The number that the first four of `digits` write in hexadecimal.
pub(super) fn code_unit(digits: &[u8]) -> Option<u32> {
    let mut unit = 0;
    for &digit in digits.first_chunk::<4>()? {
        unit = unit << 4 | char::from(digit).to_digit(16)?;
    }
    Some(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_processor_decodes_a_long_string_wherever_its_pieces_end() {
        for repeated in ["🚀", r"é\n東\\u", r#"\"\u00e9\ud83d\ude80\/\b\f\r\t"#] {
            for padding in 0..=block::LEN {
                let copies = 3 * PIECE_BYTES / repeated.len();
                let contents = r"\t".to_owned() + &"x".repeat(padding) + &repeated.repeat(copies);
                let expected: String = serde_json::from_str(&format!("\"{contents}\"")).unwrap();
                for level in [Level::new(), Level::baseline()] {
                    let text = dispatch!(level, simd => unescape_with(simd, contents.as_bytes()));
                    assert_eq!(text.as_ref(), Some(&expected), "{repeated} after {padding}");
                }
                assert_eq!(unescape_bytewise(contents.as_bytes()), Some(expected));
            }
        }
    }
}
