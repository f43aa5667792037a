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
    pub(super) method: Cow<'static, str>,
    /// What `Mcp-Name` repeats.
    pub(super) name: Option<String>,
    /// A JSON object, without the members that the next two fields hold.
    pub(super) params: Vec<u8>,
    /// `inputResponses` and `requestState`, each followed by a comma.
    pub(super) round: Vec<u8>,
    /// The application's own members of `_meta`, each followed by a comma.
    pub(super) meta: Vec<u8>,
    pub(super) sets_log_level: bool,
    pub(super) wants_progress: bool,
    pub(super) is_notification: bool,
    pub(super) timeout: Option<Duration>,
    /// Reported as the call's outcome, so that the application has one place to look.
    pub(super) fault: Option<Error>,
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
        match serde_json::value::to_raw_value(&params)
            .as_deref()
            .map(Json::from)
        {
            Ok(params) if params.is_object() || params.is_null() => request.take_apart(params),
            Ok(_) => {
                request.fault = Some(Error::Invalid("parameters must be a JSON object".into()))
            }
            Err(fault) => request.fault = Some(unserialisable(fault)),
        }
        request
    }

    /// A `tools/call`. `arguments` must serialise as an object, or as `null` like `()`.
    pub fn tool(name: &str, arguments: impl Serialize) -> Self {
        let mut params = Vec::with_capacity(128);
        let start = params
            .text(r#"{"name":"#)
            .string(name)
            .text(r#","arguments":"#)
            .len();
        let mut fault = params.value(&arguments).err().as_ref().map(unserialisable);
        if params[start..] == *b"null" {
            params.splice(start.., *b"{}");
        } else if params.get(start) != Some(&b'{') {
            fault.get_or_insert_with(|| {
                Error::Invalid("a tool's arguments must be a JSON object".into())
            });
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
        Self {
            is_notification: true,
            ..Self::new(method, params)
        }
    }

    /// Asks for progress notifications. Each one restarts the time-out.
    #[must_use]
    pub fn with_progress(self) -> Self {
        Self {
            wants_progress: true,
            ..self
        }
    }

    /// Replaces [`Config::call_timeout`](super::Config::call_timeout) for this call.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    fn take_apart(&mut self, params: Json<'_>) {
        let name_key = mirror::name_source(&self.method)
            .map(|field| if field == Field::Uri { "uri" } else { "name" });
        self.params.text("{");
        params.for_each_member(|key, value| match key {
            "_meta" => value.for_each_member(|key, value| match key {
                "progressToken" => self.wants_progress = true,
                meta::PROTOCOL_VERSION | meta::CLIENT_CAPABILITIES | meta::CLIENT_INFO => {}
                _ => {
                    self.sets_log_level |= key == meta::LOG_LEVEL;
                    member(&mut self.meta, key, value);
                }
            }),
            "inputResponses" | "requestState" => member(&mut self.round, key, value),
            _ => {
                if Some(key) == name_key {
                    self.name = value.string().map(Cow::into_owned);
                }
                member(&mut self.params, key, value);
            }
        });
        close_object(&mut self.params);
    }

    pub(super) fn arguments(&self) -> Option<Json<'_>> {
        Json::trusted(str::from_utf8(&self.params).ok()?).get("arguments")
    }

    /// Writes the parameters. `identity` is members for `_meta`, each followed by a comma.
    pub(super) fn write_params(
        &self,
        out: &mut Vec<u8>,
        progress_token: u64,
        identity: [&[u8]; 2],
    ) {
        out.extend_from_slice(self.params.strip_suffix(b"}").unwrap_or(b"{"));
        if self.params.len() > 2 {
            out.text(",");
        }
        out.extend_from_slice(&self.round);
        if self.wants_progress || !self.meta.is_empty() || !identity[0].is_empty() {
            out.text(r#""_meta":{"#).extend_from_slice(&self.meta);
            identity
                .iter()
                .for_each(|members| out.extend_from_slice(members));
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

/// Appends `"key":value,`.
pub(super) fn member(out: &mut Vec<u8>, key: &str, value: Json<'_>) {
    out.string(key).text(":").json(value).text(",");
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
