//! A socket that carries whole messages both ways, for servers and clients.

mod blocking;
#[cfg(unix)]
mod patient;
#[cfg(feature = "websocket")]
pub(crate) mod websocket;

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

pub use blocking::Blocking;
use mcp_session_core::pipe::{Incoming, Lines};

use crate::runtime::Socket;
use crate::server::buffers;

/// Reading pauses once so many bytes of the framing's own replies wait to be written.
const MAX_REPLY_BYTES: usize = 64 * 1024;

/// Why a pipe is being closed.
#[derive(Clone, Copy)]
pub(crate) enum Farewell {
    Done,
    ShuttingDown,
    /// Others need what it holds of a shared limit.
    Overloaded,
}

/// How messages are delimited. Whatever a method has to say to the peer, it appends to `out`.
pub(crate) trait Framing: Send + 'static {
    /// Whether the peer may still read after the end of its input.
    const HALF_CLOSES: bool;

    /// Takes what was read. No bytes are the end of the input.
    fn receive(&mut self, bytes: &[u8]);

    /// The next whole message. After an error there are no more.
    fn pop(&mut self, out: &mut Vec<u8>) -> io::Result<Option<Incoming<'_>>>;

    /// Frames the whole lines in `out` from `start` on.
    fn frame(&mut self, _out: &mut Vec<u8>, _start: usize) {}

    /// Breaks a silence, if the framing can.
    fn keep_alive(&mut self, _out: &mut Vec<u8>) {}

    /// Says goodbye, if the framing can.
    fn close(&mut self, _out: &mut Vec<u8>, _farewell: Farewell) {}

    /// The bytes of input that are held.
    fn buffered(&self) -> usize;
}

impl Framing for Lines {
    const HALF_CLOSES: bool = true;

    fn receive(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            self.receive_end()
        } else {
            self.receive(bytes)
        }
    }

    fn pop(&mut self, _: &mut Vec<u8>) -> io::Result<Option<Incoming<'_>>> {
        Ok(self.pop())
    }

    fn buffered(&self) -> usize {
        self.buffered()
    }
}

/// A socket, its framing, and the output that it has yet to take.
pub(crate) struct FramedSocket<S, F> {
    socket: S,
    framing: F,
    out: Vec<u8>,
    written: usize,
    reply_bytes: usize,
    input_ended: bool,
}

impl<S: Socket, F: Framing> FramedSocket<S, F> {
    /// `out` goes ahead of the first message.
    pub(crate) fn new(socket: S, framing: F, out: Vec<u8>) -> Self {
        Self {
            socket,
            framing,
            out,
            written: 0,
            reply_bytes: 0,
            input_ended: false,
        }
    }

    pub(crate) fn input_ended(&self) -> bool {
        self.input_ended
    }

    /// The bytes of input and output that are held.
    pub(crate) fn buffered(&self) -> usize {
        self.framing.buffered() + self.out.len()
    }

    pub(crate) fn unwritten(&self) -> usize {
        self.out.len() - self.written
    }

    /// Gives the next whole message to `take`.
    pub(crate) fn pop<T>(&mut self, take: impl FnOnce(Incoming<'_>) -> T) -> io::Result<Option<T>> {
        let before = self.out.len();
        let taken = self.framing.pop(&mut self.out)?.map(take);
        self.reply_bytes += self.out.len() - before;
        Ok(taken)
    }

    /// Sends the whole lines that `fill` appends.
    pub(crate) fn send<T>(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        buffers::borrow_into(&mut self.out);
        let start = self.out.len();
        let filled = fill(&mut self.out);
        self.framing.frame(&mut self.out, start);
        filled
    }

    pub(crate) fn keep_alive(&mut self) {
        self.framing.keep_alive(&mut self.out);
    }

    #[cfg(feature = "client")]
    pub(crate) fn say_goodbye(&mut self) {
        self.say_farewell(Farewell::Done);
    }

    pub(crate) fn say_farewell(&mut self, farewell: Farewell) {
        self.framing.close(&mut self.out, farewell);
    }

    /// Reads once, after [`Self::pop`] has given all that it has.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.input_ended || self.reply_bytes > MAX_REPLY_BYTES {
            return Poll::Pending;
        }
        let read = |buffer: &mut [u8]| self.socket.poll_read_now(cx, buffer);
        let receive = |bytes: &[u8]| self.framing.receive(bytes);
        let len = ready!(buffers::read_and_receive(read, receive))?;
        self.input_ended = len == 0;
        Poll::Ready(Ok(()))
    }

    /// Writes and flushes all that has been sent.
    pub(crate) fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unwritten() > 0 {
            match self.socket.poll_write(cx, &self.out[self.written..])? {
                Poll::Ready(0) => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                Poll::Ready(len) => self.written += len,
                Poll::Pending => {
                    buffers::release(&mut self.out);
                    return Poll::Pending;
                }
            }
        }
        if std::mem::take(&mut self.reply_bytes) > MAX_REPLY_BYTES {
            // Reading has paused, and nothing else would resume it.
            cx.waker().wake_by_ref();
        }
        self.written = 0;
        buffers::take_back(&mut self.out);
        self.socket.poll_flush(cx)
    }

    /// Writes the rest, and closes the writing side.
    pub(crate) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write(cx))?;
        self.socket.poll_close(cx)
    }

    /// Reads and drops input until it ends. Closing before then can reset a TCP connection, and so destroy
    /// the last bytes written.
    pub(crate) fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.input_ended {
            return Poll::Ready(());
        }
        let read = buffers::read_and_receive(|buffer| self.socket.poll_read(cx, buffer), |_| {});
        if let Ok(1..) = ready!(read) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}
