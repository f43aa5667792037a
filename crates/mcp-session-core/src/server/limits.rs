//! The bound on everything that a peer can grow.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
const MINUTE: Duration = Duration::from_secs(60);

/// Sizes, counts and time-outs. Memory follows the bytes that arrived, never a declared length.
///
/// When a limit on the whole server is reached, the cost falls on the [`Holder`](super::Holder) who
/// has the most of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// A request's line and headers: 64 KiB, then 414 or 431. Also a body for a path other than the endpoint, then 413.
    pub head_bytes: usize,
    /// How long a head may take to arrive: 30 s, then 408.
    pub head_timeout: Duration,
    /// One message, in either direction: 32 MiB. A larger request gets 413, and a larger result becomes
    /// an error.
    pub message_bytes: usize,
    /// How long a body may make no progress: 30 s, then the connection closes.
    pub body_timeout: Duration,
    /// How long the `authenticate` or `other_paths` hook may take: 30 s, then 503.
    pub hook_timeout: Duration,
    /// How long a write may make no progress: 5 min, then the connection closes.
    pub write_timeout: Duration,
    /// How long a connection may sit between requests: 2 min, which outlasts the common proxies' pools.
    pub idle_connection_timeout: Duration,
    /// Requests being read or served, and output not yet written, in all: 1 GiB. Then the heaviest
    /// holder gets 503, and loses what it is slow to send or to read.
    pub buffered_bytes: usize,
    /// Open connections: 100,000. Then accepting pauses, and after a second each new connection takes
    /// the place of one of the heaviest holder's.
    pub connections: usize,
    /// Running calls and subscriptions in all: 100,000, then 503 for the heaviest holder.
    pub calls: usize,
    /// A further cap on each of those two, on a runtime where each may need a thread: 10,000.
    pub threads: usize,
    /// Nesting of JSON arrays and objects: 128, then 400.
    pub json_depth: usize,
    /// The JSON text of a message's ID or progress token: 1 KiB, then 400.
    pub id_bytes: usize,
    /// Messages in one batch: 1,024, then 400.
    pub batch_len: usize,
    /// Sessions: 100,000. Then each new one takes the place of one of the heaviest holder's.
    pub sessions: usize,
    /// One session's capabilities, client description, resource subscriptions and attached value: 256 KiB.
    pub session_state_bytes: usize,
    /// The same for all sessions together: 256 MiB. Past it, the table counts as full.
    pub total_session_state_bytes: usize,
    /// How long a session lasts if nothing is heard after `initialize`: 60 s.
    pub handshake_timeout: Duration,
    /// How long a session lasts with no request, call or attached stream: 24 h.
    pub idle_session_timeout: Duration,
    /// Calls in flight in one session: 256, then 429.
    pub calls_per_session: usize,
    /// Listen streams attached to one session: 4, then the oldest closes.
    pub listeners_per_session: usize,
    /// Unwritten bytes on one stream: 256 KiB, then its sender waits.
    pub stream_window: usize,
    /// How long a sender waits on a stream that makes no progress: 5 min, then its call is cancelled.
    pub stall_timeout: Duration,
    /// Unsent messages that belong to no call, for one session or subscription: 1 MiB. Then a session
    /// drops its oldest and reports a gap, and a subscription ends with an error.
    pub queue_bytes: usize,
    /// Written notifications that one session keeps for replay: 16 MiB, then the oldest go.
    pub session_replay_bytes: usize,
    /// Everything kept for replay: 256 MiB. Then the heaviest holder's oldest notifications go, and its
    /// responses last.
    pub replay_bytes: usize,
    /// How long a stream that has ended or lost its listener can be resumed: 5 min.
    pub replay_time: Duration,
    /// How long a client has to give the input that a handler asked for: 10 min.
    pub input_timeout: Duration,
    /// The silence after which a stream gets a comment: 15 s.
    pub keep_alive: Duration,
    /// In a session, a response that takes longer than this travels on a resumable stream: 50 ms.
    pub json_reply_time: Duration,
    /// So does one that is larger than this: 128 KiB.
    pub json_reply_bytes: usize,
    /// How long a shutdown waits for running calls: 30 s.
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_bytes: 64 * KIB,
            head_timeout: Duration::from_secs(30),
            message_bytes: 32 * MIB,
            body_timeout: Duration::from_secs(30),
            hook_timeout: Duration::from_secs(30),
            write_timeout: 5 * MINUTE,
            idle_connection_timeout: 2 * MINUTE,
            buffered_bytes: 1024 * MIB,
            connections: 100_000,
            calls: 100_000,
            threads: 10_000,
            json_depth: 128,
            id_bytes: KIB,
            batch_len: 1024,
            sessions: 100_000,
            session_state_bytes: 256 * KIB,
            total_session_state_bytes: 256 * MIB,
            handshake_timeout: MINUTE,
            idle_session_timeout: 24 * 60 * MINUTE,
            calls_per_session: 256,
            listeners_per_session: 4,
            stream_window: 256 * KIB,
            stall_timeout: 5 * MINUTE,
            queue_bytes: MIB,
            session_replay_bytes: 16 * MIB,
            replay_bytes: 256 * MIB,
            replay_time: 5 * MINUTE,
            input_timeout: 10 * MINUTE,
            keep_alive: Duration::from_secs(15),
            json_reply_time: Duration::from_millis(50),
            json_reply_bytes: 128 * KIB,
            drain_timeout: Duration::from_secs(30),
        }
    }
}

impl Limits {
    /// Logs are trimmed a segment at a time, so a segment must be a small part of any budget.
    pub(super) fn segment_bytes(&self) -> usize {
        let replay_budget = self.session_replay_bytes.min(self.replay_bytes);
        let smallest_budget = replay_budget.min(self.queue_bytes);
        (smallest_budget / 32).min(32 * KIB)
    }
}
