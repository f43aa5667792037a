//! The pool's threads and mio's sockets, as the driver needs them.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use mcp_session_driver::runtime;
use mio::Interest;
use mio::net::{TcpListener, TcpStream};

use crate::poller::{Sleep, Watched};
use crate::threads;

/// Whether the poller reports new bytes after a read that did not fill its buffer. Elsewhere, as on
/// Windows, it does so only after a read that would have blocked.
const SHORT_READ_DRAINS: bool = cfg!(any(target_os = "linux", target_vendor = "apple"));

/// A pool that has a thread for each task that blocks. The whole process shares it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Threads;

impl runtime::Runtime for Threads {
    type Socket = Socket;
    type Sleep = Sleep;

    const HANDLERS_BLOCK: bool = true;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        threads::spawn(task).detach();
    }

    fn sleep_until(&self, deadline: Instant) -> Sleep {
        threads::start();
        Sleep::until(deadline)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        threads::start();
        let address = host.parse().map_err(|_| ErrorKind::InvalidInput)?;
        let stream = TcpStream::connect(SocketAddr::new(address, port))?;
        let stream = Watched::new(stream, Interest::READABLE | Interest::WRITABLE)?;
        // A socket becomes writable once it has connected or failed to.
        let failure =
            poll_fn(|cx| stream.poll_io(cx, Interest::WRITABLE, TcpStream::take_error, |_| false));
        if let Some(error) = failure.await? {
            return Err(error);
        }
        runtime::keep_alive(&stream.source)?;
        Socket::new(stream)
    }

    fn before_blocking(&self) {
        threads::before_blocking();
    }

    fn run_application<T>(poll: impl FnOnce() -> T) -> T {
        threads::run_handler(poll)
    }
}

/// A TCP connection on [`Threads`].
#[derive(Debug)]
pub struct Socket(Watched<TcpStream>);

impl Socket {
    fn new(stream: Watched<TcpStream>) -> io::Result<Self> {
        stream.source.set_nodelay(true)?;
        Ok(Self(stream))
    }
}

impl runtime::Socket for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let short = 1..buffer.len();
        let is_last = |len: &usize| SHORT_READ_DRAINS && short.contains(len);
        let read = |mut stream: &TcpStream| stream.read(buffer);
        self.0.poll_io(cx, Interest::READABLE, read, is_last)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let write = |mut stream: &TcpStream| stream.write(bytes);
        self.0.poll_io(cx, Interest::WRITABLE, write, |_| false)
    }

    fn close_write(&mut self) {
        // This fails only if the peer has gone already.
        let _ = self.0.source.shutdown(Shutdown::Write);
    }
}

pub(crate) struct Listener(Watched<TcpListener>);

impl Listener {
    pub(crate) fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Watched::new(TcpListener::from_std(listener), Interest::READABLE).map(Self)
    }
}

impl runtime::Listener for Listener {
    type Socket = Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        let accepted = (self.0).poll_io(cx, Interest::READABLE, TcpListener::accept, |_| false);
        let (stream, peer) = ready!(accepted)?;
        let stream = Watched::new(stream, Interest::READABLE | Interest::WRITABLE)?;
        Poll::Ready(Ok((Socket::new(stream)?, peer)))
    }
}
