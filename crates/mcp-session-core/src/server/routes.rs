//! The table behind a router: which tool or method a call is for. What a route is, is up to the host.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Call, Reply};
use crate::mirror::ParamHeaders;
use crate::{Excerpt, RpcError};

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

    /// Decodes a call's arguments, or gives the tool error that lets the model correct them.
    pub fn arguments<Args: DeserializeOwned>(call: &Call) -> Result<Args, Reply> {
        call.arguments()
            .parse()
            .map_err(|error| Reply::tool_error(format!("invalid arguments: {error}")))
    }
}

/// Tools and other methods by name, each with a route of the host's own type.
pub struct Routes<R> {
    definitions: Vec<Value>,
    tools: BTreeMap<String, (ParamHeaders, R)>,
    methods: BTreeMap<String, R>,
}

/// Where a call goes.
#[derive(Debug)]
pub enum Routed<'r, R> {
    /// To this route.
    To(&'r R),
    /// It is `tools/list`, and [`Routes::listing`] answers it.
    Listing,
}

impl<R> Routes<R> {
    /// Adds a tool.
    ///
    /// # Panics
    ///
    /// If the name is taken, or the schema has an invalid `x-mcp-header`.
    pub fn add_tool(&mut self, tool: Tool, route: R) {
        let name = tool.0["name"].as_str().unwrap_or_default().to_owned();
        let mirrored = ParamHeaders::from_schema(&tool.0["inputSchema"])
            .unwrap_or_else(|error| panic!("tool `{name}`: {error}"));
        let earlier = self.tools.insert(name.clone(), (mirrored, route));
        assert!(earlier.is_none(), "there are two tools called `{name}`");
        self.definitions.push(tool.0);
    }

    /// Adds any other method. One for `tools/list` takes the listing's place, and one for `tools/call` gets
    /// the tools that the table does not have.
    pub fn add_method(&mut self, method: &str, route: R) {
        self.methods.insert(method.into(), route);
    }

    /// Finds a call's route. For a tool, it also checks the `Mcp-Param-*` headers and the arguments' form.
    pub fn find(&self, call: &Call) -> Result<Routed<'_, R>, RpcError> {
        let tool = (call.method() == "tools/call")
            .then(|| self.tools.get(&*call.name()?))
            .flatten();
        if let Some((mirrored, route)) = tool {
            call.check_param_headers(mirrored)?;
            // serde would also fill a struct from an array.
            if !call.arguments().is_object() {
                return Err(RpcError::invalid_params("`arguments` must be an object"));
            }
            return Ok(Routed::To(route));
        }
        if let Some(route) = self.methods.get(call.method()) {
            return Ok(Routed::To(route));
        }
        match call.method() {
            "tools/list" if !self.tools.is_empty() => Ok(Routed::Listing),
            "tools/call" if !self.tools.is_empty() => Err(match call.name() {
                Some(name) => {
                    RpcError::invalid_params(format_args!("unknown tool {}", Excerpt(&name)))
                }
                None => RpcError::invalid_params("`name` must be a string"),
            }),
            other => Err(RpcError::method_not_found(other)),
        }
    }

    /// The result of `tools/list`.
    pub fn listing(&self) -> Result<Reply, RpcError> {
        Reply::json(&json!({ "tools": self.definitions }))
    }

    /// The capabilities that the routes imply. `resources.subscribe` is left to the configuration: it lets
    /// any client watch any URI, unless a route refuses.
    pub fn capabilities(&self) -> Map<String, Value> {
        let serves = |group: &str| {
            self.methods
                .keys()
                .any(|method| method.split('/').next() == Some(group))
        };
        let lists = ["tools", "prompts", "resources"]
            .into_iter()
            .filter(|&group| serves(group) || group == "tools" && !self.tools.is_empty());
        let completions = serves("completion").then(|| ("completions".into(), json!({})));
        lists
            .map(|group| (group.into(), json!({ "listChanged": true })))
            .chain(completions)
            .collect()
    }
}

impl<R> Default for Routes<R> {
    fn default() -> Self {
        Self {
            definitions: Vec::new(),
            tools: BTreeMap::new(),
            methods: BTreeMap::new(),
        }
    }
}

impl<R> std::fmt::Debug for Routes<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Routes")
            .field("tools", &self.tools.keys())
            .field("methods", &self.methods.keys())
            .finish()
    }
}
