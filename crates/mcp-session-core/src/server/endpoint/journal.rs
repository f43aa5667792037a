//! Hands records to a store, and keeps each session's stored copy small and unexpired.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use slotmap::SecondaryMap;

use super::Endpoint;
use super::held::Held;
use super::timers::{Armed, Timer};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::log::Lane;
use crate::server::record::{Frame, Record, StreamRecord};
use crate::server::{EndReason, SessionId};
use crate::{Dialect, Time};

/// A snapshot replaces a journal that is this much larger than twice the snapshot would be.
const SPARE_BYTES: usize = 16 * 1024;
/// About what a stream adds to a snapshot, besides its messages.
const STREAM_BYTES: usize = 32;
/// A stored copy outlasts its session's idle time-out by this part of it, so that only one request in
/// such a span has to extend it.
const GRACE_DIVISOR: u32 = 8;

/// Names a [`Batch`], for [`Endpoint::handle_commit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

/// What a store has to write before the output that depends on it can go.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Give this back once every write here, and in each earlier batch, is durable or
    /// [abandoned](Endpoint::abandon).
    pub id: BatchId,
    /// At most one for each session.
    pub writes: Vec<Write>,
}

/// A change to one session's stored copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Write {
    /// Whose copy it is.
    pub session: SessionId,
    /// What becomes of its bytes.
    pub edit: Edit,
    /// The copy expires this long from now, unless a later write says otherwise.
    pub keep_for: Duration,
    /// The endpoint has let go of the session, so after this write any other may restore it.
    pub release: bool,
}

/// What a [`Write`] does to the stored bytes.
#[derive(Clone, PartialEq, Eq)]
pub enum Edit {
    /// These bytes take the place of any that are there.
    Replace(Vec<u8>),
    /// These bytes go after those that are there.
    Append(Vec<u8>),
    /// The bytes stay as they are.
    Keep,
    /// The session has ended.
    Delete,
}

impl std::fmt::Debug for Edit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Replace(bytes) => write!(f, "Replace({} bytes)", bytes.len()),
            Self::Append(bytes) => write!(f, "Append({} bytes)", bytes.len()),
            Self::Keep => f.write_str("Keep"),
            Self::Delete => f.write_str("Delete"),
        }
    }
}

/// What the store has, or is about to get, of a live session. A session without one is not stored.
struct Ledger {
    /// The records for the next batch. `None` if a snapshot is to go in their place.
    unsent: Option<Frame>,
    /// The batch that has its latest record.
    batch: u64,
    /// The length of its journal, and the length at which to compare that with a snapshot's.
    bytes: usize,
    review_at: usize,
    /// The stored expiry allows for activity up to this time.
    fresh_until: Time,
    armed: Armed,
}

#[derive(Default)]
pub(super) struct Journal {
    /// Batches up to `polled` are with the store, and those up to `stored` are durable.
    polled: u64,
    pub(super) stored: u64,
    ledgers: SecondaryMap<SessionKey, Ledger>,
    changed: BTreeSet<SessionKey>,
    /// The last write of each session that has left the endpoint since the last batch.
    pub(super) ended: BTreeMap<SessionId, Write>,
    appended_to: BTreeSet<StreamKey>,
    /// How far each batch that is with the store takes each stream.
    marks: VecDeque<(u64, StreamKey, u64)>,
    pub(super) held: Vec<Held>,
}

impl Journal {
    pub(super) fn next_batch(&self) -> u64 {
        self.polled + 1
    }

    /// The batch that has the session's latest record, if it is stored at all.
    pub(super) fn batch_of(&self, key: SessionKey) -> Option<u64> {
        self.ledgers.get(key).map(|ledger| ledger.batch)
    }
}

impl Endpoint {
    /// Starts to keep a journal, before any session opens. From now on no client sees a session ID or an
    /// event that [`Self::handle_commit`] has not covered.
    pub fn keep_journal(&mut self) {
        self.journal.get_or_insert_default();
    }

