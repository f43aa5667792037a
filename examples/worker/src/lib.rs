//! An MCP server to deploy on Cloudflare Workers. The steps are in `docs/workers.md`.
#![cfg(target_arch = "wasm32")]

use std::time::Duration;

use mcp_session_workers::{Call, Config, Progress, Reply, Router, RpcError, Server, Tool, json};
use serde::Deserialize;
use worker::{Context, Env, Request, Response, event};

#[derive(Deserialize)]
struct Countdown {
    seconds: u8,
}

async fn countdown(call: Call, Countdown { seconds }: Countdown) -> Result<Reply, RpcError> {
    for elapsed in 1..=seconds {
        call.sleep(Duration::from_secs(1)).await?;
        call.progress(Progress::new(elapsed).of(seconds)).await?;
    }
    Ok(Reply::text("lift-off"))
}

#[derive(Deserialize)]
struct Note {
    text: String,
}

/// The notes are stored with the session, so they outlast a deploy.
async fn note(call: Call, Note { text }: Note) -> Result<Reply, RpcError> {
    let Some(session) = call.session() else {
        return Ok(Reply::tool_error(
            "notes need a session, which this client's revision does not have",
        ));
    };
    let notes = format!("{}{text}\n", String::from_utf8_lossy(&session.value()));
    session.set_value(notes.as_bytes())?;
    Ok(Reply::text(notes))
}

fn server(env: &Env) -> worker::Result<Server> {
    let takes = |name: &str, schema| json!({ "type": "object", "properties": { name: schema }, "required": [name] });
    let seconds = takes(
        "seconds",
        json!({ "type": "integer", "minimum": 0, "maximum": 255 }),
    );
    let text = takes("text", json!({ "type": "string" }));
    let tools = Router::new()
        .tool(
            Tool::new("countdown", "Counts down, and reports progress", seconds),
            countdown,
        )
        .tool(
            Tool::new(
                "note",
                "Adds a note, and gives all of this session's notes",
                text,
            ),
            note,
        );

    let mut config = Config::new("mcp-worker", env!("CARGO_PKG_VERSION"));
    // Cloudflare sends a Worker only the requests for its own host names.
    config.allowed_hosts.push("*".into());
    Server::new(env, config, tools)
}

mcp_session_workers::session_object!(McpSession, server);

#[event(fetch)]
async fn fetch(request: Request, env: Env, context: Context) -> worker::Result<Response> {
    server(&env)?.fetch(request, context).await
}
