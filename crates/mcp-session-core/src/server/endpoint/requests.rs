//! Takes an admitted request to its session, and turns its messages into calls.

use smallvec::SmallVec;

use super::Endpoint;
use super::exchanges::Undecided;
use super::sessions::DEFAULT_LOG_LEVEL;
use super::streams::Stream;
use crate::jsonrpc::{Kind, Payload};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::gate::{Action, Named, Post};
use crate::server::message::Round;
use crate::server::record::{Record, StreamKind};
use crate::server::{
    Admitted, Call, CallId, Caller, EndReason, Event, ExchangeId, Message, Reason, Refusal,
    SessionId,
};
use crate::{Dialect, Facts, Time, Version};

type Started = SmallVec<[CallId; 1]>;

/// The session, dialect and version that a POST is served in.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub(super) session: Option<SessionKey>,
    pub(super) dialect: Dialect,
    pub(super) version: Version,
}

impl Endpoint {
    /// Starts to serve a request. Poll the exchange with [`Self::poll_output`] until it ends, or give it
    /// up with [`Self::handle_disconnect`].
    pub fn handle_request(
        &mut self,
        now: Time,
        request: &mut Admitted,
    ) -> Result<ExchangeId, Refusal> {
        let served = match request.action {
            Action::Post(_) => self.handle_post(now, request),
            Action::Get => self.handle_get(now, request),
            Action::Delete => self.handle_delete(now, request),
        };
        served.map_err(|refusal| refusal.answering(request.request_id()))
    }

    /// Another principal's session is as good as absent, and so is a pipe.
    pub(super) fn session_of(&self, id: SessionId, caller: &Caller) -> Option<SessionKey> {
        self.by_id.get(&id).copied().filter(|&key| {
            let info = &self.sessions[key].info;
            info.principal == caller.principal && info.dialect != Dialect::Pipe
        })
    }

    /// The session that the request names, which has now been heard from.
    pub(super) fn find_session(&mut self, now: Time, request: &Admitted) -> Option<SessionKey> {
        let key = self.session_of(request.resolution.session()?, &request.caller)?;
        if !self.sessions[key].confirmed {
            self.record(now, key, Record::Confirmed);
        }
        self.touch(now, key);
        Some(key)
    }

    pub(super) fn facts_of(&self, session: SessionKey) -> Facts {
        let info = &self.sessions[session].info;
        info.dialect.facts(info.version)
    }

    /// Whether new work is taken. Replies, cancellations and resumes are not new work: they free some.
    pub(super) fn check_accepting(&self) -> Result<(), Refusal> {
        if self.draining {
            Err(Reason::ShuttingDown.because("the server is shutting down: try again shortly"))
        } else if self.usage.buffered_bytes + self.elsewhere.buffered_bytes
            >= self.limits().buffered_bytes
        {
            Err(Refusal::overloaded("buffered_bytes"))
        } else {
            Ok(())
        }
    }

    fn handle_delete(&mut self, now: Time, request: &Admitted) -> Result<ExchangeId, Refusal> {
        let session = self
            .find_session(now, request)
            .ok_or_else(Refusal::unknown_session)?;
        let id = self.open_exchange(now, request, 200, self.facts_of(session));
        self.hold_until_ended(id, session);
        self.remove_session(now, session, EndReason::Deleted);
        Ok(id)
    }

    fn handle_post(&mut self, now: Time, request: &mut Admitted) -> Result<ExchangeId, Refusal> {
        let mut context = self.context_of(now, request)?;
        let Action::Post(post) = &request.action else {
            unreachable!("the caller matched it")
        };
        let calls = post.requests().count();
        self.check_calls(request, post, context, calls)?;
        let opens_session =
            post.is_initialize() && context.session.is_none() && self.gate.config().issue_sessions;
        if post.is_initialize() {
            context = self.initialize(now, request, post.first(), context)?;
        }

        let id = self.open_exchange(now, request, 202, context.dialect.facts(context.version));
        if let Some(session) = context.session.filter(|_| opens_session) {
            self.exchanges[id]
                .head_mut()
                .add("mcp-session-id", self.sessions[session].info.id.to_string());
            self.exchanges[id].repeatable = true;
        }
        let mut started = Started::new();
        if calls > 0 {
            let stream = self.stream_for_calls(now, request, post, context, id);
            started = self.start_calls(now, stream, request, post, calls);
        }
        if let Some(session) = context
            .session
            .filter(|_| opens_session || context.dialect == Dialect::HttpSse)
        {
            self.hold_until_stored(id, session);
        }
        self.deliver(now, request, post, context, started);
        Ok(id)
    }

