//! A handler's view of the call that it serves.

use std::future::poll_fn;
use std::ops::Deref;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::Duration;

use mcp_session_core::server::{
    self as core, AskError, Notification, Progress, Reply, SendError, Sender,
};
use mcp_session_core::{Json, LogLevel, RpcError};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::channel::Channel;
use crate::{Host, Session};

/// One request from a client, and the way back to that client. Cloning it is cheap.
///
/// It dereferences to [`core::Call`] and [`core::Message`], which say what was asked and by whom: the
/// arguments, headers, session ID, principal, peer, version and the client's capabilities.
///
/// Sending waits while the client is slow to read, and fails once the call is cancelled, so `?` is
/// enough to stop a loop.
#[derive(Clone)]
pub struct Call<H> {
    request: core::Call,
    channel: Channel<H>,
}

impl<H: Host> Call<H> {
    /// Wraps a call that came from `host`'s endpoint.
    pub fn new(host: H, request: core::Call) -> Self {
        let channel = Channel::new(host, Sender::Call(request.id()));
        Self { request, channel }
    }

    /// The host whose endpoint this call came from.
    pub fn host(&self) -> &H {
        self.channel.host()
    }

    /// For a host: says when a handler's large `reply` may be encoded, so that a batch or a pipe does not pile up
    /// results that its client has yet to read. An error is to take the reply's place.
    #[doc(hidden)]
    pub fn poll_room_for(&self, reply: &Reply, waker: &Waker) -> Poll<Result<(), RpcError>> {
        let host = self.host();
        let id = self.request.id();
        host.change(|endpoint, waiters| {
            match endpoint.check_room_for_response(host.now(), id, reply) {
                Err(SendError::Blocked) => {
                    waiters.wait_for(Sender::Call(id), waker);
                    Poll::Pending
                }
                Err(SendError::TooLarge) => Poll::Ready(Err(RpcError::batch_too_large())),
                room => Poll::Ready(room.map_err(RpcError::from)),
            }
        })
    }

    /// The call's session, for messages that outlast the call.
    pub fn session(&self) -> Option<Session<H>> {
        Some(Session::new(self.host().clone(), self.session_id()?))
    }

    /// Reports progress, if the client asked for it. If the call has become a task, this is also its status.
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

    /// Like [`Self::notify`], with parameters as another server wrote them. They are not parsed again.
    pub async fn notify_raw(&self, method: &str, params: Json<'_>) -> Result<(), SendError> {
        self.channel
            .send(|buffer| Notification::raw(buffer, method, params).map(Some))
            .await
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
        self.channel.check_call().is_err()
    }

    /// Waits until the call is cancelled or has ended, and says which.
    pub async fn cancelled(&self) -> SendError {
        poll_fn(|cx| {
            self.host().inspect(|endpoint, waiters| {
                if let Err(reason) = endpoint.check_call(self.id()) {
                    return Poll::Ready(reason);
                }
                waiters.wait_for(Sender::Call(self.id()), cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    /// Waits on the server's runtime, whichever that is. It fails early if the call is cancelled.
    pub async fn sleep(&self, span: Duration) -> Result<(), SendError> {
        let mut slept = pin!(self.host().sleep(span));
        let mut cancelled = pin!(self.cancelled());
        poll_fn(|cx| match slept.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Ok(())),
            Poll::Pending => cancelled.as_mut().poll(cx).map(Err),
        })
        .await
    }

    /// Closes the call's connection and lets the client poll for the rest, to free a connection during
    /// a long wait. It does nothing for a client that would not come back.
    pub fn close_connection(&self) -> Result<(), SendError> {
        let host = self.host();
        host.change(|endpoint, _| endpoint.close_connection(host.now(), self.id()))
    }
}

impl<H> Deref for Call<H> {
    type Target = core::Call;

    fn deref(&self) -> &core::Call {
        &self.request
    }
}

impl<H> std::fmt::Debug for Call<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.request.fmt(f)
    }
}
