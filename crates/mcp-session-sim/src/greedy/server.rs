//! A host for one or several shards, which keeps the shared limits as the driver does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{
    Call, Caller, CancelReason, Config, EndReason, Endpoint, Event, ExchangeId, Gate, LimitCounts,
    Notification, Output, Progress, Refusal, Reply, RequestHead, SendError, Stats, Usage,
};
use serde_json::{Value, json};

pub(super) struct Request {
    method: &'static str,
    principal: String,
    headers: Vec<(&'static str, String)>,
    body: String,
}

impl Request {
    fn new(method: &'static str, principal: &str, body: String) -> Self {
        let headers = vec![
            ("content-type", "application/json".into()),
            ("accept", "application/json, text/event-stream".into()),
        ];
        Self {
            method,
            principal: principal.into(),
            headers,
            body,
        }
    }

    pub(super) fn post(principal: &str, message: Value) -> Self {
        Self::new("POST", principal, message.to_string())
    }

    pub(super) fn get(principal: &str) -> Self {
        Self::new("GET", principal, String::new())
    }

    pub(super) fn delete(principal: &str) -> Self {
        Self::new("DELETE", principal, String::new())
    }

    pub(super) fn initialize(principal: &str, pad: usize) -> Self {
        let params =
            json!({ "protocolVersion": "2025-11-25", "clientInfo": { "name": "x".repeat(pad) } });
        let message =
            json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params });
        Self::post(principal, message)
    }

    pub(super) fn session(mut self, id: Option<&str>) -> Self {
        self.headers
            .extend(id.map(|id| ("mcp-session-id", id.into())));
        self
    }

    pub(super) fn after(mut self, cursor: &str) -> Self {
        self.headers.push(("last-event-id", cursor.into()));
        self
    }
}

/// A call that runs until the simulation answers it.
pub(super) fn call(pad: usize) -> Value {
    let params = json!({ "name": "x".repeat(pad), "_meta": { "progressToken": 1 } });
    json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params })
}

pub(super) struct Exchange {
    pub(super) shard: usize,
    pub(super) id: ExchangeId,
    /// The calls that its request started.
    pub(super) calls: Vec<Call>,
    /// The session that its head named.
    pub(super) session: Option<String>,
}

pub(super) struct Server {
    gate: Arc<Gate>,
    shards: Vec<Endpoint>,
    now: Time,
    /// The shard for a request that names no session.
    pub(super) home: usize,
    /// The principals that must keep their sessions.
    protected: BTreeSet<String>,
    /// How many calls were cancelled when the limits were last enforced.
    displaced: usize,
}

impl Server {
    pub(super) fn new(count: usize) -> Self {
        let mut config = Config::new("sim", "1");
        let limits = &mut config.limits;
        limits.sessions = 32;
        limits.session_state_bytes = 4000;
        limits.total_session_state_bytes = 40_000;
        limits.calls = 64;
        limits.message_bytes = 6000;
        limits.buffered_bytes = 160_000;
        limits.stream_window = 20_000;
        limits.json_reply_bytes = 1000;
        limits.replay_bytes = 64_000;
        let gate = Arc::new(Gate::new(config, [0; 32]));
        let shard = |index| Endpoint::shard(gate.clone(), [index as u8; 32], index, count);
        Self {
            shards: (0..count).map(shard).collect(),
            gate,
            now: Time::EPOCH,
            home: 0,
            protected: BTreeSet::new(),
            displaced: 0,
        }
    }

    pub(super) fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub(super) fn protect(&mut self, principal: &str) {
        self.protected.insert(principal.into());
    }

    pub(super) fn send(&mut self, request: Request) -> Result<Exchange, Refusal> {
        self.now = self.now + Duration::from_millis(10);
        let headers = request
            .headers
            .iter()
            .map(|(name, value)| (*name, value.as_bytes()));
        let head = RequestHead::new(request.method, "/mcp", headers);
        let caller = Caller::new(request.principal);
        let mut request = self
            .gate
            .admit(self.now, head, request.body.as_bytes(), caller)?;
        let session = request.resolution().session();
        let shard = session.map_or(self.home, |id| id.shard(self.shards.len()));
        let opened = loop {
            let elsewhere = self.usage_besides(Some(shard));
            self.shards[shard].set_usage_elsewhere(elsewhere);
            let opened = self.shards[shard].handle_request(self.now, &mut request);
            let mut shards: Vec<_> = self.shards.iter_mut().collect();
            if opened.is_ok() || !Endpoint::make_room(self.now, &mut shards, shard) {
                break opened;
            }
        };
        let calls = self.follow_up();
        Ok(Exchange {
            shard,
            id: opened?,
            calls,
            session: None,
        })
    }

