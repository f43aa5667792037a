//! Asking the client for input, in the same way for every revision.

use serde_json::{Map, Value, json};

use crate::Json;
use crate::jsonrpc::RpcError;

/// What a call needs from the client before it can finish.
///
/// A handler returns this in place of a result, and **is called again from the start** once the client
/// has answered, with [`Call::input`](super::Call::input) and [`Call::state`](super::Call::state) set. So
/// it asks first and acts afterwards. In 2026-07-28 the client retries the call; in a session the
/// requests travel on the call's stream.
///
/// ```
/// use mcp_session_core::server::{Call, Input, Reply};
/// use serde_json::json;
///
/// fn list_roots(call: &Call) -> Reply {
///     match call.input("roots") {
///         Some(roots) => Reply::text(roots.text().to_owned()),
///         None => Input::new().roots("roots").into(),
///     }
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// Each key's `{"method", "params"}`.
    pub(super) requests: Map<String, Value>,
    pub(super) state: Option<String>,
}

impl Input {
    /// Asks for nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks the user, with the parameters of `elicitation/create`.
    #[must_use]
    pub fn elicit(self, key: &str, params: Value) -> Self {
        self.request(key, "elicitation/create", params)
    }

    /// Asks the client's model, with the parameters of `sampling/createMessage`.
    #[must_use]
    pub fn sample(self, key: &str, params: Value) -> Self {
        self.request(key, "sampling/createMessage", params)
    }

    /// Asks for the client's roots.
    #[must_use]
    pub fn roots(self, key: &str) -> Self {
        self.request(key, "roots/list", json!({}))
    }

    /// Asks with any method.
    #[must_use]
    pub fn request(mut self, key: &str, method: &str, params: Value) -> Self {
        self.requests
            .insert(key.into(), json!({ "method": method, "params": params }));
        self
    }

    /// Carries `state` to the next round. The client can neither read nor change it, but it can present
    /// it more than once until [`Limits::input_timeout`](super::Limits::input_timeout).
    #[must_use]
    pub fn state(self, state: impl Into<String>) -> Self {
        Self {
            state: Some(state.into()),
            ..self
        }
    }

    /// Each request's key, method and parameters as JSON text.
    pub(super) fn each(&self) -> impl Iterator<Item = (&str, &str, String)> {
        let requests = self.requests.iter();
        requests.map(|(key, request)| {
            (
                &**key,
                request["method"].as_str().unwrap_or_default(),
                request["params"].to_string(),
            )
        })
    }

    pub(super) fn check_capabilities(&self, declared: Json<'_>) -> Result<(), RpcError> {
        let mut required = Map::new();
        for (_, method, params) in self.each() {
            if let Some((name, feature)) =
                missing_capability(declared, method, Json::trusted(&params))
            {
                let capability = required.entry(name).or_insert(json!({}));
                if let Some(feature) = feature {
                    capability[feature] = json!({});
                }
            }
        }
        if required.is_empty() {
            return Ok(());
        }
        let required = Value::from(required);
        let message =
            format!("this call needs capabilities that the client did not declare: {required}");
        Err(RpcError::new(RpcError::MISSING_CAPABILITY, message)
            .with_data(json!({ "requiredCapabilities": required })))
    }
}

/// The capability, and the feature within it, that a request needs and the client lacks.
pub(super) fn missing_capability(
    declared: Json<'_>,
    method: &str,
    params: Json<'_>,
) -> Option<(&'static str, Option<&'static str>)> {
    let (name, feature) = match method {
        "roots/list" => ("roots", None),
        "sampling/createMessage" => ("sampling", has(params, "tools").then_some("tools")),
        "elicitation/create" => ("elicitation", elicitation_mode(declared, params)),
        _ => return None,
    };
    let is_declared = match (declared.get(name), feature) {
        (Some(capability), Some(feature)) => has(capability, feature),
        (Some(capability), None) => !capability.is_null(),
        (None, _) => false,
    };
    (!is_declared).then_some((name, feature))
}

/// The mode that the client must have named. A bare `elicitation` capability means forms, so `form` must
/// be named only by a client that names `url`.
fn elicitation_mode(declared: Json<'_>, params: Json<'_>) -> Option<&'static str> {
    if params.get("mode").and_then(Json::string).as_deref() == Some("url") {
        return Some("url");
    }
    has(declared.get("elicitation")?, "url").then_some("form")
}

fn has(object: Json<'_>, key: &str) -> bool {
    object.get(key).is_some_and(|value| !value.is_null())
}
