//! Plays the network and the clock, so that a test can be the server.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

pub(crate) use mcp_session_core::client::*;
pub(crate) use mcp_session_core::{Dialect, Json, RpcError, Time, Version};
pub(crate) use serde_json::{Value, json};

pub(crate) const URL: &str = "http://mcp.test/a/mcp";

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    config.listen = false;
    change(&mut config);
    config
}

/// An HTTP request from the client.
#[derive(Debug)]
pub(crate) struct Sent {
    pub(crate) on: ConnectionId,
    pub(crate) at: Time,
    /// Such as `POST /a/mcp`.
    pub(crate) line: String,
    head: String,
    pub(crate) body: Value,
}

impl Sent {
    pub(crate) fn header(&self, wanted: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(name, _)| *name == wanted)
            .map(|it| it.1)
    }

    pub(crate) fn result(&self, result: Value) -> Value {
        json!({"jsonrpc": "2.0", "id": self.body["id"], "result": result})
    }

    pub(crate) fn error(&self, code: i64, data: Value) -> Value {
        json!({"jsonrpc": "2.0", "id": self.body["id"], "error": {"code": code, "message": "no", "data": data}})
    }

    pub(crate) fn progress(&self, step: u32) -> Value {
        let params = json!({"progressToken": self.body["params"]["_meta"]["progressToken"], "progress": step});
        json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
    }
}

pub(crate) struct Wire {
    pub(crate) client: Client,
    pub(crate) now: Time,
    pub(crate) refuses: bool,
    pub(crate) connects: Vec<Time>,
    pub(crate) open: BTreeSet<ConnectionId>,
    pub(crate) sent: VecDeque<Sent>,
    pub(crate) outputs: Vec<Output>,
}

impl Wire {
    pub(crate) fn new(config: Config) -> Self {
        Self::around(Client::new(URL, config, [1; 32], Time::EPOCH).unwrap())
    }

    pub(crate) fn around(client: Client) -> Self {
        let (open, sent) = Default::default();
        Self {
            client,
            now: Time::EPOCH,
            refuses: false,
            connects: Vec::new(),
            open,
            sent,
            outputs: Vec::new(),
        }
    }

    /// Connected, in the Streamable HTTP session `s1`.
    pub(crate) fn session(config: Config) -> Self {
        let mut wire = Self::new(config);
        wire.refuse_next(400);
        wire.initialize("s1");
        wire
    }

    pub(crate) fn stateless(config: Config) -> Self {
        let mut wire = Self::new(config);
        let probe = wire.expect("server/discover");
        wire.answer(&probe, json!({"supportedVersions": ["2026-07-28"]}));
        wire
    }

    /// Connected over HTTP+SSE, with its stream. `id` is the `endpoint` event's ID line, if any.
    pub(crate) fn http_sse(id: &str) -> (Self, Sent) {
        let mut wire = Self::new(config(|_| ()));
        wire.refuse_next(405);
        wire.refuse_next(405);
        let stream = wire.open_http_sse(id, "messages?s=1");
        (wire, stream)
    }

    pub(crate) fn open_http_sse(&mut self, id: &str, endpoint: &str) -> Sent {
        let stream = self.next();
        assert_eq!(
            (stream.line.as_str(), stream.header("last-event-id")),
            ("GET /a/mcp", None)
        );
        self.stream(&stream, "");
        self.chunk(
            &stream,
            format!("{id}event: endpoint\ndata: {endpoint}\n\n"),
        );
        let initialize = self.expect("initialize");
        assert_eq!(initialize.line, format!("POST /a/{endpoint}"));
        self.reply(&initialize, 202, "", "Accepted");
        self.chunk(
            &stream,
            format!(
                "data: {}\n\n",
                initialize.result(json!({"protocolVersion": "2024-11-05"}))
            ),
        );
        self.accept("notifications/initialized");
        stream
    }

    pub(crate) fn initialize(&mut self, session: &str) {
        let initialize = self.expect("initialize");
        assert_eq!(initialize.header("mcp-session-id"), None);
        let result = initialize
            .result(json!({"protocolVersion": initialize.body["params"]["protocolVersion"]}));
        self.reply(
            &initialize,
            200,
            &format!("Mcp-Session-Id: {session}\r\n"),
            result,
        );
        assert_eq!(
            self.accept("notifications/initialized")
                .header("mcp-session-id"),
            Some(session)
        );
    }

    pub(crate) fn pump(&mut self) {
        while let Some(io) = self.client.poll_io() {
            match io {
                Io::Connect(id) if self.refuses => {
                    self.connects.push(self.now);
                    self.client.handle_closed(id, Some("refused"), self.now);
                }
                Io::Connect(id) => {
                    self.connects.push(self.now);
                    self.open.insert(id);
                    self.client.handle_connected(id, self.now);
                }
                Io::Send(on, bytes) => {
                    let text = String::from_utf8(bytes).unwrap();
                    let (head, body) = text.split_once("\r\n\r\n").unwrap();
                    let line = head.split_once(" HTTP/1.1").unwrap().0.into();
                    let body = if body.is_empty() {
                        Value::Null
                    } else {
                        body.parse().unwrap()
                    };
                    self.sent.push_back(Sent {
                        on,
                        at: self.now,
                        line,
                        head: head.into(),
                        body,
                    });
                }
                Io::Close(id) => drop(self.open.remove(&id)),
            }
        }
        self.outputs
            .extend(std::iter::from_fn(|| self.client.poll_output()));
    }

