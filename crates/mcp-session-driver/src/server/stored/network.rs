//! Carries links and announcements between this node and the others, over the store's transport.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use mcp_session_core::cluster::{
    Delivery, KnownOwners, LinkEvent, LinkId, Links, Message, NodeId, Piece,
};
use mcp_session_core::server::{Config, SessionId, StateKey};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::mailbox::Mailbox;
use super::seal::{Opener, Sealer, Unopened};
use super::{Stored, owner};
use crate::clock;
use crate::server::announce::Announcement;
use crate::server::{Server, Shared, lock};
use crate::store::{Peers, Store};
use crate::wait::yield_now;

/// The start of the sealed part of each message.
#[derive(Serialize, Deserialize)]
enum Envelope {
    /// The frames of links follow.
    Links { from: NodeId, to: NodeId },
    /// How many changes the sender has announced, with the last if it is new. The count goes out again with
    /// every heartbeat, so that a node finds out that it has missed one.
    Announced {
        from: NodeId,
        count: u64,
        change: Option<Announcement>,
    },
}

pub(super) struct Network {
    store: Arc<dyn Store>,
    key: StateKey,
    state: Mutex<State>,
    known_owners: Mutex<KnownOwners>,
    announcer: Mutex<Announcer>,
}

struct State {
    links: Links,
    mailboxes: HashMap<LinkId, Arc<Mailbox<LinkEvent>>>,
    /// The task that sends, while it waits for a message.
    sender: Option<Waker>,
    has_received_all: bool,
}

/// Announcements may take another way than links' messages, so they are sealed in a series of their own.
struct Announcer {
    sealer: Sealer,
    count: u64,
}

/// One end of a link. Dropping it closes the link.
pub(super) struct Link {
    network: Arc<Network>,
    id: LinkId,
    events: Arc<Mailbox<LinkEvent>>,
}

/// A request that another node has relayed to this one.
struct Arrival(Link, Vec<u8>);

impl Network {
    /// `None` if the store has no peers.
    pub(super) fn new(store: &Arc<dyn Store>, config: &Config) -> Option<Self> {
        store.peers()?;
        let key = config.state_key.clone();
        let key = key.expect("`Builder::store` has set it");
        Some(Self {
            store: store.clone(),
            state: Mutex::new(State {
                links: Links::new(Duration::from_secs(5)),
                mailboxes: HashMap::new(),
                sender: None,
                has_received_all: false,
            }),
            known_owners: Mutex::default(),
            announcer: Mutex::new(Announcer {
                sealer: new_sealer(&key),
                count: 0,
            }),
            key,
        })
    }

    /// Whether another node still waits for something from this one.
    pub(super) fn is_serving(&self) -> bool {
        lock(&self.state).links.is_serving()
    }

    /// See [`Peers::stop_listening`].
    pub(super) fn stop_listening(&self) -> bool {
        self.peers().stop_listening()
    }

    /// Whether no more requests can arrive, and each that did has had its answer.
    pub(super) fn has_answered_all(&self) -> bool {
        let state = lock(&self.state);
        state.has_received_all && !state.links.is_serving()
    }

    /// Wakes each task that waits on a link.
    pub(super) fn wake_links(&self) {
        let state = lock(&self.state);
        let mailboxes = state.mailboxes.values();
        let readers = Vec::from_iter(mailboxes.filter_map(|mailbox| mailbox.take_reader()));
        drop(state);
        for reader in readers {
            reader.wake();
        }
    }

    /// The node that the session was last found on, unless that node has gone quiet.
    pub(super) fn likely_owner(&self, session: SessionId) -> Option<NodeId> {
        let owner = lock(&self.known_owners).get(session)?;
        let is_alive = lock(&self.state).links.is_alive(clock::now(), owner);
        is_alive.then_some(owner)
    }

    pub(super) fn remember_owner(&self, session: SessionId, owner: NodeId) {
        lock(&self.known_owners).insert(session, owner);
    }

    pub(super) fn forget_owner(&self, session: SessionId) {
        lock(&self.known_owners).remove(session);
    }

