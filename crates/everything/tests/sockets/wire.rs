//! Requests in every dialect and spelling, and the gate in front of them.

use mcp_session_driver::{Call, Caller, Reply, Response as Answer};
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::host::{Host, builder};
use crate::on_hosts;

on_hosts!([tokio, smol, std, mio, #[cfg(feature = "axum")] axum, #[cfg(feature = "rmcp")] rmcp]:
    one_url_serves_every_dialect_with_progress,
    the_reply_takes_an_accepted_form,
);
on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum, #[cfg(feature = "rmcp")] rmcp]:
    every_spelling_gets_the_same_reply,
    bad_requests_are_refused_with_their_cause,
    a_large_message_makes_the_round_trip,
);
on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum]:
    hooks_authenticate_and_answer_other_paths,
    a_route_reaches_the_server_and_comes_before_other_paths,
    each_user_has_a_limit_of_its_own_on_tool_calls,
    a_request_whose_answer_is_refused_fails_at_once,
);

pub(crate) fn count(n: u64, more: Value) -> Value {
    let mut call = rpc::call(1, "count", more);
    call["params"]["arguments"]["n"] = n.into();
    call
}

fn one_url_serves_every_dialect_with_progress(host: Host) {
    let (site, call) = (host.start(), count(3, json!({})));
    let (mut stream, endpoint) = site.open_http_sse();
    assert_eq!(site.fetch(Request::post(&call).to(&endpoint)).status, 202);
    let mut replies = vec![stream.until(|seen| seen.messages().len() == 5)];
    replies.extend(
        [
            Request::post(&call).session(&site.open()),
            Request::post(&call).to("/mcp/"),
            Request::stateless(&call),
        ]
        .map(|request| site.fetch(request)),
    );
    for reply in replies {
        assert_eq!(
            (reply.numbers(), text_of(&reply.last())),
            (vec![1, 2, 3], "counted 3")
        );
    }
    let batch = json!([rpc::echo(i64::MAX, "a"), rpc::ping("7")]);
    assert_eq!(site.fetch(Request::post(&batch)).messages().len(), 2);
}

fn every_spelling_gets_the_same_reply(host: Host) {
    let (site, clean) = (host.start(), Request::post(&rpc::echo(1, "é\n")));
    let mut wire = site.connect();
    clean
        .clone()
        .chunked(5)
        .bytes()
        .chunks(1)
        .for_each(|byte| wire.send(byte));
    let mut replies = vec![wire.whole()];
    wire.send(
        clean
            .clone()
            .header("EXPECT", "100-continue")
            .head()
            .as_bytes(),
    );
    assert!(wire.read_more() && wire.received.starts_with(b"HTTP/1.1 100"));
    wire.send(&clean.body);
    replies.push(wire.whole());
    wire.send(
        &[
            clean.bytes(),
            clean.head().replace("HTTP/1.1", "HTTP/1.0").into(),
            clean.body,
        ]
        .concat(),
    );
    replies.extend([wire.whole(), wire.to_close().unwrap()]);
    replies
        .iter()
        .for_each(|reply| assert_eq!(text_of(&reply.last()), "é\n"));
}

fn the_reply_takes_an_accepted_form(host: Host) {
    let site = host.start();
    let request = Request::post(&count(2, json!({ "interval_ms": 40 }))).session(&site.open());
    for (accept, numbers) in [
        ("application/json", vec![]),
        ("text/event-stream", vec![1, 2]),
        ("*/*", vec![1, 2]),
    ] {
        let reply = site.fetch(request.clone().header("Accept", accept));
        assert_eq!(
            (reply.numbers(), text_of(&reply.last())),
            (numbers, "counted 2")
        );
    }
}

fn bad_requests_are_refused_with_their_cause(host: Host) {
    let (site, ping) = (host.start(), Request::post(&rpc::ping(1)));
    for (request, status, cause) in [
        (
            ping.clone().header("Origin", "https://evil.example"),
            403,
            "allowed_origins",
        ),
        (
            Request::get().header("Host", "evil.example"),
            403,
            "allowed_hosts",
        ),
        (
            ping.clone().header("Content-Type", "text/plain"),
            415,
            "application/json",
        ),
        (ping.clone().header("Accept", "text/html"), 406, "Accept"),
        (
            ping.clone().header("MCP-Protocol-Version", "x"),
            400,
            "protocol version",
        ),
        (
            ping.clone().session("a").also("Mcp-Session-Id", "b"),
            400,
            "twice",
        ),
        (ping.clone().session("gone"), 404, "initialize"),
        (
            ping.header("Content-Length", "40000000"),
            413,
            "message_bytes",
        ),
        (Request::post_bytes(*b"{\xff}"), 400, "UTF-8"),
        (
            Request::get().header("MCP-Protocol-Version", rpc::STATELESS),
            405,
            "only POST",
        ),
    ] {
        site.fetch(request).assert_refused(status, cause);
    }
    let stats = site.server.stats();
    assert_eq!(
        (
            stats.refusals.len(),
            stats.refusals.values().sum(),
            stats.sessions,
            stats.calls
        ),
        (10, 10_u64, 0, 0)
    );
}

