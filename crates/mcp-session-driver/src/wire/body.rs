//! Finds the messages in a body that passes in pieces: JSON, an event stream, or the lines of a pipe.

use mcp_session_core::mask;

use super::{Direction, Tracer};

/// A line is kept only up to this size. A longer one is shown by its size.
const LONGEST_KEPT_LINE: usize = 256 << 10;

pub(crate) struct BodyTracer {
    tracer: Tracer,
    direction: Direction,
    /// The start of the current line, and its whole length so far.
    line: Vec<u8>,
    line_len: usize,
    /// Whether the next `data` is the URL of an HTTP+SSE session.
    expects_endpoint: bool,
}

impl BodyTracer {
    pub(crate) fn new(tracer: Tracer, direction: Direction) -> Self {
        Self {
            tracer,
            direction,
            line: Vec::new(),
            line_len: 0,
            expects_endpoint: false,
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line_len += piece.len();
            if self.line_len <= LONGEST_KEPT_LINE {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                self.finish_line();
            }
        }
    }

    /// Call this at the end of the body too, since JSON need not end with a line feed.
    pub(crate) fn finish_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let len = std::mem::take(&mut self.line_len);
        if len > LONGEST_KEPT_LINE {
            return self.note(&format!("a message of {len} bytes"));
        }
        let line = String::from_utf8_lossy(&line);
        if line.starts_with(['{', '[']) {
            return self.tracer.message(self.direction, line.trim().as_bytes());
        }
        match line.split_once(':') {
            Some(("", _)) => self.note("a keep-alive"),
            Some(("retry", _)) => self.note("a time to reconnect"),
            Some(("event", name)) => self.expects_endpoint = name.trim() == "endpoint",
            Some(("data", data)) => self.trace_data(data.trim()),
            _ => {}
        }
    }

    fn trace_data(&mut self, data: &str) {
        if std::mem::take(&mut self.expects_endpoint) {
            self.note(&format!("the endpoint {}", mask::url(data)));
        } else if data.is_empty() {
            self.note("a cursor to resume from");
        } else {
            self.tracer.message(self.direction, data.as_bytes());
        }
    }

    fn note(&self, what: &str) {
        self.tracer.note(format_args!("{} {what}", self.direction));
    }
}
