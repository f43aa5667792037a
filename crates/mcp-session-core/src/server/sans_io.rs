//! A whole HTTP server for a host that has one thread, sockets and a clock.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::Serialize;
use slotmap::{SecondaryMap, SlotMap};

use super::{
    Call, Caller, Config, Connection, Endpoint, Event, ExchangeId, Gate, LINGER, Notification,
    Progress, Refusal, Reply, RequestHead, Resolution, Response, SendError, Sender, Step, Usage,
};
use crate::entropy::Entropy;
use crate::{LogLevel, RpcError, Seed, Time};

slotmap::new_key_type! {
    /// One connection of a [`Server`].
    pub struct ConnectionId;
}

impl ConnectionId {
    /// The ID as a number, for a poller's token.
    pub fn to_bits(self) -> u64 {
        slotmap::Key::data(&self).as_ffi()
    }

    /// The ID that [`Self::to_bits`] gave this number for.
    pub fn from_bits(bits: u64) -> Self {
        slotmap::KeyData::from_ffi(bits).into()
    }
}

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
    /// A call to run, or other news of calls and sessions. It is never [`Event::Output`].
    Event(Event),
}

struct Peer {
    http: Connection,
    exchange: Option<ExchangeId>,
    out: Vec<u8>,
    written: usize,
    last_write: Time,
    deadline: Time,
    buffered: usize,
    lingers_until: Option<Time>,
}

/// Bytes and timestamps in; bytes, [`Action`]s and the next deadline out.
///
/// The [module's page](super) shows the loop that drives it.
pub struct Server {
    gate: Arc<Gate>,
    endpoint: Endpoint,
    peers: SlotMap<ConnectionId, Peer>,
    readers: SecondaryMap<ExchangeId, ConnectionId>,
    /// Connections that may be able to advance. They do so in [`Self::poll`], after the events that
    /// were ahead of them, so that a burst of messages shares one write.
    ready: VecDeque<ConnectionId>,
    deadlines: BTreeSet<(Time, ConnectionId)>,
    actions: VecDeque<Action>,
    buffered: usize,
    scratch: Vec<u8>,
}

impl Server {
    /// A server with no connections.
    pub fn new(config: Config, seed: Seed) -> Self {
        let mut entropy = Entropy::new(seed);
        let gate = Arc::new(Gate::new(config, entropy.draw()));
        Self {
            endpoint: Endpoint::new(gate.clone(), entropy.draw()),
            gate,
            peers: SlotMap::default(),
            readers: SecondaryMap::new(),
            ready: VecDeque::new(),
            deadlines: BTreeSet::new(),
            actions: VecDeque::new(),
            buffered: 0,
            scratch: Vec::new(),
        }
    }

    /// The sessions and calls, for everything that has no shortcut here: requests to clients,
    /// announcements, statistics and stores.
    pub fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    /// Whether another connection is within [`Limits::connections`](super::Limits::connections).
    pub fn can_accept(&self) -> bool {
        self.peers.len() < self.gate.config().limits.connections
    }

    /// Whether to read from a connection. If not, ask again after the next [`Self::poll`].
    pub fn wants_input(&self, id: ConnectionId) -> bool {
        self.peers.get(id).is_some_and(|peer| {
            peer.lingers_until.is_some() || peer.http.wants_input(&self.gate.config().limits)
        })
    }

    /// The bytes to write to a connection next.
    pub fn output(&self, id: ConnectionId) -> &[u8] {
        self.peers
            .get(id)
            .map_or(&[], |peer| &peer.out[peer.written..])
    }

