//! The demo server with `--store`, as processes that are killed, paused and restarted. Tests that need
//! `valkey-server` are ignored by default.

#![cfg(all(unix, feature = "store"))]

mod cluster;
mod damage;
mod failover;
mod layouts;
mod node;
mod restart;
mod sharded;
#[cfg(feature = "tasks")]
mod tasks;
