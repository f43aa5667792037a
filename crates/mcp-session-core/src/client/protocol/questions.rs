//! What the server has asked the application, and still waits for: by a request of its own, or in
//! 2026-07-28 by an input-required result.

use std::collections::BTreeMap;

use super::outbox::Outbox;
use crate::Json;
use crate::client::message::Part;
use crate::client::{CallId, Output, RequestId, ServerRequest};
use crate::id_key::IdKey;

#[derive(Debug, Default)]
pub(super) struct Questions(BTreeMap<RequestId, (ServerRequest, AnswerTo)>);

#[derive(Debug)]
pub(super) enum AnswerTo {
    /// The server's request with this ID.
    Request(Part, IdKey),
    /// This key of the call's `inputResponses`.
    Round(CallId, String),
}

impl AnswerTo {
    pub(super) fn request(id: Part) -> Self {
        let key = IdKey::of(id.json());
        Self::Request(id, key)
    }

    fn is_round_of(&self, id: CallId) -> bool {
        matches!(self, Self::Round(call, _) if *call == id)
    }
}

impl Questions {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the call `id` may be waiting for an answer. On a shared stream there is no telling which
    /// call asks.
    pub(super) fn may_hold_up(&self, id: CallId) -> bool {
        let mut askers = self.0.values().map(|(request, _)| request.call());
        askers.any(|asker| asker.is_none_or(|asker| asker == id))
    }

    pub(super) fn has_round(&self, id: CallId) -> bool {
        self.0
            .values()
            .any(|(_, answer_to)| answer_to.is_round_of(id))
    }

    /// The server's own requests, each with its ID.
    pub(super) fn requests(&self) -> Vec<(Part, ServerRequest)> {
        let requests = self
            .0
            .values()
            .filter_map(|(request, answer_to)| match answer_to {
                AnswerTo::Request(id, _) => Some((id.clone(), request.clone())),
                AnswerTo::Round(..) => None,
            });
        requests.collect()
    }

    pub(super) fn ask(&mut self, request: ServerRequest, answer_to: AnswerTo, outbox: &mut Outbox) {
        let id = RequestId::new(outbox.next_serial());
        outbox.output(Output::Request(id, request.clone()));
        self.0.insert(id, (request, answer_to));
    }

    pub(super) fn take(&mut self, id: RequestId) -> Option<(ServerRequest, AnswerTo)> {
        self.0.remove(&id)
    }

    pub(super) fn withdraw_request(&mut self, cancelled: Json<'_>, outbox: &mut Outbox) {
        let cancelled = IdKey::of(cancelled);
        let is_cancelled = |answer_to: &AnswerTo| matches!(answer_to, AnswerTo::Request(_, key) if *key == cancelled);
        self.withdraw(is_cancelled, outbox);
    }

    /// A request can be answered only in the session that it came from.
    pub(super) fn withdraw_all_requests(&mut self, outbox: &mut Outbox) {
        self.withdraw(
            |answer_to| matches!(answer_to, AnswerTo::Request(..)),
            outbox,
        );
    }

    pub(super) fn withdraw_round(&mut self, id: CallId, outbox: &mut Outbox) {
        self.withdraw(|answer_to| answer_to.is_round_of(id), outbox);
    }

    /// Withdraws the questions of a call whose keys the server has no more.
    #[cfg(feature = "tasks")]
    pub(super) fn withdraw_round_except(
        &mut self,
        id: CallId,
        is_open: impl Fn(&str) -> bool,
        outbox: &mut Outbox,
    ) {
        let is_gone = |answer_to: &AnswerTo| match answer_to {
            AnswerTo::Round(call, key) => *call == id && !is_open(key),
            AnswerTo::Request(..) => false,
        };
        self.withdraw(is_gone, outbox);
    }

    fn withdraw(&mut self, is_unwanted: impl Fn(&AnswerTo) -> bool, outbox: &mut Outbox) {
        self.0.retain(|id, (_, answer_to)| {
            let is_unwanted = is_unwanted(answer_to);
            if is_unwanted {
                outbox.output(Output::RequestWithdrawn(*id));
            }
            !is_unwanted
        });
    }
}
