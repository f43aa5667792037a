//! The demo server with `--store`, as processes that are killed, paused and restarted. Tests that need
//! `valkey-server` are ignored by default.

#![cfg(all(unix, feature = "store"))]

mod cluster;
mod failover;
mod node;
mod restart;
