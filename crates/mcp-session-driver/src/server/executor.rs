//! A runtime with its type erased, so that handlers and servers need not name it.

use std::any::type_name;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{Server, lock};
use crate::clock;
use crate::runtime::{BoxFuture, Runtime};

pub(super) trait Executor: Send + Sync {
    fn name(&self) -> &'static str;
    fn spawn(&self, task: BoxFuture<()>);
    fn sleep_until(&self, deadline: Instant) -> BoxFuture<()>;
    fn handlers_block(&self) -> bool;
    fn before_blocking(&self);
    fn run_application(&self, work: &mut dyn FnMut());
}

impl<R: Runtime> Executor for R {
    fn name(&self) -> &'static str {
        type_name::<R>()
    }

    fn spawn(&self, task: BoxFuture<()>) {
        Runtime::spawn(self, task);
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<()> {
        let sleep = Runtime::sleep_until(self, deadline);
        Box::pin(async { _ = sleep.await })
    }

    fn handlers_block(&self) -> bool {
        R::HANDLERS_BLOCK
    }

    fn before_blocking(&self) {
        Runtime::before_blocking(self);
    }

    fn run_application(&self, work: &mut dyn FnMut()) {
        R::run_application(work);
    }
}

/// A server's runtime, once it has one.
#[derive(Default)]
pub(super) struct Slot {
    executor: OnceLock<Box<dyn Executor>>,
    /// The tasks that were spawned before that.
    early_tasks: Mutex<Vec<BoxFuture<()>>>,
}

impl Slot {
    fn spawn(&self, task: BoxFuture<()>) {
        if let Some(executor) = self.executor.get() {
            return executor.spawn(task);
        }
        lock(&self.early_tasks).push(task);
        // The runtime may have come meanwhile.
        self.start_early_tasks();
    }

    fn start_early_tasks(&self) {
        if let Some(executor) = self.executor.get() {
            let tasks = std::mem::take(&mut *lock(&self.early_tasks));
            for task in tasks {
                executor.spawn(task);
            }
        }
    }

    async fn attached(&self) -> &dyn Executor {
        poll_fn(|cx| {
            if let Some(executor) = self.executor.get() {
                return Poll::Ready(executor.as_ref());
            }
            let waker = cx.waker().clone();
            self.spawn(Box::pin(async { waker.wake() }));
            Poll::Pending
        })
        .await
    }
}

impl Server {
    /// Runs `task` in the background on the server's runtime, whichever that is. If the server is
    /// not being served yet, the task starts when it is.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let server = self.clone();
        self.0.executor.spawn(Box::pin(async move {
            server.await_application(|| Box::pin(task)).await;
        }));
    }

    /// Waits on the server's runtime. If the server is not being served yet, it waits for that too.
    pub fn sleep(&self, span: Duration) -> BoxFuture<()> {
        let deadline = clock::instant(clock::now() + span);
        if self.is_attached() {
            return self.executor().sleep_until(deadline);
        }
        let server = self.clone();
        Box::pin(async move {
            let executor = server.0.executor.attached().await;
            executor.sleep_until(deadline).await;
        })
    }

    /// Gives the server its runtime, and starts its timers. An adapter's `serve` does this; a host
    /// that calls [`Self::handle`] does it first.
    ///
    /// A server has one runtime. If it is served on another as well, its calls and timers stay on
    /// the first, and a warning says so.
    pub fn attach<R: Runtime>(&self, runtime: &R) {
        let mut is_first = false;
        let executor = self.0.executor.executor.get_or_init(|| {
            is_first = true;
            let limits = &self.config().limits;
            let threads = if R::HANDLERS_BLOCK {
                limits.threads
            } else {
                usize::MAX
            };
            let lifecycle = &self.0.lifecycle;
            lifecycle.set_max_connections(limits.connections.min(threads));
            Box::new(runtime.clone())
        });
        if is_first {
            for shard in 0..self.0.shards.len() {
                Runtime::spawn(runtime, self.keep_time(shard, runtime.clone()));
            }
            super::stored::start(self);
            #[cfg(feature = "tasks")]
            super::tasks::start(self);
            self.0.executor.start_early_tasks();
        } else if executor.name() != type_name::<R>() {
            tracing::warn!(
                first = executor.name(),
                second = type_name::<R>(),
                "the server is served on two runtimes, and its calls and timers stay on the first"
            );
        }
    }

    pub(super) fn is_attached(&self) -> bool {
        self.0.executor.executor.get().is_some()
    }

    pub(super) fn executor(&self) -> &dyn Executor {
        let executor = self.0.executor.executor.get();
        executor
            .expect("requests arrive only through a runtime")
            .as_ref()
    }

    /// Runs application code, which may block where the runtime allows it. `None` if it panicked.
    pub(super) fn run_application<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let mut work = Some(work);
        let mut outcome = None;
        self.executor().run_application(&mut || {
            if let Some(work) = work.take() {
                outcome = catch_unwind(AssertUnwindSafe(work)).ok();
            }
        });
        outcome
    }

    /// Like [`Self::run_application`], for each poll of the future that `start` makes.
    pub(super) async fn await_application<T>(
        &self,
        start: impl FnOnce() -> BoxFuture<T>,
    ) -> Option<T> {
        let mut future = self.run_application(start)?;
        poll_fn(
            |cx| match self.run_application(|| future.as_mut().poll(cx)) {
                Some(polled) => polled.map(Some),
                None => Poll::Ready(None),
            },
        )
        .await
    }
}
