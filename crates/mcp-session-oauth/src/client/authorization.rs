//! The part of a login that goes through the browser: the authorization request and its response.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::{Url, form_urlencoded};

use super::derive;
use super::grant::Terms;
use super::token_endpoint::TokenRequest;
use crate::discovery::{IssuerMetadata, endpoint};
use crate::{Error, ErrorResponse, Network, Secret, Seed, Time};

pub(super) const OFFLINE_ACCESS: &str = "offline_access";
const RESPONSE: &str = "authorization response";

/// A login for the user to complete.
#[derive(Clone, Debug)]
pub struct Authorization {
    url: Url,
    state: Secret,
    deadline: Time,
    is_resumed: bool,
}

impl Authorization {
    /// The page to show. It is always an `https` URL, or `http` on loopback.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// When to give up with [`Error::TimedOut`].
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Whether an earlier process has opened this page already. Hosts restart a server that is slow to
    /// start, and a second tab would throw away what the user has typed in the first.
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Whether `callback` answers this request. Any program or page can reach a loopback port, so a
    /// listener ignores all else.
    pub fn is_answered_by(&self, callback: &str) -> bool {
        parameter(callback, "state").as_deref() == Some(self.state.expose())
    }
}

/// What the client must remember while the user is in the browser.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PendingLogin {
    terms: Terms,
    url: Url,
    state: Secret,
    verifier: Secret,
    requires_iss: bool,
    deadline: Time,
}

impl PendingLogin {
    pub(super) fn new(
        terms: Terms,
        issuer: &IssuerMetadata,
        network: Network,
        seed: &Seed,
        deadline: Time,
    ) -> Result<Self, Error> {
        let mut url = endpoint("authorization_endpoint", &issuer.authorization_endpoint)?;
        network.check_url(&url)?;
        let state = derive(seed, "state");
        let verifier = derive(seed, "code verifier");
        let challenge = URL_SAFE_NO_PAD.encode(Sha256::digest(&verifier));

        let mut query = url.query_pairs_mut();
        query.extend_pairs([
            ("response_type", "code"),
            ("client_id", &terms.client.id),
            ("state", &state),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ]);
        if let Some(redirect_uri) = &terms.redirect_uri {
            query.append_pair("redirect_uri", redirect_uri);
        }
        if let Some(resource) = &terms.resource {
            query.append_pair("resource", resource);
        }
        if !terms.scopes.is_empty() {
            query.append_pair("scope", &terms.scopes.to_string());
        }
        // OpenID providers ignore `offline_access` without this.
        if terms.scopes.contains(OFFLINE_ACCESS) {
            query.append_pair("prompt", "consent");
        }
        drop(query);

        Ok(Self {
            terms,
            url,
            state: Secret::new(state),
            verifier: Secret::new(verifier),
            requires_iss: issuer.authorization_response_iss_parameter_supported == Some(true),
            deadline,
        })
    }

    pub(super) fn terms(&self) -> &Terms {
        &self.terms
    }

    pub(super) fn is_open(&self, now: Time) -> bool {
        now < self.deadline
    }

    pub(super) fn authorization(&self, is_resumed: bool) -> Authorization {
        Authorization {
            url: self.url.clone(),
            state: self.state.clone(),
            deadline: self.deadline,
            is_resumed,
        }
    }

    /// Checks the response, and gives the request that redeems its code.
    pub(super) fn read_callback(&self, callback: &str) -> Result<TokenRequest, Error> {
        if parameter(callback, "state").as_deref() != Some(self.state.expose()) {
            let fault = "its `state` is not that of this login";
            return Err(Error::malformed(RESPONSE, fault));
        }
        // This comes before the error, since another issuer's error must not be shown either.
        self.check_issuer(parameter(callback, "iss"))?;
        if let Some(code) = parameter(callback, "error") {
            let description = parameter(callback, "error_description");
            return Err(Error::Denied(ErrorResponse { code, description }));
        }
        let code = parameter(callback, "code")
            .ok_or_else(|| Error::malformed(RESPONSE, "it has no `code`"))?;
        Ok(TokenRequest::AuthorizationCode {
            code: Secret::new(code),
            verifier: self.verifier.clone(),
        })
    }

    /// RFC 9207, section 2.4. The comparison is exact, with no allowance for a slash or for case.
    fn check_issuer(&self, iss: Option<String>) -> Result<(), Error> {
        match iss {
            Some(found) if found != self.terms.issuer => Err(Error::IssuerMismatch {
                document: RESPONSE,
                expected: self.terms.issuer.clone(),
                found,
            }),
            None if self.requires_iss => {
                let fault = "it lacks the `iss` that the issuer's metadata promises";
                Err(Error::malformed(RESPONSE, fault))
            }
            _ => Ok(()),
        }
    }
}

fn parameter(callback: &str, wanted: &str) -> Option<String> {
    let (_, query) = callback.split('#').next()?.split_once('?')?;
    let (_, value) = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == wanted)?;
    Some(value.into_owned())
}
