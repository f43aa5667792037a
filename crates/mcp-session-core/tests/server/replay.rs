//! Streams that break, and what a client gets when it comes back.

use mcp_session_core::server::{EndReason, Event, Reply, SendError};
use mcp_session_core::{Json, LogLevel, Version};
use serde_json::json;
use testkit::rpc::{self, LATEST, text_of};
use testkit::{Request, Response};

use crate::world::{TICK, World, id_of, seconds, slow};

fn up_to(last: u64) -> Vec<u64> {
    (1..=last).collect()
}

/// What a client has after a cut at each byte, from its first cursor on.
fn cuts(bytes: &[u8]) -> impl Iterator<Item = (Response, String)> {
    (0..=bytes.len())
        .filter_map(|len| Response::parse(&bytes[..len]))
        .filter_map(|seen| Some((seen.clone(), seen.cursor()?)))
}

#[test]
fn a_call_resumes_exactly_once_after_a_cut_at_any_byte() {
    for version in [LATEST, "2025-03-26"] {
        let mut world = World::new();
        let session = world.open_at(version);
        let (wire, call) = world.begin_in(&session, 1);
        world.progress(&call, 1..=4);
        world.finish(&call);
        let whole = world.seen(wire).messages();
        for (before, cursor) in cuts(&world.wire(wire).received.clone()) {
            let after = world.fetch(Request::get().session(&session).after(&cursor));
            if before.messages() == whole {
                assert_eq!((after.status, &*after.body), (204, ""));
            } else {
                assert_eq!(
                    (
                        [before.messages(), after.messages()].concat(),
                        after.complete
                    ),
                    (whole.clone(), true)
                );
            }
        }
        assert_eq!((whole.len(), world.gaps()), (5, vec![]));
    }
}

#[test]
fn listen_and_http_sse_streams_resume_exactly_once_after_a_cut_at_any_byte() {
    for http_sse in [false, true] {
        let mut world = World::new();
        let (wire, session, get) = if http_sse {
            let (wire, session) = world.open_http_sse(Request::get());
            (wire, session, Request::get())
        } else {
            let session = world.open();
            (
                world.start(Request::get().session(&session)),
                session.clone(),
                Request::get().session(&session),
            )
        };
        world.tell(&session, 1..=3);
        world.hang_up(wire);
        world.tell(&session, 4..=5);
        for (before, cursor) in cuts(&world.wire(wire).received.clone()) {
            assert_eq!(
                [
                    before.numbers(),
                    world.fetch(get.clone().after(&cursor)).numbers()
                ]
                .concat(),
                up_to(5)
            );
        }
        assert_eq!((world.stats().usage.sessions, world.gaps()), (1, vec![]));
    }
}

#[test]
fn a_resume_takes_over_from_a_connection_that_looks_alive_and_goes_on_live() {
    let mut world = World::new();
    let session = world.open();
    let (old, call) = world.begin_in(&session, 1);
    world.progress(&call, 1..=2);
    let cursor = world.seen(old).cursor().unwrap();
    world.progress(&call, 3..=4);
    let new = world.start(Request::get().session(&session).after(&cursor));
    world.progress(&call, [5]);
    world.finish(&call);
    assert_eq!(
        (world.seen(old).numbers(), world.seen(old).complete),
        (up_to(4), true)
    );
    assert_eq!(
        (
            world.seen(new).numbers(),
            text_of(&world.seen(new).last()),
            world.stats().resumes
        ),
        (vec![3, 4, 5], "done", 1)
    );
}

#[test]
fn resuming_a_cancelled_call_from_its_end_gets_204() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, [1]);
    world.post(&session, &rpc::cancel(1));
    let cursor = world.seen(wire).cursor().unwrap();
    assert_eq!(
        world
            .fetch(Request::get().session(&session).after(&cursor))
            .status,
        204
    );
}

