//! A request's method, target and headers.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::header::one_copy;
use crate::json::Span;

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
    fn named(name: &[u8]) -> Self {
        match name {
            b"accept" => Self::Accept,
            b"connection" => Self::Connection,
            b"x-connection-id" => Self::ConnectionId,
            b"content-encoding" => Self::ContentEncoding,
            b"content-length" => Self::ContentLength,
            b"content-type" => Self::ContentType,
            b"expect" => Self::Expect,
            b"host" => Self::Host,
            b"last-event-id" => Self::LastEventId,
            b"mcp-method" => Self::McpMethod,
            b"mcp-name" => Self::McpName,
            b"origin" => Self::Origin,
            b"mcp-protocol-version" => Self::ProtocolVersion,
            b"mcp-session-id" => Self::SessionId,
            b"transfer-encoding" => Self::TransferEncoding,
            _ => Self::Other,
        }
    }

    const fn bit(self) -> u16 {
        1 << self as u16
    }

    /// Whether the header has one value, which holds no comma. Equal copies of it count as one.
    fn is_single(self) -> bool {
        matches!(
            self,
            Self::ConnectionId
                | Self::ContentLength
                | Self::ContentType
                | Self::Host
                | Self::LastEventId
                | Self::Origin
                | Self::ProtocolVersion
                | Self::SessionId
        )
    }
}

/// A request's method, target and headers. Cloning it is cheap.
#[derive(Clone, Default)]
pub struct RequestHead(Arc<Parts>);

#[derive(Default)]
struct Parts {
    /// The head, and then all of it again in lower case, which is quicker than converting each name. Only
    /// names are read from the copy.
    text: String,
    method: Span,
    target: Span,
    lines: Vec<Line>,
    /// Where each known header first appears in `lines`.
    first: [u32; Header::Other as usize + 1],
    /// The known headers that appear, as a set of [`Header::bit`]s.
    present: u16,
    /// Those that have more than one line.
    repeated: u16,
    /// Where a header that must have one value first shows a second, in `lines`.
    conflict: Option<u32>,
    /// Whether `text` starts with the head as it was sent, and `lines` has every value in it.
    is_verbatim: bool,
}

impl Parts {
    /// Every part must be a slice of `source`.
    fn fill<'a>(
        &mut self,
        source: &str,
        method: &str,
        target: &str,
        headers: impl ExactSizeIterator<Item = (&'a str, &'a [u8])>,
    ) {
        self.text.clear();
        self.text.reserve_exact(2 * source.len());
        self.text.extend([source, source]);
        self.text[source.len()..].make_ascii_lowercase();
        self.method = span_in(source, method.as_bytes());
        self.target = span_in(source, target.as_bytes());
        self.present = 0;
        self.repeated = 0;
        self.conflict = None;
        self.lines.clear();
        self.lines.reserve_exact(headers.len());
        for (name, value) in headers {
            self.add_line(source, name, value);
        }
    }

    /// `name` and `value` are slices of `source`, which `text` starts with.
    #[inline]
    fn add_line(&mut self, source: &str, name: &str, value: &[u8]) {
        let name = span_in(source, name.as_bytes());
        let header = Header::named(&self.text.as_bytes()[source.len()..][name.range()]);
        let mut value = span_in(source, value.trim_ascii());
        let index = self.lines.len() as u32;
        let is_repeated = self.present & header.bit() != 0;
        if header.is_single() {
            let mut text = &source[value.range()];
            if memchr::memchr(b',', text.as_bytes()).is_some() {
                self.is_verbatim = false;
                text = one_copy(text);
                value = span_in(source, text.as_bytes());
                // Only a media type's quoted parameter may have a comma of its own.
                if text.contains(',') && !(header == Header::ContentType && text.contains('"')) {
                    self.conflict.get_or_insert(index);
                }
            }
            if is_repeated {
                self.is_verbatim = false;
                let first = &self.lines[self.first[header as usize] as usize];
                if source[first.value.range()] == *text {
                    return;
                }
                self.conflict.get_or_insert(index);
            }
        }
        if is_repeated {
            self.repeated |= header.bit();
        } else {
            self.first[header as usize] = index;
            self.present |= header.bit();
        }
        self.lines.push(Line {
            header,
            name,
            value,
        });
    }
}

