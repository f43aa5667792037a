//! Time-outs, cancellation, input and mirrored headers.

use crate::wire::*;

#[test]
fn progress_extends_the_time_out_up_to_the_maximum() {
    let mut wire = Wire::stateless(config(|it| {
        (it.call_timeout, it.max_call_time) = (ms(1000), ms(5000))
    }));
    let ((quiet, _), (busy, post)) = (wire.call(), wire.call());
    wire.stream(&post, "");
    for step in 0..5 {
        wire.wait(ms(900));
        wire.event(&post, "", post.progress(step));
    }
    assert_eq!(
        (wire.error(quiet), wire.outcome(busy)),
        (Error::TimedOut, None)
    );
    wire.wait(ms(500));
    assert_eq!(wire.error(busy), Error::TimedOut);
}

#[test]
fn cancelling_sends_a_notification_in_a_session_and_only_closes_the_response_in_2026() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, post) = wire.call();
    wire.client.cancel(call, wire.now);
    wire.client.cancel(call, wire.now);
    assert_eq!(
        wire.accept("notifications/cancelled").body["params"]["requestId"],
        post.body["id"]
    );
    wire.answer(&post, json!({}));
    assert_eq!(wire.error(call), Error::Cancelled);

    let mut wire = Wire::stateless(config(|_| ()));
    let (call, post) = wire.call();
    wire.client.cancel(call, wire.now);
    assert_eq!(
        (wire.error(call), wire.open.contains(&post.on)),
        (Error::Cancelled, false)
    );
    wire.expect_silence();
}

#[test]
fn calls_past_the_limit_wait_their_turn() {
    let mut wire = Wire::stateless(config(|it| it.max_in_flight = 2));
    let ((_, first), _, _) = (wire.call(), wire.call(), wire.start());
    wire.expect_silence();
    wire.answer(&first, json!({}));
    assert_eq!(wire.expect("tools/call").on, first.on);
}

#[test]
fn a_server_request_holds_off_the_time_out_and_its_answer_survives_a_cut() {
    let mut wire = Wire::session(config(|it| {
        (it.call_timeout, it.read_timeout) = (ms(1000), ms(99_000))
    }));
    let (call, post) = wire.call();
    wire.stream(&post, "");
    wire.event(
        &post,
        "e1",
        json!({"jsonrpc": "2.0", "id": post.body["id"], "method": "x/any", "params": {"a": 1}}),
    );
    wire.expect_silence();
    let (id, request) = wire.requests().remove(0);
    assert_eq!(
        (request.method(), request.params().text(), request.call()),
        ("x/any", r#"{"a":1}"#, Some(call))
    );
    assert!(
        wire.client
            .respond(id, Ok(Json::new("{\n}").unwrap()), wire.now)
    );
    assert!(!wire.client.respond(id, Ok(Json::EMPTY_OBJECT), wire.now));
    let answer = wire.next();
    wire.cut(&answer);
    assert_eq!(
        (wire.next().body, wire.outcome(call)),
        (post.result(json!({})), None)
    );
}

#[test]
fn pings_are_answered_and_a_cancelled_request_is_withdrawn() {
    let (mut wire, stream) = Wire::http_sse("");
    wire.event(
        &stream,
        "",
        json!({"jsonrpc": "2.0", "id": "p", "method": "ping"}),
    );
    assert_eq!(
        wire.next().body,
        json!({"jsonrpc": "2.0", "id": "p", "result": {}})
    );
    wire.event(
        &stream,
        "",
        json!({"jsonrpc": "2.0", "id": 0, "method": "roots/list"}),
    );
    wire.event(
        &stream,
        "",
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 0}}),
    );
    assert!(
        matches!(wire.outputs[..], [_, Output::Request(asked, _), Output::RequestWithdrawn(id)] if asked == id)
    );
}

#[test]
fn a_flood_of_server_requests_opens_a_bounded_number_of_connections() {
    let mut wire = Wire::session(config(|it| it.max_in_flight = 4));
    let (_, post) = wire.call();
    wire.stream(&post, "");
    for id in 0..1000 {
        wire.event(
            &post,
            "",
            json!({"jsonrpc": "2.0", "id": id, "method": "roots/list"}),
        );
    }
    assert_eq!((wire.requests().len(), wire.sent.len()), (4, 8));
}

