//! Faults in streams.

use std::time::Duration;

use mcp_session_tokio::Server;

use super::proxy::{self, Answer, Visit};
use super::{COUNT, Report, behind, doctor, quickly_behind};
use crate::support::Remote;

fn count_behind(handle: impl Fn(Visit, &Remote) + Send + Sync + 'static) -> Report {
    doctor(&behind(handle), &[&COUNT[..], &["--quick"]].concat())
}

fn hold_everything(visit: &Visit, mut answer: Answer) {
    let body = answer.rest();
    visit.write(&(answer.head.text() + &body));
}

fn hold_the_body(visit: &Visit, mut answer: Answer) {
    visit.write(&answer.head.text());
    visit.write(&answer.rest());
}

#[test]
fn a_proxy_that_holds_whole_responses() {
    let report = quickly_behind(|visit, server| hold_everything(&visit, visit.forward(server)));
    report.assert_only("fault", "buffering", "once the session had ended");
}

#[test]
fn a_proxy_that_passes_the_head_and_holds_the_events() {
    let report = quickly_behind(|visit, server| hold_the_body(&visit, visit.forward(server)));
    report.assert_only("fault", "buffering", "no acknowledgment");
}

#[test]
fn held_events_on_the_listen_stream_alone() {
    let report = quickly_behind(|visit, server| {
        if visit.is("GET") {
            hold_the_body(&visit, visit.forward(server));
        } else {
            visit.pass_to(server);
        }
    });
    report.assert_only("fault", "buffering", "first bytes came once");
}

#[test]
fn held_events_on_a_call_alone() {
    let report = count_behind(|visit, server| {
        if visit.body.contains("tools/call") {
            hold_everything(&visit, visit.forward(server));
        } else {
            visit.pass_to(server);
        }
    });
    report.assert_only("fault", "buffering", "at once");
    assert_eq!(report.level("resume"), "ok");
}

#[test]
fn a_buffered_server_that_speaks_only_http_sse() {
    let report = quickly_behind(|visit, server| {
        if visit.is("GET") {
            hold_everything(&visit, visit.forward(server));
        } else {
            visit.answer("405 Method Not Allowed", "");
        }
    });
    report.assert_only("fault", "buffering", "`endpoint` event never comes");
}

#[test]
fn a_tool_that_is_slow_or_fast_is_no_fault() {
    let server = Remote::demo();
    for arguments in [r#"{"n":1,"interval_ms":1000}"#, r#"{"n":500}"#] {
        let flags = ["--quick", "--tool", "count", "--arguments", arguments];
        let report = doctor(&server.url, &flags);
        report.assert_problems(&[]);
        assert_eq!(report.level("resume"), "ok");
    }
}

fn is_listen(visit: &Visit) -> bool {
    visit.is("GET") && visit.head.get("mcp-session-id").is_some()
}

#[test]
fn a_listen_stream_that_gets_404() {
    let report = quickly_behind(|visit, server| {
        if is_listen(&visit) {
            visit.answer("404 Not Found", "");
        } else {
            visit.pass_to(server);
        }
    });
    report.assert_only("warning", "listen", "neither a stream nor 405");
}

#[test]
fn no_keep_alive() {
    let mut config = everything::config();
    config.limits.keep_alive = Duration::from_secs(3600);
    let server = Remote::start(Server::new(config, everything::router()));
    doctor(&server.url, &[]).assert_only("warning", "keep-alive", "no keep-alive in");
}

#[test]
fn a_quiet_stream_that_is_cut_or_survives() {
    let url = behind(|visit, server| {
        if is_listen(&visit) {
            visit.write(&visit.forward(server).head.text());
            std::thread::sleep(Duration::from_secs(1));
        } else {
            visit.pass_to(server);
        }
    });
    doctor(&url, &["--idle", "5"]).assert_only("warning", "idle", "was closed after");
    let server = Remote::demo();
    assert_eq!(doctor(&server.url, &["--idle", "5"]).level("idle"), "ok");
}

#[test]
fn a_subscription_that_the_server_ends_at_once_is_no_cut() {
    let url = behind(|visit, server| {
        if !visit.body.contains("subscriptions/listen") {
            return visit.pass_to(server);
        }
        let event = "data: {\"jsonrpc\":\"2.0\",\"id\":3,\"result\":{}}\n\n";
        visit.answer("200 OK\r\ncontent-type: text/event-stream", event);
    });
    doctor(&url, &["--idle", "1"]).assert_problems(&[]);
}

/// A proxy that lets `spoil` change the events of a resumed stream.
fn resumed(spoil: fn(&mut Vec<String>)) -> Report {
    count_behind(move |visit, server| {
        let mut answer = visit.forward(server);
        if visit.head.get("last-event-id").is_none() {
            return visit.relay(answer);
        }
        let mut events: Vec<_> = std::iter::from_fn(|| answer.event()).collect();
        spoil(&mut events);
        visit.write(&(answer.head.text() + &events.concat()));
    })
}

#[test]
fn a_resume_that_loses_repeats_or_reorders() {
    resumed(|events| drop(events.remove(2))).assert_only("fault", "resume", "loses events");
    resumed(|events| events.insert(2, events[2].clone())).assert_only("fault", "resume", "repeats");
    resumed(|events| events.swap(2, 3)).assert_only("fault", "resume", "reorders events");
}

#[test]
fn a_resume_that_is_refused_or_ignored() {
    let refused = count_behind(|visit, server| match visit.head.get("last-event-id") {
        Some(_) => visit.answer("400 Bad Request", ""),
        None => visit.pass_to(server),
    });
    refused.assert_only("fault", "resume", "loses events");
    let ignored = count_behind(|mut visit, server| {
        visit.head.remove("last-event-id");
        visit.pass_to(server);
    });
    ignored.assert_only("fault", "resume", "loses events");
}

#[test]
fn events_without_ids_are_not_resumed() {
    let server = Remote::demo();
    let url = proxy::start(move |visit| {
        let mut answer = visit.forward(&server);
        if !answer.is_stream() {
            return visit.relay(answer);
        }
        visit.write(&answer.head.text());
        while let Some(event) = answer.event() {
            visit.write(&event.replace("id: ", ": "));
        }
    });
    let report = doctor(&url, &[&COUNT[..], &["--quick"]].concat());
    report.assert_problems(&[]);
    assert_eq!(report.level("resume"), "skipped");
}
