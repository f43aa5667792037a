//! The client's half: which message to send next, to find out what a server speaks.
//!
//! ```
//! use mcp_session_core::client::{Error, Revision};
//! use mcp_session_core::handshake::{ClientHandshake, ClientState};
//! use mcp_session_core::{Json, RpcError, Version};
//!
//! let mut handshake = ClientHandshake::new(Revision::Newest);
//! assert!(matches!(handshake.state(), ClientState::Discovering));
//! handshake.handle_error(Error::Rpc(RpcError::method_not_found("server/discover")));
//! assert!(matches!(handshake.state(), ClientState::Initializing(Version::V2025_11_25)));
//! handshake.handle_result(Json::new(r#"{"protocolVersion":"2025-06-18"}"#)?);
//! assert!(matches!(handshake.state(), ClientState::Confirming(_)));
//! # Ok::<(), serde_json::Error>(())
//! ```

use serde::Deserialize;

use crate::client::{Attempt, Error, Revision, ServerInfo};
use crate::{Dialect, Excerpt, Json, RpcError, Version};

/// Where a client's handshake stands. Until the end, each state names the message to send.
#[derive(Clone, Debug)]
pub enum ClientState {
    /// Send `server/discover`, as 2026-07-28 has it. This is the probe.
    Discovering,
    /// Send `initialize` with this version.
    Initializing(Version),
    /// Open an HTTP+SSE stream, and send `initialize` with this version to the endpoint that it names.
    InitializingOverSse(Version),
    /// Send `notifications/initialized`.
    Confirming(ServerInfo),
    /// Requests may follow.
    Done(ServerInfo),
    /// Nothing is left to try.
    Failed(Error),
}

impl ClientState {
    /// The name of the step, as errors have it. There is none once the handshake is over.
    pub fn step(&self) -> Option<&'static str> {
        match self {
            Self::Discovering => Some("server/discover"),
            Self::Initializing(_) => Some("initialize"),
            Self::InitializingOverSse(_) => Some("HTTP+SSE"),
            Self::Confirming(_) => Some("notifications/initialized"),
            Self::Done(_) | Self::Failed(_) => None,
        }
    }
}

/// A client's handshake. Send what [`Self::state`] names, report how that went, and look again.
#[derive(Clone, Debug)]
pub struct ClientHandshake {
    state: ClientState,
    revision: Revision,
    /// Whether the response to the current `initialize` has named a session.
    has_session_id: bool,
    /// What `server/discover` found, to settle for if `initialize` gives no session.
    discovered: Option<ServerInfo>,
    /// A failure may lead back to the probe only once, so the search ends.
    has_returned_to_probe: bool,
    has_restarted: bool,
    failures: Vec<Attempt>,
}

impl ClientHandshake {
    /// For a server of which nothing is known.
    pub fn new(revision: Revision) -> Self {
        match revision.handshake_version() {
            Some(version) => Self::starting_at(ClientState::Initializing(version), revision),
            None => Self::starting_at(ClientState::Discovering, revision),
        }
    }

    /// For a server that is taken to speak HTTP+SSE.
    pub fn over_sse(revision: Revision) -> Self {
        let version = initialize_version(revision);
        Self::starting_at(ClientState::InitializingOverSse(version), revision)
    }

    /// For a new session with a known server. It starts with the step that worked before.
    pub fn again(revision: Revision, server: &ServerInfo) -> Self {
        let state = match server.version() {
            version if server.dialect() == Dialect::HttpSse => {
                ClientState::InitializingOverSse(version)
            }
            version if version.has_handshake() => ClientState::Initializing(version),
            _ => ClientState::Discovering,
        };
        Self::starting_at(state, revision)
    }

    fn starting_at(state: ClientState, revision: Revision) -> Self {
        Self {
            state,
            revision,
            has_session_id: false,
            discovered: None,
            has_returned_to_probe: false,
            has_restarted: false,
            failures: Vec::new(),
        }
    }

    /// Where it stands.
    pub fn state(&self) -> &ClientState {
        &self.state
    }

    /// Whether to wait only briefly for an answer, because older servers may ignore the first probe.
    pub fn may_go_unanswered(&self) -> bool {
        matches!(self.state, ClientState::Discovering) && !self.has_returned_to_probe
    }

