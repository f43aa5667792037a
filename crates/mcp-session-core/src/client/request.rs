//! What the application asks for, and how that is written.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::json::{Json, JsonWriter};
use crate::jsonrpc::{Field, meta};
use crate::mirror;

/// A request or notification to send.
///
/// ```
/// use std::time::Duration;
/// use mcp_session_core::client::Request;
///
/// let build = Request::tool("build", serde_json::json!({"target": "all"}))
///     .with_progress()
///     .with_timeout(Duration::from_secs(300));
/// let prompts = Request::new("prompts/list", ());
/// ```
#[derive(Clone, Default)]
pub struct Request {
    method: Cow<'static, str>,
    /// What `Mcp-Name` repeats.
    name: Option<String>,
    /// A JSON object, without the members that the next fields hold.
    params: Vec<u8>,
    /// `inputResponses` and `requestState`.
    round: Members,
    /// The application's own members of `_meta`.
    meta: Members,
    /// The members of `_meta` in which a relayed 2026-07-28 request describes its client.
    own_identity: Option<Members>,
    sets_log_level: bool,
    wants_progress: bool,
    is_notification: bool,
    is_relayed: bool,
    keeps_raw_error: bool,
    /// Whether a task that the server makes of it is its result, and is not followed.
    #[cfg(any(feature = "relay", feature = "tasks"))]
    #[cfg_attr(not(feature = "tasks"), allow(dead_code))]
    returns_task: bool,
    timeout: Option<Duration>,
    /// Reported as the call's outcome, so that the application has one place to look.
    fault: Option<Error>,
}

impl Request {
    /// A request of any method. `params` must serialise as an object, or as `null` like `()`.
    ///
    /// A progress token in `_meta` turns progress on, and is replaced by the client's own.
    pub fn new(method: impl Into<Cow<'static, str>>, params: impl Serialize) -> Self {
        let mut request = Self {
            method: method.into(),
            ..Self::default()
        };
        match serde_json::value::to_raw_value(&params) {
            Ok(params) => request.take_apart(Json::from(&*params)),
            Err(fault) => request.fault = Some(unserialisable(&fault)),
        }
        request
    }

