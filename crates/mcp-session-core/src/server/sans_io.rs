//! A whole HTTP server for a host that has one thread, sockets and a clock.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::Serialize;
use slotmap::SecondaryMap;

use super::{
    Admitted, Call, Caller, Config, Connection, ConnectionId, Drain, Endpoint, Event, Eviction,
    ExchangeId, Gate, Notification, Occupancy, Phase, Progress, Refusal, Reply, RequestHead,
    Resolution, Response, SendError, Sender, Step, Usage,
};
use crate::entropy::Entropy;
use crate::{Grace, LogLevel, RpcError, Seed, Time};

/// What a [`Server`] wants from its host.
#[derive(Debug)]
#[non_exhaustive]
#[allow(
    clippy::large_enum_variant,
    reason = "boxing the call would cost each one an allocation"
)]
pub enum Action {
    /// Write [`Server::output`] until it is empty or the socket is full.
    Write(ConnectionId),
    /// Shut the socket's writing side, and go on reading. The peer may still be sending, and closing now
    /// would reset the connection, which can destroy the response. [`Action::Close`] follows.
    CloseWrite(ConnectionId),
    /// Close the socket. The ID is dead already.
    Close(ConnectionId),
    /// Say who sent this request, with [`Server::identify`], or turn it down with [`Server::answer`].
    Authenticate(ConnectionId, RequestHead),
    /// A request for another path, with its body: [`Server::answer`] it.
    OtherPath(ConnectionId, RequestHead, Vec<u8>),
    /// A request was turned away. This is only for the log.
    Refused(Refusal),
    /// How a request's session was looked for. This is only for the log.
    Resolved {
        /// The carriers and fallbacks that were tried, and what they found.
        resolution: Resolution,
        /// It should have named a session, and is served on its own response. That deserves a warning.
        lacks_session: bool,
    },
    /// A call to run, or other news of calls and sessions. It is [`Event::Output`] only for an
    /// exchange that the host opened itself, such as a pipe on [`Server::endpoint`].
    Event(Event),
}

struct Peer {
    http: Connection,
    exchange: Option<ExchangeId>,
    /// Its entry in [`Server::deadlines`].
    deadline: Option<Time>,
    /// Its part of [`Server::buffered`].
    buffered: usize,
    /// Whether the host has been told of the output that is waiting.
    is_writing: bool,
}

/// Bytes and timestamps in; bytes, [`Action`]s and the next deadline out.
///
/// The [module's page](super) shows the loop that drives it.
pub struct Server {
    gate: Arc<Gate>,
    endpoint: Endpoint,
    occupancy: Occupancy,
    peers: SecondaryMap<ConnectionId, Peer>,
    /// The connection that each exchange was opened for. An entry outlasts its exchange, so that a
    /// late event for it is not taken for one of the host's own.
    readers: SecondaryMap<ExchangeId, ConnectionId>,
    /// Connections that may be able to advance. They do so in [`Self::poll`], after the events that
    /// were ahead of them, so that a burst of messages shares one write.
    ready: VecDeque<ConnectionId>,
    deadlines: BTreeSet<(Time, ConnectionId)>,
    /// For the endpoint's deadlines.
    grace: Grace,
    drain: Option<Drain>,
    actions: VecDeque<Action>,
    /// The bytes that all connections hold.
    buffered: usize,
    /// The time of the last [`Self::poll`].
    polled_at: Time,
    scratch: Vec<u8>,
}

impl Server {
    /// A server with no connections.
    pub fn new(config: Config, seed: Seed) -> Self {
        let mut entropy = Entropy::new(seed);
        let gate = Arc::new(Gate::new(config, entropy.draw()));
        Self {
            endpoint: Endpoint::new(gate.clone(), entropy.draw()),
            occupancy: Occupancy::new(gate.config().limits.connections),
            gate,
            peers: SecondaryMap::new(),
            readers: SecondaryMap::new(),
            ready: VecDeque::new(),
            deadlines: BTreeSet::new(),
            grace: Grace::default(),
            drain: None,
            actions: VecDeque::new(),
            buffered: 0,
            polled_at: Time::EPOCH,
            scratch: Vec::new(),
        }
    }

