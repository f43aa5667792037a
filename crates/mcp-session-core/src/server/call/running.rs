//! A call's way from its request to its one outcome.

use super::{Calls, OpenCall, Purpose, Scope};
use crate::id_key::IdKey;
use crate::jsonrpc::SharedId;
use crate::replay::Lane;
use crate::server::call_stats::{CallOutcome, MethodLabel};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::notification::{Topic, cancellation};
use crate::server::record::{Record, StreamKind};
use crate::server::reply::Encoded;
use crate::server::session::DEFAULT_LOG_LEVEL;
use crate::server::{CallId, CancelReason, Event, Notification, Outcome, Reply, SendError, Sender};
use crate::{Json, LogLevel, RpcError};

/// A request that is about to become a call.
pub(crate) struct NewCall {
    pub(crate) request_id: SharedId,
    pub(crate) method: MethodLabel,
    pub(crate) stream: StreamKey,
    pub(crate) scope: Scope,
    pub(crate) request_bytes: usize,
}

/// A call's last message.
pub(super) struct Response<'a> {
    pub(super) line: &'a mut Vec<u8>,
    pub(super) error_code: Option<i64>,
    pub(super) is_tool_error: bool,
}

impl Response<'_> {
    fn outcome(&self) -> CallOutcome {
        match self.error_code {
            Some(_) => CallOutcome::Error,
            None if self.is_tool_error => CallOutcome::ToolError,
            None => CallOutcome::Ok,
        }
    }
}

/// Starting, and sending.
impl Calls<'_> {
    pub(crate) fn start(&mut self, new: NewCall) -> CallId {
        let key = new.stream;
        let stream = &self.delivery.streams()[key];
        let session = stream.session();
        let account = stream.account();
        let call = OpenCall::new(&mut self.cx.budget, account, session, new, self.cx.now);
        let id = self.table.calls.insert(call);
        let request_id = self.table.calls[id].request_id.clone();
        self.delivery
            .streams_mut()
            .add_call(self.cx, key, id, request_id);
        if let Some(session) = session {
            self.sessions.add_call(self.cx, session, id);
        }
        id
    }

    /// See [`Endpoint::send`](crate::server::Endpoint::send).
    #[inline]
    pub(crate) fn send(
        &mut self,
        sender: Sender,
        notification: &Notification<'_>,
    ) -> Result<(), SendError> {
        if notification.line.len() - 1 > self.cx.limits().message_bytes {
            return Err(SendError::TooLarge);
        }
        let (call, session, scope) = match sender {
            Sender::Call(id) => {
                if self.cx.gate.declares_tasks
                    && let Some(call) = self.table.calls.get_mut(id)
                {
                    call.keep_if_progress(notification);
                }
                let call = self.table.running(id)?;
                if !call.admits(notification.topic) {
                    return Ok(());
                }
                (Some(id), call.session, call.scope)
            }
            Sender::Session(id) => {
                let session = self.sessions.key_of(id).ok_or(SendError::Gone)?;
                (None, Some(session), Scope::Session)
            }
        };
        if let Topic::Log(level) = notification.topic
            && !self.wants_log(session, scope, level)
        {
            return Ok(());
        }
        let Some(stream) = self.stream_for(call, session) else {
            if let Some(id) = call
                && self.table.calls[id].is_detached()
            {
                self.cx
                    .events
                    .push(Event::Reported(id, notification.text().into()));
            }
            return Ok(());
        };
        let streams = self.delivery.streams_mut();
        streams.check_window(self.cx, stream, call)?;
        streams.push(self.cx, stream, Lane::Notifications, &notification.line);
        if let (Some(id), Topic::Progress(done)) = (call, notification.topic) {
            self.table.calls[id].note_progress(done);
        }
        Ok(())
    }

    fn wants_log(&self, session: Option<SessionKey>, scope: Scope, level: LogLevel) -> bool {
        let host_answers = self.cx.config().host_answers_everything;
        let wanted = match (scope, session) {
            (Scope::Request { log_level }, _) => log_level,
            // In 2026-07-28 only a request can ask for logs.
            (Scope::Session, Some(session)) if self.sessions[session].may_be_stateless() => None,
            // The host got `logging/setLevel`, so only the host knows the level.
            (Scope::Session, _) if host_answers => return true,
            (Scope::Session, Some(session)) => Some(self.sessions[session].log_level()),
            (Scope::Session, None) => Some(DEFAULT_LOG_LEVEL),
        };
        let may_log = self.cx.gate.declares_logging || host_answers;
        may_log && wanted.is_some_and(|wanted| level >= wanted)
    }

    /// The stream for a message from `call`, or else from `session`, if one can reach the client.
    #[inline]
    pub(super) fn stream_for(
        &mut self,
        call: Option<CallId>,
        session: Option<SessionKey>,
    ) -> Option<StreamKey> {
        let Some(id) = call else {
            return Some(self.delivery.streams_mut().queue(self.cx, session?));
        };
        let stream = self.table.calls[id].stream()?;
        self.delivery
            .ensure_events(self.cx, stream)
            .then_some(stream)
    }

    /// Records a change that a call makes to its session. Its response waits until that is stored.
    pub(super) fn change_session(&mut self, id: CallId, record: Record<'_>) {
        if let Some(session) = self.table.calls[id].session {
            self.record_in_session(session, record);
        }
    }

    /// Changes a session. The JSON replies of its running calls wait until that is stored, since one of them may
    /// have made the change.
    pub(crate) fn record_in_session(&mut self, session: SessionKey, record: Record<'_>) {
        self.sessions.record(self.cx, session, record);
        if self.cx.journal.is_kept() {
            for &id in self.sessions[session].calls() {
                let stream = self.table.calls[id].stream;
                self.delivery.hold_json_reply(self.cx, stream, session);
            }
        }
    }
}

