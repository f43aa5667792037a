//! Requiring tokens from an OAuth issuer.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use mcp_session_tokio::oauth::{ResourceServer, Scopes, ServerConfig};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Requiring OAuth tokens")]
pub(super) struct Arguments {
    /// Require tokens from this authorization server
    #[arg(long, value_name = "URL", conflicts_with_all = ["token", "token_file", "no_auth"])]
    issuer: Option<String>,
    /// The URL that clients use, which is the tokens' audience [default: the one listened on]
    #[arg(long, value_name = "URL", requires = "issuer")]
    resource: Option<String>,
    /// Accept this audience too, for an issuer that puts an ID there
    #[arg(long = "audience", value_name = "ID", requires = "issuer")]
    audiences: Vec<String>,
    /// Every request needs these scopes
    #[arg(long = "require-scope", value_name = "SCOPES", requires = "issuer")]
    required_scopes: Vec<String>,
    /// A call of this tool needs these scopes besides
    #[arg(long = "tool-scope", value_name = "TOOL=SCOPES", value_parser = parse_rule, requires = "issuer")]
    tool_scopes: Vec<(String, Scopes)>,
    /// A token with this scope has these too
    #[arg(long = "implied-scope", value_name = "SCOPE=SCOPES", value_parser = parse_rule, requires = "issuer")]
    implied_scopes: Vec<(String, Scopes)>,
    /// Where the issuer's keys are, if its metadata does not say
    #[arg(long, value_name = "URL", requires = "issuer")]
    jwks_uri: Option<String>,
}

impl Arguments {
    pub(super) fn requires_tokens(&self) -> bool {
        self.issuer.is_some()
    }

    /// The resource server for a program that listens on `address`.
    pub(super) fn resource_server(
        &self,
        address: SocketAddr,
        has_several_servers: bool,
    ) -> Result<Option<ResourceServer>> {
        let Some(issuer) = &self.issuer else {
            return Ok(None);
        };
        ensure!(
            self.resource.is_some() || address.ip().is_loopback(),
            "--issuer needs --resource, the https URL at which clients reach this server"
        );
        // Several servers are one resource, which has to include all of their paths.
        let path = if has_several_servers { "" } else { "/mcp" };
        let resource = self
            .resource
            .clone()
            .unwrap_or_else(|| format!("http://{address}{path}"));
        let mut config = ServerConfig::new(resource, issuer);
        config.audiences.clone_from(&self.audiences);
        config.scopes = Scopes::from_iter(&self.required_scopes);
        config.tool_scopes.clone_from(&self.tool_scopes);
        config.implied_scopes.clone_from(&self.implied_scopes);
        config.jwks_uri.clone_from(&self.jwks_uri);
        Ok(Some(ResourceServer::new(config)?))
    }
}

fn parse_rule(text: &str) -> Result<(String, Scopes)> {
    let (name, scopes) = text.split_once('=').context("it has no `=`")?;
    let scopes = Scopes::parse(scopes);
    ensure!(
        !name.is_empty() && !scopes.is_empty(),
        "it needs a name before `=`, and a scope after"
    );
    Ok((name.to_owned(), scopes))
}
