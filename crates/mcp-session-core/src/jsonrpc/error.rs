//! The error object of a JSON-RPC response.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A JSON-RPC error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message} ({code})")]
pub struct RpcError {
    /// One of the constants on this type, or the application's own.
    pub code: i64,
    /// One sentence that names the cause.
    #[serde(default)]
    pub message: String,
    /// Details for programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

impl RpcError {
    /// The outcome of a call that was running when its session was stored.
    pub(crate) fn restarted() -> Self {
        Self::internal(
            "the server restarted during the call, which may or may not have taken effect",
        )
    }

    /// The outcome of a call whose result finds its batch's JSON body full.
    pub fn batch_too_large() -> Self {
        Self::internal(
            "the call ran, but the batch's results are too large for one JSON body: \
             send fewer at a time, or accept text/event-stream",
        )
    }

    /// The text is not JSON.
    pub const PARSE_ERROR: i64 = -32700;
    /// The message is not a valid request.
    pub const INVALID_REQUEST: i64 = -32600;
    /// The receiver does not have the method.
    pub const METHOD_NOT_FOUND: i64 = -32601;
    /// The parameters are wrong.
    pub const INVALID_PARAMS: i64 = -32602;
    /// The receiver failed.
    pub const INTERNAL_ERROR: i64 = -32603;
    /// No such resource. 2026-07-28 reports this as [`Self::INVALID_PARAMS`].
    pub const RESOURCE_NOT_FOUND: i64 = -32002;
    /// The user must visit a URL first. 2026-07-28 asks for that as input, and reports this as
    /// [`Self::INTERNAL_ERROR`].
    pub const URL_ELICITATION_REQUIRED: i64 = -32042;
    /// An `Mcp-*` header is missing or disagrees with the body.
    pub const HEADER_MISMATCH: i64 = -32020;
    /// The request needs a capability that the client did not declare.
    pub const MISSING_CAPABILITY: i64 = -32021;
    /// The server does not speak the requested revision.
    pub const UNSUPPORTED_VERSION: i64 = -32022;
    /// The request was cancelled. MCP has no code for this, so it is the Language Server Protocol's.
    pub const CANCELLED: i64 = -32800;

    /// An error with no data.
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            data: None,
        }
    }

    /// Adds details for programs.
    #[must_use]
    pub fn with_data(self, data: Value) -> Self {
        Self {
            data: Some(data),
            ..self
        }
    }

    /// The receiver does not have `method`.
    pub fn method_not_found(method: &str) -> Self {
        Self::new(
            Self::METHOD_NOT_FOUND,
            format!("unknown method {}", crate::Excerpt(method)),
        )
    }

    /// The parameters are wrong.
    pub fn invalid_params(cause: impl std::fmt::Display) -> Self {
        Self::new(Self::INVALID_PARAMS, cause.to_string())
    }

    /// The receiver failed. The peer sees `cause`.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(Self::INTERNAL_ERROR, cause.to_string())
    }

    /// There is no resource at `uri`. It goes out under the code of the client's revision.
    pub fn resource_not_found(uri: &str) -> Self {
        Self::new(Self::RESOURCE_NOT_FOUND, "resource not found")
            .with_data(serde_json::json!({ "uri": uri }))
    }
}
