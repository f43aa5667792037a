//! A server's process and all that it starts, from their start to their end.
//!
//! A server often runs behind a wrapper such as `npx` or `sh -c`, so the process that we start is only
//! the root of a tree. The tree is a process group on Unix and a job object on Windows. One thread
//! watches it, and ends it when the root exits or the [`Child`] is dropped.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "windows.rs")]
mod platform;

use std::io::{self, PipeReader, Read, Write};
use std::process::{ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use process_wrap::std::{ChildWrapper, CommandWrap};

use self::platform::Watchdog;
use crate::client::prelude::Error;
use crate::runtime::{Blocking, Runtime, Socket};

/// How long a server has to exit: once after its input has closed, and once more after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
/// How long the helpers of a server that has exited have after SIGTERM. Its calls wait meanwhile.
const ORPHAN_GRACE: Duration = Duration::from_millis(250);
/// How often a running server is looked at. Most exits show sooner, as the end of its output.
const RUNNING_CHECK: Duration = Duration::from_millis(100);
const ENDING_CHECK: Duration = Duration::from_millis(5);
/// How much of the end of standard error is kept for error messages.
const STDERR_BYTES: usize = 2048;

/// A command that can be started again and again.
pub(super) struct Program(CommandWrap);

/// A running server. Dropping it ends the process tree too, as when the runtime stops.
pub(super) struct Child {
    /// Nothing is sent on it. Dropping it is the signal to stop.
    running: mpsc::Sender<()>,
    exit: oneshot::Receiver<Ending>,
}

/// The pipes to a server's process, for [`Runtime::child_socket`]. No other process has these ends of them.
#[derive(Debug)]
#[non_exhaustive]
pub struct ChildPipes {
    /// The server's standard input.
    pub input: ChildStdin,
    /// The server's standard output.
    pub output: ChildStdout,
    /// Closes when the process tree has ended. `output` then counts as ended once it is empty, because a helper
    /// that has left the tree may hold it open for ever.
    pub ended: PipeReader,
}

impl ChildPipes {
    /// A socket that has a thread for each direction.
    pub fn with_threads(self) -> io::Result<Blocking> {
        Blocking::new(platform::read_until(self.output, self.ended), self.input)
    }
}

/// Why a pipe has ended.
#[derive(Clone)]
pub(super) struct Ending {
    pub(super) cause: String,
    pub(super) is_crash: bool,
}

impl Program {
    pub(super) fn new(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut command = CommandWrap::from(command);
        platform::make_tree(&mut command);
        Self(command)
    }

    /// Starts the server, and returns it with its standard input and output.
    pub(super) fn start(
        &mut self,
        runtime: &impl Runtime,
    ) -> Result<(Child, Box<dyn Socket>), Error> {
        let started = self.0.spawn().and_then(|process| watch(process, runtime));
        started.map_err(|error| {
            let program = self.0.command().get_program().display();
            Error::Unreachable(format!("cannot start {program}: {error}"))
        })
    }
}

impl Child {
    /// Waits for the whole tree to end. Call it once the server's input has been closed.
    pub(super) async fn end(self) -> Ending {
        drop(self.running);
        self.exit.await.unwrap_or_else(|_| Ending {
            cause: "the server's process ended".into(),
            is_crash: false,
        })
    }
}

fn watch(
    process: Box<dyn ChildWrapper>,
    runtime: &impl Runtime,
) -> io::Result<(Child, Box<dyn Socket>)> {
    let mut tree = Tree {
        _watchdog: Watchdog::start(process.id()),
        process,
        has_ended: false,
    };
    // The readers of the tree's output stop waiting for more when `alive` is dropped.
    let (ended, alive) = io::pipe()?;
    let socket = runtime.child_socket(ChildPipes {
        input: tree.process.stdin().take().expect("it is piped"),
        output: tree.process.stdout().take().expect("it is piped"),
        ended: ended.try_clone()?,
    })?;
    let stderr = match tree.process.stderr().take() {
        Some(stderr) => Some(Stderr::copy(platform::read_until(stderr, ended))?),
        None => None,
    };
    let (running, stop) = mpsc::channel();
    let (report, exit) = oneshot::channel();
    thread::Builder::new()
        .name("mcp-child".into())
        .spawn(move || {
            let status = tree.run_to_end(&stop);
            drop(tree);
            drop(alive);
            let _ = report.send(describe(status, stderr));
        })?;
    Ok((Child { running, exit }, socket))
}

fn describe(status: io::Result<ExitStatus>, stderr: Option<Stderr>) -> Ending {
    let mut cause = match &status {
        Ok(status) => format!("the server's process ended ({status})"),
        Err(error) => format!("the server's process ended ({error})"),
    };
    let last_words = stderr.map(Stderr::end).unwrap_or_default();
    if !last_words.is_empty() {
        cause += &format!("; its standard error ends with {last_words:?}");
    }
    Ending {
        cause,
        is_crash: status.is_ok_and(|status| !status.success()),
    }
}

struct Tree {
    process: Box<dyn ChildWrapper>,
    has_ended: bool,
    _watchdog: Watchdog,
}

impl Tree {
    /// Waits until the root exits or `stop` is dropped, ends the whole tree, and returns the root's status.
    fn run_to_end(&mut self, stop: &mpsc::Receiver<()>) -> io::Result<ExitStatus> {
        while !self.root_has_exited()
            && stop.recv_timeout(RUNNING_CHECK) == Err(RecvTimeoutError::Timeout)
        {}
        let grace = if wait_for(GRACE, || self.root_has_exited()) {
            ORPHAN_GRACE
        } else {
            GRACE
        };
        self.has_ended = platform::terminate(&mut *self.process, grace);
        self.kill()
    }

    fn root_has_exited(&mut self) -> bool {
        !matches!(self.process.inner_mut().try_wait(), Ok(None))
    }

    fn kill(&mut self) -> io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.has_ended, true) {
            // This fails only if nothing is left to kill.
            let _ = self.process.start_kill();
        }
        self.process.inner_mut().wait()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// Whether `condition` comes true within `limit`.
fn wait_for(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(ENDING_CHECK);
    }
    true
}

/// A piped standard error, which is copied to ours. Its end is kept.
struct Stderr {
    tail: Arc<Mutex<Vec<u8>>>,
    copier: thread::JoinHandle<()>,
}

impl Stderr {
    fn copy(mut stderr: impl Read + Send + 'static) -> io::Result<Self> {
        let tail = Arc::default();
        let mut writer = TailWriter(Arc::clone(&tail));
        let copier = thread::Builder::new()
            .name("mcp-child-stderr".into())
            .spawn(move || drop(io::copy(&mut stderr, &mut writer)))?;
        Ok(Self { tail, copier })
    }

    fn end(self) -> String {
        // The copier blocks if nobody reads our own standard error.
        wait_for(GRACE, || self.copier.is_finished());
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        String::from_utf8_lossy(&tail).trim().to_owned()
    }
}

struct TailWriter(Arc<Mutex<Vec<u8>>>);

impl Write for TailWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut tail = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tail.extend_from_slice(bytes);
        let excess = tail.len().saturating_sub(STDERR_BYTES);
        tail.drain(..excess);
        drop(tail);
        // The server must be able to go on writing even if we cannot.
        let _ = io::stderr().write_all(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
