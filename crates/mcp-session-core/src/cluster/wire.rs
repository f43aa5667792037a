//! The frames of links, and the messages that carry them from one node to another.
//!
//! All the frames that are ready for a peer share a message, so the transport's cost for each message is
//! shared too. That is what makes relaying cheap under load.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// A message takes no more frames once it is this long.
const MESSAGE_BYTES: usize = 256 * 1024;

/// A node's part in a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Side {
    /// It has the client's connection.
    Relay,
    /// It has the session.
    Owner,
}

impl Side {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Relay => Self::Owner,
            Self::Owner => Self::Relay,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    /// A piece of the request, in the secret bytes.
    Request { is_last: bool },
    /// A piece of the response's body, in the clear bytes. The first has the head, in the secret bytes.
    Response { is_last: bool },
    /// The last piece has been taken, so the next may come.
    More,
    /// Nothing ran: the session is not the sender's to serve.
    Declined,
    /// The sender has no such link, or has it no more.
    Close,
    /// The sender still has the link. This frame is not counted.
    Heartbeat,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Frame<'a> {
    pub(super) header: Header,
    pub(super) secret: &'a [u8],
    pub(super) clear: &'a [u8],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Header {
    /// The sender's side, and the number that the relay gave the link.
    pub(super) side: Side,
    pub(super) link: u64,
    /// How many frames the sender has sent on the link, with this one. A gap breaks the link.
    pub(super) count: u64,
    pub(super) kind: Kind,
}

/// What one node sends to another.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Message {
    /// Holds requests and the heads of responses, and so tokens and session IDs. The host must seal it, and
    /// let no message arrive twice or out of order.
    pub secret: Vec<u8>,
    /// Holds the bodies of responses, which the store sees anyway. Sealing them would slow every event.
    pub clear: Vec<u8>,
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Message({} bytes)", self.secret.len() + self.clear.len())
    }
}

/// The frames in the two parts of a message, up to the first that is cut short.
pub(super) fn frames<'a>(
    mut secret: &'a [u8],
    mut clear: &'a [u8],
) -> impl Iterator<Item = Frame<'a>> {
    std::iter::from_fn(move || {
        let ((header, secret_len, clear_len), rest) = postcard::take_from_bytes(secret).ok()?;
        secret = rest;
        Some(Frame {
            header,
            secret: secret.split_off(..secret_len)?,
            clear: clear.split_off(..clear_len)?,
        })
    })
}

/// The messages for one peer. One at a time is on its way, and the next fills up meanwhile.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    queue: VecDeque<Queued>,
    /// The requests that the message on its way completes.
    in_flight: Option<Vec<u64>>,
}

#[derive(Debug, Default)]
struct Queued {
    message: Message,
    /// The links whose request has its last piece in the message.
    requests: Vec<u64>,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_none()
    }

    pub(super) fn can_send(&self) -> bool {
        !self.queue.is_empty() && self.in_flight.is_none()
    }

    pub(super) fn push(&mut self, frame: Frame<'_>) {
        let mut last = self.queue.pop_back().unwrap_or_default();
        if last.message.secret.len() + last.message.clear.len() >= MESSAGE_BYTES {
            self.queue.push_back(std::mem::take(&mut last));
        }
        let prefix = (frame.header, frame.secret.len(), frame.clear.len());
        last.message.secret =
            postcard::to_extend(&prefix, last.message.secret).expect("a header always serialises");
        last.message.secret.extend_from_slice(frame.secret);
        last.message.clear.extend_from_slice(frame.clear);
        if frame.header.kind == (Kind::Request { is_last: true }) {
            last.requests.push(frame.header.link);
        }
        self.queue.push_back(last);
    }

    pub(super) fn take_next(&mut self) -> Option<Message> {
        if self.in_flight.is_some() {
            return None;
        }
        let next = self.queue.pop_front()?;
        self.in_flight = Some(next.requests);
        Some(next.message)
    }

    /// The message on its way has gone. Returns the links whose requests it completed.
    pub(super) fn handle_sent(&mut self) -> Vec<u64> {
        self.in_flight.take().unwrap_or_default()
    }

    /// Drops all that is queued. Returns the links whose requests will so never be complete.
    pub(super) fn clear(&mut self) -> Vec<u64> {
        let dropped = self.queue.drain(..);
        dropped.flat_map(|queued| queued.requests).collect()
    }
}
