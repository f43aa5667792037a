//! What a handler is given: a message, with who sent it and how.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::reply::WatchCheck;
use super::{Admitted, CallId, RequestHead, SessionId, SessionInfo};
use crate::jsonrpc::{Envelope, Field, RpcError, Text};
use crate::mirror::{self, ParamHeaders};
use crate::{Dialect, Json, Version};

/// Who sent a request, as far as the host knows. The default is an anonymous caller.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Caller {
    /// The authenticated user or service. A session belongs to the principal that opened it, so this
    /// must outlast a refreshed token.
    pub principal: Option<Arc<str>>,
    /// The other end of the connection.
    pub peer: Option<SocketAddr>,
    /// Anything else that handlers should see, such as a token's claims.
    pub extension: Option<Arc<dyn Any + Send + Sync>>,
    /// When the caller's credentials expire. Its streams close then, except those of calls that could
    /// not be resumed, and a WebSocket closes once its calls have ended.
    pub expires_at: Option<crate::Time>,
}

impl Caller {
    /// An authenticated caller.
    pub fn new(principal: impl Into<Arc<str>>) -> Self {
        Self {
            principal: Some(principal.into()),
            ..Self::default()
        }
    }

    /// Adds a value for [`Message::extension`].
    #[must_use]
    pub fn with(self, extension: impl Any + Send + Sync) -> Self {
        Self {
            extension: Some(Arc::new(extension)),
            ..self
        }
    }

    /// Adds what `other` knows besides. The extensions of both reach handlers.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        let extension = match (self.extension, other.extension) {
            (Some(first), Some(second)) => Some(Arc::new(Both([first, second])) as _),
            (first, second) => first.or(second),
        };
        Self {
            principal: self.principal.or(other.principal),
            peer: self.peer.or(other.peer),
            expires_at: self.expires_at.into_iter().chain(other.expires_at).min(),
            extension,
        }
    }
}

struct Both([Arc<dyn Any + Send + Sync>; 2]);

pub(super) fn find_extension<T: Any>(extension: &Arc<dyn Any + Send + Sync>) -> Option<&T> {
    extension.downcast_ref().or_else(|| {
        extension
            .downcast_ref::<Both>()?
            .0
            .iter()
            .find_map(find_extension)
    })
}

/// Some servers use the token itself as the principal, so it is left out.
impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}

/// A request or notification from a client, with the HTTP request that carried it. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct Message(Arc<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    envelope: Envelope<Text>,
    head: RequestHead,
    caller: Caller,
    session: Option<Arc<SessionInfo>>,
    dialect: Dialect,
    version: Version,
    /// Set while a subscription is put to the host under another method than the client's.
    watch_check: Option<Arc<WatchCheck>>,
}

impl Message {
    #[inline]
    pub(super) fn new(
        envelope: &Envelope<Text>,
        request: &Admitted,
        session: Option<Arc<SessionInfo>>,
        dialect: Dialect,
        version: Version,
    ) -> Self {
        Self(Arc::new(Parts {
            envelope: envelope.clone(),
            head: request.head.clone(),
            caller: request.caller.clone(),
            session,
            dialect,
            version,
            watch_check: None,
        }))
    }

    /// The message as the client sent it.
    pub(super) fn envelope(&self) -> &Envelope<Text> {
        &self.0.envelope
    }

    pub(super) fn watch_check(&self) -> Option<&WatchCheck> {
        self.0.watch_check.as_deref()
    }

    /// Where the method and its parameters are. The ID and `_meta` are always in [`Self::envelope`].
    #[inline]
    fn request(&self) -> &Envelope<Text> {
        match self.watch_check() {
            Some(check) => &check.request,
            None => self.envelope(),
        }
    }

    /// The JSON-RPC method, such as `tools/call`.
    pub fn method(&self) -> &str {
        self.request().method()
    }

