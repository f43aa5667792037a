//! A request as a check describes it.

use http::Method;
use mcp_session_core::mask;
use serde_json::Value;
use url::{Position, Url};

pub(super) const JSON: &str = "application/json";
pub(super) const EVENT_STREAM: &str = "text/event-stream";
const BOTH_FORMS: &str = "application/json, text/event-stream";

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: Method,
    pub(super) url: Url,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) message: Option<Value>,
    /// Whether it goes without the user's headers.
    pub(super) anonymous: bool,
}

impl Request {
    pub(super) fn new(method: Method, url: &Url) -> Self {
        Self {
            method,
            url: url.clone(),
            headers: Vec::new(),
            message: None,
            anonymous: false,
        }
    }

    pub(super) fn post(url: &Url, message: Value) -> Self {
        let mut request = Self::new(Method::POST, url);
        request.message = Some(message);
        request
            .with("content-type", JSON)
            .with("accept", BOTH_FORMS)
    }

    /// A GET for an event stream.
    pub(super) fn listen(url: &Url) -> Self {
        Self::new(Method::GET, url).with("accept", EVENT_STREAM)
    }

    /// Sets a header, in place of any earlier value.
    pub(super) fn with(self, name: &'static str, value: &str) -> Self {
        let mut request = self.without(name);
        request.headers.push((name, value.to_owned()));
        request
    }

    pub(super) fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(present, _)| *present != name);
        self
    }

    pub(super) fn anonymous(mut self) -> Self {
        self.anonymous = true;
        self
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(present, _)| *present == name);
        found.map(|(_, value)| value.as_str())
    }

    /// The JSON-RPC ID, if the message expects a response.
    pub(super) fn id(&self) -> Option<&Value> {
        self.message.as_ref()?.get("id")
    }

    /// One line for a report, with the headers that set this request apart, and no payload.
    pub(super) fn describe(&self) -> String {
        let target = &self.url[Position::BeforePath..];
        let mut line = format!("{} {}", self.method, mask::url(target));
        if let Some(method) = self.message.as_ref().and_then(|it| it["method"].as_str()) {
            line += &format!(" {method}");
        }
        for (name, value) in &self.headers {
            let is_routine = matches!(*name, "content-type" | "mcp-protocol-version" | "mcp-name");
            if !is_routine && value != BOTH_FORMS {
                line += &format!(", {name}: {}", mask::header(name, value));
            }
        }
        line
    }
}
