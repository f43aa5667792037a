//! The core's endpoints behind locks, and the wakers of the tasks that wait on them.
//!
//! Sessions are spread by bits of their ID, so there is no lock that all requests take. Nothing is
//! woken, and no application code runs, until a lock has been released.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};

use mcp_session_core::server::{Admitted, Endpoint, Event, ExchangeId, SessionId, Usage};
use mcp_session_core::{Grace, Time};
use mcp_session_handler::Waiters;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::stored::StoredShard;
use super::usage::warn_of_limit;
use super::{Server, SessionEvent, hooks, lock};
use crate::clock;
use crate::runtime::Runtime;
use crate::spans::{self, Failure};

/// Each on cache lines of its own.
#[repr(align(128))]
pub(super) struct PaddedShard(Mutex<Shard>);

pub(super) struct Shard {
    pub(super) endpoint: Endpoint,
    pub(super) readers: SecondaryMap<ExchangeId, Waker>,
    pub(super) waiters: Waiters,
    pub(super) published: Usage,
    /// The sessions whose opening the application is being told of, each with its end if that has come since.
    /// Another thread can end a session at any time, and its news must not overtake the first.
    opening: Vec<(SessionId, Option<Event>)>,
    /// The task that keeps this shard's time, and when it will wake by itself.
    timekeeper: Option<Waker>,
    alarm: Time,
    pub(super) stored: Option<StoredShard>,
}

/// What is left to do for a shard once its lock has been released.
struct FollowUp {
    wakers: SmallVec<[Waker; 4]>,
    /// The events that are for the application.
    news: SmallVec<[Event; 1]>,
}

impl PaddedShard {
    pub(super) fn new(mut endpoint: Endpoint, is_stored: bool) -> Self {
        endpoint.report_served();
        if is_stored {
            endpoint.keep_journal();
        }
        Self(Mutex::new(Shard {
            endpoint,
            readers: SecondaryMap::new(),
            waiters: Waiters::default(),
            published: Usage::default(),
            opening: Vec::new(),
            timekeeper: None,
            alarm: Time::NEVER,
            stored: is_stored.then(StoredShard::default),
        }))
    }
}

/// So that the timekeeper ends with the server.
impl Drop for Shard {
    fn drop(&mut self) {
        if let Some(timekeeper) = self.timekeeper.take() {
            timekeeper.wake();
        }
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

    /// Whether [`Self::drain`] would find anything to do.
    #[inline]
    fn needs_follow_up(&self) -> bool {
        let has_writes = self.stored.is_some() && self.endpoint.has_journal_writes();
        self.endpoint.has_events() || has_writes || self.earlier_deadline().is_some()
    }

    /// The endpoint's deadline, if the timekeeper would sleep through it.
    #[inline]
    fn earlier_deadline(&self) -> Option<Time> {
        let deadline = self.endpoint.deadline();
        deadline.filter(|&deadline| deadline < self.alarm)
    }

    /// Turns events into wakers, and keeps those that are for the application.
    fn drain(&mut self) -> FollowUp {
        let mut wakers = SmallVec::new();
        let mut news = SmallVec::new();
        while let Some(event) = self.endpoint.poll_event() {
            match event {
                Event::Output(exchange) => wakers.extend(self.readers.remove(exchange)),
                _ => {
                    if let Some(event) = self.waiters.handle_event(event, &mut wakers)
                        && let Some(event) = self.keep_in_order(event)
                    {
                        news.push(event);
                    }
                }
            }
        }
        if let Some(stored) = &mut self.stored
            && self.endpoint.has_journal_writes()
        {
            wakers.extend(stored.take_store_task());
        }
        if let Some(deadline) = self.earlier_deadline() {
            self.alarm = deadline;
            wakers.extend(self.timekeeper.take());
        }
        FollowUp { wakers, news }
    }

    /// Returns `event`, unless it is the end of a session whose opening is still being reported.
    fn keep_in_order(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::SessionOpened(info) => self.opening.push((info.id(), None)),
            Event::SessionEnded(info, _) => {
                if let Some((_, end)) = self.opening.iter_mut().rfind(|(id, _)| *id == info.id()) {
                    *end = Some(event);
                    return None;
                }
            }
            _ => {}
        }
        Some(event)
    }

    /// Says that a session's opening has been reported, and gives its end if that was held back.
    fn finish_opening(&mut self, session: SessionId) -> Option<Event> {
        let index = self.opening.iter().position(|(id, _)| *id == session)?;
        self.opening.remove(index).1
    }
}

impl Server {
    pub(super) fn shard_of(&self, session: SessionId) -> usize {
        session.shard(self.0.shards.len())
    }

