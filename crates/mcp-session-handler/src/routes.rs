//! The table behind a router: which tool, prompt, resource or method a call is for.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use mcp_session_core::server::{Call, Reply};
#[cfg(feature = "tasks")]
use mcp_session_core::tasks::TaskPolicy;
use mcp_session_core::{Excerpt, RpcError};
use serde_json::{Map, Value, json};

use crate::{CompiledTool, Prompt, Resource, Tool};

/// How many prompts, resources or templates are listed at a time.
const PAGE_SIZE: usize = 1000;

/// Tools, prompts, resources and other methods. Each has a route, which is whatever the host runs to serve
/// a call.
#[derive(Clone)]
pub struct Routes<R> {
    tools: BTreeMap<String, ToolRoute<R>>,
    /// How many tools have ever been added.
    tools_added: usize,
    /// Whether `tools/list` is served. It stays set when the last tool is removed.
    serves_tools: bool,
    prompts: Vec<(Prompt, R)>,
    resources: Vec<(Resource, R)>,
    methods: BTreeMap<String, R>,
    /// The result of `tools/list` in the revisions that have a handshake.
    handshake_listing: OnceLock<Result<Reply, RpcError>>,
    stateless_listing: OnceLock<Result<Reply, RpcError>>,
}

#[derive(Clone)]
struct ToolRoute<R> {
    /// Tools are listed in the order in which they were added.
    position: usize,
    compiled: CompiledTool,
    route: R,
}

/// Where a call goes.
#[derive(Debug)]
pub enum Routed<'r, R> {
    /// To this route.
    To(&'r R),
    /// Nowhere: this is its outcome.
    Answered(Result<Reply, RpcError>),
}

impl<R> Routes<R> {
    /// Adds a tool.
    ///
    /// # Panics
    ///
    /// If the name is taken.
    pub fn add_tool(&mut self, compiled: CompiledTool, route: R) {
        let name = compiled.tool().name();
        assert!(
            !self.tools.contains_key(name),
            "there are two tools called `{name}`"
        );
        self.set_tool(compiled, route);
    }

    /// Adds a tool, or replaces the one that has its name and returns that one's route.
    pub fn set_tool(&mut self, compiled: CompiledTool, route: R) -> Option<R> {
        let name = compiled.tool().name().to_owned();
        let position = self
            .tools
            .get(&name)
            .map_or(self.tools_added, |old| old.position);
        let replaced = self.tools.insert(
            name,
            ToolRoute {
                position,
                compiled,
                route,
            },
        );
        self.tools_added += 1;
        self.serves_tools = true;
        self.forget_listings();
        replaced.map(|replaced| replaced.route)
    }

    /// Removes a tool, and returns it with its route.
    pub fn remove_tool(&mut self, name: &str) -> Option<(CompiledTool, R)> {
        let removed = self.tools.remove(name)?;
        self.forget_listings();
        Some((removed.compiled, removed.route))
    }

    /// Makes the table declare and list tools even before it has any.
    pub fn declare_tools(&mut self) {
        self.serves_tools = true;
    }

    /// Adds a prompt.
    ///
    /// # Panics
    ///
    /// If the name is taken.
    pub fn add_prompt(&mut self, prompt: Prompt, route: R) {
        let name = prompt.name();
        assert!(
            self.prompt_route(name).is_none(),
            "there are two prompts called `{name}`"
        );
        self.prompts.push((prompt, route));
    }

    /// Adds a resource or a template. A URI goes to its own resource, or else to the first template that fits.
    pub fn add_resource(&mut self, resource: Resource, route: R) {
        self.resources.push((resource, route));
    }

    /// Adds any other method. One for a list takes the table's place. One for `tools/call`, `prompts/get` or
    /// `resources/read` gets the names that the table does not have.
    pub fn add_method(&mut self, method: &str, route: R) {
        self.methods.insert(method.into(), route);
    }

