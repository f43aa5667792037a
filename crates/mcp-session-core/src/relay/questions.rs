//! The server's open requests to the client of a session, and the stream that each travels on.

use std::collections::BTreeMap;

use super::outlets::Outlets;
use super::{Action, JsonText, Route, Upstream, rewrite};
use crate::Json;
use crate::client::{CallId, RequestId, ServerRequest};

#[derive(Debug, Default)]
pub(super) struct Questions(BTreeMap<RequestId, Question>);

#[derive(Debug)]
struct Question {
    request: ServerRequest,
    /// The call on whose stream it was sent. Otherwise it is on the session's.
    carrier: Option<CallId>,
}

impl Questions {
    /// Sends a question on the stream of `carrier`, or else on the session's.
    pub(super) fn ask<H: Clone>(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: RequestId,
        request: ServerRequest,
        carrier: Option<(CallId, H)>,
    ) {
        let (carrier, handle) = carrier.unzip();
        let params = params_for_session(id, &request);
        let route = handle.map_or(Route::Session, Route::Call);
        outlets.act(Action::Ask(route, id, request.method().to_owned(), params));
        self.0.insert(id, Question { request, carrier });
    }

    /// Closes a question, and gives it with the call that carried it.
    pub(super) fn remove(&mut self, id: RequestId) -> Option<(ServerRequest, Option<CallId>)> {
        let question = self.0.remove(&id)?;
        Some((question.request, question.carrier))
    }

    /// Moves the questions that wait for a listen stream to a call's, since the client may never open one.
    pub(super) fn move_to_call<H: Clone>(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: CallId,
        handle: &H,
    ) {
        let mut waiting = Vec::new();
        for (&id, question) in &self.0 {
            if question.carrier.is_none() {
                waiting.push((id, question.request.clone()));
            }
        }
        for (id, request) in waiting {
            outlets.act(Action::Withdraw(id));
            self.ask(outlets, id, request, Some((call, handle.clone())));
        }
    }
}

/// 2025-11-25 requires an `elicitationId` with a URL, and 2026-07-28 has none.
fn params_for_session(id: RequestId, request: &ServerRequest) -> JsonText {
    let params = request.params();
    let is_by_url = request.method() == "elicitation/create"
        && params.get("mode").and_then(Json::string).as_deref() == Some("url");
    if !is_by_url || params.get("elicitationId").is_some() {
        return params.into();
    }
    let name = JsonText::of(&format!("{id:?}"));
    rewrite::edit(params, &[("elicitationId", Some(name.json()))])
}
