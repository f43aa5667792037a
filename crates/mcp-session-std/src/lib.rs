//! Model Context Protocol servers and clients with plain blocking functions.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! This example also needs `serde` with `derive`.
//!
//! A [`Router`] holds the tools, and each gets a [`Call`] and returns a [`Reply`]. [`Config`] has the
//! settings and limits, and [`Builder`] adds authentication and a store. [`serve`] speaks every revision over
//! HTTP, and [`serve_stdio`] does so on standard input and output.
//!
//! Routes are plain functions. A [`Builder`]'s hooks are `async` closures, and may block all the same.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `client`, on by default | the module `client` |
//! | `tls` | HTTPS for the client, by rustls |
//! | `oauth` | the module `oauth`: logins for the client, and a resource server |
//! | `relay` | the module `relay`: a handler that passes everything on to another server |
//! | `server-list` | the module `server_list`: reads the `mcpServers` files of hosts |
//! | `opentelemetry` | trace context in `_meta`: see [`spans`] |
//! | `websocket` | WebSocket, for servers and clients |
//! | `tasks`, on by default | the Tasks extension: `Builder::tasks` for servers, and clients that follow a task |
//! | `validation`, on by default | the enforcement of each tool's input and output schema |
//! | `schemars` | `Tool::of`, which derives a tool's schema from the type of its arguments |

#![forbid(unsafe_code)]

mod blocking;
#[cfg(feature = "client")]
pub mod client;
mod pipe;
mod poller;
mod runtime;
mod sleeper;
mod threads;
#[cfg(unix)]
mod unix;

use std::io;
use std::net::TcpListener;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use blocking::{Call, Router, Session, Tools};
/// The async [`Call`] and [`Session`] that this crate's wrap, for a [`Handler`] of your own.
pub use mcp_session_driver as driver;
#[doc(inline)]
pub use mcp_session_driver::prelude::*;
#[cfg(feature = "server-list")]
#[doc(inline)]
pub use mcp_session_driver::server_list;
pub use pipe::{serve_pipe, serve_stdio};
pub use poller::Sleep;
pub use runtime::{Socket, Threads};
pub use sleeper::block_on;
#[cfg(unix)]
pub use unix::serve_unix;

/// OAuth, for clients and servers. [`mcp_session_driver::oauth`] has examples.
#[cfg(feature = "oauth")]
pub mod oauth {
    #[doc(inline)]
    pub use mcp_session_driver::oauth::prelude::*;

    /// Admits the requests that have a token from one issuer. Its methods are those of
    /// [`mcp_session_driver::oauth::ResourceServer`].
    pub type ResourceServer = mcp_session_driver::oauth::ResourceServer<crate::Threads>;
}

/// A handler that passes everything on to another server, from any transport and revision to any other.
#[cfg(feature = "relay")]
pub mod relay {
    pub use mcp_session_driver::relay::Target;

    /// Its methods are those of [`mcp_session_driver::relay::Relay`].
    pub type Relay = mcp_session_driver::relay::Relay<crate::Threads>;
}

/// Serves connections from `listener`, until [`Server::shut_down`] has drained them.
///
/// A handler may block its thread: another one then carries on with the rest.
pub fn serve(listener: TcpListener, server: Server) -> io::Result<()> {
    let listener = runtime::Listener::new(listener)?;
    let serving = async move { server.serve_on(Threads, listener).await };
    block_on(threads::spawn(serving));
    Ok(())
}

/// No application code runs under this crate's locks, so what they guard is whole after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
