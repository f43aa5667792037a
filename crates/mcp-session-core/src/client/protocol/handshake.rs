//! Finds what the server speaks: which step follows each answer.

use crate::client::{Attempt, Config, Error, Reply, Revision, ServerInfo};
use crate::{Dialect, Excerpt, Json, RpcError, Version};

/// The revision that `server/discover` offers.
pub(super) const STATELESS: Version = Version::V2026_07_28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Discover,
    Initialize(Version),
    InitializeOverSse(Version),
}

#[derive(Debug)]
pub(super) enum Verdict {
    Continue,
    Found(ServerInfo),
    Failed(Error),
}

#[derive(Debug)]
pub(super) struct Handshake {
    pub(super) step: Step,
    pub(super) session_issued: bool,
    /// The server may speak 2026-07-28 after all, and has been asked again.
    pub(super) asked_again: bool,
    revision: Revision,
    /// What to settle for if `initialize` gives no session.
    discovered: Option<ServerInfo>,
    attempts: Vec<Attempt>,
}

impl Handshake {
    /// `known` is what an earlier session found, which saves probing.
    pub(super) fn new(config: &Config, known: Option<&ServerInfo>) -> Self {
        let pinned = match config.revision {
            Revision::Exactly(version) if version.has_handshake() => Some(version),
            _ => None,
        };
        let step = match known {
            Some(server) if server.dialect == Dialect::HttpSse => {
                Step::InitializeOverSse(server.version)
            }
            Some(server) if server.version.has_handshake() => Step::Initialize(server.version),
            _ if config.force_http_sse => {
                Step::InitializeOverSse(pinned.unwrap_or(Version::LATEST_HANDSHAKE))
            }
            _ => pinned.map_or(Step::Discover, Step::Initialize),
        };
        let revision = config.revision;
        Self {
            step,
            session_issued: false,
            asked_again: false,
            revision,
            discovered: None,
            attempts: Vec::new(),
        }
    }

    pub(super) fn advance(&mut self, outcome: Result<Reply, Error>) -> Verdict {
        let verdict = outcome.and_then(|reply| match self.step {
            Step::Discover => self.after_discovery(reply),
            _ => self.after_initialize(reply),
        });
        verdict.unwrap_or_else(|error| self.after_failure(error))
    }

    fn after_discovery(&mut self, Reply(result): Reply) -> Result<Verdict, Error> {
        let listed = result.json().get("supportedVersions");
        let (stateless, older) = self.choices(
            listed
                .and_then(|list| list.parse().ok())
                .unwrap_or_default(),
        );
        if stateless {
            let server = ServerInfo {
                dialect: Dialect::Stateless,
                version: STATELESS,
                result,
            };
            if older.is_none() || self.revision != Revision::PreferSession {
                return Ok(Verdict::Found(server));
            }
            self.discovered = Some(server);
            return Ok(self.go(Step::Initialize(older.unwrap_or(Version::LATEST_HANDSHAKE))));
        }
        let listed = Excerpt(listed.map_or("nothing", Json::text));
        let older = older
            .ok_or_else(|| Error::BadReply(format!("no revision in common: it lists {listed}")))?;
        Ok(self.go(Step::Initialize(older)))
    }

    fn after_initialize(&mut self, Reply(result): Reply) -> Result<Verdict, Error> {
        let name = result
            .json()
            .get("protocolVersion")
            .and_then(Json::string)
            .unwrap_or_default();
        let version = Version::parse(&name)
            .filter(|version| version.has_handshake() && self.allows(*version));
        let version = version.ok_or_else(|| {
            Error::BadReply(format!(
                "no revision in common: it chose {}",
                Excerpt(&name)
            ))
        })?;
        let dialect = match self.step {
            Step::InitializeOverSse(_) => Dialect::HttpSse,
            _ if self.session_issued => Dialect::Streamable,
            _ => Dialect::Sessionless,
        };
        let stateless = self
            .discovered
            .take()
            .filter(|_| dialect == Dialect::Sessionless);
        Ok(Verdict::Found(stateless.unwrap_or(ServerInfo {
            dialect,
            version,
            result,
        })))
    }

    fn after_failure(&mut self, error: Error) -> Verdict {
        if let Some(server) = self.discovered.take() {
            return Verdict::Found(server);
        }
        if error.is_about_access() || matches!(error, Error::Unreachable(_) | Error::Invalid(_)) {
            return Verdict::Failed(error);
        }
        let next = self.fallback(&error);
        let step = match self.step {
            Step::Discover => "server/discover",
            Step::Initialize(_) => "initialize",
            Step::InitializeOverSse(_) => "HTTP+SSE",
        };
        self.attempts.push(Attempt { step, error });
        match next {
            Some(step) => self.go(step),
            None => Verdict::Failed(Error::Handshake(std::mem::take(&mut self.attempts))),
        }
    }

    fn fallback(&mut self, error: &Error) -> Option<Step> {
        if let Some(refusal) = error
            .rpc()
            .filter(|error| error.code == RpcError::UNSUPPORTED_VERSION)
        {
            let listed = refusal
                .data
                .as_ref()
                .and_then(|data| serde::Deserialize::deserialize(&data["supported"]).ok());
            let (stateless, older) = self.choices(listed.unwrap_or_default());
            if stateless && !std::mem::replace(&mut self.asked_again, true) {
                return Some(Step::Discover);
            }
            return older
                .filter(|_| self.step == Step::Discover)
                .map(Step::Initialize);
        }
        match self.step {
            Step::Discover if self.allows(Version::LATEST_HANDSHAKE) => {
                Some(Step::Initialize(Version::LATEST_HANDSHAKE))
            }
            // A server that was slow to start, and has no handshake, may refuse this with any code.
            Step::Initialize(_)
                if error.rpc().is_some() && self.probe_went_unanswered() && !self.asked_again =>
            {
                self.asked_again = true;
                Some(Step::Discover)
            }
            Step::Initialize(version) if matches!(error.status(), Some(400 | 404 | 405)) => {
                Some(Step::InitializeOverSse(version))
            }
            _ => None,
        }
    }

    fn probe_went_unanswered(&self) -> bool {
        self.attempts
            .first()
            .is_some_and(|probe| probe.error == Error::TimedOut)
    }

    /// Whether 2026-07-28 is possible, and the newest possible revision that has a handshake.
    fn choices(&self, listed: Vec<String>) -> (bool, Option<Version>) {
        let possible = || {
            listed
                .iter()
                .filter_map(|name| Version::parse(name))
                .filter(|v| self.allows(*v))
        };
        (
            possible().any(|version| version == STATELESS),
            possible().filter(|version| version.has_handshake()).max(),
        )
    }

    fn allows(&self, version: Version) -> bool {
        !matches!(self.revision, Revision::Exactly(pinned) if pinned != version)
    }

    fn go(&mut self, step: Step) -> Verdict {
        (self.step, self.session_issued) = (step, false);
        Verdict::Continue
    }
}
