//! Properties that hold for any bytes. Each panics if it does not, and serves proptest and a fuzz target.

mod client;
mod envelope;
mod framing;
mod oauth;
mod pipe;
mod resolution;
mod server;

pub use client::{client, sse};
pub use envelope::envelope;
pub use framing::framing;
pub use oauth::oauth;
pub use pipe::pipe;
pub use resolution::resolution;
pub use server::{server, snapshot, text_stays_text};

/// The steps of a script: each follows a `~` at the start of a line, with its command in its first byte.
fn steps(script: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let starts = memchr::memmem::find_iter(script, b"\n~").chain([script.len()]);
    let mut from = 0;
    let steps = starts.map(move |end| &script[std::mem::replace(&mut from, end + 2).min(end)..end]);
    steps
        .take(64)
        .filter_map(|step| step.split_first())
        .map(|(&command, bytes)| (command, bytes))
}

/// Returns the size of the pieces to split an input into. It depends on the input's length.
fn piece_len(bytes: &[u8]) -> usize {
    [1, 2, 3, 7, 61][bytes.len() % 5]
}

/// Any schedule keeps the simulator's promises.
pub fn schedule(bytes: &[u8]) {
    crate::check(&crate::Schedule::from_bytes(&bytes[..bytes.len().min(512)]));
}
