//! A client that sends each request to any node, and checks what it gets.

use mcp_session_core::cluster::Piece;
use mcp_session_core::server::{ResponseHead, SessionId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::store::Store;
use super::{Context, Machine};

/// How many progress events each call sends.
pub(super) const EVENTS: u64 = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) body: String,
    session: Option<String>,
    cursor: Option<String>,
}

impl Request {
    pub(super) fn session(&self) -> Option<SessionId> {
        SessionId::parse(self.session.as_ref()?)
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        [
            ("content-type", Some("application/json")),
            ("accept", Some("application/json, text/event-stream")),
            ("mcp-session-id", self.session.as_deref()),
            ("last-event-id", self.cursor.as_deref()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?.as_bytes())))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Head {
    status: u16,
    session: Option<String>,
}

impl Head {
    pub(super) fn encode(head: &ResponseHead) -> Vec<u8> {
        let mut headers = head.headers();
        let session = headers.find(|(name, _)| *name == "mcp-session-id");
        let head = Self {
            status: head.status(),
            session: session.map(|(_, id)| id.into()),
        };
        serde_json::to_vec(&head).unwrap()
    }

    /// A whole response that has no body.
    pub(super) fn only(status: u16) -> Piece {
        let session = None;
        Piece {
            head: serde_json::to_vec(&Self { status, session }).unwrap(),
            body: Vec::new(),
            is_last: true,
        }
    }
}

#[derive(Debug)]
enum State {
    Opening,
    Idle,
    Calling(Call),
    /// The client reads a finished call's stream again from the start.
    Replaying {
        first: Vec<Value>,
        again: Call,
    },
    Deleting,
    /// The client has deleted its session, and checks that the session does not come back.
    Deleted,
    Done,
}

#[derive(Debug, Default)]
struct Call {
    id: u64,
    first_cursor: Option<String>,
    cursor: Option<String>,
    messages: Vec<Value>,
}

/// A request whose response has not ended.
#[derive(Debug)]
struct Exchange {
    machine: usize,
    head: Option<Head>,
    body: String,
    has_ended: bool,
}

#[derive(Debug)]
pub(super) struct Client {
    index: usize,
    session: Option<String>,
    state: State,
    requests: u64,
    exchange: Option<Exchange>,
}

impl Client {
    pub(super) fn new(index: u64) -> Self {
        Self {
            index: index as usize,
            session: None,
            state: State::Opening,
            requests: 0,
            exchange: None,
        }
    }

    pub(super) fn session(&self) -> Option<SessionId> {
        SessionId::parse(self.session.as_ref()?)
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub(super) fn handle_crash(&mut self, machine: usize) {
        if let Some(exchange) = &mut self.exchange {
            exchange.has_ended |= exchange.machine == machine;
        }
    }

    pub(super) fn receive(&mut self, number: u64, piece: Piece) {
        if let Some(exchange) = &mut self.exchange
            && number == self.requests
        {
            if !piece.head.is_empty() {
                exchange.head = serde_json::from_slice(&piece.head).unwrap();
            }
            exchange.body += str::from_utf8(&piece.body).unwrap();
            exchange.has_ended = piece.is_last;
        }
    }

    pub(super) fn step(&mut self, cx: &mut Context<'_>, store: &Store, machines: &mut [Machine]) {
        if let Some(exchange) = self.exchange.take() {
            if !exchange.has_ended && !cx.fault_one_in(25) {
                self.exchange = Some(exchange);
                return;
            }
            let node = &mut machines[exchange.machine].node;
            node.handle_disconnect(cx.now, self.index, self.requests);
            self.handle_response(cx, store, exchange);
        }
        if let Some(request) = self.next_request(cx) {
            let machine = cx.below(3) as usize;
            self.requests += 1;
            let node = &mut machines[machine].node;
            node.handle_request(cx.now, self.index, self.requests, request);
            self.exchange = Some(Exchange {
                machine,
                head: None,
                body: String::new(),
                has_ended: false,
            });
        }
    }

    fn next_request(&mut self, cx: &mut Context<'_>) -> Option<Request> {
        if let State::Idle = self.state {
            if !cx.has_faults || cx.one_in(60) {
                self.state = State::Deleting;
            } else if cx.one_in(3) {
                self.state = State::Calling(Call {
                    id: self.requests * 10 + self.index as u64,
                    ..Call::default()
                });
            }
        }
        let post = |id: u64, method: &str, params: Value| {
            let body = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
            ("POST", body.to_string())
        };
        let mut cursor = None;
        let (method, body) = match &self.state {
            State::Idle | State::Done => return None,
            State::Opening => {
                let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {} });
                post(0, "initialize", params)
            }
            State::Calling(call) if call.cursor.is_none() => {
                let params = json!({ "name": "count", "_meta": { "progressToken": 1 } });
                post(call.id, "tools/call", params)
            }
            State::Calling(call) | State::Replaying { again: call, .. } => {
                cursor.clone_from(&call.cursor);
                ("GET", String::new())
            }
            State::Deleting => ("DELETE", String::new()),
            State::Deleted => post(0, "ping", json!({})),
        };
        Some(Request {
            method: method.into(),
            body,
            session: self.session.clone(),
            cursor,
        })
    }

