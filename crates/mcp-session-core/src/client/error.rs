//! Why a call or a connection failed.

use std::fmt;
use std::time::Duration;

use ureq_proto::http::Response;

use super::{Reply, TokenError};
use crate::{Excerpt, Json, RpcError, Time};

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
    /// The server lost the session, or its process was started again, after a tool had run there. This call did
    /// not run, since it may rely on state that is gone. Later calls go to the new session.
    #[error(
        "the session's state is lost, so this call was not run; later calls go to a new session"
    )]
    SessionLost,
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
    ///
    /// It is `false` only where there is proof. A JSON-RPC error is none, whatever its code: the TypeScript SDK
    /// answers -32602 after a tool has run and returned something malformed.
    pub fn may_have_run(&self) -> bool {
        match self {
            Self::SessionLost
            | Self::Unreachable(_)
            | Self::Token(_)
            | Self::Handshake(_)
            | Self::Invalid(_) => false,
            Self::Http(refusal) => match refusal.stage {
                Stage::Opening(_) => false,
                // Some middleware answers 408 when the handler takes too long.
                Stage::FirstRequest => matches!(refusal.status, ..400 | 408 | 500..),
                Stage::LaterRound => true,
            },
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
    pub(crate) fn is_about_access(&self) -> bool {
        matches!(self.status(), Some(401 | 403 | 407 | 429))
    }

    pub(crate) fn is_unavailable(&self) -> bool {
        matches!(self, Self::Http(refusal) if refusal.unavailable_for().is_some())
    }

    /// The error of an opening that failed like this at `step`. It names the step, and says that no call has run.
    #[must_use]
    pub fn at_step(self, step: &'static str) -> Self {
        match self {
            Self::Http(mut refusal) => {
                refusal.stage = Stage::Opening(step);
                Self::Http(refusal)
            }
            Self::Unreachable(cause) => Self::Unreachable(format!("{cause} (at {step})")),
            Self::Token(_) | Self::Invalid(_) => self,
            error => Self::Handshake(vec![Attempt { step, error }]),
        }
    }

    /// The error of a call that failed like this after the server had worked on an earlier round of it.
    pub(super) fn after_a_round(self) -> Self {
        match self {
            Self::Http(mut refusal) => {
                refusal.stage = Stage::LaterRound;
                Self::Http(refusal)
            }
            error if error.may_have_run() => error,
            Self::SessionLost => {
                Self::OutcomeUnknown("the session was lost between two rounds".into())
            }
            error => Self::OutcomeUnknown(format!("the call's next round was not sent: {error}")),
        }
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
    /// `error`, as the server wrote it.
    error_text: Option<Box<str>>,
    stage: Stage,
}

/// Which request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// This step of the opening.
    Opening(&'static str),
    FirstRequest,
    /// One that answers an input round.
    LaterRound,
}

impl HttpError {
    /// For a host that makes a request of its own, such as a WebSocket's upgrade.
    pub fn of(response: &Response<Vec<u8>>, now: Time) -> Self {
        super::http::fields::refusal(response, now).with_body(response.body())
    }

    /// Whether another token may help: after a 401, or the 403 that starts step-up authorization.
    pub fn wants_new_token(&self) -> bool {
        let challenge = self.challenge.as_deref().unwrap_or_default();
        self.status == 401 || self.status == 403 && challenge.contains("insufficient_scope")
    }

    /// Whether the same request may work later.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self.status, 408 | 409 | 425 | 429 | 500..)
    }

    /// How long to wait, if this is a 503 that says when the server will be back.
    pub fn unavailable_for(&self) -> Option<Duration> {
        if self.status == 503 {
            self.retry_after
        } else {
            None
        }
    }

    pub(super) fn new(status: u16) -> Self {
        Self {
            status,
            challenge: None,
            retry_after: None,
            location: None,
            error: None,
            body: String::new(),
            error_text: None,
            stage: Stage::FirstRequest,
        }
    }

    pub(super) fn with_body(mut self, body: &[u8]) -> Self {
        let body = String::from_utf8_lossy(body);
        if let Some(error) = Json::new(&body).ok().and_then(|body| body.get("error"))
            && let Ok(parsed) = error.parse()
        {
            self.error = Some(parsed);
            self.error_text = Some(error.text().into());
        }
        self.body = body.chars().take(1024).collect();
        self
    }

    /// The JSON-RPC error in the body, if it is the call's answer and not a gate's or a proxy's.
    pub(super) fn servers_answer(&self) -> Option<Reply> {
        if matches!(self.status, 401 | 403 | 407 | 429 | 501..) {
            return None;
        }
        Some(Reply::of_error(Json::trusted(self.error_text.as_ref()?)))
    }
}

impl fmt::Display for HttpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Stage::Opening(step) = self.stage {
            write!(f, "{step}: ")?;
        }
        write!(f, "HTTP {}", self.status)?;
        if let Some(location) = &self.location {
            write!(f, " to {}", Excerpt(location))?;
        }
        match (&self.error, self.body.trim()) {
            (Some(error), _) => write!(f, ": {error}")?,
            (None, "") => {}
            (None, body) if body.starts_with('<') && body.to_ascii_lowercase().contains("html") => {
                f.write_str(": an HTML page")?;
                if let Some((_, rest)) = body.split_once("<title>") {
                    let title = rest.split('<').next().unwrap_or_default();
                    write!(f, " with the title {}", Excerpt(title.trim()))?;
                }
            }
            (None, body) => write!(f, ": {}", Excerpt(body))?,
        }
        if let Some(challenge) = &self.challenge {
            write!(f, " (WWW-Authenticate: {challenge})")?;
        }
        Ok(())
    }
}

impl std::error::Error for HttpError {}

/// One way of opening that was tried.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{step}: {error}")]
#[non_exhaustive]
pub struct Attempt {
    /// Such as `server/discover`, `initialize` or `HTTP+SSE`.
    pub step: &'static str,
    /// How it failed.
    pub error: Error,
}
