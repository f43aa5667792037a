//! One session's handler, and the rmcp service that gives it a `Peer`.
//!
//! A request to the client names the call that made it only if that call runs on a task of rmcp's. So for
//! each call the service is sent a stand-in request, under an ID of ours, and runs the call in its place.
//! The handler sees the client's own ID, and the outcome follows the call's handle.

use std::collections::BTreeMap;
use std::future::ready;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use mcp_session_driver::{
    AskError, Call, Json, Message, RawValue, Reply, RpcError, SendError, Server, Session,
};
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, ClientRequest, GetExtensions, InitializeRequest,
    JsonRpcMessage, PingRequest, ProgressToken, RequestId, ServerConfig, ServerJsonRpcMessage,
    ServerNotification, ServerRequest, ServerResult,
};
use rmcp::service::{
    NotificationContext, OriginatingRequestId, RequestContext, RunningService, serve_directly,
};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer, ServerHandler, Service};
use tokio::sync::{OnceCell, Semaphore, mpsc, oneshot};

use super::outbox::Outbox;
use super::{incoming, lock};
use crate::wire::{self, Untyped};

pub(super) struct Instance<H: ServerHandler> {
    service: RunningService<RoleServer, Runner<H>>,
    shared: Arc<Shared>,
    next_id: AtomicI64,
    /// Set once the handler has seen an `initialize`.
    initialized: OnceCell<()>,
    /// Bounds the client's notifications that are waiting or being handled.
    notifications: Arc<Semaphore>,
}

/// What the instance, its service and its transport share.
struct Shared {
    session: Session,
    inbox: mpsc::UnboundedSender<ClientJsonRpcMessage>,
    /// By the ID of their stand-in, and so oldest first.
    calls: Mutex<BTreeMap<i64, Running>>,
    /// Requests to the client, by rmcp's ID. Dropping the sender withdraws one.
    requests: Mutex<Vec<(RequestId, oneshot::Sender<()>)>>,
    /// The client cannot answer anything until it has the result of `initialize`.
    initializing: AtomicBool,
}

struct Running {
    outbox: Arc<Outbox>,
    progress_token: Option<ProgressToken>,
    outcome: oneshot::Sender<Result<Reply, RpcError>>,
}

