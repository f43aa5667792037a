//! Which sessions are this node's, and what it asks of the store next.
//!
//! One operation runs at a time. So a session is never claimed while its release is on the way, and all
//! that is recorded during one commit goes into the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::lease::{self, Doubt, Lease};
use super::owned::{Change, Owned, State};
use super::{Claim, Findings, Key, NodeId, Renewal, Upkeep, Verdict, Write};
use crate::Time;
use crate::server::{Batch, BatchId, Edit, Gate, RestoreError, SessionId, retained};

/// The most sessions in one operation.
const OPERATION_LEN: usize = 4096;
/// After an outage, the other nodes get this long to store their sessions again, or a term if that is less.
const RECOVERY_TIME: Duration = Duration::from_secs(3);

/// What to ask of the store. Give its outcome to [`Ownership::handle_answer`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Start or extend the lease.
    Renew,
    /// Make these writes durable.
    Commit(Arc<[Write]>),
    /// Take and read each of these sessions that no other node holds.
    Claim(Vec<Key>),
    /// Note what is in use, and say what needs attention.
    Upkeep(Upkeep),
}

/// The outcome of an [`Operation`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The lease has been renewed.
    Renewed(Renewal),
    /// There is a verdict for each write.
    Committed(Vec<Verdict>),
    /// There is a claim for each key.
    Claimed(Vec<Claim>),
    /// The upkeep is done.
    Found(Findings),
    /// The operation may or may not have taken effect. An answer that does not fit its operation counts as this.
    Failed,
}

/// What the host has to do. Drain these after every input, and after [`Ownership::poll_operation`].
#[derive(Debug, PartialEq, Eq)]
pub enum OwnershipEvent {
    /// Tell the endpoint that the session's writes are durable up to this batch.
    Stored(SessionId, BatchId),
    /// Have the endpoint [abandon](crate::server::Endpoint::abandon) the session.
    Lost(SessionId),
    /// The store has lost some of the session: have the endpoint [rewrite](crate::server::Endpoint::rewrite) it.
    Rewrite(SessionId),
    /// Restore the session from these bytes, and call [`Ownership::handle_unreadable`] if that fails.
    Restore(SessionId, Vec<u8>),
    /// The answer to [`Ownership::locate`].
    Located(Option<SessionId>, Place),
    /// An operation has failed: tell each endpoint of the [outage](crate::server::Endpoint::handle_outage).
    Outage,
}

/// Where a session is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// This node may serve it, for as long as it stays in memory.
    Here {
        /// From this time on it has to be located again.
        until: Time,
    },
    /// Another node owns it.
    Elsewhere(NodeId),
    /// The store does not have it.
    Absent,
    /// The store does not have it, but has just come back. Another node may be about to store it again.
    AbsentForNow,
    /// The store has it, but it cannot be restored.
    Unreadable(RestoreError),
    /// The store is down.
    Unreachable,
    /// It is not here, and this node is shutting down.
    NotClaimed,
}

#[derive(Debug)]
enum Running {
    Renew { asked: Time },
    Commit(Arc<[Write]>),
    Claim(Vec<Key>),
    Upkeep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    /// Until that time, other nodes may still be recovering from an outage.
    Up {
        recovered_at: Time,
    },
    Down,
}

/// One node's sessions and lease.
///
/// The host goes round a loop. It calls [`Self::locate`] for the requests that wait, and *then*
/// [`Self::record`] for each endpoint's batch, which so holds the release of any session that a request found
/// missing. It runs [`Self::poll_operation`] and gives back the answer, or waits for [`Self::deadline`].
#[derive(Debug)]
pub struct Ownership {
    gate: Arc<Gate>,
    lease: Lease,
    health: Health,
    is_draining: bool,
    running: Option<Running>,
    /// Commits and claims take turns, so that neither starves the other.
    is_claims_turn: bool,
    is_upkeep_due: bool,

    owned: BTreeMap<Key, Owned>,
    /// The owned sessions that have changes queued, each once, in the order in which they get their turn.
    to_write: VecDeque<Key>,
    /// The owned sessions that are not served until the store has taken a write for them.
    in_doubt: BTreeMap<Key, Doubt>,
    /// The owned sessions that are [`State::Fenced`] or [`State::Reclaiming`].
    fenced: BTreeSet<Key>,

    lookups: BTreeMap<Key, SessionId>,
    is_lease_awaited: bool,
    in_use: Vec<SessionId>,
    stale: BTreeSet<Key>,
    events: VecDeque<OwnershipEvent>,
}