#[test]
fn each_input_round_is_a_new_request_with_only_that_rounds_answers_and_state() {
    let mut wire = Wire::stateless(config(|_| ()));
    let (call, first) = wire.call();
    let asked =
        json!({"a": {"method": "roots/list"}, "b": {"method": "elicitation/create", "params": {}}});
    wire.answer(
        &first,
        json!({"resultType": "input_required", "inputRequests": asked, "requestState": "s\"1"}),
    );
    for (id, request) in wire.requests() {
        wire.expect_silence();
        wire.client.respond(
            id,
            Ok(Json::new(&json!(request.method()).to_string()).unwrap()),
            wire.now,
        );
    }
    let second = wire.expect("tools/call");
    assert_ne!(second.body["id"], first.body["id"]);
    assert_eq!(
        second.body["params"]["inputResponses"],
        json!({"a": "roots/list", "b": "elicitation/create"})
    );
    assert_eq!(second.body["params"]["requestState"], "s\"1");
    wire.answer(
        &second,
        json!({"resultType": "input_required", "requestState": "s2"}),
    );
    let third = wire.expect("tools/call");
    assert_eq!(third.body["params"].get("inputResponses"), None);
    wire.answer(&third, json!({"text": "input_required"}));
    assert_eq!(
        wire.outcome(call),
        Some(Ok(json!({"text": "input_required"})))
    );
}

#[test]
fn endless_or_unanswered_input_rounds_end_the_call() {
    let mut wire = Wire::stateless(config(|it| it.max_input_rounds = 3));
    let call = wire.start();
    for _ in 0..4 {
        let post = wire.next();
        let requests = json!({"a": {"method": "roots/list"}});
        wire.answer(
            &post,
            json!({"resultType": "input_required", "inputRequests": requests}),
        );
        let (question, _) = wire.requests().pop().unwrap();
        wire.client
            .respond(question, Ok(Json::EMPTY_OBJECT), wire.now);
    }
    assert!(matches!(wire.error(call), Error::BadReply(_)));
    let (call, post) = wire.call();
    wire.answer(
        &post,
        json!({"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list"}}}),
    );
    wire.client.respond(
        wire.requests().pop().unwrap().0,
        Err(RpcError::internal("no")),
        wire.now,
    );
    assert_eq!(wire.error(call), Error::Input(RpcError::internal("no")));
}

#[test]
fn a_header_mismatch_fetches_the_schemas_and_repeats_the_call_once() {
    let mut wire = Wire::stateless(config(|_| ()));
    let call = wire.client.call(
        Request::tool("wörk", json!({"region": "eu\r\nX: 1"})),
        wire.now,
    );
    let post = wire.next();
    wire.reply(&post, 400, "", post.error(-32020, Value::Null));
    let tool = |name, header| json!({"name": name, "inputSchema": {"properties": {"region": {"type": "string", "x-mcp-header": header}}}});
    let page = wire.expect("tools/list");
    wire.answer(
        &page,
        json!({"tools": [tool("broken", "a b")], "nextCursor": "2"}),
    );
    let page = wire.expect("tools/list");
    wire.answer(&page, json!({"tools": [tool("wörk", "Region")]}));
    let post = wire.expect("tools/call");
    assert_eq!(post.header("mcp-name"), Some("=?base64?d8O2cms=?="));
    assert_eq!(
        post.header("mcp-param-region"),
        Some("=?base64?ZXUNClg6IDE=?=")
    );
    wire.reply(&post, 400, "", post.error(-32020, Value::Null));
    assert_eq!(wire.error(call).rpc().unwrap().code, -32020);
    assert!(matches!(wire.events()[..], [Event::ToolRejected { name, .. }] if name == "broken"));
}

#[test]
fn the_applications_own_meta_is_merged_and_bad_parameters_fail_their_call() {
    let mut wire = Wire::stateless(config(|_| ()));
    let params = json!({"uri": "a:1", "_meta": {"trace": 1, "progressToken": "mine"}});
    wire.client
        .call(Request::new("resources/read", params), wire.now);
    let post = wire.next();
    let meta = &post.body["params"]["_meta"];
    assert_eq!(
        (&meta["trace"], &meta["progressToken"]),
        (&json!(1), &post.body["id"])
    );
    assert_eq!(
        (
            meta["io.modelcontextprotocol/protocolVersion"].as_str(),
            post.header("mcp-name")
        ),
        (Some("2026-07-28"), Some("a:1"))
    );
    for request in [Request::new("x", [1]), Request::tool("x", 1)] {
        let call = wire.client.call(request, wire.now);
        assert!(matches!(wire.error(call), Error::Invalid(_)));
    }
}

