//! An agent's host, with a person at the terminal in the model's place.
//!
//! ```sh
//! agent-host .vscode/mcp.json
//! ```
//!
//! It connects to each server of the file, and shows its tools whenever they change. Type
//! `SERVER TOOL {"argument": 1}` to call a tool, or `SERVER URI` to read a resource.
//!
//! This file is all that deals with the servers. `terminal.rs` deals with the person.

mod terminal;

use std::collections::BTreeMap;

use mcp_session_tokio::client::{Client, OAuth, Options, Subscription, json};
use mcp_session_tokio::server_list;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args().nth(1).ok_or("usage: agent-host FILE")?;
    let options = Options::new()
        .oauth(OAuth::new())
        .on_request(json!({ "elicitation": {} }), terminal::ask);

    let mut clients = BTreeMap::new();
    for entry in server_list::read(file)? {
        match Client::open(&entry.address, options.clone()).await {
            Ok(client) => {
                tokio::spawn(follow_tools(entry.name.clone(), client.clone()));
                clients.insert(entry.name, client);
            }
            Err(error) => println!("{} is left out: {error}", entry.name),
        }
    }

    while let Some((client, request)) = terminal::next_request(&clients).await {
        terminal::show_outcome(client.start(request).finish().await);
    }
    for client in clients.values() {
        client.close().await;
    }
    Ok(())
}

async fn follow_tools(name: String, client: Client) {
    if let Err(error) = client.subscribe(Subscription::lists()).await {
        println!("{name} will not tell of changes: {error}");
    }
    terminal::show_tools(&name, client.list("tools/list").await);
    while let Some(event) = client.next_event().await {
        if event.outdates("tools/list") {
            terminal::show_tools(&name, client.list("tools/list").await);
        }
    }
}
