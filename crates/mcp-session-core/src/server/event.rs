//! What an [`Endpoint`](super::Endpoint) tells its host, and the handles and errors that go with that.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::{Call, Holder, Message, Refusal, ResponseHead, SessionId, SessionInfo, SharedLimit};
use crate::RpcError;

slotmap::new_key_type! {
    /// One HTTP response that is being produced.
    pub struct ExchangeId;
    /// One call. Replies follow this handle, never an ID that the peer chose.
    pub struct CallId;
    pub(crate) struct SessionKey;
    pub(crate) struct StreamKey;
}

/// Sorts at or before every key, for the start of a range.
pub(super) fn lowest_key<K: slotmap::Key>() -> K {
    slotmap::KeyData::from_ffi(0).into()
}

/// One request from the server to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AskId {
    pub(super) session: SessionKey,
    pub(super) wire_id: u64,
}

/// What a message from the server belongs to, which decides the stream that it travels on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sender {
    /// A running call: it goes ahead of that call's response.
    Call(CallId),
    /// No call: it goes to the session's listener, or waits for one.
    Session(SessionId),
}

impl From<&Call> for Sender {
    fn from(call: &Call) -> Self {
        Self::Call(call.id())
    }
}

impl From<SessionId> for Sender {
    fn from(session: SessionId) -> Self {
        Self::Session(session)
    }
}

/// Something for the host to act on or to know.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// Run this, and respond to it once, even if it is cancelled meanwhile. A call that asked for
    /// [`Input`](super::Input) comes again. So does one that subscribes to resources, under the method of the
    /// other era, so that a check on `resources/subscribe` or `subscriptions/listen` covers both.
    Call(Call),
    /// The endpoint has answered this call by itself, with this error code if it failed. It comes only
    /// after [`Endpoint::report_served`](super::Endpoint::report_served).
    Served(Call, Option<i64>),
    /// A notification from a client, other than a cancellation.
    Notification(Message),
    /// The exchange has output: poll it.
    Output(ExchangeId),
    /// A sender that was [`SendError::Blocked`] can try again.
    Writable(Sender),
    /// Nobody waits for the call any more. Its exchange has been dealt with.
    Cancelled(CallId, CancelReason),
    /// A [detached](super::Endpoint::detach) call has sent this notification.
    Reported(CallId, Box<str>),
    /// The one outcome of a request to a client.
    Answered(AskId, Result<Box<RawValue>, AskError>),
    /// A session has begun, or has been restored.
    SessionOpened(Arc<SessionInfo>),
    /// A session has ended.
    SessionEnded(Arc<SessionInfo>, EndReason),
    /// A client has missed messages.
    Gap(Gap),
    /// A shared limit has been reached, and this holder has the most of it. It comes at most once a minute for
    /// each limit, and deserves a warning.
    LimitReached(SharedLimit, Holder),
}

/// Messages that a client will never get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// Whose they were.
    pub session: SessionId,
    /// How many. `None` if the client came back without a usable cursor, so that the tail of its earlier
    /// stream may or may not have arrived.
    pub missed: Option<u64>,
}

/// What [`Endpoint::poll_output`](super::Endpoint::poll_output) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// The head, which comes once and first. Poll again.
    Head(ResponseHead),
    /// Part of the body was appended. Poll again once it is sent.
    More,
    /// All there is for now, if anything, was appended. [`Event::Output`] says when there is more.
    Pending,
    /// The rest of the body, if any, was appended, and the exchange is gone.
    End,
}

/// Why a call was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum CancelReason {
    #[error("the client cancelled the call")]
    Client,
    #[error("the client closed the call's response")]
    Disconnected,
    #[error("the session ended during the call")]
    SessionEnded,
    #[error("the client stopped reading the call's messages")]
    Stalled,
    #[error("the server shut down during the call")]
    Shutdown,
    #[error("this node lost the session during the call, which may or may not have taken effect")]
    Released,
    #[error(
        "the call was stopped to make room for others, because this client holds the most of a limit"
    )]
    Displaced,
    #[error("the call's task was cancelled, or has expired")]
    TaskEnded,
}

/// Why a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndReason {
    /// The client sent DELETE.
    Deleted,
    /// Nothing was heard after `initialize`.
    HandshakeTimeout,
    /// It was idle for too long.
    Idle,
    /// Its HTTP+SSE stream broke, and was not resumed in time.
    NotResumed,
    /// It made room for a new session.
    Evicted,
    /// The application ended it.
    Closed,
    /// This process let go of it: at shutdown, for room or for another node. A stored copy lives on.
    Released,
    /// It was a pipe, and that has closed.
    Disconnected,
}

/// Why a message was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum SendError {
    #[error("the stream's window is full: send again when it is writable")]
    Blocked,
    #[error(transparent)]
    Cancelled(CancelReason),
    #[error("the call or session has ended")]
    Gone,
    #[error("the message is larger than the server's limit")]
    TooLarge,
    #[error("the parameters do not serialise as JSON of the right shape")]
    Unserialisable,
}

/// Why a request to a client has no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum AskError {
    #[error("no request can reach this client: that takes a session and an event stream")]
    NoRoute,
    #[error("the client did not declare the `{0}` capability that this request needs")]
    MissingCapability(&'static str),
    #[error("the client did not answer in time")]
    TimedOut,
    #[error("the request was dropped before the client read it: it fell past the server's limits")]
    Lost,
    #[error("the client's answer was turned away: {0}")]
    BadAnswer(Refusal),
    #[error("the client answered with an error: {0}")]
    Refused(RpcError),
    #[error(transparent)]
    Send(#[from] SendError),
}

/// So that a handler can stop with `?`.
impl From<SendError> for RpcError {
    fn from(error: SendError) -> Self {
        let code = if matches!(error, SendError::Cancelled(_)) {
            Self::CANCELLED
        } else {
            Self::INTERNAL_ERROR
        };
        Self::new(code, error.to_string())
    }
}

impl From<AskError> for RpcError {
    fn from(error: AskError) -> Self {
        Self::internal(error)
    }
}
