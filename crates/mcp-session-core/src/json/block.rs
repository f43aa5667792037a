//! Looks at 64 bytes of text at a time, with the widest instructions that the processor has.
//!
//! A question about a block is answered with a `u64`, whose lowest bit stands for the first byte. A
//! function that takes a [`Simd`] is compiled once for each kind of processor, and must be inlined for
//! that to happen.

use fearless_simd::prelude::*;
use fearless_simd::{mask8x64, u8x64};

pub(super) const LEN: usize = 64;

pub(super) type Block<S> = u8x64<S>;

/// The front of `bytes`, padded with NUL, which no JSON may hold.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, bytes: &[u8]) -> Block<S> {
    match bytes.first_chunk() {
        Some(whole) => Block::load_array_ref(simd, whole),
        None => {
            let mut padded = [0; LEN];
            padded[..bytes.len()].copy_from_slice(bytes);
            Block::load_array(simd, padded)
        }
    }
}

/// Where `byte` is.
#[inline(always)]
pub(super) fn find<S: Simd>(block: Block<S>, byte: u8) -> u64 {
    block.simd_eq(byte).to_bitmask()
}

/// Where the control characters are.
#[inline(always)]
pub(super) fn find_controls<S: Simd>(block: Block<S>) -> u64 {
    block.simd_lt(b' ').to_bitmask()
}

/// Appends the bytes of `block` that `kept` marks.
#[inline(always)]
pub(super) fn append_kept<S: Simd>(out: &mut Vec<u8>, block: Block<S>, kept: mask8x64<S>) {
    // A copy of a fixed length is a few instructions, and one of any other is a call.
    let end = out.len() + kept.to_bitmask().count_ones() as usize;
    out.extend_from_slice(block.compress(kept).as_array());
    out.truncate(end);
}

/// The bits for the bytes that come before the first in `marked`.
#[inline(always)]
pub(super) fn before_first(marked: u64) -> u64 {
    marked.wrapping_sub(1) & !marked
}

/// Finds the bytes that a backslash escapes, one block after another. The method is simdjson's.
///
/// ```text
/// text         a \ n \ \ \ " \ \ "
/// backslashes  . 1 . 1 1 1 . 1 1 .
/// escaped      . . 1 . 1 . 1 . 1 .
/// ```
#[derive(Default)]
pub(super) struct Escapes {
    /// Set if the previous block ended with the start of an escape.
    carry: u64,
}

impl Escapes {
    #[inline(always)]
    pub(super) fn next(&mut self, backslashes: u64) -> u64 {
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
