//! Gives a thread to each task that has work to do, for as long as it has.
//!
//! A connection and its call usually take turns on one thread, with no switch between them. The one
//! that waits for its turn moves to another thread as soon as the running one may block.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use async_task::Runnable;

const IDLE_THREAD_LIFE: Duration = Duration::from_secs(10);

struct Pool {
    queue: VecDeque<Runnable>,
    idle_threads: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    queue: VecDeque::new(),
    idle_threads: 0,
});
static QUEUED: Condvar = Condvar::new();

thread_local! {
    /// Whether this thread runs tasks, and is in code that will not block.
    static FREE_SOON: Cell<bool> = const { Cell::new(false) };
    /// Whether it does so only while it waits in [`block_on_and_help`].
    static HELPING: Cell<bool> = const { Cell::new(false) };
    static UNPARK: Arc<Unpark> = Arc::new(Unpark { thread: thread::current(), woken: AtomicBool::new(false) });
    static WAKER: Waker = UNPARK.with(Arc::clone).into();
    /// The task that this thread runs next.
    static NEXT: Cell<Option<Runnable>> = const { Cell::new(None) };
}

pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    let (runnable, handle) = async_task::Builder::new()
        .propagate_panic(true)
        .spawn(|()| task, schedule);
    handle.detach();
    // A new task may connect or run a callback, and a helper could not get away from either.
    if HELPING.get() {
        submit(runnable)
    } else {
        runnable.schedule()
    }
}

fn schedule(task: Runnable) {
    let displaced = if FREE_SOON.get() {
        NEXT.replace(Some(task))
    } else {
        Some(task)
    };
    displaced.into_iter().for_each(submit);
}

fn submit(task: Runnable) {
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    pool.queue.push_back(task);
    let needs_thread = pool.queue.len() > pool.idle_threads;
    drop(pool);
    if needs_thread {
        // If the system has no thread to give, the task stays queued for the next one that comes free.
        let _ = thread::Builder::new()
            .name("mcp-session".into())
            .spawn(work);
    } else {
        QUEUED.notify_one();
    }
}

fn work() {
    FREE_SOON.set(true);
    while let Some(task) = NEXT.take().or_else(dequeue) {
        task.run();
    }
    FREE_SOON.set(false);
}

fn dequeue() -> Option<Runnable> {
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    pool.idle_threads += 1;
    let waited = QUEUED.wait_timeout_while(pool, IDLE_THREAD_LIFE, |pool| pool.queue.is_empty());
    let (mut pool, _) = waited.unwrap_or_else(PoisonError::into_inner);
    pool.idle_threads -= 1;
    pool.queue.pop_front()
}

/// Whether another task is waiting for its turn on this thread.
pub(crate) fn has_next() -> bool {
    let next = NEXT.take();
    let waiting = next.is_some();
    NEXT.set(next);
    waiting
}

/// Runs `work`, and keeps no task waiting for this thread meanwhile.
pub(crate) fn may_block<T>(work: impl FnOnce() -> T) -> T {
    NEXT.take().into_iter().for_each(submit);
    let was_free_soon = FREE_SOON.replace(false);
    let outcome = work();
    FREE_SOON.set(was_free_soon);
    outcome
}

struct Unpark {
    thread: Thread,
    woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// Runs `future` on this thread, which sleeps whenever the future has to wait.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    may_block(|| {
        loop {
            match WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker))) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    })
}

/// Like [`block_on`], but this thread also runs the task that `future` wakes. So a client's caller writes its
/// own request and reads its own response, with no switch between threads. `future` may block only inside
/// [`may_block`].
#[cfg(feature = "client")]
pub(crate) fn block_on_and_help<T>(future: impl Future<Output = T>) -> T {
    /// Also after a panic, no task may be left to a thread that has gone back to the application.
    struct Restore(bool, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            NEXT.take().into_iter().for_each(submit);
            FREE_SOON.set(self.0);
            HELPING.set(self.1);
            // This may have run inside another wait, and taken the wake-up that was meant for it.
            UNPARK.with(|unpark| unpark.woken.store(true, Ordering::Relaxed));
        }
    }

    NEXT.take().into_iter().for_each(submit);
    let _restore = Restore(FREE_SOON.replace(true), HELPING.replace(true));
    let mut future = pin!(future);
    loop {
        UNPARK.with(|unpark| unpark.woken.swap(false, Ordering::Acquire));
        if let Poll::Ready(output) =
            WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker)))
        {
            return output;
        }
        while !is_wanted_back() {
            NEXT.take().map_or_else(thread::park, |task| _ = task.run());
        }
    }
}

/// Whether this thread only helps, and its own future has been woken. The task must then yield, not block.
pub(crate) fn is_wanted_back() -> bool {
    HELPING.get() && FREE_SOON.get() && UNPARK.with(|unpark| unpark.woken.load(Ordering::Acquire))
}
