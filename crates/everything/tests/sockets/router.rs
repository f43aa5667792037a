//! The router: schemas, listings and capabilities.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_session_driver::{Call, Caller, Change, Input, Reply, Router, Tool};
use serde::Deserialize;
use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, Site};

use crate::handlers::tool;
use crate::host::{Host, Running, builder};

fn serve(router: Router) -> Running {
    let server = builder(|_| {}, router)
        .authenticate(async |head| Ok(head.bearer_token().map(Caller::new).unwrap_or_default()));
    Host::tokio().serve(server.build())
}

/// `arguments` is JSON text, so that it can hold what a `Value` cannot.
fn call(site: &Site, name: &str, arguments: &str) -> Value {
    let params = format!(r#"{{"name":"{name}","arguments":{arguments}}}"#);
    let body = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
    site.fetch(Request::post_bytes(body)).last()
}

#[track_caller]
fn assert_tool_error(response: &Value, parts: &[&str]) {
    assert_eq!(response["result"]["isError"], true, "{response}");
    let text = text_of(response);
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    assert!(text.len() < 1200, "{text}");
}

fn list(params: Value) -> Value {
    rpc::request(1, "tools/list", params)
}

fn names(site: &Site, request: Request) -> Value {
    let response = site.fetch(request).last();
    let tools = response["result"]["tools"].as_array().unwrap();
    tools.iter().map(|tool| tool["name"].clone()).collect()
}

#[test]
fn a_tool_runs_only_with_arguments_that_its_schema_allows() {
    let schema = json!({
        "type": "object",
        "$defs": { "port": { "type": "integer", "maximum": 65535 } },
        "properties": {
            "contactMethod": { "enum": ["phone", "email"] },
            "ports": { "type": "array", "items": { "$ref": "#/$defs/port" } },
            "code": { "anyOf": [{ "type": "string", "pattern": "^[a-z]+$" }, { "type": "null" }] },
        },
        "required": ["contactMethod"],
        "additionalProperties": false,
    });
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let site = serve(
        Router::new().tool(Tool::new("t", "", schema), async move |_, _: Value| {
            counted.fetch_add(1, Ordering::Relaxed);
            Ok(Reply::text("ran"))
        }),
    );
    let many = json!({ "contactMethod": "phone", "ports": vec!["x"; 100_000] }).to_string();
    let long_key = json!({ "contactMethod": "phone", "k".repeat(100_000): 1 }).to_string();
    for (arguments, parts) in [
        (
            r#"{"contactMethod":"fax","x":1}"#,
            &[
                "`contactMethod`",
                "enum",
                "phone",
                "'x'",
                "additionalProperties",
            ][..],
        ),
        ("null", &["contactMethod", "required"]),
        (
            r#"{"contactMethod":"phone","ports":[1,70000]}"#,
            &["`ports/1`", "maximum", "65535"],
        ),
        (
            r#"{"contactMethod":"phone","code":"A"}"#,
            &["`code`", "^[a-z]+$"],
        ),
        (
            r#"{"contactMethod":"phone","code":"\ud83d"}"#,
            &["`code`", "pattern"],
        ),
        (
            r#"{"contactMethod":"phone","contactMethod":"fax"}"#,
            &["`contactMethod`"],
        ),
        (&many, &["`ports/0`", "integer"]),
        (&long_key, &["additionalProperties"]),
    ] {
        assert_tool_error(&call(&site, "t", arguments), parts);
    }
    assert_eq!(runs.load(Ordering::Relaxed), 0);
    let allowed = r#"{"contactMethod":"email","ports":[80.0],"code":null}"#;
    assert_eq!(text_of(&call(&site, "t", allowed)), "ran");
}

#[test]
fn arguments_decode_as_real_clients_write_them_and_an_error_names_its_field() {
    #[derive(Deserialize)]
    struct Repeat {
        text: String,
        n: u8,
    }

    let schema =
        json!({ "properties": { "text": { "type": "string" }, "n": { "type": "integer" } } });
    let site = serve(
        Router::new().tool(Tool::new("t", "", schema), async |_, Repeat { text, n }| {
            Ok(Reply::text(text.repeat(n.into())))
        }),
    );
    let response = call(&site, "t", r#"{"text":"a\ud83d","n":2.0}"#);
    assert_eq!(text_of(&response), "a\u{fffd}a\u{fffd}");
    for (arguments, field) in [
        (r#"{"text":"","n":2.5}"#, "`n`"),
        (r#"{"text":"","n":300}"#, "`n`"),
        (r#"{"n":1}"#, "`text`"),
    ] {
        assert_tool_error(&call(&site, "t", arguments), &[field]);
    }
}

#[test]
fn a_unit_struct_stands_for_no_arguments() {
    #[derive(Deserialize)]
    struct NoArgs;

    let router = Router::new()
        .tool(Tool::new("unit", "", json!({})), async |_, NoArgs| {
            Ok(Reply::text("ran"))
        })
        .tool(tool("optional"), async |_, _: Option<u8>| {
            Ok(Reply::text("ran"))
        });
    let site = serve(router);
    for arguments in ["{}", "null", r#"{"unused":1}"#] {
        assert_eq!(text_of(&call(&site, "unit", arguments)), "ran");
    }
    assert_tool_error(&call(&site, "optional", r#"{"a":1}"#), &["expected u8"]);
}

#[test]
fn a_result_must_fit_the_output_schema_unless_it_is_an_error_or_a_question() {
    let output = json!({ "type": "object", "properties": { "n": { "type": "integer" } } });
    let checked = tool("t").with("outputSchema", output);
    let site = serve(
        Router::new().tool(
            checked,
            async |call: Call, arguments: Value| match arguments["give"].as_str() {
                Some("text") => Ok(Reply::text("7")),
                Some("error") => Ok(Reply::tool_error("its own")),
                Some("whole") => Reply::json(&json!({ "structuredContent": { "n": "secret" } })),
                Some("question") if call.state().is_none() => {
                    Ok(Input::new().state("asked").into())
                }
                _ => Reply::structured(&arguments),
            },
        ),
    );
    assert_eq!(
        call(&site, "t", r#"{"n":7}"#)["result"]["structuredContent"]["n"],
        7
    );
    for arguments in [r#"{"n":"secret"}"#, r#"{"give":"whole"}"#] {
        let response = call(&site, "t", arguments);
        assert_tool_error(
            &response,
            &["the tool ran", "outputSchema", "`n`", "integer"],
        );
        assert!(!response.to_string().contains("secret"));
    }
    assert_tool_error(
        &call(&site, "t", r#"{"give":"text"}"#),
        &["no `structuredContent`"],
    );
    assert_eq!(text_of(&call(&site, "t", r#"{"give":"error"}"#)), "its own");
    let question = Request::stateless(&rpc::call(1, "t", json!({ "give": "question" })));
    assert_eq!(
        site.fetch(question).last()["result"]["resultType"],
        "input_required"
    );
}

#[test]
fn an_output_schema_for_an_array_is_listed_only_where_the_revision_allows_it() {
    let listed = tool("t").with("outputSchema", json!({ "type": "array" }));
    let site = serve(Router::new().tool(listed.clone(), async |_, ()| Reply::structured(&[1])));
    let tools = |request| site.fetch(request).last()["result"]["tools"].take();
    assert_eq!(tools(Request::stateless(&list(json!({})))), json!([listed]));
    assert_eq!(tools(Request::post(&list(json!({})))), json!([tool("t")]));
    assert_eq!(text_of(&call(&site, "t", "{}")), "[1]");
}

#[test]
fn the_listing_refuses_a_cursor_that_it_did_not_issue() {
    let site = serve(Router::new().tool(tool("t"), async |_, ()| Ok(Reply::empty())));
    for cursor in [json!("2"), json!(2)] {
        let response = site.fetch(Request::post(&list(json!({ "cursor": cursor }))));
        assert_eq!(response.last()["error"]["code"], -32602);
    }
    for cursor in [json!(null), json!("")] {
        assert_eq!(
            names(&site, Request::post(&list(json!({ "cursor": cursor })))),
            json!(["t"])
        );
    }
}

#[test]
fn a_method_replaces_the_listing_and_gets_only_unknown_tools() {
    let router = Router::new()
        .tool(tool("t"), async |_, ()| Ok(Reply::text("the tool")))
        .method("tools/list", async |call: Call| {
            Reply::page(&call, [tool("own")], 10)
        })
        .method("tools/call", async |_| Ok(Reply::text("any other")));
    let site = serve(router);
    assert_eq!(
        names(&site, Request::post(&list(json!({})))),
        json!(["own"])
    );
    assert_eq!(text_of(&call(&site, "t", "{}")), "the tool");
    assert_eq!(text_of(&call(&site, "other", "{}")), "any other");
    assert_eq!(call(&site, "t", "[1]")["error"]["code"], -32602);

    let bare = serve(Router::new());
    assert_eq!(
        bare.fetch(Request::post(&list(json!({})))).last()["error"]["code"],
        -32601
    );
}

#[test]
fn a_filtered_tool_is_neither_listed_nor_called() {
    let mut router = Router::new()
        .filter_tools(|call, tool| tool.name() != "wipe" || call.principal() == Some("root"))
        .filter_tools(|_, tool| tool.name() != "retired");
    for name in ["wipe", "retired", "read"] {
        router = router.tool(tool(name), async |_, ()| Ok(Reply::text("ran")));
    }
    let site = serve(router);
    let listing = |user| names(&site, Request::post(&list(json!({}))).by(user));
    assert_eq!(listing("root"), json!(["wipe", "read"]));
    assert_eq!(listing("guest"), json!(["read"]));
    let wipe = |user| {
        site.fetch(Request::post(&rpc::call(1, "wipe", json!({}))).by(user))
            .last()
    };
    assert_eq!(text_of(&wipe("root")), "ran");
    assert_eq!(wipe("guest")["error"]["message"], "unknown tool 'wipe'");
}

#[test]
fn tools_change_while_the_router_is_served_and_clients_are_told() {
    let router = Router::new();
    let tools = router.tools();
    let site = serve(router);
    let mut listener = site.start(Request::get().session(&site.open()));
    let listing = || names(&site, Request::post(&list(json!({}))));
    assert_eq!(listing(), json!([]));

    for (name, answer) in [("b", "old"), ("a", "other"), ("b", "new")] {
        let run = async move |_, ()| Ok(Reply::text(answer));
        tools.insert(&site.server, tool(name), run).unwrap();
    }
    assert_eq!(listing(), json!(["b", "a"]));
    assert_eq!(text_of(&call(&site, "b", "{}")), "new");

    let invalid = Tool::new("c", "", json!([]));
    assert!(
        tools
            .insert(&site.server, invalid, async |_, ()| Ok(Reply::empty()))
            .is_err()
    );
    assert!(tools.remove(&site.server, "b").is_some());
    assert!(tools.remove(&site.server, "b").is_none());
    assert_eq!(listing(), json!(["a"]));
    assert_eq!(call(&site, "b", "{}")["error"]["code"], -32602);
    let heard = listener.until(|seen| seen.messages().len() == 4).last();
    assert_eq!(heard["method"], "notifications/tools/list_changed");
}

#[test]
fn the_routers_capabilities_are_merged_with_the_configurations() {
    let router = Router::new()
        .method("resources/list", async |_| Ok(Reply::empty()))
        .method("prompts/list", async |_| Ok(Reply::empty()));
    let server = builder(
        |config| {
            config
                .capabilities
                .insert("resources".into(), json!({ "subscribe": true }));
            config
                .capabilities
                .insert("prompts".into(), json!({ "listChanged": false }));
        },
        router,
    );
    let site = Host::tokio().serve(server.build());
    let declared = &site.server.config().capabilities;
    assert_eq!(
        declared["resources"],
        json!({ "subscribe": true, "listChanged": true })
    );
    assert_eq!(declared["prompts"], json!({ "listChanged": false }));

    let mut listener = site.start(Request::get().session(&site.open()));
    site.server.announce(&Change::Resources);
    let heard = listener.until(|seen| !seen.messages().is_empty()).last();
    assert_eq!(heard["method"], "notifications/resources/list_changed");
}

#[test]
fn a_long_text_changes_no_verdict() {
    let properties = json!({
        "free": { "type": "string", "description": "Any text" },
        "short": { "type": "string", "maxLength": 3 },
        "number": { "type": "number" },
    });
    let plain =
        json!({ "properties": properties, "required": ["free"], "additionalProperties": false });
    let limited =
        json!({ "properties": properties, "patternProperties": { "^f": { "maxLength": 3 } } });
    let measure = async |_, arguments: Value| {
        Ok(Reply::text(
            arguments["free"].as_str().unwrap().len().to_string(),
        ))
    };
    let router = Router::new()
        .tool(Tool::new("plain", "", plain), measure)
        .tool(Tool::new("limited", "", limited), measure);
    let site = serve(router);
    let long = "a\"\n".repeat(10_000);
    let outcome = |name, arguments: Value| call(&site, name, &arguments.to_string());
    assert_eq!(
        text_of(&outcome("plain", json!({ "free": long, "short": "ab" }))),
        "30000"
    );
    for (name, arguments, field) in [
        ("plain", json!({ "free": long, "short": "abcd" }), "`short`"),
        ("plain", json!({ "free": "", "short": long }), "`short`"),
        ("plain", json!({ "free": long, "number": long }), "`number`"),
        ("plain", json!({ "free": [long] }), "`free`"),
        ("plain", json!({ "free": long, "other": 1 }), "'other'"),
        ("limited", json!({ "free": long }), "`free`"),
    ] {
        assert_tool_error(&outcome(name, arguments), &[field]);
    }
}
