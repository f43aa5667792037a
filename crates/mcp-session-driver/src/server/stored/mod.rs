//! A server's use of a [`Store`]: one task keeps it up to date, and requests for sessions that are not in
//! memory wait for that task, or are passed to the node that has them.

mod detour;
mod keeper;
mod letters;
mod links;
mod relay;
mod seal;

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{
    Admitted, Config, Endpoint, ExchangeId, RestoreError, SessionId, StateKey,
};
use slotmap::SecondaryMap;

use super::{Server, lock};
use crate::clock;
use crate::store::{NodeId, Store};

/// How long a shutdown waits for the store to take the last writes, and how often it looks.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_CHECK: Duration = Duration::from_millis(2);
/// A longer lease counts as this long, for the waits that are measured in leases.
const LONGEST_TERM: Duration = Duration::from_secs(30);

pub(super) struct Stored {
    store: Box<dyn Store>,
    desk: Mutex<Desk>,
    links: Mutex<links::Links>,
    /// How many changes this node has announced.
    announced: Mutex<u64>,
    sealer: Mutex<seal::Sealer>,
}

/// What the keeper shares with other tasks.
#[derive(Default)]
struct Desk {
    keeper: Option<Waker>,
    inquiries: Inquiries,
    term: Option<Duration>,
    is_down: bool,
    /// The server has closed; and then, the store has all its sessions back.
    is_leaving: bool,
    has_left: bool,
}

/// Who waits to hear where each session is. `None` waits only for the lease.
type Inquiries = HashMap<Option<SessionId>, Vec<Arc<Mutex<Inquiry>>>>;

enum Inquiry {
    Waiting(Waker),
    Answered(Place),
}

/// Where a session is.
#[derive(Clone, Copy)]
enum Place {
    /// In memory, at least when the keeper looked.
    Here,
    Absent,
    Elsewhere(NodeId),
    Unreadable(RestoreError),
    Unreachable,
}

/// A shard's part.
#[derive(Default)]
pub(super) struct StoredShard {
    /// Until this time no other node can have taken its sessions.
    owned_until: Time,
    pub(super) keeper: Option<Waker>,
    /// The tasks that feed deferred exchanges.
    pub(super) feeders: SecondaryMap<ExchangeId, Waker>,
}

impl StoredShard {
    /// Whether `request` can be served without asking the store.
    pub(super) fn can_serve(&self, now: Time, endpoint: &Endpoint, request: &Admitted) -> bool {
        match request.resolution().session() {
            Some(session) => now < self.owned_until && endpoint.session(session).is_some(),
            None => now < self.owned_until || !request.involves_session(endpoint.gate()),
        }
    }
}

impl Stored {
    pub(super) fn new(store: Box<dyn Store>, config: &Config) -> Self {
        let seed = clock::seed();
        Self {
            store,
            desk: Mutex::default(),
            links: Mutex::new(links::Links::new()),
            announced: Mutex::default(),
            sealer: Mutex::new(seal::Sealer::new(
                state_key(config),
                std::array::from_fn(|at| seed[at]),
            )),
        }
    }

    fn term(&self) -> Duration {
        lock(&self.desk)
            .term
            .map_or(LEAVE_TIMEOUT, |term| term.min(LONGEST_TERM))
    }

    /// How often the lease is renewed, and peers are told that this node lives.
    fn beat(&self) -> Duration {
        (self.term() / 5).min(Duration::from_secs(1))
    }

    /// Has the keeper find a session, and load it if no other node has it.
    async fn find(&self, session: Option<SessionId>) -> Place {
        let inquiry = Arc::new(Mutex::new(Inquiry::Waiting(Waker::noop().clone())));
        let keeper = match &mut *lock(&self.desk) {
            desk if desk.is_down || desk.is_leaving => return Place::Unreachable,
            desk => {
                desk.inquiries
                    .entry(session)
                    .or_default()
                    .push(inquiry.clone());
                desk.keeper.take()
            }
        };
        keeper.into_iter().for_each(Waker::wake);
        poll_fn(|cx| match &mut *lock(&inquiry) {
            Inquiry::Answered(place) => Poll::Ready(*place),
            Inquiry::Waiting(waker) => {
                waker.clone_from(cx.waker());
                Poll::Pending
            }
        })
        .await
    }
}

impl Server {
    fn stored(&self) -> &Arc<Stored> {
        self.0
            .stored
            .as_ref()
            .expect("only a server with a store comes here")
    }

    /// Starts the tasks that a store needs, if there is one. They do not keep the server alive.
    pub(super) fn start_storing(&self) {
        let Some(stored) = &self.0.stored else { return };
        let server = || Arc::downgrade(&self.0);
        self.executor().spawn(Box::pin(keeper::run(server())));
        if stored.store.peers().is_some() {
            self.executor().spawn(Box::pin(letters::listen(
                server(),
                state_key(self.config()).clone(),
            )));
            self.executor().spawn(Box::pin(links::keep_pulse(server())));
        }
    }

    /// During a drain, lets other nodes have the sessions that this one is done with.
    pub(super) fn release_idle_sessions(&self) {
        if self.0.stored.is_some() {
            self.each_shard(|shard| shard.endpoint.release_idle(clock::now()));
        }
    }

    /// After the endpoints have closed, waits until the store and the other nodes have the last of it.
    pub(super) async fn leave_store(&self) {
        let Some(stored) = &self.0.stored else { return };
        let keeper = {
            let mut desk = lock(&stored.desk);
            desk.is_leaving = true;
            desk.keeper.take()
        };
        keeper.into_iter().for_each(Waker::wake);
        let deadline = clock::now() + LEAVE_TIMEOUT;
        while !lock(&stored.desk).has_left || lock(&stored.links).is_serving() {
            if clock::now() >= deadline {
                return tracing::warn!(
                    "the store did not take the last writes in time: other nodes must wait for the lease"
                );
            }
            self.sleep(LEAVE_CHECK).await;
        }
    }
}

fn state_key(config: &Config) -> &StateKey {
    config
        .state_key
        .as_ref()
        .expect("`Builder::store` has set it")
}

/// `work`'s output, or `None` if `stop` finishes first.
async fn until<T>(stop: impl Future<Output: Sized>, work: impl Future<Output = T>) -> Option<T> {
    let (mut stop, mut work) = (pin!(stop), pin!(work));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Pending => stop.as_mut().poll(cx).map(|_| None),
        done => done.map(Some),
    })
    .await
}
