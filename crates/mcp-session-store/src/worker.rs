//! Runs blocking operations on a thread, for futures on any runtime.

use std::io;
use std::thread::{self, JoinHandle};

use async_channel::{Receiver, Sender};
use mcp_session_driver::store::Outcome;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// A thread that owns an `S`. Dropping it waits for the thread, so that what `S` holds is free afterwards.
pub(crate) struct Worker<S> {
    jobs: Sender<Job<S>>,
    thread: Option<JoinHandle<()>>,
}

impl<S: Send + 'static> Worker<S> {
    pub(crate) fn start(mut state: S) -> io::Result<Self> {
        let (jobs, queue) = async_channel::unbounded::<Job<S>>();
        let thread = spawn(move || {
            while let Ok(job) = queue.recv_blocking() {
                job(&mut state);
            }
        })?;
        Ok(Self {
            jobs,
            thread: Some(thread),
        })
    }

    pub(crate) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> io::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let (reply, outcome) = async_channel::bounded(1);
        // If the thread is gone, so is `reply`, and the outcome says so.
        let _ = self
            .jobs
            .try_send(Box::new(move |state| _ = reply.try_send(job(state))));
        outcome_of(outcome)
    }
}

impl<S> Drop for Worker<S> {
    fn drop(&mut self) {
        self.jobs.close();
        // A reply can wake, and so drop, the task that held the last handle.
        self.thread
            .take_if(|worker| worker.thread().id() != thread::current().id())
            .map(JoinHandle::join);
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new()
        .name("mcp-session-store".into())
        .spawn(work)
}

pub(crate) fn outcome_of<T: Send + 'static>(reply: Receiver<io::Result<T>>) -> Outcome<T> {
    Box::pin(async move {
        reply
            .recv()
            .await
            .map_err(|_| io::Error::other("the store's thread has stopped"))?
    })
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
