//! Why a call or a connection failed.

use std::fmt;
use std::time::Duration;

use ureq_proto::http::Response;

use super::TokenError;
use crate::{Excerpt, RpcError, Time};

/// Why a call, or connecting, failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server answered with a JSON-RPC error.
    #[error(transparent)]
    Rpc(RpcError),
    /// The server, or a proxy, refused the HTTP request.
    #[error(transparent)]
    Http(Box<HttpError>),
    /// The request was sent, and its answer is lost. It is not sent again, because it may have run.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(String),
    /// No connection could be opened, so nothing was sent.
    #[error("cannot reach the server: {0}")]
    Unreachable(String),
    /// No answer came in time. The server was told to stop.
    #[error("timed out")]
    TimedOut,
    /// The application cancelled the call.
    #[error("cancelled")]
    Cancelled,
    /// The client was closed.
    #[error("the client is closed")]
    Closed,
    /// The server sent something that breaks the protocol or a limit.
    #[error("bad reply from the server: {0}")]
    BadReply(String),
    /// The server asked for input, and the application's callback failed.
    #[error("the input that the server asked for was not given: {0}")]
    Input(RpcError),
    /// The token provider failed, so the request was not sent, or not sent again after a refusal.
    #[error("cannot get a token: {0}")]
    Token(TokenError),
    /// No way of opening worked.
    #[error("found no MCP server there{}", .0.iter().map(|attempt| format!("; {attempt}")).collect::<String>())]
    Handshake(Vec<Attempt>),
    /// The application passed something unusable: a URL, a header, parameters or saved state.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the server may have acted on the call, in whole or in part. If so, repeat it only if it is
    /// safe to run twice.
    pub fn may_have_run(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Token(_) | Self::Handshake(_) | Self::Invalid(_) => false,
            Self::Rpc(error) => !matches!(
                error.code,
                RpcError::PARSE_ERROR
                    | RpcError::INVALID_REQUEST
                    | RpcError::METHOD_NOT_FOUND
                    | RpcError::INVALID_PARAMS
                    | RpcError::HEADER_MISMATCH
                    | RpcError::MISSING_CAPABILITY
                    | RpcError::UNSUPPORTED_VERSION
            ),
            // Some middleware answers 408 when the handler takes too long.
            Self::Http(refusal) => matches!(refusal.status, ..400 | 408 | 500..),
            _ => true,
        }
    }

    /// The HTTP status, if the request was refused with one.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Http(refusal) => Some(refusal.status),
            _ => None,
        }
    }

    /// The server's JSON-RPC error, whichever HTTP status it came with.
    pub fn rpc(&self) -> Option<&RpcError> {
        match self {
            Self::Rpc(error) => Some(error),
            Self::Http(refusal) => refusal.error.as_ref(),
            _ => None,
        }
    }

    /// Whether the refusal is about who asks or how often, and so says nothing of the request itself.
    pub(super) fn is_about_access(&self) -> bool {
        matches!(self, Self::Token(_)) || matches!(self.status(), Some(401 | 403 | 407 | 429))
    }
}

/// An HTTP response that is not a success.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HttpError {
    /// The status code.
    pub status: u16,
    /// `WWW-Authenticate`, from which an OAuth flow starts.
    pub challenge: Option<String>,
    /// `Retry-After`.
    pub retry_after: Option<Duration>,
    /// Where a redirect that is not followed points, without its query.
    pub location: Option<String>,
    /// The JSON-RPC error in the body, if there is one.
    pub error: Option<RpcError>,
    /// The start of the body.
    pub body: String,
}

impl HttpError {
    /// For a host that makes a request of its own, such as a WebSocket's upgrade.
    pub fn of(response: &Response<Vec<u8>>, now: Time) -> Self {
        super::http::fields::refusal(response, now)
            .with_body(&String::from_utf8_lossy(response.body()))
    }

    /// Whether another token may help: after a 401, or the 403 that starts step-up authorization.
    pub fn wants_new_token(&self) -> bool {
        let challenge = self.challenge.as_deref().unwrap_or_default();
        self.status == 401 || self.status == 403 && challenge.contains("insufficient_scope")
    }

    /// How long to wait, if this is a 503 that says when the server will be back.
    pub fn unavailable_for(&self) -> Option<Duration> {
        if self.status == 503 {
            self.retry_after
        } else {
            None
        }
    }

    pub(super) fn new(status: u16, challenge: Option<String>, body: &str) -> Self {
        Self {
            status,
            challenge,
            retry_after: None,
            location: None,
            error: None,
            body: String::new(),
        }
        .with_body(body)
    }

    pub(super) fn with_body(self, body: &str) -> Self {
        let error = crate::Json::new(body)
            .ok()
            .and_then(|body| body.get("error")?.parse().ok());
        Self {
            error,
            body: body.chars().take(1024).collect(),
            ..self
        }
    }
}

impl fmt::Display for HttpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP {}", self.status)?;
        self.location
            .iter()
            .try_for_each(|location| write!(f, " to {}", Excerpt(location)))?;
        match (&self.error, self.body.trim()) {
            (Some(error), _) => write!(f, ": {error}")?,
            (None, "") => {}
            (None, body) => write!(f, ": {}", Excerpt(body))?,
        }
        self.challenge
            .iter()
            .try_for_each(|challenge| write!(f, " (WWW-Authenticate: {challenge})"))
    }
}

impl std::error::Error for HttpError {}

/// One way of opening that was tried.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{step}: {error}")]
#[non_exhaustive]
pub struct Attempt {
    /// `server/discover`, `initialize` or `HTTP+SSE`.
    pub step: &'static str,
    /// How it failed.
    pub error: Error,
}
