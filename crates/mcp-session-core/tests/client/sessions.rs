//! Losing, closing, saving and subscribing.

use crate::wire::*;

#[test]
fn after_a_404_all_callers_share_one_new_session_and_only_refused_calls_are_sent_again() {
    let mut wire = Wire::session(config(|it| it.resend_in_new_session = true));
    let (running, stream) = wire.call();
    wire.stream(&stream, "");
    wire.event(&stream, "e1", stream.progress(1));
    let refused = [wire.call(), wire.call(), wire.call()];
    wire.reply(&refused[0].1, 404, "", "");
    wire.reply(&refused[1].1, 404, "", "");
    wire.initialize("s2");
    wire.reply(&refused[2].1, 404, "", "");
    wire.cut(&stream);
    assert!(matches!(wire.error(running), Error::OutcomeUnknown(_)));
    for (call, first) in refused {
        let again = wire.expect("tools/call");
        assert_eq!(
            (again.header("mcp-session-id"), &again.body["params"]),
            (Some("s2"), &first.body["params"])
        );
        wire.answer(&again, json!({}));
        assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
    }
    assert!(matches!(wire.events()[..], [Event::SessionRenewed]));
    wire.expect_silence();
}

#[test]
fn a_404_to_a_resume_leaves_the_outcome_unknown_and_renews_the_session() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, post) = wire.call();
    wire.stream(&post, "");
    wire.chunk(&post, "id: e0\ndata:\n\n");
    wire.cut(&post);
    wire.refuse_next(404);
    assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
    wire.initialize("s2");
    wire.expect_silence();
}

#[test]
fn a_call_that_every_session_refuses_fails_the_second_time() {
    let mut wire = Wire::session(config(|_| ()));
    let call = wire.start();
    wire.refuse_next(404);
    wire.initialize("s2");
    wire.refuse_next(404);
    assert_eq!(wire.error(call).status(), Some(404));
}

#[test]
fn a_failed_renewal_fails_waiting_calls_as_not_run_and_is_tried_again() {
    let mut wire = Wire::session(config(|_| ()));
    let call = wire.start();
    wire.refuse_next(404);
    wire.refuse_next(503);
    assert!(!wire.error(call).may_have_run());
    let probe = wire.expect("server/discover");
    wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
    assert_eq!(wire.call().1.header("mcp-method"), Some("tools/call"));
}

#[test]
fn an_http_sse_stream_with_no_ids_takes_its_session_with_it() {
    let (mut wire, stream) = Wire::http_sse("");
    let (call, post) = wire.call();
    wire.reply(&post, 202, "", "");
    wire.cut(&stream);
    assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
    wire.open_http_sse("", "messages?s=2");
    let unaware = wire.start();
    assert_eq!(wire.error(unaware), Error::SessionLost);
    assert_eq!(wire.call().1.line, "POST /a/messages?s=2");
}

#[test]
fn a_silent_http_sse_stream_with_no_ids_is_replaced_once_a_call_has_timed_out_on_it() {
    let (mut wire, _) = Wire::http_sse("");
    (0..4).for_each(|_| wire.expect_silence());
    let (call, post) = wire.call();
    wire.reply(&post, 202, "", "");
    let cancellation = wire.accept("notifications/cancelled");
    wire.accept("ping");
    assert_eq!(
        (wire.error(call), &cancellation.body["params"]["requestId"]),
        (Error::TimedOut, &post.body["id"])
    );
    wire.wait(ms(45_000));
    wire.sent
        .retain(|sent| sent.body["method"] != "notifications/cancelled");
    wire.open_http_sse("", "messages?s=2");
}

#[test]
fn closing_ends_calls_deletes_the_session_and_does_not_wait_for_ever() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, _) = wire.call();
    wire.client.close(wire.now);
    assert_eq!(wire.error(call), Error::Closed);
    assert!(
        wire.sent
            .iter()
            .any(|it| it.line == "DELETE /a/mcp" && it.header("mcp-session-id") == Some("s1"))
    );
    wire.wait(ms(3000));
    assert!(matches!(wire.outputs.last(), Some(Output::Closed(None))));
    assert_eq!((wire.open.len(), wire.client.deadline()), (0, None));
    let late = wire.start();
    assert_eq!(wire.error(late), Error::Closed);
}

#[test]
fn a_restored_client_resumes_its_streams_and_reuses_no_id() {
    let mut wire = Wire::session(Config::default());
    let listen = wire.next();
    wire.stream(&listen, "Set-Cookie: node=a\r\n");
    wire.event(
        &listen,
        "l1",
        json!({"jsonrpc": "2.0", "id": "q", "method": "roots/list"}),
    );
    let ((resumable, post), (hopeless, _)) = (wire.call(), wire.call());
    wire.stream(&post, "");
    wire.event(&post, "e1", post.progress(1));
    let saved = wire
        .client
        .save(wire.outputs.iter().filter_map(Unread::new).collect())
        .unwrap();
    let later_id = wire.call().1.body["id"].as_u64();

    let (client, calls) = Client::restore(&saved, Config::default(), [2; 32], Time::EPOCH).unwrap();
    assert_eq!(calls, [resumable, hopeless]);
    let mut wire = Wire::around(client);
    let (get, listen) = (wire.next(), wire.next());
    assert_eq!(
        (get.header("last-event-id"), listen.header("last-event-id")),
        (Some("e1"), Some("l1"))
    );
    assert_eq!(
        (get.header("mcp-session-id"), get.header("cookie")),
        (Some("s1"), Some("node=a"))
    );
    assert!(matches!(wire.error(hopeless), Error::OutcomeUnknown(_)));
    assert_eq!(wire.requests()[0].1.method(), "roots/list");
    wire.stream(&get, "");
    wire.event(&get, "e2", post.progress(2));
    wire.event(&get, "e3", post.result(json!({})));
    assert_eq!(
        (wire.outcome(resumable), wire.steps()),
        (Some(Ok(json!({}))), vec![1.0, 2.0])
    );
    assert!(wire.call().1.body["id"].as_u64() > later_id);

    for len in 0..saved.len() {
        assert!(Client::restore(&saved[..len], Config::default(), [2; 32], Time::EPOCH).is_err());
    }
}

