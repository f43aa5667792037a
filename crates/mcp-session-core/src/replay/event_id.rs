//! Event IDs, which come back in `Last-Event-ID` as a client's cursor.

use std::fmt;

use crate::session_id::SessionId;

/// `SESSION.EPOCH.STREAM.POSITION`, such as `5c1f09aa.0.c3.17`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventId {
    /// The stream that the event is on.
    pub stream: StreamName,
    /// The event's number on its stream, from 1. The priming event is 0.
    pub position: u64,
}

/// All of an [`EventId`] but the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamName {
    /// The session that the stream belongs to.
    pub session_name: SessionName,
    /// This changes whenever the session is restored from a store. The store may have lost the last events, and
    /// their positions are then used again.
    pub epoch: u32,
    /// What the stream carries. The ID says so, because that decides what a cursor gets once the stream is gone.
    pub purpose: StreamPurpose,
    /// The stream's number in its session.
    pub number: u64,
}

/// How an event ID names its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionName {
    /// A random number, which tells sessions apart and is no credential.
    Tag(u32),
    /// The session's ID. An `EventSource` reconnects with nothing but its cursor, so HTTP+SSE needs this.
    Session(SessionId),
}

/// What a stream carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamPurpose {
    /// The messages of one POST. It ends with the response.
    Call,
    /// Whatever the server has to say. It has no end.
    Listen,
}

impl EventId {
    /// Reads a cursor. Anything that [`Display`](fmt::Display) could not have written is `None`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let session_name = SessionName::parse(parts.next()?)?;
        let epoch = u32::from_str_radix(parts.next()?, 16).ok()?;
        let (purpose, number) = match parts.next()?.split_at_checked(1)? {
            ("c", number) => (StreamPurpose::Call, number),
            ("l", number) => (StreamPurpose::Listen, number),
            _ => return None,
        };
        let id = Self {
            stream: StreamName {
                session_name,
                epoch,
                purpose,
                number: number.parse().ok()?,
            },
            position: parts.next()?.parse().ok()?,
        };
        // Numbers can be spelt in several ways, such as `+7` and `07`, and only ours counts.
        (id.to_string() == text).then_some(id)
    }
}

impl SessionName {
    fn parse(text: &str) -> Option<Self> {
        match SessionId::parse(text) {
            Some(session) => Some(Self::Session(session)),
            None => u32::from_str_radix(text, 16).ok().map(Self::Tag),
        }
    }
}

/// An event ID up to its position, with the last dot.
impl fmt::Display for StreamName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.session_name {
            SessionName::Tag(tag) => write!(f, "{tag:08x}")?,
            SessionName::Session(session) => write!(f, "{session}")?,
        }
        let letter = match self.purpose {
            StreamPurpose::Call => 'c',
            StreamPurpose::Listen => 'l',
        };
        write!(f, ".{:x}.{letter}{}.", self.epoch, self.number)
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.stream, self.position)
    }
}
