//! turbomcp at its fastest: mimalloc, bare hyper and its SIMD codec, with its limits raised to fit the load.

use std::{error::Error, sync::Arc, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use serde::Deserialize;
use serde_json::Value;
use turbomcp::{
    Implementation, ListToolsContext, McpServerCore, ServerBuilder, SessionStore, WithTools,
    http::{HttpConfig, router},
    neutral::{CallToolParams, CallToolResult, ListParams, ListToolsResult, Tool},
    prelude::*,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Above the sessions and open streams of any workload.
const CAPACITY: usize = 200_000;

#[derive(Clone)]
struct Tools;

#[server(name = "peer-turbomcp", version = "0.0.0")]
impl Tools {
    // turbomcp refuses undeclared arguments, so the nested workload's `context` is declared.
    #[tool(description = "Returns the text")]
    async fn echo(&self, text: String, context: Option<Value>) -> String {
        drop(context);
        text
    }

    #[tool(description = "Reports progress from 1 to n")]
    async fn count(&self, ctx: &CallToolContext, n: u32, interval_ms: Option<u64>) -> String {
        for step in 1..=n {
            if let Some(interval) = interval_ms.filter(|&interval| interval > 0) {
                tokio::time::sleep(Duration::from_millis(interval)).await;
            }
            ctx.progress.report(step.into(), Some(n.into()), None).await;
        }
        format!("counted {n}")
    }
}

/// A server that lists the tools of `--tools`.
#[derive(Clone)]
struct Catalogue(Arc<[Tool]>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    name: String,
    description: Option<String>,
    input_schema: Value,
}

impl From<Listed> for Tool {
    fn from(listed: Listed) -> Self {
        let mut tool = Self::new(listed.name, listed.input_schema);
        tool.description = listed.description;
        tool
    }
}

impl McpServerCore for Catalogue {
    fn server_info(&self) -> Implementation {
        Tools.server_info()
    }
}

impl WithTools for Catalogue {
    async fn list_tools(&self, _: &ListToolsContext, _: ListParams) -> McpResult<ListToolsResult> {
        Ok(ListToolsResult::new(self.0.to_vec()))
    }

    async fn call_tool(
        &self,
        ctx: &CallToolContext,
        params: CallToolParams,
    ) -> McpResult<CallToolResult> {
        Tools.call_tool(ctx, params).await
    }
}

fn serve(
    options: &launch::Options,
    server: ServerBuilder<impl McpServerCore>,
) -> Result<(), Box<dyn Error>> {
    let dispatcher = server
        .with_session_backend(Arc::new(SessionStore::with_capacity(CAPACITY)))
        .build();
    let config = HttpConfig::new()
        .max_body_bytes(launch::MAX_MESSAGE_BYTES)
        .max_concurrent_requests(CAPACITY)
        .with_session_terminator(Arc::new(dispatcher.session_terminator()));
    let service = TowerToHyperService::new(router(dispatcher, config));
    Ok(options.serve(move |socket| {
        http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone())
    })?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = launch::Options::from_args();
    let Some(json) = options.tools()? else {
        return serve(&options, Tools.into_server());
    };
    let tools = serde_json::from_str::<Vec<Listed>>(&json)?
        .into_iter()
        .map(Tool::from)
        .collect();
    serve(&options, ServerBuilder::new(Catalogue(tools)).with_tools())
}
