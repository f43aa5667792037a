//! The application's hooks, and putting a server together.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mcp_session_core::server::{
    Caller, Config, EndReason, Endpoint, Gap, Gate, ParsedRequest, RateLimit, Refusal, RequestHead,
    Response, SessionInfo,
};

use super::intake::Protection;
use super::shards::PaddedShard;
use super::stored::{ChosenStore, Stored};
#[cfg(feature = "tasks")]
use super::tasks::SharedTasks;
use super::{Handler, Server, Shared};
#[cfg(feature = "tasks")]
use crate::TaskSettings;
use crate::clock;
use crate::runtime::BoxFuture;
use crate::store::Store;

type Authenticate = dyn Fn(RequestHead) -> BoxFuture<Result<Caller, Response>> + Send + Sync;
type OtherPaths = dyn Fn(RequestHead, Vec<u8>) -> BoxFuture<Option<Response>> + Send + Sync;
type Check = dyn Fn(&ParsedRequest<'_>) -> Result<(), Refusal> + Send + Sync;
type PathRoute = dyn Fn(Server, RequestHead, Vec<u8>) -> BoxFuture<Response> + Send + Sync;

#[derive(Default)]
pub(super) struct Hooks {
    pub(super) protection: Option<Box<dyn Protection>>,
    pub(super) authenticate: Option<Box<Authenticate>>,
    pub(super) checks: Vec<Box<Check>>,
    pub(super) tool_call_limit: Option<Mutex<RateLimit>>,
    pub(super) routes: BTreeMap<String, Box<PathRoute>>,
    pub(super) other_paths: Option<Box<OtherPaths>>,
    pub(super) on_session: Option<Box<dyn Fn(SessionEvent) + Send + Sync>>,
    /// How many threads are in a hook that may block.
    pub(super) threads: AtomicUsize,
}

/// News of a session, for [`Builder::on_session`] and [`Handler::session_event`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SessionEvent {
    /// It has begun.
    Opened(Arc<SessionInfo>),
    /// It has ended.
    Ended(Arc<SessionInfo>, EndReason),
    /// Its client has missed messages.
    Gap(Gap),
}

/// Adds hooks to a [`Server`].
///
/// An async hook is cloned for each request, so keep what it captures behind an [`Arc`]. On
/// `mcp-session-std` it is `async` too, and may block.
///
/// ```
/// use std::collections::HashMap;
/// use std::sync::Arc;
///
/// use mcp_session_driver::{Caller, Config, Response, Router, Server};
///
/// let users = Arc::new(HashMap::from([("alice's token".to_owned(), "alice")]));
/// let server = Server::builder(Config::new("notes", "1.0.0"), Router::new())
///     .authenticate(async move |head| match head.bearer_token().and_then(|token| users.get(token)) {
///         Some(&name) => Ok(Caller::new(name)),
///         None => Err(Response::new(401).header("www-authenticate", "Bearer")),
///     })
///     .other_paths(async |head, _body| (head.path() == "/health").then(|| Response::new(200)))
///     .build();
/// ```
#[must_use]
pub struct Builder {
    config: Config,
    handler: Arc<dyn Handler>,
    hooks: Hooks,
    store: Option<ChosenStore>,
    #[cfg(feature = "tasks")]
    tasks: Option<TaskSettings>,
}

impl Builder {
    pub(super) fn new(config: Config, handler: Arc<dyn Handler>) -> Self {
        Self {
            config,
            handler,
            hooks: Hooks::default(),
            store: None,
            #[cfg(feature = "tasks")]
            tasks: None,
        }
    }

