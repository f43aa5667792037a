//! What deployed servers, frameworks and proxies do beyond the plain case.

use crate::wire::*;

#[test]
fn a_400_that_calls_the_session_id_invalid_renews_the_session_like_a_404() {
    let rpc = r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"Bad Request: No valid session ID provided"}}"#;
    for body in [
        rpc,
        "Bad Request: Server not initialized",
        "Session not found",
        "Invalid session ID",
        "Invalid or missing session ID",
    ] {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = wire.call();
        wire.reply(&post, 400, "", body);
        wire.initialize("s2");
        let again = wire.expect("tools/call");
        wire.reply(&again, 400, "", "Invalid JSON");
        assert_eq!(wire.error(call).status(), Some(400));
        wire.expect_silence();
    }
}

#[test]
fn a_server_that_drops_the_revision_in_use_is_found_anew_and_gets_the_refused_call() {
    let mut wire = Wire::stateless(config(|_| ()));
    let call = wire.start();
    for method in ["tools/call", "server/discover"] {
        let post = wire.expect(method);
        wire.reply(
            &post,
            400,
            "",
            post.error(-32022, json!({"supported": ["2025-11-25"]})),
        );
    }
    wire.initialize("s1");
    let again = wire.expect("tools/call");
    wire.answer(&again, json!({}));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}

#[test]
fn a_stateless_server_that_missed_the_probe_is_asked_again_however_it_refuses_initialize() {
    for (status, code) in [(400, -32020), (404, -32601), (200, -32602)] {
        let mut wire = Wire::new(config(|_| ()));
        wire.expect("server/discover");
        let initialize = wire.expect("initialize");
        wire.reply(&initialize, status, "", initialize.error(code, Value::Null));
        let probe = wire.expect("server/discover");
        wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
        assert_eq!(wire.found().0, Dialect::Stateless);
    }
}

#[test]
fn only_a_refusal_that_precedes_any_work_says_that_the_call_did_not_run() {
    let mut wire = Wire::session(config(|_| ()));
    // The TypeScript SDK answers -32602 when a tool has run and returned something malformed.
    for code in [-32600, -32601, -32602, -32603, -32020, -32021, -32800, 7] {
        let (call, post) = wire.call();
        wire.reply(&post, 200, "", post.error(code, Value::Null));
        assert!(wire.error(call).may_have_run(), "{code}");
    }
    // tower-http answers 408 when a handler takes too long.
    for (status, may_have_run) in [
        (303, true),
        (408, true),
        (413, false),
        (429, false),
        (504, true),
    ] {
        let (call, post) = wire.call();
        wire.reply(&post, status, "", "");
        assert_eq!(wire.error(call).may_have_run(), may_have_run, "{status}");
    }
}

#[test]
fn events_that_make_no_claim_to_be_json_rpc_are_passed_over() {
    let (mut wire, stream) = Wire::http_sse("");
    let (call, post) = wire.call();
    wire.reply(&post, 202, "", "");
    wire.chunk(
        &stream,
        "data: ping\n\ndata: {\"type\":\"heartbeat\"}\n\ndata: [DONE]\n\n",
    );
    wire.event(&stream, "", post.result(json!({})));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}

#[test]
fn an_http_sse_server_may_hold_a_post_until_its_call_is_done() {
    let (mut wire, stream) = Wire::http_sse("");
    let call = wire.client.call(
        Request::tool("work", ()).with_timeout(ms(300_000)),
        wire.now,
    );
    let post = wire.next();
    wire.wait(ms(200_000));
    wire.event(&stream, "", post.result(json!({})));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}

#[test]
fn a_quiet_listen_stream_with_no_event_ids_is_replaced_ever_more_rarely() {
    let mut wire = Wire::session(Config::default());
    let mut get = wire.next();
    let mut life = |keep_alives: u64| {
        wire.stream(&get, "");
        for _ in 0..keep_alives {
            wire.expect_silence();
            wire.chunk(&get, ":\n");
        }
        let heard = wire.now;
        get = wire.next();
        (get.at - heard).as_secs()
    };
    assert_eq!([0; 7].map(&mut life), [45, 90, 180, 360, 720, 1440, 1440]);
    assert_eq!(
        [100, 0].map(&mut life),
        [1440, 45],
        "keep-alives make silence suspect again"
    );
}

#[test]
fn compression_is_declined_and_named_if_it_comes_anyway() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, post) = wire.call();
    assert_eq!(post.header("accept-encoding"), Some("identity"));
    wire.stream(&post, "Content-Encoding: gzip\r\n");
    assert!(wire.error(call).to_string().contains("gzip"));
}

