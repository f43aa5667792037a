//! A server's tasks, and the calls that may become one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::entries::{Entries, Entry, Loss};
use super::returned::Step;
use super::storage::{Finding, Storage};
use super::task::{Outcome, Task};
use super::wire::Action;
use super::{Request, Retry, Returned, Snapshot, Status, TaskId, TaskSettings};
use crate::cluster::{Answer, NodeId, Operation};
use crate::entropy::Entropy;
use crate::server::{Call, CallId, CancelReason, Gate, Holder, SendError};
use crate::{Json, RpcError, Seed, Time};

/// For how many poll intervals a drain waits for a client to fetch an outcome that no store has.
const POLLS_TO_AWAIT: u32 = 4;

/// One call among those of all a server's endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallKey {
    /// Which endpoint has it.
    pub shard: usize,
    /// Its handle there.
    pub call: CallId,
}

/// What the host has to do. Drain these after every input.
#[derive(Debug)]
pub enum Event {
    /// `tasks/get` would now find the task. [Detach](crate::server::Endpoint::detach) its call, with this
    /// snapshot as the response. If the call has been cancelled meanwhile, [withdraw](Tasks::withdraw) the task.
    Created(CallKey, Box<(Call, Snapshot)>),
    /// Nobody wants the outcome of this call any more: [cancel](crate::server::Endpoint::cancel) it.
    Unwanted(CallKey),
    /// The task has changed or gone, so whoever waits for it should look again.
    Changed(TaskId),
    /// The answer to [`Tasks::locate`].
    Located(TaskId, Place),
    /// The task was dropped to stay within [`TaskSettings::bytes`], and its client will not get its outcome.
    Evicted(TaskId),
}

/// Where a task is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// This node has it now.
    Here,
    /// Another node has it, if only to read it.
    Elsewhere(NodeId),
    /// The store does not have it.
    Absent,
    /// The store has it, in a form that this release cannot read.
    Unreadable,
}

/// What became of a [`Request`].
#[derive(Debug)]
pub enum Served {
    /// The answer to `tasks/get`.
    Task(Box<Snapshot>),
    /// The same, but the client has seen all of it, and would rather wait for [`Event::Changed`].
    Unchanged(Box<Snapshot>),
    /// The answer is an empty result.
    Done,
    /// The task is another principal's, so the answer is [`Request::not_found`].
    Refused,
    /// This node does not have the task. With a store, [locate](Tasks::locate) it.
    NotHere,
}

/// How far a call has come towards being a task.
enum Watched {
    /// It becomes one at this time.
    Waiting(Time, Call),
    /// Its task is being stored, and its client does not know of that yet.
    Creating(TaskId, Call),
    Created(TaskId),
}

/// A server's tasks.
///
/// The host has it [`watch`](Self::watch) each call that does not finish at once. When the handler returns,
/// [`task_of`](Self::task_of) says whether the outcome goes to the client or to a task.
pub struct Tasks {
    settings: TaskSettings,
    gate: Arc<Gate>,
    entropy: Entropy,
    calls: BTreeMap<CallKey, Watched>,
    waiting: BTreeSet<(Time, CallKey)>,
    entries: Entries,
    storage: Option<Storage>,
    events: VecDeque<Event>,
}

/// Getters and outputs.
impl Tasks {
    /// With `is_stored`, the host has to run [`Self::poll_operation`] on a store.
    pub fn new(settings: TaskSettings, gate: Arc<Gate>, seed: Seed, is_stored: bool) -> Self {
        Self {
            settings,
            gate,
            entropy: Entropy::new(seed),
            calls: BTreeMap::new(),
            waiting: BTreeSet::new(),
            entries: Entries::default(),
            storage: is_stored.then(Storage::default),
            events: VecDeque::new(),
        }
    }

    /// How many tasks are in memory.
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// How much of [`TaskSettings::bytes`] they use.
    pub fn bytes(&self) -> usize {
        self.entries.bytes()
    }

    /// Whether a client could still see the task as unfinished.
    pub fn is_open(&self, id: TaskId) -> bool {
        self.entries
            .get(id)
            .is_some_and(|entry| !entry.task().has_ended())
    }

    /// Whether the task of `call` is still on its way to the store.
    pub fn is_creating(&self, call: CallKey) -> bool {
        matches!(self.calls.get(&call), Some(Watched::Creating(..)))
    }

    /// Whether a task has just ended whose outcome would be lost with this process. A drain waits for that.
    pub fn awaits_client(&self, now: Time) -> bool {
        let patience = self.settings.poll_interval.saturating_mul(POLLS_TO_AWAIT);
        self.entries.iter().any(|(_, entry)| {
            entry.task().has_outcome()
                && !entry.has_other_copy()
                && now < entry.task().updated() + patience
        })
    }

