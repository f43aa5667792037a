//! The rules for `x-mcp-header` in a tool's schema, and the headers that follow from it.

use mcp_session_core::Json;
use mcp_session_core::mirror::{InvalidAnnotation, ParamHeaders};
use serde_json::{Value, json};

fn marked(kind: impl Into<Value>, name: impl Into<Value>) -> Value {
    json!({ "type": kind.into(), "x-mcp-header": name.into() })
}

fn fault(properties: Value) -> InvalidAnnotation {
    ParamHeaders::from_schema(&json!({ "properties": properties })).unwrap_err()
}

#[test]
fn an_annotation_is_a_unique_token_on_a_primitive_reached_through_properties() {
    for name in [
        json!(""),
        json!("a b"),
        json!("a\r\nb"),
        json!("é"),
        json!(7),
    ] {
        assert!(matches!(
            fault(json!({ "a": marked("string", name) })),
            InvalidAnnotation::Name(_)
        ));
    }
    let twice = json!({ "a": marked("string", "Name"), "b": marked("string", "NAME") });
    assert!(matches!(fault(twice), InvalidAnnotation::Repeated(_)));
    for kind in [
        json!("number"),
        json!("object"),
        json!(["string", "array"]),
        json!("null"),
        Value::Null,
    ] {
        assert!(matches!(
            fault(json!({ "a": marked(kind, "A") })),
            InvalidAnnotation::Type(_)
        ));
    }
    let inner = json!({ "properties": { "b": marked("string", "B") } });
    for outer in [
        json!({ "items": inner }),
        json!({ "oneOf": [inner] }),
        json!({ "if": inner }),
        json!({ "$defs": { "d": inner } }),
    ] {
        assert!(matches!(
            fault(json!({ "a": outer })),
            InvalidAnnotation::Unreachable(_)
        ));
    }
}

#[test]
fn arguments_become_headers_unless_they_are_null_or_absent() {
    let properties = json!({
        "a": marked(json!(["integer", "null"]), "A"),
        "b": { "default": marked("object", "data"), "properties": { "c": marked("boolean", "C") } },
        "d": marked("string", "D"),
    });
    let mirrored = ParamHeaders::from_schema(&json!({ "properties": properties })).unwrap();
    let headers = |arguments| {
        let headers = mirrored.headers(Json::new(arguments).unwrap());
        headers
            .map(|(name, value)| format!("{name}: {value}"))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        headers(r#"{"a": 42.0, "b": {"c": true}}"#),
        ["Mcp-Param-A: 42", "Mcp-Param-C: true"]
    );
    assert_eq!(
        headers(r#"{"a": null, "d": "=?base64??="}"#),
        ["Mcp-Param-D: =?base64?PT9iYXNlNjQ/Pz0=?="]
    );
}
