//! One thread that watches the timers and the quiet sockets, so that those need no thread of their own.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use mio::event::Source;
use mio::{Events, Interest, Registry, Token};

struct Sentry {
    registry: Registry,
    alarm: mio::Waker,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    sockets: HashMap<Token, Watcher>,
    timers: BTreeMap<(Instant, Token), Waker>,
}

struct Watcher {
    waker: Waker,
    readable: bool,
}

static SENTRY: LazyLock<Sentry> =
    LazyLock::new(|| start().expect("cannot start the thread that watches sockets"));

fn start() -> io::Result<Sentry> {
    let poll = mio::Poll::new()?;
    let registry = poll.registry().try_clone()?;
    let alarm = mio::Waker::new(&registry, new_token())?;
    std::thread::Builder::new()
        .name("mcp-sentry".into())
        .spawn(|| watch(poll))?;
    Ok(Sentry {
        registry,
        alarm,
        waiting: Mutex::default(),
    })
}

fn new_token() -> Token {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Token(NEXT.fetch_add(1, Ordering::Relaxed))
}

fn waiting() -> MutexGuard<'static, Waiting> {
    SENTRY
        .waiting
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

fn watch(mut poll: mio::Poll) {
    let (mut events, mut due) = (Events::with_capacity(256), Vec::new());
    loop {
        let now = Instant::now();
        let mut waiting = waiting();
        for event in &events {
            if let Some(watcher) = waiting.sockets.get_mut(&event.token()) {
                watcher.readable |=
                    event.is_readable() || event.is_read_closed() || event.is_error();
                due.push(watcher.waker.clone());
            }
        }
        while let Some(timer) = waiting
            .timers
            .first_entry()
            .filter(|timer| timer.key().0 <= now)
        {
            due.push(timer.remove());
        }
        let timeout = waiting
            .timers
            .first_key_value()
            .map(|(&(deadline, _), _)| deadline - now);
        drop(waiting);
        due.drain(..).for_each(Waker::wake);
        // A signal interrupts the wait, with no events.
        let _ = poll.poll(&mut events, timeout);
    }
}

/// Finishes at a deadline.
#[derive(Debug)]
pub struct Sleep((Instant, Token));

impl Sleep {
    pub(crate) fn until(deadline: Instant) -> Self {
        Self((deadline, new_token()))
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.0.0 {
            return Poll::Ready(());
        }
        let mut waiting = waiting();
        let replaced = waiting.timers.insert(self.0, cx.waker().clone());
        let is_new_first = replaced.is_none() && waiting.timers.keys().next() == Some(&self.0);
        drop(waiting);
        if is_new_first {
            SENTRY.alarm.wake().expect("the sentry never stops");
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        // Dropping a waker can drop its task, and so come back here: the lock must be free by then.
        let _waker = waiting().timers.remove(&self.0);
    }
}

/// A socket that the sentry can be asked to watch.
#[derive(Debug)]
pub(crate) struct Watched<S: Source> {
    pub(crate) source: S,
    token: Token,
    interest: Option<Interest>,
}

impl<S: Source> Watched<S> {
    pub(crate) fn new(source: S) -> Self {
        Self {
            source,
            token: new_token(),
            interest: None,
        }
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.interest.is_some()
    }

    /// Has the task woken when the socket is ready for `interest`. Says whether it is readable already.
    pub(crate) fn watch(&mut self, cx: &Context<'_>, interest: Interest) -> io::Result<bool> {
        let mut waiting = waiting();
        let watcher = waiting.sockets.entry(self.token);
        let watcher = watcher.or_insert_with(|| Watcher {
            waker: cx.waker().clone(),
            readable: false,
        });
        watcher.waker.clone_from(cx.waker());
        let readable = watcher.readable;
        drop(waiting);
        let wanted = self.interest.map_or(interest, |old| old | interest);
        match self.interest {
            None => SENTRY
                .registry
                .register(&mut self.source, self.token, wanted)?,
            Some(old) if old != wanted => {
                SENTRY
                    .registry
                    .reregister(&mut self.source, self.token, wanted)?
            }
            Some(_) => {}
        }
        self.interest = Some(wanted);
        Ok(readable)
    }

    /// Stops watching, and says what for.
    pub(crate) fn unwatch(&mut self) -> Option<Interest> {
        let interest = self.interest.take()?;
        // It is registered, and nothing else can fail.
        let _ = SENTRY.registry.deregister(&mut self.source);
        let _watcher = waiting().sockets.remove(&self.token);
        Some(interest)
    }
}

impl<S: Source> Drop for Watched<S> {
    fn drop(&mut self) {
        self.unwatch();
    }
}
