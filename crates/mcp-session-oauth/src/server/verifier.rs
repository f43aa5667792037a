//! Verifying JWTs against keys that change.

use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::server::Caller;

use super::cache::TokenCache;
use super::key_source::{KeySource, Location, Progress};
use super::keys::{Jwt, KeySet};
use super::resource::setting_url;
use super::{Rejection, Resource};
use crate::discovery::is_same_issuer;
use crate::{Error, Fetch, Fetched, Seed, Time};

/// The issuer's keys and the tokens that have passed. A host keeps one behind a lock, and holds the lock
/// for each method. The slow step, [`Unverified::verify`], needs none.
#[derive(Debug)]
pub struct Verifier {
    resource: Arc<Resource>,
    keys: Arc<KeySet>,
    /// `None` if the keys are in the settings.
    source: Option<KeySource>,
    cache: TokenCache,
}

/// What a host must do next about one token.
#[derive(Debug)]
pub enum Check {
    /// Nothing: this is the verdict.
    Done(Result<Caller, Rejection>),
    /// Verify it, and pass the result to [`Verifier::conclude`].
    Verify(Unverified),
    /// Start this fetch in the background, if there is one, for [`Verifier::handle_response`]. Wait while
    /// [`Verifier::is_fetching`], but no longer than [`Verifier::MAX_WAIT`], and check the token again.
    AwaitKeys(Option<Fetch>),
}

/// The keys against which a token is to be verified.
#[derive(Debug)]
pub struct Unverified {
    resource: Arc<Resource>,
    keys: Arc<KeySet>,
    has_waited: bool,
}

/// The outcome of [`Unverified::verify`].
#[derive(Debug)]
pub struct Verified {
    inputs: Unverified,
    verdict: Result<Caller, Rejection>,
}

impl Unverified {
    /// Checks the token's signature and claims.
    pub fn verify(self, token: &str, now: Time) -> Verified {
        Verified {
            verdict: self.judge(token, now),
            inputs: self,
        }
    }

    fn judge(&self, token: &str, now: Time) -> Result<Caller, Rejection> {
        let jwt = Jwt::parse(token)?;
        // This comes first, so that the tokens of other issuers cause no fetch of keys.
        let issuer = jwt.claims.get("iss").and_then(|issuer| issuer.as_str());
        if !issuer.is_some_and(|issuer| is_same_issuer(issuer, &self.resource.config().issuer)) {
            return Err(Rejection::Issuer);
        }
        self.keys.verify(&jwt)?;
        if !jwt
            .claims
            .get("exp")
            .is_some_and(|expiry| expiry.is_number())
        {
            return Err(Rejection::MissingClaim("exp"));
        }
        self.resource.admit(jwt.claims, now)
    }
}

impl Verifier {
    /// How long a request should wait for keys.
    pub const MAX_WAIT: Duration = Duration::from_secs(10);

    /// A verifier that has fetched nothing yet. The `seed` must be random.
    pub fn new(resource: Arc<Resource>, seed: Seed) -> Result<Self, Error> {
        let config = resource.config();
        let mut keys = KeySet::default();
        let location = match (&config.jwks, &config.jwks_uri) {
            (Some(jwks), _) => {
                keys = KeySet::parse(jwks.as_bytes())?;
                None
            }
            (None, Some(uri)) => Some(Location::KeySet(setting_url("key set's URI", uri)?)),
            (None, None) => Some(Location::Metadata {
                issuer: config.issuer.clone(),
                url: setting_url("issuer", &config.issuer)?,
            }),
        };
        Ok(Self {
            resource,
            keys: Arc::new(keys),
            source: location.map(KeySource::new),
            cache: TokenCache::new(seed),
        })
    }

    /// The caller, if `token` has passed before and nothing needs doing. This is the first step of
    /// [`Self::check`], for a host that has a cheaper path where there is no waiting.
    pub fn recognize(&self, token: &str, now: Time) -> Option<Caller> {
        let caller = self.cache.get(token)?;
        let is_current = caller.expires_at.is_some_and(|at| now < at)
            && self
                .source
                .as_ref()
                .is_none_or(|source| !source.is_stale(now));
        is_current.then(|| caller.clone())
    }

    /// Starts on `token`. A request waits for keys at most once: `has_waited` says whether it has.
    pub fn check(&mut self, token: &str, has_waited: bool, now: Time) -> Check {
        let known = self.cache.get(token);
        if known.is_none() && token.split('.').count() != 3 {
            return Check::Done(Err(Rejection::NotJwt));
        }
        // Only the request that starts this fetch waits for it. The others use the old keys meanwhile.
        if let Some(source) = &mut self.source
            && !has_waited
            && source.is_stale(now)
            && let Some(fetch) = source.start(now)
        {
            return Check::AwaitKeys(Some(fetch));
        }
        match known {
            Some(caller) if caller.expires_at.is_some_and(|at| at <= now) => {
                Check::Done(Err(Rejection::Expired))
            }
            Some(caller) => Check::Done(Ok(caller.clone())),
            None => Check::Verify(Unverified {
                resource: self.resource.clone(),
                keys: self.keys.clone(),
                has_waited,
            }),
        }
    }

    /// Remembers a token that has passed. If its key was not found, the issuer may have a new one.
    pub fn conclude(&mut self, token: &str, verified: Verified, now: Time) -> Check {
        let Verified { inputs, verdict } = verified;
        if !Arc::ptr_eq(&inputs.keys, &self.keys) {
            return self.check(token, inputs.has_waited, now);
        }
        match (&verdict, &mut self.source) {
            (Ok(caller), _) => self.cache.insert(token, caller.clone()),
            // Some issuers give a new key the name of the old one, or no name.
            (Err(rejection @ (Rejection::UnknownKey | Rejection::Signature)), Some(source)) => {
                if !inputs.has_waited {
                    let fetch = source.start(now);
                    if source.is_fetching(now) {
                        return Check::AwaitKeys(fetch);
                    }
                }
                let is_in_doubt = source.has_failed() || source.is_stale(now);
                if *rejection == Rejection::UnknownKey && is_in_doubt {
                    return Check::Done(Err(Rejection::Unavailable));
                }
            }
            (Err(_), _) => {}
        }
        Check::Done(verdict)
    }

    /// Whether keys are being fetched.
    pub fn is_fetching(&self, now: Time) -> bool {
        let source = self.source.as_ref();
        source.is_some_and(|source| source.is_fetching(now))
    }

    /// Takes the outcome of a fetch, and gives the next if there is one. An error is for the log: the old
    /// keys stay in use.
    pub fn handle_response(&mut self, fetched: Fetched, now: Time) -> Result<Option<Fetch>, Error> {
        let source = self.source.as_mut();
        match source.and_then(|source| source.handle_response(fetched, now)) {
            Some(Progress::Fetch(fetch)) => Ok(Some(fetch)),
            Some(Progress::Done(keys)) => {
                let keys = keys?;
                if keys != *self.keys {
                    self.keys = Arc::new(keys);
                    // Some of the tokens may be signed with a key that has been withdrawn.
                    self.cache.clear();
                }
                Ok(None)
            }
            None => Ok(None),
        }
    }
}
