//! Measures `mcp-session serve` and other bridges, each in front of the demo server on stdio.

use std::{
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{
    PATIENCE, load,
    rows::{Dialect, Metric, Operation, Store, Workload},
    server::{Cores, Server},
};

/// Each bridge's name and arguments. Those of the rivals start with the program, within their folder.
const BRIDGES: [(&str, &str); 5] = [
    (
        "mcp-session",
        "serve --listen 127.0.0.1:PORT --max-children 100 -- CHILD --stdio",
    ),
    (
        "supergateway",
        "node_modules/.bin/supergateway --port PORT --outputTransport streamableHttp --stateful --logLevel none --stdio CHILD_LINE",
    ),
    (
        "npm mcp-proxy",
        "node_modules/.bin/mcp-proxy --host 127.0.0.1 --port PORT -- CHILD --stdio",
    ),
    (
        "PyPI mcp-proxy",
        "mcp-proxy/bin/mcp-proxy --host 127.0.0.1 --port PORT --log-level ERROR -- CHILD --stdio",
    ),
    (
        "mcp-stdio",
        "mcp-stdio/bin/mcp-stdio serve --host 127.0.0.1 --port PORT -- CHILD --stdio",
    ),
];

const SMALL_CALL: Workload = Workload {
    dialect: Dialect::Sessions(4),
    operation: Operation::SmallEcho,
    metric: Metric::Cpu { parts: 1 },
    connections: 4,
    server_threads: 1,
    second: None,
    store: Store::Memory,
};

const AMONG_MANY: Workload = Workload {
    dialect: Dialect::Sessions(100),
    ..SMALL_CALL
};

/// Each row's title and workload, and how many times cheaper than the best rival mcp-session is to be.
const ROWS: [(&str, Workload, f64); 5] = [
    ("small call", SMALL_CALL, 10.0),
    ("small call among 100 sessions", AMONG_MANY, 10.0),
    (
        "progress event",
        Workload {
            operation: Operation::Count {
                n: 1000,
                interval_ms: 0,
            },
            metric: Metric::Cpu { parts: 1000 },
            ..SMALL_CALL
        },
        20.0,
    ),
    (
        "echo of 64 KiB",
        Workload {
            operation: Operation::Echo { bytes: 64 << 10 },
            ..SMALL_CALL
        },
        5.0,
    ),
    (
        "round trip, p50",
        Workload {
            dialect: Dialect::Sessions(1),
            metric: Metric::MedianLatency,
            connections: 1,
            ..SMALL_CALL
        },
        5.0,
    ),
];
const MEMORY_TARGET_MIB: f64 = 12.0;

/// Where the programs are.
pub struct Programs<'a> {
    pub ours: &'a Path,
    pub rivals: &'a Path,
    pub child: &'a Path,
}

/// The measurements of one row, for each bridge.
type Figures = [Vec<f64>; BRIDGES.len()];

/// Prints the table.
pub async fn run(
    programs: &Programs<'_>,
    rounds: u32,
    duration: Duration,
    cores: &Cores,
) -> Result<()> {
    let mut costs: [Figures; ROWS.len()] = Default::default();
    let mut memory: [Figures; ROWS.len()] = Default::default();
    for round in 1..=rounds {
        for (row, (title, workload, _)) in ROWS.into_iter().enumerate() {
            for (bridge, (name, _)) in BRIDGES.into_iter().enumerate() {
                eprint!("round {round}/{rounds}  {title:16} {name:15}");
                let mut server = programs.start(bridge, cores)?;
                let measuring = load::measure(&mut server, workload, duration, 0);
                match tokio::time::timeout(PATIENCE, measuring).await? {
                    Ok(sample) => {
                        eprintln!("{sample}");
                        costs[row][bridge].push(sample.figure);
                        memory[row][bridge].push(server.resident_bytes()? / f64::from(1 << 20));
                    }
                    // Some rivals pass no progress on.
                    Err(error) if bridge > 0 => eprintln!("failed: {error:#}"),
                    Err(error) => return Err(error.context(server.log_tail())),
                }
            }
        }
    }

    println!(
        "| | {} | Against the best | Target |",
        BRIDGES.map(|(name, _)| name).join(" | ")
    );
    println!("|---|{}", "--:|".repeat(BRIDGES.len() + 2));
    for ((title, _, target), figures) in ROWS.into_iter().zip(costs) {
        print_row(&format!("{title}, µs"), figures, &format!("{target}×"))?;
    }
    let [small_calls, among_many, ..] = memory;
    print_row(
        "RSS, MiB",
        small_calls,
        &format!("under {MEMORY_TARGET_MIB}"),
    )?;
    print_row("RSS with 100 sessions, MiB", among_many, "")
}

fn print_row(title: &str, figures: Figures, target: &str) -> Result<()> {
    let medians = figures.map(load::median);
    let ours = medians[0].context("mcp-session has no figure")?;
    let best = medians[1..]
        .iter()
        .flatten()
        .copied()
        .reduce(f64::min)
        .context("no rival has a figure")?;
    let cells =
        medians.map(|median| median.map_or("fails".into(), |median| format!("{median:.1}")));
    println!(
        "| {title} | {} | {:.1}× | {target} |",
        cells.join(" | "),
        best / ours
    );
    Ok(())
}

impl Programs<'_> {
    /// Starts a bridge, and waits until it listens. Its children share its core.
    fn start(&self, bridge: usize, cores: &Cores) -> Result<Server> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let child = self.child.to_str().context("a path that is not UTF-8")?;
        let mut words = BRIDGES[bridge].1.split(' ');
        let mut command = match bridge {
            0 => Command::new(self.ours),
            _ => Command::new(self.rivals.join(words.next().unwrap_or_default())),
        };
        command.args(words.map(|word| match word {
            "CHILD" => child.to_owned(),
            "CHILD_LINE" => format!("'{child}' --stdio"),
            word => word.replace("PORT", &address.port().to_string()),
        }));
        let mut server = Server::spawn(
            command.stdin(Stdio::piped()).stdout(Stdio::null()),
            1,
            cores,
        )?;
        server.address = address;
        let started = Instant::now();
        while TcpStream::connect(address).is_err() {
            ensure!(
                started.elapsed() < PATIENCE,
                "it did not start\n{}",
                server.log_tail()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }
}
