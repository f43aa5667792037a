//! The server's open requests to the client of a session, and the stream that each travels on.

use std::collections::BTreeMap;

use super::link::Link;
use super::{Action, JsonText, Route, Upstream, rewrite};
use crate::client::{CallId, RequestId, ServerRequest};
use crate::{Json, RpcError};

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
        link: &mut Link<H, impl Upstream>,
        id: RequestId,
        request: ServerRequest,
        carrier: Option<(CallId, H)>,
    ) {
        let (carrier, handle) = carrier.unzip();
        let params = params_for_session(id, &request);
        let route = handle.map_or(Route::Session, Route::Call);
        link.act(Action::Ask(route, id, request.method().to_owned(), params));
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
        link: &mut Link<H, impl Upstream>,
        call: CallId,
        handle: &H,
    ) {
        for (id, request) in self.take_from(link, None) {
            self.ask(link, id, request, Some((call, handle.clone())));
        }
    }

    /// Answers the questions of a call that the client has cancelled.
    pub(super) fn cancel_for<H: Clone>(&mut self, link: &mut Link<H, impl Upstream>, call: CallId) {
        for (id, _) in self.take_from(link, Some(call)) {
            let error = RpcError::new(RpcError::CANCELLED, "the client cancelled the call");
            link.upstream().respond(id, Err(error));
        }
    }

    fn take_from<H: Clone>(
        &mut self,
        link: &mut Link<H, impl Upstream>,
        carrier: Option<CallId>,
    ) -> Vec<(RequestId, ServerRequest)> {
        let mut taken = Vec::new();
        self.0.retain(|&id, question| {
            let stays = question.carrier != carrier;
            if !stays {
                link.act(Action::Withdraw(id));
                taken.push((id, question.request.clone()));
            }
            stays
        });
        taken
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
