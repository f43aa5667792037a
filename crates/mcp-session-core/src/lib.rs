//! The session layer of the Model Context Protocol, as state machines that do no I/O.
//!
//! This crate is for a host with its own event loop. Applications on tokio, smol or threads depend on
//! `mcp-session-tokio`, `-smol` or `-std` instead.
//!
//! Bytes, a [`Time`] and a [`Seed`] go in. Bytes, things to do and the next deadline come out:
//!
//! ```
#![doc = include_str!("../examples/one_call.rs")]
//! ```
//!
//! Three modules hold the protocol's rules. Each can be used alone:
//!
//! | Module | Decides |
//! |---|---|
//! | [`handshake`] | which revision a client and a server speak |
//! | [`resolution`] | which session a request belongs to |
//! | [`replay`] | what an event's ID is, and what a cursor gets |
//!
//! The rest is built on them:
//!
//! | Module | Has |
//! |---|---|
//! | [`server`] | a server for every revision, from bytes or from parsed HTTP |
//! | `client` | a client that finds the dialect and resumes streams (cargo feature `client`, on by default) |
//! | `relay` | a relay that translates between the eras (cargo feature `relay`) |
//! | [`cluster`] | leases and links, for nodes that share sessions through a store |
//! | `tasks` | the Tasks extension, by which a call outlasts its connection (cargo feature `tasks`) |
//! | [`pipe`] | the framing of stdio |
//! | [`mask`] | URLs and headers without their credentials, for logs |
//! | [`jsonrpc`], [`mirror`] | the message envelope, and the `Mcp-*` headers that repeat parts of it |

#![forbid(unsafe_code)]

#[cfg(feature = "client")]
pub mod client;
pub mod cluster;
mod dialect;
mod entropy;
mod excerpt;
mod grace;
pub mod handshake;
mod header;
mod id_key;
mod json;
pub mod jsonrpc;
mod log_level;
pub mod mask;
pub mod mirror;
pub mod pipe;
#[cfg(feature = "relay")]
pub mod relay;
pub mod replay;
pub mod resolution;
pub mod server;
mod session_id;
#[cfg(any(feature = "relay", feature = "tasks"))]
mod task_status;
#[cfg(feature = "tasks")]
pub mod tasks;
mod time;

pub use dialect::{Dialect, Rules, Version};
pub use entropy::Seed;
#[doc(hidden)]
pub use excerpt::Excerpt;
pub use grace::Grace;
pub use json::Json;
pub use jsonrpc::RpcError;
pub use log_level::LogLevel;
pub use serde_json::{Value, json};
pub use time::Time;

/// Whether `text` is an HTTP token (RFC 9110, section 5.6.2), as header names and methods must be.
fn is_token(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}
