//! The open connections, and the steps of a shutdown.
//!
//! The core's [`Occupancy`] decides which connection gives way at a limit. This keeps it behind a
//! lock, and wakes the task that it names. A request that never has to wait does not take the lock.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use mcp_session_core::Time;
pub(super) use mcp_session_core::server::Phase;
use mcp_session_core::server::{ConnectionId, Drain, Eviction, Holder, Occupancy, SharedLimit};
use slotmap::SecondaryMap;

use super::{Server, lock, stored};
use crate::clock;

/// How often a shutdown looks whether it can go on.
const DRAIN_CHECK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Lifecycle {
    phase: AtomicU8,
    table: Mutex<Table>,
}

struct Table {
    occupancy: Occupancy,
    tasks: SecondaryMap<ConnectionId, Task>,
    /// How many of the tasks are connections, and not uploads on a host's connection.
    connections: usize,
    /// Tasks that wait for the next phase, or for a full server to get a free place.
    watchers: Vec<Waker>,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            occupancy: Occupancy::new(usize::MAX),
            tasks: SecondaryMap::new(),
            connections: 0,
            watchers: Vec::new(),
        }
    }
}

struct Task {
    waker: Waker,
    flags: Arc<Flags>,
}

/// What a connection and the table tell each other without the lock.
#[derive(Default)]
struct Flags {
    is_idle: AtomicBool,
    /// The limit for which the connection must close.
    evicted: OnceLock<SharedLimit>,
}

impl Lifecycle {
    #[inline]
    pub(super) fn phase(&self) -> Phase {
        const PHASES: [Phase; 4] = [
            Phase::Serving,
            Phase::Draining,
            Phase::Drained,
            Phase::Stopped,
        ];
        PHASES[usize::from(self.phase.load(Ordering::Acquire))]
    }

    pub(super) fn connections(&self) -> usize {
        lock(&self.table).connections
    }

    /// The limit depends on the runtime, so it is set when that is known, ahead of any connection.
    pub(super) fn set_max_connections(&self, limit: usize) {
        lock(&self.table).occupancy = Occupancy::new(limit);
    }

    /// From when the next connection may be accepted. The task is woken if that comes closer.
    pub(super) fn accepts_at(&self, cx: &Context<'_>) -> Time {
        let mut table = lock(&self.table);
        table.watch(cx);
        if self.phase() >= Phase::Drained {
            return Time::NEVER;
        }
        table.occupancy.accepts_at()
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, Ordering::AcqRel);
        let mut table = lock(&self.table);
        let mut wakers = std::mem::take(&mut table.watchers);
        wakers.extend(table.tasks.values().map(|task| task.waker.clone()));
        drop(table);
        wakers.into_iter().for_each(Waker::wake);
    }

    async fn shutdown_begins(&self) {
        poll_fn(|cx| {
            lock(&self.table).watch(cx);
            match self.phase() {
                Phase::Serving => Poll::Pending,
                _ => Poll::Ready(()),
            }
        })
        .await;
    }
}

impl Table {
    fn watch(&mut self, cx: &Context<'_>) {
        let waker = cx.waker();
        if !self.watchers.iter().any(|other| other.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }

    fn is_idle(tasks: &SecondaryMap<ConnectionId, Task>, id: ConnectionId) -> bool {
        let task = tasks.get(id);
        task.is_some_and(|task| task.flags.is_idle.load(Ordering::Relaxed))
    }
}

/// Tells the connection that `eviction` names to close.
fn carry_out(server: &Server, eviction: &Eviction) {
    server.with_shard(0, |shard| {
        let endpoint = &mut shard.endpoint;
        endpoint.note_limit(clock::now(), eviction.limit, &eviction.holder);
    });
    let table = lock(&server.0.lifecycle.table);
    let Some(task) = eviction.connection.and_then(|id| table.tasks.get(id)) else {
        return;
    };
    task.flags.evicted.get_or_init(|| eviction.limit);
    let waker = task.waker.clone();
    drop(table);
    waker.wake();
}

/// Closes connections until their buffers are within the budget.
#[inline]
pub(super) fn free_buffers(server: &Server) {
    let limits = &server.config().limits;
    let total = server.0.totals.buffered_bytes();
    while Occupancy::is_short_of_buffers(limits, total) {
        let table = &server.0.lifecycle.table;
        let Some(eviction) = lock(table).occupancy.free_buffers(limits, total) else {
            return;
        };
        carry_out(server, &eviction);
    }
}

/// Closes one of the heaviest holder's connections. Gives false if none can be spared.
pub(super) fn free_place(server: &Server) -> bool {
    let mut table = lock(&server.0.lifecycle.table);
    let Table {
        occupancy, tasks, ..
    } = &mut *table;
    let eviction = occupancy.free_place(&Holder::Unknown, |id| Table::is_idle(tasks, id));
    drop(table);
    let Some(eviction) = eviction else {
        return false;
    };
    carry_out(server, &eviction);
    eviction.connection.is_some()
}

/// Waits for a shutdown, and sees it through.
pub(super) async fn drain(server: &Server) {
    let lifecycle = &server.0.lifecycle;
    lifecycle.shutdown_begins().await;
    tracing::info!("shutting down");
    let mut drain = Drain::new(clock::now(), &server.config().limits);
    stored::start_drain(server);
    while !is_drained(server) && clock::now() < drain.deadline() {
        stored::release_idle_sessions(server);
        server.sleep(DRAIN_CHECK).await;
    }
    #[cfg(feature = "tasks")]
    super::tasks::with_table(server, |table, now| table.close(now));
    server.each_shard(|shard| shard.endpoint.close(clock::now()));
    stored::leave(server).await;

    lifecycle.enter(drain.advance(clock::now()));
    while lifecycle.connections() > 0 && clock::now() < drain.deadline() {
        server.sleep(DRAIN_CHECK).await;
    }
    lifecycle.enter(drain.advance(clock::now()));
}

/// Whether no call is running, no response is open, and no task's outcome is about to be fetched.
fn is_drained(server: &Server) -> bool {
    let is_shard_drained = |shard| server.with_shard(shard, |shard| shard.endpoint.is_drained());
    if stored::has_open_exchanges(server) || !(0..server.0.shards.len()).all(is_shard_drained) {
        return false;
    }
    #[cfg(feature = "tasks")]
    if super::tasks::with_table(server, |table, now| table.awaits_client(now)) == Some(true) {
        return false;
    }
    true
}

/// The entry of a connection or an upload in the server's table, until this is dropped.
pub(super) struct Registration {
    server: Server,
    id: ConnectionId,
    is_connection: bool,
    flags: Arc<Flags>,
    knows_of_eviction: bool,
    /// This and the next two are copies of what the table has.
    waker: Waker,
    holder: Holder,
    recorded_bytes: usize,
    /// Its part of the server's total.
    held_bytes: usize,
}

impl Registration {
    /// For a new connection. If the server has no place for it, it is evicted from the start.
    pub(super) fn for_connection(server: &Server, holder: Holder) -> Self {
        let mut table = lock(&server.0.lifecycle.table);
        let Table {
            occupancy, tasks, ..
        } = &mut *table;
        let is_idle = |id| Table::is_idle(tasks, id);
        let (id, eviction) = occupancy.accept(clock::now(), holder.clone(), is_idle);
        let registration = Self::insert(server, &mut table, id, holder, true);
        drop(table);
        if let Some(mut eviction) = eviction {
            eviction.connection.get_or_insert(id);
            carry_out(server, &eviction);
        }
        registration
    }

