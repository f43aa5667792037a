//! A stream's life: appending to it, back-pressure on its senders, and its end.

use smallvec::SmallVec;

use super::Endpoint;
use super::retention::Charge;
use super::timers::{Armed, Timer};
use crate::Time;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::log::{Lane, Log};
use crate::server::notification::Topic;
use crate::server::record::{Record, StreamKind, StreamRecord};
use crate::server::{
    CallId, CancelReason, Event, ExchangeId, Limits, Notification, SendError, Sender,
};

pub(super) struct Stream {
    pub(super) kind: StreamKind,
    pub(super) session: Option<SessionKey>,
    /// Set once the stream is resumable, and so durable. Without it, what is written is not kept.
    pub(super) number: Option<u64>,

    // Changed only by records, apart from the reader's place in the log:
    pub(super) log: Log,
    pub(super) awaiting: Vec<Box<str>>,
    pub(super) closed: bool,
    pub(super) earlier_epochs: Vec<(u32, u64)>,

    pub(super) reader: Option<ExchangeId>,
    /// For a queue: a listener is attached to draw from it.
    pub(super) drawn: bool,
    pub(super) calls: SmallVec<[CallId; 2]>,
    /// While a sender waits: when the reader last made progress.
    pub(super) blocked_since: Option<Time>,
    /// When it closed or lost its reader, whichever came last.
    pub(super) idle_since: Time,
    pub(super) armed: Armed,
    pub(super) charge: Charge,
}

impl Stream {
    pub(super) fn new(now: Time, kind: StreamKind, session: Option<SessionKey>) -> Self {
        Self {
            kind,
            session,
            number: None,
            log: Log::default(),
            awaiting: Vec::new(),
            closed: false,
            earlier_epochs: Vec::new(),
            reader: None,
            drawn: false,
            calls: SmallVec::new(),
            blocked_since: None,
            idle_since: now,
            armed: Armed::default(),
            charge: Charge::default(),
        }
    }

    /// Nothing writes to it or reads it: it is kept only in case of a resume.
    pub(super) fn is_dormant(&self) -> bool {
        self.reader.is_none() && (self.closed || self.kind == StreamKind::Listen)
    }

    /// Nobody can ever read what is appended.
    pub(super) fn is_unreachable(&self) -> bool {
        self.reader.is_none() && self.number.is_none()
    }

    fn deadline(&self, limits: &Limits) -> Time {
        match self.blocked_since {
            _ if self.is_dormant() => self.idle_since + limits.replay_time,
            Some(since) if self.kind != StreamKind::Queue => since + limits.stall_timeout,
            _ => Time::NEVER,
        }
    }
}

impl Endpoint {
    /// Sends a notification, or says that the sender must wait for [`Event::Writable`].
    ///
    /// A log that the client did not ask for is dropped, and so is a notification for a call whose client
    /// takes only JSON, or has left and cannot resume. So is progress that an earlier round has passed, and
    /// what the specification keeps off a subscription's stream.
    pub fn send(
        &mut self,
        now: Time,
        sender: Sender,
        notification: &Notification<'_>,
    ) -> Result<(), SendError> {
        if notification.line.len() - 1 > self.limits().message_bytes {
            return Err(SendError::TooLarge);
        }
        let (session, mut wanted_level) = match sender {
            Sender::Call(call) => match self.live_call(call)? {
                call if call.admits(notification.topic) => {
                    (call.governing_session(), call.log_level)
                }
                _ => return Ok(()),
            },
            Sender::Session(id) => (Some(*self.by_id.get(&id).ok_or(SendError::Gone)?), None),
        };
        if let Topic::Log(level) = notification.topic {
            wanted_level = session
                .map(|key| self.sessions[key].log_level)
                .or(wanted_level);
            if !self.gate.declares_logging || wanted_level.is_none_or(|wanted| level < wanted) {
                return Ok(());
            }
        }
        let Some(key) = self.route(now, sender, session) else {
            return Ok(());
        };
        let window = self.limits().stream_window.max(1);
        let stream = &mut self.streams[key];
        // A queue with no listener may never get one, so it drops its oldest in place of blocking.
        if stream.log.unwritten_bytes() >= window
            && (stream.kind != StreamKind::Queue || stream.drawn)
        {
            stream.blocked_since.get_or_insert(now);
            if let Sender::Call(call) = sender {
                self.calls[call].blocked = true;
            }
            self.arm_stream(key);
            return Err(SendError::Blocked);
        }
        if let (Sender::Call(call), Topic::Progress(done)) = (sender, notification.topic) {
            self.calls[call].progress = done;
        }
        self.push(now, key, Lane::Notifications, &notification.line);
        Ok(())
    }

    /// The stream for a message other than a response, if one can reach the client.
    pub(super) fn route(
        &mut self,
        now: Time,
        sender: Sender,
        session: Option<SessionKey>,
    ) -> Option<StreamKey> {
        match sender {
            Sender::Call(call) => self.calls[call]
                .stream
                .filter(|&stream| self.start_streaming(now, stream)),
            Sender::Session(_) => session.map(|session| self.queue_of(now, session)),
        }
    }

    /// Appends one message, whatever the window says.
    pub(super) fn push(&mut self, now: Time, key: StreamKey, lane: Lane, line: &[u8]) {
        match self.streams[key].kind {
            StreamKind::Queue => return self.enqueue(now, key, line),
            // What was queued earlier goes out earlier.
            StreamKind::Shared => {
                while self.streams[key].log.unwritten_bytes() < self.limits().stream_window
                    && self.draw(now, key)
                {}
            }
            StreamKind::Call | StreamKind::Listen => {}
        }
        self.append(now, key, lane, line);
        if let Some(reader) = self.streams[key].reader {
            self.signal(reader);
        }
    }

