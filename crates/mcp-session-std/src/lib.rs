//! Model Context Protocol servers and clients on threads and blocking sockets.

#![allow(dead_code)]

mod runtime;
mod sentry;
mod threads;

pub use runtime::{Socket, Threads};
pub use sentry::Sleep;
pub use threads::block_on;
