//! Builds, starts and observes the servers.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::ClockId,
    unistd::Pid,
};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::net::unix::pipe;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Program {
    Ours,
    /// The build that `--earlier` names
    #[value(skip)]
    Earlier,
    /// mcp-session on std, with one tool and no optional feature
    Small,
    Rmcp,
    Turbomcp,
    Litemcp,
    Floor,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours => "mcp-session",
            Self::Earlier => "earlier",
            Self::Small => "small",
            Self::Litemcp => "litemcp",
            Self::Rmcp => "rmcp",
            Self::Turbomcp => "turbomcp",
            Self::Floor => "floor",
        }
    }

    /// Whether it is a build of the demo server, and so takes a row's flags.
    pub fn is_demo(self) -> bool {
        matches!(self, Self::Ours | Self::Earlier)
    }

    /// Builds this program alone, so that no other changes its dependencies' features, and returns its path.
    pub fn build(self) -> Result<PathBuf> {
        let (workspace, selection): (_, &[&str]) = match self {
            Self::Ours => (
                "../../..",
                &["everything", "--bin", "everything-server", "--all-features"],
            ),
            Self::Earlier => bail!("an earlier build is given by its path"),
            Self::Small => ("..", &["small"]),
            Self::Litemcp => ("..", &["peer-litemcp"]),
            Self::Rmcp => ("..", &["peer-rmcp"]),
            Self::Turbomcp => ("..", &["peer-turbomcp"]),
            Self::Floor => ("..", &["floor"]),
        };
        self.cargo_build(workspace, selection)
    }

    /// The same for the client of this name.
    pub fn build_client(self) -> Result<PathBuf> {
        match self {
            Self::Ours => self.cargo_build("..", &["our-client"]),
            Self::Rmcp => self.cargo_build("..", &["peer-rmcp-client"]),
            _ => bail!("{}'s client is not measured", self.name()),
        }
    }

    fn cargo_build(self, workspace: &str, selection: &[&str]) -> Result<PathBuf> {
        let output = Command::new("cargo")
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(workspace))
            .args([
                "build",
                "--release",
                "--message-format=json-render-diagnostics",
                "-p",
            ])
            .args(selection)
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "could not build {}", self.name());
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let executables = messages
            .flatten()
            .filter_map(|message| message["executable"].as_str().map(PathBuf::from));
        executables.last().context("cargo named no executable")
    }
}

/// The cores that this process may use. Servers take the first ones and the generator the last.
pub struct Cores(pub Vec<usize>);

impl Cores {
    pub fn usable() -> Result<Self> {
        let set = sched_getaffinity(THIS_THREAD)?;
        let cores: Vec<_> = (0..CpuSet::count())
            .filter(|&core| set.is_set(core) == Ok(true))
            .collect();
        ensure!(
            cores.len() >= 2,
            "the server and the generator need a core each"
        );
        Ok(Self(cores))
    }

    /// A child inherits its parent's cores, so this thread visits the server's to start it.
    fn spawn(&self, command: &mut Command, threads: usize) -> Result<Child> {
        pin(self.0.iter().take(threads))?;
        let child = command
            .spawn()
            .with_context(|| format!("could not start {}", command.get_program().display()));
        pin(self.0.last())?;
        child
    }
}

fn pin<'a>(cores: impl IntoIterator<Item = &'a usize>) -> Result<()> {
    let mut set = CpuSet::new();
    cores.into_iter().try_for_each(|&core| set.set(core))?;
    Ok(sched_setaffinity(THIS_THREAD, &set)?)
}

/// A running server, killed when dropped.
pub struct Server {
    child: Child,
    log: NamedTempFile,
    pub started: Instant,
    pub address: SocketAddr,
    /// The processes that it relies on. Their CPU time counts as its own.
    pub valkey: Option<Box<Server>>,
    pub owner: Option<Box<Server>>,
}

impl Server {
    pub fn start(path: &Path, flags: &[&str], threads: usize, cores: &Cores) -> Result<Self> {
        let mut command = Command::new(path);
        command
            .args(["--listen", "127.0.0.1:0", "--threads", &threads.to_string()])
            .args(flags);
        let mut server = Self::spawn(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()),
            threads,
            cores,
        )?;
        if flags.contains(&"--stdio") {
            return Ok(server);
        }
        let mut line = String::new();
        BufReader::new(server.child.stdout.as_mut().context("no stdout")?).read_line(&mut line)?;
        let port = line
            .trim_end()
            .strip_prefix("listening on http://127.0.0.1:");
        let port = port.and_then(|rest| rest.strip_suffix("/mcp")?.parse().ok());
        server
            .address
            .set_port(port.with_context(|| format!("no URL in {line:?}\n{}", server.log_tail()))?);
        Ok(server)
    }

    /// Its standard input and output.
    pub fn pipes(&mut self) -> Result<(pipe::Sender, pipe::Receiver)> {
        let (input, output) = self
            .child
            .stdin
            .take()
            .zip(self.child.stdout.take())
            .context("no pipes")?;
        Ok((
            pipe::Sender::from_owned_fd(input.into())?,
            pipe::Receiver::from_owned_fd(output.into())?,
        ))
    }

    /// Starts any program on the servers' cores. Its port is not known yet.
    pub fn spawn(command: &mut Command, threads: usize, cores: &Cores) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let started = Instant::now();
        let child = cores.spawn(command.stderr(log.reopen()?), threads)?;
        Ok(Self {
            child,
            log,
            started,
            address: ([127, 0, 0, 1], 0).into(),
            valkey: None,
            owner: None,
        })
    }

    /// Starts a program that has been told to listen on `address`, and waits until it does.
    pub fn spawn_listening(
        command: &mut Command,
        address: SocketAddr,
        cores: &Cores,
    ) -> Result<Self> {
        let mut server = Self::spawn(command.stdout(Stdio::null()), 1, cores)?;
        server.address = address;
        while TcpStream::connect(address).is_err() {
            ensure!(
                server.started.elapsed() < crate::PATIENCE,
                "{} did not start\n{}",
                command.get_program().display(),
                server.log_tail()
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    /// User and kernel time of all its threads, exited ones included, to the nanosecond.
    pub fn cpu_time(&self) -> Result<Duration> {
        let own = ClockId::pid_cpu_clock_id(Pid::from_raw(self.child.id().try_into()?))?
            .now()?
            .into();
        self.valkey
            .iter()
            .chain(&self.owner)
            .map(|other| other.cpu_time())
            .chain([Ok(own)])
            .sum()
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        // Counted from the page tables. The figures in `status` and `statm` are approximate.
        let memory = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id()))?;
        let kib = memory
            .lines()
            .find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
        Ok(kib.context("no Rss line")?.trim().parse::<f64>()? * 1024.0)
    }

    /// The last lines that it wrote to stderr.
    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(self.log.path()).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(8)..].join("\n")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Either fails only if the server has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
