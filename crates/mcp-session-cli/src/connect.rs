//! `mcp-session connect`: a stdio server that stands for another.

use std::process::ExitCode;

use anyhow::Result;
use mcp_session_tokio::relay::Relay;
use mcp_session_tokio::{Server, serve_stdio};

use crate::relay::{self, FOREVER};
use crate::signals::Stop;
use crate::target::{Access, Target};

#[derive(clap::Args)]
#[command(after_help = r#"In a host's configuration:
  "command": "mcp-session",
  "args": ["connect", "https://example.com/mcp", "--header", "Authorization: Bearer ${TOKEN}"],
  "env": {"TOKEN": "..."}"#)]
pub(crate) struct Arguments {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    access: Access,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = arguments.access.options(arguments.target.url.as_deref())?;
    // The host may leave us idle for days, and a login or a first download may take minutes.
    let options = options.configure(|config| config.handshake_timeout = relay::START_TIMEOUT);
    let target = relay::target(arguments.target.address(), options);
    let relay = Relay::new(target.idle_timeout(FOREVER));
    let server = Server::new(relay::server_config(), relay.clone());

    let mut stop = Stop::new()?;
    let served = tokio::select! {
        served = serve_stdio(server) => served,
        // A host that sends a signal is not waiting for any call.
        () = stop.requested() => Ok(()),
    };
    relay.close().await;
    served?;
    Ok(ExitCode::SUCCESS)
}
