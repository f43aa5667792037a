//! Turns an HTTP request into a pipe (RFC 6455, section 4.2).

use mcp_session_core::server::{Caller, Reason, Refusal, RequestHead};
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::Role;

use super::Server;
use super::pipe::Opened;
use crate::pipe::Link;
use crate::pipe::websocket::{Frames, SUBPROTOCOL};
use crate::runtime::{Runtime, Socket};

/// An upgrade that has been agreed to, and whose response is still to be sent.
pub(super) struct Upgrade {
    opened: Opened,
    response: String,
}

#[inline]
pub(super) fn is_upgrade(head: &RequestHead) -> bool {
    head.method() == "GET" && list(head, "upgrade").any(|protocol| protocol.eq_ignore_ascii_case("websocket"))
}

fn list<'h>(head: &'h RequestHead, name: &'h str) -> impl Iterator<Item = &'h str> {
    let lines = head.headers().filter(move |(other, _)| *other == name);
    lines.flat_map(|(_, value)| value.split(',')).map(str::trim_ascii).filter(|item| !item.is_empty())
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
                .ok_or_else(|| Reason::Framing.because(format!("a WebSocket upgrade needs {what}")))
        };
        let key = head.header("sec-websocket-key").unwrap_or_default();
        let has_body =
            head.header("transfer-encoding").is_some() || list(head, "content-length").any(|len| len != "0");
        let offered = || list(head, "sec-websocket-protocol");
        let asks_for_mcp = offered().any(|name| name == SUBPROTOCOL);
        require(
            list(head, "connection").any(|item| item.eq_ignore_ascii_case("upgrade")),
            "`Connection: Upgrade`",
        )?;
        require(head.header("sec-websocket-version") == Some("13"), "`Sec-WebSocket-Version: 13`")?;
        require(key.len() == 24, "a Sec-WebSocket-Key of 16 bytes in base64")?;
        require(!has_body, "an empty body")?;
        require(asks_for_mcp || offered().next().is_none(), "the subprotocol `mcp`")?;

        let mut response = format!(
            "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept: {}\r\n",
            derive_accept_key(key.as_bytes())
        );
        if asks_for_mcp {
            response.extend(["sec-websocket-protocol: ", SUBPROTOCOL, "\r\n"]);
        }
        Ok(Upgrade { opened: self.open_pipe(shard, head, caller)?, response: response + "\r\n" })
    }

    /// `input` is what followed the request's head.
    pub(super) async fn serve_websocket(
        &self,
        runtime: impl Runtime,
        socket: impl Socket,
        upgrade: Upgrade,
        input: Vec<u8>,
    ) {
        let frames = Frames::new(Role::Server, self.config().limits.message_bytes, input);
        let link = Link::new(socket, frames, upgrade.response.into());
        if let Err(cause) = self.run_pipe(runtime, upgrade.opened, link).await {
            tracing::debug!(%cause, "a WebSocket ended");
        }
    }
}
