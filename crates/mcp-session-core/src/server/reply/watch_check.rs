//! Makes one access check cover both ways to watch a resource.
//!
//! A client watches a URI with `resources/subscribe`, or in 2026-07-28 with `subscriptions/listen`. A host
//! may guard only one of the two. So once it has let a request pass, it is given the same call again, restated
//! as the other method:
//!
//! | The client sent | The host is then given |
//! |---|---|
//! | `subscriptions/listen` | a `resources/subscribe` for each URI in turn |
//! | `resources/subscribe`, a method that the host does not have | a `subscriptions/listen` for that URI |
//!
//! The first refusal is the client's response.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::RpcError;
use crate::jsonrpc::{Envelope, Payload, Text};
use crate::server::{Call, Config};

const SUBSCRIBE: &str = "resources/subscribe";
const LISTEN: &str = "subscriptions/listen";

/// The method and parameters that the host sees in place of the client's.
pub(in crate::server) struct WatchCheck {
    pub(in crate::server) request: Envelope<Text>,
    /// All the URIs that the client wants to watch.
    uris: Arc<[String]>,
    /// How many of them have been put to the host, this one included.
    checked: usize,
}

impl std::fmt::Debug for WatchCheck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WatchCheck").finish_non_exhaustive()
    }
}

/// What the host must still agree to, now that it has responded to `call` with a result or `error_code`.
#[inline]
pub(super) fn next(config: &Config, call: &Call, error_code: Option<i64>) -> Option<Call> {
    if !matches!(call.method(), SUBSCRIBE | LISTEN) {
        return None;
    }
    let is_refused = error_code.is_some_and(|code| code != RpcError::METHOD_NOT_FOUND);
    if is_refused || config.host_answers_everything || !config.declares("resources", "subscribe") {
        return None;
    }
    let check = match (call.watch_check(), call.method()) {
        (Some(last), _) => subscribe(last.uris.clone(), last.checked)?,
        (None, LISTEN) if !call.version().has_handshake() => subscribe(uris_in_filter(call)?, 0)?,
        (None, SUBSCRIBE) if error_code.is_some() => listen(call.name()?.into_owned()),
        (None, _) => return None,
    };
    Some(call.clone().with_watch_check(check))
}

fn uris_in_filter(call: &Call) -> Option<Arc<[String]>> {
    let uris = call
        .params()
        .get("notifications")?
        .get("resourceSubscriptions")?;
    uris.parse::<Vec<String>>().ok().map(Arc::from)
}

/// `None` once every URI has been checked.
fn subscribe(uris: Arc<[String]>, index: usize) -> Option<WatchCheck> {
    Some(WatchCheck {
        request: request(SUBSCRIBE, json!({ "uri": uris.get(index)? })),
        uris,
        checked: index + 1,
    })
}

fn listen(uri: String) -> WatchCheck {
    WatchCheck {
        request: request(
            LISTEN,
            json!({ "notifications": { "resourceSubscriptions": [uri] } }),
        ),
        uris: Arc::new([uri]),
        checked: 1,
    }
}

fn request(method: &str, params: Value) -> Envelope<Text> {
    let text = json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string();
    let payload = Payload::parse(Text::from(text), usize::MAX, 1).expect("it is a valid message");
    payload.messages()[0].clone()
}
