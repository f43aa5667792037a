//! The arguments that name a server and say how to reach it, which the commands share.

use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use mcp_session_tokio::client::{Client, Options, Revision, Version};

use crate::login::Login;
use crate::variables;

/// Variables that start like this are the program's own settings, and can hold its secrets.
const OWN_VARIABLES: &str = "MCP_SESSION_";

/// A URL, or a command after `--`.
#[derive(clap::Args)]
#[group(id = "target", required = true, multiple = false)]
pub(crate) struct Target {
    /// The server's http, https, ws or wss URL
    pub(crate) url: Option<String>,
    /// Or the command that starts a stdio server
    #[arg(last = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
}

/// How to speak to the server.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reaching the server")]
pub(crate) struct Access {
    /// Send this header to a URL; ${VAR} in it is read from the environment
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    pub(crate) headers: Vec<String>,
    /// Speak only this revision to the server, such as 2026-07-28
    #[arg(long, value_name = "DATE", value_parser = parse_revision)]
    pub(crate) revision: Option<Version>,
    #[command(flatten)]
    login: Login,
}

impl Access {
    /// The headers, with their variables expanded.
    pub(crate) fn headers(&self) -> Result<Vec<(String, String)>> {
        // The errors do not quote the argument, since it may hold a secret.
        let parse = |line: &String| {
            let (name, value) = line
                .split_once(':')
                .context("write each --header as 'Name: value'")?;
            let value = variables::expand(value, variables::from_environment)
                .with_context(|| format!("--header {name}"))?;
            Ok((name.trim().to_owned(), value.trim().to_owned()))
        };
        self.headers.iter().map(parse).collect()
    }

    /// The client's settings. Every command gets them here, with the URL if the server has one.
    pub(crate) fn options(&self, url: Option<&str>) -> Result<Options> {
        let mut options = Options::new();
        for (name, value) in self.headers()? {
            options = options.header(&name, &value);
        }
        if url.is_some() {
            options = options.oauth(self.login.oauth()?);
        }
        if let Some(version) = self.revision {
            options = options.revision(Revision::Exactly(version));
        }
        Ok(options)
    }
}

impl Target {
    /// Connects to the URL, or starts the command.
    pub(crate) async fn connect(
        &self,
        options: Options,
    ) -> Result<Client, mcp_session_tokio::client::Error> {
        match &self.url {
            Some(url) => Client::connect_with(url, options).await,
            None => {
                let mut command = child_command(&self.command[0]);
                command.args(&self.command[1..]);
                Client::spawn(command, options).await
            }
        }
    }
}

/// The command for a stdio server, without this program's own variables.
pub(crate) fn child_command(program: &OsStr) -> Command {
    // `Command` would try only `.exe`, and `npx` is `npx.cmd`.
    #[cfg(windows)]
    let program = which::which(program).unwrap_or_else(|_| program.into());
    let mut command = Command::new(program);
    command.stderr(Stdio::inherit());
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with(OWN_VARIABLES) {
            command.env_remove(name);
        }
    }
    command
}

fn parse_revision(name: &str) -> Result<Version, String> {
    Version::parse(name).ok_or_else(|| {
        let known = Version::ALL.map(Version::as_str);
        format!("the revisions are {}", known.join(", "))
    })
}
