//! Writes server-sent events. Every value is one line, so none can break out of its event.

use std::time::Duration;

use super::{Piece, StreamName};
use crate::json::JsonWriter;

/// Writes the events of one stream. The default gives them no IDs, for a stream that cannot be resumed.
#[derive(Clone, Default)]
pub struct EventWriter {
    /// The event IDs up to their position; empty where events have none.
    id_prefix: Box<str>,
}

impl EventWriter {
    /// A writer whose events have IDs on `stream`.
    pub fn new(stream: StreamName) -> Self {
        Self {
            id_prefix: stream.to_string().into(),
        }
    }

    /// Writes a message, or part of one, as [`Log::read`](super::Log::read) gave it.
    #[inline]
    pub fn message(&self, out: &mut Vec<u8>, piece: Piece<'_>) {
        if piece.starts_message {
            self.id(out, piece.position);
            out.text("event: message\ndata: ");
        }
        out.extend_from_slice(piece.bytes);
        if piece.bytes.ends_with(b"\n") {
            out.push(b'\n');
        }
    }

    /// Writes an event with no data, which gives the client a cursor before the first message.
    pub fn priming(&self, out: &mut Vec<u8>, position: u64) {
        self.id(out, position);
        out.text("data:\n\n");
    }

    /// Writes the event that tells an HTTP+SSE client where to POST.
    pub fn endpoint(&self, out: &mut Vec<u8>, position: u64, url: &str) {
        let url = url.replace(['\r', '\n'], "");
        self.id(out, position);
        // Some clients look for exactly these two lines together.
        out.text("event: endpoint\ndata: ").text(&url).text("\n\n");
    }

    #[inline(always)]
    fn id(&self, out: &mut Vec<u8>, position: u64) {
        if !self.id_prefix.is_empty() {
            out.text("id: ").text(&self.id_prefix);
            out.integer(position).text("\n");
        }
    }
}

/// An ID may hold a session's ID, which is a credential, so it is left out.
impl std::fmt::Debug for EventWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EventWriter").finish_non_exhaustive()
    }
}

/// Writes a comment. No blank line follows it, because some decoders would then dispatch an empty event.
pub fn write_keep_alive(out: &mut Vec<u8>) {
    out.text(": keep-alive\n");
}

/// Tells the client how long to wait before it reconnects.
pub fn write_retry(out: &mut Vec<u8>, delay: Duration) {
    out.text("retry: ").integer(delay.as_millis()).text("\n\n");
}