    /// Says who sent each request to the endpoint, before its body is read, or gives the response that
    /// turns it down. A session serves only the principal that opened it.
    ///
    /// The request gets 503 if the hook takes longer than
    /// [`Limits::hook_timeout`](crate::Limits::hook_timeout). The hook's future is dropped then, and
    /// when the client leaves.
    pub fn authenticate<F>(
        mut self,
        hook: impl FnOnce(RequestHead) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Caller, Response>> + Send + 'static,
    {
        self.hooks.authenticate = Some(Box::new(move |head| {
            let hook = hook.clone();
            // The hook is called at the first poll, where it may block.
            Box::pin(async move { hook(head).await })
        }));
        self
    }

    /// Requires a token from an OAuth issuer, and serves the metadata by which clients find that
    /// issuer. Handlers get the token's [`Claims`](crate::oauth::Claims) as an extension of the call.
    ///
    /// If there is an [`authenticate`](Self::authenticate) hook too, a request must pass both.
    #[cfg(feature = "oauth")]
    pub fn oauth<R: crate::runtime::Runtime + Default>(
        mut self,
        server: crate::oauth::ResourceServer<R>,
    ) -> Self {
        let resource = server.resource().clone();
        self.config.allowed_hosts.push(resource.host().to_owned());
        self.hooks.protection = Some(Box::new(server));
        if !resource.config().tool_scopes.is_empty() {
            let check_scopes = move |request: &ParsedRequest<'_>| resource.check(request);
            self.hooks.checks.insert(0, Box::new(check_scopes));
        }
        self
    }

    /// Adds a check that can refuse one request, after it is parsed and before it has any effect. It
    /// sees no cancellation and no answer. It must not wait.
    ///
    /// ```
    /// use mcp_session_driver::{Config, Refusal, Router, Server};
    ///
    /// let server = Server::builder(Config::new("notes", "1.0.0"), Router::new())
    ///     .check(|request| match (request.name().as_deref(), request.principal()) {
    ///         (Some("erase"), None) => Err(Refusal::forbidden("log in to erase notes")),
    ///         _ => Ok(()),
    ///     })
    ///     .build();
    /// ```
    pub fn check(
        mut self,
        check: impl Fn(&ParsedRequest<'_>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.checks.push(Box::new(check));
        self
    }

    /// Allows each user a burst of `count` tool calls, which come back evenly over `period`. A call past
    /// that gets 429 with `Retry-After`.
    ///
    /// A user is a principal, or an anonymous client's address. Each node counts for itself.
    ///
    /// # Panics
    ///
    /// If `count` is zero.
    pub fn limit_tool_calls(mut self, count: u32, period: Duration) -> Self {
        self.hooks.tool_call_limit = Some(Mutex::new(RateLimit::new(count, period)));
        self
    }

    /// Answers requests of any method for one path besides the endpoint's. The hook is given the server,
    /// the request's head and its body. As with [`Self::other_paths`], nobody is authenticated.
    ///
    /// ```
    /// use mcp_session_driver::{Config, Response, Router, Server};
    ///
    /// let server = Server::builder(Config::new("notes", "1.0.0"), Router::new())
    ///     .route("/sessions", async |server, _head, _body| {
    ///         Response::new(200).body("text/plain", server.stats().sessions.to_string())
    ///     })
    ///     .build();
    /// ```
    pub fn route<F>(
        mut self,
        path: &str,
        hook: impl FnOnce(Server, RequestHead, Vec<u8>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let route: Box<PathRoute> = Box::new(move |server, head, body| {
            let hook = hook.clone();
            Box::pin(async move { hook(server, head, body).await })
        });
        self.hooks.routes.insert(path.into(), route);
        self
    }

    /// Answers requests for all other paths that have no [route](Self::route); `None` is 404. These are not
    /// authenticated, and their `Origin` is not checked, though their `Host` is.
    pub fn other_paths<F>(
        mut self,
        hook: impl FnOnce(RequestHead, Vec<u8>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Option<Response>> + Send + 'static,
    {
        self.hooks.other_paths = Some(Box::new(move |head, body| {
            let hook = hook.clone();
            Box::pin(async move { hook(head, body).await })
        }));
        self
    }

    /// Hears when a session opens, ends or misses messages. It should return quickly.
    pub fn on_session(mut self, hook: impl Fn(SessionEvent) + Send + Sync + 'static) -> Self {
        self.hooks.on_session = Some(Box::new(hook));
        self
    }

    /// Keeps sessions in `store`, so that they outlive the process. `mcp-session-store` has a file for one
    /// node, and Valkey or Redis for several.
    pub fn store(mut self, store: impl Store) -> Self {
        self.config
            .state_key
            .get_or_insert_with(|| store.state_key());
        Self {
            store: Some(ChosenStore::new(store)),
            ..self
        }
    }

    /// Turns on the Tasks extension of 2026-07-28. For a client that declares it, a tool call that takes a while
    /// becomes a task, and goes on if its connection breaks. With a [store](Self::store), its result outlives the
    /// process. The handler needs no change.
    ///
    /// ```
    /// use mcp_session_driver::{Config, Router, Server, TaskSettings};
    ///
    /// let server = Server::builder(Config::new("archive", "1.0.0"), Router::new())
    ///     .tasks(TaskSettings::default())
    ///     .build();
    /// ```
    #[cfg(feature = "tasks")]
    pub fn tasks(mut self, settings: TaskSettings) -> Self {
        mcp_session_core::tasks::declare(&mut self.config.capabilities);
        self.tasks = Some(settings);
        self
    }

    /// The server, not yet listening.
    pub fn build(self) -> Server {
        let Self {
            mut config,
            handler,
            hooks,
            store,
            #[cfg(feature = "tasks")]
            tasks,
        } = self;
        config.host_answers_everything |= handler.answers_everything();
        config.merge_capabilities(handler.capabilities());
        let count = match std::thread::available_parallelism().map_or(1, usize::from) {
            _ if config
                .fallbacks
                .iter()
                .any(|fallback| fallback.searches_sessions()) =>
            {
                1
            }
            1 => 1,
            cores => (2 * cores).next_power_of_two().min(64),
        };
        let gate = Gate::new(config, clock::seed()).with_text_memory(super::buffers::TEXT_MEMORY);
        let gate = Arc::new(gate);
        let shard = |index| {
            PaddedShard::new(
                Endpoint::shard(gate.clone(), clock::seed(), index, count),
                store.is_some(),
            )
        };
        Server(Arc::new(Shared {
            shards: (0..count).map(shard).collect(),
            totals: super::usage::Totals::new(&gate.config().limits, count),
            #[cfg(feature = "tasks")]
            tasks: tasks.map(|settings| SharedTasks::new(settings, gate.clone(), store.is_some())),
            stored: store.map(|store| Arc::new(Stored::new(store, gate.config()))),
            gate,
            handler,
            hooks,
            lifecycle: Default::default(),
            executor: Default::default(),
            refusals: Default::default(),
        }))
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
