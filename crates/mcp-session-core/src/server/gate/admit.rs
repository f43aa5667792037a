//! Decides a request's era and session, and checks all that can be checked without the session table.

use std::sync::Arc;

use super::{Accept, Gate, Resolution};
use crate::jsonrpc::{Envelope, Field, Kind, Malformed, Payload, Rejected, RpcError, meta};
use crate::pipe::Outline;
use crate::server::http::Header;
use crate::server::{Caller, Reason, Refusal, RequestHead};
use crate::{Json, LogLevel, Time, Version, mirror};

/// Methods that 2026-07-28 removed, along with the state that they set up.
const HANDSHAKE_ERA_METHODS: [&str; 5] = [
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
];

/// A request that has passed the [`Gate`], for [`Endpoint::handle_request`](crate::server::Endpoint::handle_request).
#[derive(Clone, Debug)]
pub struct Admitted {
    pub(in crate::server) head: RequestHead,
    pub(in crate::server) caller: Caller,
    pub(in crate::server) accept: Accept,
    /// From `_meta` or else the header. A session's own version overrides it.
    pub(in crate::server) version: Option<Version>,
    pub(in crate::server) resolution: Resolution,
    pub(in crate::server) action: Action,
}

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "boxing the message would cost every call an allocation"
)]
pub(in crate::server) enum Action {
    Post(Post),
    Get,
    Delete,
}

#[derive(Clone, Debug)]
pub(in crate::server) struct Post {
    pub(in crate::server) payload: Payload<Arc<str>>,
    /// What a 2026-07-28 request asked for in `_meta`.
    pub(in crate::server) log_level: Option<LogLevel>,
    /// The opened `requestState`.
    pub(in crate::server) state: Option<String>,
}

impl Post {
    pub(in crate::server) fn first(&self) -> &Envelope<Arc<str>> {
        &self.payload.messages()[0]
    }

    pub(in crate::server) fn requests(&self) -> impl Iterator<Item = &Envelope<Arc<str>>> {
        self.payload
            .messages()
            .iter()
            .filter(|message| message.kind() == Kind::Request)
    }

    pub(in crate::server) fn is_initialize(&self) -> bool {
        is_initialize(self.first())
    }

    /// The ID under which a refusal of the whole POST is reported.
    pub(super) fn sole_request_id(&self) -> Option<Json<'_>> {
        match &self.payload {
            Payload::One(message) if message.kind() == Kind::Request => message.id(),
            _ => None,
        }
    }
}

fn is_initialize(message: &Envelope<Arc<str>>) -> bool {
    message.kind() == Kind::Request && message.method() == "initialize"
}

impl Admitted {
    /// How the session was looked for. An endpoint adds the fallbacks that it tries.
    pub fn resolution(&self) -> &Resolution {
        &self.resolution
    }

    /// Whether this is a message from before 2026-07-28 that should have named a session, and did not.
    pub fn lacks_session(&self, gate: &Gate) -> bool {
        let expects_one = matches!(&self.action, Action::Post(post) if !post.is_initialize());
        expects_one
            && gate.config.issue_sessions
            && !self.is_stateless()
            && self.resolution.names_nothing()
    }

    /// Whether serving it may find or open a session.
    pub fn involves_session(&self, gate: &Gate) -> bool {
        let Action::Post(post) = &self.action else {
            return true;
        };
        self.resolution.session().is_some()
            || gate.config.issue_sessions && post.is_initialize()
            || !self.is_stateless() && !gate.config.fallbacks.is_empty()
    }

    /// The head, body and caller that [`Gate::admit`] was given, for passing the request to another node.
    pub fn parts(&self) -> (&RequestHead, &[u8], &Caller) {
        let body = if let Action::Post(post) = &self.action {
            post.first().whole_text()
        } else {
            ""
        };
        (&self.head, body.as_bytes(), &self.caller)
    }

    pub(in crate::server) fn is_stateless(&self) -> bool {
        self.version.is_some_and(|version| !version.has_handshake())
    }

    pub(in crate::server) fn request_id(&self) -> Option<Json<'_>> {
        match &self.action {
            Action::Post(post) => post.sole_request_id(),
            Action::Get | Action::Delete => None,
        }
    }
}

