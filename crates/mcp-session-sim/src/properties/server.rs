use std::time::Duration;

use mcp_session_core::server::{
    Action, Call, Caller, Change, Config, ConnectionId, Event, Fallback, Input, Notification,
    Progress, Reply, Response, Server, SessionId, Usage,
};
use mcp_session_core::{LogLevel, RpcError, Time};
use serde_json::{Value, json};

use crate::wire::{Piece, Reader};

const DAY: Duration = Duration::from_secs(25 * 3600);

/// A server whose application says `text` wherever it can, and the connections to it.
struct Bench {
    server: Server,
    now: Time,
    text: String,
    /// Each connection, and all that was written to it.
    wires: Vec<(ConnectionId, Vec<u8>)>,
    session: Option<SessionId>,
    held: Vec<Call>,
}

impl Bench {
    fn new(text: &str) -> Self {
        let mut config = Config::new(text, "1");
        config.capabilities.insert(
            "resources".into(),
            json!({ "subscribe": true, "listChanged": true }),
        );
        config.fallbacks = Fallback::ALL.into();
        config.public_path = Some(format!("/{text}"));
        let limits = &mut config.limits;
        limits.sessions = 3;
        limits.calls_per_session = 3;
        limits.session_state_bytes = 1000;
        limits.head_bytes = 4000;
        limits.message_bytes = 20_000;
        limits.session_replay_bytes = 400;
        let (server, text) = (Server::new(config, [1; 32]), text.into());
        Self {
            server,
            now: Time::EPOCH,
            text,
            wires: Vec::new(),
            session: None,
            held: Vec::new(),
        }
    }

    fn connect(&mut self) {
        self.wires.push((
            self.server
                .handle_accept(self.now, Some(([127, 0, 0, 1], 1).into())),
            Vec::new(),
        ));
    }

    fn feed(&mut self, bytes: &[u8], piece_len: usize) {
        let Some(&(id, _)) = self.wires.last() else {
            return;
        };
        for piece in bytes.chunks(piece_len) {
            self.server.handle_input(self.now, id, piece);
            self.run();
        }
    }

    fn request(&mut self, head: &str, body: &str, piece_len: usize) {
        let framing = format!(
            "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {}",
            body.len()
        );
        self.connect();
        self.feed(
            format!("{head}\r\n{framing}\r\n\r\n{body}").as_bytes(),
            piece_len,
        );
    }

    fn run(&mut self) {
        let now = self.now;
        while let Some(action) = self.server.poll(now) {
            match action {
                Action::Write(id) => {
                    let (_, written) = self.wires.iter_mut().find(|(wire, _)| *wire == id).unwrap();
                    written.extend_from_slice(self.server.output(id));
                    self.server.handle_written(now, id, usize::MAX);
                }
                Action::Authenticate(id, head) => self.server.identify(
                    now,
                    id,
                    head.bearer_token().map(Caller::new).unwrap_or_default(),
                ),
                Action::OtherPath(id, ..) => self.server.answer(
                    now,
                    id,
                    Response::new(404).header("x-text", self.text.clone()),
                ),
                Action::Event(Event::SessionOpened(info)) => self.session = Some(info.id()),
                Action::Event(Event::Call(call)) => self.serve(call),
                _ => {}
            }
        }
        assert!(
            self.server.deadline().is_none_or(|deadline| deadline > now),
            "a deadline has passed"
        );
    }

    fn serve(&mut self, call: Call) {
        // A call may be cancelled at any time, so errors from sending are ignored.
        let _ = self
            .server
            .progress(self.now, &call, Progress::new(1).message(&self.text));
        let mut buffer = Vec::new();
        let log = Notification::log(
            &mut buffer,
            LogLevel::Error,
            Some(&self.text),
            &call.params(),
        )
        .unwrap();
        let _ = self.server.endpoint().send(self.now, (&call).into(), &log);
        let returned = match call.name().as_deref() {
            Some("hold") => return self.held.push(call),
            Some("ask") if call.state().is_none() => {
                Ok(Input::new().roots(&self.text).state(&self.text).into())
            }
            Some("echo") => Reply::json(&call.arguments()),
            Some("fail") => Err(RpcError::new(1, self.text.clone())),
            _ => Ok(Reply::text(self.text.clone())),
        };
        let _ = self.server.respond(self.now, &call, returned);
    }

