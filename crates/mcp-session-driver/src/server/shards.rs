//! The core's endpoints behind locks, and the wakers of the tasks that wait on them.
//!
//! Sessions are spread by bits of their ID, so there is no lock that all requests take. Nothing is
//! woken, and no application code runs, until a lock has been released.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Endpoint, Event, ExchangeId, SessionId, Usage};
use mcp_session_handler::Waiters;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::stored::StoredShard;
use super::{Server, SessionEvent, lock};
use crate::clock;
use crate::runtime::Runtime;

/// Each on cache lines of its own.
#[repr(align(128))]
pub(super) struct PaddedShard(Mutex<Shard>);

pub(super) struct Shard {
    pub(super) endpoint: Endpoint,
    pub(super) readers: SecondaryMap<ExchangeId, Waker>,
    pub(super) waiters: Waiters,
    pub(super) published: Usage,
    /// The task that keeps this shard's time, and when it will wake by itself.
    timekeeper: Option<Waker>,
    alarm: Time,
    pub(super) stored: Option<StoredShard>,
}

impl PaddedShard {
    pub(super) fn new(mut endpoint: Endpoint, is_stored: bool) -> Self {
        if is_stored {
            endpoint.keep_journal();
        }
        Self(Mutex::new(Shard {
            endpoint,
            readers: SecondaryMap::new(),
            waiters: Waiters::default(),
            published: Usage::default(),
            timekeeper: None,
            alarm: Time::NEVER,
            stored: is_stored.then(StoredShard::default),
        }))
    }
}

/// So that the timekeeper ends with the server.
impl Drop for Shard {
    fn drop(&mut self) {
        self.timekeeper.take().into_iter().for_each(Waker::wake);
    }
}

impl Shard {
    /// Whether `request` can be served without asking a store.
    #[inline]
    pub(super) fn can_serve(&self, now: Time, request: &Admitted) -> bool {
        self.stored
            .as_ref()
            .is_none_or(|stored| stored.can_serve(now, &self.endpoint, request))
    }

    /// Turns events into wakers, and keeps those that are for the application.
    fn drain(&mut self, wakers: &mut SmallVec<[Waker; 4]>, news: &mut SmallVec<[Event; 1]>) {
        while let Some(event) = self.endpoint.poll_event() {
            match event {
                Event::Output(exchange) => wakers.extend(self.readers.remove(exchange)),
                Event::Consumed(exchange) => wakers.extend(
                    self.stored
                        .as_mut()
                        .and_then(|stored| stored.feeders.remove(exchange)),
                ),
                _ => news.extend(self.waiters.handle_event(event, wakers)),
            }
        }
        if let Some(stored) = &mut self.stored
            && self.endpoint.has_journal_writes()
        {
            wakers.extend(stored.keeper.take());
        }
        if let Some(deadline) = self
            .endpoint
            .deadline()
            .filter(|&deadline| deadline < self.alarm)
        {
            self.alarm = deadline;
            wakers.extend(self.timekeeper.take());
        }
    }
}

impl Server {
    pub(super) fn shard_of(&self, session: SessionId) -> usize {
        session.shard(self.0.shards.len())
    }

    pub(super) fn each_shard(&self, mut work: impl FnMut(&mut Shard)) {
        (0..self.0.shards.len()).for_each(|index| self.with_shard(index, &mut work));
    }

    /// Does `work` under a shard's lock, and then all that follows from it.
    pub(super) fn with_shard<T>(&self, index: usize, work: impl FnOnce(&mut Shard) -> T) -> T {
        self.with_shard_running(index, false, work)
    }

    /// With `run_here`, the calls that `work` starts get their first poll on this task.
    pub(super) fn with_shard_running<T>(
        &self,
        index: usize,
        run_here: bool,
        work: impl FnOnce(&mut Shard) -> T,
    ) -> T {
        let (mut wakers, mut news) = (SmallVec::new(), SmallVec::new());
        let mut shard = lock(&self.0.shards[index].0);
        let outcome = work(&mut shard);
        shard.drain(&mut wakers, &mut news);
        let usage = shard.endpoint.usage();
        let replay_grew = self.0.totals.publish(&mut shard.published, usage);
        drop(shard);
        // Most messages of a burst have no consequence.
        if !(wakers.is_empty() && news.is_empty()) {
            wakers.drain(..).for_each(Waker::wake);
            news.drain(..)
                .for_each(|event| self.deliver(index, run_here, event));
        }
        if replay_grew {
            self.shed();
        }
        outcome
    }

    fn deliver(&self, shard: usize, run_here: bool, event: Event) {
        let event = match event {
            Event::Call(call) => return self.start_call(shard, call, run_here),
            Event::Notification(message) => {
                self.run_application(|| self.0.handler.notified(self, message));
                return;
            }
            Event::Cancelled(_, reason) => return tracing::debug!(?reason, "a call was cancelled"),
            Event::SessionOpened(info) => {
                tracing::debug!(session = ?info.id(), dialect = ?info.dialect(), version = %info.version(), "a session opened");
                SessionEvent::Opened(info)
            }
            Event::SessionEnded(info, reason) => {
                tracing::debug!(session = ?info.id(), ?reason, "a session ended");
                SessionEvent::Ended(info, reason)
            }
            Event::Gap(gap) => {
                match gap.missed {
                    Some(missed) => {
                        tracing::warn!(session = ?gap.session, missed, "a client missed messages that were no longer kept")
                    }
                    None => {
                        tracing::warn!(session = ?gap.session, "a client came back without a cursor, and may have missed messages")
                    }
                }
                SessionEvent::Gap(gap)
            }
            _ => return,
        };
        self.run_application(|| self.0.handler.session_event(&event));
        if let Some(hook) = &self.0.hooks.on_session {
            self.run_application(|| hook(event));
        }
    }

    /// The task that sleeps until a shard's next deadline. It does not keep the server alive.
    pub(super) fn keep_time<R: Runtime>(
        &self,
        index: usize,
        runtime: R,
    ) -> impl Future<Output = ()> + Send + use<R> {
        let server = Arc::downgrade(&self.0);
        let mut sleep = Box::pin(None);
        poll_fn(move |cx| {
            while let Some(server) = server.upgrade().map(Server) {
                let alarm = server.with_shard(index, |shard| {
                    shard.endpoint.handle_timeout(clock::now());
                    shard.timekeeper = Some(cx.waker().clone());
                    shard.alarm = shard.endpoint.deadline().unwrap_or(Time::NEVER);
                    shard.alarm
                });
                sleep.set(Some(runtime.sleep_until(clock::instant(alarm))));
                if sleep
                    .as_mut()
                    .as_pin_mut()
                    .is_some_and(|sleep| sleep.poll(cx).is_pending())
                {
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        })
    }
}
