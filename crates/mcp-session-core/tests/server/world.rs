//! A server, its connections and a clock that moves only when a test says so.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use mcp_session_core::server::*;
use mcp_session_core::{LogLevel, Time};
use serde_json::json;
use testkit::{Request, Response, rpc};

pub(crate) const TICK: Duration = Duration::from_nanos(1);

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn start() -> Time {
    Time::EPOCH + seconds(1_800_000_000)
}

#[derive(Default)]
pub(crate) struct Wire {
    pub(crate) received: Vec<u8>,
    pub(crate) closed: bool,
    /// The peer reads nothing.
    stalled: bool,
}

pub(crate) struct World {
    pub(crate) server: Server,
    pub(crate) now: Time,
    pub(crate) peer: SocketAddr,
    pub(crate) wires: BTreeMap<ConnectionId, Wire>,
    /// Calls for the test to answer. `echo` is answered at once, and so is any method but `tools/call`.
    pub(crate) calls: VecDeque<Call>,
    pub(crate) events: Vec<Event>,
    pub(crate) handled: usize,
}

impl World {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::new("test", "1");
        config
            .capabilities
            .insert("tools".into(), json!({ "listChanged": true }));
        config
            .capabilities
            .insert("resources".into(), json!({ "subscribe": true }));
        change(&mut config);
        Self {
            server: Server::new(config, [1; 32]),
            now: start(),
            peer: ([127, 0, 0, 1], 50_000).into(),
            wires: BTreeMap::new(),
            calls: VecDeque::new(),
            events: Vec::new(),
            handled: 0,
        }
    }

    pub(crate) fn run(&mut self) {
        let now = self.now;
        while let Some(action) = self.server.poll(now) {
            match action {
                Action::Write(id) => self.write(id),
                Action::CloseWrite(id) | Action::Close(id) => self.wire(id).closed = true,
                Action::Authenticate(id, head) => {
                    self.server.identify(now, id, caller_of(&head));
                }
                Action::OtherPath(id, _, body) => {
                    self.server.answer(
                        now,
                        id,
                        mcp_session_core::server::Response::new(299).body("text/plain", body),
                    );
                }
                Action::Event(Event::Call(call)) => self.handle(call),
                Action::Event(event) => self.events.push(event),
                _ => {}
            }
        }
    }

    fn handle(&mut self, call: Call) {
        self.handled += 1;
        let returned = match (call.method(), call.name().as_deref()) {
            ("tools/call", Some("echo")) => Ok(Reply::text(
                call.arguments()
                    .get("text")
                    .and_then(|text| text.string())
                    .unwrap()
                    .into_owned(),
            )),
            ("tools/call", _) | (_, Some("test://guarded")) => {
                return self.calls.push_back(call.clone());
            }
            _ if call.params().get("left_to_the_test").is_some() => {
                return self.calls.push_back(call.clone());
            }
            ("tools/list", _) => Reply::json(&json!({ "tools": [] })),
            (other, _) => Err(mcp_session_core::RpcError::method_not_found(other)),
        };
        self.server.respond(self.now, &call, returned).unwrap();
    }

    fn write(&mut self, id: ConnectionId) {
        let wire = self.wires.entry(id).or_default();
        if !wire.stalled {
            wire.received.extend_from_slice(self.server.output(id));
            self.server.handle_written(self.now, id, usize::MAX);
        }
    }

    pub(crate) fn wire(&mut self, id: ConnectionId) -> &mut Wire {
        self.wires.entry(id).or_default()
    }

    /// Moves the clock, stopping at each deadline as a host would.
    pub(crate) fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(deadline) = self.server.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            self.run();
        }
        self.now = end;
    }

    pub(crate) fn connect(&mut self) -> ConnectionId {
        let id = self.server.handle_accept(self.now, Some(self.peer));
        self.run();
        id
    }

    pub(crate) fn feed(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.server.handle_input(self.now, id, bytes);
        self.run();
    }

    pub(crate) fn start(&mut self, request: Request) -> ConnectionId {
        let id = self.connect();
        self.feed(id, &request.bytes());
        id
    }

    /// The response so far.
    #[track_caller]
    pub(crate) fn seen(&mut self, id: ConnectionId) -> Response {
        self.run();
        Response::parse(&self.wire(id).received).expect("a head")
    }

    /// Sends `bytes` on a connection of their own, and closes it after what comes back at once.
    #[track_caller]
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> Response {
        let id = self.connect();
        self.feed(id, bytes);
        self.cut(id)
    }

    #[track_caller]
    pub(crate) fn fetch(&mut self, request: Request) -> Response {
        self.raw(&request.bytes())
    }

    /// Breaks a connection, and gives what had arrived.
    #[track_caller]
    pub(crate) fn cut(&mut self, id: ConnectionId) -> Response {
        let response = self.seen(id);
        self.hang_up(id);
        response
    }

    pub(crate) fn hang_up(&mut self, id: ConnectionId) {
        self.server.handle_close(self.now, id);
        self.run();
    }

    pub(crate) fn stall(&mut self, id: ConnectionId, stalled: bool) {
        self.wire(id).stalled = stalled;
        self.write(id);
        self.run();
    }

    /// Sends `initialize` and nothing more.
    pub(crate) fn half_open(&mut self, version: &str) -> String {
        self.fetch(Request::post(&rpc::initialize(version)))
            .header("mcp-session-id")
            .unwrap()
            .into()
    }

    pub(crate) fn open_at(&mut self, version: &str) -> String {
        let session = self.half_open(version);
        self.post(
            &session,
            &rpc::notification("notifications/initialized", json!({})),
        );
        session
    }

    pub(crate) fn open(&mut self) -> String {
        self.open_at(rpc::LATEST)
    }

    /// An initialized HTTP+SSE session: its stream and its ID.
    pub(crate) fn open_http_sse(&mut self, get: Request) -> (ConnectionId, String) {
        let principal = get
            .headers
            .iter()
            .find(|(name, _)| name == "Authorization")
            .cloned();
        let stream = self.start(get);
        let opened = self.seen(stream);
        let mut initialize =
            Request::post(&rpc::initialize("2024-11-05")).to(&opened.endpoint().unwrap());
        initialize.headers.extend(principal);
        assert_eq!(self.fetch(initialize).status, 202);
        (stream, opened.header("x-connection-id").unwrap().into())
    }

    #[track_caller]
    pub(crate) fn post(&mut self, session: &str, message: &serde_json::Value) -> Response {
        self.fetch(Request::post(message).session(session))
    }

    /// Starts a call that the test answers.
    #[track_caller]
    pub(crate) fn begin(&mut self, request: Request) -> (ConnectionId, Call) {
        let id = self.start(request);
        (id, self.calls.pop_front().expect("a call"))
    }

    #[track_caller]
    pub(crate) fn begin_in(&mut self, session: &str, id: u32) -> (ConnectionId, Call) {
        self.begin(Request::post(&slow(id)).session(session))
    }

    /// Sends progress with a message of `pad` bytes.
    pub(crate) fn try_progress(
        &mut self,
        call: &Call,
        step: u64,
        pad: usize,
    ) -> Result<(), SendError> {
        let sent = self.server.progress(
            self.now,
            call,
            Progress::new(step as f64).message(&"x".repeat(pad)),
        );
        self.run();
        sent
    }

    #[track_caller]
    pub(crate) fn progress(&mut self, call: &Call, steps: impl IntoIterator<Item = u64>) {
        steps
            .into_iter()
            .for_each(|step| self.try_progress(call, step, 0).unwrap());
    }

    pub(crate) fn log(
        &mut self,
        sender: Sender,
        level: LogLevel,
        data: impl serde::Serialize,
    ) -> Result<(), SendError> {
        let mut buffer = Vec::new();
        let sent = self.server.endpoint().send(
            self.now,
            sender,
            &Notification::log(&mut buffer, level, None, &data)?,
        );
        self.run();
        sent
    }

    /// Logs each number, outside any call.
    #[track_caller]
    pub(crate) fn tell(&mut self, session: &str, numbers: impl IntoIterator<Item = u64>) {
        numbers.into_iter().for_each(|number| {
            self.log(id_of(session).into(), LogLevel::Info, number)
                .unwrap()
        });
    }

    #[track_caller]
    pub(crate) fn reply(&mut self, call: &Call, reply: impl Into<Reply>) {
        self.server
            .respond(self.now, call, Ok(reply.into()))
            .unwrap();
        self.run();
    }

    #[track_caller]
    pub(crate) fn finish(&mut self, call: &Call) {
        self.reply(call, Reply::text("done"));
    }

    pub(crate) fn announce(&mut self, change: &Change) {
        self.server.endpoint().announce(self.now, change);
        self.run();
    }

    pub(crate) fn stats(&mut self) -> Stats {
        self.server.endpoint().stats()
    }

    pub(crate) fn is_live(&mut self, session: &str) -> bool {
        self.server.endpoint().session(id_of(session)).is_some()
    }

    pub(crate) fn gaps(&self) -> Vec<Option<u64>> {
        self.pick(|event| {
            if let Event::Gap(gap) = event {
                Some(gap.missed)
            } else {
                None
            }
        })
    }

    pub(crate) fn cancellations(&self) -> Vec<CancelReason> {
        self.pick(|event| {
            if let Event::Cancelled(_, reason) = event {
                Some(*reason)
            } else {
                None
            }
        })
    }

    pub(crate) fn endings(&self) -> Vec<EndReason> {
        self.pick(|event| {
            if let Event::SessionEnded(_, reason) = event {
                Some(*reason)
            } else {
                None
            }
        })
    }

    pub(crate) fn pick<T>(&self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.events.iter().filter_map(pick).collect()
    }

    /// No handler has run, and nothing is held.
    #[track_caller]
    pub(crate) fn assert_untouched(&mut self) {
        assert_eq!((self.handled, self.stats()), (0, Stats::default()));
    }
}

/// The token is the principal's name, and `X-Expires` says after how many seconds of the test it expires.
fn caller_of(head: &RequestHead) -> Caller {
    let mut caller = head.bearer_token().map(Caller::new).unwrap_or_default();
    if let Some(count) = head.header("x-expires") {
        caller.expires_at = Some(start() + seconds(count.parse().unwrap()));
    }
    caller
}

pub(crate) fn id_of(session: &str) -> SessionId {
    SessionId::parse(session).unwrap()
}

/// A call that stays open until the test answers it.
pub(crate) fn slow(id: u32) -> serde_json::Value {
    rpc::call(id, "slow", json!({}))
}
