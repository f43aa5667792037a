//! One task.
//!
//! | State | The client sees | Goes on to |
//! |---|---|---|
//! | `Working` | `working` | `InputRequired`, `Ending` |
//! | `InputRequired` | `input_required` | `Working`, `Ending` |
//! | `Ending` | `working` | `Ended`, once the outcome is stored |
//! | `Ended` | `completed`, `failed` or `cancelled` | nothing |
//!
//! `Ending` is there so that no client sees an outcome that a crash could still change.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::wire::{self, Meta, News, Raw, Snapshot};
use super::{Status, TaskId};
use crate::json::JsonWriter;
use crate::{Json, RpcError, Time};

/// The first byte of a stored task, which JSON follows. A stored session starts with a byte below 0x80.
const FORMAT: u8 = 0x81;
/// About what a task takes in memory, besides its texts.
const OVERHEAD_BYTES: usize = 768;
/// The most that a task keeps of its call's notifications, for a client that has yet to fetch them.
const BACKLOG_BYTES: usize = 1 << 20;
/// About what one of those takes in memory, besides its text.
const NOTIFICATION_OVERHEAD_BYTES: usize = 48;
/// The longest status message. The notification that it comes from keeps all of it.
const STATUS_BYTES: usize = 1024;
/// Room for the members of a response around the task's own texts.
pub(super) const WRAPPING_BYTES: usize = 8 * STATUS_BYTES;

/// Its fields and their names are the stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    principal: Option<String>,
    created: Time,
    updated: Time,
    expires: Time,
    /// Counts its changes, from 1.
    revision: u64,
    status_message: Option<String>,
    backlog: Backlog,
    state: State,
    /// How often its handler has asked for input.
    #[serde(skip)]
    rounds: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Working,
    /// The questions of this round, by the keys that the client sees. They are of no use after a crash.
    InputRequired(#[serde(skip)] BTreeMap<String, Question>),
    /// Whatever is read back from a store was stored, so there this has ended.
    #[serde(rename(serialize = "ended"))]
    Ending(Outcome),
    Ended(Outcome),
}

struct Question {
    /// The key that the handler gave it.
    key: String,
    request: Raw,
    answer: Option<Raw>,
}

/// How a task ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    /// The call's result.
    Completed(Raw),
    /// The call's JSON-RPC error.
    Failed(Raw),
    Cancelled,
}

impl Outcome {
    pub(super) fn error(error: &RpcError) -> Self {
        let error = serde_json::value::to_raw_value(error);
        Self::Failed(error.expect("an error always serialises").into())
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Completed(json) | Self::Failed(json) => json.get().len(),
            Self::Cancelled => 0,
        }
    }
}

/// What a task is.
impl Task {
    pub(super) fn new(now: Time, principal: Option<&str>, ttl: Duration) -> Self {
        Self {
            principal: principal.map(String::from),
            created: now,
            updated: now,
            expires: now + ttl,
            revision: 1,
            status_message: None,
            backlog: Backlog::default(),
            state: State::Working,
            rounds: 0,
        }
    }

    pub(super) fn principal(&self) -> Option<&str> {
        self.principal.as_deref()
    }

    pub(super) fn expires(&self) -> Time {
        self.expires
    }

    pub(super) fn updated(&self) -> Time {
        self.updated
    }

    /// Whether its outcome is decided, though it may not be stored yet.
    pub(super) fn has_outcome(&self) -> bool {
        matches!(self.state, State::Ending(_) | State::Ended(_))
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.notifications.is_empty()
    }

