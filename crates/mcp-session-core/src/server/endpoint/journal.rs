//! Hands records to a store, holds output back until they are stored, and rebuilds sessions from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Endpoint;
use super::sessions::{QUEUE, SHARED};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::log::{Lane, Segment};
use crate::server::record::{self, Frame, Record, StreamKind, StreamRecord};
use crate::server::{Event, ExchangeId, Outcome, RestoreError, SessionId};
use crate::{Dialect, Json, RpcError, Time};

/// Names a [`Batch`], for [`Endpoint::handle_commit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

/// What a store has to write before the output that depends on it can go.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Give this back once every write here, and in each earlier batch, is durable.
    pub id: BatchId,
    /// At most one for each session.
    pub writes: Vec<(SessionId, Write)>,
}

/// A change to one session's stored bytes.
#[derive(Clone, PartialEq, Eq)]
pub enum Write {
    /// These bytes take the place of any that are there.
    Replace(Vec<u8>),
    /// These bytes go after those that are there.
    Append(Vec<u8>),
    /// The session has ended.
    Delete,
}

impl std::fmt::Debug for Write {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Replace(bytes) => write!(f, "Replace({} bytes)", bytes.len()),
            Self::Append(bytes) => write!(f, "Append({} bytes)", bytes.len()),
            Self::Delete => f.write_str("Delete"),
        }
    }
}

enum Pending {
    Records { frame: Frame, replace: bool },
    Delete,
}

#[derive(Default)]
pub(super) struct Journal {
    /// Batches up to `polled` are with the store, and those up to `stored` are durable.
    polled: u64,
    stored: u64,
    pending: BTreeMap<SessionId, Pending>,
    appended_to: BTreeSet<StreamKey>,
    /// How far each batch that is with the store takes each stream.
    marks: VecDeque<(u64, StreamKey, u64)>,
    held: Vec<ExchangeId>,
}

impl Endpoint {
    /// Starts to keep a journal, before any session opens. From now on no client sees a session ID or an
    /// event that [`Self::handle_commit`] has not covered.
    pub fn keep_journal(&mut self) {
        self.journal.get_or_insert_default();
    }

