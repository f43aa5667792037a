//! What the server sent, kept as text until the application asks for a part of it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CallId, Error};
use crate::jsonrpc::{Envelope, Payload, meta};
use crate::{Dialect, Json, RpcError, Version};

pub(super) type Message = Envelope<Arc<str>>;

const MAX_DEPTH: usize = 128;
const MAX_BATCH: usize = 1024;

pub(super) fn parse(text: &str) -> Result<Payload<Arc<str>>, Error> {
    Payload::parse(Arc::from(text), MAX_DEPTH, MAX_BATCH).map_err(|fault| Error::BadReply(fault.to_string()))
}

/// The result or the error of a response.
pub(super) fn outcome(response: &Message) -> Result<Reply, Error> {
    let Some(error) = response.error() else {
        return Ok(Reply(response.part(response.result().unwrap_or(Json::EMPTY_OBJECT))));
    };
    Err(error
        .parse::<RpcError>()
        .map_or_else(|fault| Error::BadReply(format!("`error`: {fault}")), Error::Rpc))
}

/// One JSON value, inside a text that it shares.
#[derive(Clone)]
pub(crate) struct Part(Arc<str>, std::ops::Range<usize>);

impl Part {
    pub(super) fn copy_of(json: Json<'_>) -> Self {
        Self(json.text().into(), 0..json.text().len())
    }

    pub(super) fn json(&self) -> Json<'_> {
        Json::trusted(&self.0[self.1.clone()])
    }
}

impl Message {
    /// Shares the text if `json` is most of it. A batch is not kept alive for one of its messages.
    fn part(&self, json: Json<'_>) -> Part {
        let (whole, part) = (self.source(), json.text());
        let start = part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
        if start < whole.len() && whole.len() - part.len() < 256 {
            Part(whole.clone(), start..start + part.len())
        } else {
            Part::copy_of(json)
        }
    }

    pub(super) fn shared_params(&self) -> Part {
        self.part(self.params().unwrap_or(Json::EMPTY_OBJECT))
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.json().fmt(f)
    }
}

impl Serialize for Part {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.json().text())
    }
}

impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Json::new(&String::deserialize(deserializer)?).map(Self::copy_of).map_err(serde::de::Error::custom)
    }
}

/// The result of a call. It displays as JSON.
#[derive(Clone, Debug)]
pub struct Reply(pub(super) Part);

impl Reply {
    pub(super) fn empty() -> Self {
        Self(Part::copy_of(Json::EMPTY_OBJECT))
    }

    /// The result, as the server wrote it.
    pub fn json(&self) -> Json<'_> {
        self.0.json()
    }

    /// Decodes the result, such as into a `serde_json::Value`.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        self.json().parse()
    }

    /// A tool's text contents, one to a line.
    pub fn text(&self) -> String {
        let contents = self.json().get("content").map(items).unwrap_or_default();
        contents.iter().filter_map(|content| content.get("text")?.string()).collect::<Vec<_>>().join("\n")
    }

    /// Whether the tool ran and reports that it failed.
    pub fn is_error(&self) -> bool {
        self.json().get("isError").is_some_and(|flag| flag.text() == "true")
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.json().text())
    }
}

/// An array's items. Anything else has none.
pub(super) fn items(array: Json<'_>) -> Vec<Json<'_>> {
    let items: Vec<&serde_json::value::RawValue> = array.parse().unwrap_or_default();
    items.into_iter().map(Json::from).collect()
}

/// A `notifications/progress` for one call.
#[derive(Clone, Debug)]
pub struct Progress(pub(super) Part);

impl Progress {
    /// How far the call has come.
    pub fn progress(&self) -> f64 {
        self.number("progress").unwrap_or_default()
    }

    /// Where it will end, if the server knows.
    pub fn total(&self) -> Option<f64> {
        self.number("total")
    }

    /// What the call is doing.
    pub fn message(&self) -> Option<Cow<'_, str>> {
        self.params().get("message")?.string()
    }

    /// The notification's parameters, as the server wrote them.
    pub fn params(&self) -> Json<'_> {
        self.0.json()
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.params().get(key)?.parse().ok()
    }
}

/// A notification from the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    pub(super) call: Option<CallId>,
    pub(super) method: Box<str>,
    pub(super) params: Part,
}

/// A request from the server, such as for sampling, elicitation or roots. In 2026-07-28 it is one entry
/// of a result's `inputRequests`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerRequest {
    pub(super) call: Option<CallId>,
    pub(super) method: Box<str>,
    pub(super) params: Part,
}

macro_rules! accessors {
    ($($message:ty),*) => {$(
        impl $message {
            /// The method.
            pub fn method(&self) -> &str {
                &self.method
            }

            /// The parameters; `{}` if there are none.
            pub fn params(&self) -> Json<'_> {
                self.params.json()
            }

            /// The call that it belongs to, where the transport shows that.
            pub fn call(&self) -> Option<CallId> {
                self.call
            }
        }
    )*};
}
accessors!(Notification, ServerRequest);

/// What the handshake found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerInfo {
    pub(super) dialect: Dialect,
    pub(super) version: Version,
    pub(super) result: Part,
}

impl ServerInfo {
    /// How messages travel.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// The revision in use.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The server's capabilities.
    pub fn capabilities(&self) -> Json<'_> {
        self.result().get("capabilities").unwrap_or(Json::EMPTY_OBJECT)
    }

    /// The server's `name` and `version`, by its own account.
    pub fn implementation(&self) -> Option<Json<'_>> {
        self.result().get("serverInfo").or_else(|| self.result().get("_meta")?.get(meta::SERVER_INFO))
    }

    /// The whole result of `initialize` or `server/discover`.
    pub fn result(&self) -> Json<'_> {
        self.result.json()
    }
}
