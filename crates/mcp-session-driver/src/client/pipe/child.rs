//! A server's process, from its start to its end.

use std::io;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use crate::client::prelude::Error;
use crate::client::state::register;
use crate::runtime::Blocking;

/// How long a child has to exit: once after its input has closed, and once more after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
const EXIT_CHECK: Duration = Duration::from_millis(5);

/// Dropping it ends the process too, as when the runtime stops.
pub(super) struct Child(Option<process::Child>, Exit);

/// How the process ended, once it has.
#[derive(Clone, Default)]
pub(super) struct Exit(Arc<Mutex<(Option<Ending>, Option<Waker>)>>);

/// Why a pipe has ended.
#[derive(Clone)]
pub(super) struct Ending {
    pub(super) cause: String,
    pub(super) is_crash: bool,
}

impl Child {
    pub(super) fn spawn(command: &mut Command) -> Result<(Self, Blocking), Error> {
        let started = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .and_then(|mut process| {
                let (output, input) = process
                    .stdout
                    .take()
                    .zip(process.stdin.take())
                    .expect("both are piped");
                let child = Self(Some(process), Exit::default());
                Ok((child, Blocking::new(output, input)?))
            });
        started.map_err(|error| {
            Error::Unreachable(format!(
                "cannot start {}: {error}",
                command.get_program().display()
            ))
        })
    }

    /// Follows the closing of its input.
    pub(super) fn end(self) -> Exit {
        self.1.clone()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let (Some(process), exit) = (self.0.take(), self.1.clone()) else {
            return;
        };
        let ending = thread::Builder::new()
            .name("mcp-child".into())
            .spawn(move || exit.tell(end(process)));
        if let Err(error) = ending {
            self.1.tell(Err(error));
        }
    }
}

impl Exit {
    fn tell(&self, status: io::Result<ExitStatus>) {
        let is_crash = status.as_ref().is_ok_and(|status| !status.success());
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let ending = Ending {
            cause: format!("the server's process ended ({status})"),
            is_crash,
        };
        let (_, waker) = std::mem::replace(
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner),
            (Some(ending), None),
        );
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn poll(&self, cx: &Context<'_>) -> Poll<Ending> {
        let (status, waker) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        register(waker, cx);
        status.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

fn end(mut process: process::Child) -> io::Result<ExitStatus> {
    if !exits_in_time(&mut process)? {
        // It has not been reaped, so the ID is still its own. If this fails, the kill follows.
        #[cfg(unix)]
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&process),
            rustix::process::Signal::TERM,
        );
        if !(cfg!(unix) && exits_in_time(&mut process)?) {
            process.kill()?;
        }
    }
    process.wait()
}

fn exits_in_time(process: &mut process::Child) -> io::Result<bool> {
    let deadline = Instant::now() + GRACE;
    while process.try_wait()?.is_none() {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        thread::sleep(EXIT_CHECK);
    }
    Ok(true)
}
