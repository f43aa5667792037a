//! The demo server on standard input and output, on each runtime.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use testkit::rpc::{self, text_of};

const RUNTIMES: [&str; 3] = ["tokio", "smol", "std"];

struct Program {
    child: Child,
    output: Option<Lines<BufReader<ChildStdout>>>,
}

impl Program {
    fn start(runtime: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_everything-server"));
        command.args(["--stdio", "--runtime", runtime]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            output: child
                .stdout
                .take()
                .map(|output| BufReader::new(output).lines()),
            child,
        }
    }

    fn write(&mut self, text: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    fn send(&mut self, message: &Value) {
        self.write(&format!("{message}\n"));
    }

    fn read(&mut self) -> Option<Value> {
        Some(self.output.as_mut()?.next()?.unwrap().parse().unwrap())
    }

    /// Reads to the end, and expects a clean exit.
    fn rest(&mut self) -> Vec<Value> {
        let messages = std::iter::from_fn(|| self.read()).collect();
        assert!(self.child.wait().unwrap().success());
        messages
    }

    fn finish(&mut self) -> Vec<Value> {
        self.child.stdin = None;
        self.rest()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn endless(id: u32) -> Value {
    rpc::call(id, "count", json!({ "n": 1_000_000, "interval_ms": 5 }))
}

#[test]
fn a_last_line_with_no_line_feed_and_no_handshake_gets_its_response() {
    for mut program in RUNTIMES.map(Program::start) {
        program.write(&rpc::call(1, "count", json!({ "n": 3, "interval_ms": 20 })).to_string());
        let seen = program.finish();
        assert_eq!((seen.len(), text_of(&seen[3])), (4, "counted 3"));
    }
}

#[test]
fn a_client_may_write_large_messages_before_it_reads() {
    let text = "é\n".repeat(500_000);
    for mut program in RUNTIMES.map(Program::start) {
        (0..3).for_each(|id| program.send(&rpc::echo(id, &text)));
        let seen = program.finish();
        assert!(seen.len() == 3 && seen.iter().all(|reply| text_of(reply) == text));
    }
}

#[test]
fn a_burst_beyond_the_limit_on_calls_is_served_in_turn() {
    let burst: String = (0..1000)
        .map(|id| {
            format!(
                "{}\n",
                rpc::call(id, "count", json!({ "n": 1, "interval_ms": 1 }))
            )
        })
        .collect();
    for mut program in RUNTIMES.map(Program::start) {
        program.write(&burst);
        assert_eq!(
            program
                .finish()
                .iter()
                .filter(|reply| reply["result"].is_object())
                .count(),
            1000
        );
    }
}

#[test]
fn a_call_can_ask_the_client_and_be_cancelled_while_another_runs() {
    for mut program in RUNTIMES.map(Program::start) {
        program.send(&rpc::initialize(rpc::LATEST));
        program.send(&endless(1));
        program.send(&rpc::call(
            2,
            "test_input_required_result_list_roots",
            json!({}),
        ));
        let question =
            std::iter::from_fn(|| program.read()).find(|message| message["method"] == "roots/list");
        program.send(&rpc::result(
            &question.unwrap()["id"],
            json!({ "roots": [] }),
        ));
        program.send(&rpc::cancel(1));
        let seen = program.finish();
        let responses: Vec<_> = seen
            .iter()
            .filter(|message| message["method"].is_null())
            .collect();
        assert_eq!(
            (responses.len(), text_of(responses[0])),
            (1, r#"{"roots":[]}"#)
        );
    }
}

#[test]
fn it_exits_when_nobody_reads_its_output() {
    for mut program in RUNTIMES.map(Program::start) {
        program.send(&endless(1));
        program.output = None;
        testkit::eventually(|| program.child.try_wait().unwrap().is_some());
    }
}

/// Node hands its own streams to a child in this mode.
#[cfg(unix)]
#[test]
fn streams_that_are_inherited_in_non_blocking_mode_are_waited_for() {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    let text = "x".repeat(2_000_000);
    for runtime in RUNTIMES {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_everything-server"))
            .args(["--stdio", "--runtime", runtime])
            .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let _program = Program {
            child,
            output: None,
        };
        let mut replies = BufReader::new(ours.try_clone().unwrap()).lines();
        // Between the two calls the input is empty, and each reply is more than the stream holds.
        for id in 0..2 {
            writeln!(ours, "{}", rpc::echo(id, &text)).unwrap();
            let reply: Value = replies.next().unwrap().unwrap().parse().unwrap();
            assert!(text_of(&reply) == text);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_signal_drains_it_while_its_input_is_open() {
    for mut program in RUNTIMES.map(Program::start) {
        program.send(&rpc::call(
            1,
            "count",
            json!({ "n": 20, "interval_ms": 10 }),
        ));
        program.read();
        let kill = format!("kill -TERM {}", program.child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(text_of(program.rest().last().unwrap()), "counted 20");
    }
}
