//! The client's side of the [wire trace](crate::wire).

use mcp_session_core::client::Trace;

use super::fetch::http::{HeaderMap, Request, Response};
use crate::wire::Direction::{Received, Sent};
use crate::wire::Tracer;

pub(super) fn write(tracer: Tracer, trace: &Trace) {
    match trace {
        Trace::Request(_, head) => sent_head(tracer, head),
        Trace::Response(_, head) => received_head(tracer, head),
        Trace::Sent(message) => tracer.message(Sent, message.as_bytes()),
        Trace::Received(message) => tracer.message(Received, message.as_bytes()),
    }
}

pub(super) fn sent_head<B>(tracer: Tracer, request: &Request<B>) {
    let (method, url) = (request.method().as_str(), request.uri().to_string());
    tracer.request(Sent, method, &url, as_text(request.headers()));
}

pub(super) fn received_head<B>(tracer: Tracer, response: &Response<B>) {
    let status = response.status().as_u16();
    tracer.response(Received, status, as_text(response.headers()));
}

fn as_text(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    let headers = headers.iter();
    headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap_or("…")))
}
