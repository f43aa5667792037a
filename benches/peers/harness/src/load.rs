//! Runs one workload against one server.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::{
    call::Call,
    client::{Client, Cursor, Scope},
    http::Connection,
    rows::{Dialect, Metric, Operation, Workload},
    samples,
    server::Server,
};

/// One measurement.
pub struct Sample {
    /// In the unit of its metric.
    pub figure: f64,
    /// The server's CPU time over the elapsed time. Well under 1, the generator or another process held it back.
    pub busy: Option<f64>,
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:10.3}", self.figure)?;
        self.busy.map_or(Ok(()), |busy| {
            write!(f, "  server {:.0}% busy", busy * 100.0)
        })
    }
}

/// One connection, which makes one operation at a time.
struct Worker {
    client: Client,
    workload: Workload,
    call: Arc<Call>,
    sessions: Vec<String>,
    streams: Vec<Connection>,
    cursors: Vec<Cursor>,
    operations: usize,
    latencies: Vec<f64>,
}

impl Worker {
    async fn open_sessions(mut self, count: usize) -> Result<Self> {
        let initialize = Call::initialize();
        for _ in 0..count {
            let session = self.client.open_session(&initialize).await?;
            match (self.workload.operation, self.workload.metric) {
                (Operation::Broadcast, _) | (_, Metric::IdleMemory { open_get: true }) => {
                    self.streams
                        .push(self.client.listen(Scope::Session(&session)).await?);
                }
                (Operation::Resume { behind, .. }, _) => {
                    self.cursors.push(
                        self.client
                            .call_to_resume(&session, &self.call, behind)
                            .await?,
                    );
                }
                _ => {}
            }
            self.sessions.push(session);
        }
        Ok(self)
    }

    async fn operate(&mut self) -> Result<()> {
        if self.workload.operation == Operation::Handshake {
            let session = self.client.open_session(&self.call).await?;
            return self.client.end_session(&session).await;
        }
        if self.workload.operation == Operation::Task {
            return self.client.run_task(&self.call).await;
        }
        if let Some(turn) = self.operations.checked_rem(self.cursors.len()) {
            return self
                .client
                .resume(&self.sessions[turn], &self.call, &self.cursors[turn])
                .await;
        }
        let scope = match self.workload.dialect {
            Dialect::Stateless => Scope::Stateless,
            Dialect::Legacy => Scope::Legacy,
            Dialect::Stdio | Dialect::WebSocket | Dialect::Https { .. } => {
                unreachable!("it has a generator of its own")
            }
            Dialect::Sessions(_) => {
                Scope::Session(&self.sessions[self.operations % self.sessions.len()])
            }
        };
        self.client.call(scope, &self.call).await?;
        // Only a broadcast has both an operation and open streams.
        for stream in &mut self.streams {
            self.client.hear(stream).await?;
        }
        Ok(())
    }

    async fn operate_until(mut self, deadline: Instant) -> Result<Self> {
        self.latencies.clear();
        let mut now = Instant::now();
        while now < deadline {
            self.operate().await?;
            self.operations += 1;
            let start = std::mem::replace(&mut now, Instant::now());
            self.latencies.push((now - start).as_secs_f64() * 1e6);
        }
        Ok(self)
    }
}

/// Runs a step on all workers at once, and returns them when no request is in flight.
async fn on_each<F>(workers: Vec<Worker>, step: impl Fn(usize, Worker) -> F) -> Result<Vec<Worker>>
where
    F: Future<Output = Result<Worker>> + Send + 'static,
{
    let mut tasks: JoinSet<_> = workers
        .into_iter()
        .enumerate()
        .map(|(index, worker)| step(index, worker))
        .collect();
    let mut workers = Vec::new();
    while let Some(worker) = tasks.join_next().await {
        workers.push(worker??);
    }
    Ok(workers)
}

async fn open_sessions(workers: Vec<Worker>, total: usize) -> Result<Vec<Worker>> {
    let count = workers.len();
    on_each(workers, |index, worker| {
        worker.open_sessions((total + index) / count)
    })
    .await
}

async fn operate_for(workers: Vec<Worker>, duration: Duration) -> Result<Vec<Worker>> {
    let deadline = Instant::now() + duration;
    on_each(workers, |_, worker| worker.operate_until(deadline)).await
}

