//! The name of a task, which is also the credential for it.

use std::fmt;

use crate::cluster::Key;
use crate::server::SessionId;

/// Sets the keys of tasks apart from those of sessions, so that neither ID can be passed off as the other.
const KEY_MASK: u128 = u128::from_be_bytes(*b"mcp-session:task");

/// 128 random bits, written like a UUID.
///
/// Whoever holds it, as the same principal, can read and cancel the task. `Display` gives all of it; `Debug`
/// gives a short prefix that is safe to log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(SessionId);

impl TaskId {
    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Option<Self> {
        SessionId::parse(text).map(Self)
    }

    /// What a store keeps the task under. It is a one-way hash, and so no credential.
    pub fn key(self) -> Key {
        Key(self.0.digest() ^ KEY_MASK)
    }

    pub(super) fn new(random: [u8; 16]) -> Self {
        Self(SessionId::new(random))
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}