    /// The parameters; `{}` if there are none.
    pub fn params(&self) -> Json<'_> {
        self.given_params().unwrap_or(Json::EMPTY_OBJECT)
    }

    /// The parameters, if the client sent any.
    pub fn given_params(&self) -> Option<Json<'_>> {
        self.request().params()
    }

    /// `params._meta`.
    pub fn meta(&self) -> Option<Json<'_>> {
        self.0.envelope.present(Field::Meta)
    }

    /// The tool's or prompt's name, or the resource's URI.
    pub fn name(&self) -> Option<Cow<'_, str>> {
        self.request().name()
    }

    /// The arguments of a tool or prompt; `{}` if there are none.
    pub fn arguments(&self) -> Json<'_> {
        self.request()
            .field(Field::Arguments)
            .filter(|json| !json.is_nothing())
            .unwrap_or(Json::EMPTY_OBJECT)
    }

    /// The cursor of a request for a list, or `None` for its first page. Some clients ask for that with
    /// `null` or an empty string.
    pub fn cursor(&self) -> Result<Option<Cow<'_, str>>, RpcError> {
        match self.params().get("cursor") {
            None => Ok(None),
            Some(cursor) if cursor.is_null() || cursor.text() == r#""""# => Ok(None),
            Some(cursor) if cursor.is_string() => Ok(cursor.string()),
            Some(_) => Err(RpcError::invalid_params("`cursor` must be a string")),
        }
    }

    /// The method, target and headers of the HTTP request that carried this message.
    pub fn head(&self) -> &RequestHead {
        &self.0.head
    }

    /// That request's first header called `name`, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.head.header(name)
    }

    /// The session, in the dialects that have one.
    pub fn session_id(&self) -> Option<SessionId> {
        self.governing_session().map(|session| session.id())
    }

    /// The pipe that carried it, in any revision. Its end is reported as that of a session with this ID.
    pub fn pipe_id(&self) -> Option<SessionId> {
        if self.0.dialect != Dialect::Pipe {
            return None;
        }
        self.0.session.as_ref().map(|session| session.id())
    }

    /// Who the host's authentication says that this is.
    pub fn principal(&self) -> Option<&str> {
        self.0.caller.principal.as_deref()
    }

    /// The other end of the connection, which may be a proxy.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.0.caller.peer
    }

    /// The value that the host attached with [`Caller::with`], if it is a `T`.
    pub fn extension<T: Any>(&self) -> Option<&T> {
        find_extension(self.0.caller.extension.as_ref()?)
    }

    /// How the message travelled.
    pub fn dialect(&self) -> Dialect {
        self.0.dialect
    }

    /// The revision that the client speaks.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// What the client declared, in its handshake or in this request; `{}` if nothing is known.
    pub fn client_capabilities(&self) -> Json<'_> {
        match self.governing_session() {
            Some(session) => session.client_capabilities(),
            _ => self
                .stateless(Field::ClientCapabilities)
                .unwrap_or(Json::EMPTY_OBJECT),
        }
    }

    /// How the client described itself. Nothing verifies it.
    pub fn client_info(&self) -> Option<Json<'_>> {
        self.stateless(Field::ClientInfo)
            .or_else(|| self.governing_session()?.client_info())
    }

    /// A 2026-07-28 request stands alone, even on a pipe.
    fn governing_session(&self) -> Option<&SessionInfo> {
        if !self.0.version.has_handshake() {
            return None;
        }
        self.0.session.as_deref()
    }

    /// A field that only 2026-07-28 gives a meaning.
    pub(super) fn stateless(&self, field: Field) -> Option<Json<'_>> {
        if self.0.version.has_handshake() {
            return None;
        }
        self.0.envelope.present(field)
    }
}

/// A request that wants exactly one outcome, even if it is cancelled. It dereferences to its [`Message`].
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) id: CallId,
    message: Message,
    pub(super) round: Option<Arc<Round>>,
}

/// What a call comes back with after it asked for input.
pub(super) struct Round {
    /// An object of the client's results. 2026-07-28 has them in the request itself.
    pub(super) responses: Option<String>,
    pub(super) state: Option<String>,
}

impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Round").finish_non_exhaustive()
    }
}

