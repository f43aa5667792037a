//! The client's settings.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use url::{Position, Url};

use crate::{Error, Scopes, Secret};

/// The client's settings. Start from the default, and assign what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The name under which the client registers itself, which the user sees when asked for consent.
    pub client_name: String,
    /// A client that was registered by hand. It comes before the other ways to get a client ID.
    pub credentials: Option<Credentials>,
    /// The HTTPS URL of a client ID metadata document, for authorization servers that take those.
    pub client_metadata_url: Option<String>,
    /// Act for the client itself, with the client credentials grant, and not for a user. It needs
    /// `credentials` with a secret or a key.
    pub use_client_credentials: bool,
    /// The only authorization server to use. Without it, `credentials` are bound to the first one that
    /// gives a token for them.
    pub issuer: Option<String>,
    /// Scopes to ask for, in place of all those in the server's metadata. A challenge adds to them.
    pub scopes: Option<Scopes>,
    /// Whether to send the `resource` parameter, which some providers refuse. On by default.
    pub send_resource: bool,
    /// Whether a refusal may start a login in the browser. On by default.
    pub may_log_in: bool,
    /// How long the user has for a login: 5 minutes.
    pub login_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            client_name: "mcp-session".to_owned(),
            credentials: None,
            client_metadata_url: None,
            use_client_credentials: false,
            issuer: None,
            scopes: None,
            send_resource: true,
            may_log_in: true,
            login_timeout: Duration::from_secs(300),
        }
    }
}

impl Config {
    /// The name of the store's entry for `server`, fit for a file. A client that acts for itself has an
    /// entry apart from the user's.
    pub fn store_key(&self, server: &Url) -> String {
        let mut hash = Sha256::new_with_prefix(&server[..Position::AfterQuery]);
        if self.use_client_credentials
            && let Some(credentials) = &self.credentials
        {
            hash.update(" ");
            hash.update(&credentials.client_id);
        }
        let hash = hash.finalize();
        let digits: String = hash[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let host = server.host_str().unwrap_or_default().chars().take(64);
        let host: String = host
            .map(|letter| {
                if letter.is_ascii_alphanumeric() {
                    letter
                } else {
                    '-'
                }
            })
            .collect();
        format!("{host}-{digits}")
    }
}

/// A client that was registered by hand.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Credentials {
    /// Its ID.
    pub client_id: String,
    /// Its secret, if it has one.
    pub secret: Option<Secret>,
    /// Or the key with which it signs assertions (`private_key_jwt`).
    pub key: Option<Arc<dyn Signer>>,
}

impl Credentials {
    /// A public client.
    pub fn new(client_id: impl Into<String>) -> Self {
        Self {
            client_id: client_id.into(),
            secret: None,
            key: None,
        }
    }

    /// Adds a secret.
    #[must_use]
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.secret = Some(Secret::new(secret));
        self
    }

    /// Adds a private key.
    #[must_use]
    pub fn key(mut self, key: impl Signer) -> Self {
        self.key = Some(Arc::new(key));
        self
    }
}

/// Signs client assertions (RFC 7523). With the feature `jwt`, a `PrivateKey` is one.
pub trait Signer: std::fmt::Debug + Send + Sync + 'static {
    /// A signed JWT with these claims.
    fn sign(&self, claims: &Value) -> Result<String, Error>;
}
