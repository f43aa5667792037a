//! Takes an HTTP request to its session, opens sessions, and serves GET and DELETE.

use super::Endpoint;
use super::messages::ServedIn;
use super::room::Need;
use crate::handshake::{Offer, assumed_version};
use crate::replay::{self, Resume};
use crate::resolution::{Decision, Request};
use crate::server::delivery::Start;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::exchange::Exchange;
use crate::server::gate::{Action, Post, RequestParts};
use crate::server::record::{Record, StreamKind};
use crate::server::stream::SessionStreams;
use crate::server::{
    Admitted, CallId, CancelReason, EndReason, Event, ExchangeId, Holder, Output, Reason, Refusal,
    ResponseHead, SessionId, SessionInfo, SharedLimit,
};
use crate::{Dialect, Json, Rules, Time, Version};

/// Where the IDs of new sessions come from.
pub(super) enum SessionIds {
    Drawn { shard: usize, shards: usize },
    Offered(Option<SessionId>),
}

/// A session that is about to open.
pub(super) struct NewSession<'a> {
    /// The ID that its client has chosen, if it may.
    pub(super) adopted: Option<SessionId>,
    pub(super) dialect: Dialect,
    pub(super) version: Version,
    pub(super) opened_by: RequestParts<'a>,
    /// What its client's capabilities and description will add to its state.
    pub(super) client_bytes: usize,
}

/// Inputs.
impl Endpoint {
    /// Starts to serve a request. Poll the exchange with [`Self::poll_output`] until it ends, or give it
    /// up with [`Self::handle_disconnect`].
    pub fn handle_request(
        &mut self,
        now: Time,
        request: &mut Admitted,
    ) -> Result<ExchangeId, Refusal> {
        self.at(now, |this| {
            let id = this.open_exchange(request);
            let served = this.serve(id, request);
            if served.is_err() {
                this.delivery.remove(&mut this.cx, id);
            }
            served.map(|()| id)
        })
    }

    /// Says that an exchange's connection has closed or broken, or that the host has dropped it.
    pub fn handle_disconnect(&mut self, now: Time, id: ExchangeId) {
        let Some(exchange) = self.delivery.exchange(id) else {
            return;
        };
        let cancelled = self.calls_that_end_with(exchange);
        self.at(now, |this| {
            this.delivery.remove(&mut this.cx, id);
            this.calls()
                .cancel_all(cancelled, CancelReason::Disconnected);
        });
    }

    /// Polls an exchange. If the server closes it early, that cancels what a disconnect would.
    pub(super) fn poll_exchange(&mut self, id: ExchangeId, out: &mut Vec<u8>) -> Output {
        let cancelled = match self.delivery.exchange(id) {
            Some(exchange) if exchange.close_at() <= self.cx.now => {
                self.calls_that_end_with(exchange)
            }
            _ => return self.delivery.poll_output(&mut self.cx, id, out),
        };
        let output = self.delivery.poll_output(&mut self.cx, id, out);
        if output == Output::End {
            self.calls()
                .cancel_all(cancelled, CancelReason::Disconnected);
        }
        output
    }

    fn calls_that_end_with(&self, exchange: &Exchange) -> Vec<CallId> {
        match exchange.stream() {
            Some(key) if exchange.rules().disconnect_cancels => {
                self.delivery.streams()[key].calls().collect()
            }
            _ => Vec::new(),
        }
    }

    /// For a host that finds endpoints by session ID: the next session to open gets `id`, and the endpoint
    /// draws no more IDs of its own. With none on offer, a request that would open a session is refused with
    /// [`Reason::Misdirected`], so that the host can pick an ID and take it to that ID's endpoint.
    pub fn offer_session_id(&mut self, id: Option<SessionId>) {
        self.session_ids = SessionIds::Offered(id);
    }

