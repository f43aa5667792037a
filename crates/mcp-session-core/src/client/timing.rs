//! When to wake, and how long to wait before trying again.

use std::time::Duration;

use crate::entropy::Entropy;
use crate::{Seed, Time};

/// Something that lasted this long counts as having worked.
pub(super) const STEADY: Duration = Duration::from_secs(10);
pub(super) const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// The time, and an alarm for the earliest deadline.
///
/// Most deadlines are put off or dropped long before they are due. The alarm ignores that, so it may ring
/// early. Its owner then clears it and asks [`Self::is_due`] of every deadline, which sets it afresh.
#[derive(Debug)]
pub(super) struct Clock {
    now: Time,
    alarm: Option<Time>,
    entropy: Entropy,
}

impl Clock {
    pub(super) fn new(seed: Seed, now: Time) -> Self {
        Self {
            now,
            alarm: None,
            entropy: Entropy::new(seed),
        }
    }

    pub(super) fn now(&self) -> Time {
        self.now
    }

    /// Time never goes back, whatever the host says.
    pub(super) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    pub(super) fn alarm(&self) -> Option<Time> {
        self.alarm
    }

    pub(super) fn clear_alarm(&mut self) {
        self.alarm = None;
    }

    /// Sets the alarm for `span` from now, and returns that deadline.
    pub(super) fn wake_in(&mut self, span: Duration) -> Time {
        let deadline = self.now + span;
        self.wake_at(deadline);
        deadline
    }

    /// Whether `deadline` has come. If not, the alarm is set for it.
    pub(super) fn is_due(&mut self, deadline: Time) -> bool {
        if deadline > self.now {
            self.wake_at(deadline);
        }
        deadline <= self.now
    }

    fn wake_at(&mut self, deadline: Time) {
        // A time-out of `Duration::MAX` saturates to `NEVER`.
        if deadline < self.alarm.unwrap_or(Time::NEVER) {
            self.alarm = Some(deadline);
        }
    }

    pub(super) fn random<const N: usize>(&mut self) -> [u8; N] {
        self.entropy.draw()
    }
}

/// Delays that double with each failure in a row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    pub(super) fn failures(self) -> u32 {
        self.failures
    }

    pub(super) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts a failure, and returns the delay before the next try.
    pub(super) fn next(&mut self, clock: &mut Clock) -> Duration {
        self.next_up_to(LONGEST_DELAY, clock)
    }

    pub(super) fn next_up_to(&mut self, longest: Duration, clock: &mut Clock) -> Duration {
        let ceiling = longest.min(FIRST_DELAY * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        // Anywhere in the upper half, so that clients that were cut together do not return together.
        let [jitter] = clock.random();
        ceiling * (256 + u32::from(jitter)) / 511
    }
}
