//! Who may use the server.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mcp_session_tokio::server_list::{Program, expand_variables};
use mcp_session_tokio::{Caller, RequestHead, Response, json};
use subtle::ConstantTimeEq;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Who may call")]
pub(super) struct Arguments {
    /// Require `Authorization: Bearer TOKEN`. Prefer the variable: other users can read a command line
    #[arg(long, env = "MCP_SESSION_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Require one of the tokens in this file, which has a line `NAME TOKEN` for each user
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Serve anyone who can reach the address, even if it is not loopback
    #[arg(long, conflicts_with_all = ["token", "token_file"])]
    no_auth: bool,
    /// Allow this name in the Host header, besides loopback names and IP addresses
    #[arg(long, value_name = "HOST")]
    pub(super) allow_host: Vec<String>,
    /// Allow web pages of this origin to call, besides loopback ones
    #[arg(long, value_name = "ORIGIN")]
    pub(super) allow_origin: Vec<String>,
}

/// With no users, anyone may call.
pub(super) struct Policy {
    users: Vec<User>,
}

struct User {
    name: String,
    token: String,
}

impl Arguments {
    /// The policy for a server that listens on one of `addresses`. If it `has_issuer`, that guards it.
    pub(super) fn policy(&self, addresses: &[SocketAddr], has_issuer: bool) -> Result<Policy> {
        let mut users = Vec::new();
        if let Some(token) = &self.token {
            let token = expand_variables(token).context("--token")?;
            ensure!(!token.trim().is_empty(), "the token is empty");
            users.push(User {
                name: "--token".into(),
                token: token.trim().into(),
            });
        }
        if let Some(file) = &self.token_file {
            users.extend(read_users(file).with_context(|| file.display().to_string())?);
        }
        let public = addresses
            .iter()
            .find(|address| !address.ip().to_canonical().is_loopback());
        if let Some(address) = public
            && users.is_empty()
            && !has_issuer
            && !self.no_auth
        {
            bail!(
                "anyone who can reach {address} could use the server: set MCP_SESSION_TOKEN, --token-file or \
                 --issuer, or pass --no-auth if that is what you want"
            );
        }
        Ok(Policy { users })
    }
}

impl Policy {
    /// Keeps `program` from inheriting any variable that holds a token.
    pub(super) fn withhold_tokens(&self, program: &mut Program) {
        for (name, value) in std::env::vars_os() {
            let value = value.to_string_lossy();
            let value = value.trim().trim_start_matches("Bearer ");
            if self.users.iter().any(|user| user.token == value) {
                program.withhold(name);
            }
        }
    }

    pub(super) async fn authenticate(&self, head: RequestHead) -> Result<Caller, Response> {
        if self.users.is_empty() {
            return Ok(Caller::default());
        }
        let Some(token) = head.bearer_token() else {
            return Err(refusal("Bearer", "send `Authorization: Bearer TOKEN`"));
        };
        let is_theirs = |user: &&User| user.token.as_bytes().ct_eq(token.as_bytes()).into();
        match self.users.iter().find(is_theirs) {
            Some(user) => Ok(Caller::new(&*user.name)),
            None => Err(refusal(
                r#"Bearer error="invalid_token""#,
                "the token is not valid",
            )),
        }
    }
}

fn refusal(challenge: &'static str, message: &str) -> Response {
    let error = json!({ "jsonrpc": "2.0", "error": { "code": -32600, "message": message } });
    Response::new(401)
        .header("www-authenticate", challenge)
        .body("application/json", error.to_string())
}

/// Each line is `NAME TOKEN`, a token alone, a `#` comment or blank.
fn read_users(file: &Path) -> Result<Vec<User>> {
    let text = std::fs::read_to_string(file)?;
    let mut users = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let words: Vec<&str> = line.split_whitespace().collect();
        match words[..] {
            [] => {}
            [first, ..] if first.starts_with('#') => {}
            [token] => users.push(User {
                name: format!("line {number}"),
                token: token.into(),
            }),
            [name, token] => users.push(User {
                name: name.into(),
                token: token.into(),
            }),
            _ => bail!("line {number} is not `NAME TOKEN`"),
        }
    }
    ensure!(!users.is_empty(), "it has no tokens");
    Ok(users)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn policy(flags: &[&str], address: &str) -> Result<Policy> {
        let command = Arguments::augment_args(Command::new("serve").no_binary_name(true));
        let arguments = Arguments::from_arg_matches(&command.get_matches_from(flags))?;
        arguments.policy(&[address.parse()?], false)
    }

    #[test]
    fn an_address_that_is_not_loopback_needs_a_token_or_a_flag() {
        for address in ["0.0.0.0:8808", "[::]:8808"] {
            let refusal = policy(&[], address).err().unwrap();
            assert!(refusal.to_string().contains("--no-auth"), "{refusal}");
            assert!(policy(&["--no-auth"], address).is_ok());
            assert!(policy(&["--token", "secret"], address).is_ok());
            assert!(policy(&["--token", " "], address).is_err());
        }
        for address in ["127.0.0.2:8808", "[::1]:8808", "[::ffff:127.0.0.1]:8808"] {
            assert!(policy(&[], address).is_ok());
        }
    }
}
