//! The resource server's settings.

use crate::Scopes;

/// The resource server's settings. Start from [`Self::new`], and assign what differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The server's URL as its clients write it, such as `https://notes.example/mcp`. Tokens must have
    /// it as their audience.
    pub resource: String,
    /// The authorization server, as its tokens name it in `iss`.
    pub issuer: String,
    /// Further audiences that mean this server, for issuers that put an ID there instead of the URL.
    pub audiences: Vec<String>,
    /// The scopes that every request needs. Challenges and the metadata name them.
    pub scopes: Scopes,
    /// Pairs of a tool's name and the scopes that a call of it needs besides.
    pub tool_scopes: Vec<(String, Scopes)>,
    /// Pairs of a broad scope and the narrower ones that it includes.
    pub implied_scopes: Vec<(String, Scopes)>,
    /// Where the issuer's keys are. By default its metadata says.
    pub jwks_uri: Option<String>,
    /// Or the key set itself, as JSON. Then nothing is fetched.
    pub jwks: Option<String>,
}

impl Config {
    /// Accepts any token that `issuer` has issued for `resource`.
    pub fn new(resource: impl Into<String>, issuer: impl Into<String>) -> Self {
        Self {
            resource: resource.into(),
            issuer: issuer.into(),
            audiences: Vec::new(),
            scopes: Scopes::default(),
            tool_scopes: Vec::new(),
            implied_scopes: Vec::new(),
            jwks_uri: None,
            jwks: None,
        }
    }
}
