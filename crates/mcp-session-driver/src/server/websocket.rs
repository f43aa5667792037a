//! Turns an HTTP request into a pipe (RFC 6455, section 4.2).

use mcp_session_core::server::{self as core, Holder, Refusal};
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::Role;

use super::Server;
use super::lifecycle::Registration;
use super::pipe::{self, OpenPipe};
use crate::pipe::FramedSocket;
use crate::pipe::websocket::Frames;
use crate::runtime::{Runtime, Socket};

/// A switch to WebSocket that has been agreed to. Dropping it ends its session.
pub struct Upgrade {
    server: Server,
    pipe: OpenPipe,
    holder: Holder,
    accept: String,
    subprotocol: Option<&'static str>,
}

impl Upgrade {
    /// Opens the session, in `shard`.
    pub(super) fn agree(
        server: &Server,
        shard: usize,
        request: &core::Upgrade,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            server: server.clone(),
            pipe: OpenPipe::new(server, shard, request.head(), request.caller())?,
            holder: server.0.gate.holder_of(request.head(), request.caller()),
            accept: derive_accept_key(request.key().as_bytes()),
            subprotocol: request.subprotocol(),
        })
    }

    /// The headers of the `101 Switching Protocols` response.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let always = [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-accept", self.accept.as_str()),
        ];
        let subprotocol = self
            .subprotocol
            .map(|name| ("sec-websocket-protocol", name));
        always.into_iter().chain(subprotocol)
    }

    /// Serves the client on `socket`, once the host has sent the response.
    pub async fn serve(self, runtime: impl Runtime, socket: impl Socket) {
        let registration = Registration::for_connection(&self.server, self.holder.clone());
        self.run(runtime, socket, registration, Vec::new(), Vec::new())
            .await;
    }

    /// Sends the response on a connection of our own, and serves the client there. `input` is what
    /// followed the request's head.
    pub(super) async fn take_over(
        self,
        runtime: impl Runtime,
        socket: impl Socket,
        mut registration: Registration,
        input: Vec<u8>,
    ) {
        let mut response = String::from("HTTP/1.1 101 Switching Protocols\r\n");
        for (name, value) in self.headers() {
            response.extend([name, ": ", value, "\r\n"]);
        }
        response += "\r\n";
        registration.set_holder(&self.holder);
        registration.set_idle(false);
        self.run(runtime, socket, registration, input, response.into())
            .await;
    }

    /// `output` goes ahead of the first frame.
    async fn run(
        self,
        runtime: impl Runtime,
        socket: impl Socket,
        registration: Registration,
        input: Vec<u8>,
        output: Vec<u8>,
    ) {
        let limit = self.server.config().limits.message_bytes;
        let framed = FramedSocket::new(socket, Frames::new(Role::Server, limit, input), output);
        if let Err(cause) = pipe::run(runtime, registration, self.pipe, framed).await {
            tracing::debug!(%cause, "a WebSocket ended");
        }
    }
}

impl std::fmt::Debug for Upgrade {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Upgrade").finish_non_exhaustive()
    }
}
