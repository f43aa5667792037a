//! A small router: tools, prompts and resources with typed arguments, and any other method by name.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, PoisonError, RwLock};

use mcp_session_core::RpcError;
use mcp_session_core::server::{Change, Message, Reply};
use mcp_session_handler::{CompiledTool, InvalidTool, Prompt, Resource, Routed, Routes, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Call, Handler, Server};
use crate::runtime::BoxFuture;

type Route = Arc<dyn Fn(Call) -> BoxFuture<Result<Reply, RpcError>> + Send + Sync>;
type Filter = Box<dyn Fn(&Call, &Tool) -> bool + Send + Sync>;
type Listener = Box<dyn Fn(&Server, Message) + Send + Sync>;

/// A [`Handler`] that lists and serves tools, prompts and resources, and declares the capabilities that
/// its routes imply.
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
    routes: SharedRoutes,
    filter: Option<Filter>,
    notifications: BTreeMap<String, Listener>,
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool. Arguments that break its input schema, or do not decode as `Args`, give a tool error
    /// that names the field and the rule, so that the model can correct them. A result that breaks its
    /// output schema becomes a tool error too. Schemas are enforced by the cargo feature `validation`.
    ///
    /// # Panics
    ///
    /// If the name is taken, or the tool is [invalid](InvalidTool).
    pub fn tool<Args, F>(
        self,
        tool: Tool,
        run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let tool = CompiledTool::new(tool).unwrap_or_else(|error| panic!("{error}"));
        let route = tool_route(tool.clone(), run);
        self.routes.change(|routes| routes.add_tool(tool, route));
        self
    }

    /// Gives each caller only the tools that `allows` lets through. The others are not listed, and are
    /// unknown when called.
    ///
    /// ```
    /// use mcp_session_driver::Router;
    ///
    /// let router = Router::new()
    ///     .filter_tools(|call, tool| !tool.name().starts_with("admin_") || call.principal() == Some("root"));
    /// ```
    pub fn filter_tools(
        mut self,
        allows: impl Fn(&Call, &Tool) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filter = Some(match self.filter.take() {
            None => Box::new(allows),
            Some(earlier) => {
                Box::new(move |call: &Call, tool: &Tool| earlier(call, tool) && allows(call, tool))
            }
        });
        self
    }

    /// A handle that changes the tools while the router is being served. The router then declares tools
    /// even if it starts with none.
    pub fn tools(&self) -> Tools {
        self.routes.change(Routes::declare_tools);
        Tools(self.routes.clone())
    }

    /// Adds a prompt. Its arguments are strings. A request that lacks a required one is refused.
    ///
    /// ```
    /// use mcp_session_driver::{Content, Prompt, Reply, Router};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Poem {
    ///     subject: String,
    /// }
    ///
    /// let poem = Prompt::new("poem", "Asks for a poem").argument("subject", "What it is about");
    /// let router = Router::new().prompt(poem, async |_call, Poem { subject }| {
    ///     Ok(Reply::prompt([Content::text(format!("Write a poem about {subject}."))]))
    /// });
    /// ```
    ///
    /// # Panics
    ///
    /// If the name is taken.
    pub fn prompt<Args, F>(
        self,
        prompt: Prompt,
        run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let listed = prompt.clone();
        let route = decoding_route(move |call| prompt.arguments(call), run);
        self.routes
            .change(|routes| routes.add_prompt(listed, route));
        self
    }

    /// Adds a resource, or a template for many. `read` is given the template's variables, which are strings.
    /// A URI goes to its own resource, or else to the first template that fits.
    ///
    /// ```
    /// use mcp_session_driver::{Call, Reply, Resource, Router};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Page {
    ///     number: String,
    /// }
    ///
    /// let pages = Resource::template("book://pages/{number}", "A page");
    /// let router = Router::new().resource(pages, async |call: Call, Page { number }| {
    ///     let uri = call.name().unwrap_or_default();
    ///     Ok(Reply::resource_text(&uri, "text/plain", format!("This is page {number}.")))
    /// });
    /// ```
    pub fn resource<Variables, F>(
        self,
        resource: Resource,
        read: impl FnOnce(Call, Variables) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Variables: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let listed = resource.clone();
        let route = decoding_route(move |call| resource.variables(call), read);
        self.routes
            .change(|routes| routes.add_resource(listed, route));
        self
    }

    /// Serves any other method, such as `completion/complete`. One for a list, such as `resources/list`, takes
    /// the router's place. One for `tools/call`, `prompts/get` or `resources/read` gets the names that the
    /// router does not have.
    pub fn method<F>(
        self,
        method: &str,
        run: impl FnOnce(Call) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let route: Route = Arc::new(move |call| Box::pin(run.clone()(call)));
        self.routes
            .change(|routes| routes.add_method(method, route));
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
        let filter = self
            .filter
            .as_ref()
            .map(|allows| |tool: &Tool| allows(&call, tool));
        match self.routes.current().find(&call, filter) {
            Routed::To(route) => route(call),
            Routed::Answered(outcome) => Box::pin(ready(outcome)),
        }
    }

    fn capabilities(&self) -> Map<String, Value> {
        self.routes.current().capabilities()
    }

    #[cfg(feature = "tasks")]
    fn task_policy(&self, call: &Call) -> crate::TaskPolicy {
        let filter = self.filter.as_ref();
        let filter = filter.map(|allows| |tool: &Tool| allows(call, tool));
        self.routes.current().task_policy(call, filter)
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

/// Changes the tools of a [`Router`] that is being served. Cloning it is cheap.
///
/// Each change is announced to the clients of `server`. A call that is running keeps the tool that it
/// started with. With several nodes, make the change on each.
///
/// ```
/// use mcp_session_driver::{Config, Reply, Router, Server, Tool, json};
///
/// let router = Router::new();
/// let tools = router.tools();
/// let server = Server::new(Config::new("plugins", "1.0.0"), router);
///
/// let hello = Tool::new("hello", "Greets", json!({}));
/// tools.insert(&server, hello, async |_call, (): ()| Ok(Reply::text("hello")))?;
/// assert!(tools.remove(&server, "hello").is_some());
/// # Ok::<(), mcp_session_driver::InvalidTool>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tools(SharedRoutes);

impl Tools {
    /// Adds a tool as [`Router::tool`] does, or replaces the one that has its name.
    pub fn insert<Args, F>(
        &self,
        server: &Server,
        tool: Tool,
        run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
    ) -> Result<(), InvalidTool>
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let tool = CompiledTool::new(tool)?;
        let route = tool_route(tool.clone(), run);
        // The route that is replaced holds the application's values, so it is dropped outside the lock.
        let _replaced = self.0.change(|routes| routes.set_tool(tool, route));
        server.announce(&Change::Tools);
        Ok(())
    }

    /// Removes a tool, and returns it if there was one.
    pub fn remove(&self, server: &Server, name: &str) -> Option<Tool> {
        let (removed, _route) = self.0.change(|routes| routes.remove_tool(name))?;
        server.announce(&Change::Tools);
        Some(removed.tool().clone())
    }
}

