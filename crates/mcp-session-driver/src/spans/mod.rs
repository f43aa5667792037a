//! A `tracing` span for each call, with the names of OpenTelemetry's conventions for MCP.
//!
//! Spans are at `info` level, under the target [`TARGET`]. They hold no arguments, results or error
//! messages, and only the start of a session ID.
//!
//! With the cargo feature `opentelemetry` and a `tracing-opentelemetry` layer, a client writes its span's
//! context into each request's `_meta`, and a server makes that the parent of its own span.

#[cfg(feature = "client")]
mod client;
#[cfg(feature = "opentelemetry")]
mod context;

use std::borrow::Cow;

use mcp_session_core::server::{Call, Outcome};
use mcp_session_core::{Dialect, Json, mask};
use tracing::Span;
use tracing::field::{Empty, debug};

#[cfg(feature = "client")]
pub(crate) use self::client::{of_sent, record_outcome};

/// The `tracing` target of the spans.
pub const TARGET: &str = "mcp_session_driver::spans";

/// A peer's text is cut to this many characters.
const LONGEST_VALUE: usize = 128;

/// Why a call's span is marked as failed.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    /// A JSON-RPC error, with its code.
    Code(i64),
    /// A result with `isError`.
    ToolError,
    /// There was no response, for the reason with this name.
    Unanswered(&'static str),
}

impl Failure {
    pub(crate) const CANCELLED: Self = Self::Unanswered("cancelled");

    pub(crate) fn of(outcome: &Outcome<'_>) -> Option<Self> {
        match outcome.error_code() {
            Some(code) => Some(Self::Code(code)),
            None => outcome.is_tool_error().then_some(Self::ToolError),
        }
    }
}

/// What a call is, on either side.
struct Operation<'a> {
    method: &'a str,
    /// The tool's or prompt's name, or the resource's URI.
    subject: Option<Cow<'a, str>>,
}

impl Operation<'_> {
    /// A resource's URI is left out of it, because a span's name should have few values.
    fn name(&self) -> String {
        let method = clip(self.method);
        match self.tool().or(self.prompt()) {
            Some(name) => format!("{method} {name}"),
            None => method.to_owned(),
        }
    }

    fn tool(&self) -> Option<&str> {
        self.subject_if(self.method == "tools/call")
    }

    fn prompt(&self) -> Option<&str> {
        self.subject_if(self.method == "prompts/get")
    }

    fn resource(&self) -> Option<String> {
        let uri = self.subject.as_deref()?;
        let is_resource = self.method.starts_with("resources/");
        is_resource.then(|| clip(&mask::url(uri)).to_owned())
    }

    fn subject_if(&self, applies: bool) -> Option<&str> {
        if applies {
            self.subject.as_deref().map(clip)
        } else {
            None
        }
    }

    /// `kind` is `server` or `client`.
    fn span(&self, kind: &str) -> Span {
        tracing::info_span!(
            target: TARGET,
            "mcp",
            otel.name = self.name(),
            otel.kind = kind,
            otel.status_code = Empty,
            mcp.method.name = clip(self.method),
            gen_ai.operation.name = self.tool().map(|_| "execute_tool"),
            gen_ai.tool.name = self.tool(),
            gen_ai.prompt.name = self.prompt(),
            mcp.resource.uri = self.resource(),
            jsonrpc.request.id = Empty,
            mcp.protocol.version = Empty,
            mcp.session.id = Empty,
            network.transport = Empty,
            traceparent = Empty,
            error.type = Empty,
            rpc.response.status_code = Empty,
        )
    }
}

/// The span of a call that a server has received. `None` if nobody wants it.
#[inline]
pub(crate) fn of_received(call: &Call) -> Option<Span> {
    are_wanted().then(|| describe_received(call))
}

#[inline]
fn are_wanted() -> bool {
    tracing::span_enabled!(target: TARGET, tracing::Level::INFO)
}

#[cold]
fn describe_received(call: &Call) -> Span {
    let operation = Operation {
        method: call.method(),
        subject: call.name(),
    };
    let span = operation.span("server");
    #[cfg(feature = "opentelemetry")]
    context::adopt(&span, |key| Some(meta_text(call.meta(), key)?.into_owned()));
    let id = call.request_id();
    let id = id.string().unwrap_or(id.text().into());
    span.record("jsonrpc.request.id", clip(&id));
    span.record("mcp.protocol.version", call.version().as_str());
    span.record("mcp.session.id", call.session_id().map(debug));
    let is_byte_stream = call.dialect() == Dialect::Pipe && !call.head().wants_websocket();
    span.record(
        "network.transport",
        if is_byte_stream { "pipe" } else { "tcp" },
    );
    // With this, plain logs can be matched with the caller's trace too.
    let traceparent = meta_text(call.meta(), "traceparent");
    span.record("traceparent", traceparent.as_deref().map(clip));
    span
}

/// Marks `span` as failed.
pub(crate) fn fail(span: &Span, failure: Failure) {
    let kind = match failure {
        Failure::Code(code) => {
            let code = code.to_string();
            span.record("rpc.response.status_code", &code);
            code
        }
        Failure::ToolError => "tool_error".to_owned(),
        Failure::Unanswered(why) => why.to_owned(),
    };
    span.record("error.type", kind);
    span.record("otel.status_code", "error");
}

fn meta_text<'a>(meta: Option<Json<'a>>, key: &str) -> Option<Cow<'a, str>> {
    meta?.get(key)?.string()
}

fn clip(text: &str) -> &str {
    match text.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => &text[..end],
        None => text,
    }
}
