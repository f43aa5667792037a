//! A handler's view of its call and its session.

use std::future::poll_fn;
use std::ops::Deref;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{Either, select};
use mcp_session_core::server::{
    self as core, AskError, AskId, Change, EndReason, Notification, Progress, SendError, Sender,
    SessionId, SessionInfo,
};
use mcp_session_core::{LogLevel, RpcError};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use worker::{Delay, Env};

use crate::host::{Answer, Host, Wait};
use crate::server::Claims;

/// One request from a client, and the way back to that client. Cloning it is cheap.
///
/// It dereferences to [`core::Call`] and [`core::Message`], which say what was asked and by whom. Sending
/// waits while the client is slow to read, and fails once the call is cancelled.
#[derive(Clone)]
pub struct Call {
    host: Rc<Host>,
    request: core::Call,
}

impl Call {
    pub(crate) fn new(host: Rc<Host>, request: core::Call) -> Self {
        Self { host, request }
    }

    fn sender(&self) -> Sender {
        Sender::Call(self.id())
    }

    /// The Worker's bindings.
    pub fn env(&self) -> &Env {
        &self.host.server.env
    }

    /// What authentication gave to [`Identity::with_claims`](crate::Identity::with_claims); else null.
    pub fn claims(&self) -> &Value {
        self.extension()
            .map_or(&Value::Null, |Claims(claims)| claims)
    }

    /// The call's session, for messages that outlast the call.
    pub fn session(&self) -> Option<Session> {
        self.session_id().map(|id| Session {
            host: self.host.clone(),
            id,
        })
    }

    /// Reports progress, if the client asked for it.
    pub async fn progress(&self, progress: Progress<'_>) -> Result<(), SendError> {
        match Notification::progress(&mut Vec::new(), &self.request, progress) {
            Some(notification) => self.host.send(self.sender(), notification).await,
            None => self.check(),
        }
    }

