//! Measures mcp-session's server, its peers and the I/O floor under the same loads, and prints the table.

mod bridges;
mod call;
mod callers;
mod client;
mod fronts;
mod http;
mod load;
mod pipe;
mod report;
mod rows;
mod samples;
mod server;
mod sse;
mod store;
mod tail;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sys::{
    prctl::set_thp_disable,
    resource::{Resource, getrlimit, setrlimit},
};
use tempfile::NamedTempFile;

use crate::{
    load::Sample,
    report::{Line, Report},
    rows::{Dialect, Metric, Operation, Row, Workload},
    server::{Cores, Program, Server},
};

/// How long a measurement may overrun before its server counts as stuck.
const PATIENCE: Duration = Duration::from_secs(120);

/// Measures mcp-session's server, its peers and the I/O floor, and prints a Markdown table.
#[derive(Parser)]
#[command(name = "benches/run", bin_name = "benches/run")]
struct Options {
    /// Rows, sets of rows, or `all`
    #[arg(default_value = "main", value_delimiter = ',')]
    workloads: Vec<String>,
    /// Name every row and its set, and exit
    #[arg(long)]
    list: bool,
    /// The servers to measure
    #[arg(
        short,
        long,
        value_delimiter = ',',
        default_value = "ours,small,rmcp,turbomcp,litemcp,floor"
    )]
    servers: Vec<Program>,
    /// How often to measure each figure
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Seconds for each measurement, after a warm-up a quarter as long
    #[arg(short, long, default_value = "1", value_parser = seconds)]
    duration: Duration,
    /// Measure this `everything-server` instead of building one
    #[arg(long, value_name = "PATH")]
    ours: Option<PathBuf>,
    /// Also measure this `everything-server`, to see what a change has done
    #[arg(long, value_name = "PATH")]
    earlier: Option<PathBuf>,
    /// Also draw the table into this SVG file
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    /// For benches/bridges: measure this `mcp-session` against other bridges instead
    #[arg(long, hide = true, requires_all = ["rivals", "ours"])]
    bridge: Option<PathBuf>,
    /// For benches/bridges: the folder that the other bridges are installed in
    #[arg(long, hide = true)]
    rivals: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// What one figure measures. Rows that differ only in mcp-session's flags share their other jobs.
#[derive(Clone, Copy, PartialEq)]
struct Job {
    workload: Workload,
    program: Program,
    flags: &'static [&'static str],
}

struct Bench {
    paths: BTreeMap<Program, PathBuf>,
    clients: BTreeMap<Program, PathBuf>,
    cores: Cores,
    duration: Duration,
}

impl Bench {
    fn jobs(&self, row: &Row) -> impl Iterator<Item = Job> {
        let is_of_server = !matches!(row.workload.metric, Metric::ClientCpu { .. });
        let has_earlier = is_of_server && row.programs.contains(&Program::Ours);
        row.programs
            .iter()
            .chain(has_earlier.then_some(&Program::Earlier))
            .filter(|program| self.paths.contains_key(program))
            .map(|&program| Job {
                workload: row.workload,
                program,
                flags: if program.is_demo() { row.flags } else { &[] },
            })
    }

    /// Measures a fresh process, so that no figure depends on an earlier workload.
    async fn sample(&self, job: Job) -> Result<Sample> {
        if let Metric::ClientCpu { parts } = job.workload.metric {
            return self.sample_client(job, parts).await;
        }
        let mut flags = job.flags.to_vec();
        if job.workload.dialect == Dialect::Stdio {
            flags.push("--stdio");
        }
        if job.workload.operation == Operation::TokenEcho {
            flags.extend(samples::ISSUER_FLAGS);
        }
        let extra_tools;
        let (tools_file, mut tools) = (NamedTempFile::new()?, Vec::new());
        if let Operation::List { at_least } = job.workload.operation {
            // Every server lists the same tools: mcp-session's, if it takes part.
            tools = self.listed_tools(&[]).await?;
            let mut our_flags = Vec::new();
            if tools.len() < at_least {
                extra_tools = (at_least - tools.len()).to_string();
                our_flags.extend(["--extra-tools", &extra_tools]);
                tools = self.listed_tools(&our_flags).await?;
                ensure!(tools.len() == at_least, "{} tools are listed", tools.len());
            }
            if job.program.is_demo() {
                flags.extend(our_flags);
            } else {
                fs::write(&tools_file, serde_json::to_vec(&tools)?)?;
                flags.extend([
                    "--tools",
                    tools_file
                        .path()
                        .to_str()
                        .context("a path that is not UTF-8")?,
                ]);
            }
        }
        // The server inherits this. Huge pages would count memory that it never touched, in steps of 2 MiB.
        set_thp_disable(matches!(
            job.workload.metric,
            Metric::IdleMemory { .. } | Metric::Resident
        ))?;
        let folder = tempfile::tempdir()?;
        let mut server = store::start(
            &self.paths[&job.program],
            &flags,
            job.workload,
            folder.path(),
            &self.cores,
        )?;
        let sample = match job.workload.dialect {
            dialect if job.workload.metric == Metric::TailLatency => {
                tail::measure(server.address, dialect, self.duration).await
            }
            Dialect::Stdio | Dialect::WebSocket => {
                pipe::measure(&mut server, job.workload, self.duration).await
            }
            _ => load::measure(&mut server, job.workload, self.duration, tools.len()).await,
        };
        sample.map_err(|error| anyhow::anyhow!("{error:#}\n{}", server.log_tail()))
    }

