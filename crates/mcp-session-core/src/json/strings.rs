//! Checks JSON strings and finds their ends, many bytes at a time. Large messages are mostly strings.
//! The benchmark `json` compares this with serde_json.

use std::borrow::Cow;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16};

use super::block::{self, Escapes};
use super::unescape::{code_unit, unescape};

/// Most strings are keys and names, which end long before this. They do not repay a call.
const SHORT_BYTES: usize = 128;

/// How many bytes at the front of `contents` stand for themselves. It counts only to [`SHORT_BYTES`].
#[inline(always)]
pub(super) fn plain_len(contents: &[u8]) -> usize {
    let mut len = 0;
    while let Some(bytes) = contents[len..].first_chunk() {
        let special = dispatch!(Level::baseline(), simd => find_special(simd, bytes));
        if special != 0 {
            return len + special.trailing_zeros() as usize;
        }
        len += bytes.len();
        if len == SHORT_BYTES {
            return len;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | ..b' ');
    len + contents[len..].iter().take_while(is_plain).count()
}

#[inline(always)]
fn find_special<S: Simd>(simd: S, bytes: &[u8; 16]) -> u64 {
    let bytes = u8x16::load_array_ref(simd, bytes);
    (bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.simd_le(0x1f)).to_bitmask()
}

/// Where the closing quote is, in a string that is known to be valid.
pub(super) fn find_end(contents: &[u8]) -> Option<usize> {
    dispatch!(Level::new(), simd => find_end_with(simd, contents))
}

#[inline(always)]
fn find_end_with<S: Simd>(simd: S, contents: &[u8]) -> Option<usize> {
    let mut escapes = Escapes::default();
    for start in (0..contents.len()).step_by(block::LEN) {
        let bytes = block::load(simd, &contents[start..]);
        let escaped = escapes.next(block::find(bytes, b'\\'));
        let ends = block::find(bytes, b'"') & !escaped;
        if ends != 0 {
            return Some(start + ends.trailing_zeros() as usize);
        }
    }
    None
}

/// Where the closing quote is, if what comes before it is valid.
pub(super) fn validate(contents: &[u8]) -> Option<usize> {
    dispatch!(Level::new(), simd => validate_with(simd, contents))
}

/// It takes no branch for the common escapes, which come too irregularly to predict.
#[inline(always)]
fn validate_with<S: Simd>(simd: S, contents: &[u8]) -> Option<usize> {
    let mut escapes = Escapes::default();
    for start in (0..contents.len()).step_by(block::LEN) {
        let bytes = block::load(simd, &contents[start..]);
        let quotes = block::find(bytes, b'"');
        let backslashes = block::find(bytes, b'\\');
        let escaped = escapes.next(backslashes);
        let letters = bytes.simd_eq(b'n') | bytes.simd_eq(b't') | bytes.simd_eq(b'r');
        let common = quotes | backslashes | letters.to_bitmask();
        let closing_quotes = quotes & !escaped;
        let rare_escapes = escaped & !common;
        let mut unusual = closing_quotes | rare_escapes | block::find_controls(bytes);
        while unusual != 0 {
            let at = start + unusual.trailing_zeros() as usize;
            match contents.get(at..)? {
                [b'"', ..] => return Some(at),
                [b'/' | b'b' | b'f', ..] => {}
                [b'u', digits @ ..] => _ = code_unit(digits)?,
                _ => return None,
            }
            unusual &= unusual - 1;
        }
    }
    None
}

/// Decodes the valid string whose contents start `rest`, and finds its closing quote. Half of a surrogate
/// pair, which no Rust string can hold, becomes U+FFFD.
#[inline]
pub(super) fn decode(rest: &str) -> Option<(Cow<'_, str>, usize)> {
    let plain = plain_len(rest.as_bytes());
    if rest.as_bytes().get(plain) == Some(&b'"') {
        return Some((Cow::Borrowed(&rest[..plain]), plain));
    }
    let end = plain + find_end(&rest.as_bytes()[plain..])?;
    Some((unescape(&rest[..end])?, end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_processor_finds_the_same_end_and_the_same_faults() {
        for padding in 0..2 * block::LEN {
            let start = "x".repeat(padding);
            let valid = start.clone() + r#"\\\"\n\/\u00e9é\\""#;
            let end = Some(valid.len() - 1);
            for level in [Level::new(), Level::baseline()] {
                let text = valid.clone() + r#","after""#;
                assert_eq!(
                    dispatch!(level, simd => find_end_with(simd, text.as_bytes())),
                    end
                );
                assert_eq!(
                    dispatch!(level, simd => validate_with(simd, text.as_bytes())),
                    end
                );
                for fault in ["\\x\"", "\\u12\"", "\n\"", "\\\""] {
                    let text = start.clone() + fault;
                    assert_eq!(
                        dispatch!(level, simd => validate_with(simd, text.as_bytes())),
                        None
                    );
                }
            }
        }
    }
}
