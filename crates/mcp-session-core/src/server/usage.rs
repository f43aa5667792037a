//! How much of the shared limits is in use, and an endpoint's other figures.

use std::ops::Add;

use super::{Limits, SharedLimit};

/// How much of each shared limit is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Against [`Limits::sessions`].
    pub sessions: usize,
    /// Against [`Limits::total_session_state_bytes`].
    pub session_state_bytes: usize,
    /// Against [`Limits::calls`].
    pub calls: usize,
    /// Against [`Limits::buffered_bytes`].
    pub buffered_bytes: usize,
    /// Against [`Limits::replay_bytes`].
    pub replay_bytes: usize,
}

impl Usage {
    /// Whether any of its counts of bytes is above that in `ceilings`. Those are what can grow with no request
    /// to refuse.
    #[inline]
    pub fn exceeds_in_bytes(&self, ceilings: &Self) -> bool {
        self.buffered_bytes > ceilings.buffered_bytes
            || self.replay_bytes > ceilings.replay_bytes
            || self.session_state_bytes > ceilings.session_state_bytes
    }

    #[inline]
    pub(crate) fn of(&self, limit: SharedLimit) -> usize {
        match limit {
            SharedLimit::Sessions => self.sessions,
            SharedLimit::SessionState => self.session_state_bytes,
            SharedLimit::Calls => self.calls,
            SharedLimit::Buffered => self.buffered_bytes,
            SharedLimit::Replay => self.replay_bytes,
            SharedLimit::Connections => 0,
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sessions: self.sessions + other.sessions,
            session_state_bytes: self.session_state_bytes + other.session_state_bytes,
            calls: self.calls + other.calls,
            buffered_bytes: self.buffered_bytes + other.buffered_bytes,
            replay_bytes: self.replay_bytes + other.replay_bytes,
        }
    }
}

impl Limits {
    /// The most that a server ever holds of each shared limit.
    ///
    /// At a limit, the heaviest holder's requests are refused. The margin above it is for lighter clients, and for
    /// the output of calls that were admitted earlier.
    pub fn ceilings(&self) -> Usage {
        let ceiling = |limit| {
            self.of(limit)
                .saturating_add(self.margin(limit, self.of(limit)))
        };
        Usage {
            sessions: ceiling(SharedLimit::Sessions),
            session_state_bytes: ceiling(SharedLimit::SessionState),
            calls: ceiling(SharedLimit::Calls),
            buffered_bytes: ceiling(SharedLimit::Buffered),
            replay_bytes: ceiling(SharedLimit::Replay),
        }
    }

    /// The margin above a limit whose value is `max`. There is none where room can be taken back at once.
    pub(crate) fn margin(&self, limit: SharedLimit, max: usize) -> usize {
        match limit {
            SharedLimit::SessionState => self.session_state_bytes,
            SharedLimit::Calls => (max / 8).max(16),
            SharedLimit::Buffered => (max / 8).max(self.message_bytes),
            SharedLimit::Sessions | SharedLimit::Replay | SharedLimit::Connections => 0,
        }
    }

    #[inline]
    pub(crate) fn of(&self, limit: SharedLimit) -> usize {
        match limit {
            SharedLimit::Sessions => self.sessions,
            SharedLimit::SessionState => self.total_session_state_bytes,
            SharedLimit::Calls => self.calls,
            SharedLimit::Buffered => self.buffered_bytes,
            SharedLimit::Replay => self.replay_bytes,
            SharedLimit::Connections => self.connections,
        }
    }

    /// The most that the responses of several calls may come to, where they wait for one reader.
    pub(crate) fn backlog_bytes(&self) -> usize {
        let two_messages = self.message_bytes.saturating_mul(2);
        two_messages.saturating_add(self.stream_window)
    }
}

/// How often each shared limit has been reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LimitCounts([u64; SharedLimit::ALL.len()]);

impl LimitCounts {
    /// How often `limit` has been reached.
    pub fn get(&self, limit: SharedLimit) -> u64 {
        self.0[limit as usize]
    }

    pub(crate) fn count(&mut self, limit: SharedLimit) {
        self.0[limit as usize] += 1;
    }
}

/// A reading of an endpoint's gauges and counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Sessions, calls and bytes.
    pub usage: Usage,
    /// Streams, whether live or kept for replay.
    pub streams: usize,
    /// HTTP responses that have not ended.
    pub exchanges: usize,
    /// Streams resumed so far.
    pub resumes: u64,
    /// Gaps reported so far.
    pub gaps: u64,
    /// How often a shared limit has made its heaviest holder pay.
    pub limits_reached: LimitCounts,
}

impl Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let reached = |limit| self.limits_reached.get(limit) + other.limits_reached.get(limit);
        Self {
            usage: self.usage + other.usage,
            streams: self.streams + other.streams,
            exchanges: self.exchanges + other.exchanges,
            resumes: self.resumes + other.resumes,
            gaps: self.gaps + other.gaps,
            limits_reached: LimitCounts(SharedLimit::ALL.map(reached)),
        }
    }
}
