//! One greedy client beside a few light ones, on a server with small limits and one or several shards.
//!
//! The greedy client fills every shared limit in a random order. Each light client stays under its fair share,
//! and must be unharmed: it keeps its session and its replay, is never refused, and has no call cancelled.

mod light;
mod server;

use mcp_session_core::server::{Call, ExchangeId, LimitCounts, Reply};
use serde_json::{Value, json};

use self::light::Light;
use self::server::{Exchange, Request, Server};
use crate::generate::Random;

const GREEDY: &str = "greedy";

/// Plays the run that `seed` stands for, and panics if a light client is harmed or a ceiling is passed.
/// Returns how often each limit was reached.
pub fn run(seed: u64) -> LimitCounts {
    let mut random = Random::new(seed);
    let mut server = Server::new(1 << random.below(3));
    let mut lights: Vec<_> = (0..=random.below(3))
        .map(|number| Light::open(&mut server, format!("light{number}")))
        .collect();
    let mut greedy = Greedy::default();

    for _ in 0..40 {
        // The greedy client repeats one kind of action, so that it reaches a limit.
        let habit = random.below(9);
        for _ in 0..=random.below(12) {
            server.home = random.below(server.shard_count());
            greedy.act(&mut server, habit, &mut random);
            let light = random.below(lights.len());
            lights[light].act(&mut server, &mut random);
            server.check();
        }
    }
    for light in &mut lights {
        light.finish(&mut server);
    }
    server.check();
    server.limits_reached()
}

#[derive(Default)]
struct Greedy {
    sessions: Vec<String>,
    /// Its handlers that have not returned, cancelled or not, with their shards.
    calls: Vec<(usize, Call)>,
    unread: Vec<(usize, ExchangeId)>,
}

impl Greedy {
    fn act(&mut self, server: &mut Server, habit: usize, random: &mut Random) {
        let size = [0, 300, 3000][random.below(3)];
        let session = random.pick(&self.sessions).cloned();
        let in_session =
            |message: Value| Request::post(GREEDY, message).session(session.as_deref());
        match habit {
            0 => {
                let opened = self.read(server, Request::initialize(GREEDY, size));
                self.sessions.extend(opened);
            }
            1 => {
                let opened = self.read(server, Request::initialize(GREEDY, size));
                self.leave_unread(server, Request::get(GREEDY).session(opened.as_deref()));
            }
            2 => self.leave_unread(
                server,
                Request::post(GREEDY, vec![server::call(size / 10); 10].into()),
            ),
            3 => self.leave_unread(server, in_session(server::call(size))),
            4 => self.flood(server, size),
            5 => self.read_result(server, in_session(server::call(0))),
            6 => {
                if let Some((shard, call)) = random.take(&mut self.calls) {
                    server.respond(shard, &call, Reply::text("x".repeat(size)));
                }
            }
            7 => {
                if let Some((shard, id)) = random.take(&mut self.unread) {
                    server.disconnect(shard, id);
                }
            }
            _ => {
                let initialized =
                    json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
                self.read(server, in_session(initialized));
            }
        }
    }

    /// Sends a request and reads its response. Returns the session that it opened.
    fn read(&mut self, server: &mut Server, request: Request) -> Option<String> {
        let mut exchange = server.send(request).ok()?;
        server.read(&mut exchange);
        exchange.session
    }

    fn leave_unread(&mut self, server: &mut Server, request: Request) {
        if let Ok(Exchange {
            shard, id, calls, ..
        }) = server.send(request)
        {
            self.unread.push((shard, id));
            self.calls
                .extend(calls.into_iter().map(|call| (shard, call)));
        }
    }

    /// Each running call sends progress that nobody reads.
    fn flood(&mut self, server: &mut Server, size: usize) {
        for (shard, call) in &self.calls {
            // The window may be full, or the call cancelled.
            let _ = server.progress(*shard, call, 1, size);
        }
    }

    /// Reads a result that is large enough to be kept for replay.
    fn read_result(&mut self, server: &mut Server, request: Request) {
        let Ok(mut exchange) = server.send(request) else {
            return;
        };
        for call in &exchange.calls {
            server.respond(exchange.shard, call, Reply::text("x".repeat(3000)));
        }
        server.read(&mut exchange);
    }
}
