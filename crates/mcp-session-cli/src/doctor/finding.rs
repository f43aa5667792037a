//! What a check can conclude.

use serde::Serialize;

/// The checks, in the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Check {
    Name,
    Proxy,
    Connection,
    Tls,
    Redirect,
    TrailingSlash,
    OAuth,
    Endpoint,
    ClientCursor,
    ClientHttpSse,
    ClientSdk,
    ClientStateless,
    Accept,
    Origin,
    Affinity,
    SessionHeader,
    UnknownSession,
    Delete,
    Listen,
    Buffering,
    KeepAlive,
    Idle,
    Resume,
}

impl Check {
    /// Every check, with its name in a report.
    pub(super) const ALL: [(Self, &str); 23] = [
        (Self::Name, "name"),
        (Self::Proxy, "proxy"),
        (Self::Connection, "connection"),
        (Self::Tls, "tls"),
        (Self::Redirect, "redirect"),
        (Self::TrailingSlash, "trailing-slash"),
        (Self::OAuth, "oauth"),
        (Self::Endpoint, "endpoint"),
        (Self::ClientCursor, "client-cursor"),
        (Self::ClientHttpSse, "client-http-sse"),
        (Self::ClientSdk, "client-sdk"),
        (Self::ClientStateless, "client-2026-07-28"),
        (Self::Accept, "accept"),
        (Self::Origin, "origin"),
        (Self::Affinity, "affinity"),
        (Self::SessionHeader, "session-header"),
        (Self::UnknownSession, "unknown-session"),
        (Self::Delete, "delete"),
        (Self::Listen, "listen"),
        (Self::Buffering, "buffering"),
        (Self::KeepAlive, "keep-alive"),
        (Self::Idle, "idle"),
        (Self::Resume, "resume"),
    ];
}

/// How a check came out, from least to most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    /// It could not run, or does not apply.
    Skipped,
    Ok,
    /// Some clients or networks would have trouble.
    Warning,
    /// It breaks clients that do everything right.
    Fault,
}

/// A request and its reply, each on one line.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Evidence {
    pub(super) request: String,
    pub(super) reply: String,
}

impl Evidence {
    /// Adds what was seen later on the reply's stream.
    pub(super) fn then(mut self, seen: impl AsRef<str>) -> Self {
        self.reply = format!("{}; {}", self.reply, seen.as_ref());
        self
    }
}

/// The outcome of one check.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Finding {
    pub(super) level: Level,
    /// What happened and, for a warning or a fault, the likely cause.
    pub(super) message: String,
    pub(super) fix: String,
    pub(super) evidence: Vec<Evidence>,
}

impl Finding {
    pub(super) fn ok(message: impl Into<String>) -> Self {
        Self::new(Level::Ok, message, "")
    }

    pub(super) fn skipped(why: impl Into<String>) -> Self {
        Self::new(Level::Skipped, why, "")
    }

    pub(super) fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Level::Warning, message, fix)
    }

    pub(super) fn fault(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Level::Fault, message, fix)
    }

    /// For a check whose request got a reply that proves nothing, or none.
    pub(super) fn inconclusive(evidence: Evidence) -> Self {
        Self::skipped("The reply proves nothing either way.").shown_by(evidence)
    }

    fn new(level: Level, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level,
            message: message.into(),
            fix: fix.into(),
            evidence: Vec::new(),
        }
    }

    pub(super) fn shown_by(mut self, evidence: Evidence) -> Self {
        self.evidence.push(evidence);
        self
    }
}