    /// When to call [`Self::poll`] even if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        self.deadlines
            .first()
            .map(|&(deadline, _)| deadline)
            .into_iter()
            .chain(self.endpoint.deadline())
            .min()
    }

    /// Takes a new connection.
    pub fn handle_accept(&mut self, now: Time, peer: Option<SocketAddr>) -> ConnectionId {
        let http = Connection::new(now, peer);
        let peer = Peer {
            http,
            exchange: None,
            out: Vec::new(),
            written: 0,
            last_write: now,
            deadline: Time::NEVER,
            buffered: 0,
            lingers_until: None,
        };
        let id = self.peers.insert(peer);
        self.ready.push_back(id);
        id
    }

    /// Takes bytes that were read from a connection.
    pub fn handle_input(&mut self, now: Time, id: ConnectionId, bytes: &[u8]) {
        self.with_peer(now, id, |peer, _| peer.http.receive(now, bytes));
    }

    /// Says that the first `len` bytes of [`Self::output`] have been written.
    pub fn handle_written(&mut self, now: Time, id: ConnectionId, len: usize) {
        self.with_peer(now, id, |peer, _| {
            peer.written = peer.written.saturating_add(len).min(peer.out.len());
            peer.last_write = if len > 0 { now } else { peer.last_write };
        });
    }

    /// Says that a connection has closed or broken.
    pub fn handle_close(&mut self, now: Time, id: ConnectionId) {
        let Some(peer) = self.peers.remove(id) else {
            return;
        };
        self.deadlines.remove(&(peer.deadline, id));
        self.buffered -= peer.buffered;
        if let Some(exchange) = peer.exchange {
            self.readers.remove(exchange);
            self.endpoint.handle_disconnect(now, exchange);
        }
    }

    /// Answers [`Action::Authenticate`]. `Caller::default()` is an anonymous caller.
    pub fn identify(&mut self, now: Time, id: ConnectionId, caller: Caller) {
        self.with_peer(now, id, |peer, _| {
            peer.http.identify(now, caller, &mut peer.out)
        });
    }

    /// Answers [`Action::OtherPath`], or turns down [`Action::Authenticate`].
    pub fn answer(&mut self, now: Time, id: ConnectionId, response: Response) {
        self.with_peer(now, id, |peer, gate| {
            if peer.exchange.is_none() {
                peer.http.respond(now, gate, response, &mut peer.out);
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
        self.endpoint.respond(
            now,
            call.id(),
            self.gate.encode(now, call, returned, &mut self.scratch),
        )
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
        self.endpoint.send(
            now,
            sender.into(),
            &Notification::log(&mut self.scratch, level, None, data)?,
        )
    }

    /// Starts to drain: see [`Endpoint::shut_down`]. Each connection closes after its current request.
    pub fn shut_down(&mut self, now: Time) {
        self.endpoint.shut_down(now);
        for (id, peer) in &mut self.peers {
            peer.http.shut_down();
            self.ready.push_back(id);
        }
    }

    /// Does what is due, and gives the next thing for the host to do. Call it until it gives `None`.
    pub fn poll(&mut self, now: Time) -> Option<Action> {
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            match self.endpoint.poll_event() {
                Some(Event::Output(exchange)) => self.ready.extend(self.readers.get(exchange)),
                Some(event) => return Some(Action::Event(event)),
                None if self
                    .endpoint
                    .deadline()
                    .is_some_and(|deadline| deadline <= now) =>
                {
                    self.endpoint.handle_timeout(now)
                }
                None => {
                    let late = || {
                        self.deadlines
                            .first()
                            .filter(|(deadline, _)| *deadline <= now)
                            .map(|&(_, id)| id)
                    };
                    let id = self.ready.pop_front().or_else(late)?;
                    self.advance(now, id);
                }
            }
        }
    }

    fn with_peer(&mut self, now: Time, id: ConnectionId, change: impl FnOnce(&mut Peer, &Gate)) {
        if let Some(peer) = self.peers.get_mut(id) {
            let before = peer.out.len();
            // However long the host took to answer, a write's time starts when there is something to write.
            if peer.written == before {
                peer.last_write = now;
            }
            change(peer, &self.gate);
            self.actions
                .extend((peer.out.len() > before).then_some(Action::Write(id)));
            self.ready.push_back(id);
        }
    }

    fn advance(&mut self, now: Time, id: ConnectionId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        let limits = &self.gate.config().limits;
        let mut close = false;
        if let Some(deadline) = peer.lingers_until {
            close = deadline <= now;
        } else if peer.written < peer.out.len() {
            close = peer.last_write + limits.write_timeout <= now;
        } else {
            (peer.out, peer.written, peer.last_write) = (Vec::new(), 0, now);
            match peer.exchange {
                Some(exchange)
                    if peer
                        .http
                        .pull(now, &mut self.endpoint, exchange, &mut peer.out) =>
                {
                    self.readers.remove(exchange);
                    peer.exchange = None;
                    self.ready.push_back(id);
                }
                Some(_) => {}
                None => match peer.http.step(
                    now,
                    &self.gate,
                    self.buffered + self.endpoint.usage().buffered_bytes,
                    &mut peer.out,
                ) {
                    Step::Read | Step::Wait => {}
                    Step::Close if !peer.out.is_empty() => {}
                    Step::Close if peer.http.should_linger() => {
                        peer.lingers_until = Some(now + LINGER);
                        self.actions.push_back(Action::CloseWrite(id));
                    }
                    Step::Close => close = true,
                    Step::Authenticate(head) => {
                        self.actions.push_back(Action::Authenticate(id, head))
                    }
                    Step::OtherPath(head, body) => {
                        self.actions.push_back(Action::OtherPath(id, head, body))
                    }
                    Step::Refused(refusal) => self.actions.push_back(Action::Refused(refusal)),
                    Step::Admitted(mut request) => {
                        self.endpoint.set_usage_elsewhere(Usage {
                            buffered_bytes: self.buffered - peer.buffered,
                            ..Usage::default()
                        });
                        let opened = self.endpoint.handle_request(now, &mut request);
                        if !request.resolution().carriers_tried().is_empty() {
                            let lacks_session = opened.is_ok() && request.lacks_session(&self.gate);
                            self.actions.push_back(Action::Resolved {
                                resolution: request.resolution().clone(),
                                lacks_session,
                            });
                        }
                        match opened {
                            Ok(exchange) => {
                                self.readers.insert(*peer.exchange.insert(exchange), id);
                                self.ready.push_back(id);
                            }
                            Err(refusal) => {
                                peer.http.refuse(now, &self.gate, &refusal, &mut peer.out);
                                self.actions.push_back(Action::Refused(refusal));
                            }
                        }
                    }
                },
            }
            self.actions
                .extend((!peer.out.is_empty()).then_some(Action::Write(id)));
        }
        if close {
            self.handle_close(now, id);
            return self.actions.push_back(Action::Close(id));
        }
        let unwritten = peer.out.len() - peer.written;
        let deadline = if unwritten > 0 {
            Some(peer.last_write + limits.write_timeout)
        } else {
            peer.lingers_until.or(peer.http.deadline(limits))
        };
        self.deadlines.remove(&(
            std::mem::replace(&mut peer.deadline, deadline.unwrap_or(Time::NEVER)),
            id,
        ));
        self.deadlines.extend(
            deadline
                .filter(|&deadline| deadline != Time::NEVER)
                .map(|deadline| (deadline, id)),
        );
        peer.http.spare_buffer().map(std::mem::take);
        let buffered = peer.http.buffered() + unwritten;
        self.buffered = self.buffered + buffered - std::mem::replace(&mut peer.buffered, buffered);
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
