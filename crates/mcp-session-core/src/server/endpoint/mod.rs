//! The stateful half of a server. It routes each input to the sessions, calls, streams and exchanges.
//!
//! | File | Has |
//! |---|---|
//! | this one | the getters, the host's commands and the outputs |
//! | `requests.rs`, `pipes.rs` | the two ways in: HTTP requests, and messages from pipes |
//! | `messages.rs` | what becomes of each message, whichever way it came |
//! | `stored.rs` | what a store needs |
//! | `room.rs`, `fairness.rs` | the shared limits, and who pays when one is reached |

mod fairness;
mod messages;
mod pipes;
mod requests;
mod room;
mod stored;

use std::sync::Arc;

use self::requests::SessionIds;
use self::room::Room;
use super::call::{CallTable, Calls};
use super::context::{Context, Notice};
use super::delivery::Delivery;
use super::event::SessionKey;
use super::journal::snapshot;
use super::record::Record;
use super::session::{Sessions, State};
use super::timers::Timer;
use super::{
    AskError, AskId, CallId, CallStats, CancelReason, Change, EndReason, Event, ExchangeId, Gate,
    Notification, Outcome, Output, Reply, SendError, Sender, SessionId, SessionInfo, SharedLimit,
    Stats, Usage,
};
use crate::entropy::Entropy;
use crate::{Dialect, Json, Seed, Time};

/// A server at the level of requests, for a host that has parsed HTTP or that shards its sessions.
/// [`Server`](super::Server) wraps one for a host that has bytes.
///
/// Give it each [`Admitted`](super::Admitted) request and poll the exchange that comes back. After every
/// input or command, drain [`Self::poll_event`] and look at [`Self::deadline`]. Any order of calls is
/// valid: a handle that is no longer live gives an error or does nothing.
pub struct Endpoint {
    sessions: Sessions,
    calls: CallTable,
    delivery: Delivery,
    cx: Context,
    room: Room,
    entropy: Entropy,
    session_ids: SessionIds,
    resumes: u64,
}

/// Getters.
impl Endpoint {
    /// An endpoint that holds every session.
    pub fn new(gate: Arc<Gate>, seed: Seed) -> Self {
        Self::shard(gate, seed, 0, 1)
    }

    /// One of `shards` endpoints. It issues IDs for which [`SessionId::shard`] is `shard`.
    ///
    /// The shards share the limits. Before a request, the host tells one what the others use, with
    /// [`Self::set_usage_elsewhere`]. When a limit is reached, it brings them all to [`Self::make_room`] or
    /// [`Self::enforce_limits`].
    pub fn shard(gate: Arc<Gate>, seed: Seed, shard: usize, shards: usize) -> Self {
        Self {
            sessions: Sessions::new(&gate.config().limits),
            calls: CallTable::default(),
            delivery: Delivery::default(),
            room: Room::new(&gate.config().limits, shards > 1),
            cx: Context::new(gate),
            entropy: Entropy::new(seed),
            session_ids: SessionIds::Drawn { shard, shards },
            resumes: 0,
        }
    }

    /// The gate that requests pass first.
    pub fn gate(&self) -> &Arc<Gate> {
        &self.cx.gate
    }

    /// What this endpoint holds.
    #[inline]
    pub fn usage(&self) -> Usage {
        let total = |limit| self.cx.budget.total(limit);
        Usage {
            sessions: total(SharedLimit::Sessions),
            session_state_bytes: total(SharedLimit::SessionState),
            calls: total(SharedLimit::Calls),
            buffered_bytes: total(SharedLimit::Buffered),
            replay_bytes: total(SharedLimit::Replay),
        }
    }

    /// Gauges and counters. This takes constant time.
    pub fn stats(&self) -> Stats {
        Stats {
            usage: self.usage(),
            streams: self.delivery.streams().len(),
            exchanges: self.delivery.exchange_ids().len(),
            resumes: self.resumes,
            gaps: self.cx.events.gaps(),
            limits_reached: self.room.limits_reached(),
        }
    }

    /// The calls that have ended so far, by method and outcome.
    pub fn call_stats(&self) -> impl Iterator<Item = &CallStats> {
        self.calls.ended().iter()
    }

