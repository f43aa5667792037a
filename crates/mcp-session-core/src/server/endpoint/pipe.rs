//! Pipes: sessions with one stream, which is neither numbered nor kept, and which ends with its reader.

use std::time::Duration;

use super::Endpoint;
use super::calls::Role;
use super::requests::Context;
use super::streams::Stream;
use super::subscriptions::Filter;
use crate::json::JsonWriter;
use crate::jsonrpc::SharedId;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::gate::{Action, Post};
use crate::server::log::Lane;
use crate::server::notification::cancellation;
use crate::server::record::{Frame, Record, StreamKind};
use crate::server::{
    Admitted, AskError, AskId, CallId, Caller, CancelReason, EndReason, Event, Output, Pipe,
    PipeMessage, Refusal, RequestHead, SessionId,
};
use crate::{Dialect, Json, Time, Version};

/// How long a request waits for a place among the pipe's calls. The cancellation or answer that would free
/// one may be right behind it.
const PATIENCE: Duration = Duration::from_secs(5);

impl Endpoint {
    /// Opens a pipe. Handlers see `head` and `caller` with each of its messages. For a WebSocket, these are
    /// its upgrade request, which has passed [`Gate::screen`](crate::server::Gate::screen) and authentication.
    pub fn open_pipe(
        &mut self,
        now: Time,
        head: RequestHead,
        caller: Caller,
    ) -> Result<Pipe, Refusal> {
        self.check_accepting()?;
        // As over HTTP, for a client that skips the handshake.
        let version = Version::V2025_03_26;
        let key = self.open_session(
            now,
            None,
            Dialect::Pipe,
            version,
            caller.principal.as_deref(),
        )?;
        self.open_pipe_stream(now, key);
        let info = self.sessions[key].info.clone();
        let pipe = self
            .pipe(info.id, head, caller)
            .expect("it has just opened");
        self.events.push_back(Event::SessionOpened(info));
        Ok(pipe)
    }

    /// The live pipe that is the session `id`, if it is `caller`'s.
    ///
    /// Pipes are never journaled, since they die with their process. A host whose channels outlive it takes
    /// a [`Self::snapshot`] once the output is drained, and calls this after [`Self::restore`]. Subscriptions
    /// carry on, and other calls that were running end in an error.
    pub fn pipe(&self, id: SessionId, head: RequestHead, caller: Caller) -> Option<Pipe> {
        let key = *self
            .by_id
            .get(&id)
            .filter(|&&key| self.sessions[key].info.principal == caller.principal)?;
        let exchange = self.streams[self.sessions[key].pipe_stream()?].reader?;
        Some(Pipe {
            session: id,
            exchange,
            head,
            caller,
            full_since: None,
        })
    }

    /// Whether a host that can pause its input should hold `message` back, and until when. Ask again then,
    /// or after the next [`Self::poll_pipe`]. A burst is thereby served in turn, where it would be refused.
    pub fn delay_for(&self, now: Time, pipe: &mut Pipe, message: &PipeMessage) -> Option<Time> {
        let (stream, limits) = (&self.streams[self.parts_of(pipe)?.1], self.limits());
        if stream.log.unwritten_bytes() > limits.message_bytes.saturating_add(limits.stream_window)
        {
            return Some(Time::NEVER);
        }
        message.verdict.as_ref().ok()?.request_id()?;
        if stream.calls.len() < limits.calls_per_session {
            pipe.full_since = None;
            return None;
        }
        Some(*pipe.full_since.get_or_insert(now) + PATIENCE).filter(|&until| until > now)
    }

    /// Takes a message from a pipe. A refusal is only for the log: the client is told, and the pipe carries on.
    pub fn handle_message(
        &mut self,
        now: Time,
        pipe: &Pipe,
        message: PipeMessage,
    ) -> Result<(), Refusal> {
        let parts = self
            .parts_of(pipe)
            .filter(|&(_, stream)| !self.streams[stream].closed);
        let (session, stream) = parts.ok_or_else(Refusal::unknown_session)?;
        let request = message.verdict.inspect_err(|refusal| {
            self.push_refusal(now, stream, refusal);
            if let Some(ask) = message
                .unread_answer
                .and_then(|id| AskId::read(session, Json::trusted(&id)))
            {
                self.resolve_ask(now, ask, Err(AskError::BadAnswer(refusal.clone())));
            }
        })?;
        let Action::Post(post) = &request.action else {
            unreachable!("the gate admits only messages")
        };
        self.serve_message(now, &request, post, session, stream)
            .inspect_err(|refusal| {
                // Only its ID tells a call on a pipe that it is over, so each in a batch gets the error.
                for call in post.requests() {
                    self.push_refusal(now, stream, &refusal.clone().answering(call.id()));
                }
                if post.requests().next().is_none() {
                    self.push_refusal(now, stream, refusal);
                }
            })
    }

    fn push_refusal(&mut self, now: Time, stream: StreamKey, refusal: &Refusal) {
        self.push(now, stream, Lane::Pinned, refusal.message().text("\n"));
    }

