//! One handler on rmcp's transport and on ours: a client must see the same.

mod client;
mod subject;

use std::time::Duration;

use client::Client;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work)
        .await
        .expect("it hangs")
}

/// What `script` sees, which must not depend on the transport.
async fn on_both(script: impl AsyncFn(Client) -> Value) -> Value {
    let expected = in_time(script(Client::theirs())).await;
    assert_eq!(in_time(script(Client::ours().0)).await, expected);
    expected
}

#[tokio::test]
async fn an_overridden_initialize_answers_and_negotiates() {
    for (offered, chosen) in [
        ("2025-03-26", "2025-03-26"),
        ("2025-11-25", "2025-06-18"),
        ("1999-01-01", "2025-06-18"),
    ] {
        let seen = on_both(async |mut client| {
            let result = client.initialize("tester", offered).await;
            json!([
                result,
                client
                    .call(json!({ "name": "describe" }))
                    .await
                    .next()
                    .await
            ])
        })
        .await;
        assert_eq!(seen[0]["result"]["instructions"], "for tester");
        assert_eq!(
            seen[1]["result"]["structuredContent"]["seen"]["client"]["protocolVersion"],
            chosen
        );
    }
}

#[tokio::test]
async fn the_session_follows_the_version_that_the_handler_chose() {
    let (mut client, server) = Client::ours();
    client.initialize("tester", "2025-11-25").await;
    let id =
        mcp_session_tower::SessionId::parse(client.session.unwrap().to_str().unwrap()).unwrap();
    assert_eq!(
        server
            .session(id)
            .unwrap()
            .info()
            .unwrap()
            .version()
            .as_str(),
        "2025-06-18"
    );
}

#[tokio::test]
async fn a_refused_initialize_leaves_no_session() {
    let seen = on_both(async |mut client| client.initialize("unwelcome", "2025-06-18").await).await;
    assert_eq!(seen["error"]["message"], "not you");
    let (mut client, server) = Client::ours();
    client.initialize("unwelcome", "2025-06-18").await;
    assert_eq!(server.stats().sessions, 0);
}

#[tokio::test]
async fn each_session_has_a_handler_that_ends_with_it() {
    let seen = on_both(async |mut client| {
        let mut seen = Vec::new();
        for _ in 0..2 {
            client.start().await;
            for _ in 0..2 {
                let params =
                    json!({ "name": "describe", "arguments": { "a": [1] }, "_meta": { "trace": 3 } });
                seen.push(client.call(params).await.next().await);
            }
            client.http("DELETE", &[], String::new()).await;
            assert_eq!(client.told().await, "dropped");
        }
        seen.into()
    })
    .await;
    let calls = |index: usize| &seen[index]["result"]["structuredContent"]["seen"]["calls"];
    assert_eq!([calls(0), calls(1), calls(2)], [1, 2, 1]);
}

#[tokio::test]
async fn errors_and_the_session_layers_own_methods_are_the_handlers() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut seen = Vec::new();
        for (method, params) in [
            ("tools/call", json!({ "name": "missing" })),
            ("tools/call", json!({ "name": "panic" })),
            (
                "tools/call",
                json!({ "name": "describe", "arguments": null }),
            ),
            ("tools/call", json!({ "arguments": {} })),
            ("tools/list", json!({})),
            ("resources/subscribe", json!({ "uri": "file:///a" })),
            ("custom/method", json!({})),
            ("logging/setLevel", json!({ "level": "error" })),
            ("ping", json!({})),
        ] {
            seen.push(
                client
                    .post(json!({ "id": 1, "method": method, "params": params }))
                    .await
                    .next()
                    .await,
            );
        }
        assert_eq!(client.told().await, "error");
        seen.into()
    })
    .await;
    assert_eq!(
        seen[0]["error"],
        json!({ "code": -32002, "message": "no such tool", "data": 7 })
    );
}

#[tokio::test]
async fn progress_sampling_and_elicitation_travel_with_their_call() {
    let sampled =
        json!({ "role": "assistant", "content": { "type": "text", "text": "hi" }, "model": "m" });
    for (tool, answer, expected) in [
        ("sample", json!({ "result": sampled }), "hi"),
        (
            "sample",
            json!({ "error": { "code": -1, "message": "declined" } }),
            "declined",
        ),
        (
            "elicit",
            json!({ "result": { "action": "accept", "content": { "name": "Ada" } } }),
            "Ada",
        ),
    ] {
        let seen = on_both(async |mut client| {
            client.start().await;
            let mut stream = client
                .call(json!({ "name": tool, "_meta": { "progressToken": "p" } }))
                .await;
            json!([
                stream.next().await,
                client.answer(&mut stream, answer.clone()).await,
                stream.next().await
            ])
        })
        .await;
        assert_eq!(seen[0]["params"]["progressToken"], "p");
        assert!(seen[2].to_string().contains(expected), "{seen}");
    }
}

