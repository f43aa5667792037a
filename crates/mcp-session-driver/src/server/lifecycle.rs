//! The open connections, and the steps of a shutdown.

use std::future::poll_fn;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slotmap::{DefaultKey, SlotMap};

use super::{Server, lock};
use crate::clock;

/// How often a shutdown looks whether it can go on.
const DRAIN_CHECK: Duration = Duration::from_millis(10);
/// The time that connections always get for their last bytes.
const LAST_WRITES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Serving,
    /// Running calls go on. Connections are still accepted, since those calls may need an answer or a resume.
    Draining,
    /// Connections write their last bytes.
    Drained,
    Stopped,
}

#[derive(Default)]
pub(super) struct Lifecycle {
    phase: AtomicU8,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    connections: SlotMap<DefaultKey, Waker>,
    /// Accept loops, which wait for a free place or for a shutdown.
    acceptors: Vec<Waker>,
}

/// A connection's place among those that the server counts.
pub(super) struct Ticket {
    pub(super) server: Server,
    key: DefaultKey,
}

impl Lifecycle {
    #[inline]
    pub(super) fn phase(&self) -> Phase {
        [
            Phase::Serving,
            Phase::Draining,
            Phase::Drained,
            Phase::Stopped,
        ][usize::from(self.phase.load(Ordering::Acquire))]
    }

    pub(super) fn connections(&self) -> usize {
        lock(&self.waiting).connections.len()
    }

    /// Has the task woken at the next phase, and when a full server gets a free place. Gives the number
    /// of connections.
    pub(super) fn watch(&self, cx: &Context<'_>) -> usize {
        let mut waiting = lock(&self.waiting);
        if !waiting
            .acceptors
            .iter()
            .any(|other| other.will_wake(cx.waker()))
        {
            waiting.acceptors.push(cx.waker().clone());
        }
        waiting.connections.len()
    }

    fn enter(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, Ordering::AcqRel);
        let mut waiting = lock(&self.waiting);
        let mut wakers = std::mem::take(&mut waiting.acceptors);
        wakers.extend(waiting.connections.values().cloned());
        drop(waiting);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Ticket {
    pub(super) fn new(server: &Server) -> Self {
        Self {
            key: lock(&server.0.lifecycle.waiting)
                .connections
                .insert(Waker::noop().clone()),
            server: server.clone(),
        }
    }

    /// Once is enough: a connection has a task to itself, whose waker does not change.
    pub(super) async fn wake_on_shutdown(&self) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        lock(&self.server.0.lifecycle.waiting).connections[self.key] = waker;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let limit = self
            .server
            .capped_by_threads(self.server.config().limits.connections);
        let mut waiting = lock(&self.server.0.lifecycle.waiting);
        let acceptors = if waiting.connections.len() >= limit {
            std::mem::take(&mut waiting.acceptors)
        } else {
            Vec::new()
        };
        let _waker = waiting.connections.remove(self.key);
        drop(waiting);
        acceptors.into_iter().for_each(Waker::wake);
    }
}

impl Server {
    /// Starts to drain, and returns at once; `serve` returns when that is done.
    ///
    /// New calls get 503, listen streams close and subscriptions get their result. Running calls have until
    /// [`Limits::drain_timeout`](crate::Limits::drain_timeout), and then fail with an error.
    pub fn shut_down(&self) {
        self.each_shard(|shard| shard.endpoint.shut_down(clock::now()));
        self.0.lifecycle.enter(Phase::Draining);
    }

    /// Waits for [`Self::shut_down`], and sees it through. An adapter's `serve` does this; a host that
    /// calls [`Self::handle`] stops accepting connections once it returns.
    pub async fn drain(&self) {
        let lifecycle = &self.0.lifecycle;
        poll_fn(|cx| {
            lifecycle.watch(cx);
            if lifecycle.phase() == Phase::Serving {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
        .await;
        tracing::info!("shutting down");
        let deadline = clock::now() + self.config().limits.drain_timeout;
        let is_drained = || {
            (0..self.0.shards.len())
                .all(|index| self.with_shard(index, |shard| shard.endpoint.is_drained()))
        };
        while !is_drained() && clock::now() < deadline {
            self.release_idle_sessions();
            self.sleep(DRAIN_CHECK).await;
        }
        self.each_shard(|shard| shard.endpoint.close(clock::now()));
        self.leave_store().await;
        lifecycle.enter(Phase::Drained);
        let deadline = deadline.max(clock::now() + LAST_WRITES);
        while lifecycle.connections() > 0 && clock::now() < deadline {
            self.sleep(DRAIN_CHECK).await;
        }
        lifecycle.enter(Phase::Stopped);
    }
}
