//! Idle sessions: when they expire, and which one makes room for another.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Endpoint;
use super::sessions::Session;
use crate::server::event::SessionKey;
use crate::server::{EndReason, Limits, Reason, Refusal, Usage};
use crate::{Dialect, Time};

/// The kinds of idle session, in the order in which they are evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Idle {
    Unconfirmed,
    Detached,
    Established,
}

impl Idle {
    const ALL: [Self; 3] = [Self::Unconfirmed, Self::Detached, Self::Established];

    fn ends(self, limits: &Limits) -> (Duration, EndReason) {
        match self {
            Self::Unconfirmed => (limits.handshake_timeout, EndReason::HandshakeTimeout),
            Self::Detached => (limits.replay_time, EndReason::NotResumed),
            Self::Established => (limits.idle_session_timeout, EndReason::Idle),
        }
    }
}

/// Orders sessions for eviction, across shards: the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionRank(Idle, Time);

/// Sessions by when they were last active. A request only notes its time on the session, and the entry
/// here is corrected when it reaches the front.
pub(super) struct IdleQueues {
    queues: [BTreeSet<(Time, SessionKey)>; 3],
    timeouts: [Duration; 3],
    /// When the first entry is due. Hosts ask after every command.
    pub(super) deadline: Time,
}

impl IdleQueues {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            queues: Default::default(),
            timeouts: Idle::ALL.map(|idle| idle.ends(limits).0),
            deadline: Time::NEVER,
        }
    }

    pub(super) fn set(
        &mut self,
        key: SessionKey,
        session: &mut Session,
        rank: Option<EvictionRank>,
    ) {
        if let Some(EvictionRank(idle, since)) = std::mem::replace(&mut session.queued, rank) {
            self.queues[idle as usize].remove(&(since, key));
        }
        if let Some(EvictionRank(idle, since)) = rank {
            self.queues[idle as usize].insert((since, key));
        }
        let firsts = self
            .queues
            .iter()
            .zip(self.timeouts)
            .filter_map(|(queue, timeout)| Some(queue.first()?.0 + timeout));
        self.deadline = firsts.min().unwrap_or(Time::NEVER);
    }
}

impl Session {
    fn idle_kind(&self) -> Idle {
        match self.info.dialect {
            Dialect::HttpSse => Idle::Detached,
            _ if self.confirmed => Idle::Established,
            _ => Idle::Unconfirmed,
        }
    }

    /// `None` while a call or a listener holds off expiry.
    fn rank(&self) -> Option<EvictionRank> {
        (self.calls.is_empty() && self.listeners.is_empty())
            .then(|| EvictionRank(self.idle_kind(), self.last_active))
    }

    /// Since when it has been idle, if it is, and how long it may be.
    pub(super) fn idleness(&self, limits: &Limits) -> (Option<Time>, Duration) {
        (
            self.rank().map(|rank| rank.1),
            self.idle_kind().ends(limits).0,
        )
    }
}

impl Endpoint {
    /// The rank of the session that [`Self::evict`] would end.
    pub fn eviction_rank(&mut self) -> Option<EvictionRank> {
        self.next_to_evict()
            .and_then(|key| self.sessions[key].queued)
    }

    /// Ends the session that is least missed, and says whether any was idle. With a journal, one that has
    /// been heard from is only released, and can be restored.
    pub fn evict(&mut self, now: Time) -> bool {
        let Some(key) = self.next_to_evict() else {
            return false;
        };
        let stays_stored = self.journal.is_some() && self.sessions[key].confirmed;
        self.remove_session(
            now,
            key,
            if stays_stored {
                EndReason::Released
            } else {
                EndReason::Evicted
            },
        );
        true
    }

    /// Releases every session that has no call and no listener, so that another node can have it.
    pub fn release_idle(&mut self, now: Time) {
        while let Some(key) = self.next_to_evict() {
            self.remove_session(now, key, EndReason::Released);
        }
    }

    fn next_to_evict(&mut self) -> Option<SessionKey> {
        Idle::ALL
            .into_iter()
            .find_map(|idle| self.longest_idle(idle, Time::NEVER))
    }

    /// The session of this kind that has been idle for longest, if that is since `cutoff` or before.
    fn longest_idle(&mut self, idle: Idle, cutoff: Time) -> Option<SessionKey> {
        loop {
            let &(_, key) = self.idle.queues[idle as usize]
                .first()
                .filter(|(since, _)| *since <= cutoff)?;
            let session = &mut self.sessions[key];
            match session.rank() {
                rank if rank == session.queued => return Some(key),
                rank => self.idle.set(key, session, rank),
            }
        }
    }

    pub(super) fn expire_sessions(&mut self, now: Time) {
        for idle in Idle::ALL {
            let (timeout, reason) = idle.ends(self.limits());
            let Some(cutoff) = (now - Time::EPOCH).checked_sub(timeout) else {
                continue;
            };
            while let Some(key) = self.longest_idle(idle, Time::EPOCH + cutoff) {
                self.remove_session(now, key, reason);
            }
        }
    }

    /// Notes activity. It also follows the end of anything that held off expiry.
    pub(super) fn touch(&mut self, now: Time, key: SessionKey) {
        let session = &mut self.sessions[key];
        session.last_active = session.last_active.max(now);
        if let Some(rank) = session
            .rank()
            .filter(|rank| session.queued.is_none_or(|queued| queued.0 != rank.0))
        {
            self.idle.set(key, session, Some(rank));
        }
        if self.journal.is_some() {
            self.refresh_expiry(now, key);
        }
    }

    /// Evicts until a new session fits. `counted` is 1 if that is in the table already.
    pub(super) fn make_room(&mut self, now: Time, counted: usize) -> Result<(), Refusal> {
        while self.limits().sessions_full(
            &(Usage {
                sessions: self.sessions.len() - counted,
                ..self.usage
            } + self.elsewhere),
        ) {
            // Another shard may have a session that is missed less.
            if self.shards > 1 || !self.evict(now) {
                return Err(Reason::SessionsFull.because(
                    "the server has reached `limits.sessions`, and none is idle: try again shortly",
                ));
            }
        }
        Ok(())
    }
}
