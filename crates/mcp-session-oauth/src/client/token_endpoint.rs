//! Requests to the token and revocation endpoints, and their responses.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use mcp_session_core::Excerpt;
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::grant::Terms;
use super::registration::Authentication;
use super::{Config, derive};
use crate::fetch::is_temporary;
use crate::{Error, ErrorResponse, Fetch, Network, Secret, Seed, Time};

const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
const ASSERTION_SECONDS: u64 = 300;
/// Slack calls its bearer tokens `bot` and `user`.
const BEARER_TYPES: [&str; 3] = ["bearer", "bot", "user"];
const RESPONSE: &str = "token response";

/// What the client shows in exchange for tokens.
#[derive(Debug)]
pub(super) enum TokenRequest {
    AuthorizationCode { code: Secret, verifier: Secret },
    RefreshToken(Secret),
    ClientCredentials,
}

/// A successful token response.
pub(super) struct Issued {
    pub(super) access_token: Secret,
    pub(super) refresh_token: Option<Secret>,
    pub(super) lifetime: Option<Duration>,
}

/// The issuer's endpoints, for the client and on the terms of one grant.
pub(super) struct TokenEndpoint<'a> {
    pub(super) terms: &'a Terms,
    pub(super) config: &'a Config,
    pub(super) network: Network,
    pub(super) seed: &'a Seed,
    pub(super) now: Time,
}