    pub(super) fn open_exchange(&mut self, request: &Admitted) -> ExchangeId {
        let mut head = ResponseHead::new(500);
        self.cx.gate.allow_origin(&request.head, &mut head);
        let holder = self.holder_of(RequestParts::of(request));
        let id = self.delivery.open(&mut self.cx, holder, Some(head));
        if !matches!(request.action, Action::Post(_)) {
            self.exchange(id).allow_repeat();
        }
        id
    }

    /// Serves `request` on the exchange `id`. A refusal leaves that as it was.
    pub(super) fn serve(&mut self, id: ExchangeId, request: &mut Admitted) -> Result<(), Refusal> {
        self.room.start_request();
        let decision = self.resolve(request);
        let session = match decision {
            Decision::Session(id) => self.sessions.key_of(id),
            _ => None,
        };
        if let Some(key) = session {
            self.sessions.handle_request(&mut self.cx, key);
        }
        let served = match (&request.action, session, decision) {
            (Action::Post(post), Some(_), _) | (Action::Post(post), None, Decision::Unnamed) => {
                self.serve_post(id, request, post, session)
            }
            (Action::Get, Some(key), _) => self.serve_get(id, request, key),
            (Action::Get, None, Decision::OpenHttpSse { adopted }) => {
                self.open_http_sse(id, request, adopted)
            }
            (Action::Delete, Some(key), _) => {
                self.start_response(id, 200, self.sessions[key].rules());
                self.cx.journal.hold_until_ended(id, key);
                self.remove_session(key, EndReason::Deleted);
                Ok(())
            }
            (_, None, _) => Err(Refusal::unknown_session()),
        };
        served.map_err(|refusal| refusal.answering(request.request_id()))?;
        self.close_at_expiry(id, request);
        Ok(())
    }

    /// Keeps a stream from outliving the credentials that opened it. Its client comes back with new ones.
    ///
    /// The exception is a call that its client could not resume. It was allowed when it began, and closing its
    /// stream would lose its result, so that stream ends with the call.
    fn close_at_expiry(&mut self, id: ExchangeId, request: &Admitted) {
        let Some(expires_at) = request.caller.expires_at else {
            return;
        };
        let Some(exchange) = self.delivery.exchange_mut(id) else {
            return;
        };
        let is_listening = match &request.action {
            Action::Post(post) => {
                request.is_stateless() && post.first().method() == "subscriptions/listen"
            }
            Action::Get | Action::Delete => true,
        };
        if is_listening {
            exchange.close_by(expires_at);
        } else {
            exchange.close_for_polling(expires_at);
        }
    }

    fn resolve(&self, request: &mut Admitted) -> Decision<SessionId> {
        if request.is_stateless() {
            return Decision::Unnamed;
        }
        request.resolve(&self.sessions, self.cx.config().fallbacks())
    }

    pub(super) fn holder_of(&self, request: RequestParts<'_>) -> Holder {
        request.holder(self.cx.config())
    }

    /// An exchange that this input has opened.
    pub(super) fn exchange(&mut self, id: ExchangeId) -> &mut Exchange {
        self.delivery
            .exchange_mut(id)
            .expect("the exchange is open")
    }

    pub(super) fn start_response(&mut self, id: ExchangeId, status: u16, rules: Rules) {
        if let Some(exchange) = self.delivery.exchange_mut(id) {
            exchange.start(&mut self.cx, status, rules);
        }
    }
}

/// Opening sessions.
impl Endpoint {
    pub(super) fn open_session(&mut self, new: NewSession<'_>) -> Result<SessionKey, Refusal> {
        let holder = self.holder_of(new.opened_by);
        let principal = new.opened_by.shared_principal();
        let [a, b, c, d, random @ ..] = self.entropy.draw::<20>();
        let tag = u32::from_le_bytes([a, b, c, d]);
        let id = match new.adopted {
            Some(id) => id,
            None => self.next_session_id(random)?,
        };
        let state_bytes = new.client_bytes + principal.map_or(0, |name| name.len());
        self.claim(Need::new(SharedLimit::Sessions, 1, &holder, None))?;
        self.claim(Need::new(
            SharedLimit::SessionState,
            state_bytes,
            &holder,
            None,
        ))?;
        if let SessionIds::Offered(offer) = &mut self.session_ids {
            offer.take_if(|offered| *offered == id);
        }

        let info = SessionInfo::new(id, principal.cloned(), new.dialect, new.version);
        let key = self.insert_session(holder, info, tag);
        // A pipe dies with its process, so it is never stored.
        if new.dialect != Dialect::Pipe {
            self.cx.journal.add_session(key, id, 0);
        }
        Ok(key)
    }

