//! The part of mcp-session that every runtime shares: the connection loop, locks and wakers around
//! [`mcp_session_core`], the [`Handler`] trait and a small tool [`Router`].
//!
//! Applications depend on an adapter (`mcp-session-tokio`, `-smol` or `-std`), which re-exports all of
//! this. Depend on it directly to write a handler for any runtime, or an adapter: see [`runtime`].
//!
//! ```
//! use mcp_session_driver::{Call, Progress, Reply, Router, Tool, Value, json};
//!
//! fn tools() -> Router {
//!     let tool = Tool::new("count", "Counts to three", json!({ "type": "object" }));
//!     Router::new().tool(tool, async |call: Call, _: Value| {
//!         for step in 1..=3 {
//!             call.progress(Progress::new(step).of(3)).await?;
//!         }
//!         Ok(Reply::text("done"))
//!     })
//! }
//! ```
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `client`, on by default | the module `client` |
//! | `tls` | HTTPS for the client, by rustls |
//! | `oauth` | the module `oauth`: logins for the client, and a resource server |
//! | `relay` | the module `relay`: a handler that passes everything on to another server |
//! | `server-list` | the module `server_list`: reads the `mcpServers` files of hosts |
//! | `websocket` | WebSocket, for servers and clients |
//! | `opentelemetry` | trace context in `_meta`: see [`spans`] |
//! | `tasks`, on by default | the Tasks extension: `Builder::tasks` for servers, and clients that follow a task |
//! | `validation`, on by default | the enforcement of each tool's input and output schema |
//! | `schemars` | `Tool::of`, which derives a tool's schema from the type of its arguments |

#![forbid(unsafe_code)]

mod alarm;
#[cfg(feature = "client")]
pub mod client;
mod clock;
#[cfg(feature = "oauth")]
pub mod oauth;
mod pipe;
#[cfg(feature = "relay")]
pub mod relay;
pub mod runtime;
mod server;
#[cfg(feature = "server-list")]
pub mod server_list;
pub mod spans;
pub mod store;
mod wait;
pub mod wire;

#[doc(inline)]
pub use prelude::*;
pub use server::hosted;

/// What an application needs, for adapters to re-export.
pub mod prelude {
    pub use mcp_session_core::mirror::ParamHeaders;
    pub use mcp_session_core::server::{
        AskError, CallOutcome, CallStats, Caller, CancelReason, Carrier, Change, Config, Content,
        EndReason, Fallback, Gap, Input, Limits, Message, ParsedRequest, Progress, Reason, Refusal,
        Reply, RequestHead, Response, SendError, SessionId, SessionInfo, SharedLimit, StateKey,
    };
    #[cfg(feature = "tasks")]
    pub use mcp_session_core::tasks::{TaskPolicy, TaskSettings};
    pub use mcp_session_core::{Dialect, Json, LogLevel, RpcError, Version};
    pub use mcp_session_handler::{InvalidTool, Prompt, Resource, Tool};
    pub use serde_json::value::RawValue;
    pub use serde_json::{Map, Value, json};

    pub use crate::runtime::BoxFuture;
    pub use crate::server::{
        Builder, Call, Handler, Router, Server, Session, SessionEvent, Stats, Tools, bind,
    };
    pub use crate::{spans, wire};
}
