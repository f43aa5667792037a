//! The framing of a byte stream that carries one message to a line, for servers and clients.

mod lines;
mod truncated;

pub use lines::{Incoming, Lines};
pub use truncated::TruncatedEnvelope;

/// Takes the memory of a `buffer` that uses little or none of it, and leaves its contents.
///
/// A few bytes that wait for minutes must not hold the room that a large message left behind.
#[doc(hidden)]
#[inline]
pub fn take_unused_memory(buffer: &mut Vec<u8>) -> Option<Vec<u8>> {
    if buffer.capacity() <= buffer.len().saturating_mul(16) {
        return None;
    }
    let contents = buffer.clone();
    Some(std::mem::replace(buffer, contents))
}