#[test]
fn a_slow_or_large_response_is_resumable_and_a_quick_small_one_is_not_kept() {
    let mut world = World::new();
    let session = world.open();
    assert!(!world.post(&session, &rpc::echo(1, "small")).is_stream());
    assert_eq!(world.stats().streams, 0);
    let (wire, call) = world.begin_in(&session, 2);
    world.wait(seconds(1) / 20);
    let primed = world.cut(wire).cursor().unwrap();
    world.finish(&call);
    assert_eq!(
        text_of(
            &world
                .fetch(Request::get().session(&session).after(&primed))
                .last()
        ),
        "done"
    );
    let text = "é".repeat(400_000);
    let primed = world.post(&session, &rpc::echo(3, &text)).events()[0]
        .id
        .clone()
        .unwrap();
    assert_eq!(
        text_of(
            &world
                .fetch(Request::get().session(&session).after(&primed))
                .last()
        ),
        text
    );
}

#[test]
fn a_cut_inside_a_large_message_replays_all_of_it() {
    let mut world = World::new();
    let (wire, session) = world.open_http_sse(Request::get());
    let text = "x".repeat(1_000_000);
    world.stall(wire, true);
    world.post(&session, &rpc::echo(1, &text));
    world.hang_up(wire);
    let again = world.fetch(Request::get().to(&format!("/sse?sessionId={session}")));
    assert_eq!(
        again.messages().iter().map(text_of).collect::<Vec<_>>(),
        [text]
    );
}

#[test]
fn the_newest_listener_draws_and_the_oldest_closes_past_the_cap() {
    let mut world = World::new();
    let session = world.open();
    let listeners = [1, 2, 3, 4, 5].map(|n| {
        let wire = world.start(Request::get().session(&session));
        world.tell(&session, [n]);
        wire
    });
    world.hang_up(listeners[4]);
    world.tell(&session, [6]);
    assert_eq!(
        listeners.map(|wire| world.seen(wire).numbers()),
        [vec![1], vec![2], vec![3], vec![4, 6], vec![5]]
    );
    assert_eq!(
        listeners.map(|wire| world.seen(wire).complete),
        [true, false, false, false, false]
    );
}

#[test]
fn a_listener_without_a_cursor_gets_what_is_unsent_and_the_host_is_told() {
    let mut world = World::new();
    let session = world.open();
    world.tell(&session, 1..=2);
    assert_eq!(
        (
            world.fetch(Request::get().session(&session)).numbers(),
            world.gaps()
        ),
        (vec![1, 2], vec![])
    );
    world.tell(&session, 3..=4);
    assert_eq!(
        (
            world.fetch(Request::get().session(&session)).numbers(),
            world.gaps()
        ),
        (vec![3, 4], vec![None])
    );
}

#[test]
fn a_cursor_past_retention_gets_the_count_of_what_it_missed_and_then_the_rest() {
    let mut world = World::with(|config| config.limits.session_replay_bytes = 1000);
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, [1]);
    let cursor = world.seen(wire).cursor().unwrap();
    world
        .server
        .endpoint()
        .ask(world.now, (&call).into(), "ping", Json::EMPTY_OBJECT)
        .unwrap();
    world.progress(&call, 2..=50);
    let resumed = world.start(Request::get().session(&session).after(&cursor));
    world.finish(&call);
    let resumed = world.seen(resumed);
    let missed: u64 = resumed
        .header("mcp-replay-missed")
        .unwrap()
        .parse()
        .unwrap();
    let [notice, request, ..] = &resumed.messages()[..] else {
        panic!()
    };
    assert_eq!(
        (
            &notice["params"]["level"],
            &notice["params"]["data"]["missed"]
        ),
        (&json!("warning"), &json!(missed))
    );
    assert_eq!(
        (&request["method"], text_of(&resumed.last())),
        (&json!("ping"), "done")
    );
    assert_eq!(
        (resumed.numbers(), world.gaps()),
        ((missed + 2..=50).collect(), vec![Some(missed)])
    );
    assert!((30..49).contains(&missed));
}

#[test]
fn a_server_that_declares_no_logging_reports_a_gap_in_the_head_alone() {
    let mut world = World::with(|config| {
        (config.limits.session_replay_bytes, config.capabilities) = (0, Default::default())
    });
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, 1..=3);
    world.finish(&call);
    let primed = world.seen(wire).events()[0].id.clone().unwrap();
    let resumed = world.fetch(Request::get().session(&session).after(&primed));
    assert_eq!(
        (
            resumed.header("mcp-replay-missed"),
            resumed.messages().len()
        ),
        (Some("3"), 1)
    );
}

