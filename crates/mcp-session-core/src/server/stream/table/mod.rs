//! The stream table. Each change goes through it, so that the journal, the budget and the timers stay in step.

mod listeners;

use slotmap::{SecondaryMap, SlotMap};

use super::retention::{Holdings, Retention};
use super::{QUEUE_NUMBER, SessionStreams, Stream};
use crate::jsonrpc::SharedId;
use crate::replay::{Lane, Log, Piece};
use crate::server::context::{AccountOwner, Context, Notice};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::record::{Record, StreamKind, StreamRecord};
use crate::server::timers::Timer;
use crate::server::{CallId, Event, ExchangeId, Holder, SendError, Sender, SharedLimit};

#[derive(Default)]
pub(crate) struct Streams {
    streams: SlotMap<StreamKey, Stream>,
    sessions: SecondaryMap<SessionKey, SessionStreams>,
    retention: Retention,
}

impl std::ops::Index<StreamKey> for Streams {
    type Output = Stream;

    #[inline]
    fn index(&self, key: StreamKey) -> &Stream {
        &self.streams[key]
    }
}

/// Opening and removing streams.
impl Streams {
    pub(crate) fn len(&self) -> usize {
        self.streams.len()
    }

    pub(crate) fn get(&self, key: StreamKey) -> Option<&Stream> {
        self.streams.get(key)
    }

    pub(crate) fn of_session(&self, session: SessionKey) -> &SessionStreams {
        &self.sessions[session]
    }

    pub(crate) fn add_session(&mut self, session: SessionKey, streams: SessionStreams) {
        self.sessions.insert(session, streams);
    }

    /// Lets go of a session's streams. Those that have a reader last until it has taken what is there.
    pub(crate) fn remove_session(&mut self, cx: &mut Context, session: SessionKey) {
        for key in self.sessions[session].all() {
            if self[key].kind == StreamKind::Queue {
                self.streams[key].set_feeding(false);
            }
            self.release_senders(cx, key);
            let Some(reader) = self[key].reader() else {
                self.remove(cx, key);
                continue;
            };
            self.charge(cx, key, Holdings::default());
            self.streams[key].leave_session();
            self.recount(cx, key);
            cx.events.wake(reader);
        }
        self.sessions.remove(session);
    }

    /// Opens the stream of a POST that has no session.
    pub(crate) fn open_alone(&mut self, cx: &mut Context, holder: Holder) -> StreamKey {
        let log = Log::new(cx.limits().segment_bytes());
        self.streams.insert_with_key(|key| {
            let owner = AccountOwner::Stream(key);
            let buffered = cx.budget.open(holder, owner, SharedLimit::Buffered);
            Stream::new(&mut cx.budget, buffered, StreamKind::Call, None, log)
        })
    }

    /// Opens a stream that has no number yet, and so cannot be resumed.
    pub(crate) fn open(
        &mut self,
        cx: &mut Context,
        session: SessionKey,
        kind: StreamKind,
    ) -> StreamKey {
        let log = Log::new(cx.limits().segment_bytes());
        let account = self.sessions[session].account();
        let buffered = cx.budget.charge(account, SharedLimit::Buffered);
        let stream = Stream::new(&mut cx.budget, buffered, kind, Some(session), log);
        self.streams.insert(stream)
    }

    /// Opens a stream that can be resumed.
    pub(crate) fn open_numbered(
        &mut self,
        cx: &mut Context,
        session: SessionKey,
        kind: StreamKind,
    ) -> StreamKey {
        let key = self.open(cx, session, kind);
        self.make_resumable(cx, key);
        key
    }

    /// Gives a stream a number, if it has a session. From then on it is journaled and kept for replay.
    pub(crate) fn make_resumable(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &self[key];
        let Some(session) = stream.session else {
            return;
        };
        let number = match stream.kind {
            StreamKind::Queue => QUEUE_NUMBER,
            _ => self.sessions[session].next_number(),
        };
        cx.journal
            .record(session, Record::StreamOpened(number, stream.kind));
        self.set_number(session, key, number);
        for (_, request_id) in self[key].calls.clone() {
            self.record(cx, key, StreamRecord::Awaiting(request_id.json().text()));
        }
    }

    fn set_number(&mut self, session: SessionKey, key: StreamKey, number: u64) {
        self.streams[key].number = Some(number);
        self.sessions[session].insert(number, key);
    }

