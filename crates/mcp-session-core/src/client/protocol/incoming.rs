//! Takes the server's messages, and gives it the application's answers.

use serde_json::json;

use super::Protocol;
use super::call::Role;
use super::questions::AnswerTo;
use crate::client::message::{Message, Part, number};
use crate::client::transport::Serial;
use crate::client::{
    CallId, Error, Event, Notification, Output, Progress, Reply, RequestId, ServerRequest,
};
use crate::json::JsonWriter;
use crate::jsonrpc::{Kind, meta, write};
use crate::{Excerpt, Json, RpcError};

/// The ID of each open request of the server's is compared with each of its cancellations.
const MAX_ID_BYTES: usize = 1024;

impl Protocol {
    /// `origin` is the request in whose response the message came.
    pub(super) fn receive(&mut self, message: &Message, origin: Option<Serial>, is_stale: bool) {
        match message.kind() {
            Kind::Response => self.receive_response(message, origin),
            _ if self.is_closed() => {}
            // It would be answered in the new session, where its ID means another request.
            Kind::Request if is_stale => {}
            // An answer would go out under the probe's revision, in which clients send none.
            Kind::Request if origin.is_some() && self.state.is_probing() => {}
            Kind::Request => self.receive_request(message, origin),
            Kind::Notification => self.receive_notification(message, origin),
        }
    }

    fn receive_response(&mut self, message: &Message, origin: Option<Serial>) {
        let serial = match (message.id().and_then(number), origin) {
            (Some(named), _) if self.awaits(named) => named,
            // An error in a request's own response is about that request, whatever ID it has.
            (_, Some(origin)) if message.error().is_some() => origin,
            _ => return,
        };
        self.end_message(serial, Ok(Reply::of_response(message)));
    }

    fn receive_notification(&mut self, message: &Message, origin: Option<Serial>) {
        let param = |key| message.params()?.get(key);
        match message.method() {
            "notifications/progress" => {
                self.receive_progress(Progress::new(message.shared_params()))
            }
            "notifications/cancelled" => {
                if let Some(id) = param("requestId") {
                    self.receive_cancellation(id);
                }
            }
            method => {
                // On a pipe, only this tells which `subscriptions/listen` a notification is for.
                let named = || number(param("_meta")?.get(meta::SUBSCRIPTION_ID)?);
                let origin = origin.or_else(named);
                let is_acknowledgement = method == "notifications/subscriptions/acknowledged";
                if is_acknowledgement
                    && let Some(call) = origin.and_then(|serial| self.calls.by_serial(serial))
                    && call.role() == Role::Subscription
                {
                    call.remove_timeout();
                    let agreed = Reply::new(message.shared_params());
                    return self
                        .subscriber
                        .acknowledge(agreed, self.clock.now(), &mut self.outbox);
                }
                let call = origin.and_then(|serial| self.calls.application_call(serial));
                // A subscription that was cancelled or replaced may be acknowledged afterwards.
                if is_acknowledgement && call.is_none() {
                    return;
                }
                let notification = Notification::new(call, method, message.shared_params());
                self.outbox.event(Event::Notification(notification));
            }
        }
    }

    pub(super) fn receive_progress(&mut self, progress: Progress) {
        if let Some(id) = progress.call() {
            self.report_progress(id, progress);
        }
    }

    pub(super) fn report_progress(&mut self, id: CallId, progress: Progress) {
        if let Some(call) = self.calls.get(id)
            && call.request().wants_progress()
        {
            call.note_progress(self.clock.now(), progress.progress());
            self.outbox.output(Output::Progress(id, progress));
        }
    }

    fn receive_cancellation(&mut self, id: Json<'_>) {
        // A 2026-07-28 server has no requests to cancel. This is how it ends a subscription on a pipe.
        if self.is_stateless()
            && let Some(serial) = number(id)
            && let Some(call) = self.calls.by_serial(serial)
            && call.request().method() == "subscriptions/listen"
        {
            let result =
                json!({"resultType": "complete", "_meta": {meta::SUBSCRIPTION_ID: serial}});
            return self.end_message(serial, Ok(Reply::of_value(&result)));
        }
        self.questions.withdraw_request(id, &mut self.outbox);
    }