    /// The response to `initialize` has an `Mcp-Session-Id`. Call this before [`Self::handle_result`].
    pub fn handle_session_id(&mut self) {
        self.has_session_id = true;
    }

    /// The message has been answered. For the notification, any `result` will do.
    pub fn handle_result(&mut self, result: Json<'_>) {
        let next = match &self.state {
            ClientState::Discovering => self.after_discover(result),
            ClientState::Initializing(_) if self.has_session_id => {
                self.after_initialize(Dialect::Streamable, result)
            }
            ClientState::Initializing(_) => self.after_initialize(Dialect::Sessionless, result),
            ClientState::InitializingOverSse(_) => self.after_initialize(Dialect::HttpSse, result),
            ClientState::Confirming(server) => Ok(ClientState::Done(server.clone())),
            ClientState::Done(_) | ClientState::Failed(_) => return,
        };
        match next {
            Ok(state) => self.enter(state),
            Err(error) => self.handle_error(error),
        }
    }

    /// The message has been refused, has timed out, or could not be sent.
    pub fn handle_error(&mut self, error: Error) {
        let Some(step) = self.state.step() else {
            return;
        };
        let cannot_send = matches!(error, Error::Unreachable(_) | Error::Invalid(_));
        let next = match (&self.state, self.discovered.take()) {
            _ if matches!(error, Error::Token(_)) => ClientState::Failed(error),
            (_, Some(server)) => ClientState::Done(server),
            _ if cannot_send => ClientState::Failed(error.at_step(step)),
            // Some servers and gateways refuse the notification, and serve requests all the same.
            (ClientState::Confirming(server), _) => ClientState::Done(server.clone()),
            _ => {
                let fallback = self.fallback(&error);
                self.failures.push(Attempt { step, error });
                fallback.unwrap_or_else(|| ClientState::Failed(self.final_error()))
            }
        };
        self.enter(next);
    }

    /// Whether [`Self::handle_exit`] would have something else to try.
    pub fn survives_exit(&self) -> bool {
        !self.has_restarted && !matches!(self.revision, Revision::Exactly(_))
    }

    /// The server's process has ended, and another is started. Some servers exit at a first message from the
    /// other era, so the new one gets the other opening.
    pub fn handle_exit(&mut self) {
        self.has_restarted = true;
        self.enter(match self.revision.handshake_version() {
            Some(_) => ClientState::Discovering,
            None => ClientState::Initializing(Version::LATEST_HANDSHAKE),
        });
    }

    fn enter(&mut self, state: ClientState) {
        self.state = state;
        self.has_session_id = false;
    }

    fn after_discover(&mut self, result: Json<'_>) -> Result<ClientState, Error> {
        let listed = result.get("supportedVersions");
        let names = listed.and_then(|list| list.parse().ok());
        let common = CommonVersions::of(names.unwrap_or_default(), self.revision);
        let stateless = || ServerInfo::new(Dialect::Stateless, Version::V2026_07_28, result);
        match (common.has_stateless, common.with_handshake) {
            (true, Some(version)) if self.revision == Revision::PreferSession => {
                self.discovered = Some(stateless());
                Ok(ClientState::Initializing(version))
            }
            (true, _) => Ok(ClientState::Done(stateless())),
            (false, Some(version)) => Ok(ClientState::Initializing(version)),
            (false, None) => {
                let listed = Excerpt(listed.map_or("nothing", Json::text));
                Err(Error::BadReply(format!(
                    "no revision in common: it lists {listed}"
                )))
            }
        }
    }

    fn after_initialize(
        &mut self,
        dialect: Dialect,
        result: Json<'_>,
    ) -> Result<ClientState, Error> {
        let name = result.get("protocolVersion").and_then(Json::string);
        let name = name.unwrap_or_default();
        let version = match Version::parse(&name) {
            Some(version) if version.has_handshake() && self.revision.allows(version) => version,
            _ => {
                let name = Excerpt(&name);
                return Err(Error::BadReply(format!(
                    "no revision in common: it chose {name}"
                )));
            }
        };
        Ok(match self.discovered.take() {
            // Without a session, the older revision has no advantage.
            Some(stateless) if dialect == Dialect::Sessionless => ClientState::Done(stateless),
            _ => ClientState::Confirming(ServerInfo::new(dialect, version, result)),
        })
    }

