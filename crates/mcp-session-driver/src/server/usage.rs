//! The limits that all shards share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use mcp_session_core::server::{Endpoint, Limits, Usage};

use super::Server;
use crate::clock;

/// The sum of what each shard has published, and of connections' buffers.
#[derive(Default)]
pub(super) struct Totals {
    sessions: AtomicUsize,
    session_state_bytes: AtomicUsize,
    calls: AtomicUsize,
    buffered_bytes: AtomicUsize,
    replay_bytes: AtomicUsize,
    in_connections: AtomicUsize,
    shedding: AtomicBool,
    /// Bytes change with every event. They are published in steps of this, to spare the shared cache line.
    grain: usize,
}

impl Totals {
    pub(super) fn new(limits: &Limits, shards: usize) -> Self {
        Self {
            grain: (limits.buffered_bytes.min(limits.replay_bytes) / 256 / shards).max(1),
            ..Self::default()
        }
    }

    /// Brings `published` up to `current`. Says whether what is kept for replay has grown.
    #[inline]
    pub(super) fn publish(&self, published: &mut Usage, current: Usage) -> bool {
        let update = |total: &AtomicUsize, published: &mut usize, current: usize, grain: usize| {
            let due = published.abs_diff(current) >= grain;
            if due {
                total.fetch_add(
                    current.wrapping_sub(std::mem::replace(published, current)),
                    Relaxed,
                );
            }
            due
        };
        update(&self.sessions, &mut published.sessions, current.sessions, 1);
        update(
            &self.session_state_bytes,
            &mut published.session_state_bytes,
            current.session_state_bytes,
            1,
        );
        update(&self.calls, &mut published.calls, current.calls, 1);
        update(
            &self.buffered_bytes,
            &mut published.buffered_bytes,
            current.buffered_bytes,
            self.grain,
        );
        let grew = current.replay_bytes > published.replay_bytes;
        update(
            &self.replay_bytes,
            &mut published.replay_bytes,
            current.replay_bytes,
            self.grain,
        ) && grew
    }

    /// Everything but the share that one shard has `published`.
    pub(super) fn besides(&self, published: &Usage) -> Usage {
        Usage {
            sessions: self.sessions.load(Relaxed) - published.sessions,
            session_state_bytes: self.session_state_bytes.load(Relaxed)
                - published.session_state_bytes,
            calls: self.calls.load(Relaxed) - published.calls,
            buffered_bytes: self.buffered_bytes() - published.buffered_bytes,
            replay_bytes: self.replay_bytes.load(Relaxed) - published.replay_bytes,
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
    /// Ends the least missed session of any shard. Says whether one was idle.
    pub(super) fn evict(&self) -> bool {
        self.lowest(Endpoint::eviction_rank)
            .map(|shard| self.with_shard(shard, |shard| shard.endpoint.evict(clock::now())))
            .is_some()
    }

    /// Drops the least missed of what any shard keeps for replay, until the budget holds.
    pub(super) fn shed(&self) {
        let (totals, budget) = (&self.0.totals, self.config().limits.replay_bytes);
        let over = || totals.replay_bytes.load(Relaxed) > budget;
        if !over() || totals.shedding.swap(true, Relaxed) {
            return;
        }
        while let Some(shard) = over()
            .then(|| self.lowest(|endpoint| endpoint.shed_rank()))
            .flatten()
        {
            self.with_shard(shard, |shard| {
                shard.endpoint.shed(clock::now(), totals.grain)
            });
        }
        totals.shedding.store(false, Relaxed);
    }

    fn lowest<R: Ord>(&self, rank: impl Fn(&mut Endpoint) -> Option<R>) -> Option<usize> {
        let ranked = (0..self.0.shards.len()).filter_map(|index| {
            Some((
                self.with_shard(index, |shard| rank(&mut shard.endpoint))?,
                index,
            ))
        });
        ranked.min().map(|(_, index)| index)
    }
}
