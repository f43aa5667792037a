//! The signals that ask the program to stop.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};

/// SIGINT and SIGTERM, or Ctrl-C and Ctrl-Break on Windows. Once this exists, they no longer end the process.
#[cfg(unix)]
pub(crate) struct Stop(Signal, Signal);
#[cfg(windows)]
pub(crate) struct Stop(CtrlC, CtrlBreak);

impl Stop {
    #[cfg(unix)]
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ))
    }

    #[cfg(windows)]
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_break()?))
    }

    /// Waits for the next one.
    pub(crate) async fn requested(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