    /// The step to try after the current one has failed with `error`.
    fn fallback(&mut self, error: &Error) -> Option<ClientState> {
        let initialize = Some(initialize_version(self.revision))
            .filter(|version| self.revision.allows(*version))
            .map(ClientState::Initializing);
        if error.is_about_access() {
            // A gateway that knows only the older methods refuses the probe as it would a bad token.
            let may_be_gateway = matches!(self.state, ClientState::Discovering)
                && matches!(error.status(), Some(401 | 403))
                && !self
                    .failures
                    .iter()
                    .any(|failure| failure.error.is_about_access());
            return if may_be_gateway { initialize } else { None };
        }
        match (&self.state, error.rpc()) {
            // The transport has waited for as long as it may.
            _ if error.is_unavailable() => None,
            (_, Some(refusal)) if refusal.code == RpcError::UNSUPPORTED_VERSION => {
                self.choose_from_refusal(refusal)
            }
            // Only a 2026-07-28 server has these codes, and the specification says not to fall back from it.
            (ClientState::Discovering, Some(refusal))
                if matches!(
                    refusal.code,
                    RpcError::HEADER_MISMATCH | RpcError::MISSING_CAPABILITY
                ) =>
            {
                None
            }
            (ClientState::Discovering, _) => initialize,
            (ClientState::Initializing(_), _) if self.may_be_stateless(error) => {
                self.return_to_probe()
            }
            (ClientState::Initializing(version), _)
                if matches!(error.status(), Some(400 | 404 | 405)) =>
            {
                Some(ClientState::InitializingOverSse(*version))
            }
            _ => None,
        }
    }

    /// Error -32022 lists the revisions that the server speaks.
    fn choose_from_refusal(&mut self, refusal: &RpcError) -> Option<ClientState> {
        let listed = refusal.data.as_ref().map(|data| &data["supported"]);
        let names = listed.and_then(|list| Vec::deserialize(list).ok());
        let common = CommonVersions::of(names.unwrap_or_default(), self.revision);
        if common.has_stateless && !self.has_returned_to_probe {
            return self.return_to_probe();
        }
        let version = common.with_handshake?;
        let is_new = match self.state {
            ClientState::Discovering => true,
            ClientState::Initializing(refused) => refused != version && self.failures.is_empty(),
            _ => false,
        };
        is_new.then_some(ClientState::Initializing(version))
    }

    /// Whether a server that refused `initialize` with `error` is worth a probe. It is if it has had none, or
    /// was too slow to start for the first.
    fn may_be_stateless(&self, error: &Error) -> bool {
        let is_worth_a_probe = match self.failures.first() {
            None => matches!(self.revision, Revision::Prefer(_)) && !self.has_restarted,
            Some(probe) => probe.error == Error::TimedOut && error.rpc().is_some(),
        };
        is_worth_a_probe && !self.has_returned_to_probe
    }

    fn return_to_probe(&mut self) -> Option<ClientState> {
        self.has_returned_to_probe = true;
        Some(ClientState::Discovering)
    }

    /// A refusal of access, or a server that is down, says more than the list of all attempts.
    fn final_error(&self) -> Error {
        let is_down = |failure: &&Attempt| matches!(failure.error.status(), Some(502..=504));
        let mut newest_first = self.failures.iter().rev();
        let refusal = newest_first.find(|failure| failure.error.is_about_access());
        match refusal.or(self.failures.last().filter(is_down)) {
            Some(failure) => failure.error.clone().at_step(failure.step),
            None => Error::Handshake(self.failures.clone()),
        }
    }
}

fn initialize_version(revision: Revision) -> Version {
    revision
        .handshake_version()
        .unwrap_or(Version::LATEST_HANDSHAKE)
}

/// The revisions that a server lists and the client may speak.
struct CommonVersions {
    has_stateless: bool,
    /// The newest that has a handshake.
    with_handshake: Option<Version>,
}

impl CommonVersions {
    fn of(names: Vec<String>, revision: Revision) -> Self {
        let known = names.iter().filter_map(|name| Version::parse(name));
        let mut common = known.filter(|version| revision.allows(*version));
        Self {
            with_handshake: common
                .clone()
                .filter(|version| version.has_handshake())
                .max(),
            has_stateless: common.any(|version| !version.has_handshake()),
        }
    }
}
