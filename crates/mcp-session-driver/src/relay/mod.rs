//! A [`Handler`] that passes everything on to another server, from any transport and revision to any other.
//!
//! [`mcp_session_core::relay`] has the rules. This module adds the tasks: one for each back end, which opens it,
//! carries its output to the clients and closes it.

mod backend;
mod state;
mod target;

use std::future::pending;
use std::sync::Arc;

use futures_lite::future::or;
use mcp_session_core::relay::{BackendId, ClientRequest, Placement, Requester, Scope};
use mcp_session_core::server::{CancelReason, Holder, Message, Reply, SendError};
use mcp_session_core::{Json, RpcError};

use self::state::{Ending, Opening, Outcome, Shared, Waiting};
pub use self::target::Target;
use crate::runtime::{BoxFuture, Runtime};
use crate::{Call, Handler, Server, SessionEvent, clock};

/// The most requests that wait for a busy back end.
const MAX_WAITING: usize = 1024;

/// Stands for a [`Target`]: its clients meet that server, and the server meets them. Clones are the same relay.
///
/// Each session gets a back end of its own, which for a command is a child process. Requests with no session share
/// those of their principal. A call has no time-out here, and is never repeated.
pub struct Relay<R: Runtime>(Arc<Shared<R>>);

/// What a call does when no back end could take it at once.
enum Next {
    Submit,
    AwaitOpening(Opening),
    AwaitRoom,
    Refuse,
}

impl<R: Runtime + Default> Relay<R> {
    /// A relay to `target`. Nothing is started until a client comes.
    pub fn new(target: Target) -> Self {
        Self::new_on(R::default(), target)
    }
}

impl<R: Runtime> Relay<R> {
    /// Like [`Self::new`], on the given runtime.
    pub fn new_on(runtime: R, target: Target) -> Self {
        Self(Arc::new(Shared::new(runtime, target)))
    }

    /// Ends every back end, and waits until their processes and sessions are gone.
    pub async fn close(&self) {
        self.0.lock().close();
        self.0.wait_until(|state| state.is_empty()).await;
    }

    fn requester(&self, message: &Message) -> Requester {
        let scope = match (message.session_id(), message.pipe_id()) {
            (Some(session), _) => Scope::Session(session),
            (None, Some(pipe)) => Scope::Pipe(pipe),
            (None, None) => {
                let passed = self.0.target.passed_headers.iter();
                Scope::Shared {
                    is_stateless: !message.version().has_handshake(),
                    headers: passed
                        .map(|name| message.header(name).map(String::from))
                        .collect(),
                }
            }
        };
        Requester {
            principal: message.principal().map(String::from),
            scope,
        }
    }

    async fn relay(self: Arc<Self>, call: Call) -> Result<Reply, RpcError> {
        let mut was_acknowledged = false;
        loop {
            match self.run_on_backend(&call, was_acknowledged).await? {
                Ending::Replied(reply) => return Ok(reply),
                Ending::Moved { is_acknowledged } => was_acknowledged = is_acknowledged,
            }
        }
    }

    async fn run_on_backend(&self, call: &Call, is_acknowledged: bool) -> Outcome {
        let (waiting, mut outcome) = Waiting::new(call.clone());
        let backend = or(self.submit(&waiting, is_acknowledged), async {
            Err(call.cancelled().await.into())
        })
        .await?;
        let abandoned = async {
            // A client's own cancellation has a reason, and `notified` passes it on with that, unless it came
            // before the back end had the call.
            if !call.is_cancelled()
                && call.cancelled().await == SendError::Cancelled(CancelReason::Client)
            {
                pending::<()>().await;
            }
            self.0
                .with_translator(backend, |translator| translator.cancel(&waiting, None));
            Ok(Err(RpcError::new(
                RpcError::CANCELLED,
                "the call was cancelled",
            )))
        };
        let outcome = or(&mut outcome, abandoned).await;
        outcome.unwrap_or_else(|_| Err(state::closed()))
    }

    /// Gives a call to a back end, which may first have to open or to become free.
    async fn submit(
        &self,
        waiting: &Waiting,
        is_acknowledged: bool,
    ) -> Result<BackendId, RpcError> {
        let call = waiting.call();
        let mut request = ClientRequest::of(call);
        request.is_acknowledged = is_acknowledged;
        let requester = self.requester(call);
        let session = call.session();
        if session.is_none()
            && call.method() == "tools/call"
            && let Some(tool) = call.name()
            && let Some(headers) = self.0.lock().pool().param_headers(&requester, &tool)
        {
            call.check_param_headers(headers)?;
        }
        // On a pipe or HTTP+SSE, a client may shake hands again. It then expects a server that is new too.
        if session.is_some() && call.method() == "initialize" {
            self.0.lock().end_backends_of(&requester);
        }
        loop {
            #[cfg(feature = "tasks")]
            if call.method() == "tools/call" && call.accepts_tasks() {
                request.returns_task = self.leave_task_to_server(call, &requester).await;
            }
            let has_listener = session
                .as_ref()
                .is_some_and(|session| session.has_listener());
            let target = &self.0.target;
            let submitted =
                self.0
                    .lock()
                    .submit(target, &requester, waiting, &request, has_listener)?;
            if let Some(id) = submitted {
                return Ok(id);
            }
            // Listening first means that no change is missed between the placement and the wait.
            let changed = self.0.changed.listen();
            match self.place(call, &requester, &request)? {
                Next::Submit => {}
                Next::AwaitOpening(opening) => opening.wait().await.clone()?,
                Next::AwaitRoom if self.0.changed.total_listeners() <= MAX_WAITING => changed.await,
                Next::AwaitRoom | Next::Refuse => {
                    let limit = self.0.target.max_backends;
                    tracing::warn!(limit, "refused a client, because every back end is in use");
                    return Err(RpcError::internal(format_args!(
                        "the relay already runs its limit of {limit} back ends, and all are in use: try again later"
                    )));
                }
            }
        }
    }

