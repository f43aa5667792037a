//! What a server says about itself, and whom it serves.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{Carrier, Fallback, Limits};
use crate::resolution::Fallbacks;

/// A server's settings. The defaults are safe on a developer's machine and behind a proxy.
///
/// ```
/// use mcp_session_core::server::Config;
///
/// let mut config = Config::new("weather", "1.0.0");
/// config.allowed_hosts.push("weather.example.com".into());
/// config.limits.sessions = 10_000;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The server's `Implementation` object: its name and version, and any title or icons.
    pub server_info: Value,
    /// Guidance for the model on how to use the server.
    pub instructions: Option<String>,
    /// The server's capabilities, to which its handler's are added. Logs and announcements are sent only
    /// where these declare them.
    pub capabilities: Map<String, Value>,
    /// The paths that are the endpoint, each with or without a trailing slash. `*` is any path.
    pub paths: Vec<String>,
    /// The path that HTTP+SSE clients are told to POST to, for a proxy that adds a prefix. By default it
    /// is the path of their GET.
    pub public_path: Option<String>,
    /// Names that `Host` may hold besides loopback names and IP literals. One without a port matches any
    /// port. `*` is any name, which gives up the defence against DNS rebinding.
    pub allowed_hosts: Vec<String>,
    /// Web origins that may call besides loopback ones, such as `https://app.example.com`. `*` is any.
    pub allowed_origins: Vec<String>,
    /// What a refusal calls [`Self::allowed_hosts`], for a program whose users set that by another name.
    pub allowed_hosts_label: &'static str,
    /// The same for [`Self::allowed_origins`].
    pub allowed_origins_label: &'static str,
    /// Whether `initialize` over Streamable HTTP opens a session. On by default.
    pub issue_sessions: bool,
    /// Whether a request before 2026-07-28 that names no session gets 400. By default it is served on its
    /// own response.
    pub require_session: bool,
    /// Where a request may name its session, in order. All of them by default.
    pub carriers: Vec<Carrier>,
    /// The guesses that may join a request that names no session to an HTTP+SSE one. None by default.
    pub fallbacks: Vec<Fallback>,
    /// Proxies whose `X-Forwarded-For` gives the client's address, for fair shares and for [`Fallback::Peer`].
    pub trusted_proxies: Vec<IpAddr>,
    /// Close a stream's connection after this long, if its client knows how to poll. For hosts that
    /// cannot hold connections.
    pub max_connection_age: Option<Duration>,
    /// How long a client waits before it polls after such a close: 1 s.
    pub retry: Duration,
    /// The key that seals `requestState`. Random by default; nodes behind one URL must share it.
    pub state_key: Option<StateKey>,
    /// Whether the host gets every message, for a handler that implements the whole protocol: also
    /// `initialize`, `server/discover`, `ping`, `logging/setLevel` and cancellations. Subscriptions are then
    /// ordinary calls, and `requestState` is not sealed. Off by default.
    pub host_answers_everything: bool,
    /// Sizes, counts and time-outs.
    pub limits: Limits,
}

impl Config {
    /// The defaults, for a server that declares only logging.
    pub fn new(name: &str, version: &str) -> Self {
        Self {
            server_info: json!({ "name": name, "version": version }),
            instructions: None,
            capabilities: Map::from_iter([("logging".into(), json!({}))]),
            paths: ["/mcp", "/sse", "/sse/message", "/messages"]
                .map(String::from)
                .into(),
            public_path: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            allowed_hosts_label: "allowed_hosts",
            allowed_origins_label: "allowed_origins",
            issue_sessions: true,
            require_session: false,
            carriers: Carrier::ALL.into(),
            fallbacks: Vec::new(),
            trusted_proxies: Vec::new(),
            max_connection_age: None,
            retry: Duration::from_secs(1),
            state_key: None,
            host_answers_everything: false,
            limits: Limits::default(),
        }
    }

    /// Adds a handler's capabilities to [`Self::capabilities`]. Objects are merged, and where both sides
    /// set one flag, the configuration's stands.
    pub fn merge_capabilities(&mut self, capabilities: Map<String, Value>) {
        merge(&mut self.capabilities, capabilities);
    }

    pub(super) fn fallbacks(&self) -> Fallbacks<'_> {
        Fallbacks {
            enabled: &self.fallbacks,
            trusted_proxies: &self.trusted_proxies,
        }
    }

    /// Whether the capability `name` is declared with `flag` set, as `tools` may be with `listChanged`.
    pub(super) fn declares(&self, name: &str, flag: &str) -> bool {
        self.capabilities
            .get(name)
            .is_some_and(|capability| capability[flag] == true)
    }
}

fn merge(target: &mut Map<String, Value>, source: Map<String, Value>) {
    for (key, value) in source {
        match (target.get_mut(&key), value) {
            (Some(Value::Object(target)), Value::Object(source)) => merge(target, source),
            (Some(_), _) => {}
            (None, value) => _ = target.insert(key, value),
        }
    }
}

/// A secret that is never printed.
#[derive(Clone)]
pub struct StateKey(pub [u8; 32]);

impl std::fmt::Debug for StateKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StateKey(..)")
    }
}
