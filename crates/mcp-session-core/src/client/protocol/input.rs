//! What the server asks of the client: by a request of its own, or in 2026-07-28 by an input-required result.

use super::Protocol;
use crate::client::message::{Message, Part};
use crate::client::request::{close_object, member};
use crate::client::{CallId, Error, Output, Reply, RequestId, ServerRequest};
use crate::json::JsonWriter;
use crate::jsonrpc::write;
use crate::{Excerpt, Json, RpcError};

/// A question that the application has yet to answer.
#[derive(Debug)]
pub(super) struct Open {
    pub(super) request: ServerRequest,
    pub(super) answer_to: AnswerTo,
}

#[derive(Debug)]
pub(super) enum AnswerTo {
    /// The server's request with this ID.
    Request(Part),
    /// This key of the call's `inputResponses`.
    Round(CallId, String),
}

impl Open {
    pub(super) fn is_in_session(&self) -> bool {
        matches!(self.answer_to, AnswerTo::Request(_))
    }

    pub(super) fn is_input_for(&self, id: CallId) -> bool {
        matches!(self.answer_to, AnswerTo::Round(call, _) if call == id)
    }

    /// On a shared stream there is no telling which call asks.
    pub(super) fn may_hold_up(&self, id: CallId) -> bool {
        self.request.call.is_none_or(|call| call == id)
    }
}

impl Protocol {
    pub(super) fn receive_request(&mut self, message: &Message, call: Option<CallId>) {
        let Some(id) = message.id() else { return };
        // A server that does not take its answers gets no more of them.
        if self.is_stateless()
            || self.undelivered_controls >= self.config.max_in_flight.saturating_mul(2)
        {
            return;
        }
        if message.method() == "ping" {
            return self.send_answer(id, Ok(Json::EMPTY_OBJECT));
        }
        if self.open.len() >= self.config.max_in_flight {
            return self.send_answer(
                id,
                Err(RpcError::internal("the client has too many requests open")),
            );
        }
        let request = ServerRequest {
            call,
            method: message.method().into(),
            params: message.shared_params(),
        };
        self.ask(request, AnswerTo::Request(Part::copy_of(id)));
    }

    pub(super) fn ask(&mut self, request: ServerRequest, answer_to: AnswerTo) {
        let id = RequestId(self.next_serial());
        self.outputs.push_back(Output::Request(id, request.clone()));
        self.open.insert(id, Open { request, answer_to });
    }

    pub(super) fn begin_round(&mut self, id: CallId, reply: &Reply) {
        let Some(call) = self.calls.get_mut(&id) else {
            return;
        };
        call.rounds += 1;
        call.request.round.clear();
        if let Some(state) = reply
            .json()
            .get("requestState")
            .filter(|state| !state.is_null())
        {
            member(&mut call.request.round, "requestState", state);
        }
        let (limit, mut asked) = (self.config.max_in_flight, Vec::new());
        let mut fault = (call.rounds > self.config.max_input_rounds).then(|| {
            format!(
                "it asked for input more than {} times",
                self.config.max_input_rounds
            )
        });
        reply
            .json()
            .get("inputRequests")
            .unwrap_or(Json::EMPTY_OBJECT)
            .for_each_member(
                |key, request| match request.get("method").and_then(Json::string) {
                    _ if asked.len() == limit => {
                        fault = Some(format!("it asked for more than {limit} inputs at once"))
                    }
                    None => {
                        fault = Some(format!("the input request {} has no method", Excerpt(key)))
                    }
                    Some(method) => {
                        let params =
                            Part::copy_of(request.get("params").unwrap_or(Json::EMPTY_OBJECT));
                        asked.push((
                            key.to_owned(),
                            ServerRequest {
                                call: Some(id),
                                method: method.into(),
                                params,
                            },
                        ));
                    }
                },
            );
        if asked.is_empty() && call.request.round.is_empty() {
            fault.get_or_insert_with(|| {
                "it requires input, but has no `inputRequests` or `requestState`".into()
            });
        }
        match fault {
            Some(fault) => self.finish(id, Err(Error::BadReply(fault))),
            None if asked.is_empty() => self.enqueue(id),
            None => {
                call.request.round.text(r#""inputResponses":{"#);
                asked
                    .into_iter()
                    .for_each(|(key, request)| self.ask(request, AnswerTo::Round(id, key)));
            }
        }
    }

    /// Says whether the answer was still wanted.
    pub(in crate::client) fn respond(
        &mut self,
        id: RequestId,
        answer: Result<Json<'_>, RpcError>,
    ) -> bool {
        let Some(open) = self.open.remove(&id) else {
            return false;
        };
        for (_, call) in self
            .calls
            .iter_mut()
            .filter(|(id, _)| open.may_hold_up(**id))
        {
            call.extend(self.now, self.config.call_timeout);
        }
        match (open.answer_to, answer) {
            (AnswerTo::Request(id), answer) => self.send_answer(id.json(), answer),
            // `inputResponses` has no room for an error.
            (AnswerTo::Round(id, _), Err(error)) => self.finish(id, Err(Error::Input(error))),
            (AnswerTo::Round(id, key), Ok(result)) => {
                let Some(call) = self.calls.get_mut(&id) else {
                    return false;
                };
                member(&mut call.request.round, &key, result);
                if !self.open.values().any(|open| open.is_input_for(id)) {
                    close_object(&mut call.request.round);
                    call.request.round.text(",");
                    self.enqueue(id);
                }
            }
        }
        true
    }

    fn send_answer(&mut self, id: Json<'_>, answer: Result<Json<'_>, RpcError>) {
        let mut body = Vec::new();
        match answer {
            Ok(result) => write::open_result(&mut body, id).json(result).push(b'}'),
            Err(error) => write::error(&mut body, Some(id), &error),
        }
        self.send_control(body);
    }

    pub(super) fn withdraw(&mut self, cancelled: Json<'_>) {
        self.withdraw_where(
            |open| matches!(&open.answer_to, AnswerTo::Request(id) if id.json().same_id(cancelled)),
        );
    }

    pub(super) fn withdraw_where(&mut self, unwanted: impl Fn(&Open) -> bool) {
        self.open.retain(|id, open| {
            let keep = !unwanted(open);
            self.outputs
                .extend((!keep).then_some(Output::RequestWithdrawn(*id)));
            keep
        });
    }
}
