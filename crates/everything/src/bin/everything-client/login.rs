//! OAuth as the conformance suite's `auth/` scenarios expect it.

use std::io;

use mcp_session_driver::client::fetch::{self, http};
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::oauth::{Authorization, Credentials, MemoryStore, PrivateKey};
use mcp_session_driver::runtime::Runtime;

/// The settings for `scenario`, with the client that its `context` has registered.
pub(crate) fn oauth<R: Runtime + Default>(scenario: &str, context: &Value) -> Result<OAuth, Error> {
    let mut oauth = OAuth::new()
        .store(MemoryStore::default())
        .authorize_with("http://127.0.0.1:3000/callback", follow::<R>);
    // Another scenario would try to fetch this URL.
    if scenario == "auth/basic-cimd" {
        oauth = oauth.client_metadata_url("https://conformance-test.local/client-metadata.json");
    }
    let Some(client_id) = context["client_id"].as_str() else {
        return Ok(oauth);
    };
    let mut credentials = Credentials::new(client_id);
    if let Some(secret) = context["client_secret"].as_str() {
        credentials = credentials.secret(secret);
    }
    if let Some(pem) = context["private_key_pem"].as_str() {
        let algorithm = context["signing_algorithm"].as_str().unwrap_or("ES256");
        let key = PrivateKey::from_pem(pem, algorithm);
        credentials = credentials.key(key.map_err(|error| Error::Invalid(error.to_string()))?);
    }
    if scenario.starts_with("auth/client-credentials") {
        Ok(oauth.client_credentials(credentials))
    } else {
        Ok(oauth.client(credentials))
    }
}

/// Stands in for a browser. The suite's authorization server asks the user nothing, and redirects at once.
async fn follow<R: Runtime + Default>(login: Authorization) -> io::Result<String> {
    let request = http::Request::get(login.url().as_str()).body(Vec::new());
    let request = request.map_err(io::Error::other)?;
    let response = fetch::send(&R::default(), &Connector::new(), request).await;
    let response = response.map_err(io::Error::other)?;
    let location = response.headers().get("location");
    let location = location.ok_or_else(|| io::Error::other("the login page did not redirect"))?;
    Ok(location.to_str().map_err(io::Error::other)?.to_owned())
}
