//! What the server sent, kept as text until the application asks for a part of it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::request::close_object;
use super::{CallId, Error};
use crate::json::{JsonWriter, Scanner};
use crate::jsonrpc::{Envelope, Payload, meta};
use crate::{Dialect, Json, RpcError, Version};

pub(super) type Message = Envelope<Arc<str>>;

const MAX_DEPTH: usize = 128;
const MAX_BATCH: usize = 1024;

pub(super) fn parse(bytes: &[u8]) -> Result<Payload<Arc<str>>, Error> {
    let text =
        simdutf8::basic::from_utf8(bytes).map_err(|_| Error::BadReply("it is not UTF-8".into()))?;
    Payload::parse(Arc::from(text), MAX_DEPTH, MAX_BATCH)
        .map_err(|fault| Error::BadReply(fault.to_string()))
}

/// The number in one of our IDs or tokens, which a server may have turned into a string or a float.
pub(super) fn number(id: Json<'_>) -> Option<u64> {
    let digits = id.text().trim_matches('"');
    digits.strip_suffix(".0").unwrap_or(digits).parse().ok()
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
        Json::new(&String::deserialize(deserializer)?)
            .map(Self::copy_of)
            .map_err(serde::de::Error::custom)
    }
}

/// The result of a call. It displays as JSON.
#[derive(Clone, Debug)]
pub struct Reply {
    part: Part,
    /// Whether `part` is a response's `error`, and not its `result`.
    is_rpc_error: bool,
}

impl Reply {
    pub(super) fn new(result: Part) -> Self {
        Self {
            part: result,
            is_rpc_error: false,
        }
    }

    pub(super) fn empty() -> Self {
        Self::new(Part::copy_of(Json::EMPTY_OBJECT))
    }

    pub(super) fn of_value(result: &serde_json::Value) -> Self {
        Self::new(Part::copy_of(Json::trusted(&result.to_string())))
    }

    pub(super) fn of_error(error: Json<'_>) -> Self {
        Self {
            part: Part::copy_of(error),
            is_rpc_error: true,
        }
    }

    pub(super) fn of_response(response: &Message) -> Self {
        match response.error() {
            Some(error) => Self::of_error(error),
            None => Self::new(response.part(response.result().unwrap_or(Json::EMPTY_OBJECT))),
        }
    }

    /// A copy of `object`, in which `write` writes each member's value. A member is left out if it writes nothing.
    pub(super) fn rewrite(object: Json<'_>, write: impl Fn(&str, Json<'_>, &mut Vec<u8>)) -> Self {
        let mut out = b"{".to_vec();
        let mut new_value = Vec::new();
        object.for_each_member(|key, value| {
            write(key, value, &mut new_value);
            if !new_value.is_empty() {
                out.string(key).text(":").append(&mut new_value);
                out.text(",");
            }
        });
        close_object(&mut out);
        Self::new(Part::copy_of(Json::trusted(&String::from_utf8_lossy(&out))))
    }

    pub(super) fn part(&self) -> &Part {
        &self.part
    }

    /// Turns a JSON-RPC error into an [`Error`].
    pub(super) fn into_result(self) -> Result<Self, Error> {
        match self.rpc_error().map(Json::parse::<RpcError>) {
            None => Ok(self),
            Some(Ok(error)) => Err(Error::Rpc(error)),
            Some(Err(fault)) => Err(Error::BadReply(format!("`error`: {fault}"))),
        }
    }

    /// The `resultType`, unless it is absent or `complete`.
    pub(super) fn incomplete_type(&self) -> Option<String> {
        let name = self.json().get("resultType")?.string()?;
        (name != "complete").then(|| name.into_owned())
    }

    /// The result, as the server wrote it.
    pub fn json(&self) -> Json<'_> {
        self.part.json()
    }

    /// The JSON-RPC error that came in place of a result, as the server wrote it. Only the reply to a
    /// request that is [relayed](super::Request::relayed), or [asks for it](super::Request::with_raw_error), can have one.
    pub fn rpc_error(&self) -> Option<Json<'_>> {
        self.is_rpc_error.then(|| self.json())
    }

    /// Decodes the result, such as into a `serde_json::Value`.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        self.json().parse()
    }

    /// A tool's text contents, one to a line.
    pub fn text(&self) -> String {
        let mut texts = text_contents(self.json()).into_iter();
        let first = texts.next().unwrap_or_default().into_owned();
        texts.fold(first, |lines, text| lines + "\n" + &text)
    }

    /// Whether the tool ran and reports that it failed.
    pub fn is_error(&self) -> bool {
        self.json().get("isError").map(Json::text) == Some("true")
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.json().text())
    }
}

