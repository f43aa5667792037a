//! A stream: a [`Log`] of messages for a client, with the calls that write to it and the exchange that reads it.
//!
//! Only four things change a stream, and each is a group of methods below:
//!
//! - A [`StreamRecord`] changes its contents, so a journal of those rebuilds it.
//! - A reader is attached, reads and is removed.
//! - Calls join it and leave it.
//! - Senders wait for room in its window, and are let go.
//!
//! Those methods are private to this folder. [`Streams`] calls them, and keeps the journal, the budget and the
//! timers in step.

mod retention;
mod session_streams;
mod table;

use smallvec::SmallVec;

pub(crate) use session_streams::{QUEUE_NUMBER, SHARED_NUMBER, SessionStreams};
pub(crate) use table::Streams;

use self::retention::{Holdings, Retained};
use super::context::Budget;
use super::event::{SessionKey, StreamKey};
use super::record::{StreamKind, StreamRecord};
use super::timers::{Alarm, Timer, Timers};
use super::{AccountId, CallId, Charge, ExchangeId, Limits, SharedLimit};
use crate::Time;
use crate::jsonrpc::SharedId;
use crate::replay::{Lane, Log, Run, StreamPurpose};

/// Who takes messages from a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// This exchange reads it.
    Attached(ExchangeId),
    /// It is a session's queue, and a listener takes its messages.
    Feeding,
    /// Nobody reads it, and more may be written to it.
    Waiting,
    /// Nobody reads it or writes to it. It is kept only in case of a resume.
    Dormant { since: Time },
}

/// The senders that found a stream's window full.
struct Blocked {
    /// When the reader last made progress.
    since: Time,
    calls: Vec<CallId>,
}

pub(crate) struct Stream {
    kind: StreamKind,
    session: Option<SessionKey>,
    /// Its number in the session, which makes it resumable. Without one, what has been written is not kept.
    number: Option<u64>,
    state: State,

    log: Log,
    /// The JSON-RPC IDs of the requests that are owed a response here. A restore answers each with an error.
    awaiting: Vec<Box<str>>,

    calls: SmallVec<[(CallId, SharedId); 1]>,
    blocked: Option<Box<Blocked>>,
    alarm: Alarm,

    buffered: Charge,
    replay: Charge,
    /// What [`retention`] was last told of it.
    retained: Retained,
}

/// What a stream is.
impl Stream {
    /// `buffered` is a charge against the account that pays for it.
    fn new(
        budget: &mut Budget,
        buffered: Charge,
        kind: StreamKind,
        session: Option<SessionKey>,
        log: Log,
    ) -> Self {
        Self {
            kind,
            session,
            number: None,
            state: State::Waiting,
            log,
            awaiting: Vec::new(),
            calls: SmallVec::new(),
            blocked: None,
            alarm: Alarm::default(),
            replay: budget.charge(buffered.account(), SharedLimit::Replay),
            buffered,
            retained: Retained::default(),
        }
    }

    pub(crate) fn kind(&self) -> StreamKind {
        self.kind
    }

    /// What its event IDs say that it carries. A queue has none, since its messages move before they go out.
    pub(crate) fn purpose(&self) -> Option<StreamPurpose> {
        match self.kind {
            StreamKind::Call => Some(StreamPurpose::Call),
            StreamKind::Listen | StreamKind::Shared => Some(StreamPurpose::Listen),
            StreamKind::Queue => None,
        }
    }

    pub(crate) fn session(&self) -> Option<SessionKey> {
        self.session
    }

    /// Its session and its number there, if it can be resumed.
    pub(crate) fn resumable_as(&self) -> Option<(SessionKey, u64)> {
        self.session.zip(self.number)
    }

    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    pub(crate) fn awaiting(&self) -> &[Box<str>] {
        &self.awaiting
    }

    /// The calls that write to it, oldest first.
    pub(crate) fn calls(&self) -> impl ExactSizeIterator<Item = CallId> {
        self.calls.iter().map(|&(call, _)| call)
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(crate) fn account(&self) -> AccountId {
        self.buffered.account()
    }

    /// How much of `limits.buffered_bytes` it uses.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.buffered.amount()
    }

    #[inline]
    pub(crate) fn reader(&self) -> Option<ExchangeId> {
        match self.state {
            State::Attached(reader) => Some(reader),
            _ => None,
        }
    }

    /// Whether nobody can ever read what is appended.
    pub(crate) fn is_unreachable(&self) -> bool {
        self.reader().is_none() && self.number.is_none()
    }

    fn is_dormant(&self) -> bool {
        matches!(self.state, State::Dormant { .. })
    }

    /// Whether it is a queue that nobody takes from. That may last for ever, so its senders never wait.
    fn is_unread_queue(&self) -> bool {
        self.kind == StreamKind::Queue && self.state != State::Feeding
    }
}

