//! The time and entropy that the core takes as arguments.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use mcp_session_core::{Seed, Time};

/// The wall clock is read once, so that setting it moves no deadline.
static START: LazyLock<(Instant, Time)> = LazyLock::new(|| {
    (
        Instant::now(),
        Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    )
});

pub(crate) fn now() -> Time {
    let (instant, time) = *START;
    time + instant.elapsed()
}

/// When to wake for `deadline`. A distant one is brought closer, since an `Instant` can overflow.
pub(crate) fn instant(deadline: Time) -> Instant {
    const FAR: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
    let (instant, time) = *START;
    instant + (deadline - time).min(FAR)
}

pub(crate) fn seed() -> Seed {
    let mut seed = Seed::default();
    getrandom::fill(&mut seed).expect("the operating system gives no entropy");
    seed
}
