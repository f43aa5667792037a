//! Faults in how sessions are found and ended.

use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_session_tokio::Server;

use super::{COUNT, doctor, proxy, quickly_behind};
use crate::support::Remote;

/// Two replicas that take turns, unless the client returns a cookie.
fn replicas(sets_cookie: bool) -> String {
    let replicas = [Remote::demo(), Remote::demo()];
    let turns = AtomicUsize::new(0);
    proxy::start(move |visit| {
        let chosen = match visit.head.get("cookie") {
            Some(cookie) => cookie.trim_start_matches("route=").parse().unwrap(),
            None => turns.fetch_add(1, Ordering::SeqCst) % 2,
        };
        let mut answer = visit.forward(&replicas[chosen]);
        if sets_cookie {
            answer
                .head
                .set("set-cookie", &format!("route={chosen}; Path=/"));
        }
        visit.relay(answer);
    })
}

#[test]
fn two_replicas_that_take_turns() {
    let report = doctor(&replicas(false), &[&COUNT[..], &["--quick"]].concat());
    report.assert_only("fault", "affinity", "several replicas");
    assert_eq!(report.level("session-header"), "ok");
    assert_eq!(report.level("resume"), "skipped");
}

#[test]
fn affinity_that_rests_on_a_cookie() {
    doctor(&replicas(true), &["--quick"]).assert_only("fault", "affinity", "balancer's cookie");
}

#[test]
fn a_new_process_for_each_request() {
    let url = proxy::start(|visit| visit.pass_to(&Remote::demo()));
    doctor(&url, &["--quick"]).assert_only("fault", "affinity", "a new process");
}

#[test]
fn a_session_header_that_is_stripped_from_requests() {
    let report = quickly_behind(|mut visit, server| {
        visit.head.remove("mcp-session-id");
        visit.pass_to(server);
    });
    report.assert_only("fault", "session-header", "made-up ID is served");
    assert_eq!(report.level("affinity"), "skipped");
}

fn strict_server() -> Remote {
    let mut config = everything::config();
    config.require_session = true;
    Remote::start(Server::new(config, everything::router()))
}

#[test]
fn a_stripped_header_that_the_server_requires() {
    let server = strict_server();
    let url = proxy::start(move |mut visit| {
        visit.head.remove("mcp-session-id");
        visit.pass_to(&server);
    });
    doctor(&url, &["--quick"]).assert_only("fault", "session-header", "from requests");
}

#[test]
fn a_session_header_that_is_stripped_from_responses() {
    let server = strict_server();
    let url = proxy::start(move |visit| {
        let mut answer = visit.forward(&server);
        answer.head.remove("mcp-session-id");
        visit.relay(answer);
    });
    doctor(&url, &["--quick"]).assert_only("fault", "session-header", "from responses");
}

#[test]
fn a_server_without_sessions_has_no_fault() {
    let mut config = everything::config();
    config.issue_sessions = false;
    let server = Remote::start(Server::new(config, everything::router()));
    let report = doctor(&server.url, &[&COUNT[..], &["--quick"]].concat());
    report.assert_problems(&[]);
    assert_eq!(report.level("session-header"), "skipped");
    assert_eq!(report.level("resume"), "skipped");
}

#[test]
fn an_unknown_session_that_gets_400() {
    let report = quickly_behind(|visit, server| {
        let mut answer = visit.forward(server);
        answer.head.line = answer.head.line.replace("404", "400");
        visit.relay(answer);
    });
    report.assert_only("warning", "unknown-session", "Answer 404");
}

#[test]
fn a_delete_that_is_ignored_or_blocked() {
    for (status, words) in [("200 OK", "still served"), ("403 Forbidden", "is refused")] {
        let report = quickly_behind(move |visit, server| {
            if visit.is("DELETE") {
                visit.answer(status, "");
            } else {
                visit.pass_to(server);
            }
        });
        report.assert_only("warning", "delete", words);
    }
}