#[test]
fn a_cursor_that_is_not_this_sessions_replays_nothing() {
    let mut world = World::new();
    let [mine, theirs] = [(); 2].map(|()| world.open());
    let [[_, my_call], [their_listen, their_call]] = [&mine, &theirs].map(|session| {
        let (listener, (wire, call)) = (
            world.start(Request::get().session(session)),
            world.begin_in(session, 1),
        );
        world.tell(session, [1]);
        world.progress(&call, [1]);
        [listener, wire].map(|wire| world.cut(wire).events()[0].id.clone().unwrap())
    });
    for cursor in [their_call, format!("{}99", my_call.trim_end_matches('0'))] {
        world
            .fetch(Request::get().session(&mine).after(&cursor))
            .assert_refused(410, "no longer kept");
    }
    for (cursor, n) in [&*their_listen, "", "7", "not.a.c1.cursor", "é"]
        .into_iter()
        .zip(2..)
    {
        world.tell(&mine, [n]);
        assert_eq!(
            world
                .fetch(Request::get().session(&mine).after(cursor))
                .numbers(),
            [n],
            "{cursor}"
        );
    }
}

#[test]
fn an_older_client_gets_no_priming_event_and_no_early_close() {
    let mut world = World::with(|config| config.max_connection_age = Some(seconds(1)));
    let session = world.open_at("2025-06-18");
    let (listener, (wire, call)) = (
        world.start(Request::get().session(&session)),
        world.begin_in(&session, 1),
    );
    world
        .server
        .endpoint()
        .close_connection(world.now, call.id())
        .unwrap();
    world.wait(seconds(40));
    for seen in [world.seen(listener), world.seen(wire)] {
        assert_eq!((seen.events(), seen.complete), (vec![], false));
    }
}

#[test]
fn a_quiet_stream_gets_its_head_at_once_and_then_only_comments() {
    let mut world = World::new();
    let session = world.open_at("2025-06-18");
    let wire = world.start(Request::get().session(&session));
    let seen = world.seen(wire);
    assert_eq!(
        (
            seen.header("x-accel-buffering"),
            seen.header("cache-control")
        ),
        (Some("no"), Some("no-cache"))
    );
    world.wait(seconds(30) - TICK);
    assert_eq!(world.seen(wire).body, ": keep-alive\n".repeat(2));
    world.wait(TICK);
    assert_eq!(world.seen(wire).body, ": keep-alive\n".repeat(3));
}

#[test]
fn connections_close_early_by_age_or_at_the_handlers_word_and_the_client_polls() {
    let mut world = World::with(|config| config.max_connection_age = Some(seconds(5)));
    let session = world.open();
    let (mut wire, call) = world.begin_in(&session, 1);
    for step in 1..=3 {
        world.progress(&call, [step]);
        match step {
            2 => world
                .server
                .endpoint()
                .close_connection(world.now, call.id())
                .unwrap(),
            _ => world.wait(seconds(5)),
        }
        let seen = world.seen(wire);
        assert_eq!(
            (
                seen.numbers(),
                seen.complete,
                seen.events().pop().unwrap().retry
            ),
            (vec![step], true, Some("1000".into()))
        );
        wire = world.start(
            Request::get()
                .session(&session)
                .after(&seen.cursor().unwrap()),
        );
        // A client that forgets its cursor on an empty connection is given it again.
        let first = world.seen(wire).events().remove(0);
        assert_eq!((first.id, first.data), (seen.cursor(), Some(String::new())));
    }
    world.finish(&call);
    assert_eq!(text_of(&world.seen(wire).last()), "done");
}

#[test]
fn an_http_sse_session_waits_five_minutes_for_its_stream_and_takes_posts_meanwhile() {
    let mut world = World::new();
    let (wire, session) = world.open_http_sse(Request::get().to("/sse"));
    let before = world.cut(wire);
    assert_eq!(world.post(&session, &rpc::echo(1, "meanwhile")).status, 202);
    world.wait(seconds(300) - TICK);
    let resumed = world.fetch(Request::get().to("/sse").after(&before.cursor().unwrap()));
    assert_eq!(
        (
            resumed.endpoint(),
            resumed.messages().iter().map(text_of).collect()
        ),
        (before.endpoint(), vec!["meanwhile"])
    );
    world.post(&session, &rpc::echo(2, "by query"));
    let by_query = world.fetch(Request::get().to(&before.endpoint().unwrap()));
    assert_eq!(
        (
            by_query.messages().iter().map(text_of).collect(),
            world.gaps()
        ),
        (vec!["by query"], vec![None])
    );
    world.wait(seconds(300));
    assert_eq!(world.endings(), [EndReason::NotResumed]);
}

