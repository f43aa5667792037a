//! The protected resource: its metadata, its challenges, and the callers that it admits.

use mcp_session_core::server::{Caller, ParsedRequest, Refusal, RequestHead, Response};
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

    /// The host in the resource's URL, which the server has to allow in `Host`.
    pub fn host(&self) -> &str {
        self.metadata_urls[0].host_str().unwrap_or_default()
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

    /// The response that turns a request down for its token.
    pub fn refuse(&self, rejection: &Rejection) -> Response {
        let (status, error) = status_and_code(rejection);
        let mut body = json!({"error_description": rejection.to_string()});
        if let Some(error) = error {
            body["error"] = error.into();
        }
        let response = Response::new(status).body("application/json", body.to_string());
        match rejection {
            Rejection::Unavailable => response.header("retry-after", "5"),
            _ => response.header("www-authenticate", self.challenge(rejection)),
        }
    }

    /// RFC 6750, section 3. No value needs escaping: URLs are percent-encoded, and neither scopes nor our
    /// messages have quotes.
    fn challenge(&self, rejection: &Rejection) -> String {
        let mut challenge = format!("Bearer resource_metadata=\"{}\"", self.metadata_urls[0]);
        // The scopes that every request needs are always named, for clients that would otherwise drop them
        // when they step up.
        let mut scopes = self.config.scopes.clone();
        if let Rejection::InsufficientScope(needed) = rejection {
            scopes.add(needed);
        }
        if !scopes.is_empty() {
            challenge += &format!(", scope=\"{scopes}\"");
        }
        if let (_, Some(error)) = status_and_code(rejection) {
            challenge += &format!(", error=\"{error}\", error_description=\"{rejection}\"");
        }
        challenge
    }

    /// Refuses a call of a tool whose [scopes](Config::tool_scopes) the caller lacks.
    pub fn check(&self, request: &ParsedRequest<'_>) -> Result<(), Refusal> {
        if request.method() != "tools/call" {
            return Ok(());
        }
        let called = request.name().unwrap_or_default();
        let mut needed = Scopes::default();
        for (tool, scopes) in &self.config.tool_scopes {
            if *tool == called {
                needed.add(scopes);
            }
        }
        self.require(request, &needed)
    }

    /// Refuses `request` with 403 `insufficient_scope` unless its token has all of `scopes`. A client then
    /// logs in again for them.
    pub fn require(&self, request: &ParsedRequest<'_>, scopes: &Scopes) -> Result<(), Refusal> {
        let claims = request.extension::<Claims>();
        if scopes.is_empty() || claims.is_some_and(|claims| claims.scopes().covers(scopes)) {
            return Ok(());
        }
        let rejection = Rejection::InsufficientScope(scopes.clone());
        let refusal = Refusal::forbidden(rejection.to_string());
        Err(refusal.with_header("www-authenticate", self.challenge(&rejection)))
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

fn status_and_code(rejection: &Rejection) -> (u16, Option<&'static str>) {
    match rejection {
        // RFC 6750, section 3.1: a client that has sent no token has made no error.
        Rejection::NoToken => (401, None),
        Rejection::Unavailable => (503, Some("temporarily_unavailable")),
        Rejection::InsufficientScope(_) => (403, Some("insufficient_scope")),
        _ => (401, Some("invalid_token")),
    }
}

/// The operator wrote these URLs, so they may be on any network.
pub(super) fn setting_url(name: &str, text: &str) -> Result<Url, Error> {
    let url = Url::parse(text)
        .map_err(|fault| Error::Invalid(format!("the {name} is not a URL: {fault}")))?;
    Network::Loopback.check_url(&url)?;
    if url.fragment().is_some() {
        return Err(Error::Invalid(format!("the {name} must have no fragment")));
    }
    Ok(url)
}
