//! A server's use of a [`Store`]. The rules are in the core's `cluster` module, and this runs them.
//!
//! | File | Does |
//! |---|---|
//! | `store_task` | runs the store's operations, and answers where sessions are |
//! | `deferred` | sees through a request that cannot be served from memory at once |
//! | `relay`, `owner` | the two ends of a request that is passed to another node |
//! | `tasks` | lends the store and the links to the Tasks extension |
//! | `network`, `seal` | carry messages between nodes |

mod deferred;
mod mailbox;
mod network;
mod owner;
mod relay;
mod seal;
mod store_task;
#[cfg(feature = "tasks")]
pub(super) mod tasks;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Config, Endpoint};

pub(super) use self::deferred::DeferredExchange;
use self::network::Network;
pub(super) use self::relay::RelayedResponse;
use super::Server;
use super::announce::Announcement;
use crate::clock;
use crate::store::Store;

/// How long a shutdown waits for the store to take the last writes, if it has stopped taking any.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a shutdown looks whether it has.
const LEAVE_CHECK: Duration = Duration::from_millis(2);

/// A store, with the ways into the code that uses it. Only [`Self::new`] names that code, so the linker leaves
/// it out of a program that has no store. That is a sixth of a small server.
pub(super) struct ChosenStore {
    store: Box<dyn Store>,
    entry_points: EntryPoints,
}

struct EntryPoints {
    start: fn(&Server),
    defer: fn(&Server, usize, Admitted) -> Box<DeferredExchange>,
}

impl ChosenStore {
    pub(super) fn new(store: impl Store) -> Self {
        Self {
            store: Box::new(store),
            entry_points: EntryPoints {
                start: start_tasks,
                defer: deferred::defer,
            },
        }
    }
}

/// What a server with a store has, besides its shards.
pub(super) struct Stored {
    entry_points: EntryPoints,
    store: Arc<dyn Store>,
    task: store_task::Handle,
    /// `None` if the store serves one node.
    network: Option<Arc<Network>>,
    open_exchange: OpenExchange,
}

/// Each exchange that no shard knows of holds a clone of this, so that a drain can wait for them all.
#[derive(Clone, Default)]
struct OpenExchange(Arc<()>);

impl Stored {
    pub(super) fn new(chosen: ChosenStore, config: &Config) -> Self {
        let store = Arc::from(chosen.store);
        Self {
            entry_points: chosen.entry_points,
            network: Network::new(&store, config).map(Arc::new),
            task: store_task::Handle::new(),
            store,
            open_exchange: OpenExchange::default(),
        }
    }

    fn of(server: &Server) -> &Self {
        let stored = server.0.stored.as_ref();
        stored.expect("only a server with a store comes here")
    }
}

/// What a server with a store keeps under each shard's lock.
#[derive(Default)]
pub(super) struct StoredShard {
    /// Before this time, a request need not ask where its session is.
    owned_until: Time,
    /// The store's task, while it waits for this shard to have a write.
    store_task: Option<Waker>,
}

impl StoredShard {
    /// Whether `request` can be served without asking the store.
    pub(super) fn can_serve(&self, now: Time, endpoint: &Endpoint, request: &Admitted) -> bool {
        can_serve_until(self.owned_until, now, endpoint, request)
    }

    pub(super) fn take_store_task(&mut self) -> Option<Waker> {
        self.store_task.take()
    }
}

/// Whether `request` can be served, given that its session is surely this node's before `until`.
fn can_serve_until(until: Time, now: Time, endpoint: &Endpoint, request: &Admitted) -> bool {
    match request.resolution().session() {
        Some(session) => now < until && endpoint.session(session).is_some(),
        None => now < until || !request.involves_session(endpoint.gate()),
    }
}

/// Starts the tasks that a store needs, if there is one. They do not keep the server alive.
pub(super) fn start(server: &Server) {
    if let Some(stored) = &server.0.stored {
        (stored.entry_points.start)(server);
    }
}

fn start_tasks(server: &Server) {
    store_task::start(server);
    if Stored::of(server).network.is_some() {
        network::start(server);
    }
}

/// Lets `request` wait for its session.
pub(super) fn defer(server: &Server, shard: usize, request: Admitted) -> Box<DeferredExchange> {
    (Stored::of(server).entry_points.defer)(server, shard, request)
}

/// Has the other nodes announce `change` too.
pub(super) fn announce(server: &Server, change: &Announcement) {
    if let Some(stored) = &server.0.stored
        && let Some(network) = &stored.network
    {
        network.announce(Some(change));
    }
}

/// From now on this node claims no session, and ends the listen streams that it relays.
pub(super) fn start_drain(server: &Server) {
    if let Some(stored) = &server.0.stored {
        stored.task.drain();
        if let Some(network) = &stored.network {
            network.wake_links();
        }
    }
}

/// Whether a request is deferred, or its response is being relayed.
pub(super) fn has_open_exchanges(server: &Server) -> bool {
    let stored = server.0.stored.as_ref();
    stored.is_some_and(|stored| Arc::strong_count(&stored.open_exchange.0) > 1)
}

/// During a drain, lets other nodes have the sessions that this one is done with.
pub(super) fn release_idle_sessions(server: &Server) {
    if server.0.stored.is_some() {
        server.each_shard(|shard| shard.endpoint.release_idle(clock::now()));
    }
}

/// After the endpoints have closed, waits until the store and the other nodes have the last of it.
pub(super) async fn leave(server: &Server) {
    let Some(stored) = &server.0.stored else {
        return;
    };
    let started = clock::now();
    stored.task.leave();
    if !wait_to_leave(server, started, || stored.task.has_left()).await {
        return tracing::warn!(
            "the store did not take the last writes in time: other nodes must wait for the lease"
        );
    }
    let Some(network) = &stored.network else {
        return;
    };
    // The last responses need the other nodes' acknowledgements, so this node listens until they are out.
    let has_sent_all = wait_to_leave(server, started, || !network.is_serving()).await;
    if has_sent_all && network.stop_listening() {
        wait_to_leave(server, started, || network.has_answered_all()).await;
    }
}

/// Returns `false` if the time is up before `is_done` holds.
async fn wait_to_leave(server: &Server, started: Time, is_done: impl Fn() -> bool) -> bool {
    while !is_done() {
        let last_progress = started.max(Stored::of(server).task.committed_at());
        if clock::now() >= last_progress + LEAVE_TIMEOUT {
            return false;
        }
        server.sleep(LEAVE_CHECK).await;
    }
    true
}
