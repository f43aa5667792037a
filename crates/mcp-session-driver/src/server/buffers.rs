//! Each thread's buffers. Connections borrow them only while they have bytes in hand.

use std::cell::{Cell, RefCell};
use std::sync::Once;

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
    let mut buffer = Some(READ.take())
        .filter(|buffer| !buffer.is_empty())
        .unwrap_or_else(|| vec![0; READ_BYTES]);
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

/// Gives `buffer` some memory, if it has none.
#[inline]
pub(crate) fn borrow_into(buffer: &mut Vec<u8>) {
    if buffer.capacity() == 0 {
        *buffer = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
    }
}

/// Takes the memory of a `buffer` whose contents are not needed.
#[inline]
pub(crate) fn take_back(buffer: &mut Vec<u8>) {
    if buffer.capacity() > 0 {
        let mut buffer = std::mem::take(buffer);
        buffer.clear();
        if buffer.capacity() > READ_BYTES {
            expect_large_messages();
        }
        SPARES.with_borrow_mut(|spares| {
            let kept: usize = spares.iter().map(Vec::capacity).sum();
            if spares.len() < MAX_SPARES && kept + buffer.capacity() <= MAX_SPARE_BYTES {
                spares.push(buffer);
            }
        });
    }
}

/// glibc hands its heap back to the kernel whenever twice the largest block freed so far is unused. A
/// large message and its decoded copy are just over that, so each call would fault its memory in again, at
/// half its whole cost. Freeing one larger block, untouched, moves the mark; other allocators ignore it.
#[cold]
fn expect_large_messages() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(
            MAX_SPARE_BYTES,
        )))
    });
}
