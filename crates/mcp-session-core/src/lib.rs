//! The session layer of the Model Context Protocol, as state machines that do no I/O.

#![forbid(unsafe_code)]

#[cfg(feature = "client")]
pub mod client;
mod dialect;
mod entropy;
mod excerpt;
mod json;
pub mod jsonrpc;
mod log_level;
pub mod mirror;
pub mod pipe;
pub mod server;
mod time;

pub use dialect::{Dialect, Facts, Version};
pub use entropy::Seed;
pub use excerpt::Excerpt;
pub use json::Json;
pub use jsonrpc::RpcError;
pub use log_level::LogLevel;
pub use time::Time;

/// Whether `text` is an HTTP token (RFC 9110, section 5.6.2), as header names and methods must be.
fn is_token(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}
