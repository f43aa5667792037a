//! A call's life, from its request to its one outcome.

use super::Endpoint;
use super::asks::Gathering;
use crate::jsonrpc::SharedId;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::log::Lane;
use crate::server::notification::Topic;
use crate::server::record::{Record, StreamKind, StreamRecord};
use crate::server::reply::Encoded;
use crate::server::{CallId, CancelReason, Change, Event, Message, Outcome, SendError};
use crate::{LogLevel, RpcError, Time};

pub(super) struct CallState {
    pub(super) request_id: SharedId,
    /// Both are `None` once it is cancelled.
    pub(super) session: Option<SessionKey>,
    pub(super) stream: Option<StreamKey>,
    /// The logs that it gets where no session has a say.
    pub(super) log_level: Option<LogLevel>,
    /// The progress that it last sent, and the same before its handler was last run again.
    pub(super) progress: f64,
    pub(super) progress_before_round: f64,
    /// It is a 2026-07-28 request. On a pipe it has a session all the same, so that it can be cancelled.
    pub(super) stands_alone: bool,
    pub(super) role: Role,
    pub(super) blocked: bool,
    /// The wire IDs of its unanswered requests to the client.
    pub(super) asks: Vec<u64>,
    /// A cancelled call keeps its place until the host responds, since its handler may still be running.
    cancelled: Option<CancelReason>,
    /// Its share of the buffer budget, for the request and the answers that it keeps alive.
    pub(super) charge: usize,
}

#[derive(Default)]
pub(super) enum Role {
    // The host owes these a response:
    #[default]
    Plain,
    Subscribe(String),
    Unsubscribe(String),
    Listen(Vec<Change>),
    Handshake,
    HostSubscription,
    // The endpoint keeps these going:
    Subscription(Vec<Change>),
    Gathering(Box<Gathering>),
}

impl CallState {
    /// The session whose log level and capabilities apply to it.
    pub(super) fn governing_session(&self) -> Option<SessionKey> {
        self.session.filter(|_| !self.stands_alone)
    }

    /// Whether the specification lets a notification of this kind go out for it.
    #[inline]
    pub(super) fn admits(&self, topic: Topic) -> bool {
        match (&self.role, topic) {
            // A subscription opens with its acknowledgement, and then has only what was asked for.
            (Role::Listen(_), _) | (Role::HostSubscription, Topic::Progress(_) | Topic::Log(_)) => {
                false
            }
            // Progress must grow, and a handler that runs again starts it again.
            (_, Topic::Progress(done)) => done > self.progress_before_round,
            _ => true,
        }
    }
}

impl Role {
    pub(super) fn is_subscription(&self) -> bool {
        matches!(self, Self::Subscription(_) | Self::HostSubscription)
    }

    fn is_with_host(&self) -> bool {
        !matches!(self, Self::Subscription(_) | Self::Gathering(_))
    }
}

impl Endpoint {
    /// Gives a call its outcome, and frees its place. If it was cancelled, the outcome is dropped.
    pub fn respond(
        &mut self,
        now: Time,
        id: CallId,
        outcome: Outcome<'_>,
    ) -> Result<(), SendError> {
        let call = self
            .calls
            .get_mut(id)
            .filter(|call| call.role.is_with_host())
            .ok_or(SendError::Gone)?;
        if let Some(reason) = call.cancelled {
            self.remove_call(id);
            return Err(SendError::Cancelled(reason));
        }
        // A handler that has returned waits for nothing, even if its call goes on to another round.
        call.blocked = false;
        match (outcome.0, std::mem::take(&mut call.role)) {
            (Encoded::Round(round), _) => self.gather(now, id, round.0, round.1),
            (Encoded::Response { line, error_code }, Role::Plain | Role::HostSubscription) => {
                self.finish(now, id, line, error_code)
            }
            (Encoded::Response { line, error_code }, Role::Handshake) => {
                self.conclude_handshake(now, id, line, error_code)
            }
            (Encoded::Response { line, error_code }, role) => {
                self.decide_subscription(now, id, role, line, error_code)
            }
        }
        Ok(())
    }

    /// Whether a call can still send: it has neither ended nor been cancelled.
    pub fn check_call(&self, id: CallId) -> Result<(), SendError> {
        self.live_call(id).map(|_| ())
    }

