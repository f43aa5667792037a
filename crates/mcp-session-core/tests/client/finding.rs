//! Finding the server's dialect.

use crate::wire::*;

const SESSION: (Dialect, Version) = (Dialect::Streamable, Version::V2025_11_25);
const STATELESS: (Dialect, Version) = (Dialect::Stateless, Version::V2026_07_28);

fn offered_both(revision: Revision) -> Wire {
    let mut wire = Wire::new(config(|it| it.revision = revision));
    let probe = wire.expect("server/discover");
    wire.answer(
        &probe,
        json!({"supportedVersions": ["2099-01-01", "2026-07-28", "2025-11-25", "2025-06-18"]}),
    );
    wire
}

#[test]
fn every_way_that_an_older_server_meets_the_probe_leads_to_initialize() {
    let reactions: [fn(&mut Wire, &Sent); 11] = [
        |wire, probe| wire.reply(probe, 200, "", probe.error(-32601, Value::Null)),
        |wire, probe| wire.reply(probe, 200, "", probe.error(-32602, Value::Null)),
        |wire, probe| {
            wire.reply(
                probe,
                400,
                "",
                r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32000}}"#,
            )
        },
        |wire, probe| {
            wire.reply(
                probe,
                200,
                "",
                r#"{"jsonrpc":"2.0","error":{"code":-32000}}"#,
            )
        },
        |wire, probe| wire.reply(probe, 400, "", ""),
        |wire, probe| wire.reply(probe, 404, "", "<html>"),
        |wire, probe| wire.reply(probe, 405, "", ""),
        |wire, probe| wire.reply(probe, 500, "", ""),
        |wire, probe| wire.reply(probe, 200, "", r#"{"result":{}}"#),
        |wire, probe| wire.answer(probe, json!({})),
        |_, _| (),
    ];
    for react in reactions {
        let mut wire = Wire::new(config(|_| ()));
        let probe = wire.expect("server/discover");
        react(&mut wire, &probe);
        wire.initialize("s1");
        assert_eq!(wire.found(), SESSION);
        assert!(wire.now <= Time::EPOCH + ms(5000));
    }
}

#[test]
fn a_refused_initialize_leads_to_http_sse() {
    for status in [400, 404, 405] {
        let mut wire = Wire::new(config(|_| ()));
        wire.refuse_next(status);
        wire.refuse_next(status);
        wire.open_http_sse("", "messages?s=1");
        assert_eq!(wire.found(), (Dialect::HttpSse, Version::V2024_11_05));
    }
}

#[test]
fn when_nothing_works_the_error_lists_every_attempt_and_ends_waiting_calls() {
    let mut wire = Wire::new(config(|_| ()));
    let call = wire.start();
    for status in [400, 405, 404] {
        wire.refuse_next(status);
    }
    let expected = "found no MCP server there; server/discover: HTTP 400; initialize: HTTP 405; HTTP+SSE: HTTP 404";
    assert_eq!(wire.failure().to_string(), expected);
    assert!(!wire.error(call).may_have_run());
}

#[test]
fn an_unsupported_version_error_is_a_list_to_pick_from() {
    let refused = |supported: &str| {
        let mut wire = Wire::new(config(|_| ()));
        let probe = wire.next();
        wire.reply(
            &probe,
            400,
            "",
            probe.error(-32022, json!({"supported": [supported]})),
        );
        wire
    };
    let mut wire = refused("2025-06-18");
    wire.initialize("s1");
    assert_eq!(wire.found(), (Dialect::Streamable, Version::V2025_06_18));

    let mut wire = refused("2026-07-28");
    let probe = wire.expect("server/discover");
    wire.reply(
        &probe,
        400,
        "",
        probe.error(-32022, json!({"supported": ["2026-07-28"]})),
    );
    assert!(matches!(wire.failure(), Error::Handshake(attempts) if attempts.len() == 2));

    assert!(
        matches!(refused("2099-01-01").failure(), Error::Handshake(attempts) if attempts.len() == 1)
    );
}

#[test]
fn a_stateless_server_too_slow_for_the_probe_is_still_found() {
    let mut wire = Wire::new(config(|_| ()));
    wire.expect("server/discover");
    let initialize = wire.expect("initialize");
    wire.reply(
        &initialize,
        400,
        "",
        initialize.error(-32022, json!({"supported": ["2026-07-28"]})),
    );
    let probe = wire.expect("server/discover");
    wire.wait(ms(20_000));
    wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
    assert_eq!(wire.found(), STATELESS);
}