    /// A `tools/call`. `arguments` must serialise as an object, or as `null` like `()`.
    pub fn tool(name: &str, arguments: impl Serialize) -> Self {
        let mut params = Vec::with_capacity(128);
        params
            .text(r#"{"name":"#)
            .string(name)
            .text(r#","arguments":"#);
        let start = params.len();
        let mut fault = params.value(&arguments).err().as_ref().map(unserialisable);
        if params[start..] == *b"null" {
            params.splice(start.., *b"{}");
        } else if fault.is_none() && params.get(start) != Some(&b'{') {
            fault = Some(Error::Invalid(
                "a tool's arguments must be a JSON object".into(),
            ));
        }
        params.text("}");
        Self {
            method: "tools/call".into(),
            name: Some(name.into()),
            params,
            fault,
            ..Self::default()
        }
    }

    /// A notification of any method. It finishes, with an empty result, once the server has taken it.
    pub fn notification(method: impl Into<Cow<'static, str>>, params: impl Serialize) -> Self {
        Self::new(method, params).into_notification()
    }

    /// A request that another client has made, to be passed on as it is.
    ///
    /// It has no time-out. Its result is not looked into, and a JSON-RPC error comes back as it was written:
    /// as a [`Reply`](super::Reply) with an `rpc_error`. If `_meta` has a protocol version and the server speaks
    /// 2026-07-28, the request keeps its own description of its client, and an input-required result is its
    /// result. Otherwise this client plays the input rounds.
    pub fn relayed(method: &str, params: Json<'_>) -> Self {
        let mut request = Self {
            method: method.to_owned().into(),
            is_relayed: true,
            keeps_raw_error: true,
            timeout: Some(Duration::MAX),
            ..Self::default()
        };
        request.take_apart(params);
        request
    }

    /// Has a JSON-RPC error come back as a [`Reply`](super::Reply) with an `rpc_error`, which keeps its large
    /// numbers and unknown members.
    #[must_use]
    pub fn with_raw_error(mut self) -> Self {
        self.keeps_raw_error = true;
        self
    }

    /// Says whether a task that the server makes of it is its result, and is not followed.
    #[cfg(feature = "relay")]
    pub(crate) fn with_task_as_result(mut self, returns_task: bool) -> Self {
        self.returns_task = returns_task;
        self
    }

    /// Makes it a notification.
    #[must_use]
    pub fn into_notification(mut self) -> Self {
        self.is_notification = true;
        self
    }

    /// Asks for progress notifications. Each one restarts the time-out.
    #[must_use]
    pub fn with_progress(mut self) -> Self {
        self.wants_progress = true;
        self
    }

    /// Replaces [`Config::call_timeout`](super::Config::call_timeout) for this call.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The method.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// The name of the tool or prompt, or the URI of the resource, where the method has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// A member of `_meta` that is a string.
    pub fn meta(&self, key: &str) -> Option<String> {
        let object = String::from_utf8(self.meta.clone().into_object()).ok()?;
        Some(Json::trusted(&object).get(key)?.string()?.into_owned())
    }

    /// Sets a member of `_meta` to a string, in place of any that the parameters have.
    pub fn set_meta(&mut self, key: &str, value: &str) {
        self.meta.remove(key);
        self.meta.0.string(key).text(":").string(value).text(",");
    }

    fn take_apart(&mut self, params: Json<'_>) {
        if !params.is_object() && !params.is_null() {
            self.fault = Some(Error::Invalid("parameters must be a JSON object".into()));
        }
        let name_key = mirror::name_source(&self.method)
            .map(|field| if field == Field::Uri { "uri" } else { "name" })
            .or_else(|| mirror::task_name_source(&self.method));
        let mut rest = Members::default();
        rest.0.reserve(params.text().len());
        params.for_each_member(|key, value| match key {
            "_meta" => self.take_meta(value),
            "inputResponses" | "requestState" => self.round.push(key, value),
            _ => {
                if Some(key) == name_key {
                    self.name = value.string().map(Cow::into_owned);
                }
                rest.push(key, value);
            }
        });
        self.params = rest.into_object();
    }

    fn take_meta(&mut self, members: Json<'_>) {
        let mut identity = Members::default();
        members.for_each_member(|key, value| match key {
            "progressToken" => self.wants_progress = true,
            meta::PROTOCOL_VERSION | meta::CLIENT_CAPABILITIES | meta::CLIENT_INFO => {
                identity.push(key, value)
            }
            _ => {
                self.sets_log_level |= key == meta::LOG_LEVEL;
                self.meta.push(key, value);
            }
        });
        if self.is_relayed && members.get(meta::PROTOCOL_VERSION).is_some() {
            self.own_identity = Some(identity);
        }
    }

    pub(super) fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    pub(super) fn is_tool_call(&self) -> bool {
        self.method == "tools/call"
    }

    pub(super) fn is_notification(&self) -> bool {
        self.is_notification
    }

    #[cfg(feature = "tasks")]
    pub(super) fn returns_task(&self) -> bool {
        self.returns_task
    }

    pub(super) fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    pub(super) fn keeps_raw_error(&self) -> bool {
        self.keeps_raw_error
    }

    pub(super) fn has_own_identity(&self) -> bool {
        self.own_identity.is_some()
    }

    pub(super) fn wants_progress(&self) -> bool {
        self.wants_progress
    }

    /// About how many bytes its parameters take.
    pub(super) fn len(&self) -> usize {
        self.params.len() + self.round.0.len() + self.meta.0.len()
    }

    pub(super) fn param(&self, key: &str) -> Option<Json<'_>> {
        Json::trusted(str::from_utf8(&self.params).ok()?).get(key)
    }

    pub(super) fn set_round(&mut self, round: &Round) {
        self.round = round.request_state.clone();
        if !round.responses.0.is_empty() {
            let responses = round.responses.clone().into_object();
            self.round.0.text(r#""inputResponses":"#).extend(responses);
            self.round.0.text(",");
        }
    }

    /// Writes the parameters. In 2026-07-28, `defaults` has the members of `_meta` that describe this client,
    /// and the one for its log level.
    pub(super) fn write_params(
        &self,
        out: &mut Vec<u8>,
        progress_token: u64,
        defaults: Option<(&[u8], &[u8])>,
    ) {
        let (identity, log_level): (&[u8], &[u8]) = match (defaults, &self.own_identity) {
            _ if self.is_notification => (b"", b""),
            (None, _) => (b"", b""),
            (Some(_), Some(own)) => (&own.0, b""),
            (Some((identity, _)), None) if self.sets_log_level => (identity, b""),
            (Some(defaults), None) => defaults,
        };
        out.extend_from_slice(self.params.strip_suffix(b"}").unwrap_or(b"{"));
        if self.params.len() > "{}".len() {
            out.text(",");
        }
        out.extend_from_slice(&self.round.0);
        if self.wants_progress || !self.meta.0.is_empty() || !identity.is_empty() {
            out.text(r#""_meta":{"#);
            out.extend_from_slice(&self.meta.0);
            out.extend_from_slice(identity);
            out.extend_from_slice(log_level);
            if self.wants_progress {
                out.text(r#""progressToken":"#).integer(progress_token);
            }
            close_object(out);
        }
        close_object(out);
    }
}

/// Parameters can hold secrets, so they are left out.
impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request")
            .field("method", &self.method)
            .finish_non_exhaustive()
    }
}

fn unserialisable(fault: &serde_json::Error) -> Error {
    Error::Invalid(format!("cannot write the parameters as JSON: {fault}"))
}

/// What a call's next request says in answer to an input-required result.
#[derive(Debug, Default)]
pub(super) struct Round {
    request_state: Members,
    responses: Members,
}

impl Round {
    pub(super) fn new(request_state: Option<Json<'_>>) -> Self {
        let mut round = Self::default();
        if let Some(state) = request_state {
            round.request_state.push("requestState", state);
        }
        round
    }

    pub(super) fn add_response(&mut self, key: &str, response: Json<'_>) {
        self.responses.push(key, response);
    }
}

/// Members of a JSON object as text, each followed by a comma.
#[derive(Clone, Debug, Default)]
struct Members(Vec<u8>);

impl Members {
    fn push(&mut self, key: &str, value: Json<'_>) {
        self.0.string(key).text(":").json(value).text(",");
    }

    fn remove(&mut self, unwanted: &str) {
        let object = std::mem::take(self).into_object();
        Json::trusted(&String::from_utf8_lossy(&object)).for_each_member(|key, value| {
            if key != unwanted {
                self.push(key, value);
            }
        });
    }

    fn into_object(mut self) -> Vec<u8> {
        self.0.insert(0, b'{');
        close_object(&mut self.0);
        self.0
    }
}

/// Ends an object whose last member may be followed by a comma.
pub(super) fn close_object(out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(b'}');
}

/// The changes that the application wants to hear of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subscription {
    /// The list of tools.
    #[serde(rename = "toolsListChanged")]
    pub tools: bool,
    /// The list of prompts.
    #[serde(rename = "promptsListChanged")]
    pub prompts: bool,
    /// The list of resources.
    #[serde(rename = "resourcesListChanged")]
    pub resources: bool,
    /// The contents of these resources.
    #[serde(rename = "resourceSubscriptions")]
    pub uris: Vec<String>,
}

impl Subscription {
    /// The lists of tools, prompts and resources.
    pub fn lists() -> Self {
        Self {
            tools: true,
            prompts: true,
            resources: true,
            uris: Vec::new(),
        }
    }
}
