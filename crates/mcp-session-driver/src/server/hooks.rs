//! Runs the application's hooks, so that one that never returns cannot hold a connection.
//!
//! Where application code may not block, a hook is a future that its connection polls, and drops
//! when it is no longer wanted. Where it may block, the hook gets a task of its own.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Poll, Waker};
use std::time::Duration;

use mcp_session_core::server::{Reason, Refusal};

use super::{Server, lock};
use crate::runtime::BoxFuture;
use crate::wait::unless;

/// How long a connection waits for a hook that only hears news. One that returns within this time
/// has returned before the next message is served.
const LISTENER_PATIENCE: Duration = Duration::from_millis(500);

/// Waits for the future that `start` makes. `start` itself must not block.
pub(super) async fn run<T: Send + 'static>(
    server: &Server,
    start: impl FnOnce() -> BoxFuture<T>,
) -> Result<T, Refusal> {
    let outcome = if server.executor().handlers_block() {
        let thread = HookThread::reserve(server).ok_or_else(|| Refusal::overloaded("threads"))?;
        run_apart(thread, start()).await
    } else {
        server.await_application(start).await
    };
    outcome.ok_or_else(|| Reason::HookFailed.because("the server's hook failed"))
}

/// Tells a hook some news. Where it may block, it may do so on a request to the client, whose answer
/// only the calling task can read. So there the caller waits for it only a short time.
pub(super) fn tell(server: &Server, listener: impl FnOnce(&Server) + Send + 'static) {
    tell_then(server, listener, |_| {});
}

/// Like [`tell`], and runs `afterwards` once the hook has returned or panicked, however late that is.
pub(super) fn tell_then(
    server: &Server,
    listener: impl FnOnce(&Server) + Send + 'static,
    afterwards: impl FnOnce(&Server) + Send + 'static,
) {
    let run = |server: &Server| {
        server.run_application(|| listener(server));
        afterwards(server);
    };
    let mut thread = None;
    if server.executor().handlers_block() {
        thread = HookThread::reserve(server);
    }
    let Some(thread) = thread else {
        return run(server);
    };
    let (running, finished) = mpsc::channel::<()>();
    server.executor().spawn(Box::pin(async move {
        run(&thread.server);
        drop((running, thread));
    }));
    server.executor().before_blocking();
    // It ends when the sender is dropped, or when patience runs out.
    let _ = finished.recv_timeout(LISTENER_PATIENCE);
}

/// One of the threads that hooks may block. They can outlast their connections, so they are counted.
struct HookThread {
    server: Server,
}

impl HookThread {
    fn reserve(server: &Server) -> Option<Self> {
        let others = server.0.hooks.threads.fetch_add(1, Relaxed);
        let thread = Self {
            server: server.clone(),
        };
        (others < server.config().limits.threads).then_some(thread)
    }
}

impl Drop for HookThread {
    fn drop(&mut self) {
        self.server.0.hooks.threads.fetch_sub(1, Relaxed);
    }
}

/// Polls `hook` on another task, until it ends or this future is dropped. `None` if it panicked.
async fn run_apart<T: Send + 'static>(thread: HookThread, hook: BoxFuture<T>) -> Option<T> {
    let outcome = Arc::new(Mutex::new(None));
    let (mine, theirs) = Presence::pair();
    let server = thread.server.clone();
    let slot = outcome.clone();
    server.executor().spawn(Box::pin(async move {
        let running = thread.server.await_application(|| hook);
        let returned = unless(theirs.other_leaves(), running).await;
        *lock(&slot) = returned.flatten();
        drop((thread, theirs));
    }));
    mine.other_leaves().await;
    lock(&outcome).take()
}

/// One of two values, each of which can wait for the other to be dropped.
struct Presence {
    side: usize,
    shared: Arc<Mutex<Pair>>,
}

#[derive(Default)]
struct Pair {
    is_broken: bool,
    wakers: [Option<Waker>; 2],
}

impl Presence {
    fn pair() -> (Self, Self) {
        let shared = Arc::<Mutex<Pair>>::default();
        let first = Self {
            side: 0,
            shared: shared.clone(),
        };
        (first, Self { side: 1, shared })
    }

    async fn other_leaves(&self) {
        poll_fn(|cx| {
            let mut pair = lock(&self.shared);
            if pair.is_broken {
                return Poll::Ready(());
            }
            pair.wakers[self.side] = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut pair = lock(&self.shared);
        pair.is_broken = true;
        let other = pair.wakers[1 - self.side].take();
        drop(pair);
        if let Some(other) = other {
            other.wake();
        }
    }
}
