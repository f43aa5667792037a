//! Threads that sleep in [`block_on`], and how they are woken.
//!
//! A thread that is woken often takes the core of the one that woke it, if that one has been busy. The pool's
//! thread would then be switched out and in again for each reply to a client. So it collects the application's
//! threads that are due, and wakes only one, which wakes the rest.

use std::pin::pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use crate::{lock, threads};

/// The sleepers that the pool's tasks have woken, and that have yet to be told.
static DUE: Mutex<Vec<Arc<Sleeper>>> = Mutex::new(Vec::new());

/// Runs `future` on this thread, which sleeps whenever the future has to wait.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let sleeper = Arc::new(Sleeper {
        is_in_pool: threads::is_in_pool(),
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

struct Sleeper {
    is_in_pool: bool,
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
        // One of the pool's own threads must not wait for a task, which may need that very thread.
        if self.is_in_pool || !threads::is_in_pool() {
            return self.wake_with(&mut Vec::new());
        }
        let mut due = lock(&DUE);
        due.push(self);
        if due.len() == 1 {
            drop(due);
            // This runs after the tasks that are ready now, which may add more.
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
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn sleepers_that_one_task_wakes_all_go_on_though_some_have_left() {
        for _ in 0..50 {
            let (sender, wakers) = mpsc::channel();
            let start = |must_wait: bool| {
                let mut sender = Some(sender.clone());
                thread::spawn(move || {
                    block_on(poll_fn(|cx| match sender.take() {
                        Some(sender) => {
                            sender.send(cx.waker().clone()).unwrap();
                            if must_wait {
                                Poll::Pending
                            } else {
                                Poll::Ready(())
                            }
                        }
                        None => Poll::Ready(()),
                    }))
                })
            };
            let callers = [true, false, true, true, false, false].map(start);
            let wakers = Vec::from_iter(wakers.iter().take(callers.len()));
            threads::spawn(async { wakers.into_iter().for_each(Waker::wake) }).detach();
            for caller in callers {
                caller.join().unwrap();
            }
        }
    }
}
