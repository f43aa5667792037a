//! HTTP on a Unix socket.

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::task::{Context, Poll, ready};

use mcp_session_driver::{Server, runtime};
use tokio::net::UnixStream;

use crate::Tokio;
use crate::pipe::Stream;

/// Like [`serve`](crate::serve), on a Unix socket. Its clients have no address, so anonymous ones count as one
/// client against the limits.
pub async fn serve_unix(listener: UnixListener, server: Server) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = Listener(listener.try_into()?);
    server.serve_on(Tokio::current(), listener).await;
    Ok(())
}

struct Listener(tokio::net::UnixListener);

impl runtime::Listener<Option<SocketAddr>> for Listener {
    type Socket = Stream<UnixStream>;

    fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(Self::Socket, Option<SocketAddr>)>> {
        let (stream, _) = ready!(self.0.poll_accept(cx))?;
        Poll::Ready(Ok((Stream(Box::pin(stream)), None)))
    }
}
