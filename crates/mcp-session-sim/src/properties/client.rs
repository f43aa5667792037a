use std::collections::BTreeSet;
use std::time::Duration;

use mcp_session_core::client::{
    CallId, Client, Config, ConnectionId, Event, Io, Output, Request, Revision, Subscription, Token,
};
use mcp_session_core::jsonrpc::{Kind, Payload};
use mcp_session_core::{Json, Time, Version};
use serde_json::json;

const URL: &str = "http://localhost/mcp";

/// A client whose connections open at once, and whose application answers every request.
struct Bench {
    client: Client,
    now: Time,
    /// The connections that have had a request, oldest first.
    asked: Vec<ConnectionId>,
    requests: Vec<Vec<u8>>,
    outputs: Vec<Output>,
    calls: BTreeSet<CallId>,
}

impl Bench {
    fn new(config: Config) -> Self {
        let client = Client::new(URL, config, [1; 32], Time::EPOCH).unwrap();
        let (asked, requests, outputs, calls) = Default::default();
        let mut bench = Self {
            client,
            now: Time::EPOCH,
            asked,
            requests,
            outputs,
            calls,
        };
        bench.run();
        bench
    }

    fn run(&mut self) {
        for _ in 0..10_000 {
            match self.client.poll_io() {
                Some(Io::Connect(id)) => self.client.handle_connected(id, self.now),
                Some(Io::Send(id, bytes)) => {
                    check_request(&bytes);
                    self.asked.retain(|other| *other != id);
                    self.asked.push(id);
                    self.requests.push(bytes);
                }
                Some(Io::Close(id)) => self.asked.retain(|other| *other != id),
                None => match self.client.poll_output() {
                    Some(output) => self.take(output),
                    None if self
                        .client
                        .deadline()
                        .is_none_or(|deadline| deadline > self.now) =>
                    {
                        return;
                    }
                    None => self.client.handle_timeout(self.now),
                },
            }
        }
        panic!("the client never comes to rest");
    }

    fn take(&mut self, output: Output) {
        assert!(
            !matches!(self.outputs.last(), Some(Output::Closed(_)))
                || matches!(output, Output::Finished(..))
        );
        match output {
            Output::Finished(call, _) => {
                assert!(self.calls.remove(&call), "a call had two outcomes")
            }
            Output::Progress(call, _) => {
                assert!(self.calls.contains(&call), "progress after an outcome")
            }
            Output::Request(id, _) => _ = self.client.respond(id, Ok(Json::EMPTY_OBJECT), self.now),
            Output::TokenNeeded(_) => self
                .client
                .set_token(Ok(Some(Token::new("token"))), self.now),
            _ => {}
        }
        self.outputs.push(output);
    }

    /// Returns a connection that waits for a response: the newest, after skipping `back` of them.
    fn waiting(&self, back: usize) -> Option<ConnectionId> {
        self.asked
            .iter()
            .rev()
            .copied()
            .filter(|&id| self.client.expects_data(id))
            .nth(back)
    }

    fn feed(&mut self, back: usize, bytes: &[u8], piece_len: usize) {
        if let Some(id) = self.waiting(back) {
            for piece in bytes.chunks(piece_len) {
                self.client.handle_data(id, piece, self.now);
            }
        }
        self.run();
    }

