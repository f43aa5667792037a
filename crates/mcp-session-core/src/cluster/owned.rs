//! One session that a node owns: its fencing token, and the writes that the store has yet to take.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use super::{Key, Write};
use crate::server::{BatchId, Edit, SessionId};

/// A write before it has a token and a sequence.
#[derive(Debug)]
pub(super) struct Change {
    pub(super) edit: Edit,
    pub(super) keep_for: Option<Duration>,
    pub(super) release: bool,
    /// The session's latest batch that this completes. `None` if no endpoint waits for it.
    pub(super) batch: Option<BatchId>,
}

impl Change {
    /// Changes nothing, but is stored only if the session is still this node's.
    pub(super) const CONFIRM: Self = Self {
        edit: Edit::Keep,
        keep_for: None,
        release: false,
        batch: None,
    };

    /// Gives the session up as it is.
    pub(super) const RELEASE: Self = Self {
        edit: Edit::Keep,
        keep_for: None,
        release: true,
        batch: None,
    };

    /// Makes this one change with the effect of both.
    fn merge(&mut self, later: Self) {
        match (&mut self.edit, later.edit) {
            (_, Edit::Keep) => {}
            (Edit::Replace(bytes) | Edit::Append(bytes), Edit::Append(more)) => bytes.extend(more),
            (_, edit) => self.edit = edit,
        }
        self.keep_for = later.keep_for.or(self.keep_for);
        self.batch = later.batch.or(self.batch);
        self.release = later.release;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// The store's copy is this node's, less the queued changes.
    Writing,
    /// The store has fenced a write. The next renewal says whether another node may be the cause.
    Fenced,
    /// The store itself has lost some or all of its copy. A claim says what is left.
    Reclaiming,
    /// The session is this node's again, and the endpoint has been asked for a snapshot.
    AwaitingSnapshot,
}

/// Whether the first queued change has been offered to the store. After that it must stay as it is, since
/// the store may have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Offer {
    NotMade,
    Made,
    /// The store may have taken it before a doubt arose, so its verdict does not settle the doubt.
    MadeBeforeDoubt,
}

#[derive(Debug)]
pub(super) struct Owned {
    /// `None` for a session that was claimed only to remove its events.
    session: Option<SessionId>,
    state: State,
    token: u64,
    /// The sequence of the last write that is known to be stored.
    sequence: u64,
    queue: VecDeque<Change>,
    offer: Offer,
}

impl Owned {
    pub(super) fn new(session: Option<SessionId>, token: u64, sequence: u64) -> Self {
        Self {
            session,
            state: State::Writing,
            token,
            sequence,
            queue: VecDeque::new(),
            offer: Offer::NotMade,
        }
    }

    pub(super) fn session(&self) -> Option<SessionId> {
        self.session
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether the session has left the endpoint's memory.
    pub(super) fn is_released(&self) -> bool {
        self.queue.back().is_some_and(|change| change.release)
    }

    /// Whether the store's copy is one that this node wrote or read, and the endpoint still has it all.
    pub(super) fn can_store_again(&self) -> bool {
        self.sequence > 0 && !self.queue.iter().any(|change| change.release)
    }

    /// Whether a write that creates the stored copy may have been taken without an answer. A retry of it is
    /// the one write that nothing fences.
    pub(super) fn may_have_created(&self) -> bool {
        self.sequence == 0 && self.offer != Offer::NotMade
    }

    /// Queues a change from the endpoint. Returns `false` if the session has left memory before it could
    /// be stored again.
    pub(super) fn record(&mut self, session: SessionId, change: Change) -> bool {
        self.session = Some(session);
        let is_whole = matches!(change.edit, Edit::Replace(_) | Edit::Delete);
        if self.state == State::AwaitingSnapshot && is_whole {
            self.state = State::Writing;
        }
        if self.state != State::Writing {
            // The snapshot that is to come will cover it.
            return !change.release;
        }
        self.push(change);
        true
    }

    pub(super) fn push(&mut self, change: Change) {
        let is_last_offered = self.queue.len() == 1 && self.offer != Offer::NotMade;
        match self.queue.back_mut() {
            // What follows a release is a new session with an adopted ID.
            Some(last) if !is_last_offered && !last.release => last.merge(change),
            _ => self.queue.push_back(change),
        }
    }

    /// Makes sure that a write is to come which the store takes only if the session is still this node's.
    pub(super) fn confirm(&mut self) {
        if self.offer == Offer::Made {
            self.offer = Offer::MadeBeforeDoubt;
        }
        if self.state == State::Writing && !self.is_released() {
            self.push(Change::CONFIRM);
        }
    }

    /// The next write. Its bytes are lent: [`Self::put_back`] returns them if it is to be offered again.
    pub(super) fn offer(&mut self, key: Key) -> Option<Write> {
        let change = self.queue.front_mut()?;
        if self.offer == Offer::NotMade {
            self.offer = Offer::Made;
        }
        Some(Write {
            key,
            token: self.token,
            sequence: self.sequence + 1,
            edit: mem::replace(&mut change.edit, Edit::Keep),
            keep_for: change.keep_for,
            release: change.release,
        })
    }

    pub(super) fn put_back(&mut self, write: &mut Write) {
        if let Some(change) = self.queue.front_mut() {
            mem::swap(&mut change.edit, &mut write.edit);
        }
    }

    /// Whether the store's taking the offered write proves that the session is still this node's.
    pub(super) fn offer_confirms(&self) -> bool {
        self.offer == Offer::Made
    }

    /// The store has taken the offered write. Returns the batch that this completes.
    pub(super) fn handle_stored(&mut self) -> Option<BatchId> {
        let change = self.queue.pop_front()?;
        self.offer = Offer::NotMade;
        self.sequence += 1;
        if change.release {
            self.token = 0;
            self.sequence = 0;
        }
        change.batch
    }

    pub(super) fn handle_fenced(&mut self) {
        self.state = State::Fenced;
        self.queue.clear();
        self.offer = Offer::NotMade;
    }

    pub(super) fn start_reclaiming(&mut self) {
        self.state = State::Reclaiming;
    }

    pub(super) fn handle_reclaimed(&mut self, token: u64, sequence: u64) {
        self.state = State::AwaitingSnapshot;
        self.token = token;
        self.sequence = sequence;
    }
}
