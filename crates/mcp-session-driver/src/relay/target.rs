//! The server behind a relay, and how its back ends are opened.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::{Json, Version};
use serde_json::{Map, Value, json};

use crate::Call;
use crate::client::Client;
use crate::client::prelude::{Error, Options, Revision};
use crate::runtime::Runtime;

/// The calls of all clients on one back end. The server in front has a limit for each client.
const MAX_IN_FLIGHT: usize = 4096;

/// The server that a [`Relay`](super::Relay) stands for.
#[derive(Clone)]
#[must_use]
pub struct Target {
    address: Address,
    options: Options,
    pub(super) passed_headers: Vec<String>,
    pub(super) max_backends: usize,
    pub(super) idle_timeout: Duration,
}

#[derive(Clone)]
enum Address {
    Url(String),
    Command(Arc<dyn Fn() -> Command + Send + Sync>),
}

impl Target {
    /// A stdio server. `command` is called for each child process.
    ///
    /// Pipe its standard error, and the end of that is part of the error when a child fails.
    pub fn command(command: impl Fn() -> Command + Send + Sync + 'static) -> Self {
        Self::new(
            Address::Command(Arc::new(command)),
            32,
            Duration::from_secs(30 * 60),
        )
    }

    /// A server at an `http`, `https`, `ws` or `wss` URL.
    pub fn url(url: impl Into<String>) -> Self {
        Self::new(
            Address::Url(url.into()),
            4096,
            Duration::from_secs(24 * 3600),
        )
    }

    fn new(address: Address, max_backends: usize, idle_timeout: Duration) -> Self {
        Self {
            address,
            options: Options::new(),
            passed_headers: Vec::new(),
            max_backends,
            idle_timeout,
        }
    }

    /// The settings of each back end's client, such as headers and a token provider. The client's name and
    /// capabilities are always those of the relay's own client.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Passes this header of each client's request on to a URL. By default none is, not even `Authorization`.
    pub fn pass_header(mut self, name: &str) -> Self {
        self.passed_headers.push(name.to_owned());
        self
    }

    /// The most back ends at once: 32 child processes, or 4,096 for a URL. Then an idle one makes room, or one
    /// of whoever holds the most. If none can, a new session is refused.
    pub fn max_backends(self, max_backends: usize) -> Self {
        Self {
            max_backends,
            ..self
        }
    }

    /// How long a back end lasts with no call and no listen stream: 30 min for a child process, and 24 h for a
    /// URL. Its session ends with it. A 2026-07-28 client has as long to answer an older server's question.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self {
            idle_timeout,
            ..self
        }
    }

    pub(super) fn is_command(&self) -> bool {
        matches!(self.address, Address::Command(_))
    }

    /// The settings for a back end that is opened for `message`, so that the server meets that message's client.
    /// `has_only_handshake` says that probing the server for 2026-07-28 would be in vain.
    pub(super) fn options_for(&self, call: &Call, has_only_handshake: bool) -> Options {
        let mut initialize = Map::new();
        if call.method() == "initialize" {
            initialize = call.params().parse().unwrap_or_default();
            initialize.remove("protocolVersion");
        }
        let mut described = |key: &str, known: Option<Json<'_>>| {
            let known = known.and_then(|json| json.parse::<Value>().ok());
            initialize.remove(key).or(known).filter(Value::is_object)
        };
        let client_info = described("clientInfo", call.client_info());
        let capabilities = described("capabilities", Some(call.client_capabilities()));
        #[cfg(feature = "tasks")]
        let capabilities = capabilities.map(without_tasks);

        let mut options = self.options.clone().unrouted().configure(|config| {
            if let Some(client_info) = client_info {
                config.client_info = client_info;
            }
            config.capabilities = capabilities.unwrap_or_else(|| json!({}));
            config.initialize_extras = initialize;
            config.max_in_flight = MAX_IN_FLIGHT;
            // A new process would not have the session's state, so the session ends with the old one.
            config.restart = false;
            // The client's own era needs no translation, so that is tried first.
            config.revision = match config.revision {
                pinned @ Revision::Exactly(_) => pinned,
                _ if call.version().has_handshake() => Revision::Prefer(call.version()),
                _ if has_only_handshake => Revision::Prefer(Version::LATEST_HANDSHAKE),
                chosen => chosen,
            };
        });
        for name in &self.passed_headers {
            if let Some(value) = call.header(name) {
                options = options.header(name, value);
            }
        }
        options
    }

    pub(super) async fn connect<R: Runtime>(
        &self,
        runtime: R,
        options: Options,
    ) -> Result<Client<R>, Error> {
        match &self.address {
            Address::Url(url) => Client::connect_on(runtime, url, options).await,
            Address::Command(command) => Client::spawn_on(runtime, command(), options).await,
        }
    }
}

/// A client's capabilities, as those of the relay's own client. That could follow no task if they had the extension.
#[cfg(feature = "tasks")]
fn without_tasks(mut capabilities: Value) -> Value {
    if let Value::Object(capabilities) = &mut capabilities {
        mcp_session_core::tasks::undeclare(capabilities);
    }
    capabilities
}

/// A URL or a command line can hold secrets, so they are left out.
impl std::fmt::Debug for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Target")
            .field("max_backends", &self.max_backends)
            .finish_non_exhaustive()
    }
}
