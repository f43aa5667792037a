//! Runs one workload through a measured client, which reads its own CPU clock.

use std::{
    io::{Seek, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tokio::process::Command;

use crate::{
    fronts::Https,
    rows::{Dialect, Operation, Workload},
    samples,
    server::{Cores, Server},
};

/// The client's CPU time for each call, in microseconds. It runs on the generator's core.
pub async fn measure(
    client: &Path,
    flags: &[&str],
    server: &Server,
    workload: Workload,
    duration: Duration,
    cores: &Cores,
) -> Result<f64> {
    let mut command = Command::new(client);
    let https = match workload.dialect {
        Dialect::Https { is_proxied } => Some(Https::start(server, is_proxied, cores)?),
        _ => None,
    };
    match &https {
        Some(https) => https.direct(&mut command),
        None => _ = command.arg(format!("http://{}/mcp", server.address)),
    }
    command.args(flags);
    command.arg(format!("--callers={}", workload.connections));
    command.arg(format!("--warm-up={}", duration.as_secs_f64() / 4.0));
    command.arg(format!("--duration={}", duration.as_secs_f64()));
    command.args((workload.dialect == Dialect::Stateless).then_some("--stateless"));
    let mut text = tempfile::tempfile()?;
    match workload.operation {
        Operation::SmallEcho => text.write_all(samples::SHORT_TEXT.as_bytes())?,
        Operation::Echo { bytes } => text.write_all(samples::document(bytes).as_bytes())?,
        Operation::Count { n, interval_ms: 0 } => _ = command.arg(format!("--count={n}")),
        _ => bail!("the clients have no such operation"),
    }
    text.rewind()?;
    let output = command.stdin(text).kill_on_drop(true).output().await?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let (calls, cpu) = str::from_utf8(&output.stdout)?
        .trim()
        .split_once(' ')
        .context("no figures")?;
    ensure!(calls != "0", "no call fitted into the duration");
    Ok(cpu.parse::<f64>()? / calls.parse::<f64>()?)
}
