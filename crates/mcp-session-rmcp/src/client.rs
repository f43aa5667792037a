//! rmcp's typed client, over ours.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use mcp_session_driver::BoxFuture;
use mcp_session_tokio::client::{
    Call, CallId, Client, Error, Event, Notification, Options, Request, RpcError, ServerInfo,
    ServerRequest, json,
};
use rmcp::model::{
    self, ClientJsonRpcMessage, ClientNotification, ClientRequest, ClientResult, GetMeta,
    JsonRpcMessage, ProgressToken, RequestId, ServerJsonRpcMessage, ServerNotification,
    ServerPeerInfo,
};
use rmcp::service::{RequestContext, RunningService, serve_directly};
use rmcp::transport::Transport;
use rmcp::{ClientHandler, Peer, RoleClient, Service};
use tokio::sync::{mpsc, oneshot, watch};

use crate::wire::{self, Untyped};

/// Connects to `url`, and gives rmcp's typed client for it. Ours finds the dialect, resumes broken streams
/// and plays input rounds. `handler` introduces the application and answers the server; `()` will do.
///
/// A call that fails on the way gives `ServiceError::TransportSend`, which holds our [`Error`].
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let client = mcp_session_rmcp::connect((), "http://127.0.0.1:8808/mcp").await?;
/// for tool in client.list_all_tools().await? {
///     println!("{}", tool.name);
/// }
/// client.cancel().await?;
/// # Ok(())
/// # }
/// ```
pub async fn connect<H: ClientHandler>(
    handler: H,
    url: &str,
) -> Result<RunningService<RoleClient, Arc<H>>, Error> {
    connect_by(handler, |options| Client::connect_with(url, options)).await
}

/// Like [`connect`], with `open` making the connection. It may add to the options that it is given, but
/// they already answer the server's requests. As in rmcp, calls have no time-out unless they set one.
///
/// ```no_run
/// use mcp_session_tokio::client::{Client, Error};
///
/// # async fn run() -> Result<(), Error> {
/// let url = "http://127.0.0.1:8808/mcp";
/// let client =
///     mcp_session_rmcp::connect_by((), |options| Client::connect_with(url, options.header("X-Tenant", "blue"))).await?;
/// # Ok(())
/// # }
/// ```
pub async fn connect_by<H: ClientHandler, F: Future<Output = Result<Client, Error>>>(
    handler: H,
    open: impl FnOnce(Options) -> F,
) -> Result<RunningService<RoleClient, Arc<H>>, Error> {
    let (info, handler) = (ClientHandler::get_info(&handler), Arc::new(handler));
    let (started, peer) = watch::channel(None);
    let (answering, next_id) = (handler.clone(), Arc::new(AtomicI64::new(0)));
    let options = Options::new()
        .configure(|config| {
            config.client_info = json!(info.client_info);
            config.call_timeout = Duration::MAX;
            config.max_call_time = Duration::MAX;
        })
        .on_request(json!(info.capabilities), move |request| {
            let id = RequestId::Number(next_id.fetch_add(1, Ordering::Relaxed));
            answer(answering.clone(), peer.clone(), id, request)
        });
    let client = open(options).await?;
    let server = peer_info(&client.server()).map_err(bad_reply)?;
    let (inbox, received) = mpsc::channel(32);
    let service = serve_directly(
        handler,
        Bridge {
            client,
            calls: HashMap::new(),
            inbox,
            received,
        },
        Some(server),
    );
    started.send_replace(Some(service.peer().clone()));
    Ok(service)
}

fn peer_info(server: &ServerInfo) -> serde_json::Result<ServerPeerInfo> {
    let version = serde_json::from_value(server.version().as_str().into())?;
    let mut info = ServerPeerInfo::new(version, server.capabilities().parse()?);
    info.server_info = server.implementation().and_then(|json| json.parse().ok());
    info.instructions = server
        .result()
        .get("instructions")
        .and_then(|json| json.parse().ok());
    info.meta = server
        .result()
        .get("_meta")
        .and_then(|json| json.parse().ok());
    Ok(info)
}

/// This goes round rmcp's service, which would refuse the requests of a 2026-07-28 input round.
async fn answer(
    handler: Arc<impl ClientHandler>,
    mut peer: watch::Receiver<Option<Peer<RoleClient>>>,
    id: RequestId,
    request: ServerRequest,
) -> Result<ClientResult, RpcError> {
    let peer = peer
        .wait_for(Option::is_some)
        .await
        .ok()
        .and_then(|peer| peer.clone());
    let mut context =
        RequestContext::new(id, peer.ok_or_else(|| RpcError::internal(Error::Closed))?);
    let mut request: model::ServerRequest =
        wire::typed(request.method(), Some(request.params())).map_err(RpcError::invalid_params)?;
    context.meta = std::mem::take(request.get_meta_mut());
    // This future is dropped if the server withdraws. The handler runs on, and sees its token cancelled.
    let _withdrawn = context.ct.clone().drop_guard();
    let answered =
        tokio::spawn(async move { handler.handle_request(request, context).await }).await;
    answered
        .map_err(|_| RpcError::internal("request handler panicked"))?
        .map_err(wire::our_error)
}

fn bad_reply(fault: serde_json::Error) -> Error {
    Error::BadReply(format!("rmcp cannot read it: {fault}"))
}

