//! The pool behind its lock, and the wakers between it and the tasks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use async_lock::OnceCell;
use event_listener::Event;
use futures_channel::oneshot;
use mcp_session_core::client::{CallId, Request, RequestId, Subscription};
use mcp_session_core::relay::{
    self as core, BackendId, ClientRequest, Placement, Pool, Requester, Scope,
};
use mcp_session_core::server::{Holder, Reply, SessionId};
use mcp_session_core::{Json, RpcError, Time};

use super::Target;
use crate::client::Client;
use crate::runtime::Runtime;
use crate::{Call, Session, clock};

pub(super) type Translator<R> = core::Translator<Waiting, Upstream<R>>;
/// The outcome of a back end's opening, which several calls may wait for.
pub(super) type Opening = Arc<OnceCell<Result<(), RpcError>>>;
pub(super) type Outcome = Result<Ending, RpcError>;

/// How a back end has finished with a call.
pub(super) enum Ending {
    Replied(Reply),
    /// It is a subscription, which another back end is to serve.
    Moved {
        is_acknowledged: bool,
    },
}

pub(super) fn closed() -> RpcError {
    RpcError::internal(
        "the relay has ended this back end: to make room for another, or to shut down",
    )
}

/// A call, and the way to its handler. Clones are the same call.
#[derive(Clone)]
pub(super) struct Waiting(Arc<(Call, Mutex<Option<oneshot::Sender<Outcome>>>)>);

impl Waiting {
    pub(super) fn new(call: Call) -> (Self, oneshot::Receiver<Outcome>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Arc::new((call, Mutex::new(Some(sender))))), receiver)
    }

    pub(super) fn call(&self) -> &Call {
        &self.0.0
    }

    pub(super) fn respond(&self, outcome: Outcome) {
        let sender = self
            .0
            .1
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        if let Some(sender) = sender {
            // The handler has left if its call was cancelled.
            let _ = sender.send(outcome);
        }
    }
}

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub(super) struct Upstream<R: Runtime>(pub(super) Client<R>);

impl<R: Runtime> core::Upstream for Upstream<R> {
    fn send(&mut self, request: Request) -> CallId {
        self.0.send(request)
    }

    fn subscribe(&mut self, subscription: Subscription) -> CallId {
        self.0.send_subscription(subscription)
    }

    fn cancel(&mut self, call: CallId, reason: Option<&str>) {
        self.0.cancel(call, reason);
    }

    fn respond(&mut self, request: RequestId, answer: Result<Json<'_>, RpcError>) {
        self.0.respond(request, answer);
    }
}

pub(super) struct Shared<R: Runtime> {
    pub(super) runtime: R,
    pub(super) target: Target,
    /// Fires when a call or a back end has ended.
    pub(super) changed: Event,
    /// Nothing may call into the server while this is held, because the server may call the handler.
    state: Mutex<State<R>>,
}

pub(super) struct State<R: Runtime> {
    pool: Pool<Waiting, Upstream<R>>,
    tasks: BTreeMap<BackendId, Task>,
    /// Whether a child was probed for 2026-07-28, and turned out not to speak it.
    has_only_handshake: bool,
    is_closed: bool,
}

/// What others know of a back end's task.
struct Task {
    opening: Opening,
    waker: Waker,
    /// The session that ends with the back end.
    session: Option<Session>,
}

