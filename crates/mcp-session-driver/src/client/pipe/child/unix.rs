//! A process tree on Unix, where it is a process group.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use process_wrap::std::{ChildWrapper, CommandWrap, ProcessGroup};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use super::wait_for;

pub(super) fn make_tree(command: &mut CommandWrap) {
    command.wrap(ProcessGroup::leader());
}

/// Sends SIGTERM to the tree, and returns whether all of it ends within `grace`.
pub(super) fn terminate(tree: &mut dyn ChildWrapper, grace: Duration) -> bool {
    let _ = tree.signal(Signal::TERM.as_raw());
    wait_for(grace, || {
        // The root counts as a member until it is reaped.
        let _ = tree.inner_mut().try_wait();
        // SIGCONT fails once the group is empty. It also lets a stopped process act on the SIGTERM.
        tree.signal(Signal::CONT.as_raw()).is_err()
    })
}

/// Reads `output` to its end, or until it is empty and `ended` has closed. A helper that has left the
/// group may hold the output open for ever.
pub(super) fn read_until(output: impl Read + AsFd, ended: PipeReader) -> impl Read {
    ReadUntil { output, ended }
}

struct ReadUntil<T> {
    output: T,
    ended: PipeReader,
}

impl<T: Read + AsFd> Read for ReadUntil<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // `ended` comes first, so that the output is looked at after the tree's last write.
        let mut watched = [
            PollFd::new(&self.ended, PollFlags::IN),
            PollFd::new(&self.output, PollFlags::IN),
        ];
        poll(&mut watched, None)?;
        if watched[1].revents().is_empty() {
            return Ok(0);
        }
        self.output.read(buffer)
    }
}

/// A shell that ends the tree if this process dies first, as by Ctrl-C or `kill -9`. Signals to our own
/// group do not reach the tree, and no destructor runs then. The shell sees our death as the end of its
/// input.
pub(super) struct Watchdog(Option<Child>);

const WATCHDOG_SCRIPT: &str =
    r#"read line; sleep 1; kill -s TERM -- "-$1" && sleep 1 && kill -s KILL -- "-$1""#;

impl Watchdog {
    pub(super) fn start(group: u32) -> Self {
        let shell = Command::new("/bin/sh")
            .args(["-c", WATCHDOG_SCRIPT, "mcp-watchdog", &group.to_string()])
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        if let Err(error) = &shell {
            tracing::debug!(%error, "no shell can end the server if this process is killed");
        }
        Self(shell.ok())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some(shell) = &mut self.0 {
            let _ = shell.kill();
            let _ = shell.wait();
        }
    }
}