    /// The next thing to do.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn deadline(&self) -> Time {
        let due = self.waiting.first().map_or(Time::NEVER, |&(due, _)| due);
        let expiry = self.entries.next_to_expire();
        expiry.map_or(due, |(expiry, _)| expiry.min(due))
    }

    /// Makes tasks of the calls that have run for long enough, and drops the tasks that have expired.
    pub fn handle_timeout(&mut self, now: Time) {
        while let Some(&(due, key)) = self.waiting.first()
            && due <= now
        {
            self.waiting.pop_first();
            if let Some(Watched::Waiting(_, call)) = self.calls.remove(&key) {
                self.create(now, key, &call);
            }
        }
        while let Some((expiry, id)) = self.entries.next_to_expire()
            && expiry <= now
        {
            self.remove(id);
        }
    }
}

/// The side of the calls.
impl Tasks {
    /// Makes a task of `call` after [`TaskSettings::after`], unless it is released first. Its client must
    /// [accept tasks](Call::accepts_tasks).
    pub fn watch(&mut self, now: Time, key: CallKey, call: &Call) {
        if self.calls.contains_key(&key) {
            return;
        }
        let due = now + self.settings.after;
        self.calls.insert(key, Watched::Waiting(due, call.clone()));
        self.waiting.insert((due, key));
    }

    /// Undoes [`Self::watch`]. Returns `false` if it is too late for that, because the call is a task.
    pub fn unwatch(&mut self, now: Time, key: CallKey) -> bool {
        if let Some(Watched::Creating(..) | Watched::Created(_)) = self.calls.get(&key) {
            return false;
        }
        self.release(now, key);
        true
    }

    /// Like [`Self::watch`], with no delay.
    pub fn create(&mut self, now: Time, key: CallKey, call: &Call) -> TaskId {
        self.release(now, key);
        let id = TaskId::new(self.entropy.draw());
        let task = Task::new(now, call.principal(), self.settings.ttl);
        let holder = call.holder(&self.gate);
        self.entries.insert(id, holder, Entry::new(task, key));
        self.calls.insert(key, Watched::Creating(id, call.clone()));
        self.save(now, id);
        self.make_room();
        id
    }

    /// Takes a notification that a detached call has sent.
    pub fn handle_report(&mut self, now: Time, key: CallKey, notification: Json<'_>) {
        if let Some(&Watched::Created(id)) = self.calls.get(&key) {
            self.change(id, |entry| entry.task_mut().report(now, notification));
        }
    }

    /// Takes the progress notification that [detaching](crate::server::Endpoint::detach) a call has returned.
    pub fn handle_earlier_progress(&mut self, now: Time, key: CallKey, notification: Json<'_>) {
        if let Some(&Watched::Created(id)) = self.calls.get(&key) {
            self.change(id, |entry| entry.task_mut().start_from(now, notification));
        }
    }

    /// The task of a call whose handler has returned. If there is none, there never will be, and the call is
    /// released.
    pub fn task_of(&mut self, now: Time, key: CallKey) -> Option<TaskId> {
        if let Some(&Watched::Created(id)) = self.calls.get(&key) {
            return Some(id);
        }
        self.release(now, key);
        None
    }

    /// Ends the task, or puts its handler's questions to the client.
    pub fn handle_return(&mut self, now: Time, id: TaskId, returned: Returned) -> Option<Retry> {
        match returned.0 {
            Step::End(outcome) => {
                self.end(now, id, outcome);
                None
            }
            Step::Ask(requests, retry) => {
                if retry.has_questions() {
                    self.change(id, |entry| entry.task_mut().ask(now, requests));
                }
                Some(retry)
            }
        }
    }

    /// The client's answers as a JSON object, once it has given them all.
    pub fn take_answers(&mut self, id: TaskId) -> Option<String> {
        self.entries.change(id, Entry::take_answers)?
    }

    /// Drops the task of a call that was cancelled before its client could be told of it.
    pub fn withdraw(&mut self, key: CallKey) {
        if let Some(&Watched::Created(id)) = self.calls.get(&key) {
            self.remove(id);
        }
    }

    /// Ends a drain: the tasks that are still running fail.
    pub fn close(&mut self, now: Time) {
        let error = SendError::Cancelled(CancelReason::Shutdown).into();
        for id in self.running() {
            self.end(now, id, Outcome::error(&error));
        }
    }

    /// The host is done with the call. If its task has no outcome yet, it fails.
    pub fn release(&mut self, now: Time, key: CallKey) {
        match self.calls.remove(&key) {
            None => {}
            Some(Watched::Waiting(due, _)) => {
                self.waiting.remove(&(due, key));
            }
            Some(Watched::Creating(id, _)) => self.remove(id),
            Some(Watched::Created(id)) => {
                self.entries.change(id, Entry::forget_call);
                let error = RpcError::internal("the handler stopped without an outcome");
                self.end(now, id, Outcome::error(&error));
            }
        }
    }
}

