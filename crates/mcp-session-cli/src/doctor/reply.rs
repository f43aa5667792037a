//! What came back for a request.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use mcp_session_core::{RpcError, mask};
use mcp_session_driver::client::fetch::{Body, FetchError};
use mcp_session_oauth::Challenge;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::events::{Events, MAX_BODY_BYTES, parse};
use super::finding::Evidence;
use super::request::{EVENT_STREAM, Request};

/// The headers of a reply that a report shows.
const SHOWN_HEADERS: [&str; 4] = [
    "location",
    "mcp-session-id",
    "set-cookie",
    "content-encoding",
];

/// Why a request got no reply.
#[derive(Debug)]
pub(super) enum Failure {
    Transport(FetchError),
    /// No head came in this time.
    Silent(Duration),
    /// The doctor had used up its time or its requests.
    NotSent,
}

pub(super) struct Reply {
    request: Request,
    status: Result<StatusCode, Failure>,
    headers: HeaderMap,
    /// The body, unless it is an event stream.
    text: String,
    /// The body as JSON, or the response that was read from the stream, or null.
    json: Value,
    events: Option<Events>,
}

impl Reply {
    pub(super) fn failed(request: Request, failure: Failure) -> Self {
        Self {
            request,
            status: Err(failure),
            headers: HeaderMap::new(),
            text: String::new(),
            json: Value::Null,
            events: None,
        }
    }

    /// Reads the body, unless it is an event stream.
    pub(super) async fn read(
        request: Request,
        response: http::Response<Body>,
        until: Instant,
    ) -> Self {
        let (head, body) = response.into_parts();
        let mut reply = Self {
            request,
            status: Ok(head.status),
            headers: head.headers,
            text: String::new(),
            json: Value::Null,
            events: None,
        };
        if reply.is_stream() {
            reply.events = Some(Events::new(body));
        } else {
            reply.text = read_text(body, until).await;
            reply.json = parse(&reply.text);
        }
        reply
    }

    /// Reads an event stream up to the request's response, and closes it.
    pub(super) async fn finish(mut self, until: Instant) -> Self {
        if let (Some(mut events), Some(id)) = (self.events.take(), self.request.id()) {
            self.json = events.response_to(id, until).await.unwrap_or_default();
        }
        self
    }

    /// Takes the response that came on another stream, as HTTP+SSE has it.
    pub(super) fn set_response(&mut self, response: Value) {
        self.json = response;
    }

    pub(super) fn take_events(&mut self) -> Option<Events> {
        self.events.take()
    }

    pub(super) fn request(&self) -> &Request {
        &self.request
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.status.as_ref().err()
    }

    pub(super) fn status(&self) -> Option<u16> {
        self.status.as_ref().ok().map(StatusCode::as_u16)
    }

    pub(super) fn is_success(&self) -> bool {
        matches!(self.status(), Some(200..300))
    }

    /// Whether the status is one that servers give for a session that they do not know. The specification
    /// says 404, and many say 400.
    pub(super) fn denies_session(&self) -> bool {
        matches!(self.status(), Some(400 | 404)) && !self.is_method_not_found()
    }

    pub(super) fn is_method_not_found(&self) -> bool {
        self.error_code() == Some(RpcError::METHOD_NOT_FOUND)
    }

    pub(super) fn has_type(&self, media_type: &str) -> bool {
        let given = self.header("content-type").unwrap_or_default();
        given.to_ascii_lowercase().starts_with(media_type)
    }

    pub(super) fn is_stream(&self) -> bool {
        self.is_success() && self.has_type(EVENT_STREAM)
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers().find(|(it, _)| *it == name).map(|it| it.1)
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers
            .iter()
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
    }

    /// Where a redirect leads.
    pub(super) fn location(&self) -> Option<Url> {
        match self.status()? {
            301..=303 | 307 | 308 => self.request.url.join(self.header("location")?).ok(),
            _ => None,
        }
    }

    pub(super) fn challenge(&self) -> Challenge {
        Challenge::of(&self.headers)
    }

    pub(super) fn result(&self) -> Option<&Value> {
        if self.is_success() {
            self.json.get("result")
        } else {
            None
        }
    }

    pub(super) fn error_code(&self) -> Option<i64> {
        self.json["error"]["code"].as_i64()
    }

    pub(super) fn error_message(&self) -> &str {
        self.json["error"]["message"].as_str().unwrap_or(&self.text)
    }

    pub(super) fn evidence(&self) -> Evidence {
        let reply = match &self.status {
            Ok(status) => self.describe(*status),
            Err(Failure::Transport(error)) => error.to_string(),
            Err(Failure::Silent(waited)) => format!("nothing in {}", seconds(*waited)),
            Err(Failure::NotSent) => "not sent: the doctor's time or requests ran out".to_owned(),
        };
        Evidence {
            request: self.request.describe(),
            reply,
        }
    }

    /// One line for a report. It quotes errors, but never a result or a page.
    fn describe(&self, status: StatusCode) -> String {
        let mut line = status.to_string();
        for (name, value) in self.headers() {
            let is_echo = self.request.header(name) == Some(value);
            if SHOWN_HEADERS.contains(&name) && !is_echo {
                line += &format!(", {name}: {}", mask::header(name, value));
            }
        }
        if let Some(code) = self.error_code() {
            line += &format!(", error {code}: {}", self.error_message());
        } else if self.result().is_some() {
            line += ", a result";
        } else if self.is_stream() {
            line += ", an event stream";
        } else if self.has_type("text/html") {
            line += ", a web page";
        } else if status.as_u16() >= 400 && !self.text.trim().is_empty() {
            line += &format!(": {}", self.text.trim());
        }
        line
    }
}

pub(super) fn seconds(span: Duration) -> String {
    format!("{:.1} s", span.as_secs_f32())
}

/// As much of a body as comes in time and within the limit.
async fn read_text(mut body: Body, until: Instant) -> String {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_BODY_BYTES.get()
        && let Ok(Ok(Some(chunk))) = timeout_at(until, body.chunk()).await
    {
        bytes.extend(chunk);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
