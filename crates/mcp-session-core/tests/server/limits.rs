//! Each limit, at its edge and past it. Sizes and times are the defaults, unless they take long to reach.

use mcp_session_core::server::{Action, CancelReason, Change, EndReason, Limits, Reply, SendError};
use serde_json::json;
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::world::{TICK, World, id_of, seconds, slow};

const MIB: usize = 1 << 20;

fn limited(change: impl FnOnce(&mut Limits)) -> World {
    World::with(|config| change(&mut config.limits))
}

fn ping() -> Request {
    Request::post(&rpc::ping(1))
}

#[test]
fn the_defaults_that_other_tests_shrink() {
    let limits = Limits::default();
    assert_eq!(
        [
            limits.connections,
            limits.calls,
            limits.sessions,
            limits.threads
        ],
        [100_000, 100_000, 100_000, 10_000]
    );
    assert_eq!(
        [
            limits.buffered_bytes,
            limits.replay_bytes,
            limits.session_replay_bytes
        ],
        [1024 * MIB, 256 * MIB, 16 * MIB]
    );
    assert_eq!([limits.message_bytes, limits.queue_bytes], [32 * MIB, MIB]);
}

#[test]
fn head_size() {
    let padded = |len: usize| {
        ping().header(
            "X-Pad",
            &"x".repeat(len - ping().header("X-Pad", "").head().len()),
        )
    };
    assert_eq!(World::new().fetch(padded(65_536)).status, 200);
    World::new()
        .fetch(padded(65_537))
        .assert_refused(431, "head_bytes");
}

#[test]
fn head_time_is_not_extended_by_trickling() {
    let mut world = World::new();
    let (trickling, silent) = (world.connect(), world.connect());
    for _ in 0..3 {
        world.feed(trickling, b"G");
        world.wait(seconds(10) - TICK);
    }
    assert!(!world.wire(trickling).closed && !world.wire(silent).closed);
    world.wait(3 * TICK);
    world
        .seen(trickling)
        .assert_refused(408, "stopped arriving");
    assert!(
        world.wire(trickling).closed
            && world.wire(silent).closed
            && world.wire(silent).received.is_empty()
    );
}

#[test]
fn time_between_requests() {
    let mut world = World::new();
    let wire = world.start(ping());
    world.wait(seconds(120) - TICK);
    assert!(!world.wire(wire).closed);
    world.wait(TICK);
    assert!(world.wire(wire).closed);
}

#[test]
fn message_size_inward_is_refused_before_the_body_where_it_is_declared() {
    let mut world = limited(|limits| limits.message_bytes = 1000);
    let padded = |len: usize| Request::post_bytes(format!("{:len$}", rpc::ping(1).to_string()));
    assert_eq!(
        [padded(1000), padded(1000).chunked(64)].map(|request| world.fetch(request).status),
        [200; 2]
    );
    world
        .raw(padded(1001).head().as_bytes())
        .assert_refused(413, "message_bytes");
    world
        .raw(
            ping()
                .header("Content-Length", &"9".repeat(30))
                .head()
                .as_bytes(),
        )
        .assert_refused(413, "message_bytes");
    world
        .fetch(padded(1001).chunked(64))
        .assert_refused(413, "message_bytes");
}

#[test]
fn message_size_outward() {
    let mut world = limited(|limits| limits.message_bytes = 1000);
    let room = 1000 - world.fetch(Request::post(&rpc::echo(1, ""))).body.len();
    for len in [room, room + 1] {
        let (wire, call) = world.begin(Request::post(&slow(1)));
        assert_eq!(world.try_progress(&call, 1, 1000), Err(SendError::TooLarge));
        world.reply(&call, Reply::text("x".repeat(len)));
        assert_eq!(
            world.seen(wire).json()["error"]["code"] == -32603,
            len > room
        );
    }
}