    /// Jumps to the next deadline, unless that is after `limit`.
    fn tick(&mut self, limit: Time) -> bool {
        let Some(deadline) = self.client.deadline().filter(|deadline| *deadline <= limit) else {
            return false;
        };
        self.now = self.now.max(deadline);
        self.client.handle_timeout(self.now);
        assert!(
            self.client.deadline().is_none_or(|next| next > self.now),
            "a deadline is left in the past"
        );
        self.pump();
        true
    }

    pub(crate) fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        self.pump();
        while self.tick(end) {}
        self.now = end;
    }

    /// The next request, however long that takes.
    #[track_caller]
    pub(crate) fn next(&mut self) -> Sent {
        self.pump();
        while self.sent.is_empty() {
            assert!(
                self.tick(Time::NEVER),
                "the client sends nothing more: {:?}",
                self.outputs
            );
        }
        self.sent.pop_front().unwrap()
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, method: &str) -> Sent {
        let sent = self.next();
        assert_eq!(sent.body["method"], method, "{sent:?}");
        sent
    }

    #[track_caller]
    pub(crate) fn expect_silence(&mut self) {
        self.wait(ms(30_000));
        assert!(self.sent.is_empty(), "{:?}", self.sent);
    }

    #[track_caller]
    pub(crate) fn accept(&mut self, method: &str) -> Sent {
        let sent = self.expect(method);
        self.reply(&sent, 202, "", "");
        sent
    }

    pub(crate) fn refuse_next(&mut self, status: u16) -> Sent {
        let sent = self.next();
        self.reply(&sent, status, "", "");
        sent
    }

    pub(crate) fn start(&mut self) -> CallId {
        self.client
            .call(Request::tool("work", ()).with_progress(), self.now)
    }

    #[track_caller]
    pub(crate) fn call(&mut self) -> (CallId, Sent) {
        (self.start(), self.expect("tools/call"))
    }

    pub(crate) fn raw(&mut self, to: &Sent, bytes: impl AsRef<[u8]>) {
        self.client.handle_data(to.on, bytes.as_ref(), self.now);
        self.pump();
    }

    pub(crate) fn reply(&mut self, to: &Sent, status: u16, headers: &str, body: impl ToString) {
        let body = body.to_string();
        self.raw(
            to,
            format!(
                "HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n{body}",
                body.len()
            ),
        );
    }

    pub(crate) fn answer(&mut self, to: &Sent, result: Value) {
        self.reply(
            to,
            200,
            "Content-Type: application/json\r\n",
            to.result(result),
        );
    }

    pub(crate) fn stream(&mut self, to: &Sent, headers: &str) {
        let framing =
            "Content-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked";
        self.raw(to, format!("HTTP/1.1 200 OK\r\n{headers}{framing}\r\n\r\n"));
    }

    /// An empty one ends the stream.
    pub(crate) fn chunk(&mut self, to: &Sent, text: impl AsRef<str>) {
        self.raw(
            to,
            format!("{:x}\r\n{}\r\n", text.as_ref().len(), text.as_ref()),
        );
    }

    pub(crate) fn event(&mut self, to: &Sent, id: &str, message: Value) {
        self.chunk(to, format!("id: {id}\ndata: {message}\n\n"));
    }

    pub(crate) fn cut(&mut self, sent: &Sent) {
        self.client.handle_closed(sent.on, Some("reset"), self.now);
        self.pump();
    }

    #[track_caller]
    pub(crate) fn outcome(&mut self, call: CallId) -> Option<Result<Value, Error>> {
        self.pump();
        let mut outcomes = self.outputs.iter().filter_map(|output| match output {
            Output::Finished(id, outcome) if *id == call => {
                Some(outcome.clone().map(|it| it.parse().unwrap()))
            }
            _ => None,
        });
        let first = outcomes.next();
        assert_eq!(outcomes.next(), None, "a second outcome");
        first
    }

    #[track_caller]
    pub(crate) fn error(&mut self, call: CallId) -> Error {
        self.outcome(call)
            .expect("the call has not ended")
            .unwrap_err()
    }

    pub(crate) fn steps(&self) -> Vec<f64> {
        let step = |output: &Output| {
            if let Output::Progress(_, it) = output {
                Some(it.progress())
            } else {
                None
            }
        };
        self.outputs.iter().filter_map(step).collect()
    }

    pub(crate) fn events(&self) -> Vec<&Event> {
        self.outputs
            .iter()
            .filter_map(|it| {
                if let Output::Event(event) = it {
                    Some(event)
                } else {
                    None
                }
            })
            .collect()
    }

    pub(crate) fn requests(&self) -> Vec<(RequestId, ServerRequest)> {
        let request = |it: &Output| {
            if let Output::Request(id, request) = it {
                Some((*id, request.clone()))
            } else {
                None
            }
        };
        self.outputs.iter().filter_map(request).collect()
    }

    #[track_caller]
    pub(crate) fn found(&self) -> (Dialect, Version) {
        assert!(
            matches!(self.outputs[..], [Output::Connected, ..]),
            "{:?}",
            self.outputs
        );
        self.client
            .server()
            .map(|server| (server.dialect(), server.version()))
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn failure(&mut self) -> Error {
        self.pump();
        let Some(Output::Closed(Some(error))) = self.outputs.last() else {
            panic!("{:?}", self.outputs)
        };
        error.clone()
    }
}
