//! Follows the calls that have become tasks, so that the application sees only the call.
//!
//! Such a call stays in the table of calls, with its time-out. Its next requests are `tasks/get` and
//! `tasks/update`. Both are harmless to repeat, so a broken one is only sent again.

use serde_json::json;

use super::Protocol;
use super::call::{Call, CallState, Role};
use super::encoder::Era;
use super::incoming::input_requests;
use super::questions::AnswerTo;
use super::task::Task;
use crate::client::message::Part;
use crate::client::saved::SavedTask;
use crate::client::transport::{Class, Directive};
use crate::client::{CallId, Error, Event, Notification, Progress, Reply, Request};
use crate::tasks::wire::{self, News, Raw};
use crate::tasks::{Snapshot, Status};
use crate::{Json, RpcError, Time};

/// The errors with which a server says that it will never answer about a task.
const FINAL_ERRORS: [i64; 6] = [
    RpcError::INVALID_PARAMS,
    RpcError::INVALID_REQUEST,
    RpcError::METHOD_NOT_FOUND,
    RpcError::HEADER_MISMATCH,
    RpcError::MISSING_CAPABILITY,
    RpcError::UNSUPPORTED_VERSION,
];

/// Requests.
impl Protocol {
    /// Takes the result that says that a call has become a task.
    pub(super) fn follow_task(&mut self, id: CallId, created: &Reply) {
        let snapshot = match read_snapshot(created) {
            Ok(snapshot) => snapshot,
            Err(error) => return self.finish(id, Err(error)),
        };
        if let Some(call) = self.calls.get(id) {
            call.become_task();
        }
        let task = Task::new(snapshot.task_id.clone(), self.clock.now());
        self.tasks.insert(id, task);
        self.take_snapshot(id, &snapshot, created.json());
    }

    /// Sends the next request about a call's task. Returns `false` if it has none.
    pub(super) fn send_task_request(&mut self, id: CallId) -> bool {
        let Some(task) = self.tasks.get_mut(&id) else {
            return false;
        };
        let request = if task.has_answers() && !self.questions.has_round(id) {
            task.update()
        } else {
            // A request that the server holds must not keep other calls waiting.
            let has_room = self.calls.in_flight() < self.config.max_in_flight / 2;
            task.get(self.clock.now(), has_room)
        };
        let serial = self.outbox.next_serial();
        let message = self
            .encoder
            .encode(&request, serial, serial, Class::Task, Era::Stateless);
        self.calls.send(id, serial, None);
        self.outbox.direct(Directive::Send(serial, message));
        true
    }

    /// Takes the application's answer to one of a task's input requests.
    pub(super) fn answer_task(&mut self, id: CallId, key: String, answer: Json<'_>) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.add_answer(key, answer);
        }
        let state = self.calls.get(id).map(|call| call.state());
        if matches!(state, Some(CallState::Pausing(_))) && !self.questions.has_round(id) {
            self.calls.enqueue(id);
        }
    }

    /// The call has ended. If its task has not, the server is told to stop.
    pub(super) fn cancel_task(&mut self, id: CallId) {
        if let Some(task) = self.tasks.remove(&id) {
            let serial = self.outbox.next_serial();
            let message = self.encoder.encode(
                &task.cancel(),
                serial,
                serial,
                Class::Control,
                Era::Stateless,
            );
            self.outbox.direct(Directive::Send(serial, message));
        }
    }

    fn ask_again(&mut self, id: CallId, at: Time) {
        let has_answers = self.tasks.get(&id).is_some_and(Task::has_answers);
        if has_answers && !self.questions.has_round(id) {
            return self.calls.enqueue(id);
        }
        self.pause_until(id, at);
    }

    fn pause_until(&mut self, id: CallId, until: Time) {
        if self.clock.is_due(until) {
            self.calls.enqueue(id);
        } else if let Some(call) = self.calls.get(id) {
            call.pause_until(until);
        }
    }
}

