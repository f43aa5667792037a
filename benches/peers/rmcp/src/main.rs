//! rmcp at its fastest: mimalloc, bare hyper, JSON replies, no priming events, and no cache of finished
//! streams (with that cache, each call costs more the longer the server runs).

use std::{
    error::Error,
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    handler::server::{router::tool::ToolRouter, wrapper::Parameters},
    model::{ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, Tool},
    service::RequestContext,
    tool, tool_handler, tool_router,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::local::LocalSessionManager,
    },
};
use schemars::JsonSchema;
use serde::Deserialize;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Built once: by default, the macro builds a router for each call.
static ROUTER: LazyLock<ToolRouter<Tools>> = LazyLock::new(Tools::tool_router);
static LISTED: OnceLock<Vec<Tool>> = OnceLock::new();

#[derive(Deserialize, JsonSchema)]
struct Echo {
    text: String,
}

#[derive(Deserialize, JsonSchema)]
struct Count {
    n: u32,
    #[serde(default)]
    interval_ms: u64,
}

struct Tools;

#[tool_router]
impl Tools {
    #[tool(description = "Returns the text")]
    fn echo(&self, Parameters(Echo { text }): Parameters<Echo>) -> String {
        text
    }

    #[tool(description = "Reports progress from 1 to n")]
    async fn count(
        &self,
        Parameters(Count { n, interval_ms }): Parameters<Count>,
        context: RequestContext<RoleServer>,
    ) -> Result<String, String> {
        let token = context
            .meta
            .get_progress_token()
            .ok_or("no progress token")?;
        for step in 1..=n {
            if interval_ms > 0 {
                tokio::time::sleep(Duration::from_millis(interval_ms)).await;
            }
            let progress =
                ProgressNotificationParam::new(token.clone(), step.into()).with_total(n.into());
            context
                .peer
                .notify_progress(progress)
                .await
                .map_err(|error| error.to_string())?;
        }
        Ok(format!("counted {n}"))
    }
}

#[tool_handler(router = ROUTER)]
impl ServerHandler for Tools {
    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            LISTED.get_or_init(|| ROUTER.list_all()).clone(),
        ))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = launch::Options::from_args();
    if let Some(json) = options.tools()? {
        let tools = serde_json::from_str(&json)?;
        LISTED.get_or_init(|| tools);
    }
    if options.stdio {
        return options.runtime()?.block_on(async {
            Tools
                .serve(rmcp::transport::stdio())
                .await?
                .waiting()
                .await?;
            Ok(())
        });
    }
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.sse_retry = None;
    sessions.session_config.completed_cache_ttl = Duration::ZERO;
    let config = StreamableHttpServerConfig::default()
        .with_json_response(true)
        .with_sse_retry(None)
        .with_max_request_body_bytes(launch::MAX_MESSAGE_BYTES);
    let service = TowerToHyperService::new(StreamableHttpService::new(
        || Ok(Tools),
        Arc::new(sessions),
        config,
    ));
    Ok(options.serve(move |socket| {
        http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone())
    })?)
}
