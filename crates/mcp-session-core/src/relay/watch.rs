//! Subscribes to a 2026-07-28 server on behalf of a session, whose client cannot send `subscriptions/listen`.

use std::collections::BTreeMap;

use super::link::Link;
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
    pub(super) fn start(link: &mut Link<H, impl Upstream>) -> Self {
        let wanted = link.list_changes();
        link.upstream().subscribe(wanted.clone());
        Self {
            wanted,
            pending: BTreeMap::new(),
        }
    }

    /// Takes `resources/subscribe` or `resources/unsubscribe`.
    pub(super) fn handle_request(
        &mut self,
        link: &mut Link<H, impl Upstream>,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        if !link.server_declares("resources", "subscribe") {
            return link.fail(handle, &RpcError::method_not_found(request.method));
        }
        let Some(uri) = request.params.get("uri").and_then(Json::string) else {
            return link.fail(handle, &RpcError::invalid_params("`uri` must be a string"));
        };
        if request.method == "resources/unsubscribe" {
            self.remove(link, &uri);
            return link.respond_empty(handle);
        }
        self.wanted.uris.retain(|known| *known != uri);
        let bytes: usize = self.wanted.uris.iter().map(String::len).sum();
        if bytes + uri.len() > MAX_URI_BYTES {
            return link.fail(
                handle,
                &RpcError::invalid_params("the session has too many subscriptions"),
            );
        }
        self.wanted.uris.push(uri.to_string());
        let call = link.upstream().subscribe(self.wanted.clone());
        self.pending.insert(call, (handle, uri.into_owned()));
    }

    /// Takes the outcome of a call, which may be one of its own.
    pub(super) fn handle_finished(
        &mut self,
        link: &mut Link<H, impl Upstream>,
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
            self.remove(link, &uri);
        }
        link.respond(handle, agreed);
    }

    /// The requests that have no response yet.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &H> {
        self.pending.values().map(|(handle, _)| handle)
    }

    fn remove(&mut self, link: &mut Link<H, impl Upstream>, uri: &str) {
        self.wanted.uris.retain(|known| known != uri);
        link.upstream().subscribe(self.wanted.clone());
    }
}
