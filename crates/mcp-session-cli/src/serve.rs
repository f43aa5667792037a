//! `mcp-session serve`: puts one server, or each server of a host's configuration, on a URL.

mod access;
mod issuer;
mod routes;

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mcp_session_tokio::client::{Options, Revision};
use mcp_session_tokio::relay::Relay;
use mcp_session_tokio::server_list::{self, Address};
use mcp_session_tokio::{Config, Fallback, Response, Server, Stats, TaskSettings, bind, serve};

use self::access::Policy;
use self::routes::Routes;
use crate::relay;
use crate::signals::Stop;
use crate::target::{Access, Target};
use crate::terminal::print;

#[derive(clap::Args)]
#[command(
    mut_group("target", |group| group.arg("config")),
    after_help = "Examples:
  mcp-session serve -- npx -y @modelcontextprotocol/server-everything
  mcp-session serve http://127.0.0.1:8000/sse
  mcp-session serve --config .vscode/mcp.json
  MCP_SESSION_TOKEN=secret mcp-session serve --listen 0.0.0.0:8808 -- uvx mcp-server-time"
)]
pub(crate) struct Arguments {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8808")]
    listen: String,
    /// Serve each server in this file of Claude Desktop, Cursor or VS Code, at /NAME/mcp
    #[arg(long, value_name = "FILE", conflicts_with_all = ["headers", "env", "cwd"])]
    config: Option<PathBuf>,
    /// Serve at this path too
    #[arg(long, value_name = "PATH", conflicts_with = "config")]
    path: Vec<String>,
    /// The path that answers 200 while the program is serving, and 503 while it drains
    #[arg(long, value_name = "PATH", default_value = "/health")]
    health_path: String,
    /// Serve statistics for Prometheus at this path, such as /metrics, with no authentication
    #[arg(long, value_name = "PATH")]
    metrics_path: Option<String>,
    /// The path that HTTP+SSE clients POST to, behind a proxy that adds a prefix
    #[arg(long, value_name = "PATH", conflicts_with = "config")]
    public_path: Option<String>,
    /// Guesses for HTTP+SSE requests that name no session: any of cookie,principal,sole,peer,adopt
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    fallback: Vec<Fallback>,
    /// Make no tasks of the long calls of 2026-07-28 clients, so that a broken connection cancels them. A server's own tasks still cross
    #[arg(long)]
    no_tasks: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    policy: access::Arguments,
    #[command(flatten)]
    oauth: issuer::Arguments,
    #[command(flatten)]
    children: Children,
    #[command(flatten)]
    access: Access,
    /// Pass this header of each client on to a URL, such as Authorization
    #[arg(long, value_name = "NAME", help_heading = "Reaching the server")]
    pass_header: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Children")]
struct Children {
    /// The most processes of one server [default: 32], or sessions with a URL [default: 4096]
    #[arg(long, value_name = "N")]
    max_children: Option<NonZeroUsize>,
    /// End a child, and its session, after so long with no call or open stream [default: 30m, or 24h for a URL]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,
    /// How long a server has to answer its handshake [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    start_timeout: Option<Duration>,
    /// Set this variable for the command
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_variable, conflicts_with = "url")]
    env: Vec<(String, String)>,
    /// Run the command in this folder
    #[arg(long, value_name = "DIR", conflicts_with = "url")]
    cwd: Option<PathBuf>,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let addresses: Vec<SocketAddr> = arguments
        .listen
        .to_socket_addrs()
        .with_context(|| format!("--listen {} is not HOST:PORT", arguments.listen))?
        .collect();
    let has_issuer = arguments.oauth.requires_tokens();
    ensure!(
        !(has_issuer && arguments.passes_authorization()),
        "with --issuer, a client's token is for this server alone, so Authorization cannot be passed on"
    );
    let policy = Arc::new(arguments.policy.policy(&addresses, has_issuer)?);
    let mut config = arguments.server_config();
    let routes = arguments.routes(&config, &policy)?;
    config.paths = routes.paths();

    let listener =
        bind(&addresses[..]).with_context(|| format!("cannot listen on {}", arguments.listen))?;
    let address = listener.local_addr()?;
    let has_several = arguments.config.is_some();
    let mut builder = Server::builder(config, routes.clone())
        .route(&arguments.health_path, async |server, _, _| health(&server));
    builder = match arguments.oauth.resource_server(address, has_several)? {
        Some(resource_server) => builder.oauth(resource_server),
        None => builder.authenticate(async move |head| policy.authenticate(head).await),
    };
    if let Some(path) = &arguments.metrics_path {
        builder = builder.route(path, async |server, _, _| {
            Response::new(200).body(Stats::PROMETHEUS_TYPE, server.stats().prometheus())
        });
    }
    if !arguments.no_tasks {
        builder = builder.tasks(TaskSettings::default());
    }
    let server = builder.build();

    let mut stop = Stop::new()?;
    let origin = format!("http://{address}");
    print(format_args!("listening on {origin}/mcp"));
    for path in routes.named_paths() {
        print(format_args!("serving {origin}{path}"));
    }
    let stopping = async {
        stop.requested().await;
        server.shut_down();
        // A second signal does not wait for the running calls.
        stop.requested().await;
    };
    let served = tokio::select! {
        served = serve(listener, server.clone()) => served,
        () = stopping => Ok(()),
    };
    routes.close().await;
    served?;
    Ok(ExitCode::SUCCESS)
}

