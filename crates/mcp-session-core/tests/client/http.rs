//! Framing, redirects, cookies, tokens and bad input.

use crate::wire::*;

const STREAM: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n";

#[test]
fn events_are_parsed_as_the_standard_says_however_the_bytes_are_split() {
    for piece in [1, 2, 3, 7, 10_000] {
        for chunked in [false, true] {
            let mut wire = Wire::session(config(|_| ()));
            let (call, post) = wire.call();
            let (one, two, id) = (post.progress(1), post.progress(2), &post.body["id"]);
            let body = format!(
                "\u{feff}data:{one}\r\n\r\n: comment\rdata:\r\revent: other\ndata: not JSON\n\nunknown: field\n\
                 event: message\rdata: {two}\r\rdata: {{\"jsonrpc\":\"2.0\",\ndata: \"id\":{id},\"result\":{{\"a\":\"é世\"}}}}\n\n"
            );
            let response = match chunked {
                true => format!(
                    "{STREAM}Transfer-Encoding: chunked\r\n\r\n{:x};x=y\r\n{body}\r\n0\r\n\r\n",
                    body.len()
                ),
                false => format!("HTTP/1.1 103 Early Hints\r\n\r\n{STREAM}\r\n{body}"),
            };
            response
                .as_bytes()
                .chunks(piece)
                .for_each(|bytes| wire.raw(&post, bytes));
            assert_eq!(
                (wire.outcome(call), wire.steps()),
                (Some(Ok(json!({"a": "é世"}))), vec![1.0, 2.0])
            );
            assert_eq!(
                wire.call().1.on == post.on,
                chunked,
                "only a framed response frees its connection"
            );
        }
    }
}

#[test]
fn bad_input_fails_its_call_with_the_cause_and_spares_the_others() {
    let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    let cases = [
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n".into(),
            "",
            "longer than 1000 bytes",
        ),
        (
            "HTTP/1.1 200 OK\r\n\r\n".into(),
            "endless ",
            "longer than 1000 bytes",
        ),
        (
            format!("{STREAM}\r\nid: 1\n\ndata: "),
            "endless ",
            "longer than 1000 bytes",
        ),
        (format!("{STREAM}\r\n"), "data:\n", "longer than 1000 bytes"),
        ("HTTP/1.1 200 OK\r\nX: ".into(), "endless ", "head"),
        (format!("{chunked}0\r\nX: "), "endless ", "HTTP"),
        (format!("{chunked}zz\r\n"), "", "broken HTTP"),
        ("SSH-2.0-OpenSSH\r\n".into(), "", "broken HTTP"),
        (
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 6\r\n\r\n<html>".into(),
            "",
            "an HTML page",
        ),
        (
            format!("{STREAM}\r\nid: 1\ndata: {{\"jsonrpc\n\n"),
            "",
            "not valid JSON",
        ),
        (
            format!("{STREAM}\r\ndata: {{\"result\":{}\n\n", "[".repeat(200)),
            "",
            "nest",
        ),
        ("HTTP/1.1 500 Oops\r\n\r\n".into(), "endless ", "HTTP 500"),
    ];
    for (start, filler, cause) in cases {
        let mut wire = Wire::session(config(|it| it.max_message_bytes = 1000));
        let ((bad, post), (good, other)) = (wire.call(), wire.call());
        wire.raw(&post, &start);
        (0..10).for_each(|_| wire.raw(&post, filler.repeat(1000)));
        let error = wire.error(bad).to_string();
        assert!(
            error.contains(cause) && !wire.open.contains(&post.on),
            "{start}: {error}"
        );
        wire.answer(&other, json!({}));
        assert_eq!(wire.outcome(good), Some(Ok(json!({}))));
    }
}

#[test]
fn only_a_few_same_origin_307s_and_308s_are_followed() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, mut post) = wire.call();
    let hops = [
        ("/b/", "/b/"),
        ("c?d=e:f", "/b/c?d=e:f"),
        ("../x", "/x"),
        ("HTTP://MCP.test:80/y", "/y"),
        ("//mcp.test", "/"),
    ];
    for (status, (location, target)) in [307, 308].into_iter().cycle().zip(hops) {
        wire.reply(&post, status, &format!("Location: {location}\r\n"), "moved");
        post = wire.expect("tools/call");
        assert_eq!(post.line, format!("POST {target}"));
    }
    wire.reply(&post, 307, "Location: /z\r\n", "");
    assert!(wire.error(call).to_string().contains("redirects"));

    for location in [
        "http://other.test/a/mcp",
        "//other.test/",
        "https://mcp.test/",
        "http://mcp.test:81/",
        "http://mcp.test@other.test/",
    ] {
        let (call, post) = wire.call();
        wire.reply(&post, 307, &format!("Location: {location}\r\n"), "");
        assert!(
            wire.error(call).to_string().contains("another origin"),
            "{location}"
        );
    }
    for status in [301, 302, 303] {
        let (call, post) = wire.call();
        wire.reply(&post, status, "Location: /b\r\n", "");
        assert_eq!(wire.error(call).status(), Some(status));
    }
    wire.expect_silence();
}

