//! Finds the ID of a message that cannot be kept or parsed.

use crate::jsonrpc::{Kind, Payload};

/// Room for any real envelope.
const MAX_BYTES: usize = 1024;

/// A message with its nested values emptied.
///
/// On a pipe only the ID ties an error to its request, and some peers write the ID after the payload. An
/// error without one would leave the caller waiting.
#[derive(Debug, Default)]
pub struct Outline {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    pub(crate) fn of(message: &[u8]) -> Self {
        let mut outline = Self::default();
        outline.extend(message);
        outline
    }

    pub(super) fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.text.len() == MAX_BYTES {
                return;
            }
            let before = self.depth;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.escaped = self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if before.min(self.depth) <= 1 {
                self.text.push(byte);
            }
        }
    }

    /// The message's ID as JSON text, if it is of this `kind`.
    pub(crate) fn id(&self, kind: Kind) -> Option<Box<str>> {
        match Payload::parse(str::from_utf8(&self.text).ok()?, 2, 0).ok()? {
            Payload::One(message) if message.kind() == kind => Some(message.id()?.text().into()),
            _ => None,
        }
    }
}
