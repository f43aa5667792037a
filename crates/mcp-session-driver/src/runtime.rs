//! What an adapter supplies: sockets, timers and spawning.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use crate::pipe::Blocking;

/// A future that can move between threads, with its type erased.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// An executor with timers and TCP.
pub trait Runtime: Clone + Send + Sync + 'static {
    /// A TCP connection.
    type Socket: Socket;
    /// What [`Self::sleep_until`] returns.
    type Sleep: Future<Output: Sized> + Send + 'static;

    /// Whether application code may block its thread. Where it may not, a handler is polled once on
    /// its connection's task, and is spawned only if it has to wait.
    const HANDLERS_BLOCK: bool = false;

    /// Runs `task` to its end, in the background.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static);

    /// Finishes at `deadline`.
    fn sleep_until(&self, deadline: Instant) -> Self::Sleep;

    /// Connects to `host`, an IP address, with Nagle's algorithm off and [`keep_alive`] on. It must not block
    /// its thread, since the client races several addresses.
    fn connect(
        &self,
        host: &str,
        port: u16,
    ) -> impl Future<Output = io::Result<Self::Socket>> + Send;

    /// Hears that the calling task is about to block its thread, which happens only where
    /// [handlers block](Self::HANDLERS_BLOCK). The other tasks must not wait for that thread.
    fn before_blocking(&self) {}

    /// Runs one poll of a server's handler or hook. Where [those block](Self::HANDLERS_BLOCK), this
    /// is the code that may.
    fn run_application<T>(poll: impl FnOnce() -> T) -> T {
        poll()
    }

    /// Makes a socket of the pipes to a child process. By default each pipe gets a thread, which costs more than
    /// the rest of a small call, so a runtime that can wait for pipes should do that.
    #[cfg(feature = "client")]
    fn child_socket(&self, pipes: crate::client::ChildPipes) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(pipes.with_threads()?))
    }
}

/// Turns on TCP keep-alive, so that a peer or a route that has vanished ends the connection in about 45 s
/// instead of never. The probes also keep a NAT from forgetting a call that is silent for minutes.
pub fn keep_alive<S>(socket: &S) -> io::Result<()>
where
    for<'s> socket2::SockRef<'s>: From<&'s S>,
{
    let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(15));
    // Systems give up after eight to ten probes.
    #[cfg(not(target_os = "openbsd"))]
    let probes = probes.with_interval(Duration::from_secs(3));
    socket2::SockRef::from(socket).set_tcp_keepalive(&probes)
}

/// A byte stream.
pub trait Socket: Send + Unpin + 'static {
    /// Reads bytes that are expected soon. Zero means that the peer has closed its side.
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>>;

    /// Like [`Self::poll_read`], when no bytes are expected: the task is watching for a close, or
    /// waits for other things too.
    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_read(cx, buffer)
    }

    /// Writes some of `bytes`, and says how many.
    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;

    /// Tells the peer that nothing more will be written.
    fn close_write(&mut self);

    /// Sends on whatever [`Self::poll_write`] has only buffered.
    fn poll_flush(&mut self, _cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Like [`Self::close_write`], for a stream that may have to wait.
    fn poll_close(&mut self, _cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_write();
        Poll::Ready(Ok(()))
    }
}

impl Socket for Box<dyn Socket> {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        (**self).poll_read(cx, buffer)
    }

    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        (**self).poll_read_now(cx, buffer)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        (**self).poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        (**self).close_write();
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        (**self).poll_flush(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        (**self).poll_close(cx)
    }
}

/// A source of incoming connections. `Peer` is `Option<SocketAddr>` where they may have no IP address, as on a
/// Unix socket.
pub trait Listener<Peer = SocketAddr>: Send + 'static {
    /// An accepted connection.
    type Socket: Socket;

    /// Accepts a connection, with Nagle's algorithm off.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Self::Socket, Peer)>>;
}
