//! The runtime's clock, randomness and HTTP types, as the core takes them.

use std::time::Duration;

use futures_util::TryStreamExt;
use mcp_session_core::Time;
use mcp_session_core::server::{self as core, Gate, Reason, Refusal, RequestHead, ResponseHead};
use worker::{Date, Request, Response, ResponseBuilder, Result};

pub(crate) fn now() -> Time {
    Time::EPOCH + Duration::from_millis(Date::now().as_millis())
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("a Worker has Web Crypto");
    bytes
}

pub(crate) fn head_from(method: &str, target: &str, headers: &[(String, String)]) -> RequestHead {
    RequestHead::new(
        method,
        target,
        headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_bytes())),
    )
}

/// Without the header called `hidden`.
pub(crate) fn head_of(request: &Request, hidden: &str) -> RequestHead {
    let url = request.inner().url();
    let target = url
        .match_indices('/')
        .nth(2)
        .map_or("/", |(path, _)| &url[path..]);
    let headers: Vec<_> = request
        .headers()
        .entries()
        .filter(|(name, _)| name != hidden)
        .collect();
    head_from(&request.inner().method(), target, &headers)
}

/// Stops as soon as the body is past the limit.
pub(crate) async fn read_body(request: &mut Request, gate: &Gate) -> Result<Vec<u8>, Refusal> {
    let mut body = Vec::new();
    if request.inner().body().is_some() {
        let broken =
            |error| Reason::Framing.because(format!("the body could not be read: {error}"));
        let mut chunks = request.stream().map_err(broken)?;
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            gate.check_body(body.len() + chunk.len(), 0)?;
            body.extend(chunk);
        }
    }
    Ok(body)
}

pub(crate) fn start_response(head: &ResponseHead) -> Result<ResponseBuilder> {
    let headers = worker::Headers::new();
    head.headers()
        .try_for_each(|(name, value)| headers.append(name, value))?;
    Ok(Response::builder()
        .with_status(head.status())
        .with_headers(headers))
}

pub(crate) fn whole_response(head: &ResponseHead, body: Vec<u8>) -> Result<Response> {
    let response = start_response(head)?;
    Ok(if body.is_empty() {
        response.empty()
    } else {
        response.fixed(body)
    })
}

pub(crate) fn reply(
    gate: &Gate,
    request: &RequestHead,
    response: core::Response,
) -> Result<Response> {
    let (head, body) = gate.reply_to(request, response).into_parts();
    whole_response(&head, body)
}

pub(crate) fn refuse(gate: &Gate, request: &RequestHead, refusal: &Refusal) -> Result<Response> {
    let (head, body) = gate.refuse(request, refusal).into_parts();
    whole_response(&head, body)
}