    /// Whether [`Self::poll_journal`] has something to give.
    #[inline]
    pub fn has_journal_writes(&self) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| !(journal.changed.is_empty() && journal.ended.is_empty()))
    }

    /// Takes all that has been recorded since the last batch. However long it is left, what waits for a
    /// session stays within a few times the session's own size, and so does its stored copy.
    pub fn poll_journal(&mut self, now: Time) -> Option<Batch> {
        let has_writes = self.has_journal_writes();
        let journal = self.journal.as_mut().filter(|_| has_writes)?;
        journal.polled += 1;
        for key in std::mem::take(&mut journal.appended_to) {
            journal.marks.extend(
                self.streams
                    .get(key)
                    .map(|stream| (journal.polled, key, stream.log.appended())),
            );
        }
        let id = BatchId(journal.polled);
        let mut writes: Vec<_> = std::mem::take(&mut journal.ended).into_values().collect();
        for key in std::mem::take(&mut journal.changed) {
            writes.extend(self.take_write(now, key));
        }
        Some(Batch { id, writes })
    }

    /// Says that a batch and all before it are durable, which releases the output that waited for them.
    pub fn handle_commit(&mut self, batch: BatchId) {
        let Some(journal) = &mut self.journal else {
            return;
        };
        journal.stored = batch.0.clamp(journal.stored, journal.polled);
        let is_free = |held: &mut Held| {
            self.exchanges
                .get(held.exchange)
                .is_none_or(|exchange| exchange.batch <= journal.stored)
        };
        let mut released: Vec<_> = journal
            .held
            .extract_if(.., is_free)
            .map(|held| held.exchange)
            .collect();
        let done = journal
            .marks
            .partition_point(|&(batch, ..)| batch <= journal.stored);
        for (_, key, through) in journal.marks.drain(..done) {
            if let Some(stream) = self.streams.get_mut(key) {
                stream.log.commit(through);
                released.extend(stream.reader);
            }
        }
        released
            .into_iter()
            .for_each(|exchange| self.signal(exchange));
    }

    fn ledger(&mut self, key: SessionKey) -> Option<&mut Ledger> {
        self.journal.as_mut()?.ledgers.get_mut(key)
    }

    fn take_write(&mut self, now: Time, key: SessionKey) -> Option<Write> {
        self.review(key);
        let edit = match self.ledger(key)?.unsent.replace(Frame::default()) {
            Some(records) if records.payload_len() == 0 => Edit::Keep,
            Some(records) => Edit::Append(records.finish()),
            None => Edit::Replace(self.snapshot_frame(key).finish()),
        };
        let (idle_since, timeout) = self.sessions[key].idleness(self.limits());
        let ledger = self.journal.as_mut()?.ledgers.get_mut(key)?;
        match &edit {
            Edit::Replace(snapshot) => (ledger.bytes, ledger.review_at) = (snapshot.len(), 0),
            Edit::Append(_) => ledger.bytes += Frame::HEADER_LEN,
            Edit::Keep | Edit::Delete => {}
        }
        ledger.fresh_until = idle_since.unwrap_or(now) + timeout / GRACE_DIVISOR;
        self.timers
            .arm(&mut ledger.armed, Timer::Ledger(key), ledger.fresh_until);
        let keep_for = ledger.fresh_until + timeout - now;
        Some(Write {
            session: self.sessions[key].info.id,
            edit,
            keep_for,
            release: false,
        })
    }

    /// Gives up a journal for a snapshot if most of it is stale. The session is measured only once the
    /// journal has grown by a good part of its size, so that this costs little for each record.
    fn review(&mut self, key: SessionKey) {
        let ledger = self
            .journal
            .as_mut()
            .and_then(|journal| journal.ledgers.get_mut(key));
        let Some(ledger) = ledger.filter(|ledger| ledger.bytes >= ledger.review_at) else {
            return;
        };
        let session = &self.sessions[key];
        let size = |&stream: &StreamKey| {
            let log = &self.streams[stream].log;
            STREAM_BYTES
                + log.unwritten_bytes()
                + Lane::BOTH
                    .map(|lane| log.written_bytes(lane))
                    .iter()
                    .sum::<usize>()
        };
        let live = session.state_bytes + session.streams.values().map(size).sum::<usize>();
        ledger
            .unsent
            .take_if(|_| ledger.bytes > 2 * live + SPARE_BYTES);
        ledger.review_at = ledger.bytes + SPARE_BYTES.max(live / 2);
    }

    /// Starts to store a session, of which the store has `bytes` already. A pipe dies with its process.
    pub(super) fn open_ledger(&mut self, key: SessionKey, dialect: Dialect, bytes: usize) {
        let Some(journal) = self.journal.as_mut().filter(|_| dialect != Dialect::Pipe) else {
            return;
        };
        // An adopted ID can be used again as soon as its session has ended.
        journal.ended.remove(&self.sessions[key].info.id);
        let (unsent, armed) = ((bytes > 0).then(Frame::default), Armed::default());
        journal.ledgers.insert(
            key,
            Ledger {
                unsent,
                batch: 0,
                bytes,
                review_at: 0,
                fresh_until: Time::EPOCH,
                armed,
            },
        );
    }

    pub(super) fn close_ledger(&mut self, key: SessionKey) {
        let Some(journal) = &mut self.journal else {
            return;
        };
        journal.changed.remove(&key);
        if let Some(ledger) = journal.ledgers.remove(key) {
            self.timers.disarm(ledger.armed, Timer::Ledger(key));
        }
    }

    pub(super) fn has_write_for(&self, ended: SessionId) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| journal.ended.contains_key(&ended))
    }

    /// Says whether the session is stored.
    pub(super) fn journal_record(&mut self, key: SessionKey, record: Record<'_>) -> bool {
        if let Record::Opened { dialect, .. } = record {
            self.open_ledger(key, dialect, 0);
        }
        self.review(key);
        let Some(journal) = &mut self.journal else {
            return false;
        };
        let Some(ledger) = journal.ledgers.get_mut(key) else {
            return false;
        };
        ledger.batch = journal.polled + 1;
        journal.changed.insert(key);
        if let Some(records) = &mut ledger.unsent {
            let before = records.payload_len();
            records.push(record);
            ledger.bytes += records.payload_len() - before;
        }
        // A session that has gone quiet shrinks without its journal growing.
        if matches!(record, Record::StreamDropped(_))
            && self.sessions[key].streams.len().is_power_of_two()
        {
            ledger.review_at = 0;
        }
        true
    }

    /// Says whether the stream is stored, so that its output must wait for a commit.
    #[inline]
    pub(super) fn journal_stream_record(
        &mut self,
        key: StreamKey,
        record: StreamRecord<'_>,
    ) -> bool {
        let Some(journal) = &mut self.journal else {
            return false;
        };
        let (Some(session), Some(number)) = (self.streams[key].session, self.streams[key].number)
        else {
            return false;
        };
        if journal.ledgers.contains_key(session) {
            journal.appended_to.insert(key);
        }
        self.journal_record(session, Record::Stream(number, record))
    }

    pub(super) fn journal_end(&mut self, now: Time, key: SessionKey, reason: EndReason) {
        let session = self.sessions[key].info.id;
        let last = match reason {
            EndReason::Released => self.take_write(now, key),
            _ => self.ledger(key).map(|_| Write {
                session,
                edit: Edit::Delete,
                keep_for: Duration::ZERO,
                release: true,
            }),
        };
        if let (Some(journal), Some(write)) = (&mut self.journal, last) {
            journal.ended.insert(
                session,
                Write {
                    release: true,
                    ..write
                },
            );
        }
    }

    /// Follows activity in a session: extends its stored copy's life, if that does not allow for it.
    pub(super) fn refresh_expiry(&mut self, now: Time, key: SessionKey) {
        let Some(journal) = &mut self.journal else {
            return;
        };
        if journal
            .ledgers
            .get(key)
            .is_some_and(|ledger| now >= ledger.fresh_until)
        {
            journal.changed.insert(key);
        }
    }

    /// A quiet call or listener is activity too.
    pub(super) fn ledger_timed_out(&mut self, now: Time, key: SessionKey) {
        let Some(ledger) = self
            .journal
            .as_mut()
            .and_then(|journal| journal.ledgers.get_mut(key))
        else {
            return;
        };
        ledger.armed = Armed::default();
        if now < ledger.fresh_until {
            self.timers
                .arm(&mut ledger.armed, Timer::Ledger(key), ledger.fresh_until);
        } else if self.sessions[key].idleness(self.limits()).0.is_none() {
            self.refresh_expiry(now, key);
        }
    }
}
