//! A request outside any handshake. Its `Peer` reaches its own response, and nothing else.

use std::future::{pending, ready};
use std::io;
use std::sync::Arc;

use mcp_session_driver::{Call, Reply, RpcError};
use rmcp::model::{ClientJsonRpcMessage, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::service::serve_directly;
use rmcp::transport::Transport;
use rmcp::{RoleServer, ServerHandler};

use super::incoming;
use super::outbox::Outbox;

/// Only a running service has a `Peer`. The handler runs beside that service and not in it, so a call that
/// never waits is answered on its connection's task.
pub(super) async fn serve(handler: &impl ServerHandler, call: &Call) -> Result<Reply, RpcError> {
    let outbox = Outbox::new(call);
    let service = serve_directly(Idle, ToCall(outbox.clone()), Some(incoming::client(call)));
    let returned = super::run(handler, call, service.peer().clone()).await;
    outbox.flush().await;
    returned
}

struct Idle;

impl ServerHandler for Idle {}

struct ToCall(Arc<Outbox>);

impl Transport<RoleServer> for ToCall {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let outbox = self.0.clone();
        async move {
            let JsonRpcMessage::Notification(message) = message else {
                return Err(io::Error::other(mcp_session_driver::AskError::NoRoute));
            };
            outbox.send(message.notification).await
        }
    }

    fn receive(&mut self) -> impl Future<Output = Option<ClientJsonRpcMessage>> + Send {
        pending()
    }

    fn close(&mut self) -> impl Future<Output = io::Result<()>> + Send {
        ready(Ok(()))
    }
}
