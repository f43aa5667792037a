//! Blocking streams as a socket.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread;

#[cfg(unix)]
use super::patient::Patient;
use crate::runtime::Socket;

/// The most that is held in each direction, besides what its thread has in hand.
const CHUNK_BYTES: usize = 64 * 1024;

/// A blocking reader and writer as a [`Socket`] for any runtime, with a thread for each.
///
/// Standard streams need this. They may be files or terminals, and other processes may share them, so they
/// cannot be made non-blocking. The reading thread ends with the read that it is in.
pub struct Blocking(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    input_taken: Condvar,
    output_given: Condvar,
}

#[derive(Default)]
struct State {
    input: Vec<u8>,
    input_end: Option<io::Result<()>>,
    output: Vec<u8>,
    output_end: Option<io::Result<()>>,
    closing: bool,
    dropped: bool,
    waker: Option<Waker>,
}

impl Blocking {
    /// Starts the two threads. Closing the socket drops `writer`.
    pub fn new(
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let socket = Self(Arc::default());
        let reading = socket.0.clone();
        let writing = socket.0.clone();
        thread::Builder::new()
            .name("mcp-pipe-write".into())
            .spawn(move || {
                let end = writing.write_to(writer);
                writing.tell(|state| state.output_end = Some(end));
            })?;
        thread::Builder::new()
            .name("mcp-pipe-read".into())
            .spawn(move || {
                let end = reading.read_from(reader);
                reading.tell(|state| state.input_end = Some(end));
            })?;
        Ok(socket)
    }

    /// This process's standard input and output.
    pub fn stdio() -> io::Result<Self> {
        #[cfg(unix)]
        return Self::new(Patient::new(io::stdin()), Patient::new(io::stdout()));
        #[cfg(not(unix))]
        Self::new(io::stdin(), io::stdout())
    }

    /// The state, with the task noted for the next change to it.
    fn watch(&self, cx: &Context<'_>) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        state
            .waker
            .get_or_insert_with(|| cx.waker().clone())
            .clone_from(cx.waker());
        state
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, change: &Condvar, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        change
            .wait_while(self.lock(), |state| !ready(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn tell(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    fn read_from(&self, mut reader: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        let has_room = |state: &State| state.dropped || state.input.len() < CHUNK_BYTES;
        while !self.wait(&self.input_taken, has_room).dropped {
            match reader.read(&mut buffer) {
                Ok(0) => break,
                Ok(len) => self.tell(|state| state.input.extend_from_slice(&buffer[..len])),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn write_to(&self, mut writer: impl Write) -> io::Result<()> {
        let mut chunk = Vec::new();
        loop {
            let mut state = self.wait(&self.output_given, |state| {
                state.closing || !state.output.is_empty()
            });
            std::mem::swap(&mut chunk, &mut state.output);
            drop(state);
            match chunk.len() {
                0 => return Ok(()),
                // The task may be waiting for room.
                CHUNK_BYTES => self.tell(|_| {}),
                _ => {}
            }
            writer.write_all(&chunk)?;
            writer.flush()?;
            chunk.clear();
        }
    }
}

impl State {
    fn check_output(&self) -> io::Result<()> {
        match &self.output_end {
            Some(Err(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            _ => Ok(()),
        }
    }
}

impl Socket for Blocking {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut state = self.watch(cx);
        if state.input.is_empty() {
            return match &mut state.input_end {
                // An error is reported once, and the end of the input after that.
                Some(end) => Poll::Ready(std::mem::replace(end, Ok(())).map(|()| 0)),
                None => Poll::Pending,
            };
        }
        let was_full = state.input.len() >= CHUNK_BYTES;
        let len = state.input.len().min(buffer.len());
        buffer[..len].copy_from_slice(state.input.drain(..len).as_slice());
        drop(state);
        if was_full {
            self.0.input_taken.notify_one();
        }
        Poll::Ready(Ok(len))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = self.watch(cx);
        state.check_output()?;
        let was_empty = state.output.is_empty();
        let len = bytes.len().min(CHUNK_BYTES - state.output.len());
        state.output.extend_from_slice(&bytes[..len]);
        drop(state);
        if was_empty {
            self.0.output_given.notify_one();
        }
        if len == 0 && !bytes.is_empty() {
            Poll::Pending
        } else {
            Poll::Ready(Ok(len))
        }
    }

    /// The thread flushes whatever it is given, so only a failure is news.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.watch(cx).check_output())
    }

    fn close_write(&mut self) {
        self.0.lock().closing = true;
        self.0.output_given.notify_one();
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_write();
        let state = self.watch(cx);
        if state.output_end.is_some() {
            Poll::Ready(state.check_output())
        } else {
            Poll::Pending
        }
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        self.close_write();
        self.0.tell(|state| state.dropped = true);
        self.0.input_taken.notify_one();
    }
}

impl std::fmt::Debug for Blocking {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Blocking").finish_non_exhaustive()
    }
}
