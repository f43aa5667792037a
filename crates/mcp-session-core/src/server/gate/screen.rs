//! The checks that need only a request's head, and so run before its body is read.

use std::net::IpAddr;

use super::Gate;
use crate::Excerpt;
use crate::server::http::Header;
use crate::server::{Reason, Refusal, RequestHead, Response};

/// So much of a request is read even with the buffer budget spent. It may be a resume or a cancellation,
/// which frees some, and those must not fail for arriving in two pieces.
const SMALL_REQUEST_BYTES: usize = 4096;

/// Where a request goes after its head has passed.
#[derive(Debug)]
pub enum Screened {
    /// It is for the endpoint: authenticate it, read its body, and [`Gate::admit`] it.
    Endpoint,
    /// It is for some other path, which is the host's to answer. Only its `Host` and sizes have been checked.
    OtherPath,
    /// It is a browser's preflight, which carries no credentials. Send this.
    Preflight(Response),
}

impl Gate {
    /// Checks the path, `Host`, `Origin`, HTTP method, media type and any declared length.
    pub fn screen(&self, head: &RequestHead, body_len: Option<usize>) -> Result<Screened, Refusal> {
        if self.is_endpoint(head.path()) {
            return self.screen_routed(head, body_len);
        }
        // A page can send to another path from anywhere, but only a rebound name would let it read the reply.
        self.check_host(head)?;
        self.check_sizes(head, None)?;
        self.check_other_body(body_len.unwrap_or(0))
            .map(|()| Screened::OtherPath)
    }

    /// [`Self::screen`], for a request that the host's own router has sent to the endpoint.
    pub fn screen_routed(
        &self,
        head: &RequestHead,
        body_len: Option<usize>,
    ) -> Result<Screened, Refusal> {
        let screened = self.screen_endpoint(head)?;
        self.check_sizes(head, body_len).map(|()| screened)
    }

    /// For a host that reads bodies itself: whether to go on after `received` bytes of one. `buffered` is
    /// the whole server's [`Usage::buffered_bytes`](crate::server::Usage::buffered_bytes).
    pub fn check_body(&self, received: usize, buffered: usize) -> Result<(), Refusal> {
        match self.config.limits.message_bytes {
            limit if received > limit => Err(Refusal::message_too_large(limit)),
            _ => self.check_buffered(received, buffered),
        }
    }

    /// The half of [`Self::check_body`] that guards the buffer budget, for a host that holds `held` bytes of input.
    #[inline]
    pub fn check_buffered(&self, held: usize, buffered: usize) -> Result<(), Refusal> {
        if held > SMALL_REQUEST_BYTES && buffered >= self.config.limits.buffered_bytes {
            return Err(Refusal::overloaded("buffered_bytes"));
        }
        Ok(())
    }

    /// Whether to go on after `received` bytes of a body for another path. Nobody is authenticated there, so
    /// a few strangers must not be able to spend the buffer budget.
    pub fn check_other_body(&self, received: usize) -> Result<(), Refusal> {
        match self.config.limits.head_bytes {
            limit if received > limit => Err(Reason::TooLarge.because(format!(
                "a body may be only `limits.head_bytes`, {limit} bytes, outside the MCP endpoint, which is {}",
                self.config.paths.join(" or ")
            ))),
            _ => Ok(()),
        }
    }

    fn check_sizes(&self, head: &RequestHead, body_len: Option<usize>) -> Result<(), Refusal> {
        match self.config.limits.head_bytes {
            limit if head.text_len() > limit => {
                Err(Refusal::head_too_large(limit, head.target().len() > limit))
            }
            _ => self.check_body(body_len.unwrap_or(0), 0),
        }
    }

    /// The refusal for a path that is not the endpoint, and that the host does not serve either.
    pub fn no_such_path(&self) -> Refusal {
        Reason::Path.because(format!(
            "nothing is served here: the MCP endpoint is {}",
            self.config.paths.join(" or ")
        ))
    }

    fn is_endpoint(&self, path: &str) -> bool {
        let path = path.trim_end_matches('/');
        self.config
            .paths
            .iter()
            .any(|known| known.trim_end_matches('/') == path || known == "*")
    }

    fn screen_endpoint(&self, head: &RequestHead) -> Result<Screened, Refusal> {
        use Header::{
            ConnectionId, ContentType, Host, LastEventId, Origin, ProtocolVersion, SessionId,
        };
        if let Some(name) = head.repeated(&[
            SessionId,
            ConnectionId,
            ProtocolVersion,
            LastEventId,
            Host,
            Origin,
            ContentType,
        ]) {
            return Err(Reason::DuplicateHeader.because(format!("the {name} header appears twice")));
        }
        self.check_host(head)?;
        if let Some(origin) = head
            .get(Origin)
            .filter(|origin| !self.allows_origin(origin))
        {
            let origin = Excerpt(origin);
            return Err(Reason::Origin.because(format!(
                "Origin {origin} is not allowed: add it to `allowed_origins`"
            )));
        }
        match head.method() {
            "POST" => check_media_type(head).map(|()| Screened::Endpoint),
            "GET" | "DELETE" => Ok(Screened::Endpoint),
            "OPTIONS" => Ok(Screened::Preflight(super::cors::preflight(head))),
            _ => Err(Reason::HttpMethod.because("the endpoint serves POST, GET and DELETE")),
        }
    }