/// An array's items. Anything else has none.
pub(super) fn items(array: Json<'_>) -> Vec<Json<'_>> {
    let mut items = Vec::new();
    let _ = Scanner::over(array)
        .container(b'[', |scanner| scanner.value().map(|item| items.push(item)));
    items
}

/// The `text` of each item of `content`. They can be megabytes, which [`Json::get`] would pass over once
/// for each level.
fn text_contents<'a>(result: Json<'a>) -> SmallVec<[Cow<'a, str>; 2]> {
    let mut texts = SmallVec::new();
    // Valid JSON fails the scan only by not being an object, and then it has no contents.
    let _ = Scanner::over(result).object(|scanner, key| {
        if key == "content" {
            texts.clear();
        }
        if key != "content" || scanner.peek() != Some(b'[') {
            return scanner.skip_value();
        }
        let read_item = |scanner: &mut Scanner<'a>| {
            if scanner.peek() != Some(b'{') {
                return scanner.skip_value();
            }
            let mut text = None;
            scanner.object(|scanner, key| {
                if key == "text" {
                    let start = scanner.clone();
                    text = scanner.decode_string().ok();
                    if text.is_some() {
                        return Ok(());
                    }
                    *scanner = start;
                }
                scanner.skip_value()
            })?;
            texts.extend(text);
            Ok(())
        };
        scanner.container(b'[', read_item)
    });
    texts
}

/// A `notifications/progress` for one call.
#[derive(Clone, Debug)]
pub struct Progress {
    params: Part,
    /// Where the token is in `params`. It is empty if there is none.
    token: std::ops::Range<usize>,
    progress: Option<f64>,
    total: Option<f64>,
}

impl Progress {
    /// Reads the token and the numbers in one pass.
    pub(super) fn new(params: Part) -> Self {
        let mut token = 0..0;
        let mut progress = None;
        let mut total = None;
        // Of JSON's values, only numbers read as a float.
        let float = |value: Json<'_>| {
            value
                .text()
                .parse()
                .ok()
                .filter(|float: &f64| float.is_finite())
        };
        let whole = params.json();
        whole.for_each_member(|key, value| match key {
            "progressToken" => {
                let start = value.text().as_ptr().addr() - whole.text().as_ptr().addr();
                token = start..start + value.text().len();
            }
            "progress" => progress = float(value),
            "total" => total = float(value),
            _ => {}
        });
        Self {
            params,
            token,
            progress,
            total,
        }
    }

    /// The call that its token names.
    pub(super) fn call(&self) -> Option<CallId> {
        let token = &self.params().text()[self.token.clone()];
        number(Json::trusted(token)).map(CallId::new)
    }

    /// The parameters with another token in place of ours. All else keeps its text.
    #[cfg(feature = "relay")]
    pub(crate) fn params_with_token(&self, token: Json<'_>) -> String {
        let text = self.params().text();
        [
            &text[..self.token.start],
            token.text(),
            &text[self.token.end..],
        ]
        .concat()
    }

    pub(super) fn part(&self) -> &Part {
        &self.params
    }

    /// How far the call has come.
    pub fn progress(&self) -> f64 {
        self.progress.unwrap_or_default()
    }

    /// Where it will end, if the server knows.
    pub fn total(&self) -> Option<f64> {
        self.total
    }

    /// What the call is doing.
    pub fn message(&self) -> Option<Cow<'_, str>> {
        self.params().get("message")?.string()
    }

    /// The notification's parameters, as the server wrote them.
    pub fn params(&self) -> Json<'_> {
        self.params.json()
    }
}

