//! The headers that go with every request: the application's, the token, the proxy's and the origin's cookies.

use std::collections::BTreeMap;

use ureq_proto::http::{HeaderMap, HeaderName, HeaderValue, header};

use super::fields;
use crate::client::{Error, Forwarding, Token, TokenError, USER_AGENT};
use crate::{Excerpt, Time};

const MAX_COOKIES: usize = 32;
const MAX_COOKIE_BYTES: usize = 4096;
/// The transport writes these itself.
const RESERVED: [&str; 11] = [
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "expect",
    "last-event-id",
    "mcp-method",
    "mcp-protocol-version",
    "mcp-session-id",
    "transfer-encoding",
];

pub(super) struct Credentials {
    headers: HeaderMap,
    /// A client has one origin and one endpoint, so names are all that tells cookies apart.
    cookies: BTreeMap<String, String>,
    forwarding: Option<Forwarding>,
    /// Counts tokens, so that a 401 can be matched with the one that earned it.
    token_number: u32,
    awaits_token: bool,
    /// After this, a request asks for a new token first.
    renew_at: Option<Time>,
}

impl Credentials {
    pub(super) fn new(extra: &[(String, String)]) -> Result<Self, Error> {
        let mut headers = HeaderMap::new();
        for (name, value) in extra {
            append(&mut headers, name, value)?;
        }
        headers
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static(USER_AGENT));
        // With no word on this, a server may choose any coding (RFC 9110, section 12.5.3).
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        Ok(Self {
            headers,
            cookies: BTreeMap::new(),
            forwarding: None,
            token_number: 0,
            awaits_token: false,
            renew_at: None,
        })
    }

    pub(super) fn set_header(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        let mut headers = self.headers.clone();
        headers.remove(checked_name(name)?);
        if let Some(value) = value {
            append(&mut headers, name, value)?;
        }
        self.headers = headers;
        Ok(())
    }

    pub(super) fn is_forwarded(&self) -> bool {
        self.forwarding.is_some()
    }

    pub(super) fn set_forwarding(&mut self, forwarding: Option<Forwarding>) {
        self.forwarding = forwarding;
    }

    pub(super) fn token_number(&self) -> u32 {
        self.token_number
    }

    pub(super) fn awaits_token(&self) -> bool {
        self.awaits_token
    }

    pub(super) fn is_due_for_renewal(&self, now: Time) -> bool {
        self.renew_at.is_some_and(|renew_at| renew_at < now)
    }

    pub(super) fn await_token(&mut self) {
        self.awaits_token = true;
    }

    /// Takes the provider's answer. After a failure, a renewal that was due stays due.
    pub(super) fn set_token(
        &mut self,
        token: Result<Option<Token>, TokenError>,
        now: Time,
    ) -> Result<(), TokenError> {
        self.awaits_token = false;
        self.token_number = self.token_number.wrapping_add(1);
        let token = token?;
        if let Some(token) = &token {
            let value = HeaderValue::try_from(token.authorization())
                .map_err(|_| TokenError::new("it has characters that a header cannot hold"))?;
            self.headers.insert(header::AUTHORIZATION, value);
        }
        let lifetime = token.as_ref().and_then(Token::lifetime);
        self.renew_at = lifetime.map(|lifetime| now + lifetime);
        Ok(())
    }

    pub(super) fn headers(&self) -> HeaderMap {
        // There is room for the headers that each request adds.
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 10);
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        if let Some(proxy) = &self.forwarding
            && let Some(Ok(value)) = proxy.authorization.as_ref().map(HeaderValue::try_from)
        {
            headers.insert(header::PROXY_AUTHORIZATION, value);
        }
        if !self.cookies.is_empty() {
            let own = fields::text(&self.headers, header::COOKIE);
            let mut pairs = Vec::from_iter(own.map(String::from));
            pairs.extend(
                self.cookies
                    .iter()
                    .map(|(name, value)| format!("{name}={value}")),
            );
            if let Ok(all) = pairs.join("; ").try_into() {
                headers.insert(header::COOKIE, all);
            }
        }
        headers
    }

    pub(super) fn cookies(&self) -> &BTreeMap<String, String> {
        &self.cookies
    }

    pub(super) fn set_cookies(&mut self, cookies: BTreeMap<String, String>) {
        self.cookies = cookies;
    }

    pub(super) fn keep_cookies(&mut self, response: &HeaderMap, now: Time) {
        for line in response.get_all(header::SET_COOKIE) {
            let line = match line.to_str() {
                Ok(line) if line.len() <= MAX_COOKIE_BYTES => line,
                _ => continue,
            };
            let (pair, attributes) = line.split_once(';').unwrap_or((line, ""));
            let (name, value) = pair.split_once('=').unwrap_or_default();
            let name = name.trim();
            if name.is_empty() || has_expired(attributes, response, now) {
                self.cookies.remove(name);
            } else if self.cookies.len() < MAX_COOKIES || self.cookies.contains_key(name) {
                self.cookies.insert(name.into(), value.trim().into());
            }
        }
    }
}

/// Whether a cookie with these `attributes` is one that the server removes.
fn has_expired(attributes: &str, response: &HeaderMap, now: Time) -> bool {
    let attribute = |wanted: &str| {
        let mut pairs = attributes
            .split(';')
            .filter_map(|pair| pair.split_once('='));
        let (_, value) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?;
        Some(value.trim())
    };
    if let Some(Ok(seconds)) = attribute("max-age").map(str::parse::<i64>) {
        return seconds <= 0;
    }
    let Some(date) = attribute("expires") else {
        return false;
    };
    match fields::wait_until(&date.replace('-', " "), response, now) {
        Some(wait) => wait.is_zero(),
        // Cookies' dates come in many shapes, and most that mean removal name the epoch.
        None => date.contains("1970"),
    }
}

fn append(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), Error> {
    let value =
        HeaderValue::try_from(value.trim()).map_err(|_| invalid(name, "has an invalid value"))?;
    let appended = headers.try_append(checked_name(name)?, value);
    appended
        .map(drop)
        .map_err(|_| invalid(name, "is one too many"))
}

fn checked_name(name: &str) -> Result<HeaderName, Error> {
    match HeaderName::try_from(name) {
        Ok(parsed) if RESERVED.contains(&parsed.as_str()) => {
            Err(invalid(name, "is the client's to set"))
        }
        Ok(parsed) => Ok(parsed),
        Err(_) => Err(invalid(name, "has an invalid name")),
    }
}

fn invalid(name: &str, fault: &str) -> Error {
    Error::Invalid(format!("the header {} {fault}", Excerpt(name)))
}
