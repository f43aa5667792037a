//! The real client against nodes that have tasks and share a store, through cuts, crashes and lapsed leases.
//!
//! Each connection goes to any node. These promises are checked:
//!
//! - A tool starts at most once for each call, and asks its question at most once.
//! - A call whose client has heard of its task ends with its own result. If the task's node has crashed or lost
//!   its lease, it may end with the error that says so instead.
//! - Whoever asks for a task that has ended is told the same outcome, by any node and after any crash.
//! - Progress arrives in order, and all of it unless the client is told of a gap.
//! - Once the faults stop, every call ends, and nothing is left when the tasks have expired.

mod node;
mod store;
mod user;

use std::collections::BTreeMap;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::client::{self, Io};
use mcp_session_core::cluster::NodeId;
use mcp_session_core::server;
use mcp_session_core::tasks::{TaskId, TaskSettings};
use serde_json::Value;

use self::node::Node;
use self::store::Store;
use self::user::User;

const TICK: Duration = Duration::from_millis(100);
const FAULTY_TICKS: usize = 150;
/// The ticks that the calls get to finish in, once the faults have stopped.
const WIND_DOWN_TICKS: usize = 3000;

/// How often something happened, to show that the schedules reach it.
pub type Tally = BTreeMap<&'static str, u64>;

/// Plays the schedule that `seed` stands for and adds to `tally`. It panics at the first broken promise.
pub fn run(seed: u64, tally: &mut Tally) {
    let mut cx = Context {
        now: Time::EPOCH,
        random: seed,
        has_faults: true,
        calls: Vec::new(),
        outcomes: BTreeMap::new(),
        tally,
    };
    let world = World {
        nodes: [Node::new(&mut cx), Node::new(&mut cx)],
        store: Store::default(),
        user: User::new(&mut cx),
        links: Vec::new(),
        cx,
    };
    world.play();
}

/// What every part of a run shares.
struct Context<'t> {
    now: Time,
    random: u64,
    has_faults: bool,
    /// By the number that each call has as its argument.
    calls: Vec<CallRecord>,
    /// The first outcome that was given out for each task.
    outcomes: BTreeMap<TaskId, Value>,
    tally: &'t mut Tally,
}

#[derive(Default)]
struct CallRecord {
    /// How often its tool has started, and how often it has gone on after its question.
    runs: [u32; 2],
    task: Option<(TaskId, NodeId)>,
    /// The client has asked for its task, and so has heard of it.
    is_known: bool,
    /// Its task's node has crashed or lost its lease.
    may_have_died: bool,
}

impl Context<'_> {
    /// SplitMix64.
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    fn seed(&mut self) -> [u8; 32] {
        std::array::from_fn(|_| self.below(256) as u8)
    }

    fn fault_one_in(&mut self, odds: u64, name: &'static str) -> bool {
        let happens = self.has_faults && self.below(odds) == 0;
        if happens {
            self.note(name);
        }
        happens
    }

    fn note(&mut self, name: &'static str) {
        *self.tally.entry(name).or_default() += 1;
    }

    fn note_loss_of(&mut self, node: NodeId) {
        for call in &mut self.calls {
            call.may_have_died |= call.task.is_some_and(|(_, owner)| owner == node);
        }
    }
}

struct Link {
    client: client::ConnectionId,
    node: usize,
    server: server::ConnectionId,
}

struct World<'t> {
    cx: Context<'t>,
    nodes: [Node; 2],
    store: Store,
    user: User,
    links: Vec<Link>,
}

impl World<'_> {
    fn play(mut self) {
        while !self.user.is_connected() {
            self.cx.has_faults = false;
            self.tick();
        }
        self.cx.has_faults = true;
        for _ in 0..FAULTY_TICKS {
            if self.cx.below(12) == 0 {
                self.user.call(&mut self.cx);
            }
            self.break_something();
            self.tick();
        }
        self.cx.has_faults = false;
        for _ in 0..WIND_DOWN_TICKS {
            if self.user.is_done() {
                break;
            }
            self.tick();
        }
        assert!(self.user.is_done(), "a call never ended");
        // A `tasks/cancel` may still be on its way.
        for _ in 0..200 {
            self.tick();
        }

        self.cx.now = self.cx.now + 2 * TaskSettings::default().ttl;
        for _ in 0..100 {
            self.tick();
        }
        self.cx.now = self.cx.now + 2 * TaskSettings::default().ttl;
        self.tick();
        for node in &mut self.nodes {
            node.assert_empty();
        }
    }

    fn break_something(&mut self) {
        let index = self.cx.below(2) as usize;
        let id = self.nodes[index].id();
        if self.cx.fault_one_in(80, "crashes") {
            self.cut_where(|link| link.node == index);
            self.cx.note_loss_of(id);
            self.store.end_lease(id);
            self.nodes[index] = Node::new(&mut self.cx);
        }
        if self.cx.fault_one_in(60, "lapsed leases") {
            self.cx.note_loss_of(id);
            self.store.end_lease(id);
            let until = self.cx.now + 20 * TICK;
            self.nodes[index].lose_store_until(until);
        }
        if self.cx.fault_one_in(60, "restored clients") {
            self.cut_where(|_| true);
            self.user.save_and_restore(&mut self.cx);
        }
    }

    fn tick(&mut self) {
        self.cx.now = self.cx.now + TICK;
        self.user.tick(&mut self.cx);
        self.carry_requests();
        let [first, second] = &mut self.nodes;
        first.tick(&mut self.cx, &mut self.store, second);
        second.tick(&mut self.cx, &mut self.store, first);
        self.carry_responses();
    }

    fn carry_requests(&mut self) {
        let now = self.cx.now;
        while let Some(io) = self.user.client().poll_io() {
            match io {
                Io::Connect(client) if self.cx.fault_one_in(10, "refused connections") => {
                    self.user
                        .client()
                        .handle_closed(client, Some("refused"), now);
                }
                Io::Connect(client) => {
                    let node = self.cx.below(2) as usize;
                    let server = self.nodes[node].server().handle_accept(now, None);
                    self.links.push(Link {
                        client,
                        node,
                        server,
                    });
                    self.user.client().handle_connected(client, now);
                }
                Io::Send(client, bytes) => {
                    if let Some(link) = self.links.iter().find(|link| link.client == client) {
                        self.nodes[link.node]
                            .server()
                            .handle_input(now, link.server, &bytes);
                    }
                }
                Io::Close(client) => self.cut_where(|link| link.client == client),
            }
        }
    }

    fn carry_responses(&mut self) {
        let now = self.cx.now;
        let mut cut = Vec::new();
        for link in &self.links {
            let node = &mut self.nodes[link.node];
            let mut bytes = node.server().output(link.server).to_vec();
            node.server().handle_written(now, link.server, bytes.len());
            if self.cx.fault_one_in(15, "cuts") || node.has_closed(link.server) {
                bytes.truncate(self.cx.below(bytes.len() as u64 + 1) as usize);
                cut.push(link.client);
            }
            if !bytes.is_empty() {
                self.user.client().handle_data(link.client, &bytes, now);
            }
        }
        self.cut_where(|link| cut.contains(&link.client));
    }

    fn cut_where(&mut self, is_cut: impl Fn(&Link) -> bool) {
        let now = self.cx.now;
        for link in self.links.extract_if(.., |link| is_cut(link)) {
            self.nodes[link.node]
                .server()
                .handle_close(now, link.server);
            self.user
                .client()
                .handle_closed(link.client, Some("cut"), now);
        }
    }
}
