//! One node: the core's state machines, joined as the driver joins them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::cluster::{
    Answer, Delivery, Failure, KnownOwners, LinkEvent, LinkId, Links, Message, NodeId, Operation,
    Ownership, OwnershipEvent, Piece, Place,
};
use mcp_session_core::server::{
    Call, Caller, Config, Endpoint, Event, ExchangeId, Gate, Notification, Output, Progress, Reply,
    RequestHead, SessionId,
};
use mcp_session_core::{Seed, Time};

use super::client::{Client, EVENTS, Head, Request};
use super::store::Store;
use super::{Context, TERM};

/// Where a response goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// A client, and the number of its request.
    Client(usize, u64),
    Link(LinkId),
}

struct Pending {
    request: Request,
    deadline: Time,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Locating,
    /// The request may be served if its session is in memory before the given time.
    Located {
        until: Time,
    },
    Absent,
    Relayed {
        link: LinkId,
        has_started: bool,
    },
    Serving {
        exchange: ExchangeId,
        may_send: bool,
    },
}

pub(super) struct Node {
    id: NodeId,
    endpoint: Endpoint,
    ownership: Ownership,
    links: Links,
    known_owners: KnownOwners,
    heartbeat_at: Time,
    is_leaving: bool,
    pending: BTreeMap<Origin, Pending>,
    /// Each running call, and how many events it has sent.
    calls: Vec<(Call, u64)>,
    /// What has yet to go to clients.
    responses: Vec<(Origin, Piece)>,
}

impl Node {
    pub(super) fn new(id: NodeId, seed: Seed) -> Self {
        let mut config = Config::new("cluster", "1");
        config.limits.handshake_timeout = Duration::from_secs(3600);
        config.limits.replay_time = Duration::from_secs(3600);
        let gate = Arc::new(Gate::new(config, seed));
        let mut endpoint = Endpoint::new(gate.clone(), seed);
        endpoint.keep_journal();
        Self {
            id,
            endpoint,
            ownership: Ownership::new(gate),
            links: Links::new(TERM),
            known_owners: KnownOwners::default(),
            heartbeat_at: Time::EPOCH,
            is_leaving: false,
            pending: BTreeMap::new(),
            calls: Vec::new(),
            responses: Vec::new(),
        }
    }

    pub(super) fn id(&self) -> NodeId {
        self.id
    }

    pub(super) fn may_serve(&self, now: Time, session: SessionId) -> bool {
        now < self.ownership.owned_until() && self.endpoint.session(session).is_some()
    }

    pub(super) fn has_left(&self) -> bool {
        self.is_leaving && self.ownership.owns_nothing() && !self.endpoint.has_journal_writes()
    }

    pub(super) fn shut_down(&mut self, now: Time) {
        self.is_leaving = true;
        self.ownership.drain();
        self.endpoint.close(now);
    }

    pub(super) fn evict(&mut self, now: Time) {
        self.endpoint.release_idle(now);
    }

    pub(super) fn handle_request(
        &mut self,
        now: Time,
        client: usize,
        number: u64,
        request: Request,
    ) {
        self.add(now, Origin::Client(client, number), request);
    }

    pub(super) fn handle_disconnect(&mut self, now: Time, client: usize, number: u64) {
        self.remove(now, Origin::Client(client, number));
    }

    pub(super) fn handle_message(&mut self, now: Time, from: NodeId, message: &Message) {
        self.links
            .handle_message(now, from, &message.secret, &message.clear);
    }

    pub(super) fn handle_delivery(&mut self, to: NodeId, delivery: Delivery) {
        self.links.handle_delivery(to, delivery);
    }

    pub(super) fn handle_answer(&mut self, cx: &mut Context<'_>, answer: Answer) {
        self.ownership.handle_answer(cx.now, answer);
        self.act_on_ownership(cx);
    }

    pub(super) fn poll_message(&mut self) -> Option<(NodeId, Message)> {
        self.links.poll_message()
    }

    pub(super) fn poll_operation(&mut self, cx: &mut Context<'_>) -> Option<Operation> {
        if self.is_leaving {
            self.endpoint.close(cx.now);
        }
        if let Some(batch) = self.endpoint.poll_journal(cx.now) {
            self.ownership.record(batch);
        }
        if self.ownership.needs_in_use() {
            let in_use = self.endpoint.sessions_in_use(Time::EPOCH);
            self.ownership.set_in_use(in_use.collect());
        }
        let operation = self.ownership.poll_operation(cx.now);
        self.act_on_ownership(cx);
        operation
    }

