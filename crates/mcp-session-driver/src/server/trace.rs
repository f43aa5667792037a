//! The server's side of the [wire trace](crate::wire).

use mcp_session_core::Time;
use mcp_session_core::pipe::Incoming;
use mcp_session_core::server::{Admitted, Output, Reason, Refusal, RequestHead, ResponseHead};

use crate::clock;
use crate::wire::Direction::{Received, Sent};
use crate::wire::{BodyTracer, Tracer};

/// The trace of one exchange or pipe.
pub(super) struct Trace {
    tracer: Tracer,
    started: Time,
    output: BodyTracer,
}

impl Trace {
    /// `None` if nobody would read it. There is no `head` if that could not be read.
    #[inline]
    pub(super) fn of_request(head: Option<&RequestHead>) -> Option<Box<Self>> {
        Some(Self::new(Tracer::start("server")?, head))
    }

    /// A WebSocket has the `head` of its upgrade, and a byte stream has an empty one.
    pub(super) fn of_pipe(head: &RequestHead) -> Option<Box<Self>> {
        let upgrade = Some(head).filter(|head| head.wants_websocket());
        let trace = Self::of_request(upgrade)?;
        trace.tracer.note("is a pipe");
        Some(trace)
    }

    #[cold]
    fn new(tracer: Tracer, head: Option<&RequestHead>) -> Box<Self> {
        if let Some(head) = head {
            tracer.request(Received, head.method(), head.target(), head.headers());
        }
        Box::new(Self {
            tracer,
            started: clock::now(),
            output: BodyTracer::new(tracer, Sent),
        })
    }

    pub(super) fn received_body(&self, request: &Admitted) {
        let (_, body, _) = request.parts();
        if !body.is_empty() {
            self.tracer.message(Received, body);
        }
    }

    pub(super) fn received_on_pipe(&self, incoming: &Incoming<'_>) {
        match incoming {
            Incoming::Message(text) => self.tracer.message(Received, text),
            Incoming::TooLarge(_) => self.tracer.note("received a message that is too large"),
        }
    }

    /// Says how the request's session was looked for. 2026-07-28 has none to look for.
    pub(super) fn routed(&self, request: &Admitted, refusal: Option<&Refusal>) {
        let resolution = request.resolution();
        if let Some(session) = resolution.session() {
            self.tracer
                .note(format_args!("session: {session:?} {resolution}"));
        } else if !resolution.carriers_tried().is_empty() {
            self.tracer.note(format_args!("session: {resolution}"));
        }
        if let Some(refusal) = refusal {
            self.refused(refusal.reason());
        }
    }

    pub(super) fn refused(&self, reason: Reason) {
        let status = reason.status();
        self.tracer
            .note(format_args!("sent {status}: refused for {reason:?}"));
    }

    pub(super) fn sent_head(&self, head: &ResponseHead) {
        let headers = head.headers().map(|(name, value)| (name as &str, value));
        self.tracer.response(Sent, head.status(), headers);
    }

    /// Takes what one poll of the endpoint gave, with the `bytes` that it appended.
    pub(super) fn sent(&mut self, output: &Output, bytes: &[u8]) {
        if let Output::Head(head) = output {
            self.sent_head(head);
        }
        self.output.push(bytes);
        if *output == Output::End {
            self.output.finish_line();
            self.note_end("ended");
        }
    }

    pub(super) fn disconnected(&self) {
        self.note_end("lost its connection");
    }

    fn note_end(&self, how: &str) {
        let elapsed = clock::now() - self.started;
        self.tracer.note(format_args!("{how} after {elapsed:.1?}"));
    }
}

/// Traces a request that is answered with no exchange.
pub(super) fn answered(request: &RequestHead, response: &ResponseHead) {
    if let Some(trace) = Trace::of_request(Some(request)) {
        trace.sent_head(response);
    }
}
