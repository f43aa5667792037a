//! Runs an [`rmcp::ServerHandler`], unchanged, on mcp-session's transport. It gains HTTP+SSE, lossless
//! replay, sessions that belong to a principal, and a bound on everything that a peer can grow.
//!
//! ```no_run
#![doc = include_str!("../examples/counter.rs")]
//! ```
//!
//! In the other direction, [`connect`] runs rmcp's typed client over ours.

#![forbid(unsafe_code)]

#[cfg(feature = "client")]
mod client;
#[cfg(feature = "server")]
mod server;
#[cfg(any(feature = "client", feature = "server"))]
mod wire;

#[cfg(feature = "client")]
pub use client::{connect, connect_by};
#[cfg(feature = "server")]
pub use server::Rmcp;

#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;
