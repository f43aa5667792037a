//! Model Context Protocol servers and clients on threads and blocking sockets.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```

#![forbid(unsafe_code)]

mod blocking;
#[cfg(feature = "client")]
pub mod client;
mod pipe;
mod runtime;
mod sentry;
mod threads;

use std::io;
use std::net::TcpListener;

pub use blocking::{BlockingHooks, Call, Router, Session};
#[doc(inline)]
pub use mcp_session_driver::prelude::*;
pub use pipe::{serve_pipe, serve_stdio};
pub use runtime::{Socket, Threads};
pub use sentry::Sleep;
pub use threads::block_on;

/// Serves connections from `listener`, until [`Server::shut_down`] has drained them.
///
/// Each running handler has a thread, and may block it. Quiet connections have none.
pub fn serve(listener: TcpListener, server: Server) -> io::Result<()> {
    block_on(server.serve_on(Threads, runtime::Listener::new(listener)?));
    Ok(())
}
