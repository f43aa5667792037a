//! Pipes: sessions with one stream, which is neither numbered nor kept, and which ends with its reader.

use std::time::Duration;

use super::Endpoint;
use super::messages::ServedIn;
use super::requests::NewSession;
use crate::handshake::assumed_version;
use crate::json::JsonWriter;
use crate::replay::Lane;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::exchange::State;
use crate::server::gate::{Action, Post, RequestParts};
use crate::server::{
    Admitted, AskError, Caller, CancelReason, Holder, Output, Pipe, PipeMessage, Reason, Refusal,
    RequestHead, SessionId,
};
use crate::{Dialect, Json, Time};

/// How long a request waits for a place among the pipe's calls. The cancellation or answer that would free
/// one may be right behind it.
const PATIENCE: Duration = Duration::from_secs(5);

/// Where a live pipe is in the endpoint.
#[derive(Clone, Copy)]
struct LivePipe {
    session: SessionKey,
    stream: StreamKey,
    is_input_closed: bool,
    /// When its calls are cancelled, once its input has closed.
    close_at: Time,
}

impl Endpoint {
    /// Opens a pipe. Handlers see `head` and `caller` with each of its messages. For a WebSocket, these are
    /// its upgrade request, which has passed [`Gate::screen`](crate::server::Gate::screen) and authentication.
    pub fn open_pipe(
        &mut self,
        now: Time,
        head: RequestHead,
        caller: Caller,
    ) -> Result<Pipe, Refusal> {
        let id = self.at(now, |this| {
            this.room.start_request();
            let opened_by = RequestParts::without_body(&head, &caller);
            this.check_accepting(opened_by, None, head.len())?;
            let key = this.open_session(NewSession {
                adopted: None,
                dialect: Dialect::Pipe,
                version: assumed_version(Dialect::Pipe),
                opened_by,
                client_bytes: 0,
            })?;
            this.open_pipe_stream(key, this.holder_of(opened_by));
            this.report_opened(key);
            Ok::<_, Refusal>(this.sessions[key].info().id())
        })?;
        self.pipe(id, head, caller)
            .ok_or_else(Refusal::unknown_session)
    }

    pub(super) fn open_pipe_stream(&mut self, key: SessionKey, holder: Holder) -> StreamKey {
        let rules = self.sessions[key].rules();
        self.delivery.open_pipe(&mut self.cx, key, holder, rules)
    }

    /// The live pipe that is the session `id`, if it is `caller`'s.
    ///
    /// Pipes are never journaled, since they die with their process. A host whose channels outlive it takes
    /// a [`Self::snapshot`] once the output is drained, and calls this after [`Self::restore`]. Subscriptions
    /// carry on, and other calls that were running end in an error.
    pub fn pipe(&self, id: SessionId, head: RequestHead, caller: Caller) -> Option<Pipe> {
        let key = self.sessions.key_of(id)?;
        if self.sessions[key].info().principal() != caller.principal.as_deref() {
            return None;
        }
        let streams = self.delivery.streams();
        let exchange = streams[streams.of_session(key).pipe()?].reader()?;
        Some(Pipe::new(id, exchange, head, caller))
    }

    /// Whether a host that can pause its input should hold `message` back, and until when. Ask again then,
    /// or after the next [`Self::poll_pipe`]. A burst is thereby served in turn, where it would be refused.
    pub fn delay_for(&self, now: Time, pipe: &mut Pipe, message: &PipeMessage) -> Option<Time> {
        let stream = &self.delivery.streams()[self.find_pipe(pipe)?.stream];
        let limits = self.cx.limits();
        if stream.log().unwritten_bytes()
            > limits.message_bytes.saturating_add(limits.stream_window)
        {
            return Some(Time::NEVER);
        }
        // Only a call needs a place.
        message.verdict.as_ref().ok()?.request_id()?;
        let is_full = stream.calls().len() >= limits.calls_per_session;
        let until = pipe.note_fullness(now, is_full)? + PATIENCE;
        (until > now).then_some(until)
    }

    /// Takes a message from a pipe. A refusal is only for the log: the client is told, and the pipe carries on.
    pub fn handle_message(
        &mut self,
        now: Time,
        pipe: &Pipe,
        message: PipeMessage,
    ) -> Result<(), Refusal> {
        self.close_at_pipes_expiry(now, pipe);
        let live = self.find_pipe(pipe).ok_or_else(Refusal::unknown_session)?;
        let verdict = if pipe.caller.expires_at.is_some_and(|at| at <= now) {
            Err(Reason::Unauthenticated.because("the credentials have expired: connect again"))
        } else if live.is_input_closed {
            return Err(Refusal::unknown_session());
        } else {
            message.host_verdict
        };
        self.at(now, |this| match message.verdict {
            Ok(request) => this.serve_message(live, &request, verdict),
            Err(refusal) => {
                this.push_refusal(live, &refusal);
                if let Some(id) = message.unread_answer {
                    let error = AskError::BadAnswer(refusal.clone());
                    this.calls().end_request_by_wire_id(
                        live.session,
                        Json::trusted(&id),
                        Err(error),
                    );
                }
                Err(refusal)
            }
        })
    }

