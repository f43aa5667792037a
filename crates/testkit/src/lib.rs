//! A test's side of the wire. It shares no code with the product, so that the two cannot agree on a mistake.

#![allow(missing_docs, reason = "only tests use this")]

mod request;
mod response;
pub mod rpc;
pub mod tasks;
mod valkey;
mod valkey_cluster;
mod wire;

pub use request::Request;
pub use response::{Response, SseEvent};
pub use valkey::Valkey;
pub use valkey_cluster::ValkeyCluster;
pub use wire::{Site, Wire, eventually};
