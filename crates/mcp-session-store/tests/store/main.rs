//! The stores, and a server on one that fails. Tests that need `valkey-server` are ignored by default.

#![cfg(feature = "file")]

mod contract;
mod faults;
mod load;
mod node;
#[cfg(feature = "valkey")]
mod valkey;
