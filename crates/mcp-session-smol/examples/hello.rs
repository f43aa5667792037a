//! A server with one tool, at `http://127.0.0.1:8808/mcp`.

use mcp_session_smol::{
    Call, Config, Progress, Reply, Router, RpcError, Server, Tool, bind, json, serve, smol,
};

#[derive(serde::Deserialize)]
struct Greet {
    name: String,
}

async fn greet(call: Call, Greet { name }: Greet) -> Result<Reply, RpcError> {
    call.progress(Progress::new(1).of(1)).await?;
    Ok(Reply::text(format!("Hello, {name}!")))
}

fn main() -> std::io::Result<()> {
    let schema = json!({ "type": "object", "properties": { "name": { "type": "string" } }, "required": ["name"] });
    let tools = Router::new().tool(Tool::new("greet", "Greets someone", schema), greet);
    smol::block_on(serve(
        bind("127.0.0.1:8808")?,
        Server::new(Config::new("hello", "1.0.0"), tools),
    ))
}