    async fn listed_tools(&self, flags: &[&str]) -> Result<Vec<serde_json::Value>> {
        match self.paths.get(&Program::Ours) {
            Some(path) => load::listed_tools(&Server::start(path, flags, 1, &self.cores)?).await,
            None => Ok(samples::tools()),
        }
    }

    async fn sample_client(&self, job: Job, parts: u32) -> Result<Sample> {
        let path = self
            .paths
            .get(&Program::Ours)
            .context("a client needs `ours` among the servers")?;
        set_thp_disable(false)?;
        let server = Server::start(path, &[], 1, &self.cores)?;
        let client = &self.clients[&job.program];
        let per_call = callers::measure(
            client,
            job.flags,
            &server,
            job.workload,
            self.duration,
            &self.cores,
        )
        .await?;
        Ok(Sample {
            figure: per_call / f64::from(parts),
            busy: None,
        })
    }

    /// Measures every job once in each round, so that a drifting machine affects them all alike.
    async fn run(&self, rows: &[Row], rounds: u32) -> Vec<Line> {
        let mut results: Vec<(Job, &str, Option<Vec<f64>>)> = Vec::new();
        for row in rows {
            for job in self.jobs(row) {
                if results.iter().all(|(other, ..)| *other != job) {
                    results.push((job, row.name, Some(Vec::new())));
                }
            }
        }
        // Jobs that are compared run next to each other, and every other round runs backwards.
        results.sort_by_key(|(job, ..)| rows.iter().position(|row| row.workload == job.workload));
        for round in 1..=rounds {
            for (job, name, outcome) in &mut results {
                let Some(figures) = outcome else { continue };
                eprint!(
                    "round {round}/{rounds}  {name:16} {:12}",
                    job.program.name()
                );
                let sample =
                    tokio::time::timeout(2 * self.duration + PATIENCE, self.sample(*job)).await;
                match sample
                    .context("the server is stuck")
                    .and_then(|sample| sample)
                {
                    Ok(sample) => {
                        eprintln!("{sample}");
                        figures.push(sample.figure);
                    }
                    Err(error) => {
                        eprintln!("failed: {error:#}");
                        *outcome = None;
                    }
                }
            }
            results.reverse();
        }
        let median = |job| {
            load::median(
                results
                    .iter()
                    .find(|(other, ..)| *other == job)?
                    .2
                    .clone()?,
            )
        };
        let line = |&row| Line {
            row,
            figures: self
                .jobs(&row)
                .map(|job| (job.program, median(job)))
                .collect(),
        };
        rows.iter().map(line).collect()
    }
}

fn select(names: &[String]) -> Result<Vec<Row>> {
    let mut rows = rows::all();
    let selects = |name: &str, row: &Row| ["all", row.set, row.name].contains(&name);
    for name in names {
        ensure!(
            rows.iter().any(|row| selects(name, row)),
            "no row or set is named `{name}`: see --list"
        );
    }
    rows.retain(|row| names.iter().any(|name| selects(name, row)));
    Ok(rows)
}

fn caption(options: &Options, cores: &Cores) -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "Medians of {} × {:?}. {}, {} cores, Linux {}.",
        options.rounds,
        options.duration,
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        cores.0.len(),
        fs::read_to_string("/proc/sys/kernel/osrelease")?
            .split(['-', '\n'])
            .next()
            .unwrap_or_default(),
    ))
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.list {
        rows::all()
            .iter()
            .for_each(|row| println!("{:7} {:16} {}", row.set, row.name, row.title));
        return Ok(());
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    if let (Some(ours), Some(rivals), Some(child)) =
        (&options.bridge, &options.rivals, &options.ours)
    {
        let programs = bridges::Programs {
            ours,
            rivals,
            child,
        };
        let cores = Cores::usable()?;
        println!("{}\n", caption(&options, &cores)?);
        return runtime.block_on(bridges::run(
            &programs,
            options.rounds,
            options.duration,
            &cores,
        ));
    }
    let rows = select(&options.workloads)?;
    let mut paths = BTreeMap::new();
    paths.extend(options.earlier.clone().map(|path| (Program::Earlier, path)));
    let takes_part = |program: &&Program| rows.iter().any(|row| row.programs.contains(program));
    for &program in options.servers.iter().filter(takes_part) {
        let given = options.ours.clone().filter(|_| program == Program::Ours);
        paths.insert(program, given.map_or_else(|| program.build(), Ok)?);
    }
    let mut clients = BTreeMap::new();
    for row in rows
        .iter()
        .filter(|row| matches!(row.workload.metric, Metric::ClientCpu { .. }))
    {
        for &program in row
            .programs
            .iter()
            .filter(|program| paths.contains_key(program))
        {
            if let Entry::Vacant(entry) = clients.entry(program) {
                entry.insert(program.build_client()?);
            }
        }
    }
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let bench = Bench {
        paths,
        clients,
        cores: Cores::usable()?,
        duration: options.duration,
    };
    let report = Report {
        caption: caption(&options, &bench.cores)?,
        programs: bench.paths.keys().copied().collect(),
        lines: runtime.block_on(bench.run(&rows, options.rounds)),
    };
    print!("{}", report.markdown());
    if let Some(path) = &options.chart {
        fs::write(path, report.svg())
            .with_context(|| format!("could not write {}", path.display()))?;
    }
    let mut figures = report.lines.iter().flat_map(|line| line.figures.values());
    ensure!(figures.all(Option::is_some), "some measurements failed");
    Ok(())
}
