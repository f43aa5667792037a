//! Loads a server on its standard input and output, with small calls in one session.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::unix::pipe,
};

use crate::{
    call::{Call, Check, excerpt},
    load::Sample,
    samples,
    server::Server,
};

struct Client {
    input: pipe::Sender,
    output: BufReader<pipe::Receiver>,
    next_id: u64,
    in_flight: BTreeSet<u64>,
    line: Vec<u8>,
}

#[derive(Deserialize)]
struct Response {
    id: u64,
}

impl Client {
    /// Each message has a write of its own, as with the SDKs.
    async fn send(&mut self, Call { method, params, .. }: &Call) -> Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        self.in_flight.insert(id);
        let params = format!(r#"{{{params}"_meta":{{"progressToken":{id}}}}}"#);
        let line =
            format!(r#"{{"method":"{method}","params":{params},"jsonrpc":"2.0","id":{id}}}"#)
                + "\n";
        Ok(self.input.write_all(line.as_bytes()).await?)
    }

    async fn receive(&mut self, call: &Call) -> Result<()> {
        self.line.clear();
        self.output.read_until(b'\n', &mut self.line).await?;
        let Response { id } = serde_json::from_slice(&self.line)
            .with_context(|| format!("not a response: {}", excerpt(&self.line)))?;
        ensure!(
            self.in_flight.remove(&id),
            "no call in flight has the ID {id}"
        );
        Check::new(call, id).message(&self.line)
    }

    /// Keeps `depth` calls in flight for `duration`, and says how many were made.
    async fn call_for(&mut self, call: &Call, depth: usize, duration: Duration) -> Result<u64> {
        let (first, deadline) = (self.next_id, Instant::now() + duration);
        loop {
            while self.in_flight.len() < depth && Instant::now() < deadline {
                self.send(call).await?;
            }
            if self.in_flight.is_empty() {
                return Ok(self.next_id - first);
            }
            self.receive(call).await?;
        }
    }
}

pub async fn measure(server: &mut Server, depth: usize, duration: Duration) -> Result<Sample> {
    let (input, output) = server.pipes()?;
    let mut client = Client {
        input,
        output: BufReader::new(output),
        next_id: 0,
        in_flight: BTreeSet::new(),
        line: Vec::new(),
    };
    let (initialize, echo) = (Call::initialize(), Call::echo(samples::SHORT_TEXT, None));
    client.send(&initialize).await?;
    client.receive(&initialize).await?;
    client
        .input
        .write_all(b"{\"method\":\"notifications/initialized\",\"jsonrpc\":\"2.0\"}\n")
        .await?;
    client.call_for(&echo, depth, duration / 4).await?;

    let (start, cpu_before) = (Instant::now(), server.cpu_time()?);
    let calls = client.call_for(&echo, depth, duration).await?;
    let cpu = server.cpu_time()? - cpu_before;
    ensure!(calls > 0, "no call fitted into the duration");
    Ok(Sample {
        figure: cpu.as_secs_f64() * 1e6 / calls as f64,
        busy: Some(cpu.div_duration_f64(start.elapsed())),
    })
}
