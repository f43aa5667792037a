//! What each kind of reply looks like to a client of each era.

use mcp_session_core::server::{Call, Content, Input, Notification, Reply};
use mcp_session_core::{Json, RpcError};
use serde_json::{Value, json};
use testkit::{Request, Response, rpc};

use crate::world::World;

fn answered(request: Request, handler: impl FnOnce(&Call) -> Result<Reply, RpcError>) -> Response {
    let mut world = World::new();
    let (wire, call) = world.begin(request);
    world
        .server
        .respond(world.now, &call, handler(&call))
        .unwrap();
    world.seen(wire)
}

fn older() -> Request {
    Request::post(&rpc::call(1, "any", json!({})))
}

fn newest() -> Request {
    Request::stateless(&rpc::call(1, "any", json!({})))
}

fn json(text: &str) -> Json<'_> {
    Json::new(text).unwrap()
}

#[test]
fn data_that_is_no_object_is_structured_only_where_the_revision_allows_it() {
    for data in [json!([1, "two"]), json!(21.5), json!("warm")] {
        let content = json!([{ "type": "text", "text": data.to_string() }]);
        let result = &answered(newest(), |_| Reply::structured(&data)).last()["result"];
        assert_eq!(result["structuredContent"], data);
        assert_eq!(result["content"], content);
        let result = &answered(older(), |_| Reply::structured(&data)).last()["result"];
        assert_eq!(*result, json!({ "content": content }));
    }
}

#[test]
fn contents_resources_and_prompts_have_the_specifications_shapes() {
    let image = json!({ "type": "image", "data": "AQL/", "mimeType": "image/png" });
    let text = json!({ "uri": "a://1", "mimeType": "text/plain", "text": "hi" });
    let blob = json!({ "uri": "a://1", "mimeType": "a/b", "blob": "AQ==" });
    let items = [
        Content::audio([1], "audio/wav"),
        Content::link("a://1", "One").with("size", 2),
        Content::resource_text("a://1", "text/plain", "hi"),
        Content::resource_blob("a://1", "a/b", [1]),
    ];
    let written = json!([
        { "type": "audio", "data": "AQ==", "mimeType": "audio/wav" },
        { "type": "resource_link", "uri": "a://1", "name": "One", "size": 2 },
        { "type": "resource", "resource": text },
        { "type": "resource", "resource": blob },
    ]);
    let message = json!({ "role": "user", "content": { "type": "text", "text": "hi" } });
    for (reply, expected) in [
        (
            Reply::image([1, 2, 255], "image/png"),
            json!({ "content": [image] }),
        ),
        (Reply::content(items), json!({ "content": written })),
        (
            Reply::resource_text("a://1", "text/plain", "hi"),
            json!({ "contents": [text] }),
        ),
        (
            Reply::resource_blob("a://1", "a/b", [1]),
            json!({ "contents": [blob] }),
        ),
        (
            Reply::prompt([Content::text("hi")]),
            json!({ "messages": [message] }),
        ),
    ] {
        assert_eq!(answered(older(), |_| Ok(reply)).last()["result"], expected);
    }
}