    pub(super) fn step(&mut self, cx: &mut Context<'_>, store: &Store, clients: &mut [Client]) {
        self.endpoint.handle_timeout(cx.now);
        if cx.now >= self.heartbeat_at {
            self.links.handle_heartbeat(cx.now);
            self.heartbeat_at = cx.now + self.links.heartbeat_interval();
        }
        while let Some((link, event)) = self.links.poll_event() {
            self.handle_link_event(cx, link, event);
        }
        for origin in Vec::from_iter(self.pending.keys().copied()) {
            self.advance(cx, store, origin);
        }
        self.run_calls(cx);
        for (origin, piece) in self.responses.drain(..) {
            if let Origin::Client(client, number) = origin {
                clients[client].receive(number, piece);
            }
        }
    }

    fn add(&mut self, now: Time, origin: Origin, request: Request) {
        let pending = Pending {
            request,
            deadline: now + TERM * 5 / 2,
            state: State::New,
        };
        self.pending.insert(origin, pending);
    }

    fn remove(&mut self, now: Time, origin: Origin) {
        match self.pending.remove(&origin).map(|pending| pending.state) {
            Some(State::Relayed { link, .. }) => self.links.close(link),
            Some(State::Serving { exchange, .. }) => self.endpoint.handle_disconnect(now, exchange),
            _ => {}
        }
    }

    fn set_state(&mut self, origin: Origin, state: State) {
        if let Some(pending) = self.pending.get_mut(&origin) {
            pending.state = state;
        }
    }

    fn advance(&mut self, cx: &mut Context<'_>, store: &Store, origin: Origin) {
        let pending = &self.pending[&origin];
        let session = pending.request.session();
        let until = match pending.state {
            State::Serving {
                exchange,
                may_send: true,
            } => return self.send_output(cx.now, origin, exchange),
            State::Serving { .. } | State::Relayed { .. } => return,
            _ if cx.now >= pending.deadline => return self.refuse(origin, 503),
            State::Locating => return,
            State::Absent => return self.serve(cx.now, origin),
            State::New => self.ownership.owned_until(),
            State::Located { until } => until,
        };
        if cx.now < until && session.is_none_or(|id| self.endpoint.session(id).is_some()) {
            if let Some(session) = session {
                store.assert_owner(session.into(), self.id);
            }
            return self.serve(cx.now, origin);
        }
        let hint = session.and_then(|session| self.known_owners.get(session));
        match (origin, hint) {
            (Origin::Client(..), Some(owner)) if self.links.is_alive(cx.now, owner) => {
                self.relay(cx, origin, owner);
            }
            _ => {
                self.ownership.locate(session);
                self.set_state(origin, State::Locating);
            }
        }
    }

    fn serve(&mut self, now: Time, origin: Origin) {
        let request = &self.pending[&origin].request;
        let head = RequestHead::new(&request.method, "/mcp", request.headers());
        let gate = self.endpoint.gate().clone();
        let admitted = gate.admit(now, head, request.body.as_bytes(), Caller::default());
        match self.endpoint.handle_request(now, &mut admitted.unwrap()) {
            Ok(exchange) => {
                let may_send = true;
                self.set_state(origin, State::Serving { exchange, may_send });
            }
            Err(refusal) => self.refuse(origin, refusal.reason().status()),
        }
    }

    fn relay(&mut self, cx: &mut Context<'_>, origin: Origin, owner: NodeId) {
        cx.note("relayed requests");
        let request = serde_json::to_vec(&self.pending[&origin].request).unwrap();
        let link = self.links.open(cx.now, owner, request);
        let has_started = false;
        self.set_state(origin, State::Relayed { link, has_started });
    }

    fn refuse(&mut self, origin: Origin, status: u16) {
        match origin {
            Origin::Link(link) if status == 503 => {
                self.pending.remove(&origin);
                self.links.decline(link);
            }
            _ => self.respond(origin, Head::only(status)),
        }
    }

    fn respond(&mut self, origin: Origin, piece: Piece) {
        if piece.is_last {
            self.pending.remove(&origin);
        }
        match origin {
            Origin::Client(..) => self.responses.push((origin, piece)),
            Origin::Link(link) => self.links.respond(link, piece),
        }
    }

    fn send_output(&mut self, now: Time, origin: Origin, exchange: ExchangeId) {
        let mut piece = Piece::default();
        let mut output = self.endpoint.poll_output(now, exchange, &mut piece.body);
        if let Output::Head(head) = &output {
            piece.head = Head::encode(head);
            output = self.endpoint.poll_output(now, exchange, &mut piece.body);
        }
        piece.is_last = output == Output::End;
        if piece != Piece::default() {
            let may_send = matches!(origin, Origin::Client(..));
            self.set_state(origin, State::Serving { exchange, may_send });
            self.respond(origin, piece);
        }
    }

