//! A client whose outputs all come in one queue, in order, as a relay needs them.

use std::task::{Context, Poll};

use mcp_session_core::client::{Output, RequestId};

use super::Client;
use super::prelude::{CallId, Json, Request, RpcError, Subscription};
use crate::runtime::Runtime;
use crate::spans;

/// These methods go with [`Options::unrouted`](super::Options::unrouted). None of them runs a callback.
impl<R: Runtime> Client<R> {
    /// Sends `request`. Its progress and its outcome come from [`Self::poll_output`].
    pub fn send(&self, request: Request) -> CallId {
        let (request, span) = spans::of_sent(request);
        self.shared()
            .with(|state, now| state.call(request, span, now))
    }

    /// Like [`Self::subscribe`], with the outcome coming from [`Self::poll_output`].
    pub fn send_subscription(&self, subscription: Subscription) -> CallId {
        self.shared()
            .with(|state, now| state.core().subscribe(subscription, now))
    }

    /// Ends a call as cancelled, and tells the server why.
    pub fn cancel(&self, call: CallId, reason: Option<&str>) {
        self.shared()
            .with(|state, now| state.core().cancel_with_reason(call, reason, now));
    }

    /// Answers an [`Output::Request`]. It returns `false` if the answer is no longer wanted.
    pub fn respond(&self, request: RequestId, answer: Result<Json<'_>, RpcError>) -> bool {
        self.shared()
            .with(|state, now| state.core().respond(request, answer, now))
    }

    /// The next progress, outcome, request, withdrawal or event. [`Output::Closed`] is the last.
    ///
    /// Nothing is dropped. While about 1 MiB waits here, the connections that bring more are not read.
    pub fn poll_output(&self, cx: &mut Context<'_>) -> Poll<Option<Output>> {
        self.shared()
            .with(|state, now| state.poll_unrouted(cx, now))
    }
}
