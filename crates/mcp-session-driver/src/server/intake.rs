//! What the driver adds to the core's gate, for its own connections and a host's alike: the
//! application's hooks, and the record of each request that ends before it reaches a shard.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mcp_session_core::server::{Admitted, Caller, Reason, Refusal, RequestHead, Response};
use mcp_session_core::{Excerpt, Time, mask};

use super::exchange::Exchange;
use super::hosted::ResponseBody;
use super::trace::{self, Trace};
use super::{Server, hooks, lock};
use crate::clock;
use crate::runtime::BoxFuture;
use crate::wait::unless;

/// An OAuth resource server, with its runtime's type erased.
pub(crate) trait Protection: Send + Sync {
    /// The caller, if the request's token has passed before and is still good.
    fn recognize(&self, head: &RequestHead, now: Time) -> Option<Caller>;

    /// The caller, or the challenge.
    fn verify(&self, head: RequestHead) -> BoxFuture<Result<Caller, Response>>;

    /// The response, if the request is for the resource's metadata.
    fn metadata(&self, head: &RequestHead) -> Option<Response>;
}

/// Who sent a request, if that is known with no hook and no wait. Otherwise [`authenticate`] says.
#[inline]
pub(super) fn recognize(server: &Server, head: &RequestHead, now: Time) -> Option<Caller> {
    let hooks = &server.0.hooks;
    if hooks.authenticate.is_some() {
        return None;
    }
    match &hooks.protection {
        Some(protection) => protection.recognize(head, now),
        None => Some(Caller::default()),
    }
}

/// Asks the resource server and the application who sent a request. The error is the response that
/// turns it down.
pub(super) async fn authenticate(server: &Server, head: &RequestHead) -> Result<Caller, Response> {
    let mut caller = Caller::default();
    if let Some(protection) = &server.0.hooks.protection {
        let verify = || protection.verify(head.clone());
        caller = match protection.recognize(head, clock::now()) {
            Some(known) => known,
            None => ask(server, head, "the resource server", verify).await?,
        };
    }
    if let Some(hook) = &server.0.hooks.authenticate {
        let named = ask(server, head, "the `authenticate` hook", || {
            hook(head.clone())
        })
        .await?;
        caller = named.or(caller);
    }
    Ok(caller)
}

/// Runs one step of authentication, and records its refusal under `name`.
async fn ask(
    server: &Server,
    head: &RequestHead,
    name: &str,
    start: impl FnOnce() -> BoxFuture<Result<Caller, Response>>,
) -> Result<Caller, Response> {
    match hooks::run(server, start).await {
        Ok(Ok(caller)) => Ok(caller),
        Ok(Err(response)) => {
            let reason = Reason::of_hook(response.head().status());
            let refusal = reason.because(format!("{name} turned it down"));
            trace::answered(head, response.head());
            record(server, Some(head), &refusal);
            Err(response)
        }
        Err(refusal) => Err(refuse(server, head, &refusal)),
    }
}

/// Runs the application's checks on what the gate has admitted, and then its rate limit.
#[inline]
pub(super) fn check(server: &Server, request: &Admitted) -> Result<(), Refusal> {
    for check in &server.0.hooks.checks {
        request.check(|parsed| {
            catch_unwind(AssertUnwindSafe(|| check(parsed)))
                .unwrap_or_else(|_| Err(Reason::HookFailed.because("the server's check failed")))
        })?;
    }
    let Some(limit) = &server.0.hooks.tool_call_limit else {
        return Ok(());
    };
    request.check(|parsed| {
        if parsed.method() != "tools/call" {
            return Ok(());
        }
        let (head, _, caller) = request.parts();
        let holder = server.0.gate.holder_of(head, caller);
        let taken = lock(limit).take(clock::now(), holder);
        taken.map_err(Refusal::rate_limited)
    })
}

/// Asks the application for the response to a request for another path.
pub(super) async fn answer_other_path(
    server: &Server,
    head: &RequestHead,
    body: Vec<u8>,
) -> Response {
    match ask_for_other_path(server, head, body).await {
        Ok(response) => {
            trace::answered(head, response.head());
            response
        }
        Err(refusal) => refuse(server, head, &refusal),
    }
}

async fn ask_for_other_path(
    server: &Server,
    head: &RequestHead,
    body: Vec<u8>,
) -> Result<Response, Refusal> {
    if let Some(protection) = &server.0.hooks.protection
        && let Some(metadata) = protection.metadata(head)
    {
        return Ok(metadata);
    }
    if let Some(route) = server.0.hooks.routes.get(head.path()) {
        return hooks::run(server, || route(server.clone(), head.clone(), body)).await;
    }
    let answer = match &server.0.hooks.other_paths {
        Some(hook) => hooks::run(server, || hook(head.clone(), body)).await?,
        None => None,
    };
    answer.ok_or_else(|| server.0.gate.no_such_path())
}

/// Bounds the wait for a hook. The core does this for a connection of our own.
pub(super) async fn within_hook_timeout<T>(
    server: &Server,
    head: &RequestHead,
    hook: impl Future<Output = T>,
) -> Result<T, Response> {
    // The timer is set only if the hook has to wait.
    let timeout = async { server.sleep(server.config().limits.hook_timeout).await };
    let outcome = unless(timeout, hook).await;
    outcome.ok_or_else(|| refuse(server, head, &Refusal::hook_timed_out()))
}

/// Traces and records a refusal, and gives its response.
pub(super) fn refuse(server: &Server, head: &RequestHead, refusal: &Refusal) -> Response {
    refused(server, Some(head), refusal);
    server.0.gate.refuse(head, refusal)
}

/// Traces and records a refusal. There is no `head` if that could not be read.
pub(super) fn refused(server: &Server, head: Option<&RequestHead>, refusal: &Refusal) {
    if let Some(trace) = Trace::of_request(head) {
        trace.refused(refusal.reason());
    }
    record(server, head, refusal);
}

/// Counts and logs a refusal that has been traced.
pub(super) fn record(server: &Server, head: Option<&RequestHead>, refusal: &Refusal) {
    let path = head.map(|head| mask::url(head.path()));
    let path = path
        .as_deref()
        .map(|path| tracing::field::display(Excerpt(path)));
    let _request = tracing::info_span!("request", path).entered();
    server.note_refusal(refusal);
    if let Some(stand_in) = refusal.stand_in() {
        serve_stand_in(server, stand_in.clone());
    }
}

/// Fails the server's request whose answer was refused.
fn serve_stand_in(server: &Server, mut stand_in: Admitted) {
    if let Ok(exchange) = Exchange::open(server, clock::now(), &mut stand_in, 0) {
        // If another node has the session, the exchange must last until that has been told.
        let response = async { _ = ResponseBody::after_head(exchange).await };
        server.executor().spawn(Box::pin(response));
    }
}
