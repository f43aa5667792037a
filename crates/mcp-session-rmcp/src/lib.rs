//! Runs an [`rmcp::ServerHandler`], unchanged, on mcp-session's transport. It gains HTTP+SSE, lossless
//! replay, sessions that belong to a principal, and a bound on everything that a peer can grow.
//!
//! ```no_run
#![doc = include_str!("../examples/counter.rs")]
//! ```

#![forbid(unsafe_code)]

mod server;
mod wire;

pub use server::Rmcp;
