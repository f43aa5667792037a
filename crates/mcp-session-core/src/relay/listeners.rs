//! Serves `subscriptions/listen` from an older server, which reports list changes unasked and has
//! `resources/subscribe` for the rest.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::outlets::{self, Caller, Outlets};
use super::{Action, ClientRequest, JsonText, Upstream, rewrite};
use crate::client::{CallId, Subscription};
use crate::jsonrpc::meta;
use crate::{Json, RpcError};

/// Each URI costs a request to the server.
const MAX_URIS: usize = 1024;

#[derive(Debug)]
pub(super) struct Listeners<H>(Vec<Listener<H>>);

#[derive(Debug)]
struct Listener<H> {
    caller: Caller<H>,
    /// What it asked for, less what the server does not offer.
    filter: Subscription,
    /// The server's answers that it waits for, with the URI of each. It is ready when there are none.
    pending: BTreeMap<CallId, String>,
    /// Whether its client has had the acknowledgement, from this back end or an earlier one.
    is_acknowledged: bool,
}

impl<H: Clone + PartialEq> Listeners<H> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn callers(&self) -> impl Iterator<Item = &Caller<H>> {
        self.0.iter().map(|listener| &listener.caller)
    }

    pub(super) fn add(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        let filter = match offered_part(outlets, request) {
            Ok(filter) => filter,
            Err(error) => return outlets.fail(handle, &error),
        };
        let mut pending = BTreeMap::new();
        for uri in &filter.uris {
            let call = outlets.send("resources/subscribe", about(uri).json());
            pending.insert(call, uri.clone());
        }
        let mut listener = Listener {
            caller: Caller::new(handle, request),
            filter,
            pending,
            is_acknowledged: request.is_acknowledged,
        };
        listener.begin_if_ready(outlets);
        self.0.push(listener);
    }

    pub(super) fn cancel(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: &H,
        reason: Option<&str>,
    ) {
        let Some(index) = self.callers().position(|caller| caller.handle == *handle) else {
            return;
        };
        let listener = self.0.remove(index);
        for uri in &listener.filter.uris {
            if !self.0.iter().any(|other| other.filter.uris.contains(uri)) {
                outlets.send("resources/unsubscribe", about(uri).json());
            }
        }
        outlets.confirm_cancellation(listener.caller.handle, reason);
    }

    /// Takes the outcome of a call, which may be one of its own.
    pub(super) fn handle_finished(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: CallId,
        succeeded: bool,
    ) {
        for listener in &mut self.0 {
            if let Some(uri) = listener.pending.remove(&call) {
                if !succeeded {
                    listener.filter.uris.retain(|agreed| *agreed != uri);
                }
                return listener.begin_if_ready(outlets);
            }
        }
    }

    /// Passes a change on to those who asked for it.
    pub(super) fn handle_change(
        &self,
        outlets: &mut Outlets<H, impl Upstream>,
        method: &str,
        params: Json<'_>,
    ) {
        let uri = params.get("uri").and_then(Json::string).unwrap_or_default();
        for listener in self.ready() {
            let is_wanted = match method {
                outlets::RESOURCE_UPDATED => listener
                    .filter
                    .uris
                    .iter()
                    .any(|watched| is_within(&uri, watched)),
                _ => outlets::list_notifications(&listener.filter).any(|wanted| wanted == method),
            };
            if is_wanted {
                listener.notify(outlets, method, params);
            }
        }
    }

    /// Tells each listener that all that it watches may have changed. Call it when the relay may have missed
    /// some of the server's notifications.
    pub(super) fn announce_everything(&self, outlets: &mut Outlets<H, impl Upstream>) {
        for listener in self.ready() {
            listener.announce_everything(outlets);
        }
    }

    /// Sends the listeners on to the back end that will serve their clients' calls, since that is where
    /// changes will happen.
    pub(super) fn move_all(&mut self, outlets: &mut Outlets<H, impl Upstream>) {
        for listener in self.0.drain(..) {
            outlets.act(Action::Move {
                handle: listener.caller.handle,
                is_acknowledged: listener.is_acknowledged,
            });
        }
    }

    pub(super) fn fail_all(&mut self, outlets: &mut Outlets<H, impl Upstream>, error: &RpcError) {
        for listener in self.0.drain(..) {
            outlets.fail(listener.caller.handle, error);
        }
    }

    fn ready(&self) -> impl Iterator<Item = &Listener<H>> {
        self.0.iter().filter(|listener| listener.pending.is_empty())
    }
}

impl<H: Clone> Listener<H> {
    fn begin_if_ready(&mut self, outlets: &mut Outlets<H, impl Upstream>) {
        if !self.pending.is_empty() {
            return;
        }
        // It has moved here, and this back end may differ from the last in anything.
        if self.is_acknowledged {
            return self.announce_everything(outlets);
        }
        self.is_acknowledged = true;
        // An acknowledgement leaves out what is not delivered.
        let mut agreed: Map<String, Value> =
            serde_json::from_value(json!(self.filter)).unwrap_or_default();
        agreed.retain(|_, value| *value != false && *value != json!([]));
        let params = JsonText::of(&json!({ "notifications": agreed }));
        self.notify(
            outlets,
            "notifications/subscriptions/acknowledged",
            params.json(),
        );
    }

    fn announce_everything(&self, outlets: &mut Outlets<H, impl Upstream>) {
        for method in outlets::list_notifications(&self.filter) {
            self.notify(outlets, method, Json::EMPTY_OBJECT);
        }
        for uri in &self.filter.uris {
            self.notify(outlets, outlets::RESOURCE_UPDATED, about(uri).json());
        }
    }

    fn notify(&self, outlets: &mut Outlets<H, impl Upstream>, method: &str, params: Json<'_>) {
        let params = rewrite::edit_meta(params, meta::SUBSCRIPTION_ID, Some(self.caller.id.json()));
        outlets.notify(self.caller.route(), method.to_owned(), params);
    }
}

/// The part of a request's filter that the server's capabilities cover.
fn offered_part<H: Clone>(
    outlets: &Outlets<H, impl Upstream>,
    request: &ClientRequest<'_>,
) -> Result<Subscription, RpcError> {
    let filter = request
        .params
        .get("notifications")
        .filter(|filter| filter.is_object());
    let mut filter: Subscription = filter
        .ok_or_else(|| RpcError::invalid_params("`notifications` must be an object"))?
        .parse()
        .map_err(|error| RpcError::invalid_params(format_args!("`notifications`: {error}")))?;
    if filter.uris.len() > MAX_URIS {
        return Err(RpcError::invalid_params(format_args!(
            "a subscription may name {MAX_URIS} resources"
        )));
    }
    let offered = outlets.list_changes();
    filter.tools &= offered.tools;
    filter.prompts &= offered.prompts;
    filter.resources &= offered.resources;
    if !outlets.server_declares("resources", "subscribe") {
        filter.uris.clear();
    }
    Ok(filter)
}

fn about(uri: &str) -> JsonText {
    JsonText::of(&json!({ "uri": uri }))
}

/// A server may report a part of the resource that was subscribed to.
fn is_within(uri: &str, watched: &str) -> bool {
    uri.strip_prefix(watched).is_some_and(|rest| {
        rest.is_empty() || watched.ends_with('/') || rest.starts_with(['/', '#', '?'])
    })
}
