//! A running `serve`, and clients of both eras that write their own HTTP.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use testkit::{Request, Site, Wire, rpc};

use crate::child;
use crate::support::program;

/// It is killed when dropped.
pub(crate) struct Bridge {
    pub(crate) process: Child,
    pub(crate) site: Site,
    pub(crate) output: BufReader<ChildStdout>,
}

impl Bridge {
    /// In front of a scripted child of this kind.
    pub(crate) fn with_child(kind: &str, flags: &[&str]) -> Self {
        Self::start(Self::command(flags).arg("--").args(child::command(kind)))
    }

    pub(crate) fn command(arguments: &[&str]) -> Command {
        let mut command = program(&["serve", "--listen", "127.0.0.1:0", "--log", "error"]);
        command.args(arguments);
        command
    }

    pub(crate) fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap());
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        let address = line
            .strip_prefix("listening on http://")
            .and_then(|rest| rest.strip_suffix("/mcp\n"));
        let site = Site(
            address
                .expect("the first line gives the URL")
                .parse()
                .unwrap(),
        );
        Self {
            process,
            site,
            output,
        }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/mcp", self.site.0)
    }

    /// A client that has shaken hands.
    pub(crate) fn old(&self) -> Peer {
        self.anonymous().opened()
    }

    /// A client of 2026-07-28.
    pub(crate) fn anonymous(&self) -> Peer {
        Peer {
            site: self.site,
            path: "/mcp".into(),
            session: None,
            token: None,
        }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        // Either fails only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A client. Without a session it speaks 2026-07-28.
#[derive(Clone)]
pub(crate) struct Peer {
    site: Site,
    path: String,
    pub(crate) session: Option<String>,
    token: Option<String>,
}

impl Peer {
    pub(crate) fn at(self, path: &str) -> Self {
        Self {
            path: path.into(),
            ..self
        }
    }

    pub(crate) fn with_token(self, token: &str) -> Self {
        Self {
            token: Some(token.into()),
            ..self
        }
    }

    /// The response to `initialize`.
    pub(crate) fn initialize(&self) -> testkit::Response {
        self.start_raw(Request::post(&rpc::initialize(rpc::LATEST)))
            .whole()
    }

    #[track_caller]
    pub(crate) fn opened(self) -> Self {
        let opened = self.initialize();
        assert!(opened.last()["result"].is_object(), "{opened:?}");
        let peer = Self {
            session: opened.header("mcp-session-id").map(String::from),
            ..self
        };
        peer.send(&rpc::notification("notifications/initialized", json!({})));
        peer
    }

    pub(crate) fn start_raw(&self, mut request: Request) -> Wire {
        if let Some(session) = &self.session {
            request = request.session(session);
        }
        if let Some(token) = &self.token {
            request = request.header("authorization", &format!("Bearer {token}"));
        }
        self.site.start(request.to(&self.path))
    }

    pub(crate) fn request(&self, message: &Value) -> Request {
        if self.session.is_some() {
            return Request::post(message);
        }
        let mut message = message.clone();
        let capabilities =
            &mut message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"];
        if capabilities.is_null() {
            *capabilities = json!({});
        }
        Request::stateless(&message)
    }

    pub(crate) fn start(&self, message: &Value) -> Wire {
        self.start_raw(self.request(message))
    }

    #[track_caller]
    pub(crate) fn send(&self, message: &Value) -> testkit::Response {
        self.start(message).whole()
    }

    /// A tool's result.
    #[track_caller]
    pub(crate) fn call(&self, tool: &str) -> Value {
        let response = self.send(&rpc::call(1, tool, json!({}))).last();
        assert!(response["result"].is_object(), "{response}");
        response["result"].clone()
    }

    /// Starts a call that never ends, and waits until the child has it.
    pub(crate) fn hang(&self, id: &str) -> Wire {
        let mut wire = self.start(&rpc::call(id, "hang", json!({})));
        wire.until(|seen| !seen.messages().is_empty());
        wire
    }

    pub(crate) fn pid(&self) -> u64 {
        self.call("inspect")["pid"].as_u64().unwrap()
    }

    /// The messages of this method that its child has received.
    pub(crate) fn received(&self, method: &str) -> Vec<Value> {
        let inspected = self.call("inspect");
        let lines = inspected["lines"].as_array().unwrap().iter();
        let messages = lines.map(|line| line.as_str().unwrap().parse::<Value>().unwrap());
        messages
            .filter(|message| message["method"].as_str().unwrap_or_default() == method)
            .collect()
    }
}

/// A process that has ended but has not been reaped does not count.
#[cfg(unix)]
pub(crate) fn is_running(pid: u64) -> bool {
    match std::fs::read_to_string(format!("/proc/{pid}/stat")) {
        Ok(stat) => !stat.contains(") Z "),
        Err(_) => signal("0", pid),
    }
}

#[cfg(unix)]
pub(crate) fn signal(name: &str, pid: u64) -> bool {
    let script = format!("kill -{name} {pid} 2>/dev/null");
    Command::new("sh")
        .args(["-c", &script])
        .status()
        .unwrap()
        .success()
}