    /// For a body that is arriving on a host's own connection.
    pub(super) fn for_upload(server: &Server, holder: Holder) -> Self {
        let mut table = lock(&server.0.lifecycle.table);
        let id = table.occupancy.add_buffers(holder.clone());
        Self::insert(server, &mut table, id, holder, false)
    }

    fn insert(
        server: &Server,
        table: &mut Table,
        id: ConnectionId,
        holder: Holder,
        is_connection: bool,
    ) -> Self {
        let flags = Arc::<Flags>::default();
        let task = Task {
            waker: Waker::noop().clone(),
            flags: flags.clone(),
        };
        table.tasks.insert(id, task);
        table.connections += usize::from(is_connection);
        Self {
            server: server.clone(),
            id,
            is_connection,
            flags,
            knows_of_eviction: false,
            waker: Waker::noop().clone(),
            holder,
            recorded_bytes: 0,
            held_bytes: 0,
        }
    }

    pub(super) fn server(&self) -> &Server {
        &self.server
    }

    /// The limit for which it must close, the first time that this is asked after an eviction.
    #[inline]
    pub(super) fn take_eviction(&mut self) -> Option<SharedLimit> {
        let limit = *self.flags.evicted.get()?;
        if self.knows_of_eviction {
            return None;
        }
        self.knows_of_eviction = true;
        Some(limit)
    }

    /// Has the task woken at an eviction, and at each phase of a shutdown.
    #[inline]
    pub(super) fn watch(&mut self, cx: &Context<'_>) {
        if !self.waker.will_wake(cx.waker()) {
            self.waker = cx.waker().clone();
            lock(&self.server.0.lifecycle.table).tasks[self.id].waker = self.waker.clone();
        }
    }

    /// Says whether closing the connection would cut nothing.
    #[inline]
    pub(super) fn set_idle(&self, is_idle: bool) {
        self.flags.is_idle.store(is_idle, Ordering::Relaxed);
    }

    pub(super) fn set_holder(&mut self, holder: &Holder) {
        if *holder != self.holder {
            self.holder = holder.clone();
            let mut table = lock(&self.server.0.lifecycle.table);
            table.occupancy.set_holder(self.id, holder);
        }
    }

    /// Says how many bytes it holds, and for how many of them it may be evicted. That may evict it,
    /// or another.
    #[inline]
    pub(super) fn hold(&mut self, bytes: usize, evictable: usize) {
        let shared = &self.server.0;
        shared.totals.hold(&mut self.held_bytes, bytes);
        if let Some(amount) = Occupancy::amount_to_record(self.recorded_bytes, evictable) {
            self.recorded_bytes = amount;
            let table = &shared.lifecycle.table;
            lock(table).occupancy.set_buffered(self.id, amount);
            free_buffers(&self.server);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.server.0.totals.hold(&mut self.held_bytes, 0);
        let mut table = lock(&self.server.0.lifecycle.table);
        let accepted_at = table.occupancy.accepts_at();
        table.occupancy.remove(self.id);
        table.connections -= usize::from(self.is_connection);
        // Dropping a waker can drop its task, so that must wait until the lock is free.
        let _task = table.tasks.remove(self.id);
        let mut watchers = Vec::new();
        if table.occupancy.accepts_at() < accepted_at {
            watchers = std::mem::take(&mut table.watchers);
        }
        drop(table);
        watchers.into_iter().for_each(Waker::wake);
    }
}