    /// What the handshake of a live session settled.
    pub fn session(&self, id: SessionId) -> Option<&Arc<SessionInfo>> {
        Some(self.sessions[self.sessions.key_of(id)?].info())
    }

    /// The value that the application attached to a session; empty if there is none.
    pub fn session_value(&self, id: SessionId) -> Option<&[u8]> {
        Some(self.sessions[self.sessions.key_of(id)?].value())
    }

    /// Whether a message that belongs to no call would reach the session's client now.
    pub fn has_listener(&self, id: SessionId) -> bool {
        self.sessions
            .key_of(id)
            .is_some_and(|key| self.is_listening(key))
    }

    /// Whether a call can still send: it has neither ended nor been cancelled.
    pub fn check_call(&self, id: CallId) -> Result<(), SendError> {
        self.calls.running(id).map(|_| ())
    }

    /// Whether no call is running and no response is open.
    pub fn is_drained(&self) -> bool {
        self.calls.ids().len() == 0 && self.delivery.exchange_ids().len() == 0
    }

    /// Whether a request to a client is unanswered. No snapshot holds one, so the endpoint must stay in memory.
    pub fn awaits_answers(&self) -> bool {
        self.calls.awaits_answers()
    }
}

/// Commands.
impl Endpoint {
    /// Asks for [`Event::Served`], for a host that keeps a record of every call.
    pub fn report_served(&mut self) {
        self.calls.report_served();
    }

    /// Gives a call its outcome, and frees its place. If it was cancelled, the outcome is dropped.
    pub fn respond(
        &mut self,
        now: Time,
        id: CallId,
        outcome: Outcome<'_>,
    ) -> Result<(), SendError> {
        self.at(now, |this| this.calls().respond(id, outcome))
    }

    /// Gives a call's client `outcome` now, and lets the host go on running the call, as for a task.
    ///
    /// The call then outlives its connection, and still counts towards the limits and holds up a drain. What it
    /// sends comes back as [`Event::Reported`]. [`Self::respond`] frees its place, and drops that outcome.
    ///
    /// On a server that declares tasks, it returns the call's latest progress notification so far.
    pub fn detach(
        &mut self,
        now: Time,
        id: CallId,
        outcome: Outcome<'_>,
    ) -> Result<Option<String>, SendError> {
        self.at(now, |this| this.calls().detach(id, outcome))
    }

    /// Cancels a call, unless it has ended or been cancelled already.
    pub fn cancel(&mut self, now: Time, id: CallId, reason: CancelReason) {
        self.at(now, |this| this.calls().cancel(id, reason));
    }

    /// Lets the host acknowledge a `subscriptions/listen` and send its notifications, in the endpoint's place.
    pub fn leave_subscription_to_host(&mut self, id: CallId) -> Result<(), SendError> {
        self.calls().leave_subscription_to_host(id)
    }

    /// Says whether a call's `reply` would find room, for a host that can hold a large one
    /// back before it encodes it. [`Self::respond`] itself never waits.
    ///
    /// [`SendError::Blocked`] means that the client has yet to read other calls' responses on the same stream, and
    /// [`Event::Writable`] follows. [`SendError::TooLarge`] means that a batch's JSON body is full.
    pub fn check_room_for_response(
        &mut self,
        now: Time,
        id: CallId,
        reply: &Reply,
    ) -> Result<(), SendError> {
        self.at(now, |this| this.calls().check_room_for_response(id, reply))
    }

    /// Sends a notification, or says that the sender must wait for [`Event::Writable`].
    ///
    /// A log that the client did not ask for is dropped, and so is a notification for a call whose client
    /// takes only JSON, or has left and cannot resume. So is progress that an earlier round has passed, and
    /// what the specification keeps off a subscription's stream.
    pub fn send(
        &mut self,
        now: Time,
        sender: Sender,
        notification: &Notification<'_>,
    ) -> Result<(), SendError> {
        self.at(now, |this| this.calls().send(sender, notification))
    }

    /// Sends a request to a client that has a session. [`Event::Answered`] gives its outcome.
    ///
    /// 2026-07-28 has no such requests: [`Input`](super::Input) works in every revision.
    pub fn ask(
        &mut self,
        now: Time,
        sender: Sender,
        method: &str,
        params: Json<'_>,
    ) -> Result<AskId, AskError> {
        self.at(now, |this| this.calls().ask(sender, method, params))
    }