    /// Sends a log message, if the client wants this level.
    pub async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.host
            .send(
                self.sender(),
                Notification::log(&mut Vec::new(), level, None, &data)?,
            )
            .await
    }

    /// Sends any other notification that belongs to this call.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> Result<(), SendError> {
        self.host
            .send(
                self.sender(),
                Notification::new(&mut Vec::new(), method, &params)?,
            )
            .await
    }

    /// Sends the client a request, and gives its result. This needs a session; returning
    /// [`Input`](core::Input) works in every revision.
    pub async fn request(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Box<RawValue>, AskError> {
        self.host.ask(self.sender(), method, params).await
    }

    fn check(&self) -> Result<(), SendError> {
        self.host.endpoint.borrow().check_call(self.id())
    }

    /// Whether the call has been cancelled, or has ended.
    pub fn is_cancelled(&self) -> bool {
        self.check().is_err()
    }

    /// Waits until the call is cancelled or has ended, and says which.
    pub async fn cancelled(&self) -> SendError {
        poll_fn(|cx| {
            self.check().err().map(Poll::Ready).unwrap_or_else(|| {
                self.host.wait(Wait::Sender(self.sender()), cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    /// Waits, and fails early if the call is cancelled.
    pub async fn sleep(&self, span: Duration) -> Result<(), SendError> {
        // JavaScript takes a longer delay for none.
        let span = span.min(Duration::from_millis(i32::MAX as u64));
        match select(pin!(self.cancelled()), pin!(Delay::from(span))).await {
            Either::Left((why, _)) => Err(why),
            Either::Right(_) => Ok(()),
        }
    }

    /// Closes the call's connection and lets the client poll for the rest. It does nothing for a client
    /// that would not come back.
    pub fn close_connection(&self) -> Result<(), SendError> {
        self.host
            .with(|endpoint, now| endpoint.close_connection(now, self.id()))
    }

    /// Runs `task` beyond the call, as the platform's `waitUntil` does.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.host.spawn(task);
    }

    /// Tells the sessions and subscriptions in this call's object of a change: its own, or with
    /// [`Server::by_principal`](crate::Server::by_principal) all of its principal's. No other client hears
    /// of it, since an object cannot find the others.
    ///
    /// # Errors
    ///
    /// If the call runs in the Worker, where it would reach nobody.
    pub fn announce_in_object(&self, change: &Change) -> Result<(), RpcError> {
        let nobody =
            || RpcError::internal("a call with no session has nobody to announce a change to");
        let durable = self.host.durable().ok_or_else(nobody)?;
        self.host
            .with(|endpoint, now| endpoint.announce(now, change));
        let noted = durable
            .journal
            .borrow_mut()
            .note_announcement(&self.host.endpoint.borrow());
        noted.map_err(|error| {
            RpcError::internal(format!("the announcement was not stored: {error}"))
        })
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

/// One client's session. Its messages go to the client's listen stream, or queue until there is one.
///
/// Use it from its call, or from a task of [`Call::spawn`]: no other request may do its object's I/O.
#[derive(Clone)]
pub struct Session {
    host: Rc<Host>,
    id: SessionId,
}

impl Session {
    /// The session's ID.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// What its handshake settled; `None` once it has ended.
    pub fn info(&self) -> Option<Arc<SessionInfo>> {
        self.host.endpoint.borrow().session(self.id).cloned()
    }

    /// Sends a log message, if the client wants this level.
    pub async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.host
            .send(
                self.id.into(),
                Notification::log(&mut Vec::new(), level, None, &data)?,
            )
            .await
    }

    /// Sends any other notification.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> Result<(), SendError> {
        self.host
            .send(
                self.id.into(),
                Notification::new(&mut Vec::new(), method, &params)?,
            )
            .await
    }

    /// Sends the client a request, and gives its result.
    pub async fn request(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Box<RawValue>, AskError> {
        self.host.ask(self.id.into(), method, params).await
    }

    /// The value that was attached with [`Self::set_value`]; empty if there is none.
    pub fn value(&self) -> Vec<u8> {
        self.host
            .endpoint
            .borrow()
            .session_value(self.id)
            .unwrap_or_default()
            .to_vec()
    }

    /// Attaches a small value, which is stored with the session and ends with it.
    pub fn set_value(&self, value: &[u8]) -> Result<(), SendError> {
        self.host
            .with(|endpoint, now| endpoint.set_session_value(now, self.id, value))
    }

    /// Ends the session. Its running calls are cancelled, and its client gets 404 from now on.
    pub fn close(&self) {
        self.host
            .with(|endpoint, now| endpoint.end_session(now, self.id, EndReason::Closed));
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(&self.id).finish()
    }
}

impl Host {
    async fn send(
        self: &Rc<Self>,
        sender: Sender,
        notification: Notification<'_>,
    ) -> Result<(), SendError> {
        poll_fn(
            |cx| match self.with(|endpoint, now| endpoint.send(now, sender, &notification)) {
                Err(SendError::Blocked) => {
                    self.wait(Wait::Sender(sender), cx.waker());
                    Poll::Pending
                }
                sent => Poll::Ready(sent),
            },
        )
        .await
    }

    async fn ask(self: &Rc<Self>, sender: Sender, method: &str, params: impl Serialize) -> Answer {
        let params =
            serde_json::value::to_raw_value(&params).map_err(|_| SendError::Unserialisable)?;
        let id = self.with(|endpoint, now| endpoint.ask(now, sender, method, (&*params).into()))?;
        let _asked = Asked(self, id);
        poll_fn(|cx| {
            self.wait(Wait::Answer(id), cx.waker());
            self.answers
                .borrow_mut()
                .remove(&id)
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// If the wait is given up before the answer comes, the client is told to stop.
struct Asked<'h>(&'h Rc<Host>, AskId);

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        let Self(host, id) = *self;
        host.with(|endpoint, now| endpoint.withdraw(now, id));
        host.answers.borrow_mut().remove(&id);
        host.wake(Wait::Answer(id));
    }
}
