//! rmcp's client at its fastest: pooled connections (by default it opens one for each call), room for every
//! call in flight, no time-outs, and progress counted where it arrives.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
};

use anyhow::{Context, Result, bail, ensure};
use caller::{Caller, Job, Steps};
use rmcp::{
    ClientHandler, RoleClient,
    model::{
        CallToolRequest, CallToolRequestParams, ClientConfig, ClientRequest,
        ProgressNotificationParam, ProgressToken, ProtocolVersion, ServerResult,
    },
    service::{
        ClientLifecycleMode, ClientServiceExt, NotificationContext, PeerRequestOptions,
        RunningService,
    },
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::Value;

struct Follower {
    job: &'static Job,
    version: ProtocolVersion,
    calls: Mutex<HashMap<ProgressToken, Steps>>,
}

impl Follower {
    fn calls(&self) -> MutexGuard<'_, HashMap<ProgressToken, Steps>> {
        self.calls.lock().expect("no holder panics")
    }
}

impl ClientHandler for Follower {
    // rmcp spawns a task for each notification. On one thread they run in the order of arrival.
    async fn on_progress(
        &self,
        step: ProgressNotificationParam,
        _: NotificationContext<RoleClient>,
    ) {
        self.calls().entry(step.progress_token).or_default().see(
            self.job,
            step.progress,
            step.total,
        );
    }

    fn get_info(&self) -> ClientConfig {
        ClientConfig::default().with_protocol_version(self.version.clone())
    }
}

struct Rmcp(RunningService<RoleClient, Follower>);

impl Rmcp {
    async fn connect(job: &'static Job) -> Result<Self> {
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none());
        if let Some(url) = &job.proxy {
            http = http.proxy(reqwest::Proxy::all(url)?);
        }
        let mut config = StreamableHttpClientTransportConfig::with_uri(&*job.url)
            .max_concurrent_requests(job.callers);
        config.channel_buffer_capacity = 1024;
        let (version, lifecycle) = if job.stateless {
            let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
            (
                ProtocolVersion::V_2026_07_28,
                ClientLifecycleMode::Discover { preferred_versions },
            )
        } else {
            (
                ProtocolVersion::V_2025_11_25,
                ClientLifecycleMode::Initialize,
            )
        };
        let transport = StreamableHttpClientTransport::with_client(http.build()?, config);
        let follower = Follower {
            job,
            version,
            calls: Mutex::default(),
        };
        Ok(Self(
            follower.serve_with_lifecycle(transport, lifecycle).await?,
        ))
    }
}

impl Caller for Rmcp {
    async fn call(&self, job: &Job) -> Result<()> {
        let (name, arguments) = job.tool();
        let Value::Object(arguments) = serde_json::to_value(arguments)? else {
            bail!("not an object")
        };
        let request =
            CallToolRequest::new(CallToolRequestParams::new(name).with_arguments(arguments));
        let request = ClientRequest::CallToolRequest(request);
        let call = self
            .0
            .send_request_with_option(request, PeerRequestOptions::no_options())
            .await?;
        let token = call.progress_token.clone();
        let ServerResult::CallToolResult(result) = call.await_response().await? else {
            bail!("not a tool's result")
        };
        let steps = self.0.service().calls().remove(&token).unwrap_or_default();
        let text = result
            .content
            .first()
            .and_then(|content| content.as_text())
            .context("no text")?;
        job.check(&steps, result.is_error == Some(true), &text.text)
    }
}

fn main() -> Result<()> {
    let job = Job::from_args()?;
    #[allow(deprecated, reason = "mcp-session's client has the same provider")]
    let provider = rustls::crypto::ring::default_provider();
    ensure!(provider.install_default().is_ok(), "TLS is set up already");
    job.measure_on_tokio(Rmcp::connect(job))
}
