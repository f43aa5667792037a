//! The time and entropy that the core takes as arguments.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use mcp_session_core::{Seed, Time};

/// How often the wall clock is read.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The wall clock may be ahead by so much before it is followed.
const TOLERANCE: Duration = Duration::from_secs(1);

static CLOCK: LazyLock<Clock> = LazyLock::new(|| Clock::new(Instant::now(), wall_clock()));

/// A monotonic clock that counts from the Unix epoch.
///
/// The system's monotonic clock stands still while the machine sleeps, and other nodes compare our
/// times with theirs. So when the wall clock has got ahead, this one steps forward. It never steps
/// back.
struct Clock {
    start: Instant,
    /// The time that `start` stands for, in nanoseconds since the epoch.
    start_time: AtomicU64,
    /// When to read the wall clock next, in nanoseconds since `start`.
    next_check: AtomicU64,
}

impl Clock {
    fn new(start: Instant, wall: Duration) -> Self {
        Self {
            start,
            start_time: AtomicU64::new(nanos(wall)),
            next_check: AtomicU64::new(0),
        }
    }

    /// `read_wall` gives the wall clock, and then the time since `start` once more.
    #[inline]
    fn at(&self, elapsed: Duration, read_wall: impl FnOnce() -> (Duration, Duration)) -> Time {
        if nanos(elapsed) >= self.next_check.load(Relaxed) {
            // In this order, a thread that is held up between the readings sees no false step.
            let (wall, elapsed) = read_wall();
            let true_start = wall.saturating_sub(elapsed);
            if true_start > self.start_time() + TOLERANCE {
                self.start_time.fetch_max(nanos(true_start), Relaxed);
            }
            self.next_check
                .store(nanos(elapsed + CHECK_INTERVAL), Relaxed);
        }
        Time::EPOCH + Duration::from_nanos(self.start_time.load(Relaxed) + nanos(elapsed))
    }

    fn start_time(&self) -> Duration {
        Duration::from_nanos(self.start_time.load(Relaxed))
    }
}

fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(crate) fn now() -> Time {
    let clock = &*CLOCK;
    clock.at(clock.start.elapsed(), || {
        (wall_clock(), clock.start.elapsed())
    })
}

/// The time, which may be behind by one tick of the system's scheduler: 1 to 16 ms. Reading the exact
/// time would add a quarter to the cost of each event in a burst.
#[inline]
pub(crate) fn recent() -> Time {
    thread_local!(static LAST: Cell<(u64, Time)> = const { Cell::new((0, Time::EPOCH)) });
    let tick = coarsetime::Instant::now_without_cache_update().as_ticks();
    let (last_tick, mut time) = LAST.get();
    if tick != last_tick {
        time = now();
        LAST.set((tick, time));
    }
    time
}

/// When to wake for `deadline`. A distant one is brought closer, since an `Instant` can overflow.
pub(crate) fn instant(deadline: Time) -> Instant {
    const FAR: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
    let since_start = deadline - (Time::EPOCH + CLOCK.start_time());
    CLOCK.start + since_start.min(FAR)
}

pub(crate) fn seed() -> Seed {
    let mut seed = Seed::default();
    getrandom::fill(&mut seed).expect("the operating system gives no entropy");
    seed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_catches_up_after_a_suspend_and_never_goes_back() {
        let seconds = Duration::from_secs;
        let clock = Clock::new(Instant::now(), seconds(1000));
        let read = |awake, wall| {
            let now = clock.at(seconds(awake), || (seconds(wall), seconds(awake)));
            (now - Time::EPOCH).as_secs()
        };
        assert_eq!(read(5, 1005), 1005);
        assert_eq!(read(6, 4606), 4606, "after an hour's sleep");
        assert_eq!(read(7, 500), 4607, "after the wall clock was set back");
    }
}
