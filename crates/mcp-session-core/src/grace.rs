//! Extra time for a deadline that passed while the host was not running.

use std::time::Duration;

use crate::Time;

/// A host that meets a deadline later than this was not running.
const NOTICEABLE_DELAY: Duration = Duration::from_millis(100);
/// Enough to accept and read what is waiting.
const MAX_GRACE: Duration = Duration::from_secs(2);

/// Puts off a deadline that passed while the process was stopped, or the machine asleep.
///
/// The input that would have met the deadline may have arrived in time, and be waiting in the
/// kernel. So the deadline is put off once, by as long as it is overdue, up to two seconds.
///
/// ```
/// use std::time::Duration;
///
/// use mcp_session_core::{Grace, Time};
///
/// let second = |count| Time::EPOCH + Duration::from_secs(count);
/// assert!(Grace::default().has_passed(second(30), second(30)));
///
/// let mut grace = Grace::default();
/// assert!(!grace.has_passed(second(65), second(30)));
/// assert_eq!(grace.extend(second(30)), second(67));
/// assert!(grace.has_passed(second(67), second(30)));
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Grace {
    /// When the last grace ends, or ended.
    until: Time,
}

impl Grace {
    /// Whether to act on `deadline` now. If not, ask again at [`Self::extend`].
    #[inline]
    pub fn has_passed(&mut self, now: Time, deadline: Time) -> bool {
        if now < deadline {
            return false;
        }
        let overdue = now - deadline;
        let has_had_grace = deadline < self.until;
        if overdue > NOTICEABLE_DELAY && !has_had_grace {
            self.until = now + overdue.min(MAX_GRACE);
        }
        self.extend(deadline) <= now
    }

    /// `deadline`, or the end of a grace that covers it.
    pub fn extend(self, deadline: Time) -> Time {
        deadline.max(self.until)
    }
}
