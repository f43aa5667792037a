//! A store for several nodes, which keeps the contract of the driver's `Store`.

use std::collections::{BTreeMap, BTreeSet};

use mcp_session_core::Time;
use mcp_session_core::cluster::{
    Answer, Claim, Findings, Key, NodeId, Operation, Renewal, Verdict, Write,
};
use mcp_session_core::server::Edit;

use super::{Context, TERM};

/// A store operation in progress. Other nodes act between its steps.
pub(super) enum Job {
    Asked(Operation),
    /// A claim has found these sessions held by other nodes.
    Read(Vec<Claiming>),
    /// The claim has revoked the leases that had lapsed.
    Revoked(Vec<Claiming>),
    Answered(Answer),
}

pub(super) struct Claiming {
    key: Key,
    claim: Claim,
    /// The session's stamp when it was read, if it may yet be taken over.
    stamp: Option<u64>,
}

#[derive(Default)]
pub(super) struct Store {
    sessions: BTreeMap<Key, Session>,
    leases: BTreeMap<NodeId, Lease>,
    evicted: BTreeSet<Key>,
    stamps: u64,
}

struct Session {
    owner: NodeId,
    is_released: bool,
    token: u64,
    sequence: u64,
    bytes: Vec<u8>,
    /// A version number that changes with every claim and write.
    stamp: u64,
}

#[derive(Default)]
struct Lease {
    ends: Time,
    revocations: u64,
    /// The number of revocations at the last renewal.
    at_renewal: u64,
    /// The number of revocations at the last renewal whose answer reached the node.
    told: u64,
}

impl Store {
    pub(super) fn was_evicted(&self, key: Key) -> bool {
        self.evicted.contains(&key)
    }

    /// Panics unless `node` owns the session, or the store has lost it.
    pub(super) fn assert_owner(&self, key: Key, node: NodeId) {
        match self.sessions.get(&key) {
            Some(session) => assert!(
                session.owner == node && !session.is_released,
                "{node:?} serves a session of {:?}",
                session.owner
            ),
            None => assert!(self.was_evicted(key), "{node:?} serves a deleted session"),
        }
    }

    pub(super) fn evict(&mut self, cx: &mut Context<'_>) {
        if let Some(&key) = self.sessions.keys().nth(cx.below(4) as usize) {
            self.sessions.remove(&key);
            self.evicted.insert(key);
        }
    }

    /// Takes the next step of a job.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>, node: NodeId, job: &mut Job) {
        *job = match std::mem::replace(job, Job::Answered(Answer::Failed)) {
            Job::Asked(Operation::Renew) => Job::Answered(self.renew(cx, node)),
            Job::Asked(Operation::Commit(writes)) => {
                let verdicts = writes.iter().map(|write| self.write(cx, node, write));
                Job::Answered(Answer::Committed(verdicts.collect()))
            }
            Job::Asked(Operation::Upkeep(upkeep)) => {
                let mut findings = Findings::default();
                findings.missing = upkeep.in_use;
                findings
                    .missing
                    .retain(|key| !self.sessions.contains_key(key));
                Job::Answered(Answer::Found(findings))
            }
            Job::Asked(Operation::Claim(keys)) => {
                let read = keys.into_iter().map(|key| self.claim(cx, node, key, None));
                Job::Read(read.collect())
            }
            Job::Read(mut claims) => {
                for claiming in &mut claims {
                    if !matches!(claiming.claim, Claim::HeldBy(owner) if self.revoke(cx, owner)) {
                        claiming.stamp = None;
                    }
                }
                Job::Revoked(claims)
            }
            Job::Revoked(claims) => {
                let finish = |Claiming { key, claim, stamp }| match stamp {
                    Some(_) => self.claim(cx, node, key, stamp).claim,
                    None => claim,
                };
                Job::Answered(Answer::Claimed(claims.into_iter().map(finish).collect()))
            }
            answered @ Job::Answered(_) => answered,
        };
    }

    /// Records that the node has received the answer to its last renewal.
    pub(super) fn acknowledge(&mut self, node: NodeId) {
        let lease = self.leases.entry(node).or_default();
        lease.told = lease.at_renewal;
    }

    fn renew(&mut self, cx: &Context<'_>, node: NodeId) -> Answer {
        let lease = self.leases.entry(node).or_default();
        lease.ends = cx.now + TERM;
        lease.at_renewal = lease.revocations;
        Answer::Renewed(Renewal {
            term: TERM,
            lapsed: lease.revocations > lease.told,
        })
    }

    fn revoke(&mut self, cx: &Context<'_>, node: NodeId) -> bool {
        let lease = self.leases.entry(node).or_default();
        let has_lapsed = cx.now >= lease.ends;
        if has_lapsed {
            lease.revocations += 1;
        }
        has_lapsed
    }

    /// Claims a session. A claim that has the session's current stamp takes it from its owner.
    fn claim(
        &mut self,
        cx: &mut Context<'_>,
        node: NodeId,
        key: Key,
        stamp: Option<u64>,
    ) -> Claiming {
        let without_stamp = |claim| Claiming {
            key,
            claim,
            stamp: None,
        };
        let Some(session) = self.sessions.get_mut(&key) else {
            return without_stamp(Claim::Absent);
        };
        if !session.is_released && session.owner != node {
            if stamp != Some(session.stamp) {
                return Claiming {
                    key,
                    claim: Claim::HeldBy(session.owner),
                    stamp: Some(session.stamp),
                };
            }
            cx.note("take-overs");
        }
        if session.is_released || session.owner != node {
            session.token += 1;
        }
        self.stamps += 1;
        session.stamp = self.stamps;
        session.owner = node;
        session.is_released = false;
        without_stamp(if cx.fault_one_in(6) {
            Claim::Partial
        } else {
            Claim::Granted {
                token: session.token,
                sequence: session.sequence,
                bytes: session.bytes.clone(),
            }
        })
    }

    fn write(&mut self, cx: &mut Context<'_>, node: NodeId, write: &Write) -> Verdict {
        if cx.fault_one_in(6) {
            return Verdict::Partial;
        }
        let mut bytes = match self.sessions.get_mut(&write.key) {
            None if write.edit == Edit::Delete => return Verdict::Stored,
            None if (write.token, write.sequence) == (0, 1) => Vec::new(),
            Some(session) if session.owner == node && session.token == write.token => {
                if write.sequence <= session.sequence {
                    return Verdict::Stored;
                }
                if session.is_released || write.sequence > session.sequence + 1 {
                    return Verdict::Fenced;
                }
                std::mem::take(&mut session.bytes)
            }
            _ => return Verdict::Fenced,
        };
        match &write.edit {
            Edit::Replace(new) => bytes.clone_from(new),
            Edit::Append(more) => bytes.extend(more),
            Edit::Keep => {}
            Edit::Delete => {
                self.sessions.remove(&write.key);
                return Verdict::Stored;
            }
        }
        self.stamps += 1;
        let session = Session {
            owner: node,
            is_released: write.release,
            token: write.token,
            sequence: write.sequence,
            bytes,
            stamp: self.stamps,
        };
        self.sessions.insert(write.key, session);
        Verdict::Stored
    }
}
