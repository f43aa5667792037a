//! A small router: tools with typed arguments, and any other method by name.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use mcp_session_core::RpcError;
pub use mcp_session_core::server::Tool;
use mcp_session_core::server::{Message, Reply, Routed, Routes};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Call, Handler, Server};
use crate::runtime::BoxFuture;

type Route = Box<dyn Fn(Call) -> BoxFuture<Result<Reply, RpcError>> + Send + Sync>;
type Listener = Box<dyn Fn(&Server, Message) + Send + Sync>;

/// A [`Handler`] that answers `tools/list` and `tools/call`, and declares the capabilities that its
/// routes imply.
///
/// ```
/// use mcp_session_driver::{Call, Reply, Router, RpcError, Tool, json};
///
/// #[derive(serde::Deserialize)]
/// struct Add {
///     a: f64,
///     b: f64,
/// }
///
/// async fn add(_call: Call, Add { a, b }: Add) -> Result<Reply, RpcError> {
///     Ok(Reply::text((a + b).to_string()))
/// }
///
/// let number = json!({ "type": "number" });
/// let schema = json!({ "type": "object", "properties": { "a": number, "b": number }, "required": ["a", "b"] });
/// let router = Router::new()
///     .tool(Tool::new("add", "Adds two numbers", schema), add)
///     .method("prompts/list", async |_call| Reply::json(&json!({ "prompts": [] })));
/// ```
///
/// A route is cloned for each call, so state that calls share goes behind an [`Arc`]:
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicU64, Ordering};
///
/// use mcp_session_driver::{Reply, Router, Tool, Value, json};
///
/// let issued = Arc::new(AtomicU64::new(0));
/// let ticket = Tool::new("ticket", "Takes a number", json!({ "type": "object" }));
/// let router = Router::new().tool(ticket, async move |_call, _: Value| {
///     Reply::structured(&json!({ "number": issued.fetch_add(1, Ordering::Relaxed) }))
/// });
/// ```
#[derive(Default)]
#[must_use]
pub struct Router {
    routes: Routes<Route>,
    listing: OnceLock<Result<Reply, RpcError>>,
    notifications: BTreeMap<String, Listener>,
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool. Arguments that do not decode as `Args` give a tool error that says why, which lets the
    /// model correct them. The schema is not enforced beyond that.
    ///
    /// # Panics
    ///
    /// If the name is taken, or the schema has an invalid `x-mcp-header`.
    pub fn tool<Args, F>(
        mut self,
        tool: Tool,
        run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let route: Route = Box::new(move |call| match Tool::arguments(&call) {
            Ok(arguments) => Box::pin(run.clone()(call, arguments)),
            Err(reply) => Box::pin(ready(Ok(reply))),
        });
        self.routes.add_tool(tool, route);
        self
    }

    /// Serves any other method, such as `resources/read`. One for `tools/list` takes the router's place,
    /// and one for `tools/call` gets the tools that the router does not have.
    pub fn method<F>(
        mut self,
        method: &str,
        run: impl FnOnce(Call) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        self.routes
            .add_method(method, Box::new(move |call| Box::pin(run.clone()(call))));
        self
    }

    /// Hears a notification, such as `notifications/roots/list_changed`. It should return quickly.
    pub fn notification(
        mut self,
        method: &str,
        hear: impl Fn(&Server, Message) + Send + Sync + 'static,
    ) -> Self {
        self.notifications.insert(method.into(), Box::new(hear));
        self
    }
}

impl Handler for Router {
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        match self.routes.find(&call) {
            Ok(Routed::To(route)) => route(call),
            Ok(Routed::Listing) => Box::pin(ready(
                self.listing.get_or_init(|| self.routes.listing()).clone(),
            )),
            Err(error) => Box::pin(ready(Err(error))),
        }
    }

    fn capabilities(&self) -> Map<String, Value> {
        self.routes.capabilities()
    }

    fn notified(&self, server: &Server, message: Message) {
        if let Some(hear) = self.notifications.get(message.method()) {
            hear(server, message);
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