#[tokio::test]
async fn what_belongs_to_no_call_travels_on_the_listen_stream() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut stream = client.listen().await;
        client.call(json!({ "name": "log" })).await.next().await;
        let log = stream.next().await;
        client
            .post(json!({ "method": "notifications/roots/list_changed" }))
            .await;
        let asked = client
            .answer(
                &mut stream,
                json!({ "result": { "roots": [{ "uri": "file:///a" }] } }),
            )
            .await;
        json!([log, asked, client.told().await])
    })
    .await;
    assert_eq!(seen[2]["roots"][0]["uri"], "file:///a");
}

#[tokio::test]
async fn a_cancellation_reaches_the_token_and_the_hook() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut stream = client.call(json!({ "name": "wait", "_meta": { "progressToken": 1 } })).await;
        stream.next().await;
        client.post(json!({ "method": "notifications/cancelled", "params": { "requestId": "call", "reason": "bored" } })).await;
        let mut told = [client.told().await, client.told().await];
        told.sort_by_key(Value::is_object);
        json!(told)
    })
    .await;
    assert_eq!(
        seen,
        json!(["cancelled", { "requestId": "call", "reason": "bored" }])
    );
}

#[tokio::test]
async fn a_request_that_times_out_is_taken_back_under_the_id_that_the_client_saw() {
    let (mut client, _) = Client::ours();
    client.start().await;
    let mut stream = client.call(json!({ "name": "give_up" })).await;
    let (asked, retracted) = (stream.next().await, stream.next().await);
    assert_eq!(retracted["method"], "notifications/cancelled");
    assert_eq!(retracted["params"]["requestId"], asked["id"]);
}

#[tokio::test]
async fn calls_that_share_an_id_each_get_their_own_outcome() {
    let (mut client, _) = Client::ours();
    client.start().await;
    let mut streams = [
        client.call(json!({ "name": "elicit" })).await,
        client.call(json!({ "name": "elicit" })).await,
    ];
    for (stream, action) in streams.iter_mut().zip(["decline", "cancel"]) {
        client
            .answer(stream, json!({ "result": { "action": action } }))
            .await;
        assert_eq!(
            stream.next().await["result"]["structuredContent"]["seen"]["action"],
            action
        );
    }
}

#[tokio::test]
async fn an_http_sse_client_that_skips_the_handshake_is_served() {
    let (mut client, _) = Client::ours();
    let mut stream = client.listen().await;
    client.call(json!({ "name": "describe" })).await;
    assert_eq!(
        stream.next().await["result"]["structuredContent"]["seen"]["tenant"],
        "acme"
    );
}

#[tokio::test]
async fn stateless_requests_get_the_same_statuses_and_messages() {
    let answers = json!({ "roots": { "roots": [] } });
    let seen = on_both(async |mut client| {
        let mut seen = Vec::new();
        for (method, params, messages) in [
            ("tools/call", json!({ "name": "rounds" }), 1),
            (
                "tools/call",
                json!({ "name": "rounds", "requestState": "first", "inputResponses": answers }),
                1,
            ),
            (
                "tools/call",
                json!({ "name": "describe", "_meta": { "progressToken": 1 } }),
                2,
            ),
            (
                "tools/call",
                json!({ "name": "log", "_meta": { "io.modelcontextprotocol/logLevel": "debug" } }),
                2,
            ),
            ("tools/call", json!({ "name": "sample" }), 1),
            ("tools/call", json!({ "name": "missing" }), 1),
            ("tools/list", json!({}), 1),
            ("prompts/list", json!({}), 1),
            ("server/discover", json!({}), 1),
        ] {
            let (status, mut stream) = client.stateless(method, params).await;
            for _ in 0..messages {
                seen.push(json!([status, stream.next().await]));
            }
        }
        let (status, mut unmirrored) = client
            .stateless(
                "tools/call",
                json!({ "name": "describe", "arguments": { "region": "eu" } }),
            )
            .await;
        assert_eq!(
            (status, &unmirrored.next().await["error"]["code"]),
            (400, &json!(-32020))
        );
        seen.into()
    })
    .await;
    assert_eq!(
        seen[1][1]["result"]["structuredContent"]["seen"],
        json!(["first", answers])
    );
}

#[tokio::test]
async fn a_subscription_lasts_until_its_client_leaves() {
    let seen = on_both(async |mut client| {
        let filter =
            json!({ "notifications": { "toolsListChanged": true, "promptsListChanged": true } });
        let (_, mut stream) = client.stateless("subscriptions/listen", filter).await;
        let messages = [stream.next().await, stream.next().await];
        drop(stream);
        json!([messages, client.told().await])
    })
    .await;
    assert_eq!(seen[0][1]["method"], "notifications/tools/list_changed");
}

#[tokio::test]
async fn a_shutdown_ends_a_subscription_cleanly() {
    let (mut client, server) = Client::ours();
    let filter = json!({ "notifications": { "toolsListChanged": true } });
    let (_, mut stream) = client.stateless("subscriptions/listen", filter).await;
    stream.next().await;
    stream.next().await;
    server.shut_down();
    assert_eq!(stream.next().await["result"]["resultType"], "complete");
    assert_eq!(client.told().await, "unsubscribed");
}

