//! An rmcp handler as one of ours.

mod incoming;
mod outbox;
mod parts;
mod session;
mod sessionless;

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mcp_session_driver::{
    BoxFuture, Call, Config, Handler, Message, Reply, RpcError, Server, SessionEvent, SessionId,
    json,
};
use rmcp::model::{ClientRequest, InitializeRequestParams, InitializeResult, ServerResult};
use rmcp::service::{RequestContext, ServiceRole};
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler, Service};
use session::Instance;

use crate::wire;

/// A [`Handler`] that serves each session, and each request outside one, with an rmcp handler of its own.
/// The server must run on tokio.
///
/// Each request's extensions hold its [`http::request::Parts`], as on rmcp's transport, and our [`Call`],
/// which knows the principal.
pub struct Rmcp<H: ServerHandler> {
    factory: Box<dyn Fn() -> io::Result<H> + Send + Sync>,
    sessions: Mutex<HashMap<SessionId, Arc<Instance<H>>>>,
}

impl<H: ServerHandler> Rmcp<H> {
    /// Takes the factory that rmcp's `StreamableHttpService::new` does.
    pub fn new(factory: impl Fn() -> io::Result<H> + Send + Sync + 'static) -> Self {
        Self {
            factory: Box::new(factory),
            sessions: Mutex::default(),
        }
    }

    /// The default settings, under the name and capabilities in a new handler's `get_info`.
    pub fn config(&self) -> io::Result<Config> {
        let info = ServerHandler::get_info(&(self.factory)()?);
        let mut config = Config::new(&info.server_info.name, &info.server_info.version);
        config.server_info = json!(info.server_info);
        config.capabilities = serde_json::from_value(json!(info.capabilities))?;
        Ok(config)
    }

    fn new_handler(&self) -> Result<H, RpcError> {
        (self.factory)().map_err(|error| {
            tracing::error!(%error, "the factory gave no handler");
            RpcError::internal("the server could not start a handler")
        })
    }

    /// The session's handler, which is made when it is first needed.
    fn instance(
        &self,
        server: &Server,
        message: &Message,
    ) -> Result<Option<Arc<Instance<H>>>, RpcError> {
        let Some(id) = message.session_id().or(message.pipe_id()) else {
            return Ok(None);
        };
        if let Some(instance) = lock(&self.sessions).get(&id) {
            return Ok(Some(instance.clone()));
        }
        let ended = || RpcError::from(mcp_session_driver::SendError::Gone);
        let session = server.session(id).ok_or_else(ended)?;
        let made = Arc::new(Instance::new(
            self.new_handler()?,
            session.clone(),
            message,
            server,
        ));
        let instance = lock(&self.sessions)
            .entry(id)
            .or_insert_with(|| made.clone())
            .clone();
        // The session may have ended before the instance was added, and then nothing else removes it.
        if session.info().is_none() {
            self.forget(id);
        }
        Ok(Some(instance))
    }

    fn forget(&self, id: SessionId) {
        // The handler is dropped once the lock is free.
        let _instance = lock(&self.sessions).remove(&id);
    }

    async fn serve(&self, call: Call) -> Result<Reply, RpcError> {
        match self.instance(call.server(), &call)? {
            Some(instance) if call.version().has_handshake() => {
                Box::pin(instance.serve(&call)).await
            }
            Some(instance) => sessionless::serve(instance.handler(), &call).await,
            None => sessionless::serve(&self.new_handler()?, &call).await,
        }
    }
}

impl<H: ServerHandler> Handler for Rmcp<H> {
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        Box::pin(async move { self.serve(call).await })
    }

    fn answers_everything(&self) -> bool {
        true
    }

    fn notified(&self, server: &Server, message: Message) {
        if let Ok(Some(instance)) = self.instance(server, &message) {
            instance.notify(server, message);
        }
    }

    fn session_event(&self, event: &SessionEvent) {
        if let SessionEvent::Ended(info, _) = event {
            self.forget(info.id());
        }
    }
}

impl<H: ServerHandler> std::fmt::Debug for Rmcp<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rmcp")
            .field("sessions", &lock(&self.sessions).len())
            .finish_non_exhaustive()
    }
}

/// Runs `call` to its end. Its token is cancelled when the call is, or else afterwards, as rmcp does.
async fn run(
    handler: &impl ServerHandler,
    call: &Call,
    peer: Peer<RoleServer>,
) -> Result<Reply, RpcError> {
    incoming::check_param_headers(handler, call)?;
    let (token, handling) = {
        let (request, context) = incoming::request(call, peer)?;
        RoleServer::validate_peer_request(&request).map_err(wire::our_error)?;
        (context.ct.clone(), handle(handler, request, context))
    };
    let _afterwards = token.drop_guard_ref();
    let mut handling = pin!(handling);
    let mut cancelled = pin!(call.cancelled());
    poll_fn(|cx| {
        let polled = handling.as_mut().poll(cx);
        if polled.is_pending() && !token.is_cancelled() && cancelled.as_mut().poll(cx).is_ready() {
            token.cancel();
        }
        polled.map(|returned| Reply::json(&returned.map_err(wire::our_error)?))
    })
    .await
}

fn handle(
    handler: &impl ServerHandler,
    request: ClientRequest,
    context: RequestContext<RoleServer>,
) -> impl Future<Output = Result<ServerResult, ErrorData>> {
    let handshake = match &request {
        ClientRequest::InitializeRequest(request) => {
            Some(Box::new((request.params.clone(), context.peer.clone())))
        }
        _ => None,
    };
    // This future is kilobytes long, and unboxed, every future and task around it would copy it.
    let handling = Box::pin(handler.handle_request(request, context));
    async move {
        let mut result = handling.await?;
        if let (Some(handshake), ServerResult::InitializeResult(result)) = (handshake, &mut result)
        {
            let (mut client, peer) = *handshake;
            negotiate(handler, &client, result)?;
            client.protocol_version = result.protocol_version.clone();
            peer.set_peer_info(client);
        }
        Ok(result)
    }
}

/// An overridden `initialize` need not negotiate: the version that it returns is only its fallback.
fn negotiate(
    handler: &impl ServerHandler,
    client: &InitializeRequestParams,
    result: &mut InitializeResult,
) -> Result<(), ErrorData> {
    let offered = &client.protocol_version;
    if offered.has_initialize()
        && ServerHandler::supported_protocol_versions(handler).contains(offered)
    {
        result.protocol_version = offered.clone();
    } else if !result.protocol_version.has_initialize() {
        result.protocol_version = handler.negotiate_initialize(client)?.protocol_version;
    }
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
