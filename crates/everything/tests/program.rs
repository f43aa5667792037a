//! The demo server as a process: its contract, its logs, signals, and running out of file descriptors.

#![cfg(unix)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, Site, eventually};

const RUNTIMES: [&str; 3] = ["tokio", "smol", "std"];

struct Program {
    child: Child,
    site: Site,
    log: Arc<Mutex<String>>,
}

impl Program {
    /// `setup` is a shell command that runs first.
    fn start(setup: &str, flags: &str) -> Self {
        let script = format!("{setup}; exec \"$0\" --listen 127.0.0.1:0 {flags}");
        let mut command = Command::new("sh");
        command
            .args(["-c", &script, env!("CARGO_BIN_EXE_everything-server")])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let first_line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let address = first_line
            .strip_prefix("listening on http://")
            .and_then(|rest| rest.strip_suffix("/mcp"))
            .unwrap();
        let (log, stderr) = (
            Arc::new(Mutex::new(String::new())),
            BufReader::new(child.stderr.take().unwrap()),
        );
        let kept = log.clone();
        std::thread::spawn(move || {
            stderr
                .lines()
                .map_while(Result::ok)
                .for_each(|line| kept.lock().unwrap().extend([&line, "\n"]))
        });
        Self {
            child,
            site: Site(address.parse().unwrap()),
            log,
        }
    }

    #[track_caller]
    fn await_log(&self, text: &str) {
        eventually(|| self.log.lock().unwrap().contains(text));
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_signal_drains_it() {
    for (runtime, signal) in RUNTIMES.into_iter().zip(["TERM", "INT", "TERM"]) {
        let mut program = Program::start(":", &format!("--runtime {runtime} --threads 1"));
        let mut wire = program.site.start(Request::stateless(&rpc::call(
            1,
            "count",
            json!({ "n": 20, "interval_ms": 10 }),
        )));
        wire.until(|seen| !seen.numbers().is_empty());
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{signal} {}", program.child.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(text_of(&wire.whole().last()), "counted 20");
        assert!(program.child.wait().unwrap().success());
    }
}

#[test]
fn it_survives_running_out_of_file_descriptors() {
    for runtime in RUNTIMES {
        let program = Program::start("ulimit -n 40", &format!("--runtime {runtime}"));
        let hogs: Vec<_> = (0..60).map(|_| program.site.connect()).collect();
        program.await_log("cannot accept connections");
        drop(hogs);
        assert_eq!(program.site.fetch(Request::post(&rpc::ping(1))).status, 200);
    }
}

#[test]
fn its_logs_explain_decisions_and_hold_no_credentials() {
    let program = Program::start(":", "--auth-demo --log trace");
    let fetch = |request: Request| program.site.fetch(request.by("s3cret-token"));
    assert_eq!(
        program
            .site
            .fetch(Request::post(&rpc::ping(1)))
            .header("www-authenticate"),
        Some("Bearer")
    );
    let session = fetch(Request::post(&rpc::initialize(rpc::LATEST)))
        .header("mcp-session-id")
        .unwrap()
        .to_owned();
    let info = fetch(
        Request::post(&rpc::call(1, "request_info", json!({})))
            .to(&format!("/sse?sessionId={session}")),
    );
    assert_eq!(
        text_of(&info.last()).parse::<Value>().unwrap()["principal"],
        "s3cret-token"
    );
    fetch(Request::post(&rpc::ping(1)));
    fetch(Request::new("DELETE").session(&session));
    fetch(
        Request::get()
            .session(&session)
            .after(&format!("{session}.0.l1.1")),
    );
    [
        "by Query",
        "named no session",
        "reason=Deleted",
        "reason=UnknownSession",
    ]
    .into_iter()
    .for_each(|text| program.await_log(text));
    let log = program.log.lock().unwrap();
    assert!(
        log.contains(&session[..6]) && !log.contains(&session[..8]) && !log.contains("s3cret"),
        "{log}"
    );
}

#[test]
fn its_flags_turn_off_sessions_and_turn_on_fallbacks() {
    let program = Program::start(":", "--stateless --fallback cookie,sole");
    assert_eq!(
        program
            .site
            .fetch(Request::post(&rpc::initialize(rpc::LATEST)))
            .header("mcp-session-id"),
        None
    );
    let (mut stream, _) = program.site.open_http_sse();
    assert_eq!(
        program
            .site
            .fetch(Request::post(&rpc::echo(1, "joined")))
            .status,
        202
    );
    assert_eq!(
        text_of(&stream.until(|seen| seen.messages().len() == 2).last()),
        "joined"
    );
}

#[test]
fn a_flag_that_cannot_work_says_why() {
    for (flag, name, built) in [
        ("--host", "axum", cfg!(feature = "axum")),
        ("--handler", "rmcp", cfg!(feature = "rmcp")),
    ] {
        let refused = Command::new(env!("CARGO_BIN_EXE_everything-server"))
            .args([flag, name, "--runtime", "std"])
            .output()
            .unwrap();
        let fix = if built {
            "--runtime tokio".into()
        } else {
            format!("--features {name}")
        };
        assert!(
            !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains(&fix)
        );
    }
}

#[cfg(all(feature = "axum", feature = "rmcp"))]
#[test]
fn an_rmcp_handler_behind_axum_sees_its_request_and_principal() {
    let program = Program::start(":", "--host axum --handler rmcp --auth-demo");
    let reply = program
        .site
        .fetch(Request::stateless(&rpc::call(1, "request_info", json!({}))).by("alice"));
    let info: Value = text_of(&reply.last()).parse().unwrap();
    assert_eq!(
        [&info["principal"], &info["headers"]["authorization"]],
        ["alice", "Bearer alice"]
    );
}

#[test]
fn extra_tools_are_listed_and_can_be_called() {
    let listed = |program: &Program| {
        let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {} });
        let reply = program.site.start(Request::stateless(&list)).whole().last();
        reply["result"]["tools"].as_array().unwrap().len()
    };
    let (plain, long) = (
        Program::start(":", ""),
        Program::start(":", "--extra-tools 200"),
    );
    assert_eq!(listed(&long), listed(&plain) + 200);
    let call = rpc::call(2, "extra_200", json!({ "text": "hello" }));
    assert_eq!(
        text_of(&long.site.start(Request::stateless(&call)).whole().last()),
        "hello"
    );
}