#[tokio::test]
async fn a_pipe_has_one_handler_in_either_era() {
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    for meta in [json!({}), meta] {
        let ((mut client, server), (near, far)) = (Client::ours(), tokio::io::duplex(4096));
        tokio::spawn(mcp_session_tokio::serve_pipe(
            far,
            server,
            Default::default(),
        ));
        let mut pipe = tokio::io::BufReader::new(near);
        for calls in 1..=2 {
            let params = json!({ "name": "calls", "_meta": meta });
            let call =
                json!({ "jsonrpc": "2.0", "id": calls, "method": "tools/call", "params": params });
            let mut reply = String::new();
            pipe.write_all(format!("{call}\n").as_bytes())
                .await
                .unwrap();
            pipe.read_line(&mut reply).await.unwrap();
            assert_eq!(
                reply.parse::<Value>().unwrap()["result"]["structuredContent"]["seen"],
                calls
            );
        }
        drop(pipe);
        assert_eq!(in_time(client.told()).await, "dropped");
    }
}

#[tokio::test]
async fn half_a_surrogate_pair_reaches_the_handler_as_a_replacement_character() {
    let (mut client, _) = Client::ours();
    let params = r#"{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"cut \ud83d","version":"1"}}"#;
    let message = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"initialize","params":{params}}}"#);
    let (_, mut messages) = in_time(client.http("POST", &[], message)).await;
    assert_eq!(
        messages.next().await["result"]["instructions"],
        "for cut \u{fffd}"
    );
}

#[tokio::test]
async fn a_parameter_header_must_be_true_in_a_session_too() {
    let (mut client, _) = Client::ours();
    in_time(client.start()).await;
    let params = json!({ "name": "describe", "arguments": { "region": "eu" } });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    for (region, code) in [("eu", Value::Null), ("us", json!(-32020))] {
        let headers = [("mcp-param-region", region)];
        let (_, mut stream) = in_time(client.http("POST", &headers, call.to_string())).await;
        assert_eq!(stream.next().await["error"]["code"], code);
    }
}

#[test]
fn the_guide_says_how_long_an_idle_handler_lives() {
    let idle = mcp_session_tower::Limits::default().idle_session_timeout;
    let claim = format!("lives for {} hours", idle.as_secs() / 3600);
    assert!(include_str!("../../guide.md").contains(&claim), "{claim}");
}

#[tokio::test]
async fn a_whole_number_reaches_the_handler_as_an_integer() {
    let (mut client, _) = Client::ours();
    let arguments = json!({ "n": 3.0, "more": [{ "n": -2.0 }, 0.5, 1e300] });
    let params = json!({ "name": "describe", "arguments": arguments });
    let mut stream = in_time(client.call(params)).await;
    assert_eq!(
        stream.next().await["result"]["structuredContent"]["seen"]["arguments"],
        json!({ "n": 3, "more": [{ "n": -2 }, 0.5, 1e300] })
    );
}

#[tokio::test]
async fn a_stateless_client_gets_no_log_that_it_did_not_ask_for() {
    let warnings = json!({ "io.modelcontextprotocol/logLevel": "warning" });
    for meta in [json!({}), warnings] {
        let (mut client, _) = Client::ours();
        let params = json!({ "name": "log", "_meta": meta });
        let (_, mut stream) = in_time(client.stateless("tools/call", params)).await;
        assert_eq!(
            stream.next().await["result"]["structuredContent"]["seen"],
            true
        );
    }
}

#[tokio::test]
async fn a_flood_of_progress_arrives_whole_and_before_whatever_follows_it() {
    let cases = [
        (false, "calls", Some("result")),
        (false, "log", Some("method")),
        (false, "wait", None),
        (true, "calls", Some("result")),
        (true, "elicit", Some("method")),
        (true, "wait", None),
    ];
    for (is_in_session, tool, next_has) in cases {
        let (mut client, _) = Client::ours();
        let meta = json!({ "progressToken": 1, "flood": true, "io.modelcontextprotocol/logLevel": "debug" });
        let params = json!({ "name": tool, "_meta": meta });
        let mut stream = if is_in_session {
            client.start().await;
            client.call(params).await
        } else {
            client.stateless("tools/call", params).await.1
        };
        for step in 1..=200 {
            let progress = in_time(stream.next()).await;
            assert_eq!(progress["params"]["progress"], f64::from(step), "{tool}");
        }
        if let Some(member) = next_has {
            assert!(in_time(stream.next()).await.get(member).is_some(), "{tool}");
        }
    }
}

#[tokio::test]
async fn a_handlers_unicode_line_breaks_are_escaped() {
    let ((_, server), (near, far)) = (Client::ours(), tokio::io::duplex(4096));
    let anyone = Default::default();
    tokio::spawn(mcp_session_tokio::serve_pipe(far, server, anyone));
    let params = json!({ "name": "calls", "_meta": { "progressToken": 1, "flood": true } });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let mut pipe = tokio::io::BufReader::new(near);
    let line = format!("{call}\n");
    pipe.write_all(line.as_bytes()).await.unwrap();
    let mut lines = pipe.lines();
    in_time(lines.next_line()).await.unwrap();
    let second = in_time(lines.next_line()).await.unwrap().unwrap();
    assert!(second.contains(r"a\u2028b"), "{second}");
}