/// A notification from the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    call: Option<CallId>,
    method: Box<str>,
    params: Part,
}

/// A request from the server, such as for sampling, elicitation or roots. In 2026-07-28 it is one entry
/// of a result's `inputRequests`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerRequest {
    call: Option<CallId>,
    method: Box<str>,
    params: Part,
}

macro_rules! accessors {
    ($($message:ty),*) => {$(
        impl $message {
            pub(super) fn new(call: Option<CallId>, method: &str, params: Part) -> Self {
                Self { call, method: method.into(), params }
            }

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
    dialect: Dialect,
    version: Version,
    result: Part,
}

impl ServerInfo {
    pub(crate) fn new(dialect: Dialect, version: Version, result: Json<'_>) -> Self {
        Self {
            dialect,
            version,
            result: Part::copy_of(result),
        }
    }

    /// On a pipe, that is the dialect whatever the handshake found.
    pub(super) fn on_pipe(mut self) -> Self {
        self.dialect = Dialect::Pipe;
        self
    }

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
        self.result()
            .get("capabilities")
            .unwrap_or(Json::EMPTY_OBJECT)
    }

    /// The server's `name` and `version`, by its own account.
    pub fn implementation(&self) -> Option<Json<'_>> {
        self.result()
            .get("serverInfo")
            .or_else(|| self.result().get("_meta")?.get(meta::SERVER_INFO))
    }

    /// The whole result of `initialize` or `server/discover`.
    pub fn result(&self) -> Json<'_> {
        self.result.json()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(text: &str) -> Part {
        Part::copy_of(Json::new(text).unwrap())
    }

    #[test]
    fn a_reply_has_its_text_contents_and_passes_over_any_other_shape() {
        for (result, text) in [
            (
                r#"{"content": [{"text": "a\tb", "type": "text"}], "isError": false}"#,
                "a\tb",
            ),
            (
                r#"{"content":[{"text":""},7,{"text":1},{"resource":{"text":"no"}},[],{"text":"b"}]}"#,
                "\nb",
            ),
            (
                r#"{"content":[{"text":"no"}],"content":[{"text":"no","te\u0078t":"last"}]}"#,
                "last",
            ),
            (r#"{"content":[{"text":"no"}],"content":null}"#, ""),
            (r#"{"other":[{"text":"no"}],"content":{"text":"no"}}"#, ""),
            (
                r#"{"content":[{"text":"\ud800"},{"text": "b"}]}"#,
                "\u{fffd}\nb",
            ),
            ("null", ""),
        ] {
            assert_eq!(Reply::new(part(result)).text(), text, "{result}");
        }
    }

    #[test]
    fn only_the_results_own_flag_marks_an_error_however_long_it_is() {
        for padding in [String::new(), "x".repeat(1000)] {
            for (rest, is_error) in [
                (r#""isError": false"#, false),
                (r#""a":{"isError":true}"#, false),
                (r#""is\u0045rror":true"#, true),
                (r#""a":{"isError":false},"isError" : true"#, true),
            ] {
                assert_eq!(
                    Reply::new(part(&format!(r#"{{"b":"{padding}",{rest}}}"#))).is_error(),
                    is_error,
                    "{rest}"
                );
            }
        }
    }

    #[test]
    fn progress_takes_only_finite_numbers() {
        let read = |params| {
            let step = Progress::new(part(params));
            (step.call(), step.progress(), step.total())
        };
        let whole = r#"{"total": 1E2, "progress": -0.5, "progressToken": "3"}"#;
        assert_eq!(read(whole), (Some(CallId::new(3)), -0.5, Some(100.0)));
        assert_eq!(read(r#"{"progress":"1","total":1e999}"#), (None, 0.0, None));
        assert_eq!(read(r#"{"progress":2,"total":null}"#), (None, 2.0, None));
    }
}