impl Call {
    /// `state` is the opened `requestState` of a 2026-07-28 request.
    pub(super) fn new(id: CallId, message: Message, state: Option<String>) -> Self {
        let round = state.map(|state| Round {
            responses: None,
            state: Some(state),
        });
        Self {
            id,
            message,
            round: round.map(Arc::new),
        }
    }

    /// The same call, with the answers to its last round.
    pub(super) fn in_round(self, round: Round) -> Self {
        Self {
            round: Some(Arc::new(round)),
            ..self
        }
    }

    /// The same call, restated as `check` says.
    pub(super) fn with_watch_check(mut self, check: WatchCheck) -> Self {
        Arc::make_mut(&mut self.message.0).watch_check = Some(Arc::new(check));
        self
    }

    /// Whether its client declares the Tasks extension, and so can be given a task in place of the result.
    pub fn accepts_tasks(&self) -> bool {
        #[cfg(feature = "tasks")]
        if !self.version().has_handshake() {
            return crate::tasks::is_declared(self.client_capabilities());
        }
        false
    }

    /// The handle through which replies reach this call's own exchange.
    pub fn id(&self) -> CallId {
        self.id
    }

    /// The JSON-RPC ID that the client chose. It need not be unique.
    pub fn request_id(&self) -> Json<'_> {
        self.envelope()
            .field(Field::Id)
            .unwrap_or(Json::trusted("null"))
    }

    /// The token for progress notifications, if the client wants any.
    pub fn progress_token(&self) -> Option<Json<'_>> {
        self.envelope()
            .field(Field::ProgressToken)
            .filter(|token| token.is_string() || token.is_number())
    }

    /// The client's results for the previous round's [`Input`](super::Input), by key.
    pub fn input_responses(&self) -> Option<Json<'_>> {
        let gathered = self
            .round
            .as_ref()
            .and_then(|round| round.responses.as_deref());
        gathered
            .map(Json::trusted)
            .or_else(|| self.stateless(Field::InputResponses))
    }

    /// The client's result for one key of the previous round. A 2026-07-28 client can send one unasked,
    /// so where that matters, set a [`state`](super::Input::state) and check it.
    pub fn input(&self, key: &str) -> Option<Json<'_>> {
        self.input_responses()?.get(key)
    }

    /// The previous round's [`Input::state`](super::Input::state), which the client cannot forge.
    pub fn state(&self) -> Option<&str> {
        self.round.as_ref()?.state.as_deref()
    }

    /// Checks the `Mcp-Param-*` headers against the arguments. Only 2026-07-28 requires them, but
    /// those that are present must be true in every revision.
    pub fn check_param_headers(&self, params: &ParamHeaders) -> Result<(), RpcError> {
        // A pipe's headers are those of its upgrade, and say nothing of one message.
        if self.dialect() == Dialect::Pipe {
            return Ok(());
        }
        let is_required = self.dialect().rules(self.version()).mirrors_headers;
        for (name, value) in params.arguments(self.arguments()) {
            mirror::check(name, self.head().all_named(name), value, is_required)?;
        }
        Ok(())
    }
}

impl Deref for Call {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

/// What a task needs of its call.
#[cfg(feature = "tasks")]
impl Call {
    pub(crate) fn holder(&self, gate: &super::Gate) -> super::Holder {
        gate.holder_of(self.head(), &self.message.0.caller)
    }

    /// The same call, as if its client had sent it again with `params`, and with `state` sealed in them.
    pub(crate) fn sent_again(&self, params: &str, state: Option<String>) -> Result<Self, RpcError> {
        use crate::jsonrpc::Payload;

        let id = self.request_id();
        let method = serde_json::Value::from(self.method());
        let text = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":{method},"params":{params}}}"#);
        // Each part has been held to the limit on depth already.
        let payload =
            Payload::parse(Text::from(text), usize::MAX, 1).map_err(RpcError::invalid_params)?;
        let mut again = self.clone();
        Arc::make_mut(&mut again.message.0).envelope = payload.messages()[0].clone();
        let responses = None;
        Ok(again.in_round(Round { responses, state }))
    }
}
