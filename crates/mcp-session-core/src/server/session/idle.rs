//! Idle sessions: when they expire, and which one makes room for another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use slotmap::SecondaryMap;

use crate::Time;
use crate::server::event::SessionKey;
use crate::server::{EndReason, Holder, Limits};

/// A session that has been idle for this long was probably abandoned, so it makes room before any handshake.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

/// The states of a session that has no call and no listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Idle {
    /// Nothing has been heard since `initialize`.
    Unconfirmed,
    /// It is an HTTP+SSE session that has lost its stream.
    StreamLost,
    /// It waits for its next request.
    Established,
}

impl Idle {
    pub(super) const ALL: [Self; 3] = [Self::Unconfirmed, Self::StreamLost, Self::Established];

    /// How long a session may stay in this state.
    pub(crate) fn timeout(self, limits: &Limits) -> Duration {
        match self {
            Self::Unconfirmed => limits.handshake_timeout,
            Self::StreamLost => limits.replay_time,
            Self::Established => limits.idle_session_timeout,
        }
    }

    pub(super) fn end_reason(self) -> EndReason {
        match self {
            Self::Unconfirmed => EndReason::HandshakeTimeout,
            Self::StreamLost => EndReason::NotResumed,
            Self::Established => EndReason::Idle,
        }
    }
}

/// A session's place in the [`IdleQueues`]: its state, and since when.
pub(super) type Entry = (Idle, Time);

/// For each idle state, sessions by when they were last active.
#[derive(Default)]
struct Queues([BTreeSet<(Time, SessionKey)>; 3]);

impl Queues {
    fn replace(&mut self, key: SessionKey, old: Option<Entry>, new: Option<Entry>) {
        if let Some((idle, since)) = old {
            self.0[idle as usize].remove(&(since, key));
        }
        if let Some((idle, since)) = new {
            self.0[idle as usize].insert((since, key));
        }
    }
}

/// The idle sessions, in order of age.
///
/// A request in an established session only notes its time on the session. The entry here is corrected when it
/// reaches the front, so a session that is in constant use costs nothing here.
pub(super) struct IdleQueues {
    entries: SecondaryMap<SessionKey, Entry>,
    all: Queues,
    /// Only eviction needs this, so it is built when the first session has to make room.
    by_holder: Option<BTreeMap<Holder, Queues>>,
    timeouts: [Duration; 3],
    deadline: Time,
}

impl IdleQueues {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            entries: SecondaryMap::new(),
            all: Queues::default(),
            by_holder: None,
            timeouts: Idle::ALL.map(|idle| idle.timeout(limits)),
            deadline: Time::NEVER,
        }
    }

    /// When the first entry is due to expire.
    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    pub(super) fn entry(&self, key: SessionKey) -> Option<Entry> {
        self.entries.get(key).copied()
    }

    pub(super) fn set(&mut self, key: SessionKey, holder: &Holder, new: Option<Entry>) {
        let old = match new {
            Some(entry) => self.entries.insert(key, entry),
            None => self.entries.remove(key),
        };
        self.all.replace(key, old, new);
        if let Some(by_holder) = &mut self.by_holder {
            let queues = by_holder.entry(holder.clone()).or_default();
            queues.replace(key, old, new);
            if queues.0.iter().all(BTreeSet::is_empty) {
                by_holder.remove(holder);
            }
        }
        let expiries = Idle::ALL.into_iter().filter_map(|idle| self.expiry(idle));
        self.deadline = expiries.min().unwrap_or(Time::NEVER);
    }

    /// When the first entry for this state is due to expire.
    pub(super) fn expiry(&self, idle: Idle) -> Option<Time> {
        let (since, _) = self.first(None, idle)?;
        Some(since + self.timeouts[idle as usize])
    }

    /// Makes [`Self::first`] and [`Self::len`] work for one holder.
    pub(super) fn sort_by_holder(&mut self, holder_of: impl Fn(SessionKey) -> Holder) {
        self.by_holder.get_or_insert_with(|| {
            let mut by_holder = BTreeMap::<Holder, Queues>::new();
            for (key, &entry) in &self.entries {
                let queues = by_holder.entry(holder_of(key)).or_default();
                queues.replace(key, None, Some(entry));
            }
            by_holder
        });
    }

    /// The oldest entry for this state, of one holder or of all.
    pub(super) fn first(&self, holder: Option<&Holder>, idle: Idle) -> Option<(Time, SessionKey)> {
        self.queues(holder)?.0[idle as usize].first().copied()
    }

    pub(super) fn len(&self, holder: Option<&Holder>, idle: Idle) -> usize {
        let queues = self.queues(holder);
        queues.map_or(0, |queues| queues.0[idle as usize].len())
    }

    fn queues(&self, holder: Option<&Holder>) -> Option<&Queues> {
        match holder {
            Some(holder) => self.by_holder.as_ref()?.get(holder),
            None => Some(&self.all),
        }
    }
}

/// The longest idle session in each state, and how many there are. `K` names a session among several tables.
pub(crate) struct IdleSummary<K> {
    oldest: [Option<(Time, K)>; 3],
    counts: [usize; 3],
}

impl<K: Copy> IdleSummary<K> {
    pub(crate) fn new() -> Self {
        Self {
            oldest: [None; 3],
            counts: [0; 3],
        }
    }

    /// Adds `count` sessions in one state, of which `session` has been idle for longest.
    pub(super) fn add(&mut self, idle: Idle, count: usize, since: Time, session: K) {
        self.counts[idle as usize] += count;
        let oldest = &mut self.oldest[idle as usize];
        if oldest.is_none_or(|(earliest, _)| since < earliest) {
            *oldest = Some((since, session));
        }
    }

    /// The session to evict.
    ///
    /// An unconfirmed or detached session is either about to be used or will soon expire. If there are many, they
    /// are a flood, and they go first. If there are few, they are newcomers, and an older session goes in their
    /// place. So does one that looks abandoned.
    pub(crate) fn least_missed(&self, now: Time) -> Option<K> {
        let [unconfirmed, detached, established] = self.oldest;
        let Some((passing_since, passing)) = unconfirmed.or(detached) else {
            return established.map(|(_, session)| session);
        };
        let Some((since, established)) = established else {
            return Some(passing);
        };
        let [unconfirmed_count, detached_count, established_count] = self.counts;
        let are_newcomers = unconfirmed_count + detached_count < established_count;
        let is_abandoned = now - since >= ABANDONED_AFTER;
        if is_abandoned || are_newcomers && since <= passing_since {
            Some(established)
        } else {
            Some(passing)
        }
    }
}