#[test]
fn a_body_that_makes_no_progress() {
    let mut world = World::new();
    let wire = world.connect();
    world.feed(wire, ping().head().as_bytes());
    for _ in 0..3 {
        world.feed(wire, b" ");
        world.wait(seconds(30) - TICK);
    }
    assert!(!world.wire(wire).closed);
    world.wait(TICK);
    assert!(world.wire(wire).closed);
}

#[test]
fn a_write_that_makes_no_progress() {
    let mut world = World::new();
    let (wire, call) = world.begin(Request::stateless(&slow(1)));
    world.stall(wire, true);
    world.progress(&call, [1]);
    world.wait(seconds(300) - TICK);
    assert!(!world.wire(wire).closed);
    world.wait(TICK);
    assert_eq!(
        (world.wire(wire).closed, world.cancellations()),
        (true, vec![CancelReason::Disconnected])
    );
}

#[test]
fn the_time_that_the_host_takes_to_answer_is_not_held_against_a_write() {
    let mut world = limited(|limits| limits.hook_timeout = seconds(600));
    let wire = world.connect();
    world.stall(wire, true);
    world.server.handle_input(world.now, wire, &ping().bytes());
    assert!(matches!(
        world.server.poll(world.now),
        Some(Action::Authenticate(..))
    ));
    world.wait(seconds(300));
    world.server.answer(
        world.now,
        wire,
        mcp_session_core::server::Response::new(401),
    );
    world.run();
    world.stall(wire, false);
    assert_eq!(world.seen(wire).status, 401);
}

#[test]
fn buffered_bytes_count_what_arrived_and_not_what_was_declared() {
    let mut world = limited(|limits| limits.buffered_bytes = 10_000);
    let wire = world.connect();
    world.feed(
        wire,
        ping().header("Content-Length", "1000000").head().as_bytes(),
    );
    world.feed(wire, &[b' '; 9_000]);
    assert_eq!(world.fetch(ping()).status, 200);
    assert!(!world.wire(wire).closed);
    world.feed(wire, &[b' '; 1_000]);
    assert_eq!(world.seen(wire).header("retry-after"), Some("1"));
    world.seen(wire).assert_refused(503, "buffered_bytes");
    assert_eq!(world.fetch(ping()).status, 200);
}

#[test]
fn unwritten_output_fills_the_buffer_budget_but_a_resume_still_frees_it() {
    let mut world = limited(|limits| limits.buffered_bytes = 10_000);
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, [1]);
    let cursor = world.cut(wire).cursor().unwrap();
    world.reply(&call, Reply::text("x".repeat(10_000)));
    let refused = world.fetch(ping().session(&session));
    refused.assert_refused(503, "buffered_bytes");
    assert_eq!(
        text_of(
            &world
                .fetch(Request::get().session(&session).after(&cursor))
                .last()
        )
        .len(),
        10_000
    );
    assert_eq!(world.fetch(ping()).status, 200);
}

#[test]
fn connections() {
    let mut world = limited(|limits| limits.connections = 2);
    let first = world.connect();
    assert!(world.server.can_accept());
    world.connect();
    assert!(!world.server.can_accept());
    world.hang_up(first);
    assert!(world.server.can_accept());
}

#[test]
fn calls_and_subscriptions_in_all() {
    let mut world = limited(|limits| limits.calls = 2);
    world.start(Request::stateless(&rpc::request(
        1,
        "subscriptions/listen",
        json!({ "notifications": {} }),
    )));
    let (wire, call) = world.begin(Request::stateless(&slow(1)));
    // A cancelled call's handler may still be running.
    world.hang_up(wire);
    world.fetch(ping()).assert_refused(503, "limits.calls");
    world
        .server
        .respond(world.now, &call, Ok(Reply::empty()))
        .unwrap_err();
    assert_eq!(world.fetch(ping()).status, 200);
}