#[test]
fn an_endpoint_on_another_origin_is_refused() {
    let mut wire = Wire::new(config(|it| it.force_http_sse = true));
    let stream = wire.next();
    wire.stream(&stream, "");
    wire.chunk(
        &stream,
        "event: endpoint\ndata: http://other.test/messages\n\n",
    );
    assert!(wire.failure().to_string().contains("another origin"));
    wire.expect_silence();
}

#[test]
fn cookies_are_sent_back_until_they_are_removed() {
    let mut wire = Wire::new(config(|it| {
        it.headers.push(("Cookie".into(), "own=1".into()))
    }));
    let probe = wire.next();
    wire.reply(
        &probe,
        400,
        "Set-Cookie: a=x=; Path=/; HttpOnly\r\nSet-Cookie: b=2\r\n",
        "",
    );
    wire.initialize("s1");
    let (_, post) = wire.call();
    assert_eq!(post.header("cookie"), Some("own=1; a=x=; b=2"));
    wire.stream(&post, "Set-Cookie: a=y\r\nSet-Cookie: b=; Max-Age=0\r\n");
    assert_eq!(wire.call().1.header("cookie"), Some("own=1; a=y"));
}

#[test]
fn a_notification_may_be_accepted_with_any_success() {
    let mut wire = Wire::session(config(|_| ()));
    for (status, body) in [
        (202, ""),
        (204, ""),
        (200, "OK"),
        (200, r#"{"jsonrpc":"2.0","result":{}}"#),
    ] {
        let call = wire
            .client
            .call(Request::notification("x/changed", ()), wire.now);
        let post = wire.next();
        assert_eq!(post.body.get("id"), None);
        wire.reply(&post, status, "", body);
        assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
    }
    assert_eq!(wire.connects.len(), 1);
}

#[test]
fn an_idle_connection_is_dropped_before_common_servers_drop_it() {
    let mut wire = Wire::stateless(config(|_| ()));
    assert_eq!(wire.open.len(), 1);
    wire.wait(ms(4000));
    assert_eq!(wire.open.len(), 0);
}

#[test]
fn a_401_asks_once_for_a_token_and_each_refused_request_is_sent_once_more() {
    let mut wire = Wire::new(config(|it| it.asks_for_tokens = true));
    (0..4).for_each(|_| wire.expect_silence());
    wire.client.set_token(Ok(Some(Token::new("old"))), wire.now);
    assert_eq!(
        wire.refuse_next(400).header("authorization"),
        Some("Bearer old")
    );
    wire.initialize("s1");
    let calls = [wire.call(), wire.call()];
    calls.iter().for_each(|(_, post)| {
        wire.reply(post, 401, "WWW-Authenticate: Bearer error=\"x\"\r\n", "")
    });
    let asked = wire.outputs.iter().filter_map(|it| {
        if let Output::TokenNeeded(request) = it {
            Some(request.challenge.as_deref())
        } else {
            None
        }
    });
    assert_eq!(
        asked.collect::<Vec<_>>(),
        [None, Some("Bearer error=\"x\"")]
    );
    wire.client.set_token(Ok(Some(Token::new("new"))), wire.now);
    let again = wire.next();
    assert_eq!(again.header("authorization"), Some("Bearer new"));
    wire.answer(&again, json!({}));
    wire.refuse_next(401);
    assert_eq!(
        (wire.outcome(calls[0].0), wire.error(calls[1].0).status()),
        (Some(Ok(json!({}))), Some(401))
    );
}

#[test]
fn a_token_is_renewed_on_time_and_a_failure_ends_only_the_calls_that_wait() {
    let mut wire = Wire::new(config(|it| it.asks_for_tokens = true));
    let token = Token::new("brief").renew_after(ms(1000));
    wire.client.set_token(Ok(Some(token)), wire.now);
    wire.refuse_next(400);
    wire.initialize("s1");
    wire.wait(ms(2000));
    for outcome in [
        Err(TokenError::new("denied")),
        Ok(Some(Token::new("a\r\nX: 1"))),
    ] {
        let call = wire.start();
        wire.expect_silence();
        assert!(matches!(wire.outputs.last(), Some(Output::TokenNeeded(_))));
        wire.client.set_token(outcome, wire.now);
        let error = wire.error(call);
        assert!(matches!(error, Error::Token(_)) && !error.may_have_run());
    }
    wire.start();
    wire.client.set_token(Ok(Some(Token::new("new"))), wire.now);
    assert_eq!(wire.next().header("authorization"), Some("Bearer new"));
}
