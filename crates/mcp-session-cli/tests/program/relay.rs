//! What crosses `serve`, for each pair of eras.

use serde_json::{Value, json};
use testkit::{Request, eventually, rpc};

use crate::bridge::{Bridge, Peer};
use crate::child::BIG;

const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";

fn with_each_child(check: impl Fn(&Bridge, &str)) {
    for kind in ["old", "new"] {
        check(&Bridge::with_child(kind, &[]), kind);
    }
}

/// A 2026-07-28 call of `ask` from a client that can sample, with these further parameters.
fn ask(peer: &Peer, text: &str, more: Value) -> Value {
    let mut message = rpc::call(1, "ask", json!({"text": text}));
    message["params"]
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    message["params"]["_meta"][CAPABILITIES] = json!({"sampling": {}});
    peer.send(&message).last()
}

/// The parameters that answer the one question of a round with its own text.
fn answer(round: &Value) -> Value {
    assert_eq!(round["result"]["resultType"], "input_required", "{round}");
    let (key, question) = round["result"]["inputRequests"]
        .as_object()
        .unwrap()
        .iter()
        .next()
        .unwrap();
    let responses = json!({key: {"echo": question["params"]["systemPrompt"]}});
    json!({"inputResponses": responses, "requestState": round["result"]["requestState"]})
}

fn methods(messages: &[Value]) -> Vec<&str> {
    messages
        .iter()
        .filter_map(|message| message["method"].as_str())
        .collect()
}

#[test]
fn the_client_meets_the_server() {
    with_each_child(|bridge, _| {
        let capabilities = json!({"tools": {"listChanged": true}, "resources": {"subscribe": true}, "logging": {}, "experimental": {"x": {}}});
        let info = json!({"name": "scripted", "version": "9"});
        let initialized = bridge
            .site
            .fetch(Request::post(&rpc::initialize("2025-03-26")))
            .last();
        assert_eq!(
            initialized["result"],
            json!({"protocolVersion": "2025-03-26", "capabilities": capabilities, "serverInfo": info, "instructions": "Be kind."})
        );

        let discovered = &bridge
            .anonymous()
            .send(&rpc::request(1, "server/discover", json!({})))
            .last()["result"];
        let mut capabilities = capabilities;
        capabilities["extensions"] = json!({testkit::tasks::EXTENSION: {}});
        assert_eq!(discovered["capabilities"], capabilities);
        assert_eq!(discovered["instructions"], "Be kind.");
        assert_eq!(
            discovered["_meta"]["io.modelcontextprotocol/serverInfo"],
            info
        );
        assert_eq!(discovered["supportedVersions"].as_array().unwrap().len(), 5);
        assert_eq!(
            bridge.anonymous().call("inspect")["_meta"]["io.modelcontextprotocol/serverInfo"],
            info
        );
    });
}

#[test]
fn the_server_meets_the_client() {
    let mut initialize = rpc::initialize("2025-06-18");
    initialize["params"]["vendor"] = json!([1]);
    let bridge = Bridge::with_child("old", &[]);
    let mut peer = bridge.anonymous();
    peer.session = bridge
        .site
        .fetch(Request::post(&initialize))
        .header("mcp-session-id")
        .map(String::from);
    peer.send(&rpc::notification("notifications/initialized", json!({})));
    assert_eq!(
        peer.received("initialize")[0]["params"],
        initialize["params"]
    );
    assert_eq!(peer.received("notifications/initialized").len(), 1);
    assert_eq!(peer.received("server/discover").len(), 0);

    let bridge = Bridge::with_child("new", &[]);
    let meta = &bridge.old().received("tools/call")[0]["params"]["_meta"];
    assert_eq!(
        meta["io.modelcontextprotocol/clientInfo"],
        initialize["params"]["clientInfo"]
    );
    // The relay follows a task in the old client's place.
    let mut capabilities = initialize["params"]["capabilities"].clone();
    capabilities["extensions"] = json!({testkit::tasks::EXTENSION: {}});
    assert_eq!(meta[CAPABILITIES], capabilities);
}

