//! The two metadata documents, and the well-known URLs at which they are found.

use serde::Deserialize;
use url::Url;

use crate::error::shown;
use crate::{Error, Scopes};

/// Protected resource metadata (RFC 9728): who issues a server's tokens.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct ResourceMetadata {
    /// The server's canonical URI. It is kept as text, since a parsed URL can gain a slash.
    pub resource: String,
    /// The issuers whose tokens it accepts. There is at least one.
    pub authorization_servers: Vec<String>,
    /// The scopes for basic use.
    pub scopes_supported: Option<Scopes>,
}

impl ResourceMetadata {
    pub(super) const NAME: &str = "protected resource metadata";

    /// Parses the document, and checks that its resource is `server` or a path above it. Otherwise a
    /// server could collect tokens that are meant for another.
    pub fn parse(body: &[u8], server: &Url) -> Result<Self, Error> {
        let metadata: Self =
            serde_json::from_slice(body).map_err(|fault| Error::malformed(Self::NAME, fault))?;
        if !Url::parse(&metadata.resource).is_ok_and(|resource| includes(&resource, server)) {
            return Err(Error::ResourceMismatch {
                resource: metadata.resource,
                server: shown(server),
            });
        }
        if metadata.authorization_servers.is_empty() {
            let fault = "`authorization_servers` is empty";
            return Err(Error::malformed(Self::NAME, fault));
        }
        Ok(metadata)
    }
}

/// RFC 9728, section 3.3, asks for an identical URL, but a path above the server has to pass too. MCP lets the
/// metadata be at the root, where its resource is the origin, and the conformance suite serves it so. Servers with
/// several endpoints name the path that those share, which the TypeScript SDK accepts.
fn includes(resource: &Url, server: &Url) -> bool {
    let below = server.path().strip_prefix(bare_path(resource));
    // A query can name a tenant. The server's URL may have more parameters, such as a key.
    let server_query: Vec<_> = server.query_pairs().collect();
    let mut resource_query = resource.query_pairs();
    resource.origin() == server.origin()
        && resource.fragment().is_none()
        && resource_query.all(|pair| server_query.contains(&pair))
        && below.is_some_and(|below| below.is_empty() || below.starts_with('/'))
}

/// Authorization server metadata (RFC 8414), or that of an OpenID provider. The fields have the
/// specifications' names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct IssuerMetadata {
    pub issuer: String,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
    pub registration_endpoint: Option<String>,
    pub revocation_endpoint: Option<String>,
    pub jwks_uri: Option<String>,
    pub scopes_supported: Option<Scopes>,
    pub grant_types_supported: Option<Vec<String>>,
    pub code_challenge_methods_supported: Option<Vec<String>>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub client_id_metadata_document_supported: Option<bool>,
    pub authorization_response_iss_parameter_supported: Option<bool>,
}

impl IssuerMetadata {
    pub(crate) const NAME: &str = "authorization server metadata";

    /// Parses the document, and checks that it is about `issuer` (RFC 8414, section 3.3).
    pub fn parse(body: &[u8], issuer: &str) -> Result<Self, Error> {
        let metadata: Self =
            serde_json::from_slice(body).map_err(|fault| Error::malformed(Self::NAME, fault))?;
        if !is_same_issuer(&metadata.issuer, issuer) {
            return Err(Error::IssuerMismatch {
                document: Self::NAME,
                expected: issuer.to_owned(),
                found: metadata.issuer,
            });
        }
        Ok(metadata)
    }

    /// What revision 2025-03-26 assumes of a server that has no metadata.
    pub(super) fn assumed(origin: &str) -> Self {
        Self {
            issuer: origin.to_owned(),
            authorization_endpoint: Some(format!("{origin}/authorize")),
            token_endpoint: Some(format!("{origin}/token")),
            registration_endpoint: Some(format!("{origin}/register")),
            code_challenge_methods_supported: Some(vec!["S256".to_owned()]),
            ..Self::default()
        }
    }

    /// Fails unless the issuer advertises PKCE with S256, without which a client must not log in.
    pub fn require_pkce(&self) -> Result<(), Error> {
        let mut methods = self.code_challenge_methods_supported.iter().flatten();
        if methods.any(|method| method == "S256") {
            Ok(())
        } else {
            Err(Error::NoPkce)
        }
    }
}

/// Parses the field `name` of an issuer's metadata as a URL.
pub(crate) fn endpoint(name: &str, field: &Option<String>) -> Result<Url, Error> {
    let malformed = |fault| Error::malformed(IssuerMetadata::NAME, format!("`{name}` {fault}"));
    let text = field.as_deref().ok_or_else(|| malformed("is missing"))?;
    Url::parse(text).map_err(|_| malformed("is not a URL"))
}

/// Issuers must be identical. The one allowance is the slash that URL libraries put after a bare host,
/// by which many deployed servers differ from their issuer. It makes no other URL (RFC 3986, section 6.2.3).
pub(crate) fn is_same_issuer(one: &str, other: &str) -> bool {
    without_root_slash(one) == without_root_slash(other)
}

fn without_root_slash(issuer: &str) -> &str {
    match issuer.strip_suffix('/') {
        Some(origin) if origin.matches('/').count() == 2 => origin,
        _ => issuer,
    }
}

/// Where the metadata of the server at `server` may be, in the order to try.
pub fn resource_metadata_urls(server: &Url) -> Vec<Url> {
    const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";
    let mut urls = vec![
        with_path(server, &format!("{WELL_KNOWN}{}", bare_path(server))),
        with_path(server, WELL_KNOWN),
    ];
    urls.dedup();
    urls
}

/// Where the metadata of `issuer` may be, in the order to try.
pub fn issuer_metadata_urls(issuer: &Url) -> Vec<Url> {
    let path = bare_path(issuer);
    let paths = [
        format!("/.well-known/oauth-authorization-server{path}"),
        format!("/.well-known/openid-configuration{path}"),
        format!("{path}/.well-known/openid-configuration"),
    ];
    let mut urls = Vec::from(paths.map(|path| with_path(issuer, &path)));
    urls.dedup();
    urls
}

/// The `resource` parameter for a server that has no metadata to name it.
pub(crate) fn canonical_uri(server: &Url) -> String {
    let origin = server.origin().ascii_serialization();
    match server.path() {
        "/" => origin,
        path => origin + path,
    }
}

fn bare_path(url: &Url) -> &str {
    url.path().trim_end_matches('/')
}

fn with_path(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(path);
    url.set_query(None);
    url.set_fragment(None);
    url
}
