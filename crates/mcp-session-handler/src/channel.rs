//! Sending to a client, for a call and for a session alike.

use std::future::poll_fn;
use std::task::{Poll, Waker};

use mcp_session_core::server::{AskId, Notification, SendError, Sender};
use mcp_session_core::{LogLevel, Time};
use serde::Serialize;

use crate::Host;
use crate::waiters::Answer;

/// The way from one call or session to its client.
#[derive(Clone)]
pub(crate) struct Channel<H> {
    host: H,
    sender: Sender,
}

impl<H: Host> Channel<H> {
    pub(crate) fn new(host: H, sender: Sender) -> Self {
        Self { host, sender }
    }

    pub(crate) fn host(&self) -> &H {
        &self.host
    }

    pub(crate) async fn notify(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<(), SendError> {
        self.send(move |buffer| Notification::new(buffer, method, &params).map(Some))
            .await
    }

    pub(crate) async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.send(move |buffer| Notification::log(buffer, level, None, &data).map(Some))
            .await
    }

    /// Sends what `encode` makes, if anything, and waits while the stream's window is full.
    pub(crate) async fn send(
        &self,
        encode: impl FnOnce(&mut Vec<u8>) -> Result<Option<Notification<'_>>, SendError>,
    ) -> Result<(), SendError> {
        let now = self.host.recent_time();
        let blocked = self.host.with_buffer(|buffer| {
            let Some(notification) = encode(buffer)? else {
                return self.check_call().map(|()| None);
            };
            match self.try_send(now, &notification, None) {
                Poll::Ready(sent) => sent.map(|()| None),
                Poll::Pending => Ok(Some(notification.into_owned())),
            }
        })?;
        if let Some(notification) = blocked {
            return poll_fn(|cx| self.try_send(self.host.now(), &notification, Some(cx.waker())))
                .await;
        }
        if self.host.should_yield(now) {
            yield_now().await;
        }
        Ok(())
    }

    /// Fails if the sender is a call that has been cancelled or has ended.
    pub(crate) fn check_call(&self) -> Result<(), SendError> {
        match self.sender {
            Sender::Call(call) => self.host.inspect(|endpoint, _| endpoint.check_call(call)),
            Sender::Session(_) => Ok(()),
        }
    }

    fn try_send(
        &self,
        now: Time,
        notification: &Notification<'_>,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), SendError>> {
        self.host.change(|endpoint, waiters| {
            let sent = endpoint.send(now, self.sender, notification);
            if sent != Err(SendError::Blocked) {
                return Poll::Ready(sent);
            }
            if let Some(waker) = waker {
                waiters.wait_for(self.sender, waker);
            }
            Poll::Pending
        })
    }

    pub(crate) async fn request(&self, method: &str, params: impl Serialize) -> Answer {
        let params =
            serde_json::value::to_raw_value(&params).map_err(|_| SendError::Unserialisable)?;
        let host = &self.host;
        let id = host.change(|endpoint, waiters| {
            let asked = endpoint.ask(host.now(), self.sender, method, (&*params).into());
            asked.inspect(|&id| waiters.expect_answer(id))
        })?;
        let _open = OpenRequest { host, id };
        poll_fn(|cx| host.inspect(|_, waiters| waiters.poll_answer(id, cx.waker()))).await
    }
}

/// A request to the client. If it is dropped before the answer comes, the client is told to stop.
struct OpenRequest<'h, H: Host> {
    host: &'h H,
    id: AskId,
}

impl<H: Host> Drop for OpenRequest<'_, H> {
    fn drop(&mut self) {
        self.host.change(|endpoint, waiters| {
            endpoint.withdraw(self.host.now(), self.id);
            waiters.forget_answer(self.id);
        });
    }
}

/// Lets the executor's other tasks run.
async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
