//! `doctor`, against the demo server with one fault at a time put in front of it.

mod guest;
mod oauth;
mod proxy;
mod route;
mod sessions;
mod streams;

use std::process::Command;

use serde_json::Value;

use self::proxy::Visit;
use crate::support::{Remote, program, stderr, stdout};

/// A tool that reports progress for about a second.
const COUNT: [&str; 4] = [
    "--tool",
    "count",
    "--arguments",
    r#"{"n":20,"interval_ms":50}"#,
];

struct Report {
    status: i32,
    findings: Vec<Value>,
}

impl Report {
    fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        let report: Value = serde_json::from_str(&stdout(&output))
            .unwrap_or_else(|error| panic!("{error}: {}", stderr(&output)));
        Self {
            status: output.status.code().unwrap(),
            findings: report["findings"].as_array().unwrap().clone(),
        }
    }

    fn finding(&self, check: &str) -> &Value {
        let mut found = self.findings.iter().filter(|it| it["check"] == check);
        let finding = found.next().unwrap();
        assert!(found.next().is_none(), "{check} appears twice");
        finding
    }

    fn level(&self, check: &str) -> &str {
        self.finding(check)["level"].as_str().unwrap()
    }

    /// Checks that these are the only warnings and faults, and that each has a fix and its proof.
    #[track_caller]
    fn assert_problems(&self, expected: &[(&str, &str)]) {
        let is_problem = |it: &&Value| it["level"] == "fault" || it["level"] == "warning";
        let problems: Vec<_> = self.findings.iter().filter(is_problem).collect();
        let found: Vec<_> = problems
            .iter()
            .map(|it| (it["level"].as_str().unwrap(), it["check"].as_str().unwrap()))
            .collect();
        assert_eq!(found, expected, "{problems:#?}");
        for problem in problems {
            assert_ne!(problem["fix"], "");
            assert!(problem["evidence"][0]["reply"].is_string(), "{problem}");
        }
    }

    #[track_caller]
    fn assert_only(&self, level: &str, check: &str, words: &str) {
        self.assert_problems(&[(level, check)]);
        let finding = self.finding(check).to_string();
        assert!(finding.contains(words), "{finding}");
        assert_eq!(self.status, i32::from(level == "fault"));
    }
}

fn command(url: &str, flags: &[&str]) -> Command {
    let mut command = program(&["doctor", "--json", url]);
    command.args(flags);
    command
}

fn doctor(url: &str, flags: &[&str]) -> Report {
    Report::of(command(url, flags))
}

/// The URL of the demo server behind a proxy.
fn behind(handle: impl Fn(Visit, &Remote) + Send + Sync + 'static) -> String {
    let server = Remote::demo();
    proxy::start(move |visit| handle(visit, &server))
}

fn quickly_behind(handle: impl Fn(Visit, &Remote) + Send + Sync + 'static) -> Report {
    doctor(&behind(handle), &["--quick"])
}

#[test]
fn our_own_server_passes_every_check_that_applies() {
    let server = Remote::demo();
    let report = doctor(&server.url, &COUNT);
    report.assert_problems(&[]);
    let skipped = report.findings.iter().filter(|it| it["level"] == "skipped");
    let skipped: Vec<_> = skipped.map(|it| &it["check"]).collect();
    assert_eq!(skipped, ["proxy", "tls", "oauth", "idle"]);
    assert_eq!(report.status, 0);
}

#[test]
fn a_sound_proxy_changes_nothing() {
    let url = behind(|visit, server| visit.pass_to(server));
    let report = doctor(&url, &[&COUNT[..], &["--quick"]].concat());
    report.assert_problems(&[]);
    assert_eq!(report.level("resume"), "ok");
}

#[test]
fn unusable_arguments_end_with_status_2() {
    for arguments in [
        &["doctor", "localhost:8808"][..],
        &["doctor", "http://127.0.0.1:1", "--header", "nonsense"],
        &[
            "doctor",
            "http://127.0.0.1:1",
            "--tool",
            "t",
            "--arguments",
            "[]",
        ],
    ] {
        let output = program(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr(&output).starts_with("error: "));
    }
}
