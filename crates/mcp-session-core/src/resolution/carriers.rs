//! The places where a request can name its session.

use std::borrow::Cow;

use super::{Id, Request};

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

/// The query names two different sessions under one key, which a proxy might read the other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the query gives two values for `{key}`")]
pub struct AmbiguousQuery {
    key: &'static str,
}

/// What a request says of its session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Named<I> {
    Nothing,
    Session(I),
    /// A name that no session can have. It is still a name, so nothing is guessed in its place.
    Invalid,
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

    /// What `request` has in this place. An empty value counts as none.
    #[inline]
    pub(super) fn read<I: Id>(self, request: &impl Request) -> Result<Named<I>, AmbiguousQuery> {
        let text = match self {
            Self::SessionHeader => request.header("mcp-session-id").map(Cow::from),
            Self::ConnectionHeader => request.header("x-connection-id").map(Cow::from),
            Self::Query => in_query(request.query())?,
            Self::Body => request.id_in_body(),
            Self::Params => request.id_in_params(),
            Self::LastEventId => {
                return Ok(in_cursor(request).map_or(Named::Nothing, Named::Session));
            }
        };
        Ok(match text {
            Some(text) if !text.is_empty() => {
                I::parse(&text).map_or(Named::Invalid, Named::Session)
            }
            _ => Named::Nothing,
        })
    }
}

fn in_query(query: &str) -> Result<Option<Cow<'_, str>>, AmbiguousQuery> {
    for key in ["sessionId", "session_id", "connection_id"] {
        let mut values = query_values(query, key);
        let Some(first) = values.next() else {
            continue;
        };
        if values.any(|other| other != first) {
            return Err(AmbiguousQuery { key });
        }
        return Ok(Some(first));
    }
    Ok(None)
}

/// The values of `key` in a query, decoded, apart from empty ones. A `+` stays as it is, since an ID in base64
/// may have one, and no ID has a space.
pub(super) fn query_values<'q>(query: &'q str, key: &str) -> impl Iterator<Item = Cow<'q, str>> {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    pairs
        .filter(move |&(name, value)| decode(name) == key && !value.is_empty())
        .map(move |(_, value)| decode(value))
}

fn in_cursor<I: Id>(request: &impl Request) -> Option<I> {
    if request.method() != "GET" {
        return None;
    }
    I::in_cursor(request.header("last-event-id")?)
}
