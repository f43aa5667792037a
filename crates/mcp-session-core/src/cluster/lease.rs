//! A node's lease: until when its sessions are surely its own, and when to renew that.

use std::time::Duration;

use super::Renewal;
use crate::Time;

/// The pause before a store that has failed is tried again.
const RETRY: Duration = Duration::from_millis(100);
/// What counts as the term until the store has given one.
const ASSUMED_TERM: Duration = Duration::from_secs(5);
/// A longer lease counts as this long, for the waits that are measured in terms.
const LONGEST_TERM: Duration = Duration::from_secs(30);

/// Why a node has to confirm that a session is still its own. The graver reason is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    /// The store failed, and may have lost writes. It knows of no node that has taken a session.
    StoreFailed,
    /// Another node may have taken the session, and changed or deleted it.
    MayBeTaken,
}

#[derive(Clone, Copy, Debug)]
enum State {
    NotStarted,
    Held { until: Time },
    Interrupted(Doubt),
}

#[derive(Debug)]
pub(super) struct Lease {
    state: State,
    term: Duration,
    renew_at: Time,
}

/// How often a lease of this term is renewed, and how often links have a heartbeat.
pub(super) fn interval(term: Duration) -> Duration {
    (term / 5).min(Duration::from_secs(1))
}

impl Lease {
    pub(super) fn new() -> Self {
        Self {
            state: State::NotStarted,
            term: ASSUMED_TERM,
            renew_at: Time::EPOCH,
        }
    }

    pub(super) fn term(&self) -> Duration {
        self.term
    }

    /// No other node can take a session before this time.
    pub(super) fn until(&self) -> Time {
        match self.state {
            State::Held { until } => until,
            State::NotStarted | State::Interrupted(_) => Time::EPOCH,
        }
    }

    pub(super) fn renew_at(&self) -> Time {
        self.renew_at
    }

    pub(super) fn renew_now(&mut self) {
        self.renew_at = Time::EPOCH;
    }

    /// Takes the answer to a renewal that was asked for at `asked`. Returns the reason, if there is one,
    /// why every session has to be confirmed.
    pub(super) fn handle_renewal(
        &mut self,
        now: Time,
        asked: Time,
        renewal: Renewal,
    ) -> Option<Doubt> {
        let doubt = if renewal.lapsed {
            Some(Doubt::MayBeTaken)
        } else {
            self.doubt(now)
        };
        self.state = State::Held {
            until: asked + renewal.term,
        };
        self.term = renewal.term.min(LONGEST_TERM);
        self.renew_at = asked + interval(self.term);
        doubt
    }

    pub(super) fn handle_failure(&mut self, now: Time) {
        self.state = State::Interrupted(self.doubt(now).unwrap_or(Doubt::StoreFailed));
        self.renew_at = now + RETRY;
    }

    fn doubt(&self, now: Time) -> Option<Doubt> {
        match self.state {
            // This node has stalled while the others had a store that worked.
            State::Held { until } if now >= until => Some(Doubt::MayBeTaken),
            State::NotStarted | State::Held { .. } => None,
            State::Interrupted(doubt) => Some(doubt),
        }
    }
}
