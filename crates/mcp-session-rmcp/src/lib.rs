//! Runs an [`rmcp::ServerHandler`], unchanged, on mcp-session's transport. It gains HTTP+SSE, lossless
//! replay, sessions that belong to a principal, and a bound on everything that a peer can grow.
//!
//! ```no_run
#![doc = include_str!("../examples/counter.rs")]
//! ```
//!
//! The `Server` comes from `mcp-session-tokio`, as here, or from `mcp-session-tower` for an axum application.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `server`, on by default | [`Rmcp`] |
//! | `client`, on by default | [`connect`], which runs rmcp's typed client over ours |
//! | `tls` | HTTPS for the client, by rustls |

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