    /// Lets the server behind decide whether a call becomes a task, if it has the extension. Returns `false` if
    /// the server in front decides, or has made a task of the call while that waited for a back end.
    #[cfg(feature = "tasks")]
    async fn leave_task_to_server(&self, call: &Call, requester: &Requester) -> bool {
        use crate::server::tasks;

        if !tasks::has_tasks(call.server()) {
            return true;
        }
        let has_own_tasks = self
            .0
            .lock()
            .pool()
            .server(requester)
            .is_some_and(|server| {
                !server.version().has_handshake()
                    && mcp_session_core::tasks::is_declared(server.capabilities())
            });
        has_own_tasks && tasks::leave_task_to_handler(call).await
    }

    /// Asks the pool where a call is to go, and starts a back end if it says so.
    fn place(
        &self,
        call: &Call,
        requester: &Requester,
        request: &ClientRequest<'_>,
    ) -> Result<Next, RpcError> {
        // Only a client of HTTP+SSE that has reconnected may carry on without a handshake.
        if let Some(session) = call.session()
            && call.method() != "initialize"
            && call.client_info().is_some()
            && !self.0.lock().serves(requester)
        {
            session.close();
            return Err(RpcError::internal(
                "the server of this session has ended: initialize again",
            ));
        }
        self.0.refresh_listeners_if_full();
        let holder = Holder::new(
            call.principal().map(Arc::from).as_ref(),
            call.peer().map(|peer| peer.ip()),
        );
        let mut state = self.0.lock();
        let (id, replaces) =
            match state.place(clock::now(), requester, &holder, request, call.session())? {
                Placement::Ready(_) => return Ok(Next::Submit),
                Placement::Opening(id) => return Ok(Next::AwaitOpening(state.opening(id))),
                Placement::Busy => return Ok(Next::AwaitRoom),
                Placement::Full => return Ok(Next::Refuse),
                Placement::Open { id, replaces } => (id, replaces),
            };
        let opening = state.opening(id);
        let has_only_handshake = state.has_only_handshake();
        drop(state);

        let options = self.0.target.options_for(call, has_only_handshake);
        self.0.runtime.spawn(backend::run(
            self.0.clone(),
            id,
            replaces,
            requester.scope.clone(),
            options,
        ));
        // The news of the session's end may have come before there was a back end to end.
        if call
            .session()
            .is_some_and(|session| session.info().is_none())
        {
            self.0.lock().end_backends_of(requester);
        }
        Ok(Next::AwaitOpening(opening))
    }

    /// Passes on the cancellation of a call that the server in front has just stopped.
    fn cancel(&self, requester: &Requester, params: Json<'_>) {
        let Some(request_id) = params.get("requestId") else {
            return;
        };
        let reason = params.get("reason").and_then(Json::string);
        let found = self.0.lock().find(requester, request_id);
        for (backend, waiting) in found {
            if waiting.call().is_cancelled() {
                self.0.with_translator(backend, |translator| {
                    translator.cancel(&waiting, reason.as_deref())
                });
            }
        }
    }
}

impl<R: Runtime> Handler for Relay<R> {
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        Box::pin(self.relay(call))
    }

    fn answers_everything(&self) -> bool {
        true
    }

    #[cfg(feature = "tasks")]
    fn server_info(&self, request: &Message) -> Option<serde_json::Value> {
        let requester = self.requester(request);
        let mut state = self.0.lock();
        state
            .pool()
            .server(&requester)?
            .implementation()?
            .parse()
            .ok()
    }

    fn notified(&self, _: &Server, message: Message) {
        let mut requester = self.requester(&message);
        if message.method() == "notifications/cancelled" {
            self.cancel(&requester, message.params());
            // On a pipe, a cancellation does not show which era its call is of.
            if let Some(pipe) = message.pipe_id() {
                requester.scope = Scope::Pipe(pipe);
                self.cancel(&requester, message.params());
            }
            return;
        }
        let Some((backend, opening)) = self.0.lock().recipient(&requester, message.pipe_id())
        else {
            return;
        };
        let pass_on = move |shared: &Shared<R>| {
            shared.with_translator(backend, |translator| {
                translator.handle_notification(message.method(), message.params())
            })
        };
        if pass_on(&self.0).is_none() {
            let shared = self.0.clone();
            self.0.runtime.spawn(async move {
                if opening.wait().await.is_ok() {
                    pass_on(&shared);
                }
            });
        }
    }

    fn session_event(&self, event: &SessionEvent) {
        if let SessionEvent::Ended(session, _) = event {
            let principal = session.principal().map(String::from);
            let mut state = self.0.lock();
            for scope in [Scope::Session(session.id()), Scope::Pipe(session.id())] {
                state.end_backends_of(&Requester {
                    principal: principal.clone(),
                    scope,
                });
            }
        }
    }
}

impl<R: Runtime> Clone for Relay<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Runtime> std::fmt::Debug for Relay<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Relay").field(&self.0.target).finish()
    }
}
