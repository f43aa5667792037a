//! The handler under test.
#![allow(deprecated, reason = "sampling, roots and logging are still in use")]

use std::borrow::Cow;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::request::Parts;
use rmcp::model::*;
use rmcp::service::{NotificationContext, PeerRequestOptions, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Value, json};
use tokio::sync::mpsc;

fn from_json<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

/// It tells the test what no client can see.
pub(crate) struct Subject {
    pub(crate) calls: AtomicU32,
    pub(crate) tell: mpsc::UnboundedSender<Value>,
}

impl Subject {
    fn tell(&self, news: Value) {
        let _ = self.tell.send(news);
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        if *self.calls.get_mut() > 1 {
            self.tell(json!("dropped"));
        }
    }
}

impl ServerHandler for Subject {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(from_json(
            json!({ "tools": { "listChanged": true }, "logging": {} }),
        ))
        .with_server_info(Implementation::new("subject", "1"))
        .with_protocol_version(ProtocolVersion::V_2025_06_18)
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        vec![
            ProtocolVersion::V_2025_03_26,
            ProtocolVersion::V_2025_06_18,
            ProtocolVersion::V_2026_07_28,
        ]
        .into()
    }

    async fn initialize(
        &self,
        request: InitializeRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<InitializeResult, ErrorData> {
        match &*request.client_info.name {
            "unwelcome" => Err(ErrorData::invalid_request("not you", None)),
            name => Ok(self.get_info().with_instructions(format!("for {name}"))),
        }
    }

    async fn set_level(
        &self,
        request: SetLevelRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.tell(json!(request.level));
        Ok(())
    }

    async fn on_roots_list_changed(&self, context: NotificationContext<RoleServer>) {
        self.tell(json!(context.peer.list_roots().await.unwrap()));
    }

    async fn on_cancelled(
        &self,
        cancelled: CancelledNotificationParam,
        _: NotificationContext<RoleServer>,
    ) {
        self.tell(json!(cancelled));
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        context.sink().notify_tool_list_changed().await.unwrap();
        context.cancelled().await;
        self.tell(json!("unsubscribed"));
        Ok(())
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        let schema = json!({ "type": "object", "properties": { "region": { "type": "string", "x-mcp-header": "Region" } } });
        Some(from_json(json!({ "name": name, "inputSchema": schema })))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (peer, calls) = (
            &context.peer,
            self.calls.fetch_add(1, Ordering::Relaxed) + 1,
        );
        if let Some(token) = context.meta.get_progress_token() {
            peer.notify_progress(ProgressNotificationParam::new(token, 1.0))
                .await
                .unwrap();
        }
        if let Some(token) = context.meta.get_progress_token()
            && context.meta.contains_key("flood")
        {
            for step in 2..=200 {
                let progress = ProgressNotificationParam::new(token.clone(), step.into());
                peer.notify_progress(progress.with_message("a\u{2028}b"))
                    .await
                    .unwrap();
            }
        }
        let seen = match &*request.name {
            "calls" => json!(calls),
            "describe" => json!({
                "calls": calls,
                "id": context.id,
                "meta": context.meta,
                "arguments": request.arguments,
                "client": peer.peer_info().as_deref(),
                "tenant": context.extensions.get::<Parts>().unwrap().headers["x-tenant"].to_str().unwrap(),
            }),
            "log" => json!(
                peer.notify_logging_message(from_json(json!({ "level": "debug", "data": 1 })))
                    .await
                    .is_ok()
            ),
            "sample" => {
                let sampled = peer
                    .create_message(from_json(json!({ "messages": [], "maxTokens": 5 })))
                    .await;
                json!(sampled.map_err(|error| error.to_string()))
            }
            "elicit" => {
                let form = json!({ "message": "Name?", "requestedSchema": { "type": "object", "properties": {} } });
                let request = from_json(json!({ "method": "elicitation/create", "params": form }));
                json!(peer.send_request(request).await.unwrap())
            }
            "give_up" => {
                let options = PeerRequestOptions::with_timeout(Duration::from_millis(1));
                let asked = peer
                    .send_request_with_option(from_json(json!({ "method": "roots/list" })), options)
                    .await;
                json!(asked.unwrap().await_response().await.is_err())
            }
            "rounds" if request.request_state.is_none() => {
                let asks = json!({ "roots": { "method": "roots/list" } });
                let input = json!({ "resultType": "input_required", "inputRequests": asks, "requestState": "first" });
                return Ok(from_json::<InputRequiredResult>(input).into());
            }
            "rounds" => json!([request.request_state, request.input_responses]),
            "wait" => {
                context.ct.cancelled().await;
                self.tell(json!("cancelled"));
                Value::Null
            }
            "panic" => panic!("as the test asked"),
            _ => {
                return Err(ErrorData::resource_not_found(
                    "no such tool",
                    Some(json!(7)),
                ));
            }
        };
        Ok(CallToolResult::structured(json!({ "seen": seen })).into())
    }
}
