//! Checks and decodes the contents of JSON strings, many bytes at a time. Large messages are mostly
//! strings. The benchmark `json` compares this with serde_json.

use std::borrow::Cow;

use wide::u8x16;

/// The first `N` bytes of `bytes`, padded with NUL, which no string may hold.
#[inline(always)]
fn block<const N: usize>(bytes: &[u8]) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }
    bytes
        .first_chunk()
        .copied()
        .unwrap_or_else(|| padded(bytes))
}

/// One bit for each byte of `block` that passes `test`.
#[inline(always)]
fn bits<const N: usize>(block: &[u8; N], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let lanes = block.as_chunks().0.iter().rev();
    lanes.fold(0, |bits, &lane| {
        bits << 16 | u64::from(test(u8x16::from(lane)).to_bitmask())
    })
}

#[inline(always)]
fn is(lane: u8x16, byte: u8) -> u8x16 {
    lane.simd_eq(u8x16::splat(byte))
}

#[inline(always)]
fn is_control(lane: u8x16) -> u8x16 {
    lane.min(u8x16::splat(0x1f)).simd_eq(lane)
}

/// How many bytes at the front of `contents` stand for themselves.
#[inline(always)]
pub(super) fn plain_len(contents: &[u8]) -> usize {
    let mut len = 0;
    loop {
        match bits(&block::<32>(&contents[len..]), |lane| {
            is(lane, b'"') | is(lane, b'\\') | is_control(lane)
        }) {
            0 => len += 32,
            special => return len + special.trailing_zeros() as usize,
        }
    }
}

/// Finds the bytes that a backslash escapes, one block of 64 after another.
#[derive(Default)]
struct Escapes {
    /// Set if the previous block ended with the start of an escape.
    carry: u64,
}

impl Escapes {
    /// Takes and returns one bit for each byte of the block.
    #[inline(always)]
    fn next(&mut self, backslashes: u64) -> u64 {
        const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        // In a run of backslashes every other one is escaped. The subtraction's borrow runs along each run,
        // and leaves bits that alternate from wherever it began.
        let unescaped = backslashes & !self.carry;
        let alternating = (unescaped << 1 | ODD).wrapping_sub(unescaped) ^ ODD;
        let escaped = alternating ^ (backslashes | self.carry);
        self.carry = (alternating & backslashes) >> 63;
        escaped
    }
}

/// Where the closing quote is, in a string that is known to be valid.
pub(super) fn find_end(contents: &[u8]) -> Option<usize> {
    let mut escapes = Escapes::default();
    for start in (0..contents.len()).step_by(64) {
        let block = block::<64>(&contents[start..]);
        let escaped = escapes.next(bits(&block, |lane| is(lane, b'\\')));
        let ends = bits(&block, |lane| is(lane, b'"')) & !escaped;
        if ends != 0 {
            return Some(start + ends.trailing_zeros() as usize);
        }
    }
    None
}

/// Where the closing quote is, if what comes before it is valid. It takes no branch for the common
/// escapes, which come too irregularly to predict.
pub(super) fn validate(contents: &[u8]) -> Option<usize> {
    let mut escapes = Escapes::default();
    for start in (0..contents.len()).step_by(64) {
        let block = block::<64>(&contents[start..]);
        let quotes = bits(&block, |lane| is(lane, b'"'));
        let backslashes = bits(&block, |lane| is(lane, b'\\'));
        let escaped = escapes.next(backslashes);
        let common = quotes
            | backslashes
            | bits(&block, |lane| {
                is(lane, b'n') | is(lane, b't') | is(lane, b'r')
            });
        let mut unusual = quotes & !escaped | escaped & !common | bits(&block, is_control);
        while unusual != 0 {
            let bit = unusual.trailing_zeros();
            let at = start + bit as usize;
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

fn code_unit(digits: &[u8]) -> Option<u32> {
    digits
        .first_chunk::<4>()?
        .iter()
        .try_fold(0, |unit, &digit| {
            Some(unit << 4 | char::from(digit).to_digit(16)?)
        })
}

/// Decodes the valid string whose contents start `rest`, and finds its closing quote. Half of a surrogate
/// pair, which no Rust string can hold, becomes U+FFFD.
#[inline]
pub(super) fn decode(rest: &str) -> Option<(Cow<'_, str>, usize)> {
    match plain_len(rest.as_bytes()) {
        len if rest.as_bytes().get(len) == Some(&b'"') => Some((Cow::Borrowed(&rest[..len]), len)),
        len => unescape(rest, len).map(|(text, end)| (Cow::Owned(text), end)),
    }
}

fn unescape(rest: &str, plain: usize) -> Option<(String, usize)> {
    /// Maps the byte after a backslash to the byte that it stands for. It is a table because a match would be mispredicted.
    const MEANING: [u8; 128] = {
        let mut table = [0; 128];
        let (written, meant, mut index) = (b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t", 0);
        while index < written.len() {
            table[written[index] as usize] = meant[index];
            index += 1;
        }
        table
    };
    const LONG: usize = 4096;
    let bytes = rest.as_bytes();
    let mut text = String::new();
    let mut copied = 0;
    for start in (plain..bytes.len()).step_by(64) {
        if text.capacity() < start + 64 {
            // The end is not known yet. Two large steps save copies, and the surplus is given back.
            let step = if start < LONG { LONG + 64 } else { usize::MAX };
            text.reserve_exact(step.min(bytes.len()) - text.len());
        }
        let mut special = bits(&block::<64>(&bytes[start..]), |lane| {
            is(lane, b'"') | is(lane, b'\\')
        });
        while special != 0 {
            let at = start + special.trailing_zeros() as usize;
            special &= special - 1;
            // A quote or backslash before `copied` was part of the previous escape.
            let Some(run) = rest.get(copied..at) else {
                continue;
            };
            text.push_str(run);
            let (character, len) = match bytes[at..] {
                [b'"', ..] => {
                    text.shrink_to_fit();
                    return Some((text, at));
                }
                [_, b'u', ref digits @ ..] => unicode_escape(digits)?,
                [_, written, ..] => (char::from(MEANING[usize::from(written & 0x7f)] & 0x7f), 2),
                _ => return None,
            };
            text.push(character);
            copied = at + len;
        }
    }
    None
}

/// The character after `\u`, and the length of its whole escape.
fn unicode_escape(digits: &[u8]) -> Option<(char, usize)> {
    let unit = code_unit(digits)?;
    if (0xd800..0xdc00).contains(&unit)
        && let Some(low @ 0xdc00..0xe000) = digits[4..].strip_prefix(b"\\u").and_then(code_unit)
    {
        let pair = char::decode_utf16([unit as u16, low as u16]).next()?.ok()?;
        return Some((pair, 12));
    }
    Some((
        char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER),
        6,
    ))
}
