//! The driver's handler types, for plain blocking functions.

use std::future::ready;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_driver::{self as driver, prelude::*};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::block_on;

/// A [`driver::Router`] whose routes are blocking functions.
#[derive(Debug, Default)]
#[must_use]
pub struct Router(Arc<driver::Router>);

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool: see [`driver::Router::tool`].
    pub fn tool<Args: DeserializeOwned>(
        self,
        tool: Tool,
        run: impl Fn(Call, Args) -> Result<Reply, RpcError> + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(run);
        self.map(|router| {
            router.tool(tool, move |call, arguments| {
                ready(run(Call(call), arguments))
            })
        })
    }

    /// Gives each caller only some tools: see [`driver::Router::filter_tools`].
    pub fn filter_tools(
        self,
        allows: impl Fn(&Call, &Tool) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.map(|router| router.filter_tools(move |call, tool| allows(&Call(call.clone()), tool)))
    }

    /// A handle that changes the tools while the router is being served.
    pub fn tools(&self) -> Tools {
        Tools(self.0.tools())
    }

    /// Adds a prompt: see [`driver::Router::prompt`].
    pub fn prompt<Args: DeserializeOwned>(
        self,
        prompt: Prompt,
        run: impl Fn(Call, Args) -> Result<Reply, RpcError> + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(run);
        self.map(|router| {
            router.prompt(prompt, move |call, arguments| {
                ready(run(Call(call), arguments))
            })
        })
    }

    /// Adds a resource, or a template for many: see [`driver::Router::resource`].
    pub fn resource<Variables: DeserializeOwned>(
        self,
        resource: Resource,
        read: impl Fn(Call, Variables) -> Result<Reply, RpcError> + Send + Sync + 'static,
    ) -> Self {
        let read = Arc::new(read);
        self.map(|router| {
            router.resource(resource, move |call, arguments| {
                ready(read(Call(call), arguments))
            })
        })
    }

    /// Serves any other method: see [`driver::Router::method`].
    pub fn method(
        self,
        method: &str,
        run: impl Fn(Call) -> Result<Reply, RpcError> + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(run);
        self.map(|router| router.method(method, move |call| ready(run(Call(call)))))
    }

    /// Hears a notification: see [`driver::Router::notification`].
    pub fn notification(
        self,
        method: &str,
        hear: impl Fn(&Server, Message) + Send + Sync + 'static,
    ) -> Self {
        self.map(|router| router.notification(method, hear))
    }

    fn map(self, change: impl FnOnce(driver::Router) -> driver::Router) -> Self {
        Self(Arc::new(change(
            Arc::into_inner(self.0).expect("a router is shared only once it is served"),
        )))
    }
}

impl Handler for Router {
    fn call(self: Arc<Self>, call: driver::Call) -> BoxFuture<Result<Reply, RpcError>> {
        self.0.clone().call(call)
    }

    fn capabilities(&self) -> Map<String, Value> {
        self.0.capabilities()
    }

    #[cfg(feature = "tasks")]
    fn task_policy(&self, call: &driver::Call) -> TaskPolicy {
        self.0.task_policy(call)
    }

    fn notified(&self, server: &Server, message: Message) {
        self.0.notified(server, message);
    }
}

/// A [`driver::Tools`] whose tools are blocking functions.
#[derive(Clone, Debug)]
pub struct Tools(driver::Tools);

impl Tools {
    /// Adds a tool, or replaces the one that has its name.
    pub fn insert<Args: DeserializeOwned>(
        &self,
        server: &Server,
        tool: Tool,
        run: impl Fn(Call, Args) -> Result<Reply, RpcError> + Send + Sync + 'static,
    ) -> Result<(), InvalidTool> {
        let run = Arc::new(run);
        self.0.insert(server, tool, move |call, arguments| {
            ready(run(Call(call), arguments))
        })
    }

    /// Removes a tool, and returns it if there was one.
    pub fn remove(&self, server: &Server, name: &str) -> Option<Tool> {
        self.0.remove(server, name)
    }
}

/// Defines the blocking twins of the methods that calls and sessions share.
macro_rules! blocking_sender {
    ($name:ident) => {
        impl $name {
            /// Sends a log message, if the client wants this level.
            pub fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
                block_on(self.0.log(level, data))
            }

            /// Sends any other notification.
            pub fn notify(&self, method: &str, params: impl Serialize) -> Result<(), SendError> {
                block_on(self.0.notify(method, params))
            }

            /// Sends the client a request, and waits for its result. This needs a session.
            pub fn request(
                &self,
                method: &str,
                params: impl Serialize,
            ) -> Result<Box<RawValue>, AskError> {
                block_on(self.0.request(method, params))
            }
        }

        impl From<driver::$name> for $name {
            fn from(inner: driver::$name) -> Self {
                Self(inner)
            }
        }

        impl Deref for $name {
            type Target = driver::$name;

            fn deref(&self) -> &driver::$name {
                &self.0
            }
        }
    };
}

/// A [`driver::Call`] whose methods block.
#[derive(Clone, Debug)]
pub struct Call(driver::Call);

/// A [`driver::Session`] whose methods block. `Session::from` makes one of what [`Server::session`] gives.
#[derive(Clone, Debug)]
pub struct Session(driver::Session);

blocking_sender!(Call);
blocking_sender!(Session);

impl Call {
    /// The call's session, for messages that outlast the call.
    pub fn session(&self) -> Option<Session> {
        self.0.session().map(Session)
    }

    /// Reports progress, if the client asked for it. It goes out while the handler carries on.
    pub fn progress(&self, progress: Progress<'_>) -> Result<(), SendError> {
        block_on(self.0.progress(progress))
    }

    /// Waits until the call is cancelled or has ended, and says which.
    pub fn cancelled(&self) -> SendError {
        block_on(self.0.cancelled())
    }

    /// Sleeps, but fails early if the call is cancelled.
    pub fn sleep(&self, span: Duration) -> Result<(), SendError> {
        block_on(self.0.sleep(span))
    }
}
