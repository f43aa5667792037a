//! Faults on the way to the server, and in the openings.

use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Report, behind, command, doctor, proxy, quickly_behind};

/// A label of more than 63 bytes fails in the resolver itself, so no query leaves the machine.
fn unresolvable_host() -> String {
    format!("{}.invalid", "a".repeat(70))
}

#[test]
fn a_name_with_no_address() {
    let mut command = command(&format!("http://{}/mcp", unresolvable_host()), &[]);
    command.env("no_proxy", "*").env("NO_PROXY", "*");
    let report = Report::of(command);
    report.assert_problems(&[("fault", "name")]);
    assert_eq!(report.status, 2);
}

#[test]
fn a_closed_port_passes_no_later_check() {
    // The port stays taken, by a connection that does not listen.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let report = doctor(&format!("http://{}/mcp", holder.local_addr().unwrap()), &[]);
    report.assert_problems(&[("fault", "connection")]);
    assert_eq!(report.status, 2);
    for check in [
        "affinity",
        "session-header",
        "redirect",
        "buffering",
        "resume",
    ] {
        assert_eq!(report.level(check), "skipped");
    }
}

#[test]
fn a_forward_proxy_that_wants_credentials() {
    let proxy = proxy::start(|visit| visit.answer("407 Proxy Authentication Required", ""));
    let proxy = proxy.trim_end_matches("/mcp");
    let mut command = command(&format!("https://{}/mcp", unresolvable_host()), &[]);
    command.env("https_proxy", proxy).env("HTTPS_PROXY", proxy);
    command.env_remove("no_proxy").env_remove("NO_PROXY");
    let report = Report::of(command);
    report.assert_problems(&[("fault", "proxy")]);
    assert_eq!(
        report.finding("proxy")["message"],
        "The proxy wants credentials."
    );
}

#[test]
fn a_port_that_does_not_speak_tls() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/mcp", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client
            .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            .unwrap();
    });
    doctor(&url, &[]).assert_only("fault", "tls", "use http://");
}

#[test]
fn a_redirect_to_another_port_is_not_followed() {
    let was_followed = Arc::new(AtomicBool::new(false));
    let elsewhere = proxy::start({
        let was_followed = was_followed.clone();
        move |_| was_followed.store(true, Ordering::SeqCst)
    });
    let url = proxy::start(move |visit| {
        visit.answer(&format!("307 Moved\r\nlocation: {elsewhere}/"), "");
    });
    doctor(&url, &[]).assert_only("fault", "redirect", "X-Forwarded-Proto");
    assert!(!was_followed.load(Ordering::SeqCst));
}

#[test]
fn a_redirect_that_adds_a_slash() {
    for (status, level) in [(307, "warning"), (301, "fault")] {
        let report = quickly_behind(move |visit, server| match visit.target() {
            "/mcp" => visit.answer(&format!("{status} Moved\r\nlocation: /mcp/"), ""),
            _ => visit.pass_to(server),
        });
        report.assert_only(level, "trailing-slash", "/mcp/, or serve");
    }
}

#[test]
fn a_path_that_needs_its_slash() {
    let report = quickly_behind(|visit, server| match visit.target() {
        "/mcp" => visit.answer("404 Not Found", ""),
        _ => visit.pass_to(server),
    });
    report.assert_only("fault", "trailing-slash", "/mcp/, or serve both");
}

#[test]
fn no_server_behind_the_proxy() {
    let url = proxy::start(|visit| visit.answer("502 Bad Gateway", ""));
    doctor(&url, &[]).assert_only("fault", "endpoint", "the server behind it");
}

#[test]
fn a_web_page_in_place_of_a_server() {
    let url = proxy::start(|visit| visit.answer("200 OK\r\ncontent-type: text/html", "<p>"));
    doctor(&url, &[]).assert_only("fault", "endpoint", "a web page");
}

#[test]
fn a_host_that_the_server_does_not_expect() {
    let report = quickly_behind(|mut visit, server| {
        visit.head.set("host", "mcp.example");
        visit.pass_to(server);
    });
    report.assert_only("fault", "endpoint", "allowed hosts");
}

#[test]
fn each_client_that_alone_is_turned_away() {
    for (check, mark) in [
        ("client-http-sse", "2024-11-05"),
        ("client-sdk", r#""protocolVersion":"2025-11-25""#),
        ("client-cursor", r#""protocolVersion":"2025-06-18""#),
    ] {
        let report = quickly_behind(move |visit, server| {
            if visit.body.contains(mark) {
                visit.answer("500 Internal Server Error", "");
            } else {
                visit.pass_to(server);
            }
        });
        report.assert_only("warning", check, "would not get in");
    }
}

#[test]
fn a_proxy_that_strips_the_headers_of_2026_07_28() {
    let report = quickly_behind(|mut visit, server| {
        visit.head.remove("mcp-method");
        visit.pass_to(server);
    });
    report.assert_only("warning", "client-2026-07-28", "starts with `Mcp-`");
}

#[test]
fn cursor_falls_back_where_only_http_sse_is_served() {
    let report = quickly_behind(|visit, server| {
        if visit.is("POST") && !visit.target().contains('?') {
            visit.answer("405 Method Not Allowed", "");
        } else {
            visit.pass_to(server);
        }
    });
    report.assert_problems(&[("warning", "client-sdk"), ("warning", "client-2026-07-28")]);
    for check in ["client-cursor", "affinity", "buffering"] {
        assert_eq!(report.level(check), "ok");
    }
}

#[test]
fn a_proxy_that_replaces_accept() {
    let report = quickly_behind(|mut visit, server| {
        visit.head.set("accept", "text/html");
        visit.pass_to(server);
    });
    report.assert_only("fault", "accept", "replaces or drops");
}

#[test]
fn a_server_that_compares_accept_as_text() {
    let report = quickly_behind(|visit, server| match visit.head.get("accept") {
        None | Some("application/json, text/event-stream" | "text/event-stream") => {
            visit.pass_to(server);
        }
        Some(_) => visit.answer("406 Not Acceptable", ""),
    });
    report.assert_only("warning", "accept", "compares it as text");
}

#[test]
fn any_origin_is_served() {
    let url = behind(|mut visit, server| {
        visit.head.remove("origin");
        visit.pass_to(server);
    });
    doctor(&url, &["--quick"]).assert_only("warning", "origin", "DNS rebinding");
}
