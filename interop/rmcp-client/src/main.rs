//! The official Rust SDK's client, at each revision that it speaks, against the server at `MCP_URL`.

use std::error::Error;

use rmcp::model::{
    CallToolRequestParams, ClientConfig, ProgressNotificationParam, ProtocolVersion,
};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, NotificationContext};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::{ClientHandler, Peer, RoleClient};
use serde_json::{Value, json};
use tokio::sync::mpsc;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Recorder {
    version: ProtocolVersion,
    progress: mpsc::UnboundedSender<(f64, Option<f64>)>,
}

impl ClientHandler for Recorder {
    async fn on_progress(
        &self,
        event: ProgressNotificationParam,
        _: NotificationContext<RoleClient>,
    ) {
        self.progress
            .send((event.progress, event.total))
            .expect("the check is listening");
    }

    fn get_info(&self) -> ClientConfig {
        ClientConfig::default().with_protocol_version(self.version.clone())
    }
}

async fn call(server: &Peer<RoleClient>, tool: &'static str, arguments: Value) -> Result<String> {
    let params =
        CallToolRequestParams::new(tool).with_arguments(serde_json::from_value(arguments)?);
    let result = server.call_tool(params).await?;
    Ok(result.content[0]
        .as_text()
        .ok_or("the result is not text")?
        .text
        .clone())
}

async fn check(url: &str, version: ProtocolVersion, lifecycle: ClientLifecycleMode) -> Result<()> {
    let (progress, mut events) = mpsc::unbounded_channel();
    let client = Recorder {
        version: version.clone(),
        progress,
    }
    .serve_with_lifecycle(StreamableHttpClientTransport::from_uri(url), lifecycle)
    .await?;

    let info: Value = serde_json::from_str(&call(&client, "request_info", json!({})).await?)?;
    assert_eq!(info["protocol_version"], version.as_str());
    assert_eq!(
        call(&client, "count", json!({ "n": 20 })).await?,
        "counted 20"
    );
    client.cancel().await?;

    let mut seen = Vec::new();
    while let Some(event) = events.recv().await {
        seen.push(event);
    }
    assert_eq!(
        seen,
        (1..=20)
            .map(|k| (f64::from(k), Some(20.0)))
            .collect::<Vec<_>>()
    );
    println!("ok: rmcp over Streamable HTTP at {version}");
    Ok(())
}

// rmcp spawns a task for each notification; on one thread they run in the order of arrival.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = std::env::var("MCP_URL")?;
    for version in [
        ProtocolVersion::V_2025_03_26,
        ProtocolVersion::V_2025_06_18,
        ProtocolVersion::V_2025_11_25,
    ] {
        check(&url, version, ClientLifecycleMode::Initialize).await?;
    }
    let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
    check(
        &url,
        ProtocolVersion::V_2026_07_28,
        ClientLifecycleMode::Discover { preferred_versions },
    )
    .await
}
