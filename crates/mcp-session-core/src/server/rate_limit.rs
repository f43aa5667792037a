//! A limit on how often each user may do something.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Holder;
use crate::Time;

/// With more holders than this, the lighter half is forgotten.
const MAX_HOLDERS: usize = 65_536;

/// Allows each [`Holder`] a burst of `count` uses, and gives them back evenly over `period`.
///
/// ```
/// use std::time::Duration;
///
/// use mcp_session_core::Time;
/// use mcp_session_core::server::{Holder, RateLimit};
///
/// let mut limit = RateLimit::new(1, Duration::from_secs(60));
/// assert_eq!(limit.take(Time::EPOCH, Holder::Unknown), Ok(()));
/// assert_eq!(limit.take(Time::EPOCH, Holder::Unknown), Err(Duration::from_secs(60)));
/// ```
pub struct RateLimit {
    /// How long it takes to get one use back.
    interval: Duration,
    period: Duration,
    /// When each holder will have all of its uses again.
    restored_at: BTreeMap<Holder, Time>,
}

impl RateLimit {
    /// # Panics
    ///
    /// If `count` is zero.
    pub fn new(count: u32, period: Duration) -> Self {
        assert!(count > 0, "a rate limit must allow at least one use");
        Self {
            interval: period / count,
            period,
            restored_at: BTreeMap::new(),
        }
    }

    /// Takes one of `holder`'s uses. If it has none, the error is the time until it has.
    pub fn take(&mut self, now: Time, holder: Holder) -> Result<(), Duration> {
        let before = self.restored_at.get(&holder).copied().unwrap_or(now);
        let after = before.max(now) + self.interval;
        let latest = now + self.period;
        if after > latest {
            return Err(after - latest);
        }
        self.restored_at.insert(holder, after);
        if self.restored_at.len() > MAX_HOLDERS {
            self.forget_lighter_half();
        }
        Ok(())
    }

    fn forget_lighter_half(&mut self) {
        let mut times = Vec::from_iter(self.restored_at.values().copied());
        let (_, &mut median, _) = times.select_nth_unstable(MAX_HOLDERS / 2);
        self.restored_at.retain(|_, time| *time > median);
    }
}

impl std::fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RateLimit")
            .field("interval", &self.interval)
            .field("period", &self.period)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn user(number: u32) -> Holder {
        Holder::Address(Ipv4Addr::from(number).into())
    }

    #[test]
    fn each_holder_gets_a_burst_and_then_the_even_rate() {
        let mut limit = RateLimit::new(3, 6 * SECOND);
        let mut take = |seconds, holder| limit.take(Time::EPOCH + seconds * SECOND, user(holder));
        let burst = [Ok(()), Ok(()), Ok(()), Err(2 * SECOND)];
        assert_eq!([0, 0, 0, 0].map(|at: u32| take(at, 1)), burst);
        assert_eq!(take(0, 2), Ok(()));
        let steady = [Err(SECOND), Ok(()), Err(2 * SECOND)];
        assert_eq!([1, 2, 2].map(|at| take(at, 1)), steady);
        assert_eq!([99, 99, 99, 99].map(|at| take(at, 1)), burst);
    }

    #[test]
    fn a_crowd_is_bounded_and_does_not_free_the_heaviest() {
        let mut limit = RateLimit::new(2, SECOND);
        for number in [0, 0].into_iter().chain(1..70_000) {
            assert_eq!(limit.take(Time::EPOCH, user(number)), Ok(()));
        }
        assert!(limit.restored_at.len() <= MAX_HOLDERS);
        assert!(limit.take(Time::EPOCH, user(0)).is_err());
    }
}