impl Ownership {
    /// A node that has no lease and no session yet. `gate` is that of its endpoints.
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            lease: Lease::new(),
            health: Health::Up {
                recovered_at: Time::EPOCH,
            },
            is_draining: false,
            running: None,
            is_claims_turn: false,
            is_upkeep_due: false,
            owned: BTreeMap::new(),
            to_write: VecDeque::new(),
            in_doubt: BTreeMap::new(),
            fenced: BTreeSet::new(),
            lookups: BTreeMap::new(),
            is_lease_awaited: false,
            in_use: Vec::new(),
            stale: BTreeSet::new(),
            events: VecDeque::new(),
        }
    }

    /// Before this time, any session in memory may be served without [`Self::locate`], and new ones opened.
    pub fn owned_until(&self) -> Time {
        if self.in_doubt.is_empty() {
            self.lease.until()
        } else {
            Time::EPOCH
        }
    }

    /// The length of the lease, or 30 s if it is longer.
    pub fn term(&self) -> Duration {
        self.lease.term()
    }

    /// Whether the store has failed, and has not taken a write since.
    pub fn is_down(&self) -> bool {
        self.health == Health::Down
    }

    /// Whether the store has every session back.
    pub fn owns_nothing(&self) -> bool {
        self.owned.is_empty()
    }

    /// Whether the next upkeep is due, and the sessions last given to [`Self::set_in_use`] have all had their turn.
    pub fn needs_in_use(&self) -> bool {
        self.is_upkeep_due && self.in_use.is_empty()
    }

    /// When [`Self::poll_operation`] has something to give, if no input comes first.
    pub fn deadline(&self) -> Time {
        self.lease.renew_at()
    }

    /// Finds out where a session is, and claims it if it is free. With `None`, it only waits for the lease,
    /// as a request does that opens a session.
    pub fn locate(&mut self, session: Option<SessionId>) {
        match session {
            Some(session) => _ = self.lookups.insert(session.into(), session),
            None => self.is_lease_awaited = true,
        }
    }

    /// Queues an endpoint's writes.
    pub fn record(&mut self, batch: Batch) {
        for write in batch.writes {
            let key = Key::from(write.session);
            let change = Change {
                edit: write.edit,
                keep_for: Some(write.keep_for),
                release: write.release,
                batch: Some(batch.id),
            };
            self.owned
                .entry(key)
                .or_insert_with(|| Owned::new(None, 0, 0));
            if self.change(key, |owned| owned.record(write.session, change)) == Some(false) {
                self.lose(key);
            }
        }
    }

    /// Names the sessions that clients are using, for the next upkeeps.
    pub fn set_in_use(&mut self, sessions: Vec<SessionId>) {
        self.in_use = sessions;
    }

    /// From now on it claims no session.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.stale.clear();
    }

    /// Gives back a session that could not be restored. A later release, or a node with room, may manage it.
    pub fn handle_unreadable(&mut self, session: SessionId, error: RestoreError) {
        let key = Key::from(session);
        self.change(key, |owned| owned.push(Change::RELEASE));
        self.answer_lookup(key, Place::Unreadable(error));
    }

    /// Takes the outcome of the operation that is running.
    pub fn handle_answer(&mut self, now: Time, answer: Answer) {
        let Some(running) = self.running.take() else {
            return;
        };
        match (running, answer) {
            (Running::Renew { asked }, Answer::Renewed(renewal)) => {
                self.handle_renewal(now, asked, renewal);
            }
            (Running::Commit(mut writes), Answer::Committed(verdicts))
                if verdicts.len() == writes.len() =>
            {
                for (write, verdict) in Arc::make_mut(&mut writes).iter_mut().zip(verdicts) {
                    self.handle_verdict(write, verdict);
                }
                self.recover(now);
            }
            (Running::Claim(keys), Answer::Claimed(claims)) if claims.len() == keys.len() => {
                for (key, claim) in keys.into_iter().zip(claims) {
                    self.handle_claim(now, key, claim);
                }
            }
            (Running::Upkeep, Answer::Found(findings)) => self.handle_findings(findings),
            (running, _) => self.handle_failure(now, running),
        }
    }

    /// The next thing for the host to act on.
    pub fn poll_event(&mut self) -> Option<OwnershipEvent> {
        self.events.pop_front()
    }

    /// What to ask of the store now. It is `None` while an operation is running.
    pub fn poll_operation(&mut self, now: Time) -> Option<Operation> {
        if self.running.is_some() {
            return None;
        }
        self.answer_lookups(now);
        // However slow the store is, other work gets a turn between two renewals.
        let has_lease = now < self.lease.until();
        if now >= self.lease.renew_at() && !(has_lease && self.is_upkeep_due) {
            self.running = Some(Running::Renew { asked: now });
            return Some(Operation::Renew);
        }
        if !has_lease {
            return None;
        }
        if mem::take(&mut self.is_upkeep_due) && now < self.lease.renew_at() && !self.is_down() {
            return Some(self.start_upkeep());
        }
        if self.is_claims_turn {
            self.start_claim().or_else(|| self.start_commit())
        } else {
            self.start_commit().or_else(|| self.start_claim())
        }
    }

    fn start_upkeep(&mut self) -> Operation {
        let rest = self.in_use.len().saturating_sub(OPERATION_LEN);
        let replay_time = self.gate.config().limits.replay_time;
        // A session may have been in use for a while after the last upkeep that said so.
        let margin = 2 * lease::interval(self.term());
        self.running = Some(Running::Upkeep);
        Operation::Upkeep(Upkeep {
            in_use: self.in_use.drain(rest..).map(Key::from).collect(),
            keep_events_for: replay_time.saturating_add(margin),
        })
    }

    fn start_commit(&mut self) -> Option<Operation> {
        let len = self.to_write.len().min(OPERATION_LEN);
        if len == 0 {
            return None;
        }
        let writes: Arc<[Write]> = self
            .to_write
            .drain(..len)
            .filter_map(|key| self.owned.get_mut(&key)?.offer(key))
            .collect();
        self.is_claims_turn = true;
        self.running = Some(Running::Commit(writes.clone()));
        Some(Operation::Commit(writes))
    }

    fn start_claim(&mut self) -> Option<Operation> {
        self.stale.retain(|key| !self.owned.contains_key(key));
        let reclaiming = self
            .fenced
            .iter()
            .filter(|key| self.owned[key].state() == State::Reclaiming);
        let wanted = self.lookups.keys().chain(&self.stale);
        let missing = wanted.filter(|key| !self.owned.contains_key(key));
        let keys: BTreeSet<Key> = reclaiming
            .chain(missing)
            .take(OPERATION_LEN)
            .copied()
            .collect();
        if keys.is_empty() {
            return None;
        }
        let keys = Vec::from_iter(keys);
        self.is_claims_turn = false;
        self.running = Some(Running::Claim(keys.clone()));
        Some(Operation::Claim(keys))
    }

    /// Answers the lookups that need nothing more from the store.
    fn answer_lookups(&mut self, now: Time) {
        let is_down = self.is_down();
        let until = self.lease.until();
        let with_lease = if is_down {
            Some(Place::Unreachable)
        } else if now < until {
            Some(Place::Here { until })
        } else {
            None
        };
        if let Some(place) = with_lease
            && mem::take(&mut self.is_lease_awaited)
        {
            self.events.push_back(OwnershipEvent::Located(None, place));
        }
        self.lookups.retain(|key, session| {
            let place = match self.owned.get(key) {
                _ if is_down => Some(Place::Unreachable),
                Some(owned) if !owned.is_released() && self.in_doubt.contains_key(key) => None,
                Some(owned) if !owned.is_released() => with_lease,
                _ if self.is_draining => Some(Place::NotClaimed),
                _ => None,
            };
            if let Some(place) = place {
                let located = OwnershipEvent::Located(Some(*session), place);
                self.events.push_back(located);
            }
            place.is_none()
        });
    }

    fn answer_lookup(&mut self, key: Key, place: Place) {
        if let Some(session) = self.lookups.remove(&key) {
            let located = OwnershipEvent::Located(Some(session), place);
            self.events.push_back(located);
        }
    }

    fn handle_renewal(&mut self, now: Time, asked: Time, renewal: Renewal) {
        if let Some(doubt) = self.lease.handle_renewal(now, asked, renewal) {
            // They may have been used since the store named them.
            self.stale.clear();
            for key in Vec::from_iter(self.owned.keys().copied()) {
                let known = self.in_doubt.entry(key).or_insert(doubt);
                *known = doubt.max(*known);
                if doubt == Doubt::MayBeTaken && self.owned[&key].may_have_created() {
                    // Another node may have taken and deleted it, and a retry would bring it back.
                    self.lose(key);
                } else {
                    self.change(key, Owned::confirm);
                }
            }
            self.to_write.retain(|key| self.owned.contains_key(key));
        }
        // This renewal came after the store fenced them, so it would have told of a node that took them.
        for key in self.fenced.clone() {
            if self.may_be_taken(key) {
                self.lose(key);
            } else {
                self.change(key, Owned::start_reclaiming);
            }
        }
        self.is_upkeep_due = true;
        if self.to_write.is_empty() {
            self.recover(now);
        }
    }

    fn handle_verdict(&mut self, write: &mut Write, verdict: Verdict) {
        let key = write.key;
        let may_be_taken = self.may_be_taken(key);
        let Some(owned) = self.owned.get_mut(&key) else {
            return;
        };
        match verdict {
            Verdict::Stored => {
                if owned.offer_confirms() || write.release {
                    self.in_doubt.remove(&key);
                }
                if let (Some(batch), Some(session)) = (owned.handle_stored(), owned.session()) {
                    let stored = OwnershipEvent::Stored(session, batch);
                    self.events.push_back(stored);
                }
                if owned.has_changes() {
                    self.to_write.push_back(key);
                } else if write.release {
                    self.owned.remove(&key);
                }
            }
            Verdict::Partial => {
                owned.put_back(write);
                self.to_write.push_back(key);
            }
            Verdict::Fenced if owned.can_store_again() && !may_be_taken => {
                owned.handle_fenced();
                self.fenced.insert(key);
                self.in_doubt.insert(key, Doubt::StoreFailed);
                self.lease.renew_now();
            }
            Verdict::Fenced => self.lose(key),
        }
    }

    fn handle_claim(&mut self, now: Time, key: Key, claim: Claim) {
        if claim == Claim::Partial {
            return;
        }
        let is_stale = self.stale.remove(&key);
        if self.fenced.contains(&key) {
            return self.handle_reclaim(now, key, &claim);
        }
        if self.owned.contains_key(&key) {
            // A request has adopted the ID in the meantime, and the session's first write decides.
            return;
        }
        match claim {
            Claim::Granted {
                token,
                sequence,
                bytes,
            } => {
                let session = self.lookups.get(&key).copied();
                self.owned.insert(key, Owned::new(session, token, sequence));
                match session {
                    Some(session) => self
                        .events
                        .push_back(OwnershipEvent::Restore(session, bytes)),
                    None if is_stale => self.remove_events(now, key, &bytes),
                    None => _ = self.change(key, |owned| owned.push(Change::RELEASE)),
                }
            }
            Claim::HeldBy(node) => self.answer_lookup(key, Place::Elsewhere(node)),
            Claim::Absent | Claim::Partial => {
                let place = match self.health {
                    Health::Up { recovered_at } if now >= recovered_at => Place::Absent,
                    Health::Up { .. } | Health::Down => Place::AbsentForNow,
                };
                self.answer_lookup(key, place);
            }
        }
    }

    fn handle_reclaim(&mut self, now: Time, key: Key, claim: &Claim) {
        let (token, sequence) = match *claim {
            Claim::Granted {
                token, sequence, ..
            } => (token, sequence),
            Claim::Absent => (0, 0),
            Claim::HeldBy(_) | Claim::Partial => return self.lose(key),
        };
        // Without the lease, what the claim found may be another node's work.
        if now >= self.lease.until() {
            return self.lose(key);
        }
        self.fenced.remove(&key);
        if let Some(owned) = self.owned.get_mut(&key) {
            owned.handle_reclaimed(token, sequence);
            self.events
                .extend(owned.session().map(OwnershipEvent::Rewrite));
        }
    }

    /// Gives a stale session back without its events.
    fn remove_events(&mut self, now: Time, key: Key, bytes: &[u8]) {
        let snapshot = retained::without_events(&self.gate, now, bytes);
        let change = Change {
            edit: snapshot.map_or(Edit::Keep, Edit::Replace),
            ..Change::RELEASE
        };
        self.change(key, |owned| owned.push(change));
    }

    fn handle_findings(&mut self, findings: Findings) {
        for key in findings.missing {
            self.change(key, Owned::confirm);
        }
        if !self.is_draining {
            self.stale.extend(findings.stale);
        }
    }

    fn handle_failure(&mut self, now: Time, running: Running) {
        if let Running::Commit(mut writes) = running {
            for write in Arc::make_mut(&mut writes) {
                self.handle_verdict(write, Verdict::Partial);
            }
        }
        self.lease.handle_failure(now);
        self.health = Health::Down;
        self.events.push_back(OwnershipEvent::Outage);
        self.answer_lookups(now);
    }

    fn recover(&mut self, now: Time) {
        if self.is_down() {
            // A lease that never ends belongs to a store with one node.
            let wait = match self.lease.until() {
                Time::NEVER => Duration::ZERO,
                _ => RECOVERY_TIME.min(self.term()),
            };
            self.health = Health::Up {
                recovered_at: now + wait,
            };
        }
    }

    fn may_be_taken(&self, key: Key) -> bool {
        self.in_doubt.get(&key) == Some(&Doubt::MayBeTaken)
    }

    /// Changes an owned session, and gives it a turn to write if it needs one now.
    fn change<T>(&mut self, key: Key, change: impl FnOnce(&mut Owned) -> T) -> Option<T> {
        let owned = self.owned.get_mut(&key)?;
        let had_changes = owned.has_changes();
        let outcome = change(owned);
        if owned.has_changes() && !had_changes {
            self.to_write.push_back(key);
        }
        Some(outcome)
    }

    /// Forgets a session. It must have no turn in `to_write`, or the caller removes that.
    fn lose(&mut self, key: Key) {
        self.in_doubt.remove(&key);
        self.fenced.remove(&key);
        let session = self.owned.remove(&key).and_then(|owned| owned.session());
        self.events.extend(session.map(OwnershipEvent::Lost));
    }
}