fn span_in(source: &str, part: &[u8]) -> Span {
    if part.is_empty() {
        Span::default()
    } else {
        Span::within(source.as_bytes(), part)
    }
}

struct Line {
    header: Header,
    name: Span,
    value: Span,
}

impl RequestHead {
    /// For a host that has parsed HTTP itself. `target` is the path and query. With HTTP/2, pass the
    /// authority as a `host` header.
    pub fn new<'a>(
        method: &str,
        target: &str,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Self {
        let mut source = Vec::with_capacity(1000);
        let mut add = |part: &[u8]| {
            let start = source.len();
            if part.is_ascii() {
                source.extend_from_slice(part);
            } else {
                source.extend_from_slice(String::from_utf8_lossy(part).as_bytes());
            }
            start..source.len()
        };
        let method = add(method.as_bytes());
        let target = add(target.as_bytes());
        let mut lines = SmallVec::<[_; 24]>::new();
        for (name, value) in headers {
            lines.push((add(name.as_bytes()), add(value)));
        }
        let source = simdutf8::basic::from_utf8(&source).expect("each part was made text");
        let headers = lines
            .iter()
            .cloned()
            .map(|(name, value)| (&source[name], &source.as_bytes()[value]));
        let mut parts = Parts::default();
        parts.fill(source, &source[method], &source[target], headers);
        Self(Arc::new(parts))
    }

