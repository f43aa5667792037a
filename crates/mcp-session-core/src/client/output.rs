//! What the client tells its host.

use serde::{Deserialize, Serialize};

use ureq_proto::http;

use super::{
    Attempt, ConnectionId, Error, Notification, Progress, Reply, ServerRequest, TokenRequest,
};

/// Names a call, also across [`save`](super::ClientOver::save) and [`restore`](super::ClientOver::restore).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(u64);

impl CallId {
    pub(super) fn new(number: u64) -> Self {
        Self(number)
    }

    /// The call's progress token, and the JSON-RPC ID of its first request.
    pub(super) fn number(self) -> u64 {
        self.0
    }
}

/// Names a request from the server. The client chooses it, so the server cannot confuse two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

impl RequestId {
    pub(super) fn new(number: u64) -> Self {
        Self(number)
    }
}

/// Something for the host to act on.
#[derive(Clone, Debug)]
pub enum Output {
    /// The first handshake is done: see [`server`](super::ClientOver::server).
    Connected,
    /// A call has made progress.
    Progress(CallId, Progress),
    /// A call has ended. Each one does, exactly once.
    Finished(CallId, Result<Reply, Error>),
    /// The server wants an answer: give it to [`respond`](super::ClientOver::respond).
    Request(RequestId, ServerRequest),
    /// The answer is no longer wanted.
    RequestWithdrawn(RequestId),
    /// Requests wait for [`set_token`](super::ClientOver::set_token): at the start, after a 401, and after
    /// a 403 for `insufficient_scope`.
    TokenNeeded(TokenRequest),
    /// Something for the application to know.
    Event(Event),
    /// A step of the opening failed, and the client carries on without it. This is for the log.
    Warning(Attempt),
    /// What was sent or received, if [`Config::trace`](super::Config::trace) asks for it.
    Trace(Trace),
    /// The last output. It holds the reason if the first handshake failed, or a pipe ended unasked.
    Closed(Option<Error>),
}

/// Something that crossed the wire. Nothing in it is masked, so it holds credentials and payloads.
#[derive(Clone)]
pub enum Trace {
    /// The head of an HTTP request.
    Request(ConnectionId, Box<http::Request<()>>),
    /// The head of an HTTP response.
    Response(ConnectionId, Box<http::Response<()>>),
    /// The text of a message to the server.
    Sent(String),
    /// The text of a message from the server, which need not be valid.
    Received(String),
}

impl Trace {
    pub(super) fn sent(message: &[u8]) -> Self {
        Self::Sent(String::from_utf8_lossy(message).into())
    }

    pub(super) fn received(message: &[u8]) -> Self {
        Self::Received(String::from_utf8_lossy(message).into())
    }
}

impl std::fmt::Debug for Trace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trace").finish_non_exhaustive()
    }
}

/// What happens apart from calls' progress and results.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A log message, a change to a list or a resource, or any other notification.
    Notification(Notification),
    /// Messages were lost on the way, or may have been.
    Missed {
        /// The call whose stream lost them.
        call: Option<CallId>,
        /// How many, if that is known.
        count: Option<u64>,
    },
    /// The server forgot the session, or its process was started again, and the client has shaken hands anew.
    /// The log level and the subscriptions are set again; any other state on the server is gone.
    SessionRenewed,
    /// The session's listen stream cannot be opened, so changes and other messages that belong to no call do
    /// not arrive. After 405 or 204 that is final. Otherwise the client keeps trying.
    ListenFailed(Error),
    /// The listen stream is open again, after [`Self::ListenFailed`].
    ListenResumed,
    /// The server refused to renew the subscription.
    SubscriptionEnded(Error),
    /// A tool was left out of `tools/list`, as 2026-07-28 demands for a broken `x-mcp-header`.
    ToolRejected {
        /// The tool.
        name: String,
        /// What is wrong with it.
        reason: crate::mirror::InvalidAnnotation,
    },
}

impl Event {
    /// Whether an earlier result of `list`, such as `tools/list`, may now be out of date. That is so if the
    /// server says that the list has changed, or if such a message may have been lost.
    pub fn outdates(&self, list: &str) -> bool {
        match self {
            Self::Notification(notification) => {
                // Templates change with the list of resources.
                let (kind, _) = list.split_once('/').unwrap_or_default();
                notification.method() == format!("notifications/{kind}/list_changed")
            }
            Self::Missed { .. } | Self::SessionRenewed | Self::ListenResumed => true,
            Self::ListenFailed(_) | Self::SubscriptionEnded(_) | Self::ToolRejected { .. } => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Json;
    use crate::client::message::Part;

    #[test]
    fn a_list_is_outdated_by_its_own_change_and_by_any_loss() {
        let params = Part::copy_of(Json::EMPTY_OBJECT);
        let method = "notifications/resources/list_changed";
        let changed = Event::Notification(Notification::new(None, method, params));
        assert!(changed.outdates("resources/list"));
        assert!(changed.outdates("resources/templates/list"));
        assert!(!changed.outdates("tools/list"));

        let (call, count) = (None, None);
        assert!(Event::Missed { call, count }.outdates("tools/list"));
        assert!(Event::SessionRenewed.outdates("tools/list"));
    }
}
