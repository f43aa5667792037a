//! The extension's wire format, for servers and clients. It is in beta, so it is kept in this file, but for
//! the [`Status`], which the relay reads too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value, json};

use super::TaskId;
use crate::jsonrpc::meta;
use crate::server::{Call, Reply};
use crate::task_status::{self, Status};
use crate::{Json, RpcError, Time, Version};

/// The extension's name among the `extensions` of a client's or server's capabilities.
pub const EXTENSION: &str = "io.modelcontextprotocol/tasks";

pub(crate) const GET: &str = "tasks/get";
pub(crate) const UPDATE: &str = "tasks/update";
pub(crate) const CANCEL: &str = "tasks/cancel";
/// The `resultType` of a result that is a new task.
pub(crate) const CREATED: &str = "task";

/// Our own keys in the `_meta` of `tasks/get`. See [`News`].
const SEEN: &str = "mcp-session/seen";
const WAIT: &str = "mcp-session/wait";

/// The most tasks that one subscription follows.
const MAX_SUBSCRIBED: usize = 1024;

/// JSON that is passed on as it was written.
pub(crate) type Raw = Arc<RawValue>;

pub(crate) fn raw(json: Json<'_>) -> Raw {
    let raw = RawValue::from_string(json.text().into());
    raw.expect("a `Json` is valid").into()
}

/// Adds the extension to a client's or server's capabilities.
pub fn declare(capabilities: &mut Map<String, Value>) {
    let extensions = capabilities.entry("extensions").or_insert(json!({}));
    if let Value::Object(extensions) = extensions {
        extensions.entry(EXTENSION).or_insert(json!({}));
    }
}

/// Takes the extension out of a client's or server's capabilities.
pub fn undeclare(capabilities: &mut Map<String, Value>) {
    if let Some(Value::Object(extensions)) = capabilities.get_mut("extensions")
        && extensions.remove(EXTENSION).is_some()
        && extensions.is_empty()
    {
        capabilities.remove("extensions");
    }
}

/// A server's capabilities as a client of `version` is told them. The extension is not defined for the
/// revisions with a handshake.
pub(crate) fn capabilities_at(version: Version, all: &Map<String, Value>) -> Map<String, Value> {
    let mut capabilities = all.clone();
    if version.has_handshake() {
        undeclare(&mut capabilities);
    }
    capabilities
}

/// Adds the extension to the answer to `server/discover` of a handler that gives that itself.
pub fn declare_in_discovery(reply: Reply) -> Result<Reply, RpcError> {
    let Some(Ok(mut result)) = reply.result().map(Json::parse::<BTreeMap<String, Raw>>) else {
        return Ok(reply);
    };
    let declared = result.get("capabilities").map(|declared| declared.get());
    let Ok(mut capabilities) = serde_json::from_str(declared.unwrap_or("{}")) else {
        return Ok(reply);
    };
    declare(&mut capabilities);
    let capabilities =
        serde_json::value::to_raw_value(&capabilities).map_err(RpcError::internal)?;
    result.insert("capabilities".into(), capabilities.into());
    Reply::json(&result)
}

/// Whether a client's or server's capabilities have the extension.
pub fn is_declared(capabilities: Json<'_>) -> bool {
    let extensions = capabilities.get("extensions");
    let declared = extensions.and_then(|extensions| extensions.get(EXTENSION));
    declared.is_some_and(|settings| !settings.is_null())
}

/// The error for a client that needs the extension, and has not declared it.
pub fn missing_capability() -> RpcError {
    let message = format!("this request needs `{EXTENSION}` among the client's `extensions`");
    let required = json!({ "requiredCapabilities": { "extensions": { EXTENSION: {} } } });
    RpcError::new(RpcError::MISSING_CAPABILITY, message).with_data(required)
}

/// A task at one moment. It serialises as the result of `tasks/get`, and as the parameters of
/// `notifications/tasks`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) result_type: Option<String>,
    pub(crate) task_id: String,
    pub(crate) status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) status_message: Option<String>,
    pub(crate) created_at: Option<String>,
    pub(crate) last_updated_at: Option<String>,
    pub(crate) ttl_ms: Option<Number>,
    pub(crate) poll_interval_ms: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) input_requests: Option<BTreeMap<String, Raw>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) result: Option<Raw>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<Raw>,
    #[serde(rename = "_meta", skip_serializing_if = "Option::is_none")]
    pub(crate) meta: Option<Meta>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    #[serde(rename = "mcp-session/news", skip_serializing_if = "Option::is_none")]
    news: Option<News>,
    #[serde(
        rename = "io.modelcontextprotocol/serverInfo",
        skip_deserializing,
        skip_serializing_if = "Option::is_none"
    )]
    server_info: Option<Value>,
}

impl Meta {
    pub(super) fn with_news(news: News) -> Self {
        Self {
            news: Some(news),
            server_info: None,
        }
    }
}

