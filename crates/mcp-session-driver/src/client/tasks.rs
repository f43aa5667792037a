//! The client's tasks other than connections: its timer, and the application's callbacks.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use mcp_session_core::client::{RequestId, ServerRequest, Token, TokenError, TokenRequest};
use mcp_session_core::{Json, RpcError};

use super::options::Options;
use super::shared::Shared;
use crate::alarm::Alarm;
use crate::runtime::Runtime;

/// A task of its own, so that no blocked connection can hold up a time-out.
pub(super) async fn keep_time<R: Runtime>(shared: Arc<Shared<R>>) {
    let mut alarm = Alarm::new(shared.runtime().clone());
    poll_fn(|cx| {
        loop {
            let (deadline, has_ended) =
                shared.with(|state, now| (state.keep_time(cx, now), state.ending().is_some()));
            if has_ended {
                return Poll::Ready(());
            }
            if !deadline.is_some_and(|deadline| alarm.is_late(cx, deadline)) {
                return Poll::Pending;
            }
        }
    })
    .await;
}

pub(super) async fn answer<R: Runtime>(
    shared: Arc<Shared<R>>,
    id: RequestId,
    request: ServerRequest,
) {
    let is_wanted = |cx: &Context<'_>| shared.lock().watch_answer(id, cx);
    let work = application(async {
        match &shared.options().on_request {
            Some(callback) => callback(request).await,
            None => Err(RpcError::method_not_found(request.method())),
        }
    });
    let Some(answer) = while_wanted(is_wanted, work).await else {
        return;
    };
    let answer =
        answer.unwrap_or_else(|| Err(RpcError::internal("the client's callback panicked")));
    let answer = answer.as_deref().map(Json::from).map_err(Clone::clone);
    shared.with(|state, now| {
        state.forget_answer(id);
        state.core().respond(id, answer, now);
    });
}

pub(super) async fn fetch_token<R: Runtime>(shared: Arc<Shared<R>>, request: TokenRequest) {
    let is_wanted = |cx: &Context<'_>| {
        let mut state = shared.lock();
        state.watch(cx);
        state.ending().is_none()
    };
    let work = provide_token(shared.options(), request);
    if let Some(token) = while_wanted(is_wanted, work).await {
        shared.with(|state, now| state.http().map(|core| core.set_token(token, now)));
    }
}

/// Asks the token provider, if there is one.
pub(super) async fn provide_token(
    options: &Options,
    request: TokenRequest,
) -> Result<Option<Token>, TokenError> {
    let Some(provide) = &options.token_provider else {
        return Ok(None);
    };
    let outcome = application(async { provide(request).await }).await;
    outcome.unwrap_or_else(|| Err(TokenError::new("the token provider panicked")))
}

/// Runs application code, which may block where the runtime allows that. `None` if it panics.
pub(super) async fn application<T>(code: impl Future<Output = T>) -> Option<T> {
    let mut code = pin!(code);
    poll_fn(
        |cx| match catch_unwind(AssertUnwindSafe(|| code.as_mut().poll(cx))) {
            Ok(poll) => poll.map(Some),
            Err(_) => Poll::Ready(None),
        },
    )
    .await
}

/// Runs `work`, and drops it once it is not wanted. `is_wanted` must have the task woken when that changes.
pub(super) async fn while_wanted<T>(
    is_wanted: impl Fn(&Context<'_>) -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        if is_wanted(cx) {
            work.as_mut().poll(cx).map(Some)
        } else {
            Poll::Ready(None)
        }
    })
    .await
}
