//! Keeps mcp-session's sessions in a store, so that a deploy, a crash or a load balancer does not end them.
//!
//! | Store | Feature | For |
//! |---|---|---|
//! | `FileStore` | `file`, on by default | one node |
//! | `ValkeyStore` | `valkey`, and `tls` for `rediss://` | any number of nodes, with no sticky routing, on Valkey or Redis, standalone or as a cluster |
//!
//! Each does its I/O on threads of its own, so it works with every runtime and needs none.
//!
//! ```no_run
//! # #[cfg(feature = "file")] {
//! use mcp_session_std::{Config, Router, Server, bind, serve};
//! use mcp_session_store::FileStore;
//!
//! let server = Server::builder(Config::new("notes", "1.0.0"), Router::new())
//!     .store(FileStore::open("sessions.redb")?)
//!     .build();
//! serve(bind("127.0.0.1:8808")?, server)?;
//! # }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! No client sees a session ID or an event ID that the store lacks. A restored session has its version,
//! capabilities, principal, log level, subscriptions, attached value and retained events. A call that died
//! with its process ends in an error on its stream, and does not run again. A small call that is answered
//! at once waits for no write.

#![forbid(unsafe_code)]

#[cfg(feature = "file")]
mod file;
#[cfg(any(feature = "file", feature = "valkey"))]
mod parts;
#[cfg(feature = "valkey")]
mod valkey;
#[cfg(any(feature = "file", feature = "valkey"))]
mod worker;

#[cfg(feature = "file")]
pub use file::FileStore;
#[cfg(feature = "valkey")]
pub use valkey::{ValkeyOptions, ValkeyStore};