    pub(super) fn append(&mut self, now: Time, key: StreamKey, lane: Lane, line: &[u8]) {
        let first = self.streams[key].log.appended() + 1;
        self.change(
            now,
            key,
            StreamRecord::Appended {
                lane,
                first,
                count: 1,
                lines: line,
            },
        );
    }

    /// Like [`Self::record`], for a stream that may not be durable.
    pub(super) fn change(&mut self, now: Time, key: StreamKey, record: StreamRecord<'_>) {
        let journaled = self.journal_stream_record(key, record);
        self.apply_to_stream(now, key, record);
        if !journaled {
            self.streams[key].log.commit(u64::MAX);
        }
    }

    pub(super) fn apply_to_stream(&mut self, now: Time, key: StreamKey, record: StreamRecord<'_>) {
        let segment_bytes = self.limits().segment_bytes();
        let stream = &mut self.streams[key];
        match record {
            StreamRecord::Awaiting(id) => return stream.awaiting.push(id.into()),
            StreamRecord::Settled(id) => {
                if let Some(index) = stream.awaiting.iter().position(|awaited| **awaited == *id) {
                    stream.awaiting.remove(index);
                }
                return;
            }
            StreamRecord::EarlierEpoch { epoch, through } => {
                return stream.earlier_epochs.push((epoch, through));
            }
            StreamRecord::Appended {
                lane,
                first,
                count,
                lines,
            } => {
                let in_burst = stream.reader.is_some() && stream.log.unwritten_bytes() > 0;
                stream
                    .log
                    .append(now, lane, first, count, lines, segment_bytes);
                if in_burst {
                    return self.charge_unwritten(key, lines.len());
                }
            }
            StreamRecord::Trimmed { lane, through } => stream.log.trim(lane, through),
            StreamRecord::Drawn { through } => {
                stream.log.trim(Lane::Notifications, through);
                stream.log.seek(through);
            }
            StreamRecord::Closed => {
                (stream.closed, stream.idle_since) = (true, now);
                stream.awaiting = Vec::new();
                stream.log.shrink();
            }
        }
        self.settle(key);
    }

    /// Follows the reader's progress: lets blocked senders go on once half the window is free.
    pub(super) fn release_senders(&mut self, now: Time, key: StreamKey) {
        let low_water = self.limits().stream_window / 2;
        let stream = &mut self.streams[key];
        if stream.blocked_since.is_none() {
            return;
        }
        let is_read = stream.kind != StreamKind::Queue || stream.drawn;
        if stream.log.unwritten_bytes() > low_water && is_read {
            stream.blocked_since = Some(now);
            return;
        }
        stream.blocked_since = None;
        if let (StreamKind::Queue, Some(session)) = (stream.kind, stream.session) {
            self.events.push_back(Event::Writable(Sender::Session(
                self.sessions[session].info.id,
            )));
        }
        for &call in &stream.calls {
            if std::mem::take(&mut self.calls[call].blocked) {
                self.events.push_back(Event::Writable(Sender::Call(call)));
            }
        }
    }

    /// Follows the end of a stream's last call, or the loss of its reader.
    pub(super) fn retire(&mut self, now: Time, key: StreamKey) {
        let stream = &mut self.streams[key];
        if !stream.is_unreachable() {
            self.settle(key);
            self.arm_stream(key);
            self.enforce_retention(now, self.streams[key].session);
        } else if stream.calls.is_empty() {
            self.remove_stream(key);
        } else {
            stream.log = Log::default();
            self.settle(key);
            self.release_senders(now, key);
        }
    }

    pub(super) fn arm_stream(&mut self, key: StreamKey) {
        let deadline = self.streams[key].deadline(self.limits());
        self.timers
            .arm(&mut self.streams[key].armed, Timer::Stream(key), deadline);
    }

    pub(super) fn stream_timed_out(&mut self, now: Time, key: StreamKey) {
        if self.streams[key].deadline(self.limits()) > now {
            self.arm_stream(key);
        } else if self.streams[key].is_dormant() {
            self.drop_stream(now, key);
        } else {
            let stream = &mut self.streams[key];
            stream.blocked_since = None;
            let stalled: Vec<_> = stream
                .calls
                .iter()
                .copied()
                .filter(|&call| self.calls[call].blocked)
                .collect();
            stalled
                .into_iter()
                .for_each(|call| self.cancel(now, call, CancelReason::Stalled));
        }
    }

    /// Forgets a dormant stream.
    pub(super) fn drop_stream(&mut self, now: Time, key: StreamKey) {
        match self.streams[key] {
            Stream {
                session: Some(session),
                number: Some(number),
                ..
            } => self.record(now, session, Record::StreamDropped(number)),
            _ => self.remove_stream(key),
        }
    }

    /// Cuts a stream loose from a session that is ending.
    pub(super) fn orphan(&mut self, now: Time, key: StreamKey) {
        self.discharge(key);
        let stream = &mut self.streams[key];
        stream.drawn = false;
        self.release_senders(now, key);
        let Some(reader) = self.streams[key].reader else {
            return self.remove_stream(key);
        };
        self.leave_joinable(reader);
        self.hold_last_output(reader, key);
        let stream = &mut self.streams[key];
        (stream.session, stream.number, stream.closed) = (None, None, true);
        self.settle(key);
        self.signal(reader);
    }

    pub(super) fn remove_stream(&mut self, key: StreamKey) {
        self.discharge(key);
        if let Some(stream) = self.streams.remove(key) {
            self.timers.disarm(stream.armed, Timer::Stream(key));
        }
    }
}
