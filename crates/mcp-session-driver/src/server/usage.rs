//! The limits that all shards share.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use mcp_session_core::server::{Endpoint, Holder, Limits, Refusal, SharedLimit, Usage};

use super::Server;
use super::shards::Shard;
use crate::clock;

/// The sum of what each shard has published, and of connections' buffers. Every call changes it, so it has
/// cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Totals {
    sessions: AtomicUsize,
    session_state_bytes: AtomicUsize,
    calls: AtomicUsize,
    buffered_bytes: AtomicUsize,
    replay_bytes: AtomicUsize,
    in_connections: AtomicUsize,
    ceilings: Usage,
    is_enforcing: AtomicBool,
    /// Bytes change with every event. They are published in steps of this, to spare the shared cache line.
    grain: usize,
}

impl Totals {
    pub(super) fn new(limits: &Limits, shards: usize) -> Self {
        Self {
            ceilings: limits.ceilings(),
            grain: (limits.buffered_bytes.min(limits.replay_bytes) / 256 / shards).max(1),
            ..Self::default()
        }
    }

    /// Brings what a shard has `published` up to its `current` usage. Returns whether a total of bytes has grown.
    #[inline]
    pub(super) fn publish(&self, published: &mut Usage, current: Usage) -> bool {
        let update = |total: &AtomicUsize, published: &mut usize, current: usize, grain: usize| {
            if published.abs_diff(current) < grain {
                return false;
            }
            let before = std::mem::replace(published, current);
            total.fetch_add(current.wrapping_sub(before), Relaxed);
            current > before
        };
        update(&self.sessions, &mut published.sessions, current.sessions, 1);
        update(&self.calls, &mut published.calls, current.calls, 1);
        let state_grew = update(
            &self.session_state_bytes,
            &mut published.session_state_bytes,
            current.session_state_bytes,
            1,
        );
        let buffers_grew = update(
            &self.buffered_bytes,
            &mut published.buffered_bytes,
            current.buffered_bytes,
            self.grain,
        );
        let replay_grew = update(
            &self.replay_bytes,
            &mut published.replay_bytes,
            current.replay_bytes,
            self.grain,
        );
        state_grew || buffers_grew || replay_grew
    }

    fn in_shards(&self) -> Usage {
        Usage {
            sessions: self.sessions.load(Relaxed),
            session_state_bytes: self.session_state_bytes.load(Relaxed),
            calls: self.calls.load(Relaxed),
            buffered_bytes: self.buffered_bytes.load(Relaxed),
            replay_bytes: self.replay_bytes.load(Relaxed),
        }
    }

    /// Everything but the share that one shard has `published`.
    fn besides(&self, published: &Usage) -> Usage {
        let all = self.in_shards();
        Usage {
            sessions: all.sessions - published.sessions,
            session_state_bytes: all.session_state_bytes - published.session_state_bytes,
            calls: all.calls - published.calls,
            buffered_bytes: all.buffered_bytes - published.buffered_bytes + self.in_connections(),
            replay_bytes: all.replay_bytes - published.replay_bytes,
        }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.buffered_bytes.load(Relaxed) + self.in_connections()
    }

    pub(super) fn in_connections(&self) -> usize {
        self.in_connections.load(Relaxed)
    }

    /// Changes one connection's share from `held` to `bytes`.
    #[inline]
    pub(super) fn hold(&self, held: &mut usize, bytes: usize) {
        if *held != bytes {
            self.in_connections
                .fetch_add(bytes.wrapping_sub(std::mem::replace(held, bytes)), Relaxed);
        }
    }
}

impl Server {
    /// Starts new work in a shard, within the limits that all shards share.
    #[inline]
    pub(super) fn with_room<T>(
        &self,
        index: usize,
        mut start: impl FnMut(&mut Shard) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (started, needs_room) = self.with_shard_running(index, true, |shard| {
            let mut elsewhere = self.0.totals.besides(&shard.published);
            elsewhere.calls += self.calls_beyond_threads();
            shard.endpoint.set_usage_elsewhere(elsewhere);
            let started = start(shard);
            let needs_room = started.is_err() && shard.endpoint.needs_room();
            (started, needs_room)
        });
        if needs_room {
            return self.make_room(index, start);
        }
        started
    }

    /// Tries `start` again, with every shard at hand to make room for it.
    #[cold]
    fn make_room<T>(
        &self,
        index: usize,
        mut start: impl FnMut(&mut Shard) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.with_all_shards(|shards| {
            loop {
                let mut elsewhere = Usage {
                    calls: self.calls_beyond_threads(),
                    buffered_bytes: self.0.totals.in_connections(),
                    ..Usage::default()
                };
                for other in (0..shards.len()).filter(|&other| other != index) {
                    elsewhere = elsewhere + shards[other].endpoint.usage();
                }
                shards[index].endpoint.set_usage_elsewhere(elsewhere);
                let started = start(&mut shards[index]);
                if started.is_ok()
                    || !Endpoint::make_room(clock::now(), &mut endpoints(shards), index)
                {
                    return started;
                }
            }
        })
    }

    /// Takes room back from the heaviest holders, if the shards together have grown past what they may hold.
    pub(super) fn enforce_limits(&self) {
        let totals = &self.0.totals;
        if !totals.in_shards().exceeds_in_bytes(&totals.ceilings) {
            return;
        }
        // Taking room back changes the shards, which would lead here again.
        if !totals.is_enforcing.swap(true, Relaxed) {
            self.with_all_shards(|shards| {
                Endpoint::enforce_limits(clock::now(), &mut endpoints(shards))
            });
            totals.is_enforcing.store(false, Relaxed);
        }
    }

    /// `limit`, or less on a runtime where each of the things that it counts may need a thread.
    pub(super) fn capped_by_threads(&self, limit: usize) -> usize {
        if self.executor().handlers_block() {
            limit.min(self.config().limits.threads)
        } else {
            limit
        }
    }

    /// The places among `limits.calls` that `limits.threads` keeps empty.
    fn calls_beyond_threads(&self) -> usize {
        let calls = self.config().limits.calls;
        calls - self.capped_by_threads(calls)
    }
}

fn endpoints<'a>(shards: &'a mut [MutexGuard<'_, Shard>]) -> Vec<&'a mut Endpoint> {
    shards.iter_mut().map(|shard| &mut shard.endpoint).collect()
}

/// Tells the operator that a shared limit has been reached, and who pays for it.
pub(super) fn warn_of_limit(limit: SharedLimit, holder: &Holder) {
    tracing::warn!(
        limit = limit.name(),
        %holder,
        "a shared limit has been reached, and the cost falls on whoever holds the most of it"
    );
}
