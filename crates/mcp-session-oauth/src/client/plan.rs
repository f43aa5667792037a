//! What to ask an authorization server for, given what discovery found and what is saved.

use url::Url;

use super::Config;
use super::authorization::{OFFLINE_ACCESS, PendingLogin};
use super::grant::Terms;
use super::registration::{Client, Registration};
use crate::discovery::{Discovered, IssuerMetadata, canonical_uri, endpoint, is_same_issuer};
use crate::{Challenge, Error, Scopes};

/// The terms of a new grant, as far as they are known before the client has a redirect URI.
#[derive(Debug)]
pub(super) struct Plan {
    issuer: IssuerMetadata,
    is_assumed: bool,
    resource: Option<String>,
    scopes: Scopes,
    /// `None` if the client must register.
    client: Option<Client>,
    previous_redirect_uri: Option<String>,
}

impl Plan {
    /// `earlier` are the terms of the saved grant, which may be with another issuer.
    pub(super) fn new(
        config: &Config,
        server: &Url,
        discovered: Discovered,
        challenge: &Challenge,
        earlier: Option<&Terms>,
    ) -> Result<Self, Error> {
        check_binding(config, &discovered.issuer.issuer, earlier)?;
        let earlier = earlier.filter(|terms| terms.issuer == discovered.issuer.issuer);
        let scopes = select_scopes(config, &discovered, challenge, earlier);
        let resource = match discovered.resource {
            Some(metadata) => metadata.resource,
            None => canonical_uri(server),
        };
        let client = Client::configured(config, &discovered.issuer)?;
        Ok(Self {
            issuer: discovered.issuer,
            is_assumed: discovered.is_assumed,
            resource: config.send_resource.then_some(resource),
            scopes,
            client: client.or_else(|| Some(earlier?.client.clone())),
            previous_redirect_uri: earlier.and_then(|terms| terms.redirect_uri.clone()),
        })
    }

    pub(super) fn issuer(&self) -> &IssuerMetadata {
        &self.issuer
    }

    /// Whether the endpoints are only a guess, since the server has no metadata.
    pub(super) fn is_assumed(&self) -> bool {
        self.is_assumed
    }

    pub(super) fn scopes(&self) -> &Scopes {
        &self.scopes
    }

    pub(super) fn client(&self) -> Option<&Client> {
        self.client.as_ref()
    }

    pub(super) fn previous_redirect_uri(&self) -> Option<&str> {
        self.previous_redirect_uri.as_deref()
    }

    /// Whether a grant on `terms` is still for the right issuer and resource.
    pub(super) fn continues(&self, terms: &Terms) -> bool {
        terms.issuer == self.issuer.issuer && terms.resource == self.resource
    }

    /// Whether `login` will give what this plan asks for.
    pub(super) fn is_met_by(&self, login: &PendingLogin) -> bool {
        self.continues(login.terms()) && login.terms().scopes.covers(&self.scopes)
    }

    /// Makes a dynamically registered client register again. An issuer that has forgotten a client says
    /// so only in the browser, and the login would wait until it timed out.
    pub(super) fn distrust_registration(&mut self) {
        self.client
            .take_if(|client| matches!(client.registration, Registration::Dynamic { .. }));
    }

    pub(super) fn terms(
        &self,
        client: Client,
        redirect_uri: Option<String>,
    ) -> Result<Terms, Error> {
        let issuer = &self.issuer;
        Ok(Terms {
            issuer: issuer.issuer.clone(),
            token_endpoint: endpoint("token_endpoint", &issuer.token_endpoint)?,
            revocation_endpoint: endpoint("revocation_endpoint", &issuer.revocation_endpoint).ok(),
            client,
            redirect_uri,
            resource: self.resource.clone(),
            scopes: self.scopes.clone(),
        })
    }
}

/// Credentials that were registered by hand go only to the issuer that they belong to.
fn check_binding(config: &Config, current: &str, earlier: Option<&Terms>) -> Result<(), Error> {
    let bound = match (&config.issuer, &config.credentials, earlier) {
        (Some(issuer), ..) => issuer,
        (None, Some(credentials), Some(terms)) if terms.client.id == credentials.client_id => {
            &terms.issuer
        }
        _ => return Ok(()),
    };
    if is_same_issuer(bound, current) {
        return Ok(());
    }
    Err(Error::IssuerChanged {
        registered: bound.clone(),
        current: current.to_owned(),
    })
}

/// The specification's scope selection strategy. Scopes that were asked for before are kept, so that a
/// step up for one tool does not lose another.
fn select_scopes(
    config: &Config,
    discovered: &Discovered,
    challenge: &Challenge,
    earlier: Option<&Terms>,
) -> Scopes {
    let mut scopes = challenge.scopes.clone();
    let resource = discovered.resource.as_ref();
    if let Some(configured) = &config.scopes {
        scopes.add(configured);
    } else if scopes.is_empty()
        && let Some(supported) = resource.and_then(|resource| resource.scopes_supported.as_ref())
    {
        scopes.add(supported);
    }
    if let Some(terms) = earlier {
        scopes.add(&terms.scopes);
    }
    // On its own, `offline_access` would replace the issuer's default scopes.
    let supported = discovered.issuer.scopes_supported.as_ref();
    if supported.is_some_and(|supported| supported.contains(OFFLINE_ACCESS))
        && !scopes.is_empty()
        && !config.use_client_credentials
    {
        scopes.add(&Scopes::parse(OFFLINE_ACCESS));
    }
    scopes
}
