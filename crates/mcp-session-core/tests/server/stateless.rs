//! 2026-07-28.

use mcp_session_core::mirror::ParamHeaders;
use mcp_session_core::server::{CancelReason, Change, Reply};
use mcp_session_core::{LogLevel, RpcError};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, STATELESS};

use crate::world::{World, seconds, slow};

fn server_meta() -> Value {
    json!({ "io.modelcontextprotocol/serverInfo": { "name": "test", "version": "1" } })
}

fn listen(filter: Value) -> Request {
    Request::stateless(&rpc::request(
        "sub",
        "subscriptions/listen",
        json!({ "notifications": filter }),
    ))
}

#[test]
fn discovery_lists_every_revision_and_leaves_no_state() {
    let mut world = World::with(|config| config.instructions = Some("Be kind.".into()));
    let seen = world.fetch(
        Request::stateless(&rpc::request(1, "server/discover", json!({}))).session("ignored"),
    );
    let result = &seen.json()["result"];
    assert_eq!(
        result["supportedVersions"],
        json!([
            STATELESS,
            "2025-11-25",
            "2025-06-18",
            "2025-03-26",
            "2024-11-05"
        ])
    );
    assert_eq!(
        (&result["instructions"], &result["capabilities"]["logging"]),
        (&json!("Be kind."), &json!({}))
    );
    assert_eq!(seen.header("mcp-session-id"), None);
    world.assert_untouched();
}

#[test]
fn results_gain_what_they_lack_and_keep_what_they_have() {
    let mut world = World::new();
    let listed = world
        .fetch(Request::stateless(&rpc::request(
            1,
            "tools/list",
            json!({}),
        )))
        .json();
    assert_eq!(
        listed["result"],
        json!({ "tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private", "_meta": server_meta() })
    );
    let mut own_meta = server_meta();
    own_meta["x"] = json!(1);
    let read = rpc::request(1, "resources/read", json!({ "uri": "test://guarded" }));
    for (request, result, expected) in [
        (
            slow(1),
            "{ }",
            json!({ "resultType": "complete", "_meta": server_meta() }),
        ),
        (
            slow(1),
            "{\"_meta\":\n{\r\n}}",
            json!({ "resultType": "complete", "_meta": server_meta() }),
        ),
        (
            read,
            r#"{"ttlMs":5,"cacheScope":"public","_meta":{"x":1}}"#,
            json!({ "resultType": "complete", "ttlMs": 5, "cacheScope": "public", "_meta": own_meta }),
        ),
    ] {
        let (wire, call) =
            world.begin(Request::stateless(&request).header("Accept", "text/event-stream"));
        world.reply(
            &call,
            Reply::json(&RawValue::from_string(result.into()).unwrap()).unwrap(),
        );
        assert_eq!(world.seen(wire).last()["result"], expected);
    }
    assert_eq!(
        world
            .fetch(Request::post(&rpc::request(1, "tools/list", json!({}))))
            .json()["result"],
        json!({ "tools": [] })
    );
}

