//! The application's side of a server, and how its calls are run.

use std::future::{poll_fn, ready};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use mcp_session_core::RpcError;
use mcp_session_core::server::{self as core, Message, Reply, SendError, Sender};
use serde_json::{Map, Value};
use tracing::{Instrument, Span};

use super::{Call, Server, SessionEvent, buffers};
use crate::clock;
use crate::runtime::BoxFuture;
use crate::spans::{self, Failure};

/// Serves calls, in every dialect and on every runtime. [`Router`](super::Router) is one, and so is any
/// async function of a [`Call`], which is cloned for each call.
///
/// The session layer answers `initialize`, `server/discover`, `ping` and `logging/setLevel` itself.
/// `resources/subscribe`, `resources/unsubscribe` and `subscriptions/listen` come here only so that they
/// can be refused: a result or "method not found" lets them stand. A check on `resources/subscribe`
/// covers every revision, because each URI of a `subscriptions/listen` comes under that method too.
///
/// ```
/// use mcp_session_driver::{Call, Config, Reply, RpcError, Server, json};
///
/// async fn handle(call: Call) -> Result<Reply, RpcError> {
///     match call.method() {
///         "tools/list" => Reply::json(&json!({ "tools": [] })),
///         other => Err(RpcError::method_not_found(other)),
///     }
/// }
///
/// let server = Server::new(Config::new("empty", "1.0.0"), handle);
/// ```
pub trait Handler: Send + Sync + 'static {
    /// Gives a call its outcome. The future runs to its end even if the call is cancelled, so that no
    /// side effect is cut in half; [`cancelled`](mcp_session_handler::Call::cancelled) lets it stop early.
    /// A panic fails only this call.
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>>;

    /// The capabilities to declare, besides those in the configuration.
    fn capabilities(&self) -> Map<String, Value> {
        Map::new()
    }

    /// Whether this implements the whole protocol, and so also gets the methods that the session layer would
    /// answer. See [`Config::host_answers_everything`](crate::Config::host_answers_everything). Such a handler
    /// also gets the requests and subscriptions that name only tasks that the server does not know.
    fn answers_everything(&self) -> bool {
        false
    }

    /// When a `tools/call` becomes a task, on a server that [has them](crate::Builder::tasks). It is asked
    /// before the call starts, and should return quickly.
    #[cfg(feature = "tasks")]
    fn task_policy(&self, _call: &Call) -> crate::TaskPolicy {
        crate::TaskPolicy::default()
    }

    /// The `Implementation` object for the replies about a task, if this handler stands for another server than
    /// the one in the configuration. It should return quickly.
    #[cfg(feature = "tasks")]
    fn server_info(&self, _request: &Message) -> Option<Value> {
        None
    }

    /// Hears a client's notification, such as `notifications/initialized`. It should return quickly.
    fn notified(&self, _server: &Server, _message: Message) {}

    /// Hears when a session opens, ends or misses messages. It should return quickly.
    fn session_event(&self, _event: &SessionEvent) {}
}

impl<F, Fut> Handler for F
where
    F: FnOnce(Call) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Reply, RpcError>> + Send + 'static,
{
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        Box::pin(F::clone(&self)(call))
    }
}

/// A call on its way to its outcome.
pub(super) type Serving = BoxFuture<Result<Reply, RpcError>>;

/// The duty to respond. If it is dropped, as when a runtime stops, the call fails and does not hang.
struct Owed {
    call: Option<Call>,
    span: Option<Span>,
}

impl Drop for Owed {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            call.server()
                .respond(call.shard(), &call, self.span.as_ref(), None);
        }
    }
}

impl Server {
    pub(super) fn start_call(&self, shard: usize, call: core::Call, run_here: bool) {
        let handle = |call: &core::Call| Call::new(self.clone(), shard, call.clone());
        let span = spans::of_received(&call);
        let mut started = None;
        if run_here && !self.executor().handlers_block() {
            let _entered = span.as_ref().map(Span::enter);
            let respond = |returned| self.respond(shard, &call, span.as_ref(), returned);
            // Most calls finish at once, and need no task. One that does not is polled again by its own.
            let first_poll = self.run_application(|| {
                let future = started.insert(self.serve_call(handle(&call)));
                future
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()))
            });
            match first_poll {
                Some(Poll::Pending) => {}
                Some(Poll::Ready(Ok(reply))) if self.is_large(&reply) => {
                    match handle(&call).poll_room_for(&reply, Waker::noop()) {
                        Poll::Ready(room) => return respond(Some(room.map(|()| reply))),
                        Poll::Pending => started = Some(Box::pin(ready(Ok(reply)))),
                    }
                }
                Some(Poll::Ready(returned)) => return respond(Some(returned)),
                None => return respond(None),
            }
        }
        let mut owed = Owed {
            call: Some(Call::new(self.clone(), shard, call)),
            span: span.clone(),
        };
        let task = async move {
            let Some(call) = &owed.call else { return };
            let server = call.server();
            let start = || server.continue_call(call, started);
            let returned = match server.await_application(start).await {
                Some(Ok(reply)) if server.is_large(&reply) => {
                    let room = poll_fn(|cx| call.poll_room_for(&reply, cx.waker())).await;
                    Some(room.map(|()| reply))
                }
                returned => returned,
            };
            server.respond(shard, call, owed.span.as_ref(), returned);
            owed.call.take();
        };
        self.executor().spawn(match span {
            Some(span) => Box::pin(task.instrument(span)),
            None => Box::pin(task),
        });
    }

    fn serve_call(&self, call: Call) -> Serving {
        #[cfg(feature = "tasks")]
        if self.0.tasks.is_some() && !call.version().has_handshake() {
            return super::tasks::serve(call);
        }
        self.0.handler.clone().call(call)
    }

    /// The future of a call that has not finished at once, or has not been `started`.
    fn continue_call(&self, call: &Call, started: Option<Serving>) -> Serving {
        #[cfg(feature = "tasks")]
        if self.0.tasks.is_some() && super::tasks::becomes_task_when_slow(call) {
            return Box::pin(super::tasks::run_and_watch(call.clone(), started));
        }
        started.unwrap_or_else(|| self.serve_call(call.clone()))
    }

    /// Whether `reply` must find room on its stream before it is encoded.
    fn is_large(&self, reply: &Reply) -> bool {
        reply.size_hint() > self.config().limits.stream_window
    }

    /// `None` is a handler that ended with no outcome.
    fn respond(
        &self,
        shard: usize,
        call: &core::Call,
        span: Option<&Span>,
        returned: Option<Result<Reply, RpcError>>,
    ) {
        let returned = returned.unwrap_or_else(|| {
            tracing::error!(method = ?call.method(), "a handler panicked or was dropped");
            Err(RpcError::internal("the handler stopped without an outcome"))
        });
        let now = clock::now();
        let mut failure = None;
        let waiting = buffers::with_scratch(|buffer| {
            let outcome = self.0.gate.encode(now, call, returned, buffer);
            failure = span.and_then(|_| Failure::of(&outcome));
            self.with_shard(shard, |shard| {
                // The client of a call that was cancelled has been dealt with.
                if let Err(SendError::Cancelled(_)) =
                    shard.endpoint.respond(now, call.id(), outcome)
                {
                    failure = Some(Failure::CANCELLED);
                }
                shard.waiters.take(Sender::Call(call.id()))
            })
        });
        if let Some((span, failure)) = span.zip(failure) {
            spans::fail(span, failure);
        }
        waiting.into_iter().for_each(Waker::wake);
    }
}
