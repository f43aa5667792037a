//! tokio's sockets, timers and tasks, as the driver needs them.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use mcp_session_driver::runtime;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;

/// A tokio runtime, with I/O and time enabled.
#[derive(Clone, Debug)]
pub struct Tokio(Handle);

impl Tokio {
    /// The runtime that the caller runs on. Panics outside one.
    pub fn current() -> Self {
        Self(Handle::current())
    }
}

impl runtime::Runtime for Tokio {
    type Socket = Socket;
    type Sleep = tokio::time::Sleep;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }

    fn sleep_until(&self, deadline: Instant) -> Self::Sleep {
        let _inside = self.0.enter();
        tokio::time::sleep_until(deadline.into())
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        let stream = TcpStream::connect((host, port)).await?;
        runtime::keep_alive(&stream)?;
        Socket::new(stream)
    }

    #[cfg(all(unix, feature = "client"))]
    fn child_socket(
        &self,
        pipes: mcp_session_driver::client::ChildPipes,
    ) -> io::Result<Box<dyn runtime::Socket>> {
        let _inside = self.0.enter();
        Ok(Box::new(crate::child::ChildSocket::new(pipes)?))
    }
}

/// A TCP connection on tokio.
#[derive(Debug)]
pub struct Socket(TcpStream);

impl Socket {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(stream))
    }
}

impl runtime::Socket for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        Pin::new(&mut self.0)
            .poll_read(cx, &mut buffer)
            .map_ok(|()| buffer.filled().len())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        // A TCP shutdown never waits, and fails only if the peer has gone already.
        let _ =
            Pin::new(&mut self.0).poll_shutdown(&mut Context::from_waker(std::task::Waker::noop()));
    }
}

pub(crate) struct Listener(pub(crate) TcpListener);

impl runtime::Listener for Listener {
    type Socket = Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        let (stream, peer) = ready!(self.0.poll_accept(cx))?;
        Poll::Ready(Ok((Socket::new(stream)?, peer)))
    }
}
