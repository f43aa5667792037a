//! A client that stays well under its fair share of every limit.

use mcp_session_core::server::{Call, Reply};
use serde_json::json;

use super::server::{self, Request, Server};
use crate::generate::Random;

/// How many notifications each of its calls sends.
const EVENTS: u64 = 5;

/// A call whose connection was cut after its first event.
struct CutCall {
    shard: usize,
    call: Call,
    cursor: String,
}

pub(super) struct Light {
    principal: String,
    session: String,
    cut_call: Option<CutCall>,
    /// Each session's finished calls are kept for replay, so the client opens a new session after a few.
    calls_in_session: usize,
}

impl Light {
    pub(super) fn open(server: &mut Server, principal: String) -> Self {
        server.protect(&principal);
        Self {
            session: open_session(server, &principal),
            principal,
            cut_call: None,
            calls_in_session: 0,
        }
    }

    pub(super) fn act(&mut self, server: &mut Server, random: &mut Random) {
        match random.below(8) {
            0 => self.finish(server),
            1 if self.cut_call.is_none() => self.start_cut_call(server),
            2 => {
                let ping = json!({ "jsonrpc": "2.0", "id": 1, "method": "ping" });
                let answer = fetch(server, self.request(Request::post(&self.principal, ping)));
                assert!(answer.contains(r#""result":{}"#), "{answer}");
            }
            _ => {}
        }
    }

    fn start_cut_call(&mut self, server: &mut Server) {
        if self.calls_in_session == 2 {
            let next = open_session(server, &self.principal);
            fetch(server, self.request(Request::delete(&self.principal)));
            self.session = next;
            self.calls_in_session = 0;
        }
        self.calls_in_session += 1;

        let request = self.request(Request::post(&self.principal, server::call(0)));
        let mut exchange = server
            .send(request)
            .expect("a light client's call is taken");
        let call = exchange.calls.remove(0);
        for step in 1..=EVENTS {
            let sent = server.progress(exchange.shard, &call, step, 0);
            assert_eq!(sent, Ok(()));
        }
        let written = server.read(&mut exchange);
        server.disconnect(exchange.shard, exchange.id);
        let cursor = written.lines().find_map(|line| line.strip_prefix("id: "));
        self.cut_call = Some(CutCall {
            shard: exchange.shard,
            call,
            cursor: cursor.expect("a priming event").into(),
        });
    }

    /// Resumes its call, if it has one, and checks that everything arrives.
    pub(super) fn finish(&mut self, server: &mut Server) {
        let Some(CutCall {
            shard,
            call,
            cursor,
        }) = self.cut_call.take()
        else {
            return;
        };
        server.respond(shard, &call, Reply::text("done"));
        let replayed = fetch(
            server,
            self.request(Request::get(&self.principal).after(&cursor)),
        );
        assert_eq!(
            replayed.matches("notifications/progress").count() as u64,
            EVENTS
        );
        assert!(replayed.contains(r#""text":"done""#), "{replayed}");
    }

    fn request(&self, request: Request) -> Request {
        request.session(Some(&self.session))
    }
}

fn open_session(server: &mut Server, principal: &str) -> String {
    let opened = server.send(Request::initialize(principal, 0));
    let mut exchange = opened.expect("a light client can open a session");
    server.read(&mut exchange);
    let initialized = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    let session = exchange.session.expect("a session ID");
    fetch(
        server,
        Request::post(principal, initialized).session(Some(&session)),
    );
    session
}

fn fetch(server: &mut Server, request: Request) -> String {
    let mut exchange = server.send(request).expect("a light client is not refused");
    server.read(&mut exchange)
}
