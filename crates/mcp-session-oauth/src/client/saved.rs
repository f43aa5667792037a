//! What a client keeps about one server, between requests and between runs.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::authorization::PendingLogin;
use super::grant::Grant;
use super::{Authorization, Config, Need, Token};
use crate::{Error, Time};

const VERSION: u64 = 1;

/// A store's entry for one server: its grant, and the login that is under way.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub(super) grant: Option<Grant>,
    pub(super) pending_login: Option<PendingLogin>,
    pub(super) failed_login: Option<FailedLogin>,
}

/// Tells those who waited for a login that it failed, so that they do not each open a tab in turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FailedLogin {
    pub(super) at: Time,
    pub(super) message: String,
}

/// What [`Saved::look_up`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// This token meets the need.
    Token(Token),
    /// There is no token, and no call for one until the server refuses a request.
    Nothing,
    /// It takes a [`Flow`](super::Flow).
    NeedsFlow,
}

impl Saved {
    /// Reads what [`Self::to_bytes`] wrote. Damaged bytes give an empty entry, so that a login mends
    /// them. Those of another version are an error, so that they are not overwritten.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let document: Value = serde_json::from_slice(bytes).unwrap_or_default();
        match document["version"].as_u64() {
            Some(VERSION) | None => Ok(serde_json::from_value(document).unwrap_or_default()),
            Some(version) => Err(Error::Store(format!(
                "the saved tokens have format {version}, and this program reads {VERSION}; upgrade it"
            ))),
        }
    }

    /// The entry as versioned JSON. It holds the tokens in the clear.
    pub fn to_bytes(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u64,
            #[serde(flatten)]
            saved: &'a Saved,
        }
        let versioned = Versioned {
            version: VERSION,
            saved: self,
        };
        serde_json::to_vec_pretty(&versioned).expect("every key is a string")
    }

    /// Whether there is nothing to keep, so that the entry can be removed.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The login that some client is waiting for the user to complete.
    pub fn open_login(&self, now: Time) -> Option<Authorization> {
        let login = self.pending_login.as_ref()?;
        login.is_open(now).then(|| login.authorization(true))
    }

    /// Meets `need` from what is saved, if that can be done.
    pub fn look_up(&self, config: &Config, need: &Need, now: Time) -> Lookup {
        match (need, self.grant_for(config)) {
            (Need::Current, Some(grant)) if !grant.is_due(now) => Lookup::Token(grant.token()),
            (Need::Current, Some(grant)) if grant.is_renewable() => Lookup::NeedsFlow,
            (Need::Current, _) => Lookup::Nothing,
            (
                Need::Refused {
                    token, challenge, ..
                },
                Some(grant),
            ) => {
                // Another thread or process may have got a new token since this one was handed out.
                let is_new = token.as_ref() != Some(grant.access_token());
                let has_scopes = !challenge.is_insufficient_scope()
                    || grant.terms().scopes.covers(&challenge.scopes);
                if is_new && has_scopes && !grant.is_due(now) {
                    Lookup::Token(grant.token())
                } else {
                    Lookup::NeedsFlow
                }
            }
            (Need::Logout, _) if self.is_empty() => Lookup::Nothing,
            _ => Lookup::NeedsFlow,
        }
    }

    pub(super) fn grant_for(&self, config: &Config) -> Option<&Grant> {
        self.grant
            .as_ref()
            .filter(|grant| grant.terms().suit(config))
    }
}
