//! What a new session inherits from a lost one, and what it cannot.

use crate::wire::*;

fn succeed(wire: &mut Wire, request: Request) -> Sent {
    let call = wire.client.call(request, wire.now);
    let post = wire.next();
    wire.answer(&post, json!({}));
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));
    post
}

#[test]
fn the_first_tool_call_after_a_loss_of_state_fails_unrun_and_later_ones_go_on() {
    let mut wire = Wire::session(config(|_| ()));
    succeed(&mut wire, Request::tool("use_staging", ()));
    let (first, second) = (wire.call(), wire.call());
    wire.reply(&first.1, 404, "", "");
    wire.initialize("s2");
    wire.reply(&second.1, 404, "", "");
    for (call, _) in [first, second] {
        let error = wire.error(call);
        assert!(error == Error::SessionLost && !error.may_have_run());
    }
    wire.expect_silence();
    let post = succeed(&mut wire, Request::tool("use_staging", ()));
    assert_eq!(post.header("mcp-session-id"), Some("s2"));
}

#[test]
fn a_loss_that_another_request_discovers_still_stops_the_next_tool_call() {
    let mut wire = Wire::session(config(|_| ()));
    succeed(&mut wire, Request::tool("use_staging", ()));
    for session in ["s2", "s3"] {
        wire.wait(ms(10_000));
        wire.client.call(Request::new("tools/list", ()), wire.now);
        wire.refuse_next(404);
        wire.initialize(session);
        let list = wire.expect("tools/list");
        wire.answer(&list, json!({}));
    }
    let call = wire.start();
    assert_eq!(wire.error(call), Error::SessionLost);
    succeed(&mut wire, Request::tool("work", ()));
}

#[test]
fn a_call_is_sent_again_if_no_tool_has_run_or_the_setting_says_so() {
    for resends in [false, true] {
        let mut wire = Wire::session(config(|it| it.resend_in_new_session = resends));
        let earlier = if resends {
            Request::tool("work", ())
        } else {
            Request::new("tools/list", ())
        };
        succeed(&mut wire, earlier);
        wire.start();
        wire.refuse_next(404);
        wire.initialize("s2");
        wire.expect("tools/call");
    }
}

/// A session that has been given a level and two subscriptions, one of them withdrawn, and is then lost.
fn lost_with_settings() -> Wire {
    let mut wire = Wire::session(config(|_| ()));
    for (method, params) in [
        ("logging/setLevel", json!({"level": "debug"})),
        ("resources/subscribe", json!({"uri": "a:1"})),
        ("resources/subscribe", json!({"uri": "a:2"})),
        ("resources/unsubscribe", json!({"uri": "a:1"})),
    ] {
        succeed(&mut wire, Request::new(method, params));
    }
    wire.client.call(
        Request::new("resources/subscribe", json!({"uri": "a:refused"})),
        wire.now,
    );
    wire.refuse_next(403);
    wire.start();
    wire.refuse_next(404);
    wire
}

#[test]
fn the_level_and_subscriptions_of_plain_requests_are_in_force_before_the_next_call() {
    let mut wire = lost_with_settings();
    wire.initialize("s2");
    let (level, subscribe) = (
        wire.expect("logging/setLevel"),
        wire.expect("resources/subscribe"),
    );
    assert_eq!(level.body["params"], json!({"level": "debug"}));
    assert_eq!(subscribe.body["params"], json!({"uri": "a:2"}));
    for post in [level, subscribe] {
        assert!(wire.sent.is_empty());
        wire.answer(&post, json!({}));
    }
    wire.expect("tools/call");
}

#[test]
fn they_carry_over_to_a_server_that_comes_back_stateless() {
    let mut wire = lost_with_settings();
    let initialize = wire.expect("initialize");
    wire.reply(
        &initialize,
        400,
        "",
        initialize.error(-32022, json!({"supported": ["2026-07-28"]})),
    );
    let probe = wire.expect("server/discover");
    wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
    let listen = wire.expect("subscriptions/listen");
    assert_eq!(
        listen.body["params"]["notifications"]["resourceSubscriptions"],
        json!(["a:2"])
    );
    // The call does not wait for ever for the acknowledgement.
    let call = wire.expect("tools/call");
    assert_eq!(
        call.body["params"]["_meta"]["io.modelcontextprotocol/logLevel"],
        "debug"
    );
}
