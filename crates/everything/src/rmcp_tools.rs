//! The demo's own tools again, written with rmcp's macros.
#![allow(deprecated, reason = "rmcp marks logging so, and `notify` logs")]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::request::Parts;
use mcp_session_driver::Call;
use mcp_session_rmcp::Rmcp;
use rmcp::handler::server::{router::tool::ToolRouter, tool::Extension, wrapper::Parameters};
use rmcp::model::{
    Implementation, LoggingLevel, LoggingMessageNotificationParam, ProgressNotificationParam,
    ServerCapabilities, ServerConfig, SetLevelRequestParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler, tool, tool_handler, tool_router};

use crate::tools::{Echo, Series, describe_request};

/// Built once: by default, the macro builds a router for each call.
static ROUTER: LazyLock<ToolRouter<Tools>> = LazyLock::new(Tools::tool_router);

/// `echo`, `count`, `notify` and `request_info`, as an rmcp handler.
pub fn rmcp_handler() -> Rmcp<impl ServerHandler> {
    Rmcp::new(|| Ok(Tools::default()))
}

#[derive(Default)]
struct Tools {
    quiet: AtomicBool,
}

async fn pause(interval_ms: u64) {
    if interval_ms > 0 {
        tokio::time::sleep(Duration::from_millis(interval_ms)).await;
    }
}

#[tool_router]
impl Tools {
    #[tool(description = "Returns its text")]
    fn echo(&self, Parameters(Echo { text }): Parameters<Echo>) -> String {
        text
    }

    #[tool(description = "Reports progress from 1 to n")]
    async fn count(
        &self,
        Parameters(Series {
            n,
            interval_ms,
            pad,
        }): Parameters<Series>,
        Extension(call): Extension<Call>,
        context: RequestContext<RoleServer>,
    ) -> Result<String, String> {
        if pad > call.server().config().limits.message_bytes {
            return Err("`pad` is larger than a message may be".into());
        }
        let token = context.meta.get_progress_token();
        for step in 1..=n {
            context
                .ct
                .run_until_cancelled(pause(interval_ms))
                .await
                .ok_or("cancelled")?;
            let Some(token) = token.clone() else {
                tokio::task::consume_budget().await;
                continue;
            };
            let progress = ProgressNotificationParam::new(token, step.into())
                .with_total(n.into())
                .with_message("x".repeat(pad));
            context
                .peer
                .notify_progress(progress)
                .await
                .map_err(|error| error.to_string())?;
        }
        Ok(format!("counted {n}"))
    }

    #[tool(description = "Returns at once, then logs 1 to n outside any call")]
    fn notify(
        &self,
        Parameters(Series { n, interval_ms, .. }): Parameters<Series>,
        Extension(call): Extension<Call>,
        peer: Peer<RoleServer>,
    ) -> Result<String, String> {
        call.session_id()
            .ok_or("`notify` needs a session, and this request has none")?;
        let n = if self.quiet.load(Relaxed) { 0 } else { n };
        tokio::spawn(async move {
            // "Cancelled" includes "ended": the result goes first.
            call.cancelled().await;
            drop(call);
            for step in 1..=n {
                pause(interval_ms).await;
                let message = LoggingMessageNotificationParam::new(LoggingLevel::Info, step.into());
                if peer.notify_logging_message(message).await.is_err() {
                    break;
                }
            }
        });
        Ok("started".into())
    }

    #[tool(description = "Describes the request that carried this call")]
    fn request_info(
        &self,
        Extension(call): Extension<Call>,
        context: RequestContext<RoleServer>,
    ) -> String {
        let headers = context
            .extensions
            .get::<Parts>()
            .into_iter()
            .flat_map(|parts| &parts.headers);
        describe_request(
            &call,
            headers.map(|(name, value)| {
                (
                    name.as_str(),
                    str::from_utf8(value.as_bytes()).unwrap_or_default(),
                )
            }),
        )
    }
}

#[tool_handler(router = ROUTER)]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(
            ServerCapabilities::builder()
                .enable_logging()
                .enable_tools()
                .build(),
        )
        .with_server_info(Implementation::new("everything", env!("CARGO_PKG_VERSION")))
    }

    async fn set_level(
        &self,
        request: SetLevelRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.quiet.store(
            !matches!(request.level, LoggingLevel::Debug | LoggingLevel::Info),
            Relaxed,
        );
        Ok(())
    }
}
