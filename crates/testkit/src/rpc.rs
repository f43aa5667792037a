//! JSON-RPC messages.

use serde_json::{Value, json};

pub const LATEST: &str = "2025-11-25";
pub const STATELESS: &str = "2026-07-28";

pub fn request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "method": method, "params": params })
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": method, "params": params })
}

pub fn result(id: &Value, result: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "result": result })
}

/// From a client that can do sampling and give roots, but cannot elicit.
pub fn initialize(version: &str) -> Value {
    let (capabilities, info) = (
        json!({ "sampling": {}, "roots": {} }),
        json!({ "name": "test", "version": "1" }),
    );
    request(
        0,
        "initialize",
        json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": info }),
    )
}

pub fn ping(id: impl Into<Value>) -> Value {
    request(id, "ping", json!({}))
}

/// It always asks for progress.
pub fn call(id: impl Into<Value>, tool: &str, arguments: Value) -> Value {
    request(
        id,
        "tools/call",
        json!({ "name": tool, "arguments": arguments, "_meta": { "progressToken": "t" } }),
    )
}

pub fn echo(id: impl Into<Value>, text: &str) -> Value {
    call(id, "echo", json!({ "text": text }))
}

pub fn cancel(id: impl Into<Value>) -> Value {
    notification("notifications/cancelled", json!({ "requestId": id.into() }))
}

/// The text of a tool's result.
#[track_caller]
pub fn text_of(response: &Value) -> &str {
    response["result"]["content"][0]["text"]
        .as_str()
        .unwrap_or_else(|| panic!("no text in {response}"))
}
