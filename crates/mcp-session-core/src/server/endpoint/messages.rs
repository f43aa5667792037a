//! Turns the messages of a POST or of a pipe into calls, notifications and answers.

use smallvec::SmallVec;

use super::Endpoint;
use crate::handshake::{ServerState, assumed_version};
use crate::jsonrpc::{Kind, Payload};
use crate::server::call::{NewCall, Scope};
use crate::server::call_stats::MethodLabel;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::gate::{Post, RequestParts};
use crate::server::record::StreamKind;
use crate::server::{
    Admitted, Call, CallId, Event, ExchangeId, Message, Reason, Refusal, SharedLimit,
};
use crate::{Dialect, Version, mirror};

/// The session, dialect and version that a message is served in.
#[derive(Clone, Copy)]
pub(super) struct ServedIn {
    pub(super) session: Option<SessionKey>,
    pub(super) dialect: Dialect,
    pub(super) version: Version,
}

impl Endpoint {
    pub(super) fn serve_post(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        post: &Post,
        session: Option<SessionKey>,
    ) -> Result<(), Refusal> {
        let mut served_in = match session {
            Some(key) => self.served_in_session(key, request.version),
            None => self.served_without_session(request)?,
        };
        self.check_messages(request, post, served_in)?;
        if post.is_initialize() {
            served_in = self.initialize(request, post, served_in)?;
        }

        self.start_response(id, 202, served_in.dialect.rules(served_in.version));
        let stream = post
            .requests()
            .next()
            .map(|_| self.stream_for_calls(id, request, post, served_in));
        let calls = self.start_calls(stream, request, post);
        if let Some(key) = served_in.session {
            let is_new = session.is_none();
            if is_new {
                let session_id = self.sessions[key].info().id().to_string();
                self.exchange(id).add_header("mcp-session-id", session_id);
                self.exchange(id).allow_repeat();
            }
            // A session's ID, or the 202 that promises a reply on its stream, must not outrun the store.
            if is_new || served_in.dialect == Dialect::HttpSse {
                self.cx.journal.hold_until_stored(id, key);
            }
        }
        self.deliver(request, post, served_in, &calls);
        Ok(())
    }

    pub(super) fn served_in_session(&self, key: SessionKey, stated: Option<Version>) -> ServedIn {
        let session = &self.sessions[key];
        ServedIn {
            session: Some(key),
            dialect: session.info().dialect(),
            version: session.handshake().version_for(stated),
        }
    }

    fn served_without_session(&self, request: &Admitted) -> Result<ServedIn, Refusal> {
        if self.cx.config().require_session && request.lacks_session(&self.cx.gate) {
            return Err(Reason::SessionRequired
                .because("send `initialize` first, then its Mcp-Session-Id with each request"));
        }
        let dialect = if request.is_stateless() {
            Dialect::Stateless
        } else {
            Dialect::Sessionless
        };
        Ok(ServedIn {
            session: None,
            dialect,
            version: request.version.unwrap_or(assumed_version(dialect)),
        })
    }

    /// The checks that the gate cannot make, since they depend on the session or the load.
    pub(super) fn check_messages(
        &mut self,
        request: &Admitted,
        post: &Post,
        served_in: ServedIn,
    ) -> Result<(), Refusal> {
        let version = served_in.version;
        if is_batch(post) && !served_in.dialect.rules(version).batches {
            let message = format!("{version} has no batches: send one message at a time");
            return Err(Reason::InvalidRequest.because(message));
        }
        // Answers and cancellations are not new work. They free some, so they always pass.
        let calls = post.requests().count();
        if calls == 0 {
            return Ok(());
        }
        let shared_stream = self.shared_stream(served_in);
        if shared_stream.is_none() {
            check_accept(request, post)?;
        }
        if let Some(key) = served_in.session {
            self.check_session_has_room(key, shared_stream, calls)?;
        }
        let parts = RequestParts::of(request);
        let bytes = request_bytes(request, post);
        if self.cx.gate.declares_tasks
            && request.is_stateless()
            && mirror::task_name_source(post.first().method()).is_some()
        {
            return self.check_room_for_task_request(parts, served_in.session, bytes);
        }
        self.check_accepting(parts, served_in.session, bytes)?;
        self.claim_for(SharedLimit::Calls, calls, parts, served_in.session)
    }

    fn check_session_has_room(
        &self,
        key: SessionKey,
        shared_stream: Option<StreamKey>,
        new_calls: usize,
    ) -> Result<(), Refusal> {
        let limits = self.cx.limits();
        let max_calls = limits.calls_per_session;
        if self.sessions[key].calls().len() + new_calls > max_calls {
            let message =
                format!("a session may have {max_calls} calls in flight: wait for one to end");
            return Err(Reason::SessionBusy.because(message));
        }
        // Small responses never wait, so on a stream that all calls share, only this bounds them.
        if let Some(stream) = shared_stream
            && self.delivery.streams()[stream].log().unwritten_bytes() > limits.backlog_bytes()
        {
            return Err(Reason::SessionBusy
                .because("the session's event stream is not being read: reconnect it"));
        }
        Ok(())
    }