impl<H: ServerHandler> Instance<H> {
    pub(super) fn new(handler: H, session: Session, first: &Message, server: &Server) -> Self {
        let (inbox, received) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            session,
            inbox,
            calls: Mutex::default(),
            requests: Mutex::default(),
            initializing: AtomicBool::new(false),
        });
        let runner = Runner {
            handler,
            shared: shared.clone(),
        };
        let service = serve_directly(
            runner,
            ToSession {
                shared: shared.clone(),
                received,
            },
            Some(incoming::client(first)),
        );
        let limit = server
            .config()
            .limits
            .calls_per_session
            .min(Semaphore::MAX_PERMITS);
        // The service also reads clients' cancellations, so our IDs are far from any that clients use.
        let next_id = AtomicI64::new(i64::MIN);
        Self {
            service,
            shared,
            next_id,
            initialized: OnceCell::new(),
            notifications: Arc::new(Semaphore::new(limit)),
        }
    }

    pub(super) fn handler(&self) -> &H {
        &self.service.service().handler
    }

    pub(super) async fn serve(&self, call: &Call) -> Result<Reply, RpcError> {
        if call.method() == "initialize" {
            self.shared.initializing.store(true, Ordering::Relaxed);
            let returned = super::run(self.handler(), call, self.service.peer().clone()).await;
            self.shared.initializing.store(false, Ordering::Relaxed);
            if returned.is_ok() {
                let _ = self.initialized.set(());
            }
            return returned;
        }
        // A client may ping before its handshake.
        if call.method() != "ping" {
            self.initialized
                .get_or_try_init(|| Box::pin(self.replay_handshake(call)))
                .await?;
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (outcome, returned) = oneshot::channel();
        lock(&self.shared.calls).insert(
            id,
            Running {
                outbox: Outbox::new(call),
                progress_token: call.progress_token().and_then(|token| token.parse().ok()),
                outcome,
            },
        );
        let stand_in = ClientRequest::PingRequest(PingRequest::default());
        self.shared
            .deliver(JsonRpcMessage::request(stand_in, RequestId::Number(id)));
        returned
            .await
            .unwrap_or_else(|_| Err(RpcError::internal("request handler panicked")))
    }

    /// Gives the handler a handshake that it has not seen: that of a session from a store, or of an
    /// HTTP+SSE client that reconnected without one.
    async fn replay_handshake(&self, message: &Message) -> Result<(), RpcError> {
        let mut context = RequestContext::new(RequestId::Number(0), self.service.peer().clone());
        incoming::add_parts(&mut context.extensions, message);
        let mut initialized = ClientNotification::InitializedNotification(Default::default());
        initialized.extensions_mut().clone_from(&context.extensions);
        let request =
            ClientRequest::InitializeRequest(InitializeRequest::new(incoming::client(message)));
        super::handle(self.handler(), request, context)
            .await
            .map_err(wire::our_error)?;
        if message.method() != "notifications/initialized" {
            self.shared
                .deliver(JsonRpcMessage::notification(initialized));
        }
        Ok(())
    }

    pub(super) fn notify(self: Arc<Self>, server: &Server, message: Message) {
        let Ok(permit) = self.notifications.clone().try_acquire_owned() else {
            return tracing::warn!(
                "dropped a notification: `limits.calls_per_session` are being handled already"
            );
        };
        let Ok(mut notification) = incoming::notification(&message) else {
            return tracing::debug!(method = ?message.method(), "dropped a notification that rmcp cannot read");
        };
        notification.extensions_mut().insert(Arc::new(permit));
        let notification = JsonRpcMessage::notification(notification);
        // A pipe may be in 2026-07-28, which has no handshake to replay.
        if self.initialized.get().is_some() || message.pipe_id().is_some() {
            return self.shared.deliver(notification);
        }
        server.spawn(async move {
            if self
                .initialized
                .get_or_try_init(|| self.replay_handshake(&message))
                .await
                .is_ok()
            {
                self.shared.deliver(notification);
            }
        });
    }
}

impl Shared {
    fn deliver(&self, message: ClientJsonRpcMessage) {
        // The service stops only with its runtime, or once the session has ended.
        let _ = self.inbox.send(message);
    }

    fn outbox(&self, stand_in: &RequestId) -> Option<Arc<Outbox>> {
        let RequestId::Number(id) = stand_in else {
            return None;
        };
        Some(lock(&self.calls).get(id)?.outbox.clone())
    }

    /// The outbox of the newest call that has this progress token.
    fn outbox_for_progress(&self, token: &ProgressToken) -> Option<Arc<Outbox>> {
        let calls = lock(&self.calls);
        let has_token = |running: &&Running| running.progress_token.as_ref() == Some(token);
        Some(calls.values().rfind(has_token)?.outbox.clone())
    }

    /// Progress goes with its call, and anything else with no call.
    async fn notify(&self, notification: ServerNotification) -> io::Result<()> {
        match &notification {
            ServerNotification::ProgressNotification(progress) => {
                if let Some(outbox) = self.outbox_for_progress(&progress.params.progress_token) {
                    return outbox.send(notification).await;
                }
            }
            // The session layer tells the client, under the ID that the client saw.
            ServerNotification::CancelledNotification(cancelled) => {
                lock(&self.requests)
                    .retain(|(id, _)| Some(id) != cancelled.params.request_id.as_ref());
                return Ok(());
            }
            _ => {}
        }
        let Untyped { method, params } = Untyped::of(&notification)?;
        let sent = self.session.notify(&method, params).await;
        sent.map_err(io::Error::other)
    }

