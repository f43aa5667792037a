//! The demo client.

mod conformance;
#[cfg(feature = "oauth")]
mod login;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;
use mcp_session_smol::{Smol, smol};
use mcp_session_std::Threads;
use mcp_session_tokio::Tokio;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Calls a tool on any Model Context Protocol server.
#[derive(Parser)]
struct Arguments {
    /// The adapter to run on
    #[arg(long, value_enum, default_value = "tokio", global = true)]
    runtime: everything::Runtime,
    /// What to log, such as `debug`
    #[arg(
        long,
        value_name = "FILTER",
        env = "RUST_LOG",
        default_value = "info",
        global = true
    )]
    log: Targets,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Call a tool, and print its progress and its outcome as lines of JSON
    Call {
        /// Speak this revision only, such as 2026-07-28
        #[arg(long, value_parser = revision)]
        revision: Option<Version>,
        /// Go straight to HTTP+SSE
        #[arg(long)]
        sse: bool,
        /// Send this header too, as `NAME: VALUE`
        #[arg(long, value_parser = header)]
        header: Vec<(String, String)>,
        tool: String,
        #[arg(value_name = "ARGS_JSON")]
        arguments: String,
        /// The server's http, https, ws or wss URL
        #[arg(required_unless_present = "program", conflicts_with = "program")]
        url: Option<String>,
        /// Or a server to start, and to speak to over stdio
        #[arg(last = true, value_name = "COMMAND")]
        program: Vec<String>,
    },
    /// Play the conformance suite's client scenario that MCP_CONFORMANCE_SCENARIO names
    Conformance { url: String },
}

fn revision(name: &str) -> Result<Version, &'static str> {
    Version::parse(name).ok_or("no such revision")
}

fn header(line: &str) -> Result<(String, String), &'static str> {
    line.split_once(':')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as `NAME: VALUE`")
}

fn main() -> std::io::Result<ExitCode> {
    let Arguments {
        runtime,
        log,
        command,
    } = Arguments::parse();
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(std::io::stderr))
        .with(log)
        .init();
    let outcome = match runtime {
        everything::Runtime::Tokio => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(run::<Tokio>(command)),
        everything::Runtime::Smol => smol::block_on(run::<Smol>(command)),
        everything::Runtime::Std => mcp_session_std::block_on(run::<Threads>(command)),
    };
    let Err(error) = outcome else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut report = error.rpc().map_or_else(|| json!({}), |error| json!(error));
    report["message"] = error.to_string().into();
    report["may_have_run"] = error.may_have_run().into();
    print("error", report);
    Ok(ExitCode::FAILURE)
}

async fn run<R: Runtime + Default>(command: Command) -> Result<(), Error> {
    match command {
        Command::Conformance { url } => conformance::play::<R>(&url).await,
        Command::Call {
            revision,
            sse,
            header,
            tool,
            arguments,
            url,
            program,
        } => {
            let arguments = Json::new(&arguments)
                .map_err(|fault| Error::Invalid(format!("ARGS_JSON: {fault}")))?;
            let options = Options::new()
                .client_info("everything-client", env!("CARGO_PKG_VERSION"))
                .configure(|config| {
                    config.revision = revision.map(Revision::Exactly).unwrap_or_default();
                    config.force_http_sse = sse;
                    config.headers = header;
                });
            let client = match url {
                Some(url) => Client::<R>::connect_with(&url, options).await?,
                None => {
                    let mut command = std::process::Command::new(&program[0]);
                    command.args(&program[1..]);
                    Client::spawn(command, options).await?
                }
            };
            eprintln!(
                "speaking {:?} at {}",
                client.server().dialect(),
                client.server().version()
            );
            let outcome = client
                .call_tool_with_progress(&tool, arguments, |step| {
                    print("progress", step.progress())
                })
                .await;
            // In valid JSON a line break can only be white space.
            let outcome = outcome
                .map(|reply| print("result", reply.json().text().replace(['\r', '\n'], " ")));
            client.close().await;
            outcome
        }
    }
}

/// A reader that has gone, such as `head`, is no reason to fail the call.
fn print(key: &str, json: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{{\"{key}\": {json}}}");
}
