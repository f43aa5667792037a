//! The application's side of a server. Nothing here needs to be `Send`.

use std::collections::BTreeMap;
use std::future::ready;
use std::pin::Pin;
use std::rc::Rc;

use mcp_session_core::RpcError;
use mcp_session_core::server::{Message, Reply};
use mcp_session_handler::{CompiledTool, Prompt, Resource, Routed, Routes, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use worker::Env;

use crate::Call;

/// A boxed future that stays on its thread.
pub type LocalFuture<T> = Pin<Box<dyn Future<Output = T>>>;

type Route = Box<dyn Fn(Call) -> LocalFuture<Result<Reply, RpcError>>>;
type Filter = Box<dyn Fn(&Call, &Tool) -> bool>;
type Listener = Box<dyn Fn(&Env, Message)>;

/// Serves calls in every dialect. [`Router`] is one, and so is any async function of a [`Call`].
///
/// Its memory lasts only as long as a request, or an object's time awake. Keep state in
/// the [`Session`](crate::Session)'s value or behind a binding.
pub trait Handler: 'static {
    /// Gives a call its outcome. The future runs to its end even if the call is cancelled.
    fn call(self: Rc<Self>, call: Call) -> LocalFuture<Result<Reply, RpcError>>;

    /// The capabilities to declare, besides those in the configuration.
    fn capabilities(&self) -> Map<String, Value> {
        Map::new()
    }

    /// Hears a client's notification, such as `notifications/initialized`.
    fn notified(&self, _env: &Env, _message: Message) {}
}

impl<F, Fut> Handler for F
where
    F: FnOnce(Call) -> Fut + Clone + 'static,
    Fut: Future<Output = Result<Reply, RpcError>> + 'static,
{
    fn call(self: Rc<Self>, call: Call) -> LocalFuture<Result<Reply, RpcError>> {
        Box::pin(F::clone(&self)(call))
    }
}

/// A [`Handler`] that lists and serves tools, prompts and resources, and declares the capabilities that
/// its routes imply. A route is cloned for each call, so state that calls share goes behind an [`Rc`].
#[derive(Default)]
#[must_use]
pub struct Router {
    routes: Routes<Route>,
    filter: Option<Filter>,
    notifications: BTreeMap<String, Listener>,
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool. Arguments or a result that break its schemas give a tool error that says why.
    ///
    /// # Panics
    ///
    /// If the name is taken, or the tool is [invalid](mcp_session_handler::InvalidTool).
    pub fn tool<Args, F>(
        mut self,
        tool: Tool,
        run: impl FnOnce(Call, Args) -> F + Clone + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        let tool = CompiledTool::new(tool).unwrap_or_else(|error| panic!("{error}"));
        let checks = tool.clone();
        let route: Route = Box::new(move |call| match checks.arguments(&call) {
            Ok(arguments) => Box::pin(checks.check_output(run.clone()(call, arguments))),
            Err(reply) => Box::pin(ready(Ok(reply))),
        });
        self.routes.add_tool(tool, route);
        self
    }

    /// Gives each caller only the tools that `allows` lets through. The others are not listed, and are
    /// unknown when called.
    pub fn filter_tools(mut self, allows: impl Fn(&Call, &Tool) -> bool + 'static) -> Self {
        self.filter = Some(match self.filter.take() {
            None => Box::new(allows),
            Some(earlier) => {
                Box::new(move |call: &Call, tool: &Tool| earlier(call, tool) && allows(call, tool))
            }
        });
        self
    }

    /// Adds a prompt. Its arguments are strings. A request that lacks a required one is refused.
    ///
    /// # Panics
    ///
    /// If the name is taken.
    pub fn prompt<Args, F>(
        mut self,
        prompt: Prompt,
        run: impl FnOnce(Call, Args) -> F + Clone + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        let listed = prompt.clone();
        let route = decoding_route(move |call| prompt.arguments(call), run);
        self.routes.add_prompt(listed, route);
        self
    }

    /// Adds a resource, or a template for many. `read` is given the template's variables, which are strings.
    pub fn resource<Variables, F>(
        mut self,
        resource: Resource,
        read: impl FnOnce(Call, Variables) -> F + Clone + 'static,
    ) -> Self
    where
        Variables: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        let listed = resource.clone();
        let route = decoding_route(move |call| resource.variables(call), read);
        self.routes.add_resource(listed, route);
        self
    }

    /// Serves any other method, such as `completion/complete`.
    pub fn method<F>(mut self, method: &str, run: impl FnOnce(Call) -> F + Clone + 'static) -> Self
    where
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        let route: Route = Box::new(move |call| Box::pin(run.clone()(call)));
        self.routes.add_method(method, route);
        self
    }

    /// Hears a notification, such as `notifications/roots/list_changed`.
    pub fn notification(mut self, method: &str, hear: impl Fn(&Env, Message) + 'static) -> Self {
        self.notifications.insert(method.into(), Box::new(hear));
        self
    }
}

fn decoding_route<Args, F>(
    decode: impl Fn(&Call) -> Result<Args, RpcError> + 'static,
    run: impl FnOnce(Call, Args) -> F + Clone + 'static,
) -> Route
where
    F: Future<Output = Result<Reply, RpcError>> + 'static,
{
    Box::new(move |call| match decode(&call) {
        Ok(arguments) => Box::pin(run.clone()(call, arguments)),
        Err(error) => Box::pin(ready(Err(error))),
    })
}

impl Handler for Router {
    fn call(self: Rc<Self>, call: Call) -> LocalFuture<Result<Reply, RpcError>> {
        let filter = self
            .filter
            .as_ref()
            .map(|allows| |tool: &Tool| allows(&call, tool));
        match self.routes.find(&call, filter) {
            Routed::To(route) => route(call),
            Routed::Answered(outcome) => Box::pin(ready(outcome)),
        }
    }

    fn capabilities(&self) -> Map<String, Value> {
        self.routes.capabilities()
    }

    fn notified(&self, env: &Env, message: Message) {
        if let Some(hear) = self.notifications.get(message.method()) {
            hear(env, message);
        }
    }
}

impl std::fmt::Debug for Router {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Router")
            .field("routes", &self.routes)
            .finish_non_exhaustive()
    }
}
