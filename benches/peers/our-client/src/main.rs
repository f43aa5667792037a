//! mcp-session's client on its default settings, but for the choice of revision.

use std::{sync::Arc, thread};

use anyhow::{Result, anyhow, ensure};
use caller::{Caller, Job, Runtime, Steps};
use mcp_session_driver::client::{Client, prelude::*};
use mcp_session_smol::{Smol, smol};
use mcp_session_std::block_on;
use mcp_session_tokio::Tokio;

struct Ours<R: mcp_session_driver::runtime::Runtime>(Client<R>);

impl<R: mcp_session_driver::runtime::Runtime + Default> Ours<R> {
    async fn connect(job: &Job) -> Result<Self> {
        let client = Client::connect_with(&job.url, options(job)?).await?;
        ensure!(
            client.session_id().is_none() == job.stateless,
            "the server chose another dialect"
        );
        Ok(Self(client))
    }
}

impl<R: mcp_session_driver::runtime::Runtime> Caller for Ours<R> {
    async fn call(&self, job: &Job) -> Result<()> {
        let (name, arguments) = job.tool();
        let mut steps = Steps::default();
        // rmcp sends a progress token with every request, so this does too.
        let see = |step: Progress| steps.see(job, step.progress(), step.total());
        let reply = self.0.call_tool_with_progress(name, arguments, see).await?;
        job.check(&steps, reply.is_error(), &reply.text())
    }
}

struct Blocking(mcp_session_std::client::Client);

impl Caller for Blocking {
    async fn call(&self, job: &Job) -> Result<()> {
        let (name, arguments) = job.tool();
        let mut steps = Steps::default();
        let see = |step: Progress| steps.see(job, step.progress(), step.total());
        let reply = self.0.call_tool_with_progress(name, arguments, see)?;
        job.check(&steps, reply.is_error(), &reply.text())
    }
}

fn options(job: &Job) -> Result<Options> {
    let mut options = Options::new();
    if job.stateless {
        options = options.revision(Revision::Newest);
    }
    if let Some(url) = &job.proxy {
        options = options.proxy(Proxy::url(url)?);
    }
    Ok(options)
}

fn main() -> Result<()> {
    let job = Job::from_args()?;
    match job.runtime {
        Runtime::Tokio => job.measure_on_tokio(Ours::<Tokio>::connect(job)),
        Runtime::Smol => {
            let client = Arc::new(smol::block_on(Ours::<Smol>::connect(job))?);
            job.measure(|deadline| {
                let start = |_| smol::spawn(job.repeat(client.clone(), deadline));
                let tasks: Vec<_> = (0..job.callers).map(start).collect();
                tasks.into_iter().map(smol::block_on).sum()
            })
        }
        Runtime::Std => {
            let client = mcp_session_std::client::Client::connect_with(&job.url, options(job)?)?;
            ensure!(
                client.session_id().is_none() == job.stateless,
                "the server chose another dialect"
            );
            let client = Arc::new(Blocking(client));
            job.measure(|deadline| {
                let calls = (0..job.callers).map(|_| job.repeat(client.clone(), deadline));
                let threads: Vec<_> = calls
                    .map(|calls| thread::spawn(|| block_on(calls)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().map_err(|_| anyhow!("a caller panicked"))?)
                    .sum()
            })
        }
    }
}