    /// Says that the client will send no more, but may still read. Subscriptions end, and requests to the
    /// client fail. Running calls have [`Limits::drain_timeout`](crate::server::Limits::drain_timeout) to
    /// respond, and then the output ends.
    pub fn handle_end_of_input(&mut self, now: Time, pipe: &Pipe) {
        let Some(live) = self.find_pipe(pipe) else {
            return;
        };
        self.at(now, |this| {
            let deadline = now + this.cx.limits().drain_timeout;
            this.exchange(pipe.exchange()).close_input(deadline);
            this.calls().fail_requests_in(live.session);
            for call in this.sessions[live.session].calls().to_vec() {
                this.calls().end_subscription(call);
            }
            this.cx.events.wake(pipe.exchange());
        });
    }

    /// Appends whole messages to `out`, each with a line feed at its end and nowhere else. Otherwise it is
    /// like [`Self::poll_output`], with no head.
    pub fn poll_pipe(&mut self, now: Time, pipe: &Pipe, out: &mut Vec<u8>) -> Output {
        self.close_at_pipes_expiry(now, pipe);
        let overdue = self.find_pipe(pipe).filter(|live| live.close_at <= now);
        self.at(now, |this| {
            if let Some(live) = overdue {
                let calls = this.sessions[live.session].calls().to_vec();
                this.calls().cancel_all(calls, CancelReason::Shutdown);
            }
            loop {
                match this
                    .delivery
                    .poll_output(&mut this.cx, pipe.exchange(), out)
                {
                    Output::More if !out.ends_with(b"\n") => {}
                    output => return output,
                }
            }
        })
    }

    /// A pipe has no way to bring new credentials. When its own expire, it ends as if its input had.
    fn close_at_pipes_expiry(&mut self, now: Time, pipe: &Pipe) {
        let Some(expires_at) = pipe.caller.expires_at else {
            return;
        };
        if self.find_pipe(pipe).is_none_or(|live| live.is_input_closed) {
            return;
        }
        if expires_at <= now {
            self.handle_end_of_input(now, pipe);
        } else {
            // This has the pipe polled at that time.
            self.exchange(pipe.exchange()).close_by(expires_at);
        }
    }

    fn find_pipe(&self, pipe: &Pipe) -> Option<LivePipe> {
        let exchange = self.delivery.exchange(pipe.exchange())?;
        let State::Pipe {
            stream,
            is_input_closed,
        } = *exchange.state()
        else {
            return None;
        };
        Some(LivePipe {
            session: self.delivery.streams()[stream].session()?,
            stream,
            is_input_closed,
            close_at: exchange.close_at(),
        })
    }

    /// Serves a message that the gate has admitted, unless `verdict` refuses it.
    fn serve_message(
        &mut self,
        live: LivePipe,
        request: &Admitted,
        verdict: Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Action::Post(post) = &request.action else {
            return Ok(());
        };
        let Err(refusal) = verdict.and_then(|()| self.try_message(live, request, post)) else {
            return Ok(());
        };
        // Only its ID tells a call on a pipe that it is over, so each in a batch gets the error.
        for call in post.requests() {
            self.push_refusal(live, &refusal.clone().answering(call.id()));
        }
        if post.requests().next().is_none() {
            self.push_refusal(live, &refusal);
        }
        Err(refusal)
    }

    fn try_message(
        &mut self,
        live: LivePipe,
        request: &Admitted,
        post: &Post,
    ) -> Result<(), Refusal> {
        self.room.start_request();
        self.confirm_handshake(live.session, request, post);
        let mut served_in = self.served_in_session(live.session, None);
        if let Some(version) = request.version {
            served_in = ServedIn {
                version,
                ..served_in
            };
        }
        self.check_messages(request, post, served_in)?;
        if post.is_initialize() {
            served_in = self.initialize(request, post, served_in)?;
        }
        let calls = self.start_calls(Some(live.stream), request, post);
        self.deliver(request, post, served_in, &calls);
        Ok(())
    }

    fn push_refusal(&mut self, live: LivePipe, refusal: &Refusal) {
        let mut line = refusal.message();
        line.text("\n");
        let streams = self.delivery.streams_mut();
        streams.push(&mut self.cx, live.stream, Lane::Pinned, &line);
    }
}
