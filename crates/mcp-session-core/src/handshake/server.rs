//! The server's half of the handshake.

use serde_json::{Map, Value, json};

use crate::{Dialect, Version};

/// How far a session's opening has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerState {
    /// The session exists, and nothing has been heard in it. An HTTP+SSE stream or a pipe begins here.
    AwaitingInitialize,
    /// `initialize` has been answered, but nothing shows yet that the answer arrived.
    Unconfirmed,
    /// The client has been heard from since `initialize`.
    Established,
    /// The client sends requests without `initialize`, as one does whose HTTP+SSE stream was replaced.
    Skipped,
}

/// What moves a [`ServerState`] on.
#[derive(Clone, Copy)]
enum Input {
    Initialize,
    Request,
}

impl ServerState {
    /// Every transition of the server's half.
    fn after(self, input: Input) -> Self {
        match (self, input) {
            (Self::AwaitingInitialize | Self::Unconfirmed, Input::Initialize) => Self::Unconfirmed,
            (Self::Established | Self::Skipped, Input::Initialize) => Self::Established,
            (Self::AwaitingInitialize | Self::Skipped, Input::Request) => Self::Skipped,
            (Self::Unconfirmed | Self::Established, Input::Request) => Self::Established,
        }
    }

    /// Whether `initialize` has settled the version and the client's capabilities.
    pub fn is_initialized(self) -> bool {
        matches!(self, Self::Unconfirmed | Self::Established)
    }

    /// Whether a request has named the session, which proves that its client knows of it.
    pub fn is_confirmed(self) -> bool {
        matches!(self, Self::Established | Self::Skipped)
    }
}

/// A second `initialize` in a Streamable HTTP session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this session is initialized: for a new one, send no session ID")]
pub struct AlreadyInitialized;

/// One session's handshake, as its server sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerHandshake {
    state: ServerState,
    dialect: Dialect,
    version: Version,
}

impl ServerHandshake {
    /// The handshake of a new session. `version` applies until `initialize` settles one.
    pub fn new(dialect: Dialect, version: Version) -> Self {
        Self {
            state: ServerState::AwaitingInitialize,
            dialect,
            version,
        }
    }

    /// How far it has come.
    pub fn state(&self) -> ServerState {
        self.state
    }

    /// Says whether the session takes an `initialize` now.
    ///
    /// Where one stream carries the whole session, a client that reconnects cannot tell whether it is still in
    /// the same one, so it may start again.
    pub fn check_initialize(&self) -> Result<(), AlreadyInitialized> {
        let may_repeat = self.dialect.rules(self.version).one_stream;
        if self.state.is_initialized() && !may_repeat {
            return Err(AlreadyInitialized);
        }
        Ok(())
    }

    /// Notes that `initialize` is answered with `version`.
    pub fn handle_initialize(&mut self, version: Version) {
        self.state = self.state.after(Input::Initialize);
        self.version = version;
    }

    /// Notes a request that names the session. `notifications/initialized` is one like any other.
    pub fn handle_request(&mut self) {
        self.state = self.state.after(Input::Request);
    }

    /// The version that governs a request whose `MCP-Protocol-Version` header is `stated`.
    ///
    /// The header counts only where there has been no `initialize` to settle the version.
    pub fn version_for(&self, stated: Option<Version>) -> Version {
        match stated {
            Some(stated) if !self.state.is_initialized() => stated,
            _ => self.version,
        }
    }
}

/// What a server says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Introduction<'a> {
    /// Its name and version, as an `Implementation` object.
    pub server_info: &'a Value,
    /// Its capabilities.
    pub capabilities: &'a Map<String, Value>,
    /// Guidance for the model on how to use it.
    pub instructions: Option<&'a str>,
}

impl Introduction<'_> {
    /// The result of `initialize` at `version`, or of `server/discover` where that has no handshake.
    pub fn result(&self, version: Version) -> Value {
        let mut result = if version.has_handshake() {
            json!({ "protocolVersion": version.as_str(), "serverInfo": self.server_info })
        } else {
            json!({ "supportedVersions": Version::ALL.map(Version::as_str) })
        };
        result["capabilities"] = Value::from(self.capabilities.clone());
        if let Some(instructions) = self.instructions {
            result["instructions"] = instructions.into();
        }
        result
    }
}
