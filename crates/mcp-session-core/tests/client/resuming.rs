//! Broken streams.

use crate::wire::*;

/// A call whose stream has delivered step 1 as event `e1`.
fn streaming(wire: &mut Wire) -> (CallId, Sent) {
    let (call, post) = wire.call();
    wire.stream(&post, "");
    wire.event(&post, "e1", post.progress(1));
    (call, post)
}

#[test]
fn a_cut_stream_resumes_from_its_last_whole_event_at_any_version() {
    for version in [
        Version::V2024_11_05,
        Version::V2025_03_26,
        Version::V2025_11_25,
    ] {
        let mut wire = Wire::new(config(|it| it.revision = Revision::Exactly(version)));
        wire.initialize("s1");
        let (call, post) = streaming(&mut wire);
        wire.chunk(&post, format!("id: e2\ndata: {}\n", post.progress(2)));
        wire.cut(&post);
        // The cursor outlives connections that deliver nothing.
        for _ in 0..3 {
            let get = wire.next();
            assert_eq!(
                (get.header("last-event-id"), get.header("mcp-session-id")),
                (Some("e1"), Some("s1"))
            );
            wire.stream(&get, "");
            wire.chunk(&get, "");
        }
        let get = wire.next();
        wire.stream(&get, "");
        wire.event(&get, "e2", post.progress(2));
        wire.event(&get, "e3", post.result(json!({"done": true})));
        assert_eq!(
            (wire.outcome(call), wire.steps()),
            (Some(Ok(json!({"done": true}))), vec![1.0, 2.0])
        );
        wire.expect_silence();
    }
}

#[test]
fn each_stream_has_its_own_cursor() {
    let mut wire = Wire::session(config(|_| ()));
    let (_, first) = streaming(&mut wire);
    let (_, second) = wire.call();
    wire.stream(&second, "");
    wire.chunk(&second, "id: other\n\n");
    for (post, cursor) in [(first, "e1"), (second, "other")] {
        wire.cut(&post);
        assert_eq!(wire.next().header("last-event-id"), Some(cursor));
    }
}

#[test]
fn retry_is_honoured_until_the_next_one() {
    let mut wire = Wire::session(config(|_| ()));
    let (_, mut stream) = streaming(&mut wire);
    for (field, delay) in [
        ("retry: 700\n\n", 700),
        (":\n", 700),
        (":\n", 700),
        ("retry: 250\n\n", 250),
        ("retry: 0\n", 100),
    ] {
        wire.chunk(&stream, field);
        wire.chunk(&stream, "");
        let ended = wire.now;
        stream = wire.next();
        assert_eq!(stream.at - ended, ms(delay));
        wire.stream(&stream, "");
    }
}

#[test]
fn back_off_doubles_through_503s_and_empty_200s_and_resets_on_progress_or_uptime() {
    let mut wire = Wire::session(config(|it| it.call_timeout = ms(600_000)));
    let (_, post) = streaming(&mut wire);
    wire.cut(&post);
    let mut delays = Vec::new();
    for attempt in 0..9 {
        let before = wire.now;
        let get = wire.next();
        let ceiling = ms((100 << attempt).min(10_000));
        assert!(
            (ceiling / 2..=ceiling).contains(&(get.at - before)),
            "{attempt}: {:?}",
            get.at - before
        );
        delays.push(get.at - before);
        match attempt % 2 {
            0 => wire.reply(&get, 503, "", ""),
            _ => wire.reply(&get, 200, "Content-Type: text/event-stream\r\n", ""),
        }
    }
    assert_ne!(delays[7], delays[8], "no jitter");
    let recoveries: [fn(&mut Wire, &Sent, &Sent); 2] = [
        |wire, get, post| wire.event(get, "e2", post.progress(2)),
        |wire, _, _| wire.wait(ms(11_000)),
    ];
    for recover in recoveries {
        let get = wire.next();
        wire.stream(&get, "");
        recover(&mut wire, &get, &post);
        wire.cut(&get);
        let before = wire.now;
        assert!(wire.refuse_next(503).at - before <= ms(100));
        (0..3).for_each(|_| drop(wire.refuse_next(503)));
    }
}

#[test]
fn an_outage_delays_streams_and_unsent_calls_and_loses_neither() {
    let mut wire = Wire::session(config(|_| ()));
    let (_, post) = streaming(&mut wire);
    wire.refuses = true;
    wire.cut(&post);
    wire.start();
    wire.wait(ms(2000));
    assert!(wire.connects.len() < 16);
    wire.refuses = false;
    let mut lines = [wire.next().line, wire.next().line];
    lines.sort();
    assert_eq!(lines, ["GET /a/mcp", "POST /a/mcp"]);
}

#[test]
fn a_call_that_could_never_be_sent_says_so() {
    let mut wire = Wire::session(config(|_| ()));
    wire.wait(ms(5000));
    wire.refuses = true;
    let call = wire.start();
    wire.wait(ms(45_000));
    assert_eq!(wire.error(call), Error::Unreachable("refused".into()));
}