    pub(super) fn each_shard(&self, mut work: impl FnMut(&mut Shard)) {
        for index in 0..self.0.shards.len() {
            self.with_shard(index, &mut work);
        }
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
        let mut shard = lock(&self.0.shards[index].0);
        let outcome = work(&mut shard);
        let has_grown = self.publish_usage(&mut shard);
        // Most messages of a burst have no other consequence.
        if shard.needs_follow_up() {
            let follow_up = shard.drain();
            drop(shard);
            self.follow_up(index, run_here, follow_up);
        } else {
            drop(shard);
        }
        if has_grown {
            self.enforce_limits();
        }
        outcome
    }

    /// Does `work` under every shard's lock. They are taken in order, and nothing else holds two at once.
    pub(super) fn with_all_shards<T>(
        &self,
        work: impl FnOnce(&mut [MutexGuard<'_, Shard>]) -> T,
    ) -> T {
        let mut shards: Vec<_> = self.0.shards.iter().map(|shard| lock(&shard.0)).collect();
        let outcome = work(&mut shards);
        let mut has_grown = false;
        let mut follow_ups = Vec::new();
        for mut shard in shards {
            has_grown |= self.publish_usage(&mut shard);
            follow_ups.push(shard.drain());
        }
        for (index, follow_up) in follow_ups.into_iter().enumerate() {
            self.follow_up(index, false, follow_up);
        }
        if has_grown {
            self.enforce_limits();
        }
        outcome
    }

    /// Returns whether the shards together may have grown past a limit.
    #[inline]
    fn publish_usage(&self, shard: &mut Shard) -> bool {
        let usage = shard.endpoint.usage();
        let has_grown = self.0.totals.publish(&mut shard.published, usage);
        // An endpoint that is alone keeps the limits by itself.
        has_grown && self.0.shards.len() > 1
    }

    fn follow_up(&self, index: usize, run_here: bool, follow_up: FollowUp) {
        follow_up.wakers.into_iter().for_each(Waker::wake);
        for event in follow_up.news {
            self.deliver(index, run_here, event);
        }
    }

    fn deliver(&self, shard: usize, run_here: bool, event: Event) {
        let event = match event {
            Event::Call(call) => return self.start_call(shard, call, run_here),
            Event::Served(call, error_code) => {
                if let Some(span) = spans::of_received(&call)
                    && let Some(code) = error_code
                {
                    spans::fail(&span, Failure::Code(code));
                }
                return;
            }
            Event::Notification(message) => {
                return hooks::tell(self, |server| server.0.handler.notified(server, message));
            }
            Event::Cancelled(_, reason) => return tracing::debug!(?reason, "a call was cancelled"),
            #[cfg(feature = "tasks")]
            Event::Reported(call, notification) => {
                return super::tasks::report(self, shard, call, &notification);
            }
            Event::SessionOpened(info) => {
                tracing::debug!(session = ?info.id(), dialect = ?info.dialect(), version = %info.version(), "a session opened");
                let id = info.id();
                return self.report(SessionEvent::Opened(info), move |server| {
                    server.deliver_held_end(shard, id);
                });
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
            Event::LimitReached(limit, holder) => return warn_of_limit(limit, &holder),
            _ => return,
        };
        self.report(event, |_| {});
    }

    /// Delivers the end of a session whose opening has been reported, if that end was held back.
    fn deliver_held_end(&self, shard: usize, session: SessionId) {
        let end = lock(&self.0.shards[shard].0).finish_opening(session);
        if let Some(end) = end {
            self.deliver(shard, false, end);
        }
    }

    /// Tells the application of `event`, and runs `afterwards` once it has heard.
    fn report(&self, event: SessionEvent, afterwards: impl FnOnce(&Server) + Send + 'static) {
        self.run_application(|| self.0.handler.session_event(&event));
        if self.0.hooks.on_session.is_none() {
            return afterwards(self);
        }
        let listener = |server: &Server| {
            if let Some(hook) = &server.0.hooks.on_session {
                hook(event);
            }
        };
        hooks::tell_then(self, listener, afterwards);
    }

    /// The task that sleeps until a shard's next deadline. It does not keep the server alive.
    pub(super) fn keep_time<R: Runtime>(
        &self,
        index: usize,
        runtime: R,
    ) -> impl Future<Output = ()> + Send + use<R> {
        let server = Arc::downgrade(&self.0);
        let mut sleep = Box::pin(None);
        let mut grace = Grace::default();
        poll_fn(move |cx| {
            while let Some(server) = server.upgrade().map(Server) {
                let alarm = server.with_shard(index, |shard| {
                    let now = clock::now();
                    let deadline = shard.endpoint.deadline().unwrap_or(Time::NEVER);
                    if grace.has_passed(now, deadline) {
                        shard.endpoint.handle_timeout(now);
                    }
                    shard.timekeeper = Some(cx.waker().clone());
                    shard.alarm = shard.endpoint.deadline().unwrap_or(Time::NEVER);
                    grace.extend(shard.alarm)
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
