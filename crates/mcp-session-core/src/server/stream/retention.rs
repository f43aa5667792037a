//! What each stream costs, and what a session gives up first when it keeps too much for replay.

use std::collections::{BTreeMap, BTreeSet};

use super::{State, Stream};
use crate::Time;
use crate::replay::Lane;
use crate::server::event::{SessionKey, StreamKey, lowest_key};
use crate::server::record::StreamKind;

/// What a dormant stream costs beyond its log, so that many small ones are bounded too.
const STREAM_OVERHEAD: usize = 768;

/// What a stream counts against each limit. Whatever counts as replay can be trimmed at once.
#[derive(Default)]
pub(super) struct Holdings {
    pub(super) buffered: usize,
    pub(super) replay: usize,
    pub(super) retained: Retained,
}

/// What a stream has that could be trimmed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Retained {
    /// What counts against `limits.session_replay_bytes`.
    notification_bytes: usize,
    /// For each rank, the age of what would be trimmed next.
    oldest: [Option<Time>; 2],
}

impl Holdings {
    #[inline]
    pub(super) fn of(stream: &Stream) -> Self {
        if stream.number.is_none() || stream.state == State::Feeding {
            return Self {
                buffered: stream.log.unwritten_bytes(),
                ..Self::default()
            };
        }
        match stream.kind {
            StreamKind::Queue => Self::of_unread_queue(stream),
            _ => Self::of_resumable(stream),
        }
    }

    /// Abandoned sessions must not fill the buffer budget, so their queues count as replay. Unsent messages are
    /// still worth more than written ones, so they rank with the responses.
    fn of_unread_queue(queue: &Stream) -> Self {
        let oldest = queue.log.oldest(Lane::Notifications);
        let mut holdings = Self {
            replay: queue.log.unwritten_bytes() + queue.log.overhead_bytes(),
            ..Self::default()
        };
        holdings.retained.oldest[Lane::Pinned as usize] = oldest.map(|segment| segment.started());
        holdings
    }

    fn of_resumable(stream: &Stream) -> Self {
        let log = &stream.log;
        let mut holdings = Self {
            buffered: log.unwritten_bytes(),
            ..Self::default()
        };
        for lane in Lane::BOTH {
            match log.oldest_written(lane) {
                Some(segment) => {
                    holdings.replay += log.written_bytes(lane);
                    holdings.retained.oldest[lane as usize] = Some(segment.started());
                }
                // The reader is inside the lane's first segment, which cannot go before it is through.
                None => holdings.buffered += log.written_bytes(lane),
            }
        }
        holdings.retained.notification_bytes = log.written_bytes(Lane::Notifications);

        match stream.state {
            State::Dormant { since } if log.unwritten_bytes() == 0 => {
                holdings.replay += log.overhead_bytes() + STREAM_OVERHEAD;
                holdings.retained.oldest[Lane::Pinned as usize] = Some(since);
            }
            State::Dormant { .. } => holdings.buffered += log.overhead_bytes() + STREAM_OVERHEAD,
            _ if holdings.replay > 0 => holdings.replay += log.overhead_bytes(),
            _ => {}
        }
        holdings
    }
}

/// For each session, its streams in the order in which they are trimmed: notifications first, oldest first.
#[derive(Default)]
pub(super) struct Retention {
    order: BTreeSet<(SessionKey, Lane, Time, StreamKey)>,
    notification_bytes: BTreeMap<SessionKey, usize>,
}

impl Retention {
    pub(super) fn update(
        &mut self,
        session: SessionKey,
        key: StreamKey,
        old: Retained,
        new: Retained,
    ) {
        if old.notification_bytes != new.notification_bytes {
            let total = self.notification_bytes.entry(session).or_default();
            *total = *total - old.notification_bytes + new.notification_bytes;
            if *total == 0 {
                self.notification_bytes.remove(&session);
            }
        }
        for rank in Lane::BOTH {
            let old = old.oldest[rank as usize];
            let new = new.oldest[rank as usize];
            if old == new {
                continue;
            }
            if let Some(age) = old {
                self.order.remove(&(session, rank, age, key));
            }
            if let Some(age) = new {
                self.order.insert((session, rank, age, key));
            }
        }
    }

    /// How many bytes of written notifications the session keeps.
    pub(super) fn notification_bytes(&self, session: SessionKey) -> usize {
        self.notification_bytes.get(&session).copied().unwrap_or(0)
    }

    /// The stream that the session trims next, and the rank of what it would lose.
    pub(super) fn next_to_trim(&self, session: SessionKey) -> Option<(StreamKey, Lane)> {
        let start = (session, Lane::Notifications, Time::EPOCH, lowest_key());
        let &(owner, rank, _, key) = self.order.range(start..).next()?;
        (owner == session).then_some((key, rank))
    }
}