    /// The sessions and calls, for everything that has no shortcut here: requests to clients,
    /// announcements, statistics and stores.
    pub fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    /// Whether to accept another connection. If not, ask again after the next [`Self::poll`].
    pub fn can_accept(&self) -> bool {
        self.occupancy.accepts_at() <= self.polled_at && self.phase() < Phase::Drained
    }

    /// Whether to read from a connection. If not, ask again after the next [`Self::poll`].
    pub fn wants_input(&self, id: ConnectionId) -> bool {
        let limits = &self.gate.config().limits;
        let peer = self.peers.get(id);
        peer.is_some_and(|peer| peer.http.wants_input(limits))
    }

    /// The bytes to write to a connection next.
    pub fn output(&self, id: ConnectionId) -> &[u8] {
        self.peers.get(id).map_or(&[], |peer| peer.http.output())
    }

    /// When to call [`Self::poll`] even if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let accepts_at = self.occupancy.accepts_at();
        let deadlines = [
            self.deadlines.first().map(|&(deadline, _)| deadline),
            self.endpoint.deadline().map(|due| self.grace.extend(due)),
            self.drain.map(|drain| drain.deadline()),
            (accepts_at > self.polled_at).then_some(accepts_at),
        ];
        let earliest = deadlines.into_iter().flatten().min()?;
        (earliest != Time::NEVER).then_some(earliest)
    }

    /// Takes a new connection.
    pub fn handle_accept(&mut self, now: Time, peer: Option<SocketAddr>) -> ConnectionId {
        let mut http = Connection::new(now, peer);
        http.set_phase(self.phase());
        let is_idle = |id| self.peers.get(id).is_some_and(|peer| peer.http.is_idle());
        let (id, eviction) = self.occupancy.accept(now, http.holder().clone(), is_idle);
        if let Some(eviction) = eviction {
            if eviction.connection.is_none() {
                let refusal = Refusal::overloaded(eviction.limit.name());
                http.refuse(now, &self.gate, &refusal);
                self.actions.push_back(Action::Refused(refusal));
            }
            self.evict(now, eviction);
        }
        let peer = Peer {
            http,
            exchange: None,
            deadline: None,
            buffered: 0,
            is_writing: false,
        };
        self.peers.insert(id, peer);
        self.ready.push_back(id);
        id
    }

    /// Takes bytes that were read from a connection.
    pub fn handle_input(&mut self, now: Time, id: ConnectionId, bytes: &[u8]) {
        self.with_peer(id, |peer, _| peer.http.receive(now, bytes));
    }

    /// Says that the first `len` bytes of [`Self::output`] have been written.
    pub fn handle_written(&mut self, now: Time, id: ConnectionId, len: usize) {
        self.with_peer(id, |peer, _| {
            peer.http.handle_written(now, len);
            peer.is_writing &= !peer.http.output().is_empty();
        });
    }

    /// Says that a connection has closed or broken.
    pub fn handle_close(&mut self, now: Time, id: ConnectionId) {
        let Some(peer) = self.peers.remove(id) else {
            return;
        };
        self.occupancy.remove(id);
        self.buffered -= peer.buffered;
        if let Some(deadline) = peer.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        if let Some(exchange) = peer.exchange {
            self.endpoint.handle_disconnect(now, exchange);
        }
    }

    /// Answers [`Action::Authenticate`]. `Caller::default()` is an anonymous caller.
    pub fn identify(&mut self, now: Time, id: ConnectionId, caller: Caller) {
        self.with_peer(id, |peer, gate| peer.http.identify(now, gate, caller));
    }

    /// Answers [`Action::OtherPath`], or turns down [`Action::Authenticate`].
    pub fn answer(&mut self, now: Time, id: ConnectionId, response: Response) {
        self.with_peer(id, |peer, gate| {
            if peer.exchange.is_none() {
                peer.http.respond(now, gate, response);
            }
        });
    }

    /// Gives a call its outcome.
    pub fn respond(
        &mut self,
        now: Time,
        call: &Call,
        returned: Result<Reply, RpcError>,
    ) -> Result<(), SendError> {
        let outcome = self.gate.encode(now, call, returned, &mut self.scratch);
        self.endpoint.respond(now, call.id(), outcome)
    }

    /// Reports a call's progress, if its client wants that.
    pub fn progress(
        &mut self,
        now: Time,
        call: &Call,
        progress: Progress<'_>,
    ) -> Result<(), SendError> {
        match Notification::progress(&mut self.scratch, call, progress) {
            Some(notification) => self.endpoint.send(now, call.into(), &notification),
            None => self.endpoint.check_call(call.id()),
        }
    }

    /// Sends a log message for a call or a session, if its client wants this level.
    pub fn log(
        &mut self,
        now: Time,
        sender: impl Into<Sender>,
        level: LogLevel,
        data: &impl Serialize,
    ) -> Result<(), SendError> {
        let notification = Notification::log(&mut self.scratch, level, None, data)?;
        self.endpoint.send(now, sender.into(), &notification)
    }

    /// Starts to drain: see [`Endpoint::shut_down`]. Each connection closes after its current
    /// request. After [`Limits::drain_timeout`](super::Limits::drain_timeout), the calls that still
    /// run get an error, and the remaining connections close.
    pub fn shut_down(&mut self, now: Time) {
        self.endpoint.shut_down(now);
        if self.drain.is_none() {
            self.drain = Some(Drain::new(now, &self.gate.config().limits));
            self.announce_phase();
        }
    }

    /// Does what is due, and gives the next thing for the host to do. Call it until it gives `None`.
    pub fn poll(&mut self, now: Time) -> Option<Action> {
        self.polled_at = now;
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            if let Some(event) = self.endpoint.poll_event() {
                match event {
                    Event::Output(exchange) if self.readers.contains_key(exchange) => {
                        self.ready.push_back(self.readers[exchange]);
                    }
                    event => return Some(Action::Event(event)),
                }
            } else if let Some(deadline) = self.endpoint.deadline()
                && self.grace.has_passed(now, deadline)
            {
                self.endpoint.handle_timeout(now);
            } else if let Some(id) = self.ready.pop_front() {
                self.advance(now, id);
            } else if let Some(&(deadline, id)) = self.deadlines.first()
                && deadline <= now
            {
                self.advance(now, id);
            } else if let Some(drain) = &mut self.drain
                && drain.phase() < Phase::Stopped
                && drain.deadline() <= now
            {
                drain.advance(now);
                self.endpoint.close(now);
                self.announce_phase();
            } else {
                return None;
            }
        }
    }

    fn phase(&self) -> Phase {
        self.drain.map_or(Phase::Serving, |drain| drain.phase())
    }

    fn announce_phase(&mut self) {
        let phase = self.phase();
        for (id, peer) in &mut self.peers {
            peer.http.set_phase(phase);
            self.ready.push_back(id);
        }
    }

    fn with_peer(&mut self, id: ConnectionId, change: impl FnOnce(&mut Peer, &Gate)) {
        if let Some(peer) = self.peers.get_mut(id) {
            change(peer, &self.gate);
            self.ready.push_back(id);
        }
    }

    /// Takes one step on a connection.
    fn advance(&mut self, now: Time, id: ConnectionId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        match peer.http.step(now, &self.gate) {
            Step::Read | Step::Write | Step::Preflight(..) => {}
            Step::Wait => {
                if let Some(exchange) = peer.exchange {
                    let poll = |out: &mut _| self.endpoint.poll_output(now, exchange, out);
                    if peer.http.pull(now, poll) {
                        peer.exchange = None;
                        self.ready.push_back(id);
                    }
                }
            }
            Step::Authenticate(head) => self.actions.push_back(Action::Authenticate(id, head)),
            Step::OtherPath(head, body) => {
                self.actions.push_back(Action::OtherPath(id, head, body));
            }
            Step::Admitted(request) => {
                // The body has left the connection, and must not count twice.
                self.recount(now, id);
                self.open_exchange(now, id, *request);
            }
            Step::Refused(_, refusal) => {
                if let Some(stand_in) = refusal.stand_in()
                    && let Ok(exchange) = self.endpoint.handle_request(now, &mut stand_in.clone())
                {
                    self.readers.insert(exchange, id);
                    self.endpoint.handle_disconnect(now, exchange);
                }
                self.actions.push_back(Action::Refused(refusal));
            }
            Step::CloseWrite => self.actions.push_back(Action::CloseWrite(id)),
            Step::Close => {
                self.handle_close(now, id);
                self.actions.push_back(Action::Close(id));
            }
        }
        self.recount(now, id);
        self.schedule(id);
    }

    fn open_exchange(&mut self, now: Time, id: ConnectionId, mut request: Admitted) {
        self.endpoint.set_usage_elsewhere(Usage {
            buffered_bytes: self.buffered,
            ..Usage::default()
        });
        let opened = self.endpoint.handle_request(now, &mut request);
        if !request.resolution().carriers_tried().is_empty() {
            self.actions.push_back(Action::Resolved {
                resolution: request.resolution().clone(),
                lacks_session: opened.is_ok() && request.lacks_session(&self.gate),
            });
        }
        match opened {
            Ok(exchange) => {
                self.readers.insert(exchange, id);
                self.with_peer(id, |peer, _| peer.exchange = Some(exchange));
            }
            Err(refusal) => {
                self.with_peer(id, |peer, gate| peer.http.refuse(now, gate, &refusal));
                self.actions.push_back(Action::Refused(refusal));
            }
        }
    }

    /// Records what a connection holds, and keeps all connections within the buffer budget.
    fn recount(&mut self, now: Time, id: ConnectionId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        peer.http.release_memory(drop);
        self.buffered -= peer.buffered;
        peer.buffered = peer.http.buffered();
        self.buffered += peer.buffered;
        self.occupancy.set_holder(id, peer.http.holder());
        self.occupancy.set_buffered(id, peer.http.evictable_bytes());

        let total = self.buffered + self.endpoint.usage().buffered_bytes;
        while let Some(eviction) = self
            .occupancy
            .free_buffers(&self.gate.config().limits, total)
        {
            self.evict(now, eviction);
        }
    }

    /// Tells the host of new output, and notes the connection's deadline.
    fn schedule(&mut self, id: ConnectionId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        if !peer.is_writing && !peer.http.output().is_empty() {
            peer.is_writing = true;
            self.actions.push_back(Action::Write(id));
        }
        if let Some(old) = peer.deadline {
            self.deadlines.remove(&(old, id));
        }
        peer.deadline = peer.http.deadline(&self.gate.config().limits);
        if let Some(new) = peer.deadline {
            self.deadlines.insert((new, id));
        }
    }

    fn evict(&mut self, now: Time, eviction: Eviction) {
        self.endpoint
            .note_limit(now, eviction.limit, &eviction.holder);
        let Some(id) = eviction.connection else {
            return;
        };
        let mut refusal = None;
        self.with_peer(id, |peer, gate| {
            refusal = peer.http.evict(now, gate, eviction.limit);
        });
        self.actions.extend(refusal.map(Action::Refused));
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("connections", &self.peers.len())
            .field("endpoint", &self.endpoint)
            .finish()
    }
}
