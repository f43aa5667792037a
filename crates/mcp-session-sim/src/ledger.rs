//! What really happened, for peers to compare with what they see.

use std::collections::BTreeMap;

use mcp_session_core::Time;
use mcp_session_core::server::{Limits, SessionId};

/// How much a run did, so that a test can tell that it was not idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is a count of what it names")]
pub struct Tally {
    pub calls: u64,
    pub messages: u64,
    pub resumes: u64,
    pub gaps: u64,
    pub blocked_sends: u64,
    pub restores: u64,
    /// A checksum of every byte on every connection.
    pub digest: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            calls: self.calls + other.calls,
            messages: self.messages + other.messages,
            resumes: self.resumes + other.resumes,
            gaps: self.gaps + other.gaps,
            blocked_sends: self.blocked_sends + other.blocked_sends,
            restores: self.restores + other.restores,
            digest: self.digest.wrapping_add(other.digest),
        }
    }
}

/// The record of a run. Each message that the application sends names its call or session by its
/// index in this record.
pub(crate) struct Ledger {
    pub(crate) now: Time,
    pub(crate) limits: Limits,
    /// The principal of each peer, or `None` for an anonymous one.
    pub(crate) principals: Vec<Option<String>>,
    pub(crate) calls: Vec<CallFacts>,
    pub(crate) sessions: Vec<SessionFacts>,
    pub(crate) by_id: BTreeMap<SessionId, usize>,
    /// An upper bound on the bytes that the server has had to keep, overheads included.
    pub(crate) volume: usize,
    pub(crate) largest_message: usize,
    /// Everything that has ever been durable, if there is a store.
    pub(crate) durable: Option<Vec<u8>>,
    /// How many connections have broken so far.
    pub(crate) cuts: u32,
    /// How many restarts, drains, outages and ends of sessions there have been.
    pub(crate) upsets: u32,
    /// When the faults stopped. It is `Time::NEVER` until they do.
    pub(crate) healed_at: Time,
    /// The server has drained, or has been told that its store is down.
    pub(crate) has_drained: bool,
    /// The server has released a session, which ends that session's responses even if unfinished.
    pub(crate) has_released: bool,
    /// The final checks have begun, so each new message is the only one on its way to a client.
    pub(crate) is_last_word: bool,
    pub(crate) tally: Tally,
}

#[derive(Default)]
pub(crate) struct CallFacts {
    pub(crate) peer: usize,
    /// How many times the call's handler has started. Each round of input starts it again.
    pub(crate) runs: u64,
    pub(crate) emitted: u64,
    pub(crate) has_asked: bool,
    /// The call waits for the client's answers. If a request or answer is lost, it waits until a time-out.
    pub(crate) gathering: bool,
    /// The server took the handler's result or error.
    pub(crate) answered: bool,
    pub(crate) cancelled_by_client: bool,
    /// Something happened for which the server may answer with an error of its own.
    pub(crate) disturbed: bool,
    pub(crate) refused: bool,
}

pub(crate) struct SessionFacts {
    pub(crate) id: SessionId,
    pub(crate) owner: Option<usize>,
    pub(crate) live: bool,
    /// The session has ended at least once. A crash can bring it back if its end was not stored.
    pub(crate) has_ended: bool,
    pub(crate) stored: bool,
    /// The server last heard from the session's client at this time or later.
    pub(crate) active_at: Time,
    pub(crate) notes: Vec<Fate>,
    pub(crate) blocked: bool,
    /// How many messages were reported to the application as missed.
    pub(crate) missed: u64,
    /// There may have been a gap whose size the application was not told.
    pub(crate) in_doubt: bool,
}

impl SessionFacts {
    pub(crate) fn new(id: SessionId, active_at: Time) -> Self {
        Self {
            id,
            owner: None,
            live: false,
            has_ended: false,
            stored: false,
            active_at,
            notes: Vec::new(),
            blocked: false,
            missed: 0,
            in_doubt: false,
        }
    }
}

/// What became of a notification that belongs to no call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Sent,
    /// It was lost in a restart or a hand-over, before the store had it.
    NeverStored,
    /// The client received it. The numbers are the stream and position in its event ID, if it had one.
    Received(Option<(u64, u64)>),
}

impl Ledger {
    pub(crate) fn new(limits: Limits, store: bool) -> Self {
        Self {
            now: Time::EPOCH + std::time::Duration::from_secs(1_800_000_000),
            limits,
            principals: Vec::new(),
            calls: Vec::new(),
            sessions: Vec::new(),
            by_id: BTreeMap::new(),
            volume: 0,
            largest_message: 0,
            durable: store.then(Vec::new),
            cuts: 0,
            upsets: 0,
            healed_at: Time::NEVER,
            has_drained: false,
            has_released: false,
            is_last_word: false,
            tally: Tally::default(),
        }
    }

    pub(crate) fn new_call(&mut self, peer: usize) -> usize {
        self.count_message(1000);
        self.calls.push(CallFacts {
            peer,
            ..CallFacts::default()
        });
        self.calls.len() - 1
    }

    pub(crate) fn count_message(&mut self, size: u32) {
        self.volume += size as usize + 300;
        self.largest_message = self.largest_message.max(size as usize);
    }

    /// Whether enough has been sent that the server may have dropped messages to stay within a limit.
    pub(crate) fn may_have_trimmed(&self) -> bool {
        let limits = &self.limits;
        self.volume
            > limits
                .queue_bytes
                .min(limits.session_replay_bytes)
                .min(limits.replay_bytes)
    }

    /// Whether a whole stream, which a request at `held_at` was reading, may have been dropped.
    pub(crate) fn may_have_dropped(&self, held_at: Time) -> bool {
        self.volume > self.limits.replay_bytes || held_at + self.limits.replay_time <= self.now
    }

    pub(crate) fn is_durable(&self, text: &str) -> bool {
        self.durable
            .as_ref()
            .is_some_and(|all| memchr::memmem::rfind(all, text.as_bytes()).is_some())
    }

    /// Notes that `peer` is using a session, or has had a message from it.
    pub(crate) fn claim(&mut self, session: usize, peer: usize) {
        assert_eq!(
            *self.sessions[session].owner.get_or_insert(peer),
            peer,
            "two peers are in one session"
        );
    }
}
