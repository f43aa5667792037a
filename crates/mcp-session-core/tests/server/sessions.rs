//! Sessions: whose they are, their calls, and how they end.

use mcp_session_core::server::{CancelReason, Change, EndReason, Event, Reply, SendError};
use mcp_session_core::{LogLevel, RpcError};
use serde_json::json;
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::world::{World, id_of, seconds, slow};

#[test]
fn unknown_ended_and_foreign_sessions_get_the_same_404() {
    let mut world = World::new();
    let (deleted, expired) = (world.open(), world.half_open(LATEST));
    assert_eq!(
        world.fetch(Request::new("DELETE").session(&deleted)).status,
        200
    );
    world.wait(seconds(60));
    let opened = world.fetch(Request::post(&rpc::initialize(LATEST)).by("alice"));
    let (alices, anonymous) = (opened.header("mcp-session-id").unwrap(), world.open());
    let (_, alices_http_sse) = world.open_http_sse(Request::get().by("alice"));
    for request in [
        Request::post(&rpc::echo(1, "x")),
        Request::get(),
        Request::new("DELETE"),
    ] {
        let unknown = world.fetch(request.clone().session("nonsense"));
        unknown.assert_refused(404, "initialize");
        for session in [&deleted, &expired, alices, &alices_http_sse, &anonymous] {
            assert_eq!(
                world.fetch(request.clone().session(session).by("bob")),
                unknown
            );
        }
        assert_eq!(world.fetch(request.session(alices)), unknown);
    }
    assert_eq!(
        (world.handled, world.endings()),
        (0, vec![EndReason::Deleted, EndReason::HandshakeTimeout])
    );
    assert_eq!(
        world
            .fetch(Request::post(&rpc::ping(1)).session(alices).by("alice"))
            .status,
        200
    );
}

#[test]
fn an_http_sse_get_for_a_dead_or_foreign_session_opens_a_fresh_one() {
    let mut world = World::new();
    let (stream, session) = world.open_http_sse(Request::get().by("alice"));
    let cursor = world.seen(stream).events()[0].id.clone().unwrap();
    for request in [
        Request::get().after(&cursor),
        Request::get().to(&format!("/sse?sessionId={session}")),
        Request::get().to("/sse?sessionId=x"),
    ] {
        let fresh = world.fetch(request.by("bob"));
        assert_ne!(fresh.header("x-connection-id").unwrap(), session);
        assert!(fresh.messages().is_empty());
    }
    assert!(!world.seen(stream).complete);
}

#[test]
fn calls_that_share_an_id_each_get_their_own_answer_and_cannot_be_cancelled() {
    let mut world = World::new();
    let session = world.open();
    let [(first_wire, first), (second_wire, second)] =
        [(); 2].map(|()| world.begin_in(&session, 1));
    world.post(&session, &rpc::cancel(1));
    world.reply(&second, Reply::text("second"));
    world.reply(&first, Reply::text("first"));
    assert_eq!(
        [
            text_of(&world.seen(first_wire).last()),
            text_of(&world.seen(second_wire).last())
        ],
        ["first", "second"]
    );
    assert_eq!(world.cancellations(), []);
}

#[test]
fn a_handler_sees_its_own_request_in_every_dialect() {
    let mut world = World::new();
    let opened = world.fetch(Request::post(&rpc::initialize(LATEST)).by("alice"));
    let (streamable, (_, http_sse)) = (
        opened.header("mcp-session-id").unwrap(),
        world.open_http_sse(Request::get().by("alice")),
    );
    for (request, session) in [
        (
            Request::post(&slow(1)).session(streamable),
            Some(streamable),
        ),
        (
            Request::post(&slow(1)).to(&format!("/messages?sessionId={http_sse}")),
            Some(&*http_sse),
        ),
        (Request::stateless(&slow(1)), None),
    ] {
        for trace in ["first", "second"] {
            let (_, call) = world.begin(request.clone().by("alice").header("X-Trace", trace));
            assert_eq!(
                (call.header("x-TRACE"), call.header("authorization")),
                (Some(trace), Some("Bearer alice"))
            );
            assert_eq!(
                (call.session_id(), call.principal(), call.peer()),
                (session.map(id_of), Some("alice"), Some(world.peer))
            );
            assert!(call.client_capabilities().get("sampling").is_some());
            assert!(session.is_none_or(|session| !format!("{call:?}").contains(session)));
        }
    }
}

#[test]
fn a_running_call_or_an_attached_stream_holds_off_expiry() {
    let mut world = World::new();
    let [abandoned, calling, listening] = [(); 3].map(|()| world.open());
    let ((wire, call), stream) = (
        world.begin_in(&calling, 1),
        world.start(Request::get().session(&listening)),
    );
    world.hang_up(wire);
    world.wait(seconds(30 * 3600));
    assert_eq!(
        [&abandoned, &calling, &listening].map(|session| world.is_live(session)),
        [false, true, true]
    );
    world.finish(&call);
    world.hang_up(stream);
    world.wait(seconds(24 * 3600 - 1));
    assert_eq!(world.stats().usage.sessions, 2);
    world.wait(seconds(1));
    assert_eq!(
        (world.endings(), world.stats(), world.server.deadline()),
        (vec![EndReason::Idle; 3], Default::default(), None)
    );
}