    fn shared_stream(&self, served_in: ServedIn) -> Option<StreamKey> {
        self.delivery
            .streams()
            .of_session(served_in.session?)
            .shared()
    }

    /// The session, not the path or the carrier, decides where replies go.
    fn stream_for_calls(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        post: &Post,
        served_in: ServedIn,
    ) -> StreamKey {
        if let Some(shared) = self.shared_stream(served_in) {
            return shared;
        }
        let stream = match served_in.session {
            Some(key) => self
                .delivery
                .streams_mut()
                .open(&mut self.cx, key, StreamKind::Call),
            None => {
                let holder = self.holder_of(RequestParts::of(request));
                self.delivery.streams_mut().open_alone(&mut self.cx, holder)
            }
        };
        self.delivery
            .await_calls(id, stream, request.accept, is_batch(post));
        stream
    }

    /// All of a batch's calls exist before any is answered, so that its stream does not end early.
    #[inline]
    pub(super) fn start_calls(
        &mut self,
        stream: Option<StreamKey>,
        request: &Admitted,
        post: &Post,
    ) -> SmallVec<[CallId; 1]> {
        let mut calls = SmallVec::new();
        let Some(stream) = stream else {
            return calls;
        };
        let scope = if request.is_stateless() {
            Scope::Request {
                log_level: post.log_level,
            }
        } else {
            Scope::Session
        };
        let bytes_each = request_bytes(request, post) / post.requests().count().max(1);
        for message in post.requests() {
            calls.push(self.calls().start(NewCall {
                request_id: message.shared_id(),
                method: MethodLabel::of(message.method()),
                stream,
                scope,
                request_bytes: bytes_each,
            }));
        }
        calls
    }

    /// Hands each message to whoever it is for. `calls` has the call that was started for each request.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        request: &Admitted,
        post: &Post,
        served_in: ServedIn,
        calls: &[CallId],
    ) {
        let mut calls = calls.iter();
        for envelope in post.payload.messages() {
            let session = served_in
                .session
                .map(|key| self.sessions[key].info().clone());
            let message = Message::new(
                envelope,
                request,
                session,
                served_in.dialect,
                served_in.version,
            );
            match envelope.kind() {
                Kind::Request => {
                    let id = *calls.next().expect("each request has been started");
                    self.calls()
                        .dispatch(Call::new(id, message, post.state.clone()));
                }
                Kind::Notification if envelope.method() == "notifications/cancelled" => {
                    if let Some(key) = served_in.session {
                        self.calls()
                            .cancel_by_request_id(key, message.params(), calls.as_slice());
                    }
                    if self.cx.config().host_answers_everything {
                        self.cx.events.push(Event::Notification(message));
                    }
                }
                Kind::Notification => self.cx.events.push(Event::Notification(message)),
                Kind::Response => {
                    if let Some(key) = served_in.session {
                        self.calls().handle_answer(key, envelope);
                    }
                }
            }
        }
    }

    /// Notes a message on a pipe, which after `initialize` completes the handshake as any request does.
    /// Before that, a request of a revision that has a handshake shows that its client has skipped it.
    pub(super) fn confirm_handshake(&mut self, key: SessionKey, request: &Admitted, post: &Post) {
        let needs_handshake = |method: &str| !matches!(method, "initialize" | "ping");
        let confirms = match self.sessions[key].handshake().state() {
            ServerState::Unconfirmed => true,
            ServerState::AwaitingInitialize if !request.is_stateless() => {
                post.requests().any(|call| needs_handshake(call.method()))
            }
            _ => false,
        };
        if confirms {
            self.sessions.handle_request(&mut self.cx, key);
        }
    }
}

fn is_batch(post: &Post) -> bool {
    matches!(post.payload, Payload::Batch(_))
}

/// What a request keeps alive for as long as its calls run.
fn request_bytes(request: &Admitted, post: &Post) -> usize {
    request.head.len() + post.first().source().len()
}

fn check_accept(request: &Admitted, post: &Post) -> Result<(), Refusal> {
    let needs_stream = request.is_stateless() && post.first().method() == "subscriptions/listen";
    let forms = match (request.accept.sse, request.accept.json) {
        (false, _) if needs_stream => "text/event-stream",
        (false, false) => "application/json or text/event-stream",
        _ => return Ok(()),
    };
    Err(Reason::Accept.because(format!("the Accept header must allow {forms}")))
}
