//! The core alone, with no sockets: `cargo bench -p core-benches`.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use mcp_session_core::jsonrpc::Payload;
use mcp_session_core::server::*;
use mcp_session_core::{Time, client};
use serde_json::json;
use testkit::{Request, rpc};

const NOW: Time = Time::EPOCH;
const TEXT_BYTES: [usize; 3] = [32, 64 << 10, 1 << 20];
const EVENT_COUNTS: [u32; 2] = [10, 100_000];

fn text(bytes: usize) -> String {
    "Zwölf \"Boxkämpfer\" jagen Eva.\n".repeat(bytes / 32)
}

/// A server and one connection, in a session.
struct Bench {
    server: Server,
    connection: ConnectionId,
    session: String,
    written: Vec<u8>,
}

impl Bench {
    fn new() -> Self {
        let mut server = Server::new(Config::new("bench", "1"), [0; 32]);
        let connection = server.handle_accept(NOW, None);
        let mut bench = Self {
            server,
            connection,
            session: String::new(),
            written: Vec::new(),
        };
        bench.exchange(&Request::post(&rpc::initialize(rpc::LATEST)).bytes());
        bench.session = bench.response().header("mcp-session-id").unwrap().into();
        bench
    }

    fn response(&self) -> testkit::Response {
        testkit::Response::parse(&self.written).unwrap()
    }

    /// Answers `echo`, and gives back any other call.
    fn exchange(&mut self, request: &[u8]) -> Option<Call> {
        self.written.clear();
        self.server.handle_input(NOW, self.connection, request);
        self.run()
    }

    fn run(&mut self) -> Option<Call> {
        let mut unanswered = None;
        while let Some(action) = self.server.poll(NOW) {
            match action {
                Action::Authenticate(id, _) => self.server.identify(NOW, id, Caller::default()),
                Action::Write(id) => {
                    self.written.extend_from_slice(self.server.output(id));
                    self.server.handle_written(NOW, id, usize::MAX);
                }
                Action::Event(Event::Call(call)) => {
                    match call.arguments().get("text").and_then(|text| text.string()) {
                        Some(text) => self
                            .server
                            .respond(NOW, &call, Ok(Reply::text(text.into_owned())))
                            .unwrap(),
                        None => unanswered = Some(call),
                    }
                }
                _ => {}
            }
        }
        unanswered
    }

    fn start_call(&mut self) -> Call {
        self.exchange(
            &Request::post(&rpc::call(1, "count", json!({})))
                .session(&self.session)
                .bytes(),
        )
        .unwrap()
    }

    fn send_events(&mut self, call: &Call, count: u32) {
        for step in 1..=count {
            while self.server.progress(NOW, call, Progress::new(step)) == Err(SendError::Blocked) {
                self.run();
            }
        }
        self.run();
    }

    /// A session that keeps a finished call of `count` events.
    fn with_log(count: u32) -> Self {
        let mut bench = Self::new();
        let call = bench.start_call();
        bench.send_events(&call, count);
        bench
            .server
            .respond(NOW, &call, Ok(Reply::empty()))
            .unwrap();
        bench.run();
        bench
    }
}

/// Times what `prepare` returns, at each size.
fn sized<S: Copy + std::fmt::Display + TryInto<u64>, F: FnMut()>(
    criterion: &mut Criterion,
    name: &str,
    sizes: &[S],
    unit: fn(u64) -> Throughput,
    prepare: impl Fn(S) -> F,
) {
    let mut group = criterion.benchmark_group(name);
    for &size in sizes {
        group.throughput(unit(size.try_into().unwrap_or_default()));
        group.bench_function(BenchmarkId::from_parameter(size), |bencher| {
            bencher.iter(prepare(size))
        });
    }
}

