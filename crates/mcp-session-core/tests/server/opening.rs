//! How each kind of client gets in, and who does not.

use mcp_session_core::{Dialect, Version};
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, LATEST, STATELESS, text_of};

use crate::world::{World, slow};

#[test]
fn initialize_opens_a_session_on_every_path_with_or_without_a_slash() {
    let mut world = World::new();
    for path in [
        "/mcp",
        "/mcp/",
        "/sse",
        "/sse/",
        "/sse/message",
        "/messages",
        "/messages/",
        "/mcp?x=1",
        "http://localhost/mcp",
    ] {
        let opened = world.fetch(Request::post(&rpc::initialize(LATEST)).to(path));
        assert_eq!(
            (opened.status, &opened.json()["result"]["protocolVersion"]),
            (200, &json!(LATEST)),
            "{path}"
        );
        let session = opened.header("mcp-session-id").unwrap();
        assert_eq!(
            text_of(&world.post(session, &rpc::echo(1, path)).json()),
            path
        );
    }
}

#[test]
fn a_get_with_no_id_opens_an_http_sse_session_whose_stream_carries_the_replies() {
    let mut world = World::new();
    let (stream, session) = world.open_http_sse(Request::get().to("/sse"));
    let endpoint = world.seen(stream).endpoint().unwrap();
    assert_eq!(endpoint, format!("/sse?sessionId={session}"));
    let accepted = world.fetch(
        Request::post(&rpc::echo(1, "hi"))
            .to(&endpoint)
            .header("Accept", "text/plain"),
    );
    assert_eq!((accepted.status, &*accepted.body), (202, ""));
    let [hello, echoed] = &world.seen(stream).messages()[..] else {
        panic!()
    };
    assert_eq!(
        (&hello["result"]["protocolVersion"], text_of(echoed)),
        (&json!("2024-11-05"), "hi")
    );
}

#[test]
fn the_endpoint_event_names_the_public_path() {
    let mut world = World::with(|config| config.public_path = Some("/tools/sse".into()));
    assert!(
        world
            .fetch(Request::get())
            .endpoint()
            .unwrap()
            .starts_with("/tools/sse?sessionId=")
    );
}

#[test]
fn a_get_is_not_allowed_where_it_could_only_be_a_listen_stream() {
    World::new()
        .fetch(Request::get().header("MCP-Protocol-Version", STATELESS))
        .assert_refused(405, "only POST");
    let mut world = World::with(|config| config.issue_sessions = false);
    world
        .fetch(Request::get().header("MCP-Protocol-Version", LATEST))
        .assert_refused(405, "only POST");
    assert!(world.fetch(Request::get()).endpoint().is_some());
    let put = world.fetch(Request::new("PUT"));
    assert_eq!(
        (put.status, put.header("allow")),
        (405, Some("GET, POST, DELETE, OPTIONS"))
    );
}

#[test]
fn other_paths_go_to_the_host_with_their_bodies_but_not_under_a_foreign_name() {
    let request = Request::post_bytes("a=b").to("/.well-known/x");
    let answered = World::new().fetch(request.clone().header("Origin", "https://any.example"));
    assert_eq!((answered.status, &*answered.body), (299, "a=b"));
    World::new()
        .fetch(request.header("Host", "rebound.example"))
        .assert_refused(403, "allowed_hosts");
}

#[test]
fn the_reply_takes_a_form_that_the_client_accepts() {
    let mut world = World::new();
    let session = world.open();
    for (accept, streams_result, streams_progress) in [
        (None, false, true),
        (Some("*/*"), false, true),
        (Some("application/json"), false, false),
        (Some("application/*;q=0.5"), false, false),
        (Some("*/*, text/event-stream; q=0"), false, false),
        (Some("Text/Event-Stream"), true, true),
    ] {
        let with_accept = |message: &Value| {
            let request = Request::post(message).session(&session).without("Accept");
            accept
                .into_iter()
                .fold(request, |request, accept| request.header("Accept", accept))
        };
        let echoed = world.fetch(with_accept(&rpc::echo(1, "hi")));
        assert_eq!(
            (echoed.is_stream(), echoed.complete, text_of(&echoed.last())),
            (streams_result, true, "hi"),
            "{accept:?}"
        );
        let (wire, call) = world.begin(with_accept(&slow(2)));
        world.progress(&call, [1]);
        world.finish(&call);
        let seen = world.seen(wire);
        assert_eq!(
            (seen.numbers().len(), text_of(&seen.last())),
            (streams_progress.into(), "done"),
            "{accept:?}"
        );
    }
    world
        .fetch(Request::post(&rpc::ping(1)).header("Accept", "text/html"))
        .assert_refused(406, "Accept");
    world
        .fetch(Request::get().header("Accept", "application/json"))
        .assert_refused(406, "text/event-stream");
}

