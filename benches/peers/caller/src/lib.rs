//! What the two measured clients share: their allocator, command line, checks and clock.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use nix::time::ClockId;
use serde::Serialize;
use tokio::task::JoinSet;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Calls `echo` with the text on stdin, or `count`. Prints how many calls it made after a warm-up, and the
/// microseconds of CPU time that they took.
#[derive(Parser)]
pub struct Job {
    pub url: String,
    /// Speak 2026-07-28 instead of opening a session
    #[arg(long)]
    pub stateless: bool,
    /// How many calls are in flight
    #[arg(long, default_value_t = 1)]
    pub callers: usize,
    /// Call `count` for this many events
    #[arg(long, value_name = "N")]
    pub count: Option<u32>,
    /// mcp-session's adapter
    #[arg(long, default_value = "tokio")]
    pub runtime: Runtime,
    /// The HTTP proxy
    #[arg(long, value_name = "URL")]
    pub proxy: Option<String>,
    /// Seconds before the measurement
    #[arg(long, default_value_t = 0.0)]
    warm_up: f64,
    /// Seconds to measure
    #[arg(long, default_value_t = 1.0)]
    duration: f64,
    /// The text that a call must return.
    #[arg(skip)]
    text: String,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Runtime {
    Tokio,
    Smol,
    Std,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Arguments<'a> {
    Echo { text: &'a str },
    Count { n: u32 },
}

/// A connected client.
pub trait Caller: Send + Sync + 'static {
    /// Makes the job's call once, and checks all that answers it.
    fn call(&self, job: &Job) -> impl Future<Output = Result<()>> + Send;
}

impl Job {
    pub fn from_args() -> Result<&'static Self> {
        let mut job = Self::parse();
        job.text = match job.count {
            Some(n) => format!("counted {n}"),
            None => io::read_to_string(io::stdin())?,
        };
        Ok(Box::leak(Box::new(job)))
    }

    /// The tool's name and its arguments.
    pub fn tool(&self) -> (&'static str, Arguments<'_>) {
        match self.count {
            Some(n) => ("count", Arguments::Count { n }),
            None => ("echo", Arguments::Echo { text: &self.text }),
        }
    }

    pub fn check(&self, steps: &Steps, is_error: bool, text: &str) -> Result<()> {
        ensure!(
            !steps.any_wrong,
            "an event is out of order or has another total"
        );
        ensure!(
            steps.seen == self.count.unwrap_or(0),
            "{} events arrived",
            steps.seen
        );
        ensure!(!is_error && text == self.text, "wrong result: {text:.300}");
        Ok(())
    }

    /// Makes one call after another, and returns their number.
    pub async fn repeat(&self, caller: Arc<impl Caller>, deadline: Instant) -> Result<u64> {
        let mut calls = 0;
        while Instant::now() < deadline {
            caller.call(self).await?;
            calls += 1;
        }
        Ok(calls)
    }

    /// `run_until` runs all callers up to a deadline, and returns how many calls they made.
    pub fn measure(&self, run_until: impl Fn(Instant) -> Result<u64>) -> Result<()> {
        let run_for = |seconds| run_until(Instant::now() + Duration::from_secs_f64(seconds));
        let cpu_time = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
        run_for(self.warm_up)?;
        let before = cpu_time()?;
        let calls = run_for(self.duration)?;
        println!("{calls} {}", (cpu_time()? - before).as_micros());
        Ok(())
    }

    /// Connects and measures on a single-threaded tokio, with a task for each caller.
    pub fn measure_on_tokio(
        &'static self,
        connect: impl Future<Output = Result<impl Caller>>,
    ) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let _context = runtime.enter();
        let caller = Arc::new(runtime.block_on(connect)?);
        self.measure(|deadline| {
            let tasks: JoinSet<_> = (0..self.callers)
                .map(|_| self.repeat(caller.clone(), deadline))
                .collect();
            runtime.block_on(tasks.join_all()).into_iter().sum()
        })
    }
}

/// Follows the progress of one call.
#[derive(Default)]
pub struct Steps {
    seen: u32,
    any_wrong: bool,
}

impl Steps {
    pub fn see(&mut self, job: &Job, progress: f64, total: Option<f64>) {
        self.seen += 1;
        self.any_wrong |= progress != f64::from(self.seen) || total != job.count.map(f64::from);
    }
}
