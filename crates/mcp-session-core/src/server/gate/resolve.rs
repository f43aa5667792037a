//! Finds the session that a request names.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::Json;
use crate::jsonrpc::{Envelope, Field};
use crate::server::event_id::Owner;
use crate::server::http::Header;
use crate::server::{EventId, Reason, Refusal, RequestHead, SessionId};

/// The cookie that [`Fallback::Cookie`] sets and reads.
pub(in crate::server) const COOKIE: &str = "mcp_session";

/// A place where a request can name its session. The first that is present decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carrier {
    /// The `Mcp-Session-Id` header.
    SessionHeader,
    /// The `X-Connection-ID` header.
    ConnectionHeader,
    /// `sessionId`, `session_id` or `connection_id` in the query.
    Query,
    /// `connection_id` at the top of the body.
    Body,
    /// `connection_id` in `params`; never in a tool's arguments.
    Params,
    /// On a GET, the `Last-Event-ID` of an HTTP+SSE stream.
    LastEventId,
}

impl Carrier {
    /// Every carrier, in the default order.
    pub const ALL: [Self; 6] = [
        Self::SessionHeader,
        Self::ConnectionHeader,
        Self::Query,
        Self::Body,
        Self::Params,
        Self::LastEventId,
    ];
}

/// A guess that joins a POST which names no session to an HTTP+SSE session whose stream is attached.
///
/// A wrong guess lets one client act in another's session, so each is off until it is named. Each
/// considers only sessions of the same principal, and picks none of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The session named by the cookie that was set when the stream opened.
    Cookie,
    /// The authenticated principal's only session.
    Principal,
    /// The only session.
    Sole,
    /// The only session from this IP address and `User-Agent`.
    Peer,
    /// On `GET ?connection_id=UUID`, the client's own UUID becomes the new session's ID.
    Adopt,
}

impl Fallback {
    /// The whole chain, for a server that has one user or authenticates everyone.
    pub const ALL: [Self; 5] = [
        Self::Cookie,
        Self::Principal,
        Self::Sole,
        Self::Peer,
        Self::Adopt,
    ];

    /// Whether it looks among all sessions, which must then live in one endpoint.
    pub fn searches_sessions(self) -> bool {
        self != Self::Adopt
    }
}

impl std::str::FromStr for Fallback {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = |fallback: &Self| format!("{fallback:?}").eq_ignore_ascii_case(name);
        Self::ALL
            .into_iter()
            .find(named)
            .ok_or("expected cookie, principal, sole, peer or adopt")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::server) enum Named {
    #[default]
    Nothing,
    Session(SessionId),
    /// A name that no session can have. It is still a name, so nothing is guessed in its place.
    Nonsense,
}

/// How a request's session was looked for. `Display` tells the story, without the ID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolution {
    pub(in crate::server) named: Named,
    carriers: SmallVec<[Carrier; 8]>,
    pub(in crate::server) fallbacks: SmallVec<[Fallback; 8]>,
    pub(in crate::server) fallback: Option<Fallback>,
}

impl Resolution {
    pub(super) fn of(
        carriers: &[Carrier],
        head: &RequestHead,
        body: Option<&Envelope<Arc<str>>>,
    ) -> Result<Self, Refusal> {
        let in_body = |field| body?.field(field).and_then(Json::string);
        let mut resolution = Self::default();
        for &carrier in carriers {
            resolution.carriers.push(carrier);
            let name = match carrier {
                Carrier::SessionHeader => head.get(Header::SessionId).map(Cow::from),
                Carrier::ConnectionHeader => head.get(Header::ConnectionId).map(Cow::from),
                Carrier::Query => in_query(head.query())?,
                Carrier::Body => in_body(Field::ConnectionId),
                Carrier::Params => in_body(Field::ParamsConnectionId),
                Carrier::LastEventId => in_cursor(head).map(|id| id.to_string().into()),
            };
            if let Some(name) = name.filter(|name| !name.is_empty()) {
                resolution.named = SessionId::parse(&name).map_or(Named::Nonsense, Named::Session);
                break;
            }
        }
        Ok(resolution)
    }

    /// The session that was named or guessed. It may not exist.
    pub fn session(&self) -> Option<SessionId> {
        match self.named {
            Named::Session(id) => Some(id),
            Named::Nothing | Named::Nonsense => None,
        }
    }

    /// The carriers that were tried, in order.
    pub fn carriers_tried(&self) -> &[Carrier] {
        &self.carriers
    }

    /// The carrier that decided.
    pub fn carrier(&self) -> Option<Carrier> {
        let guessed = self.fallback.is_some_and(Fallback::searches_sessions);
        self.carriers
            .last()
            .copied()
            .filter(|_| self.named != Named::Nothing && !guessed)
    }

    /// The fallback that decided.
    pub fn fallback(&self) -> Option<Fallback> {
        self.fallback
    }
}

impl fmt::Display for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.fallback, self.carrier()) {
            (Some(fallback), _) => write!(f, "by the fallback {fallback:?}")?,
            (None, Some(carrier)) => write!(f, "by {carrier:?}")?,
            (None, None) => f.write_str("none")?,
        }
        write!(f, " (tried {:?}, then {:?})", self.carriers, self.fallbacks)
    }
}

fn in_query(query: &str) -> Result<Option<Cow<'_, str>>, Refusal> {
    for key in ["sessionId", "session_id", "connection_id"] {
        let mut values = form_urlencoded::parse(query.as_bytes())
            .filter(|(name, value)| name == key && !value.is_empty());
        let Some((_, first)) = values.next() else {
            continue;
        };
        if values.any(|(_, other)| other != first) {
            return Err(
                Reason::InvalidRequest.because(format!("the query gives two values for `{key}`"))
            );
        }
        return Ok(Some(first));
    }
    Ok(None)
}

fn in_cursor(head: &RequestHead) -> Option<SessionId> {
    match EventId::parse(head.get(Header::LastEventId)?)?.stream.owner {
        Owner::Session(id) if head.method() == "GET" => Some(id),
        _ => None,
    }
}