    /// Becomes the head that was sent as `source`, in the same memory if nobody else still looks at it. Every
    /// part must be a slice of `source`.
    pub(super) fn refill<'a>(
        &mut self,
        source: &str,
        method: &str,
        target: &str,
        headers: impl ExactSizeIterator<Item = (&'a str, &'a [u8])>,
    ) {
        if Arc::strong_count(&self.0) > 1 {
            *self = Self::default();
        }
        if let Some(parts) = Arc::get_mut(&mut self.0) {
            parts.is_verbatim = true;
            parts.fill(source, method, target, headers);
        }
    }

    /// Becomes the head at the front of `input`, and gives its length, if that is the same as this one but for
    /// another `Content-Length` of as many digits. A client's calls on one connection mostly are.
    pub(super) fn reuse_for(&mut self, input: &[u8]) -> Option<usize> {
        let len = self.text_len();
        let digits = self.first_line(Header::ContentLength)?.value.range();
        let old = &self.0.text.as_bytes()[..len];
        let new = input.get(..len)?;
        let is_same = self.0.is_verbatim
            && old[..digits.start] == new[..digits.start]
            && old[digits.end..] == new[digits.end..]
            && new[digits.clone()].iter().all(u8::is_ascii_digit);
        if !is_same {
            return None;
        }
        let new_digits = str::from_utf8(&new[digits.clone()]).ok()?;
        let parts = Arc::get_mut(&mut self.0)?;
        parts.text.replace_range(digits, new_digits);
        Some(len)
    }

    /// The HTTP method.
    #[inline]
    pub fn method(&self) -> &str {
        &self.0.text[self.0.method.range()]
    }

    /// The path and query, as they were sent.
    #[inline]
    pub fn target(&self) -> &str {
        &self.0.text[self.0.target.range()]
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
        match target.bytes().position(|byte| byte == b'?') {
            Some(at) => (&target[..at], &target[at + 1..]),
            None => (target, ""),
        }
    }

    /// Every header in order, with its name in lower case.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .lines
            .iter()
            .map(|line| (self.name(line), self.value(line)))
    }

    /// The first header called `name`, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers()
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    /// The value of a header that has only one, however often a stack has added it. `None` if the
    /// header is absent, or its lines differ.
    pub fn single(&self, name: &str) -> Option<&str> {
        let mut values = self.all_named(name).map(one_copy);
        let first = values.next()?;
        values.all(|other| other == first).then_some(first)
    }

    /// The token of an `Authorization: Bearer` header. Two that differ give `None`.
    pub fn bearer_token(&self) -> Option<&str> {
        let (scheme, token) = self.single("authorization")?.split_once(' ')?;
        scheme
            .eq_ignore_ascii_case("bearer")
            .then(|| token.trim_ascii())
    }

    /// Whether this is a `GET` that asks to switch to WebSocket.
    #[inline]
    pub fn wants_websocket(&self) -> bool {
        self.method() == "GET"
            && self
                .items("upgrade")
                .any(|to| to.eq_ignore_ascii_case("websocket"))
    }

    /// The items of the comma-separated header `name`, over all its lines.
    pub fn items(&self, name: &str) -> impl Iterator<Item = &str> {
        let items = self.all_named(name).flat_map(|value| value.split(','));
        items.map(str::trim_ascii).filter(|item| !item.is_empty())
    }

    pub(in crate::server) fn all_named(&self, name: &str) -> impl Iterator<Item = &str> {
        self.headers()
            .filter(move |(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    #[inline]
    pub(in crate::server) fn has(&self, header: Header) -> bool {
        self.0.present & header.bit() != 0
    }

    #[inline]
    pub(in crate::server) fn all(&self, header: Header) -> impl Iterator<Item = &str> {
        let first = self.0.first[header as usize] as usize;
        let lines = if !self.has(header) {
            &[][..]
        } else if self.0.repeated & header.bit() == 0 {
            &self.0.lines[first..=first]
        } else {
            &self.0.lines[first..]
        };
        lines
            .iter()
            .filter(move |line| line.header == header)
            .map(|line| self.value(line))
    }

    /// Clients send an empty header where they have no value yet, so that counts as none.
    #[inline]
    pub(in crate::server) fn get(&self, header: Header) -> Option<&str> {
        let value = self.value(self.first_line(header)?);
        (!value.is_empty()).then_some(value)
    }

    /// The items of a comma-separated header, over all its lines.
    #[inline]
    pub(in crate::server) fn list(&self, header: Header) -> impl Iterator<Item = &[u8]> {
        let items = self
            .all(header)
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        items
            .map(<[u8]>::trim_ascii)
            .filter(|item| !item.is_empty())
    }

    /// Whether a comma-separated header has `token`, in any case.
    #[inline]
    pub(in crate::server) fn lists(&self, header: Header, token: &str) -> bool {
        self.has(header)
            && self
                .list(header)
                .any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
    }

    /// The name of the first header that must have one value, and has two that differ.
    #[inline]
    pub(in crate::server) fn conflicting_header(&self) -> Option<&str> {
        Some(self.name(&self.0.lines[self.0.conflict? as usize]))
    }

    #[inline]
    pub(super) fn is_repeated(&self, header: Header) -> bool {
        self.0.repeated & header.bit() != 0
    }

    /// The length of the head as it was sent.
    pub(in crate::server) fn text_len(&self) -> usize {
        self.0.text.len() / 2
    }

    /// The memory that the head holds.
    pub(in crate::server) fn len(&self) -> usize {
        self.0.text.len() + self.0.lines.len() * size_of::<Line>()
    }

    #[inline]
    fn first_line(&self, header: Header) -> Option<&Line> {
        let index = self.0.first[header as usize] as usize;
        self.has(header).then(|| &self.0.lines[index])
    }

    fn name(&self, line: &Line) -> &str {
        &self.0.text[self.text_len()..][line.name.range()]
    }

    #[inline]
    fn value(&self, line: &Line) -> &str {
        &self.0.text[line.value.range()]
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