    async fn request(&self, request: ServerRequest) -> Result<Box<RawValue>, AskError> {
        if self.initializing.load(Ordering::Relaxed) {
            let message = "requests cannot be sent until the initialize response has been sent";
            return Err(AskError::Refused(RpcError::new(
                RpcError::INVALID_REQUEST,
                message,
            )));
        }
        let Untyped { method, params } =
            Untyped::of(&request).map_err(|_| SendError::Unserialisable)?;
        let origin = request.extensions().get();
        let Some(outbox) = origin.and_then(|OriginatingRequestId(id)| self.outbox(id)) else {
            return self.session.request(&method, params).await;
        };
        outbox.flush().await;
        outbox.call().request(&method, params).await
    }

    async fn relay(
        &self,
        id: RequestId,
        request: ServerRequest,
        withdrawn: oneshot::Receiver<()>,
    ) -> io::Result<()> {
        let answer = tokio::select! {
            biased;
            answer = self.request(request) => answer,
            _ = withdrawn => return Ok(()),
        };
        lock(&self.requests).retain(|(other, _)| *other != id);
        self.deliver(match answer {
            Ok(result) => JsonRpcMessage::response(Json::from(&*result).parse()?, id),
            Err(AskError::Refused(error)) => {
                JsonRpcMessage::error(wire::their_error(error), Some(id))
            }
            Err(other) => return Err(io::Error::other(other)),
        });
        Ok(())
    }
}

/// The service, which runs calls in place of their stand-ins.
struct Runner<H> {
    handler: H,
    shared: Arc<Shared>,
}

/// Takes a call off the list when it ends, even by a panic.
struct RunningGuard<'l>(&'l Shared, &'l RequestId);

impl RunningGuard<'_> {
    fn take(&self) -> Option<Running> {
        let RequestId::Number(id) = self.1 else {
            return None;
        };
        lock(&self.0.calls).remove(id)
    }
}

impl Drop for RunningGuard<'_> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<H: ServerHandler> Service<RoleServer> for Runner<H> {
    async fn handle_request(
        &self,
        _: ClientRequest,
        context: RequestContext<RoleServer>,
    ) -> Result<ServerResult, ErrorData> {
        let guard = RunningGuard(&self.shared, &context.id);
        if let Some(outbox) = self.shared.outbox(&context.id) {
            let returned = super::run(&self.handler, outbox.call(), context.peer).await;
            outbox.flush().await;
            if let Some(running) = guard.take() {
                let _ = running.outcome.send(returned);
            }
        }
        Ok(ServerResult::empty(()))
    }

    async fn handle_notification(
        &self,
        notification: ClientNotification,
        mut context: NotificationContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        let _permit = context
            .extensions
            .remove::<Arc<tokio::sync::OwnedSemaphorePermit>>();
        self.handler
            .handle_notification(notification, context)
            .await
    }

    fn get_info(&self) -> ServerConfig {
        ServerHandler::get_info(&self.handler)
    }
}

struct ToSession {
    shared: Arc<Shared>,
    received: mpsc::UnboundedReceiver<ClientJsonRpcMessage>,
}

impl Transport<RoleServer> for ToSession {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let shared = self.shared.clone();
        // Each send is a task of its own, so a request is listed now, ahead of any cancellation of it.
        let sending: Option<mcp_session_driver::BoxFuture<_>> = match message {
            JsonRpcMessage::Request(request) => {
                let (withdraw, withdrawn) = oneshot::channel();
                lock(&shared.requests).push((request.id.clone(), withdraw));
                Some(Box::pin(async move {
                    shared.relay(request.id, request.request, withdrawn).await
                }))
            }
            JsonRpcMessage::Notification(message) => Some(Box::pin(async move {
                shared.notify(message.notification).await
            })),
            // The response to a stand-in.
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => None,
        };
        async move {
            match sending {
                Some(sending) => sending.await,
                None => Ok(()),
            }
        }
    }

    fn receive(&mut self) -> impl Future<Output = Option<ClientJsonRpcMessage>> + Send {
        self.received.recv()
    }

    fn close(&mut self) -> impl Future<Output = io::Result<()>> + Send {
        ready(Ok(()))
    }
}
