//! A Model Context Protocol server on Cloudflare Workers. The crate is empty on any target but `wasm32`.
#![cfg(target_arch = "wasm32")]
//!
//! One URL serves every revision, over HTTP and WebSocket. Each session lives in a Durable Object, and
//! outlasts hibernation, eviction and deploys. A call that needs no session runs in the Worker itself.
//!
//! ```no_run,standalone_crate
//! use mcp_session_workers::{Call, Config, Progress, Reply, Router, Server, Tool, Value, json};
//! use worker::{Context, Env, Request, Response, Result, event};
//!
//! fn server(env: &Env) -> Result<Server> {
//!     let count = Tool::new("count", "Counts to three", json!({ "type": "object" }));
//!     let tools = Router::new().tool(count, async |call: Call, _: Value| {
//!         for step in 1..=3 {
//!             call.progress(Progress::new(step).of(3)).await?;
//!         }
//!         Ok(Reply::text("done"))
//!     });
//!     let mut config = Config::new("counter", "1.0.0");
//!     config.allowed_hosts.push("mcp.example.com".into());
//!     Server::new(env, config, tools)
//! }
//!
//! mcp_session_workers::session_object!(McpSession, server);
//!
//! #[event(fetch)]
//! async fn fetch(request: Request, env: Env, context: Context) -> Result<Response> {
//!     server(&env)?.fetch(request, context).await
//! }
//! # fn main() {}
//! ```
//!
//! The Worker needs that class, with SQLite storage, bound as `MCP_SESSIONS`; the secret `MCP_STATE_KEY`,
//! of 64 hex digits; and a compatibility date from 2026-11-17.
#![forbid(unsafe_code)]

mod call;
mod exchange;
mod handler;
mod host;
mod identity;
mod journal;
#[cfg(feature = "oauth")]
pub mod oauth;
mod object;
mod platform;
mod server;
mod sockets;
mod upkeep;

pub use call::{Call, Session};
pub use handler::{Handler, LocalFuture, Router};
pub use identity::Identity;
pub use mcp_session_core::server::{
    AskError, CancelReason, Carrier, Change, Config, Content, Fallback, Input, Limits, Message,
    ParsedRequest, Progress, Refusal, Reply, RequestHead, Response, SendError, SessionId,
    SessionInfo, StateKey,
};
pub use mcp_session_core::{Dialect, Json, LogLevel, RpcError, Version};
pub use mcp_session_handler::{Prompt, Resource, Tool};
pub use object::SessionObject;
pub use serde_json::value::RawValue;
pub use serde_json::{Value, json};
pub use server::Server;
