//! smol's sockets, timers and tasks, as the driver needs them.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use mcp_session_driver::runtime;
use smol::io::AsyncWrite;
use smol::{Async, Executor, Timer};

/// A smol executor. The default is the global one, behind `smol::spawn`.
#[derive(Clone, Debug, Default)]
pub struct Smol(Option<Arc<Executor<'static>>>);

impl Smol {
    /// Spawns on `executor`, which the caller runs.
    pub fn on(executor: Arc<Executor<'static>>) -> Self {
        Self(Some(executor))
    }
}

impl runtime::Runtime for Smol {
    type Socket = Socket;
    type Sleep = Timer;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match &self.0 {
            Some(executor) => executor.spawn(task).detach(),
            None => smol::spawn(task).detach(),
        }
    }

    fn sleep_until(&self, deadline: Instant) -> Timer {
        Timer::at(deadline)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        let stream = smol::net::TcpStream::connect((host, port)).await?;
        runtime::keep_alive(&stream)?;
        Socket::new(stream.into())
    }
}

/// A TCP connection on smol.
#[derive(Debug)]
pub struct Socket {
    stream: Arc<Async<TcpStream>>,
    input: Input,
}

/// What the last read or write says of the kernel's buffer for input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Input {
    WorthTrying,
    NotYet,
    Empty,
}

impl Socket {
    fn new(stream: Arc<Async<TcpStream>>) -> io::Result<Self> {
        stream.get_ref().set_nodelay(true)?;
        Ok(Self {
            stream,
            input: Input::WorthTrying,
        })
    }
}

impl runtime::Socket for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        // Waiting on smol's reactor costs a system call each time. On a busy executor the next bytes have
        // usually come by the time that the other tasks have had their turn.
        if self.input == Input::NotYet {
            self.input = Input::WorthTrying;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.poll_read_now(cx, buffer)
    }

    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            if self.input != Input::WorthTrying {
                ready!(self.stream.poll_readable(cx))?;
            }
            match self.stream.get_ref().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.input = Input::Empty
                }
                read => {
                    let filled = matches!(read, Ok(len) if len == buffer.len());
                    self.input = if filled {
                        Input::WorthTrying
                    } else {
                        Input::NotYet
                    };
                    return Poll::Ready(read);
                }
            }
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // What comes next is most likely the answer to these bytes, so it cannot be there yet.
        if self.input == Input::WorthTrying {
            self.input = Input::NotYet;
        }
        Pin::new(&mut &*self.stream).poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        // This fails only if the peer has gone already.
        let _ = self.stream.get_ref().shutdown(Shutdown::Write);
    }
}

pub(crate) struct Listener(pub(crate) Async<TcpListener>);

impl runtime::Listener for Listener {
    type Socket = Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        loop {
            match self.0.get_ref().accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready!(self.0.poll_readable(cx))?
                }
                accepted => {
                    let (stream, peer) = accepted?;
                    return Poll::Ready(Ok((Socket::new(Arc::new(Async::new(stream)?))?, peer)));
                }
            }
        }
    }
}
