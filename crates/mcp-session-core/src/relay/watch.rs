//! Subscribes to a 2026-07-28 server on behalf of a session, whose client cannot send `subscriptions/listen`.

use std::collections::BTreeMap;

use super::outlets::Outlets;
use super::{ClientRequest, JsonText, Upstream, rewrite};
use crate::client::{CallId, Error, Reply, Subscription};
use crate::{Json, RpcError};

/// The most that the URIs of one session's subscriptions may add up to.
const MAX_URI_BYTES: usize = 256 * 1024;

#[derive(Debug)]
pub(super) struct Watch<H> {
    wanted: Subscription,
    /// Each `resources/subscribe` that waits for the server's acknowledgement, with its URI.
    pending: BTreeMap<CallId, (H, String)>,
}

impl<H: Clone> Watch<H> {
    /// A session hears of changes to lists without asking, so this subscribes to them at once.
    pub(super) fn start(outlets: &mut Outlets<H, impl Upstream>) -> Self {
        let wanted = outlets.list_changes();
        outlets.upstream().subscribe(wanted.clone());
        Self {
            wanted,
            pending: BTreeMap::new(),
        }
    }

    /// Takes `resources/subscribe` or `resources/unsubscribe`.
    pub(super) fn handle_request(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        if !outlets.server_declares("resources", "subscribe") {
            return outlets.fail(handle, &RpcError::method_not_found(request.method));
        }
        let Some(uri) = request.params.get("uri").and_then(Json::string) else {
            return outlets.fail(handle, &RpcError::invalid_params("`uri` must be a string"));
        };
        if request.method == "resources/unsubscribe" {
            self.remove(outlets, &uri);
            return outlets.respond_empty(handle);
        }
        self.wanted.uris.retain(|known| *known != uri);
        let bytes: usize = self.wanted.uris.iter().map(String::len).sum();
        if bytes + uri.len() > MAX_URI_BYTES {
            return outlets.fail(
                handle,
                &RpcError::invalid_params("the session has too many subscriptions"),
            );
        }
        self.wanted.uris.push(uri.to_string());
        let call = outlets.upstream().subscribe(self.wanted.clone());
        self.pending.insert(call, (handle, uri.into_owned()));
    }

    /// Takes the outcome of a call, which may be one of its own.
    pub(super) fn handle_finished(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: CallId,
        finished: &Result<Reply, Error>,
    ) {
        let Some((handle, uri)) = self.pending.remove(&call) else {
            return;
        };
        let agreed = rewrite::outcome(finished).and_then(|acknowledgement| {
            let agreed = acknowledgement
                .get("notifications")
                .and_then(|agreed| agreed.parse::<Subscription>().ok());
            if agreed.is_some_and(|agreed| agreed.uris.contains(&uri)) {
                return Ok(Json::EMPTY_OBJECT.into());
            }
            Err(JsonText::of(&RpcError::invalid_params(
                "the server does not report changes to this resource",
            )))
        });
        if agreed.is_err() {
            self.remove(outlets, &uri);
        }
        outlets.respond(handle, agreed);
    }

    /// The requests that have no response yet.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &H> {
        self.pending.values().map(|(handle, _)| handle)
    }

    fn remove(&mut self, outlets: &mut Outlets<H, impl Upstream>, uri: &str) {
        self.wanted.uris.retain(|known| known != uri);
        outlets.upstream().subscribe(self.wanted.clone());
    }
}