#[test]
fn a_call_with_nothing_to_resume_from_ends_at_once_and_is_not_repeated() {
    let breaks: [fn(&mut Wire, &Sent); 3] = [
        |wire, post| wire.cut(post),
        |wire, post| wire.reply(post, 202, "", ""),
        |wire, post| {
            wire.reply(
                post,
                200,
                "Content-Type: text/event-stream\r\n",
                format!("data: {}\n\n", post.progress(1)),
            )
        },
    ];
    for cut in breaks {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = wire.call();
        cut(&mut wire, &post);
        assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
        wire.expect_silence();
    }
    let mut wire = Wire::stateless(config(|_| ()));
    let (call, post) = streaming(&mut wire);
    wire.cut(&post);
    assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
    wire.expect_silence();
}

#[test]
fn a_refused_resume_ends_the_call_at_once() {
    for status in [204, 400, 405, 410] {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = streaming(&mut wire);
        wire.cut(&post);
        wire.refuse_next(status);
        assert!(
            matches!(wire.error(call), Error::OutcomeUnknown(cause) if cause.contains(&status.to_string()))
        );
        wire.expect_silence();
    }
}

#[test]
fn an_error_response_is_final_with_or_without_an_id() {
    for id in [None, Some(Value::Null)] {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = streaming(&mut wire);
        let mut error = post.error(-32603, Value::Null);
        id.into_iter().for_each(|id| error["id"] = id);
        wire.event(&post, "e2", error);
        wire.cut(&post);
        assert_eq!(wire.error(call), Error::Rpc(RpcError::new(-32603, "no")));
        wire.expect_silence();
    }
}

#[test]
fn a_replay_gap_is_reported() {
    for (value, missed) in [("7", Some(7)), ("unknown", None)] {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = streaming(&mut wire);
        wire.cut(&post);
        let get = wire.next();
        wire.stream(&get, &format!("Mcp-Replay-Missed: {value}\r\n"));
        assert!(
            matches!(wire.events()[..], [Event::Missed { call: Some(id), count }] if (*id, *count) == (call, missed))
        );
    }
}

#[test]
fn silence_is_noticed_but_not_while_comments_come_or_the_host_has_paused() {
    let mut wire = Wire::session(config(|it| it.call_timeout = ms(600_000)));
    let (_, post) = streaming(&mut wire);
    for _ in 0..3 {
        wire.expect_silence();
        wire.chunk(&post, ": keep-alive\n\n");
    }
    wire.client.set_paused(post.on, true, wire.now);
    (0..3).for_each(|_| wire.expect_silence());
    wire.client.set_paused(post.on, false, wire.now);
    let heard = wire.now;
    let get = wire.next();
    assert_eq!(
        ((get.at - heard).as_secs(), get.header("last-event-id")),
        (45, Some("e1"))
    );
    assert!(!wire.open.contains(&post.on));
}

#[test]
fn silence_with_no_cursor_is_left_to_the_calls_time_out() {
    let mut wire = Wire::stateless(config(|it| it.call_timeout = ms(600_000)));
    let (call, post) = wire.call();
    wire.wait(ms(500_000));
    wire.answer(&post, json!({}));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}

#[test]
fn the_listen_stream_is_retried_for_ever_except_after_405_and_calls_never_notice() {
    let mut wire = Wire::session(Config::default());
    let unanswered = wire.next();
    assert_eq!(unanswered.line, "GET /a/mcp");
    let (call, post) = wire.call();
    wire.answer(&post, json!({}));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
    wire.refuse_next(500);
    for status in [408, 409, 429, 500, 503].repeat(10) {
        let before = wire.now;
        let get = wire.refuse_next(status);
        assert_eq!(
            (get.header("mcp-session-id"), get.at - before <= ms(10_000)),
            (Some("s1"), true)
        );
    }
    wire.refuse_next(405);
    wire.expect_silence();
}

#[test]
fn http_sse_resumes_and_a_repeated_endpoint_does_not_take_the_cursor_back() {
    let (mut wire, mut stream) = Wire::http_sse("id: e0\n");
    let (call, post) = wire.call();
    wire.reply(&post, 202, "", "");
    wire.event(&stream, "e1", post.progress(1));
    for _ in 0..2 {
        wire.cut(&stream);
        stream = wire.next();
        assert_eq!(
            (stream.line.as_str(), stream.header("last-event-id")),
            ("GET /a/mcp", Some("e1"))
        );
        wire.stream(&stream, "");
        wire.chunk(&stream, "id: e0\nevent: endpoint\ndata: messages?s=1\n\n");
    }
    wire.event(&stream, "e2", post.result(json!({})));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
}

#[test]
fn on_http_sse_a_cut_post_lives_on_only_if_the_stream_shows_that_it_arrived() {
    let (mut wire, stream) = Wire::http_sse("id: e0\n");
    let ((heard, first), (unheard, second)) = (wire.call(), wire.call());
    wire.cut(&first);
    wire.cut(&second);
    wire.event(&stream, "e1", first.progress(1));
    wire.wait(ms(2000));
    assert!(matches!(wire.error(unheard), Error::OutcomeUnknown(_)));
    wire.event(&stream, "e2", first.result(json!({})));
    assert_eq!(wire.outcome(heard), Some(Ok(json!({}))));
    wire.expect_silence();
}

#[test]
fn an_event_id_with_a_tab_is_a_cursor() {
    let mut wire = Wire::session(config(|_| ()));
    let (_, post) = wire.call();
    wire.stream(&post, "");
    wire.event(&post, "a\tb", post.progress(1));
    wire.cut(&post);
    assert_eq!(wire.next().header("last-event-id"), Some("a\tb"));
}
