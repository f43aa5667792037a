//! Responses, apart from how they are framed.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::is_token;

/// The headers that an endpoint or a refusal can add to those that the content implies.
const RELAYED_HEADERS: [&str; 13] = [
    "access-control-allow-credentials",
    "access-control-allow-origin",
    "access-control-expose-headers",
    "allow",
    "cache-control",
    "content-type",
    "mcp-replay-missed",
    "mcp-session-id",
    "retry-after",
    "set-cookie",
    "vary",
    "www-authenticate",
    "x-connection-id",
];

/// A response's status and headers. The host adds those that frame the body.
#[derive(Clone, PartialEq, Eq)]
pub struct ResponseHead {
    pub(in crate::server) status: u16,
    pub(in crate::server) content: Content,
    extra: Vec<(&'static str, Cow<'static, str>)>,
}

/// Most responses need no header but those that their content implies, and so no allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Content {
    Json(usize),
    EventStream,
    Other(usize),
}

impl ResponseHead {
    pub(in crate::server) fn new(status: u16) -> Self {
        Self {
            status,
            content: Content::Other(0),
            extra: Vec::new(),
        }
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The length of the body; `None` for an event stream.
    pub fn content_length(&self) -> Option<usize> {
        match self.content {
            Content::Json(len) | Content::Other(len) => Some(len),
            Content::EventStream => None,
        }
    }

    /// The headers. Names are tokens, and values hold no control characters.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let implied: &[_] = match self.content {
            Content::Json(_) => &[("content-type", "application/json")],
            Content::EventStream => &[
                ("content-type", "text/event-stream"),
                ("cache-control", "no-cache"),
                ("x-accel-buffering", "no"),
            ],
            Content::Other(_) => &[],
        };
        let given = self.extra.iter().map(|(name, value)| (*name, &**value));
        // A 401 must carry a challenge (RFC 9110, section 15.5.2), and MCP's scheme is Bearer.
        let lacks_challenge = self.status == 401
            && !given
                .clone()
                .any(|(name, _)| name.eq_ignore_ascii_case("www-authenticate"));
        implied
            .iter()
            .copied()
            .chain(given)
            .chain(lacks_challenge.then_some(("www-authenticate", "Bearer")))
    }

    /// The form in which it travels to another node, as the head of a [`Piece`](crate::cluster::Piece).
    pub fn to_relayed(&self) -> Vec<u8> {
        postcard::to_allocvec(&(self.status, self.content, &self.extra))
            .expect("a head always serialises")
    }

    /// Reads what [`Self::to_relayed`] wrote. It keeps only the headers that this crate can set.
    pub fn from_relayed(bytes: &[u8]) -> Option<Self> {
        let (status, content, headers): (_, _, Vec<(&str, &str)>) =
            postcard::from_bytes(bytes).ok()?;
        let mut head = Self::new(status);
        head.content = content;
        for (name, value) in headers {
            let mut known = RELAYED_HEADERS.into_iter();
            if let Some(name) = known.find(|known| known.eq_ignore_ascii_case(name)) {
                head.add(name, value.to_owned());
            }
        }
        Some(head)
    }

    pub(in crate::server) fn add(
        &mut self,
        name: &'static str,
        value: impl Into<Cow<'static, str>>,
    ) {
        let mut value = value.into();
        if value.bytes().any(|byte| byte.is_ascii_control()) {
            value = value.replace(|c: char| c.is_ascii_control(), " ").into();
        }
        self.extra.push((name, value));
    }

    pub(in crate::server) fn set_status(&mut self, status: u16) {
        self.status = status;
    }

    pub(in crate::server) fn set_content(&mut self, content: Content) {
        self.content = content;
    }

    pub(in crate::server) fn remove(&mut self, name: &str) {
        self.extra.retain(|(other, _)| *other != name);
    }
}

/// Headers hold session IDs, so they are left out.
impl fmt::Debug for ResponseHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseHead")
            .field("status", &self.status)
            .field("content", &self.content)
            .finish_non_exhaustive()
    }
}

/// A whole HTTP response, such as the answer to a health check or to a request without credentials.
///
/// ```
/// use mcp_session_core::server::Response;
///
/// let health = Response::new(200).body("text/plain", "ok");
/// let challenge = Response::new(401).header("www-authenticate", r#"Bearer scope="notes""#);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    pub(in crate::server) head: ResponseHead,
    pub(in crate::server) body: Vec<u8>,
}

impl Response {
    /// A response with no body. A status outside 200 to 599 becomes 500. A 401 that is given no challenge
    /// gets `WWW-Authenticate: Bearer`.
    pub fn new(status: u16) -> Self {
        let is_valid = (200..600).contains(&status);
        Self {
            head: ResponseHead::new(if is_valid { status } else { 500 }),
            body: Vec::new(),
        }
    }

    /// Adds a header. Control characters in `value` become spaces. A name that is not a token, or that
    /// frames the body, is ignored.
    #[must_use]
    pub fn header(mut self, name: &'static str, value: impl Into<Cow<'static, str>>) -> Self {
        let frames = ["connection", "content-length", "transfer-encoding"];
        if is_token(name)
            && !frames
                .iter()
                .any(|framing| framing.eq_ignore_ascii_case(name))
        {
            self.head.add(name, value);
        }
        self
    }

    /// Sets the body.
    #[must_use]
    pub fn body(mut self, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self.head.content = Content::Other(self.body.len());
        self.header("content-type", content_type)
    }

    pub(in crate::server) fn head_mut(&mut self) -> &mut ResponseHead {
        &mut self.head
    }

    /// The status and headers.
    pub fn head(&self) -> &ResponseHead {
        &self.head
    }

    /// The head and the body, for a host that frames HTTP itself.
    pub fn into_parts(self) -> (ResponseHead, Vec<u8>) {
        (self.head, self.body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relayed_head_keeps_its_content_and_the_headers_that_this_crate_sets() {
        let known = Response::new(429)
            .header("retry-after", "1")
            .body("text/plain", "busy");
        let sent = known.clone().header("x-other", "1").head.to_relayed();
        assert_eq!(ResponseHead::from_relayed(&sent), Some(known.head));
        assert_eq!(ResponseHead::from_relayed(&sent[..sent.len() - 1]), None);
    }
}