/// Outcomes.
impl Calls<'_> {
    /// See [`Endpoint::check_room_for_response`](crate::server::Endpoint::check_room_for_response).
    pub(crate) fn check_room_for_response(
        &mut self,
        id: CallId,
        reply: &Reply,
    ) -> Result<(), SendError> {
        let Some(stream) = self.table.running(id)?.stream() else {
            return Ok(());
        };
        if self
            .delivery
            .overflows_json(self.cx, stream, reply.size_hint())
        {
            return Err(SendError::TooLarge);
        }
        // A response that is alone on its stream is all that the stream will ever have to hold.
        let state = &self.delivery.streams()[stream];
        if state.kind() == StreamKind::Call && state.calls().len() == 1 {
            return Ok(());
        }
        let room = self
            .delivery
            .streams_mut()
            .check_window(self.cx, stream, Some(id));
        if room.is_err() {
            self.table.calls[id].hold_reply(&mut self.cx.budget, reply.own_bytes());
        }
        room
    }

    /// See [`Endpoint::respond`](crate::server::Endpoint::respond).
    pub(crate) fn respond(&mut self, id: CallId, outcome: Outcome<'_>) -> Result<(), SendError> {
        let call = self.table.calls.get_mut(id).ok_or(SendError::Gone)?;
        if call.is_detached() {
            self.remove(id);
            return Ok(());
        }
        let purpose = match call.take_purpose() {
            Ok(purpose) => purpose,
            Err(error @ SendError::Cancelled(_)) => {
                self.remove(id);
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        let stream = call.stream;
        let response = match outcome.0 {
            Encoded::Response {
                line,
                error_code,
                is_tool_error,
            } => Response {
                line,
                error_code,
                is_tool_error,
            },
            Encoded::Again(call) => {
                self.hand_to_host(*call, purpose);
                return Ok(());
            }
            Encoded::Round(round) => {
                // A handler that has returned waits for nothing, though its call goes on.
                self.delivery.streams_mut().stop_waiting(stream, id);
                let (call, input) = *round;
                self.start_round(id, call, input);
                return Ok(());
            }
        };
        match purpose {
            _ if self
                .delivery
                .overflows_json(self.cx, stream, response.line.len()) =>
            {
                self.fail(id, &RpcError::batch_too_large());
            }
            Purpose::Plain | Purpose::HostSubscription => self.finish(id, response),
            Purpose::Handshake => self.finish_handshake(id, response),
            Purpose::Subscribe(_) | Purpose::Unsubscribe(_) | Purpose::Listen(_) => {
                self.decide_subscription(id, purpose, response);
            }
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, id: CallId, response: Response<'_>) {
        self.leave_stream(id, Some(response), SendError::Gone);
        self.remove(id);
    }

    pub(crate) fn fail(&mut self, id: CallId, error: &RpcError) {
        let mut line = Vec::new();
        Outcome::error(self.table.calls[id].request_id(), error, &mut line);
        let response = Response {
            line: &mut line,
            error_code: Some(error.code),
            is_tool_error: false,
        };
        self.finish(id, response);
    }

    /// Handles `notifications/cancelled`. It cannot mean a call that comes `later` in its own batch.
    pub(crate) fn cancel_by_request_id(
        &mut self,
        session: SessionKey,
        params: Json<'_>,
        later: &[CallId],
    ) {
        let Some(wanted) = params.get("requestId").map(IdKey::of) else {
            return;
        };
        let mut matching = self.sessions[session]
            .calls()
            .iter()
            .filter(|&id| self.table.calls[*id].has_request_id(&wanted) && !later.contains(id));
        // Some clients give every call the same ID, so a cancellation that matches several is ignored.
        if let (Some(&id), None) = (matching.next(), matching.next()) {
            self.cancel(id, CancelReason::Client);
        }
    }

    pub(crate) fn cancel_all(&mut self, ids: Vec<CallId>, reason: CancelReason) {
        for id in ids {
            self.cancel(id, reason);
        }
    }

    /// Cancels a call, unless it has ended or been cancelled already.
    pub(crate) fn cancel(&mut self, id: CallId, reason: CancelReason) {
        if self.table.get(id).is_some_and(OpenCall::is_detached) {
            return self.cancel_detached(id, reason);
        }
        let Some(stream) = self.table.get(id).and_then(OpenCall::stream) else {
            return;
        };
        // A client that cancelled wants no response. But a JSON reply cannot be empty.
        let accept = self
            .delivery
            .reader(stream)
            .and_then(|reader| reader.undecided());
        let needs_json = accept.is_some_and(|accept| !accept.prefers_sse());
        if reason == CancelReason::Client && !needs_json {
            return self.end_early(id, None, reason);
        }
        let mut line = Vec::new();
        let error = SendError::Cancelled(reason).into();
        Outcome::error(self.table.calls[id].request_id(), &error, &mut line);
        self.end_early(id, Some(&mut line), reason);
    }

    /// Ends a call for its client, while the host may still be running it.
    pub(super) fn end_early(
        &mut self,
        id: CallId,
        line: Option<&mut Vec<u8>>,
        reason: CancelReason,
    ) {
        let response = line.map(|line| Response {
            line,
            error_code: None,
            is_tool_error: false,
        });
        self.leave_stream(id, response, SendError::Cancelled(reason));
        if self.table.calls[id].cancel(reason) {
            self.cx.events.push(Event::Cancelled(id, reason));
        } else {
            self.remove(id);
        }
    }

    /// Writes a call's last message, and takes it out of its stream and session. Its open requests fail with `why`.
    pub(super) fn leave_stream(
        &mut self,
        id: CallId,
        response: Option<Response<'_>>,
        why: SendError,
    ) {
        self.withdraw_requests_of(id, why);
        let call = &self.table.calls[id];
        let outcome = match &response {
            Some(response) if why == SendError::Gone => response.outcome(),
            _ => CallOutcome::Cancelled,
        };
        let duration = self.cx.now - call.started;
        self.table.ended.count(call.method, outcome, duration);
        let key = call.stream;
        for change in call.changes().unwrap_or_default() {
            self.table.watchers.remove(change, id);
        }

        if let Some(Response {
            line, error_code, ..
        }) = response
        {
            self.delivery.send_response(self.cx, key, line, error_code);
            // A subscription on a pipe has no stream of its own to close, so the server cancels it.
            let streams = self.delivery.streams_mut();
            if call.is_subscription() && streams[key].kind() == StreamKind::Shared {
                streams.push(self.cx, key, Lane::Pinned, &cancellation(call.request_id()));
            }
        }
        if let Some(session) = call.session {
            self.sessions.remove_call(self.cx, session, id);
        }
        let streams = self.delivery.streams_mut();
        streams.remove_call(self.cx, key, id, call.request_id().text());
        if !streams[key].has_calls() {
            self.delivery.finish_reply(self.cx, key);
        }
    }

    fn remove(&mut self, id: CallId) {
        if let Some(call) = self.table.calls.remove(id) {
            call.release(&mut self.cx.budget);
        }
    }
}
