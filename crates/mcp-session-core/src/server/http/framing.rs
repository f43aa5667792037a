//! HTTP/1.1 on the wire: where a head ends, how long a body is, and how a response is delimited.

use std::io::Write;
use std::mem::MaybeUninit;
use std::time::SystemTime;

use super::{Header, RequestHead, ResponseHead};
use crate::json::JsonWriter;
use crate::server::{Reason, Refusal};
use crate::{Time, is_token};

/// What a request's head says about the exchange's framing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Framing {
    /// How much of the body is still owed. `None` for a chunked body.
    body_len: Option<usize>,
    expects_continue: bool,
    keep_alive: bool,
    /// Such a peer cannot read chunks, so a stream ends with its connection.
    http_1_0: bool,
    head_only: bool,
}

/// Reads the head at the front of `input` into `head`, and gives its length too. `None` means that
/// it is not all there. The first `searched` bytes are known to hold no end.
///
/// `head` and `last` are those of the connection's last request, or else the defaults.
#[inline]
pub(super) fn read_head(
    input: &[u8],
    searched: usize,
    limit: usize,
    head: &mut RequestHead,
    last: Framing,
) -> Result<Option<(Framing, usize)>, Refusal> {
    if searched == 0
        && let Some(len) = head.reuse_for(input)
    {
        return Ok(Some((Framing::of(head, last.http_1_0)?, len)));
    }
    let starts_with_method = input
        .first()
        .is_none_or(|&byte| is_token(char::from(byte).encode_utf8(&mut [0; 2])));
    if !starts_with_method {
        return Err(Reason::Framing
            .because("the request is not HTTP/1.1: is the URL https, where this port is http?"));
    }
    let input = &input[..input.len().min(limit)];
    // A head nearly always arrives whole.
    if searched == 0
        && let Ok(parsed) = parse_head(input, head)
    {
        return Ok(Some(parsed));
    }
    // Any other is judged only once its end is found, so that the verdict does not depend on how
    // the head was split.
    match head_len(input, searched) {
        Some(len) => parse_head(&input[..len], head).map(Some),
        None if input.len() == limit => {
            Err(Refusal::head_too_large(limit, !input.contains(&b'\n')))
        }
        None => Ok(None),
    }
}

/// The length of the head at the front of `input`, if it is all there. `searched` bytes are known to
/// hold no end.
fn head_len(input: &[u8], searched: usize) -> Option<usize> {
    memchr::memchr_iter(b'\n', &input[searched..])
        .map(|at| searched + at)
        .find(|&at| input[..at].ends_with(b"\n\r") || input[..at].ends_with(b"\n"))
        .map(|at| at + 1)
}

/// Reads the head at the front of `bytes` into `head`, and gives its length too.
fn parse_head(bytes: &[u8], head: &mut RequestHead) -> Result<(Framing, usize), Refusal> {
    // Room for the headers is on the stack, unless there are unusually many.
    let mut few = [const { MaybeUninit::uninit() }; 48];
    let mut many = Vec::new();
    let mut request = httparse::Request::new(&mut []);
    let mut parsed = request.parse_with_uninit_headers(bytes, &mut few);
    if parsed == Err(httparse::Error::TooManyHeaders) {
        many.resize_with(
            memchr::memchr_iter(b'\n', bytes).count(),
            MaybeUninit::uninit,
        );
        parsed = request.parse_with_uninit_headers(bytes, &mut many);
    }
    let parsed = parsed.map_err(|error| {
        Reason::Framing.because(format!("the request is not HTTP/1.1: {error}"))
    })?;
    let (httparse::Status::Complete(len), Some(method), Some(target), Some(minor)) =
        (parsed, request.method, request.path, request.version)
    else {
        return Err(Reason::Framing.because("the head is incomplete"));
    };
    let headers = request
        .headers
        .iter()
        .map(|header| (header.name, header.value));
    match (
        split_absolute(target),
        simdutf8::basic::from_utf8(&bytes[..len]),
    ) {
        (None, Ok(source)) => head.refill(source, method, target, headers),
        (None, Err(_)) => *head = RequestHead::new(method, target, headers),
        (Some(("", _)), _) => return Err(Reason::Framing.because("the URL names no host")),
        (Some((authority, target)), _) => {
            let others = headers.filter(|(name, _)| !name.eq_ignore_ascii_case("host"));
            *head = RequestHead::new(
                method,
                target,
                others.chain([("host", authority.as_bytes())]),
            );
        }
    }
    let http_1_0 = minor == 0;
    // HTTP/1.0 cannot switch protocols, so its offer is ignored (RFC 9110, section 7.8).
    if http_1_0 && head.wants_websocket() {
        let others = head.headers().filter(|&(name, _)| name != "upgrade");
        *head = RequestHead::new(
            method,
            head.target(),
            others.map(|(name, value)| (name, value.as_bytes())),
        );
    }
    Ok((Framing::of(head, http_1_0)?, len))
}

