//! Hands records to a store, and holds output back until the store has what that output depends on.
//!
//! Each stored session has a *stored copy*: a snapshot, and then the records since. The journal keeps that copy
//! small, by replacing it when most of it is stale, and unexpired while the session is in use.

mod batch;
pub(crate) mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use slotmap::SecondaryMap;

pub use batch::{Batch, BatchId, Edit, Write};

use super::event::{SessionKey, StreamKey};
use super::record::{Frame, Record, StreamRecord};
use super::timers::{Alarm, Timer, Timers};
use super::{ExchangeId, SessionId};
use crate::Time;

/// A snapshot replaces a stored copy that is this much larger than twice the snapshot would be.
const SPARE_BYTES: usize = 16 * 1024;
/// A stored copy outlasts its session's idle time-out by this part of it, so that only one request in
/// such a span has to extend it.
const GRACE_DIVISOR: u32 = 8;

/// What a session's next write holds.
enum NextWrite {
    Snapshot,
    Records(Frame),
}

/// What the store has, or is about to get, of a live session.
struct StoredCopy {
    id: SessionId,
    next_write: NextWrite,
    /// The streams that have changed since the last write.
    changed_streams: BTreeSet<StreamKey>,
    /// The batch that has its latest record, and the last batch that is durable for it.
    latest: BatchId,
    committed: BatchId,
    /// Its length, and the length at which to compare that with a snapshot's.
    bytes: usize,
    review_at: usize,
    /// The stored expiry allows for activity up to this time.
    fresh_until: Time,
    alarm: Alarm,
}

/// Something that may go out once a session's write is durable.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    /// The head of this response.
    Head(ExchangeId),
    /// This stream's messages up to a position.
    Messages(StreamKey, u64),
}

/// When a session would expire, if nothing more is heard.
#[derive(Clone, Copy)]
pub(crate) struct Expiry {
    pub(crate) idle_since: Time,
    pub(crate) timeout: Duration,
}

/// Until [`Journal::start`] no session has a stored copy, and so every method does nothing.
#[derive(Default)]
pub(crate) struct Journal {
    is_kept: bool,
    /// The last batch that has gone to the store, and the last that is durable for every session.
    polled: BatchId,
    committed: BatchId,
    copies: SecondaryMap<SessionKey, StoredCopy>,
    /// The live sessions that have a write in the next batch.
    changed: BTreeSet<SessionKey>,
    /// The last write of each session that has left the endpoint since the last batch.
    last_writes: BTreeMap<SessionId, Write>,
    due_for_review: BTreeSet<SessionKey>,
    /// For each session, the output that waits, with the batch that it waits for.
    waiting: BTreeMap<SessionId, Vec<(BatchId, Output)>>,
    /// The latest batch that each held exchange waits for.
    held: SecondaryMap<ExchangeId, BatchId>,
}

/// Recording.
impl Journal {
    pub(crate) fn start(&mut self) {
        self.is_kept = true;
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.is_kept
    }

    /// Starts to store a session, of which the store has `stored_bytes` already.
    pub(crate) fn add_session(&mut self, key: SessionKey, id: SessionId, stored_bytes: usize) {
        if !self.is_kept {
            return;
        }
        // An adopted ID can be used again as soon as its session has ended.
        self.last_writes.remove(&id);
        let copy = StoredCopy {
            id,
            next_write: match stored_bytes {
                0 => NextWrite::Snapshot,
                _ => NextWrite::Records(Frame::default()),
            },
            changed_streams: BTreeSet::new(),
            latest: self.polled.next(),
            committed: self.polled,
            bytes: stored_bytes,
            review_at: 0,
            fresh_until: Time::EPOCH,
            alarm: Alarm::default(),
        };
        self.copies.insert(key, copy);
        self.changed.insert(key);
    }

    pub(crate) fn remove_session(&mut self, timers: &mut Timers, key: SessionKey) {
        if let Some(mut copy) = self.copies.remove(key) {
            timers.clear(&mut copy.alarm, Timer::StoredCopy(key));
            self.changed.remove(&key);
            self.due_for_review.remove(&key);
        }
    }

    pub(crate) fn record(&mut self, key: SessionKey, record: Record<'_>) {
        let Some(copy) = self.copies.get_mut(key) else {
            return;
        };
        copy.latest = self.polled.next();
        self.changed.insert(key);
        if let NextWrite::Records(records) = &mut copy.next_write {
            let before = records.payload_len();
            records.push(record);
            copy.bytes += records.payload_len() - before;
            if copy.bytes >= copy.review_at {
                self.due_for_review.insert(key);
            }
        }
    }

