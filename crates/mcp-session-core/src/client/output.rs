//! What the client tells its host.

use serde::{Deserialize, Serialize};

use super::{Error, Notification, Progress, Reply, ServerRequest, TokenRequest};

/// Names a call, also across [`save`](super::Client::save) and [`restore`](super::Client::restore).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(pub(super) u64);

/// Names a request from the server. The client chooses it, so the server cannot confuse two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Something for the host to act on.
#[derive(Clone, Debug)]
pub enum Output {
    /// The first handshake is done: see [`Client::server`](super::Client::server).
    Connected,
    /// A call has made progress.
    Progress(CallId, Progress),
    /// A call has ended. Each one does, exactly once.
    Finished(CallId, Result<Reply, Error>),
    /// The server wants an answer: give it to [`Client::respond`](super::Client::respond).
    Request(RequestId, ServerRequest),
    /// The answer is no longer wanted.
    RequestWithdrawn(RequestId),
    /// Requests wait for [`Client::set_token`](super::Client::set_token): at the start, after a 401, and after
    /// a 403 for `insufficient_scope`.
    TokenNeeded(TokenRequest),
    /// Something for the application to know.
    Event(Event),
    /// The last output. It holds the reason if the first handshake failed.
    Closed(Option<Error>),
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
    /// The log level and the subscription are set again; any other state on the server is gone.
    SessionRenewed,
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
