//! A small router: tools with typed arguments, and any other method by name.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use mcp_session_core::mirror::ParamHeaders;
use mcp_session_core::server::{Message, Reply};
use mcp_session_core::{Excerpt, RpcError};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Call, Handler, Server};
use crate::runtime::BoxFuture;

type Route = Box<dyn Fn(Call) -> BoxFuture<Result<Reply, RpcError>> + Send + Sync>;
type Listener = Box<dyn Fn(&Server, Message) + Send + Sync>;

/// What `tools/list` says of a tool.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tool(Value);

impl Tool {
    /// A tool whose arguments follow the JSON Schema `input_schema`.
    pub fn new(name: &str, description: &str, input_schema: Value) -> Self {
        Self(json!({ "name": name, "description": description, "inputSchema": input_schema }))
    }

    /// A tool whose schema is derived from the type of its arguments.
    #[cfg(feature = "schemars")]
    pub fn of<Args: schemars::JsonSchema>(name: &str, description: &str) -> Self {
        Self::new(name, description, schemars::schema_for!(Args).to_value())
    }

    /// Sets another field, such as `title`, `annotations` or `outputSchema`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }
}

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
#[derive(Default)]
#[must_use]
pub struct Router {
    definitions: Vec<Value>,
    listing: OnceLock<Result<Reply, RpcError>>,
    tools: BTreeMap<String, Route>,
    methods: BTreeMap<String, Route>,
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
    pub fn tool<Args, F>(mut self, tool: Tool, run: impl Fn(Call, Args) -> F + Send + Sync + 'static) -> Self
    where
        Args: DeserializeOwned,
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        let name = tool.0["name"].as_str().unwrap_or_default().to_owned();
        let mirrored = ParamHeaders::from_schema(&tool.0["inputSchema"])
            .unwrap_or_else(|error| panic!("tool `{name}`: {error}"));
        let route: Route = Box::new(move |call| {
            if let Err(mismatch) = call.check_param_headers(&mirrored) {
                return Box::pin(ready(Err(mismatch)));
            }
            // serde would also fill a struct from an array.
            if !call.arguments().is_object() {
                return Box::pin(ready(Err(RpcError::invalid_params("`arguments` must be an object"))));
            }
            match call.arguments().parse() {
                Ok(arguments) => Box::pin(run(call, arguments)),
                Err(error) => Box::pin(ready(Ok(Reply::tool_error(format!("invalid arguments: {error}"))))),
            }
        });
        assert!(self.tools.insert(name.clone(), route).is_none(), "there are two tools called `{name}`");
        self.definitions.push(tool.0);
        self
    }

    /// Serves any other method, such as `resources/read`. One for `tools/list` takes the router's place,
    /// and one for `tools/call` gets the tools that the router does not have.
    pub fn method<F>(mut self, method: &str, run: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
    {
        self.methods.insert(method.into(), Box::new(move |call| Box::pin(run(call))));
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

    fn unrouted(&self, call: &Call) -> Result<Reply, RpcError> {
        match call.method() {
            "tools/list" if !self.tools.is_empty() => {
                self.listing.get_or_init(|| Reply::json(&json!({ "tools": self.definitions }))).clone()
            }
            "tools/call" if !self.tools.is_empty() => Err(match call.name() {
                Some(name) => RpcError::invalid_params(format_args!("unknown tool {}", Excerpt(&name))),
                None => RpcError::invalid_params("`name` must be a string"),
            }),
            other => Err(RpcError::method_not_found(other)),
        }
    }
}

impl Handler for Router {
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        let tool = (call.method() == "tools/call").then(|| self.tools.get(&*call.name()?)).flatten();
        match tool.or_else(|| self.methods.get(call.method())) {
            Some(route) => route(call),
            None => Box::pin(ready(self.unrouted(&call))),
        }
    }

    /// `resources.subscribe` is left to the configuration: it lets any client watch any URI, unless a
    /// route refuses.
    fn capabilities(&self) -> Map<String, Value> {
        let serves = |group: &str| self.methods.keys().any(|method| method.split('/').next() == Some(group));
        let lists = ["tools", "prompts", "resources"]
            .into_iter()
            .filter(|&group| serves(group) || group == "tools" && !self.tools.is_empty());
        let completions = serves("completion").then(|| ("completions".into(), json!({})));
        lists.map(|group| (group.into(), json!({ "listChanged": true }))).chain(completions).collect()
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
            .field("tools", &self.tools.keys())
            .field("methods", &self.methods.keys())
            .finish_non_exhaustive()
    }
}