    /// Reads all the output that an exchange has ready.
    pub(super) fn read(&mut self, exchange: &mut Exchange) -> String {
        let mut body = Vec::new();
        loop {
            match self.shards[exchange.shard].poll_output(self.now, exchange.id, &mut body) {
                Output::Head(head) => {
                    let session = head.headers().find(|(name, _)| *name == "mcp-session-id");
                    exchange.session = session.map(|(_, id)| id.into());
                }
                Output::More => {}
                Output::Pending | Output::End => break,
            }
        }
        self.follow_up();
        String::from_utf8(body).expect("a body is text")
    }

    pub(super) fn progress(
        &mut self,
        shard: usize,
        call: &Call,
        step: u64,
        pad: usize,
    ) -> Result<(), SendError> {
        let (mut buffer, message) = (Vec::new(), "x".repeat(pad));
        let progress =
            Notification::progress(&mut buffer, call, Progress::new(step).message(&message));
        let sent =
            self.shards[shard].send(self.now, call.into(), &progress.expect("it has a token"));
        self.follow_up();
        sent
    }

    pub(super) fn respond(&mut self, shard: usize, call: &Call, reply: Reply) {
        let mut buffer = Vec::new();
        let outcome = self.gate.encode(self.now, call, Ok(reply), &mut buffer);
        let responded = self.shards[shard].respond(self.now, call.id(), outcome);
        assert!(
            responded.is_ok() || !self.is_protected(call.principal()),
            "{responded:?}"
        );
        self.follow_up();
    }

    pub(super) fn disconnect(&mut self, shard: usize, id: ExchangeId) {
        self.shards[shard].handle_disconnect(self.now, id);
        self.follow_up();
    }

    /// Checks that the shards together are within the ceilings.
    pub(super) fn check(&self) {
        let usage = self.usage_besides(None);
        let limits = &self.gate.config().limits;
        let mut ceilings = limits.ceilings();
        // A cancelled call keeps its request until its handler has stopped.
        ceilings.buffered_bytes += self.displaced * limits.message_bytes;
        assert!(usage.sessions <= ceilings.sessions, "{usage:?}");
        assert!(usage.calls <= ceilings.calls, "{usage:?}");
        assert!(!usage.exceeds_in_bytes(&ceilings), "{usage:?}");
    }

    pub(super) fn limits_reached(&self) -> LimitCounts {
        let stats = self.shards.iter().map(Endpoint::stats);
        stats
            .fold(Stats::default(), |sum, one| sum + one)
            .limits_reached
    }

    /// Enforces the limits, and returns the calls that have started.
    fn follow_up(&mut self) -> Vec<Call> {
        let mut shards: Vec<_> = self.shards.iter_mut().collect();
        Endpoint::enforce_limits(self.now, &mut shards);
        self.displaced = 0;
        let mut calls = Vec::new();
        for index in 0..self.shards.len() {
            while let Some(event) = self.shards[index].poll_event() {
                match event {
                    Event::Call(call) => calls.push(call),
                    Event::Cancelled(_, CancelReason::Displaced) => self.displaced += 1,
                    Event::SessionEnded(info, reason) if self.is_protected(info.principal()) => {
                        assert_eq!(reason, EndReason::Deleted);
                    }
                    _ => {}
                }
            }
        }
        calls
    }

    fn is_protected(&self, principal: Option<&str>) -> bool {
        principal.is_some_and(|name| self.protected.contains(name))
    }

    fn usage_besides(&self, left_out: Option<usize>) -> Usage {
        let mut usage = Usage::default();
        for (index, shard) in self.shards.iter().enumerate() {
            if Some(index) != left_out {
                usage = usage + shard.usage();
            }
        }
        usage
    }
}