/// Responses.
impl Protocol {
    /// Takes the outcome of a `tasks/get` or `tasks/update`.
    pub(super) fn take_task_outcome(&mut self, id: CallId, outcome: Result<Reply, Error>) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        match outcome.and_then(Reply::into_result) {
            Err(error) if may_pass(&error) => self.take_task_failure(id, &error),
            outcome if task.is_updating() => {
                task.handle_updated();
                // The task may have gone on after an earlier try, and only `tasks/get` can tell.
                if let Err(error) = outcome {
                    self.warn(wire::UPDATE, error);
                }
                self.calls.enqueue(id);
            }
            Ok(reply) => match read_snapshot(&reply) {
                Ok(snapshot) => self.take_snapshot(id, &snapshot, reply.json()),
                Err(error) => self.finish(id, Err(error)),
            },
            Err(error @ Error::BadReply(_)) => self.finish(id, Err(error)),
            Err(error) => self.lose_task(id, &error),
        }
    }

    fn take_task_failure(&mut self, id: CallId, error: &Error) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        let Some(pause) = task.handle_failure(self.config.outage_timeout, &mut self.clock) else {
            return self.lose_task(id, error);
        };
        let asked = match error {
            Error::Http(refusal) => refusal.retry_after.unwrap_or_default(),
            _ => Default::default(),
        };
        self.pause_until(id, self.clock.now() + pause.max(asked));
    }

    fn lose_task(&mut self, id: CallId, error: &Error) {
        self.tasks.remove(&id);
        let cause = format!("the call became a task, which cannot be fetched: {error}");
        self.finish(id, Err(Error::OutcomeUnknown(cause)));
    }

    /// `snapshot` was read from `result`.
    fn take_snapshot(&mut self, id: CallId, snapshot: &Snapshot, result: Json<'_>) {
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        let next = task.handle_snapshot(self.clock.now(), snapshot);
        match snapshot.news() {
            Some(news) => self.pass_on_news(id, news),
            None if snapshot.status == Status::Working => self.pass_on_status(id, snapshot),
            None => {}
        }
        let outcome = match (snapshot.status, &snapshot.result, &snapshot.error) {
            (Status::Completed, Some(result), _) => Reply::new(Part::copy_of(json_of(result))),
            (Status::Failed, _, Some(error)) => Reply::of_error(json_of(error)),
            (Status::Cancelled, ..) => {
                return self.end_task(id, Err(Error::Rpc(snapshot.cancellation())));
            }
            // A new task has no room for its outcome.
            (Status::Completed | Status::Failed, ..) if snapshot.is_new() => {
                return self.ask_again(id, next);
            }
            (Status::Completed | Status::Failed, ..) => {
                let fault = "the call's task has ended with no `result` or `error`";
                return self.end_task(id, Err(Error::BadReply(fault.into())));
            }
            (Status::Working | Status::InputRequired, ..) => {
                return match self.ask_for_task(id, snapshot, result) {
                    Ok(()) => self.ask_again(id, next),
                    Err(fault) => self.finish(id, Err(Error::BadReply(fault))),
                };
            }
        };
        let keeps_raw_error = self
            .calls
            .get(id)
            .is_some_and(|call| call.request().keeps_raw_error());
        self.end_task(
            id,
            if keeps_raw_error {
                Ok(outcome)
            } else {
                outcome.into_result()
            },
        );
    }

    fn end_task(&mut self, id: CallId, outcome: Result<Reply, Error>) {
        self.tasks.remove(&id);
        self.finish(id, outcome);
    }

    /// Gives the application the notifications that a plain call would have brought.
    fn pass_on_news(&mut self, id: CallId, news: &News) {
        if news.gap {
            self.outbox.event(Event::Missed {
                call: Some(id),
                count: None,
            });
        }
        for notification in news.notifications.iter().map(json_of) {
            let Some(method) = notification.get("method").and_then(Json::string) else {
                continue;
            };
            let params = Part::copy_of(notification.get("params").unwrap_or(Json::EMPTY_OBJECT));
            if method == "notifications/progress" {
                // Its token may be that of a relay on the way.
                self.report_progress(id, Progress::new(params));
            } else {
                let notification = Notification::new(Some(id), &method, params);
                self.outbox.event(Event::Notification(notification));
            }
        }
    }

    /// Makes one step of progress of a new status message, which is all that the extension has for that.
    fn pass_on_status(&mut self, id: CallId, snapshot: &Snapshot) {
        if let Some(message) = &snapshot.status_message
            && let Some(task) = self.tasks.get_mut(&id)
            && task.note_status(message)
            && let Some(call) = self.calls.get(id)
        {
            let step = call.progress() + 1.0;
            let params =
                json!({ "progressToken": id.number(), "progress": step, "message": message });
            self.receive_progress(Progress::new(Part::copy_of(Json::trusted(
                &params.to_string(),
            ))));
        }
    }

    /// Puts a task's new input requests to the application, and withdraws those that it has no more.
    fn ask_for_task(
        &mut self,
        id: CallId,
        snapshot: &Snapshot,
        result: Json<'_>,
    ) -> Result<(), String> {
        let (Some(task), Some(call)) = (self.tasks.get_mut(&id), self.calls.get(id)) else {
            return Ok(());
        };
        let mut requests = match snapshot.status {
            Status::InputRequired => input_requests(id, result, self.config.max_in_flight)?,
            _ => Vec::new(),
        };
        let is_open = |key: &str| requests.iter().any(|(open, _)| open == key);
        self.questions
            .withdraw_round_except(id, is_open, &mut self.outbox);

        requests.retain(|(key, _)| task.note_asked(key));
        if requests.is_empty() {
            return Ok(());
        }
        call.count_input_round(self.config.max_input_rounds)?;
        for (key, request) in requests {
            self.questions
                .ask(request, AnswerTo::Round(id, key), &mut self.outbox);
        }
        Ok(())
    }
}

/// Saving and restoring.
impl Protocol {
    pub(super) fn save_task(&self, id: CallId, call: &Call) -> Option<SavedTask> {
        Some(self.tasks.get(&id)?.save(id, call.progress()))
    }

    pub(super) fn restore_task(&mut self, saved: SavedTask) {
        let id = saved.call;
        let request = Request::default().with_progress();
        let mut call = Call::new(request, Role::Application, &self.config, &mut self.clock);
        call.become_task();
        call.note_progress(self.clock.now(), saved.progress);
        self.calls.insert(id, call);
        self.tasks
            .insert(id, Task::restored(saved, self.clock.now()));
        self.calls.enqueue(id);
    }
}

fn read_snapshot(reply: &Reply) -> Result<Snapshot, Error> {
    reply
        .parse()
        .map_err(|fault| Error::BadReply(format!("the call's task: {fault}")))
}

fn json_of(raw: &Raw) -> Json<'_> {
    Json::from(&**raw)
}

/// Whether the same request about a task may work later.
fn may_pass(error: &Error) -> bool {
    match error {
        Error::Unreachable(_) | Error::OutcomeUnknown(_) => true,
        Error::Http(refusal) => refusal.is_transient(),
        Error::Rpc(error) => !FINAL_ERRORS.contains(&error.code),
        _ => false,
    }
}
