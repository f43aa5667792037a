//! One task that the client follows, in place of the call that became it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::client::saved::SavedTask;
use crate::client::timing::{Backoff, Clock};
use crate::client::{CallId, Request};
use crate::tasks::Snapshot;
use crate::tasks::wire::{self, Raw};
use crate::{Json, Time};

/// How often to ask a server that suggests nothing, and one that suggests no pause at all.
const DEFAULT_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Task {
    id: String,
    /// The last revision that the client has seen, if the server counts them.
    seen: Option<u64>,
    status_message: Option<String>,
    interval: Duration,
    ttl: Duration,
    /// The keys of the input requests that the application has been given.
    asked: BTreeSet<String>,
    /// The application's answers, until the server has taken them.
    answers: BTreeMap<String, Raw>,
    sent: Sent,
    sent_at: Time,
    /// When the server last answered.
    heard_at: Time,
    failures: Backoff,
}

/// The latest request.
#[derive(Debug)]
enum Sent {
    Get { waits: bool },
    Update { keys: Vec<String> },
}

impl Task {
    pub(super) fn new(id: String, now: Time) -> Self {
        Self {
            id,
            seen: None,
            status_message: None,
            interval: DEFAULT_INTERVAL,
            ttl: Duration::MAX,
            asked: BTreeSet::new(),
            answers: BTreeMap::new(),
            // A server that can hold a request is asked for the first time at once.
            sent: Sent::Get { waits: true },
            sent_at: now,
            heard_at: now,
            failures: Backoff::default(),
        }
    }

    /// Its open questions are put to the application again.
    pub(super) fn restored(saved: SavedTask, now: Time) -> Self {
        Self {
            seen: saved.seen,
            status_message: saved.status_message,
            ..Self::new(saved.id, now)
        }
    }

    pub(super) fn save(&self, call: CallId, progress: f64) -> SavedTask {
        SavedTask {
            call,
            id: self.id.clone(),
            seen: self.seen,
            status_message: self.status_message.clone(),
            progress,
        }
    }

    pub(super) fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Whether the latest request was a `tasks/update`.
    pub(super) fn is_updating(&self) -> bool {
        matches!(self.sent, Sent::Update { .. })
    }

    /// A `tasks/get`. If it `may_wait`, a server of this library holds it until the task changes.
    pub(super) fn get(&mut self, now: Time, may_wait: bool) -> Request {
        let waits = may_wait && self.seen.is_some();
        self.sent = Sent::Get { waits };
        self.sent_at = now;
        Request::new(wire::GET, wire::get_params(&self.id, self.seen, waits))
    }

    pub(super) fn update(&mut self) -> Request {
        let keys = self.answers.keys().cloned().collect();
        self.sent = Sent::Update { keys };
        Request::new(wire::UPDATE, wire::update_params(&self.id, &self.answers))
    }

    pub(super) fn cancel(&self) -> Request {
        Request::new(wire::CANCEL, wire::cancel_params(&self.id))
    }

    /// Notes an input request. Returns whether it is new.
    pub(super) fn note_asked(&mut self, key: &str) -> bool {
        self.asked.insert(key.into())
    }

    pub(super) fn add_answer(&mut self, key: String, answer: Json<'_>) {
        self.answers.insert(key, wire::raw(answer));
    }

    /// The server has answered a `tasks/update`, so those answers are not sent again.
    pub(super) fn handle_updated(&mut self) {
        if let Sent::Update { keys } = &self.sent {
            self.answers.retain(|key, _| !keys.contains(key));
        }
    }

    /// Takes what the server says of the task, and returns when to ask again.
    pub(super) fn handle_snapshot(&mut self, now: Time, snapshot: &Snapshot) -> Time {
        self.heard_at = now;
        self.failures.reset();
        self.ttl = snapshot.ttl();
        if let Some(interval) = snapshot.poll_interval() {
            self.interval = interval.max(SHORTEST_INTERVAL);
        }
        let has_changed = snapshot.revision() > self.seen;
        // A node that is failing the task has only its stored form, which may be an older revision.
        self.seen = self.seen.max(snapshot.revision());
        if has_changed && matches!(self.sent, Sent::Get { waits: true }) {
            return now;
        }
        self.sent_at + self.interval
    }

    /// Takes a status message, and returns whether it is a new one.
    pub(super) fn note_status(&mut self, message: &str) -> bool {
        let is_new = self.status_message.as_deref() != Some(message);
        self.status_message = Some(message.into());
        is_new
    }

    /// Takes a failure that may pass, and returns the pause before the next request. It is `None` once the server
    /// has been away for longer than it keeps the task, and than `outage_timeout`.
    pub(super) fn handle_failure(
        &mut self,
        outage_timeout: Duration,
        clock: &mut Clock,
    ) -> Option<Duration> {
        let may_exist = clock.now() - self.heard_at < self.ttl.max(outage_timeout);
        may_exist.then(|| self.failures.next(clock))
    }
}
