//! The characters that some reader takes for the end of a line, and which we therefore never write in JSON.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::block::{self, Block};

/// Valid JSON has these only as white space.
const ASCII: [char; 2] = ['\n', '\r'];

/// JSON allows these in a string, but some deployed peers split lines at them.
pub(super) const BEYOND_ASCII: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];

/// Whether one of [`BEYOND_ASCII`] starts with `byte` in UTF-8.
#[inline]
pub(super) fn may_start_with(byte: u8) -> bool {
    matches!(byte, 0xc2 | 0xe2)
}

/// Where one of [`BEYOND_ASCII`] starts. A character that the block's end cuts off may be one.
#[inline(always)]
pub(super) fn find_beyond_ascii<S: Simd>(bytes: Block<S>) -> u64 {
    // A plain shift brings in zeros. This one brings in ones, so that bytes past the block's end match.
    let ahead = |distance: u32, found: u64| !(!found >> distance);
    let next_line = block::find(bytes, 0xc2) & ahead(1, block::find(bytes, 0x85));
    // U+2028 ends in A8 and U+2029 in A9, so with the lowest bit set one search finds both.
    let separator = block::find(bytes, 0xe2)
        & ahead(1, block::find(bytes, 0x80))
        & ahead(2, block::find(bytes | 1, 0xa9));
    next_line | separator
}

/// Replaces each line break in the JSON that `out` holds from `start` on, with text that means the same.
#[inline]
pub(super) fn keep_on_one_line(out: &mut Vec<u8>, start: usize) {
    if has_any(&out[start..]) {
        replace(out, start);
    }
}

#[cold]
fn replace(out: &mut Vec<u8>, start: usize) {
    let json = String::from_utf8(out.split_off(start)).expect("only text was written");
    let mut json = json.replace(ASCII, " ");
    for line_break in BEYOND_ASCII {
        if json.contains(line_break) {
            json = json.replace(line_break, &format!(r"\u{:04x}", u32::from(line_break)));
        }
    }
    out.extend_from_slice(json.as_bytes());
}

/// Whether `json` holds a line break.
pub(super) fn has_any(json: &[u8]) -> bool {
    dispatch!(Level::new(), simd => has_any_with(simd, json))
}

#[inline(always)]
fn has_any_with<S: Simd>(simd: S, json: &[u8]) -> bool {
    for start in (0..json.len()).step_by(block::LEN) {
        let bytes = block::load(simd, &json[start..]);
        let [line_feed, carriage_return] = ASCII;
        if (bytes.simd_eq(line_feed as u8) | bytes.simd_eq(carriage_return as u8)).any_true() {
            return true;
        }
        let mut suspects = find_beyond_ascii(bytes);
        while suspects != 0 {
            let rest = &json[start + suspects.trailing_zeros() as usize..];
            let is_next = |it: &char| rest.starts_with(it.encode_utf8(&mut [0; 4]).as_bytes());
            if BEYOND_ASCII.iter().any(is_next) {
                return true;
            }
            suspects &= suspects - 1;
        }
    }
    false
}
