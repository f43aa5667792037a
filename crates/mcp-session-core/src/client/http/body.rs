//! Reads the body of a response: JSON, an event stream or a refusal.
//!
//! Some hosted servers label JSON as an event stream, or the other way round. The first bytes tell the two
//! apart, so the label decides only where they do not.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use sse_core::{SseDecoder, SseEvent};
use ureq_proto::http::{HeaderMap, header};

use super::exchange::Break;
use super::fields;
use crate::Excerpt;
use crate::client::{Error, HttpError};

const MAX_REFUSAL_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// How the first line of an event stream starts.
const FIELD_STARTS: [&[u8]; 5] = [b":", b"data:", b"event:", b"id:", b"retry:"];

/// What the head of a successful response says of its body.
pub(super) struct Label {
    is_stream: bool,
    length: Option<u64>,
}

impl Label {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, Error> {
        let is_plain = |coding: &str| {
            let plain = ["", "identity", "none", "utf-8"];
            plain.iter().any(|plain| coding.eq_ignore_ascii_case(plain))
        };
        if let Some(coding) = fields::text(headers, header::CONTENT_ENCODING)
            && !is_plain(coding)
        {
            let coding = Excerpt(coding);
            return Err(Error::BadReply(format!(
                "it has the `Content-Encoding` {coding}, unasked"
            )));
        }
        let content_type = fields::text(headers, header::CONTENT_TYPE).unwrap_or_default();
        let media_type = content_type.split(';').next().unwrap_or_default();
        Ok(Self {
            is_stream: media_type.trim().eq_ignore_ascii_case("text/event-stream"),
            length: fields::text(headers, header::CONTENT_LENGTH)
                .and_then(|length| length.parse().ok()),
        })
    }

    pub(super) fn is_stream(&self) -> bool {
        self.is_stream
    }
}

/// What a body yields before its end.
pub(super) enum Item {
    /// It is an event stream, though its label does not say so.
    StreamStart,
    Message(String),
    /// HTTP+SSE's first event.
    Endpoint {
        reference: String,
        cursor_before: Option<Arc<str>>,
    },
    /// No more of a refusal's text is wanted.
    EnoughOfRefusal,
}

/// Reads an exchange's responses, one after another. Its cursor lasts from one to the next.
pub(super) struct BodyReader {
    max_bytes: usize,
    /// A standing stream has no request to answer, so it cannot be JSON.
    may_be_json: bool,
    state: State,
    events: Option<Box<SseDecoder>>,
    /// The server's latest `retry`.
    retry: Option<Duration>,
}

enum State {
    Nothing,
    /// Its first bytes have yet to show its form.
    Undecided {
        label: Label,
        start: SmallVec<[u8; 8]>,
    },
    Json {
        bytes: Vec<u8>,
        declared: usize,
    },
    Events,
    Refusal {
        refusal: Box<HttpError>,
        bytes: Vec<u8>,
    },
}

enum Form {
    Json,
    Events,
    Html,
}

impl BodyReader {
    pub(super) fn new(max_bytes: usize, may_be_json: bool) -> Self {
        Self {
            max_bytes,
            may_be_json,
            state: State::Nothing,
            events: None,
            retry: None,
        }
    }

    pub(super) fn last_event_id(&self) -> Option<&Arc<str>> {
        self.events.as_ref()?.last_event_id()
    }

    pub(super) fn set_last_event_id(&mut self, id: Option<Arc<str>>) {
        self.decoder().reconnect_with_id(id);
    }

    pub(super) fn retry(&self) -> Option<Duration> {
        self.retry
    }

    pub(super) fn is_in_stream(&self) -> bool {
        match &self.state {
            State::Undecided { label, .. } => label.is_stream,
            state => matches!(state, State::Events),
        }
    }

    pub(super) fn expect(&mut self, label: Label) -> Result<(), Error> {
        if !label.is_stream && label.length > Some(self.max_bytes as u64) {
            return Err(self.too_long());
        }
        let start = SmallVec::new();
        self.state = State::Undecided { label, start };
        Ok(())
    }

    pub(super) fn expect_refusal(&mut self, refusal: HttpError) {
        self.state = State::Refusal {
            refusal: Box::new(refusal),
            bytes: Vec::new(),
        };
    }

    pub(super) fn abandon(&mut self) {
        self.state = State::Nothing;
    }

    /// Takes bytes from the front of `input`, up to the next item. With `None` it has taken them all.
    pub(super) fn read(&mut self, input: &mut &[u8]) -> Result<Option<Item>, Error> {
        match &mut self.state {
            State::Nothing => Ok(None),
            State::Undecided { .. } => self.read_start(input),
            State::Events => self.read_event(input),
            State::Json { bytes, declared } => {
                let len = bytes.len() + input.len();
                if len.max(*declared) > self.max_bytes {
                    return Err(self.too_long());
                }
                // Doubling would copy a long body over and over. Memory still follows what has arrived.
                if len >= *declared / 16 {
                    bytes.reserve_exact(declared.saturating_sub(bytes.len()));
                }
                bytes.extend_from_slice(input);
                Ok(None)
            }
            State::Refusal { bytes, .. } => {
                let room = MAX_REFUSAL_BYTES - bytes.len();
                bytes.extend_from_slice(&input[..input.len().min(room)]);
                Ok((input.len() > room).then_some(Item::EnoughOfRefusal))
            }
        }
    }