#[test]
fn time_or_size_alone_gives_no_stream_to_a_client_that_named_none() {
    let mut world = World::new();
    let session = world.open();
    let in_session = Request::post(&slow(1)).session(&session);
    for request in [
        in_session,
        Request::post(&slow(1)),
        Request::stateless(&slow(1)),
    ] {
        for request in [
            request.clone().without("Accept"),
            request.header("Accept", "*/*"),
        ] {
            let (wire, call) = world.begin(request);
            world.wait(std::time::Duration::from_secs(60));
            world.reply(
                &call,
                mcp_session_core::server::Reply::text("x".repeat(200_000)),
            );
            let seen = world.seen(wire);
            assert!(!seen.is_stream());
            assert_eq!(text_of(&seen.json()).len(), 200_000);
        }
    }
}

#[test]
fn only_plain_json_is_taken() {
    let (mut world, ping) = (World::new(), Request::post(&rpc::ping(1)));
    for media_type in [
        "application/json; charset=utf-8",
        "Application/JSON;charset=UTF-8",
    ] {
        assert_eq!(
            world
                .fetch(ping.clone().header("Content-Type", media_type))
                .status,
            200
        );
    }
    for media_type in [
        "text/plain",
        "text/plain; x=application/json",
        "application/x-www-form-urlencoded",
        "",
    ] {
        world
            .fetch(ping.clone().header("Content-Type", media_type))
            .assert_refused(415, "application/json");
    }
    world
        .fetch(ping.clone().without("Content-Type"))
        .assert_refused(415, "application/json");
    world
        .fetch(ping.header("Content-Encoding", "gzip"))
        .assert_refused(415, "compressed");
}

#[test]
fn a_request_or_get_may_overtake_the_initialized_notification() {
    let mut world = World::new();
    let session = world.half_open(LATEST);
    assert!(world.fetch(Request::get().session(&session)).is_stream());
    assert_eq!(
        text_of(&world.post(&session, &rpc::echo(1, "early")).json()),
        "early"
    );
}

#[test]
fn the_sessions_version_applies_unless_the_header_is_invalid() {
    let mut world = World::new();
    let session = world.open_at("2025-06-18");
    let request = Request::post(&slow(1)).session(&session);
    for request in [
        request.clone(),
        request.clone().header("MCP-Protocol-Version", "2025-03-26"),
    ] {
        let (_, call) = world.begin(request);
        assert_eq!(
            (call.version(), call.dialect()),
            (Version::V2025_06_18, Dialect::Streamable)
        );
    }
    world
        .fetch(request.header("MCP-Protocol-Version", "1999-01-01"))
        .assert_refused(400, "1999-01-01");
}

#[test]
fn notifications_and_responses_get_exactly_202() {
    let mut world = World::new();
    let session = world.open();
    let failure =
        json!({ "jsonrpc": "2.0", "id": null, "error": { "code": -32700, "message": "no" } });
    for message in [
        rpc::notification("notifications/x", json!({})),
        rpc::result(&json!(9), json!({})),
        rpc::cancel(3),
        failure,
    ] {
        for request in [
            Request::post(&message).session(&session),
            Request::post(&message),
        ] {
            let accepted = world.fetch(request);
            assert_eq!(
                (accepted.status, &*accepted.body, accepted.complete),
                (202, "", true)
            );
        }
    }
}