#[test]
fn unknown_methods_errors_and_large_numbers_cross_unchanged() {
    with_each_child(|bridge, _| {
        for peer in [bridge.old(), bridge.anonymous()] {
            let params = json!({"n": "BIG", "_meta": {"traceparent": "00-1-2-01"}});
            let mut request = peer.request(&rpc::request("a", "vendor/big", params));
            request.body = String::from_utf8(request.body)
                .unwrap()
                .replace(r#""BIG""#, BIG)
                .into();
            let response = peer.start_raw(request).whole();
            assert!(
                response.body.contains(&format!(r#""big":{BIG}"#)),
                "{response:?}"
            );
            let received = peer.call("inspect")["lines"].to_string();
            assert!(
                received.contains(BIG) && received.contains("00-1-2-01"),
                "{received}"
            );

            let response = peer.send(&rpc::request("b", "vendor/fail", json!({})));
            assert!(
                response.body.contains(&format!(
                    r#"{{"code":-1,"message":"no","data":{BIG},"extra":true}}"#
                )),
                "{response:?}"
            );
        }
        let peer = bridge.old();
        peer.send(&rpc::notification("vendor/hello", json!({"a": 1})));
        assert_eq!(peer.received("vendor/hello")[0]["params"], json!({"a": 1}));
    });
}

#[test]
fn progress_logs_and_unknown_notifications_come_in_order_before_the_result() {
    with_each_child(|bridge, _| {
        let old = bridge.old();
        assert_eq!(
            old.send(&rpc::request(
                1,
                "logging/setLevel",
                json!({"level": "debug"})
            ))
            .last()["result"],
            json!({})
        );
        for peer in [old, bridge.anonymous()] {
            let mut call = rpc::call(1, "report", json!({}));
            if peer.session.is_none() {
                call["params"]["_meta"][LOG_LEVEL] = "debug".into();
            }
            let messages = peer.send(&call).messages();
            let log = "notifications/message";
            assert_eq!(
                methods(&messages),
                ["notifications/progress", log, log, "vendor/news"]
            );
            assert_eq!(
                messages[0]["params"],
                json!({"progressToken": "t", "progress": 1, "extra": "kept"})
            );
        }
    });
}

#[test]
fn a_stateless_client_gets_only_the_logs_that_it_asks_for() {
    with_each_child(|bridge, _| {
        let mut call = rpc::call(1, "report", json!({}));
        let logs = |call: &Value| {
            let messages = bridge.anonymous().send(call).messages();
            methods(&messages)
                .iter()
                .filter(|method| **method == "notifications/message")
                .count()
        };
        assert_eq!(logs(&call), 0);
        call["params"]["_meta"][LOG_LEVEL] = "warning".into();
        assert_eq!(logs(&call), 1);
    });
}

#[test]
fn a_cancellation_reaches_the_server_with_its_reason() {
    with_each_child(|bridge, _| {
        let peer = bridge.old();
        let _call = peer.hang("slow");
        peer.send(&rpc::notification(
            "notifications/cancelled",
            json!({"requestId": "slow", "reason": "bored"}),
        ));
        let id = &peer.received("tools/call")[0]["id"];
        assert_eq!(
            peer.received("notifications/cancelled")[0]["params"],
            json!({"requestId": id, "reason": "bored"})
        );

        let peer = bridge.anonymous();
        drop(peer.hang("slow"));
        eventually(|| peer.received("notifications/cancelled").len() == 1);
    });
}

#[test]
fn a_question_reaches_a_session_that_has_no_listen_stream() {
    with_each_child(|bridge, _| {
        let peer = bridge.old();
        let mut call = peer.start(&rpc::call(1, "ask", json!({"text": "why?"})));
        let question = call.until(|seen| !seen.messages().is_empty()).last();
        assert_eq!(question["params"]["systemPrompt"], "why?");
        peer.send(&rpc::result(&question["id"], json!({"because": 1})));
        let result = &call.whole().last()["result"];
        assert_eq!(result["answer"]["result"], json!({"because": 1}));
        assert_eq!(result.get("resultType"), None);
    });
}

#[test]
fn a_question_moves_to_an_older_call_when_its_carrier_is_cancelled() {
    let bridge = Bridge::with_child("old", &[]);
    let peer = bridge.old();
    let mut older = peer.hang("older");
    let mut newer = peer.hang("newer");
    peer.send(&rpc::notification("notifications/ask", json!({})));
    newer.until(|seen| methods(&seen.messages()).contains(&"roots/list"));
    peer.send(&rpc::cancel("newer"));
    let moved = older.until(|seen| seen.messages().len() == 2).last();
    assert_eq!(moved["method"], "roots/list");
}

#[test]
fn a_question_from_before_any_call_travels_with_the_next() {
    let bridge = Bridge::with_child("old", &[]);
    let peer = bridge.old();
    peer.send(&rpc::notification("notifications/ask", json!({})));
    peer.send(&rpc::ping(1));
    let mut call = peer.start(&rpc::call(2, "hang", json!({})));
    let seen = call
        .until(|seen| methods(&seen.messages()).contains(&"roots/list"))
        .messages();
    let question = seen
        .iter()
        .find(|message| message["method"] == "roots/list")
        .unwrap();
    peer.send(&rpc::result(&question["id"], json!({"roots": []})));
    eventually(|| peer.received("") == [rpc::result(&json!("early"), json!({"roots": []}))]);
}

#[test]
fn stateless_clients_each_answer_their_own_question() {
    with_each_child(|bridge, _| {
        let peer = bridge.anonymous();
        let (first, second) = (
            ask(&peer, "first", json!({})),
            ask(&peer, "second", json!({})),
        );
        for (round, text) in [(second, "second"), (first, "first")] {
            assert_eq!(
                ask(&peer, text, answer(&round))["result"]["answer"]["result"],
                json!({"echo": text})
            );
        }
    });
}

#[test]
fn an_old_servers_tool_runs_once_however_the_client_retries() {
    let bridge = Bridge::with_child("old", &["--max-children", "1"]);
    let peer = bridge.anonymous();
    let round = ask(&peer, "why?", json!({}));
    let round = ask(
        &peer,
        "why?",
        json!({"requestState": round["result"]["requestState"]}),
    );
    assert!(ask(&peer, "why?", answer(&round))["result"]["answer"].is_object());
    assert_eq!(ask(&peer, "why?", answer(&round))["error"]["code"], -32602);

    let mut inspect = rpc::call(1, "inspect", json!({}));
    inspect["params"]["_meta"][CAPABILITIES] = json!({"sampling": {}});
    let lines = peer.send(&inspect).last()["result"]["lines"].to_string();
    assert_eq!(
        lines.matches("why?").count(),
        2,
        "one call and one answer: {lines}"
    );
}

#[test]
fn a_client_that_cannot_answer_is_not_asked() {
    let bridge = Bridge::with_child("old", &[]);
    assert!(bridge.anonymous().call("ask")["answer"]["error"].is_object());
}

#[test]
fn a_session_hears_of_changes() {
    with_each_child(|bridge, _| {
        let peer = bridge.old();
        let mut listen = peer.start_raw(Request::get());
        let subscribed = peer.send(&rpc::request(
            1,
            "resources/subscribe",
            json!({"uri": "file:///a"}),
        ));
        assert_eq!(subscribed.last()["result"], json!({}));
        peer.call("change");
        let heard = listen.until(|seen| seen.messages().len() == 2).messages();
        assert_eq!(
            methods(&heard),
            [
                "notifications/tools/list_changed",
                "notifications/resources/updated"
            ]
        );
        assert_eq!(heard[1]["params"]["_meta"].get(SUBSCRIPTION_ID), None);
    });
}

#[test]
fn a_subscription_hears_of_changes_under_its_own_id() {
    with_each_child(|bridge, kind| {
        let peer = bridge.anonymous();
        let filter = json!({"toolsListChanged": true, "resourceSubscriptions": ["file:///a"]});
        let mut listen = peer.start(&rpc::request(
            "mine",
            "subscriptions/listen",
            json!({"notifications": filter}),
        ));
        assert_eq!(
            listen.until(|seen| !seen.messages().is_empty()).last()["params"]["notifications"],
            filter
        );
        peer.call("change");
        for message in listen.until(|seen| seen.messages().len() == 3).messages() {
            assert_eq!(message["params"]["_meta"][SUBSCRIPTION_ID], "mine");
        }
        drop(listen);
        let ending = if kind == "old" {
            "resources/unsubscribe"
        } else {
            "notifications/cancelled"
        };
        eventually(|| peer.received(ending).len() == 1);
    });
}

#[test]
fn a_subscription_moves_on_from_a_child_that_a_cancelled_call_has_spent() {
    let bridge = Bridge::with_child("old", &["--max-children", "1"]);
    let peer = bridge.anonymous();
    let start = |mut message: Value| {
        message["params"]["_meta"][CAPABILITIES] = json!({"sampling": {}});
        let mut wire = peer.start(&message);
        wire.until(|seen| !seen.messages().is_empty());
        wire
    };
    let filter = json!({"toolsListChanged": true, "resourceSubscriptions": ["file:///a"]});
    let params = json!({"notifications": filter});
    let mut listen = start(rpc::request("mine", "subscriptions/listen", params));
    let changes = [
        "notifications/tools/list_changed",
        "notifications/resources/updated",
    ];

    // The new child may differ from the old in anything.
    drop(start(rpc::call(1, "hang", json!({}))));
    let seen = listen.until(|seen| seen.messages().len() >= 2).messages();
    assert_eq!(seen[1]["method"], changes[0], "{seen:?}");

    start(rpc::call(2, "change", json!({})));
    let seen = listen.until(|seen| seen.messages().len() == 5).messages();
    assert_eq!(methods(&seen[1..]), [changes, changes].concat());

    drop(listen);
    eventually(|| {
        let inspected = start(rpc::call(3, "inspect", json!({}))).whole();
        inspected.body.contains("resources/unsubscribe")
    });
}

#[test]
fn clients_of_http_sse_and_clients_with_no_session_are_served() {
    with_each_child(|bridge, _| {
        let call = Request::post(&rpc::call(5, "inspect", json!({})));
        assert!(bridge.site.fetch(call.clone()).last()["result"]["pid"].is_u64());

        let (mut stream, endpoint) = bridge.site.open_http_sse();
        bridge.site.fetch(call.to(&endpoint));
        assert!(stream.until(|seen| seen.messages().len() == 2).last()["result"]["pid"].is_u64());
    });
}
