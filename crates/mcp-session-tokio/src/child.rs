//! The pipes to a child process, which tokio can wait for on Unix.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mcp_session_driver::client::ChildPipes;
use mcp_session_driver::runtime::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

pub(crate) struct ChildSocket {
    /// Dropping it is the only way to close it.
    input: Option<Sender>,
    output: Receiver,
    ended: Receiver,
}

impl ChildSocket {
    pub(crate) fn new(pipes: ChildPipes) -> io::Result<Self> {
        Ok(Self {
            input: Some(Sender::from_owned_fd(pipes.input.into())?),
            output: Receiver::from_owned_fd(pipes.output.into())?,
            ended: Receiver::from_owned_fd(pipes.ended.into())?,
        })
    }

    /// Asks the system itself, because tokio may not have heard of the tree's last write yet.
    fn read_rest(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut output = File::from(self.output.as_fd().try_clone_to_owned()?);
        match output.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            read => read,
        }
    }
}

impl Socket for ChildSocket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut unfilled = ReadBuf::new(buffer);
        if Pin::new(&mut self.output)
            .poll_read(cx, &mut unfilled)?
            .is_ready()
        {
            return Poll::Ready(Ok(unfilled.filled().len()));
        }
        // Nothing is ever written to this pipe, so a read finishes only at its end.
        ready!(Pin::new(&mut self.ended).poll_read(cx, &mut unfilled))?;
        Poll::Ready(self.read_rest(buffer))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match &mut self.input {
            Some(input) => Pin::new(input).poll_write(cx, bytes),
            None => Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    fn close_write(&mut self) {
        self.input = None;
    }
}