#[test]
fn a_handshake_settles_on_the_offer_or_else_the_newest_version_that_has_one() {
    let mut world = World::new();
    let offers = [
        ("2024-11-05", "2024-11-05"),
        ("2025-03-26", "2025-03-26"),
        ("2099-01-01", LATEST),
        (STATELESS, LATEST),
    ];
    for (offer, settled) in offers {
        let mut initialize = rpc::initialize(offer);
        initialize["params"]["_meta"] = json!({});
        let opened = world.fetch(Request::post(&initialize).header("MCP-Protocol-Version", offer));
        assert_eq!(opened.json()["result"]["protocolVersion"], settled);
        assert_eq!(
            opened.json()["result"]["serverInfo"],
            json!({ "name": "test", "version": "1" })
        );
        assert!(opened.header("mcp-session-id").is_some());
    }
}

#[test]
fn a_bad_or_repeated_handshake_is_refused() {
    let mut world = World::new();
    world
        .fetch(Request::post(&rpc::request(1, "initialize", json!({}))))
        .assert_refused(400, "protocolVersion");
    world.assert_untouched();
    let session = world.open();
    world
        .post(&session, &rpc::initialize(LATEST))
        .assert_refused(400, "initialized");
}

#[test]
fn a_server_without_sessions_shakes_hands_and_streams_without_ids() {
    let mut world = World::with(|config| config.issue_sessions = false);
    let opened = world.fetch(Request::post(&rpc::initialize(LATEST)));
    assert_eq!(
        (opened.status, opened.header("mcp-session-id")),
        (200, None)
    );
    let (wire, call) = world.begin(Request::post(&slow(1)).header("MCP-Protocol-Version", LATEST));
    world.progress(&call, [1]);
    world.fetch(Request::post(&rpc::cancel(1)));
    let seen = world.cut(wire);
    assert_eq!(
        (seen.numbers(), seen.cursor(), call.dialect()),
        (vec![1], None, Dialect::Sessionless)
    );
    // The call runs on, and its output is dropped.
    (0..100).for_each(|step| world.try_progress(&call, step, 100_000).unwrap());
    world.finish(&call);
    assert_eq!(
        (world.cancellations(), world.stats()),
        (vec![], Default::default())
    );
}

#[test]
fn batches_are_served_up_to_2025_03_26() {
    let mut world = World::new();
    let batch = json!([
        rpc::echo(1, "a"),
        rpc::notification("notifications/x", json!({})),
        rpc::ping("2")
    ]);
    for version in ["2024-11-05", "2025-03-26"] {
        let session = world.open_at(version);
        let mut ids: Vec<_> = world
            .post(&session, &batch)
            .json()
            .as_array()
            .unwrap()
            .iter()
            .map(|reply| reply["id"].to_string())
            .collect();
        ids.sort();
        assert_eq!(ids, ["\"2\"", "1"]);
        assert!(
            world
                .post(&session, &json!([rpc::ping(1)]))
                .json()
                .is_array()
        );
        assert_eq!(world.post(&session, &json!([rpc::cancel(1)])).status, 202);
        world
            .post(&session, &json!([]))
            .assert_refused(400, "at least one");
        world
            .post(&session, &json!([rpc::ping(1), 7]))
            .assert_refused(400, "object");
    }
    for version in ["2025-06-18", LATEST] {
        let session = world.open_at(version);
        world
            .post(&session, &batch)
            .assert_refused(400, "no batches");
    }
    world
        .fetch(Request::post(&json!([rpc::initialize("2025-03-26")])))
        .assert_refused(400, "batch");
}

#[test]
fn a_batch_that_turns_into_a_stream_keeps_its_early_responses() {
    let mut world = World::new();
    let session = world.open_at("2025-03-26");
    let (wire, call) =
        world.begin(Request::post(&json!([rpc::echo(1, "early"), slow(2)])).session(&session));
    world.progress(&call, [1]);
    world.finish(&call);
    let [early, _, late] = &world.seen(wire).messages()[..] else {
        panic!()
    };
    assert_eq!(
        (text_of(early), text_of(late), world.seen(wire).complete),
        ("early", "done", true)
    );
}

