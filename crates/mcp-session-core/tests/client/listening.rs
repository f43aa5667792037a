//! A listen stream that the server will not open.

use crate::wire::*;

const WATCHING: fn() -> Subscription = || Subscription {
    tools: true,
    ..Subscription::default()
};

/// A session whose server announces changes to its tools, and its listen GET.
fn announcing(config: Config) -> (Wire, Sent) {
    let mut wire = Wire::new(config);
    wire.client
        .set_token(Ok(Some(Token::new("first"))), wire.now);
    wire.refuse_next(400);
    let initialize = wire.next();
    let result =
        json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {"listChanged": true}}});
    wire.reply(
        &initialize,
        200,
        "Mcp-Session-Id: s1\r\n",
        initialize.result(result),
    );
    wire.accept("notifications/initialized");
    let get = wire.next();
    (wire, get)
}

fn agreed(subscription: Subscription) -> Option<Result<Value, Error>> {
    Some(Ok(json!({"notifications": subscription})))
}

#[test]
fn the_application_is_told_once_and_subscribe_promises_nothing() {
    let html = "<!DOCTYPE html><html><title>Sign in</title>";
    for (status, body, is_final) in [
        (204, "", true),
        (405, "", true),
        (400, "", false),
        (401, "", false),
        (403, html, false),
        (404, "", false),
        (200, html, false),
        (200, "{}", false),
        (200, "", false),
    ] {
        let (mut wire, get) = announcing(Config::default());
        let call = wire.client.subscribe(WATCHING(), wire.now);
        assert_eq!(wire.outcome(call), None);
        wire.sent.push_back(get);
        let mut tries = 0;
        while wire.now < Time::EPOCH + ms(3_600_000) {
            if let Some(get) = wire.sent.pop_front() {
                wire.reply(&get, status, "Content-Type: text/html\r\n", body);
                tries += 1;
            }
            wire.wait(ms(1000));
        }
        assert_eq!(wire.outcome(call), agreed(Subscription::default()));
        let [Event::ListenFailed(error)] = wire.events()[..] else {
            panic!("{status}: {:?}", wire.events())
        };
        assert_eq!(
            error.to_string().contains("HTML page"),
            body == html,
            "{error}"
        );
        assert!(
            (tries == 1) == is_final && tries < 30,
            "{status}: {tries} tries"
        );
    }
}

#[test]
fn a_stream_that_stays_down_is_reported_and_so_is_its_return() {
    let (mut wire, get) = announcing(Config::default());
    wire.reply(&get, 503, "", "");
    assert!(wire.events().is_empty());
    for _ in 0..10 {
        wire.refuse_next(503);
    }
    let get = wire.next();
    wire.stream(&get, "");
    assert!(matches!(
        wire.events()[..],
        [Event::ListenFailed(_), Event::ListenResumed]
    ));
    let call = wire.client.subscribe(WATCHING(), wire.now);
    assert_eq!(wire.outcome(call), agreed(WATCHING()));
}

#[test]
fn a_stream_whose_head_is_held_back_is_taken_to_be_open() {
    let (mut wire, _) = announcing(Config::default());
    let call = wire.client.subscribe(WATCHING(), wire.now);
    wire.wait(ms(5000));
    assert_eq!(wire.outcome(call), agreed(WATCHING()));
}

#[test]
fn a_token_that_failed_is_asked_for_again_at_each_try() {
    let mut config = Config::default();
    config.asks_for_tokens = true;
    let (mut wire, get) = announcing(config);
    wire.reply(&get, 401, "", "");
    wire.client
        .set_token(Ok(Some(Token::new("bad too"))), wire.now);
    wire.refuse_next(401);
    for outcome in [
        Err(TokenError::new("the issuer is down")),
        Ok(Some(Token::new("good"))),
    ] {
        wire.refuse_next(401);
        assert!(matches!(wire.outputs.last(), Some(Output::TokenNeeded(_))));
        wire.client.set_token(outcome, wire.now);
    }
    assert_eq!(wire.next().header("authorization"), Some("Bearer good"));
}

/// A client with a call waiting, and its `notifications/initialized`.
fn confirming() -> (Wire, Sent) {
    let mut wire = Wire::new(Config::default());
    wire.start();
    wire.refuse_next(400);
    let initialize = wire.expect("initialize");
    let result = initialize.result(json!({"protocolVersion": "2025-11-25"}));
    wire.reply(&initialize, 200, "Mcp-Session-Id: s1\r\n", result);
    let initialized = wire.expect("notifications/initialized");
    (wire, initialized)
}

#[test]
fn the_stream_gets_the_handshakes_connection_ahead_of_any_call() {
    let (mut wire, initialized) = confirming();
    wire.raw(
        &initialized,
        "HTTP/1.1 202 \r\nTransfer-Encoding: chunked\r\n\r\n",
    );
    wire.chunk(&initialized, "");
    let get = wire.next();
    assert_eq!((get.line.as_str(), get.on), ("GET /a/mcp", initialized.on));
    wire.expect("tools/call");
}

#[test]
fn calls_wait_while_the_stream_needs_a_new_connection() {
    let (mut wire, initialized) = confirming();
    wire.refuses = true;
    wire.reply(&initialized, 202, "Connection: close\r\n", "");
    assert!(wire.connects.len() == 2 && wire.outputs.is_empty());
    wire.refuses = false;
    assert_eq!(wire.next().line, "GET /a/mcp");
    wire.expect("tools/call");
}