#[test]
fn a_result_type_that_no_declared_extension_can_explain_is_invalid() {
    let cases = [
        (json!({}), json!({"resultType": "task"}), false),
        (
            json!({}),
            json!({"resultType": "complete", "data": {"resultType": "matrix"}}),
            true,
        ),
        (
            json!({"extensions": {"io.modelcontextprotocol/tasks": {}}}),
            json!({"resultType": "task"}),
            true,
        ),
    ];
    for (capabilities, result, is_valid) in cases {
        let mut wire = Wire::stateless(config(|it| it.capabilities = capabilities));
        let (call, post) = wire.call();
        wire.answer(&post, result.clone());
        assert_eq!(wire.outcome(call).unwrap().is_ok(), is_valid, "{result}");
    }
}

#[test]
fn a_call_does_not_time_out_while_the_host_has_paused_its_connection() {
    let mut wire = Wire::stateless(config(|_| ()));
    let (call, post) = wire.call();
    wire.stream(&post, "");
    wire.client.set_paused(post.on, true, wire.now);
    wire.wait(ms(179_000));
    wire.client.set_paused(post.on, false, wire.now);
    wire.wait(ms(59_000));
    assert_eq!(wire.outcome(call), None);
    wire.wait(ms(1000));
    assert_eq!(wire.error(call), Error::TimedOut);
}

#[test]
fn a_round_that_asks_for_nothing_is_repeated_with_back_off_until_the_call_times_out() {
    for (needs, is_in_time) in [(ms(2000), true), (ms(50_000), true), (ms(90_000), false)] {
        let mut wire = Wire::stateless(config(|_| ()));
        let call = wire.start();
        let mut requests = 0;
        while wire.outcome(call).is_none() {
            if let Some(post) = wire.sent.pop_front() {
                assert_eq!(
                    post.body["params"]["requestState"].is_string(),
                    requests > 0
                );
                requests += 1;
                let later = json!({"resultType": "input_required", "requestState": "later"});
                let is_done = wire.now - Time::EPOCH >= needs;
                wire.answer(&post, if is_done { json!({}) } else { later });
            }
            wire.wait(ms(10));
        }
        let expected = if is_in_time {
            Ok(json!({}))
        } else {
            Err(Error::TimedOut)
        };
        assert_eq!(wire.outcome(call), Some(expected));
        assert!(requests <= 6 + 2 * needs.as_secs(), "{requests} requests");
    }
}

#[test]
fn a_call_whose_later_round_is_refused_or_unsent_may_have_run() {
    for status in [Some(401), Some(429), None] {
        let mut wire = Wire::stateless(config(|_| ()));
        let (call, post) = wire.call();
        let later = json!({"resultType": "input_required", "requestState": "later"});
        wire.reply(&post, 200, "Connection: close\r\n", post.result(later));
        match status {
            Some(status) => drop(wire.refuse_next(status)),
            None => wire.refuses = true,
        }
        wire.wait(ms(50_000));
        let error = wire.error(call);
        assert!(error.may_have_run() && error.status() == status, "{error}");
    }
}

#[test]
fn the_code_of_a_header_mismatch_without_its_status_repeats_nothing() {
    let mut wire = Wire::stateless(config(|_| ()));
    let (call, post) = wire.call();
    wire.reply(&post, 200, "", post.error(-32020, Value::Null));
    assert!(wire.error(call).may_have_run());
    wire.expect_silence();
}

#[test]
fn a_call_does_not_time_out_while_a_person_logs_in() {
    let mut wire = Wire::new(config(|it| it.asks_for_tokens = true));
    let call = wire.start();
    wire.wait(ms(300_000));
    wire.client.set_token(Ok(Some(Token::new("t"))), wire.now);
    wire.refuse_next(400);
    wire.initialize("s1");
    let post = wire.expect("tools/call");
    wire.answer(&post, json!({}));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}
