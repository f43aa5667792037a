//! The server: one handler for every dialect and runtime.

mod accept;
mod announce;
pub(crate) mod buffers;
mod builder;
mod call;
mod connection;
mod exchange;
mod executor;
mod handler;
mod hooks;
pub mod hosted;
mod intake;
mod lifecycle;
mod pipe;
mod router;
mod serve;
mod shards;
mod stats;
mod stored;
#[cfg(feature = "tasks")]
pub(crate) mod tasks;
mod trace;
mod turns;
mod usage;
#[cfg(feature = "websocket")]
mod websocket;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::announce::Announcement;
pub use accept::bind;
pub use builder::{Builder, SessionEvent};
pub use call::{Call, Session};
pub use handler::Handler;
#[cfg(feature = "oauth")]
pub(crate) use intake::Protection;
use mcp_session_core::server::{Change, Config, Gate, Reason, Refusal, SessionId};
pub use router::{Router, Tools};
pub use stats::Stats;

/// A server for every revision of the protocol. Clones are handles to the same one.
///
/// An adapter's `serve` runs it. Keep a clone to announce changes, read statistics or shut it down.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

/// Every call changes the count of handles. The alignment keeps that off the cache lines that others read.
#[repr(align(128))]
struct Shared {
    gate: Arc<Gate>,
    handler: Arc<dyn Handler>,
    hooks: builder::Hooks,
    shards: Box<[shards::PaddedShard]>,
    totals: usage::Totals,
    lifecycle: lifecycle::Lifecycle,
    executor: executor::Slot,
    refusals: Mutex<BTreeMap<Reason, u64>>,
    stored: Option<Arc<stored::Stored>>,
    #[cfg(feature = "tasks")]
    tasks: Option<tasks::SharedTasks>,
}

impl Server {
    /// A server with no hooks: every caller is anonymous, and other paths get 404.
    pub fn new(config: Config, handler: impl Handler) -> Self {
        Self::builder(config, handler).build()
    }

    /// A server with hooks.
    pub fn builder(config: Config, handler: impl Handler) -> Builder {
        Builder::new(config, Arc::new(handler))
    }

    /// The settings, with the handler's capabilities filled in.
    pub fn config(&self) -> &Config {
        self.0.gate.config()
    }

    /// Tells every session and subscriber that should hear of `change`. It never waits for a client.
    ///
    /// With a store, every node does so. A session that was only stored, and the clients of a node that the
    /// message did not reach, are told later that anything may have changed.
    pub fn announce(&self, change: &Change) {
        Announcement::new(change, None).make_on_every_node(self);
    }

    /// Like [`Self::announce`], for the sessions and subscriptions of one principal.
    pub fn announce_to(&self, change: &Change, principal: &str) {
        Announcement::new(change, Some(principal)).make_on_every_node(self);
    }

    /// Gauges and counters. The cost does not grow with the load.
    pub fn stats(&self) -> Stats {
        Stats::of(self)
    }

    /// A session that is live on this node.
    pub fn session(&self, id: SessionId) -> Option<Session> {
        let session = Session::new(call::ShardHandle::new(self.clone(), self.shard_of(id)), id);
        session.info().is_some().then_some(session)
    }

    fn note_refusal(&self, refusal: &Refusal) {
        let reason = refusal.reason();
        *lock(&self.0.refusals).entry(reason).or_default() += 1;
        match reason {
            // Its message quotes a tool's argument, which may be a secret.
            Reason::HeaderMismatch => tracing::info!(?reason, "refused a request"),
            Reason::Path | Reason::Unauthenticated => tracing::debug!(?reason, "refused a request"),
            _ => tracing::info!(
                ?reason,
                status = reason.status(),
                "refused a request: {refusal}"
            ),
        }
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("config", self.config())
            .finish_non_exhaustive()
    }
}

/// No application code runs under our locks, so a poisoned one would be our own fault. Carrying on
/// keeps that from taking every other session with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
