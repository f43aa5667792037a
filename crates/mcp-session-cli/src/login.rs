//! `mcp-session login` and `logout`, and the flags with which every command logs in when it must.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use mcp_session_tokio::Tokio;
use mcp_session_tokio::oauth::{
    self, Authorization, Credentials, FileStore, OAuth, PrivateKey, Scopes,
};

use crate::target::Access;
use crate::terminal::print;

/// There is no flag for the secret, since other users of a machine can read command lines.
const CLIENT_SECRET: &str = "MCP_SESSION_CLIENT_SECRET";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The server's URL
    url: String,
    #[command(flatten)]
    access: Access,
}

/// How to log in to a server that asks for OAuth.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Logging in to the server")]
pub(crate) struct Login {
    /// Be this client, which was registered by hand; its secret is read from MCP_SESSION_CLIENT_SECRET
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Prove the client with this private key in PEM, in place of a secret
    #[arg(long, value_name = "FILE", requires = "client_id")]
    client_key: Option<PathBuf>,
    /// The algorithm of --client-key
    #[arg(long, value_name = "NAME", default_value = "RS256")]
    client_key_algorithm: String,
    /// Act for the client itself, with no user and no browser
    #[arg(long, requires = "client_id")]
    client_credentials: bool,
    /// Use no authorization server but this one
    #[arg(long, value_name = "URL")]
    client_issuer: Option<String>,
    /// The URL of a client ID metadata document
    #[arg(long, value_name = "URL")]
    client_metadata_url: Option<String>,
    /// Ask for these scopes, in place of all that the server lists
    #[arg(long = "scope", value_name = "SCOPES")]
    scopes: Vec<String>,
    /// Take the browser's answer at exactly this loopback URL, and not on any free port
    #[arg(long, value_name = "URL")]
    redirect_uri: Option<String>,
    /// Leave out the `resource` parameter, which some providers refuse
    #[arg(long)]
    no_resource: bool,
    /// Print the login's URL, and open no browser
    #[arg(long)]
    no_browser: bool,
    /// Use saved tokens, but fail where a login is needed
    #[arg(long)]
    no_login: bool,
    /// How long a login may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    login_timeout: u64,
    /// Keep tokens here, and not in ~/.mcp-session/tokens
    #[arg(long, value_name = "FOLDER", env = "MCP_SESSION_TOKEN_DIR")]
    token_dir: Option<PathBuf>,
    /// Let a public server send the login to private and loopback addresses
    #[arg(long)]
    danger_allow_private_addresses: bool,
}

impl Login {
    pub(crate) fn oauth(&self) -> Result<OAuth> {
        let credentials = self.credentials()?;
        let opens_browser = !self.no_browser;
        let mut oauth = OAuth::new()
            .open_with(move |login| {
                show(login, opens_browser);
                Ok(())
            })
            .configure(|config| {
                config.credentials = credentials;
                config.use_client_credentials = self.client_credentials;
                config.issuer = self.client_issuer.clone();
                config.client_metadata_url = self.client_metadata_url.clone();
                config.send_resource = !self.no_resource;
                config.may_log_in = !self.no_login;
                config.login_timeout = Duration::from_secs(self.login_timeout);
                if !self.scopes.is_empty() {
                    config.scopes = Some(Scopes::from_iter(&self.scopes));
                }
            });
        if let Some(uri) = &self.redirect_uri {
            oauth = oauth.redirect_uri(uri);
        }
        if let Some(folder) = &self.token_dir {
            oauth = oauth.store(FileStore::new(folder));
        }
        if self.danger_allow_private_addresses {
            oauth = oauth.danger_allow_private_addresses();
        }
        Ok(oauth)
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        let Some(client_id) = &self.client_id else {
            return Ok(None);
        };
        let mut credentials = Credentials::new(client_id);
        if let Some(path) = &self.client_key {
            let pem = std::fs::read_to_string(path)
                .with_context(|| format!("--client-key {}", path.display()))?;
            credentials = credentials.key(PrivateKey::from_pem(&pem, &self.client_key_algorithm)?);
        } else if let Ok(secret) = std::env::var(CLIENT_SECRET) {
            credentials = credentials.secret(secret);
        }
        Ok(Some(credentials))
    }
}

/// The URL is always printed, so a machine with no browser is no reason to fail.
fn show(login: &Authorization, opens_browser: bool) {
    // A host may have closed our standard error.
    let _ = writeln!(std::io::stderr(), "To log in, open {}", login.url());
    if opens_browser && let Err(error) = oauth::open_in_browser(login) {
        tracing::debug!(%error, "the user must open the URL");
    }
}

pub(crate) async fn log_in(Arguments { url, access }: Arguments) -> Result<ExitCode> {
    let options = access.options(Some(&url))?;
    oauth::log_in(Tokio::current(), &url, &options).await?;
    print("logged in");
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn log_out(Arguments { url, access }: Arguments) -> Result<ExitCode> {
    let options = access.options(Some(&url))?;
    oauth::log_out(Tokio::current(), &url, &options).await?;
    print("logged out");
    Ok(ExitCode::SUCCESS)
}