    fn handle_link_event(&mut self, cx: &mut Context<'_>, id: LinkId, event: LinkEvent) {
        let relayed = self
            .pending
            .iter()
            .find_map(|(&origin, pending)| match pending.state {
                State::Relayed { link, has_started } if link == id => Some((origin, has_started)),
                _ => None,
            });
        match (event, relayed) {
            (LinkEvent::Request(bytes), _) => {
                let request = serde_json::from_slice(&bytes).unwrap();
                self.add(cx.now, Origin::Link(id), request);
            }
            (LinkEvent::Writable, _) => {
                if let Some(pending) = self.pending.get_mut(&Origin::Link(id))
                    && let State::Serving { may_send, .. } = &mut pending.state
                {
                    *may_send = true;
                }
            }
            (LinkEvent::Response(piece), Some((origin, _))) => {
                let (link, has_started) = (id, true);
                self.set_state(origin, State::Relayed { link, has_started });
                self.links.ask_for_more(id);
                self.respond(origin, piece);
            }
            (LinkEvent::Failed(Failure::Broken), Some((origin, has_started))) => {
                cx.note("broken links");
                let mut end = Head::only(500);
                if has_started {
                    end.head.clear();
                }
                self.respond(origin, end);
            }
            (LinkEvent::Failed(_), Some((origin, _))) => {
                cx.note("relayed requests that were sent again");
                let session = self.pending[&origin].request.session();
                self.known_owners.remove(session.unwrap());
                self.set_state(origin, State::New);
            }
            (_, _) => self.remove(cx.now, Origin::Link(id)),
        }
    }

    fn act_on_ownership(&mut self, cx: &mut Context<'_>) {
        while let Some(event) = self.ownership.poll_event() {
            match event {
                OwnershipEvent::Stored(session, batch) => {
                    self.endpoint.handle_session_commit(session, batch);
                }
                OwnershipEvent::Lost(session) => {
                    cx.note("sessions that were fenced");
                    self.endpoint.abandon(cx.now, session);
                }
                OwnershipEvent::Rewrite(session) => {
                    cx.note("sessions that were stored again");
                    self.endpoint.rewrite(session);
                }
                OwnershipEvent::Restore(session, bytes) => {
                    self.endpoint.restore(cx.now, session, &bytes).unwrap();
                }
                OwnershipEvent::Located(session, place) => self.handle_place(cx, session, place),
                OwnershipEvent::Outage => self.endpoint.handle_outage(cx.now),
            }
        }
    }

    fn handle_place(&mut self, cx: &mut Context<'_>, session: Option<SessionId>, place: Place) {
        for origin in Vec::from_iter(self.pending.keys().copied()) {
            let pending = &self.pending[&origin];
            if pending.state != State::Locating || pending.request.session() != session {
                continue;
            }
            match (place, origin) {
                (Place::Here { until }, _) => self.set_state(origin, State::Located { until }),
                (Place::Absent, _) => self.set_state(origin, State::Absent),
                (Place::AbsentForNow, _) => self.set_state(origin, State::New),
                (Place::Elsewhere(owner), Origin::Client(..)) => {
                    self.known_owners.insert(session.unwrap(), owner);
                    self.relay(cx, origin, owner);
                }
                _ => self.refuse(origin, 503),
            }
        }
    }

    /// Each call sends its events at its own pace, and then its result.
    fn run_calls(&mut self, cx: &mut Context<'_>) {
        while let Some(event) = self.endpoint.poll_event() {
            if let Event::Call(call) = event {
                let id = call.request_id().parse().unwrap();
                assert!(cx.started.insert(id), "call {id} has run twice");
                self.calls.push((call, 0));
            }
        }
        let endpoint = &mut self.endpoint;
        self.calls.retain_mut(|(call, sent)| {
            if cx.has_faults && !cx.one_in(10) {
                return true;
            }
            let mut buffer = Vec::new();
            if *sent == EVENTS {
                let gate = endpoint.gate().clone();
                let outcome = gate.encode(cx.now, call, Ok(Reply::text("done")), &mut buffer);
                let _ = endpoint.respond(cx.now, call.id(), outcome);
                return false;
            }
            *sent += 1;
            let event = Notification::progress(&mut buffer, call, Progress::new(*sent)).unwrap();
            endpoint.send(cx.now, (&*call).into(), &event).is_ok()
        });
    }
}
