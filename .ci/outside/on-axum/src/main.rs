//! An axum application with an rmcp handler, and middleware that authenticates.

use axum::{extract::Request, http::StatusCode, middleware::map_request};
use mcp_session_rmcp::Rmcp;
use mcp_session_tower::{Call, Caller, McpService, Server};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::ProgressNotificationParam;
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, schemars, tool, tool_handler, tool_router};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Count {
    n: u32,
}

struct Counter;

#[tool_router]
impl Counter {
    #[tool(description = "Counts to n")]
    async fn count(
        &self,
        Parameters(Count { n }): Parameters<Count>,
        context: RequestContext<RoleServer>,
    ) -> String {
        if let Some(token) = context.meta.get_progress_token() {
            for step in 1..=n {
                let _ = context
                    .peer
                    .notify_progress(ProgressNotificationParam::new(token.clone(), step.into()))
                    .await;
            }
        }
        format!(
            "{n} for {}",
            context
                .extensions
                .get::<Call>()
                .and_then(|call| call.principal())
                .unwrap_or("nobody")
        )
    }
}

#[tool_handler]
impl ServerHandler for Counter {}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    if request
        .headers()
        .get("authorization")
        .is_none_or(|value| value != "Bearer secret")
    {
        return Err(StatusCode::UNAUTHORIZED);
    }
    request.extensions_mut().insert(Caller::new("alice"));
    Ok(request)
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let handler = Rmcp::new(|| Ok(Counter));
    let service = McpService::new(Server::new(handler.config()?, handler));
    let app = axum::Router::new()
        .nest_service("/api/mcp", service)
        .layer(map_request(authenticate));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}/api/mcp", listener.local_addr()?);
    axum::serve(listener, app).await
}
