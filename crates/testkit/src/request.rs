//! Builds requests.

use serde_json::{Value, json};

use crate::rpc::STATELESS;

#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn new(method: &str) -> Self {
        let request = Self {
            method: method.into(),
            target: "/mcp".into(),
            headers: Vec::new(),
            body: Vec::new(),
        };
        request.header("Host", "localhost")
    }

    pub fn get() -> Self {
        Self::new("GET").header("Accept", "text/event-stream")
    }

    pub fn post(message: &Value) -> Self {
        Self::post_bytes(message.to_string())
    }

    pub fn post_bytes(body: impl Into<Vec<u8>>) -> Self {
        let request = Self {
            body: body.into(),
            ..Self::new("POST")
        };
        request
            .header("Content-Type", "application/json")
            .header("Accept", "application/json, text/event-stream")
    }

    /// `message` with the `_meta` and headers of 2026-07-28.
    pub fn stateless(message: &Value) -> Self {
        let mut message = message.clone();
        let meta = &mut message["params"]["_meta"];
        meta["io.modelcontextprotocol/protocolVersion"] = STATELESS.into();
        if meta["io.modelcontextprotocol/clientCapabilities"].is_null() {
            meta["io.modelcontextprotocol/clientCapabilities"] =
                json!({ "sampling": {}, "roots": {} });
        }
        let method = message["method"].as_str().unwrap_or_default();
        let request = Self::post(&message)
            .header("MCP-Protocol-Version", STATELESS)
            .header("Mcp-Method", method);
        match message["params"]["name"]
            .as_str()
            .or(message["params"]["uri"].as_str())
        {
            Some(name) => request.header("Mcp-Name", name),
            None => request,
        }
    }

    pub fn to(self, target: &str) -> Self {
        Self {
            target: target.into(),
            ..self
        }
    }

    /// Sets a header, in place of any of that name.
    pub fn header(self, name: &str, value: &str) -> Self {
        self.without(name).also(name, value)
    }

    /// Adds a header, beside any of that name.
    pub fn also(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers
            .retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self
    }

    pub fn session(self, id: &str) -> Self {
        self.header("Mcp-Session-Id", id)
    }

    pub fn after(self, cursor: &str) -> Self {
        self.header("Last-Event-ID", cursor)
    }

    pub fn by(self, principal: &str) -> Self {
        self.header("Authorization", &format!("Bearer {principal}"))
    }

    /// The head, with the body's length unless it has framing headers of its own.
    pub fn head(&self) -> String {
        let framed = self.headers.iter().any(|(name, _)| {
            ["content-length", "transfer-encoding"].contains(&&*name.to_lowercase())
        });
        let length = if framed || self.method != "POST" {
            String::new()
        } else {
            format!("Content-Length: {}\r\n", self.body.len())
        };
        let lines: String = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        format!(
            "{} {} HTTP/1.1\r\n{lines}{length}\r\n",
            self.method, self.target
        )
    }

    pub fn bytes(&self) -> Vec<u8> {
        [self.head().as_bytes(), &self.body].concat()
    }

    /// The same request in chunks of `size`, with an extension and a trailer.
    pub fn chunked(self, size: usize) -> Self {
        let chunk = |data: &[u8]| {
            [
                format!("{:X};x=y\r\n", data.len()).as_bytes(),
                data,
                b"\r\n",
            ]
            .concat()
        };
        let body = self
            .body
            .chunks(size)
            .flat_map(chunk)
            .chain(*b"0\r\nX-Trailer: 1\r\n\r\n")
            .collect();
        Self { body, ..self }.header("Transfer-Encoding", "chunked")
    }
}
