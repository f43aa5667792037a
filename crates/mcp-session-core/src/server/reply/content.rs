//! The items that a tool's result or a prompt is made of.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

/// One item of [`Reply::content`](super::Reply::content) or [`Reply::prompt`](super::Reply::prompt). It
/// serialises as the specification's `ContentBlock`.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct Content(Value);

impl Content {
    /// Text.
    pub fn text(text: impl Into<String>) -> Self {
        Self(json!({ "type": "text" })).with("text", text.into())
    }

    /// An image, such as the bytes of an `image/png` file.
    pub fn image(bytes: impl AsRef<[u8]>, mime_type: &str) -> Self {
        Self(json!({ "type": "image", "mimeType": mime_type })).with("data", STANDARD.encode(bytes))
    }

    /// A sound, such as the bytes of an `audio/wav` file. Clients know it from 2025-03-26 on.
    pub fn audio(bytes: impl AsRef<[u8]>, mime_type: &str) -> Self {
        Self::image(bytes, mime_type).with("type", "audio")
    }

    /// A link to a resource, which the client may read. Clients know it from 2025-06-18 on.
    pub fn link(uri: &str, name: &str) -> Self {
        Self(json!({ "type": "resource_link", "uri": uri, "name": name }))
    }

    /// A copy of a resource that is text.
    pub fn resource_text(uri: &str, mime_type: &str, text: impl Into<String>) -> Self {
        Self(json!({ "type": "resource" }))
            .with("resource", text_resource(uri, mime_type, text.into()))
    }

    /// A copy of a resource that is bytes.
    pub fn resource_blob(uri: &str, mime_type: &str, bytes: impl AsRef<[u8]>) -> Self {
        Self(json!({ "type": "resource" }))
            .with("resource", blob_resource(uri, mime_type, bytes.as_ref()))
    }

    /// Sets another field, such as `annotations`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }
}

pub(super) fn text_resource(uri: &str, mime_type: &str, text: String) -> Value {
    let mut resource = json!({ "uri": uri, "mimeType": mime_type });
    resource["text"] = text.into();
    resource
}

pub(super) fn blob_resource(uri: &str, mime_type: &str, bytes: &[u8]) -> Value {
    let mut resource = json!({ "uri": uri, "mimeType": mime_type });
    resource["blob"] = STANDARD.encode(bytes).into();
    resource
}
