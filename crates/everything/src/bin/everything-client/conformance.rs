//! What the conformance suite expects an application to do in its client scenarios.

use std::env;

use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;

/// Uses whatever the server lists, with the suite's own calls where it gives some.
pub(crate) async fn play<R: Runtime + Default>(url: &str) -> Result<(), Error> {
    let capabilities = json!({"elicitation": {}, "roots": {}, "sampling": {}});
    let options = Options::new().on_request(capabilities, async |request| answer(&request));
    let scenario = env::var("MCP_CONFORMANCE_SCENARIO").unwrap_or_default();
    let context = env::var("MCP_CONFORMANCE_CONTEXT").unwrap_or_default();
    let context: Value = context.parse().unwrap_or_default();
    #[cfg(feature = "oauth")]
    let options = options.oauth(crate::login::oauth::<R>(&scenario, &context)?);
    let client = Client::<R>::connect_with(url, options).await?;
    let outcome = exercise(&client, &scenario, &context).await;
    client.close().await;
    outcome
}

async fn exercise<R: Runtime>(
    client: &Client<R>,
    scenario: &str,
    context: &Value,
) -> Result<(), Error> {
    let tools = list(client, "tools").await?;
    match (scenario, context["toolCalls"].as_array()) {
        ("json-schema-ref-no-deref", _) => {}
        ("json-schema-2020-12-preservation", _) => {
            let tool = tools
                .iter()
                .find(|tool| tool["name"] == "json_schema_2020_12_tool");
            client
                .call_tool(
                    "json_schema_echo",
                    json!({"schema": tool.map(|tool| &tool["inputSchema"])}),
                )
                .await?;
        }
        (_, Some(calls)) => {
            for call in calls {
                client.request("tools/call", call).await?;
            }
        }
        (_, None) => {
            for tool in &tools {
                let arguments = fill(&tool["inputSchema"], |property| {
                    match property["type"].as_str()? {
                        "number" | "integer" => Some(json!(2)),
                        "string" => Some(json!("text")),
                        _ => None,
                    }
                });
                client
                    .call_tool(tool["name"].as_str().unwrap_or_default(), arguments)
                    .await?;
            }
        }
    }
    for (kind, method, key) in [
        ("resources", "resources/read", "uri"),
        ("prompts", "prompts/get", "name"),
    ] {
        if client.server().capabilities().get(kind).is_some() {
            for item in list(client, kind).await? {
                client.request(method, json!({key: item[key]})).await?;
            }
        }
    }
    Ok(())
}

async fn list<R: Runtime>(client: &Client<R>, kind: &str) -> Result<Vec<Value>, Error> {
    let all = client.list(&format!("{kind}/list")).await?;
    Ok(all
        .json()
        .get(kind)
        .and_then(|items| items.parse().ok())
        .unwrap_or_default())
}

/// Plays a user who accepts each form as it is shown, with its defaults.
fn answer(request: &ServerRequest) -> Result<Value, RpcError> {
    let params: Value = request.params().parse().map_err(RpcError::invalid_params)?;
    match request.method() {
        "elicitation/create" => {
            let content = fill(&params["requestedSchema"], |property| {
                property.get("default").cloned()
            });
            Ok(json!({"action": "accept", "content": content}))
        }
        "roots/list" => Ok(json!({"roots": []})),
        "sampling/createMessage" => Ok(
            json!({"role": "assistant", "model": "none", "content": {"type": "text", "text": "text"}}),
        ),
        method => Err(RpcError::method_not_found(method)),
    }
}

fn fill(schema: &Value, value_for: impl Fn(&Value) -> Option<Value>) -> Value {
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties
        .filter_map(|(name, property)| Some((name.clone(), value_for(property)?)))
        .collect()
}