/// What this library adds to the extension, which has no place for a call's progress and logs.
///
/// A new task has this in its `_meta`. A client that knows it sends the `revision` back under [`SEEN`], and
/// gets the call's notifications since then. With [`WAIT`], the server holds `tasks/get` until the task changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct News {
    /// Counts the task's changes.
    pub(crate) revision: u64,
    /// Whole JSON-RPC messages, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) notifications: Vec<Raw>,
    /// Whether earlier ones were dropped before the client had seen them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) gap: bool,
}

impl Snapshot {
    /// How far the task had come.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Counts the task's changes, if this answers a request that [waits](Request::wait_for_change) for one.
    pub fn revision(&self) -> Option<u64> {
        Some(self.news()?.revision)
    }

    pub(crate) fn news(&self) -> Option<&News> {
        self.meta.as_ref()?.news.as_ref()
    }

    /// Makes it the answer to the call that has just become this task.
    pub(super) fn mark_new(&mut self) {
        self.result_type = Some(CREATED.into());
    }

    /// Sets or removes the task's ID. That is a credential, so it is left out between nodes.
    pub fn set_id(&mut self, id: Option<TaskId>) {
        self.task_id = id.map(|id| id.to_string()).unwrap_or_default();
    }

    /// Names the task's server, if that is not the one in the configuration.
    pub fn name_server(&mut self, server_info: Option<Value>) {
        if server_info.is_some() {
            self.meta.get_or_insert_default().server_info = server_info;
        }
    }

    /// The answer to `tasks/get`, or to the call that has just become this task.
    pub fn to_reply(&self) -> Reply {
        Reply::json(self).expect("a snapshot serialises as an object")
    }
}

/// What only a client reads.
#[cfg(feature = "client")]
impl Snapshot {
    /// Whether it answers the call that has become the task, and not a `tasks/get`.
    pub(crate) fn is_new(&self) -> bool {
        self.result_type.as_deref() == Some(CREATED)
    }

    pub(crate) fn ttl(&self) -> Duration {
        duration(self.ttl_ms.as_ref()).unwrap_or(Duration::MAX)
    }

    pub(crate) fn poll_interval(&self) -> Option<Duration> {
        duration(self.poll_interval_ms.as_ref())
    }

    /// The error of a call whose task someone else has cancelled.
    pub(crate) fn cancellation(&self) -> RpcError {
        let message = match &self.status_message {
            Some(cause) => format!("the call's task was cancelled: {cause}"),
            None => "the call's task was cancelled".into(),
        };
        RpcError::new(RpcError::CANCELLED, message)
    }
}

#[cfg(feature = "client")]
fn duration(millis: Option<&Number>) -> Option<Duration> {
    Duration::try_from_secs_f64(millis?.as_f64()? / 1000.0).ok()
}

#[cfg(feature = "client")]
pub(crate) fn get_params(id: &str, seen: Option<u64>, waits: bool) -> Value {
    match seen {
        Some(seen) => json!({ "taskId": id, "_meta": { SEEN: seen, WAIT: waits } }),
        None => json!({ "taskId": id }),
    }
}

#[cfg(feature = "client")]
pub(crate) fn update_params<'a>(
    id: &'a str,
    responses: &'a BTreeMap<String, Raw>,
) -> impl Serialize {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Params<'a> {
        task_id: &'a str,
        input_responses: &'a BTreeMap<String, Raw>,
    }
    Params {
        task_id: id,
        input_responses: responses,
    }
}

#[cfg(feature = "client")]
pub(crate) fn cancel_params(id: &str) -> Value {
    json!({ "taskId": id })
}

pub(super) fn timestamp(time: Time) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + (time - Time::EPOCH)).to_string()
}

pub(super) fn millis(span: Duration) -> u64 {
    /// JavaScript reads larger integers inexactly.
    const MAX_SAFE: u64 = (1 << 53) - 1;
    span.as_millis().min(MAX_SAFE.into()) as u64
}

/// A client's `tasks/get`, `tasks/update` or `tasks/cancel`. It serialises, so that one node can pass it to
/// another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    task_id: String,
    pub(super) principal: Option<String>,
    pub(super) action: Action,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Action {
    Get {
        seen: Option<u64>,
        waits: bool,
    },
    /// A subscription waits for a revision after this one. It leaves the call's notifications to whoever polls.
    Watch {
        past: u64,
    },
    Update {
        responses: String,
    },
    Cancel,
}

impl Request {
    /// `None` if `call` is none of the three.
    pub fn read(call: &Call) -> Option<Result<Self, RpcError>> {
        let is_ours = [GET, UPDATE, CANCEL].contains(&call.method());
        (is_ours && !call.version().has_handshake()).then(|| Self::read_params(call))
    }

