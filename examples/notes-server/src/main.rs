//! A server for each user's notes, set up for production.
//!
//! ```sh
//! notes-server 127.0.0.1:8808 https://notes.example.com/mcp https://login.example.com ./data
//! ```
//!
//! This file is all of the set-up. `routes.rs` has the tools, resources and prompt, and `notebook.rs` the notes.

mod notebook;
mod routes;

use std::io::stderr;
use std::time::Duration;

use mcp_session_store::FileStore;
use mcp_session_tokio::oauth::{ResourceServer, ServerConfig};
use mcp_session_tokio::{Config, Response, Server, Stats, bind, json, serve};

use crate::notebook::Notebook;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, address, url, issuer, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: notes-server ADDRESS PUBLIC_URL ISSUER FOLDER".into());
    };
    tracing_subscriber::fmt().with_writer(stderr).init();

    // It lasts as long as the process, so each route can simply hold a reference.
    let notebook = Box::leak(Box::new(Notebook::open(format!("{folder}/notes.json"))?));
    let mut config = Config::new("notes", "1.0.0");
    let resources = json!({ "subscribe": true });
    config.capabilities.insert("resources".into(), resources);

    let server = Server::builder(config, routes::router(notebook))
        .oauth(ResourceServer::new(ServerConfig::new(url, issuer))?)
        .limit_tool_calls(60, Duration::from_secs(60))
        .store(FileStore::open(format!("{folder}/sessions.redb"))?)
        .route("/health", async |server, _, _| {
            Response::new(if server.is_draining() { 503 } else { 200 })
        })
        // Routes need no token, so the proxy in front should keep this one from the public.
        .route("/metrics", async |server, _, _| {
            Response::new(200).body(Stats::PROMETHEUS_TYPE, server.stats().prometheus())
        })
        .build();

    let stopping = server.clone();
    ctrlc::set_handler(move || stopping.shut_down())?;
    let listener = bind(address)?;
    println!("listening on http://{}/mcp", listener.local_addr()?);
    Ok(serve(listener, server).await?)
}
