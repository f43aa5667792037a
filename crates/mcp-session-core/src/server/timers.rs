//! Deadlines. Nothing is scanned: each thing that waits has one entry, ordered by time.

use std::collections::BTreeSet;

use super::event::{SessionKey, StreamKey};
use super::{AskId, ExchangeId};
use crate::Time;

/// What a deadline is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Exchange(ExchangeId),
    Stream(StreamKey),
    ServerRequest(AskId),
    StoredCopy(SessionKey),
}

/// When a thing's entry in [`Timers`] is due, if it has one. The thing keeps this, to find the entry again.
pub(crate) struct Alarm(Time);

impl Default for Alarm {
    fn default() -> Self {
        Self(Time::NEVER)
    }
}

#[derive(Default)]
pub(crate) struct Timers {
    entries: BTreeSet<(Time, Timer)>,
    /// The time of the first entry. A host asks for it after every message.
    first: Option<Time>,
}

impl Timers {
    /// Makes sure that `timer` fires no later than `deadline`. One that fires early is set again by its
    /// owner, so a deadline that keeps moving away costs nothing.
    #[inline]
    pub(crate) fn set(&mut self, alarm: &mut Alarm, timer: Timer, deadline: Time) {
        if deadline < alarm.0 {
            self.clear(alarm, timer);
            self.entries.insert((deadline, timer));
            self.find_first();
            alarm.0 = deadline;
        }
    }

    /// Forgets `timer`. Its owner also calls this when it has fired.
    #[inline]
    pub(crate) fn clear(&mut self, alarm: &mut Alarm, timer: Timer) {
        if alarm.0 != Time::NEVER {
            self.entries.remove(&(alarm.0, timer));
            self.find_first();
            alarm.0 = Time::NEVER;
        }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.first.unwrap_or(Time::NEVER)
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<Timer> {
        if self.deadline() > now {
            return None;
        }
        let (_, timer) = self.entries.pop_first()?;
        self.find_first();
        Some(timer)
    }

    fn find_first(&mut self) {
        self.first = self.entries.first().map(|&(time, _)| time);
    }
}
