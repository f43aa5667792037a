//! A client that calls either transport as a tower service.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::body::Body;
use http_body_util::BodyExt;
use mcp_session_rmcp::Rmcp;
use mcp_session_tower::{McpService, Server, Value, json};
use rmcp::transport::streamable_http_server::StreamableHttpService;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use tokio::sync::mpsc;
use tower_service::Service;

use crate::subject::Subject;

pub(crate) struct Client {
    app: axum::Router,
    pub(crate) session: Option<http::HeaderValue>,
    told: mpsc::UnboundedReceiver<Value>,
}

/// A response's messages, whether it is JSON or an event stream.
pub(crate) struct Messages(Body, VecDeque<Value>);

impl Messages {
    pub(crate) async fn next(&mut self) -> Value {
        while self.1.is_empty() {
            let data = self
                .0
                .frame()
                .await
                .expect("the response has ended")
                .unwrap()
                .into_data()
                .unwrap();
            let lines = str::from_utf8(&data)
                .unwrap()
                .lines()
                .map(|line| line.trim_start_matches("data: "));
            self.1.extend(
                lines
                    .filter(|line| line.starts_with('{'))
                    .map(|line| line.parse::<Value>().unwrap()),
            );
        }
        let mut message = self.1.pop_front().unwrap();
        // We name the server in every 2026-07-28 result, as the specification recommends.
        if let Some(result) = message.get_mut("result").and_then(Value::as_object_mut) {
            result.remove("_meta");
        }
        message
    }
}

impl Client {
    pub(crate) fn ours() -> (Self, Server) {
        let (tell, told) = mpsc::unbounded_channel();
        let handler = Rmcp::new(move || {
            Ok(Subject {
                calls: 0.into(),
                tell: tell.clone(),
            })
        });
        let server = Server::new(handler.config().unwrap(), handler);
        let app = axum::Router::new().fallback_service(McpService::new(server.clone()));
        (
            Self {
                app,
                session: None,
                told,
            },
            server,
        )
    }

    pub(crate) fn theirs() -> Self {
        let (tell, told) = mpsc::unbounded_channel();
        let factory = move || {
            Ok(Subject {
                calls: 0.into(),
                tell: tell.clone(),
            })
        };
        let service = StreamableHttpService::new(
            factory,
            Arc::new(LocalSessionManager::default()),
            Default::default(),
        );
        Self {
            app: axum::Router::new().fallback_service(service),
            session: None,
            told,
        }
    }

    pub(crate) async fn http(
        &mut self,
        method: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> (u16, Messages) {
        let always = [
            ("host", "localhost"),
            ("accept", "application/json, text/event-stream"),
            ("content-type", "application/json"),
            ("x-tenant", "acme"),
        ];
        let mut request = http::Request::builder().method(method).uri("/mcp");
        for (name, value) in always.iter().chain(headers) {
            request = request.header(*name, *value);
        }
        if let Some(session) = &self.session {
            request = request.header("mcp-session-id", session);
        }
        let response = self
            .app
            .call(request.body(Body::from(body)).unwrap())
            .await
            .unwrap();
        let named = ["mcp-session-id", "x-connection-id"]
            .iter()
            .find_map(|name| response.headers().get(*name));
        self.session = named.cloned().or(self.session.take());
        (
            response.status().as_u16(),
            Messages(response.into_body(), VecDeque::new()),
        )
    }

    pub(crate) async fn post(&mut self, mut message: Value) -> Messages {
        message["jsonrpc"] = "2.0".into();
        self.http("POST", &[], message.to_string()).await.1
    }

    pub(crate) async fn initialize(&mut self, name: &str, version: &str) -> Value {
        self.session = None;
        let capabilities = json!({ "sampling": {}, "roots": {}, "elicitation": {} });
        let params = json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": { "name": name, "version": "1" } });
        let result = self
            .post(json!({ "id": 0, "method": "initialize", "params": params }))
            .await
            .next()
            .await;
        self.post(json!({ "method": "notifications/initialized" }))
            .await;
        result
    }

    pub(crate) async fn start(&mut self) {
        self.initialize("tester", "2025-06-18").await;
    }

    pub(crate) async fn call(&mut self, params: Value) -> Messages {
        self.post(json!({ "id": "call", "method": "tools/call", "params": params }))
            .await
    }

    pub(crate) async fn listen(&mut self) -> Messages {
        self.http("GET", &[], String::new()).await.1
    }

    pub(crate) async fn stateless(&mut self, method: &str, mut params: Value) -> (u16, Messages) {
        params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
        params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
            json!({ "roots": {}, "sampling": {} });
        params["_meta"]["io.modelcontextprotocol/clientInfo"] =
            json!({ "name": "tester", "version": "1" });
        let mut headers = vec![
            ("mcp-protocol-version", "2026-07-28"),
            ("mcp-method", method),
        ];
        headers.extend(params["name"].as_str().map(|name| ("mcp-name", name)));
        self.http(
            "POST",
            &headers,
            json!({ "jsonrpc": "2.0", "id": 5, "method": method, "params": params }).to_string(),
        )
        .await
    }

    /// Answers the server's next request, and gives it without its ID, which is the transport's choice.
    pub(crate) async fn answer(&mut self, stream: &mut Messages, mut answer: Value) -> Value {
        let mut request = stream.next().await;
        answer["id"] = request["id"].take();
        self.post(answer).await;
        request
    }

    pub(crate) async fn told(&mut self) -> Value {
        self.told.recv().await.unwrap()
    }
}