    /// Forgets a stream that has no reader and no calls.
    fn forget(&mut self, cx: &mut Context, key: StreamKey) {
        if let Some((session, number)) = self[key].resumable_as() {
            let streams = &mut self.sessions[session];
            streams.remove(number);
            cx.journal.record(session, Record::StreamDropped(number));
            if streams.numbered().all(|(left, _)| left == QUEUE_NUMBER) {
                // It has no event left, so none should stay in the store.
                cx.journal.rewrite(session);
            } else if (streams.numbered().len() + 1).is_power_of_two() {
                // A session that has gone quiet shrinks without its journal growing.
                cx.journal.request_review(session);
            }
        }
        self.remove(cx, key);
    }

    fn remove(&mut self, cx: &mut Context, key: StreamKey) {
        self.charge(cx, key, Holdings::default());
        if let Some(stream) = self.streams.remove(key) {
            stream.release(&mut cx.budget, &mut cx.timers, key);
        }
    }
}

/// Changing a stream's contents.
impl Streams {
    /// Journals a change, if the stream is stored, and makes it.
    #[inline]
    pub(crate) fn record(&mut self, cx: &mut Context, key: StreamKey, record: StreamRecord<'_>) {
        let stream = &mut self.streams[key];
        let is_stored = match stream.resumable_as() {
            Some((session, number)) => cx.journal.record_on_stream(session, key, number, record),
            None => false,
        };
        let is_behind = stream.reader().is_some() && stream.log.unwritten_bytes() > 0;
        stream.apply(cx.now, record);
        if !is_stored {
            stream.log.commit(u64::MAX);
        }
        match record {
            StreamRecord::Awaiting(_) | StreamRecord::Answered(_) => {}
            // In a burst, each message joins others that the reader has yet to take, and nothing else changes.
            StreamRecord::Appended { lines, .. } if is_behind => {
                let bytes = stream.buffered.amount() + lines.len();
                cx.budget.set(&mut stream.buffered, bytes);
            }
            _ => self.recount(cx, key),
        }
    }

    /// Appends one message, whatever the window says, and wakes nobody.
    #[inline]
    pub(crate) fn append(&mut self, cx: &mut Context, key: StreamKey, lane: Lane, line: &[u8]) {
        let record = StreamRecord::Appended {
            lane,
            first: self[key].log.appended() + 1,
            count: 1,
            lines: line,
        };
        self.record(cx, key, record);
    }

    /// Lets a stream's messages up to `through` go out, because the store has them.
    pub(crate) fn commit(&mut self, cx: &mut Context, key: StreamKey, through: u64) {
        let Some(stream) = self.streams.get_mut(key) else {
            return;
        };
        stream.log.commit(through);
        if let Some(reader) = stream.reader() {
            cx.events.wake(reader);
        }
    }

    /// Starts a new epoch for a session's event IDs.
    pub(crate) fn begin_epoch(&mut self, cx: &mut Context, session: SessionKey, epoch: u32) {
        cx.journal.record(session, Record::Epoch(epoch));
        self.apply_stored(cx, session, Record::Epoch(epoch));
    }

    /// Makes a change that is in the journal already. Records about the session itself are for that to apply.
    pub(crate) fn apply_stored(
        &mut self,
        cx: &mut Context,
        session: SessionKey,
        record: Record<'_>,
    ) {
        let streams = &mut self.sessions[session];
        match record {
            Record::Epoch(epoch) => {
                let ended = streams.begin_epoch(epoch);
                for (_, key) in streams.numbered() {
                    let log = &mut self.streams[key].log;
                    log.end_epoch(ended, log.appended());
                }
            }
            Record::NextStream(number) => streams.skip_to_number(number),
            Record::StreamOpened(number, kind) => {
                let key = self.open(cx, session, kind);
                self.set_number(session, key, number);
            }
            Record::Stream(number, record) => {
                let Some(key) = streams.get(number) else {
                    return;
                };
                let stream = &mut self.streams[key];
                // A log drops whole segments. Where one ends depends on when its messages came, which is not stored.
                match record {
                    StreamRecord::Trimmed { lane, through } => {
                        stream.log.split_after(lane, through)
                    }
                    StreamRecord::Moved { through } => {
                        stream.log.split_after(Lane::Notifications, through);
                    }
                    _ => {}
                }
                stream.apply(cx.now, record);
            }
            Record::StreamDropped(number) => {
                if let Some(key) = streams.remove(number) {
                    self.remove(cx, key);
                }
            }
            _ => {}
        }
    }