    /// Returns whether the session is stored, so that the stream's new messages must wait for a commit.
    #[inline]
    pub(crate) fn record_on_stream(
        &mut self,
        key: SessionKey,
        stream: StreamKey,
        number: u64,
        record: StreamRecord<'_>,
    ) -> bool {
        let Some(copy) = self.copies.get_mut(key) else {
            return false;
        };
        copy.changed_streams.insert(stream);
        self.record(key, Record::Stream(number, record));
        true
    }

    /// Extends a stored copy's life, if that does not allow for activity at this time.
    #[inline]
    pub(crate) fn note_activity(&mut self, now: Time, key: SessionKey) {
        if let Some(copy) = self.copies.get(key)
            && now >= copy.fresh_until
        {
            self.changed.insert(key);
        }
    }

    /// Handles [`Timer::StoredCopy`]. A quiet call or listener counts as activity.
    pub(crate) fn handle_timeout(
        &mut self,
        timers: &mut Timers,
        now: Time,
        key: SessionKey,
        is_busy: bool,
    ) {
        let Some(copy) = self.copies.get_mut(key) else {
            return;
        };
        timers.clear(&mut copy.alarm, Timer::StoredCopy(key));
        if now < copy.fresh_until {
            timers.set(&mut copy.alarm, Timer::StoredCopy(key), copy.fresh_until);
        } else if is_busy {
            self.changed.insert(key);
        }
    }

    /// Makes a session's next write a snapshot, which is due now.
    pub(crate) fn rewrite(&mut self, key: SessionKey) {
        if let Some(copy) = self.copies.get_mut(key) {
            copy.next_write = NextWrite::Snapshot;
            copy.latest = self.polled.next();
            self.changed.insert(key);
        }
    }

    pub(crate) fn is_stored(&self, key: SessionKey) -> bool {
        self.copies.contains_key(key)
    }

    pub(crate) fn request_review(&mut self, key: SessionKey) {
        if self.copies.contains_key(key) {
            self.due_for_review.insert(key);
        }
    }

    /// A session to pass to [`Self::review`].
    #[inline]
    pub(crate) fn next_to_review(&mut self) -> Option<SessionKey> {
        self.due_for_review.pop_first()
    }

    /// Gives up a session's records for a snapshot of about `snapshot_bytes`, if most of them are stale. The next
    /// review comes once they have grown by a good part of that, so that this costs little for each record.
    pub(crate) fn review(&mut self, key: SessionKey, snapshot_bytes: usize) {
        let Some(copy) = self.copies.get_mut(key) else {
            return;
        };
        if copy.bytes > 2 * snapshot_bytes + SPARE_BYTES {
            copy.next_write = NextWrite::Snapshot;
        }
        copy.review_at = copy.bytes + SPARE_BYTES.max(snapshot_bytes / 2);
    }
}

/// Writing.
impl Journal {
    #[inline]
    pub(crate) fn has_writes(&self) -> bool {
        !self.changed.is_empty() || !self.last_writes.is_empty()
    }

    /// Whether the last write of a session that has left the endpoint has yet to go to the store.
    pub(crate) fn has_last_write(&self, id: SessionId) -> bool {
        self.last_writes.contains_key(&id)
    }

    /// Whether a session that is leaving the endpoint lives on in the store.
    pub(crate) fn outlives_endpoint(&self, id: SessionId) -> bool {
        let write = self.last_writes.get(&id);
        write.is_some_and(|write| write.edit != Edit::Delete)
    }

    /// Starts a batch with the last writes of the sessions that have left. Add one for each session that it gives.
    pub(crate) fn start_batch(&mut self) -> (Batch, BTreeSet<SessionKey>) {
        self.polled = self.polled.next();
        let batch = Batch {
            id: self.polled,
            writes: std::mem::take(&mut self.last_writes)
                .into_values()
                .collect(),
        };
        (batch, std::mem::take(&mut self.changed))
    }

    /// Makes the new messages of a session's streams wait for the batch that has just been started.
    pub(crate) fn await_messages(
        &mut self,
        key: SessionKey,
        appended: impl Fn(StreamKey) -> Option<u64>,
    ) {
        let Some(copy) = self.copies.get_mut(key) else {
            return;
        };
        for stream in std::mem::take(&mut copy.changed_streams) {
            if let Some(through) = appended(stream) {
                let waiting = self.waiting.entry(copy.id).or_default();
                waiting.push((self.polled, Output::Messages(stream, through)));
            }
        }
    }

