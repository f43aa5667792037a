//! An MCP endpoint beside an application's other routes.

use axum::routing::get;
use mcp_session_tower::{Call, Config, McpService, Reply, Router, Server, Tool, Value, json};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let greet = Tool::new("greet", "Says hello", json!({ "type": "object" }));
    let tools = Router::new().tool(greet, async |_: Call, _: Value| Ok(Reply::text("hello")));
    let server = Server::new(Config::new("greeter", "1.0.0"), tools);

    let app = axum::Router::new()
        .route("/health", get("ok"))
        .nest_service("/api/mcp", McpService::new(server.clone()));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:8808").await?;
    let stopped = async move {
        let _ = tokio::signal::ctrl_c().await;
        server.shut_down();
        server.drain().await;
    };
    axum::serve(listener, app)
        .with_graceful_shutdown(stopped)
        .await
}