impl Gate {
    /// Decides what a request is, once [`Self::screen`] has passed its head and the host has
    /// authenticated it.
    pub fn admit(
        &self,
        now: Time,
        head: RequestHead,
        body: &[u8],
        caller: Caller,
    ) -> Result<Admitted, Refusal> {
        let accept = Accept::of(&head);
        let (version, resolution, action) = if head.method() == "POST" {
            let mut post = self.parse(body)?;
            let (version, resolution) = self
                .check_post(now, Some(&head), &caller, &mut post)
                .map_err(|refusal| refusal.answering(post.sole_request_id()))?;
            (version, resolution, Action::Post(post))
        } else {
            let version = header_version(&head)?;
            let resolution = Resolution::of(&self.config.carriers, &head, None)?;
            (
                version,
                resolution.clone(),
                self.check_bodiless(&head, version, &resolution, accept)?,
            )
        };
        Ok(Admitted {
            head,
            caller,
            accept,
            version,
            resolution,
            action,
        })
    }

    #[inline]
    pub(super) fn parse(&self, body: &[u8]) -> Result<Post, Refusal> {
        let limits = &self.config.limits;
        let refuse =
            |refusal: Refusal| refusal.or_answering(|| Outline::of(body).id(Kind::Request));
        if body.len() > limits.message_bytes {
            return Err(refuse(Refusal::message_too_large(limits.message_bytes)));
        }
        let text = simdutf8::basic::from_utf8(body)
            .map_err(|_| refuse(Rejected::from(Malformed::Encoding).into()))?;
        match Payload::parse(Arc::from(text), limits.json_depth, limits.batch_len) {
            Ok(payload) => Ok(Post {
                payload,
                log_level: None,
                state: None,
            }),
            Err(rejected) => Err(refuse(rejected.into())),
        }
    }

    fn check_bodiless(
        &self,
        head: &RequestHead,
        version: Option<Version>,
        resolution: &Resolution,
        accept: Accept,
    ) -> Result<Action, Refusal> {
        // It would otherwise open an HTTP+SSE session that its client cannot read.
        if head.wants_websocket() {
            return Err(Reason::InvalidRequest
                .because("this server does not serve WebSocket: use its http URL"));
        }
        let unnamed = resolution.names_nothing();
        // A Streamable HTTP client that opens its listen stream must not be handed an HTTP+SSE session.
        if version.is_some_and(|version| {
            !version.has_handshake() || unnamed && !self.config.issue_sessions
        }) {
            return Err(Reason::HttpMethod.because("without a session there is only POST"));
        }
        match head.method() {
            "GET" if accept.sse => Ok(Action::Get),
            "GET" => Err(Reason::Accept.because("a GET must accept text/event-stream")),
            _ if unnamed => {
                Err(Reason::SessionRequired
                    .because("DELETE must name its session in Mcp-Session-Id"))
            }
            _ => Ok(Action::Delete),
        }
    }

    /// The era is chosen first, so that each is validated by its own rules. A pipe has no `head`.
    pub(super) fn check_post(
        &self,
        now: Time,
        head: Option<&RequestHead>,
        caller: &Caller,
        post: &mut Post,
    ) -> Result<(Option<Version>, Resolution), Refusal> {
        let marked = |message: &Envelope<_>| message.field(Field::ProtocolVersion).is_some();
        let is_batch = matches!(post.payload, Payload::Batch(_));
        if is_batch
            && post
                .payload
                .messages()
                .iter()
                .any(|message| marked(message) || is_initialize(message))
        {
            return Err(Reason::InvalidRequest
                .because("`initialize` and 2026-07-28 requests cannot be part of a batch"));
        }
        let version = match post.first() {
            message if marked(message) && message.kind() == Kind::Request => {
                Some(meta_version(head, message)?)
            }
            // The handshake settles the version, whatever the header hopes for.
            message if is_initialize(message) => None,
            _ => head.map_or(Ok(None), header_version)?,
        };
        if version.is_none_or(Version::has_handshake) {
            let resolution =
                head.map(|head| Resolution::of(&self.config.carriers, head, Some(post.first())));
            return Ok((version, resolution.transpose()?.unwrap_or_default()));
        }
        match post.first().kind() {
            _ if is_batch => {
                return Err(Reason::InvalidRequest.because("2026-07-28 has no batches"));
            }
            Kind::Response => {
                return Err(
                    Reason::InvalidRequest.because("in 2026-07-28 a client sends no responses")
                );
            }
            Kind::Notification => {}
            Kind::Request => {
                post.log_level = check_meta(post.first())?;
                if let Some(head) = head {
                    check_mirrored(head, post.first())
                        .map_err(|error| Reason::HeaderMismatch.with_error(error))?;
                }
                post.state = self.check_stateless_request(now, caller, post.first())?;
            }
        }
        Ok((version, Resolution::default()))
    }

