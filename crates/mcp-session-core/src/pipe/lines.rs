//! Splits a byte stream into messages.

use super::{TruncatedEnvelope, take_unused_memory};

/// A buffer that has grown past this is given back once it is nearly empty.
const KEPT_BYTES: usize = 64 * 1024;

/// What arrived on a pipe.
#[derive(Debug)]
pub enum Incoming<'a> {
    /// The text of one message, not yet checked.
    Message(&'a [u8]),
    /// A message past the size limit, which was dropped as it came.
    TooLarge(TruncatedEnvelope),
}

/// Splits a byte stream at its line feeds, and skips blank lines.
///
/// ```
/// use mcp_session_core::pipe::{Incoming, Lines};
///
/// let mut lines = Lines::new(1024);
/// lines.receive(b"\r\n{\"a\":");
/// assert!(lines.pop().is_none());
/// lines.receive(b"1}\r\n");
/// assert!(matches!(lines.pop(), Some(Incoming::Message(br#"{"a":1}"#))));
/// ```
pub struct Lines {
    limit: usize,
    input: Vec<u8>,
    consumed: usize,
    /// So many bytes after `consumed` hold no line feed.
    searched: usize,
    dropping: Option<TruncatedEnvelope>,
}

impl Lines {
    /// Lines may be `limit` bytes long, not counting their ending.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            input: Vec::new(),
            consumed: 0,
            searched: 0,
            dropping: None,
        }
    }

    /// Takes bytes from the peer. Memory stays bounded if [`Self::pop`] is drained between calls.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.input.drain(..std::mem::take(&mut self.consumed));
        self.input.extend_from_slice(bytes);
    }

    /// Says that the input has ended. A last line needs no line feed.
    pub fn receive_end(&mut self) {
        self.receive(b"\n");
    }

    /// The bytes that are held.
    pub fn buffered(&self) -> usize {
        self.input.len() - self.consumed
    }

    /// The next whole line.
    pub fn pop(&mut self) -> Option<Incoming<'_>> {
        loop {
            let start = self.consumed;
            let unread = &self.input[start..];
            let Some(at) = memchr::memchr(b'\n', &unread[self.searched..]) else {
                self.hold_unfinished_line();
                return None;
            };
            let line = &unread[..self.searched + at];
            self.consumed += line.len() + 1;
            self.searched = 0;
            let text = without_carriage_return(line);
            if text.len() > self.limit || self.dropping.is_some() {
                let mut truncated = self.dropping.take().unwrap_or_default();
                truncated.extend(line);
                return Some(Incoming::TooLarge(truncated));
            }
            if !text.trim_ascii().is_empty() {
                let end = start + text.len();
                return Some(Incoming::Message(&self.input[start..end]));
            }
        }
    }

    /// Keeps the start of the next line, or only its envelope if it is too long already.
    fn hold_unfinished_line(&mut self) {
        self.input.drain(..self.consumed);
        self.consumed = 0;
        if without_carriage_return(&self.input).len() > self.limit || self.dropping.is_some() {
            self.dropping.get_or_insert_default().extend(&self.input);
            self.input.clear();
        }
        self.searched = self.input.len();
        if self.input.capacity() > KEPT_BYTES {
            take_unused_memory(&mut self.input);
        }
    }
}

fn without_carriage_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lines")
            .field("buffered", &self.buffered())
            .finish_non_exhaustive()
    }
}
