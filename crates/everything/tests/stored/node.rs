//! Server processes, and a client's persistence.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use testkit::{Request, Response, Site, Valkey, Wire, eventually, rpc};

const RUNTIMES: [&str; 3] = ["tokio", "smol", "std"];
/// No test outlasts it, so that however slow the machine is, no session changes hands by accident.
pub(crate) const LONG_LEASE_MS: u32 = 600_000;

pub(crate) struct Node {
    child: Child,
    pub(crate) site: Site,
    flags: Vec<String>,
    turn: usize,
    log: Arc<Mutex<String>>,
}

impl Node {
    /// `turn` picks the runtime.
    pub(crate) fn start(turn: usize, flags: &[&str]) -> Self {
        Self::listen(
            "127.0.0.1:0",
            turn,
            flags.iter().map(|&flag| flag.into()).collect(),
        )
    }

    fn listen(address: &str, turn: usize, flags: Vec<String>) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_everything-server"));
        command
            .args([
                "--listen",
                address,
                "--runtime",
                RUNTIMES[turn % 3],
                "--threads",
                "2",
            ])
            .args(&flags);
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let log = Arc::<Mutex<String>>::default();
        let lines = log.clone();
        std::thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                eprintln!("{turn}: {line}");
                lines.lock().unwrap().push_str(&line);
            }
        });
        let line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("it starts")
            .unwrap();
        Self {
            child,
            site: Site(line.split('/').nth(2).unwrap().parse().unwrap()),
            flags,
            turn,
            log,
        }
    }

    pub(crate) fn has_logged(&self, text: &str) -> bool {
        self.log.lock().unwrap().contains(text)
    }

    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Kills it, and starts another on the same port and the next runtime.
    pub(crate) fn restart(&mut self) {
        self.kill();
        *self = Self::listen(
            &self.site.0.to_string(),
            self.turn + 1,
            std::mem::take(&mut self.flags),
        );
    }

    pub(crate) fn signal(&self, name: &str) {
        let sent = Command::new("sh")
            .arg("-c")
            .arg(format!("kill -{name} {}", self.child.id()))
            .status();
        assert!(sent.unwrap().success());
    }

    pub(crate) fn await_exit(&mut self) {
        eventually(|| {
            self.child
                .try_wait()
                .unwrap()
                .is_some_and(|status| status.success())
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One node on each runtime.
pub(crate) fn cluster(lease_ms: u32, flags: &[&str]) -> (Valkey, [Node; 3]) {
    let valkey = Valkey::start();
    let nodes = nodes_on(&valkey.url(), lease_ms, flags);
    (valkey, nodes)
}

pub(crate) fn nodes_on(url: &str, lease_ms: u32, flags: &[&str]) -> [Node; 3] {
    let lease = lease_ms.to_string();
    let flags = [&["--store", url, "--lease-ms", &lease], flags].concat();
    [0, 1, 2].map(|turn| Node::start(turn, &flags))
}

/// Sends `request` until the answer is not 503, and gives the connection with the head read.
#[track_caller]
pub(crate) fn persist(site: Site, request: &Request) -> Wire {
    let mut taken = None;
    eventually(|| {
        let mut wire = site.start(request.clone());
        taken = (wire.until(|_| true).status != 503).then_some(wire);
        taken.is_some()
    });
    taken.unwrap()
}

pub(crate) fn post(session: &str, message: Value) -> Request {
    Request::post(&message).session(session)
}

/// Like [`Site::open`], on a node whose lease may lapse.
pub(crate) fn open(site: Site) -> String {
    let opened = persist(site, &Request::post(&rpc::initialize(rpc::LATEST))).whole();
    opened.header("mcp-session-id").unwrap().into()
}

pub(crate) fn count(id: u32, n: u32, interval_ms: u32) -> Value {
    rpc::call(id, "count", json!({ "n": n, "interval_ms": interval_ms }))
}

pub(crate) fn resume(session: &str, seen: &Response) -> Request {
    Request::get()
        .session(session)
        .after(&seen.cursor().unwrap())
}

/// Goes on from a stream that has ended, through `site`, until the call has its outcome. Checks that this
/// gave each stored event once and in order, and gives the outcome.
#[track_caller]
pub(crate) fn follow(site: Site, session: &str, first: Response) -> Value {
    let from_the_start = Request::get()
        .session(session)
        .after(first.events()[0].id.as_ref().unwrap());
    let (mut messages, mut request) = (first.messages(), resume(session, &first));
    let is_over = |messages: &[Value]| messages.last().is_some_and(|last| last.get("id").is_some());
    while !is_over(&messages) {
        let next = persist(site, &request).whole();
        assert_eq!(
            (next.status, next.header("mcp-replay-missed")),
            (200, None),
            "{next:?}"
        );
        messages.extend(next.messages());
        request = next.cursor().map_or(request, |_| resume(session, &next));
    }
    let mut stored = Vec::new();
    while !is_over(&stored) {
        stored = persist(site, &from_the_start).whole().messages();
    }
    assert_eq!(messages, stored);
    let outcome = messages.pop().unwrap();
    assert!(
        messages
            .iter()
            .zip(1..)
            .all(|(message, step)| message["params"]["progress"] == step)
    );
    outcome
}

#[track_caller]
pub(crate) fn assert_died(outcome: &Value) {
    assert!(
        outcome["error"]["message"]
            .as_str()
            .is_some_and(|text| text.contains("restarted")),
        "{outcome}"
    );
}