    fn wait(&mut self, span: Duration) {
        self.now = self.now + span;
        self.run();
        // After such a jump, the server leaves a little time for input that may be waiting.
        self.now = self.now + Duration::from_secs(2);
        self.run();
    }

    fn finish_held(&mut self) {
        for call in std::mem::take(&mut self.held) {
            let _ = self.server.respond(self.now, &call, Ok(Reply::empty()));
        }
        self.run();
    }

    /// Lets everything end, checks that it is all freed, and gives what each connection was sent.
    fn close(mut self) -> Vec<Vec<u8>> {
        for &(id, _) in &self.wires {
            self.server.handle_close(self.now, id);
        }
        for _ in 0..3 {
            self.finish_held();
            self.wait(DAY);
        }
        let stats = self.server.endpoint().stats();
        assert_eq!(
            (stats.usage, stats.streams, stats.exchanges),
            (Usage::default(), 0, 0),
            "not freed"
        );
        assert_eq!(self.server.deadline(), None);
        self.wires.into_iter().map(|(_, written)| written).collect()
    }
}

/// The JSON-RPC messages in a connection's responses, which must be well-formed.
fn messages(written: &[u8]) -> Vec<String> {
    let mut texts = Vec::new();
    Reader::default().read(written, |piece| match piece {
        Piece::Event {
            name: Some("message"),
            data: text,
            ..
        }
        | Piece::End(text)
            if !text.is_empty() =>
        {
            let parsed = mcp_session_core::jsonrpc::Payload::parse(text, 256, 1024);
            texts.push(
                parsed
                    .map(|_| text.to_owned())
                    .unwrap_or_else(|fault| panic!("{fault}: {text}")),
            );
        }
        _ => {}
    });
    texts
}

/// Whatever a server is sent, it answers in well-formed HTTP and JSON-RPC, alike for any split, and frees
/// all that it took. The input is a script, in which `$S` stands for the latest session's ID.
pub fn server(script: &[u8]) {
    let whole = play(script, usize::MAX);
    assert!(
        play(script, super::piece_len(script) * 7) == whole,
        "the split matters"
    );
    // The reader does not know which responses have no body.
    if memchr::memmem::find(script, b"HEAD").is_none() {
        for written in &whole {
            messages(written);
        }
    }
}

fn play(script: &[u8], piece_len: usize) -> Vec<Vec<u8>> {
    let mut bench = Bench::new("text");
    for (command, bytes) in super::steps(script) {
        let session = bench.session.map(|id| id.to_string()).unwrap_or_default();
        let text = String::from_utf8_lossy(bytes).replace("$S", &session);
        match command {
            b'c' => bench.connect(),
            b'x' => {
                if let Some(&(id, _)) = bench.wires.last() {
                    bench.server.handle_close(bench.now, id);
                }
            }
            b't' => bench.wait(Duration::from_millis(60 << bytes.len().min(22))),
            b'f' => bench.finish_held(),
            b'a' => {
                for change in [Change::Resources, Change::Resource(text)] {
                    bench.server.endpoint().announce(bench.now, &change);
                }
            }
            b's' => bench.server.shut_down(bench.now),
            // The bench computes `Content-Length`, so that a fuzzer can change the body freely.
            b'r' => {
                let (head, body) = text.split_once("\n\n").unwrap_or((&text, ""));
                bench.request(head, body, piece_len);
            }
            _ => bench.feed(bytes, piece_len),
        }
        bench.run();
    }
    bench.close()
}