/// The side of the clients.
impl Tasks {
    /// Serves `tasks/get`, `tasks/update` or `tasks/cancel`.
    pub fn serve(&mut self, now: Time, request: &Request) -> Served {
        self.handle_timeout(now);
        let Some(id) = request.task() else {
            return Served::NotHere;
        };
        let Some(entry) = self.entries.get(id) else {
            return Served::NotHere;
        };
        if entry.task().principal() != request.principal.as_deref() {
            return Served::Refused;
        }
        let call = entry.call();
        let ttl = self.settings.ttl;
        if self
            .entries
            .change(id, |entry| entry.task_mut().keep_alive(now, ttl))
            == Some(true)
        {
            self.save(now, id);
        }
        match &request.action {
            Action::Get { seen, waits } => return self.get(id, *seen, *waits),
            Action::Watch { past } => return self.watch_task(id, *past),
            Action::Update { responses } => {
                let responses = Json::new(responses).unwrap_or(Json::EMPTY_OBJECT);
                self.change(id, |entry| entry.answer(now, responses));
            }
            Action::Cancel => {
                if self.end(now, id, Outcome::Cancelled) {
                    self.events.extend(call.map(Event::Unwanted));
                }
            }
        }
        Served::Done
    }

    fn get(&mut self, id: TaskId, seen: Option<u64>, waits: bool) -> Served {
        let Some(snapshot) = self.snapshot(id, seen) else {
            return Served::NotHere;
        };
        self.entries
            .change(id, |entry| entry.note_fetched(seen.unwrap_or(0)));
        // Open questions are always news, since the client may have lost them.
        let is_working = snapshot.status() == Status::Working;
        if waits && is_working && seen.is_some() && seen == snapshot.revision() {
            return Served::Unchanged(snapshot);
        }
        Served::Task(snapshot)
    }

    fn watch_task(&mut self, id: TaskId, past: u64) -> Served {
        // A client that has seen everything is given the revision, and no notification.
        let Some(snapshot) = self.snapshot(id, Some(u64::MAX)) else {
            return Served::NotHere;
        };
        if !snapshot.status().is_final() && snapshot.revision() == Some(past) {
            return Served::Unchanged(snapshot);
        }
        Served::Task(snapshot)
    }

    fn snapshot(&self, id: TaskId, seen: Option<u64>) -> Option<Box<Snapshot>> {
        let task = self.entries.get(id)?.task();
        let message_bytes = self.gate.config().limits.message_bytes;
        Some(Box::new(task.snapshot(
            id,
            self.settings.poll_interval,
            seen,
            message_bytes,
        )))
    }
}

/// The side of the store.
impl Tasks {
    /// Looks in the store for a task that is [not here](Served::NotHere). Returns whether [`Event::Located`]
    /// will follow, which it does not if too many lookups are waiting.
    pub fn locate(&mut self, id: TaskId) -> bool {
        if self.entries.get(id).is_some() {
            self.events.push_back(Event::Located(id, Place::Here));
            return true;
        }
        self.storage
            .as_mut()
            .is_some_and(|storage| storage.claim(id))
    }

    /// Says that this node's lease has been interrupted. Each running task is written again, which shows whether
    /// another node has failed it meanwhile, or the store has lost it.
    pub fn handle_lease_interrupted(&mut self, now: Time) {
        for id in self.running() {
            self.save(now, id);
        }
    }

    /// Whether [`Self::poll_operation`] has one.
    pub fn has_operation(&self) -> bool {
        self.storage.as_ref().is_some_and(Storage::has_work)
    }

    /// What to ask of the store. Run it only while this node holds its lease, and give its outcome to
    /// [`Self::handle_answer`] before the next.
    pub fn poll_operation(&mut self) -> Option<Operation> {
        self.storage.as_mut()?.poll_operation()
    }

    /// Takes the store's answer.
    pub fn handle_answer(&mut self, now: Time, answer: Answer) {
        let Some(storage) = &mut self.storage else {
            return;
        };
        for (id, finding) in storage.handle_answer(answer) {
            let place = match finding {
                Finding::Stored { is_released } => {
                    self.handle_saved(id, is_released);
                    continue;
                }
                Finding::Claimed(bytes) => self.handle_claimed(now, id, &bytes),
                Finding::HeldBy(node) => {
                    self.remove(id);
                    Place::Elsewhere(node)
                }
                Finding::Absent if self.entries.get(id).is_none() => Place::Absent,
                // The store has lost a task that this node still has.
                Finding::Absent => {
                    self.save(now, id);
                    Place::Here
                }
            };
            self.events.push_back(Event::Located(id, place));
        }
    }

