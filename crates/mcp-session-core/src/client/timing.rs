//! When to wake, and how long to wait before trying again.

use std::time::Duration;

use crate::Time;
use crate::entropy::Entropy;

/// Something that lasted this long counts as having worked.
pub(super) const STEADY: Duration = Duration::from_secs(10);
pub(super) const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// The earliest deadline that was set. Most deadlines are put off or dropped long before they are due, so
/// the alarm ignores that, and may ring early: its owners then look at what is due and set it afresh.
#[derive(Debug)]
pub(super) struct Alarm(pub(super) Time);

impl Alarm {
    pub(super) fn set(&mut self, deadline: Time) -> Time {
        self.0 = self.0.min(deadline);
        deadline
    }

    /// Whether `deadline` has come. If not, the alarm is set for it.
    pub(super) fn is_due(&mut self, deadline: Time, now: Time) -> bool {
        deadline <= now || {
            self.set(deadline);
            false
        }
    }
}

/// Delays that double with each failure in a row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    pub(super) failures: u32,
}

impl Backoff {
    pub(super) fn next(&mut self, entropy: &mut Entropy) -> Duration {
        let ceiling = (FIRST_DELAY * (1 << self.failures.min(10))).min(LONGEST_DELAY);
        self.failures = self.failures.saturating_add(1);
        // Anywhere in the upper half, so that clients that were cut together do not return together.
        let [jitter] = entropy.draw();
        ceiling * (256 + u32::from(jitter)) / 511
    }
}
