//! A request outside any handshake. Its `Peer` reaches its own response, and nothing else.

use std::future::{pending, ready};
use std::io;

use mcp_session_driver::{Call, Reply, RpcError};
use rmcp::model::{ClientJsonRpcMessage, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::service::serve_directly;
use rmcp::transport::Transport;
use rmcp::{RoleServer, ServerHandler};

use super::incoming;
use crate::wire::Untyped;

/// Only a running service has a `Peer`. The handler runs beside that service and not in it, so a call that
/// never waits is answered on its connection's task.
pub(super) async fn serve(handler: &impl ServerHandler, call: &Call) -> Result<Reply, RpcError> {
    let service = serve_directly(Idle, ToCall(call.clone()), Some(incoming::client(call)));
    super::run(handler, call, service.peer().clone()).await
}

struct Idle;

impl ServerHandler for Idle {}

struct ToCall(Call);

impl Transport<RoleServer> for ToCall {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let call = self.0.clone();
        async move {
            let JsonRpcMessage::Notification(message) = message else {
                return Err(io::Error::other(mcp_session_driver::AskError::NoRoute));
            };
            let Untyped { method, params } = Untyped::of_notification(&message.notification)?;
            call.notify(&method, params).await.map_err(io::Error::other)
        }
    }

    fn receive(&mut self) -> impl Future<Output = Option<ClientJsonRpcMessage>> + Send {
        pending()
    }

    fn close(&mut self) -> impl Future<Output = io::Result<()>> + Send {
        ready(Ok(()))
    }
}
