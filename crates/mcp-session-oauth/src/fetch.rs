//! The HTTP requests that the machines ask their host to make.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, Method};
use url::Url;

use crate::error::shown;
use crate::{Error, Network};

/// The response to a [`Fetch`], whatever its status, or why there is none.
pub type Fetched = Result<http::Response<Vec<u8>>, Error>;

/// One HTTP request for the host to make. The host follows no redirect, and connects only to an address
/// that [`Self::may_reach`] allows.
#[derive(Clone)]
pub struct Fetch {
    url: Url,
    network: Network,
    request: Box<http::Request<Vec<u8>>>,
}

impl Fetch {
    /// How long the host should allow for the whole exchange.
    pub const TIMEOUT: Duration = Duration::from_secs(30);
    /// The longest body that the host should accept.
    pub const MAX_BODY_BYTES: usize = 1 << 20;

    /// Every request starts here, so none escapes the check of its URL.
    pub(crate) fn get(url: &Url, network: Network) -> Result<Self, Error> {
        network.check_url(url)?;
        let request = http::Request::get(&url[..url::Position::AfterQuery])
            .header(ACCEPT, "application/json")
            .body(Vec::new())
            .map_err(|_| Error::InsecureUrl { url: shown(url) })?;
        Ok(Self {
            url: url.clone(),
            network,
            request: Box::new(request),
        })
    }

    pub(crate) fn post(
        url: &Url,
        network: Network,
        content_type: &'static str,
        body: String,
    ) -> Result<Self, Error> {
        let mut fetch = Self::get(url, network)?;
        *fetch.request.method_mut() = Method::POST;
        *fetch.request.body_mut() = body.into_bytes();
        Ok(fetch.with_header(CONTENT_TYPE, HeaderValue::from_static(content_type)))
    }

    pub(crate) fn with_header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.request.headers_mut().insert(name, value);
        self
    }

    /// Where the request goes.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// The request. Its headers and its body can hold secrets.
    pub fn request(&self) -> &http::Request<Vec<u8>> {
        &self.request
    }

    /// Whether the host may connect to `address`, to which the URL's name has resolved.
    pub fn may_reach(&self, address: IpAddr) -> bool {
        self.network.may_reach(address)
    }

    /// The error for a name that resolved to no address that may be reached.
    pub fn private_address(&self) -> Error {
        Error::PrivateAddress {
            url: shown(&self.url),
        }
    }

    /// The error for a request that got no response.
    pub fn failed(&self, cause: impl fmt::Display) -> Error {
        Error::unavailable(&self.url, cause)
    }
}

impl fmt::Debug for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fetch({} {})", self.request.method(), shown(&self.url))
    }
}

/// Whether a status says "not now" rather than "no".
pub(crate) fn is_temporary(status: http::StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500..)
}
