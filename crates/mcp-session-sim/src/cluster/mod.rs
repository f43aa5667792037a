//! Three nodes on one store, through partitions, pauses, crashes, evictions and lost messages.
//!
//! Each node is a real endpoint, `Ownership` and `Links`. The store is a model that takes a session over in
//! the same three steps as on Valkey. These promises are checked:
//!
//! - No two nodes may serve a session at the same time, and one that does serve it is its owner in the store.
//! - A call runs at most once, however often its client is told to try again.
//! - A client that resumes gets each event once and in order, and a replay gives just what it got.
//! - A session that was deleted stays so, and no other is lost unless the store evicted it.
//! - Once the faults stop, every call that can be resumed gets its outcome.

mod client;
mod node;
mod store;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::cluster::{Answer, Delivery, Key, Message, NodeId};

use self::client::Client;
use self::node::Node;
use self::store::{Job, Store};

const TERM: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(20);
/// The ticks that the clients get to finish in, once the faults have stopped.
const WIND_DOWN_TICKS: usize = 3000;

/// How often something happened, to show that the schedules reach it.
pub type Tally = BTreeMap<&'static str, u64>;

/// Plays the schedule that `seed` stands for and adds to `tally`. It panics at the first broken promise.
pub fn run(seed: u64, tally: &mut Tally) {
    World::new(seed, tally).play();
}

/// What every part of a run shares.
struct Context<'t> {
    now: Time,
    random: u64,
    /// Whether messages and operations can be late or lost.
    has_faults: bool,
    /// The IDs of the calls that have started on any node.
    started: BTreeSet<u64>,
    tally: &'t mut Tally,
}

impl Context<'_> {
    fn below(&mut self, limit: u64) -> u64 {
        // SplitMix64.
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % limit
    }

    fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
    }

    fn fault_one_in(&mut self, chances: u64) -> bool {
        self.has_faults && self.one_in(chances)
    }

    fn note(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }
}

/// A node, and what surrounds it.
struct Machine {
    node: Node,
    /// The node's store operation that is in progress.
    job: Option<Job>,
    inbox: VecDeque<(NodeId, Message)>,
    paused_until: Time,
    /// Until this time, the node reaches neither the store nor the other nodes.
    cut_off_until: Time,
}

struct World<'t> {
    cx: Context<'t>,
    store: Store,
    machines: [Machine; 3],
    clients: Vec<Client>,
    nodes_started: u64,
}

impl Machine {
    fn new(id: u64, cx: &mut Context<'_>) -> Self {
        Self {
            node: Node::new(NodeId(id), std::array::from_fn(|_| cx.below(256) as u8)),
            job: None,
            inbox: VecDeque::new(),
            paused_until: Time::EPOCH,
            cut_off_until: Time::EPOCH,
        }
    }
}

impl<'t> World<'t> {
    fn new(seed: u64, tally: &'t mut Tally) -> Self {
        let mut cx = Context {
            now: Time::EPOCH + Duration::from_secs(1),
            random: seed,
            has_faults: true,
            started: BTreeSet::new(),
            tally,
        };
        Self {
            machines: [0, 1, 2].map(|id| Machine::new(id, &mut cx)),
            clients: (0..=cx.below(3)).map(Client::new).collect(),
            store: Store::default(),
            nodes_started: 3,
            cx,
        }
    }

    fn play(mut self) {
        // Each schedule leaves some kinds of fault out, so that the others occur more often.
        let kinds = self.cx.below(64);
        for _ in 0..100 + self.cx.below(100) {
            let kind = self.cx.below(6);
            if self.cx.one_in(8) && kinds & (1 << kind) != 0 {
                self.disturb(kind);
            }
            let ticks = if self.cx.one_in(8) { 45 } else { 1 };
            self.tick(TICK * ticks);
        }
        self.cx.has_faults = false;
        for _ in 0..WIND_DOWN_TICKS {
            if self.clients.iter().all(Client::is_done) {
                return;
            }
            self.tick(TICK * 5);
        }
        panic!("the clients did not finish: {:#?}", self.clients);
    }

