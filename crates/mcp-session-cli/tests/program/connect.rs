//! `connect`, as a host on stdio meets it.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};
use testkit::{Request, rpc};

use crate::bridge::Bridge;
use crate::support::{Remote, program};

struct Host {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Host {
    fn start(url: &str) -> Self {
        Self::with_flags(url, &[])
    }

    fn with_flags(url: &str, flags: &[&str]) -> Self {
        let mut command = program(&["connect", url, "--log", "error"]);
        let mut process = command
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, output }
    }

    fn send(&mut self, message: &Value) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    fn send_stateless(&mut self, message: &Value) {
        self.send(&serde_json::from_slice(&Request::stateless(message).body).unwrap());
    }

    fn receive(&mut self) -> Value {
        self.output.next().unwrap().unwrap().parse().unwrap()
    }

    /// Closes the input, and gives the rest of the output.
    fn finish(mut self) -> Vec<Value> {
        drop(self.process.stdin.take());
        let rest = self
            .output
            .map(|line| line.unwrap().parse().unwrap())
            .collect();
        assert!(self.process.wait().unwrap().success());
        rest
    }
}

#[test]
fn a_host_that_writes_everything_at_once_gets_everything_and_its_session_ends() {
    let remote = Remote::demo();
    let mut host = Host::start(&remote.url);
    host.send(&rpc::initialize(rpc::LATEST));
    host.send(&rpc::notification("notifications/initialized", json!({})));
    host.send(&rpc::call(1, "count", json!({"n": 3})));
    let messages = host.finish();
    assert_eq!(
        messages[0]["result"]["serverInfo"],
        everything::config().server_info
    );
    let progress: Vec<_> = messages[1..4]
        .iter()
        .map(|message| &message["params"]["progress"])
        .collect();
    assert_eq!(progress, [1, 2, 3]);
    assert_eq!(rpc::text_of(&messages[4]), "counted 3");
    assert_eq!(messages.len(), 5);
    assert_eq!(remote.server.stats().sessions, 0);
}

#[test]
fn hosts_of_both_eras_answer_a_question_through_two_relays() {
    for kind in ["old", "new"] {
        let bridge = Bridge::with_child(kind, &[]);
        let mut host = Host::start(&bridge.url());
        let mut call = rpc::call(1, "ask", json!({}));
        host.send(&rpc::initialize(rpc::LATEST));
        host.receive();
        host.send(&call);
        let question = host.receive();
        host.send(&rpc::result(&question["id"], json!({"a": 1})));
        assert_eq!(
            host.receive()["result"]["answer"]["result"],
            json!({"a": 1})
        );
        host.finish();

        let mut host = Host::start(&bridge.url());
        call["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
            json!({"sampling": {}});
        host.send_stateless(&call);
        let round = &host.receive()["result"];
        let key = round["inputRequests"]
            .as_object()
            .unwrap()
            .keys()
            .next()
            .unwrap();
        call["params"]["inputResponses"] = json!({key: {"a": 2}});
        call["params"]["requestState"] = round["requestState"].clone();
        host.send_stateless(&call);
        assert_eq!(
            host.receive()["result"]["answer"]["result"],
            json!({"a": 2})
        );
        host.finish();
    }
}

#[test]
fn an_old_host_gets_the_progress_and_result_of_a_task() {
    let remote = crate::tasks::remote();
    let mut host = Host::with_flags(&remote.url, &["--revision", rpc::STATELESS]);
    host.send(&rpc::initialize(rpc::LATEST));
    host.receive();
    host.send(&rpc::call(1, "count", json!({"n": 2})));
    assert_eq!(host.receive()["params"]["progress"], 1);
    assert_eq!(host.receive()["params"]["progress"], 2);
    let result = json!({"content": [{"type": "text", "text": "counted 2"}]});
    assert_eq!(host.receive()["result"], result);
    assert_eq!(remote.server.stats().tasks, 1);
    host.finish();
}

#[test]
fn a_refusal_by_the_server_reaches_the_host_as_an_error() {
    let remote = Remote::demo();
    let mut host = Host::start(&remote.url.replace("/mcp", "/wrong"));
    host.send(&rpc::initialize(rpc::LATEST));
    assert!(host.receive()["error"]["message"].is_string());
    host.finish();
}
