//! Turns an older server's requests into the input rounds of 2026-07-28.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::outlets::Outlets;
use super::{ClientRequest, JsonText, Upstream, rewrite};
use crate::client::{CallId, RequestId, ServerRequest};
use crate::entropy::Entropy;
use crate::{Json, RpcError, Seed};

/// The server's open requests.
#[derive(Debug)]
pub(super) struct Rounds {
    questions: BTreeMap<RequestId, Question>,
    asked: u64,
    entropy: Entropy,
}

#[derive(Debug)]
struct Question {
    /// Its key in `inputRequests` and `inputResponses`.
    key: String,
    request: ServerRequest,
    /// The call whose rounds it is part of. Without one, it waits for the next call.
    call: Option<CallId>,
}

impl Rounds {
    pub(super) fn new(seed: Seed) -> Self {
        Self {
            questions: BTreeMap::new(),
            asked: 0,
            entropy: Entropy::new(seed),
        }
    }

    pub(super) fn add(&mut self, id: RequestId, request: ServerRequest, call: Option<CallId>) {
        self.asked += 1;
        let key = format!("input-{}", self.asked);
        self.questions.insert(id, Question { key, request, call });
    }

    pub(super) fn withdraw(&mut self, id: RequestId) {
        self.questions.remove(&id);
    }

    /// Whether the server has ever asked anything.
    pub(super) fn has_begun(&self) -> bool {
        self.asked > 0
    }

    /// Whether a question waits for a call to carry it.
    pub(super) fn has_unassigned(&self) -> bool {
        self.questions
            .values()
            .any(|question| question.call.is_none())
    }

    /// Gives `call` the questions that wait for one.
    pub(super) fn assign_to(&mut self, call: CallId) {
        for question in self.questions.values_mut() {
            question.call.get_or_insert(call);
        }
    }

    /// The result that asks the client all of a call's open questions, and the `requestState` in it.
    pub(super) fn begin(&mut self, call: CallId) -> Option<(JsonText, JsonText)> {
        let mut requests = JsonText::from(Json::EMPTY_OBJECT);
        for question in self
            .questions
            .values()
            .filter(|question| question.call == Some(call))
        {
            let method = JsonText::of(&question.request.method());
            let members = [
                ("method", Some(method.json())),
                ("params", Some(question.request.params())),
            ];
            let request = rewrite::edit(Json::EMPTY_OBJECT, &members);
            requests = rewrite::edit(requests.json(), &[(&question.key, Some(request.json()))]);
        }
        if requests.json() == Json::EMPTY_OBJECT {
            return None;
        }
        // The state is only a name for the call, so it needs no seal, but it must be unguessable.
        let state = JsonText::of(&URL_SAFE_NO_PAD.encode(self.entropy.draw::<18>()));
        let result = rewrite::edit(
            Json::trusted(r#"{"resultType":"input_required"}"#),
            &[
                ("inputRequests", Some(requests.json())),
                ("requestState", Some(state.json())),
            ],
        );
        Some((result, state))
    }

    /// Gives the server the answers in a retry. A question without one stays open.
    pub(super) fn answer<H: Clone>(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: CallId,
        retry: &ClientRequest<'_>,
    ) {
        let responses = retry
            .params
            .get("inputResponses")
            .unwrap_or(Json::EMPTY_OBJECT);
        self.questions
            .retain(|&id, question| match responses.get(&question.key) {
                Some(answer) if question.call == Some(call) => {
                    outlets.upstream().respond(id, Ok(answer));
                    false
                }
                _ => true,
            });
    }

    /// Tells the server that the questions of `call`, or those of no call, will get no answer.
    pub(super) fn refuse<H: Clone>(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: Option<CallId>,
    ) {
        self.questions.retain(|&id, question| {
            if question.call == call {
                outlets.upstream().respond(id, Err(unanswerable()));
            }
            question.call != call
        });
    }
}

pub(super) fn unanswerable() -> RpcError {
    RpcError::internal(
        "the client has no session, so it can be asked only during a call that waits for the answer",
    )
}