fn untyped(message: &impl serde::Serialize) -> Result<Untyped, Error> {
    Untyped::of(message).map_err(|fault| Error::Invalid(fault.to_string()))
}

struct Bridge {
    client: Client,
    /// By rmcp's ID. Dropping the sender cancels the call.
    calls: HashMap<RequestId, (CallId, oneshot::Sender<()>)>,
    inbox: mpsc::Sender<News>,
    received: mpsc::Receiver<News>,
}

enum News {
    Message(Box<ServerJsonRpcMessage>),
    Ended(RequestId),
}

impl Bridge {
    /// The message is on its way when this returns, so messages leave in rmcp's order.
    fn start(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> Result<BoxFuture<Result<(), Error>>, Error> {
        match message {
            JsonRpcMessage::Request(request) => {
                return self.start_call(request.id, &request.request);
            }
            JsonRpcMessage::Notification(message) => match message.notification {
                ClientNotification::CancelledNotification(cancelled) => {
                    cancelled
                        .params
                        .request_id
                        .and_then(|id| self.calls.remove(&id));
                }
                notification => {
                    let Untyped { method, params } = untyped(&notification)?;
                    let sending = self.client.start(Request::notification(method, params));
                    return Ok(Box::pin(async { sending.finish().await.map(drop) }));
                }
            },
            // The service is given no requests.
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => {}
        }
        Ok(Box::pin(async { Ok(()) }))
    }

    fn start_call(
        &mut self,
        id: RequestId,
        request: &ClientRequest,
    ) -> Result<BoxFuture<Result<(), Error>>, Error> {
        let Untyped { method, params } = untyped(request)?;
        let call = self.client.start(Request::new(method, params));
        let (token, inbox, (cancel, cancelled)) = (
            request.get_meta().get_progress_token(),
            self.inbox.clone(),
            oneshot::channel(),
        );
        self.calls.insert(id.clone(), (call.id(), cancel));
        Ok(Box::pin(async move {
            let followed = tokio::select! {
                followed = follow(call, &id, token, &inbox) => followed,
                _ = cancelled => Ok(()),
            };
            let _ = inbox.send(News::Ended(id)).await;
            followed
        }))
    }

    fn translate(&self, notification: &Notification) -> serde_json::Result<ServerNotification> {
        let mut typed: ServerNotification =
            wire::typed(notification.method(), Some(notification.params()))?;
        // The server names a subscription by our client's ID for its request, and rmcp knows its own.
        if typed.get_meta().subscription_id().is_some()
            && let Some((id, _)) = self
                .calls
                .iter()
                .find(|(_, (call, _))| Some(*call) == notification.call())
        {
            typed.get_meta_mut().set_subscription_id(id.clone());
        }
        Ok(typed)
    }
}

/// Hands rmcp a call's progress and outcome, under rmcp's token and ID.
async fn follow(
    mut call: Call,
    id: &RequestId,
    token: Option<ProgressToken>,
    inbox: &mpsc::Sender<News>,
) -> Result<(), Error> {
    let deliver = async |message| {
        inbox
            .send(News::Message(Box::new(message)))
            .await
            .map_err(|_| Error::Closed)
    };
    while let Some(progress) = call.progress().await {
        let typed = wire::typed("notifications/progress", Some(progress.params()));
        if let (Ok(ServerNotification::ProgressNotification(mut progress)), Some(token)) =
            (typed, &token)
        {
            progress.params.progress_token = token.clone();
            deliver(JsonRpcMessage::notification(
                ServerNotification::ProgressNotification(progress),
            ))
            .await?;
        }
    }
    let outcome = match call.finish().await {
        Ok(reply) => {
            let mut result = reply.parse().map_err(bad_reply)?;
            if let model::ServerResult::SubscriptionsListenResult(ended) = &mut result {
                ended.meta.set_subscription_id(id.clone());
            }
            JsonRpcMessage::response(result, id.clone())
        }
        // 2026-07-28 gives some errors these statuses. With any other, the status is what matters.
        Err(error) => match error.rpc() {
            Some(refusal) if matches!(error.status(), None | Some(400 | 404)) => {
                JsonRpcMessage::error(wire::their_error(refusal.clone()), Some(id.clone()))
            }
            _ => return Err(error),
        },
    };
    deliver(outcome).await
}

impl Transport<RoleClient> for Bridge {
    type Error = Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let sending = self.start(message);
        async { sending?.await }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let mut is_open = true;
        // An outcome that came just before a pipe closed is still on its way here.
        while is_open || !self.calls.is_empty() {
            // Events go first, so that a call's outcome does not overtake its logs.
            tokio::select! {
                biased;
                event = self.client.next_event(), if is_open => match event {
                    Some(Event::Notification(notification)) => match self.translate(&notification) {
                        Ok(typed) => return Some(JsonRpcMessage::notification(typed)),
                        Err(fault) => tracing::warn!(%fault, "dropped a notification that rmcp cannot read"),
                    },
                    Some(event) => tracing::warn!(?event, "the client has news that rmcp has no message for"),
                    None => is_open = false,
                },
                news = self.received.recv() => match news? {
                    News::Message(message) => return Some(*message),
                    News::Ended(id) => _ = self.calls.remove(&id),
                },
            }
        }
        None
    }

    async fn close(&mut self) -> Result<(), Error> {
        self.client.close().await;
        Ok(())
    }
}
