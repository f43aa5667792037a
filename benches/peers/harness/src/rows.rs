//! The rows of the table: what each sends, to whom, and its target.

use crate::server::Program::{self, Floor, Litemcp, Ours, Rmcp, Small, Turbomcp};

/// How the calls of a workload reach the server.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Stateless,
    /// Streamable HTTP, taking turns in this many sessions.
    Sessions(usize),
    /// HTTP+SSE, with a session for each connection.
    Legacy,
    /// One session on standard input and output. `connections` counts the calls in flight.
    Stdio,
    /// The same on a WebSocket.
    WebSocket,
    /// A measured client's session behind TLS.
    Https {
        is_proxied: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    SmallEcho,
    Echo {
        bytes: usize,
    },
    NestedEcho,
    /// The same arguments, for a tool whose large schema checks them all.
    CheckedEcho,
    GatewayEcho,
    /// With an access token that the server has to accept.
    TokenEcho,
    /// A call that becomes a task, and the requests for its result.
    Task,
    Count {
        n: u32,
        interval_ms: u32,
    },
    /// With made-up tools added to the demo's, until there are this many.
    List {
        at_least: usize,
    },
    /// One change, announced to every session's open GET.
    Broadcast,
    /// A GET that replays the last `behind` of a finished call's `logged` events, and its result.
    Resume {
        logged: u32,
        behind: u32,
    },
    Handshake,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    /// Server CPU time for each of this many parts of an operation.
    Cpu {
        parts: u32,
    },
    /// Valkey's share of that.
    ValkeyCpu {
        parts: u32,
    },
    /// The CPU time of the program's client, which calls mcp-session's server.
    ClientCpu {
        parts: u32,
    },
    MedianLatency,
    /// The p99 of calls that are due each millisecond, while another client echoes 30 MiB again and again.
    TailLatency,
    /// From starting the program until it has answered a call.
    StartUp,
    /// The whole process's resident memory after the load.
    Resident,
    /// How many of this many parts of an operation are done in a second.
    Rate {
        parts: u32,
    },
    /// From the death of a session's owner until another node has answered a call in it.
    TakeOver,
    /// Resident memory for each session, with no operation made.
    IdleMemory {
        open_get: bool,
    },
}

/// Where mcp-session keeps its sessions.
#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Memory,
    File,
    Valkey,
    /// Valkey, with the sessions on one node and the calls sent to another.
    Relayed,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Workload {
    pub dialect: Dialect,
    pub operation: Operation,
    pub metric: Metric,
    pub connections: usize,
    pub server_threads: usize,
    /// Measure just this second of the server's life under load, counting from 1.
    pub second: Option<u64>,
    pub store: Store,
}

/// What a row's figure for mcp-session is compared with.
#[derive(Clone, Copy)]
pub enum Baseline {
    BetterPeer,
    Peer(Program),
    /// Its own figure in the row of this name.
    Row(&'static str),
}

#[derive(Clone, Copy)]
pub struct Row {
    pub set: &'static str,
    pub name: &'static str,
    pub title: &'static str,
    pub workload: Workload,
    /// The first is mcp-session's.
    pub programs: &'static [Program],
    /// Further flags for mcp-session's server, or for its client in a row that measures that.
    pub flags: &'static [&'static str],
    pub baseline: Baseline,
    /// The least that baseline ÷ mcp-session may be.
    pub target: Option<f64>,
}

impl Row {
    fn target(self, times: f64) -> Self {
        Self {
            target: Some(times),
            ..self
        }
    }

    fn flags(self, flags: &'static [&'static str]) -> Self {
        Self { flags, ..self }
    }

    fn against(self, baseline: Baseline) -> Self {
        Self { baseline, ..self }
    }

    fn only(self, programs: &'static [Program]) -> Self {
        Self { programs, ..self }
    }
}

/// A cost counts as flat if it keeps this ratio to its first value, which allows for noise.
const FLAT: f64 = 0.85;
/// A cost is near the floor if it is at most 1.15 times that.
const NEAR_FLOOR: f64 = 0.87;