async fn connect(server: &Server, workload: Workload, listed_tools: usize) -> Result<Vec<Worker>> {
    let call = Arc::new(match workload.operation {
        Operation::SmallEcho | Operation::GatewayEcho | Operation::TokenEcho => {
            Call::echo(samples::SHORT_TEXT, None)
        }
        Operation::NestedEcho => Call::echo(samples::SHORT_TEXT, Some(samples::nested())),
        Operation::CheckedEcho => Call::checked_echo(samples::SHORT_TEXT, &samples::nested()),
        Operation::Task => Call::task(),
        Operation::Echo { bytes } => Call::echo(&samples::document(bytes), None),
        Operation::Count { n, interval_ms } => Call::count(n, interval_ms),
        Operation::List { .. } => Call::list(listed_tools),
        Operation::Broadcast => Call::announce(),
        Operation::Resume { logged, .. } => Call::count(logged, 0),
        Operation::Handshake => Call::initialize(),
    });
    let headers = match workload.operation {
        Operation::GatewayEcho => samples::gateway_headers(),
        Operation::TokenEcho => samples::token_header(),
        _ => String::new(),
    };
    let mut workers = Vec::new();
    for _ in 0..workload.connections {
        let mut client =
            Client::connect(server.owner.as_deref().unwrap_or(server).address, &headers).await?;
        if workload.dialect == Dialect::Legacy {
            client.open_legacy_session(&Call::initialize()).await?;
        }
        let (call, sessions, streams, latencies) =
            (call.clone(), Vec::new(), Vec::new(), Vec::new());
        workers.push(Worker {
            client,
            workload,
            call,
            sessions,
            streams,
            cursors: Vec::new(),
            operations: 0,
            latencies,
        });
    }
    Ok(workers)
}

pub async fn measure(
    server: &mut Server,
    workload: Workload,
    duration: Duration,
    listed_tools: usize,
) -> Result<Sample> {
    let mut workers = connect(server, workload, listed_tools).await?;
    if workload.metric == Metric::StartUp {
        workers[0].operate().await?;
        return Ok(Sample {
            figure: server.started.elapsed().as_secs_f64() * 1e3,
            busy: None,
        });
    }
    let sessions = if let Dialect::Sessions(count) = workload.dialect {
        count
    } else {
        0
    };
    if let Metric::IdleMemory { .. } = workload.metric {
        // The first sessions also pay for code pages and for the buffers of the workers' connections.
        let workers = open_sessions(workers, 256).await?;
        let before = server.resident_bytes()?;
        let _workers = open_sessions(workers, sessions).await?;
        return Ok(Sample {
            figure: (server.resident_bytes()? - before) / sessions as f64,
            busy: None,
        });
    }
    let (warm_up, duration) = match workload.second {
        Some(second) => (Duration::from_secs(second - 1), Duration::from_secs(1)),
        None => (duration / 4, duration),
    };
    let mut workers = open_sessions(workers, sessions).await?;
    if workload.operation == Operation::Broadcast {
        // One worker announces, and hears every stream.
        workers[0].streams = workers
            .iter_mut()
            .flat_map(|worker| worker.streams.drain(..))
            .collect();
        workers.truncate(1);
    }
    if server.owner.is_some() {
        for worker in &mut workers {
            worker.client = Client::connect(server.address, "").await?;
        }
    }
    let mut workers = operate_for(workers, warm_up).await?;
    if workload.metric == Metric::TakeOver {
        let start = Instant::now();
        server.owner = None;
        workers[0].operate().await?;
        return Ok(Sample {
            figure: start.elapsed().as_secs_f64() * 1e3,
            busy: None,
        });
    }
    let measured = match workload.metric {
        Metric::ValkeyCpu { .. } => server.valkey.as_deref().context("there is no Valkey")?,
        _ => server,
    };
    let (start, cpu_before) = (Instant::now(), measured.cpu_time()?);
    let workers = operate_for(workers, duration).await?;
    let cpu = measured.cpu_time()? - cpu_before;
    let elapsed = start.elapsed();
    let busy = Some(cpu.div_duration_f64(elapsed));
    let latencies: Vec<f64> = workers
        .into_iter()
        .flat_map(|worker| worker.latencies)
        .collect();
    anyhow::ensure!(
        !latencies.is_empty(),
        "no operation fitted into the duration"
    );
    let figure = match workload.metric {
        Metric::Cpu { parts } | Metric::ValkeyCpu { parts } => {
            cpu.as_secs_f64() * 1e6 / latencies.len() as f64 / f64::from(parts)
        }
        Metric::Rate { parts } => latencies.len() as f64 * f64::from(parts) / elapsed.as_secs_f64(),
        Metric::Resident => server.resident_bytes()? / 1024.0,
        _ => median(latencies).context("no latency")?,
    };
    Ok(Sample { figure, busy })
}

/// The tools that the server lists.
pub async fn listed_tools(server: &Server) -> Result<Vec<Value>> {
    let mut client = Client::connect(server.address, "").await?;
    let mut result = client.result_of(&Call::list(0)).await?;
    Ok(serde_json::from_value(result["tools"].take())?)
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(f64::midpoint(
        *values.get(values.len() / 2)?,
        values[(values.len() - 1) / 2],
    ))
}