    /// Whether [`Self::poll_journal`] has something to give.
    pub fn has_journal_writes(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| !journal.pending.is_empty())
    }

    /// Takes all that has been recorded since the last batch.
    pub fn poll_journal(&mut self) -> Option<Batch> {
        let journal = self.journal.as_mut().filter(|journal| !journal.pending.is_empty())?;
        journal.polled += 1;
        for key in std::mem::take(&mut journal.appended_to) {
            journal
                .marks
                .extend(self.streams.get(key).map(|stream| (journal.polled, key, stream.log.appended())));
        }
        let writes = std::mem::take(&mut journal.pending).into_iter().map(|(id, pending)| match pending {
            Pending::Records { frame, replace: true } => (id, Write::Replace(frame.finish())),
            Pending::Records { frame, replace: false } => (id, Write::Append(frame.finish())),
            Pending::Delete => (id, Write::Delete),
        });
        Some(Batch { id: BatchId(journal.polled), writes: writes.collect() })
    }

    /// Says that a batch and all before it are durable, which releases the output that waited for them.
    pub fn handle_commit(&mut self, batch: BatchId) {
        let Some(journal) = &mut self.journal else { return };
        journal.stored = batch.0.clamp(journal.stored, journal.polled);
        let mut released: Vec<_> = journal
            .held
            .extract_if(.., |&mut id| self.exchanges.get(id).is_none_or(|held| held.batch <= journal.stored))
            .collect();
        let done = journal.marks.partition_point(|&(batch, ..)| batch <= journal.stored);
        for (_, key, through) in journal.marks.drain(..done) {
            if let Some(stream) = self.streams.get_mut(key) {
                stream.log.commit(through);
                released.extend(stream.reader);
            }
        }
        released.into_iter().for_each(|exchange| self.signal(exchange));
    }

    /// Makes a session's next write a [`Write::Replace`] with its snapshot, which bounds its journal.
    pub fn compact(&mut self, id: SessionId) {
        if let (Some(frame), Some(journal)) = (self.snapshot_frame(id), &mut self.journal) {
            journal.pending.insert(id, Pending::Records { frame, replace: true });
        }
    }

    /// The shortest list of records that rebuilds a session, for [`Self::restore`].
    pub fn snapshot(&self, id: SessionId) -> Option<Vec<u8>> {
        self.snapshot_frame(id).map(Frame::finish)
    }

    fn snapshot_frame(&self, id: SessionId) -> Option<Frame> {
        let key = *self.by_id.get(&id)?;
        let session = &self.sessions[key];
        let (info, mut frame) = (&session.info, Frame::default());
        frame.push(Record::Opened {
            dialect: info.dialect,
            version: info.version,
            tag: session.tag,
            principal: info.principal(),
        });
        let (capabilities, client_info) = info.client.split_at(info.capabilities_len as usize);
        let optional = [
            info.is_initialized().then_some(Record::Initialized {
                version: info.version,
                capabilities,
                client_info,
            }),
            session.confirmed.then_some(Record::Confirmed),
            (!session.value.is_empty()).then_some(Record::Value(&session.value)),
        ];
        let always = [
            Record::LogLevel(session.log_level),
            Record::Epoch(session.epoch),
            Record::NextStream(session.next_stream),
        ];
        let resources = session.resources.iter().map(|uri| Record::Subscribed(uri));
        optional.into_iter().flatten().chain(always).chain(resources).for_each(|record| frame.push(record));
        for (&number, &key) in &session.streams {
            let stream = &self.streams[key];
            frame.push(Record::StreamOpened(number, stream.kind));
            let mut push = |record| frame.push(Record::Stream(number, record));
            for (lane, segment) in stream.log.segments() {
                push(StreamRecord::Appended {
                    lane,
                    first: segment.first,
                    count: segment.count,
                    lines: &segment.lines,
                });
            }
            push(StreamRecord::Appended {
                lane: Lane::Notifications,
                first: stream.log.appended() + 1,
                count: 0,
                lines: &[],
            });
            stream
                .earlier_epochs
                .iter()
                .for_each(|&(epoch, through)| push(StreamRecord::EarlierEpoch { epoch, through }));
            stream.awaiting.iter().for_each(|id| push(StreamRecord::Awaiting(id)));
            if stream.kind == StreamKind::Queue {
                push(StreamRecord::Drawn { through: stream.log.written() });
            } else if stream.closed {
                push(StreamRecord::Closed);
            }
        }
        self.snapshot_pipe_calls(key, &mut frame);
        Some(frame)
    }

    /// Rebuilds a session from a snapshot or a journal. Calls that were running end in an error on their
    /// streams, and do not run again.
    pub fn restore(&mut self, now: Time, id: SessionId, stored: &[u8]) -> Result<(), RestoreError> {
        if self.by_id.contains_key(&id) {
            return Err(RestoreError::Live);
        }
        let key = self.insert_session(now, id);
        let (mut opened, mut pipe_calls) = (false, Vec::new());
        let replayed = record::decode(stored, |record| {
            // Exactly the first record opens the session.
            if matches!(record, Record::Opened { .. }) == std::mem::replace(&mut opened, true)
                || !self.fits(key, record)
            {
                return Err(RestoreError::Corrupt);
            }
            if let Record::PipeCall { id, filter } = record {
                pipe_calls.push((id, filter));
            }
            self.apply(now, key, record);
            Ok(())
        });
        let session = &self.sessions[key];
        let whole = opened && (session.info.dialect != Dialect::HttpSse || session.shared_stream().is_some());
        let outcome = replayed.and(if whole { Ok(()) } else { Err(RestoreError::Truncated) });
        // Only now, so that bad bytes evict nobody. The new session is not idle yet, and counts already.
        if let Err(error) = outcome.and_then(|()| self.make_room(now, 1).map_err(|_| RestoreError::Full)) {
            self.discard_session(now, key);
            return Err(error);
        }
        self.revive(now, key);
        if self.sessions[key].info.dialect == Dialect::Pipe {
            self.revive_pipe(now, key, &pipe_calls);
        }
        Ok(())
    }

    /// Whether a stored record can follow those before it.
    fn fits(&self, key: SessionKey, record: Record<'_>) -> bool {
        let session = &self.sessions[key];
        let http_sse = session.info.dialect == Dialect::HttpSse;
        match record {
            Record::StreamOpened(number, kind) => {
                let placed = match kind {
                    StreamKind::Queue => number == QUEUE,
                    StreamKind::Shared => http_sse && number == SHARED,
                    StreamKind::Call | StreamKind::Listen => {
                        !self.facts_of(key).one_stream && number != QUEUE
                    }
                };
                placed && !session.streams.contains_key(&number)
            }
            Record::Stream(number, record) => {
                session.streams.get(&number).map(|&stream| &self.streams[stream]).is_some_and(|stream| {
                    let is_queue = stream.kind == StreamKind::Queue;
                    match record {
                        StreamRecord::Appended { first, lane, .. } => {
                            first > stream.log.appended() && !(is_queue && lane == Lane::Pinned)
                        }
                        StreamRecord::Drawn { through } => {
                            let splits =
                                |segment: &Segment| (segment.first..segment.last()).contains(&through);
                            is_queue
                                && through >= stream.log.written()
                                && !stream.log.segments().iter().any(|(_, segment)| splits(segment))
                        }
                        StreamRecord::Closed => stream.kind == StreamKind::Call,
                        StreamRecord::Awaiting(_) => {
                            matches!(stream.kind, StreamKind::Call | StreamKind::Shared) && !stream.closed
                        }
                        _ => true,
                    }
                })
            }
            _ => true,
        }
    }

    fn revive(&mut self, now: Time, key: SessionKey) {
        let epoch = u32::from_le_bytes(self.entropy.draw());
        self.record(now, key, Record::Epoch(epoch));
        let error = restarted();
        let mut line = Vec::new();
        for stream_key in self.sessions[key].streams.values().copied().collect::<Vec<_>>() {
            let stream = &mut self.streams[stream_key];
            stream.log.commit(u64::MAX);
            if stream.kind != StreamKind::Queue {
                // Only a client's cursor knows what arrived, so all of it may have.
                stream.log.seek(u64::MAX);
                self.sessions[key].tail_in_doubt |=
                    stream.kind == StreamKind::Listen && stream.log.appended() > 0;
            }
            let unfinished = stream.kind == StreamKind::Call && !stream.closed;
            for id in stream.awaiting.clone() {
                Outcome::error(Json::trusted(&id), &error, &mut line);
                self.append(now, stream_key, Lane::Pinned, &line);
                self.change(now, stream_key, StreamRecord::Settled(&id));
            }
            if unfinished {
                self.change(now, stream_key, StreamRecord::Closed);
            }
            self.settle(stream_key);
            self.arm_stream(stream_key);
        }
        self.enforce_retention(now, Some(key));
        self.touch(now, key);
        self.events.push_back(Event::SessionOpened(self.sessions[key].info.clone()));
    }

    pub(super) fn journal_record(&mut self, key: SessionKey, record: Record<'_>) {
        let Some(journal) = &mut self.journal else { return };
        let session = &mut self.sessions[key];
        if session.info.dialect == Dialect::Pipe
            || matches!(record, Record::Opened { dialect: Dialect::Pipe, .. })
        {
            return;
        }
        session.batch = journal.polled + 1;
        let fresh =
            || Pending::Records { frame: Frame::default(), replace: matches!(record, Record::Opened { .. }) };
        let pending = journal.pending.entry(session.info.id).or_insert_with(fresh);
        if matches!(record, Record::Opened { .. }) {
            // An adopted ID can be used again as soon as its session has ended.
            *pending = fresh();
        }
        if let Pending::Records { frame, .. } = pending {
            frame.push(record);
        }
    }

    /// Says whether the stream is journaled, so that its output must wait for a commit.
    #[inline]
    pub(super) fn journal_stream_record(&mut self, key: StreamKey, record: StreamRecord<'_>) -> bool {
        let Some(journal) = &mut self.journal else { return false };
        let (Some(session), Some(number)) = (self.streams[key].session, self.streams[key].number) else {
            return false;
        };
        journal.appended_to.insert(key);
        self.journal_record(session, Record::Stream(number, record));
        true
    }

    pub(super) fn journal_end(&mut self, key: SessionKey) {
        if let Some(journal) = &mut self.journal
            && self.sessions[key].info.dialect != Dialect::Pipe
        {
            journal.pending.insert(self.sessions[key].info.id, Pending::Delete);
        }
    }

    /// Holds an exchange's head back until the store has all of the session's records so far.
    pub(super) fn hold_until_stored(&mut self, id: ExchangeId, session: SessionKey) {
        self.hold(id, self.sessions[session].batch);
    }

    pub(super) fn hold_until_all_stored(&mut self, id: ExchangeId) {
        self.hold(id, self.journal.as_ref().map_or(0, |journal| journal.polled + 1));
    }

    fn hold(&mut self, id: ExchangeId, batch: u64) {
        if let Some(journal) = self.journal.as_mut().filter(|journal| batch > journal.stored) {
            self.exchanges[id].batch = batch;
            journal.held.push(id);
        }
    }

    #[inline]
    pub(super) fn is_stored(&self, batch: u64) -> bool {
        self.journal.as_ref().is_none_or(|journal| batch <= journal.stored)
    }
}

/// The outcome of a call that was running when its session was stored.
pub(super) fn restarted() -> RpcError {
    RpcError::internal("the server restarted during the call, which may or may not have taken effect")
}
