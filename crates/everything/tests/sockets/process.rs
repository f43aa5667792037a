//! A runtime on which nothing runs unless the test polls it. A timer fires only if it came due during a stop.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use mcp_session_driver::hosted::Request;
use mcp_session_driver::runtime::{BoxFuture, Runtime, Socket};
use mcp_session_driver::{Limits, RequestHead, Server};

use crate::host::builder;

/// Enough for the longest grace.
const STOP: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(crate) struct Process {
    tasks: Arc<Mutex<Vec<BoxFuture<()>>>>,
    continued_at: Arc<OnceLock<Instant>>,
}

impl Process {
    pub(crate) fn server(&self, change: impl FnOnce(&mut Limits)) -> Server {
        let server = builder(|config| change(&mut config.limits), everything::router()).build();
        server.attach(self);
        server
    }

    /// The tasks that have been spawned since the last call.
    pub(crate) fn take_tasks(&self) -> Vec<BoxFuture<()>> {
        std::mem::take(&mut *self.tasks.lock().unwrap())
    }

    pub(crate) fn stop_and_continue(&self) {
        std::thread::sleep(STOP);
        self.continued_at.set(Instant::now()).unwrap();
        for mut task in self.take_tasks() {
            let _ = poll_once(task.as_mut());
        }
    }
}

impl Runtime for Process {
    type Socket = Box<dyn Socket>;
    type Sleep = BoxFuture<()>;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().unwrap().push(Box::pin(task));
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<()> {
        let continued_at = self.continued_at.clone();
        Box::pin(poll_fn(move |_| match continued_at.get() {
            Some(&continued_at) if deadline <= continued_at => Poll::Ready(()),
            _ => Poll::Pending,
        }))
    }

    async fn connect(&self, _: &str, _: u16) -> io::Result<Self::Socket> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub(crate) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub(crate) fn post() -> Request {
    let headers = [("content-type", &b"application/json"[..])];
    Request::new(RequestHead::new("POST", "/mcp", headers))
}
