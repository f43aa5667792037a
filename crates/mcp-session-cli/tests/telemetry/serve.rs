//! What `serve` shows of its work.

use std::fs::read_to_string;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::json;
use tempfile::NamedTempFile;
use testkit::{Request, Site, eventually, rpc};

use crate::observe;
use crate::support::{Remote, program};

/// It is killed when dropped.
pub(crate) struct Serve {
    pub(crate) url: String,
    site: Site,
    process: Child,
    log: NamedTempFile,
}

impl Serve {
    pub(crate) fn start(arguments: &[&str]) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut process = program(&["serve", "--listen", "127.0.0.1:0"])
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let url = lines.next().unwrap().unwrap().replace("listening on ", "");
        Self {
            site: Site(url.split('/').nth(2).unwrap().parse().unwrap()),
            url,
            process,
            log,
        }
    }

    fn log(&self) -> String {
        read_to_string(&self.log).unwrap()
    }
}

impl Drop for Serve {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn its_trace_shows_both_sides_and_no_credential() {
    let (remote, _) = observe(Remote::demo);
    let header = "Authorization: Bearer secret-upstream";
    let serve = Serve::start(&["--trace", "--header", header, &remote.url]);
    let session = serve.site.open();
    let call = Request::post(&rpc::echo("mine", "secret-payload")).session(&session);
    serve
        .site
        .fetch(call.header("authorization", "Bearer secret-token"));
    eventually(|| serve.log().contains(r#"sent result for "mine""#));

    let log = serve.log();
    for (side, text) in [
        ("server", "received POST /mcp; "),
        ("server", ": initialize '2025-11-25'"),
        ("server", r#"received request "mine": tools/call 'echo'"#),
        ("client", "authorization: Bearer …"),
        ("client", ": tools/call 'echo'"),
        ("client", "received result for "),
    ] {
        let is_it = |line: &str| line.contains(&format!("{side} #")) && line.contains(text);
        assert!(log.lines().any(is_it), "{side} {text} is not in {log}");
    }
    assert!(
        !log.contains("secret-") && !log.contains(&session[..8]),
        "{log}"
    );
}

#[test]
fn it_serves_metrics_only_when_asked() {
    let (remote, _) = observe(Remote::demo);
    let metrics = || Request::get().to("/metrics");
    assert_eq!(
        Serve::start(&[&remote.url]).site.fetch(metrics()).status,
        404
    );

    let serve = Serve::start(&["--metrics-path", "/metrics", &remote.url]);
    let failing = rpc::call(1, "test_error_handling", json!({}));
    serve.site.post(&serve.site.open(), &failing);
    let page = serve.site.fetch(metrics()).body;
    let counted = r#"_count{mcp_method_name="tools/call",outcome="tool_error"} 1"#;
    assert!(page.contains(counted), "{page}");
}

#[cfg(unix)]
#[test]
fn its_health_check_fails_while_a_call_drains() {
    let (remote, _) = observe(Remote::demo);
    let serve = Serve::start(&[&remote.url]);
    let health = || serve.site.fetch(Request::get().to("/health")).status;
    let endless = rpc::call(1, "count", json!({"n": 100_000, "interval_ms": 50}));
    let mut running = serve.site.start(Request::stateless(&endless));
    running.until(|response| !response.numbers().is_empty());
    assert_eq!(health(), 200);

    let mut terminate = std::process::Command::new("kill");
    assert!(
        terminate
            .arg(serve.process.id().to_string())
            .status()
            .unwrap()
            .success()
    );
    eventually(|| serve.log().contains("shutting down"));
    assert_eq!(health(), 503);
}
