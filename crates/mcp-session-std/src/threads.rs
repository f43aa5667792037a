//! The threads that run tasks, any of which may block.
//!
//! While tasks are quick, one thread runs them all and polls the sockets in between, so a call costs
//! no switch between threads. A watchdog notices a task that does not return, and calls another
//! thread to carry on. From then until handlers are quick again, a thread is called ahead of each.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use async_task::{Runnable, Task};

use crate::lock;
use crate::poller::POLLER;

/// How often the watchdog looks, and the sockets are polled, while there is work.
const TICK: Duration = Duration::from_millis(1);
/// A handler that runs for longer than this is slow: a switch between threads costs little beside it.
const SLOW: Duration = Duration::from_micros(100);
/// After a slow handler, so many polls must be quick before handlers are taken to be quick again.
const QUICK_RUN: usize = 64;
const SPARE_THREAD_LIFE: Duration = Duration::from_secs(10);

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(|| {
    let watchdog = thread::Builder::new().name("mcp-watchdog".into());
    watchdog.spawn(watch).expect("the system has no thread");
    Mutex::new(Pool::new())
});
/// How many more polls of handlers must be quick, of the [`QUICK_RUN`].
static CAUTION: AtomicUsize = AtomicUsize::new(0);
static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
static THREAD_CALLED: Condvar = Condvar::new();
static WATCHDOG_CALLED: Condvar = Condvar::new();

thread_local!(static IS_IN_POOL: Cell<bool> = const { Cell::new(false) });

struct Pool {
    queue: VecDeque<Runnable>,
    running_tasks: usize,
    spare_threads: usize,
    /// Whether a thread has been called and has not come yet.
    is_thread_called: bool,
    is_polling: bool,
    is_watchdog_asleep: bool,
    last_poll: Instant,
    /// When a thread last came for work.
    last_visit: Instant,
}

type Guard = MutexGuard<'static, Pool>;

impl Pool {
    fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            running_tasks: 0,
            spare_threads: 0,
            is_thread_called: false,
            is_polling: false,
            is_watchdog_asleep: false,
            last_poll: Instant::now(),
            last_visit: Instant::now(),
        }
    }
}

/// Starts the watchdog, which calls the first thread. No socket or timer is polled before that.
pub(crate) fn start() {
    LazyLock::force(&POOL);
}

/// A panic in `task` is passed on to whoever awaits it.
pub(crate) fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> Task<T> {
    let builder = async_task::Builder::new().propagate_panic(true);
    let (runnable, task) = builder.spawn(|()| task, schedule);
    runnable.schedule();
    task
}

fn schedule(task: Runnable) {
    let mut pool = lock(&POOL);
    pool.queue.push_back(task);
    let is_polling = pool.is_polling;
    drop(pool);
    if is_polling {
        POLLER.interrupt();
    }
}

/// The life of a thread in the pool.
fn work() {
    IS_IN_POOL.set(true);
    // A new thread often takes the core of the one that called it, whose handler may be quick after all.
    // If it went first, it would call yet another thread ahead of the next handler, and so on.
    thread::yield_now();
    let mut pool = lock(&POOL);
    pool.is_thread_called = false;
    loop {
        pool.last_visit = Instant::now();
        let is_poll_due = pool.queue.is_empty() || pool.last_poll + TICK < pool.last_visit;
        let mut has_backlog = false;
        if is_poll_due && !pool.is_polling {
            has_backlog = !pool.queue.is_empty();
            pool = poll(pool, || lock(&POOL).queue.is_empty());
        }
        if let Some(task) = pool.queue.pop_front() {
            pool = run(pool, task, has_backlog);
        } else if pool.is_polling {
            match wait_as_spare(pool) {
                Some(called) => pool = called,
                None => return,
            }
        }
    }
}

fn poll(mut pool: Guard, may_sleep: impl FnOnce() -> bool) -> Guard {
    pool.is_polling = true;
    drop(pool);
    POLLER.poll(may_sleep);
    let mut pool = lock(&POOL);
    pool.is_polling = false;
    pool.last_poll = Instant::now();
    pool.last_visit = pool.last_poll;
    pool
}