    pub(super) fn insert_session(
        &mut self,
        holder: Holder,
        info: SessionInfo,
        tag: u32,
    ) -> SessionKey {
        let (id, dialect) = (info.id(), info.dialect());
        let key = self.sessions.insert(&mut self.cx, holder, info);
        let streams = SessionStreams::new(id, dialect, self.sessions[key].account(), tag);
        self.delivery.streams_mut().add_session(key, streams);
        key
    }

    fn next_session_id(&self, random: [u8; 16]) -> Result<SessionId, Refusal> {
        match self.session_ids {
            SessionIds::Drawn { shard, shards } => Ok(SessionId::generate(random, shard, shards)),
            SessionIds::Offered(Some(id)) if self.sessions.key_of(id).is_none() => Ok(id),
            SessionIds::Offered(_) => {
                Err(Reason::Misdirected.because("a session cannot open here"))
            }
        }
    }

    pub(super) fn report_opened(&mut self, key: SessionKey) {
        let info = self.sessions[key].info().clone();
        self.cx.events.push(Event::SessionOpened(info));
    }

    /// Negotiates, and opens a session if there is to be one. The reply follows when the call is dispatched.
    pub(super) fn initialize(
        &mut self,
        request: &Admitted,
        post: &Post,
        served_in: ServedIn,
    ) -> Result<ServedIn, Refusal> {
        let params = post.first().params().unwrap_or(Json::EMPTY_OBJECT);
        let offer = Offer::read(params).map_err(Refusal::invalid_params)?;
        let version = offer.version;
        let capabilities = offer.capabilities.text();
        let client_info = offer.client_info.map_or("", Json::text);
        let client_bytes = capabilities.len() + client_info.len();
        let principal_bytes = request.caller.principal.as_deref().map_or(0, str::len);
        if client_bytes + principal_bytes > self.cx.limits().session_state_bytes {
            return Err(Reason::TooLarge.because(
                "`capabilities` and `clientInfo` are larger than `limits.session_state_bytes`",
            ));
        }

        let key = match served_in.session {
            Some(key) => {
                let allowed = self.sessions[key].handshake().check_initialize();
                allowed.map_err(|error| Reason::InvalidRequest.because(error.to_string()))?;
                key
            }
            None if self.cx.config().issue_sessions => self.open_session(NewSession {
                adopted: None,
                dialect: Dialect::Streamable,
                version,
                opened_by: RequestParts::of(request),
                client_bytes,
            })?,
            None => {
                return Ok(ServedIn {
                    version,
                    ..served_in
                });
            }
        };
        let record = Record::Initialized {
            version,
            capabilities,
            client_info,
        };
        self.sessions.record(&mut self.cx, key, record);
        if served_in.session.is_none() {
            self.report_opened(key);
        }
        Ok(self.served_in_session(key, None))
    }

    fn open_http_sse(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        adopted: Option<SessionId>,
    ) -> Result<(), Refusal> {
        self.check_accepting(RequestParts::of(request), None, request.head.len())?;
        let dialect = Dialect::HttpSse;
        let key = self.open_session(NewSession {
            adopted,
            dialect,
            version: request.version.unwrap_or(assumed_version(dialect)),
            opened_by: RequestParts::of(request),
            client_bytes: 0,
        })?;
        self.report_opened(key);
        let streams = self.delivery.streams_mut();
        let stream = streams.open_numbered(&mut self.cx, key, StreamKind::Shared);
        self.attach(id, request, key, stream, Start::Unsent);
        Ok(())
    }
}