#[test]
fn json_nesting_ignores_brackets_in_strings() {
    let nested = |depth: usize| {
        let value = format!(
            r#"{}"[[\"[\\"{}"#,
            "[".repeat(depth - 2),
            "]".repeat(depth - 2)
        );
        Request::post_bytes(format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"ping","params":{{"a":{value},"b":{value}}}}}"#
        ))
    };
    assert_eq!(World::new().fetch(nested(128)).status, 200);
    World::new()
        .fetch(nested(129))
        .assert_refused(400, "128 deep");
    World::new()
        .fetch(nested(1_000_000))
        .assert_refused(400, "128 deep");
}

#[test]
fn batch_length() {
    let batch = |len| Request::post(&json!(vec![rpc::cancel(1); len]));
    assert_eq!(World::new().fetch(batch(1024)).status, 202);
    World::new()
        .fetch(batch(1025))
        .assert_refused(400, "at most 1024");
}

#[test]
fn a_full_table_evicts_the_longest_idle_and_spares_the_busy() {
    let mut world = limited(|limits| limits.sessions = 4);
    let [busy, used, idle] = [(); 3].map(|()| world.open());
    world.begin_in(&busy, 1);
    world.wait(seconds(1));
    world.post(&used, &rpc::ping(1));
    world.wait(seconds(1));
    let newest = world.open();
    assert_eq!(world.endings(), []);
    for evicted in [&idle, &used, &newest] {
        assert!(world.is_live(evicted));
        let newcomer = world.open();
        world.begin_in(&newcomer, 1);
        assert!(!world.is_live(evicted));
    }
    for request in [Request::post(&rpc::initialize(LATEST)), Request::get()] {
        world.fetch(request).assert_refused(503, "limits.sessions");
    }
    assert_eq!(
        (world.endings(), world.is_live(&busy)),
        (vec![EndReason::Evicted; 3], true)
    );
}

#[test]
fn session_state_is_bounded_for_one_and_for_all() {
    let mut world = limited(|limits| {
        (limits.session_state_bytes, limits.total_session_state_bytes) = (1000, 2000)
    });
    let described = |len: usize| {
        let params =
            json!({ "protocolVersion": LATEST, "capabilities": { "x": "x".repeat(len - 8) } });
        Request::post(&rpc::request(1, "initialize", params))
    };
    world
        .fetch(described(1001))
        .assert_refused(413, "session_state_bytes");
    let session = world
        .fetch(described(1000))
        .header("mcp-session-id")
        .unwrap()
        .to_owned();
    assert_eq!(
        world
            .post(
                &session,
                &rpc::request(1, "resources/subscribe", json!({ "uri": "a" }))
            )
            .json()["error"]["code"],
        -32602
    );
    assert_eq!(
        world
            .server
            .endpoint()
            .set_session_value(world.now, id_of(&session), b"x"),
        Err(SendError::TooLarge)
    );
    (0..10).for_each(|_| assert_eq!(world.fetch(described(1000)).status, 200));
    assert_eq!(world.stats().usage.sessions, 3);
}

#[test]
fn silence_after_initialize() {
    let mut world = World::new();
    let [heard, silent] = [(); 2].map(|()| world.half_open(LATEST));
    world.wait(seconds(60) - TICK);
    assert_eq!(
        (
            world.post(&heard, &rpc::ping(1)).status,
            world.is_live(&silent)
        ),
        (200, true)
    );
    world.wait(TICK);
    assert_eq!(world.endings(), [EndReason::HandshakeTimeout]);
    world.wait(seconds(3600));
    assert!(world.is_live(&heard));
}

#[test]
fn idle_sessions_wake_nothing_until_they_expire() {
    let mut world = World::new();
    let sessions = [(); 50].map(|()| world.open());
    assert_eq!(
        world.server.deadline(),
        Some(world.now + seconds(24 * 3600))
    );
    world.wait(seconds(24 * 3600) - TICK);
    assert_eq!(world.post(&sessions[7], &rpc::ping(1)).status, 200);
    world.wait(TICK);
    assert_eq!(
        (world.stats().usage.sessions, world.is_live(&sessions[7])),
        (1, true)
    );
}

