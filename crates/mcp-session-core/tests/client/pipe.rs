//! What 2026-07-28 demands of a client on a pipe.

use mcp_session_core::Time;
use mcp_session_core::client::{Config, Error, Event, Output, PipeClient, Request, Subscription};
use mcp_session_core::pipe::Incoming;
use serde_json::{Value, json};
use testkit::rpc;

const NOW: Time = Time::EPOCH;

/// Hands the client a message, if any, and gives what it writes.
fn exchange(client: &mut PipeClient, message: Option<Value>) -> Vec<Value> {
    if let Some(message) = message {
        client
            .handle_message(Incoming::Message(message.to_string().as_bytes()), NOW)
            .unwrap();
    }
    let mut out = Vec::new();
    client.poll_send(&mut out, NOW);
    serde_json::Deserializer::from_slice(&out)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn a_pipe_client_cancels_by_notification_and_answers_no_request() {
    let client = &mut PipeClient::new(Config::default(), [1; 32], NOW);
    let probe = exchange(client, None).remove(0);
    exchange(
        client,
        Some(rpc::result(
            &probe["id"],
            json!({ "supportedVersions": [rpc::STATELESS] }),
        )),
    );
    assert!(matches!(client.poll_output(), Some(Output::Connected)));

    let call = client.call(Request::tool("work", ()), NOW);
    let sent = exchange(client, None).remove(0);
    client.cancel(call, NOW);
    let cancellation = exchange(client, None).remove(0);
    assert_eq!(cancellation["method"], "notifications/cancelled");
    assert_eq!(cancellation["params"]["requestId"], sent["id"]);
    assert!(matches!(client.poll_output(), Some(Output::Finished(id, Err(_))) if id == call));

    let subscribing = client.subscribe(
        Subscription {
            tools: true,
            ..Subscription::default()
        },
        NOW,
    );
    let listen = exchange(client, None).remove(0);
    for (id, is_ours) in [(json!(999), false), (listen["id"].clone(), true)] {
        let params = json!({ "_meta": { "io.modelcontextprotocol/subscriptionId": id } });
        exchange(
            client,
            Some(rpc::notification(
                "notifications/subscriptions/acknowledged",
                params,
            )),
        );
        let mut outputs = std::iter::from_fn(|| client.poll_output());
        assert_eq!(
            outputs
                .any(|output| matches!(output, Output::Finished(id, Ok(_)) if id == subscribing)),
            is_ours
        );
    }
    assert_eq!(
        exchange(client, Some(rpc::ping("from the server"))),
        [] as [Value; 0]
    );
}

#[test]
fn after_a_crash_the_next_process_gets_the_subscription_and_only_the_unsent_calls() {
    let client = &mut PipeClient::new(Config::default(), [1; 32], NOW);
    let shake_hands = |client: &mut PipeClient| {
        let [probe] = exchange(client, None).try_into().unwrap();
        exchange(
            client,
            Some(rpc::result(
                &probe["id"],
                json!({ "supportedVersions": [rpc::STATELESS] }),
            )),
        )
    };
    shake_hands(client);
    client.subscribe(
        Subscription {
            tools: true,
            ..Subscription::default()
        },
        NOW,
    );
    let running = client.call(Request::new("running", ()), NOW);
    exchange(client, None);
    client.call(Request::new("unsent", ()), NOW);

    assert!(
        !client.handle_exit("status 0", false, NOW),
        "a clean exit is the server's way to shut down"
    );
    assert!(client.handle_exit("status 1", true, NOW));
    let methods: Vec<_> = shake_hands(client)
        .iter()
        .map(|sent| sent["method"].clone())
        .collect();
    assert_eq!(methods, ["unsent", "subscriptions/listen"]);
    let outputs: Vec<_> = std::iter::from_fn(|| client.poll_output()).collect();
    assert!(matches!(
        outputs[1..],
        [Output::Finished(id, Err(Error::OutcomeUnknown(_))), Output::Event(Event::SessionRenewed)] if id == running
    ));

    assert!(client.handle_exit("status 1", true, NOW));
    assert!(
        !client.wants_to_send(),
        "a second crash so soon is followed by a pause"
    );
    client.handle_timeout(NOW + std::time::Duration::from_secs(1));
    assert!(client.wants_to_send());
    assert!(
        !client.handle_exit("status 1", true, NOW),
        "a server that no longer comes up is given up"
    );
}

#[test]
fn a_client_writes_no_unicode_line_break_raw() {
    const SEPARATORS: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];
    let text = String::from_iter(SEPARATORS);
    let mut config = Config::default();
    config.client_info["title"] = text.as_str().into();
    let client = &mut PipeClient::new(config, [1; 32], NOW);
    let probe = exchange(client, None).remove(0);
    let versions = json!({ "supportedVersions": [rpc::STATELESS] });
    exchange(client, Some(rpc::result(&probe["id"], versions)));

    client.call(Request::tool(&text, json!({ "text": text })), NOW);
    client.call(Request::new("x/y", json!({ "text": text })), NOW);
    let mut out = Vec::new();
    client.poll_send(&mut out, NOW);
    let out = String::from_utf8(out).unwrap();
    assert!(!out.contains(SEPARATORS), "{out}");
    assert_eq!(out.matches(r"\u0085\u2028\u2029").count(), 5, "{out}");
}
