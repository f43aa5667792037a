//! The arguments that name a server and say how to reach it, which the commands share.

use std::ffi::OsString;

use anyhow::{Context, Result};
use mcp_session_core::client::Origin;
use mcp_session_tokio::client::{Client, Options, Revision, Version};
use mcp_session_tokio::server_list::{Address, Program, expand_variables};

use crate::login::Login;
use crate::relay::START_TIMEOUT;

/// A URL, or a command after `--`.
#[derive(clap::Args)]
#[group(id = "target", required = true, multiple = false)]
pub(crate) struct Target {
    /// The server's http, https, ws or wss URL
    #[arg(value_parser = parse_url)]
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
            let value = expand_variables(value).with_context(|| format!("--header {name}"))?;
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
    pub(crate) fn address(&self) -> Address {
        match &self.url {
            Some(url) => Address::Url {
                url: url.clone(),
                headers: Vec::new(),
            },
            None => Address::Program(Program {
                name: self.command[0].clone(),
                arguments: self.command[1..].to_vec(),
                ..Program::default()
            }),
        }
    }

    /// Connects to the URL, or starts the command.
    pub(crate) async fn connect(
        &self,
        mut options: Options,
    ) -> Result<Client, mcp_session_tokio::client::Error> {
        if self.url.is_none() {
            options = options.configure(|config| config.handshake_timeout = START_TIMEOUT);
        }
        Client::open(&self.address(), options).await
    }
}

fn parse_url(text: &str) -> Result<String, &'static str> {
    match Origin::of(text) {
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err(
            "a URL starts with http://, https://, ws:// or wss://, and a command goes after `--`",
        ),
    }
}

fn parse_revision(name: &str) -> Result<Version, String> {
    Version::parse(name).ok_or_else(|| {
        let known = Version::ALL.map(Version::as_str);
        format!("the revisions are {}", known.join(", "))
    })
}
