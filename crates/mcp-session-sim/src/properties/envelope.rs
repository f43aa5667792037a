use mcp_session_core::Json;
use mcp_session_core::jsonrpc::{Envelope, Kind, Malformed, Payload};
use serde_json::Value;

const MAX_DEPTH: usize = 12;
const MAX_BATCH: usize = 4;

/// The envelope parser agrees with a reading of the same text through `serde_json::Value`.
pub fn envelope(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else {
        return;
    };
    let (ours, json) = (
        Payload::parse(text, MAX_DEPTH, MAX_BATCH),
        text.strip_prefix('\u{feff}').unwrap_or(text),
    );
    let Ok(value) = serde_json::from_str::<Value>(json) else {
        // A `Value` also refuses what is JSON by its grammar: a huge number, or half a surrogate pair.
        return assert!(
            ours.is_err() || Json::new(json).is_ok(),
            "took what is not JSON"
        );
    };
    assert_eq!(
        Json::new(json).and_then(Json::parse::<Value>).ok().as_ref(),
        Some(&value)
    );
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(&value), Vec::as_slice);
    let is_valid =
        (1..=MAX_BATCH).contains(&items.len()) && items.iter().all(|item| kind_of(item).is_some());
    match ours {
        Ok(payload) => {
            assert!(
                is_valid && depth(&value) <= MAX_DEPTH,
                "took what is not JSON-RPC"
            );
            assert_eq!(
                (payload.messages().len(), value.is_array()),
                (items.len(), matches!(payload, Payload::Batch(_)))
            );
            for (message, item) in payload.messages().iter().zip(items) {
                compare(message, item);
            }
        }
        // A `Value` keeps the last of two equal keys, and so hides what the first held.
        Err(rejected) if matches!(rejected.reason, Malformed::DuplicateKey(_)) => {}
        Err(rejected) if matches!(rejected.reason, Malformed::TooDeep(_)) => {
            assert!(
                depth(&value) > MAX_DEPTH || brackets(&value.to_string()) < brackets(json),
                "not too deep"
            )
        }
        Err(rejected) => assert!(!is_valid, "refused valid JSON-RPC: {rejected}"),
    }
}

fn brackets(text: &str) -> usize {
    text.matches(['[', '{']).count()
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn params_of(message: &Value) -> Option<&Value> {
    message
        .get("params")
        .filter(|params| !params.is_null() && params.as_array().is_none_or(|it| !it.is_empty()))
}

fn kind_of(message: &Value) -> Option<Kind> {
    let (id, has) = (message.get("id"), |key: &str| !message[key].is_null());
    let has_id = id.is_some_and(|id| id.is_string() || id.is_number());
    if message.get("jsonrpc")? != "2.0"
        || params_of(message).is_some_and(|params| !params.is_object())
    {
        return None;
    }
    match (has("method"), has("result"), has("error")) {
        (true, false, false) if !message["method"].is_string() => None,
        (true, false, false) if id.is_none() => Some(Kind::Notification),
        (true, false, false) => has_id.then_some(Kind::Request),
        (false, false, true) => Some(Kind::Response),
        (false, _, false) => (has_id && message.get("result").is_some()).then_some(Kind::Response),
        _ => None,
    }
}

fn compare(message: &Envelope<&str>, item: &Value) {
    let value = |json: Option<Json<'_>>| {
        json.map(|json| json.parse::<Value>().expect("a part is not JSON"))
    };
    assert_eq!(Some(message.kind()), kind_of(item));
    assert_eq!(
        message.method(),
        item["method"].as_str().unwrap_or_default()
    );
    assert_eq!(
        value(message.id()).as_ref(),
        item.get("id").filter(|id| id.is_string() || id.is_number())
    );
    assert_eq!(value(message.params()).as_ref(), params_of(item));
    assert_eq!(value(message.error()).unwrap_or_default(), item["error"]);
    assert_eq!(value(message.result()).unwrap_or_default(), item["result"]);
    for (key, member) in params_of(item)
        .and_then(Value::as_object)
        .into_iter()
        .flatten()
    {
        assert_eq!(
            value(message.params().and_then(|params| params.get(key))).as_ref(),
            Some(member)
        );
    }
}