fn requests(criterion: &mut Criterion) {
    let gate = &Gate::new(Config::new("bench", "1"), [0; 32]);
    sized(
        criterion,
        "framing, by headers",
        &[2, 200],
        Throughput::Elements,
        |count| {
            let head = (2..count)
                .fold(Request::get(), |request, n| {
                    request.also(&format!("X-Field-{n}"), "4bf92f3577b34da6")
                })
                .bytes();
            move || {
                let mut connection = Connection::new(NOW, None);
                connection.receive(NOW, &head);
                assert!(matches!(connection.step(NOW, gate), Step::Authenticate(_)));
            }
        },
    );
    sized(
        criterion,
        "envelope",
        &TEXT_BYTES,
        Throughput::Bytes,
        |bytes| {
            let message = rpc::echo(1, &text(bytes)).to_string();
            move || _ = black_box(Payload::parse(message.as_str(), 128, 1).unwrap())
        },
    );
    sized(
        criterion,
        "resolution, by other query keys",
        &[0, 100],
        Throughput::Elements,
        |count| {
            let target = format!(
                "/sse?{}connection_id={}",
                "key=value&".repeat(count),
                Bench::new().session
            );
            let head = RequestHead::new("GET", &target, []);
            move || {
                assert!(
                    gate.admit(NOW, head.clone(), b"", Caller::default())
                        .unwrap()
                        .resolution()
                        .session()
                        .is_some()
                )
            }
        },
    );
    for (name, stateless) in [("call, stateless", true), ("call, in a session", false)] {
        sized(criterion, name, &TEXT_BYTES, Throughput::Bytes, |bytes| {
            let (mut bench, echo) = (Bench::new(), rpc::echo(1, &text(bytes)));
            let request = if stateless {
                Request::stateless(&echo)
            } else {
                Request::post(&echo).session(&bench.session)
            }
            .bytes();
            move || assert!(bench.exchange(&request).is_none() && bench.written.len() > bytes)
        });
    }
    // A head that is the same as the last one is not parsed again. One with a new ID from a gateway is.
    sized(
        criterion,
        "call, by different heads in turn",
        &[1, 2],
        |_| Throughput::Elements(1),
        |count| {
            let mut bench = Bench::new();
            let request = Request::post(&rpc::echo(1, &text(32))).session(&bench.session);
            let with_id = |id| {
                request
                    .clone()
                    .also("X-Request-Id", &format!("{id}"))
                    .bytes()
            };
            let requests = Vec::from_iter((0..count).map(with_id));
            let mut turns = (0..count).cycle();
            move || assert!(bench.exchange(&requests[turns.next().unwrap()]).is_none())
        },
    );
}

fn streams(criterion: &mut Criterion) {
    sized(
        criterion,
        "append and write",
        &[1, 10_000],
        Throughput::Elements,
        |count| {
            let mut bench = Bench::new();
            let call = bench.start_call();
            move || {
                bench.written.clear();
                bench.send_events(&call, count);
            }
        },
    );
    for (name, last_only) in [("replay all", false), ("replay the last of", true)] {
        sized(
            criterion,
            name,
            &EVENT_COUNTS,
            Throughput::Elements,
            |count| {
                let mut bench = Bench::with_log(count);
                let cursor = bench
                    .response()
                    .events()
                    .swap_remove(if last_only { count as usize } else { 0 })
                    .id
                    .unwrap();
                let resume = Request::get()
                    .session(&bench.session)
                    .after(&cursor)
                    .bytes();
                move || {
                    assert!(
                        bench.exchange(&resume).is_none() && bench.written.ends_with(b"0\r\n\r\n")
                    )
                }
            },
        );
    }
    sized(
        criterion,
        "snapshot",
        &EVENT_COUNTS,
        Throughput::Elements,
        |count| {
            let mut bench = Bench::with_log(count);
            let id = SessionId::parse(&bench.session).unwrap();
            move || _ = black_box(bench.server.endpoint().snapshot(id).unwrap())
        },
    );
}

/// Plays a 2026-07-28 server that answers each request with `events` progress notifications and a result.
fn answer(client: &mut client::Client, events: u32, id: u64) -> usize {
    while let Some(io) = client.poll_io() {
        match io {
            client::Io::Connect(connection) => client.handle_connected(connection, NOW),
            client::Io::Send(connection, _) => {
                let progress = rpc::notification(
                    "notifications/progress",
                    json!({ "progressToken": id, "progress": 1 }),
                );
                let result =
                    rpc::result(&id.into(), json!({ "supportedVersions": [rpc::STATELESS] }));
                let body = format!("data: {progress}\n\n").repeat(events as usize)
                    + &format!("data: {result}\n\n");
                let head = format!(
                    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                );
                [head, body]
                    .iter()
                    .for_each(|part| client.handle_data(connection, part.as_bytes(), NOW));
            }
            client::Io::Close(_) => {}
        }
    }
    std::iter::from_fn(|| client.poll_output()).count()
}

fn client_decoding(criterion: &mut Criterion) {
    sized(
        criterion,
        "client decoding",
        &[1, 1000],
        Throughput::Elements,
        |events| {
            let mut client = client::Client::new(
                "http://localhost/mcp",
                client::Config::default(),
                [0; 32],
                NOW,
            )
            .unwrap();
            let mut id = 1;
            answer(&mut client, 0, id);
            move || {
                id += 1;
                client.call(client::Request::new("x/count", ()).with_progress(), NOW);
                assert_eq!(answer(&mut client, events, id), events as usize + 1);
            }
        },
    );
}

criterion_group!(benches, requests, streams, client_decoding);
criterion_main!(benches);