    /// Puts a stream that has been rebuilt from its records into service, with no reader.
    pub(crate) fn revive(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &mut self.streams[key];
        stream.log.commit(u64::MAX);
        if stream.kind != StreamKind::Queue {
            // Only a client's cursor knows what arrived, so all of it may have.
            stream.log.seek(u64::MAX);
            stream.remove_reader(cx.now);
        }
        self.note_possible_loss_in_restore(cx, key);
        self.recount(cx, key);
        self.set_alarm(cx, key);
    }
}

/// Calls, and the window that makes them wait.
impl Streams {
    pub(crate) fn add_call(
        &mut self,
        cx: &mut Context,
        key: StreamKey,
        call: CallId,
        request_id: SharedId,
    ) {
        if self[key].number.is_some() {
            self.record(cx, key, StreamRecord::Awaiting(request_id.json().text()));
        }
        self.streams[key].add_call(call, request_id);
    }

    pub(crate) fn remove_call(
        &mut self,
        cx: &mut Context,
        key: StreamKey,
        call: CallId,
        request_id: &str,
    ) {
        self.streams[key].remove_call(call);
        if self[key].number.is_some() {
            self.record(cx, key, StreamRecord::Answered(request_id));
        }
    }

    /// Ends the stream of a POST, whose last call has ended.
    pub(crate) fn close(&mut self, cx: &mut Context, key: StreamKey) {
        self.record(cx, key, StreamRecord::Closed);
        self.tidy(cx, key);
    }

    /// Says whether `call`, or else the session, may append now. If not, it gets [`Event::Writable`] later.
    #[inline]
    pub(crate) fn check_window(
        &mut self,
        cx: &mut Context,
        key: StreamKey,
        call: Option<CallId>,
    ) -> Result<(), SendError> {
        let stream = &mut self.streams[key];
        if stream.has_room(cx.limits()) {
            return Ok(());
        }
        stream.block(cx.now, call);
        self.set_alarm(cx, key);
        Err(SendError::Blocked)
    }

    /// Says that a call has given up waiting for room.
    pub(crate) fn stop_waiting(&mut self, key: StreamKey, call: CallId) {
        self.streams[key].stop_waiting(call);
    }

    /// Lets waiting senders go on, if there is room for them.
    pub(crate) fn release_senders(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &mut self.streams[key];
        let Some(calls) = stream.unblock(cx.now, cx.limits()) else {
            return;
        };
        if let (StreamKind::Queue, Some(session)) = (stream.kind, stream.session) {
            let session = self.sessions[session].id();
            cx.events.push(Event::Writable(Sender::Session(session)));
        }
        for call in calls {
            cx.events.push(Event::Writable(Sender::Call(call)));
        }
    }

    /// Does what is due for a stream, and gives the calls that have waited too long for its reader.
    pub(crate) fn handle_timeout(&mut self, cx: &mut Context, key: StreamKey) -> Vec<CallId> {
        let stream = &mut self.streams[key];
        cx.timers.clear(&mut stream.alarm, Timer::Stream(key));
        if stream.deadline(cx.limits()) > cx.now {
            self.set_alarm(cx, key);
        } else if stream.is_dormant() {
            self.forget(cx, key);
        } else if let Some(blocked) = stream.blocked.take() {
            return blocked.calls;
        }
        Vec::new()
    }

    fn set_alarm(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &mut self.streams[key];
        let deadline = stream.deadline(cx.limits());
        cx.timers
            .set(&mut stream.alarm, Timer::Stream(key), deadline);
    }
}

/// Readers.
impl Streams {
    /// Gives a stream to `reader`, and returns the exchange that it takes over from.
    pub(crate) fn attach(&mut self, key: StreamKey, reader: ExchangeId) -> Option<ExchangeId> {
        self.streams[key].attach(reader)
    }

    /// Puts the reader after `position`, or with none, after all that any reader was given.
    pub(crate) fn seek(&mut self, cx: &mut Context, key: StreamKey, position: Option<u64>) {
        let log = &mut self.streams[key].log;
        match position {
            Some(position) => log.seek(position),
            None => log.seek_furthest(),
        }
        self.recount(cx, key);
    }

    pub(crate) fn remove_reader(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &mut self.streams[key];
        stream.remove_reader(cx.now);
        if let Some(session) = stream.session
            && (stream.number.is_some() || stream.kind == StreamKind::Shared)
        {
            self.stop_listening(cx, session, key);
        }
        self.tidy(cx, key);
    }