    fn handle_claimed(&mut self, now: Time, id: TaskId, bytes: &[u8]) -> Place {
        let stored = Task::decode(bytes);
        let has_outcome = stored.as_ref().is_some_and(Task::has_outcome);
        if !has_outcome && self.entries.get(id).is_some() {
            // Nobody has decided anything in this node's place, so the task carries on.
            self.save(now, id);
            return Place::Here;
        }
        self.remove_from_memory(id);
        // If the task has to be failed, that write takes the place of this one.
        if let Some(storage) = &mut self.storage {
            storage.release(id);
        }
        let task = match stored {
            Some(task) if task.expires() > now => task,
            Some(_) => return Place::Absent,
            None => return Place::Unreadable,
        };
        let holder = Holder::new(task.principal().map(Arc::from).as_ref(), None);
        // Room is made first, or the task could be gone again before the request that wants it is served.
        self.make_room();
        self.entries.insert(id, holder, Entry::stored(task));
        self.end(now, id, Outcome::error(&RpcError::restarted()));
        Place::Here
    }

    /// Has the task written to the store. With no store, it is as safe as it will ever be.
    fn save(&mut self, now: Time, id: TaskId) {
        let Some(task) = self.entries.get(id).map(Entry::task) else {
            return;
        };
        match &mut self.storage {
            Some(storage) => {
                storage.save(id, task.encode(), task.expires() - now, task.has_outcome())
            }
            None => self.handle_saved(id, task.has_outcome()),
        }
    }

    fn handle_saved(&mut self, id: TaskId, has_outcome: bool) {
        if let Some(key) = self.entries.get(id).and_then(Entry::call)
            && let Some(Watched::Creating(_, call)) = self.calls.get(&key)
            && let Some(mut snapshot) = self.snapshot(id, Some(0))
        {
            snapshot.mark_new();
            let created = Box::new((call.clone(), *snapshot));
            self.events.push_back(Event::Created(key, created));
            self.calls.insert(key, Watched::Created(id));
        }
        if has_outcome {
            let is_stored = self.storage.is_some();
            self.entries.change(id, |entry| entry.confirm(is_stored));
        }
        self.events.push_back(Event::Changed(id));
    }
}

/// What all sides share.
impl Tasks {
    fn running(&self) -> Vec<TaskId> {
        let running = self
            .entries
            .iter()
            .filter(|(_, entry)| !entry.task().has_outcome());
        running.map(|(id, _)| id).collect()
    }

    fn change(&mut self, id: TaskId, edit: impl FnOnce(&mut Entry)) {
        if self.entries.change(id, edit).is_some() {
            self.events.push_back(Event::Changed(id));
            self.make_room();
        }
    }

    /// Returns `false` if the task is gone, or has an outcome already.
    fn end(&mut self, now: Time, id: TaskId, outcome: Outcome) -> bool {
        let is_running = self
            .entries
            .get(id)
            .is_some_and(|entry| !entry.task().has_outcome());
        if is_running {
            let ttl = self.settings.ttl;
            self.change(id, |entry| entry.task_mut().end(now, outcome, ttl));
            self.save(now, id);
        }
        is_running
    }

    fn make_room(&mut self) {
        while self.entries.bytes() > self.settings.bytes
            && let Some((loss, id)) = self.entries.next_to_pay()
        {
            match loss {
                Loss::Copy => self.remove(id),
                Loss::Backlog => {
                    self.entries
                        .change(id, |entry| entry.task_mut().drop_backlog_through(u64::MAX));
                }
                Loss::Outcome | Loss::Work => {
                    self.remove(id);
                    self.events.push_back(Event::Evicted(id));
                }
            }
        }
    }

    fn remove(&mut self, id: TaskId) {
        // A task that has ended may have a release on its way, which other nodes wait for.
        if self.is_open(id)
            && let Some(storage) = &mut self.storage
        {
            storage.forget(id);
        }
        self.remove_from_memory(id);
    }

    fn remove_from_memory(&mut self, id: TaskId) {
        let Some(entry) = self.entries.remove(id) else {
            return;
        };
        if let Some(key) = entry.call() {
            // A call whose client has not heard of its task carries on as a plain call.
            match self.calls.get(&key) {
                Some(Watched::Created(_)) => self.events.push_back(Event::Unwanted(key)),
                _ => _ = self.calls.remove(&key),
            }
        }
        self.events.push_back(Event::Changed(id));
    }
}

impl std::fmt::Debug for Tasks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tasks")
            .field("count", &self.count())
            .finish_non_exhaustive()
    }
}