    /// Takes back a request whose answer is no longer wanted, and tells the client. It gets no outcome.
    pub fn withdraw(&mut self, now: Time, id: AskId) {
        self.at(now, |this| this.calls().withdraw(id));
    }

    /// Tells every session and subscription that should hear of `change`, if the server's capabilities
    /// declare it. This never waits for a client.
    pub fn announce(&mut self, now: Time, change: &Change) {
        self.at(now, |this| this.calls().announce(change, None));
    }

    /// Like [`Self::announce`], for the sessions and subscriptions of one principal.
    pub fn announce_to(&mut self, now: Time, change: &Change, principal: &str) {
        self.at(now, |this| this.calls().announce(change, Some(principal)));
    }

    /// Closes the connection under a call's stream once what is ready has been sent, and lets the client
    /// poll for the rest. It does nothing where the client would not come back.
    pub fn close_connection(&mut self, now: Time, id: CallId) -> Result<(), SendError> {
        let stream = self.calls.running(id)?.stream();
        if let Some(reader) = stream.and_then(|key| self.delivery.streams()[key].reader())
            && let Some(exchange) = self.delivery.exchange_mut(reader)
        {
            exchange.close_for_polling(now);
            self.cx.events.wake(reader);
        }
        Ok(())
    }

    /// Attaches a small value to a session. It is stored and restored with it.
    pub fn set_session_value(
        &mut self,
        now: Time,
        id: SessionId,
        value: &[u8],
    ) -> Result<(), SendError> {
        let key = self.sessions.key_of(id).ok_or(SendError::Gone)?;
        let session = &self.sessions[key];
        let new_bytes = session.state_bytes() - session.value().len() + value.len();
        if new_bytes
            > self
                .cx
                .limits()
                .session_state_bytes
                .max(session.state_bytes())
        {
            return Err(SendError::TooLarge);
        }
        self.at(now, |this| {
            this.calls().record_in_session(key, Record::Value(value))
        });
        Ok(())
    }

    /// Ends a session, with [`EndReason::Closed`] or [`EndReason::Released`]. Returns whether it was live.
    pub fn end_session(&mut self, now: Time, id: SessionId, reason: EndReason) -> bool {
        let Some(key) = self.sessions.key_of(id) else {
            return false;
        };
        self.at(now, |this| this.remove_session(key, reason));
        true
    }

    /// Starts to drain. New calls get 503, listen streams close and subscriptions get their result, while
    /// running calls go on, and can still be resumed, answered and cancelled. So can tasks.
    pub fn shut_down(&mut self, now: Time) {
        self.at(now, |this| {
            this.cx.start_drain();
            for call in this.calls.ids().collect::<Vec<_>>() {
                this.calls().end_subscription(call);
            }
            for exchange in this.delivery.exchange_ids() {
                this.cx.events.wake(exchange);
            }
        });
    }

    /// Ends a drain: calls that still run get an error, and every session is released.
    pub fn close(&mut self, now: Time) {
        self.shut_down(now);
        self.at(now, |this| {
            let calls = this.calls.ids().collect();
            this.calls().cancel_all(calls, CancelReason::Shutdown);
            for key in this.sessions.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                this.remove_session(key, EndReason::Released);
            }
        });
    }
}

