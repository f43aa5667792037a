//! A handler's view of the call that it serves.

use std::future::poll_fn;
use std::ops::Deref;
use std::task::Poll;
use std::time::Duration;

use mcp_session_core::LogLevel;
use mcp_session_core::server::{self as core, AskError, Notification, Progress, SendError, Sender};
use serde::Serialize;
use serde_json::value::RawValue;

use super::channel::Channel;
use super::{Server, Session};
use crate::clock;

/// One request from a client, and the way back to that client. Cloning it is cheap.
///
/// It dereferences to [`core::Call`] and [`core::Message`], which say what was asked and by whom: the
/// arguments, headers, session ID, principal, peer, version and the client's capabilities.
///
/// Sending waits while the client is slow to read, and fails once the call is cancelled, so `?` is
/// enough to stop a loop.
#[derive(Clone)]
pub struct Call {
    request: core::Call,
    pub(super) channel: Channel,
}

impl Call {
    pub(super) fn new(server: Server, shard: usize, request: core::Call) -> Self {
        Self {
            channel: Channel {
                server,
                shard,
                sender: Sender::Call(request.id()),
            },
            request,
        }
    }

    /// The server that this call came to.
    pub fn server(&self) -> &Server {
        &self.channel.server
    }

    /// The call's session, for messages that outlast the call.
    pub fn session(&self) -> Option<Session> {
        self.session_id()
            .map(|id| Session::new(self.server().clone(), id))
    }

    /// Reports progress, if the client asked for it.
    pub async fn progress(&self, progress: Progress<'_>) -> Result<(), SendError> {
        self.channel
            .send(|buffer| Ok(Notification::progress(buffer, &self.request, progress)))
            .await
    }

    /// Sends a log message, if the client wants this level.
    pub async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.channel.log(level, data).await
    }

    /// Sends any other notification that belongs to this call.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> Result<(), SendError> {
        self.channel.notify(method, params).await
    }

    /// Sends the client a request, and gives its result. This needs a session, so it fails at once in
    /// 2026-07-28; returning [`Input`](core::Input) works in every revision.
    pub async fn request(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Box<RawValue>, AskError> {
        self.channel.request(method, params).await
    }

    /// Whether the call has been cancelled, or has ended.
    pub fn is_cancelled(&self) -> bool {
        self.channel
            .with_shard(|shard| shard.endpoint.check_call(self.id()).is_err())
    }

    /// Waits until the call is cancelled or has ended, and says which.
    pub async fn cancelled(&self) -> SendError {
        poll_fn(|cx| {
            self.channel
                .with_shard(|shard| match shard.endpoint.check_call(self.id()) {
                    Err(why) => Poll::Ready(why),
                    Ok(()) => {
                        shard.wait_for(self.channel.sender, cx.waker());
                        Poll::Pending
                    }
                })
        })
        .await
    }

    /// Waits on the server's runtime, whichever that is. It fails early if the call is cancelled.
    pub async fn sleep(&self, span: Duration) -> Result<(), SendError> {
        let (mut slept, mut cancelled) =
            (self.server().sleep(span), std::pin::pin!(self.cancelled()));
        poll_fn(|cx| match slept.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Ok(())),
            Poll::Pending => cancelled.as_mut().poll(cx).map(Err),
        })
        .await
    }

    /// Closes the call's connection and lets the client poll for the rest, to free a connection during
    /// a long wait. It does nothing for a client that would not come back.
    pub fn close_connection(&self) -> Result<(), SendError> {
        self.channel
            .with_shard(|shard| shard.endpoint.close_connection(clock::now(), self.id()))
    }
}

impl Deref for Call {
    type Target = core::Call;

    fn deref(&self) -> &core::Call {
        &self.request
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.request.fmt(f)
    }
}
