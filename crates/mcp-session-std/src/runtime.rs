//! Threads and blocking sockets, as the driver needs them.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use mcp_session_driver::runtime;
use mio::Interest;

use crate::sentry::{Sleep, Watched};
use crate::threads;

/// How long a thread blocks on a quiet socket before it leaves that to the sentry.
const PATIENCE: Duration = Duration::from_millis(50);
/// How long a call runs before its connection is watched for a close. Most end sooner.
const WATCH_AFTER: Duration = Duration::from_millis(250);

/// Threads that block: one for each busy connection or running handler.
#[derive(Clone, Copy, Debug, Default)]
pub struct Threads;

impl runtime::Runtime for Threads {
    type Socket = Socket;
    type Sleep = Sleep;

    const HANDLERS_BLOCK: bool = true;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        threads::spawn(task);
    }

    fn sleep_until(&self, deadline: Instant) -> Sleep {
        Sleep::until(deadline)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        let address = threads::may_block(|| (host, port).to_socket_addrs())?.next();
        let stream = connect(address.ok_or(ErrorKind::NotFound)?).await?;
        runtime::keep_alive(&stream)?;
        Socket::new(stream)
    }

    fn run_application<T>(poll: impl FnOnce() -> T) -> T {
        threads::may_block(poll)
    }
}

/// Connects without blocking, so that attempts can be raced and given up.
async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let mut stream = Watched::new(mio::net::TcpStream::connect(address)?);
    poll_fn(|cx| {
        stream.watch(cx, Interest::WRITABLE)?;
        // A socket has a peer once it is connected, and an error once that has failed.
        match stream.source.take_error()? {
            Some(error) => Poll::Ready(Err(error)),
            None if stream.source.peer_addr().is_ok() => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    })
    .await?;
    stream.unwatch();
    Ok(socket2::SockRef::from(&stream.source).try_clone()?.into())
}

/// A blocking TCP connection.
#[derive(Debug)]
pub struct Socket {
    stream: Watched<mio::net::TcpStream>,
    watch_later: Option<(Instant, Sleep)>,
}

impl Socket {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self {
            stream: Watched::new(mio::net::TcpStream::from_std(stream)),
            watch_later: None,
        })
    }

    fn patiently(
        &mut self,
        cx: &Context<'_>,
        interest: Interest,
        transfer: impl FnOnce(&mut mio::net::TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if threads::is_wanted_back() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        match threads::may_block(|| transfer(&mut self.stream.source)) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted
                ) =>
            {
                self.stream.watch(cx, interest)?;
                Poll::Pending
            }
            done => Poll::Ready(done),
        }
    }
}

impl runtime::Socket for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.stream.unwatch().is_some_and(Interest::is_writable) {
            // A write may still be waiting for the watch that just ended.
            cx.waker().wake_by_ref();
        }
        self.patiently(cx, Interest::READABLE, |stream| stream.read(buffer))
    }

    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if threads::has_next() && !self.stream.is_watched() {
            let now = Instant::now();
            if self.watch_later.as_ref().is_none_or(|(due, _)| *due <= now) {
                let (_, sleep) = self
                    .watch_later
                    .insert((now + WATCH_AFTER, Sleep::until(now + WATCH_AFTER)));
                if Pin::new(sleep).poll(cx).is_ready() {
                    cx.waker().wake_by_ref();
                }
            }
            return Poll::Pending;
        }
        if self.stream.watch(cx, Interest::READABLE)? {
            self.poll_read(cx, buffer)
        } else {
            Poll::Pending
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.patiently(cx, Interest::WRITABLE, |stream| stream.write(bytes))
    }

    fn close_write(&mut self) {
        // This fails only if the peer has gone already.
        let _ = self.stream.source.shutdown(Shutdown::Write);
    }
}

pub(crate) struct Listener(Watched<mio::net::TcpListener>);

impl Listener {
    pub(crate) fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self(Watched::new(mio::net::TcpListener::from_std(
            listener,
        ))))
    }
}

impl runtime::Listener for Listener {
    type Socket = Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        self.0.watch(cx, Interest::READABLE)?;
        match self.0.source.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            accepted => Poll::Ready(
                accepted.and_then(|(stream, peer)| Ok((Socket::new(stream.into())?, peer))),
            ),
        }
    }
}