/// A target in absolute form carries the host, in place of the header (RFC 9112, section 3.2.2).
fn split_absolute(target: &str) -> Option<(&str, &str)> {
    if target.starts_with('/') {
        return None;
    }
    let (_scheme, rest) = target.split_once("://")?;
    Some(rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())))
}

/// Any doubt here is refused: a proxy in front of us might have settled it the other way.
fn body_len(head: &RequestHead, http_1_0: bool) -> Result<Option<usize>, Refusal> {
    for (header, name) in [
        (Header::ContentLength, "content-length"),
        (Header::TransferEncoding, "transfer-encoding"),
        (Header::Host, "host"),
    ] {
        if head.is_repeated(header) {
            return Err(Reason::Framing.because(format!("the {name} header appears twice")));
        }
    }
    match (
        head.all(Header::ContentLength).next(),
        head.all(Header::TransferEncoding).next(),
    ) {
        (None, None) => Ok(Some(0)),
        (Some(_), Some(_)) => {
            Err(Reason::Framing.because("send Content-Length or Transfer-Encoding, not both"))
        }
        (Some(len), None) if !len.is_empty() && len.bytes().all(|byte| byte.is_ascii_digit()) => {
            Ok(Some(len.parse().unwrap_or(usize::MAX)))
        }
        (Some(_), None) => {
            Err(Reason::Framing.because("Content-Length must be one decimal number"))
        }
        (None, Some(_)) if http_1_0 => {
            Err(Reason::Framing.because("HTTP/1.0 has no Transfer-Encoding"))
        }
        (None, Some(coding)) if coding.eq_ignore_ascii_case("chunked") => Ok(None),
        (None, Some(_)) => {
            let ends_chunked = head
                .list(Header::TransferEncoding)
                .last()
                .is_some_and(|last| last.eq_ignore_ascii_case(b"chunked"));
            let reason = if ends_chunked {
                Reason::TransferCoding
            } else {
                Reason::Framing
            };
            Err(reason.because("the only transfer coding served is `chunked`"))
        }
    }
}

/// The `Date` header's value, formatted once a second.
#[derive(Debug, Default)]
pub(super) struct Date {
    second: Option<u32>,
    text: [u8; 29],
}

impl Date {
    fn at(&mut self, now: Time) -> &[u8; 29] {
        let since_epoch = now - Time::EPOCH;
        let second = Some(since_epoch.as_secs() as u32);
        if self.second != second {
            self.second = second;
            let date = httpdate::HttpDate::from(SystemTime::UNIX_EPOCH + since_epoch);
            write!(&mut self.text[..], "{date}").expect("an HTTP date is 29 bytes long");
        }
        &self.text
    }
}

impl Framing {
    fn of(head: &RequestHead, http_1_0: bool) -> Result<Self, Refusal> {
        if !http_1_0 && !head.has(Header::Host) {
            return Err(Reason::Framing.because("an HTTP/1.1 request must have a Host header"));
        }
        let keep_alive = !head.lists(Header::Connection, "close")
            && (!http_1_0 || head.lists(Header::Connection, "keep-alive"));
        let expects_continue = !http_1_0 && head.lists(Header::Expect, "100-continue");
        Ok(Self {
            body_len: body_len(head, http_1_0)?,
            expects_continue,
            keep_alive,
            http_1_0,
            head_only: head.method() == "HEAD",
        })
    }

    #[inline]
    pub(super) fn body_len(&self) -> Option<usize> {
        self.body_len
    }

    #[inline]
    pub(super) fn expects_continue(&self) -> bool {
        self.expects_continue
    }

    #[inline]
    pub(super) fn keeps_alive(&self) -> bool {
        self.keep_alive
    }

    #[inline]
    pub(super) fn is_http_1_0(&self) -> bool {
        self.http_1_0
    }

    #[inline]
    pub(super) fn is_head_only(&self) -> bool {
        self.head_only
    }

    /// Makes this exchange the connection's last.
    #[inline]
    pub(super) fn close_after_response(&mut self) {
        self.keep_alive = false;
    }

    /// Takes `len` bytes, which have been read, off what the body owes.
    pub(super) fn consume_body(&mut self, len: usize) {
        if let Some(owed) = &mut self.body_len {
            *owed -= len;
        }
    }