#[test]
fn cancelling_tells_the_handler_and_ends_the_exchange() {
    let both = "application/json, text/event-stream";
    let cases = [
        ("*/*", true),
        (both, false),
        ("*/*", false),
        ("application/json", false),
    ];
    for (accept, streaming) in cases {
        let mut world = World::new();
        let session = world.open();
        let (wire, call) = world.begin(
            Request::post(&rpc::call("a/b", "slow", json!({})))
                .session(&session)
                .header("Accept", accept),
        );
        world.progress(&call, 1..=streaming.into());
        world.fetch(
            Request::post_bytes(rpc::cancel("a/b").to_string().replace("a/b", "a\\/b"))
                .session(&session),
        );
        let seen = world.seen(wire);
        let errors = seen
            .messages()
            .iter()
            .filter(|message| message["error"]["code"] == RpcError::CANCELLED)
            .count();
        assert_eq!(
            (seen.status, seen.complete, errors),
            (200, true, usize::from(!streaming && accept != both))
        );
        assert_eq!(world.cancellations(), [CancelReason::Client]);
        let cancelled = Err(SendError::Cancelled(CancelReason::Client));
        assert_eq!(
            (world.try_progress(&call, 2, 0), world.stats().usage.calls),
            (cancelled, 1)
        );
        assert_eq!(
            world.server.respond(world.now, &call, Ok(Reply::empty())),
            cancelled
        );
        assert_eq!(
            world.server.respond(world.now, &call, Ok(Reply::empty())),
            Err(SendError::Gone)
        );
    }
}

#[test]
fn cancelling_one_call_of_a_batch_leaves_the_rest() {
    let mut world = World::new();
    let session = world.open_at("2025-03-26");
    let (wire, _) =
        world.begin(Request::post(&json!([slow(1), rpc::echo(2, "kept")])).session(&session));
    world.post(&session, &rpc::cancel(1));
    let [kept] = &world.seen(wire).messages()[..] else {
        panic!()
    };
    assert_eq!((text_of(kept), world.seen(wire).complete), ("kept", true));
}

#[test]
fn delete_ends_every_exchange_and_gives_running_calls_an_error() {
    let mut world = World::new();
    let session = world.open();
    let [(quiet, _), (streaming, call)] = [1, 2].map(|id| world.begin_in(&session, id));
    let listener = world.start(Request::get().session(&session));
    world.progress(&call, [1]);
    world.fetch(Request::new("DELETE").session(&session));
    for wire in [quiet, streaming] {
        let seen = world.seen(wire);
        assert_eq!(
            (seen.status, seen.complete, &seen.last()["error"]["code"]),
            (200, true, &json!(RpcError::CANCELLED))
        );
    }
    assert!(world.seen(listener).complete);
    assert_eq!(
        (world.cancellations(), world.stats().streams),
        (vec![CancelReason::SessionEnded; 2], 0)
    );
}

#[test]
fn a_disconnect_does_not_cancel_a_call_in_a_session() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.hang_up(wire);
    world.progress(&call, [1]);
    world.finish(&call);
    assert_eq!((world.cancellations(), world.stats().streams), (vec![], 0));
}

#[test]
fn logs_follow_the_sessions_level() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    let log_both = |world: &mut World, n: u64| {
        [(LogLevel::Debug, n), (LogLevel::Info, n + 1)]
            .into_iter()
            .for_each(|(level, n)| world.log((&call).into(), level, n).unwrap());
    };
    log_both(&mut world, 10);
    for (level, n) in [("debug", 20), ("error", 30)] {
        assert_eq!(
            world
                .post(
                    &session,
                    &rpc::request(2, "logging/setLevel", json!({ "level": level }))
                )
                .json()["result"],
            json!({})
        );
        log_both(&mut world, n);
    }
    assert_eq!(world.seen(wire).numbers(), [11, 20, 21]);
    assert_eq!(
        world
            .post(
                &session,
                &rpc::request(2, "logging/setLevel", json!({ "level": "loud" }))
            )
            .json()["error"]["code"],
        -32602
    );
}

