//! Threads that sleep in [`block_on`], and how they are woken.
//!
//! A thread that is woken often takes the core of the one that woke it, if that one has been busy. The pool's
//! thread would then be switched out and in again for each reply to a client. So it collects the callers that
//! are due, and wakes only one, which wakes the rest.

use std::pin::pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use crate::{lock, threads};

/// The sleepers that the pool's tasks have woken, and that have yet to be told.
static DUE: Mutex<Vec<Arc<Sleeper>>> = Mutex::new(Vec::new());

/// Runs `future` on this thread, which sleeps whenever the future has to wait.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    run(future, Waking::AtOnce)
}

/// Like [`block_on`], for a thread that calls a client.
#[cfg(feature = "client")]
pub(crate) fn block_on_client<T>(future: impl Future<Output = T>) -> T {
    // One of the pool's own threads must not wait for a task, which may need that very thread.
    if threads::is_in_pool() {
        return block_on(future);
    }
    run(future, Waking::Together)
}

/// Like [`block_on_client`], but the pool runs `future` while this thread sleeps.
///
/// With many callers, each one's stack and heap have left the processor's cache by the time that it wakes.
/// The pool's thread is always warm, so the same work costs less there.
#[cfg(feature = "client")]
pub(crate) fn run_in_pool<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    // One of the pool's own threads is warm already, and must not wait for a task that may need it.
    if threads::is_in_pool() {
        return block_on(future);
    }
    run(threads::spawn(future), Waking::Together)
}

fn run<T>(future: impl Future<Output = T>, waking: Waking) -> T {
    let mut future = pin!(future);
    let sleeper = Arc::new(Sleeper {
        waking,
        state: Mutex::default(),
        woken: Condvar::new(),
    });
    let waker = Waker::from(sleeper.clone());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        sleeper.sleep();
    }
}

/// When a sleeper goes on, after one of the pool's tasks has woken it.
#[derive(PartialEq)]
enum Waking {
    AtOnce,
    /// After the tasks that are ready have run, with all the others that those wake.
    #[cfg_attr(not(feature = "client"), expect(dead_code))]
    Together,
}

struct Sleeper {
    waking: Waking,
    state: Mutex<State>,
    woken: Condvar,
}

#[derive(Default)]
enum State {
    #[default]
    Awake,
    Asleep,
    /// It is to wake these others before it goes on.
    Woken(Vec<Arc<Sleeper>>),
}

impl Sleeper {
    /// Returns at once if it has been woken since it last slept.
    fn sleep(&self) {
        let mut state = lock(&self.state);
        while !matches!(*state, State::Woken(_)) {
            *state = State::Asleep;
            threads::before_blocking();
            let waited = self.woken.wait(state);
            state = waited.unwrap_or_else(PoisonError::into_inner);
        }
        let State::Woken(others) = std::mem::take(&mut *state) else {
            return;
        };
        drop(state);
        for other in others {
            other.wake_with(&mut Vec::new());
        }
    }

    /// Wakes it, and lets it take `others` if it is asleep. One that is awake may never look at them.
    fn wake_with(&self, others: &mut Vec<Arc<Self>>) {
        let mut state = lock(&self.state);
        match *state {
            State::Awake => *state = State::Woken(Vec::new()),
            State::Asleep => {
                *state = State::Woken(std::mem::take(others));
                drop(state);
                self.woken.notify_one();
            }
            State::Woken(_) => {}
        }
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        if self.waking == Waking::AtOnce || !threads::is_in_pool() {
            return self.wake_with(&mut Vec::new());
        }
        let mut due = lock(&DUE);
        due.push(self);
        if due.len() == 1 {
            drop(due);
            threads::spawn(async { wake_due() }).detach();
        }
    }
}

fn wake_due() {
    let mut due = std::mem::take(&mut *lock(&DUE));
    while let Some(sleeper) = due.pop() {
        sleeper.wake_with(&mut due);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::mpsc::{self, Sender};
    use std::thread;

    use super::*;

    /// Sends its waker, and then waits to be woken, or else leaves at once.
    fn call(wakers: Sender<Waker>, must_wait: bool) {
        let mut wakers = Some(wakers);
        let future = poll_fn(|cx| {
            if let Some(wakers) = wakers.take() {
                wakers.send(cx.waker().clone()).unwrap();
                if must_wait {
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        });
        run(future, Waking::Together);
    }

    #[test]
    fn callers_that_one_task_wakes_all_go_on_though_some_have_left() {
        for _ in 0..50 {
            let (sender, wakers) = mpsc::channel();
            let callers = [true, false, true, true, false, false].map(|must_wait| {
                let sender = sender.clone();
                thread::spawn(move || call(sender, must_wait))
            });
            let wakers = Vec::from_iter(wakers.iter().take(callers.len()));
            threads::spawn(async { wakers.into_iter().for_each(Waker::wake) }).detach();
            for caller in callers {
                caller.join().unwrap();
            }
        }
    }
}
