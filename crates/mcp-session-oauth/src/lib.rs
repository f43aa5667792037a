//! OAuth for the Model Context Protocol, as state machines that do no I/O.
//!
//! Applications do not use this crate directly. They turn on the cargo feature `oauth` of an adapter
//! such as `mcp-session-tokio`, which runs these machines.
//!
//! | Module | Has |
//! |---|---|
//! | [`client`] | the [`Flow`](client::Flow) that gets a token, by a refresh, a login or client credentials |
//! | `server` | a resource server's metadata and challenges, and the verification of tokens (cargo feature `jwt`, on by default) |
//! | [`discovery`] | the way from a server's URL to the endpoints of its authorization server |
//!
//! A machine that needs the network gives out a [`Fetch`], and the host hands back what it [`Fetched`].

#![forbid(unsafe_code)]

mod challenge;
pub mod client;
pub mod discovery;
mod error;
mod fetch;
mod network;
mod scopes;
mod secret;
#[cfg(feature = "jwt")]
pub mod server;

pub use challenge::Challenge;
pub use error::{Error, ErrorResponse};
pub use fetch::{Fetch, Fetched};
pub use network::Network;
pub use scopes::Scopes;
pub use secret::Secret;
pub use url::Url;
pub use {http, mcp_session_core::Seed, mcp_session_core::Time};
