//! The steps of a shutdown.

use std::time::Duration;

use super::Limits;
use crate::Time;

/// The time that connections always get for their last bytes.
const LAST_WRITES: Duration = Duration::from_secs(1);

/// How far a server's shutdown has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It has not begun.
    Serving,
    /// Running calls go on, and each connection closes after its current request. New connections
    /// are still accepted, because those calls may need an answer or a resume.
    Draining,
    /// The calls have ended, and connections write their last bytes.
    Drained,
    /// Every connection closes at once.
    Stopped,
}

/// A shutdown that is under way. Each phase ends when its work is done, or at its deadline.
#[derive(Clone, Copy, Debug)]
pub struct Drain {
    phase: Phase,
    deadline: Time,
}

impl Drain {
    /// Starts in [`Phase::Draining`].
    pub fn new(now: Time, limits: &Limits) -> Self {
        Self {
            phase: Phase::Draining,
            deadline: now + limits.drain_timeout,
        }
    }

    /// The current phase.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// When the current phase ends at the latest.
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Ends the current phase, and gives the next.
    pub fn advance(&mut self, now: Time) -> Phase {
        if self.phase == Phase::Draining {
            self.phase = Phase::Drained;
            self.deadline = self.deadline.max(now + LAST_WRITES);
        } else {
            self.phase = Phase::Stopped;
            self.deadline = Time::NEVER;
        }
        self.phase
    }
}
