//! Standard input and output, and other byte streams.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use mcp_session_driver::runtime::{Blocking, Socket};
use mcp_session_driver::{Caller, Server};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Tokio;

/// Serves the client on standard input and output, until the input ends and every call has its response.
/// Nothing else may write to standard output meanwhile.
///
/// ```no_run
/// use mcp_session_tokio::{Config, Router, Server, serve_stdio};
///
/// #[tokio::main]
/// async fn main() -> std::io::Result<()> {
///     serve_stdio(Server::new(Config::new("notes", "1.0.0"), Router::new())).await
/// }
/// ```
pub async fn serve_stdio(server: Server) -> io::Result<()> {
    server
        .serve_pipe_on(Tokio::current(), Blocking::stdio()?, Caller::default())
        .await
}

/// Like [`serve_stdio`], on any byte stream, such as a Unix socket. `tokio::io::join` makes one of two halves.
pub async fn serve_pipe(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    server: Server,
    caller: Caller,
) -> io::Result<()> {
    server
        .serve_pipe_on(Tokio::current(), Stream(Box::pin(stream)), caller)
        .await
}

pub(crate) struct Stream<S>(pub(crate) Pin<Box<S>>);

impl<S: AsyncRead + AsyncWrite + Send + 'static> Socket for Stream<S> {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        self.0
            .as_mut()
            .poll_read(cx, &mut buffer)
            .map_ok(|()| buffer.filled().len())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        let _ = self.poll_close(&mut Context::from_waker(Waker::noop()));
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_flush(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_shutdown(cx)
    }
}