    /// Sends `request` to `owner` on a new link.
    pub(super) fn open(self: &Arc<Self>, owner: NodeId, request: Vec<u8>) -> Link {
        let mut link = None;
        self.change(|state| {
            let id = state.links.open(clock::now(), owner, request);
            link = Some(state.attach(self, id));
        });
        link.expect("the change has run")
    }

    /// Has every other node announce `change` too. With none, it only repeats the count.
    pub(super) fn announce(&self, change: Option<&Announcement>) {
        let mut announcer = lock(&self.announcer);
        if change.is_some() {
            announcer.count += 1;
        }
        if announcer.count > 0 {
            let envelope = Envelope::Announced {
                from: self.peers().node(),
                count: announcer.count,
                change: change.cloned(),
            };
            let sealed = seal(&mut announcer.sealer, &envelope, &Message::default());
            drop(self.peers().send(None, sealed));
        }
    }

    fn of(server: &Server) -> &Arc<Self> {
        let network = Stored::of(server).network.as_ref();
        network.expect("only a server with peers comes here")
    }

    fn peers(&self) -> &dyn Peers {
        self.store.peers().expect("a store keeps its peers")
    }

    /// Does `work` under the lock, and then wakes the tasks that it concerns. Returns the requests that
    /// have arrived, which only a message can bring.
    fn change(self: &Arc<Self>, work: impl FnOnce(&mut State)) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        let mut wakers = SmallVec::<[Waker; 2]>::new();
        let mut state = lock(&self.state);
        work(&mut state);
        while let Some((id, event)) = state.links.poll_event() {
            if let LinkEvent::Request(bytes) = event {
                arrivals.push(Arrival(state.attach(self, id), bytes));
            } else if let Some(mailbox) = state.mailboxes.get(&id) {
                wakers.extend(mailbox.push(event));
            }
        }
        if state.links.has_message() {
            wakers.extend(state.sender.take());
        }
        drop(state);
        for waker in wakers {
            waker.wake();
        }
        arrivals
    }
}

/// So that the task that sends ends with the server.
impl Drop for State {
    fn drop(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }
}

impl State {
    fn attach(&mut self, network: &Arc<Network>, id: LinkId) -> Link {
        let events = Arc::new(Mailbox::new());
        self.mailboxes.insert(id, events.clone());
        Link {
            network: network.clone(),
            id,
            events,
        }
    }
}

impl Link {
    pub(super) async fn next(&self) -> LinkEvent {
        self.events.take().await
    }

    pub(super) fn poll_next(&self, cx: &Context<'_>) -> Poll<LinkEvent> {
        self.events.poll_take(cx)
    }

    pub(super) fn ask_for_more(&self) {
        self.network
            .change(|state| state.links.ask_for_more(self.id));
    }

    pub(super) fn respond(&self, piece: Piece) {
        self.network
            .change(|state| state.links.respond(self.id, piece));
    }

    pub(super) fn decline(self) {
        self.network.change(|state| state.links.decline(self.id));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.network.change(|state| {
            state.mailboxes.remove(&self.id);
            state.links.close(self.id);
        });
    }
}

fn new_sealer(key: &StateKey) -> Sealer {
    let seed = clock::seed();
    Sealer::new(key, std::array::from_fn(|at| seed[at]))
}

fn seal(sealer: &mut Sealer, envelope: &Envelope, message: &Message) -> Vec<u8> {
    let mut secret = postcard::to_allocvec(envelope).expect("an envelope always serialises");
    secret.extend_from_slice(&message.secret);
    sealer.seal(&secret, &message.clear)
}

/// Starts the tasks that send, receive and keep the heartbeat. They do not keep the server alive.
pub(super) fn start(server: &Server) {
    let network = Network::of(server);
    let send = send(Arc::downgrade(network), new_sealer(&network.key));
    let receiver = Receiver {
        opener: Opener::new(&network.key),
        announced: HashMap::new(),
    };
    let executor = server.executor();
    executor.spawn(Box::pin(send));
    executor.spawn(Box::pin(receiver.run(Arc::downgrade(&server.0))));
    executor.spawn(Box::pin(keep_heartbeat(Arc::downgrade(&server.0))));
}

