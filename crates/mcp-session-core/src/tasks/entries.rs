//! The tasks in memory, in the order in which they expire and in the order in which they make room.
//!
//! When tasks use more than their limit, the holder who uses the most pays, with what it will miss least.

use std::collections::{BTreeMap, BTreeSet};

use super::task::Task;
use super::{CallKey, TaskId};
use crate::server::{Charge, Holder, SharedLimit, Shares};
use crate::{Json, Time};

/// These shares are a table of their own, with one limit. Any name would do for it.
const LIMIT: SharedLimit = SharedLimit::Buffered;

pub(super) struct Entry {
    task: Task,
    /// Its call, for as long as the host runs that.
    call: Option<CallKey>,
    /// The answers to a whole round, until the host takes them.
    answers: Option<String>,
    /// Whether its outcome is in a store, or has been given to its client.
    has_other_copy: bool,
}

/// What it costs to take memory from a task, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Loss {
    /// The task goes, and its outcome is known elsewhere.
    Copy,
    /// The task stays, and its client misses notifications.
    Backlog,
    /// The task goes with an outcome that nobody has fetched.
    Outcome,
    /// The task goes, and its call is cancelled.
    Work,
}

impl Entry {
    /// For the new task of a running call.
    pub(super) fn new(task: Task, call: CallKey) -> Self {
        Self {
            task,
            call: Some(call),
            answers: None,
            has_other_copy: false,
        }
    }

    /// For a task that was read from a store.
    pub(super) fn stored(task: Task) -> Self {
        Self {
            has_other_copy: task.has_outcome(),
            task,
            call: None,
            answers: None,
        }
    }

    pub(super) fn task(&self) -> &Task {
        &self.task
    }

    pub(super) fn task_mut(&mut self) -> &mut Task {
        &mut self.task
    }

    pub(super) fn call(&self) -> Option<CallKey> {
        self.call
    }

    pub(super) fn has_other_copy(&self) -> bool {
        self.has_other_copy
    }

    /// The host no longer runs its call.
    pub(super) fn forget_call(&mut self) {
        self.call = None;
    }

    /// Takes some of the client's answers, and keeps the whole round once it is complete.
    pub(super) fn answer(&mut self, now: Time, responses: Json<'_>) {
        if let Some(answers) = self.task.answer(now, responses) {
            self.answers = Some(answers);
        }
    }

    pub(super) fn take_answers(&mut self) -> Option<String> {
        self.answers.take()
    }

    /// Its client has fetched it, and has `seen` the notifications up to that revision.
    pub(super) fn note_fetched(&mut self, seen: u64) {
        self.task.drop_backlog_through(seen);
        self.has_other_copy |= self.task.has_ended();
    }

    /// Its outcome is as safe as it will ever be, so clients may see it.
    pub(super) fn confirm(&mut self, is_stored: bool) {
        self.task.confirm();
        self.has_other_copy = is_stored;
    }

    fn loss(&self) -> Loss {
        if self.has_other_copy {
            Loss::Copy
        } else if self.task.has_backlog() {
            Loss::Backlog
        } else if self.task.has_outcome() {
            Loss::Outcome
        } else {
            Loss::Work
        }
    }

    /// Of one holder's tasks, the lowest makes room first.
    fn rank(&self, id: TaskId) -> Rank {
        (self.loss(), self.task.expires(), id)
    }
}

type Rank = (Loss, Time, TaskId);

struct Counted {
    entry: Entry,
    holder: Holder,
    charge: Charge,
}

#[derive(Default)]
pub(super) struct Entries {
    by_id: BTreeMap<TaskId, Counted>,
    by_expiry: BTreeSet<(Time, TaskId)>,
    by_holder: BTreeMap<Holder, BTreeSet<Rank>>,
    shares: Shares<()>,
}

impl Entries {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.shares.total(LIMIT)
    }

    pub(super) fn get(&self, id: TaskId) -> Option<&Entry> {
        Some(&self.by_id.get(&id)?.entry)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (TaskId, &Entry)> {
        self.by_id.iter().map(|(id, counted)| (*id, &counted.entry))
    }

    pub(super) fn next_to_expire(&self) -> Option<(Time, TaskId)> {
        self.by_expiry.first().copied()
    }

    /// The task that has to make room next, and what that costs.
    pub(super) fn next_to_pay(&mut self) -> Option<(Loss, TaskId)> {
        let heaviest = self.shares.heaviest_holder(LIMIT)?;
        let &(loss, _, id) = self.by_holder.get(&heaviest)?.first()?;
        Some((loss, id))
    }

    pub(super) fn insert(&mut self, id: TaskId, holder: Holder, entry: Entry) {
        self.remove(id);
        let charge = self.shares.open(holder.clone(), (), LIMIT);
        let counted = Counted {
            entry,
            holder,
            charge,
        };
        self.by_id.insert(id, counted);
        self.add_to_indexes(id);
    }

    /// The only way to change an entry, so that the indexes stay true.
    pub(super) fn change<T>(
        &mut self,
        id: TaskId,
        edit: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        self.remove_from_indexes(id);
        let outcome = edit(&mut self.by_id.get_mut(&id)?.entry);
        self.add_to_indexes(id);
        Some(outcome)
    }

    pub(super) fn remove(&mut self, id: TaskId) -> Option<Entry> {
        self.remove_from_indexes(id);
        let counted = self.by_id.remove(&id)?;
        self.shares.release(counted.charge);
        if self.by_holder[&counted.holder].is_empty() {
            self.by_holder.remove(&counted.holder);
        }
        Some(counted.entry)
    }

    fn add_to_indexes(&mut self, id: TaskId) {
        let Some(counted) = self.by_id.get_mut(&id) else {
            return;
        };
        let entry = &counted.entry;
        let bytes = entry.task.bytes() + entry.answers.as_ref().map_or(0, String::len);
        self.shares.set(&mut counted.charge, bytes);
        self.by_expiry.insert((entry.task.expires(), id));
        let ranks = self.by_holder.entry(counted.holder.clone()).or_default();
        ranks.insert(entry.rank(id));
    }

    fn remove_from_indexes(&mut self, id: TaskId) {
        let Some(Counted { entry, holder, .. }) = self.by_id.get(&id) else {
            return;
        };
        self.by_expiry.remove(&(entry.task.expires(), id));
        if let Some(ranks) = self.by_holder.get_mut(holder) {
            ranks.remove(&entry.rank(id));
        }
    }
}