/// Its contents.
impl Stream {
    #[inline]
    fn apply(&mut self, now: Time, record: StreamRecord<'_>) {
        match record {
            StreamRecord::Awaiting(id) => self.awaiting.push(id.into()),
            StreamRecord::Answered(id) => {
                if let Some(index) = self.awaiting.iter().position(|other| **other == *id) {
                    self.awaiting.remove(index);
                }
            }
            StreamRecord::Appended {
                lane,
                first,
                count,
                lines,
            } => {
                let run = Run {
                    first,
                    count,
                    lines,
                };
                self.log.append_run(now, lane, run);
            }
            StreamRecord::Trimmed { lane, through } => self.log.trim(lane, through),
            StreamRecord::Moved { through } => {
                self.log.trim(Lane::Notifications, through);
                self.log.seek(through);
            }
            StreamRecord::Closed => {
                self.log.close();
                self.awaiting = Vec::new();
                if self.reader().is_none() {
                    self.remove_reader(now);
                }
            }
            StreamRecord::EarlierEpoch { epoch, through } => self.log.end_epoch(epoch, through),
        }
    }

    /// Cuts it loose from a session that is ending. Its reader still gets what is there, and then ends.
    fn leave_session(&mut self) {
        self.session = None;
        self.number = None;
        self.log.commit(u64::MAX);
        self.log.close();
    }
}

/// Its reader.
impl Stream {
    /// Gives the stream to `reader`, and returns the exchange that it takes over from.
    fn attach(&mut self, reader: ExchangeId) -> Option<ExchangeId> {
        let old = self.reader();
        self.state = State::Attached(reader);
        old
    }

    fn remove_reader(&mut self, now: Time) {
        // Only a reader fills a listen stream, from the queue.
        let may_grow = !self.log.is_closed() && self.kind != StreamKind::Listen;
        self.state = if may_grow {
            State::Waiting
        } else {
            State::Dormant { since: now }
        };
        if self.number.is_some() {
            self.log.seek_furthest();
            self.log.shrink();
        }
    }

    /// Tells a queue whether its session has a listener.
    fn set_feeding(&mut self, has_listener: bool) {
        self.state = if has_listener {
            State::Feeding
        } else {
            State::Waiting
        };
    }
}

/// Its calls.
impl Stream {
    fn add_call(&mut self, call: CallId, request_id: SharedId) {
        self.calls.push((call, request_id));
    }

    fn remove_call(&mut self, call: CallId) {
        self.calls.retain(|(other, _)| *other != call);
        self.stop_waiting(call);
    }
}

/// Its window.
impl Stream {
    /// Whether a sender may append now.
    #[inline]
    fn has_room(&self, limits: &Limits) -> bool {
        self.log.unwritten_bytes() < limits.stream_window.max(1) || self.is_unread_queue()
    }

    /// Notes that a sender waits for room: `call`, or else the session.
    fn block(&mut self, now: Time, call: Option<CallId>) {
        let blocked = self.blocked.get_or_insert_with(|| {
            Box::new(Blocked {
                since: now,
                calls: Vec::new(),
            })
        });
        if let Some(call) = call
            && !blocked.calls.contains(&call)
        {
            blocked.calls.push(call);
        }
    }

    fn stop_waiting(&mut self, call: CallId) {
        if let Some(blocked) = &mut self.blocked {
            blocked.calls.retain(|other| *other != call);
        }
    }

    /// Notes that the reader has made progress. Once half the window is free, it gives the calls that waited.
    fn unblock(&mut self, now: Time, limits: &Limits) -> Option<Vec<CallId>> {
        self.blocked.as_mut()?.since = now;
        let is_half_free = self.log.unwritten_bytes() <= limits.stream_window / 2;
        if !is_half_free && !self.is_unread_queue() {
            return None;
        }
        self.blocked.take().map(|blocked| blocked.calls)
    }
}

/// Its deadline and its cost.
impl Stream {
    /// When it is forgotten, or its waiting calls are cancelled.
    fn deadline(&self, limits: &Limits) -> Time {
        match (self.state, &self.blocked) {
            (State::Dormant { since }, _) => since + limits.replay_time,
            (_, Some(blocked)) if self.kind != StreamKind::Queue => {
                blocked.since + limits.stall_timeout
            }
            _ => Time::NEVER,
        }
    }

    /// Brings its charges up to `holdings`, and returns what it had retained before.
    #[inline]
    fn charge(&mut self, budget: &mut Budget, holdings: Holdings) -> Retained {
        budget.set(&mut self.buffered, holdings.buffered);
        budget.set(&mut self.replay, holdings.replay);
        std::mem::replace(&mut self.retained, holdings.retained)
    }

    fn release(mut self, budget: &mut Budget, timers: &mut Timers, key: StreamKey) {
        timers.clear(&mut self.alarm, Timer::Stream(key));
        budget.release(self.buffered);
        budget.release(self.replay);
    }
}