#[test]
fn each_fault_has_its_status_and_code() {
    let (mut world, echo) = (World::new(), Request::stateless(&rpc::echo(1, "x")));
    let edited = |from: &str, to: &str| Request {
        body: String::from_utf8_lossy(&echo.body).replace(from, to).into(),
        ..echo.clone()
    };
    let method = |name| Request::stateless(&rpc::request(1, name, json!({})));
    for (request, status, code) in [
        (echo.clone().without("MCP-Protocol-Version"), 400, -32020),
        (
            echo.clone().header("MCP-Protocol-Version", rpc::LATEST),
            400,
            -32020,
        ),
        (echo.clone().without("Mcp-Method"), 400, -32020),
        (echo.clone().header("Mcp-Method", "Tools/Call"), 400, -32020),
        (echo.clone().without("Mcp-Name"), 400, -32020),
        (echo.clone().also("Mcp-Name", "other"), 400, -32020),
        (
            echo.clone().header("Mcp-Name", "=?base64?ZWNobw?="),
            400,
            -32020,
        ),
        (
            edited(STATELESS, "2099-01-01").header("MCP-Protocol-Version", "2099-01-01"),
            400,
            -32022,
        ),
        (edited("protocolVersion", "x"), 400, -32602),
        (edited("clientCapabilities", "x"), 400, -32602),
        (
            edited("progressToken", "io.modelcontextprotocol/logLevel"),
            400,
            -32602,
        ),
        (method("initialize"), 404, -32601),
        (method("ping"), 404, -32601),
        (method("no/such"), 404, -32601),
    ] {
        let seen = world.fetch(request.clone());
        assert_eq!(
            (
                seen.status,
                &seen.json()["error"]["code"],
                &seen.json()["id"]
            ),
            (status, &json!(code), &json!(1)),
            "{request:?}"
        );
    }
    let mismatch = world.fetch(echo.clone().header("Mcp-Name", "other")).json();
    assert_eq!(
        mismatch["error"]["message"],
        "the Mcp-Name header is 'other', but the body has 'echo'"
    );
    assert_eq!(
        world
            .fetch(echo.header("Mcp-Name", "=?base64?ZWNobw==?="))
            .status,
        200
    );
    for (body, cause) in [
        (rpc::result(&json!(1), json!({})), "responses"),
        (json!([rpc::ping(1)]), "batches"),
    ] {
        world
            .fetch(Request::post(&body).header("MCP-Protocol-Version", STATELESS))
            .assert_refused(400, cause);
    }
}

#[test]
fn the_head_waits_for_the_outcome_or_else_a_keep_alive() {
    let mut world = World::new();
    let [(failing_wire, failing), (quiet_wire, _)] =
        [1, 2].map(|id| world.begin(Request::stateless(&slow(id))));
    world.wait(seconds(14));
    world
        .server
        .respond(world.now, &failing, Err(RpcError::method_not_found("x")))
        .unwrap();
    assert_eq!(
        (
            world.seen(failing_wire).status,
            world.wire(quiet_wire).received.len()
        ),
        (404, 0)
    );
    world.wait(seconds(1));
    assert_eq!(world.seen(quiet_wire).body, ": keep-alive\n");
}

#[test]
fn an_error_has_the_code_of_its_era() {
    let (mut world, read) = (
        World::new(),
        rpc::request(1, "resources/read", json!({ "uri": "test://guarded" })),
    );
    for (given, stateless) in [(-32002, -32602), (-32042, -32603), (7, 7)] {
        for (request, code) in [
            (Request::stateless(&read), stateless),
            (Request::post(&read), given),
        ] {
            let (wire, call) = world.begin(request);
            world
                .server
                .respond(world.now, &call, Err(RpcError::new(given, "why")))
                .unwrap();
            assert_eq!(
                world.seen(wire).json()["error"],
                json!({ "code": code, "message": "why" })
            );
        }
    }
}

#[test]
fn parameter_headers_must_match_their_arguments() {
    let mark = |kind, name| json!({ "type": kind, "x-mcp-header": name });
    let schema = json!({ "properties": { "n": mark("integer", "N"), "in": { "properties": { "s": mark("string", "S") } } } });
    let (mut world, mirrored) = (World::new(), ParamHeaders::from_schema(&schema).unwrap());
    for (arguments, header, valid) in [
        (json!({}), None, true),
        (json!({ "n": null }), None, true),
        (json!({ "n": 42.0 }), Some(("mcp-param-n", "42")), true),
        (
            json!({ "in": { "s": " é" } }),
            Some(("Mcp-Param-S", "=?base64?IMOp?=")),
            true,
        ),
        (
            json!({ "in": { "s": "é" } }),
            Some(("Mcp-Param-S", "é")),
            false,
        ),
        (json!({ "n": 42 }), None, false),
        (json!({ "n": 42 }), Some(("Mcp-Param-N", "43")), false),
        (json!({}), Some(("Mcp-Param-N", "1")), false),
    ] {
        let request = Request::stateless(&rpc::call(1, "slow", arguments.clone()));
        let (_, call) = world.begin(header.into_iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        }));
        assert_eq!(
            call.check_param_headers(&mirrored).is_ok(),
            valid,
            "{arguments} {header:?}"
        );
    }
    assert_eq!(
        world
            .begin(Request::post(&rpc::call(1, "slow", json!({ "n": 1 }))))
            .1
            .check_param_headers(&mirrored),
        Ok(())
    );
}

