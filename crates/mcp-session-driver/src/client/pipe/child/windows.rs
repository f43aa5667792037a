//! A process tree on Windows, where it is a job object.

use std::io::{PipeReader, Read};
use std::time::Duration;

use process_wrap::std::{ChildWrapper, CommandWrap};

pub(super) fn make_tree(command: &mut CommandWrap) {
    #[cfg(windows)]
    command.wrap(process_wrap::std::JobObject);
    command.wrap(process_wrap::std::KillOnDrop);
}

/// Windows has no signal that asks a process to end, so the tree is left to be killed.
pub(super) fn terminate(_tree: &mut dyn ChildWrapper, _grace: Duration) -> bool {
    false
}

/// No process can leave the job, so the output ends with it.
pub(super) fn read_until(output: impl Read, _ended: PipeReader) -> impl Read {
    output
}

/// The system closes the job's handle if this process dies, and that ends the tree.
pub(super) struct Watchdog;

impl Watchdog {
    pub(super) fn start(_root: u32) -> Self {
        Self
    }
}