    /// About how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        let status_bytes = self.status_message.as_ref().map_or(0, String::len);
        OVERHEAD_BYTES + status_bytes + self.backlog.bytes + self.state_bytes()
    }

    fn state_bytes(&self) -> usize {
        match &self.state {
            State::Working => 0,
            State::InputRequired(questions) => questions.values().map(Question::bytes).sum(),
            State::Ending(outcome) | State::Ended(outcome) => outcome.bytes(),
        }
    }

    /// What a client is told. One that has `seen` a revision also gets the notifications since then, as far
    /// as they leave the response within `message_bytes`.
    pub(super) fn snapshot(
        &self,
        id: TaskId,
        poll_interval: Duration,
        seen: Option<u64>,
        message_bytes: usize,
    ) -> Snapshot {
        let news = seen.map(|seen| {
            let room = message_bytes.saturating_sub(self.state_bytes() + WRAPPING_BYTES);
            self.backlog.since(seen, self.revision, room)
        });
        let working = Snapshot {
            result_type: None,
            task_id: id.to_string(),
            status: Status::Working,
            status_message: self.status_message.clone(),
            created_at: Some(wire::timestamp(self.created)),
            last_updated_at: Some(wire::timestamp(self.updated)),
            ttl_ms: Some(wire::millis(self.expires - self.created).into()),
            poll_interval_ms: Some(wire::millis(poll_interval).into()),
            input_requests: None,
            result: None,
            error: None,
            meta: news.map(Meta::with_news),
        };
        match &self.state {
            State::Working | State::Ending(_) => working,
            State::InputRequired(questions) => {
                let open = questions.iter().filter(|(_, it)| it.answer.is_none());
                let requests = open.map(|(key, it)| (key.clone(), it.request.clone()));
                Snapshot {
                    status: Status::InputRequired,
                    input_requests: Some(requests.collect()),
                    ..working
                }
            }
            State::Ended(Outcome::Completed(result)) => Snapshot {
                status: Status::Completed,
                result: Some(result.clone()),
                ..working
            },
            State::Ended(Outcome::Failed(error)) => Snapshot {
                status: Status::Failed,
                error: Some(error.clone()),
                ..working
            },
            State::Ended(Outcome::Cancelled) => Snapshot {
                status: Status::Cancelled,
                ..working
            },
        }
    }
}

/// Its transitions. Each does nothing in a state that it does not start from.
impl Task {
    /// Keeps a notification that the call has sent. Progress also becomes the status message.
    pub(super) fn report(&mut self, now: Time, notification: Json<'_>) {
        if self.has_outcome() {
            return;
        }
        self.note_change(now);
        let method = notification.get("method").and_then(Json::string);
        if method.as_deref() == Some("notifications/progress")
            && let Some(progress) = notification.get("params")
        {
            self.status_message = describe_progress(progress);
            // The client asked for no progress, so this was only for the status.
            if progress.get("progressToken").is_none_or(Json::is_null) {
                return;
            }
        }
        self.backlog.push(self.revision, wire::raw(notification));
    }

    /// Takes the progress that the call had made before it became this task.
    pub(super) fn start_from(&mut self, now: Time, notification: Json<'_>) {
        if matches!(self.state, State::Working) && self.status_message.is_none() {
            self.status_message = notification.get("params").and_then(describe_progress);
            self.note_change(now);
        }
    }

    /// Puts the handler's questions to the client.
    pub(super) fn ask(&mut self, now: Time, requests: BTreeMap<String, Raw>) {
        if !matches!(self.state, State::Working) {
            return;
        }
        self.rounds += 1;
        let mut questions = BTreeMap::new();
        for (key, request) in requests {
            // A handler may use a key again in a later round, and a task must not.
            let unique_key = format!("{key}.{}", self.rounds);
            let question = Question {
                key,
                request,
                answer: None,
            };
            questions.insert(unique_key, question);
        }
        self.state = State::InputRequired(questions);
        self.note_change(now);
    }

    /// Takes the answers to open questions, and ignores any others. With the last, it returns them all as an
    /// object, under the handler's keys.
    pub(super) fn answer(&mut self, now: Time, responses: Json<'_>) -> Option<String> {
        let State::InputRequired(questions) = &mut self.state else {
            return None;
        };
        let mut is_changed = false;
        responses.for_each_member(|key, response| {
            if let Some(question) = questions.get_mut(key)
                && question.answer.is_none()
            {
                question.answer = Some(wire::raw(response));
                is_changed = true;
            }
        });
        let answers: Option<BTreeMap<_, _>> = questions
            .values()
            .map(|question| Some((&question.key, question.answer.as_ref()?)))
            .collect();
        let answers = answers.map(|all| serde_json::to_string(&all).expect("JSON serialises"));
        if answers.is_some() {
            self.state = State::Working;
        }
        if is_changed {
            self.note_change(now);
        }
        answers
    }

    /// Decides the outcome. The first one stands.
    pub(super) fn end(&mut self, now: Time, outcome: Outcome, ttl: Duration) {
        if self.has_outcome() {
            return;
        }
        self.status_message = match &outcome {
            Outcome::Failed(error) => status_from(Json::from(&**error).get("message")),
            Outcome::Completed(_) | Outcome::Cancelled => None,
        };
        self.state = State::Ending(outcome);
        self.expires = now + ttl;
        // The revision stays. A node that was taken for dead may have given the next one to a notification.
        self.updated = now;
    }

