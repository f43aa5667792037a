//! The `mcp-session` program. Each command has a module, with its `Arguments` and its `run`.

#![forbid(unsafe_code)]

mod call;
mod connect;
mod doctor;
mod elicitation;
mod list;
mod logging;
mod login;
mod relay;
mod serve;
mod signals;
mod target;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Puts any Model Context Protocol server on a URL or on stdio, for clients of every revision.
#[derive(Parser)]
#[command(name = "mcp-session", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Logging,
}

#[derive(Subcommand)]
enum Command {
    /// Put a server on a URL, in every dialect
    Serve(Box<serve::Arguments>),
    /// Be a stdio server that stands for a remote one
    Connect(connect::Arguments),
    /// Show a server's name, revision, tools, prompts and resources
    List(list::Arguments),
    /// Call a tool
    Call(call::Arguments),
    /// Say what would break for real clients of a server, and how to mend it
    Doctor(doctor::Arguments),
    /// Log in to a server that uses OAuth, and save its tokens for the other commands
    Login(login::Arguments),
    /// Revoke and forget a server's tokens
    Logout(login::Arguments),
    /// Print the script that completes this program's arguments in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(arguments) => serve::run(*arguments).await,
            Self::Connect(arguments) => connect::run(arguments).await,
            Self::List(arguments) => list::run(arguments).await,
            Self::Call(arguments) => call::run(arguments).await,
            Self::Doctor(arguments) => doctor::run(arguments).await,
            Self::Login(arguments) => login::log_in(arguments).await,
            Self::Logout(arguments) => login::log_out(arguments).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut Arguments::command(),
                    "mcp-session",
                    &mut script,
                );
                terminal::print(String::from_utf8_lossy(&script));
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn main() -> ExitCode {
    let Arguments { command, logging } = Arguments::parse();
    logging.start();
    run(command).unwrap_or_else(|error| {
        eprintln!("error: {}", terminal::printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// One thread is enough: a relayed call costs far less here than in the server behind it.
fn run(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command.run());
    // A thread may still be waiting for the user to type.
    runtime.shutdown_background();
    outcome
}