/// `has_backlog` says that the queue has not run dry for a whole tick, so another core would help.
fn run(mut pool: Guard, task: Runnable, has_backlog: bool) -> Guard {
    if std::mem::take(&mut pool.is_watchdog_asleep) {
        WATCHDOG_CALLED.notify_one();
    }
    pool.running_tasks += 1;
    if has_backlog && pool.running_tasks < *CORES {
        call_thread(pool);
    } else {
        drop(pool);
    }
    task.run();
    let mut pool = lock(&POOL);
    pool.running_tasks -= 1;
    pool
}

/// Runs a poll of a handler, and learns from the time that it takes. Our own tasks are not timed:
/// they often seem slow only because a thread that they woke has taken their core.
pub(crate) fn run_handler<T>(poll: impl FnOnce() -> T) -> T {
    let is_cautious = CAUTION.load(Ordering::Relaxed) > 0;
    if is_cautious {
        before_blocking();
    }
    let start = Instant::now();
    let outcome = poll();
    if start.elapsed() > SLOW {
        CAUTION.store(QUICK_RUN, Ordering::Relaxed);
    } else if is_cautious {
        let lessen = |caution: usize| caution.checked_sub(1);
        // This fails only if another thread has just brought it to zero.
        let _ = CAUTION.fetch_update(Ordering::Relaxed, Ordering::Relaxed, lessen);
    }
    outcome
}

/// Gives `None` if the thread has not been called for so long that it should end.
fn wait_as_spare(mut pool: Guard) -> Option<Guard> {
    pool.spare_threads += 1;
    let (mut pool, _) = THREAD_CALLED
        .wait_timeout_while(pool, SPARE_THREAD_LIFE, |pool| !pool.is_thread_called)
        .unwrap_or_else(PoisonError::into_inner);
    pool.spare_threads -= 1;
    std::mem::take(&mut pool.is_thread_called).then_some(pool)
}

/// Makes sure that a thread will look after the queue and the sockets. Gives false if the system
/// has none to give.
fn call_thread(mut pool: Guard) -> bool {
    if pool.is_polling || pool.is_thread_called {
        return true;
    }
    pool.is_thread_called = true;
    let has_spare = pool.spare_threads > 0;
    drop(pool);
    if has_spare {
        THREAD_CALLED.notify_one();
        return true;
    }
    let started = thread::Builder::new()
        .name("mcp-session".into())
        .spawn(work);
    if started.is_err() {
        lock(&POOL).is_thread_called = false;
    }
    started.is_ok()
}

/// The watchdog's life. It sleeps while the pool has nothing to do.
fn watch() {
    call_thread(lock(&POOL));
    loop {
        let mut pool = lock(&POOL);
        // A shorter patience would often mistake the watchdog's own waking for a task that blocks.
        if pool.last_visit.elapsed() <= TICK {
            drop(pool);
        } else if pool.is_polling {
            pool.is_watchdog_asleep = true;
            drop(WATCHDOG_CALLED.wait_while(pool, |pool| pool.is_watchdog_asleep));
        } else {
            CAUTION.store(QUICK_RUN, Ordering::Relaxed);
            if !call_thread(pool) {
                fire_timers();
            }
        }
        thread::sleep(TICK);
    }
}

/// With no thread to be had, the handlers that sleep must still wake, to give theirs back.
fn fire_timers() {
    let pool = lock(&POOL);
    if !pool.is_polling {
        drop(poll(pool, || false));
    }
}

pub(crate) fn is_in_pool() -> bool {
    IS_IN_POOL.get()
}

/// Lets another thread carry on at once, if this one is the pool's.
pub(crate) fn before_blocking() {
    if is_in_pool() {
        call_thread(lock(&POOL));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::*;
    use crate::block_on;

    #[test]
    fn tasks_that_block_without_warning_all_get_a_thread() {
        for _ in 0..20 {
            let quick: Vec<_> = (0..100).map(|_| spawn(async {})).collect();
            let all_running = Arc::new(Barrier::new(8));
            let block = |_| {
                let all_running = all_running.clone();
                spawn(async move { all_running.wait().is_leader() })
            };
            let blocking: Vec<_> = (0..8).map(block).collect();
            let leaders = blocking.into_iter().map(block_on).filter(|&is| is);
            assert_eq!(leaders.count(), 1);
            for task in quick {
                block_on(task);
            }
        }
    }
}