    /// All of a batch's calls exist before any is answered, so that its stream does not end early.
    #[inline]
    pub(super) fn start_calls(
        &mut self,
        now: Time,
        stream: StreamKey,
        request: &Admitted,
        post: &Post,
        calls: usize,
    ) -> Started {
        let (mut started, charge) = (
            Started::new(),
            (post.first().text_len() + request.head.len()) / calls.max(1),
        );
        let stands_alone = request.is_stateless();
        let log_level = if stands_alone {
            post.log_level
        } else {
            Some(DEFAULT_LOG_LEVEL)
        };
        for message in post.requests() {
            let id = self.start_call(now, stream, message.shared_id(), charge, log_level);
            self.calls[id].stands_alone = stands_alone;
            started.push(id);
        }
        started
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        now: Time,
        request: &Admitted,
        post: &Post,
        context: Context,
        started: Started,
    ) {
        let mut started = started.into_iter();
        for envelope in post.payload.messages() {
            let message = Message {
                envelope: envelope.clone(),
                head: request.head.clone(),
                caller: request.caller.clone(),
                session: context
                    .session
                    .map(|session| self.sessions[session].info.clone()),
                dialect: context.dialect,
                version: context.version,
            };
            match (envelope.kind(), context.session) {
                (Kind::Request, _) => {
                    let round = post.state.clone().map(|state| {
                        Round {
                            responses: None,
                            state: Some(state),
                        }
                        .into()
                    });
                    let id = started.next().expect("each request was started above");
                    self.dispatch(now, Call { id, message, round });
                }
                (Kind::Notification, session) if envelope.method() == "notifications/cancelled" => {
                    if let Some(session) = session {
                        self.cancel_by_request_id(now, session, &message, started.as_slice());
                    }
                    if self.gate.config().host_answers_everything {
                        self.events.push_back(Event::Notification(message));
                    }
                }
                (Kind::Notification, _) => self.events.push_back(Event::Notification(message)),
                (Kind::Response, Some(session)) => self.handle_answer(now, session, envelope),
                (Kind::Response, None) => {}
            }
        }
    }

    fn context_of(&mut self, now: Time, request: &mut Admitted) -> Result<Context, Refusal> {
        if let Some(version) = request.version.filter(|_| request.is_stateless()) {
            return Ok(Context {
                session: None,
                dialect: Dialect::Stateless,
                version,
            });
        }
        if request.resolution.named == Named::Nothing {
            self.guess_session(request);
        }
        if request.resolution.named != Named::Nothing {
            let session = self
                .find_session(now, request)
                .ok_or_else(Refusal::unknown_session)?;
            let info = &self.sessions[session].info;
            // An HTTP+SSE client that reconnected may carry on without a handshake.
            let version = request
                .version
                .filter(|_| !info.is_initialized())
                .unwrap_or(info.version);
            return Ok(Context {
                session: Some(session),
                dialect: info.dialect,
                version,
            });
        }
        if self.gate.config().require_session && request.lacks_session(&self.gate) {
            return Err(Reason::SessionRequired
                .because("send `initialize` first, then its Mcp-Session-Id with each request"));
        }
        // The specification's assumption for a client that sends no version header.
        Ok(Context {
            session: None,
            dialect: Dialect::Sessionless,
            version: request.version.unwrap_or(Version::V2025_03_26),
        })
    }

    /// The checks that the gate cannot make, since they depend on the session or the load.
    pub(super) fn check_calls(
        &self,
        request: &Admitted,
        post: &Post,
        context: Context,
        calls: usize,
    ) -> Result<(), Refusal> {
        let Context {
            session,
            dialect,
            version,
        } = context;
        if matches!(post.payload, Payload::Batch(_)) && !dialect.facts(version).batches {
            return Err(Reason::InvalidRequest.because(format!(
                "{version} has no batches: send one message at a time"
            )));
        }
        if calls == 0 {
            return Ok(());
        }
        let session = session.map(|session| &self.sessions[session]);
        let shared = session.and_then(|session| session.shared_stream());
        let streams_only =
            request.is_stateless() && post.first().method() == "subscriptions/listen";
        if shared.is_none() && !request.accept.sse && (streams_only || !request.accept.json) {
            let forms = if streams_only {
                "text/event-stream"
            } else {
                "application/json or text/event-stream"
            };
            return Err(Reason::Accept.because(format!("the Accept header must allow {forms}")));
        }
        self.check_accepting()?;
        let limits = self.limits();
        if self.calls.len() + self.elsewhere.calls + calls > limits.calls {
            return Err(Refusal::overloaded("calls"));
        }
        if session.is_some_and(|session| session.calls.len() + calls > limits.calls_per_session) {
            let limit = limits.calls_per_session;
            return Err(Reason::SessionBusy.because(format!(
                "a session may have {limit} calls in flight: wait for one to end"
            )));
        }
        // Responses never wait, so on a stream that all calls share, only this bounds them.
        let backlog = limits
            .message_bytes
            .saturating_mul(2)
            .saturating_add(limits.stream_window);
        if shared.is_some_and(|stream| self.streams[stream].log.unwritten_bytes() > backlog) {
            return Err(Reason::SessionBusy
                .because("the session's event stream is not being read: reconnect it"));
        }
        Ok(())
    }

    /// The session, not the path or the carrier, decides where replies go.
    fn stream_for_calls(
        &mut self,
        now: Time,
        request: &Admitted,
        post: &Post,
        context: Context,
        id: ExchangeId,
    ) -> StreamKey {
        context
            .session
            .and_then(|session| self.sessions[session].shared_stream())
            .unwrap_or_else(|| {
                let key = self
                    .streams
                    .insert(Stream::new(now, StreamKind::Call, context.session));
                self.streams[key].reader = Some(id);
                let exchange = &mut self.exchanges[id];
                exchange.head_mut().status = 200;
                exchange.stream = Some(key);
                exchange.undecided = Some(Undecided {
                    accept: request.accept,
                    is_batch: matches!(post.payload, Payload::Batch(_)),
                });
                key
            })
    }
}
