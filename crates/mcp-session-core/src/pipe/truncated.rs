//! Finds the ID of a message that cannot be kept or parsed.

use crate::jsonrpc::{Envelope, Kind, Payload};

/// Room for any real envelope, with the longest ID that a server takes by default.
const MAX_BYTES: usize = 2048;

/// A message with its nested values emptied.
///
/// Only the ID ties an error to its request, and some peers write the ID after the payload. An
/// error without one would leave the caller waiting.
#[derive(Debug, Default)]
pub struct TruncatedEnvelope {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl TruncatedEnvelope {
    pub(crate) fn of(message: &[u8]) -> Self {
        let mut truncated = Self::default();
        truncated.extend(message);
        truncated
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.text.len() == MAX_BYTES {
                return;
            }
            let depth_before = self.depth;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.escaped = self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if depth_before.min(self.depth) <= 1 {
                self.text.push(byte);
            }
        }
    }

    /// Whether the rest of the message would add nothing to what [`Self::id`] says.
    pub(crate) fn is_settled(&self) -> bool {
        let has_ended = self.depth == 0 && !self.text.trim_ascii().is_empty();
        has_ended
            || self.text.len() == MAX_BYTES
            || self
                .envelope()
                .is_some_and(|message| message.id().is_some())
    }

    /// The message's ID as JSON text, if it is of this `kind`.
    pub(crate) fn id(&self, kind: Kind) -> Option<Box<str>> {
        let message = self.envelope()?;
        if message.kind() != kind {
            return None;
        }
        Some(message.id()?.text().into())
    }

    fn envelope(&self) -> Option<Envelope<String>> {
        let mut text = str::from_utf8(&self.text).ok()?.to_owned();
        // A message that breaks off inside a nested value may have given its ID already.
        if self.depth > 1 {
            text += if text.ends_with('[') { "]}" } else { "}}" };
        }
        match Payload::parse(text, 2, 0).ok()? {
            Payload::One(message) => Some(message),
            Payload::Batch(_) => None,
        }
    }
}
