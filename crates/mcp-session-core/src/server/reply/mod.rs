//! What a handler returns.

mod content;
mod encode;
mod object;
mod page;
mod watch_check;

use std::borrow::Cow;
use std::sync::Arc;

pub use content::Content;
pub(super) use encode::Encoded;
pub use encode::Outcome;
use object::Object;
use serde::Serialize;
use serde_json::json;
pub(super) use watch_check::WatchCheck;

use super::Input;
use crate::json::{Json, JsonWriter};
use crate::jsonrpc::RpcError;

/// A call's result, or the [`Input`] that it needs first.
///
/// It is the same for every revision. What 2026-07-28 adds (`resultType`, the server's name, and the
/// caching hints `ttlMs: 0` and `cacheScope: "private"`) is filled in unless the result has its own.
#[derive(Clone, Debug)]
pub struct Reply(Body);

#[derive(Clone, Debug)]
enum Body {
    Text {
        text: Cow<'static, str>,
        is_error: bool,
    },
    Object(Arc<Object>),
    Input(Box<Input>),
    /// The text of a JSON-RPC error object, and its code.
    RawError {
        json: Arc<str>,
        code: i64,
    },
}

impl Reply {
    /// A tool's result that is one piece of text.
    pub fn text(text: impl Into<Cow<'static, str>>) -> Self {
        Self(Body::Text {
            text: text.into(),
            is_error: false,
        })
    }

    /// A tool's failure, as text that the model can read and act on.
    pub fn tool_error(text: impl Into<Cow<'static, str>>) -> Self {
        Self(Body::Text {
            text: text.into(),
            is_error: true,
        })
    }

    /// A tool's result that is one image.
    pub fn image(bytes: impl AsRef<[u8]>, mime_type: &str) -> Self {
        Self::content([Content::image(bytes, mime_type)])
    }

    /// A tool's result of any [`Content`].
    ///
    /// ```
    /// use mcp_session_core::server::{Content, Reply};
    ///
    /// let reply = Reply::content([Content::text("Saved."), Content::link("notes://7", "Note 7")]);
    /// ```
    pub fn content(items: impl IntoIterator<Item = Content>) -> Self {
        Self::list("content", items)
    }

    /// A tool's result that is data. It goes out as `structuredContent`, and also as text for clients that
    /// do not read that. Revisions before 2026-07-28 allow only an object there, so they get any other value
    /// as text alone.
    ///
    /// ```
    /// use mcp_session_core::{json, server::Reply};
    ///
    /// assert!(Reply::structured(&json!({ "celsius": 21.5 })).is_ok());
    /// assert!(Reply::structured(&["Oslo", "Lima"]).is_ok());
    /// ```
    pub fn structured(data: &(impl Serialize + ?Sized)) -> Result<Self, RpcError> {
        let object = Object::structured(&serialise(data)?);
        Ok(Self(Body::Object(Arc::new(object))))
    }

    /// The result of `resources/read`, for a resource that is text.
    pub fn resource_text(uri: &str, mime_type: &str, text: impl Into<String>) -> Self {
        Self::list(
            "contents",
            [content::text_resource(uri, mime_type, text.into())],
        )
    }

    /// The result of `resources/read`, for a resource that is bytes.
    pub fn resource_blob(uri: &str, mime_type: &str, bytes: impl AsRef<[u8]>) -> Self {
        Self::list(
            "contents",
            [content::blob_resource(uri, mime_type, bytes.as_ref())],
        )
    }

    /// The result of `prompts/get`, with each item as a message from the user.
    pub fn prompt(items: impl IntoIterator<Item = Content>) -> Self {
        let from_user = |content| json!({ "role": "user", "content": content });
        Self::list("messages", items.into_iter().map(from_user))
    }

    /// `{}`
    pub fn empty() -> Self {
        Self::object("{}".into())
    }

    /// The whole result of any method, which must serialise as an object. That is done here, once: clones
    /// share the text.
    pub fn json(result: &(impl Serialize + ?Sized)) -> Result<Self, RpcError> {
        Self::if_object(serialise(result)?)
    }

