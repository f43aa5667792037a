//! What a host tells resolution about its IDs, its requests and its sessions.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::IpAddr;

use super::OpenStreams;
use crate::Dialect;
use crate::replay::{EventId, SessionName};
use crate::session_id::SessionId;

/// A host's session ID. [`String`] serves for IDs of any shape.
pub trait Id: Clone + Ord + Display {
    /// Reads an ID that a client sent. `None` means that no session can have it.
    ///
    /// With [`Fallback::Adopt`](super::Fallback::Adopt) a client may give a new session any ID that this takes,
    /// so a host that turns that on should take only shapes that are hard to guess.
    fn parse(text: &str) -> Option<Self>;

    /// The session that a `Last-Event-ID` names, on a host whose event IDs hold one.
    fn in_cursor(_last_event_id: &str) -> Option<Self> {
        None
    }
}

/// Any text of visible ASCII characters, which is all that the specification asks of an ID.
impl Id for String {
    fn parse(text: &str) -> Option<Self> {
        let is_visible = text.bytes().all(|byte| byte.is_ascii_graphic());
        is_visible.then(|| text.to_owned())
    }
}

impl Id for SessionId {
    fn parse(text: &str) -> Option<Self> {
        SessionId::parse(text)
    }

    fn in_cursor(last_event_id: &str) -> Option<Self> {
        match EventId::parse(last_event_id)?.stream.session_name {
            SessionName::Session(id) => Some(id),
            SessionName::Tag(_) => None,
        }
    }
}

/// An HTTP request. What a host leaves out counts as absent.
pub trait Request {
    /// The HTTP method, such as `POST`.
    fn method(&self) -> &str;

    /// What follows the `?` in the URL, not yet decoded.
    fn query(&self) -> &str;

    /// The value of each header line called `name`, which is given in lower case.
    fn headers(&self, name: &str) -> impl Iterator<Item = &str>;

    /// The value of the header called `name`, for one that stands once.
    fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    /// The string `connection_id` at the top of the JSON-RPC message.
    fn id_in_body(&self) -> Option<Cow<'_, str>> {
        None
    }

    /// The string `connection_id` in the message's `params`.
    fn id_in_params(&self) -> Option<Cow<'_, str>> {
        None
    }

    /// Whether the message is an `initialize` request.
    fn is_initialize(&self) -> bool {
        false
    }

    /// Who the host's authentication says that the sender is.
    fn principal(&self) -> Option<&str> {
        None
    }

    /// The other end of the connection, which may be a proxy.
    fn peer(&self) -> Option<IpAddr> {
        None
    }
}

/// A host's live sessions.
pub trait SessionTable<I> {
    /// The session with this ID, whoever it belongs to.
    fn get(&self, id: &I) -> Option<KnownSession<'_>>;

    /// The HTTP+SSE sessions whose stream is attached, which are those that a fallback may pick.
    fn open_streams(&self) -> &OpenStreams<I>;
}

/// What resolution needs to know of a live session.
#[derive(Clone, Copy, Debug)]
pub struct KnownSession<'a> {
    /// Whom it belongs to.
    pub principal: Option<&'a str>,
    /// The dialect that opened it. No HTTP request can name a [pipe](Dialect::Pipe).
    pub dialect: Dialect,
    /// Whether it has had its `initialize`.
    pub is_initialized: bool,
}

impl KnownSession<'_> {
    /// Whether `request` may act in this session.
    pub fn admits(&self, request: &impl Request) -> bool {
        self.principal == request.principal() && self.dialect != Dialect::Pipe
    }
}
