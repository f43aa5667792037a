//! The wire trace: a line of log for each head and message that a server or a client sends or receives.
//!
//! It is written at `trace` level, under the `tracing` target [`TARGET`]. Credentials are
//! [masked](mcp_session_core::mask), and a message is shown by its kind, ID, method and size.
//!
//! ```text
//! server #7 received POST /mcp; host: localhost:8808; authorization: Bearer …; mcp-session-id: 5c1f0e…
//! server #7 received request 2: tools/call 'echo' (98 bytes)
//! server #7 session: 5c1f0e… by SessionHeader (tried [SessionHeader], then [])
//! server #7 sent 200; content-type: application/json
//! server #7 sent result for 2 (77 bytes)
//! server #7 ended after 215.0µs
//! ```

mod body;

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use mcp_session_core::jsonrpc::{Envelope, Kind, Payload};
use mcp_session_core::{Excerpt, Json, mask};
use tracing::Level;

pub(crate) use self::body::BodyTracer;

/// The `tracing` target of the wire trace.
pub const TARGET: &str = "mcp_session_driver::wire";

/// A line is cut short after this many characters.
const LONGEST_LINE: usize = 4096;
const MAX_DEPTH: usize = 128;
const MAX_BATCH: usize = 256;

static SHOWS_PAYLOADS: AtomicBool = AtomicBool::new(false);
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

/// Lets this process's wire trace show the text of each message. That holds your users' data, and any
/// credential that a message carries. Headers and URLs stay masked.
pub fn danger_show_payloads(show: bool) {
    SHOWS_PAYLOADS.store(show, Relaxed);
}

/// Whether anybody would read the trace.
#[inline]
pub(crate) fn is_wanted() -> bool {
    tracing::enabled!(target: TARGET, Level::TRACE)
}

/// Which way a head or message went.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Sent,
    Received,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sent => "sent",
            Self::Received => "received",
        })
    }
}

/// Writes the lines of one exchange, pipe or client, under a number of its own.
#[derive(Clone, Copy)]
pub(crate) struct Tracer {
    side: &'static str,
    number: u64,
}

impl Tracer {
    /// `None` if nobody would read the trace. `side` is `server` or `client`.
    #[inline]
    pub(crate) fn start(side: &'static str) -> Option<Self> {
        if !is_wanted() {
            return None;
        }
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        Some(Self { side, number })
    }

    /// Writes one line, in which a peer's text can neither start another nor command a terminal.
    pub(crate) fn note(self, text: impl fmt::Display) {
        let mut line = String::new();
        for (position, character) in text.to_string().chars().enumerate() {
            if position == LONGEST_LINE {
                line.push('…');
                break;
            } else if character.is_control() {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        tracing::trace!(target: TARGET, "{} #{} {line}", self.side, self.number);
    }

    pub(crate) fn request<'a>(
        self,
        verb: impl fmt::Display,
        method: &str,
        target: &str,
        headers: impl Iterator<Item = (&'a str, &'a str)>,
    ) {
        let (target, headers) = (mask::url(target), describe_headers(headers));
        self.note(format_args!("{verb} {method} {target}{headers}"));
    }

    pub(crate) fn response<'a>(
        self,
        verb: impl fmt::Display,
        status: u16,
        headers: impl Iterator<Item = (&'a str, &'a str)>,
    ) {
        let headers = describe_headers(headers);
        self.note(format_args!("{verb} {status}{headers}"));
    }

    /// `text` is a message or a batch, or whatever a peer sent in place of one.
    pub(crate) fn message(self, direction: Direction, text: &[u8]) {
        let mut line = format!("{direction} {} ({} bytes)", describe(text), text.len());
        if SHOWS_PAYLOADS.load(Relaxed) {
            let _ = write!(line, ": {}", String::from_utf8_lossy(text.trim_ascii()));
        }
        self.note(line);
    }
}

fn describe_headers<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut text = String::new();
    for (name, value) in headers {
        let _ = write!(
            text,
            "; {}: {}",
            name.to_ascii_lowercase(),
            mask::header(name, value)
        );
    }
    text
}

fn describe(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    match Payload::parse(&*text, MAX_DEPTH, MAX_BATCH) {
        Ok(Payload::One(message)) => describe_message(&message),
        Ok(Payload::Batch(messages)) => {
            let messages: Vec<_> = messages.iter().map(describe_message).collect();
            format!("a batch of {}", messages.join(", "))
        }
        Err(rejected) => format!("something unreadable: {rejected}"),
    }
}

fn describe_message(message: &Envelope<&str>) -> String {
    let id = message.id().map_or("no ID", Json::text);
    let method = message.method();
    match (message.kind(), message.error()) {
        (Kind::Request, _) => format!("request {id}: {method}{}", describe_subject(message)),
        (Kind::Notification, _) => format!("{method}{}", describe_subject(message)),
        (Kind::Response, None) => format!("result for {id}"),
        // An error's own message often quotes the arguments.
        (Kind::Response, Some(error)) => match error.get("code").filter(|code| code.is_number()) {
            Some(code) => format!("error {code} for {id}"),
            None => format!("error for {id}"),
        },
    }
}

/// The one parameter that says what a message is about. A resource's URI may be private, so it is not one.
fn describe_subject(message: &Envelope<&str>) -> String {
    let key = match message.method() {
        "tools/call" | "prompts/get" => "name",
        "initialize" => "protocolVersion",
        "notifications/cancelled" => "requestId",
        _ => return String::new(),
    };
    let Some(value) = message.params().and_then(|params| params.get(key)) else {
        return String::new();
    };
    match value.string() {
        Some(text) => format!(" {}", Excerpt(&text)),
        None if value.is_number() => format!(" {value}"),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_described_without_its_payload() {
        for (members, described) in [
            (
                r#""id":1,"method":"tools/call","params":{"name":"a\nb","arguments":{"k":"secret"}}"#,
                r"request 1: tools/call 'a\nb'",
            ),
            (
                r#""id":"r","method":"resources/read","params":{"uri":"secret"}"#,
                r#"request "r": resources/read"#,
            ),
            (
                r#""method":"notifications/cancelled","params":{"requestId":4,"reason":"secret"}"#,
                "notifications/cancelled 4",
            ),
            (r#""id":1,"result":{"k":"secret"}"#, "result for 1"),
            (
                r#""id":null,"error":{"code":-32700,"message":"secret"}"#,
                "error -32700 for no ID",
            ),
        ] {
            let message = format!(r#"{{"jsonrpc":"2.0",{members}}}"#);
            assert_eq!(describe(message.as_bytes()), described);
        }
        for unreadable in [&b"secret"[..], br#"["secret"]"#, b"\xff", b""] {
            let described = describe(unreadable);
            assert!(described.starts_with("something unreadable") && !described.contains("secret"));
        }
    }
}
