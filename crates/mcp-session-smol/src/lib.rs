//! Model Context Protocol servers and clients on smol.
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
//! smol's global executor has one thread unless `SMOL_THREADS` says otherwise. [`Smol::on`] takes your own.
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
pub use runtime::{Smol, Socket};
pub use smol;
#[cfg(unix)]
pub use unix::serve_unix;

/// OAuth, for clients and servers. [`mcp_session_driver::oauth`] has examples.
#[cfg(feature = "oauth")]
pub mod oauth {
    #[doc(inline)]
    pub use mcp_session_driver::oauth::prelude::*;

    /// Admits the requests that have a token from one issuer. Its methods are those of
    /// [`mcp_session_driver::oauth::ResourceServer`].
    pub type ResourceServer = mcp_session_driver::oauth::ResourceServer<crate::Smol>;
}

/// A handler that passes everything on to another server, from any transport and revision to any other.
#[cfg(feature = "relay")]
pub mod relay {
    pub use mcp_session_driver::relay::Target;

    /// Its methods are those of [`mcp_session_driver::relay::Relay`].
    pub type Relay = mcp_session_driver::relay::Relay<crate::Smol>;
}

/// Serves connections from `listener` on smol's global executor, until [`Server::shut_down`] has drained
/// them.
pub async fn serve(listener: TcpListener, server: Server) -> io::Result<()> {
    Smol::default().serve(listener, server).await
}

impl Smol {
    /// Like [`serve`], on this executor.
    pub async fn serve(self, listener: TcpListener, server: Server) -> io::Result<()> {
        server
            .serve_on(self, runtime::Listener(smol::Async::new(listener)?))
            .await;
        Ok(())
    }
}
