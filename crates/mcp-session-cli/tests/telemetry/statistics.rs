//! Counts and durations, as JSON and for Prometheus.

use std::time::Duration;

use mcp_session_tokio::{CallOutcome, Server, Stats};
use serde_json::json;
use testkit::{Request, eventually, rpc};

use crate::observe;
use crate::support::Remote;

fn after_some_calls() -> Stats {
    let server = Server::new(everything::config(), everything::router());
    let (_remote, site) = observe(|| Remote::start(server.clone()));
    let session = site.open();
    for message in [
        rpc::echo(1, "a"),
        rpc::call(2, "count", json!({"n": 2, "interval_ms": 30})),
        rpc::call(3, "test_error_handling", json!({})),
        rpc::call(4, "missing", json!({})),
    ] {
        site.post(&session, &message);
    }
    for number in 0..20 {
        let made_up = rpc::request(5, &format!("made/up{number}"), json!({}));
        site.fetch(Request::post(&made_up).session(&session));
    }
    let endless = rpc::call(6, "count", json!({"n": 100_000, "interval_ms": 10}));
    let running = site.start(Request::stateless(&endless));
    eventually(|| server.stats().calls == 1);
    drop(running);
    eventually(|| server.stats().calls == 0);
    site.fetch(Request::get().to("/elsewhere"));
    server.stats()
}

#[test]
fn each_call_is_counted_once_by_method_and_outcome() {
    let stats = after_some_calls();
    let calls = stats.ended_calls.iter();
    let counts: Vec<_> = calls.map(|it| (it.method, it.outcome, it.count)).collect();
    assert_eq!(
        counts,
        [
            ("_OTHER", CallOutcome::Error, 20),
            ("initialize", CallOutcome::Ok, 1),
            ("tools/call", CallOutcome::Ok, 2),
            ("tools/call", CallOutcome::ToolError, 1),
            ("tools/call", CallOutcome::Error, 1),
            ("tools/call", CallOutcome::Cancelled, 1),
        ]
    );
    let served = &stats.ended_calls[2];
    assert!(served.duration >= Duration::from_millis(30));
    assert!(served.buckets[2..].iter().sum::<u64>() >= 1, "{served:?}");

    let json = serde_json::to_value(&stats).unwrap();
    assert_eq!(json["refusals"], json!({"path": 1}));
    assert_eq!(json["ended_calls"][3]["outcome"], "tool_error");
    assert_eq!(
        json["ended_calls"][2]["seconds"],
        served.duration.as_secs_f64()
    );
}

#[test]
fn prometheus_gets_each_family_once_and_buckets_that_add_up() {
    let stats = after_some_calls();
    let page = stats.prometheus();
    let labels = r#"mcp_method_name="tools/call",outcome="ok""#;
    for line in [
        "mcp_server_sessions 1".to_owned(),
        r#"mcp_server_refusals_total{reason="path"} 1"#.to_owned(),
        format!(r#"mcp_server_operation_duration_seconds_bucket{{{labels},le="300"}} 2"#),
        format!(r#"mcp_server_operation_duration_seconds_bucket{{{labels},le="+Inf"}} 2"#),
        format!("mcp_server_operation_duration_seconds_count{{{labels}}} 2"),
    ] {
        assert!(page.lines().any(|it| it == line), "{line} is not in {page}");
    }
    assert_eq!(page.matches("# TYPE mcp_server_operation").count(), 1);
}

#[test]
fn a_server_says_when_it_is_draining() {
    let server = Server::new(everything::config(), everything::router());
    assert!(!server.is_draining());
    server.shut_down();
    assert!(server.is_draining());
}
