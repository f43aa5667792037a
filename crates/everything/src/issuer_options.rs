//! The demo server's flags for OAuth.

use mcp_session_driver::Builder;
use mcp_session_driver::oauth::{Error, ResourceServer, ServerConfig};
use mcp_session_smol::Smol;
use mcp_session_std::Threads;
use mcp_session_tokio::Tokio;

use crate::Runtime;

/// The flags that make the server require tokens.
#[derive(Debug, clap::Args)]
pub struct IssuerOptions {
    /// Require tokens from this OAuth issuer
    #[arg(long, value_name = "URL", requires = "resource")]
    issuer: Option<String>,
    /// The server's URL as clients write it, which is the tokens' audience
    #[arg(long, value_name = "URL", requires = "issuer")]
    resource: Option<String>,
    /// The issuer's key set, so that it need not be fetched
    #[arg(long, value_name = "JSON", requires = "issuer")]
    jwks: Option<String>,
}

impl IssuerOptions {
    /// Protects a server that will run on `runtime`, if there is an issuer.
    pub fn add_to(&self, builder: Builder, runtime: Runtime) -> Result<Builder, Error> {
        let (Some(resource), Some(issuer)) = (&self.resource, &self.issuer) else {
            return Ok(builder);
        };
        let mut config = ServerConfig::new(resource, issuer);
        config.jwks.clone_from(&self.jwks);
        Ok(match runtime {
            Runtime::Tokio => builder.oauth(ResourceServer::<Tokio>::new(config)?),
            Runtime::Smol => builder.oauth(ResourceServer::<Smol>::new(config)?),
            Runtime::Std => builder.oauth(ResourceServer::<Threads>::new(config)?),
        })
    }
}