/// No text from a handler or a peer can break out of a header, an event or a JSON string.
pub fn text_stays_text(text: &str) {
    let mut bench = Bench::new(text);
    bench.request("GET /other HTTP/1.1", "", usize::MAX);
    for (session, name) in [
        (false, "say"),
        (false, "fail"),
        (true, "say"),
        (true, "fail"),
    ] {
        if session {
            bench.request("GET /sse HTTP/1.1", "", usize::MAX);
        }
        let params = json!({ "name": name, "_meta": { "progressToken": text } });
        let call =
            json!({ "jsonrpc": "2.0", "id": text, "method": "tools/call", "params": params });
        let query = bench
            .session
            .map(|id| format!("?sessionId={id}"))
            .unwrap_or_default();
        bench.request(
            &format!("POST /mcp{query} HTTP/1.1"),
            &format!("{call:#}"),
            usize::MAX,
        );
    }
    let wires = bench.close();
    assert_eq!(
        wires[0]
            .split(|&byte| byte == b'\n' || byte == b'\r')
            .count(),
        11,
        "a header broke out"
    );
    let all = wires.iter().flat_map(|written| messages(written));
    let all: Vec<Value> = all
        .map(|message| serde_json::from_str(&message).unwrap())
        .collect();
    let said = |pointer| {
        all.iter()
            .filter(|message| message.pointer(pointer) == Some(&json!(text)))
            .count()
    };
    let places = [
        "/id",
        "/params/message",
        "/params/logger",
        "/result/content/0/text",
        "/error/message",
    ];
    assert_eq!((all.len(), places.map(said)), (12, [4, 4, 4, 2, 2]));
}

/// Restoring any bytes either fails and leaves nothing behind, or gives a session that serves requests
/// and can be stored again. The input is also tried under a frame header with the right checksum.
pub fn snapshot(bytes: &[u8]) {
    let sums = [bytes.len() as u32, crc32fast::hash(bytes)].map(u32::to_le_bytes);
    for stored in [bytes, &[&[1][..], sums.as_flattened(), bytes].concat()] {
        let (mut bench, id) = (
            Bench::new("text"),
            SessionId::parse(&"7".repeat(32)).unwrap(),
        );
        if bench
            .server
            .endpoint()
            .restore(bench.now, id, stored)
            .is_err()
        {
            assert_eq!(
                bench.server.endpoint().stats(),
                Default::default(),
                "bad bytes left something"
            );
            continue;
        }
        let again = bench.server.endpoint().snapshot(id).unwrap();
        let mut copy = Bench::new("text");
        copy.server
            .endpoint()
            .restore(copy.now, id, &again)
            .expect("a snapshot does not restore");
        assert_eq!(
            copy.server.endpoint().session(id),
            bench.server.endpoint().session(id)
        );
        assert_eq!(
            copy.server.endpoint().session_value(id),
            bench.server.endpoint().session_value(id)
        );
        let head = |method| format!("{method} /mcp HTTP/1.1\r\nMcp-Session-Id: {id}");
        bench.request(
            &head("POST"),
            r#"{"jsonrpc":"2.0","id":1,"method":"tools/call"}"#,
            usize::MAX,
        );
        bench.request(&head("GET"), "", usize::MAX);
        for stream in [
            "00000000.0.c1",
            "00000000.0.c2",
            "00000000.0.l3",
            &format!("{id}.0.l1"),
        ] {
            bench.request(
                &format!("{}\r\nLast-Event-ID: {stream}.0", head("GET")),
                "",
                usize::MAX,
            );
        }
        // A restored pipe is open until its host says otherwise, as any pipe is.
        let endpoint = bench.server.endpoint();
        let mut owner = Caller::default();
        owner.principal = endpoint
            .session(id)
            .and_then(|info| info.principal())
            .map(Into::into);
        if let Some(pipe) = endpoint.pipe(id, Default::default(), owner) {
            endpoint.handle_disconnect(bench.now, pipe.exchange());
        }
        bench.close();
    }
}