    #[inline]
    fn check_host(&self, head: &RequestHead) -> Result<(), Refusal> {
        let Some(authority) = head.get(Header::Host) else {
            return Ok(());
        };
        let refuse = |reason: Reason, fault| {
            Err(reason.because(format!("Host {} {fault}", Excerpt(authority))))
        };
        match without_port(authority) {
            Some(host) if self.allows_host(host, authority) => Ok(()),
            Some(_) => refuse(Reason::Host, "is not allowed: add it to `allowed_hosts`"),
            None => refuse(
                Reason::Framing,
                "is not a name or address, with or without a port",
            ),
        }
    }

    /// DNS rebinding needs a name, so any IP literal is safe.
    fn allows_host(&self, host: &str, authority: &str) -> bool {
        let listed = |entry: &String| {
            entry == "*"
                || entry.eq_ignore_ascii_case(host)
                || entry.eq_ignore_ascii_case(authority)
        };
        ip_literal(host).is_some()
            || is_localhost(host)
            || self.config.allowed_hosts.iter().any(listed)
    }

    pub(super) fn allows_origin(&self, origin: &str) -> bool {
        let host = origin
            .split_once("://")
            .and_then(|(_, authority)| without_port(authority));
        let loopback = host.is_some_and(|host| {
            is_localhost(host) || ip_literal(host).is_some_and(|ip| ip.is_loopback())
        });
        loopback || self.lists_origin(origin) || self.lists_origin("*")
    }

    pub(super) fn lists_origin(&self, origin: &str) -> bool {
        self.config
            .allowed_origins
            .iter()
            .any(|entry| entry.trim_end_matches('/').eq_ignore_ascii_case(origin))
    }
}

/// `None` if `authority` holds anything but a host and a port.
fn without_port(authority: &str) -> Option<&str> {
    let digits = authority
        .bytes()
        .rev()
        .take_while(u8::is_ascii_digit)
        .count();
    let host = authority[..authority.len() - digits]
        .strip_suffix(':')
        .unwrap_or(authority);
    let is_name = || {
        host.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_'))
    };
    (host.starts_with('[') && ip_literal(host).is_some() || is_name()).then_some(host)
}

fn ip_literal(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[')
        .map_or(Some(host), |rest| rest.strip_suffix(']'))?
        .parse()
        .ok()
}

/// RFC 6761 keeps the names below `localhost` on the machine too.
fn is_localhost(host: &str) -> bool {
    host.rsplit('.')
        .next()
        .is_some_and(|label| label.eq_ignore_ascii_case("localhost"))
}

/// A web page can POST other types, or none, without a preflight.
fn check_media_type(head: &RequestHead) -> Result<(), Refusal> {
    let value = head.get(Header::ContentType).unwrap_or_default();
    if parameters_of(value.as_bytes(), "application/json").is_none() {
        return Err(Reason::MediaType.because("Content-Type must be application/json"));
    }
    if head
        .list(Header::ContentEncoding)
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
    {
        return Err(Reason::MediaType
            .because("the body must not be compressed: send it without Content-Encoding"));
    }
    Ok(())
}

/// The parameters of `value`, if it is of `media_type`.
#[inline]
fn parameters_of<'v>(value: &'v [u8], media_type: &str) -> Option<&'v [u8]> {
    let (name, rest) = value.split_at_checked(media_type.len())?;
    // Peers write it in lower case, and comparing that is far quicker.
    let same = name == media_type.as_bytes() || name.eq_ignore_ascii_case(media_type.as_bytes());
    Some(rest.trim_ascii_start()).filter(|rest| same && matches!(rest, [] | [b';', ..]))
}

/// The forms of reply that a client takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::server) struct Accept {
    pub(in crate::server) json: bool,
    pub(in crate::server) sse: bool,
    /// Whether it asked for a stream by name, and not only through `*/*` or by saying nothing.
    pub(in crate::server) names_sse: bool,
}

impl Accept {
    /// For each form the most specific range decides, and `q=0` rules it out (RFC 9110, section 12.5.1).
    pub(super) fn of(head: &RequestHead) -> Self {
        const RANGES: [&str; 5] = [
            "application/json",
            "text/event-stream",
            "application/*",
            "text/*",
            "*/*",
        ];
        let mut verdicts = [None; RANGES.len()];
        let mut unstated = true;
        for item in head.list(Header::Accept) {
            unstated = false;
            let known = RANGES
                .iter()
                .enumerate()
                .find_map(|(index, range)| Some((index, parameters_of(item, range)?)));
            if let Some((index, parameters)) = known {
                let mut parameters = parameters
                    .split(|&byte| byte == b';')
                    .map(<[u8]>::trim_ascii);
                let is_zero = |parameter: &[u8]| matches!(parameter, [b'q' | b'Q', b'=', b'0', rest @ ..] if rest.iter().all(|byte| b".0".contains(byte)));
                verdicts[index] = Some(!parameters.any(is_zero));
            }
        }
        let [json, sse, application, text, any] = verdicts;
        Self {
            json: json.or(application).or(any).unwrap_or(unstated),
            sse: sse.or(text).or(any).unwrap_or(unstated),
            names_sse: sse.or(text).unwrap_or(false),
        }
    }
}