    fn read_start(&mut self, input: &mut &[u8]) -> Result<Option<Item>, Error> {
        let State::Undecided { label, start } = &mut self.state else {
            return Ok(None);
        };
        let form = loop {
            let Some(byte) = input.split_off_first() else {
                return Ok(None);
            };
            start.push(*byte);
            if start.trim_ascii().is_empty() || **start == *BYTE_ORDER_MARK {
                start.clear();
            } else if let Some(form) = form_of(start, label) {
                break form;
            }
        };
        let start = std::mem::take(start);
        let is_mislabelled = !label.is_stream;
        match form {
            Form::Html => {
                return Err(Error::BadReply(
                    "it is an HTML page, such as a login or error page".into(),
                ));
            }
            Form::Json if !self.may_be_json => return Err(not_a_stream()),
            Form::Json => {
                let declared = usize::try_from(label.length.unwrap_or(0)).unwrap_or(usize::MAX);
                self.state = State::Json {
                    bytes: Vec::new(),
                    declared,
                };
            }
            Form::Events => {
                self.decoder().reconnect();
                self.state = State::Events;
            }
        }
        // These few bytes cannot hold a whole event.
        self.read(&mut &start[..])?;
        if is_mislabelled && self.is_in_stream() {
            return Ok(Some(Item::StreamStart));
        }
        self.read(input)
    }

    fn read_event(&mut self, input: &mut &[u8]) -> Result<Option<Item>, Error> {
        loop {
            let cursor_before = self.last_event_id().cloned();
            let Some(event) = self.decoder().next(input) else {
                return Ok(None);
            };
            match event.map_err(|_| self.too_long())? {
                SseEvent::Retry(millis) => self.retry = Some(Duration::from_millis(millis.into())),
                SseEvent::Message(event) => match event.event.as_ref() {
                    "message" if !event.data.is_empty() => {
                        return Ok(Some(Item::Message(event.data)));
                    }
                    "endpoint" => {
                        let reference = event.data;
                        return Ok(Some(Item::Endpoint {
                            reference,
                            cursor_before,
                        }));
                    }
                    _ => {}
                },
            }
        }
    }

    /// The response is over. `cut` says why, if it is not whole. Only a whole JSON body ends the exchange.
    pub(super) fn end(&mut self, cut: Option<String>) -> Result<Vec<u8>, Break> {
        match (std::mem::replace(&mut self.state, State::Nothing), cut) {
            (State::Refusal { refusal, bytes }, _) => {
                Err(Break::Refused(Box::new(refusal.with_body(&bytes))))
            }
            (_, Some(cause)) => Err(Break::Cut(cause)),
            (State::Json { bytes, .. }, None) => Ok(bytes),
            (State::Undecided { label, .. }, None) if !label.is_stream && !self.may_be_json => {
                Err(Break::Bad(not_a_stream()))
            }
            (_, None) => Err(Break::Cut("the reply ended with no response".into())),
        }
    }

    fn decoder(&mut self) -> &mut SseDecoder {
        let limit = NonZeroUsize::new(self.max_bytes).unwrap_or(NonZeroUsize::MIN);
        self.events
            .get_or_insert_with(|| Box::new(SseDecoder::with_limit(limit)))
    }

    fn too_long(&self) -> Error {
        let limit = self.max_bytes;
        Error::BadReply(format!(
            "a message is longer than {limit} bytes (`max_message_bytes`)"
        ))
    }
}

/// The form of a body that starts with `start`, or `None` if it takes more bytes to tell.
fn form_of(start: &[u8], label: &Label) -> Option<Form> {
    match start {
        _ if BYTE_ORDER_MARK.starts_with(start) => None,
        [b'{' | b'[', ..] => Some(Form::Json),
        [b'<', ..] => Some(Form::Html),
        _ if label.is_stream || FIELD_STARTS.contains(&start) => Some(Form::Events),
        _ if FIELD_STARTS.iter().any(|field| field.starts_with(start)) => None,
        _ => Some(Form::Json),
    }
}

fn not_a_stream() -> Error {
    Error::BadReply("it is not an event stream".into())
}

/// Whether an event that is not JSON-RPC is only a server's own heartbeat or greeting, such as `data: ping`.
/// Anything that may be a broken message must not be lost in silence.
pub(super) fn is_chatter(data: &str) -> bool {
    let keys = ["jsonrpc", "method", "result", "error"];
    !keys.iter().any(|key| data.contains(key))
}
