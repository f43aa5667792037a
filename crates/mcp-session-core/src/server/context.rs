//! What every part of an endpoint works with: the time, the settings, the budget and the ways out.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use slotmap::SecondaryMap;

use super::event::{SessionKey, StreamKey};
use super::journal::Journal;
use super::timers::Timers;
use super::{CallId, Config, Event, ExchangeId, Gap, Gate, Limits, SessionId, Shares};
use crate::Time;

/// The one record of how much of each shared limit is in use, and by whom.
pub(crate) type Budget = Shares<AccountOwner>;

/// What an account in the [`Budget`] stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AccountOwner {
    /// A session, with its streams and their calls.
    Session(SessionKey),
    /// A call that has been detached from its stream.
    Call(CallId),
    /// The stream of a POST that has no session, with its calls.
    Stream(StreamKey),
    /// The bytes that one response has yet to send, apart from those on its stream.
    Exchange(ExchangeId),
}

/// Passed to every method that changes a session, call, stream or exchange.
pub(crate) struct Context {
    /// The time of the input or command that is being handled. Only [`Self::set_time`] changes it.
    pub(crate) now: Time,
    pub(crate) gate: Arc<Gate>,
    pub(crate) budget: Budget,
    pub(crate) timers: Timers,
    pub(crate) journal: Journal,
    pub(crate) events: Events,
    pub(crate) notices: VecDeque<Notice>,
    is_draining: bool,
}

impl Context {
    pub(crate) fn new(gate: Arc<Gate>) -> Self {
        Self {
            now: Time::EPOCH,
            gate,
            budget: Budget::default(),
            timers: Timers::default(),
            journal: Journal::default(),
            events: Events::default(),
            notices: VecDeque::new(),
            is_draining: false,
        }
    }

    #[inline]
    pub(crate) fn config(&self) -> &Config {
        self.gate.config()
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        &self.config().limits
    }

    #[inline]
    pub(crate) fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// Whether the server is shutting down.
    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// There is no way back from this.
    pub(crate) fn start_drain(&mut self) {
        self.is_draining = true;
    }
}

/// News from a lower part of the endpoint for a higher one. Calls use streams and sessions, and never the other
/// way round, so the endpoint routes these before it returns to its host.
pub(crate) enum Notice {
    /// One of the session's streams has gained or lost its reader.
    ReadersChanged(SessionKey),
    /// The channel under this session, which is a pipe, has closed.
    PipeClosed(SessionKey),
    /// The host has refused this session's `initialize`.
    HandshakeRefused(SessionKey),
    /// The client will never get the messages at these positions.
    Lost {
        session: SessionKey,
        stream: StreamKey,
        positions: RangeInclusive<u64>,
    },
    /// The messages of the session's queue, up to a position, have moved to a listener.
    Moved { session: SessionKey, moved: Moved },
}

/// The message at `through` in the queue is now at `to_position` on the stream `to`.
#[derive(Clone, Copy)]
pub(crate) struct Moved {
    pub(crate) queue: StreamKey,
    pub(crate) through: u64,
    pub(crate) to: StreamKey,
    pub(crate) to_position: u64,
}

/// What the host has yet to hear.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    /// The exchanges that the host has polled dry. Each gets one [`Event::Output`] when there is more.
    waiting: SecondaryMap<ExchangeId, ()>,
    gaps: u64,
}

impl Events {
    #[inline]
    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }

    pub(crate) fn start_waiting(&mut self, exchange: ExchangeId) {
        self.waiting.insert(exchange, ());
    }

    pub(crate) fn stop_waiting(&mut self, exchange: ExchangeId) {
        self.waiting.remove(exchange);
    }

    /// Tells the host to poll `exchange`, if it is waiting for that.
    #[inline]
    pub(crate) fn wake(&mut self, exchange: ExchangeId) {
        if self.waiting.remove(exchange).is_some() {
            self.push(Event::Output(exchange));
        }
    }

    /// Reports that a client has missed messages, or with `None`, that it may have.
    pub(crate) fn report_gap(&mut self, session: SessionId, missed: Option<u64>) {
        self.gaps += 1;
        self.push(Event::Gap(Gap { session, missed }));
    }

    /// How many gaps have been reported.
    pub(crate) fn gaps(&self) -> u64 {
        self.gaps
    }
}
