//! Wakes the tasks that wait for sockets and timers, by mio.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use mio::event::Source;
use mio::{Events, Interest, Registry, Token};

use crate::lock;

pub(crate) static POLLER: LazyLock<Poller> =
    LazyLock::new(|| Poller::new().expect("the system cannot watch sockets"));

pub(crate) struct Poller {
    poll: Mutex<(mio::Poll, Events)>,
    registry: Registry,
    interrupter: mio::Waker,
    may_be_asleep: AtomicBool,
    sockets: Mutex<HashMap<Token, Arc<Directions>>>,
    timers: Mutex<BTreeMap<(Instant, Token), Waker>>,
}

impl Poller {
    fn new() -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        Ok(Self {
            registry: poll.registry().try_clone()?,
            interrupter: mio::Waker::new(poll.registry(), new_token())?,
            poll: Mutex::new((poll, Events::with_capacity(1024))),
            may_be_asleep: AtomicBool::new(false),
            sockets: Mutex::default(),
            timers: Mutex::default(),
        })
    }

    /// Wakes every task whose socket or timer is ready. If `may_sleep` agrees, it first waits for
    /// one, or for [`Self::interrupt`].
    pub(crate) fn poll(&self, may_sleep: impl FnOnce() -> bool) {
        let (poll, events) = &mut *lock(&self.poll);
        // This comes first, so that whatever the time-out overlooks will interrupt the wait.
        self.may_be_asleep.store(true, Ordering::SeqCst);
        let timeout = if may_sleep() {
            self.time_to_first_timer()
        } else {
            Some(Duration::ZERO)
        };
        // Only a signal makes this fail, and then there are no events.
        let _ = poll.poll(events, timeout);
        self.may_be_asleep.store(false, Ordering::SeqCst);

        let mut wakers = self.take_due_timers();
        let sockets = lock(&self.sockets);
        for event in &*events {
            let Some(socket) = sockets.get(&event.token()) else {
                continue;
            };
            let read_has_ended = event.is_read_closed() || event.is_error();
            if event.is_readable() || read_has_ended {
                wakers.extend(lock(&socket.read).set_ready(read_has_ended));
            }
            let write_has_ended = event.is_write_closed() || event.is_error();
            if event.is_writable() || write_has_ended {
                wakers.extend(lock(&socket.write).set_ready(write_has_ended));
            }
        }
        drop(sockets);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Ends the wait in [`Self::poll`], if there is one.
    pub(crate) fn interrupt(&self) {
        if self.may_be_asleep.swap(false, Ordering::SeqCst) {
            self.interrupter.wake().expect("the poller is never closed");
        }
    }

    fn time_to_first_timer(&self) -> Option<Duration> {
        let &(deadline, _) = lock(&self.timers).keys().next()?;
        Some(deadline.saturating_duration_since(Instant::now()))
    }

    fn take_due_timers(&self) -> Vec<Waker> {
        let now = Instant::now();
        let mut timers = lock(&self.timers);
        let mut due = Vec::new();
        while let Some(timer) = timers.first_entry()
            && timer.key().0 <= now
        {
            due.push(timer.remove());
        }
        due
    }
}

fn new_token() -> Token {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Token(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Finishes at a deadline.
#[derive(Debug)]
pub struct Sleep {
    deadline: Instant,
    token: Token,
    /// A copy of the waker that the poller has.
    waker: Option<Waker>,
}

impl Sleep {
    pub(crate) fn until(deadline: Instant) -> Self {
        Self {
            deadline,
            token: new_token(),
            waker: None,
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline <= Instant::now() {
            return Poll::Ready(());
        }
        if !(self.waker.as_ref()).is_some_and(|waker| waker.will_wake(cx.waker())) {
            let key = (self.deadline, self.token);
            let mut timers = lock(&POLLER.timers);
            timers.insert(key, cx.waker().clone());
            let is_first = timers.keys().next() == Some(&key);
            drop(timers);
            self.waker = Some(cx.waker().clone());
            if is_first {
                POLLER.interrupt();
            }
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        lock(&POLLER.timers).remove(&(self.deadline, self.token));
    }
}

#[derive(Debug, Default)]
struct Directions {
    read: Mutex<Readiness>,
    write: Mutex<Readiness>,
}

/// What the poller has reported of one direction of a socket. It reports each change only once.
#[derive(Debug, Default)]
struct Readiness {
    is_ready: bool,
    /// After a close or an error, every attempt gives an answer.
    has_ended: bool,
    waker: Option<Waker>,
}

impl Readiness {
    fn set_ready(&mut self, has_ended: bool) -> Option<Waker> {
        self.is_ready = true;
        self.has_ended |= has_ended;
        self.waker.take()
    }

    /// Uses up the readiness ahead of an attempt, so that a report which comes during it is kept.
    fn poll_take(&mut self, cx: &Context<'_>) -> Poll<()> {
        if std::mem::take(&mut self.is_ready) {
            return Poll::Ready(());
        }
        self.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

/// A non-blocking socket that the poller watches.
#[derive(Debug)]
pub(crate) struct Watched<S: Source> {
    pub(crate) source: S,
    token: Token,
    directions: Arc<Directions>,
}

impl<S: Source> Watched<S> {
    pub(crate) fn new(source: S, interest: Interest) -> io::Result<Self> {
        let mut watched = Self {
            source,
            token: new_token(),
            directions: Arc::default(),
        };
        lock(&POLLER.sockets).insert(watched.token, watched.directions.clone());
        let registry = &POLLER.registry;
        registry.register(&mut watched.source, watched.token, interest)?;
        Ok(watched)
    }

    /// Makes `attempt` whenever the socket is ready in that direction, until it would not block.
    /// `is_last` says whether its outcome shows that the next attempt would.
    pub(crate) fn poll_io<T>(
        &self,
        cx: &Context<'_>,
        direction: Interest,
        mut attempt: impl FnMut(&S) -> io::Result<T>,
        is_last: impl FnOnce(&T) -> bool,
    ) -> Poll<io::Result<T>> {
        let readiness = match direction {
            Interest::READABLE => &self.directions.read,
            _ => &self.directions.write,
        };
        loop {
            ready!(lock(readiness).poll_take(cx));
            let outcome = attempt(&self.source);
            if matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock) {
                continue;
            }
            let mut readiness = lock(readiness);
            readiness.is_ready |= readiness.has_ended || !outcome.as_ref().is_ok_and(is_last);
            return Poll::Ready(outcome);
        }
    }
}

impl<S: Source> Drop for Watched<S> {
    fn drop(&mut self) {
        // This fails only if registering did.
        let _ = POLLER.registry.deregister(&mut self.source);
        lock(&POLLER.sockets).remove(&self.token);
    }
}
