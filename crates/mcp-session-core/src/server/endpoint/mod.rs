//! The stateful half of a server: sessions, calls, streams and their timers.
//!
//! A *call* is a request that is owed an outcome. It writes to a *stream*, which is a log. An *exchange*
//! is an HTTP response that reads one stream; a resume gives the stream a new exchange.

mod asks;
mod builtin;
mod calls;
mod deferred;
mod exchanges;
mod expiry;
mod fallbacks;
mod held;
mod journal;
mod listen;
mod output;
mod pipe;
mod requests;
mod restore;
mod retention;
mod sessions;
mod streams;
mod subscriptions;
mod timers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use slotmap::SlotMap;

pub use expiry::EvictionRank;
pub use journal::{Batch, BatchId, Edit, Write};
pub use retention::ShedRank;

use super::event::{SessionKey, StreamKey};
use super::{
    AskId, CallId, CancelReason, Change, EndReason, Event, ExchangeId, Gate, Limits, SessionId,
    Usage,
};
use crate::entropy::Entropy;
use crate::{Seed, Time};

/// A server at the level of requests, for a host that has parsed HTTP or that shards its sessions.
/// [`Server`](super::Server) wraps one for a host that has bytes.
///
/// Give it each [`Admitted`](super::Admitted) request and poll the exchange that comes back. After every
/// input or command, drain [`Self::poll_event`] and look at [`Self::deadline`]. Any order of calls is
/// valid: a handle that is no longer live gives an error or does nothing.
pub struct Endpoint {
    gate: Arc<Gate>,
    entropy: Entropy,
    shard: usize,
    shards: usize,
    new_ids: sessions::NewIds,

    sessions: SlotMap<SessionKey, sessions::Session>,
    by_id: BTreeMap<SessionId, SessionKey>,
    streams: SlotMap<StreamKey, streams::Stream>,
    calls: SlotMap<CallId, calls::CallState>,
    exchanges: SlotMap<ExchangeId, exchanges::Exchange>,
    asks: BTreeMap<AskId, asks::Ask>,

    idle: expiry::IdleQueues,
    timers: timers::Timers,
    retention: retention::Retention,
    watchers: BTreeMap<Change, BTreeSet<subscriptions::Watcher>>,
    joinable: BTreeSet<fallbacks::Joinable>,
    journal: Option<journal::Journal>,

    events: VecDeque<Event>,
    spare_buffers: exchanges::SpareBuffers,
    usage: Usage,
    elsewhere: Usage,
    resumes: u64,
    gaps: u64,
    draining: bool,
}

/// A reading of an endpoint's gauges and counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Sessions, calls and bytes.
    pub usage: Usage,
    /// Streams, whether live or kept for replay.
    pub streams: usize,
    /// HTTP responses that have not ended.
    pub exchanges: usize,
    /// Streams resumed so far.
    pub resumes: u64,
    /// Gaps reported so far.
    pub gaps: u64,
}

impl std::ops::Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            usage: self.usage + other.usage,
            streams: self.streams + other.streams,
            exchanges: self.exchanges + other.exchanges,
            resumes: self.resumes + other.resumes,
            gaps: self.gaps + other.gaps,
        }
    }
}

impl Endpoint {
    /// An endpoint that holds every session.
    pub fn new(gate: Arc<Gate>, seed: Seed) -> Self {
        Self::shard(gate, seed, 0, 1)
    }

    /// One of `shards` endpoints, a power of two. It issues IDs for which [`SessionId::shard`] is `shard`.
    ///
    /// The host keeps the shared limits. It reports the others' usage; it calls [`Self::shed`] on the shard
    /// that ranks lowest while they keep too much; and on [`Reason::SessionsFull`](super::Reason::SessionsFull)
    /// it calls [`Self::evict`] likewise, and tries again.
    pub fn shard(gate: Arc<Gate>, seed: Seed, shard: usize, shards: usize) -> Self {
        Self {
            idle: expiry::IdleQueues::new(&gate.config().limits),
            gate,
            entropy: Entropy::new(seed),
            shard,
            shards,
            new_ids: sessions::NewIds::Drawn,
            sessions: SlotMap::default(),
            by_id: BTreeMap::new(),
            streams: SlotMap::default(),
            calls: SlotMap::default(),
            exchanges: SlotMap::default(),
            asks: BTreeMap::new(),

            timers: Default::default(),
            retention: Default::default(),
            watchers: BTreeMap::new(),
            joinable: BTreeSet::new(),
            journal: None,
            events: VecDeque::new(),
            spare_buffers: Default::default(),
            usage: Usage::default(),
            elsewhere: Usage::default(),
            resumes: 0,
            gaps: 0,
            draining: false,
        }
    }

    /// The gate that requests pass first.
    pub fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// What this endpoint holds.
    #[inline]
    pub fn usage(&self) -> Usage {
        Usage {
            sessions: self.sessions.len(),
            calls: self.calls.len(),
            ..self.usage
        }
    }

    /// Gauges and counters. This takes constant time.
    pub fn stats(&self) -> Stats {
        let (streams, exchanges) = (self.streams.len(), self.exchanges.len());
        Stats {
            usage: self.usage(),
            streams,
            exchanges,
            resumes: self.resumes,
            gaps: self.gaps,
        }
    }

    /// Says what counts against the limits outside this endpoint: other shards, and connections' buffers.
    #[inline]
    pub fn set_usage_elsewhere(&mut self, usage: Usage) {
        self.elsewhere = usage;
    }

    /// The next thing for the host to act on.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Starts to drain. New calls get 503, listen streams close and subscriptions get their result, while
    /// running calls go on, and can still be resumed, answered and cancelled.
    pub fn shut_down(&mut self, now: Time) {
        self.draining = true;
        for call in self.calls.keys().collect::<Vec<_>>() {
            self.end_subscription(now, call);
        }
        for exchange in self.exchanges.keys().collect::<Vec<_>>() {
            self.signal(exchange);
        }
    }

    /// Whether no call is running and no response is open.
    pub fn is_drained(&self) -> bool {
        self.calls.is_empty() && self.exchanges.is_empty()
    }

    /// Whether a request to a client is unanswered. No snapshot holds one, so the endpoint must stay in memory.
    pub fn awaits_answers(&self) -> bool {
        !self.asks.is_empty()
    }

    /// Ends a drain: calls that still run get an error, and every session is released.
    pub fn close(&mut self, now: Time) {
        self.shut_down(now);
        for call in self.calls.keys().collect::<Vec<_>>() {
            self.cancel(now, call, CancelReason::Shutdown);
        }
        for session in self.sessions.keys().collect::<Vec<_>>() {
            self.remove_session(now, session, EndReason::Released);
        }
    }

    fn limits(&self) -> &Limits {
        &self.gate.config().limits
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoint")
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
