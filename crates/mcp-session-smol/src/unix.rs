//! HTTP on a Unix socket.

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::task::{Context, Poll, ready};

use mcp_session_driver::{Server, runtime};
use smol::Async;
use smol::net::unix::UnixStream;

use crate::Smol;
use crate::pipe::Stream;

/// Like [`serve`](crate::serve), on a Unix socket. Its clients have no address, so anonymous ones count as one
/// client against the limits.
pub async fn serve_unix(listener: UnixListener, server: Server) -> io::Result<()> {
    Smol::default().serve_unix(listener, server).await
}

impl Smol {
    /// Like [`serve_unix`], on this executor.
    pub async fn serve_unix(self, listener: UnixListener, server: Server) -> io::Result<()> {
        server.serve_on(self, Listener(Async::new(listener)?)).await;
        Ok(())
    }
}

struct Listener(Async<UnixListener>);

impl runtime::Listener<Option<SocketAddr>> for Listener {
    type Socket = Stream<UnixStream>;

    fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(Self::Socket, Option<SocketAddr>)>> {
        loop {
            match self.0.get_ref().accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready!(self.0.poll_readable(cx))?;
                }
                accepted => {
                    let (stream, _) = accepted?;
                    return Poll::Ready(Ok((Stream(Box::pin(stream.try_into()?)), None)));
                }
            }
        }
    }
}
