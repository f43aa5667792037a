//! Times one client's small calls, while another echoes huge messages.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use crate::{
    call::Call,
    client::{Client, Scope},
    load::Sample,
    pipe,
    rows::Dialect,
    samples,
};

const HEAVY_BYTES: usize = 30 << 20;
const PACE: Duration = Duration::from_millis(1);

/// The p99 of the small calls. `dialect` is the heavy client's.
///
/// A call's time counts from when it was due, so one that a stall holds back counts as slow too.
pub async fn measure(address: SocketAddr, dialect: Dialect, duration: Duration) -> Result<Sample> {
    let mut light = Client::connect(address, "").await?;
    let small_call = Call::echo(samples::SHORT_TEXT, None);
    let (is_ready, ready) = oneshot::channel();
    // It has a thread, so that checking its replies does not hold up the light client.
    let heavy = thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(echo_heavily(address, dialect, duration, is_ready))
    });
    // If it has failed, joining it says why.
    let _ = ready.await;

    let mut latencies = Vec::new();
    let mut due = Instant::now();
    let deadline = due + duration;
    while due < deadline {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        light.call(Scope::Stateless, &small_call).await?;
        latencies.push(due.elapsed().as_secs_f64() * 1e6);
        due += PACE;
    }
    heavy.join().ok().context("the heavy client panicked")??;
    latencies.sort_by(f64::total_cmp);
    Ok(Sample {
        figure: latencies[latencies.len() * 99 / 100],
        busy: None,
    })
}

/// Makes one call as a warm-up, says that it is ready, and goes on for `duration`.
async fn echo_heavily(
    address: SocketAddr,
    dialect: Dialect,
    duration: Duration,
    is_ready: oneshot::Sender<()>,
) -> Result<()> {
    let call = Call::echo(&samples::document(HEAVY_BYTES), None);
    let mut client = match dialect {
        Dialect::WebSocket => Heavy::WebSocket(pipe::Client::on_websocket(address).await?),
        _ => Heavy::Http(Box::new(Client::connect(address, "").await?)),
    };
    client.call(&call).await?;
    let deadline = Instant::now() + duration;
    let _ = is_ready.send(());
    while Instant::now() < deadline {
        client.call(&call).await?;
    }
    Ok(())
}

enum Heavy {
    Http(Box<Client>),
    WebSocket(pipe::Client),
}

impl Heavy {
    async fn call(&mut self, call: &Call) -> Result<()> {
        match self {
            Self::Http(client) => client.call(Scope::Stateless, call).await.map(drop),
            Self::WebSocket(client) => client.call(call).await,
        }
    }
}