    pub(super) fn write_head(
        &mut self,
        head: &ResponseHead,
        now: Time,
        date: &mut Date,
        out: &mut Vec<u8>,
    ) {
        out.text("HTTP/1.1 ")
            .integer(head.status())
            .text(" ")
            .text(reason_phrase(head.status()));
        out.text("\r\ndate: ").extend_from_slice(date.at(now));
        for (name, value) in head.headers() {
            out.text("\r\n").text(name).text(": ").text(value);
        }
        match head.content_length() {
            Some(_) if matches!(head.status(), 204 | 304) => self.head_only = true,
            Some(len) => _ = out.text("\r\ncontent-length: ").integer(len),
            None if self.http_1_0 => self.keep_alive = false,
            None => _ = out.text("\r\ntransfer-encoding: chunked"),
        }
        out.text(match (self.keep_alive, self.http_1_0) {
            (false, _) => "\r\nconnection: close\r\n\r\n",
            (true, true) => "\r\nconnection: keep-alive\r\n\r\n",
            (true, false) => "\r\n\r\n",
        });
    }
}

/// Makes one chunk of whatever `fill` appends. The size has a fixed width, so that it can be filled
/// in afterwards without moving the data.
pub(super) fn chunk<T>(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    const SIZE_LINE: &str = "000000\r\n";
    let start = out.len();
    let filled = fill(out.text(SIZE_LINE));
    let len = out.len() - start - SIZE_LINE.len();
    if len == 0 {
        out.truncate(start);
    } else {
        write!(&mut out[start..start + 6], "{len:06x}")
            .expect("one poll gives far less than 16 MiB");
        out.text("\r\n");
    }
    filled
}

/// Clients ignore the phrase, and it may be empty; these are for people who read the wire.
fn reason_phrase(status: u16) -> &'static str {
    match status {
        200 => "OK",
        202 => "Accepted",
        204 => "No Content",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        406 => "Not Acceptable",
        408 => "Request Timeout",
        410 => "Gone",
        413 => "Content Too Large",
        414 => "URI Too Long",
        415 => "Unsupported Media Type",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        501 => "Not Implemented",
        503 => "Service Unavailable",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All that is known of the head in `input`, when it follows the one in `earlier` on a connection.
    fn read_after(earlier: Option<&[u8]>, input: &[u8]) -> String {
        let mut head = RequestHead::default();
        let mut last = Framing::default();
        if let Some(earlier) = earlier {
            (last, _) = read_head(earlier, 0, 1000, &mut head, last)
                .unwrap()
                .unwrap();
        }
        let read = read_head(input, 0, 1000, &mut head, last);
        let Ok(Some(read)) = read else {
            return format!("{read:?}");
        };
        let headers = Vec::from_iter(head.headers());
        let conflict = head.conflicting_header();
        format!(
            "{read:?} {} {} {headers:?} {conflict:?}",
            head.method(),
            head.target()
        )
    }

    #[test]
    fn a_head_is_read_alike_whatever_came_before_it() {
        let heads: [&[u8]; 8] = [
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 25\r\nExpect: 100-continue\r\n\r\n",
            b"POST /mcp HTTP/1.0\r\nContent-Length:  25 \r\nConnection: keep-alive\r\n\r\n",
            b"HEAD /mcp HTTP/1.1\nHost: a\ncontent-length: 0\n\n",
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 25\r\nContent-Length: 25\r\n\r\n",
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 25, 25\r\n\r\n",
            b"POST http://b/mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 25\r\n\r\n",
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nX: \xff\r\nContent-Length: 25\r\n\r\n",
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n",
        ];
        for earlier in heads {
            // This is the text that is kept of the absolute form. It must not pass for a head.
            let mut inputs = vec![b"POST/mcpContent-Length25hostb".to_vec()];
            for at in 0..earlier.len() {
                inputs.push(earlier[..at].to_vec());
                for byte in *b"07 ,+x\n\xff" {
                    inputs.push([&earlier[..at], &[byte], &earlier[at..]].concat());
                    inputs.push([&earlier[..at], &[byte], &earlier[at + 1..], b"{}"].concat());
                }
            }
            for input in inputs {
                let shown = input.escape_ascii();
                let alone = read_after(None, &input);
                assert_eq!(read_after(Some(earlier), &input), alone, "{shown}");
            }
        }
    }

    #[test]
    fn a_head_that_a_handler_still_has_keeps_its_length() {
        let with_length =
            |len| format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {len}\r\n\r\n");
        let mut head = RequestHead::default();
        parse_head(with_length(25).as_bytes(), &mut head).unwrap();
        assert!(head.reuse_for(with_length(31).as_bytes()).is_some());

        let held = head.clone();
        let next = with_length(47);
        read_head(next.as_bytes(), 0, 1000, &mut head, Framing::default()).unwrap();
        assert_eq!(held.header("content-length"), Some("31"));
        assert_eq!(head.header("content-length"), Some("47"));
    }
}
