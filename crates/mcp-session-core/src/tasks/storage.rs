//! Tasks in a store.
//!
//! A store keeps a task as it keeps a session: bytes under a key, with one owner, whose writes alone count. The
//! node that runs a task owns it, and releases it with its outcome. So a node that can claim a task with no
//! outcome knows that the task's node has died, and that no outcome can come from there any more.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::TaskId;
use crate::cluster::{Answer, Claim, NodeId, Operation, Verdict, Write};
use crate::server::Edit;

/// An operation covers no more than this, so that it holds up no session for long.
const BATCH_TASKS: usize = 256;
const BATCH_BYTES: usize = 1 << 20;
/// The most tasks that wait to be claimed, which anyone can ask for by making up IDs.
const MAX_WANTED: usize = 16 * 1024;

/// What an operation has found out about one task.
pub(super) enum Finding {
    /// The task is stored. `is_released` if that was the last write.
    Stored {
        is_released: bool,
    },
    /// This node owns it now, and has to [save](Storage::save) or [release](Storage::release) it.
    Claimed(Vec<u8>),
    HeldBy(NodeId),
    Absent,
}

/// A write that has no token or sequence yet.
struct Change {
    edit: Edit,
    keep_for: Option<Duration>,
    release: bool,
}

/// This node's right to write one task.
#[derive(Clone, Copy, Default)]
struct Tenure {
    token: u64,
    sequence: u64,
}

#[derive(Default)]
pub(super) struct Storage {
    owned: BTreeMap<TaskId, Tenure>,
    /// Only the newest change of a task matters, since each has the whole task.
    changes: BTreeMap<TaskId, Change>,
    /// The tasks to claim. Each stays here until its claim is answered.
    wanted: BTreeSet<TaskId>,
    /// The operation that has no answer yet, and the tasks that it is about.
    running: Option<(Operation, Vec<TaskId>)>,
    /// Claims and commits take turns, so that neither starves.
    claimed_last: bool,
}

impl Storage {
    /// Writes a task. With an outcome, it has no owner afterwards.
    pub(super) fn save(
        &mut self,
        id: TaskId,
        bytes: Vec<u8>,
        keep_for: Duration,
        has_outcome: bool,
    ) {
        // This node has lost the right to write it, and saves it again once the claim is answered.
        if self.wanted.contains(&id) {
            return;
        }
        self.owned.entry(id).or_default();
        let change = Change {
            edit: Edit::Replace(bytes),
            keep_for: Some(keep_for),
            release: has_outcome,
        };
        self.changes.insert(id, change);
    }

    /// Gives back a task that was claimed only to be read.
    pub(super) fn release(&mut self, id: TaskId) {
        let change = Change {
            edit: Edit::Keep,
            keep_for: None,
            release: true,
        };
        self.changes.insert(id, change);
    }

    /// Stops writing a task that has no outcome. What is stored of it expires by itself.
    pub(super) fn forget(&mut self, id: TaskId) {
        self.owned.remove(&id);
        self.changes.remove(&id);
    }

    /// Returns `false` if too many claims are waiting.
    pub(super) fn claim(&mut self, id: TaskId) -> bool {
        let has_room = self.wanted.len() < MAX_WANTED;
        if has_room {
            self.wanted.insert(id);
        }
        has_room
    }

    pub(super) fn has_work(&self) -> bool {
        self.running.is_some() || !self.changes.is_empty() || !self.wanted.is_empty()
    }

    /// After a failure this is the same operation again, which a store takes for a retry.
    pub(super) fn poll_operation(&mut self) -> Option<Operation> {
        if self.running.is_none() && self.has_work() {
            let may_claim = self.changes.is_empty() || !self.claimed_last;
            self.claimed_last = may_claim && !self.wanted.is_empty();
            self.running = Some(if self.claimed_last {
                self.next_claim()
            } else {
                self.next_commit()
            });
        }
        let (operation, _) = self.running.as_ref()?;
        Some(operation.clone())
    }

    fn next_claim(&self) -> (Operation, Vec<TaskId>) {
        let ids: Vec<_> = self.wanted.iter().copied().take(BATCH_TASKS).collect();
        (
            Operation::Claim(ids.iter().map(|id| id.key()).collect()),
            ids,
        )
    }

    fn next_commit(&mut self) -> (Operation, Vec<TaskId>) {
        let mut ids = Vec::new();
        let mut writes = Vec::new();
        let mut bytes = 0;
        while ids.len() < BATCH_TASKS
            && bytes < BATCH_BYTES
            && let Some((id, change)) = self.changes.pop_first()
        {
            if let Edit::Replace(task) = &change.edit {
                bytes += task.len();
            }
            let tenure = self.owned.get(&id).copied().unwrap_or_default();
            ids.push(id);
            writes.push(Write {
                key: id.key(),
                token: tenure.token,
                sequence: tenure.sequence + 1,
                edit: change.edit,
                keep_for: change.keep_for,
                release: change.release,
            });
        }
        (Operation::Commit(writes.into()), ids)
    }

    pub(super) fn handle_answer(&mut self, answer: Answer) -> Vec<(TaskId, Finding)> {
        let mut findings = Vec::new();
        match (self.running.take(), answer) {
            (Some((Operation::Commit(writes), ids)), Answer::Committed(verdicts))
                if verdicts.len() == ids.len() =>
            {
                let mut put_off = Vec::new();
                for ((id, write), verdict) in ids.into_iter().zip(&*writes).zip(verdicts) {
                    match verdict {
                        Verdict::Stored => findings.push((id, self.handle_stored(id, write))),
                        Verdict::Fenced => self.handle_fenced(id, write),
                        Verdict::Partial => put_off.push((write.clone(), id)),
                    }
                }
                if !put_off.is_empty() {
                    let (writes, ids): (Vec<_>, _) = put_off.into_iter().unzip();
                    self.running = Some((Operation::Commit(writes.into()), ids));
                }
            }
            (Some((Operation::Claim(_), ids)), Answer::Claimed(claims))
                if claims.len() == ids.len() =>
            {
                for (id, claim) in ids.into_iter().zip(claims) {
                    if let Some(finding) = self.handle_claim(id, claim) {
                        findings.push((id, finding));
                    }
                }
            }
            (failed, _) => self.running = failed,
        }
        findings
    }

    fn handle_stored(&mut self, id: TaskId, write: &Write) -> Finding {
        if write.release {
            self.forget(id);
        } else if let Some(tenure) = self.owned.get_mut(&id) {
            tenure.sequence = write.sequence;
        }
        Finding::Stored {
            is_released: write.release,
        }
    }

    /// Either another node has taken the task for dead, or the store has lost it. A claim tells which.
    fn handle_fenced(&mut self, id: TaskId, write: &Write) {
        self.forget(id);
        if write.edit != Edit::Keep {
            self.wanted.insert(id);
        }
    }

    fn handle_claim(&mut self, id: TaskId, claim: Claim) -> Option<Finding> {
        let mut granted = None;
        let finding = match claim {
            Claim::Partial => return None,
            Claim::Absent => Finding::Absent,
            Claim::HeldBy(node) => Finding::HeldBy(node),
            Claim::Granted {
                token,
                sequence,
                bytes,
            } => {
                granted = Some(Tenure { token, sequence });
                Finding::Claimed(bytes)
            }
        };
        self.wanted.remove(&id);
        self.forget(id);
        if let Some(tenure) = granted {
            self.owned.insert(id, tenure);
        }
        Some(finding)
    }
}