fn health(server: &Server) -> Response {
    if server.is_draining() {
        Response::new(503).body("text/plain", "draining\n")
    } else {
        Response::new(200).body("text/plain", "ok\n")
    }
}

impl Arguments {
    fn server_config(&self) -> Config {
        let mut config = relay::server_config();
        config.paths.extend_from_slice(&self.path);
        config.public_path.clone_from(&self.public_path);
        config.fallbacks.clone_from(&self.fallback);
        config.allowed_hosts.clone_from(&self.policy.allow_host);
        config.allowed_origins.clone_from(&self.policy.allow_origin);
        config.allowed_hosts_label = "--allow-host";
        config.allowed_origins_label = "--allow-origin";
        config
    }

    fn routes(&self, config: &Config, policy: &Policy) -> Result<Routes> {
        let Some(file) = &self.config else {
            let relay = self.relay(self.address()?, policy)?;
            return Ok(Routes::single(&config.paths, relay));
        };
        let entries = server_list::read(file).with_context(|| file.display().to_string())?;
        ensure!(
            !entries.is_empty(),
            "{} has no enabled server under `mcpServers` or `servers`",
            file.display()
        );
        let mut relays = Vec::new();
        for entry in entries {
            ensure!(
                !entry.name.trim_matches(['.', '/']).is_empty(),
                "the server {:?} needs a name that can be part of a URL",
                entry.name
            );
            relays.push((entry.name, self.relay(entry.address, policy)?));
        }
        Ok(Routes::named(relays))
    }

    /// The server that the command line names.
    fn address(&self) -> Result<Address> {
        let mut address = self.target.address();
        if let Address::Program(program) = &mut address {
            ensure!(
                self.access.headers.is_empty(),
                "--header is for a URL; to give a command a secret, use --env"
            );
            for (name, value) in &self.children.env {
                program.environment.insert(name.into(), Some(value.into()));
            }
            if let Some(directory) = &self.children.cwd {
                ensure!(
                    directory.is_dir(),
                    "--cwd {} is not a folder",
                    directory.display()
                );
                program.directory = Some(directory.clone());
            }
        }
        Ok(address)
    }

    fn relay(&self, mut address: Address, policy: &Policy) -> Result<Relay> {
        let options = match &mut address {
            // Where callers bring their own credentials, one who brings none must not get this user's login.
            Address::Url { .. } if self.passes_authorization() => self.options(None)?,
            Address::Url { url, .. } => self.options(Some(url))?,
            Address::Program(program) => {
                policy.withhold_tokens(program);
                self.options(None)?
            }
        };
        let mut target = relay::target(address, options);
        for name in &self.pass_header {
            target = target.pass_header(name);
        }
        if let Some(max) = self.children.max_children {
            target = target.max_backends(max.get());
        }
        if let Some(timeout) = self.children.idle_timeout {
            target = target.idle_timeout(timeout);
        }
        Ok(Relay::new(target))
    }

    fn passes_authorization(&self) -> bool {
        let mut names = self.pass_header.iter();
        names.any(|name| name.eq_ignore_ascii_case("authorization"))
    }

    fn options(&self, url: Option<&str>) -> Result<Options> {
        Ok(self.access.options(url)?.configure(|config| {
            config.handshake_timeout = self.children.start_timeout.unwrap_or(relay::START_TIMEOUT);
            // The server is close by, so a session's resumption is worth less than leaving messages as they are.
            if config.revision == Revision::PreferSession {
                config.revision = Revision::Newest;
            }
        }))
    }
}

/// Such as `90s` or `1h 30m`. A bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}

fn parse_variable(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
