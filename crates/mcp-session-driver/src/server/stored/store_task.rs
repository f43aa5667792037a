//! The one task that talks to the store. It runs what the core's [`Ownership`] asks for, and passes its
//! events on to the shards.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{io, mem};

use mcp_session_core::Time;
use mcp_session_core::cluster::{Answer, Operation, Ownership, OwnershipEvent, Place};
use mcp_session_core::server::{RestoreError, SessionId};

use super::Stored;
use super::mailbox::Mailbox;
use crate::clock;
use crate::server::{Server, Shared, lock};
use crate::store::Store;
use crate::wait::unless;

/// What other tasks ask of the store's task, and learn from it.
pub(super) struct Handle(Mutex<Status>);

struct Status {
    waker: Option<Waker>,
    lookups: Vec<Lookup>,
    stage: Stage,
    term: Duration,
    is_down: bool,
    committed_at: Time,
}

struct Lookup {
    session: Option<SessionId>,
    answer: Arc<Mailbox<Place>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Serving,
    Draining {
        since: Time,
    },
    /// The endpoints have closed.
    Leaving,
    /// The store has every session back, and is closed.
    Left,
}

impl Handle {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Status {
            waker: None,
            lookups: Vec::new(),
            stage: Stage::Serving,
            term: Duration::from_secs(5),
            is_down: false,
            committed_at: Time::EPOCH,
        }))
    }

    /// The length of the lease, for the waits that are measured in it.
    pub(super) fn term(&self) -> Duration {
        lock(&self.0).term
    }

    /// When the store last answered a commit.
    pub(super) fn committed_at(&self) -> Time {
        lock(&self.0).committed_at
    }

    pub(super) fn draining_since(&self) -> Option<Time> {
        match lock(&self.0).stage {
            Stage::Draining { since } => Some(since),
            _ => None,
        }
    }

    pub(super) fn is_down(&self) -> bool {
        lock(&self.0).is_down
    }

    pub(super) fn has_left(&self) -> bool {
        lock(&self.0).stage == Stage::Left
    }

    pub(super) fn drain(&self) {
        self.ask(|status| {
            if status.stage == Stage::Serving {
                let since = clock::now();
                status.stage = Stage::Draining { since };
            }
        });
    }

    pub(super) fn leave(&self) {
        self.ask(|status| status.stage = status.stage.max(Stage::Leaving));
    }

    /// Finds a session, and loads it if no other node has it. With `None`, it waits only for the lease.
    pub(super) async fn locate(&self, session: Option<SessionId>) -> Place {
        let mailbox = Arc::new(Mailbox::new());
        let answer = mailbox.clone();
        self.ask(|status| {
            if status.stage >= Stage::Leaving {
                answer.put(Place::NotClaimed);
            } else if status.is_down {
                answer.put(Place::Unreachable);
            } else {
                status.lookups.push(Lookup { session, answer });
            }
        });
        mailbox.take().await
    }

    /// Has the task look for work again.
    #[cfg(feature = "tasks")]
    pub(super) fn wake(&self) {
        self.ask(|_| {});
    }

    fn ask(&self, change: impl FnOnce(&mut Status)) {
        let mut status = lock(&self.0);
        change(&mut status);
        let waker = status.waker.take();
        drop(status);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

struct StoreTask {
    ownership: Ownership,
    waiting: HashMap<Option<SessionId>, Vec<Arc<Mailbox<Place>>>>,
    /// The stage that it has last acted on.
    stage: Stage,
    /// What the shards were last told.
    owned_until: Time,
    /// When the shards were last asked which sessions are in use.
    in_use_at: Time,
}

pub(super) fn start(server: &Server) {
    let task = StoreTask {
        ownership: Ownership::new(server.0.gate.clone()),
        waiting: HashMap::new(),
        stage: Stage::Serving,
        owned_until: Time::EPOCH,
        in_use_at: clock::now(),
    };
    let run = task.run(Arc::downgrade(&server.0));
    server.executor().spawn(Box::pin(run));
}

impl StoreTask {
    async fn run(mut self, shared: Weak<Shared>) {
        while let Some(server) = shared.upgrade().map(Server) {
            let stored = Stored::of(&server);
            #[cfg(feature = "tasks")]
            super::tasks::take_turn(&server, self.ownership.owned_until()).await;
            self.gather(&server);
            let operation = self.ownership.poll_operation(clock::now());
            self.act_on_events(&server);
            if let Some(operation) = operation {
                let answer = self.perform(stored, operation).await;
                #[cfg(feature = "tasks")]
                if let Answer::Renewed(renewal) = &answer
                    && (renewal.lapsed || self.ownership.is_down())
                {
                    super::tasks::handle_lease_interrupted(&server);
                }
                self.ownership.handle_answer(clock::now(), answer);
                self.act_on_events(&server);
            } else if self.stage == Stage::Leaving
                && self.ownership.owns_nothing()
                && !has_work_for_tasks(&server)
            {
                if let Err(error) = stored.store.close().await {
                    tracing::warn!(%error, "cannot close the session store");
                }
                lock(&stored.task.0).stage = Stage::Left;
                return;
            } else {
                let deadline = server.sleep(self.ownership.deadline() - clock::now());
                drop(server);
                let has_lease = clock::now() < self.ownership.owned_until();
                unless(deadline, wait_for_work(&shared, self.stage, has_lease)).await;
            }
        }
    }

    /// Takes the lookups that wait, and then each shard's writes. `Ownership` needs them in that order.
    fn gather(&mut self, server: &Server) {
        let mut status = lock(&Stored::of(server).task.0);
        let lookups = mem::take(&mut status.lookups);
        self.stage = status.stage;
        drop(status);
        for Lookup { session, answer } in lookups {
            self.ownership.locate(session);
            self.waiting.entry(session).or_default().push(answer);
        }
        if self.stage != Stage::Serving {
            self.ownership.drain();
        }
        let now = clock::now();
        let mut in_use = self.ownership.needs_in_use().then(Vec::new);
        for index in 0..server.0.shards.len() {
            let batch = server.with_shard(index, |shard| {
                if self.stage == Stage::Leaving {
                    // A claim may have been on its way when the endpoints closed.
                    shard.endpoint.close(now);
                }
                if let Some(in_use) = &mut in_use {
                    in_use.extend(shard.endpoint.sessions_in_use(self.in_use_at));
                }
                shard.endpoint.poll_journal(now)
            });
            if let Some(batch) = batch {
                self.ownership.record(batch);
            }
        }
        if let Some(in_use) = in_use {
            self.ownership.set_in_use(in_use);
            self.in_use_at = now;
        }
    }

    async fn perform(&self, stored: &Stored, operation: Operation) -> Answer {
        match ask_store(&*stored.store, operation).await {
            Ok(answer) => {
                if let Answer::Committed(_) = answer {
                    lock(&stored.task.0).committed_at = clock::now();
                }
                answer
            }
            Err(error) => {
                if !self.ownership.is_down() {
                    tracing::error!(%error, "the session store is down: requests that need a session get 503");
                }
                Answer::Failed
            }
        }
    }

    fn act_on_events(&mut self, server: &Server) {
        self.publish_status(server);
        while let Some(event) = self.ownership.poll_event() {
            match event {
                OwnershipEvent::Stored(session, batch) => {
                    server.with_shard(server.shard_of(session), |shard| {
                        shard.endpoint.handle_session_commit(session, batch);
                    });
                }
                OwnershipEvent::Lost(session) => {
                    tracing::warn!(
                        ?session,
                        "the store says that a session is no longer this node's"
                    );
                    server.with_shard(server.shard_of(session), |shard| {
                        shard.endpoint.abandon(clock::now(), session);
                    });
                }
                OwnershipEvent::Rewrite(session) => {
                    tracing::warn!(?session, "storing a session again that the store has lost");
                    server.with_shard(server.shard_of(session), |shard| {
                        shard.endpoint.rewrite(session);
                    });
                }
                OwnershipEvent::Restore(session, bytes) => {
                    if let Err(error) = restore(server, session, &bytes) {
                        tracing::error!(?session, %error, "cannot restore a session");
                        self.ownership.handle_unreadable(session, error);
                    }
                }
                OwnershipEvent::Located(session, place) => {
                    for answer in self.waiting.remove(&session).unwrap_or_default() {
                        answer.put(place);
                    }
                }
                OwnershipEvent::Outage => {
                    server.each_shard(|shard| shard.endpoint.handle_outage(clock::now()));
                }
            }
        }
    }

    fn publish_status(&mut self, server: &Server) {
        let mut status = lock(&Stored::of(server).task.0);
        status.term = self.ownership.term();
        let was_down = mem::replace(&mut status.is_down, self.ownership.is_down());
        drop(status);
        if was_down && !self.ownership.is_down() {
            tracing::info!("the session store is back");
        }
        // During a drain every request is deferred, since it may have to wait for its session's hand-over.
        let owned_until = match self.stage {
            Stage::Serving => self.ownership.owned_until(),
            _ => Time::EPOCH,
        };
        if mem::replace(&mut self.owned_until, owned_until) != owned_until {
            server.each_shard(|shard| {
                if let Some(stored) = &mut shard.stored {
                    stored.owned_until = owned_until;
                }
            });
        }
    }
}

pub(super) async fn ask_store(store: &dyn Store, operation: Operation) -> io::Result<Answer> {
    Ok(match operation {
        Operation::Renew => Answer::Renewed(store.renew().await?),
        Operation::Commit(writes) => {
            let asked = writes.len();
            Answer::Committed(one_each(store.commit(writes).await?, asked)?)
        }
        Operation::Claim(keys) => {
            let asked = keys.len();
            Answer::Claimed(one_each(store.claim(keys).await?, asked)?)
        }
        Operation::Upkeep(upkeep) => Answer::Found(store.upkeep(upkeep).await?),
    })
}

fn one_each<T>(answers: Vec<T>, asked: usize) -> io::Result<Vec<T>> {
    if answers.len() != asked {
        return Err(io::Error::other(format!(
            "the store gave {} answers for {asked} sessions",
            answers.len()
        )));
    }
    Ok(answers)
}

fn restore(server: &Server, session: SessionId, bytes: &[u8]) -> Result<(), RestoreError> {
    let restored = server.with_room(server.shard_of(session), |shard| {
        match shard.endpoint.restore(clock::now(), session, bytes) {
            Ok(()) => {
                // Nothing says what was announced, or deployed, while it was only stored.
                shard.endpoint.announce_everything_to(clock::now(), session);
                Ok(Ok(()))
            }
            Err(RestoreError::Live) => Ok(Ok(())),
            // As a refusal, this has another session evicted and the restore tried again.
            Err(RestoreError::Full) => Err(RestoreError::Full.into()),
            Err(error) => Ok(Err(error)),
        }
    });
    restored.unwrap_or(Err(RestoreError::Full))
}

/// Whether the Tasks extension has an operation for the store.
#[cfg_attr(not(feature = "tasks"), expect(unused_variables))]
fn has_work_for_tasks(server: &Server) -> bool {
    #[cfg(feature = "tasks")]
    if super::tasks::has_operation(server) {
        return true;
    }
    false
}

/// Waits for a lookup, a write, a stage other than `stage`, or the end of the server.
async fn wait_for_work(shared: &Weak<Shared>, stage: Stage, has_lease: bool) {
    poll_fn(|cx| {
        let Some(server) = shared.upgrade().map(Server) else {
            return Poll::Ready(());
        };
        let mut status = lock(&Stored::of(&server).task.0);
        status.waker = Some(cx.waker().clone());
        let mut has_work = !status.lookups.is_empty() || status.stage != stage;
        drop(status);
        has_work |= has_lease && has_work_for_tasks(&server);
        server.each_shard(|shard| {
            has_work |= shard.endpoint.has_journal_writes();
            if !has_work && let Some(stored) = &mut shard.stored {
                stored.store_task = Some(cx.waker().clone());
            }
        });
        if has_work {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}
