//! Model Context Protocol servers and clients on tokio.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "client")]
pub mod client;
mod pipe;
mod runtime;

use std::io;
use std::net::TcpListener;

#[doc(inline)]
pub use mcp_session_driver::prelude::*;
pub use pipe::{serve_pipe, serve_stdio};
pub use runtime::{Socket, Tokio};

/// Serves connections from `listener` on the current runtime, until [`Server::shut_down`] has drained them.
pub async fn serve(listener: TcpListener, server: Server) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    server.serve_on(Tokio::current(), runtime::Listener(listener.try_into()?)).await;
    Ok(())
}
