//! What a store supplies, so that sessions outlive the process. `mcp-session-store` has two.
//!
//! A store keeps opaque bytes for each session, and says which node owns it. Only the owner has the
//! session in memory, and only the owner's writes count. A node owns its sessions until it releases them,
//! or until its lease lapses and another node claims them.
//!
//! A server has at most one of a store's operations running, so each should be short: see
//! [`Verdict::Partial`] and [`Claim::Partial`]. After an error it refuses requests that need a session, and
//! tries again until the store answers.

use std::io;
use std::sync::Arc;

pub use mcp_session_core::cluster::{
    Claim, Findings, Key, NodeId, Renewal, Upkeep, Verdict, Write,
};
pub use mcp_session_core::server::Edit;
use mcp_session_core::server::StateKey;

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
    ///
    /// If a write is fenced and the next renewal has not [lapsed](Renewal::lapsed), the node takes it that
    /// the store has lost data, and stores the session again.
    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>>;

    /// Follows a renewal. By default it finds nothing, and so the events of a session that has no owner
    /// stay until the session expires.
    fn upkeep(&self, upkeep: Upkeep) -> Outcome<Findings> {
        drop(upkeep);
        Box::pin(async { Ok(Findings::default()) })
    }

    /// The server has shut down, and released every session. The process may now exit without dropping
    /// the store.
    fn close(&self) -> Outcome<()> {
        Box::pin(async { Ok(()) })
    }

    /// The way to the other nodes, if the store can have any.
    fn peers(&self) -> Option<&dyn Peers> {
        None
    }
}

/// Carries messages between the nodes of a store. Requests in them are sealed, and responses' bodies are not.
///
/// Messages may be lost, but those from one node to one destination arrive in order.
pub trait Peers: Send + Sync {
    /// This node.
    fn node(&self) -> NodeId;

    /// Sends `message` to one node, or to all. It is queued before this returns, without blocking, and goes
    /// whether or not the future is polled. `Ok(false)` means that it surely reached nobody, so that the requests
    /// in it are sent again.
    fn send(&self, to: Option<NodeId>, message: Vec<u8>) -> Outcome<bool>;

    /// The next message for this node; `None` once the store has been dropped, or has stopped listening.
    fn receive(&self) -> BoxFuture<Option<Vec<u8>>>;

    /// This node is about to exit. From some moment on, sends to it give `Ok(false)`, and [`Self::receive`]
    /// ends after the messages from before then. So no request is left unanswered.
    ///
    /// By default it returns `false`, which says that the transport cannot do this.
    fn stop_listening(&self) -> bool {
        false
    }
}
