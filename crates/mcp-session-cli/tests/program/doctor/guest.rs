//! What the doctor does to a server, and what its report gives away.

use std::sync::{Arc, Mutex};

use mcp_session_tokio::Server;

use super::{COUNT, behind, doctor, proxy};
use crate::support::{Remote, program, stderr, stdout};

#[test]
fn it_calls_only_the_named_tool_once_and_leaves_no_session() {
    for (tool, calls) in [(&[][..], 0), (&COUNT, 1)] {
        let server = Server::new(everything::config(), everything::router());
        let remote = Remote::start(server.clone());
        let bodies = Arc::new(Mutex::new(Vec::new()));
        let url = proxy::start({
            let bodies = bodies.clone();
            move |visit| {
                bodies.lock().unwrap().push(visit.body.clone());
                visit.pass_to(&remote);
            }
        });
        doctor(&url, &[tool, &["--quick"]].concat()).assert_problems(&[]);
        let bodies = bodies.lock().unwrap();
        let sent = bodies.iter().filter(|body| body.contains("tools/call"));
        assert_eq!(sent.count(), calls);
        assert!(bodies.len() < 50, "{} requests", bodies.len());
        assert_eq!(server.stats().sessions, 0);
    }
}

#[test]
fn it_gives_up_on_a_server_that_never_answers() {
    let report = doctor(&proxy::start(|visit| visit.hold()), &[]);
    report.assert_problems(&[("fault", "endpoint")]);
    assert_eq!(report.status, 2);
}

#[test]
fn no_report_or_trace_holds_a_token_a_key_or_a_whole_session_id() {
    let secrets = [
        "token-5f2b9c",
        "key-77aa01",
        "query-9d1e44",
        "cookie-3c8e12",
    ];
    let session_ids = Arc::new(Mutex::new(Vec::new()));
    let url = behind({
        let session_ids = session_ids.clone();
        move |visit, server| {
            if visit.is("DELETE") || visit.head.get("last-event-id").is_some() {
                // This error page quotes the whole request, and tries to clear the terminal.
                let page = format!("\x1b[2J{}{}", visit.head.text(), secrets[3]);
                return visit.answer("403 Forbidden", &page);
            }
            let mut answer = visit.forward(server);
            for name in ["mcp-session-id", "x-connection-id"] {
                let id = answer.head.get(name).map(str::to_owned);
                session_ids.lock().unwrap().extend(id);
            }
            answer
                .head
                .set("set-cookie", &format!("route={}", secrets[3]));
            visit.relay(answer);
        }
    });
    for form in [&["--json"][..], &["--trace"]] {
        let output = program(&["doctor", "--quick", &format!("{url}?k={}", secrets[2])])
            .args(["--header", "Authorization: Bearer ${TOKEN}"])
            .args(["--header", &format!("X-Api-Key: {}", secrets[1])])
            .args(COUNT)
            .args(form)
            .env("TOKEN", secrets[0])
            .output()
            .unwrap();
        let shown = stdout(&output) + &stderr(&output);
        assert!(shown.contains("x-api-key"), "{shown}");
        assert_eq!(shown.contains("received result for 1"), form == ["--trace"]);
        assert!(!shown.contains('\x1b') && !shown.contains("\\u001b"));
        let session_ids = session_ids.lock().unwrap();
        assert!(session_ids.len() >= 3);
        for secret in session_ids.iter().map(|id| &id[..10]).chain(secrets) {
            assert!(!shown.contains(secret), "{secret} is in {shown}");
        }
    }
}
