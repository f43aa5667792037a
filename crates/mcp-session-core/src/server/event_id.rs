//! Event IDs, which come back as the `Last-Event-ID` cursor.

use std::fmt;

use super::SessionId;

/// `OWNER.EPOCH.KIND STREAM.POSITION`, such as `5c1f09aa.0.c3.17`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventId {
    /// The stream that the event is on.
    pub(super) stream: StreamName,
    /// The event's number on its stream, from 1. The priming event is 0.
    pub position: u64,
}

/// All of an [`EventId`] but the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamName {
    pub(super) owner: Owner,
    /// Changes at each restore, since a store may have lost events whose positions are then used again.
    pub(super) epoch: u32,
    pub(super) is_call: bool,
    pub(super) number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// Tells sessions apart, and is no credential.
    Tag(u32),
    /// An EventSource reconnects with nothing but its cursor, so HTTP+SSE cursors name the session.
    Session(SessionId),
}

impl EventId {
    /// Reads a cursor. Anything that this server could not have written is `None`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let [owner, epoch, stream, position] =
            std::array::from_fn(|_| parts.next().unwrap_or_default());
        let owner = match SessionId::parse(owner) {
            Some(session) => Owner::Session(session),
            None => Owner::Tag(u32::from_str_radix(owner, 16).ok()?),
        };
        let (epoch, number) = (
            u32::from_str_radix(epoch, 16).ok()?,
            stream.get(1..)?.parse().ok()?,
        );
        let stream = StreamName {
            owner,
            epoch,
            is_call: stream.starts_with('c'),
            number,
        };
        Some(Self {
            stream,
            position: position.parse().ok()?,
        })
        .filter(|id| id.to_string() == text)
    }
}

impl fmt::Display for StreamName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.owner {
            Owner::Tag(tag) => write!(f, "{tag:08x}")?,
            Owner::Session(session) => write!(f, "{session}")?,
        }
        write!(
            f,
            ".{:x}.{}{}.",
            self.epoch,
            if self.is_call { 'c' } else { 'l' },
            self.number
        )
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.stream, self.position)
    }
}
