//! An rmcp handler on mcp-session's transport.

use std::sync::atomic::{AtomicU32, Ordering};

use mcp_session_rmcp::Rmcp;
use rmcp::{ServerHandler, tool, tool_handler, tool_router};

#[derive(Default)]
struct Counter(AtomicU32);

#[tool_router]
impl Counter {
    #[tool(description = "Counts this session's calls")]
    fn increment(&self) -> String {
        (self.0.fetch_add(1, Ordering::Relaxed) + 1).to_string()
    }
}

#[tool_handler]
impl ServerHandler for Counter {}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let handler = Rmcp::new(|| Ok(Counter::default()));
    let server = mcp_session_tokio::Server::new(handler.config()?, handler);
    mcp_session_tokio::serve(mcp_session_tokio::bind("127.0.0.1:8808")?, server).await
}