async fn send(network: Weak<Network>, mut sealer: Sealer) {
    while let Some(network) = wait_for_message(&network).await {
        // The other tasks that are ready to run get to add their frames.
        yield_now().await;
        let messages: Vec<_> = {
            let mut state = lock(&network.state);
            std::iter::from_fn(|| state.links.poll_message()).collect()
        };
        let from = network.peers().node();
        let mut outcomes = Vec::new();
        for (to, message) in messages {
            let sealed = seal(&mut sealer, &Envelope::Links { from, to }, &message);
            outcomes.push((to, network.peers().send(Some(to), sealed)));
        }
        for (to, outcome) in outcomes {
            let delivery = match outcome.await {
                Ok(true) => Delivery::Sent,
                Ok(false) => Delivery::Unreachable,
                Err(_) => Delivery::Unknown,
            };
            network.change(|state| state.links.handle_delivery(to, delivery));
        }
    }
}

/// `None` once the server is gone.
async fn wait_for_message(network: &Weak<Network>) -> Option<Arc<Network>> {
    poll_fn(|cx| {
        let Some(network) = network.upgrade() else {
            return Poll::Ready(None);
        };
        let mut state = lock(&network.state);
        if !state.links.has_message() {
            state.sender = Some(cx.waker().clone());
            return Poll::Pending;
        }
        drop(state);
        Poll::Ready(Some(network))
    })
    .await
}

async fn keep_heartbeat(shared: Weak<Shared>) {
    while let Some(server) = shared.upgrade().map(Server) {
        let network = Network::of(&server);
        let term = Stored::of(&server).task.term();
        network.announce(None);
        network.change(|state| {
            state.links.set_term(term);
            state.links.handle_heartbeat(clock::now());
        });
        let interval = lock(&network.state).links.heartbeat_interval();
        let pause = server.sleep(interval);
        drop(server);
        pause.await;
    }
}

struct Receiver {
    opener: Opener,
    /// The count of announcements that each node last gave.
    announced: HashMap<NodeId, u64>,
}

impl Receiver {
    async fn run(mut self, shared: Weak<Shared>) {
        while let Some(server) = shared.upgrade().map(Server) {
            let next = Network::of(&server).peers().receive();
            drop(server);
            let message = next.await;
            let Some(server) = shared.upgrade().map(Server) else {
                return;
            };
            let Some(message) = message else {
                lock(&Network::of(&server).state).has_received_all = true;
                return;
            };
            if let Err(cause) = self.handle_message(&server, &message) {
                tracing::error!("ignored a message from another node: {cause}");
            }
        }
    }

    fn handle_message(&mut self, server: &Server, message: &[u8]) -> Result<(), Unopened> {
        let (secret, clear) = self.opener.open(message)?;
        let (envelope, secret) =
            postcard::take_from_bytes(&secret).map_err(|_| Unopened::Format)?;
        let network = Network::of(server);
        let this_node = network.peers().node();
        match envelope {
            Envelope::Links { from, to } if to == this_node => {
                let now = clock::now();
                let arrivals =
                    network.change(|state| state.links.handle_message(now, from, secret, clear));
                for Arrival(link, bytes) in arrivals {
                    let serve = owner::serve(server.clone(), link, bytes);
                    server.executor().spawn(Box::pin(serve));
                }
            }
            Envelope::Announced {
                from,
                count,
                change,
            } if from != this_node => {
                let known = self.announced.insert(from, count).unwrap_or(0);
                if known + u64::from(change.is_some()) != count {
                    server.each_shard(|shard| shard.endpoint.announce_everything(clock::now()));
                } else if let Some(change) = change {
                    change.make_here(server);
                }
            }
            Envelope::Links { .. } | Envelope::Announced { .. } => {}
        }
        Ok(())
    }
}
