//! A runtime with its type erased, so that handlers and servers need not name it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::Server;
use crate::clock;
use crate::runtime::{BoxFuture, Runtime};

pub(super) trait Executor: Send + Sync {
    fn spawn(&self, task: BoxFuture<()>);
    fn sleep_until(&self, deadline: Instant) -> BoxFuture<()>;
    fn handlers_block(&self) -> bool;
    fn run_application(&self, work: &mut dyn FnMut());
}

impl<R: Runtime> Executor for R {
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

    fn run_application(&self, work: &mut dyn FnMut()) {
        R::run_application(work);
    }
}

impl Server {
    /// Runs `task` in the background on the server's runtime, whichever that is. Panics unless the server
    /// is being served, as it is for any handler.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let server = self.clone();
        self.executor().spawn(Box::pin(async move {
            _ = server.await_application(|| Box::pin(task)).await
        }));
    }

    /// Waits on the server's runtime. Panics unless the server is being served.
    pub fn sleep(&self, span: Duration) -> BoxFuture<()> {
        self.executor()
            .sleep_until(clock::instant(clock::now() + span))
    }

    /// Gives the server its runtime, and starts its timers. Only the first runtime counts. An adapter's
    /// `serve` does this; a host that calls [`Self::handle`] does it first.
    pub fn attach(&self, runtime: &impl Runtime) {
        if self.0.executor.set(Box::new(runtime.clone())).is_ok() {
            (0..self.0.shards.len())
                .for_each(|shard| Runtime::spawn(runtime, self.keep_time(shard, runtime.clone())));
            self.start_storing();
        }
    }

    pub(super) fn executor(&self) -> &dyn Executor {
        self.0
            .executor
            .get()
            .expect("requests arrive only through a runtime")
            .as_ref()
    }

    /// Runs application code, which may block where the runtime allows it. `None` if it panicked.
    pub(super) fn run_application<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let (mut work, mut outcome) = (Some(work), None);
        self.executor().run_application(&mut || {
            outcome = work
                .take()
                .and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok())
        });
        outcome
    }

    /// Like [`Self::run_application`], for each poll of the future that `start` makes.
    pub(super) async fn await_application<T>(
        &self,
        start: impl FnOnce() -> BoxFuture<T>,
    ) -> Option<T> {
        let mut future = self.run_application(start)?;
        std::future::poll_fn(|cx| {
            self.run_application(|| future.as_mut().poll(cx))
                .map_or(None.into(), |poll| poll.map(Some))
        })
        .await
    }
}