    /// Closes the connection under a call's stream once what is ready has been sent, and lets the client
    /// poll for the rest. It does nothing where the client would not come back.
    pub fn close_connection(&mut self, now: Time, id: CallId) -> Result<(), SendError> {
        let reader = self
            .live_call(id)?
            .stream
            .and_then(|stream| self.streams[stream].reader);
        if let Some(reader) = reader.filter(|&reader| self.exchanges[reader].facts.priming) {
            self.exchanges[reader].close_at = now;
            self.signal(reader);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn live_call(&self, id: CallId) -> Result<&CallState, SendError> {
        let call = self.calls.get(id).ok_or(SendError::Gone)?;
        match call.cancelled {
            Some(reason) => Err(SendError::Cancelled(reason)),
            None if call.role.is_with_host() => Ok(call),
            None => Err(SendError::Gone),
        }
    }

    pub(super) fn start_call(
        &mut self,
        now: Time,
        stream: StreamKey,
        request_id: SharedId,
        charge: usize,
        log_level: Option<LogLevel>,
    ) -> CallId {
        if self.streams[stream].number.is_some() {
            self.change(
                now,
                stream,
                StreamRecord::Awaiting(request_id.json().text()),
            );
        }
        let session = self.streams[stream].session;
        let id = self.calls.insert(CallState {
            request_id,
            session,
            stream: Some(stream),
            log_level,
            progress: f64::NEG_INFINITY,
            progress_before_round: f64::NEG_INFINITY,
            stands_alone: false,
            role: Role::Plain,
            blocked: false,
            asks: Vec::new(),
            cancelled: None,
            charge,
        });
        self.usage.buffered_bytes += charge;
        self.streams[stream].calls.push(id);
        if let Some(session) = session {
            self.sessions[session].calls.push(id);
        }
        id
    }

    /// Records a change that a call makes to its session. The response waits until that is stored.
    pub(super) fn record_for_call(&mut self, now: Time, id: CallId, record: Record<'_>) {
        let Some(session) = self.calls[id].session else {
            return;
        };
        self.record(now, session, record);
        self.hold_replies(session);
    }

    pub(super) fn finish(
        &mut self,
        now: Time,
        id: CallId,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) {
        self.leave_stream(now, id, Some((line, error_code)), SendError::Gone);
        self.remove_call(id);
    }

    pub(super) fn fail(&mut self, now: Time, id: CallId, error: &RpcError) {
        let mut line = Vec::new();
        Outcome::error(self.calls[id].request_id.json(), error, &mut line);
        self.finish(now, id, &mut line, Some(error.code));
    }

    /// A cancellation that matches several calls is ignored: some clients give every call the same ID.
    /// It cannot mean a call that is `yet_to_come` in its own batch, which the host has not heard of.
    pub(super) fn cancel_by_request_id(
        &mut self,
        now: Time,
        session: SessionKey,
        message: &Message,
        yet_to_come: &[CallId],
    ) {
        let Some(wanted) = message.params().get("requestId") else {
            return;
        };
        let mut matching = self.sessions[session].calls.iter().filter(|&call| {
            self.calls[*call].request_id.json().same_id(wanted) && !yet_to_come.contains(call)
        });
        if let (Some(&call), None) = (matching.next(), matching.next()) {
            self.cancel(now, call, CancelReason::Client);
        }
    }

    pub(super) fn cancel(&mut self, now: Time, id: CallId, reason: CancelReason) {
        let Some((call, stream)) = self
            .calls
            .get(id)
            .and_then(|call| Some((call, call.stream?)))
        else {
            return;
        };
        // A client that cancelled wants no response, unless it takes only JSON, where there must be one.
        let undecided = self.streams[stream]
            .reader
            .and_then(|reader| self.exchanges[reader].undecided);
        let silent = reason == CancelReason::Client
            && undecided.is_none_or(|undecided| undecided.accept.sse);
        let mut line = Vec::new();
        Outcome::error(
            call.request_id.json(),
            &SendError::Cancelled(reason).into(),
            &mut line,
        );
        self.cut_short(now, id, (!silent).then_some(&mut line), reason);
    }

    /// Ends a call with `response`, while the host may still be running it.
    pub(super) fn cut_short(
        &mut self,
        now: Time,
        id: CallId,
        response: Option<&mut Vec<u8>>,
        reason: CancelReason,
    ) {
        let with_host = self.calls[id].role.is_with_host();
        self.leave_stream(
            now,
            id,
            response.map(|line| (line, None)),
            SendError::Cancelled(reason),
        );
        if with_host {
            self.calls[id].cancelled = Some(reason);
            self.events.push_back(Event::Cancelled(id, reason));
        } else {
            self.remove_call(id);
        }
    }

    /// Writes a call's last message, and unlinks it from everything. Its open requests fail with `why`.
    fn leave_stream(
        &mut self,
        now: Time,
        id: CallId,
        response: Option<(&mut Vec<u8>, Option<i64>)>,
        why: SendError,
    ) {
        self.withdraw_asks(now, id, why);
        self.stop_watching(id);
        let Some(key) = self.calls[id].stream else {
            return;
        };
        if let Some((line, error_code)) = response
            && !self.hold_for_json(key, line, error_code)
            && self.start_streaming(now, key)
        {
            self.push(now, key, Lane::Pinned, line);
            self.tear_down_subscription(now, id, key);
        }
        if self.streams[key].number.is_some() {
            let request_id = self.calls[id].request_id.clone();
            self.change(now, key, StreamRecord::Settled(request_id.json().text()));
        }
        self.calls[id].stream = None;
        if let Some(session) = self.calls[id].session.take() {
            self.sessions[session].calls.retain(|call| *call != id);
            self.touch(now, session);
        }
        let stream = &mut self.streams[key];
        stream.calls.retain(|call| *call != id);
        if !stream.calls.is_empty() {
            return;
        }
        let (kind, reader) = (stream.kind, stream.reader);
        match reader {
            Some(reader) if self.exchanges[reader].undecided.is_some() => {
                return self.reply_with_json(now, reader);
            }
            Some(reader) => self.signal(reader),
            None => {}
        }
        if kind == StreamKind::Call {
            self.change(now, key, StreamRecord::Closed);
            self.retire(now, key);
        }
    }

    fn remove_call(&mut self, id: CallId) {
        self.usage.buffered_bytes -= self.calls.remove(id).map_or(0, |call| call.charge);
    }
}
