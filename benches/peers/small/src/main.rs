//! mcp-session's counterpart to the litemcp peer: one tool on std, with no optional feature.

use mcp_session_std::{Config, Reply, Router, Server, Tool, bind, json, serve};

#[derive(serde::Deserialize)]
struct Echo {
    text: String,
}

fn main() -> std::io::Result<()> {
    let schema = json!({ "type": "object", "properties": { "text": { "type": "string" } }, "required": ["text"] });
    let tool = Tool::new("echo", "Returns its text", schema);
    let router = Router::new().tool(tool, |_, Echo { text }| Ok(Reply::text(text)));
    let server = Server::new(Config::new("small", "0.0.0"), router);
    let listener = bind("127.0.0.1:0")?;
    println!("listening on http://{}/mcp", listener.local_addr()?);
    serve(listener, server)
}
