//! The task of one back end: it opens the connection, carries its output to the clients, and closes it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::or;
use mcp_session_core::client::{Output, RequestId};
use mcp_session_core::relay::{
    Action, Answer, BackendId, JsonText, Route, Scope, error_for_client,
};
use mcp_session_core::server::{AskError, Reply, SendError};
use mcp_session_core::{Json, RpcError};

use super::state::{self, Ending, Shared, Translator, Upstream, Waiting};
use crate::alarm::Alarm;
use crate::client::Client;
use crate::client::prelude::Options;
use crate::runtime::Runtime;
use crate::{Session, clock};

/// How long one client's failure to read may hold up the others who share its back end.
const MAX_STALL: Duration = Duration::from_secs(5);

/// Runs a back end from its start to its end. It takes the place of `replaces`, once that is gone.
pub(super) async fn run<R: Runtime>(
    shared: Arc<Shared<R>>,
    id: BackendId,
    replaces: Option<BackendId>,
    scope: Scope,
    options: Options,
) {
    let opening = shared.lock().opening(id);
    let _place = Place {
        shared: &shared,
        id,
    };
    if let Some(replaced) = replaces {
        shared.wait_until(|state| !state.exists(replaced)).await;
    }
    let opened = or(unwanted(&shared, id), open(&shared, id, &scope, options)).await;
    let client = match opened {
        Ok(client) => client,
        Err(error) => {
            // Otherwise the next request would find it, and wait for this same outcome.
            shared.lock().pool().end(id);
            let _ = opening.set(Err(error)).await;
            return;
        }
    };
    let _ = opening.set(Ok(())).await;

    let mut backend = Backend {
        session: shared.lock().session(id),
        alarm: Alarm::new(shared.runtime.clone()),
        shared: shared.clone(),
        id,
        client,
        questions: BTreeMap::new(),
        answered: Vec::new(),
    };
    while let Some(action) = poll_fn(|cx| backend.poll_action(cx)).await {
        backend.perform(action).await;
    }
    backend.close().await;
}

/// A back end's place in the pool, which is freed however its task ends.
struct Place<'s, R: Runtime> {
    shared: &'s Shared<R>,
    id: BackendId,
}

impl<R: Runtime> Drop for Place<'_, R> {
    fn drop(&mut self) {
        let _translator = self.shared.lock().remove(self.id);
        self.shared.changed.notify(usize::MAX);
    }
}

/// Fails once the pool has ended the back end.
async fn unwanted<R: Runtime, T>(shared: &Shared<R>, id: BackendId) -> Result<T, RpcError> {
    poll_fn(|cx| {
        if shared.lock().watch(id, cx.waker()).is_serving(id) {
            Poll::Pending
        } else {
            Poll::Ready(Err(state::closed()))
        }
    })
    .await
}

async fn open<R: Runtime>(
    shared: &Shared<R>,
    id: BackendId,
    scope: &Scope,
    options: Options,
) -> Result<Client<R>, RpcError> {
    let target = &shared.target;
    let client = target
        .connect(shared.runtime.clone(), options)
        .await
        .map_err(|error| {
            tracing::warn!("cannot open the server: {:?}", error.to_string());
            error_for_client(&error)
        })?;
    let server = client.server();
    tracing::debug!(?id, revision = %server.version(), "opened a back end");
    let was_probed = matches!(
        scope,
        Scope::Pipe(_)
            | Scope::Shared {
                is_stateless: true,
                ..
            }
    );
    let has_only_handshake = target.is_command() && was_probed && server.version().has_handshake();
    let translator = Translator::new(
        Upstream(client.clone()),
        server,
        scope,
        target.idle_timeout,
        clock::seed(),
    );

    let mut state = shared.lock();
    if has_only_handshake {
        state.remember_only_handshake();
    }
    state.pool().opened(id, translator);
    state.pool().touch(clock::now(), id);
    Ok(client)
}

struct Backend<R: Runtime> {
    shared: Arc<Shared<R>>,
    id: BackendId,
    client: Client<R>,
    session: Option<Session>,
    alarm: Alarm<R>,
    /// The tasks that wait for a client's answer. Dropping a sender withdraws the question.
    questions: BTreeMap<RequestId, oneshot::Sender<()>>,
    /// The calls that were given their outcome since this task last waited.
    answered: Vec<Waiting>,
}

impl<R: Runtime> Backend<R> {
    /// The next thing to send to a client, or `None` once the back end has ended and every call has its outcome.
    fn poll_action(&mut self, cx: &mut Context<'_>) -> Poll<Option<Action<Waiting>>> {
        loop {
            let mut state = self.shared.lock();
            let pool = state.watch(self.id, cx.waker());
            let is_serving = pool.is_serving(self.id);
            let idle_deadline = pool.idle_deadline(self.id);
            let Some(translator) = pool.translator(self.id) else {
                return Poll::Ready(None);
            };
            if !is_serving {
                translator.fail(state::closed());
            }
            let action = translator.poll_action();
            if action.is_some() || translator.failure().is_some() {
                return Poll::Ready(action);
            }
            let deadline = translator.deadline().min(idle_deadline);
            drop(state);

            if let Poll::Ready(output) = self.client.poll_output(cx) {
                self.handle_output(output.unwrap_or(Output::Closed(None)));
            } else if self.alarm.is_late(cx, deadline) {
                self.handle_timeout();
            } else {
                self.answered.clear();
                return Poll::Pending;
            }
        }
    }