impl<R: Runtime> Shared<R> {
    pub(super) fn new(runtime: R, target: Target) -> Self {
        let state = State {
            pool: Pool::new(target.max_backends, target.idle_timeout),
            tasks: BTreeMap::new(),
            has_only_handshake: false,
            is_closed: false,
        };
        Self {
            runtime,
            target,
            changed: Event::new(),
            state: Mutex::new(state),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State<R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on a back end that is open, and has its task carry out whatever follows.
    pub(super) fn with_translator<T>(
        &self,
        id: BackendId,
        work: impl FnOnce(&mut Translator<R>) -> T,
    ) -> Option<T> {
        self.lock().with_translator(id, work)
    }

    /// Waits for something that only the end of a back end can bring about.
    pub(super) async fn wait_until(&self, is_so: impl Fn(&State<R>) -> bool) {
        loop {
            let changed = self.changed.listen();
            if is_so(&self.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Tells a back end whether its session has a listen stream. The server has no event for that.
    pub(super) fn refresh_listener(&self, id: BackendId) {
        let session = self.lock().session(id);
        if let Some(session) = session {
            let has_listener = session.has_listener();
            self.with_translator(id, |translator| translator.set_listener(has_listener));
        }
    }

    /// Brings the pool up to date for choosing which back end makes room.
    pub(super) fn refresh_listeners_if_full(&self) {
        let state = self.lock();
        if state.pool.is_full() {
            let ids: Vec<_> = state.tasks.keys().copied().collect();
            drop(state);
            for id in ids {
                self.refresh_listener(id);
            }
        }
    }
}

impl<R: Runtime> State<R> {
    pub(super) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub(super) fn exists(&self, id: BackendId) -> bool {
        self.tasks.contains_key(&id)
    }

    pub(super) fn serves(&self, requester: &Requester) -> bool {
        !self.pool.backends_of(requester).is_empty()
    }

    pub(super) fn has_only_handshake(&self) -> bool {
        self.has_only_handshake
    }

    pub(super) fn remember_only_handshake(&mut self) {
        self.has_only_handshake = true;
    }

    pub(super) fn session(&self, id: BackendId) -> Option<Session> {
        self.tasks.get(&id)?.session.clone()
    }

    /// For a back end that the pool has just named.
    pub(super) fn opening(&self, id: BackendId) -> Opening {
        self.tasks[&id].opening.clone()
    }

    /// The pool, for a back end's own task, which is woken when others give it work or end it.
    pub(super) fn watch(
        &mut self,
        id: BackendId,
        waker: &Waker,
    ) -> &mut Pool<Waiting, Upstream<R>> {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.waker.clone_from(waker);
        }
        &mut self.pool
    }

    pub(super) fn pool(&mut self) -> &mut Pool<Waiting, Upstream<R>> {
        &mut self.pool
    }

    /// Gives a call to a back end, if one can take it now.
    pub(super) fn submit(
        &mut self,
        target: &Target,
        requester: &Requester,
        waiting: &Waiting,
        request: &ClientRequest<'_>,
        has_listener: bool,
    ) -> Result<Option<BackendId>, RpcError> {
        let Some(id) = self.pool.find(requester, request) else {
            return Ok(None);
        };
        let now = clock::now();
        self.pool.touch(now, id);
        let submitted = self.with_translator(id, |translator| {
            // A session's token is renewed from time to time.
            for name in &target.passed_headers {
                let Upstream(client) = translator.upstream();
                client.set_header(name, waiting.call().header(name))?;
            }
            translator.set_listener(has_listener);
            translator.handle_request(now, waiting.clone(), request);
            Ok(id)
        });
        submitted
            .transpose()
            .map_err(|error| core::error_for_client(&error))
    }

    pub(super) fn place(
        &mut self,
        now: Time,
        requester: &Requester,
        holder: &Holder,
        request: &ClientRequest<'_>,
        session: Option<Session>,
    ) -> Result<Placement, RpcError> {
        if self.is_closed {
            return Err(closed());
        }
        let placement = self.pool.place(now, requester, holder, request);
        if let Placement::Open { id, replaces } = placement {
            let task = Task {
                opening: Opening::default(),
                waker: Waker::noop().clone(),
                session,
            };
            self.tasks.insert(id, task);
            if let Some(replaced) = replaces {
                self.wake(replaced);
            }
        }
        Ok(placement)
    }

    /// The back end for a notification. With none running, there is no state that the notification could concern.
    pub(super) fn recipient(
        &self,
        requester: &Requester,
        pipe: Option<SessionId>,
    ) -> Option<(BackendId, Opening)> {
        let mut id = self.pool.backends_of(requester).first().copied();
        // On a pipe, a notification does not show which era it is of.
        if let (None, Some(pipe)) = (id, pipe) {
            let requester = Requester {
                scope: Scope::Pipe(pipe),
                ..requester.clone()
            };
            id = self.pool.backends_of(&requester).first().copied();
        }
        id.map(|id| (id, self.opening(id)))
    }

    /// The calls of `requester` that have this request ID.
    pub(super) fn find(
        &mut self,
        requester: &Requester,
        request_id: Json<'_>,
    ) -> Vec<(BackendId, Waiting)> {
        let mut found = Vec::new();
        for id in self.pool.backends_of(requester).to_vec() {
            if let Some(translator) = self.pool.translator(id) {
                found.extend(
                    translator
                        .find(request_id)
                        .into_iter()
                        .map(|waiting| (id, waiting)),
                );
            }
        }
        found
    }

    /// Ends the back ends of `requester`, and leaves its session as it is.
    pub(super) fn end_backends_of(&mut self, requester: &Requester) {
        for id in self.pool.backends_of(requester).to_vec() {
            self.pool.end(id);
            if let Some(task) = self.tasks.get_mut(&id) {
                task.session = None;
                task.waker.wake_by_ref();
            }
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
        for (&id, task) in &self.tasks {
            self.pool.end(id);
            task.waker.wake_by_ref();
        }
    }

    /// Forgets a back end. The translator is for the caller to drop, outside the lock.
    pub(super) fn remove(&mut self, id: BackendId) -> Option<Translator<R>> {
        self.tasks.remove(&id);
        self.pool.remove(id)
    }

    fn with_translator<T>(
        &mut self,
        id: BackendId,
        work: impl FnOnce(&mut Translator<R>) -> T,
    ) -> Option<T> {
        let translator = self.pool.translator(id)?;
        let outcome = work(translator);
        if translator.has_actions() || translator.deadline() != Time::NEVER {
            self.wake(id);
        }
        Some(outcome)
    }

    fn wake(&self, id: BackendId) {
        if let Some(task) = self.tasks.get(&id) {
            task.waker.wake_by_ref();
        }
    }
}