#[test]
fn calls_in_flight_in_one_session() {
    let mut world = World::new();
    let [session, other] = [(); 2].map(|()| world.open());
    (0..256).for_each(|id| _ = world.begin_in(&session, id));
    world
        .post(&session, &slow(256))
        .assert_refused(429, "256 calls");
    assert_eq!(
        (
            world.post(&other, &rpc::ping(1)).status,
            world.post(&session, &rpc::cancel(0)).status
        ),
        (200, 202)
    );
    world.begin_in(&session, 256);
}

#[test]
fn the_window_blocks_notifications_but_not_the_response() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, [1]);
    let before = world.cut(wire);
    let line = before.last().to_string().len() + 1;
    assert_eq!(world.try_progress(&call, 2, 256 * 1024 - 1 - line), Ok(()));
    assert_eq!(
        [3, 4].map(|step| world.try_progress(&call, step, 0)),
        [Ok(()), Err(SendError::Blocked)]
    );
    world.finish(&call);
    let after = world.fetch(
        Request::get()
            .session(&session)
            .after(&before.cursor().unwrap()),
    );
    assert_eq!(
        (after.numbers(), text_of(&after.last())),
        (vec![2, 3], "done")
    );
}

#[test]
fn a_sender_that_stays_blocked_is_cancelled_and_the_client_is_told() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, [1]);
    let cursor = world.cut(wire).cursor().unwrap();
    assert_eq!(
        [2, 3].map(|step| world.try_progress(&call, step, MIB)),
        [Ok(()), Err(SendError::Blocked)]
    );
    world.wait(seconds(300) - TICK);
    assert_eq!(world.cancellations(), []);
    world.wait(TICK);
    assert_eq!(world.cancellations(), [CancelReason::Stalled]);
    assert_eq!(
        world
            .fetch(Request::get().session(&session).after(&cursor))
            .last()["error"]["code"],
        -32800
    );
}

#[test]
fn responses_cannot_pile_up_on_an_unread_http_sse_stream() {
    let mut world = limited(|limits| (limits.message_bytes, limits.stream_window) = (1000, 1000));
    let (wire, session) = world.open_http_sse(Request::get());
    let cursor = world.cut(wire).cursor().unwrap();
    let accepted = (0..)
        .take_while(|&id| {
            world
                .post(&session, &rpc::echo(id, &"x".repeat(500)))
                .status
                == 202
        })
        .count();
    world
        .post(&session, &rpc::ping(1))
        .assert_refused(429, "not being read");
    assert_eq!(
        (
            accepted,
            world.fetch(Request::get().after(&cursor)).messages().len()
        ),
        (6, 6)
    );
}

#[test]
fn a_session_keeps_its_newest_notifications_across_its_streams() {
    let mut world = limited(|limits| limits.session_replay_bytes = 10_000);
    let session = world.open();
    let [(old_wire, old), (new_wire, new)] = [1, 2].map(|id| world.begin_in(&session, id));
    world.progress(&old, [1]);
    let line = world.seen(old_wire).last().to_string().len() + 1;
    world.wait(seconds(2));
    world.try_progress(&new, 1, 10_000 - 2 * line).unwrap();
    let cursors = [old_wire, new_wire].map(|wire| world.seen(wire).events()[0].id.clone().unwrap());
    let replayed = |world: &mut World| {
        cursors.each_ref().map(|cursor| {
            world
                .fetch(Request::get().session(&session).after(cursor))
                .numbers()
        })
    };
    assert_eq!(replayed(&mut world), [vec![1], vec![1]]);
    world.progress(&new, [2]);
    replayed(&mut world);
    assert_eq!(replayed(&mut world), [vec![], vec![1, 2]]);
}

