//! The runtime's clock, randomness and HTTP types, as the core takes them.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use mcp_session_core::Time;
use mcp_session_core::server::{
    self as core, Gate, Reason, Received, Refusal, RequestHead, ResponseHead, Upload,
};
use worker::{Date, Delay, Request, Response, ResponseBuilder, Result};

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

/// Waits for `work`, or gives `None` after `patience`.
pub(crate) async fn within<T>(patience: Duration, work: impl Future<Output = T>) -> Option<T> {
    /// A JavaScript timer that is set for longer fires at once.
    const LONGEST: Duration = Duration::from_millis(i32::MAX as u64);
    let timer = Delay::from(patience.min(LONGEST));
    match select(pin!(work), pin!(timer)).await {
        Either::Left((outcome, _)) => Some(outcome),
        Either::Right(_) => None,
    }
}

/// Reads the body of `request`, and passes it through the rest of the gate.
pub(crate) async fn receive(
    request: &mut Request,
    gate: &Gate,
    mut upload: Upload,
) -> Result<Received, Refusal> {
    if request.inner().body().is_some() {
        let broken =
            |error| Reason::Framing.because(format!("the body could not be read: {error}"));
        let mut chunks = request.stream().map_err(broken)?;
        loop {
            let patience = upload.patience(&gate.config().limits);
            match within(patience, chunks.next()).await {
                Some(Some(chunk)) => upload.push(now(), gate, &chunk.map_err(broken)?)?,
                Some(None) => break,
                None => return Err(upload.time_out(now(), gate)),
            }
        }
    }
    upload.finish(now(), gate, &[])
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