#[rustfmt::skip]
pub fn all() -> Vec<Row> {
    use {Dialect::*, Operation::*};

    let in_set = |set| move |name, title, workload| Row {
        set, name, title, workload,
        programs: &[Ours, Rmcp, Turbomcp, Floor], flags: &[], baseline: Baseline::BetterPeer, target: None,
    };
    let (main, wide, flat, stacks) = (in_set("main"), in_set("wide"), in_set("flat"), in_set("stacks"));

    let stateless = Workload {
        dialect: Stateless, operation: SmallEcho, metric: Metric::Cpu { parts: 1 },
        connections: 64, server_threads: 1, second: None, store: Store::Memory,
    };
    let sessions = |count| Workload { dialect: Sessions(count), ..stateless };
    let session = sessions(64);
    let of = |operation| Workload { operation, ..stateless };
    let echo = |bytes, connections| Workload { connections, ..of(Echo { bytes }) };
    let events = |dialect| Workload {
        dialect, connections: 16, metric: Metric::Cpu { parts: 1000 }, ..of(Count { n: 1000, interval_ms: 0 })
    };
    let idle = |open_get| Workload { metric: Metric::IdleMemory { open_get }, connections: 16, ..sessions(10_000) };
    let round_trip = Workload { metric: Metric::MedianLatency, connections: 1, ..stateless };
    let waiting = Workload { connections: 256, dialect: Sessions(256), ..of(Count { n: 1, interval_ms: 5 }) };
    // Calls with events are the ones that fill the replay buffers.
    let second = |n| Workload { second: Some(n), operation: Count { n: 10, interval_ms: 0 }, ..session };
    let stdio = |connections| Workload { dialect: Stdio, connections, ..stateless };
    let store = |name, title, store, workload| in_set("store")(name, title, Workload { store, ..workload }).only(&[Ours]);
    let like_memory = |row: Row| row.against(Baseline::Row("memory")).target(0.667);
    let flow = Workload { metric: Metric::Rate { parts: 1000 }, ..events(Sessions(16)) };
    let in_valkey = |parts, workload| Workload { metric: Metric::ValkeyCpu { parts }, ..workload };
    let one_event = Workload { operation: Count { n: 1, interval_ms: 0 }, ..session };
    let alone = |metric| Workload { metric, connections: 1, ..sessions(1) };
    let list = |at_least| Workload { connections: 16, ..of(List { at_least }) };
    let broadcast = Workload { operation: Broadcast, metric: Metric::Cpu { parts: 10_000 }, ..sessions(10_000) };
    let resume = |logged, behind, parts| Workload {
        operation: Resume { logged, behind }, metric: Metric::Cpu { parts }, connections: 4, ..sessions(4)
    };
    let client = |name, title, workload: Workload| {
        let parts = if let Count { n, .. } = workload.operation { n } else { 1 };
        in_set("client")(name, title, Workload { metric: Metric::ClientCpu { parts }, ..workload })
            .only(&[Ours, Rmcp]).against(Baseline::Peer(Rmcp))
    };
    let floor = |name, title, workload| {
        main(name, title, workload).only(&[Ours, Floor]).against(Baseline::Peer(Floor)).target(NEAR_FLOOR)
    };
    let lite = |name, title, workload| {
        in_set("lite")(name, title, workload).only(&[Small, Litemcp]).against(Baseline::Peer(Litemcp)).target(1.0)
    };
    let start_up = Workload { metric: Metric::StartUp, connections: 1, ..stateless };
    let resident = |connections| Workload { metric: Metric::Resident, connections, ..stateless };
    let tail = |name, title, dialect| {
        let workload = Workload { dialect, metric: Metric::TailLatency, connections: 1, server_threads: 2, ..stateless };
        in_set("tails")(name, title, workload).only(&[Ours, Rmcp, Turbomcp])
    };
    let https = |name, title, is_proxied| client(name, title, Workload { dialect: Https { is_proxied }, ..session });
    let (smol, std): (&[_], &[_]) = (&["--runtime", "smol"], &["--runtime", "std"]);
    let anonymous = |name, title| in_set("oauth")(name, title, stateless).only(&[Ours]);
    let with_token = |name, title, baseline| {
        in_set("oauth")(name, title, of(TokenEcho)).only(&[Ours]).against(Baseline::Row(baseline)).target(0.834)
    };

    vec![
        main("stateless", "small call, stateless", stateless).target(3.0),
        main("session", "small call in a session", session).target(3.5),
        main("handshake", "handshake and DELETE", of(Handshake)),
        floor("stateless-floor", "small call, stateless, against the floor", stateless),
        floor("session-floor", "small call in a session, against the floor", session),
        floor("handshake-floor", "handshake and DELETE, against the floor", of(Handshake)),
        main("events", "streamed event, stateless", events(Stateless)).target(14.0),
        main("events-session", "streamed event in a session", events(Sessions(16))).target(12.0),
        main("echo-64k", "echo of 64 KiB", echo(64 << 10, 16)).target(3.0),
        main("echo-1m", "echo of 1 MiB", echo(1 << 20, 4)).target(2.5),
        main("round-trip", "round trip, p50", round_trip),
        main("idle", "idle session", idle(false)).target(1.5),
        main("idle-get", "idle session with an open GET", idle(true)).target(8.0),
        main("smol", "small call on smol, stateless", stateless).flags(smol).target(2.5),
        main("smol-session", "small call on smol, in a session", session).flags(smol).target(3.0),
        main("std", "small call on std, stateless", stateless).flags(std).target(2.2),
        main("std-session", "small call on std, in a session", session).flags(std).target(2.7),
        main("threads", "small call in a session, two threads", Workload { server_threads: 2, ..session })
            .against(Baseline::Row("session")).target(0.91),

        // litemcp has no sessions or events, and refuses a message of 1 MiB.
        lite("lite-call", "small call, stateless", stateless),
        lite("lite-64k", "echo of 64 KiB", echo(64 << 10, 16)),
        lite("lite-trip", "round trip, p50", round_trip),
        lite("lite-start", "start-up, to the first reply", start_up),
        lite("lite-memory", "RSS with one connection", resident(1)),
        lite("lite-memory-64", "RSS with 64 connections", resident(64)),

        // Neither peer serves HTTP+SSE.
        wide("legacy", "small call over HTTP+SSE", Workload { dialect: Legacy, ..stateless }).only(&[Ours, Floor]),
        wide("nested", "2 KiB of nested arguments", of(NestedEcho)),
        wide("headers", "2 KiB token and 21 more headers", of(GatewayEcho)),
        wide("waiting", "call that waits 5 ms and sends an event", waiting),
        wide("list", "tools/list", list(0)),
        wide("list-200", "tools/list of 200 tools", list(200)),
        wide("broadcast", "notification in a broadcast to 10,000", broadcast).only(&[Ours, Floor]),
        wide("resume", "resume 10 events back, of 20", resume(20, 10, 1)).only(&[Ours]),
        // More than the 16 MiB that a session retains.
        wide("resume-full", "resume 10 events back, in a full log", resume(200_000, 10, 1))
            .only(&[Ours]).against(Baseline::Row("resume")).target(FLAT),
        wide("replay", "event replayed from 100,000 back", resume(200_000, 100_000, 100_000)).only(&[Ours]),
        wide("schema", "2 KiB of arguments under a large, nested schema", of(CheckedEcho))
            .flags(&["--large-schema"]).only(&[Ours]).against(Baseline::Row("nested")),
        wide("websocket", "small call on a WebSocket, 16 in flight", Workload { dialect: WebSocket, ..stdio(16) })
            .only(&[Ours]),
        wide("task", "task, and the request for its result", of(Task)).only(&[Ours]),
        wide("start-up", "start-up, to the first reply", start_up),

        tail("tail", "p99 of small calls beside 30 MiB echoes", Stateless),
        tail("tail-smol", "p99 beside 30 MiB echoes, on smol", Stateless).flags(smol),
        tail("tail-std", "p99 beside 30 MiB echoes, on std", Stateless).flags(std),
        tail("tail-axum", "p99 beside 30 MiB echoes, through axum", Stateless).flags(&["--host", "axum"]),
        tail("tail-websocket", "p99 beside 30 MiB echoes on a WebSocket", WebSocket).only(&[Ours]),

        flat("sessions-100", "small call among 100 sessions", sessions(100)),
        // rmcp would need gigabytes.
        flat("sessions-100k", "small call among 100,000 sessions", sessions(100_000))
            .only(&[Ours, Turbomcp, Floor]).against(Baseline::Row("sessions-100")).target(FLAT),
        flat("second-1", "call with 10 events, first second", second(1)),
        flat("second-60", "call with 10 events, sixtieth second", second(60))
            .against(Baseline::Row("second-1")).target(FLAT),

        client("client", "client's small call, stateless", stateless).target(2.0),
        client("client-session", "client's small call in a session", session).target(2.0),
        client("client-events", "client's event, stateless", events(Stateless)).target(2.0),
        client("client-resumable", "client's event in a session", events(Sessions(1))).target(2.0),
        client("client-single", "client's small call, one at a time", Workload { connections: 1, ..session }),
        client("client-1m", "client's echo of 1 MiB", echo(1 << 20, 4)).target(2.0),
        client("client-smol", "client's small call on smol", session).flags(smol).target(2.0),
        client("client-std", "client's small call on std", session).flags(std).target(2.0),
        client("client-std-single", "client's small call on std, one at a time", Workload { connections: 1, ..session })
            .flags(std),
        https("client-https", "client's small call over HTTPS", false),
        https("client-proxy", "client's small call over HTTPS, through a proxy", true),

        stacks("axum", "small call through axum", stateless).flags(&["--host", "axum"]).target(2.0),
        stacks("rmcp-handler", "small call to an rmcp handler", stateless)
            .flags(&["--handler", "rmcp"]).against(Baseline::Peer(Rmcp)).target(1.5),
        stacks("rmcp-session", "small call to an rmcp handler, in a session", session)
            .flags(&["--handler", "rmcp"]).against(Baseline::Peer(Rmcp)).target(1.5),
        stacks("axum-events", "streamed event through axum", events(Stateless)).flags(&["--host", "axum"]),
        stacks("axum-1m", "echo of 1 MiB through axum", echo(1 << 20, 4)).flags(&["--host", "axum"]),
        stacks("rmcp-events", "streamed event from an rmcp handler", events(Stateless))
            .flags(&["--handler", "rmcp"]).against(Baseline::Peer(Rmcp)).target(2.0),
        stacks("rmcp-1m", "echo of 1 MiB by an rmcp handler", echo(1 << 20, 4))
            .flags(&["--handler", "rmcp"]).against(Baseline::Peer(Rmcp)),
        stacks("stdio", "small call over stdio, one at a time", stdio(1))
            .only(&[Ours, Rmcp]).against(Baseline::Peer(Rmcp)).target(2.0),
        stacks("stdio-16", "small call over stdio, 16 in flight", stdio(16))
            .only(&[Ours, Rmcp]).against(Baseline::Peer(Rmcp)).target(2.0),

        anonymous("anonymous", "anonymous call"),
        with_token("token", "call with a token that was seen before", "anonymous"),
        anonymous("anonymous-smol", "anonymous call on smol").flags(smol),
        with_token("token-smol", "call with such a token on smol", "anonymous-smol").flags(smol),
        anonymous("anonymous-std", "anonymous call on std").flags(std),
        with_token("token-std", "call with such a token on std", "anonymous-std").flags(std),
        anonymous("anonymous-axum", "anonymous call through axum").flags(&["--host", "axum"]),
        with_token("token-axum", "call with such a token through axum", "anonymous-axum").flags(&["--host", "axum"]),

        store("memory", "small call in a session, no store", Store::Memory, session),
        like_memory(store("file", "small call in a session, in a file", Store::File, session)),
        like_memory(store("valkey", "small call in a session, in Valkey", Store::Valkey, session)),
        store("relayed", "small call through another node", Store::Relayed, session).against(Baseline::Row("memory")).target(0.333),
        store("relayed-share", "Valkey's share of a small call through another node", Store::Relayed, in_valkey(1, session)),
        store("handshake-share", "Valkey's share of a handshake and DELETE", Store::Valkey, in_valkey(1, of(Handshake))),
        store("progress-share", "Valkey's share of a call with one event", Store::Valkey, in_valkey(1, one_event)),
        store("event-share", "Valkey's share of one event of a burst", Store::Valkey, in_valkey(1000, flow)),
        store("memory-events", "events, no store", Store::Memory, flow),
        store("file-events", "events, in a file", Store::File, flow),
        store("valkey-events", "events, in Valkey", Store::Valkey, flow),
        store("relayed-events", "events through another node", Store::Relayed, flow),
        store("owner-trip", "round trip to the owner, p50", Store::Valkey, alone(Metric::MedianLatency)),
        store("relayed-trip", "round trip through another node, p50", Store::Relayed, alone(Metric::MedianLatency)),
        store("take-over", "take-over from a killed node", Store::Relayed, alone(Metric::TakeOver)),
    ]
}
