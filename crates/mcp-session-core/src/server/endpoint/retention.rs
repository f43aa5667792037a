//! Counts what streams hold, and drops the oldest when a replay budget is spent.

use std::collections::BTreeSet;

use slotmap::Key;

use super::Endpoint;
use super::streams::Stream;
use crate::Time;
use crate::server::event::{SessionKey, StreamKey, lowest_key};
use crate::server::log::Lane;
use crate::server::record::{StreamKind, StreamRecord};

/// What a dormant stream costs beyond its log, so that many small ones are bounded too.
const STREAM_OVERHEAD: usize = 768;

/// Orders what is kept for replay, across shards: the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShedRank(Lane, Time);

/// What a stream has added to the endpoint's totals and to [`Retention`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Charge {
    buffered: usize,
    replay: usize,
    notifications: usize,
    /// For each lane, the age of what shedding would drop.
    oldest: [Option<Time>; 2],
}

#[derive(Default)]
pub(super) struct Retention {
    all: BTreeSet<(ShedRank, StreamKey)>,
    /// Notifications only.
    by_session: BTreeSet<(SessionKey, Time, StreamKey)>,
}

impl Stream {
    #[inline]
    fn due(&self) -> Charge {
        let (log, unwritten) = (&self.log, self.log.unwritten_bytes());
        if self.number.is_none() || self.kind == StreamKind::Queue && self.drawn {
            return Charge {
                buffered: unwritten,
                ..Charge::default()
            };
        }
        if self.kind == StreamKind::Queue {
            // Abandoned sessions must not fill the buffer budget and so shut everyone out. Unsent messages
            // are still worth more than written ones, so they rank with the responses.
            let oldest = log.front(Lane::Notifications).map(|segment| segment.born);
            return Charge {
                replay: unwritten + log.overhead_bytes(),
                oldest: [None, oldest],
                ..Charge::default()
            };
        }
        let [notifications, pinned] = Lane::BOTH.map(|lane| log.written_bytes(lane));
        let mut oldest = Lane::BOTH.map(|lane| log.trimmable(lane).map(|segment| segment.born));
        let overhead = log.overhead_bytes()
            + if self.is_dormant() {
                STREAM_OVERHEAD
            } else {
                0
            };
        if self.is_spent() {
            oldest[Lane::Pinned as usize] = Some(self.idle_since);
        }
        if unwritten > 0 && self.is_dormant() {
            return Charge {
                buffered: unwritten + overhead,
                replay: notifications + pinned,
                notifications,
                oldest,
            };
        }
        let overhead = if oldest == [None; 2] { 0 } else { overhead };
        Charge {
            buffered: unwritten,
            replay: notifications + pinned + overhead,
            notifications,
            oldest,
        }
    }

    /// Dormant with everything written, so that it can go whole.
    fn is_spent(&self) -> bool {
        self.is_dormant() && self.log.unwritten_bytes() == 0
    }
}

impl Endpoint {
    /// The rank of what [`Self::shed`] would drop.
    pub fn shed_rank(&self) -> Option<ShedRank> {
        self.retention.all.first().map(|&(rank, _)| rank)
    }

    /// Drops about `bytes` of what is kept for replay, least missed first. It stops short before anything
    /// of another kind, which another shard may rank ahead of.
    pub fn shed(&mut self, now: Time, bytes: usize) {
        let (target, first) = (
            self.usage.replay_bytes.saturating_sub(bytes),
            self.shed_rank(),
        );
        while let Some(&(ShedRank(lane, _), key)) = self.retention.all.first() {
            if self.usage.replay_bytes <= target || first.is_some_and(|first| first.0 != lane) {
                return;
            }
            self.shed_from(now, key, lane);
        }
    }

    pub(super) fn enforce_retention(&mut self, now: Time, session: Option<SessionKey>) {
        let Some(session) = session else { return };
        while self.sessions[session].replay_bytes > self.limits().session_replay_bytes {
            let oldest = self
                .retention
                .by_session
                .range((session, Time::EPOCH, lowest_key())..)
                .next();
            let Some(&(_, _, key)) = oldest.filter(|entry| entry.0 == session) else {
                break;
            };
            self.shed_from(now, key, Lane::Notifications);
        }
        while self.usage.replay_bytes > self.limits().replay_bytes && self.shed_rank().is_some() {
            self.shed(now, self.usage.replay_bytes - self.limits().replay_bytes);
        }
    }

    fn shed_from(&mut self, now: Time, key: StreamKey, lane: Lane) {
        let stream = &self.streams[key];
        if lane == Lane::Pinned && stream.is_spent() {
            return self.drop_stream(now, key);
        }
        let lane = if stream.kind == StreamKind::Queue {
            Lane::Notifications
        } else {
            lane
        };
        self.drop_oldest(now, key, lane);
    }

    /// Drops the first segment of a lane. Only a queue's is dropped unsent.
    pub(super) fn drop_oldest(&mut self, now: Time, key: StreamKey, lane: Lane) {
        let through = self.streams[key]
            .log
            .front(lane)
            .map_or(0, |segment| segment.last());
        self.change(now, key, StreamRecord::Trimmed { lane, through });
        if self.streams[key].kind == StreamKind::Queue {
            self.fail_lost_asks(now, key, 0..=through);
        }
    }

    /// Brings the totals up to date with a stream that has changed.
    #[inline]
    pub(super) fn settle(&mut self, key: StreamKey) {
        self.recharge(key, self.streams[key].due());
    }

    /// All that [`Self::settle`] would find after an append behind messages that a reader has yet to take.
    #[inline]
    pub(super) fn charge_unwritten(&mut self, key: StreamKey, bytes: usize) {
        self.streams[key].charge.buffered += bytes;
        self.usage.buffered_bytes += bytes;
    }

    pub(super) fn discharge(&mut self, key: StreamKey) {
        self.recharge(key, Charge::default());
    }

    fn recharge(&mut self, key: StreamKey, new: Charge) {
        let stream = &mut self.streams[key];
        let old = std::mem::replace(&mut stream.charge, new);
        self.usage.buffered_bytes = self.usage.buffered_bytes + new.buffered - old.buffered;
        self.usage.replay_bytes = self.usage.replay_bytes + new.replay - old.replay;
        let session = stream.session.unwrap_or_else(SessionKey::null);
        if new.notifications != old.notifications {
            let total = &mut self.sessions[session].replay_bytes;
            *total = *total + new.notifications - old.notifications;
        }
        for lane in Lane::BOTH
            .into_iter()
            .filter(|&lane| old.oldest[lane as usize] != new.oldest[lane as usize])
        {
            if let Some(born) = old.oldest[lane as usize] {
                self.retention.all.remove(&(ShedRank(lane, born), key));
                if lane == Lane::Notifications {
                    self.retention.by_session.remove(&(session, born, key));
                }
            }
            if let Some(born) = new.oldest[lane as usize] {
                self.retention.all.insert((ShedRank(lane, born), key));
                if lane == Lane::Notifications {
                    self.retention.by_session.insert((session, born, key));
                }
            }
        }
    }
}
