//! The tokens that the client holds, and when they are due.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::Config;
use super::registration::Client;
use super::token_endpoint::Issued;
use crate::discovery::is_same_issuer;
use crate::{Scopes, Secret, Time};

/// A token is refreshed when a fifth of its life is left, but no earlier than this before its end.
const MAX_REFRESH_MARGIN: Duration = Duration::from_secs(60);

/// An access token, for the `Authorization` header.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The token.
    pub value: Secret,
    /// When to come back with [`Need::Current`](super::Need::Current).
    pub refresh_at: Option<Time>,
}

/// Who asks whom for what. A grant keeps the terms of its login, so a refresh needs no discovery, and its
/// credentials can go to no other issuer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) issuer: String,
    pub(super) token_endpoint: Url,
    pub(super) revocation_endpoint: Option<Url>,
    pub(super) client: Client,
    /// `None` for client credentials.
    pub(super) redirect_uri: Option<String>,
    /// `None` if the parameter is left out.
    pub(super) resource: Option<String>,
    /// The scopes that were asked for. The issuer may have granted fewer.
    pub(super) scopes: Scopes,
}

impl Terms {
    /// Whether a client with these settings may use what was granted on these terms.
    pub(super) fn suit(&self, config: &Config) -> bool {
        let credentials = config.credentials.as_ref();
        let issuer = config.issuer.as_ref();
        let scopes = config.scopes.as_ref();
        credentials.is_none_or(|credentials| credentials.client_id == self.client.id)
            && issuer.is_none_or(|issuer| is_same_issuer(issuer, &self.issuer))
            && scopes.is_none_or(|scopes| self.scopes.covers(scopes))
    }
}

/// What one login gave, as its refreshes have left it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Grant {
    terms: Terms,
    access_token: Secret,
    refresh_token: Option<Secret>,
    granted_at: Time,
    refreshed_at: Option<Time>,
    expires_at: Option<Time>,
}

impl Grant {
    pub(super) fn new(terms: Terms, issued: Issued, now: Time) -> Self {
        Self {
            terms,
            access_token: issued.access_token,
            refresh_token: issued.refresh_token,
            granted_at: now,
            refreshed_at: None,
            expires_at: issued.lifetime.map(|lifetime| now + lifetime),
        }
    }

    pub(super) fn terms(&self) -> &Terms {
        &self.terms
    }

    pub(super) fn access_token(&self) -> &Secret {
        &self.access_token
    }

    pub(super) fn refresh_token(&self) -> Option<&Secret> {
        self.refresh_token.as_ref()
    }

    pub(super) fn granted_at(&self) -> Time {
        self.granted_at
    }

    pub(super) fn was_refreshed(&self) -> bool {
        self.refreshed_at.is_some()
    }

    /// Whether a new token can be had without the user.
    pub(super) fn is_renewable(&self) -> bool {
        self.refresh_token.is_some() || self.terms.redirect_uri.is_none()
    }

    pub(super) fn is_due(&self, now: Time) -> bool {
        self.due_at().is_some_and(|due_at| due_at <= now)
    }

    fn due_at(&self) -> Option<Time> {
        let expires_at = self.expires_at?;
        if !self.is_renewable() {
            return Some(expires_at);
        }
        let issued_at = self.refreshed_at.unwrap_or(self.granted_at);
        let lifetime = expires_at - issued_at;
        Some(issued_at + (lifetime - MAX_REFRESH_MARGIN.min(lifetime / 5)))
    }

    pub(super) fn token(&self) -> Token {
        Token {
            value: self.access_token.clone(),
            refresh_at: self.due_at(),
        }
    }

    /// The token, if it has time left after a refresh has failed. The next try is half way to its end.
    pub(super) fn token_until_retry(&self, now: Time) -> Option<Token> {
        let left = self.expires_at? - now;
        (!left.is_zero()).then(|| Token {
            value: self.access_token.clone(),
            refresh_at: Some(now + left / 2),
        })
    }

    pub(super) fn apply_refresh(&mut self, issued: Issued, now: Time) {
        self.access_token = issued.access_token;
        // An issuer that does not rotate refresh tokens sends none, and the old one stays valid.
        if issued.refresh_token.is_some() {
            self.refresh_token = issued.refresh_token;
        }
        self.refreshed_at = Some(now);
        self.expires_at = issued.lifetime.map(|lifetime| now + lifetime);
    }

    /// The terms stay, so that the next login asks for the same scopes.
    pub(super) fn drop_refresh_token(&mut self) {
        self.refresh_token = None;
    }
}