#[test]
fn a_reply_says_whether_it_is_an_error_or_asks_for_input() {
    let raw = |text| Reply::raw(json(text)).unwrap();
    for (reply, expected) in [
        (Reply::text("fine"), (false, false)),
        (Reply::tool_error("no"), (true, false)),
        (raw(r#"{"isError": true}"#), (true, false)),
        (
            raw(r#"{"a": {"isError": true}, "isError": false}"#),
            (false, false),
        ),
        (raw(r#"{"resultType": "input_required"}"#), (false, true)),
        (Input::new().roots("roots").into(), (false, true)),
        (
            Reply::raw_error(json(r#"{"code": 1}"#)).unwrap(),
            (true, false),
        ),
    ] {
        assert_eq!(
            (reply.is_error(), reply.asks_for_input()),
            expected,
            "{reply:?}"
        );
    }
}

#[test]
fn a_raw_result_gains_only_what_the_revision_demands() {
    let info = json!({ "name": "test", "version": "1" });
    for text in [
        "{ }",
        "{\"a\": {}\n}",
        r#"{"_meta": { } }"#,
        r#"{"_meta":{"b":1},"a":2}"#,
    ] {
        let mut expected: Value = text.parse().unwrap();
        assert_eq!(
            answered(older(), |_| Reply::raw(json(text))).last()["result"],
            expected
        );
        expected["resultType"] = "complete".into();
        expected["_meta"]["io.modelcontextprotocol/serverInfo"] = info.clone();
        assert_eq!(
            answered(newest(), |_| Reply::raw(json(text))).last()["result"],
            expected
        );
    }
    assert!(Reply::raw(json("[]")).is_err());
}

#[test]
fn a_raw_error_is_unchanged_unless_the_revision_forbids_its_code() {
    let error = r#"{"code":-32002,"message":"gone","data":123456789012345678901234567890,"x":1}"#;
    let response = answered(older(), |_| Reply::raw_error(json(error)));
    assert_eq!(
        response.body.trim_end(),
        format!(r#"{{"jsonrpc":"2.0","id":1,"error":{error}}}"#)
    );
    let response = answered(newest(), |_| Reply::raw_error(json(error))).last();
    assert_eq!(response["error"]["code"], -32602);
    assert_eq!(response["error"]["message"], "gone");
    assert!(Reply::raw_error(json(r#"{"message":"no code"}"#)).is_err());
}

fn page(items: std::ops::Range<u32>, cursor: &Value) -> Value {
    let params = json!({ "cursor": cursor, "left_to_the_test": true });
    let request = Request::post(&rpc::request(1, "resources/list", params));
    answered(request, |call| Reply::page(call, items, 3)).last()
}

#[test]
fn pages_give_each_item_once_and_the_last_has_no_cursor() {
    for len in 0..8 {
        let mut seen = Vec::new();
        let mut cursor = Value::Null;
        let mut pages = 0;
        while pages == 0 || !cursor.is_null() {
            let result = page(0..len, &cursor)["result"].take();
            seen.extend(result["resources"].as_array().unwrap().clone());
            cursor = result["nextCursor"].clone();
            pages += 1;
        }
        assert_eq!(seen, Vec::from_iter(0..len));
        assert_eq!(pages, len.div_ceil(3).max(1));
    }
}

#[test]
fn a_cursor_is_refused_unless_it_was_issued_and_still_fits() {
    let issued = page(1..9, &json!(""))["result"]["nextCursor"].take();
    assert_eq!(
        page(1..99, &issued)["result"]["resources"],
        json!([4, 5, 6])
    );
    for (items, cursor) in [
        (0..9, issued.clone()),
        (2..9, issued.clone()),
        (1..2, issued),
        (1..9, json!("3")),
        (1..9, json!("0-00000000")),
        (1..9, json!(3)),
    ] {
        assert_eq!(page(items, &cursor)["error"]["code"], -32602, "{cursor}");
    }
}

#[test]
fn a_log_that_is_sent_as_any_notification_goes_only_to_a_client_that_wants_it() {
    for (wanted, expected) in [(None, 0), (Some("warning"), 1), (Some("debug"), 2)] {
        let mut message = rpc::call(1, "any", json!({}));
        if let Some(level) = wanted {
            message["params"]["_meta"]["io.modelcontextprotocol/logLevel"] = level.into();
        }
        let mut world = World::new();
        let (wire, call) = world.begin(Request::stateless(&message));
        for level in ["info", "error"] {
            let mut buffer = Vec::new();
            let params = json!({ "level": level, "data": 1 });
            let log = Notification::new(&mut buffer, "notifications/message", &params).unwrap();
            world
                .server
                .endpoint()
                .send(world.now, (&call).into(), &log)
                .unwrap();
        }
        world
            .server
            .respond(world.now, &call, Ok(Reply::empty()))
            .unwrap();
        assert_eq!(
            world.seen(wire).messages().len(),
            expected + 1,
            "{wanted:?}"
        );
    }
}
