//! The protected resource: its metadata, its challenges, and the callers that it admits.

use mcp_session_core::server::{Caller, RequestHead, Response};
use serde_json::{Map, Value, json};
use url::Url;

use super::{Claims, Config, Rejection};
use crate::discovery::resource_metadata_urls;
use crate::{Error, Network, Scopes, Time};

/// A server that takes tokens from one issuer.
#[derive(Debug)]
pub struct Resource {
    config: Config,
    /// The URL with the resource's path, which challenges name, and then the one without.
    metadata_urls: Vec<Url>,
}

impl Resource {
    /// Fails unless the resource and the issuer are HTTPS URLs, or HTTP on loopback.
    pub fn new(config: Config) -> Result<Self, Error> {
        let resource = setting_url("resource", &config.resource)?;
        setting_url("issuer", &config.issuer)?;
        Ok(Self {
            config,
            metadata_urls: resource_metadata_urls(&resource),
        })
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The response, if `head` asks for the protected resource metadata (RFC 9728).
    pub fn metadata(&self, head: &RequestHead) -> Option<Response> {
        if !self
            .metadata_urls
            .iter()
            .any(|url| url.path() == head.path())
        {
            return None;
        }
        let response = match head.method() {
            "GET" | "HEAD" => {
                Response::new(200).body("application/json", self.document().to_string())
            }
            "OPTIONS" => Response::new(204).header("access-control-allow-headers", "*"),
            _ => Response::new(405).header("allow", "GET, HEAD, OPTIONS"),
        };
        // The document is public, and clients in browsers need it.
        Some(response.header("access-control-allow-origin", "*"))
    }

    fn document(&self) -> Value {
        let mut document = json!({
            "resource": self.config.resource,
            "authorization_servers": [self.config.issuer],
            "bearer_methods_supported": ["header"],
        });
        if !self.config.scopes.is_empty() {
            document["scopes_supported"] = json!(self.config.scopes);
        }
        document
    }

    /// The response that turns a request down, with the challenge of RFC 6750, section 3.
    pub fn refuse(&self, rejection: &Rejection) -> Response {
        let (status, error, scopes) = match rejection {
            Rejection::Unavailable => {
                let response = error_response(503, "temporarily_unavailable", rejection);
                return response.header("retry-after", "5");
            }
            Rejection::InsufficientScope(scopes) => (403, "insufficient_scope", scopes),
            _ => (401, "invalid_token", &self.config.scopes),
        };
        // No value needs escaping: URLs are percent-encoded, and neither scopes nor our messages have quotes.
        let mut challenge = format!("Bearer resource_metadata=\"{}\"", self.metadata_urls[0]);
        if !scopes.is_empty() {
            challenge += &format!(", scope=\"{scopes}\"");
        }
        // A client that has sent no token has made no error.
        if *rejection != Rejection::NoToken {
            challenge += &format!(", error=\"{error}\", error_description=\"{rejection}\"");
        }
        error_response(status, error, rejection).header("www-authenticate", challenge)
    }

    /// Gives a 403 unless `claims` have all of `scopes`. Its challenge also names the scopes that every
    /// request needs, for clients that would otherwise drop them when they step up.
    pub fn require(&self, claims: Option<&Claims>, scopes: &Scopes) -> Result<(), Response> {
        if scopes.is_empty() || claims.is_some_and(|claims| claims.scopes().covers(scopes)) {
            return Ok(());
        }
        let mut needed = scopes.clone();
        needed.add(&self.config.scopes);
        Err(self.refuse(&Rejection::InsufficientScope(needed)))
    }

    /// The caller for an opaque token, given what introspection (RFC 7662) says of it. The response must be
    /// `active` and name this server in `aud`.
    pub fn admit_introspected(&self, response: Value, now: Time) -> Result<Caller, Rejection> {
        match response {
            Value::Object(claims) if claims.get("active") == Some(&Value::Bool(true)) => {
                self.admit(claims, now)
            }
            _ => Err(Rejection::Inactive),
        }
    }

    /// The caller for the claims of a token that is known to be genuine.
    pub(super) fn admit(&self, claims: Map<String, Value>, now: Time) -> Result<Caller, Rejection> {
        let claims = Claims::check(claims, &self.config, now)?;
        if !claims.scopes().covers(&self.config.scopes) {
            return Err(Rejection::InsufficientScope(self.config.scopes.clone()));
        }
        let mut caller = Caller::new(claims.subject());
        caller.expires_at = claims.expires_at();
        Ok(caller.with(claims))
    }
}

fn error_response(status: u16, error: &str, rejection: &Rejection) -> Response {
    let body = json!({"error": error, "error_description": rejection.to_string()});
    Response::new(status).body("application/json", body.to_string())
}

/// The operator wrote these URLs, so they may be on any network.
pub(super) fn setting_url(name: &str, text: &str) -> Result<Url, Error> {
    let url = Url::parse(text)
        .map_err(|fault| Error::Invalid(format!("the {name} is not a URL: {fault}")))?;
    Network::Loopback.check_url(&url)?;
    Ok(url)
}
