//! Turns an HTTP request into a pipe (RFC 6455, section 4.2).

use mcp_session_core::server::{Caller, Reason, Refusal, RequestHead};
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::Role;

use super::Server;
use super::lifecycle::Ticket;
use super::pipe::Opened;
use crate::pipe::Link;
use crate::pipe::websocket::{Frames, SUBPROTOCOL};
use crate::runtime::{Runtime, Socket};

/// A switch to WebSocket that has been agreed to. Dropping it ends its session.
pub struct Upgrade {
    server: Server,
    opened: Opened,
    accept: String,
    names_subprotocol: bool,
}

impl Upgrade {
    /// The headers of the `101 Switching Protocols` response.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-accept", &self.accept),
        ]
        .into_iter()
        .chain(
            self.names_subprotocol
                .then_some(("sec-websocket-protocol", SUBPROTOCOL)),
        )
    }

    /// Serves the client on `socket`, once the host has sent the response. This needs a task to itself.
    pub async fn serve(self, runtime: impl Runtime, socket: impl Socket) {
        let ticket = Ticket::new(&self.server);
        ticket.wake_on_shutdown().await;
        self.run(runtime, socket, Vec::new(), Vec::new()).await;
    }

    pub(super) fn response(&self) -> Vec<u8> {
        let lines = self
            .headers()
            .flat_map(|(name, value)| [name, ": ", value, "\r\n"]);
        String::from_iter(
            ["HTTP/1.1 101 Switching Protocols\r\n"]
                .into_iter()
                .chain(lines)
                .chain(["\r\n"]),
        )
        .into()
    }

    /// `input` is what followed the request's head, and `output` goes ahead of the first frame.
    pub(super) async fn run(
        self,
        runtime: impl Runtime,
        socket: impl Socket,
        input: Vec<u8>,
        output: Vec<u8>,
    ) {
        let frames = Frames::new(
            Role::Server,
            self.server.config().limits.message_bytes,
            input,
        );
        if let Err(cause) = self
            .server
            .run_pipe(runtime, self.opened, Link::new(socket, frames, output))
            .await
        {
            tracing::debug!(%cause, "a WebSocket ended");
        }
    }
}

impl std::fmt::Debug for Upgrade {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Upgrade").finish_non_exhaustive()
    }
}

impl Server {
    /// `head` has passed the gate and authentication.
    pub(super) fn accept_upgrade(
        &self,
        shard: usize,
        head: &RequestHead,
        caller: &Caller,
    ) -> Result<Upgrade, Refusal> {
        let require = |holds: bool, what: &str| {
            holds
                .then_some(())
                .ok_or_else(|| Reason::Upgrade.because(format!("a WebSocket upgrade needs {what}")))
        };
        let key = head.header("sec-websocket-key").unwrap_or_default();
        let has_body = head.header("transfer-encoding").is_some()
            || head.items("content-length").any(|len| len != "0");
        let offered = || head.items("sec-websocket-protocol");
        let asks_for_mcp = offered().any(|name| name == SUBPROTOCOL);
        require(
            head.items("connection")
                .any(|item| item.eq_ignore_ascii_case("upgrade")),
            "`Connection: Upgrade`",
        )?;
        require(
            head.header("sec-websocket-version") == Some("13"),
            "`Sec-WebSocket-Version: 13`",
        )?;
        require(key.len() == 24, "a Sec-WebSocket-Key of 16 bytes in base64")?;
        require(!has_body, "an empty body")?;
        require(
            asks_for_mcp || offered().next().is_none(),
            "the subprotocol `mcp`",
        )?;

        Ok(Upgrade {
            server: self.clone(),
            opened: self.open_pipe(shard, head, caller)?,
            accept: derive_accept_key(key.as_bytes()),
            names_subprotocol: asks_for_mcp,
        })
    }
}
