//! Reads an event stream, and notes when each part of it arrives.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::Duration;

use mcp_session_core::Json;
use mcp_session_driver::client::fetch::Body;
use serde_json::Value;
use sse_core::{SseDecoder, SseEvent};
use tokio::time::{Instant, timeout_at};

/// The doctor stops reading any response at this size.
pub(super) const MAX_BODY_BYTES: NonZeroUsize = NonZeroUsize::new(16 << 20).unwrap();

#[derive(Clone, Debug)]
pub(super) struct Event {
    pub(super) name: String,
    /// The last ID that the stream has given.
    pub(super) id: Option<String>,
    pub(super) data: String,
    pub(super) arrived: Instant,
}

impl Event {
    /// The JSON-RPC message, or null if the event has none.
    pub(super) fn message(&self) -> Value {
        parse(&self.data)
    }

    /// Whether the event only gives the client an ID to resume from.
    pub(super) fn is_priming(&self) -> bool {
        self.data.trim().is_empty()
    }

    pub(super) fn is_response_to(&self, id: &Value) -> bool {
        let message = self.message();
        message.get("method").is_none() && message.get("id") == Some(id)
    }
}

/// The value of a peer's JSON, or null if it is none.
pub(super) fn parse(text: &str) -> Value {
    let json = Json::new(text.trim_start_matches('\u{feff}'));
    json.and_then(Json::parse).unwrap_or_default()
}

/// Why a stream gave nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// The response ended, or its connection broke.
    Ended,
    /// The doctor stopped waiting or reading. The stream may still be open.
    GaveUp,
}

/// An open event stream. Dropping it cuts the connection.
pub(super) struct Events {
    body: Body,
    decoder: SseDecoder,
    decoded: VecDeque<Event>,
    bytes_read: usize,
    retry: Option<Duration>,
}

impl Events {
    pub(super) fn new(body: Body) -> Self {
        Self {
            body,
            decoder: SseDecoder::with_limit(MAX_BODY_BYTES),
            decoded: VecDeque::new(),
            bytes_read: 0,
            retry: None,
        }
    }

    pub(super) async fn next(&mut self, until: Instant) -> Result<Event, Stop> {
        loop {
            if let Some(event) = self.decoded.pop_front() {
                return Ok(event);
            }
            self.read(until).await?;
        }
    }

    pub(super) async fn response_to(&mut self, id: &Value, until: Instant) -> Result<Value, Stop> {
        loop {
            let event = self.next(until).await?;
            if event.is_response_to(id) {
                return Ok(event.message());
            }
        }
    }

    /// Waits for any bytes at all, since a keep-alive is a comment and makes no event.
    pub(super) async fn read(&mut self, until: Instant) -> Result<Vec<u8>, Stop> {
        if self.bytes_read > MAX_BODY_BYTES.get() {
            return Err(Stop::GaveUp);
        }
        let read = timeout_at(until, self.body.chunk()).await;
        let Ok(Some(bytes)) = read.map_err(|_| Stop::GaveUp)? else {
            return Err(Stop::Ended);
        };
        self.bytes_read += bytes.len();
        self.decode(&bytes);
        Ok(bytes)
    }

    /// The messages that have been read and not yet taken.
    pub(super) fn take_messages(&mut self) -> Vec<Value> {
        let messages = self.decoded.drain(..).map(|event| event.message());
        messages
            .filter(|message| message.get("jsonrpc").is_some())
            .collect()
    }

    fn decode(&mut self, mut bytes: &[u8]) {
        let arrived = Instant::now();
        while let Some(decoded) = self.decoder.next(&mut bytes) {
            match decoded {
                Ok(SseEvent::Message(event)) => self.decoded.push_back(Event {
                    name: event.event.into_owned(),
                    id: event.last_event_id.as_deref().map(str::to_owned),
                    data: event.data,
                    arrived,
                }),
                Ok(SseEvent::Retry(millis)) => {
                    self.retry = Some(Duration::from_millis(millis.into()));
                }
                // Reading stops at the same limit.
                Err(_too_large) => {}
            }
        }
    }

    /// How long the server wants a client to wait before it reconnects.
    pub(super) fn retry(&self) -> Option<Duration> {
        self.retry
    }
}
