//! What a handler's outcome means to its task.

use std::collections::BTreeMap;
use std::fmt;

use super::task::{Outcome, WRAPPING_BYTES};
use super::wire::{self, Raw};
use crate::json::JsonWriter;
use crate::server::{Call, Gate, Reply};
use crate::{Json, RpcError, Time};

/// What the handler of a task has returned, for [`Tasks::handle_return`](super::Tasks::handle_return). Making
/// one encodes the result, so a host does that outside its locks.
pub struct Returned(pub(super) Step);

pub(super) enum Step {
    End(Outcome),
    Ask(BTreeMap<String, Raw>, Retry),
}

impl Returned {
    /// Reads the response that `call` would have had if it were no task.
    pub fn new(now: Time, gate: &Gate, call: &Call, returned: Result<Reply, RpcError>) -> Self {
        let state = returned.as_ref().ok().and_then(Reply::input_state);
        let state = state.map(String::from);
        let mut line = Vec::new();
        gate.encode(now, call, returned, &mut line);
        let room = gate
            .config()
            .limits
            .message_bytes
            .saturating_sub(WRAPPING_BYTES);
        let step = if line.len() > room {
            Err(RpcError::internal(
                "the result and its task are larger than the server's `limits.message_bytes`",
            ))
        } else {
            let response = str::from_utf8(line.trim_ascii_end()).expect("only text was written");
            read_response(Json::trusted(response), state)
        };
        Self(step.unwrap_or_else(|error| Step::End(Outcome::error(&error))))
    }
}

fn read_response(response: Json<'_>, state: Option<String>) -> Result<Step, RpcError> {
    let Some(result) = response.get("result") else {
        let error = response.get("error").unwrap_or(Json::EMPTY_OBJECT);
        return Ok(Step::End(Outcome::Failed(wire::raw(error))));
    };
    match result.get("resultType").and_then(Json::string).as_deref() {
        Some("input_required") => {
            let mut requests = BTreeMap::new();
            let asked = result.get("inputRequests").unwrap_or(Json::EMPTY_OBJECT);
            asked.for_each_member(|key, request| {
                requests.insert(key.to_owned(), wire::raw(request));
            });
            let retry = Retry {
                has_questions: !requests.is_empty(),
                request_state: result.get("requestState").map(wire::raw),
                state,
            };
            Ok(Step::Ask(requests, retry))
        }
        Some(wire::CREATED) => Err(RpcError::internal(
            "the handler made a task of a call that was one already: give its tool the task policy `Never`",
        )),
        _ => Ok(Step::End(Outcome::Completed(wire::raw(result)))),
    }
}

impl fmt::Debug for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Returned").finish_non_exhaustive()
    }
}

/// The way to run a handler again that has asked for input. The server plays the part that the client would
/// have played without a task.
pub struct Retry {
    has_questions: bool,
    /// What a client would have sent back.
    request_state: Option<Raw>,
    /// The [`Input::state`](crate::server::Input::state) that is sealed in that.
    state: Option<String>,
}

impl Retry {
    /// Whether there are answers to wait for. A handler may also ask only to be called again.
    pub fn has_questions(&self) -> bool {
        self.has_questions
    }

    /// The request of `call`, sent again with [`answers`](super::Tasks::take_answers).
    pub fn into_call(self, call: &Call, answers: Option<&str>) -> Result<Call, RpcError> {
        let mut params = Vec::new();
        params.text("{");
        call.params().for_each_member(|key, value| {
            if !matches!(key, "inputResponses" | "requestState") {
                params.string(key).text(":").json(value).text(",");
            }
        });
        if let Some(answers) = answers {
            params.text(r#""inputResponses":"#).text(answers).text(",");
        }
        if let Some(request_state) = &self.request_state {
            let request_state = request_state.get();
            params
                .text(r#""requestState":"#)
                .text(request_state)
                .text(",");
        }
        params.pop_if(|last| *last == b',');
        params.text("}");
        let params = String::from_utf8(params).expect("only text was written");
        call.sent_again(&params, self.state)
    }
}

impl fmt::Debug for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry").finish_non_exhaustive()
    }
}
