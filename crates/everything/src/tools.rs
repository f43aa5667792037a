//! The demo's own tools.

use std::collections::BTreeMap;
use std::time::Duration;

use mcp_session_driver::{Call, LogLevel, Progress, Reply, Router, RpcError, Tool, Value, json};
use serde::Deserialize;
use serde::de::IgnoredAny;

pub(crate) fn add_to(router: Router) -> Router {
    let count_of =
        |description: &str| json!({ "type": "integer", "minimum": 0, "description": description });
    let (n, interval_ms) = (
        count_of("How many to send"),
        count_of("The pause before each"),
    );
    let echo_schema = json!({ "type": "object", "properties": { "text": { "type": "string" } }, "required": ["text"] });
    let series = |properties: Value| json!({ "type": "object", "properties": properties, "required": ["n"] });
    let count_schema = series(
        json!({ "n": n, "interval_ms": interval_ms, "pad": count_of("The length of each message") }),
    );
    let notify_schema = series(json!({ "n": n, "interval_ms": interval_ms }));
    router
        .tool(Tool::new("echo", "Returns its text", echo_schema), echo)
        .tool(
            Tool::new("count", "Reports progress from 1 to n", count_schema),
            count,
        )
        .tool(
            Tool::new(
                "notify",
                "Returns at once, then logs 1 to n outside any call",
                notify_schema,
            ),
            notify,
        )
        .tool(
            Tool::new(
                "request_info",
                "Describes the request that carried this call",
                json!({ "type": "object" }),
            ),
            request_info,
        )
}

/// Adds `count` tools that do what `echo` does, each with a definition of a usual size.
pub fn add_made_up_tools(router: Router, count: u16) -> Router {
    let text = json!({ "type": "string", "description": "Any words, which come back unchanged" });
    let schema = json!({ "type": "object", "properties": { "text": text }, "required": ["text"] });
    (1..=count).fold(router, |router, n| {
        let description =
            format!("Returns its text. It is number {n} of the tools that only lengthen the list.");
        router.tool(
            Tool::new(&format!("extra_{n}"), &description, schema.clone()),
            echo,
        )
    })
}

/// Adds `checked_echo`, which does what `echo` does under a schema of 200 properties, with references,
/// alternatives and a pattern.
pub fn add_large_schema(router: Router) -> Router {
    let closed = |properties: Value| {
        let required = Vec::from_iter(
            properties
                .as_object()
                .into_iter()
                .flat_map(|all| all.keys()),
        );
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
    };
    let list = |items: Value| json!({ "type": "array", "items": items, "maxItems": 100 });
    let bound = json!({ "type": ["integer", "null"], "minimum": 0 });
    let range = closed(json!({ "range": closed(json!({ "from": bound, "to": bound })) }));
    let tags =
        closed(json!({ "tags": list(json!({ "enum": ["prod", "test", "eu-west", "canary"] })) }));
    let filter = closed(json!({
        "field": { "type": "string", "pattern": "^[a-z]+(\\.[a-z0-9]+)*$" },
        "negate": { "type": "boolean" },
        "weight": { "type": "number", "minimum": 0, "maximum": 10 },
        "any": list(json!({ "oneOf": [range, tags] })),
    }));
    let page = closed(json!({ "size": bound, "sort": list(json!({ "type": "string" })) }));
    let filters = list(json!({ "$ref": "#/$defs/filter" }));
    let mut properties = json!({
        "text": { "type": "string" },
        "context": closed(json!({ "filters": filters, "page": page })),
    });
    for n in 3..=200 {
        properties[format!("option_{n}")] = filters.clone();
    }
    let schema = json!({ "type": "object", "$defs": { "filter": filter }, "properties": properties, "required": ["text"] });
    router.tool(Tool::new("checked_echo", "Returns its text", schema), echo)
}

#[derive(Deserialize)]
#[cfg_attr(feature = "rmcp", derive(schemars::JsonSchema))]
pub(crate) struct Echo {
    pub(crate) text: String,
}

async fn echo(_: Call, Echo { text }: Echo) -> Result<Reply, RpcError> {
    Ok(Reply::text(text))
}

#[derive(Deserialize)]
#[cfg_attr(feature = "rmcp", derive(schemars::JsonSchema))]
pub(crate) struct Series {
    pub(crate) n: u32,
    #[serde(default)]
    pub(crate) interval_ms: u64,
    #[serde(default)]
    pub(crate) pad: usize,
}

async fn count(
    call: Call,
    Series {
        n,
        interval_ms,
        pad,
    }: Series,
) -> Result<Reply, RpcError> {
    if pad > call.server().config().limits.message_bytes {
        return Ok(Reply::tool_error("`pad` is larger than a message may be"));
    }
    let message = "x".repeat(pad);
    for step in 1..=n {
        if interval_ms > 0 {
            call.sleep(Duration::from_millis(interval_ms)).await?;
        }
        call.progress(Progress::new(step).of(n).message(&message))
            .await?;
    }
    Ok(Reply::text(format!("counted {n}")))
}

async fn notify(call: Call, Series { n, interval_ms, .. }: Series) -> Result<Reply, RpcError> {
    let Some(session) = call.session() else {
        return Ok(Reply::tool_error(
            "`notify` needs a session, and this request has none",
        ));
    };
    let server = call.server().clone();
    call.server().spawn({
        let call = call.clone();
        async move {
            // "Cancelled" includes "ended": the result goes first.
            call.cancelled().await;
            drop(call);
            for step in 1..=n {
                if interval_ms > 0 {
                    server.sleep(Duration::from_millis(interval_ms)).await;
                }
                if session.log(LogLevel::Info, step).await.is_err() {
                    break;
                }
            }
        }
    });
    Ok(Reply::text("started"))
}

async fn request_info(call: Call, _: IgnoredAny) -> Result<Reply, RpcError> {
    Ok(Reply::text(describe_request(&call, call.head().headers())))
}

pub(crate) fn describe_request<'h>(
    call: &Call,
    lines: impl Iterator<Item = (&'h str, &'h str)>,
) -> String {
    let mut headers = BTreeMap::<&str, String>::new();
    for (name, value) in lines {
        headers
            .entry(name)
            .and_modify(|earlier| earlier.extend([", ", value]))
            .or_insert_with(|| value.into());
    }
    let info = json!({
        "session_id": call.session_id().map(|id| id.to_string()),
        "protocol_version": call.version().as_str(),
        "headers": headers,
        "principal": call.principal(),
    });
    info.to_string()
}
