//! The demo server.

use std::error::Error;
use std::num::NonZeroUsize;

use clap::{CommandFactory, Parser, error::ErrorKind};
use everything::Runtime;
use mcp_session_driver::{Caller, Fallback, RequestHead, Response, Router, Server, bind, json};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Serves every revision of the Model Context Protocol on one URL.
#[derive(Parser)]
struct Options {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8808")]
    listen: String,
    /// Serve standard input and output instead
    #[arg(long)]
    stdio: bool,
    /// The adapter to run on
    #[arg(long, value_enum, default_value = "tokio")]
    runtime: Runtime,
    /// What speaks HTTP
    #[arg(long, value_enum, default_value = "own")]
    host: Host,
    /// How the tools are written
    #[arg(long, value_enum, default_value = "router")]
    handler: Tools,
    /// Worker threads of tokio or smol [default: one per usable core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Guesses for requests that name no session: any of cookie,principal,sole,peer,adopt
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    fallback: Vec<Fallback>,
    /// Issue no sessions for Streamable HTTP
    #[arg(long)]
    stateless: bool,
    /// Require `Authorization: Bearer NAME`; NAME is the principal
    #[arg(long)]
    auth_demo: bool,
    /// The path that HTTP+SSE clients POST to, behind a proxy that adds a prefix
    #[arg(long, value_name = "PATH")]
    public_path: Option<String>,
    /// Add this many made-up tools, for a long `tools/list`
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        conflicts_with = "handler"
    )]
    extra_tools: u16,
    /// Add the tool `checked_echo`, whose schema is large and nested
    #[arg(long, conflicts_with = "handler")]
    large_schema: bool,
    /// Also allow this web origin
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Also allow this name in the Host header
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    #[cfg(feature = "oauth")]
    #[command(flatten)]
    oauth: everything::IssuerOptions,
    #[cfg(feature = "store")]
    #[command(flatten)]
    store: everything::StoreOptions,
    /// What to log, such as `debug`
    #[arg(
        long,
        value_name = "FILTER",
        env = "RUST_LOG",
        default_value = "info,rmcp=warn,mcp_session_driver::spans=off"
    )]
    log: Targets,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Host {
    /// The library's own HTTP/1.1
    Own,
    /// axum, through the tower entry
    Axum,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Tools {
    /// With the library's router
    Router,
    /// With rmcp's macros; the demo's own four tools only
    Rmcp,
}

impl Options {
    fn check(&self) -> Result<(), String> {
        for (chosen, flag, feature, built) in [
            (
                self.host == Host::Axum,
                "--host",
                "axum",
                cfg!(feature = "axum"),
            ),
            (
                self.handler == Tools::Rmcp,
                "--handler",
                "rmcp",
                cfg!(feature = "rmcp"),
            ),
        ] {
            if chosen && !built {
                return Err(format!(
                    "`{flag} {feature}` needs a build with `--features {feature}`"
                ));
            }
            if chosen && self.runtime != Runtime::Tokio {
                return Err(format!("`{flag} {feature}` needs `--runtime tokio`"));
            }
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    options.check().unwrap_or_else(|message| {
        Options::command()
            .error(ErrorKind::InvalidValue, message)
            .exit()
    });
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(std::io::stderr))
        .with(options.log.clone())
        .init();

    let server = build(&options)?;
    let draining = server.clone();
    ctrlc::set_handler(move || draining.shut_down())?;
    let threads = options
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    if options.stdio {
        return Ok(options.runtime.serve_stdio(threads, server)?);
    }
    let listener = bind(&options.listen)
        .map_err(|error| format!("cannot listen on {}: {error}", options.listen))?;
    let url = format!("http://{}/mcp", listener.local_addr()?);
    println!("listening on {url}");
    print_hints(&url, options.auth_demo);
    #[cfg(feature = "axum")]
    if options.host == Host::Axum {
        return Ok(everything::serve_with_axum(threads, listener, server)?);
    }
    Ok(options.runtime.serve(threads, listener, server)?)
}

fn build(options: &Options) -> Result<Server, Box<dyn Error>> {
    let mut config = everything::config();
    config.fallbacks.clone_from(&options.fallback);
    config.issue_sessions = !options.stateless;
    config.public_path.clone_from(&options.public_path);
    config.allowed_origins.clone_from(&options.allow_origin);
    config.allowed_hosts.clone_from(&options.allow_host);
    let builder = match options.handler {
        #[cfg(feature = "rmcp")]
        Tools::Rmcp => Server::builder(config, everything::rmcp_handler()),
        _ => Server::builder(config, router(options)),
    };
    #[cfg(feature = "oauth")]
    let builder = options.oauth.add_to(builder, options.runtime)?;
    #[cfg(feature = "tasks")]
    let builder = builder.tasks(mcp_session_driver::TaskSettings::default());
    #[cfg(feature = "store")]
    let builder = options
        .store
        .add_to(builder)
        .map_err(|error| format!("cannot open the store: {error}"))?;
    Ok(if options.auth_demo {
        builder.authenticate(token_as_name)
    } else {
        builder
    }
    .build())
}

fn router(options: &Options) -> Router {
    let router = everything::add_made_up_tools(everything::router(), options.extra_tools);
    if options.large_schema {
        return everything::add_large_schema(router);
    }
    router
}

async fn token_as_name(head: RequestHead) -> Result<Caller, Response> {
    head.bearer_token().map(Caller::new).ok_or_else(|| {
        let error = json!({ "jsonrpc": "2.0", "error": { "code": -32600, "message": "send `Authorization: Bearer NAME`" } });
        Response::new(401).header("www-authenticate", "Bearer").body("application/json", error.to_string())
    })
}

fn print_hints(url: &str, auth: bool) {
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "echo", "arguments": { "text": "hello" } } });
    let credentials = if auth {
        " -H 'Authorization: Bearer alice'"
    } else {
        ""
    };
    eprintln!("Try it:\n  curl {url}{credentials} -H 'Content-Type: application/json' -d '{call}'");
    eprintln!(
        "Or add it to a client:\n  {}",
        json!({ "mcpServers": { "everything": { "url": url } } })
    );
}
