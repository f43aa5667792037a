//! The demo server, built on mcp-session's public API alone.

#[cfg(feature = "axum")]
mod axum_host;
mod fixtures;
#[cfg(feature = "oauth")]
mod issuer_options;
#[cfg(feature = "rmcp")]
mod rmcp_tools;
mod runtime;
#[cfg(feature = "store")]
mod store;
mod tools;

#[cfg(feature = "axum")]
pub use axum_host::serve_with_axum;
#[cfg(feature = "oauth")]
pub use issuer_options::IssuerOptions;
use mcp_session_driver::{Config, Router, json};
#[cfg(feature = "rmcp")]
pub use rmcp_tools::rmcp_handler;
pub use runtime::Runtime;
#[cfg(feature = "store")]
pub use store::StoreOptions;
pub use tools::{add_large_schema, add_made_up_tools};

/// The library's defaults, and resources that can be subscribed to.
pub fn config() -> Config {
    let mut config = Config::new("everything", env!("CARGO_PKG_VERSION"));
    config.capabilities.insert(
        "resources".into(),
        json!({ "subscribe": true, "listChanged": true }),
    );
    config
}

/// The demo's own four tools, and what the conformance suite expects of a server.
pub fn router() -> Router {
    tools::add_to(fixtures::router())
}

/// Compiles the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/client.md")]
#[doc = include_str!("../../../docs/server.md")]
#[doc = include_str!("../../../docs/telemetry.md")]
#[cfg_attr(feature = "oauth", doc = include_str!("../../../docs/oauth.md"))]
#[cfg_attr(feature = "tasks", doc = include_str!("../../../docs/tasks.md"))]
struct Manual;