#[test]
fn a_refusal_of_access_is_reported_with_its_challenge_and_its_step() {
    let both = ["server/discover", "initialize"];
    for (status, steps) in [(401, &both[..]), (403, &both[..]), (429, &both[..1])] {
        let mut wire = Wire::new(config(|_| ()));
        for step in steps {
            let post = wire.expect(step);
            wire.reply(
                &post,
                status,
                "WWW-Authenticate: Bearer scope=\"a\"\r\n",
                "",
            );
        }
        let error = wire.failure();
        assert!(
            error.to_string().starts_with(steps[steps.len() - 1]),
            "{error}"
        );
        let Error::Http(refusal) = error else {
            panic!()
        };
        assert_eq!(
            (refusal.status, refusal.challenge.as_deref()),
            (status, Some("Bearer scope=\"a\""))
        );
        wire.expect_silence();
    }
}

#[test]
fn a_gateway_that_refuses_only_the_probe_is_passed() {
    for status in [401, 403] {
        let mut wire = Wire::new(config(|_| ()));
        wire.refuse_next(status);
        wire.initialize("s1");
        assert_eq!(wire.found(), SESSION);
    }
}

#[test]
fn a_token_that_the_probe_has_replaced_in_vain_is_not_replaced_again() {
    let mut wire = Wire::new(config(|it| it.asks_for_tokens = true));
    for _ in 0..2 {
        wire.client.set_token(Ok(Some(Token::new("t"))), wire.now);
        wire.refuse_next(401);
    }
    assert_eq!(wire.refuse_next(401).body["method"], "initialize");
    assert_eq!(wire.failure().status(), Some(401));
}

#[test]
fn a_refused_initialized_notification_is_logged_and_the_session_is_used() {
    for (status, renews) in [(400, false), (403, false), (500, false), (500, true)] {
        let mut wire = if renews {
            Wire::session(config(|_| ()))
        } else {
            Wire::new(config(|_| ()))
        };
        wire.start();
        wire.refuse_next(404);
        let initialize = wire.expect("initialize");
        let result = initialize.result(json!({"protocolVersion": "2025-11-25"}));
        wire.reply(&initialize, 200, "Mcp-Session-Id: s2\r\n", result);
        wire.refuse_next(status);
        assert_eq!(
            wire.expect("tools/call").header("mcp-session-id"),
            Some("s2")
        );
        let is_logged = |output: &Output| matches!(output, Output::Warning(it) if it.step == "notifications/initialized");
        assert!(wire.outputs.iter().any(is_logged));
    }
}

#[test]
fn a_session_that_is_gone_at_once_fails_the_opening_at_that_step() {
    let mut wire = Wire::new(config(|_| ()));
    wire.refuse_next(400);
    let initialize = wire.expect("initialize");
    let result = initialize.result(json!({"protocolVersion": "2025-11-25"}));
    wire.reply(&initialize, 200, "Mcp-Session-Id: s1\r\n", result);
    wire.refuse_next(404);
    assert_eq!(
        wire.failure().to_string(),
        "notifications/initialized: HTTP 404"
    );
}

#[test]
fn a_server_that_says_when_it_will_be_back_is_waited_for_at_every_step() {
    fn restart(wire: &mut Wire) {
        let refused = wire.next();
        wire.reply(&refused, 503, "Retry-After: 7\r\nConnection: close\r\n", "");
        wire.refuses = true;
        wire.wait(ms(7500));
        wire.refuses = false;
        let again = wire.next();
        assert_eq!((&again.line, &again.body), (&refused.line, &refused.body));
        wire.sent.push_front(again);
    }
    let mut wire = Wire::new(config(|_| ()));
    for _ in 0..2 {
        restart(&mut wire);
        wire.refuse_next(405);
    }
    restart(&mut wire);
    wire.open_http_sse("", "messages?s=1");
    assert_eq!(wire.found().0, Dialect::HttpSse);
}

#[test]
fn a_server_that_stays_unavailable_is_reported_as_that() {
    for headers in ["Retry-After: 2\r\n", "Retry-After: 3600\r\n", ""] {
        let mut wire = Wire::new(config(|_| ()));
        while wire.outputs.is_empty() {
            let post = wire.next();
            wire.reply(&post, 503, headers, "");
        }
        let error = wire.failure();
        assert!(
            error.status() == Some(503) && !error.may_have_run(),
            "{error}"
        );
        assert!(wire.now <= Time::EPOCH + ms(40_000));
    }
}

#[test]
fn an_error_that_only_a_stateless_server_has_is_not_fallen_back_from() {
    for code in [-32020, -32021] {
        let mut wire = Wire::new(config(|_| ()));
        let probe = wire.next();
        wire.reply(&probe, 400, "", probe.error(code, Value::Null));
        assert!(matches!(wire.failure(), Error::Handshake(attempts) if attempts.len() == 1));
    }
}

