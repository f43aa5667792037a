//! What a verified token says.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Config, Rejection};
use crate::discovery::is_same_issuer;
use crate::{Scopes, Time, Url};

/// How far the issuer's clock may be ahead. Expiry gets no such allowance.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The claims of a token that has passed every check. Handlers get them as an extension of the call.
///
/// Deserializing checks nothing. It is for claims that travel between the parts of one server.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    subject: String,
    scopes: Scopes,
    expires_at: Option<Time>,
    all: Map<String, Value>,
}

impl Claims {
    /// Checks what JWTs (RFC 9068) and introspection responses (RFC 7662) have in common.
    pub(super) fn check(
        all: Map<String, Value>,
        config: &Config,
        now: Time,
    ) -> Result<Self, Rejection> {
        if let Some(issuer) = all.get("iss") {
            let issuer = issuer.as_str().unwrap_or_default();
            if !is_same_issuer(issuer, &config.issuer) {
                return Err(Rejection::Issuer);
            }
        }
        if !strings(all.get("aud")).any(|audience| is_ours(audience, config)) {
            return Err(Rejection::Audience);
        }
        let expires_at = time(&all, "exp")?;
        if expires_at.is_some_and(|expires_at| expires_at <= now) {
            return Err(Rejection::Expired);
        }
        if time(&all, "nbf")?.is_some_and(|not_before| not_before > now + CLOCK_SKEW) {
            return Err(Rejection::NotYetValid);
        }
        if all.get("cnf").is_some_and(|binding| !binding.is_null()) {
            return Err(Rejection::SenderConstrained);
        }
        // A client that acts for itself may have no subject.
        let subject =
            first_text(&all, &["sub", "client_id"]).ok_or(Rejection::MissingClaim("sub"))?;
        Ok(Self {
            subject: subject.to_owned(),
            scopes: granted_scopes(&all, config),
            expires_at,
            all,
        })
    }

    /// The user, or the client if it acts for itself. This is the caller's principal.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// The client to which the token was issued, if it says.
    pub fn client_id(&self) -> Option<&str> {
        first_text(&self.all, &["client_id", "azp"])
    }

    /// The token's scopes, and those that they imply.
    pub fn scopes(&self) -> &Scopes {
        &self.scopes
    }

    /// When the token expires. A JWT always says.
    pub fn expires_at(&self) -> Option<Time> {
        self.expires_at
    }

    /// Any claim, by name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.all.get(name)
    }
}

/// Claims are personal data, so only the scopes are shown.
impl std::fmt::Debug for Claims {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Claims")
            .field("scopes", &self.scopes)
            .finish_non_exhaustive()
    }
}

/// The issuer copies the audience from the client, which may have written the host in capitals or added a
/// final slash.
fn is_ours(audience: &str, config: &Config) -> bool {
    let normal = |text: &str| Url::parse(text.strip_suffix('/').unwrap_or(text)).ok();
    config.audiences.iter().any(|ours| ours == audience)
        || normal(audience).is_some_and(|audience| Some(audience) == normal(&config.resource))
}

/// Microsoft Entra and Okta call the claim `scp`.
fn granted_scopes(all: &Map<String, Value>, config: &Config) -> Scopes {
    let mut scopes: Scopes = strings(all.get("scope").or(all.get("scp"))).collect();
    let next_implied = |scopes: &Scopes| {
        let mut rules = config.implied_scopes.iter();
        rules.find(|(broad, narrow)| scopes.contains(broad) && !scopes.covers(narrow))
    };
    while let Some((_, narrow)) = next_implied(&scopes) {
        scopes.add(narrow);
    }
    scopes
}

/// A claim that is either one string or an array of them.
fn strings(claim: Option<&Value>) -> impl Iterator<Item = &str> {
    let items = match claim {
        Some(Value::Array(items)) => items.as_slice(),
        Some(item) => std::slice::from_ref(item),
        None => &[],
    };
    items.iter().filter_map(Value::as_str)
}

fn first_text<'a>(all: &'a Map<String, Value>, names: &[&str]) -> Option<&'a str> {
    let mut texts = names.iter().filter_map(|name| all.get(*name)?.as_str());
    texts.find(|text| !text.is_empty())
}

fn time(all: &Map<String, Value>, name: &'static str) -> Result<Option<Time>, Rejection> {
    let Some(claim) = all.get(name).filter(|claim| !claim.is_null()) else {
        return Ok(None);
    };
    let seconds = claim.as_f64().ok_or(Rejection::MissingClaim(name))?;
    let since_epoch = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
    Ok(Some(Time::EPOCH + since_epoch))
}
