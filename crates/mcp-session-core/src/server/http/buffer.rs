//! A queue of bytes whose memory a host can lend and take back.

/// Bytes are appended at the back, and consumed from the front.
#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Buffer {
    /// The bytes that have not been consumed.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.consumed
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        self.consumed += len.min(self.len());
        if self.is_empty() {
            self.bytes.clear();
            self.consumed = 0;
        }
    }

    /// The vector to append to.
    #[inline]
    pub(super) fn back(&mut self) -> &mut Vec<u8> {
        if self.consumed > 0 {
            self.bytes.drain(..self.consumed);
            self.consumed = 0;
        }
        &mut self.bytes
    }

    /// Gives the buffer the memory that `lend` has, if it has none.
    #[inline]
    pub(super) fn supply(&mut self, lend: impl FnOnce() -> Vec<u8>) {
        if self.bytes.capacity() == 0 {
            self.bytes = lend();
            self.bytes.clear();
        }
    }

    /// Gives up the buffer's memory if little or none of it is in use.
    #[inline]
    pub(super) fn release(&mut self) -> Option<Vec<u8>> {
        // What has been consumed is dropped only once it outweighs the rest, to keep the cost linear.
        if self.consumed > self.len() {
            self.back();
        }
        crate::pipe::take_unused_memory(&mut self.bytes)
    }
}
