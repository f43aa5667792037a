//! Deadlines. Nothing is scanned: each waiting thing has one entry, ordered by time.

use std::collections::BTreeSet;

use super::Endpoint;
use crate::Time;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::{AskId, ExchangeId};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Exchange(ExchangeId),
    Stream(StreamKey),
    Ask(AskId),
    Ledger(SessionKey),
}

/// When a thing's entry in [`Timers`] fires, if it has one.
#[derive(Clone, Copy)]
pub(super) struct Armed(Time);

impl Default for Armed {
    fn default() -> Self {
        Self(Time::NEVER)
    }
}

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Time, Timer)>);

impl Timers {
    /// Makes sure that `timer` fires no later than `deadline`. One that fires early is set again by its
    /// owner, so a deadline that keeps moving away costs nothing.
    #[inline]
    pub(super) fn arm(&mut self, armed: &mut Armed, timer: Timer, deadline: Time) {
        if deadline < armed.0 {
            self.disarm(*armed, timer);
            self.0.insert((deadline, timer));
            *armed = Armed(deadline);
        }
    }

    #[inline]
    pub(super) fn disarm(&mut self, armed: Armed, timer: Timer) {
        if armed.0 != Time::NEVER {
            self.0.remove(&(armed.0, timer));
        }
    }

    fn pop_due(&mut self, now: Time) -> Option<Timer> {
        self.0.first().filter(|(deadline, _)| *deadline <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }
}

impl Endpoint {
    /// When to call [`Self::handle_timeout`] next.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let timer = self
            .timers
            .0
            .first()
            .map_or(Time::NEVER, |&(deadline, _)| deadline);
        Some(timer.min(self.idle.deadline)).filter(|&deadline| deadline != Time::NEVER)
    }

    /// Does what is due. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Time) {
        loop {
            self.expire_sessions(now);
            match self.timers.pop_due(now) {
                None => return,
                Some(Timer::Exchange(exchange)) => {
                    self.exchanges[exchange].armed = Armed::default();
                    self.signal(exchange);
                }
                Some(Timer::Stream(stream)) => {
                    self.streams[stream].armed = Armed::default();
                    self.stream_timed_out(now, stream);
                }
                Some(Timer::Ask(ask)) => self.ask_timed_out(now, ask),
                Some(Timer::Ledger(session)) => self.ledger_timed_out(now, session),
            }
        }
    }
}