    fn receive_request(&mut self, message: &Message, origin: Option<Serial>) {
        let Some(id) = message.id() else { return };
        let limit = self.config.max_in_flight;
        // A server that does not take its answers gets no more of them.
        if self.is_stateless() || self.outbox.undelivered_answers() >= limit.saturating_mul(2) {
            return;
        }
        if message.method() == "ping" {
            return self.send_answer(id, Ok(Json::EMPTY_OBJECT));
        }
        if id.text().len() > MAX_ID_BYTES {
            let cause = format!("`id` is longer than {MAX_ID_BYTES} bytes");
            return self.send_answer(id, Err(RpcError::new(RpcError::INVALID_REQUEST, cause)));
        }
        if self.questions.len() >= limit {
            let refusal = RpcError::internal("the client has too many requests open");
            return self.send_answer(id, Err(refusal));
        }
        let call = origin.and_then(|serial| self.calls.application_call(serial));
        let request = ServerRequest::new(call, message.method(), message.shared_params());
        let answer_to = AnswerTo::request(Part::copy_of(id));
        self.questions.ask(request, answer_to, &mut self.outbox);
    }

    /// Takes an input-required result.
    pub(super) fn begin_round(&mut self, id: CallId, reply: &Reply) {
        if let Err(fault) = self.try_round(id, reply.json()) {
            self.finish(id, Err(Error::BadReply(fault)));
        }
    }

    fn try_round(&mut self, id: CallId, result: Json<'_>) -> Result<(), String> {
        let Some(call) = self.calls.get(id) else {
            return Ok(());
        };
        let request_state = result.get("requestState").filter(|state| !state.is_null());
        let requests = input_requests(id, result, self.config.max_in_flight)?;
        if requests.is_empty() {
            let fault = "it requires input, but has no `inputRequests` or `requestState`";
            call.pause(request_state.ok_or(fault)?, &mut self.clock);
            return Ok(());
        }
        call.count_input_round(self.config.max_input_rounds)?;
        call.await_input(request_state);
        for (key, request) in requests {
            self.questions
                .ask(request, AnswerTo::Round(id, key), &mut self.outbox);
        }
        Ok(())
    }

    /// It returns `false` if the answer is no longer wanted.
    pub(in crate::client) fn respond(
        &mut self,
        id: RequestId,
        answer: Result<Json<'_>, RpcError>,
    ) -> bool {
        let Some((request, answer_to)) = self.questions.take(id) else {
            return false;
        };
        for (id, call) in self.calls.iter_mut() {
            if request.call().is_none_or(|asker| asker == id) {
                call.restart_timeout(self.clock.now());
            }
        }
        match (answer_to, answer) {
            (AnswerTo::Request(id, _), answer) => self.send_answer(id.json(), answer),
            // `inputResponses` has no room for an error.
            (AnswerTo::Round(id, _), Err(error)) => self.abort(id, Error::Input(error), None),
            #[cfg(feature = "tasks")]
            (AnswerTo::Round(id, key), Ok(response)) if self.tasks.contains_key(&id) => {
                self.answer_task(id, key, response);
            }
            (AnswerTo::Round(id, key), Ok(response)) => {
                if let Some(call) = self.calls.get(id) {
                    call.add_input(&key, response);
                }
                if !self.questions.has_round(id) {
                    self.calls.enqueue(id);
                }
            }
        }
        self.make_progress();
        true
    }

    fn send_answer(&mut self, id: Json<'_>, answer: Result<Json<'_>, RpcError>) {
        let mut body = Vec::new();
        match answer {
            Ok(result) => write::open_result(&mut body, id).json(result).push(b'}'),
            Err(error) => write::error(&mut body, Some(id), &error),
        }
        self.outbox.send_answer(body);
    }
}

/// The `inputRequests` of a result, each with its key.
pub(super) fn input_requests(
    call: CallId,
    result: Json<'_>,
    limit: usize,
) -> Result<Vec<(String, ServerRequest)>, String> {
    let mut requests = Vec::new();
    let mut fault = None;
    let members = result.get("inputRequests").unwrap_or(Json::EMPTY_OBJECT);
    members.for_each_member(
        |key, request| match request.get("method").and_then(Json::string) {
            _ if requests.len() == limit => {
                fault = Some(format!("it asked for more than {limit} inputs at once"))
            }
            None => fault = Some(format!("the input request {} has no method", Excerpt(key))),
            Some(method) => {
                let params = Part::copy_of(request.get("params").unwrap_or(Json::EMPTY_OBJECT));
                requests.push((
                    key.to_owned(),
                    ServerRequest::new(Some(call), &method, params),
                ));
            }
        },
    );
    fault.map_or(Ok(requests), Err)
}
