//! Standard streams that wait, even if they were inherited in non-blocking mode.
//!
//! Node leaves its own streams in that mode, and so hands them to a child. The mode belongs to
//! every process that shares the stream, so it must not be changed here.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

/// A stream that is only read, or only written.
pub(super) struct Patient<S> {
    stream: S,
    /// It is made when the stream first turns out to be non-blocking.
    poll: Option<Poll>,
}

impl<S: AsRawFd> Patient<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, poll: None }
    }

    fn retry<T>(
        &mut self,
        interest: Interest,
        mut transfer: impl FnMut(&mut S) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match transfer(&mut self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(interest)?,
                outcome => return outcome,
            }
        }
    }

    fn wait(&mut self, interest: Interest) -> io::Result<()> {
        let poll = match &mut self.poll {
            Some(poll) => poll,
            None => {
                let poll = Poll::new()?;
                let mut source = SourceFd(&self.stream.as_raw_fd());
                poll.registry().register(&mut source, Token(0), interest)?;
                self.poll.insert(poll)
            }
        };
        match poll.poll(&mut Events::with_capacity(1), None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
            outcome => outcome,
        }
    }
}

impl<S: AsRawFd + Read> Read for Patient<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(Interest::READABLE, |stream| stream.read(buffer))
    }
}

impl<S: AsRawFd + Write> Write for Patient<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(Interest::WRITABLE, |stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(Interest::WRITABLE, Write::flush)
    }
}