    /// Finds a call's route. A tool that `filter` turns down is not listed, and is unknown when called.
    pub fn find(&self, call: &Call, filter: Option<impl Fn(&Tool) -> bool>) -> Routed<'_, R> {
        if call.method() == "tools/call"
            && let Some(found) = call.name().and_then(|name| self.tools.get(&*name))
        {
            if filter.is_some_and(|allows| !allows(found.compiled.tool())) {
                return Routed::Answered(Err(unknown("tool", call)));
            }
            return match found.compiled.check_request(call) {
                Ok(()) => Routed::To(&found.route),
                Err(error) => Routed::Answered(Err(error)),
            };
        }
        let named = match call.method() {
            "prompts/get" => call.name().and_then(|name| self.prompt_route(&name)),
            "resources/read" => call.name().and_then(|uri| self.resource_route(&uri)),
            _ => None,
        };
        if let Some(route) = named.or_else(|| self.methods.get(call.method())) {
            return Routed::To(route);
        }
        let has_prompts = !self.prompts.is_empty();
        let has_resources = !self.resources.is_empty();
        Routed::Answered(match call.method() {
            "tools/list" if self.serves_tools => self.list_tools(call, filter),
            "tools/call" if self.serves_tools => Err(unknown("tool", call)),
            "prompts/list" if has_prompts => {
                let prompts = self.prompts.iter().map(|(prompt, _)| prompt);
                Reply::page(call, prompts, PAGE_SIZE)
            }
            "prompts/get" if has_prompts => Err(unknown("prompt", call)),
            "resources/list" if has_resources => self.list_resources(call, |it| !it.is_template()),
            "resources/templates/list" if has_resources => {
                self.list_resources(call, Resource::is_template)
            }
            "resources/read" if has_resources => Err(match call.name() {
                Some(uri) => RpcError::resource_not_found(&uri),
                None => RpcError::invalid_params("`uri` must be a string"),
            }),
            other => Err(RpcError::method_not_found(other)),
        })
    }

    /// When `call` becomes a task. A tool that `filter` turns down is like one that is unknown.
    #[cfg(feature = "tasks")]
    pub fn task_policy(&self, call: &Call, filter: Option<impl Fn(&Tool) -> bool>) -> TaskPolicy {
        let Some(found) = call.name().and_then(|name| self.tools.get(&*name)) else {
            return TaskPolicy::default();
        };
        let tool = found.compiled.tool();
        let is_default = tool.task_policy == TaskPolicy::default();
        if is_default || filter.is_some_and(|allows| !allows(tool)) {
            return TaskPolicy::default();
        }
        tool.task_policy
    }

    /// The capabilities that the routes imply. `resources.subscribe` is left to the configuration: it lets
    /// any client watch any URI, unless a route refuses.
    pub fn capabilities(&self) -> Map<String, Value> {
        let mut capabilities = Map::new();
        let mut groups = Vec::from_iter(
            self.methods
                .keys()
                .filter_map(|method| method.split('/').next()),
        );
        if self.serves_tools {
            groups.push("tools");
        }
        if !self.prompts.is_empty() {
            groups.push("prompts");
        }
        if !self.resources.is_empty() {
            groups.push("resources");
        }
        for group in groups {
            match group {
                "tools" | "prompts" | "resources" => {
                    capabilities.insert(group.into(), json!({ "listChanged": true }))
                }
                "completion" => capabilities.insert("completions".into(), json!({})),
                _ => None,
            };
        }
        capabilities
    }

    fn prompt_route(&self, name: &str) -> Option<&R> {
        let (_, route) = self.prompts.iter().find(|(it, _)| it.name() == name)?;
        Some(route)
    }

    fn resource_route(&self, uri: &str) -> Option<&R> {
        let resources = self.resources.iter();
        let fitting = resources.filter(|(it, _)| it.variables_in(uri).is_some());
        let (_, route) = fitting.min_by_key(|(it, _)| it.is_template())?;
        Some(route)
    }

    fn list_resources(
        &self,
        call: &Call,
        is_listed: impl Fn(&Resource) -> bool,
    ) -> Result<Reply, RpcError> {
        let resources = self.resources.iter().map(|(resource, _)| resource);
        Reply::page(call, resources.filter(|it| is_listed(it)), PAGE_SIZE)
    }

    fn list_tools(
        &self,
        call: &Call,
        filter: Option<impl Fn(&Tool) -> bool>,
    ) -> Result<Reply, RpcError> {
        if call.cursor()?.is_some() {
            return Err(RpcError::invalid_params(
                "unknown cursor: all tools are on the first page",
            ));
        }
        let has_handshake = call.version().has_handshake();
        if let Some(allows) = filter {
            return self.listing(has_handshake, allows);
        }
        let cached = if has_handshake {
            &self.handshake_listing
        } else {
            &self.stateless_listing
        };
        cached
            .get_or_init(|| self.listing(has_handshake, |_| true))
            .clone()
    }

    fn listing(
        &self,
        has_handshake: bool,
        allows: impl Fn(&Tool) -> bool,
    ) -> Result<Reply, RpcError> {
        let mut routes = Vec::from_iter(self.tools.values());
        routes.sort_unstable_by_key(|route| route.position);
        let mut tools = Vec::new();
        for tool in routes.iter().map(|route| route.compiled.tool()) {
            if allows(tool) {
                tools.push(tool.as_listed(has_handshake));
            }
        }
        Reply::json(&BTreeMap::from([("tools", tools)]))
    }

    fn forget_listings(&mut self) {
        self.handshake_listing.take();
        self.stateless_listing.take();
    }
}

fn unknown(kind: &str, call: &Call) -> RpcError {
    match call.name() {
        Some(name) => RpcError::invalid_params(format_args!("unknown {kind} {}", Excerpt(&name))),
        None => RpcError::invalid_params("`name` must be a string"),
    }
}

impl<R> Default for Routes<R> {
    fn default() -> Self {
        Self {
            tools: BTreeMap::new(),
            tools_added: 0,
            serves_tools: false,
            prompts: Vec::new(),
            resources: Vec::new(),
            methods: BTreeMap::new(),
            handshake_listing: OnceLock::new(),
            stateless_listing: OnceLock::new(),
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
