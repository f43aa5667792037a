//! Model Context Protocol servers and clients on tokio.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! This example also needs `serde` with `derive`, and `tokio` with `macros` and `rt-multi-thread`.
//!
//! A [`Router`] holds the tools, and each gets a [`Call`] and returns a [`Reply`]. [`Config`] has the
//! settings and limits, and [`Builder`] adds authentication and a store. [`serve`] speaks every revision over
//! HTTP, and [`serve_stdio`] does so on standard input and output.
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

#[cfg(all(unix, feature = "client"))]
mod child;
#[cfg(feature = "client")]
pub mod client;
mod pipe;
mod runtime;
#[cfg(unix)]
mod unix;

use std::io;
use std::net::TcpListener;

#[doc(inline)]
pub use mcp_session_driver::prelude::*;
#[cfg(feature = "server-list")]
#[doc(inline)]
pub use mcp_session_driver::server_list;
pub use pipe::{serve_pipe, serve_stdio};
pub use runtime::{Socket, Tokio};
#[cfg(unix)]
pub use unix::serve_unix;

/// OAuth, for clients and servers. [`mcp_session_driver::oauth`] has examples.
#[cfg(feature = "oauth")]
pub mod oauth {
    #[doc(inline)]
    pub use mcp_session_driver::oauth::prelude::*;

    /// Admits the requests that have a token from one issuer. Its methods are those of
    /// [`mcp_session_driver::oauth::ResourceServer`].
    pub type ResourceServer = mcp_session_driver::oauth::ResourceServer<crate::Tokio>;
}

/// A handler that passes everything on to another server, from any transport and revision to any other.
///
/// ```no_run
/// use std::process::Command;
///
/// use mcp_session_tokio::relay::{Relay, Target};
/// use mcp_session_tokio::{Config, Server, bind, serve};
///
/// #[tokio::main(flavor = "current_thread")]
/// async fn main() -> std::io::Result<()> {
///     let relay = Relay::new(Target::command(|| Command::new("mcp-server-time")).max_backends(8));
///     let server = Server::new(Config::new("relay", "1.0.0"), relay.clone());
///     serve(bind("127.0.0.1:8808")?, server).await?;
///     relay.close().await;
///     Ok(())
/// }
/// ```
#[cfg(feature = "relay")]
pub mod relay {
    pub use mcp_session_driver::relay::Target;

    /// Its methods are those of [`mcp_session_driver::relay::Relay`].
    pub type Relay = mcp_session_driver::relay::Relay<crate::Tokio>;
}

/// Serves connections from `listener` on the current runtime, until [`Server::shut_down`] has drained them.
pub async fn serve(listener: TcpListener, server: Server) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    server
        .serve_on(Tokio::current(), runtime::Listener(listener.try_into()?))
        .await;
    Ok(())
}
