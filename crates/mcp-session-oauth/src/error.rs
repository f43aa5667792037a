//! Why there is no token.

use std::fmt;

use mcp_session_core::Excerpt;
use serde_json::Value;
use url::Url;

use crate::Scopes;

/// Why discovery, a login or a refresh failed. No message holds a token or a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what the fields are")]
pub enum Error {
    /// A URL is neither HTTPS nor loopback HTTP.
    #[error("OAuth needs an https URL, or http on loopback, and {url} is neither")]
    InsecureUrl { url: String },
    /// A server's metadata leads to a more private network than its own.
    #[error(
        "the server's metadata leads to {url}, which is on a more private network than the server; \
         if you trust the server, allow private addresses"
    )]
    PrivateAddress { url: String },
    /// A request got no response, or one that says to try later.
    #[error("{url} is unavailable ({cause}); try again later")]
    Unavailable { url: String, cause: String },
    /// The server shows no sign of OAuth.
    #[error(
        "the server has no OAuth metadata to log in with; if it answers 401 because it takes an \
         API key or a fixed token, send that in a header"
    )]
    NoOAuth,
    /// A document is at none of the URLs where it belongs.
    #[error("found no {document} at {tried}; the server's operator must publish it")]
    NotFound {
        document: &'static str,
        tried: String,
    },
    /// A document or a response breaks its specification.
    #[error("the {document} is unusable: {fault}")]
    Malformed {
        document: &'static str,
        fault: String,
    },
    /// The metadata is about another resource, whose tokens this server must not get.
    #[error(
        "the server's metadata is for the resource {}, which does not include {server}; connect to \
         that URL, or have the operator correct `resource`",
        Excerpt(.resource)
    )]
    ResourceMismatch { resource: String, server: String },
    /// Metadata or an authorization response comes from another issuer than the one that was asked.
    #[error(
        "expected the issuer {}, but the {document} names {}; the two must be identical, so either \
         the authorization server is set up wrongly or another is posing as it",
        Excerpt(.expected),
        Excerpt(.found)
    )]
    IssuerMismatch {
        document: &'static str,
        expected: String,
        found: String,
    },
    /// The client's credentials belong to an authorization server that the server does not name.
    #[error(
        "the client is registered with {}, but the server now uses {}; if that is right, log out and \
         give a client ID from the new issuer",
        Excerpt(.registered),
        Excerpt(.current)
    )]
    IssuerChanged { registered: String, current: String },
    /// The authorization server does not advertise PKCE.
    #[error(
        "a login would be unsafe, since the authorization server does not list S256 in \
         `code_challenge_methods_supported`; its operator must turn PKCE on"
    )]
    NoPkce,
    /// There is no way to get a client ID.
    #[error(
        "the authorization server {} has no dynamic registration; register a client there, and give \
         its client ID",
        Excerpt(.issuer)
    )]
    NoRegistration { issuer: String },
    /// Dynamic registration was turned down.
    #[error(
        "the authorization server refused to register this client ({0}); register one there by hand, \
         and give its client ID"
    )]
    RegistrationRefused(ErrorResponse),
    /// Only a login would help, and logins are turned off.
    #[error("the server needs a login, and this client may not start one; log in first")]
    LoginRequired,
    /// The user or the authorization server said no.
    #[error("the login was denied ({0}); log in again and allow access")]
    Denied(ErrorResponse),
    /// The browser did not come back in time.
    #[error("the login was not completed in time; log in again and finish it in the browser")]
    TimedOut,
    /// The login could not be shown to the user, or its result could not be received.
    #[error("cannot run the login: {0}")]
    Browser(String),
    /// This client waited for the login of another thread or process, which failed.
    #[error("another client was logging in to this server, and failed: {0}")]
    OtherLoginFailed(String),
    /// The token endpoint said no.
    #[error(
        "the authorization server gave no token ({0}); check the client's ID, secret and scopes, or \
         leave out `resource` if it refuses that"
    )]
    GrantRefused(ErrorResponse),
    /// The server does not accept a token that was issued a moment ago.
    #[error(
        "the server refused a token fresh from its own authorization server ({0}); its operator \
         should check the issuer and audience that it expects"
    )]
    TokenRefused(ErrorResponse),
    /// The scopes were asked for, and the token still does not do.
    #[error(
        "the request needs the scope '{0}', and the last login did not get enough; have it granted \
         to this account, and log in again"
    )]
    InsufficientScope(Scopes),
    /// Tokens could not be read, written or locked.
    #[error("cannot use the token store: {0}")]
    Store(String),
    /// The application passed something unusable.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn unavailable(url: &Url, cause: impl fmt::Display) -> Self {
        Self::Unavailable {
            url: shown(url),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn malformed(document: &'static str, fault: impl fmt::Display) -> Self {
        Self::Malformed {
            document,
            fault: fault.to_string().chars().take(300).collect(),
        }
    }
}

/// An error in OAuth's own form (RFC 6749, section 5.2).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorResponse {
    /// Such as `access_denied` or `invalid_client`. If the peer gave none, its HTTP status.
    pub code: String,
    /// The peer's words for a person.
    pub description: Option<String>,
}

impl ErrorResponse {
    pub(crate) fn of(status: http::StatusCode, body: &Value) -> Self {
        let text = |name: &str| body[name].as_str().map(str::to_owned);
        Self {
            code: text("error").unwrap_or_else(|| format!("HTTP {}", status.as_u16())),
            description: text("error_description"),
        }
    }

    /// Some servers quote the credential that they refuse, and errors end up in logs.
    pub(crate) fn without(mut self, secrets: &[&str]) -> Self {
        for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
            self.description = self.description.map(|text| text.replace(secret, "…"));
        }
        self
    }
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Excerpt(&self.code))?;
        if let Some(description) = &self.description {
            let start: String = description.chars().take(300).collect();
            write!(f, ": {}", start.escape_debug())?;
        }
        Ok(())
    }
}

/// A URL for an error message, without the parts that can hold a key.
pub(crate) fn shown(url: &Url) -> String {
    if !matches!(url.scheme(), "http" | "https") {
        return format!("a URL with the scheme {}", Excerpt(url.scheme()));
    }
    let path: String = url.path().chars().take(200).collect();
    url.origin().ascii_serialization() + &path
}