#[test]
fn retry_after_is_read_as_seconds_or_as_a_date_by_the_servers_clock() {
    let dated =
        "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:44 GMT\r\n";
    for headers in [
        "Retry-After: 7\r\n",
        dated,
        "Retry-After: Thu, 01 Jan 1970 00:00:07 GMT\r\n",
    ] {
        let mut wire = Wire::session(Config::default());
        let get = wire.next();
        wire.reply(&get, 503, headers, "");
        assert_eq!(wire.next().at - get.at, ms(7000), "{headers}");
    }
}

#[test]
fn a_short_retry_does_not_hammer_a_server_that_is_down() {
    let mut wire = Wire::session(Config::default());
    let get = wire.next();
    wire.stream(&get, "");
    wire.chunk(&get, "retry: 100\n\n");
    wire.refuses = true;
    wire.cut(&get);
    wire.wait(ms(60_000));
    assert!(wire.connects.len() < 25, "{}", wire.connects.len());
}

#[test]
fn a_connection_is_dropped_before_the_keep_alive_time_out_that_the_server_names() {
    for (header, idle) in [
        ("timeout=2, max=100", 1000),
        ("max=9,Timeout=1", 500),
        ("timeout=75", 4000),
    ] {
        let mut wire = Wire::stateless(config(|_| ()));
        let (_, post) = wire.call();
        wire.reply(
            &post,
            200,
            &format!("Keep-Alive: {header}\r\n"),
            post.result(json!({})),
        );
        wire.wait(ms(idle - 1));
        assert_eq!(wire.open.len(), 1, "{header}");
        wire.wait(ms(1));
        assert_eq!(wire.open.len(), 0, "{header}");
    }
}

#[test]
fn a_connection_to_a_forwarding_proxy_is_used_again_only_if_the_proxy_says_so() {
    for (headers, is_reused) in [
        ("", false),
        ("Connection: Keep-Alive\r\n", true),
        ("Proxy-Connection: keep-alive\r\n", true),
    ] {
        let mut wire = Wire::session(config(|_| ()));
        wire.client.set_forwarding(Some(Forwarding::default()));
        let (_, first) = wire.call();
        wire.reply(&first, 200, headers, first.result(json!({})));
        assert_eq!(wire.call().1.on == first.on, is_reused, "{headers}");
    }
}

#[test]
fn a_redirect_that_is_not_followed_names_its_target_but_not_the_query() {
    let mut wire = Wire::session(config(|_| ()));
    for status in [301, 307] {
        let (call, post) = wire.call();
        wire.reply(
            &post,
            status,
            "Location: https://mcp.test/a/mcp?key=secret\r\n",
            "",
        );
        let error = wire.error(call).to_string();
        assert!(
            error.contains("https://mcp.test/a/mcp") && !error.contains("secret"),
            "{error}"
        );
    }
}

#[test]
fn a_url_may_have_a_query_and_no_path_or_a_fragment() {
    for (url, line) in [
        ("http://mcp.test?a=b", "POST /?a=b"),
        ("http://mcp.test/x#y", "POST /x"),
    ] {
        let client = Client::new(url, Config::default(), [1; 32], Time::EPOCH).unwrap();
        assert_eq!(Wire::around(client).next().line, line);
    }
}

#[test]
fn a_cookie_is_removed_by_any_past_date_unless_max_age_says_otherwise() {
    let mut wire = Wire::session(config(|_| ()));
    let cookies = "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\n\
                   Set-Cookie: a=1; Expires=Sat, 05-Nov-1994 08:49:37 GMT\r\n\
                   Set-Cookie: b=2; Expires=Mon, 07 Nov 1994 08:49:37 GMT\r\n\
                   Set-Cookie: c=3; Max-Age=60; Expires=Thu, 01 Jan 1970 00:00:00 GMT\r\n\
                   Set-Cookie: d=4; expires=Thu, 01 Jan 1970 00:00:00 -0000\r\n";
    let (_, post) = wire.call();
    wire.stream(&post, cookies);
    assert_eq!(wire.call().1.header("cookie"), Some("b=2; c=3"));
}

#[test]
fn a_403_asks_for_a_token_only_if_it_wants_more_scope() {
    let mut wire = Wire::new(config(|it| it.asks_for_tokens = true));
    wire.client
        .set_token(Ok(Some(Token::new("narrow"))), wire.now);
    wire.refuse_next(400);
    wire.initialize("s1");
    let (call, post) = wire.call();
    wire.reply(&post, 403, "", "");
    assert_eq!(wire.error(call).status(), Some(403));

    let (_, post) = wire.call();
    wire.reply(
        &post,
        403,
        "WWW-Authenticate: Bearer error=\"insufficient_scope\", scope=\"w\"\r\n",
        "",
    );
    assert!(matches!(
        wire.outputs.last(),
        Some(Output::TokenNeeded(TokenRequest {
            challenge: Some(_),
            ..
        }))
    ));
    wire.client
        .set_token(Ok(Some(Token::new("wide"))), wire.now);
    assert_eq!(
        wire.expect("tools/call").header("authorization"),
        Some("Bearer wide")
    );
}