/// A table that can change. A call takes the current version, so no route or filter runs under the lock.
#[derive(Clone, Debug, Default)]
struct SharedRoutes(Arc<RwLock<Arc<Routes<Route>>>>);

impl SharedRoutes {
    fn current(&self) -> Arc<Routes<Route>> {
        self.0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Routes<Route>) -> T) -> T {
        let mut routes = self.0.write().unwrap_or_else(PoisonError::into_inner);
        edit(Arc::make_mut(&mut routes))
    }
}

fn decoding_route<Args, F>(
    decode: impl Fn(&Call) -> Result<Args, RpcError> + Send + Sync + 'static,
    run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
) -> Route
where
    F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
{
    Arc::new(move |call| match decode(&call) {
        Ok(arguments) => Box::pin(run.clone()(call, arguments)),
        Err(error) => Box::pin(ready(Err(error))),
    })
}

fn tool_route<Args, F>(
    tool: CompiledTool,
    run: impl FnOnce(Call, Args) -> F + Clone + Send + Sync + 'static,
) -> Route
where
    Args: DeserializeOwned,
    F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
{
    Arc::new(move |call| match tool.arguments(&call) {
        Ok(arguments) => Box::pin(tool.check_output(run.clone()(call, arguments))),
        Err(reply) => Box::pin(ready(Ok(reply))),
    })
}