    /// Gives the opened `requestState`.
    fn check_stateless_request(
        &self,
        now: Time,
        caller: &Caller,
        request: &Envelope<Arc<str>>,
    ) -> Result<Option<String>, Refusal> {
        if HANDSHAKE_ERA_METHODS.contains(&request.method()) {
            return Err(
                Reason::UnknownMethod.with_error(RpcError::method_not_found(request.method()))
            );
        }
        if let Some(responses) = request.present(Field::InputResponses) {
            let mut valid = responses.is_object();
            responses.for_each_member(|_, response| valid &= response.is_object());
            if !valid {
                return Err(Refusal::invalid_params(
                    "`inputResponses` must be an object of objects",
                ));
            }
        }
        let sealed = request
            .present(Field::RequestState)
            .filter(|_| !self.config.host_answers_everything);
        let Some(sealed) = sealed else {
            return Ok(None);
        };
        let state = sealed.string().and_then(|sealed| {
            self.sealer
                .open(&sealed, now, caller.principal.as_deref(), request)
        });
        state.map(Some).ok_or_else(|| {
            Refusal::invalid_params("`requestState` was changed, has expired, or belongs to another request: start the call again")
        })
    }
}

fn header_version(head: &RequestHead) -> Result<Option<Version>, Refusal> {
    let name = head.get(Header::ProtocolVersion);
    name.map(|name| Version::parse(name).ok_or_else(|| Refusal::unsupported_version(name)))
        .transpose()
}

fn meta_version(
    head: Option<&RequestHead>,
    request: &Envelope<Arc<str>>,
) -> Result<Version, Refusal> {
    let field = request.field(Field::ProtocolVersion);
    let name = field
        .and_then(Json::string)
        .ok_or_else(|| missing_meta(meta::PROTOCOL_VERSION, "a string"))?;
    if let Some(head) = head {
        mirror::check(
            "MCP-Protocol-Version",
            head.all(Header::ProtocolVersion),
            field,
        )
        .map_err(|error| Reason::HeaderMismatch.with_error(error))?;
    }
    Version::parse(&name)
        .filter(|version| !version.has_handshake())
        .ok_or_else(|| Refusal::unsupported_version(&name))
}

/// Gives the log level that the request asks for.
fn check_meta(request: &Envelope<Arc<str>>) -> Result<Option<LogLevel>, Refusal> {
    if request.field(Field::ProtocolVersion).is_none() {
        return Err(missing_meta(meta::PROTOCOL_VERSION, "a string"));
    }
    if !request
        .field(Field::ClientCapabilities)
        .is_some_and(Json::is_object)
    {
        return Err(missing_meta(meta::CLIENT_CAPABILITIES, "an object"));
    }
    let level = request
        .present(Field::LogLevel)
        .map(Json::parse)
        .transpose();
    level.map_err(|_| missing_meta(meta::LOG_LEVEL, "a log level"))
}

fn missing_meta(key: &str, kind: &str) -> Refusal {
    Refusal::invalid_params(format_args!("`{key}` in `params._meta` must be {kind}"))
}

fn check_mirrored(head: &RequestHead, request: &Envelope<Arc<str>>) -> Result<(), RpcError> {
    mirror::check(
        "Mcp-Method",
        head.all(Header::McpMethod),
        request.field(Field::Method),
    )?;
    match mirror::name_source(request.method()) {
        Some(source) => mirror::check(
            "Mcp-Name",
            head.all(Header::McpName),
            request.present(source),
        ),
        None => Ok(()),
    }
}
