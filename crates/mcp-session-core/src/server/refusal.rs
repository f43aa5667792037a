//! Why a request was turned away, and the HTTP response that says so.

use std::fmt;

use serde_json::json;

use super::{Admitted, Response};
use crate::jsonrpc::{self, Rejected, RpcError};
use crate::{Excerpt, Json, Version};

/// The kind of a [`Refusal`], which decides its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// 400: the HTTP framing is broken or ambiguous.
    Framing,
    /// 400: a header that must stand once is repeated.
    DuplicateHeader,
    /// 400: the body is not JSON-RPC.
    Malformed,
    /// 400: the message is not allowed here, or its parameters are wrong.
    InvalidRequest,
    /// 400: the server does not speak this revision.
    Version,
    /// 400: an `Mcp-*` header is missing or disagrees with the body.
    HeaderMismatch,
    /// 400: the request must name a session.
    SessionRequired,
    /// 400: a switch to WebSocket lacks something that RFC 6455 requires.
    Upgrade,
    /// 400, or a status of the hook's own: the application turned it down for some other reason.
    Declined,
    /// 401: the application found no valid credentials.
    Unauthenticated,
    /// 403: the application does not let this caller do this.
    Forbidden,
    /// 403: the `Host` is not allowed.
    Host,
    /// 403: the `Origin` is not allowed.
    Origin,
    /// 404: the path is not the endpoint.
    Path,
    /// 404: the session is unknown, has ended, or is another principal's.
    UnknownSession,
    /// 404: 2026-07-28 has no such method.
    UnknownMethod,
    /// 405: the endpoint does not serve this HTTP method.
    HttpMethod,
    /// 406: the client accepts no form that the reply can take.
    Accept,
    /// 408: the request did not arrive in time.
    Timeout,
    /// 410: the stream to resume is gone.
    StreamGone,
    /// 413: the body, or what it would add to the session, is too large.
    TooLarge,
    /// 414: the request's first line alone is longer than a head may be.
    TargetTooLong,
    /// 415: the body is not plain JSON.
    MediaType,
    /// 421: the request opens a session, and the host has [offered](super::Endpoint::offer_session_id) no ID.
    Misdirected,
    /// 429: the session has too much in flight.
    SessionBusy,
    /// 429: the application finds that this caller sends too much.
    RateLimited,
    /// 431: the head is too large.
    HeadTooLarge,
    /// 500: the session's node was lost while it had the request, which may have been served.
    OutcomeUnknown,
    /// 500, or a 5xx of the hook's own: one of the application's hooks failed or panicked.
    HookFailed,
    /// 501: the transfer coding is not `chunked`.
    TransferCoding,
    /// 503: one of the application's hooks took longer than `limits.hook_timeout`.
    HookTimeout,
    /// 503: there is no room for another session.
    SessionsFull,
    /// 503: another limit on the whole server is reached.
    Overloaded,
    /// 503: the server is shutting down.
    ShuttingDown,
    /// 503: the store, or the node that has the session, cannot be reached.
    StoreUnavailable,
}

impl Reason {
    /// The HTTP status.
    pub fn status(self) -> u16 {
        match self {
            Self::Framing
            | Self::DuplicateHeader
            | Self::Malformed
            | Self::InvalidRequest
            | Self::Version
            | Self::HeaderMismatch
            | Self::SessionRequired
            | Self::Upgrade
            | Self::Declined => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden | Self::Host | Self::Origin => 403,
            Self::Path | Self::UnknownSession | Self::UnknownMethod => 404,
            Self::HttpMethod => 405,
            Self::Accept => 406,
            Self::Timeout => 408,
            Self::StreamGone => 410,
            Self::TooLarge => 413,
            Self::TargetTooLong => 414,
            Self::MediaType => 415,
            Self::Misdirected => 421,
            Self::SessionBusy | Self::RateLimited => 429,
            Self::HeadTooLarge => 431,
            Self::OutcomeUnknown | Self::HookFailed => 500,
            Self::TransferCoding => 501,
            Self::HookTimeout
            | Self::SessionsFull
            | Self::Overloaded
            | Self::ShuttingDown
            | Self::StoreUnavailable => 503,
        }
    }

    /// Why the application's hook turned a request down, going by the `status` that it gave.
    pub fn of_hook(status: u16) -> Self {
        match status {
            401 => Self::Unauthenticated,
            403 => Self::Forbidden,
            429 => Self::RateLimited,
            500.. => Self::HookFailed,
            _ => Self::Declined,
        }
    }

    /// A refusal for this reason. `message` names the cause and the fix.
    pub fn because(self, message: impl Into<String>) -> Refusal {
        let code = if matches!(self.status(), 500 | 503) {
            RpcError::INTERNAL_ERROR
        } else {
            RpcError::INVALID_REQUEST
        };
        self.with_error(RpcError::new(code, message))
    }

    pub(super) fn with_error(self, error: RpcError) -> Refusal {
        Refusal(Box::new(Details {
            reason: self,
            error,
            id: None,
            headers: Vec::new(),
            stand_in: None,
        }))
    }
}

/// A request that was turned away. No handler ran and it left no state, short of [`Reason::OutcomeUnknown`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    reason: Reason,
    error: RpcError,
    id: Option<Box<str>>,
    headers: Vec<(&'static str, String)>,
    stand_in: Option<Box<Admitted>>,
}

/// Two refusals are equal if the client is told the same.
impl PartialEq for Details {
    fn eq(&self, other: &Self) -> bool {
        self.reason == other.reason
            && self.error == other.error
            && self.id == other.id
            && self.headers == other.headers
    }
}

impl Eq for Details {}

impl Refusal {
    /// The kind of refusal.
    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    /// The JSON-RPC error that the client gets.
    pub fn error(&self) -> &RpcError {
        &self.0.error
    }