#[test]
fn logs_go_only_where_the_request_asks_for_them() {
    let mut world = World::new();
    for (level, expected) in [(json!(null), vec![]), (json!("warning"), vec![2])] {
        let mut message = slow(1);
        message["params"]["_meta"]["io.modelcontextprotocol/logLevel"] = level;
        let (wire, call) = world.begin(Request::stateless(&message));
        world.log((&call).into(), LogLevel::Info, 1).unwrap();
        world.log((&call).into(), LogLevel::Error, 2).unwrap();
        world.finish(&call);
        assert_eq!(
            (world.seen(wire).numbers(), world.seen(wire).cursor()),
            (expected, None)
        );
    }
}

#[test]
fn closing_the_response_cancels_the_call() {
    let mut world = World::new();
    let (wire, _) = world.begin(Request::stateless(&slow(1)));
    world.hang_up(wire);
    assert_eq!(
        (world.cancellations(), world.stats().streams),
        (vec![CancelReason::Disconnected], 0)
    );
}

#[test]
fn a_subscription_is_acknowledged_filtered_tagged_and_freed() {
    let mut world = World::new();
    let wire = world.start(listen(json!({ "toolsListChanged": false, "promptsListChanged": true, "resourceSubscriptions": ["test://a"] })));
    for change in [
        Change::Tools,
        Change::Prompts,
        Change::Resource("test://b".into()),
        Change::Resource("test://a".into()),
    ] {
        world.announce(&change);
    }
    let meta = json!({ "io.modelcontextprotocol/subscriptionId": "sub" });
    let agreed =
        json!({ "_meta": meta, "notifications": { "resourceSubscriptions": ["test://a"] } });
    assert_eq!(
        world.cut(wire).messages(),
        [
            rpc::notification("notifications/subscriptions/acknowledged", agreed),
            rpc::notification(
                "notifications/resources/updated",
                json!({ "_meta": meta, "uri": "test://a" })
            ),
        ]
    );
    assert_eq!(world.stats(), Default::default());
    world
        .fetch(listen(json!({})).header("Accept", "application/json"))
        .assert_refused(406, "text/event-stream");
    assert_eq!(
        world.fetch(listen(json!({ "toolsListChanged": 1 }))).json()["error"]["code"],
        -32602
    );
}

#[test]
fn a_subscriber_that_falls_too_far_behind_is_told_that_it_has_ended() {
    let mut world = World::with(|config| config.limits.queue_bytes = 1000);
    let wire = world.start(listen(json!({ "toolsListChanged": true })));
    world.stall(wire, true);
    (0..50).for_each(|_| world.announce(&Change::Tools));
    world.stall(wire, false);
    let seen = world.seen(wire);
    assert_eq!(
        (seen.complete, &seen.last()["error"]["code"]),
        (true, &json!(RpcError::CANCELLED))
    );
}

#[test]
fn a_subscriptions_stream_carries_no_log_or_progress() {
    for host_answers_everything in [false, true] {
        let mut world =
            World::with(|config| config.host_answers_everything = host_answers_everything);
        let meta = json!({ "progressToken": 1, "io.modelcontextprotocol/logLevel": "debug" });
        let params = json!({ "name": "test://guarded", "notifications": {}, "_meta": meta });
        let (wire, call) = world.begin(Request::stateless(&rpc::request(
            1,
            "subscriptions/listen",
            params,
        )));
        world.log((&call).into(), LogLevel::Error, 1).unwrap();
        world.progress(&call, [1]);
        world.reply(&call, Reply::empty());
        assert_eq!(world.seen(wire).body.matches("jsonrpc").count(), 1);
    }
}
