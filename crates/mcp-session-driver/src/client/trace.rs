//! The client's side of the [wire trace](crate::wire).

use std::fmt::Display;

use mcp_session_core::client::Trace;
use slotmap::Key;

use super::fetch::http::{HeaderMap, Request, Response};
use crate::wire::Direction::{Received, Sent};
use crate::wire::Tracer;

/// Requests overlap, so each head names its connection. That pairs a response with its request.
pub(super) fn write(tracer: Tracer, trace: &Trace) {
    match trace {
        Trace::Request(id, head) => {
            request(tracer, format_args!("on {:?} {Sent}", id.data()), head);
        }
        Trace::Response(id, head) => {
            response(tracer, format_args!("on {:?} {Received}", id.data()), head);
        }
        Trace::Sent(message) => tracer.message(Sent, message.as_bytes()),
        Trace::Received(message) => tracer.message(Received, message.as_bytes()),
    }
}

pub(super) fn request<B>(tracer: Tracer, verb: impl Display, request: &Request<B>) {
    let (method, url) = (request.method().as_str(), request.uri().to_string());
    tracer.request(verb, method, &url, as_text(request.headers()));
}

pub(super) fn response<B>(tracer: Tracer, verb: impl Display, response: &Response<B>) {
    let status = response.status().as_u16();
    tracer.response(verb, status, as_text(response.headers()));
}

fn as_text(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    let headers = headers.iter();
    headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap_or("…")))
}
