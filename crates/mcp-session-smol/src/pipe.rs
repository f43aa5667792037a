//! Standard input and output, and other byte streams.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use mcp_session_driver::runtime::{Blocking, Socket};
use mcp_session_driver::{Caller, Server};
use smol::io::{AsyncRead, AsyncWrite};

use crate::Smol;

/// Serves the client on standard input and output, until the input ends and every call has its response.
/// Nothing else may write to standard output meanwhile.
///
/// ```no_run
/// use mcp_session_smol::{Config, Router, Server, serve_stdio, smol};
///
/// smol::block_on(serve_stdio(Server::new(Config::new("notes", "1.0.0"), Router::new())))?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub async fn serve_stdio(server: Server) -> io::Result<()> {
    Smol::default().serve_stdio(server).await
}

/// Like [`serve_stdio`], on any byte stream, such as a Unix socket.
pub async fn serve_pipe(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    server: Server,
    caller: Caller,
) -> io::Result<()> {
    Smol::default().serve_pipe(stream, server, caller).await
}

impl Smol {
    /// Like [`serve_stdio`], on this executor.
    pub async fn serve_stdio(self, server: Server) -> io::Result<()> {
        server
            .serve_pipe_on(self, Blocking::stdio()?, Caller::default())
            .await
    }

    /// Like [`serve_pipe`], on this executor.
    pub async fn serve_pipe(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        server: Server,
        caller: Caller,
    ) -> io::Result<()> {
        server
            .serve_pipe_on(self, Stream(Box::pin(stream)), caller)
            .await
    }
}

pub(crate) struct Stream<S>(pub(crate) Pin<Box<S>>);

impl<S: AsyncRead + AsyncWrite + Send + 'static> Socket for Stream<S> {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_read(cx, buffer)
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
        self.0.as_mut().poll_close(cx)
    }
}
