//! What 2026-07-28 demands of a client on a pipe.

use mcp_session_core::client::{
    Config, Error, Event, Output, PipeClient, Request, Revision, Subscription,
};
use mcp_session_core::pipe::Incoming;
use mcp_session_core::{Time, Version};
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
    let [listen] = shake_hands(client).try_into().unwrap();
    let params = json!({ "_meta": { "io.modelcontextprotocol/subscriptionId": listen["id"] } });
    let acknowledgement = rpc::notification("notifications/subscriptions/acknowledged", params);
    let [unsent] = exchange(client, Some(acknowledgement)).try_into().unwrap();
    assert_eq!(unsent["method"], "unsent");
    let outputs: Vec<_> = std::iter::from_fn(|| client.poll_output()).collect();
    assert!(matches!(
        outputs[1..],
        [Output::Finished(id, Err(Error::OutcomeUnknown(_))), Output::Finished(_, Ok(_)), Output::Event(Event::SessionRenewed)] if id == running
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

fn outputs(client: &mut PipeClient) -> Vec<Output> {
    std::iter::from_fn(|| client.poll_output()).collect()
}

/// Answers whichever opening the client sends, and returns what it sends after that.
fn open(client: &mut PipeClient) -> Vec<Value> {
    let [first] = exchange(client, None).try_into().unwrap();
    let result = json!({"supportedVersions": [rpc::STATELESS], "protocolVersion": "2025-11-25"});
    let mut sent = exchange(client, Some(rpc::result(&first["id"], result)));
    sent.retain(|message| message["method"] != "notifications/initialized");
    sent
}

fn connected(revision: Revision) -> PipeClient {
    let mut config = Config::default();
    config.revision = revision;
    let mut client = PipeClient::new(config, [1; 32], NOW);
    open(&mut client);
    outputs(&mut client);
    client
}

const OLD: Revision = Revision::Exactly(Version::V2025_11_25);

fn succeed(client: &mut PipeClient, request: Request) {
    client.call(request, NOW);
    let [sent] = exchange(client, None).try_into().unwrap();
    exchange(client, Some(rpc::result(&sent["id"], json!({}))));
    assert!(matches!(
        outputs(client).last(),
        Some(Output::Finished(_, Ok(_)))
    ));
}

#[test]
fn a_restarted_child_has_lost_its_tools_state_in_either_era() {
    for revision in [Revision::Newest, OLD] {
        let client = &mut connected(revision);
        succeed(client, Request::tool("use_staging", ()));
        assert!(client.handle_exit("status 1", true, NOW));
        client.call(Request::tool("drop_table", ()), NOW);
        assert_eq!(open(client), [] as [Value; 0]);
        assert!(matches!(
            outputs(client).last(),
            Some(Output::Finished(_, Err(Error::SessionLost)))
        ));
        succeed(client, Request::tool("use_staging", ()));
    }
}

#[test]
fn a_restarted_child_gets_the_level_and_the_subscriptions_of_plain_requests() {
    let client = &mut connected(OLD);
    succeed(
        client,
        Request::new("logging/setLevel", json!({"level": "debug"})),
    );
    succeed(
        client,
        Request::new("resources/subscribe", json!({"uri": "a:1"})),
    );
    assert!(client.handle_exit("status 1", true, NOW));
    let params: Vec<_> = open(client)
        .iter()
        .map(|sent| sent["params"].clone())
        .collect();
    assert_eq!(params, [json!({"level": "debug"}), json!({"uri": "a:1"})]);
}

#[test]
fn a_whole_message_at_the_end_of_a_noisy_line_is_read() {
    let client = &mut connected(Revision::Newest);
    let noises: [&[u8]; 5] = [
        b"Loading... ",
        b"\x1b[2K{50%} \"",
        b"{\"level\":30}",
        b"caf\xe9\r",
        b"\xef\xbb\xbf",
    ];
    for noise in noises {
        client.call(Request::tool("work", ()), NOW);
        let [sent] = exchange(client, None).try_into().unwrap();
        let result = json!({"text": "} \" { \\"});
        let line = [
            noise,
            rpc::result(&sent["id"], result.clone())
                .to_string()
                .as_bytes(),
            b" ",
        ]
        .concat();
        client
            .handle_message(Incoming::Message(&line), NOW)
            .unwrap();
        assert!(
            matches!(&outputs(client)[..], [Output::Finished(_, Ok(reply))] if reply.parse::<Value>().unwrap() == result)
        );
    }
}

#[test]
fn our_own_messages_in_a_servers_log_are_not_taken_for_the_servers() {
    let client = &mut connected(OLD);
    client.call(Request::tool("work", ()), NOW);
    let [call] = exchange(client, None).try_into().unwrap();
    // The server's IDs are its own, so one of them can equal that of the call.
    let ping = json!({"jsonrpc": "2.0", "id": call["id"], "method": "ping"});
    let [answer] = exchange(client, Some(ping)).try_into().unwrap();
    for ours in [call, answer] {
        let line = format!("Received: {ours}");
        assert!(
            client
                .handle_message(Incoming::Message(line.as_bytes()), NOW)
                .is_err()
        );
    }
    assert!(outputs(client).is_empty() && !client.wants_to_send());
}

#[test]
fn an_acknowledgement_that_comes_after_a_cancellation_is_dropped() {
    let client = &mut connected(Revision::Newest);
    let call = client.call(Request::new("subscriptions/listen", ()), NOW);
    let [listen] = exchange(client, None).try_into().unwrap();
    client.cancel(call, NOW);
    exchange(client, None);
    outputs(client);

    let params = json!({ "_meta": { "io.modelcontextprotocol/subscriptionId": listen["id"] } });
    let late = rpc::notification("notifications/subscriptions/acknowledged", params);
    exchange(client, Some(late));
    assert!(outputs(client).is_empty());
}

#[test]
fn the_notifications_of_an_applications_listen_name_its_call_and_a_cancellation_ends_it() {
    let client = &mut connected(Revision::Newest);
    let call = client.call(Request::new("subscriptions/listen", ()), NOW);
    let [listen] = exchange(client, None).try_into().unwrap();
    let params = json!({ "_meta": { "io.modelcontextprotocol/subscriptionId": listen["id"] } });
    for method in [
        "notifications/subscriptions/acknowledged",
        "notifications/tools/list_changed",
    ] {
        exchange(client, Some(rpc::notification(method, params.clone())));
        assert!(
            matches!(&outputs(client)[..], [Output::Event(Event::Notification(it))] if it.call() == Some(call))
        );
    }
    let params = json!({"requestId": listen["id"]});
    exchange(
        client,
        Some(rpc::notification("notifications/cancelled", params)),
    );
    assert!(matches!(outputs(client)[..], [Output::Finished(id, Ok(_))] if id == call));
}