    /// See [`Log::read`]. Call [`Self::finish_reading`] afterwards.
    #[inline]
    pub(crate) fn read(
        &mut self,
        key: StreamKey,
        max_bytes: usize,
        emit: impl FnMut(Piece<'_>),
    ) -> bool {
        self.streams[key].log.read(max_bytes, emit)
    }

    /// Moves the reader over the gap just ahead of it, and gives the number of messages that it lacks.
    pub(crate) fn skip_gap(&mut self, cx: &mut Context, key: StreamKey) -> u64 {
        let stream = &mut self.streams[key];
        let first = stream.log.written() + 1;
        let missed = stream.log.skip_gap();
        if missed > 0
            && let Some(session) = stream.session
        {
            cx.notices.push_back(Notice::Lost {
                session,
                stream: key,
                positions: first..=stream.log.written(),
            });
        }
        missed
    }

    /// Packs what has been read if it is kept for replay, frees it if not, and lets senders go on.
    pub(crate) fn finish_reading(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &mut self.streams[key];
        if stream.number.is_some() {
            stream.log.pack_written();
        } else {
            let through = stream.log.written();
            for lane in Lane::BOTH {
                stream.apply(cx.now, StreamRecord::Trimmed { lane, through });
            }
        }
        self.recount(cx, key);
        self.release_senders(cx, key);
        self.enforce_session_limit(cx, key);
    }

    /// Frees what nobody can use any more, after a stream has lost its reader or its last call.
    fn tidy(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &self[key];
        if !stream.is_unreachable() {
            self.recount(cx, key);
            self.set_alarm(cx, key);
            self.enforce_session_limit(cx, key);
        } else if stream.kind == StreamKind::Shared && stream.session.is_some() {
            // It is a pipe's, and it goes with that session.
        } else if stream.calls.is_empty() {
            self.remove(cx, key);
        } else {
            self.discard_messages(cx, key);
        }
    }
}

/// What streams cost, and trimming them.
impl Streams {
    /// Brings the budget up to date with a stream that has changed.
    #[inline]
    fn recount(&mut self, cx: &mut Context, key: StreamKey) {
        self.charge(cx, key, Holdings::of(&self[key]));
    }

    #[inline]
    fn charge(&mut self, cx: &mut Context, key: StreamKey, holdings: Holdings) {
        let stream = &mut self.streams[key];
        let old = stream.charge(&mut cx.budget, holdings);
        if old != stream.retained
            && let Some(session) = stream.session
        {
            self.retention.update(session, key, old, stream.retained);
        }
    }

    /// Trims the notifications of the session that `key` is in, down to `limits.session_replay_bytes`.
    pub(crate) fn enforce_session_limit(&mut self, cx: &mut Context, key: StreamKey) {
        let Some(session) = self[key].session else {
            return;
        };
        while self.retention.notification_bytes(session) > cx.limits().session_replay_bytes
            && let Some((key, Lane::Notifications)) = self.retention.next_to_trim(session)
        {
            self.trim_oldest(cx, key, Lane::Notifications);
        }
    }

    /// Drops the least missed of what a session keeps for replay. Returns false if it keeps nothing.
    pub(crate) fn trim_replay(&mut self, cx: &mut Context, session: SessionKey) -> bool {
        let Some((key, rank)) = self.retention.next_to_trim(session) else {
            return false;
        };
        let stream = &self[key];
        let is_spent = stream.is_dormant() && stream.log.unwritten_bytes() == 0;
        if stream.kind == StreamKind::Queue {
            self.trim_oldest(cx, key, Lane::Notifications);
        } else if rank == Lane::Pinned && is_spent {
            self.forget(cx, key);
        } else {
            self.trim_oldest(cx, key, rank);
        }
        true
    }

    fn trim_oldest(&mut self, cx: &mut Context, key: StreamKey, lane: Lane) {
        if let Some(segment) = self[key].log.oldest(lane) {
            self.trim(cx, key, lane, segment.last());
        }
    }

    /// Drops every message of a stream that no exchange reads, written or not. A resume finds a gap.
    pub(crate) fn discard_messages(&mut self, cx: &mut Context, key: StreamKey) {
        for lane in Lane::BOTH {
            self.trim(cx, key, lane, self[key].log.appended());
        }
        self.release_senders(cx, key);
    }

    fn trim(&mut self, cx: &mut Context, key: StreamKey, lane: Lane, through: u64) {
        self.record(cx, key, StreamRecord::Trimmed { lane, through });
        // What a queue drops has never been sent. Other streams learn of a loss when a reader comes to it.
        let stream = &self[key];
        if let (StreamKind::Queue, Some(session)) = (stream.kind, stream.session) {
            cx.notices.push_back(Notice::Lost {
                session,
                stream: key,
                positions: 0..=through,
            });
        }
    }
}
