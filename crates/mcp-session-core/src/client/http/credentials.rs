//! The headers that go with every request: the application's, the token and the origin's cookies.

use std::collections::BTreeMap;

use ureq_proto::http::{HeaderMap, HeaderName, HeaderValue, header};

use super::fields;
use crate::client::{Error, Forwarding, Token, TokenError};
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
    pub(super) cookies: BTreeMap<String, String>,
    /// Counts tokens, so that a 401 can be matched with the one that earned it.
    pub(super) token_number: u32,
    pub(super) awaits_token: bool,
    /// From when on a request asks for a new token first.
    pub(super) renew_at: Option<Time>,
    pub(super) forwarding: Option<Forwarding>,
}

impl Credentials {
    pub(super) fn new(extra: &[(String, String)]) -> Result<Self, Error> {
        let mut headers = HeaderMap::new();
        for (name, value) in extra {
            let invalid = |fault| Error::Invalid(format!("the header {} {fault}", Excerpt(name)));
            let name = HeaderName::try_from(name).map_err(|_| invalid("has an invalid name"))?;
            if RESERVED.contains(&name.as_str()) {
                return Err(invalid("is the client's to set"));
            }
            let value =
                HeaderValue::try_from(value.trim()).map_err(|_| invalid("has an invalid value"))?;
            headers
                .try_append(name, value)
                .map_err(|_| invalid("is one too many"))?;
        }
        headers
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static(crate::client::USER_AGENT));
        // With no word on this, a server may choose any coding (RFC 9110, section 12.5.3).
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        Ok(Self {
            headers,
            cookies: BTreeMap::new(),
            token_number: 0,
            awaits_token: false,
            renew_at: None,
            forwarding: None,
        })
    }

    pub(super) fn set_token(&mut self, token: Option<Token>, now: Time) -> Result<(), TokenError> {
        let Some(token) = token else {
            self.renew_at = None;
            return Ok(());
        };
        let value = HeaderValue::try_from(token.authorization())
            .map_err(|_| TokenError::new("it has characters that a header cannot hold"))?;
        self.headers.insert(header::AUTHORIZATION, value);
        self.renew_at = token.lifetime().map(|lifetime| now + lifetime);
        Ok(())
    }

    pub(super) fn headers(&self) -> HeaderMap {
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
            let own = self
                .headers
                .get(header::COOKIE)
                .and_then(|own| own.to_str().ok())
                .map(str::to_owned);
            let pairs = own.into_iter().chain(
                self.cookies
                    .iter()
                    .map(|(name, value)| format!("{name}={value}")),
            );
            if let Ok(all) = pairs.collect::<Vec<_>>().join("; ").try_into() {
                headers.insert(header::COOKIE, all);
            }
        }
        headers
    }

    pub(super) fn keep_cookies(&mut self, response: &HeaderMap, now: Time) {
        let lines = response
            .get_all(header::SET_COOKIE)
            .into_iter()
            .filter(|line| line.len() <= MAX_COOKIE_BYTES);
        for line in lines.filter_map(|line| line.to_str().ok()) {
            let mut pairs = line
                .split(';')
                .map(|pair| pair.split_once('=').unwrap_or_default());
            let Some((name, value)) = pairs
                .next()
                .map(|(name, value)| (name.trim(), value.trim()))
            else {
                continue;
            };
            let attribute = |wanted: &str| {
                pairs
                    .clone()
                    .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
                    .map(|it| it.1.trim())
            };
            // Cookies' dates come in many shapes, and most that mean removal name the epoch.
            let is_past = |date: &str| {
                let wait = fields::wait_until(&date.replace('-', " "), response, now);
                wait.map_or(date.contains("1970"), |wait| wait.is_zero())
            };
            let removed = match attribute("max-age").and_then(|seconds| seconds.parse::<i64>().ok())
            {
                Some(seconds) => seconds <= 0,
                None => attribute("expires").is_some_and(is_past),
            };
            if removed || name.is_empty() {
                self.cookies.remove(name);
            } else if self.cookies.len() < MAX_COOKIES || self.cookies.contains_key(name) {
                self.cookies.insert(name.into(), value.into());
            }
        }
    }
}