    fn reply(&mut self, back: usize, head: &str, body: &str, piece_len: usize) {
        let response = format!(
            "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.feed(back, response.as_bytes(), piece_len);
    }

    fn cut(&mut self, fault: Option<&str>) {
        if let Some(id) = self.waiting(0) {
            self.client.handle_closed(id, fault, self.now);
        }
        self.run();
    }

    fn wait(&mut self, span: Duration) {
        self.now = self.now + span;
        self.run();
    }
}

/// Whatever the server said, a request is one well-formed message for the same origin, with the headers
/// that the specification demands.
fn check_request(bytes: &[u8]) {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let body = &bytes[request
        .parse(bytes)
        .expect("a request is not HTTP")
        .unwrap()..];
    let values = |name| {
        request
            .headers
            .iter()
            .filter(move |it| it.name == name)
            .map(|it| it.value)
    };
    assert!(
        values("host")
            .map(|host| host.to_ascii_lowercase())
            .all(|host| host.starts_with(b"localhost"))
    );
    if request.method == Some("POST") {
        assert!(values("content-length").eq([body.len().to_string().as_bytes()]));
        assert!(values("accept").eq([b"application/json, text/event-stream"]));
        let payload = Payload::parse(str::from_utf8(body).unwrap(), 256, 1)
            .expect("a request is not JSON-RPC");
        let Payload::One(message) = payload else {
            panic!("the client sent a batch")
        };
        let meta = message.params().and_then(|params| params.get("_meta"));
        if let Some(version) = meta.and_then(|meta| {
            meta.get("io.modelcontextprotocol/protocolVersion")?
                .string()
        }) {
            assert!(values("mcp-protocol-version").eq([version.as_bytes()]));
            assert!(values("mcp-method").eq([message.method().as_bytes()]));
        }
        let is_stateless = values("mcp-protocol-version").eq([b"2026-07-28"]);
        assert!(
            !is_stateless || message.kind() != Kind::Response,
            "2026-07-28 has no responses from clients"
        );
    } else {
        assert!(request.method == Some("DELETE") || values("accept").eq([b"text/event-stream"]));
        assert_eq!(body, b"");
    }
}

/// Whatever a client is sent, its requests are well-formed, each call has one outcome, and it closes. The
/// input is a script, after a byte that picks the settings.
pub fn client(bytes: &[u8]) {
    let Some((&choice, script)) = bytes.split_first() else {
        return;
    };
    let mut config = Config::default();
    config.capabilities = json!({ "roots": {}, "elicitation": {} });
    config.max_message_bytes = 4000;
    config.revision = [Revision::PreferSession, Revision::Newest][usize::from(choice & 1)];
    config.force_http_sse = choice & 2 != 0;
    config.asks_for_tokens = choice & 4 != 0;
    let (mut bench, piece_len) = (Bench::new(config.clone()), super::piece_len(script) * 5);
    for (command, bytes) in super::steps(script) {
        let (text, now) = (String::from_utf8_lossy(bytes), bench.now);
        let client = &mut bench.client;
        match command {
            b'c' => {
                _ = bench.calls.insert(client.call(
                    Request::tool(&text, json!({ "a": text })).with_progress(),
                    now,
                ))
            }
            b'l' => {
                _ = bench
                    .calls
                    .insert(client.call(Request::new("tools/list", ()), now))
            }
            b's' => {
                let subscription = Subscription {
                    tools: true,
                    uris: vec![text.into()],
                    ..Subscription::default()
                };
                bench.calls.insert(client.subscribe(subscription, now));
            }
            b'k' => {
                if let Some(&call) = bench.calls.first() {
                    client.cancel(call, now);
                }
            }
            b'v' => {
                let Some(saved) = client.save(Vec::new()) else {
                    continue;
                };
                let (restored, calls) =
                    Client::restore(&saved, config.clone(), [2; 32], now).unwrap();
                bench.client = restored;
                bench.calls = calls.into_iter().collect();
                bench.asked.clear();
            }
            b'x' => bench.cut((!bytes.is_empty()).then_some("reset")),
            b't' => bench.wait(Duration::from_millis(60 << bytes.len().min(16))),
            // The bench computes `Content-Length`, so that a fuzzer can change the body freely.
            b'r' | b'R' => {
                let (head, body) = text.split_once("\n\n").unwrap_or((&text, ""));
                bench.reply(usize::from(command == b'R'), head, body, piece_len);
            }
            _ => bench.feed(usize::from(command % 2), bytes, piece_len),
        }
        bench.run();
    }
    bench.wait(config.max_call_time);
    bench.client.close(bench.now);
    bench.wait(Duration::from_secs(60));
    bench.wait(Duration::from_secs(60));
    assert!(bench.calls.is_empty(), "a call had no outcome");
    assert_eq!(
        bench
            .outputs
            .iter()
            .filter(|output| matches!(output, Output::Closed(_)))
            .count(),
        1
    );
}

/// The client reads an event stream as the HTML standard says, however it is split: the same
/// notifications, and the same cursor when it reconnects.
pub fn sse(bytes: &[u8]) {
    let (expected, cursor) = standard_reading(bytes);
    for piece_len in [usize::MAX, super::piece_len(bytes)] {
        let mut config = Config::default();
        config.revision = Revision::Exactly(Version::V2025_11_25);
        let mut bench = Bench::new(config);
        let result = r#"{"jsonrpc":"2.0","id":1,"result":{"protocolVersion":"2025-11-25","capabilities":{}}}"#;
        bench.reply(0, "200 OK\r\nMcp-Session-Id: s", result, usize::MAX);
        let is_listening = |bench: &Bench| bench.requests.last().unwrap().starts_with(b"GET");
        let overtaken = usize::from(is_listening(&bench));
        bench.reply(overtaken, "202 Accepted", "", usize::MAX);
        assert!(is_listening(&bench));
        bench.feed(
            0,
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n",
            usize::MAX,
        );
        bench.feed(0, bytes, piece_len);
        let heard = bench.outputs.iter().filter_map(|output| match output {
            Output::Event(Event::Notification(it)) if it.method() == "n" => {
                Some(it.params().text())
            }
            _ => None,
        });
        assert_eq!(heard.collect::<Vec<_>>(), expected);
        let Some(cursor) = &cursor else { continue };
        bench.cut(None);
        bench.wait(Duration::from_millis(u32::MAX.into()));
        let request = String::from_utf8_lossy(bench.requests.last().unwrap());
        let sent = request
            .lines()
            .find_map(|line| line.strip_prefix("last-event-id: "));
        assert!(
            request.starts_with("GET") && sent.unwrap_or_default() == cursor,
            "{cursor:?} for {request:?}"
        );
    }
}

/// Reads an event stream as the HTML standard says. Returns the parameters of each notification called
/// `n`, up to the first broken JSON-RPC message, and the last event ID. The ID is `None` if it is not
/// visible ASCII or the stream held any other message, since either may change the next request.
fn standard_reading(bytes: &[u8]) -> (Vec<String>, Option<String>) {
    let text = String::from_utf8_lossy(bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    let lines = text
        .strip_prefix('\u{feff}')
        .unwrap_or(&text)
        .split_inclusive('\n');
    let (mut heard, mut data, mut name, mut id, mut last_id, mut plain) =
        (Vec::new(), Vec::new(), "", "", "", true);
    for line in lines.filter_map(|line| line.strip_suffix('\n')) {
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        match (field, value.strip_prefix(' ').unwrap_or(value)) {
            ("data", value) => data.push(value),
            ("event", value) => name = value,
            ("id", value) if !value.contains('\0') => id = value,
            _ if line.is_empty() => {
                let (text, name) = (
                    std::mem::take(&mut data).join("\n"),
                    std::mem::take(&mut name),
                );
                last_id = id;
                let is_chatter = !["jsonrpc", "method", "result", "error"]
                    .iter()
                    .any(|key| text.contains(key));
                if matches!(name, "" | "message") && !is_chatter {
                    let Ok(payload) = Payload::parse(&*text, 128, 1024) else {
                        return (heard, None);
                    };
                    for message in payload.messages() {
                        let is_ours =
                            message.kind() == Kind::Notification && message.method() == "n";
                        heard.extend(
                            is_ours.then(|| {
                                message.params().unwrap_or(Json::EMPTY_OBJECT).to_string()
                            }),
                        );
                        plain &= is_ours;
                    }
                }
            }
            _ => {}
        }
    }
    (
        heard,
        (plain && last_id.bytes().all(|byte| byte.is_ascii_graphic())).then(|| last_id.into()),
    )
}
