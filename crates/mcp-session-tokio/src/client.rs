//! The client, on tokio.
//!
//! ```no_run
//! use mcp_session_tokio::client::{Client, Error, json};
//!
//! # async fn run() -> Result<(), Error> {
//! let client = Client::connect("http://127.0.0.1:8808/mcp").await?;
//! let reply = client.call_tool("echo", json!({"text": "hello"})).await?;
//! println!("{}", reply.text());
//! client.close().await;
//! # Ok(())
//! # }
//! ```

use mcp_session_driver::client;
#[doc(inline)]
pub use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Socket;

use crate::Tokio;

/// A connection to one server. Its methods are those of [`client::Client`].
pub type Client = client::Client<Tokio>;
/// A call in flight. Its methods are those of [`client::Call`].
pub type Call = client::Call<Tokio>;

/// The runtime that the caller runs on. Panics outside one.
impl Default for Tokio {
    fn default() -> Self {
        Self::current()
    }
}

/// Makes a stream fit for [`Connector::dial`].
pub fn socket(
    stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + 'static,
) -> impl Socket {
    crate::pipe::Stream(Box::pin(stream))
}

/// Connects to the Unix socket at `path`, whatever host the URL names. Give it to [`Options::connector`].
#[cfg(unix)]
pub fn unix_socket(path: impl Into<std::path::PathBuf>) -> Connector {
    let path = path.into();
    Connector::new().dial(async |_| tokio::net::UnixStream::connect(path).await.map(socket))
}

/// Speaks to a server over any byte stream, such as a Unix socket, one message to a line.
pub async fn connect_pipe(
    stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + 'static,
    options: Options,
) -> Result<Client, Error> {
    Client::connect_pipe_on(Tokio::current(), socket(stream), options).await
}
