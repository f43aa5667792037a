//! The checks on a request to switch to WebSocket (RFC 6455, section 4.2.1).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::server::http::Header;
use crate::server::{Caller, Reason, Refusal, RequestHead};

/// A request for a WebSocket that has passed the gate. The host
/// [opens a pipe](crate::server::Endpoint::open_pipe) for it, and answers with status 101.
#[derive(Debug)]
pub struct Upgrade {
    head: RequestHead,
    caller: Caller,
    subprotocol: Option<&'static str>,
}

impl Upgrade {
    /// The subprotocol that MCP clients ask for.
    pub const SUBPROTOCOL: &str = "mcp";

    pub(super) fn check(head: &RequestHead, caller: Caller) -> Result<Self, Refusal> {
        if !head.wants_websocket() || !head.lists(Header::Connection, "upgrade") {
            return Err(needs("`Connection: Upgrade`"));
        }
        if head.single("sec-websocket-version") != Some("13") {
            return Err(needs("`Sec-WebSocket-Version: 13`"));
        }
        let key = head.single("sec-websocket-key").unwrap_or_default();
        if !STANDARD.decode(key).is_ok_and(|key| key.len() == 16) {
            return Err(needs("a Sec-WebSocket-Key of 16 bytes in base64"));
        }
        let has_length = head
            .get(Header::ContentLength)
            .is_some_and(|len| len != "0");
        if has_length || head.get(Header::TransferEncoding).is_some() {
            return Err(needs("an empty body"));
        }
        Ok(Self {
            subprotocol: Self::choose_subprotocol(head)?,
            head: head.clone(),
            caller,
        })
    }

    /// The subprotocol to name in the response, or `None` if the client offered none. This is the
    /// only check that is left where the platform does the handshake.
    pub fn choose_subprotocol(head: &RequestHead) -> Result<Option<&'static str>, Refusal> {
        let mut offered = head.items("sec-websocket-protocol").peekable();
        if offered.peek().is_none() {
            Ok(None)
        } else if offered.any(|name| name == Self::SUBPROTOCOL) {
            Ok(Some(Self::SUBPROTOCOL))
        } else {
            Err(needs("the subprotocol `mcp`"))
        }
    }

    /// The request's head.
    pub fn head(&self) -> &RequestHead {
        &self.head
    }

    /// Who sent it.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// The key from which the response's `Sec-WebSocket-Accept` is derived.
    pub fn key(&self) -> &str {
        self.head.single("sec-websocket-key").unwrap_or_default()
    }

    /// The subprotocol to name in the response.
    pub fn subprotocol(&self) -> Option<&'static str> {
        self.subprotocol
    }
}

fn needs(what: &str) -> Refusal {
    Reason::Upgrade.because(format!("a WebSocket upgrade needs {what}"))
}
