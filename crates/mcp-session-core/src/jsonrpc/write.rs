//! Writes JSON-RPC envelopes. Those named `open_*` leave the payload and the closing brace to the caller.

use super::RpcError;
use crate::json::{Json, JsonWriter};

pub(crate) fn open_result<'o>(out: &'o mut Vec<u8>, id: Json<'_>) -> &'o mut Vec<u8> {
    out.text(r#"{"jsonrpc":"2.0","id":"#)
        .json(id)
        .text(r#","result":"#)
}

pub(crate) fn open_request<'o>(out: &'o mut Vec<u8>, id: u64, method: &str) -> &'o mut Vec<u8> {
    out.text(r#"{"jsonrpc":"2.0","id":"#)
        .integer(id)
        .text(r#","method":"#)
        .string(method)
        .text(r#","params":"#)
}

pub(crate) fn open_notification<'o>(out: &'o mut Vec<u8>, method: &str) -> &'o mut Vec<u8> {
    out.text(r#"{"jsonrpc":"2.0","method":"#)
        .string(method)
        .text(r#","params":"#)
}

/// MCP leaves an unknown ID out, where JSON-RPC would write `null`.
pub(crate) fn error(out: &mut Vec<u8>, id: Option<Json<'_>>, error: &RpcError) {
    out.text(r#"{"jsonrpc":"2.0","#);
    if let Some(id) = id {
        out.text(r#""id":"#).json(id).text(",");
    }
    out.text(r#""error":"#)
        .value(error)
        .expect("a `Value` always serialises")
        .text("}");
}
