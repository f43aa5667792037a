//! Each thread's buffers. Connections borrow them only while they have bytes in hand.

use std::cell::{Cell, RefCell};
use std::io;
use std::task::Poll;

use mcp_session_core::jsonrpc::TextMemory;

/// A runtime may have thousands of threads, so each starts with a small buffer for reading.
const MIN_READ_BYTES: usize = 4 * 1024;
const MAX_READ_BYTES: usize = 256 * 1024;
const MAX_SPARES: usize = 8;
const MAX_SPARE_BYTES: usize = 8 << 20;

thread_local! {
    static READ: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static TEXT: Cell<String> = const { Cell::new(String::new()) };
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `read` the buffer that sockets are read into, and then gives `receive` the bytes. At the end of the
/// input they are empty.
pub(crate) fn read_and_receive(
    read: impl FnOnce(&mut [u8]) -> Poll<io::Result<usize>>,
    receive: impl FnOnce(&[u8]),
) -> Poll<io::Result<usize>> {
    let mut buffer = READ.take();
    if buffer.is_empty() {
        buffer = vec![0; MIN_READ_BYTES];
    }
    let outcome = read(&mut buffer);
    if let Poll::Ready(Ok(len)) = outcome {
        receive(&buffer[..len]);
        if len == buffer.len() {
            buffer.resize(MAX_READ_BYTES.min(4 * len), 0);
        }
    }
    READ.set(buffer);
    outcome
}

/// Lends the buffer that messages are encoded into.
#[inline]
pub(super) fn with_scratch<T>(encode: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    // A thread that is exiting may drop a task that still owes a response.
    let mut buffer = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let outcome = encode(&mut buffer);
    if buffer.capacity() <= MAX_SPARE_BYTES / 2 {
        let _ = SCRATCH.try_with(|scratch| scratch.set(buffer));
    }
    outcome
}

/// Lends the memory of the thread's last long message to its next.
pub(super) const TEXT_MEMORY: TextMemory = TextMemory {
    lend: lend_text,
    take_back: keep_text,
};

fn lend_text(len: usize) -> String {
    let spare = TEXT.try_with(Cell::take).unwrap_or_default();
    // The limits count a message by its length, so it must not hold on to much more.
    if (len..=len + len / 2).contains(&spare.capacity()) {
        return spare;
    }
    drop(spare);
    String::with_capacity(len + len / 8)
}

fn keep_text(mut text: String) {
    if text.capacity() <= MAX_SPARE_BYTES / 2 {
        text.clear();
        let _ = TEXT.try_with(|spare| spare.set(text));
    }
}

/// An empty buffer, with some memory if the thread has any to spare.
#[inline]
pub(super) fn borrow() -> Vec<u8> {
    SPARES.with_borrow_mut(Vec::pop).unwrap_or_default()
}

/// Keeps the memory of `buffer` for the next to borrow, if the thread has room for it.
#[inline]
pub(super) fn keep(mut buffer: Vec<u8>) {
    buffer.clear();
    SPARES.with_borrow_mut(|spares| {
        let kept: usize = spares.iter().map(Vec::capacity).sum();
        if spares.len() < MAX_SPARES && kept + buffer.capacity() <= MAX_SPARE_BYTES {
            spares.push(buffer);
        }
    });
}

/// Gives `buffer` some memory, if it has none.
#[inline]
pub(crate) fn borrow_into(buffer: &mut Vec<u8>) {
    if buffer.capacity() == 0 {
        *buffer = borrow();
    }
}

/// Takes the memory of a `buffer` whose contents are not needed.
#[inline]
pub(crate) fn take_back(buffer: &mut Vec<u8>) {
    buffer.clear();
    release(buffer);
}

/// Takes the memory of a `buffer` that is about to wait, unless it makes good use of it.
#[inline]
pub(crate) fn release(buffer: &mut Vec<u8>) {
    if let Some(memory) = mcp_session_core::pipe::take_unused_memory(buffer) {
        keep(memory);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_for_reading_grows_only_while_reads_fill_it() {
        let kib_read = [1, 4, 15, 1000, 1000, 1000, 1000].map(|ready: usize| {
            let mut received = 0;
            let read = |buffer: &mut [u8]| Poll::Ready(Ok(buffer.len().min(ready << 10)));
            assert!(read_and_receive(read, |bytes| received = bytes.len()).is_ready());
            received >> 10
        });
        assert_eq!(kib_read, [1, 4, 15, 16, 64, 256, 256]);
    }

    #[test]
    fn a_long_text_gets_the_last_ones_memory_only_if_that_fits() {
        let mut first = lend_text(1 << 20);
        first.push_str("a secret");
        let capacity = first.capacity();
        keep_text(first);

        let slightly_longer = lend_text((1 << 20) + 1000);
        assert_eq!(
            (slightly_longer.len(), slightly_longer.capacity()),
            (0, capacity)
        );
        keep_text(slightly_longer);

        assert!(lend_text(100_000).capacity() <= 150_000);
    }
}