#[test]
fn a_change_reaches_all_sessions_but_a_resource_only_its_subscribers() {
    let mut world = World::new();
    let [subscriber, other] = [(); 2].map(|()| world.open());
    let streams = [&subscriber, &other].map(|session| world.start(Request::get().session(session)));
    let about = |method, uri| rpc::request(1, method, json!({ "uri": uri }));
    assert_eq!(
        world
            .post(&subscriber, &about("resources/subscribe", "test://a"))
            .json()["result"],
        json!({})
    );
    let (wire, guarded) =
        world.begin(Request::post(&about("resources/subscribe", "test://guarded")).session(&other));
    world
        .server
        .respond(
            world.now,
            &guarded,
            Err(RpcError::invalid_params("not yours")),
        )
        .unwrap();
    assert_eq!(world.seen(wire).json()["error"]["message"], "not yours");
    // Prompts are not among the capabilities.
    for change in [
        Change::Tools,
        Change::Prompts,
        Change::Resource("test://a".into()),
        Change::Resource("test://guarded".into()),
    ] {
        world.announce(&change);
    }
    world.post(&subscriber, &about("resources/unsubscribe", "test://a"));
    world.announce(&Change::Resource("test://a".into()));
    let tools = rpc::notification("notifications/tools/list_changed", json!({}));
    let updated = rpc::notification(
        "notifications/resources/updated",
        json!({ "uri": "test://a" }),
    );
    assert_eq!(
        streams.map(|stream| world.seen(stream).messages()),
        [vec![tools.clone(), updated], vec![tools]]
    );
}

#[test]
fn shutdown_closes_listeners_ends_subscriptions_and_lets_calls_finish() {
    let mut world = World::new();
    let session = world.open();
    let listener = world.start(Request::get().session(&session));
    let subscription = world.start(Request::stateless(&rpc::request(
        7,
        "subscriptions/listen",
        json!({ "notifications": {} }),
    )));
    let [(finishing_wire, finishing), (late_wire, _)] =
        [1, 2].map(|id| world.begin_in(&session, id));
    let (http_sse, http_sse_session) = world.open_http_sse(Request::get());
    let (_, on_http_sse) = world.begin_in(&http_sse_session, 3);
    world.server.shut_down(world.now);
    assert!(world.seen(listener).complete && world.wire(listener).closed);
    assert_eq!(
        world.seen(subscription).last()["result"]["_meta"]["io.modelcontextprotocol/subscriptionId"],
        7
    );
    world
        .post(&session, &rpc::echo(4, "new"))
        .assert_refused(503, "shutting down");
    for (wire, call) in [(finishing_wire, &finishing), (http_sse, &on_http_sse)] {
        world.finish(call);
        assert_eq!(
            (text_of(&world.seen(wire).last()), world.wire(wire).closed),
            ("done", true)
        );
    }
    assert!(!world.server.endpoint().is_drained());
    world.server.endpoint().close(world.now);
    assert_eq!(
        world.seen(late_wire).last()["error"]["message"],
        "the server shut down during the call"
    );
    assert_eq!(
        (world.cancellations(), world.endings()),
        (vec![CancelReason::Shutdown], vec![EndReason::Released; 2])
    );
}

#[test]
fn the_host_hears_of_openings_and_notifications() {
    let mut world = World::new();
    let session = world.open();
    let [Event::SessionOpened(info), Event::Notification(message)] = &world.events[..] else {
        panic!("{:?}", world.events)
    };
    assert_eq!(
        (
            info.id(),
            info.client_info().unwrap().get("name").unwrap().text()
        ),
        (id_of(&session), "\"test\"")
    );
    assert_eq!(
        (message.method(), message.session_id()),
        ("notifications/initialized", Some(info.id()))
    );
}

#[test]
fn a_call_with_no_session_gets_logs_from_info_up() {
    let mut world = World::new();
    let (wire, call) = world.begin(Request::post(&slow(1)));
    world.log((&call).into(), LogLevel::Debug, 1).unwrap();
    world.log((&call).into(), LogLevel::Info, 2).unwrap();
    world.finish(&call);
    assert_eq!(world.seen(wire).numbers(), [2]);
}

#[test]
fn a_handshake_that_the_host_refuses_names_no_session() {
    let mut world = World::with(|config| config.host_answers_everything = true);
    let refused = world.fetch(Request::post(&rpc::initialize(rpc::LATEST)));
    assert_eq!(
        (
            refused.header("mcp-session-id"),
            &refused.json()["error"]["code"]
        ),
        (None, &json!(-32601))
    );
    assert_eq!(world.stats().usage.sessions, 0);
}

/// Decoding the huge ID once for each call would take minutes.
#[test]
fn a_call_is_cancelled_by_any_id_that_the_limit_allows_however_it_is_escaped() {
    let mut world = World::with(|config| config.limits.id_bytes = 20_000);
    let session = world.open();
    let call = rpc::call("x".repeat(10_000), "slow", json!({}));
    world.begin(Request::post(&call).session(&session));
    let escaped = rpc::cancel(call["id"].clone())
        .to_string()
        .replace('x', r"\u0078");
    world.fetch(Request::post_bytes(escaped).session(&session));
    assert_eq!(world.cancellations(), [CancelReason::Client]);
}
