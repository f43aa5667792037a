//! A store that keeps the contract of the driver's `Store`, and whose answers may be lost.

use std::collections::{BTreeMap, BTreeSet};

use mcp_session_core::cluster::{Answer, Claim, Key, NodeId, Operation, Verdict, Write};
use mcp_session_core::server::Edit;

use super::Context;

#[derive(Default)]
pub(super) struct Store {
    tasks: BTreeMap<Key, Stored>,
    leases: BTreeSet<NodeId>,
}

struct Stored {
    owner: NodeId,
    is_released: bool,
    token: u64,
    sequence: u64,
    bytes: Vec<u8>,
}

impl Store {
    pub(super) fn renew_lease(&mut self, node: NodeId) {
        self.leases.insert(node);
    }

    pub(super) fn end_lease(&mut self, node: NodeId) {
        self.leases.remove(&node);
    }

    pub(super) fn run(
        &mut self,
        cx: &mut Context<'_>,
        node: NodeId,
        operation: Operation,
    ) -> Answer {
        if cx.fault_one_in(10, "lost operations") {
            return Answer::Failed;
        }
        let answer = match operation {
            Operation::Commit(writes) => {
                let verdicts = writes.iter().map(|write| self.write(cx, node, write));
                Answer::Committed(verdicts.collect())
            }
            Operation::Claim(keys) => {
                Answer::Claimed(keys.into_iter().map(|key| self.claim(node, key)).collect())
            }
            other => panic!("tasks have no use for {other:?}"),
        };
        if cx.fault_one_in(10, "lost answers") {
            return Answer::Failed;
        }
        answer
    }

    fn claim(&mut self, node: NodeId, key: Key) -> Claim {
        let Some(task) = self.tasks.get_mut(&key) else {
            return Claim::Absent;
        };
        if task.is_released || task.owner != node {
            if !task.is_released && self.leases.contains(&task.owner) {
                return Claim::HeldBy(task.owner);
            }
            task.token += 1;
            task.owner = node;
            task.is_released = false;
        }
        Claim::Granted {
            token: task.token,
            sequence: task.sequence,
            bytes: task.bytes.clone(),
        }
    }

    fn write(&mut self, cx: &mut Context<'_>, node: NodeId, write: &Write) -> Verdict {
        if cx.fault_one_in(10, "writes put off") {
            return Verdict::Partial;
        }
        let (last, old_bytes) = match self.tasks.get(&write.key) {
            None if write.token == 0 => (0, Vec::new()),
            Some(task) if task.owner == node && task.token == write.token => {
                (task.sequence, task.bytes.clone())
            }
            _ => {
                cx.note("fenced writes");
                return Verdict::Fenced;
            }
        };
        if write.sequence <= last {
            return Verdict::Stored;
        }
        assert_eq!(write.sequence, last + 1, "a write was skipped");
        let task = Stored {
            owner: node,
            is_released: write.release,
            token: write.token,
            sequence: write.sequence,
            bytes: match &write.edit {
                Edit::Replace(bytes) => bytes.clone(),
                _ => old_bytes,
            },
        };
        self.tasks.insert(write.key, task);
        Verdict::Stored
    }
}