/// GET.
impl Endpoint {
    /// Carries out what [`replay::resume`] decides.
    fn serve_get(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        key: SessionKey,
    ) -> Result<(), Refusal> {
        let streams = self.delivery.streams();
        let own_streams = streams.of_session(key);
        let session_id = own_streams.id();
        let find = |number| {
            let stream = &streams[own_streams.get(number)?];
            Some((stream.purpose()?, stream.log()))
        };
        let parts = RequestParts::of(request);
        let decision = replay::resume(
            parts.header("last-event-id"),
            own_streams.for_replay(),
            find,
        );

        let gone = || {
            Reason::StreamGone
                .because("this call's stream is no longer kept, so its outcome cannot be replayed")
        };
        match decision {
            Resume::Replay { stream, after } => {
                let stream = own_streams.get(stream).ok_or_else(gone)?;
                self.resumes += 1;
                self.attach(id, request, key, stream, Start::After(after));
                Ok(())
            }
            Resume::Finished => {
                self.start_response(id, 204, self.sessions[key].rules());
                self.exchange(id)
                    .add_header("cache-control", "no-store".into());
                Ok(())
            }
            Resume::Trimmed { missed } => {
                self.cx.events.report_gap(session_id, Some(missed));
                Err(gone())
            }
            Resume::CallForgotten => {
                self.cx.events.report_gap(session_id, None);
                Err(gone())
            }
            Resume::ForeignCall => Err(gone()),
            Resume::ListenForgotten | Resume::UnknownCursor | Resume::NoCursor => {
                self.listen(id, request, key, decision)
            }
        }
    }

    /// Serves a GET that resumes nothing.
    fn listen(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        key: SessionKey,
        why: Resume,
    ) -> Result<(), Refusal> {
        self.check_accepting(RequestParts::of(request), Some(key), request.head.len())?;
        let streams = self.delivery.streams_mut();
        let may_have_missed = streams.take_possible_loss(key) || why == Resume::UnknownCursor;
        let start = match why {
            Resume::ListenForgotten => Start::UnsentAfterGap,
            _ => Start::Unsent,
        };
        if may_have_missed && start == Start::Unsent {
            self.cx
                .events
                .report_gap(streams.of_session(key).id(), None);
        }
        let stream = match streams.of_session(key).shared() {
            Some(shared) => shared,
            None => streams.open_numbered(&mut self.cx, key, StreamKind::Listen),
        };
        self.attach(id, request, key, stream, start);
        Ok(())
    }

    fn attach(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        key: SessionKey,
        stream: StreamKey,
        start: Start,
    ) {
        self.start_response(id, 200, self.sessions[key].rules());
        let is_http_sse = self.sessions[key].info().dialect() == Dialect::HttpSse;
        let endpoint_url = is_http_sse.then(|| self.introduce_http_sse(id, request, key));
        self.delivery
            .attach(&mut self.cx, id, stream, start, endpoint_url.as_deref());
    }

    /// Gives an HTTP+SSE client each way to name its session, and returns the URL that it is to POST to.
    fn introduce_http_sse(
        &mut self,
        id: ExchangeId,
        request: &Admitted,
        key: SessionKey,
    ) -> String {
        let gate = self.cx.gate.clone();
        let fallbacks = gate.config().fallbacks();
        let parts = RequestParts::of(request);
        let session_id = self.sessions[key].info().id();
        self.exchange(id)
            .add_header("x-connection-id", session_id.to_string());
        if let Some(cookie) = fallbacks.cookie(&session_id, &parts) {
            self.exchange(id).add_header("set-cookie", cookie);
        }
        self.sessions.offer_to_fallbacks(key, &parts, fallbacks);

        let path = match &gate.config().public_path {
            Some(path) => path.clone(),
            // Several leading slashes would make the path a URL on another host.
            None => format!("/{}", request.head.path().trim_start_matches(['/', '\\'])),
        };
        let separator = if path.contains('?') { '&' } else { '?' };
        format!("{path}{separator}sessionId={session_id}")
    }
}