#[test]
fn an_http_sse_stream_keeps_calls_and_other_messages_in_order() {
    let mut world = World::new();
    let (wire, session) = world.open_http_sse(Request::get());
    let (_, call) = world.begin_in(&session, 1);
    world.stall(wire, true);
    for n in [1, 3, 5] {
        world.tell(&session, [n]);
        world.progress(&call, [n + 1]);
    }
    world.stall(wire, false);
    assert_eq!(world.seen(wire).numbers(), up_to(6));
}

#[test]
fn an_http_sse_client_that_reconnects_without_a_handshake_is_served() {
    let mut world = World::new();
    let wire = world.start(Request::get().header("MCP-Protocol-Version", LATEST));
    let endpoint = world.seen(wire).endpoint().unwrap();
    let (_, call) = world.begin(Request::post(&slow(1)).to(&endpoint));
    assert_eq!(
        (call.version(), call.client_capabilities().text()),
        (Version::V2025_11_25, "{}")
    );
    world.finish(&call);
    assert_eq!(
        (
            world.seen(wire).events().len(),
            text_of(&world.seen(wire).last())
        ),
        (2, "done")
    );
}

#[test]
fn a_stalled_reader_holds_up_only_its_own_sender() {
    let mut world = World::new();
    let session = world.open();
    let [(stalled_wire, stalled), (wire, other)] = [1, 2].map(|id| world.begin_in(&session, id));
    let listener = world.start(Request::get().session(&session));
    [stalled_wire, listener]
        .into_iter()
        .for_each(|wire| world.stall(wire, true));
    let blocked_at = (1..)
        .find(|&step| world.try_progress(&stalled, step, 1000) == Err(SendError::Blocked))
        .unwrap();
    let queue_blocked_at = (1..)
        .find(|n| {
            world
                .log(id_of(&session).into(), LogLevel::Info, n)
                .is_err()
        })
        .unwrap();
    world.progress(&other, [1]);
    world.reply(&other, Reply::text("unhindered"));
    assert_eq!(text_of(&world.seen(wire).last()), "unhindered");
    [stalled_wire, listener]
        .into_iter()
        .for_each(|wire| world.stall(wire, false));
    let writable = world.pick(|event| {
        if let Event::Writable(sender) = event {
            Some(*sender)
        } else {
            None
        }
    });
    assert_eq!(writable, [(&stalled).into(), id_of(&session).into()]);
    assert_eq!(
        (
            world.seen(stalled_wire).numbers(),
            world.seen(listener).numbers()
        ),
        (up_to(blocked_at - 1), up_to(queue_blocked_at - 1))
    );
}

#[test]
fn a_cursor_on_a_stream_that_has_expired_is_a_gap_for_both_ends() {
    let mut world = World::new();
    let session = world.open();
    let (listener, (wire, call)) = (
        world.start(Request::get().session(&session)),
        world.begin_in(&session, 1),
    );
    world.progress(&call, [1]);
    let [on_listen, on_call] = [listener, wire].map(|wire| world.seen(wire).cursor().unwrap());
    world.tell(&session, [1]);
    [listener, wire]
        .into_iter()
        .for_each(|wire| world.hang_up(wire));
    world.finish(&call);
    world.wait(seconds(300));
    world.tell(&session, [2]);

    let resumed = world.fetch(Request::get().session(&session).after(&on_listen));
    assert_eq!(
        (resumed.header("mcp-replay-missed"), world.gaps()),
        (Some("unknown"), vec![None])
    );
    let [notice, next] = &resumed.messages()[..] else {
        panic!("{resumed:?}")
    };
    assert_eq!(
        (
            &notice["params"]["level"],
            notice["params"]["data"].get("missed"),
            &next["params"]["data"]
        ),
        (&json!("warning"), Some(&json!(null)), &json!(2))
    );
    world
        .fetch(Request::get().session(&session).after(&on_call))
        .assert_refused(410, "no longer kept");
    assert_eq!(world.gaps(), [None, None]);
}
