//! What a store supplies, so that sessions outlive the process. `mcp-session-store` has two.
//!
//! A store keeps opaque bytes for each session, and says which node owns it. Only the owner has the
//! session in memory, and only the owner's writes count. A node owns its sessions until it releases them,
//! or until its lease lapses and another node claims them.
//!
//! A server has at most one of [`Store::renew`], [`Store::claim`] and [`Store::commit`] running. After an
//! error it refuses requests that need a session, and tries again until the store answers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use mcp_session_core::server::Edit;
use mcp_session_core::server::StateKey;
use serde::{Deserialize, Serialize};

use crate::runtime::BoxFuture;

/// The outcome of an operation on a store. It must come within a few seconds, if only as an error.
pub type Outcome<T> = BoxFuture<io::Result<T>>;

/// Durable storage for sessions, for [`Builder::store`](crate::Builder::store).
pub trait Store: Send + Sync + 'static {
    /// A secret that is the same for every node and after a restart. It seals `requestState` and the
    /// messages between nodes, unless [`Config::state_key`](crate::Config::state_key) is set.
    fn state_key(&self) -> StateKey;

    /// Starts or extends this node's lease. It is called at least once a second, so it is also the time
    /// to remove what has expired.
    fn renew(&self) -> Outcome<Renewal>;

    /// Makes this node the owner of each session that no other node holds, and reads it.
    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>>;

    /// Makes each write durable or refuses it, as a whole and apart from the others.
    ///
    /// A write is [`Verdict::Stored`] if this node owns the session under the write's token, and its
    /// sequence is the next. If the sequence is an earlier one, it is a retry: it changes nothing and is
    /// `Stored` too. A session that is absent is created by token 0 with sequence 1, and a write that
    /// deletes it is `Stored`. Any other write is [`Verdict::Fenced`].
    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>>;

    /// The way to the other nodes, if the store can have any.
    fn peers(&self) -> Option<&dyn Peers> {
        None
    }
}

/// Carries messages between the nodes of a store. Requests in them are sealed, and responses' bodies are not.
///
/// Messages may be lost, but those from one node, whether to one or to all, arrive in order.
pub trait Peers: Send + Sync {
    /// This node.
    fn node(&self) -> NodeId;

    /// Sends `message` to one node, or to all. It is queued before this returns, without blocking, and goes
    /// whether or not the future is polled. `Ok(false)` means that it surely reached nobody, so that the request
    /// in it is sent again.
    fn send(&self, to: Option<NodeId>, message: Vec<u8>) -> Outcome<bool>;

    /// The next message for this node; `None` once the store has been dropped.
    fn receive(&self) -> BoxFuture<Option<Vec<u8>>>;
}

/// Names a stored session. It is a one-way hash of the session's ID, and so no credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u128);

/// Names one run of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// A lease that has been started or extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewal {
    /// No other node can take this one's sessions for so long, from when [`Store::renew`] was called.
    pub term: Duration,
    /// The lease had ended, so some sessions may have been taken.
    pub lapsed: bool,
}

/// What [`Store::claim`] found.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// There is no such session, or it has expired.
    Absent,
    /// This node owns it now.
    Granted {
        /// The fencing token, which differs from that of any earlier owner that can still write.
        token: u64,
        /// That of the last write.
        sequence: u64,
        /// What the writes so far have left.
        bytes: Vec<u8>,
    },
    /// Another node owns it.
    HeldBy(NodeId),
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Absent => f.write_str("Absent"),
            Self::Granted {
                token,
                sequence,
                bytes,
            } => {
                write!(f, "Granted({token}, {sequence}, {} bytes)", bytes.len())
            }
            Self::HeldBy(node) => write!(f, "HeldBy({node:?})"),
        }
    }
}

/// A change to one stored session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    /// The session.
    pub key: Key,
    /// From [`Claim::Granted`], or 0 for a session that this node opened.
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

/// What became of a [`Write`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is durable.
    Stored,
    /// The stored session is not the one that this node has: it has another owner, or is gone.
    Fenced,
}