    /// The whole result of any method, as another server wrote it. It must be an object.
    pub fn raw(result: Json<'_>) -> Result<Self, RpcError> {
        Self::if_object(to_text(Vec::new().json(result)))
    }

    /// A JSON-RPC error object as another server wrote it, which keeps what an [`RpcError`] would lose:
    /// large numbers and unknown members. It must have an integer `code`.
    pub fn raw_error(error: Json<'_>) -> Result<Self, RpcError> {
        let Some(Ok(code)) = error.get("code").map(Json::parse) else {
            return Err(RpcError::internal("the handler's error has no `code`"));
        };
        let json = to_text(Vec::new().json(error)).into();
        Ok(Self(Body::RawError { json, code }))
    }

    /// Whether this reports a failure: a tool's result with `isError`, or a [raw error](Self::raw_error).
    pub fn is_error(&self) -> bool {
        match &self.0 {
            Body::Text { is_error, .. } => *is_error,
            Body::Object(object) => object.is_error(),
            Body::Input(_) => false,
            Body::RawError { .. } => true,
        }
    }

    /// The code of a [raw error](Self::raw_error).
    pub fn error_code(&self) -> Option<i64> {
        match self.0 {
            Body::RawError { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether this is no result yet, because the call needs [`Input`] first.
    pub fn asks_for_input(&self) -> bool {
        match &self.0 {
            Body::Input(_) => true,
            Body::Object(object) => object.asks_for_input(),
            Body::Text { .. } | Body::RawError { .. } => false,
        }
    }

    /// The result's `structuredContent`.
    pub fn structured_content(&self) -> Option<Json<'_>> {
        match &self.0 {
            Body::Object(object) => object.structured_content(),
            _ => None,
        }
    }

    /// About how many bytes it takes once it is encoded.
    pub fn size_hint(&self) -> usize {
        match &self.0 {
            Body::Text { text, .. } => text.len(),
            Body::Object(object) => object.len(),
            Body::Input(_) => 0,
            Body::RawError { json, .. } => json.len(),
        }
    }

    /// About how much memory dropping it would free. A result that is shared, as a router's list is, frees none.
    pub(super) fn own_bytes(&self) -> usize {
        match &self.0 {
            Body::Object(object) if Arc::strong_count(object) > 1 => 0,
            _ => self.size_hint(),
        }
    }

    /// The result, if it was given as a whole.
    #[cfg(feature = "tasks")]
    pub(crate) fn result(&self) -> Option<Json<'_>> {
        match &self.0 {
            Body::Object(object) => Some(object.json()),
            _ => None,
        }
    }

    /// The [`Input::state`] that the next round is to have.
    #[cfg(feature = "tasks")]
    pub(crate) fn input_state(&self) -> Option<&str> {
        match &self.0 {
            Body::Input(input) => input.state.as_deref(),
            _ => None,
        }
    }

    /// `json` must be an object that a [`JsonWriter`] wrote.
    pub(super) fn object(json: String) -> Self {
        Self(Body::Object(Arc::new(Object::new(json))))
    }

    fn if_object(json: String) -> Result<Self, RpcError> {
        if !json.starts_with('{') {
            return Err(RpcError::internal(
                "the handler's result is not a JSON object",
            ));
        }
        Ok(Self::object(json))
    }

    /// A result whose one member is a list of our own values.
    fn list(key: &str, items: impl IntoIterator<Item = impl Serialize>) -> Self {
        let items = serialise(&Vec::from_iter(items)).expect("a `Value` always serialises");
        Self::object(format!(r#"{{"{key}":{items}}}"#))
    }
}

impl From<Input> for Reply {
    fn from(input: Input) -> Self {
        Self(Body::Input(Box::new(input)))
    }
}

fn serialise(value: &(impl Serialize + ?Sized)) -> Result<String, RpcError> {
    match Vec::with_capacity(256).value(value) {
        Ok(json) => Ok(to_text(json)),
        Err(error) => Err(RpcError::internal(format_args!(
            "the handler's result is not JSON: {error}"
        ))),
    }
}

/// This check and a copy together are quicker than `String::from_utf8`.
fn to_text(json: &[u8]) -> String {
    simdutf8::basic::from_utf8(json)
        .expect("only text was written")
        .into()
}