    fn disturb(&mut self, kind: u64) {
        let index = self.cx.below(3) as usize;
        let until = self.cx.now + TICK * self.cx.below(600) as u32;
        let machine = &mut self.machines[index];
        match kind {
            0 | 1 => machine.paused_until = until,
            2 => machine.cut_off_until = until,
            3 if self.cx.one_in(2) => machine.node.shut_down(self.cx.now),
            3 => self.restart(index),
            4 => machine.node.evict(self.cx.now),
            _ => self.store.evict(&mut self.cx),
        }
    }

    fn restart(&mut self, index: usize) {
        for client in &mut self.clients {
            client.handle_crash(index);
        }
        self.machines[index] = Machine::new(self.nodes_started, &mut self.cx);
        self.nodes_started += 1;
    }

    fn tick(&mut self, span: Duration) {
        self.cx.now = self.cx.now + span;
        for client in &mut self.clients {
            client.step(&mut self.cx, &self.store, &mut self.machines);
        }
        // Most store operations take less than a tick, so each tick runs several steps.
        for _ in 0..3 {
            for index in 0..3 {
                self.step_machine(index);
            }
        }
        self.check_single_owners();
    }

    fn step_machine(&mut self, index: usize) {
        let cx = &mut self.cx;
        let machine = &mut self.machines[index];
        let id = machine.node.id();
        let is_cut_off = cx.now < machine.cut_off_until;
        let is_paused = cx.now < machine.paused_until;
        // What a paused node has already sent still gets to the store.
        if let Some(job) = &mut machine.job {
            if is_cut_off || cx.fault_one_in(60) {
                *job = Job::Answered(Answer::Failed);
            } else if (!is_paused || cx.one_in(20)) && !cx.fault_one_in(4) {
                self.store.advance(cx, id, job);
            }
        }
        if is_paused || cx.fault_one_in(8) {
            return;
        }
        match machine.job.take() {
            Some(Job::Answered(answer)) => {
                if let Answer::Renewed(_) = answer {
                    self.store.acknowledge(id);
                }
                machine.node.handle_answer(cx, answer);
            }
            job => machine.job = job,
        }
        while let Some((from, message)) = machine.inbox.pop_front() {
            machine.node.handle_message(cx.now, from, &message);
        }
        machine.node.step(cx, &self.store, &mut self.clients);
        if let Some(operation) = machine.node.poll_operation(cx) {
            machine.job = Some(Job::Asked(operation));
        }
        if machine.node.has_left() {
            return self.restart(index);
        }
        while let Some((to, message)) = self.machines[index].node.poll_message() {
            let delivery = if is_cut_off {
                Delivery::Unreachable
            } else {
                self.carry(id, to, message)
            };
            self.machines[index].node.handle_delivery(to, delivery);
        }
    }

    fn carry(&mut self, from: NodeId, to: NodeId, message: Message) -> Delivery {
        let mut machines = self.machines.iter_mut();
        let Some(machine) = machines.find(|machine| machine.node.id() == to) else {
            return Delivery::Unreachable;
        };
        if self.cx.now < machine.cut_off_until || self.cx.fault_one_in(25) {
            self.cx.note("lost messages");
        } else {
            machine.inbox.push_back((from, message));
        }
        if self.cx.fault_one_in(40) {
            Delivery::Unknown
        } else {
            Delivery::Sent
        }
    }

    fn check_single_owners(&self) {
        for session in self.clients.iter().filter_map(Client::session) {
            let machines = self.machines.iter();
            let owners = machines.filter(|machine| machine.node.may_serve(self.cx.now, session));
            assert!(
                owners.count() <= 1,
                "{:?} has two owners",
                Key::from(session)
            );
        }
    }
}