    /// Says that the client will send no more, but may still read. Subscriptions end, and requests to the
    /// client fail. Running calls have [`Limits::drain_timeout`](crate::server::Limits::drain_timeout) to
    /// respond, and then the output ends.
    pub fn handle_end_of_input(&mut self, now: Time, pipe: &Pipe) {
        let Some((session, stream)) = self.parts_of(pipe) else {
            return;
        };
        self.streams[stream].closed = true;
        let deadline = now + self.limits().drain_timeout;
        let close_at = &mut self.exchanges[pipe.exchange].close_at;
        *close_at = deadline.min(*close_at);
        self.fail_session_asks(now, session);
        for call in self.streams[stream].calls.clone() {
            self.end_subscription(now, call);
        }
        self.signal(pipe.exchange);
    }

    /// Appends whole messages to `out`, each with a line feed at its end and nowhere else. Otherwise it is
    /// like [`Self::poll_output`], with no head.
    pub fn poll_pipe(&mut self, now: Time, pipe: &Pipe, out: &mut Vec<u8>) -> Output {
        let overdue = self
            .parts_of(pipe)
            .filter(|_| self.exchanges[pipe.exchange].close_at <= now);
        if let Some((_, stream)) = overdue {
            self.cancel_all(now, stream, CancelReason::Shutdown);
        }
        loop {
            match self.poll_output(now, pipe.exchange, out) {
                Output::More if !out.ends_with(b"\n") => {}
                output => return output,
            }
        }
    }

    fn parts_of(&self, pipe: &Pipe) -> Option<(SessionKey, StreamKey)> {
        let stream = self
            .exchanges
            .get(pipe.exchange)
            .filter(|exchange| exchange.facts.lines)?
            .stream?;
        Some((self.streams[stream].session?, stream))
    }

    fn open_pipe_stream(&mut self, now: Time, session: SessionKey) -> StreamKey {
        let request = Admitted::on_pipe(&RequestHead::default(), &Caller::default(), Action::Get);
        let id = self.open_exchange(now, &request, 200, self.facts_of(session));
        let key = self
            .streams
            .insert(Stream::new(now, StreamKind::Shared, Some(session)));
        let exchange = &mut self.exchanges[id];
        (exchange.head, exchange.stream, self.streams[key].reader) = (None, Some(key), Some(id));
        self.start_listening(now, session, key);
        key
    }

    fn serve_message(
        &mut self,
        now: Time,
        request: &Admitted,
        post: &Post,
        session: SessionKey,
        stream: StreamKey,
    ) -> Result<(), Refusal> {
        let version = request
            .version
            .unwrap_or(self.sessions[session].info.version);
        let mut context = Context {
            session: Some(session),
            dialect: Dialect::Pipe,
            version,
        };
        let calls = post.requests().count();
        self.check_calls(request, post, context, calls)?;
        if post.is_initialize() {
            context = self.initialize(now, request, post.first(), context)?;
        }
        let started = self.start_calls(now, stream, request, post, calls);
        self.deliver(now, request, post, context, started);
        Ok(())
    }

    fn cancel_all(&mut self, now: Time, stream: StreamKey, reason: CancelReason) {
        self.streams[stream]
            .calls
            .clone()
            .into_iter()
            .for_each(|call| self.cancel(now, call, reason));
    }

    /// If `session` is a pipe, lets its stream end without it.
    pub(super) fn leave_pipe(&mut self, now: Time, session: SessionKey, reason: EndReason) {
        let Some(stream) = self.sessions[session].pipe_stream() else {
            return;
        };
        if reason == EndReason::Disconnected {
            self.cancel_all(now, stream, CancelReason::Disconnected);
        }
        self.cancel_all(now, stream, CancelReason::SessionEnded);
        self.sessions[session].listeners.clear();
        self.orphan(now, stream);
    }

    /// Whether `session` is a pipe whose input has ended, so that no answer can come.
    pub(super) fn is_deaf(&self, session: SessionKey) -> bool {
        self.sessions[session]
            .pipe_stream()
            .is_some_and(|stream| self.streams[stream].closed)
    }

    /// Follows a call's last message. A subscription on a pipe has no stream of its own to close, so the
    /// specification has the server cancel it.
    pub(super) fn tear_down_subscription(&mut self, now: Time, id: CallId, stream: StreamKey) {
        let call = &self.calls[id];
        if call.role.is_subscription() && self.streams[stream].kind == StreamKind::Shared {
            self.push(
                now,
                stream,
                Lane::Pinned,
                &cancellation(call.request_id.json()),
            );
        }
    }

    pub(super) fn snapshot_pipe_calls(&self, session: SessionKey, frame: &mut Frame) {
        let Some(stream) = self.sessions[session].pipe_stream() else {
            return;
        };
        for call in self.streams[stream]
            .calls
            .iter()
            .map(|&call| &self.calls[call])
        {
            let filter = match &call.role {
                Role::Subscription(changes) => serde_json::to_string(&Filter::of(changes)).ok(),
                _ => None,
            };
            frame.push(Record::PipeCall {
                id: call.request_id.json().text(),
                filter: filter.as_deref(),
            });
        }
    }

    /// Gives a restored pipe its stream, and the calls of its [`Record::PipeCall`]s.
    pub(super) fn revive_pipe(
        &mut self,
        now: Time,
        session: SessionKey,
        calls: &[(&str, Option<&str>)],
    ) {
        let stream = self.open_pipe_stream(now, session);
        for &(id, filter) in calls {
            let call = self.start_call(now, stream, SharedId::new(id), 0, None);
            match filter.and_then(|filter| serde_json::from_str::<Filter>(filter).ok()) {
                Some(filter) => self.subscribe(call, filter.changes().collect()),
                None => self.fail(now, call, &super::restore::restarted()),
            }
        }
    }
}
