//! The client, on smol.
//!
//! ```no_run
//! use mcp_session_smol::client::{Client, Error};
//!
//! smol::block_on(async {
//!     let client = Client::connect("http://127.0.0.1:8808/mcp").await?;
//!     println!("{}", client.list("tools/list").await?);
//!     client.close().await;
//!     Ok::<(), Error>(())
//! })?;
//! # Ok::<(), Error>(())
//! ```

#[doc(inline)]
pub use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Socket;

/// A connection to one server, on smol's global executor unless it is made with `connect_on`.
pub type Client = mcp_session_driver::client::Client<crate::Smol>;
/// A call in flight.
pub type Call = mcp_session_driver::client::Call<crate::Smol>;

/// Makes a stream fit for [`Connector::dial`].
pub fn socket(
    stream: impl smol::io::AsyncRead + smol::io::AsyncWrite + Send + 'static,
) -> impl Socket {
    crate::pipe::Stream(Box::pin(stream))
}

/// Connects to the Unix socket at `path`, whatever host the URL names. Give it to [`Options::connector`].
#[cfg(unix)]
pub fn unix_socket(path: impl Into<std::path::PathBuf>) -> Connector {
    let path = path.into();
    Connector::new().dial(async |_| smol::net::unix::UnixStream::connect(path).await.map(socket))
}

/// Speaks to a server over any byte stream, such as a Unix socket, one message to a line.
pub async fn connect_pipe(
    stream: impl smol::io::AsyncRead + smol::io::AsyncWrite + Send + 'static,
    options: Options,
) -> Result<Client, Error> {
    Client::connect_pipe_on(crate::Smol::default(), socket(stream), options).await
}
