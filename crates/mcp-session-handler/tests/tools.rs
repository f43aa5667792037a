//! Which tools can be served.

use mcp_session_handler::{CompiledTool, Routes, Tool};
use serde_json::{Value, json};

fn compile(schema: Value) -> Result<CompiledTool, String> {
    CompiledTool::new(Tool::new("t", "", schema)).map_err(|error| error.to_string())
}

#[test]
fn a_schema_that_allows_objects_is_listed_with_that_type() {
    for schema in [
        json!({}),
        json!({ "properties": { "a": {} } }),
        json!({ "type": ["object", "null"] }),
        json!({ "oneOf": [{ "type": "object" }, { "type": "string" }] }),
    ] {
        assert_eq!(
            json!(compile(schema).unwrap().tool())["inputSchema"]["type"],
            "object"
        );
    }
}

#[test]
fn any_other_root_is_refused() {
    for schema in [
        json!(null),
        json!(true),
        json!([]),
        json!({ "type": "array" }),
        json!({ "type": "null" }),
        json!({ "enum": ["a"] }),
        json!({ "anyOf": [{ "type": "string" }, { "const": 1 }] }),
    ] {
        let error = compile(schema).unwrap_err();
        assert!(
            error.starts_with("tool `t`: `inputSchema` must describe an object"),
            "{error}"
        );
    }
}

#[cfg(feature = "schemars")]
#[test]
fn a_derived_schema_is_an_object_or_is_refused() {
    #[derive(schemars::JsonSchema)]
    struct NoArgs;

    #[derive(schemars::JsonSchema)]
    struct Count {
        #[serde(rename = "n")]
        _n: u8,
    }

    let empty = json!({ "type": "object", "properties": {} });
    assert_eq!(json!(Tool::of::<NoArgs>("t", ""))["inputSchema"], empty);
    assert_eq!(json!(Tool::of::<()>("t", ""))["inputSchema"], empty);
    assert!(CompiledTool::new(Tool::of::<Vec<u8>>("t", "")).is_err());

    let tool = CompiledTool::new(Tool::of::<Value>("t", "").returning::<Count>()).unwrap();
    assert_eq!(json!(tool.tool())["outputSchema"]["required"], json!(["n"]));
}

#[cfg(feature = "validation")]
#[test]
fn an_invalid_schema_is_refused_with_its_cause() {
    let error = compile(json!({ "properties": { "a": { "type": "text" } } })).unwrap_err();
    assert!(
        error.contains("`inputSchema`") && error.contains("properties/a/type"),
        "{error}"
    );
    let tool = Tool::new("t", "", json!({})).with("outputSchema", json!({ "required": 1 }));
    assert!(
        CompiledTool::new(tool)
            .unwrap_err()
            .to_string()
            .contains("`outputSchema`")
    );
}

#[cfg(feature = "validation")]
#[test]
fn a_reference_to_another_document_is_refused_and_never_fetched() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    for schema in [
        json!({ "properties": { "a": { "$ref": url } } }),
        json!({ "$schema": url }),
    ] {
        let error = compile(schema).unwrap_err();
        assert!(error.contains(&url), "{error}");
    }
    assert_eq!(
        listener.accept().unwrap_err().kind(),
        std::io::ErrorKind::WouldBlock
    );
}

#[test]
fn capabilities_follow_the_routes_but_never_offer_subscriptions() {
    let mut routes = Routes::default();
    routes.add_tool(compile(json!({})).unwrap(), ());
    routes.add_method("resources/subscribe", ());
    routes.add_method("completion/complete", ());
    let changes = json!({ "listChanged": true });
    let expected = json!({ "tools": changes, "resources": changes, "completions": {} });
    assert_eq!(json!(routes.capabilities()), expected);
}

#[test]
#[should_panic = "two tools called `t`"]
fn a_tools_name_cannot_be_taken_twice() {
    let mut routes = Routes::default();
    routes.add_tool(compile(json!({})).unwrap(), ());
    routes.add_tool(compile(json!({})).unwrap(), ());
}
