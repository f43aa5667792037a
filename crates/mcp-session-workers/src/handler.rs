//! The application's side of a server. Nothing here needs to be `Send`.

use std::future::ready;
use std::pin::Pin;
use std::rc::Rc;

use mcp_session_core::RpcError;
use mcp_session_core::server::{Message, Reply, Routed, Routes, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use worker::Env;

use crate::Call;

/// A boxed future that stays on its thread.
pub type LocalFuture<T> = Pin<Box<dyn Future<Output = T>>>;

type Route = Box<dyn Fn(Call) -> LocalFuture<Result<Reply, RpcError>>>;

/// Serves calls in every dialect. [`Router`] is one, and so is any async function of a [`Call`].
///
/// Its memory lasts only as long as a request, or an object's time awake. Keep state in
/// [`Session::set_value`](crate::Session::set_value) or behind a binding.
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

/// A [`Handler`] that answers `tools/list` and `tools/call`, and declares the capabilities that its
/// routes imply. A route is cloned for each call, so state that calls share goes behind an [`Rc`].
#[derive(Debug, Default)]
#[must_use]
pub struct Router(Routes<Route>);

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool. Arguments that do not decode as `Args` give a tool error that says why.
    ///
    /// # Panics
    ///
    /// If the name is taken, or the schema has an invalid `x-mcp-header`.
    pub fn tool<Args, F>(
        mut self,
        tool: Tool,
        run: impl FnOnce(Call, Args) -> F + Clone + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        let route: Route = Box::new(move |call| match Tool::arguments(&call) {
            Ok(arguments) => Box::pin(run.clone()(call, arguments)),
            Err(reply) => Box::pin(ready(Ok(reply))),
        });
        self.0.add_tool(tool, route);
        self
    }

    /// Serves any other method, such as `resources/read`.
    pub fn method<F>(mut self, method: &str, run: impl FnOnce(Call) -> F + Clone + 'static) -> Self
    where
        F: Future<Output = Result<Reply, RpcError>> + 'static,
    {
        self.0
            .add_method(method, Box::new(move |call| Box::pin(run.clone()(call))));
        self
    }
}

impl Handler for Router {
    fn call(self: Rc<Self>, call: Call) -> LocalFuture<Result<Reply, RpcError>> {
        match self.0.find(&call) {
            Ok(Routed::To(route)) => route(call),
            Ok(Routed::Listing) => Box::pin(ready(self.0.listing())),
            Err(error) => Box::pin(ready(Err(error))),
        }
    }

    fn capabilities(&self) -> Map<String, Value> {
        self.0.capabilities()
    }
}