#[test]
fn ids_are_echoed_exactly_and_null_is_not_one() {
    let mut world = World::new();
    let ping =
        |id: &str| Request::post_bytes(format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"ping"}}"#));
    for id in [
        "0",
        "-1",
        r#""7""#,
        "9223372036854775807",
        "123456789012345678901234567890",
        r#""\u0041\n""#,
        r#""""#,
    ] {
        assert_eq!(
            world.fetch(ping(id)).body,
            format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{}}}}"#)
        );
    }
    for id in ["null", "true", "{}", "[1]"] {
        let refused = world.fetch(ping(id));
        refused.assert_refused(400, "`id`");
        assert_eq!(refused.json()["error"]["code"], -32600);
    }
}

#[test]
fn foreign_origins_and_hosts_are_refused_in_every_dialect() {
    let mut world = World::new();
    let requests = [
        Request::post(&rpc::initialize(LATEST)),
        Request::get(),
        Request::stateless(&rpc::echo(1, "")),
        Request::new("DELETE"),
        Request::new("OPTIONS"),
    ];
    for request in requests {
        for origin in [
            "https://evil.example",
            "null",
            "http://localhost.evil.example",
            "http://10.0.0.1",
            "http://evil.example/.localhost",
        ] {
            world
                .fetch(request.clone().header("Origin", origin))
                .assert_refused(403, "allowed_origins");
        }
        for host in ["evil.example", "evil.example:80", "127.0.0.1.evil.example"] {
            world
                .fetch(request.clone().header("Host", host))
                .assert_refused(403, "allowed_hosts");
        }
        for host in [
            "localhost@evil.example",
            "localhost/a",
            "localhost:a",
            "[::1",
            "a b",
        ] {
            world
                .fetch(request.clone().header("Host", host))
                .assert_refused(400, "not a name or address");
        }
    }
    world.assert_untouched();
}

#[test]
fn loopback_literal_and_listed_origins_and_hosts_pass() {
    let mut world = World::with(|config| {
        config.allowed_hosts = vec!["mcp.example".into(), "one-port.example:8".into()];
        config.allowed_origins = vec!["https://app.example/".into()];
    });
    let mut status = |name, value| {
        world
            .fetch(Request::post(&rpc::ping(1)).header(name, value))
            .status
    };
    for host in [
        "LocalHost:1",
        "127.0.0.1",
        "[::1]:8",
        "[::1]",
        "192.0.2.7:80",
        "MCP.example:443",
        "one-port.example:8",
    ] {
        assert_eq!(status("Host", host), 200, "{host}");
    }
    for origin in [
        "http://localhost:6274",
        "https://127.0.0.1",
        "http://[::1]:3",
        "https://app.example",
    ] {
        assert_eq!(status("Origin", origin), 200, "{origin}");
    }
    assert_eq!(
        (
            status("Host", "one-port.example:9"),
            status("Origin", "http://app.example")
        ),
        (403, 403)
    );
}

#[test]
fn a_page_on_an_allowed_origin_can_preflight_and_read_every_reply() {
    let mut world = World::new();
    let from_page = |request: Request| request.header("Origin", "http://localhost:3000");
    let preflight = world.fetch(
        from_page(Request::new("OPTIONS"))
            .header("Access-Control-Request-Headers", "mcp-param-region"),
    );
    assert!(
        preflight
            .header("access-control-allow-methods")
            .unwrap()
            .contains("DELETE")
    );
    let allowed = preflight.header("access-control-allow-headers").unwrap();
    assert!(
        ["Mcp-Session-Id", "Last-Event-ID", "mcp-param-region"]
            .iter()
            .all(|name| allowed.contains(name))
    );
    let replies = [
        Request::post(&rpc::initialize(LATEST)),
        Request::get(),
        Request::post_bytes("{"),
    ]
    .map(|request| world.fetch(from_page(request)));
    for reply in replies.iter().chain([&preflight]) {
        assert_eq!(
            reply.header("access-control-allow-origin"),
            Some("http://localhost:3000")
        );
        assert!(
            reply
                .header("access-control-expose-headers")
                .unwrap()
                .contains("Mcp-Session-Id")
        );
        assert_eq!(reply.header("access-control-allow-credentials"), None);
    }
}