    fn handle_response(&mut self, cx: &mut Context<'_>, store: &Store, exchange: Exchange) {
        let status = exchange.head.as_ref().map(|head| head.status);
        assert!(
            matches!(status, None | Some(200 | 404 | 500 | 503)),
            "{exchange:?} in {self:?}"
        );
        self.state = match (std::mem::replace(&mut self.state, State::Done), status) {
            (State::Opening, Some(200)) => {
                self.session = exchange.head.and_then(|head| head.session);
                State::Idle
            }
            (State::Deleting, Some(200 | 404)) if self.was_evicted(store) => State::Done,
            (State::Deleting, Some(200 | 404)) => State::Deleted,
            (State::Deleted, Some(200)) => panic!("a deleted session has come back"),
            (State::Deleted, Some(404)) if cx.has_faults => State::Deleted,
            (State::Deleted, Some(404)) => State::Done,
            (_, Some(404)) => {
                assert!(self.was_evicted(store), "a session has been lost");
                State::Done
            }
            (State::Calling(mut call), None | Some(200 | 500)) => {
                call.read(&exchange.body);
                call.next_state(cx)
            }
            (State::Replaying { first, mut again }, Some(200)) => {
                again.read(&exchange.body);
                if again.has_outcome() {
                    assert_eq!(again.messages, first, "a replay differs");
                    cx.note("calls that were replayed");
                    State::Idle
                } else {
                    State::Replaying { first, again }
                }
            }
            (state, _) => state,
        };
    }

    fn was_evicted(&self, store: &Store) -> bool {
        self.session()
            .is_some_and(|id| store.was_evicted(id.into()))
    }
}

impl Call {
    fn has_outcome(&self) -> bool {
        self.messages
            .last()
            .is_some_and(|last| last["id"] == self.id)
    }

    fn read(&mut self, body: &str) {
        for line in body.lines() {
            match line
                .split_once(':')
                .map(|(name, value)| (name, value.trim()))
            {
                Some(("id", cursor)) => {
                    self.first_cursor.get_or_insert_with(|| cursor.into());
                    self.cursor = Some(cursor.into());
                }
                Some(("data", data)) if !data.is_empty() => {
                    self.take(serde_json::from_str(data).unwrap());
                }
                _ => {}
            }
        }
    }

    fn take(&mut self, message: Value) {
        assert!(!self.has_outcome(), "{message} follows the outcome");
        let seen = self.messages.len() as u64;
        if message.get("result").is_some() {
            assert_eq!(seen, EVENTS, "events are missing");
        } else if message.get("error").is_none() {
            assert_eq!(message["params"]["progress"], seen + 1, "in {self:?}");
        }
        self.messages.push(message);
    }

    fn next_state(self, cx: &mut Context<'_>) -> State {
        if self.cursor.is_none() {
            // The call may have run, and cannot be resumed.
            return State::Idle;
        }
        if !self.has_outcome() {
            cx.note("resumes");
            return State::Calling(self);
        }
        State::Replaying {
            first: self.messages,
            again: Self {
                id: self.id,
                cursor: self.first_cursor,
                ..Self::default()
            },
        }
    }
}