impl TokenEndpoint<'_> {
    pub(super) fn request(&self, request: &TokenRequest) -> Result<Fetch, Error> {
        let scope = self.terms.scopes.to_string();
        let redirect_uri = self.terms.redirect_uri.as_deref().unwrap_or_default();
        let mut form = match request {
            TokenRequest::AuthorizationCode { code, verifier } => vec![
                ("grant_type", "authorization_code"),
                ("code", code.expose()),
                ("code_verifier", verifier.expose()),
                ("redirect_uri", redirect_uri),
            ],
            TokenRequest::RefreshToken(token) => vec![
                ("grant_type", "refresh_token"),
                ("refresh_token", token.expose()),
            ],
            TokenRequest::ClientCredentials if scope.is_empty() => {
                vec![("grant_type", "client_credentials")]
            }
            TokenRequest::ClientCredentials => {
                vec![("grant_type", "client_credentials"), ("scope", &scope)]
            }
        };
        if let Some(resource) = &self.terms.resource {
            form.push(("resource", resource));
        }
        self.post(&self.terms.token_endpoint, &form)
    }

    /// Revokes `token` (RFC 7009), if the issuer has an endpoint for that.
    pub(super) fn revoke(&self, token: &Secret) -> Option<Fetch> {
        let url = self.terms.revocation_endpoint.as_ref()?;
        self.post(url, &[("token", token.expose())]).ok()
    }

    /// Posts `form` with the client's authentication.
    fn post(&self, url: &Url, form: &[(&str, &str)]) -> Result<Fetch, Error> {
        let client = &self.terms.client;
        let mut body = form_urlencoded::Serializer::new(String::new());
        body.extend_pairs(form);
        let mut header = None;
        match &client.authentication {
            Authentication::None => {
                body.append_pair("client_id", &client.id);
            }
            Authentication::ClientSecretBasic(saved) => {
                header = Some(basic(&client.id, self.current_secret(saved)));
            }
            Authentication::ClientSecretPost(saved) => {
                body.append_pair("client_id", &client.id);
                body.append_pair("client_secret", self.current_secret(saved));
            }
            Authentication::PrivateKeyJwt => {
                body.append_pair("client_id", &client.id);
                body.append_pair("client_assertion_type", ASSERTION_TYPE);
                body.append_pair("client_assertion", &self.assertion(form)?);
            }
        }
        let content_type = "application/x-www-form-urlencoded";
        let fetch = Fetch::post(url, self.network, content_type, body.finish())?;
        Ok(match header {
            Some(header) => fetch.with_header(AUTHORIZATION, header),
            None => fetch,
        })
    }

    /// The secret in the settings comes first, since it may have been rotated after the login.
    fn current_secret<'a>(&'a self, saved: &'a Secret) -> &'a str {
        let credentials = self.config.credentials.as_ref();
        let configured = credentials
            .filter(|credentials| credentials.client_id == self.terms.client.id)
            .and_then(|credentials| credentials.secret.as_ref());
        configured.unwrap_or(saved).expose()
    }

    fn assertion(&self, form: &[(&str, &str)]) -> Result<String, Error> {
        let credentials = self.config.credentials.as_ref();
        let Some(key) = credentials.and_then(|credentials| credentials.key.as_ref()) else {
            let fault = "the saved login was made with a private key; give that key, or log out";
            return Err(Error::Invalid(fault.to_owned()));
        };
        let issued_at = (self.now - Time::EPOCH).as_secs();
        key.sign(&json!({
            "iss": self.terms.client.id,
            "sub": self.terms.client.id,
            "aud": self.terms.issuer,
            "iat": issued_at,
            "exp": issued_at + ASSERTION_SECONDS,
            // A flow can make a refresh and then a login, and an issuer takes each ID once.
            "jti": derive(self.seed, &format!("assertion {form:?}")),
        }))
    }

    pub(super) fn read_response(
        &self,
        request: &TokenRequest,
        response: &http::Response<Vec<u8>>,
    ) -> Result<Issued, Error> {
        let status = response.status();
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let text = |name: &str| body[name].as_str().filter(|text| !text.is_empty());
        // A refusal costs the refresh token. These codes only say to try later, whatever their status.
        if let Some(code @ ("temporarily_unavailable" | "server_error")) = text("error") {
            return Err(Error::unavailable(&self.terms.token_endpoint, code));
        }
        // Some issuers send their errors with 200, and some send 400 or 401 in a form of their own. Any
        // other status with no OAuth error may be a firewall's.
        let is_refusal = text("error").is_some() || matches!(status.as_u16(), 400 | 401);
        if is_refusal && !is_temporary(status) {
            let refusal = ErrorResponse::of(status, &body).without(&self.secrets(request));
            return Err(Error::GrantRefused(refusal));
        }
        if !status.is_success() {
            return Err(Error::unavailable(&self.terms.token_endpoint, status));
        }
        let access_token = text("access_token")
            .filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(|| Error::malformed(RESPONSE, "it has no valid `access_token`"))?;
        // RFC 6749, section 7.1: a token of an unknown type must not be used. Some issuers name no type.
        if let Some(kind) = text("token_type")
            && !BEARER_TYPES
                .iter()
                .any(|name| kind.eq_ignore_ascii_case(name))
        {
            let fault = format!(
                "its `token_type` is {}, and only bearer tokens are supported",
                Excerpt(kind)
            );
            return Err(Error::malformed(RESPONSE, fault));
        }
        // Some issuers send the number as text, and some send zero for "never".
        let seconds = body["expires_in"].as_f64();
        let seconds = seconds.or_else(|| text("expires_in")?.parse().ok());
        let lifetime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Ok(Issued {
            access_token: Secret::new(access_token),
            refresh_token: text("refresh_token").map(Secret::new),
            lifetime: lifetime.filter(|lifetime| !lifetime.is_zero()),
        })
    }

    fn secrets<'a>(&'a self, request: &'a TokenRequest) -> Vec<&'a str> {
        let mut secrets = match request {
            TokenRequest::AuthorizationCode { code, verifier } => {
                vec![code.expose(), verifier.expose()]
            }
            TokenRequest::RefreshToken(token) => vec![token.expose()],
            TokenRequest::ClientCredentials => Vec::new(),
        };
        if let Authentication::ClientSecretBasic(saved) | Authentication::ClientSecretPost(saved) =
            &self.terms.client.authentication
        {
            secrets.push(self.current_secret(saved));
        }
        secrets
    }
}

/// RFC 6749, section 2.3.1: both parts are form-encoded first.
fn basic(id: &str, secret: &str) -> HeaderValue {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let pair = STANDARD.encode(format!("{}:{}", encode(id), encode(secret)));
    let mut header = HeaderValue::try_from(format!("Basic {pair}")).expect("base64 is ASCII");
    header.set_sensitive(true);
    header
}
