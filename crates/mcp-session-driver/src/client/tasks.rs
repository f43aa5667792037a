//! The client's tasks other than connections: its timer, and the application's callbacks.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use mcp_session_core::client::{RequestId, ServerRequest, Token, TokenError, TokenRequest};
use mcp_session_core::{Json, RpcError, Time};

use super::options::Options;
use super::state::{Shared, register};
use crate::clock;
use crate::runtime::Runtime;

/// A task of its own, so that no blocked connection can hold up a time-out.
pub(super) async fn keep_time<R: Runtime>(shared: Arc<Shared<R>>) {
    let mut sleep: Option<(Time, Pin<Box<R::Sleep>>)> = None;
    poll_fn(|cx| {
        loop {
            let deadline = shared.with(|state, now| {
                if state
                    .core
                    .deadline()
                    .is_some_and(|deadline| deadline <= now)
                {
                    state.core.handle_timeout(now);
                }
                state.timer.0 = state.core.deadline().unwrap_or(Time::NEVER);
                register(&mut state.timer.1, cx);
                state.ending.is_none().then_some(state.timer.0)
            });
            let Some(deadline) = deadline else {
                return Poll::Ready(());
            };
            sleep.take_if(|(until, _)| *until != deadline);
            let start = || {
                (
                    deadline,
                    Box::pin(shared.runtime.sleep_until(clock::instant(deadline))),
                )
            };
            ready!(sleep.get_or_insert_with(start).1.as_mut().poll(cx));
            sleep = None;
        }
    })
    .await;
}

pub(super) async fn answer<R: Runtime>(
    shared: Arc<Shared<R>>,
    id: RequestId,
    request: ServerRequest,
) {
    let is_withdrawn = |cx: &Context<'_>| {
        shared
            .lock()
            .answering
            .get_mut(&id)
            .map(|waker| register(waker, cx))
            .is_none()
    };
    let work = application::<R, _>(async {
        match &shared.options.on_request {
            Some(callback) => callback(request).await,
            None => Err(RpcError::method_not_found(request.method())),
        }
    });
    let Some(answer) = unless(is_withdrawn, work).await else {
        return;
    };
    let answer =
        answer.unwrap_or_else(|| Err(RpcError::internal("the client's callback panicked")));
    shared.with(|state, now| {
        state.answering.remove(&id);
        state.core.respond(
            id,
            answer.as_deref().map(Json::from).map_err(Clone::clone),
            now,
        );
    });
}

pub(super) async fn fetch_token<R: Runtime>(shared: Arc<Shared<R>>, request: TokenRequest) {
    let has_ended = |cx: &Context<'_>| {
        let mut state = shared.lock();
        state.ending.is_some() || state.watch::<()>(cx).is_ready()
    };
    let work = provide_token::<R>(&shared.options, request);
    if let Some(token) = unless(has_ended, work).await {
        shared.with(|state, now| state.core.http().map(|core| core.set_token(token, now)));
    }
}

/// Asks the token provider, if there is one.
pub(super) async fn provide_token<R: Runtime>(
    options: &Options,
    request: TokenRequest,
) -> Result<Option<Token>, TokenError> {
    let Some(provide) = &options.token_provider else {
        return Ok(None);
    };
    let outcome = application::<R, _>(async { provide(request).await }).await;
    outcome.unwrap_or_else(|| Err(TokenError::new("the token provider panicked")))
}

/// Runs application code, which may block where the runtime allows that. `None` if it panics.
pub(super) async fn application<R: Runtime, T>(code: impl Future<Output = T>) -> Option<T> {
    let mut code = pin!(code);
    poll_fn(|cx| {
        match R::run_application(|| catch_unwind(AssertUnwindSafe(|| code.as_mut().poll(cx)))) {
            Ok(poll) => poll.map(Some),
            Err(_) => Poll::Ready(None),
        }
    })
    .await
}

/// Runs `work`, and drops it if it becomes unwanted. `is_unwanted` has the task woken when that changes.
pub(super) async fn unless<T>(
    is_unwanted: impl Fn(&Context<'_>) -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        if is_unwanted(cx) {
            Poll::Ready(None)
        } else {
            work.as_mut().poll(cx).map(Some)
        }
    })
    .await
}
