//! A bearer token, and the failure to get one.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Why the client asks for a token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenRequest {
    /// The refusal's `WWW-Authenticate` header, if there is one.
    pub challenge: Option<String>,
    /// How often the request that needs the token has been refused. It is zero before the first request,
    /// and after [`Token::renew_after`].
    pub refusals: u32,
}

impl TokenRequest {
    /// For a request that has now been refused `refusals` times.
    pub fn after_refusal(challenge: Option<String>, refusals: u32) -> Self {
        Self {
            challenge,
            refusals,
        }
    }
}

/// A bearer token.
#[derive(Clone)]
pub struct Token {
    secret: String,
    lifetime: Option<Duration>,
}

impl Token {
    /// A token that is used until the server refuses it.
    pub fn new(secret: impl Into<String>) -> Self {
        Self {
            secret: secret.into(),
            lifetime: None,
        }
    }

    /// Has the client ask for another before the first request that comes `lifetime` from now, or later.
    #[must_use]
    pub fn renew_after(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }

    /// The value of the `Authorization` header.
    pub fn authorization(&self) -> String {
        format!("Bearer {}", self.secret.trim())
    }

    pub(super) fn lifetime(&self) -> Option<Duration> {
        self.lifetime
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

/// The error with which a token provider failed, such as a denied login.
#[derive(Clone, Debug)]
pub struct TokenError(Arc<dyn Error + Send + Sync>);

impl TokenError {
    /// Wraps any error, or a message.
    pub fn new(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(error.into().into())
    }

    /// The provider's own error, if it has this type.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }
}

impl fmt::Display for TokenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for TokenError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}

/// Two are equal if they say the same.
impl PartialEq for TokenError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Eq for TokenError {}
