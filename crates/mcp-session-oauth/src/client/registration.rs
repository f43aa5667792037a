//! The client's identity at one authorization server, and the three ways to get one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::{Config, Credentials};
use crate::discovery::{IssuerMetadata, endpoint};
use crate::fetch::is_temporary;
use crate::{Error, ErrorResponse, Fetch, Network, Scopes, Secret, Time};

/// The client, as one authorization server knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Client {
    pub(super) id: String,
    pub(super) authentication: Authentication,
    pub(super) registration: Registration,
}

/// How the client proves itself at the token endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Authentication {
    None,
    ClientSecretBasic(Secret),
    ClientSecretPost(Secret),
    PrivateKeyJwt,
}

/// Where the client's ID came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Registration {
    ByHand,
    MetadataDocument,
    Dynamic {
        redirect_uri: String,
        /// The scopes that the client is limited to, if it named any.
        scopes: Option<Scopes>,
        #[serde(skip_serializing_if = "Option::is_none")]
        secret_expires_at: Option<Time>,
    },
}

impl Client {
    /// The client that the settings give for this issuer, with no request.
    pub(super) fn configured(
        config: &Config,
        issuer: &IssuerMetadata,
    ) -> Result<Option<Self>, Error> {
        if let Some(credentials) = &config.credentials {
            return Ok(Some(Self::registered_by_hand(credentials, issuer)));
        }
        match &config.client_metadata_url {
            Some(url) if issuer.client_id_metadata_document_supported == Some(true) => {
                Self::described_at(url).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn described_at(url: &str) -> Result<Self, Error> {
        if !Url::parse(url).is_ok_and(|url| url.scheme() == "https" && url.path() != "/") {
            let fault = "a client ID metadata document needs an https URL with a path";
            return Err(Error::Invalid(fault.to_owned()));
        }
        Ok(Self {
            id: url.to_owned(),
            authentication: Authentication::None,
            registration: Registration::MetadataDocument,
        })
    }

    fn registered_by_hand(credentials: &Credentials, issuer: &IssuerMetadata) -> Self {
        let authentication = match credentials.key {
            Some(_) => Authentication::PrivateKeyJwt,
            None => Authentication::choose(credentials.secret.clone(), None, issuer),
        };
        Self {
            id: credentials.client_id.clone(),
            authentication,
            registration: Registration::ByHand,
        }
    }

    /// Whether this client may ask for `wanted`, be sent back to `uri`, and redeem the code as late as `deadline`.
    pub(super) fn allows(&self, uri: &str, wanted: &Scopes, deadline: Time) -> bool {
        match &self.registration {
            Registration::ByHand | Registration::MetadataDocument => true,
            Registration::Dynamic {
                redirect_uri,
                scopes,
                secret_expires_at,
            } => {
                redirect_uri == uri
                    && scopes.as_ref().is_none_or(|scopes| scopes.covers(wanted))
                    && secret_expires_at.is_none_or(|expiry| deadline < expiry)
            }
        }
    }
}

impl Authentication {
    /// Takes the method that was `assigned` at registration, or else the first that the issuer supports.
    fn choose(secret: Option<Secret>, assigned: Option<&str>, issuer: &IssuerMetadata) -> Self {
        let Some(secret) = secret else {
            return Self::None;
        };
        let methods = ["client_secret_basic", "client_secret_post", "none"];
        match assigned.or_else(|| first_supported(methods, issuer)) {
            Some("none") => Self::None,
            Some("client_secret_post") => Self::ClientSecretPost(secret),
            _ => Self::ClientSecretBasic(secret),
        }
    }
}

fn first_supported(methods: [&'static str; 3], issuer: &IssuerMetadata) -> Option<&'static str> {
    let supported = issuer.token_endpoint_auth_methods_supported.as_ref()?;
    methods
        .into_iter()
        .find(|method| supported.iter().any(|supported| supported == method))
}

/// One dynamic client registration (RFC 7591).
#[derive(Debug)]
pub(super) struct DynamicRegistration {
    endpoint: Url,
    redirect_uri: String,
    scopes: Option<Scopes>,
}

impl DynamicRegistration {
    pub(super) fn new(
        issuer: &IssuerMetadata,
        redirect_uri: String,
        scopes: &Scopes,
    ) -> Result<Self, Error> {
        if issuer.registration_endpoint.is_none() {
            return Err(Error::NoRegistration {
                issuer: issuer.issuer.clone(),
            });
        }
        // Some issuers grant only the scopes that a client registered. Others refuse to register a scope
        // that they do not list, because it belongs to a resource.
        let listed = issuer.scopes_supported.as_ref();
        let names_scopes = !scopes.is_empty() && listed.is_none_or(|listed| listed.covers(scopes));
        Ok(Self {
            endpoint: endpoint("registration_endpoint", &issuer.registration_endpoint)?,
            redirect_uri,
            scopes: names_scopes.then(|| scopes.clone()),
        })
    }

    pub(super) fn redirect_uri(&self) -> &str {
        &self.redirect_uri
    }

    pub(super) fn request(
        &self,
        config: &Config,
        issuer: &IssuerMetadata,
        network: Network,
    ) -> Result<Fetch, Error> {
        let mut grant_types = vec!["authorization_code"];
        let supported = issuer.grant_types_supported.as_ref();
        if supported.is_none_or(|types| types.iter().any(|name| name == "refresh_token")) {
            grant_types.push("refresh_token");
        }
        let methods = ["none", "client_secret_basic", "client_secret_post"];
        let is_web = self.redirect_uri.starts_with("https:");
        let mut body = json!({
            "client_name": config.client_name,
            "application_type": if is_web { "web" } else { "native" },
            "redirect_uris": [self.redirect_uri],
            "response_types": ["code"],
            "grant_types": grant_types,
            "token_endpoint_auth_method": first_supported(methods, issuer).unwrap_or("none"),
        });
        if let Some(scopes) = &self.scopes {
            body["scope"] = json!(scopes.to_string());
        }
        Fetch::post(
            &self.endpoint,
            network,
            "application/json",
            body.to_string(),
        )
    }

    pub(super) fn read_response(
        &self,
        response: &http::Response<Vec<u8>>,
        issuer: &IssuerMetadata,
    ) -> Result<Client, Error> {
        let status = response.status();
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        if is_temporary(status) {
            return Err(Error::unavailable(&self.endpoint, status));
        }
        let text = |name: &str| body[name].as_str().filter(|text| !text.is_empty());
        let (true, Some(id)) = (status.is_success(), text("client_id")) else {
            return Err(Error::RegistrationRefused(ErrorResponse::of(status, &body)));
        };
        let secret = text("client_secret").map(Secret::new);
        // RFC 7591, section 3.2.1: seconds since 1970, or zero for "never".
        let secret_expires_at = body["client_secret_expires_at"]
            .as_u64()
            .filter(|seconds| *seconds != 0 && secret.is_some())
            .map(|seconds| Time::EPOCH + Duration::from_secs(seconds));
        let assigned = text("token_endpoint_auth_method");
        Ok(Client {
            id: id.to_owned(),
            authentication: Authentication::choose(secret, assigned, issuer),
            registration: Registration::Dynamic {
                redirect_uri: self.redirect_uri.clone(),
                scopes: self.scopes.clone(),
                secret_expires_at,
            },
        })
    }
}