/// Outputs and time.
impl Endpoint {
    /// Whether [`Self::poll_event`] has anything to give.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.cx.events.is_empty()
    }

    /// The next thing for the host to act on.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.cx.events.pop()
    }

    /// Appends the next part of an exchange's body to `out`, after giving its head.
    ///
    /// Poll only when the connection can take more: that is what makes a sender wait for a slow reader.
    pub fn poll_output(&mut self, now: Time, id: ExchangeId, out: &mut Vec<u8>) -> Output {
        self.at(now, |this| this.poll_exchange(id, out))
    }

    /// When to call [`Self::handle_timeout`] next.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let deadline = self.cx.timers.deadline().min(self.sessions.deadline());
        (deadline != Time::NEVER).then_some(deadline)
    }

    /// Does what is due. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Time) {
        while self.at(now, Self::handle_next_timeout) {}
    }

    /// Returns false if nothing was due.
    fn handle_next_timeout(&mut self) -> bool {
        if let Some((key, reason)) = self.sessions.next_expired(&self.cx) {
            self.remove_session(key, reason);
            return true;
        }
        let cx = &mut self.cx;
        match cx.timers.pop_due(cx.now) {
            None => return false,
            Some(Timer::Exchange(id)) => {
                if let Some(exchange) = self.delivery.exchange_mut(id) {
                    exchange.handle_timeout(cx, id);
                }
            }
            Some(Timer::Stream(key)) => {
                let stalled = self.delivery.streams_mut().handle_timeout(cx, key);
                self.calls().cancel_all(stalled, CancelReason::Stalled);
            }
            Some(Timer::ServerRequest(id)) => self.calls().handle_request_timeout(id),
            Some(Timer::StoredCopy(key)) => {
                let is_busy = self.sessions[key].state() == State::Busy;
                cx.journal
                    .handle_timeout(&mut cx.timers, cx.now, key, is_busy);
            }
        }
        true
    }
}

/// Routing between the parts.
impl Endpoint {
    /// Handles one input or command at the time `now`, and then all that follows from it.
    #[inline]
    fn at<T>(&mut self, now: Time, work: impl FnOnce(&mut Self) -> T) -> T {
        self.cx.set_time(now);
        let result = work(self);
        self.room.finish_request();
        self.follow_up();
        if self.room.is_exceeded(&self.usage()) {
            fairness::enforce_limits(&mut [self]);
        }
        result
    }

    #[inline]
    fn follow_up(&mut self) {
        while let Some(notice) = self.cx.notices.pop_front() {
            self.route_notice(notice);
        }
        while let Some(key) = self.cx.journal.next_to_review() {
            let bytes = snapshot::estimate_bytes(key, &self.sessions[key], self.delivery.streams());
            self.cx.journal.review(key, bytes);
        }
    }

    fn route_notice(&mut self, notice: Notice) {
        match notice {
            Notice::ReadersChanged(key) if self.sessions.contains(key) => {
                let has_listener = self.is_listening(key);
                self.sessions
                    .set_has_listener(&mut self.cx, key, has_listener);
            }
            Notice::ReadersChanged(_) => {}
            Notice::PipeClosed(key) => self.remove_session(key, EndReason::Disconnected),
            Notice::HandshakeRefused(key) => self.remove_session(key, EndReason::Closed),
            Notice::Lost {
                session,
                stream,
                positions,
            } => self.calls().fail_lost_requests(session, stream, positions),
            Notice::Moved { session, moved } => self.calls().follow_moved_requests(session, moved),
        }
    }

    #[inline]
    fn calls(&mut self) -> Calls<'_> {
        Calls::new(
            &mut self.calls,
            &mut self.sessions,
            &mut self.delivery,
            &mut self.cx,
        )
    }

    fn is_listening(&self, key: SessionKey) -> bool {
        let streams = self.delivery.streams().of_session(key);
        !streams.listeners().is_empty()
    }

    /// Ends a session, if it is still live.
    fn remove_session(&mut self, key: SessionKey, reason: EndReason) {
        if !self.sessions.contains(key) {
            return;
        }
        let session = &self.sessions[key];
        let cancel_reason = match reason {
            EndReason::Disconnected => CancelReason::Disconnected,
            EndReason::Released if session.info().dialect() != Dialect::Pipe => {
                CancelReason::Released
            }
            _ => CancelReason::SessionEnded,
        };
        let calls = session.calls().to_vec();
        self.calls().cancel_all(calls, cancel_reason);
        self.calls().fail_requests_in(key);

        if reason != EndReason::Released {
            self.cx.journal.delete(key);
        } else if let Some(write) = self.take_write(key) {
            self.cx.journal.release(write);
        }
        if let Some(info) = self.discard_session(key) {
            self.cx.events.push(Event::SessionEnded(info, reason));
        }
    }

    /// Frees a session that has no calls. Connections still get what is ready for them, and then end.
    fn discard_session(&mut self, key: SessionKey) -> Option<Arc<SessionInfo>> {
        self.delivery.remove_session(&mut self.cx, key);
        self.cx.journal.remove_session(&mut self.cx.timers, key);
        self.sessions.remove(&mut self.cx.budget, key)
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoint")
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
