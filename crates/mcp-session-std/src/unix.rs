//! HTTP on a Unix socket.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};

use mcp_session_driver::{Server, runtime};
use mio::Interest;
use mio::net::{UnixListener, UnixStream};

use crate::poller::Watched;
use crate::{Threads, block_on, threads};

/// Like [`serve`](crate::serve), on a Unix socket. Its clients have no address, so anonymous ones count as one
/// client against the limits.
pub fn serve_unix(listener: std::os::unix::net::UnixListener, server: Server) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = Watched::new(UnixListener::from_std(listener), Interest::READABLE)?;
    let serving = async move { server.serve_on(Threads, Listener(listener)).await };
    block_on(threads::spawn(serving));
    Ok(())
}

struct Listener(Watched<UnixListener>);

impl runtime::Listener<Option<SocketAddr>> for Listener {
    type Socket = Socket;

    fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(Socket, Option<SocketAddr>)>> {
        let accepted = (self.0).poll_io(cx, Interest::READABLE, UnixListener::accept, |_| false);
        let (stream, _) = ready!(accepted)?;
        let stream = Watched::new(stream, Interest::READABLE | Interest::WRITABLE)?;
        Poll::Ready(Ok((Socket(stream), None)))
    }
}

struct Socket(Watched<UnixStream>);

impl runtime::Socket for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let read = |mut stream: &UnixStream| stream.read(buffer);
        self.0.poll_io(cx, Interest::READABLE, read, |_| false)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let write = |mut stream: &UnixStream| stream.write(bytes);
        self.0.poll_io(cx, Interest::WRITABLE, write, |_| false)
    }

    fn close_write(&mut self) {
        // This fails only if the peer has gone already.
        let _ = self.0.source.shutdown(Shutdown::Write);
    }
}
