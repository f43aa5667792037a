//! The server's address, and the references that may be followed from it.
//!
//! URLs are read as browsers and the TypeScript SDK read them, by the WHATWG standard.

use std::fmt;
use std::net::IpAddr;

use ureq_proto::http::Uri;
use url::{Position, Url};

use crate::Excerpt;
use crate::client::Error;

/// Where every connection of a client goes. It displays as `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Whether the URL is `https` or `wss`.
    pub tls: bool,
    /// A name or an IP address, with no brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl Origin {
    /// Where an `http`, `https`, `ws` or `wss` URL leads.
    pub fn of(url: &str) -> Result<Self, Error> {
        Self::of_parsed(&Url::parse(url).map_err(unusable)?)
    }

    fn of_parsed(url: &Url) -> Result<Self, Error> {
        let is_known = matches!(url.scheme(), "http" | "https" | "ws" | "wss");
        match (url.host_str(), url.port_or_known_default()) {
            (Some(host), Some(port)) if is_known => Ok(Self {
                tls: matches!(url.scheme(), "https" | "wss"),
                host: host.trim_matches(['[', ']']).to_owned(),
                port,
            }),
            _ => Err(unusable(EXPECTED_FORM)),
        }
    }

    /// Whether the host is this machine by definition, with no need to resolve it.
    pub fn is_loopback(&self) -> bool {
        match self.host.parse::<IpAddr>() {
            // A connection to the unspecified address goes to this machine too.
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => self.host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// Says that requests go to a proxy that forwards them, so each has the whole URL in its first line.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Forwarding {
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
}

impl fmt::Debug for Forwarding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forwarding").finish_non_exhaustive()
    }
}

const EXPECTED_FORM: &str = "it must be http://HOST[:PORT]/… or https://HOST[:PORT]/…";

/// A URL can hold a key, so the error does not quote it.
fn unusable(fault: impl fmt::Display) -> Error {
    Error::Invalid(format!("the server's URL is unusable: {fault}"))
}

/// Reads the URL that the application gave.
pub(super) fn parse(url: &str) -> Result<(Origin, Uri), Error> {
    let url = match Url::parse(url) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            return Err(unusable(EXPECTED_FORM));
        }
        Err(fault) => return Err(unusable(fault)),
    };
    let uri = url[..Position::AfterQuery].parse().map_err(unusable)?;
    Ok((Origin::of_parsed(&url)?, uri))
}

/// Resolves a `Location` or an `endpoint`. Credentials go with every request, so another origin is refused.
pub(super) fn resolve(base: &Uri, reference: &str) -> Result<Uri, Error> {
    let refuse = |fault| {
        let target = Excerpt(without_query(reference));
        Error::BadReply(format!("it points to {target}, which {fault}"))
    };
    let base = Url::parse(&base.to_string()).map_err(unusable)?;
    let target = base.join(reference).map_err(|_| refuse("is not a URL"))?;
    if target.scheme() != base.scheme() || target.origin() != base.origin() {
        return Err(refuse("is on another origin"));
    }
    // The user name and password stay those of the base.
    let authority = &base[..Position::BeforePath];
    let path_and_query = &target[Position::BeforePath..Position::AfterQuery];
    format!("{authority}{path_and_query}")
        .parse()
        .map_err(|_| refuse("is not a URL"))
}

/// For errors to quote: a query can hold a key or a session ID.
pub(super) fn without_query(reference: &str) -> &str {
    reference.split('?').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_origin_is_the_one_that_a_browser_would_find() {
        for (url, origin) in [
            ("http://0:8080", "0.0.0.0:8080"),
            ("http://80:8080/", "0.0.0.80:8080"),
            (" HTTPS://Example.COM ", "example.com:443"),
            ("wss://user:word@[::1]:9?key=1", "[::1]:9"),
            ("http://bücher.test/", "xn--bcher-kva.test:80"),
        ] {
            assert_eq!(Origin::of(url).unwrap().to_string(), origin);
        }
    }
}
