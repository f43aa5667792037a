//! The client's settings.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::{LogLevel, Version};

/// Which revision to speak, where the server offers a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Revision {
    /// A session if the server issues one, since 2026-07-28 cannot resume a broken call. Otherwise the
    /// newest.
    #[default]
    PreferSession,
    /// The newest that both sides speak.
    Newest,
    /// `initialize` with this one first, and then whichever the server chooses. The probe comes only if
    /// that is refused.
    Prefer(Version),
    /// This one, or fail.
    Exactly(Version),
}

impl Revision {
    pub(crate) fn allows(self, version: Version) -> bool {
        !matches!(self, Self::Exactly(pinned) if pinned != version)
    }

    /// The version that it names, if that one opens with `initialize`.
    pub(crate) fn handshake_version(self) -> Option<Version> {
        match self {
            Self::Prefer(version) | Self::Exactly(version) if version.has_handshake() => {
                Some(version)
            }
            _ => None,
        }
    }
}

/// The client's settings. Start from the default, and assign what differs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The application's `name` and `version`, as the server sees them.
    pub client_info: Value,
    /// What the application can answer, such as `{"elicitation": {}}`. None by default.
    pub capabilities: Value,
    /// Further members for the parameters of `initialize`, such as `_meta`.
    pub initialize_extras: Map<String, Value>,
    /// Which revision to speak.
    pub revision: Revision,
    /// Go straight to HTTP+SSE, even if the server speaks something newer.
    pub force_http_sse: bool,
    /// The least severe log messages to ask for. By default the server chooses.
    pub log_level: Option<LogLevel>,
    /// Extra headers for every request.
    pub headers: Vec<(String, String)>,
    /// Whether the host answers [`Output::TokenNeeded`](super::Output::TokenNeeded).
    pub asks_for_tokens: bool,
    /// How many new tokens one request may ask for, each after a refusal: 1.
    pub token_retries: u32,
    /// Whether to open a session's stream for messages that belong to no call. On by default.
    pub listen: bool,
    /// Whether tool calls go on in a new session as if nothing had happened, when the lost one had run a
    /// tool. By default the next one fails with [`Error::SessionLost`](super::Error::SessionLost).
    pub resend_in_new_session: bool,
    /// Whether a server's process that crashes is started again. On by default.
    pub restart: bool,
    /// Whether to declare the Tasks extension in 2026-07-28, and to follow each call that becomes a task to its
    /// result. On by default. An application that has the extension in its own [`Self::capabilities`] is given
    /// the task as the call's result.
    #[cfg(feature = "tasks")]
    pub follow_tasks: bool,
    /// Whether to give an [`Output::Trace`](super::Output::Trace) for everything that is sent and received.
    pub trace: bool,
    /// How long a call may go without progress: 60 s.
    pub call_timeout: Duration,
    /// How long a call may take, whatever its progress: 1 h.
    pub max_call_time: Duration,
    /// How long to wait for an answer to `server/discover` before trying `initialize`: 5 s. Calls wait
    /// this long too for a new session to get its log level and its subscription.
    pub probe_timeout: Duration,
    /// How long each other step of the handshake may take: 30 s.
    pub handshake_timeout: Duration,
    /// How long opening a connection may take, TLS included: 10 s.
    pub connect_timeout: Duration,
    /// How long a message that could not be sent is tried again, once connected: 30 s.
    pub outage_timeout: Duration,
    /// The silence after which a connection is replaced: 45 s, three keep-alives. One that would take a call
    /// with it is left to the call's time-out, since many servers are silent while they work.
    pub read_timeout: Duration,
    /// How long an unused connection is kept: 4 s, or less if the server's `Keep-Alive` header asks. Node and
    /// uvicorn close theirs at 5 s, and a call that crosses such a close has an unknown outcome.
    pub idle_timeout: Duration,
    /// The longest message accepted from the server: 32 MiB.
    pub max_message_bytes: usize,
    /// Calls in flight, past which the others wait their turn: 256. Also the most requests that the
    /// server may have open.
    pub max_in_flight: usize,
    /// How many times one call may be asked for more input: 32. A round that asks for nothing does not count.
    pub max_input_rounds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            client_info: json!({"name": "mcp-session", "version": env!("CARGO_PKG_VERSION")}),
            capabilities: json!({}),
            initialize_extras: Map::new(),
            revision: Revision::default(),
            force_http_sse: false,
            log_level: None,
            headers: Vec::new(),
            asks_for_tokens: false,
            token_retries: 1,
            listen: true,
            resend_in_new_session: false,
            restart: true,
            #[cfg(feature = "tasks")]
            follow_tasks: true,
            trace: false,
            call_timeout: Duration::from_secs(60),
            max_call_time: Duration::from_secs(3600),
            probe_timeout: Duration::from_secs(5),
            handshake_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            outage_timeout: Duration::from_secs(30),
            read_timeout: Duration::from_secs(45),
            idle_timeout: Duration::from_secs(4),
            max_message_bytes: 32 << 20,
            max_in_flight: 256,
            max_input_rounds: 32,
        }
    }
}

impl Config {
    #[cfg(feature = "tasks")]
    pub(super) fn follows_tasks(&self) -> bool {
        self.follow_tasks && self.capabilities["extensions"][crate::tasks::EXTENSION].is_null()
    }

    /// The capabilities that each 2026-07-28 request declares.
    pub(super) fn stateless_capabilities(&self) -> Value {
        #[cfg(feature = "tasks")]
        if self.follow_tasks
            && let Some(mut capabilities) = self.capabilities.as_object().cloned()
        {
            crate::tasks::declare(&mut capabilities);
            return capabilities.into();
        }
        self.capabilities.clone()
    }
}

/// Headers can hold credentials, so they are left out.
impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config")
            .field("revision", &self.revision)
            .finish_non_exhaustive()
    }
}
