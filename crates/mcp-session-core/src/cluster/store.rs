//! What a node asks of a store, and what the store answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::server::{Edit, SessionId, retained};

/// Names a stored session. It is a one-way hash of the session's ID, and so no credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u128);

impl From<SessionId> for Key {
    fn from(session: SessionId) -> Self {
        Self(session.digest())
    }
}

/// Names one run of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// A lease that has been started or extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewal {
    /// No other node can take this one's sessions for so long, from when the renewal was asked for.
    pub term: Duration,
    /// Another node may have taken some of this one's sessions since the last renewal that was answered.
    pub lapsed: bool,
}

/// What a claim of one session found.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// There is no such session, or it has expired.
    Absent,
    /// This node owns it now.
    Granted {
        /// The fencing token, which differs from that of any earlier owner that can still write.
        token: u64,
        /// The sequence of the last write.
        sequence: u64,
        /// What the writes so far have left.
        bytes: Vec<u8>,
    },
    /// Another node owns it.
    HeldBy(NodeId),
    /// The session is large, and the store has read only a part of it so far. Claim it again.
    Partial,
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Absent => f.write_str("Absent"),
            Self::Granted {
                token,
                sequence,
                bytes,
            } => write!(f, "Granted({token}, {sequence}, {} bytes)", bytes.len()),
            Self::HeldBy(node) => write!(f, "HeldBy({node:?})"),
            Self::Partial => f.write_str("Partial"),
        }
    }
}

/// A change to one stored session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    /// The session.
    pub key: Key,
    /// From [`Claim::Granted`], or 0 for a session that the store did not have.
    pub token: u64,
    /// Counts the session's writes, from 1.
    pub sequence: u64,
    /// What becomes of its bytes.
    pub edit: Edit,
    /// It expires this long from now. `None` leaves that as it is.
    pub keep_for: Option<Duration>,
    /// Afterwards it has no owner.
    pub release: bool,
}

impl Write {
    /// Whether its bytes hold events that are kept for replay. See [`Findings::stale`].
    pub fn has_events(&self) -> bool {
        match &self.edit {
            Edit::Replace(bytes) | Edit::Append(bytes) => retained::has_events(bytes),
            Edit::Keep | Edit::Delete => false,
        }
    }
}

/// What became of a [`Write`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is durable.
    Stored,
    /// The stored session is not the one that this node has: it has another owner, lacks an earlier write,
    /// or is gone.
    Fenced,
    /// The store has put off some or all of it, so that other sessions' writes need not wait. The stored
    /// session is as it was. Offer the same write again.
    Partial,
}

/// What a node tells its store after each renewal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upkeep {
    /// Some of the sessions that clients are using, perhaps without causing a write. A full store should
    /// evict them last.
    pub in_use: Vec<Key>,
    /// How long a session's events are kept after it was last written or in use.
    pub keep_events_for: Duration,
}

/// A store's answer to an [`Upkeep`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// The sessions in use that the store no longer has. The node stores them again.
    pub missing: Vec<Key>,
    /// Some of the sessions whose [events](Write::has_events) have been kept for long enough. The node
    /// rewrites each that has no owner without them.
    pub stale: Vec<Key>,
}
