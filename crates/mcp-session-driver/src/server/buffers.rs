//! Each thread's buffers. Connections borrow them only while they have bytes in hand.

use std::cell::{Cell, RefCell};

const READ_BYTES: usize = 256 * 1024;
const MAX_SPARES: usize = 8;
const MAX_SPARE_BYTES: usize = 8 << 20;

thread_local! {
    static READ: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Lends the buffer that sockets are read into.
pub(crate) fn with_read_buffer<T>(read: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut buffer = READ.take();
    if buffer.is_empty() {
        buffer = vec![0; READ_BYTES];
    }
    let outcome = read(&mut buffer);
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
