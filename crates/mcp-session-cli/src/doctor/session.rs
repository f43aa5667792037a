//! Builds the requests that follow an opening, in its dialect.

use std::cell::Cell;

use http::Method;
use mcp_session_core::{Dialect, Version, mirror};
use serde_json::{Value, json};
use url::Url;

use super::request::Request;

/// What a client knows after its opening. Without an ID or an `endpoint` URL, the server keeps no session.
pub(super) struct Session {
    dialect: Dialect,
    url: Url,
    id: Option<String>,
    /// The value of `MCP-Protocol-Version`, for a client that sends it.
    version: Option<String>,
    last_request_id: Cell<u64>,
}

impl Session {
    /// The state of a client that has sent nothing yet.
    pub(super) fn new(dialect: Dialect, url: &Url) -> Self {
        let is_stateless = dialect == Dialect::Stateless;
        Self {
            dialect,
            url: url.clone(),
            id: None,
            version: is_stateless.then(|| Version::V2026_07_28.to_string()),
            last_request_id: Cell::new(0),
        }
    }

    /// Takes what the reply to `initialize` settled.
    pub(super) fn settle(&mut self, url: &Url, id: Option<&str>, version: Option<&str>) {
        self.url = url.clone();
        self.id = id.map(str::to_owned);
        self.version = version.map(str::to_owned);
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(super) fn has_id(&self) -> bool {
        self.id.is_some()
    }

    pub(super) fn initialize(&self, version: Version) -> Request {
        let params = json!({
            "protocolVersion": version.as_str(),
            "capabilities": {},
            "clientInfo": client_info(),
        });
        self.request("initialize", params)
    }

    /// A request that any server answers, and that changes nothing.
    pub(super) fn ping(&self) -> Request {
        match self.dialect {
            Dialect::Stateless => self.request("server/discover", json!({})),
            _ => self.request("ping", json!({})),
        }
    }

    pub(super) fn request(&self, method: &str, mut params: Value) -> Request {
        let id = self.last_request_id.get() + 1;
        self.last_request_id.set(id);
        let is_stateless = self.dialect == Dialect::Stateless;
        if is_stateless {
            let meta = &mut params["_meta"];
            meta["io.modelcontextprotocol/protocolVersion"] = json!(self.version);
            meta["io.modelcontextprotocol/clientInfo"] = client_info();
            meta["io.modelcontextprotocol/clientCapabilities"] = json!({});
        }
        let message = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let mut request = self.identify(Request::post(&self.url, message));
        if is_stateless {
            request = request.with("mcp-method", method);
            if let Some(name) = params["name"].as_str() {
                request = request.with("mcp-name", &mirror::encode(name));
            }
        }
        request
    }

    pub(super) fn notification(&self, method: &str, params: Value) -> Request {
        let message = json!({"jsonrpc": "2.0", "method": method, "params": params});
        self.identify(Request::post(&self.url, message))
    }

    pub(super) fn listen(&self) -> Request {
        self.identify(Request::listen(&self.url))
    }

    pub(super) fn delete(&self) -> Request {
        self.identify(Request::new(Method::DELETE, &self.url))
    }

    fn identify(&self, mut request: Request) -> Request {
        if let Some(id) = &self.id {
            request = request.with("mcp-session-id", id);
        }
        if let Some(version) = &self.version {
            request = request.with("mcp-protocol-version", version);
        }
        request
    }
}

fn client_info() -> Value {
    json!({"name": "mcp-session doctor", "version": env!("CARGO_PKG_VERSION")})
}
