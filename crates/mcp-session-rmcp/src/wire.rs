//! Between rmcp's typed messages and a method with raw parameters.

use mcp_session_driver::{Json, RawValue, RpcError};
use rmcp::ErrorData;
use rmcp::model::ErrorCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A request or notification, without its envelope.
#[derive(Deserialize)]
pub(crate) struct Untyped {
    pub(crate) method: String,
    pub(crate) params: Option<Box<RawValue>>,
}

impl Untyped {
    pub(crate) fn of(typed: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::from_str(&serde_json::to_string(typed)?)
    }
}

pub(crate) fn typed<T: DeserializeOwned>(
    method: &str,
    params: Option<Json<'_>>,
) -> serde_json::Result<T> {
    let method = serde_json::to_string(method)?;
    let message = match params {
        Some(params) => format!(r#"{{"method":{method},"params":{params}}}"#),
        None => format!(r#"{{"method":{method}}}"#),
    };
    Json::new(&message)?.parse()
}

pub(crate) fn our_error(
    ErrorData {
        code,
        message,
        data,
    }: ErrorData,
) -> RpcError {
    RpcError {
        code: code.0.into(),
        message: message.into(),
        data,
    }
}

pub(crate) fn their_error(
    RpcError {
        code,
        message,
        data,
    }: RpcError,
) -> ErrorData {
    ErrorData::new(
        code.try_into().map_or(ErrorCode::INTERNAL_ERROR, ErrorCode),
        message,
        data,
    )
}