    fn handle_output(&self, output: Output) {
        match &output {
            Output::Request(..) => self.shared.refresh_listener(self.id),
            Output::Closed(Some(cause)) => {
                tracing::warn!("lost the server: {:?}", cause.to_string())
            }
            _ => {}
        }
        let now = clock::now();
        let mut state = self.shared.lock();
        let pool = state.pool();
        if matches!(output, Output::Finished(..)) {
            pool.touch(now, self.id);
        }
        if let Some(translator) = pool.translator(self.id) {
            translator.handle_output(now, output);
        }
    }

    fn handle_timeout(&self) {
        self.shared.refresh_listener(self.id);
        let now = clock::now();
        let mut state = self.shared.lock();
        let pool = state.pool();
        if let Some(translator) = pool.translator(self.id) {
            translator.handle_timeout(now);
        }
        pool.check_idle(now, self.id);
    }

    async fn perform(&mut self, action: Action<Waiting>) {
        match action {
            Action::Respond(waiting, outcome) => {
                let reply = match outcome {
                    Ok(result) => Reply::raw(result.json()),
                    Err(error) => Reply::raw_error(error.json()),
                };
                waiting.respond(reply.map(Ending::Replied));
                self.answered.push(waiting);
                self.shared.changed.notify(usize::MAX);
            }
            Action::Move {
                handle,
                is_acknowledged,
            } => handle.respond(Ok(Ending::Moved { is_acknowledged })),
            Action::Notify(route, method, params) => {
                self.notify(route, &method, params.json()).await
            }
            Action::Ask(route, question, method, params) => {
                let (withdraw, withdrawn) = oneshot::channel();
                self.questions.retain(|_, withdraw| !withdraw.is_canceled());
                self.questions.insert(question, withdraw);
                let asking = ask(
                    self.shared.clone(),
                    self.id,
                    route,
                    question,
                    method,
                    params,
                );
                self.shared
                    .runtime
                    .spawn(or(async { _ = withdrawn.await }, asking));
            }
            Action::Withdraw(question) => _ = self.questions.remove(&question),
        }
    }

    /// While this waits for a slow client, the server's output is not read, so the server waits too.
    async fn notify(&mut self, route: Route<Waiting>, method: &str, params: Json<'_>) {
        let (shared, id, session) = (&*self.shared, self.id, &self.session);
        let sending = async {
            match (&route, session) {
                (Route::Call(waiting), _) => waiting.call().notify_raw(method, params).await,
                (Route::Session, Some(session)) => session.notify(method, params).await,
                (Route::Session, None) => Err(SendError::Gone),
            }
        };
        let giving_up = async {
            loop {
                shared
                    .runtime
                    .sleep_until(clock::instant(clock::now() + MAX_STALL))
                    .await;
                if let Route::Call(waiting) = &route
                    && shared
                        .with_translator(id, |translator| translator.cancel_if_in_the_way(waiting))
                        == Some(true)
                {
                    return Ok(());
                }
            }
        };
        let ended = async { unwanted(shared, id).await.or(Ok(())) };
        if or(sending, or(giving_up, ended)).await == Err(SendError::TooLarge) {
            tracing::warn!(
                ?method,
                "dropped a notification that is larger than the limit for a message"
            );
        }
    }

    async fn close(self) {
        self.shared.lock().pool().end(self.id);
        let session = self.shared.lock().session(self.id);
        if let Some(session) = session {
            // The end of the session would replace outcomes that are still on their way with an error of its own.
            for waiting in &self.answered {
                waiting.call().cancelled().await;
            }
            session.close();
        }
        self.client.close().await;
        tracing::debug!(id = ?self.id, "closed a back end");
    }
}

/// Sends a client the server's question, and gives the translator the outcome.
async fn ask<R: Runtime>(
    shared: Arc<Shared<R>>,
    id: BackendId,
    route: Route<Waiting>,
    question: RequestId,
    method: String,
    params: JsonText,
) {
    let session = shared.lock().session(id);
    let outcome = match (route, session) {
        (Route::Call(waiting), _) => waiting.call().request(&method, params.json()).await,
        (Route::Session, Some(session)) => session.request(&method, params.json()).await,
        (Route::Session, None) => Err(AskError::NoRoute),
    };
    let answer = match &outcome {
        Ok(result) => Answer::Result((&**result).into()),
        Err(AskError::Refused(error)) => Answer::Error(error.clone()),
        Err(AskError::NoRoute | AskError::Send(SendError::Gone)) => Answer::NoRoute,
        Err(AskError::Send(SendError::Cancelled(_))) => Answer::Cancelled,
        Err(error @ AskError::MissingCapability(_)) => {
            Answer::Error(RpcError::new(RpcError::METHOD_NOT_FOUND, error.to_string()))
        }
        Err(error) => Answer::Error(RpcError::internal(error)),
    };
    shared.refresh_listener(id);
    shared.with_translator(id, |translator| translator.handle_answer(question, answer));
}
