//! The wire trace.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;
use testkit::{Request, eventually, rpc};

use crate::support::{Remote, program, stderr};
use crate::{log, observe};

/// Checks that the exchange whose trace has `marker` has lines with these texts, in this order.
#[track_caller]
fn assert_exchange(marker: &str, expected: &[&str]) {
    let lines = || {
        let log = log();
        let first = log.lines().find(|line| line.contains(marker))?;
        let number = first.split_once("server #")?.1.split(' ').next()?;
        let label = format!("server #{number} ");
        let texts = log.lines().filter_map(|line| line.split_once(&label));
        Some(Vec::from_iter(texts.map(|(_, text)| text.to_owned())))
    };
    eventually(|| lines().is_some_and(|lines| lines.len() >= expected.len()));
    let lines = lines().unwrap();
    for (line, expected) in lines.iter().zip(expected) {
        assert!(
            line.contains(expected),
            "{expected:?} is not next in {lines:#?}"
        );
    }
}

#[test]
fn a_call_is_traced_from_its_head_to_its_end() {
    let (_remote, site) = observe(Remote::demo);
    let session = site.open();
    let message = rpc::call(7, "count", json!({"n": 1, "interval_ms": 1}));
    site.fetch(
        Request::post(&message)
            .session(&session)
            .header("user-agent", "editor/1"),
    );
    assert_exchange(
        "user-agent: editor/1",
        &[
            "received POST /mcp; ",
            "received request 7: tools/call 'count' (",
            &format!("session: {}… by SessionHeader", &session[..6]),
            "sent 200; content-type: text/event-stream",
            "sent a cursor",
            "sent notifications/progress",
            "sent result for 7",
            "ended after",
        ],
    );
}

#[test]
fn refusals_preflights_and_large_messages_are_traced() {
    let (_remote, site) = observe(Remote::demo);
    site.fetch(Request::get().to("/wrong-path"));
    assert_exchange(
        "received GET /wrong-path",
        &["GET", "sent 404: refused for Path"],
    );

    let unknown = Request::post(&rpc::ping("lost")).session("00000000-0000-4000-8000-000000000000");
    site.fetch(unknown);
    let refused = "sent 404: refused for UnknownSession";
    assert_exchange(r#"request "lost""#, &["POST", "ping", "session: ", refused]);

    let preflight = Request::new("OPTIONS")
        .header("origin", "http://localhost:1234")
        .header("access-control-request-method", "POST");
    site.fetch(preflight);
    assert_exchange(
        "received OPTIONS",
        &["origin: http://localhost:1234", "sent 204"],
    );

    site.fetch(Request::stateless(&rpc::echo(
        "large",
        &"x".repeat(400_000),
    )));
    let sent = "sent a message of 400";
    assert_exchange(
        r#"request "large""#,
        &["POST", "echo", "sent 200", sent, "ended"],
    );
}

#[test]
fn no_log_holds_a_token_a_payload_or_a_whole_session_id() {
    let (_remote, site) = observe(Remote::demo);
    let session = site.open();
    let with_secrets = |request: Request| {
        request
            .header("authorization", "Bearer secret-token")
            .header("x-api-key", "secret-key")
            .header("cookie", "login=secret-cookie")
    };
    let echo = Request::post(&rpc::echo("guarded", "secret-payload"));
    site.fetch(with_secrets(
        echo.to("/mcp?key=secret-query").session(&session),
    ));
    site.fetch(with_secrets(
        Request::get().to("/secret-in-the-path-0123456789/mcp"),
    ));
    let counted = site.post(&session, &rpc::call(2, "count", json!({"n": 2})));
    let resume = Request::get()
        .session(&session)
        .after(&counted.cursor().unwrap());
    site.fetch(resume);

    let (mut stream, endpoint) = site.open_http_sse();
    site.fetch(Request::post(&rpc::echo("old", "secret-payload")).to(&endpoint));
    stream.until(|response| response.messages().iter().any(|it| it["id"] == "old"));
    eventually(|| log().contains(r#"sent result for "old""#));

    let log = log();
    assert!(log.contains("authorization: Bearer …; x-api-key: …; cookie: login=…"));
    assert!(log.contains("sent the endpoint /mcp?sessionId=…"));
    let old_session = endpoint.split_once('=').unwrap().1;
    for secret in ["secret-", &session[..8], &old_session[..8]] {
        let leak = log.lines().find(|line| line.contains(secret));
        assert_eq!(leak, None);
    }
}

#[test]
fn the_program_traces_its_client_and_shows_payloads_only_when_asked() {
    let (remote, _) = observe(Remote::demo);
    for flag in ["--trace", "--trace-payloads"] {
        let url = format!("{}?key=secret-query", remote.url);
        let output = program(&["call", "echo", r#"{"text":"private"}"#, &url, flag])
            .args(["--header", "Authorization: Bearer secret-token"])
            .output()
            .unwrap();
        let trace = stderr(&output);
        for expected in [
            "/mcp?key=…; ",
            "authorization: Bearer …",
            ": tools/call 'echo' (",
            "client #1 on 1v1 received 200; ",
            "client #1 received result for ",
            " sent DELETE ",
        ] {
            assert!(trace.contains(expected), "{expected} is not in {trace}");
        }
        assert!(!trace.contains("secret-"), "{trace}");
        assert_eq!(trace.contains("private"), flag == "--trace-payloads");
        for named in trace.split("mcp-session-id: ").skip(1) {
            assert_eq!(named.find('…'), Some(6), "{named}");
        }
    }
}

#[test]
fn a_pipe_is_traced_in_both_directions() {
    let (remote, _) = observe(Remote::demo);
    let mut connect = program(&["connect", "--trace", &remote.url])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let input = format!("{}\nsecret-noise\n", rpc::initialize("2025-06-18"));
    connect
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let trace = stderr(&connect.wait_with_output().unwrap());
    for expected in [
        "server #1 is a pipe",
        ": initialize '2025-06-18'",
        "server #1 received something unreadable",
        "server #1 sent error -32700",
        "server #1 sent result for ",
    ] {
        assert!(trace.contains(expected), "{expected} is not in {trace}");
    }
    assert!(!trace.contains("secret-"), "{trace}");
}