    /// Shows the outcome, now that it is stored or has no store to wait for.
    pub(super) fn confirm(&mut self) {
        if let State::Ending(outcome) = &self.state {
            self.state = State::Ended(outcome.clone());
            self.revision += 1;
        }
    }

    /// Lets a running task live on, since its client still wants it. Returns whether its expiry has moved,
    /// which is seldom, because that has to be stored.
    pub(super) fn keep_alive(&mut self, now: Time, ttl: Duration) -> bool {
        let is_due = !self.has_outcome() && self.expires - now < ttl / 2;
        if is_due {
            self.expires = now + ttl;
        }
        is_due
    }

    /// Drops the notifications up to `revision`.
    pub(super) fn drop_backlog_through(&mut self, revision: u64) {
        self.backlog.drop_through(revision);
    }

    fn note_change(&mut self, now: Time) {
        self.revision += 1;
        self.updated = now;
    }
}

/// Its stored form.
impl Task {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![FORMAT];
        bytes.value(self).expect("a task always serialises");
        bytes
    }

    /// `None` if the bytes are damaged, or of a later format.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut task: Self = serde_json::from_slice(bytes.strip_prefix(&[FORMAT])?).ok()?;
        let notifications = task.backlog.notifications.iter();
        task.backlog.bytes = notifications
            .map(|(_, message)| size_of_kept(message))
            .sum();
        Some(task)
    }
}

impl Question {
    fn bytes(&self) -> usize {
        let answer_bytes = self.answer.as_ref().map_or(0, |answer| answer.get().len());
        2 * self.key.len() + size_of_kept(&self.request) + answer_bytes
    }
}

/// The notifications of a task's call that its client has yet to fetch.
#[derive(Default, Serialize, Deserialize)]
struct Backlog {
    /// Each with the revision that it made.
    notifications: VecDeque<(u64, Raw)>,
    /// The revision of the last one that was dropped.
    dropped_through: u64,
    #[serde(skip)]
    bytes: usize,
}

impl Backlog {
    fn push(&mut self, revision: u64, notification: Raw) {
        self.bytes += size_of_kept(&notification);
        self.notifications.push_back((revision, notification));
        while self.bytes > BACKLOG_BYTES
            && let Some(&(oldest, _)) = self.notifications.front()
        {
            self.drop_through(oldest);
        }
    }

    fn drop_through(&mut self, revision: u64) {
        while let Some((made, notification)) = self.notifications.front()
            && *made <= revision
        {
            self.dropped_through = *made;
            self.bytes -= size_of_kept(notification);
            self.notifications.pop_front();
        }
        if self.notifications.is_empty() {
            self.notifications.shrink_to_fit();
        }
    }

    /// The newest notifications after `seen` that fit in `room`.
    fn since(&self, seen: u64, revision: u64, mut room: usize) -> News {
        let mut notifications = Vec::new();
        let mut gap = self.dropped_through > seen;
        let newest_first = self.notifications.iter().rev();
        for (_, notification) in newest_first.take_while(|(made, _)| *made > seen) {
            let Some(left) = room.checked_sub(size_of_kept(notification)) else {
                gap = true;
                break;
            };
            room = left;
            notifications.push(notification.clone());
        }
        notifications.reverse();
        News {
            revision,
            notifications,
            gap,
        }
    }
}

fn size_of_kept(message: &Raw) -> usize {
    message.get().len() + NOTIFICATION_OVERHEAD_BYTES
}

/// The progress's own message, or else its numbers.
fn describe_progress(params: Json<'_>) -> Option<String> {
    if let Some(message) = status_from(params.get("message")) {
        return Some(message);
    }
    let number = |key| params.get(key)?.parse::<f64>().ok();
    let done = number("progress")?;
    Some(match number("total") {
        Some(total) => format!("{done} of {total}"),
        None => done.to_string(),
    })
}

fn status_from(message: Option<Json<'_>>) -> Option<String> {
    let message = message?.string()?;
    let end = (0..=STATUS_BYTES.min(message.len())).rfind(|&at| message.is_char_boundary(at))?;
    (end > 0).then(|| message[..end].into())
}
