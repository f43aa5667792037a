//! A request's method, target and headers.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// The headers that the session layer reads, recognised once so that finding one compares no text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::server) enum Header {
    Accept,
    Connection,
    ConnectionId,
    ContentEncoding,
    ContentLength,
    ContentType,
    Expect,
    Host,
    LastEventId,
    McpMethod,
    McpName,
    Origin,
    ProtocolVersion,
    SessionId,
    TransferEncoding,
    Other,
}

impl Header {
    fn named(name: &str) -> Self {
        match name {
            "accept" => Self::Accept,
            "connection" => Self::Connection,
            "x-connection-id" => Self::ConnectionId,
            "content-encoding" => Self::ContentEncoding,
            "content-length" => Self::ContentLength,
            "content-type" => Self::ContentType,
            "expect" => Self::Expect,
            "host" => Self::Host,
            "last-event-id" => Self::LastEventId,
            "mcp-method" => Self::McpMethod,
            "mcp-name" => Self::McpName,
            "origin" => Self::Origin,
            "mcp-protocol-version" => Self::ProtocolVersion,
            "mcp-session-id" => Self::SessionId,
            "transfer-encoding" => Self::TransferEncoding,
            _ => Self::Other,
        }
    }

    const fn bit(self) -> u16 {
        1 << self as u16
    }
}

/// A request's method, target and headers. Cloning it is cheap.
#[derive(Clone, Default)]
pub struct RequestHead(Arc<Parts>);

#[derive(Default)]
struct Parts {
    text: String,
    method: Range<usize>,
    target: Range<usize>,
    lines: Vec<Line>,
    present: u16,
    repeated: u16,
}

/// A header's name is `text[start..middle]`, and its value `text[middle..end]`.
struct Line {
    header: Header,
    start: u32,
    middle: u32,
    end: u32,
}

impl RequestHead {
    /// For a host that has parsed HTTP itself. `target` is the path and query. With HTTP/2, pass the
    /// authority as a `host` header.
    pub fn new<'a>(
        method: &str,
        target: &str,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Self {
        let mut head = Self::default();
        head.refill(method, target, headers);
        head
    }

    /// Becomes another request's head, in the same memory if nobody else still looks at it.
    pub(super) fn refill<'a>(
        &mut self,
        method: &str,
        target: &str,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) {
        let Some(parts) = Arc::get_mut(&mut self.0) else {
            *self = Self::new(method, target, headers);
            return;
        };
        let Parts { text, lines, present, repeated, .. } = parts;
        text.clear();
        lines.clear();
        (*present, *repeated) = (0, 0);
        text.extend([method, target]);
        for (name, value) in headers {
            let start = text.len();
            text.push_str(name);
            text[start..].make_ascii_lowercase();
            let (header, middle) = (Header::named(&text[start..]), text.len());
            match str::from_utf8(value.trim_ascii()) {
                Ok(value) => text.push_str(value),
                Err(_) => text.push_str(&String::from_utf8_lossy(value.trim_ascii())),
            }
            lines.push(Line { header, start: start as u32, middle: middle as u32, end: text.len() as u32 });
            *repeated |= *present & header.bit();
            *present |= header.bit();
        }
        parts.method = 0..method.len();
        parts.target = method.len()..method.len() + target.len();
    }

    /// The HTTP method.
    pub fn method(&self) -> &str {
        &self.0.text[self.0.method.clone()]
    }

    /// The path and query, as they were sent.
    pub fn target(&self) -> &str {
        &self.0.text[self.0.target.clone()]
    }

    /// The path, without the query.
    pub fn path(&self) -> &str {
        self.split_target().0
    }

    /// The query, without its `?`; empty if there is none.
    pub fn query(&self) -> &str {
        self.split_target().1
    }

    fn split_target(&self) -> (&str, &str) {
        let target = self.target();
        target
            .bytes()
            .position(|byte| byte == b'?')
            .map_or((target, ""), |at| (&target[..at], &target[at + 1..]))
    }

    /// Every header in order, with its name in lower case.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .lines
            .iter()
            .map(|line| (self.slice(line.start, line.middle), self.slice(line.middle, line.end)))
    }

    /// The first header called `name`, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The token of an `Authorization: Bearer` header.
    pub fn bearer_token(&self) -> Option<&str> {
        let (scheme, token) = self.header("authorization")?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_ascii())
    }

    pub(in crate::server) fn all_named(&self, name: &str) -> impl Iterator<Item = &str> {
        self.headers().filter(move |(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub(in crate::server) fn all(&self, header: Header) -> impl Iterator<Item = &str> {
        let lines = if self.0.present & header.bit() == 0 { &[][..] } else { &self.0.lines };
        lines.iter().filter(move |line| line.header == header).map(|line| self.slice(line.middle, line.end))
    }

    /// Clients send an empty header where they have no value yet, so that counts as none.
    pub(in crate::server) fn get(&self, header: Header) -> Option<&str> {
        self.all(header).next().filter(|value| !value.is_empty())
    }

    /// The items of a comma-separated header, over all its lines.
    pub(in crate::server) fn list(&self, header: Header) -> impl Iterator<Item = &str> {
        self.all(header)
            .flat_map(|value| value.split(','))
            .map(str::trim_ascii)
            .filter(|item| !item.is_empty())
    }

    /// The name of the first of `headers` that appears more than once.
    pub(in crate::server) fn repeated(&self, headers: &[Header]) -> Option<&str> {
        let header = *headers.iter().find(|header| self.0.repeated & header.bit() != 0)?;
        self.0.lines.iter().find(|line| line.header == header).map(|line| self.slice(line.start, line.middle))
    }

    pub(in crate::server) fn text_len(&self) -> usize {
        self.0.text.len()
    }

    pub(in crate::server) fn len(&self) -> usize {
        self.0.text.len() + self.0.lines.len() * size_of::<Line>()
    }

    fn slice(&self, start: u32, end: u32) -> &str {
        &self.0.text[start as usize..end as usize]
    }
}

/// The query and the headers hold credentials, so they are left out.
impl fmt::Debug for RequestHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", &self.method())
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}