fn a_request_whose_answer_is_refused_fails_at_once(host: Host) {
    let ask = async |call: Call| {
        let error = call.request("roots/list", ()).await.unwrap_err();
        Ok(Reply::text(error.to_string()))
    };
    let site = host.serve(builder(|config| config.limits.message_bytes = 1000, ask).build());
    let session = site.open();
    let mut stream = site.start(Request::post(&rpc::echo(1, "")).session(&session));
    let question = stream.until(|seen| !seen.messages().is_empty()).last();
    let answer = rpc::result(&question["id"], json!({ "text": "x".repeat(2000) }));
    assert_eq!(site.post(&session, &answer).status, 413);
    assert!(text_of(&stream.whole().last()).contains("message_bytes"));
}

fn a_route_reaches_the_server_and_comes_before_other_paths(host: Host) {
    let server = builder(|_| {}, everything::router())
        .route("/sessions", async |server, _, _| {
            Answer::new(200).body("application/json", server.stats().sessions.to_string())
        })
        .other_paths(async |_, _| Some(Answer::new(418)));
    let site = host.serve(server.build());
    site.open();
    assert_eq!(site.fetch(Request::get().to("/sessions?x=1")).json(), 1);
    assert_eq!(site.fetch(Request::get().to("/sessions/1")).status, 418);
}

fn each_user_has_a_limit_of_its_own_on_tool_calls(host: Host) {
    let server = builder(|_| {}, everything::router())
        .authenticate(async |head| Ok(head.bearer_token().map(Caller::new).unwrap_or_default()))
        .limit_tool_calls(2, std::time::Duration::from_secs(7200));
    let site = host.serve(server.build());
    let echo = rpc::echo(1, "hello");
    let status = |request: Request, user| site.fetch(request.by(user)).status;
    assert_eq!(status(Request::post(&echo), "eve"), 200);
    assert_eq!(status(Request::stateless(&echo), "eve"), 200);
    let refused = site.fetch(Request::post(&echo).by("eve"));
    assert_eq!(refused.status, 429);
    let seconds: u32 = refused.header("retry-after").unwrap().parse().unwrap();
    assert!((3000..=3600).contains(&seconds), "{seconds}");
    assert_eq!(status(Request::post(&rpc::ping(1)), "eve"), 200);
    assert_eq!(status(Request::post(&echo), "bob"), 200);
    assert_eq!(status(Request::post(&json!([echo, echo])), "bob"), 429);
}

fn hooks_authenticate_and_answer_other_paths(host: Host) {
    let server = builder(|_| {}, everything::router())
        .authenticate(async |head| {
            match head.bearer_token().and_then(|token| token.split_once('.')) {
                Some((name, _)) => Ok(Caller::new(name)),
                None => Err(Answer::new(401).header("www-authenticate", "Bearer\r\nx-injected: 1")),
            }
        })
        .other_paths(async |head, _| {
            (head.path() == "/health").then(|| Answer::new(200).body("text/plain", "ok"))
        });
    let (site, page) = (host.serve(server.build()), "http://localhost:3000");
    assert_eq!(
        [
            site.fetch(Request::get().to("/health")).status,
            site.fetch(Request::get().to("/other")).status
        ],
        [200, 404]
    );
    assert_eq!(
        site.fetch(Request::new("OPTIONS").header("Origin", page))
            .status,
        204
    );
    let challenge = site.fetch(Request::post(&rpc::ping(1)).header("Origin", page));
    assert_eq!(
        (
            challenge.status,
            challenge.header("access-control-allow-origin"),
            challenge.header("x-injected")
        ),
        (401, Some(page), None)
    );

    let opened = site.fetch(Request::post(&rpc::initialize(LATEST)).by("alice.1"));
    let session = opened.header("mcp-session-id").unwrap();
    let ask = Request::post(&rpc::call(1, "request_info", json!({}))).session(session);
    let info: Value = text_of(&site.fetch(ask.clone().by("alice.2")).last())
        .parse()
        .unwrap();
    assert_eq!(
        [
            &info["principal"],
            &info["session_id"],
            &info["headers"]["authorization"]
        ],
        ["alice", session, "Bearer alice.2"]
    );
    assert_eq!(site.fetch(ask.by("bob.1")).status, 404);
}

fn a_large_message_makes_the_round_trip(host: Host) {
    let (site, text) = (host.start(), "é\"\n-".repeat(500_000));
    for request in [
        Request::stateless(&rpc::echo(1, &text)),
        Request::post(&rpc::echo(1, &text))
            .session(&site.open())
            .chunked(70_000),
    ] {
        assert!(text_of(&site.fetch(request).last()) == text);
    }
}