#[test]
fn a_preferred_version_is_offered_first_and_the_probe_follows_its_refusal() {
    let prefer = config(|it| {
        it.revision = Revision::Prefer(Version::V2025_06_18);
        it.initialize_extras.insert("extra".into(), json!(1));
    });
    let mut wire = Wire::new(prefer.clone());
    let initialize = wire.expect("initialize");
    let params = &initialize.body["params"];
    assert_eq!(
        (&params["protocolVersion"], &params["extra"]),
        (&json!("2025-06-18"), &json!(1))
    );
    wire.answer(&initialize, json!({"protocolVersion": "2025-03-26"}));
    wire.accept("notifications/initialized");
    assert_eq!(wire.found().1, Version::V2025_03_26);

    let mut wire = Wire::new(prefer);
    wire.refuse_next(400);
    let probe = wire.expect("server/discover");
    wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
    assert_eq!(wire.found(), STATELESS);
}

#[test]
fn a_server_that_is_down_fails_the_first_connection_at_once() {
    let mut wire = Wire::new(config(|_| ()));
    wire.refuses = true;
    assert_eq!(
        wire.failure(),
        Error::Unreachable("refused (at server/discover)".into())
    );
}

#[test]
fn by_default_a_session_is_taken_where_one_is_issued() {
    let mut wire = offered_both(Revision::PreferSession);
    wire.initialize("s1");
    assert_eq!(wire.found(), SESSION);

    let mut wire = offered_both(Revision::PreferSession);
    let initialize = wire.expect("initialize");
    wire.answer(&initialize, json!({"protocolVersion": "2025-11-25"}));
    assert_eq!(wire.found(), STATELESS);
}

#[test]
fn a_setting_prefers_the_newest_revision_or_pins_one() {
    assert_eq!(offered_both(Revision::Newest).found(), STATELESS);
    assert_eq!(
        offered_both(Revision::Exactly(Version::V2026_07_28)).found(),
        STATELESS
    );

    let mut wire = Wire::new(config(|it| {
        it.revision = Revision::Exactly(Version::V2026_07_28)
    }));
    wire.refuse_next(400);
    assert!(matches!(wire.failure(), Error::Handshake(_)));

    let mut wire = Wire::new(config(|it| {
        it.revision = Revision::Exactly(Version::V2025_06_18)
    }));
    let initialize = wire.expect("initialize");
    wire.answer(&initialize, json!({"protocolVersion": "2025-03-26"}));
    assert!(wire.failure().to_string().contains("it chose '2025-03-26'"));
}

#[test]
fn the_log_level_is_set_before_any_call_goes_out() {
    let mut wire = Wire::new(config(|it| {
        it.log_level = Some(mcp_session_core::LogLevel::Error)
    }));
    wire.start();
    wire.refuse_next(400);
    let initialize = wire.next();
    wire.answer(
        &initialize,
        json!({"protocolVersion": "2025-06-18", "capabilities": {"logging": {}}}),
    );
    wire.accept("notifications/initialized");
    let level = wire.expect("logging/setLevel");
    assert_eq!(
        (&level.body["params"]["level"], wire.sent.len()),
        (&json!("error"), 0)
    );
    wire.answer(&level, json!({}));
    assert_eq!(
        wire.expect("tools/call").header("mcp-protocol-version"),
        Some("2025-06-18")
    );
    assert_eq!(wire.found().0, Dialect::Sessionless);
}

#[test]
fn unusable_urls_and_headers_are_refused_by_name() {
    let fault = |url, config| {
        Client::new(url, config, [0; 32], Time::EPOCH)
            .unwrap_err()
            .to_string()
    };
    for url in [
        "mcp.test/mcp",
        "ftp://mcp.test",
        "http://mcp.test:99999/",
        "http://a b/",
        "",
    ] {
        assert!(fault(url, Config::default()).contains("URL"), "{url}");
    }
    for (name, value) in [
        ("X-A", "1\r\nX-B: 2"),
        ("Content-Length", "1"),
        ("X A", "1"),
    ] {
        assert!(
            fault(
                URL,
                config(|it| it.headers.push((name.into(), value.into())))
            )
            .contains(name)
        );
    }
    let client = Client::new("https://[::1]/mcp", Config::default(), [0; 32], Time::EPOCH).unwrap();
    assert_eq!(
        client.origin(),
        &Origin {
            tls: true,
            host: "::1".into(),
            port: 443
        }
    );
}
