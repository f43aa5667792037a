//! The JSON-RPC envelope. Payloads stay raw.

mod envelope;
mod error;
mod text;
pub(crate) mod write;

pub use envelope::{Envelope, Kind, Malformed, Payload, Rejected};
pub(crate) use envelope::{Field, SharedId};
pub use error::RpcError;
pub use text::{Text, TextMemory};

/// The keys that 2026-07-28 reserves in `_meta`.
pub(crate) mod meta {
    pub(crate) const PROTOCOL_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub(crate) const CLIENT_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub(crate) const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
    pub(crate) const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
    pub(crate) const SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";
    pub(crate) const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
}
