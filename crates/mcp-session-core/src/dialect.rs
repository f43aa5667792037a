//! The protocol's revisions and transports, and the table of what each pair allows.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A revision of the Model Context Protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Version {
    /// The first revision.
    V2024_11_05,
    /// Adds Streamable HTTP and batches.
    V2025_03_26,
    /// Drops batches, and adds the version header.
    V2025_06_18,
    /// Adds priming events and polling.
    V2025_11_25,
    /// Drops the handshake, sessions and resumption.
    V2026_07_28,
}

impl Version {
    /// Every revision, newest first.
    pub const ALL: [Self; 5] = [
        Self::V2026_07_28,
        Self::V2025_11_25,
        Self::V2025_06_18,
        Self::V2025_03_26,
        Self::V2024_11_05,
    ];
    /// The newest revision that opens with `initialize`.
    pub const LATEST_HANDSHAKE: Self = Self::V2025_11_25;

    /// The name on the wire, such as `2025-11-25`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::V2024_11_05 => "2024-11-05",
            Self::V2025_03_26 => "2025-03-26",
            Self::V2025_06_18 => "2025-06-18",
            Self::V2025_11_25 => "2025-11-25",
            Self::V2026_07_28 => "2026-07-28",
        }
    }

    /// The revision with this name on the wire.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|version| version.as_str() == name)
    }

    /// Whether the revision opens with `initialize`, as opposed to describing the client in each request.
    pub fn has_handshake(self) -> bool {
        self <= Self::LATEST_HANDSHAKE
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// How messages travel. This is independent of the [`Version`]: real clients speak Streamable HTTP at
/// 2024-11-05, and HTTP+SSE at 2025-11-25.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Dialect {
    /// HTTP+SSE: a GET opens the session, and its one stream carries every reply.
    HttpSse,
    /// Streamable HTTP in a session: each POST is answered on its own response.
    Streamable,
    /// Streamable HTTP with no session, and so with no event IDs or server requests.
    Sessionless,
    /// 2026-07-28 over HTTP: each request stands alone.
    Stateless,
    /// stdio, any other byte stream, or a WebSocket: one channel carries every message, in either era.
    Pipe,
}

/// What a dialect allows at a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rules {
    /// A POST may hold an array of messages.
    pub batches: bool,
    /// Events have IDs, and `Last-Event-ID` replays what followed.
    pub resumable: bool,
    /// A stream opens with an empty event, and the server may close its connection early. Older clients
    /// parse the empty data as JSON, and do not poll.
    pub priming: bool,
    /// Closing the response cancels the call.
    pub disconnect_cancels: bool,
    /// `Mcp-Method`, `Mcp-Name` and `Mcp-Param-*` repeat parts of the body.
    pub mirrors_headers: bool,
    /// Every call of a session shares one stream.
    pub one_stream: bool,
    /// Messages travel bare, one to a line, and not in HTTP bodies or events.
    pub lines: bool,
}

impl Dialect {
    /// What this dialect allows at `version`.
    #[inline]
    pub fn rules(self, version: Version) -> Rules {
        Rules {
            batches: version <= Version::V2025_03_26,
            resumable: matches!(self, Self::HttpSse | Self::Streamable),
            priming: self == Self::Streamable && version >= Version::V2025_11_25,
            disconnect_cancels: matches!(self, Self::Stateless | Self::Pipe),
            mirrors_headers: self == Self::Stateless,
            one_stream: matches!(self, Self::HttpSse | Self::Pipe),
            lines: self == Self::Pipe,
        }
    }
}