fn watching(uri: &str) -> Subscription {
    Subscription {
        tools: true,
        uris: vec![uri.into()],
        ..Default::default()
    }
}

#[test]
fn a_stateless_subscription_is_renewed_after_a_drop_and_the_gap_is_reported() {
    let mut wire = Wire::stateless(config(|_| ()));
    let call = wire.client.subscribe(watching("a:1"), wire.now);
    let notification = |method| json!({"jsonrpc": "2.0", "method": method, "params": {}});
    for _ in 0..2 {
        let listen = wire.expect("subscriptions/listen");
        assert_eq!(
            listen.body["params"]["notifications"]["resourceSubscriptions"],
            json!(["a:1"])
        );
        wire.stream(&listen, "");
        wire.event(
            &listen,
            "",
            notification("notifications/subscriptions/acknowledged"),
        );
        for _ in 0..4 {
            wire.expect_silence();
            wire.chunk(&listen, ":\n");
        }
        wire.event(
            &listen,
            "",
            notification("notifications/tools/list_changed"),
        );
        wire.cut(&listen);
    }
    assert!(wire.outcome(call).unwrap().is_ok());
    assert!(matches!(
        wire.events()[..],
        [
            Event::Notification(_),
            Event::Missed { .. },
            Event::Notification(_)
        ]
    ));
}

#[test]
fn in_a_session_a_subscription_is_per_resource_and_follows_into_the_next_session() {
    let mut wire = Wire::session(config(|_| ()));
    let agree = |wire: &mut Wire, method, uri| {
        let request = wire.expect(method);
        assert_eq!(request.body["params"]["uri"], uri);
        wire.answer(&request, json!({}));
    };
    wire.client.subscribe(watching("a:1"), wire.now);
    agree(&mut wire, "resources/subscribe", "a:1");
    let call = wire.client.subscribe(watching("a:2"), wire.now);
    agree(&mut wire, "resources/unsubscribe", "a:1");
    assert_eq!(wire.outcome(call), None);
    agree(&mut wire, "resources/subscribe", "a:2");
    assert!(wire.outcome(call).unwrap().is_ok());
    wire.start();
    wire.refuse_next(404);
    wire.initialize("s2");
    agree(&mut wire, "resources/subscribe", "a:2");
    wire.expect("tools/call");
}

#[test]
fn a_refused_unsubscribe_does_not_fail_the_new_subscription() {
    let mut wire = Wire::session(config(|_| ()));
    wire.client.subscribe(watching("a:missing"), wire.now);
    let request = wire.expect("resources/subscribe");
    wire.reply(&request, 200, "", request.error(-32002, Value::Null));
    let call = wire.client.subscribe(watching("a:1"), wire.now);
    let (old, new) = (
        wire.expect("resources/unsubscribe"),
        wire.expect("resources/subscribe"),
    );
    wire.reply(&old, 200, "", old.error(-32002, Value::Null));
    wire.answer(&new, json!({}));
    assert!(wire.outcome(call).unwrap().is_ok());
}

#[test]
fn subscribing_in_a_session_says_what_can_arrive() {
    for listen in [true, false] {
        let mut wire = Wire::new(config(|it| it.listen = listen));
        wire.refuse_next(400);
        let initialize = wire.next();
        let capabilities = json!({"tools": {"listChanged": true}, "prompts": {}});
        let result = initialize
            .result(json!({"protocolVersion": "2025-11-25", "capabilities": capabilities}));
        wire.reply(&initialize, 200, "Mcp-Session-Id: s1\r\n", result);
        wire.accept("notifications/initialized");
        if let Some(get) = wire.sent.pop_front() {
            wire.stream(&get, "");
        }
        let call = wire.client.subscribe(
            Subscription {
                tools: true,
                prompts: true,
                ..Default::default()
            },
            wire.now,
        );
        let agreed = Subscription {
            tools: listen,
            ..Default::default()
        };
        assert_eq!(
            wire.outcome(call),
            Some(Ok(json!({"notifications": agreed})))
        );
    }
}

#[test]
fn a_client_restored_with_no_listen_cursor_reports_the_gap() {
    let mut wire = Wire::session(Config::default());
    let listen = wire.next();
    wire.stream(&listen, "");
    let saved = wire.client.save(Vec::new()).unwrap();
    let mut wire = Wire::around(
        Client::restore(&saved, Config::default(), [2; 32], Time::EPOCH)
            .unwrap()
            .0,
    );
    let listen = wire.next();
    wire.stream(&listen, "");
    assert!(matches!(
        wire.events()[..],
        [Event::Missed {
            call: None,
            count: None
        }]
    ));
}