    /// All that has been recorded for a session since its last write, or `None` if it is not stored.
    pub(crate) fn take_write(
        &mut self,
        timers: &mut Timers,
        now: Time,
        key: SessionKey,
        expiry: Expiry,
        snapshot: impl FnOnce() -> Frame,
    ) -> Option<Write> {
        let copy = self.copies.get_mut(key)?;
        let no_records = NextWrite::Records(Frame::default());
        let edit = match std::mem::replace(&mut copy.next_write, no_records) {
            NextWrite::Records(records) if records.payload_len() == 0 => Edit::Keep,
            NextWrite::Records(records) => {
                copy.bytes += Frame::HEADER_LEN;
                Edit::Append(records.finish())
            }
            NextWrite::Snapshot => {
                let snapshot = snapshot().finish();
                copy.bytes = snapshot.len();
                copy.review_at = 0;
                Edit::Replace(snapshot)
            }
        };
        copy.fresh_until = expiry.idle_since + expiry.timeout / GRACE_DIVISOR;
        timers.set(&mut copy.alarm, Timer::StoredCopy(key), copy.fresh_until);
        Some(Write {
            session: copy.id,
            edit,
            keep_for: copy.fresh_until + expiry.timeout - now,
            release: false,
        })
    }

    /// Makes `write` the last of a session that lives on in the store.
    pub(crate) fn release(&mut self, mut write: Write) {
        write.release = true;
        self.last_writes.insert(write.session, write);
    }

    /// Makes the last write of a session that has ended.
    pub(crate) fn delete(&mut self, key: SessionKey) {
        if let Some(copy) = self.copies.get(key) {
            self.release(Write {
                session: copy.id,
                edit: Edit::Delete,
                keep_for: Duration::ZERO,
                release: true,
            });
        }
    }
}

/// Output that waits for the store.
impl Journal {
    /// Whether an exchange must send nothing yet.
    #[inline]
    pub(crate) fn is_holding(&self, exchange: ExchangeId) -> bool {
        self.held.contains_key(exchange)
    }

    /// Holds an exchange back until the store has all of the session's records so far.
    pub(crate) fn hold_until_stored(&mut self, exchange: ExchangeId, key: SessionKey) {
        if let Some(copy) = self.copies.get(key)
            && copy.latest > copy.committed.max(self.committed)
        {
            self.hold(exchange, copy.id, copy.latest);
        }
    }

    /// Holds an exchange back until the store has the last write of a session that is ending.
    pub(crate) fn hold_until_ended(&mut self, exchange: ExchangeId, key: SessionKey) {
        if let Some(copy) = self.copies.get(key) {
            self.hold(exchange, copy.id, self.polled.next());
        }
    }

    fn hold(&mut self, exchange: ExchangeId, session: SessionId, batch: BatchId) {
        if self.held.insert(exchange, batch) != Some(batch) {
            let waiting = self.waiting.entry(session).or_default();
            waiting.push((batch, Output::Head(exchange)));
        }
    }

    /// Says that an exchange has ended, or that what it sends no longer depends on the store.
    #[inline]
    pub(crate) fn stop_holding(&mut self, exchange: ExchangeId) {
        self.held.remove(exchange);
    }

    pub(crate) fn held(&self) -> Vec<ExchangeId> {
        self.held.keys().collect()
    }

    /// Says that `batch` and all before it are durable, and gives the output that waited for them.
    pub(crate) fn commit(&mut self, batch: BatchId) -> Vec<Output> {
        self.committed = batch.clamp(self.committed, self.polled);
        let sessions: Vec<SessionId> = self.waiting.keys().copied().collect();
        let mut released = Vec::new();
        for id in sessions {
            released.extend(self.commit_session(id, None, self.committed));
        }
        released
    }

    /// The same for the writes of one session. `key` is that session, if it is still live.
    pub(crate) fn commit_session(
        &mut self,
        id: SessionId,
        key: Option<SessionKey>,
        batch: BatchId,
    ) -> Vec<Output> {
        let batch = batch.min(self.polled);
        if let Some(copy) = key.and_then(|key| self.copies.get_mut(key)) {
            copy.committed = copy.committed.max(batch);
        }
        let Some(waiting) = self.waiting.get_mut(&id) else {
            return Vec::new();
        };
        let mut released = Vec::new();
        for (awaited, output) in waiting.extract_if(.., |(awaited, _)| *awaited <= batch) {
            // An exchange that was held again waits on for the later batch.
            if let Output::Head(exchange) = output
                && self.held.get(exchange) == Some(&awaited)
            {
                self.held.remove(exchange);
            }
            released.push(output);
        }
        if waiting.is_empty() {
            self.waiting.remove(&id);
        }
        released
    }

    /// Gives up on a session whose writes the store will not have, and gives the exchanges that waited for them.
    pub(crate) fn abandon(&mut self, id: SessionId) -> Vec<ExchangeId> {
        self.last_writes.remove(&id);
        let mut exchanges = Vec::new();
        for (_, output) in self.waiting.remove(&id).unwrap_or_default() {
            if let Output::Head(exchange) = output
                && self.held.remove(exchange).is_some()
            {
                exchanges.push(exchange);
            }
        }
        exchanges
    }
}