    /// Adds a header to the HTTP response, such as a challenge or `Retry-After`. See
    /// [`Response::header`].
    #[must_use]
    pub fn with_header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.0.headers.push((name, value.into()));
        self
    }

    /// An error response to take the place of the refused message, if that was the client's answer
    /// to one of the server's requests.
    ///
    /// Serve it like any request, and drop its response. The server's request then fails at once,
    /// where it would wait for an answer that never comes.
    pub fn stand_in(&self) -> Option<&Admitted> {
        self.0.stand_in.as_deref()
    }

    pub(super) fn with_stand_in(mut self, stand_in: Admitted) -> Self {
        self.0.stand_in = Some(Box::new(stand_in));
        self
    }

    pub(super) fn timed_out() -> Self {
        Reason::Timeout.because("the request stopped arriving")
    }

    /// The refusal of a request that has waited for a hook for `limits.hook_timeout`.
    pub fn hook_timed_out() -> Self {
        Reason::HookTimeout
            .because("the server's hook took longer than `limits.hook_timeout`: try again shortly")
    }

    pub(super) fn unserved_method() -> Self {
        Reason::HttpMethod.because("the endpoint serves POST, GET and DELETE")
    }

    pub(super) fn answering(mut self, id: Option<Json<'_>>) -> Self {
        self.0.id = id.map(|id| id.text().into());
        self
    }

    pub(super) fn or_answering(mut self, id: impl FnOnce() -> Option<Box<str>>) -> Self {
        self.0.id = self.0.id.take().or_else(id);
        self
    }

    /// Gives the error the ID of `request`, if that is a single call.
    #[must_use]
    pub fn answering_to(self, request: &Admitted) -> Self {
        self.answering(request.request_id())
    }

    pub(super) fn invalid_params(cause: impl fmt::Display) -> Self {
        Reason::InvalidRequest.with_error(RpcError::invalid_params(cause))
    }

    pub(super) fn unsupported_version(requested: &str) -> Self {
        let message = format!(
            "this request cannot use protocol version {}",
            Excerpt(requested)
        );
        let data =
            json!({ "supported": Version::ALL.map(Version::as_str), "requested": requested });
        Reason::Version
            .with_error(RpcError::new(RpcError::UNSUPPORTED_VERSION, message).with_data(data))
    }

    /// The same words for every cause, so that nobody learns whether another's session exists.
    pub(super) fn unknown_session() -> Self {
        Reason::UnknownSession
            .because("no such session: send `initialize` without a session ID to start a new one")
    }

    /// The refusal for a request that needs a session while the store is out of reach.
    pub fn store_unavailable() -> Self {
        Reason::StoreUnavailable.because("the session cannot be reached for now: try again shortly")
    }

    /// The response for a request that may have run on a node that has since lost its session.
    pub fn outcome_unknown() -> Self {
        Reason::OutcomeUnknown
            .because("the session's node was lost: the request may or may not have taken effect")
    }

    /// The refusal for a request that finds the shared limit called `limit` reached.
    pub fn overloaded(limit: &str) -> Self {
        Reason::Overloaded.because(format!(
            "the server has reached `limits.{limit}`: try again shortly"
        ))
    }

    pub(super) fn head_too_large(limit: usize, by_its_target: bool) -> Self {
        let (reason, part) = if by_its_target {
            (Reason::TargetTooLong, "URL")
        } else {
            (Reason::HeadTooLarge, "head")
        };
        reason.because(format!(
            "the {part} is larger than `limits.head_bytes`, {limit} bytes"
        ))
    }

    pub(super) fn message_too_large(limit: usize) -> Self {
        Reason::TooLarge.because(format!(
            "the message is larger than `limits.message_bytes`, {limit} bytes"
        ))
    }

    /// The JSON-RPC message that tells the client.
    pub(super) fn message(&self) -> Vec<u8> {
        let mut text = Vec::new();
        jsonrpc::write::error(
            &mut text,
            self.0.id.as_deref().map(Json::trusted),
            &self.0.error,
        );
        text
    }

    pub(super) fn response(&self) -> Response {
        let status = self.reason().status();
        // Caches may otherwise keep a 404, 405 or 410, and give it to other sessions.
        let mut response = Response::new(status)
            .header("cache-control", "no-store")
            .body("application/json", self.message());
        let mut says_when_to_retry = false;
        for (name, value) in &self.0.headers {
            says_when_to_retry |= name.eq_ignore_ascii_case("retry-after");
            response = response.header(name, value.clone());
        }
        match status {
            405 => response.header("allow", "GET, POST, DELETE, OPTIONS"),
            429 | 503 if !says_when_to_retry => response.header("retry-after", "1"),
            _ if self.reason() == Reason::Upgrade => response.header("sec-websocket-version", "13"),
            _ => response,
        }
    }
}

impl From<Rejected> for Refusal {
    fn from(Rejected { reason, id }: Rejected) -> Self {
        let error = RpcError::new(reason.code(), reason.to_string());
        Reason::Malformed.with_error(error).or_answering(|| id)
    }
}

impl From<super::RestoreError> for Refusal {
    fn from(error: super::RestoreError) -> Self {
        use super::RestoreError::{Corrupt, Format, Full, Live, Truncated};
        match error {
            Full => Reason::SessionsFull.because(error.to_string()),
            // During an upgrade, the next try may come to a release that can read it.
            Format(_) | Live => Reason::StoreUnavailable.because(error.to_string()),
            Corrupt | Truncated => Reason::UnknownSession.because(format!(
                "{error}: send `initialize` without a session ID to start a new one"
            )),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.error.message)
    }
}

impl std::error::Error for Refusal {}