    fn read_params(call: &Call) -> Result<Self, RpcError> {
        if !call.accepts_tasks() {
            return Err(missing_capability());
        }
        let Some(task_id) = call.params().get("taskId").and_then(Json::string) else {
            return Err(RpcError::invalid_params("`taskId` must be a string"));
        };
        let action = match call.method() {
            GET => {
                let meta = call.meta().unwrap_or(Json::EMPTY_OBJECT);
                Action::Get {
                    seen: meta.get(SEEN).and_then(|seen| seen.parse().ok()),
                    waits: meta.get(WAIT).is_some_and(|waits| waits.text() == "true"),
                }
            }
            UPDATE => match call.params().get("inputResponses") {
                Some(responses) if responses.is_object() || responses.is_nothing() => {
                    Action::Update {
                        responses: responses.text().into(),
                    }
                }
                _ => {
                    return Err(RpcError::invalid_params(
                        "`inputResponses` must be an object",
                    ));
                }
            },
            _ => Action::Cancel,
        };
        Ok(Self {
            task_id: task_id.into_owned(),
            principal: call.principal().map(String::from),
            action,
        })
    }

    /// The task that it names. `None` if this library never makes such an ID.
    pub fn task(&self) -> Option<TaskId> {
        TaskId::parse(&self.task_id)
    }

    /// Makes it a subscription's request for the task, once that has gone past `revision`.
    pub fn wait_for_change(&mut self, revision: u64) {
        self.action = Action::Watch { past: revision };
    }

    /// Has a `tasks/get` answered at once, even if its client would rather wait for a change.
    pub fn forbid_waiting(&mut self) {
        if let Action::Get { waits, .. } = &mut self.action {
            *waits = false;
        }
    }

    /// The answer to `tasks/update` or `tasks/cancel`. `server_info` is as for [`Snapshot::name_server`].
    pub fn done(server_info: Option<Value>) -> Result<Reply, RpcError> {
        match server_info {
            Some(server_info) => {
                Reply::json(&json!({ "_meta": { meta::SERVER_INFO: server_info } }))
            }
            None => Ok(Reply::empty()),
        }
    }

    /// The error for a task that is not there. Another principal's task gets the same one.
    pub fn not_found() -> RpcError {
        RpcError::invalid_params(
            "there is no such task: it never existed, has expired, or was dropped at the server's limit",
        )
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request")
            .field("task", &self.task())
            .finish_non_exhaustive()
    }
}

/// A `subscriptions/listen` that asks for the status of tasks.
#[derive(Debug)]
pub struct Listen {
    subscription: Raw,
    requests: Vec<Request>,
}

impl Listen {
    /// `None` if `call` names no task, or also asks for other notifications. The endpoint then serves it, and
    /// its acknowledgement tells the client that no task is included.
    pub fn read(call: &Call) -> Option<Result<Self, RpcError>> {
        if call.method() != "subscriptions/listen" || call.version().has_handshake() {
            return None;
        }
        let filter = call.params().get("notifications")?;
        let ids = filter.get("taskIds").filter(|ids| !ids.is_nothing())?;
        if !call.accepts_tasks() {
            return Some(Err(missing_capability()));
        }
        let mut asks_for_more = false;
        filter.for_each_member(|key, value| {
            asks_for_more |= key != "taskIds" && value.text() != "false" && !value.is_nothing();
        });
        (!asks_for_more).then(|| Self::read_ids(call, ids))
    }

    fn read_ids(call: &Call, ids: Json<'_>) -> Result<Self, RpcError> {
        let ids: BTreeSet<String> = ids
            .parse()
            .map_err(|error| RpcError::invalid_params(format_args!("`taskIds`: {error}")))?;
        if ids.len() > MAX_SUBSCRIBED {
            return Err(RpcError::invalid_params(format_args!(
                "`taskIds` may name at most {MAX_SUBSCRIBED} tasks"
            )));
        }
        let request = |task_id| Request {
            task_id,
            principal: call.principal().map(String::from),
            action: Action::Watch { past: 0 },
        };
        Ok(Self {
            subscription: raw(call.request_id()),
            requests: ids.into_iter().map(request).collect(),
        })
    }

    /// A request for each of its tasks.
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    /// The method and parameters of its first notification, which lists the tasks that were `found`.
    pub fn acknowledgement(&self, found: &[&Snapshot]) -> (&'static str, impl Serialize + use<>) {
        let ids: Vec<_> = found.iter().map(|task| &task.task_id).collect();
        let filter = json!({ "notifications": { "taskIds": ids } });
        ("notifications/subscriptions/acknowledged", self.tag(filter))
    }

    /// The method and parameters of the notification that gives a task's status.
    pub fn notification(&self, mut task: Snapshot) -> (&'static str, impl Serialize + use<>) {
        task.meta = None;
        (task_status::NOTIFICATION, self.tag(task))
    }

    fn tag<T>(&self, params: T) -> Tagged<T> {
        let meta = BTreeMap::from([(meta::SUBSCRIPTION_ID, self.subscription.clone())]);
        Tagged { params, meta }
    }
}

/// The parameters of a notification, with the subscription that it belongs to.
#[derive(Serialize)]
struct Tagged<T> {
    #[serde(flatten)]
    params: T,
    #[serde(rename = "_meta")]
    meta: BTreeMap<&'static str, Raw>,
}