#[test]
fn past_the_whole_budget_notifications_go_before_responses_and_the_oldest_first() {
    let mut world = limited(|limits| limits.replay_bytes = 40_000);
    let session = world.open();
    let run_call = |world: &mut World, pad| {
        let (wire, call) = world.begin_in(&session, 1);
        world.try_progress(&call, 1, pad).unwrap();
        world.reply(&call, Reply::text("x".repeat(9_000)));
        world.wait(seconds(1));
        assert!(world.stats().usage.replay_bytes <= 40_000);
        Request::get()
            .session(&session)
            .after(&world.cut(wire).events()[0].id.clone().unwrap())
    };
    let kept = |world: &mut World, resume: &Request| {
        let resumed = world.fetch(resume.clone());
        (resumed.status, resumed.numbers().len())
    };
    let [first, second] = [9_000; 2].map(|pad| run_call(&mut world, pad));
    assert_eq!(
        [&first, &second].map(|resume| kept(&mut world, resume)),
        [(200, 1); 2]
    );
    let third = run_call(&mut world, 0);
    assert_eq!(
        [&first, &second].map(|resume| kept(&mut world, resume)),
        [(200, 0), (200, 1)]
    );
    let [_, last] = [0; 2].map(|pad| run_call(&mut world, pad));
    // The resumes above were the latest use of the first two.
    assert_eq!(
        [&first, &second, &third, &last].map(|resume| kept(&mut world, resume).0),
        [200, 200, 410, 200]
    );
}

#[test]
fn a_finished_stream_is_kept_for_five_minutes() {
    for (wait, status) in [(seconds(300) - TICK, 200), (seconds(300), 410)] {
        let mut world = World::new();
        let session = world.open();
        let (wire, call) = world.begin_in(&session, 1);
        world.progress(&call, [1]);
        let cursor = world.cut(wire).cursor().unwrap();
        world.wait(seconds(1000));
        world.finish(&call);
        world.wait(wait);
        assert_eq!(
            world
                .fetch(Request::get().session(&session).after(&cursor))
                .status,
            status
        );
        assert_eq!(world.stats().usage.replay_bytes > 0, status == 200);
    }
}

#[test]
fn a_queue_with_no_listener_drops_its_oldest_and_reports_the_gap() {
    for (sent, loses) in [(1_000, false), (1_200, true)] {
        // Each of these messages takes 89 bytes.
        let mut world = limited(|limits| limits.queue_bytes = 89_000);
        let session = world.open();
        world.tell(&session, (1_000..).take(sent));
        let seen = world.fetch(Request::get().session(&session));
        let missed: u64 = seen
            .header("mcp-replay-missed")
            .map_or(0, |count| count.parse().unwrap());
        assert_eq!(
            (missed > 0, seen.numbers()),
            (loses, (1_000 + missed..1_000 + sent as u64).collect())
        );
        assert_eq!(world.gaps(), Vec::from_iter(loses.then_some(Some(missed))));
    }
}

#[test]
fn a_broadcast_does_not_wait_for_a_stalled_listener_which_is_told_what_it_missed() {
    let mut world = limited(|limits| limits.queue_bytes = 1000);
    let [stalled, healthy] = [(); 2]
        .map(|()| world.open())
        .map(|session| world.start(Request::get().session(&session)));
    world.stall(stalled, true);
    (0..100).for_each(|_| world.announce(&Change::Tools));
    world.stall(stalled, false);
    let [Some(missed)] = world.gaps()[..] else {
        panic!("{:?}", world.gaps())
    };
    let (notices, changes): (Vec<_>, Vec<_>) = world
        .seen(stalled)
        .messages()
        .into_iter()
        .partition(|message| message["method"] == "notifications/message");
    assert_eq!(
        (
            changes.len() as u64 + missed,
            &notices[0]["params"]["data"]["missed"]
        ),
        (100, &json!(missed))
    );
    assert_eq!(world.seen(healthy).messages().len(), 100);
}

#[test]
fn a_body_for_another_path_may_be_no_larger_than_a_head() {
    let post = |len| Request::post_bytes(vec![b'x'; len]).to("/other");
    for frame in [|request| request, |request: Request| request.chunked(1000)] {
        assert_eq!(World::new().fetch(frame(post(64 << 10))).status, 299);
        World::new()
            .fetch(frame(post((64 << 10) + 1)))
            .assert_refused(413, "outside the MCP endpoint");
    }
}
