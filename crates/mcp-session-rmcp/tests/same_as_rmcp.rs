//! One handler on rmcp's transport and on ours: a client must see the same.
#![allow(deprecated, reason = "sampling, roots and logging are still in use")]

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::body::Body;
use http::request::Parts;
use http_body_util::BodyExt;
use mcp_session_rmcp::Rmcp;
use mcp_session_tower::{McpService, Server, Value, json};
use rmcp::model::*;
use rmcp::service::{NotificationContext, PeerRequestOptions, RequestContext, SubscriptionContext};
use rmcp::transport::streamable_http_server::StreamableHttpService;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use tokio::sync::mpsc;
use tower_service::Service;

fn from_json<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

/// It tells the test what no client can see.
struct Subject {
    calls: AtomicU32,
    tell: mpsc::UnboundedSender<Value>,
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
        ServerConfig::new(from_json(json!({ "tools": { "listChanged": true }, "logging": {} })))
            .with_server_info(Implementation::new("subject", "1"))
            .with_protocol_version(ProtocolVersion::V_2025_06_18)
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        vec![ProtocolVersion::V_2025_03_26, ProtocolVersion::V_2025_06_18, ProtocolVersion::V_2026_07_28]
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

    async fn on_cancelled(&self, cancelled: CancelledNotificationParam, _: NotificationContext<RoleServer>) {
        self.tell(json!(cancelled));
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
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
        let (peer, calls) = (&context.peer, self.calls.fetch_add(1, Ordering::Relaxed) + 1);
        if let Some(token) = context.meta.get_progress_token() {
            peer.notify_progress(ProgressNotificationParam::new(token, 1.0)).await.unwrap();
        }
        let seen = match &*request.name {
            "describe" => json!({
                "calls": calls,
                "id": context.id,
                "meta": context.meta,
                "arguments": request.arguments,
                "client": peer.peer_info().as_deref(),
                "tenant": context.extensions.get::<Parts>().unwrap().headers["x-tenant"].to_str().unwrap(),
            }),
            "log" => json!(
                peer.notify_logging_message(from_json(json!({ "level": "debug", "data": 1 }))).await.is_ok()
            ),
            "sample" => {
                let sampled = peer.create_message(from_json(json!({ "messages": [], "maxTokens": 5 }))).await;
                json!(sampled.map_err(|error| error.to_string()))
            }
            "elicit" => {
                let form =
                    json!({ "message": "Name?", "requestedSchema": { "type": "object", "properties": {} } });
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
                let input =
                    json!({ "resultType": "input_required", "inputRequests": asks, "requestState": "first" });
                return Ok(from_json::<InputRequiredResult>(input).into());
            }
            "rounds" => json!([request.request_state, request.input_responses]),
            "wait" => {
                context.ct.cancelled().await;
                self.tell(json!("cancelled"));
                Value::Null
            }
            "panic" => panic!("as the test asked"),
            _ => return Err(ErrorData::resource_not_found("no such tool", Some(json!(7)))),
        };
        Ok(CallToolResult::structured(json!({ "seen": seen })).into())
    }
}

struct Client {
    app: axum::Router,
    session: Option<http::HeaderValue>,
    told: mpsc::UnboundedReceiver<Value>,
}

/// A response's messages, whether it is JSON or an event stream.
struct Messages(Body, VecDeque<Value>);

impl Messages {
    async fn next(&mut self) -> Value {
        while self.1.is_empty() {
            let data = self.0.frame().await.expect("the response has ended").unwrap().into_data().unwrap();
            let lines = str::from_utf8(&data).unwrap().lines().map(|line| line.trim_start_matches("data: "));
            self.1.extend(
                lines.filter(|line| line.starts_with('{')).map(|line| line.parse::<Value>().unwrap()),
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
    fn ours() -> (Self, Server) {
        let (tell, told) = mpsc::unbounded_channel();
        let handler = Rmcp::new(move || Ok(Subject { calls: 0.into(), tell: tell.clone() }));
        let server = Server::new(handler.config().unwrap(), handler);
        let app = axum::Router::new().fallback_service(McpService::new(server.clone()));
        (Self { app, session: None, told }, server)
    }

    fn theirs() -> Self {
        let (tell, told) = mpsc::unbounded_channel();
        let factory = move || Ok(Subject { calls: 0.into(), tell: tell.clone() });
        let service =
            StreamableHttpService::new(factory, Arc::new(LocalSessionManager::default()), Default::default());
        Self { app: axum::Router::new().fallback_service(service), session: None, told }
    }

    async fn http(&mut self, method: &str, headers: &[(&str, &str)], body: String) -> (u16, Messages) {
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
        let response = self.app.call(request.body(Body::from(body)).unwrap()).await.unwrap();
        let named =
            ["mcp-session-id", "x-connection-id"].iter().find_map(|name| response.headers().get(*name));
        self.session = named.cloned().or(self.session.take());
        (response.status().as_u16(), Messages(response.into_body(), VecDeque::new()))
    }

    async fn post(&mut self, mut message: Value) -> Messages {
        message["jsonrpc"] = "2.0".into();
        self.http("POST", &[], message.to_string()).await.1
    }

    async fn initialize(&mut self, name: &str, version: &str) -> Value {
        self.session = None;
        let capabilities = json!({ "sampling": {}, "roots": {}, "elicitation": {} });
        let params = json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": { "name": name, "version": "1" } });
        let result =
            self.post(json!({ "id": 0, "method": "initialize", "params": params })).await.next().await;
        self.post(json!({ "method": "notifications/initialized" })).await;
        result
    }

    async fn start(&mut self) {
        self.initialize("tester", "2025-06-18").await;
    }

    async fn call(&mut self, params: Value) -> Messages {
        self.post(json!({ "id": "call", "method": "tools/call", "params": params })).await
    }

    async fn listen(&mut self) -> Messages {
        self.http("GET", &[], String::new()).await.1
    }

    async fn stateless(&mut self, method: &str, mut params: Value) -> (u16, Messages) {
        params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
        params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
            json!({ "roots": {}, "sampling": {} });
        params["_meta"]["io.modelcontextprotocol/clientInfo"] = json!({ "name": "tester", "version": "1" });
        let mut headers = vec![("mcp-protocol-version", "2026-07-28"), ("mcp-method", method)];
        headers.extend(params["name"].as_str().map(|name| ("mcp-name", name)));
        self.http(
            "POST",
            &headers,
            json!({ "jsonrpc": "2.0", "id": 5, "method": method, "params": params }).to_string(),
        )
        .await
    }

    /// Answers the server's next request, and gives it without its ID, which is the transport's choice.
    async fn answer(&mut self, stream: &mut Messages, mut answer: Value) -> Value {
        let mut request = stream.next().await;
        answer["id"] = request["id"].take();
        self.post(answer).await;
        request
    }

    async fn told(&mut self) -> Value {
        self.told.recv().await.unwrap()
    }
}

async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.expect("it hangs")
}

/// What `script` sees, which must not depend on the transport.
async fn on_both(script: impl AsyncFn(Client) -> Value) -> Value {
    let expected = in_time(script(Client::theirs())).await;
    assert_eq!(in_time(script(Client::ours().0)).await, expected);
    expected
}

#[tokio::test]
async fn an_overridden_initialize_answers_and_negotiates() {
    for (offered, chosen) in
        [("2025-03-26", "2025-03-26"), ("2025-11-25", "2025-06-18"), ("1999-01-01", "2025-06-18")]
    {
        let seen = on_both(async |mut client| {
            let result = client.initialize("tester", offered).await;
            json!([result, client.call(json!({ "name": "describe" })).await.next().await])
        })
        .await;
        assert_eq!(seen[0]["result"]["instructions"], "for tester");
        assert_eq!(seen[1]["result"]["structuredContent"]["seen"]["client"]["protocolVersion"], chosen);
    }
}

#[tokio::test]
async fn the_session_follows_the_version_that_the_handler_chose() {
    let (mut client, server) = Client::ours();
    client.initialize("tester", "2025-11-25").await;
    let id = mcp_session_tower::SessionId::parse(client.session.unwrap().to_str().unwrap()).unwrap();
    assert_eq!(server.session(id).unwrap().info().unwrap().version().as_str(), "2025-06-18");
}

#[tokio::test]
async fn a_refused_initialize_leaves_no_session() {
    let seen = on_both(async |mut client| client.initialize("unwelcome", "2025-06-18").await).await;
    assert_eq!(seen["error"]["message"], "not you");
    let (mut client, server) = Client::ours();
    client.initialize("unwelcome", "2025-06-18").await;
    assert_eq!(server.stats().sessions, 0);
}

#[tokio::test]
async fn each_session_has_a_handler_that_ends_with_it() {
    let seen = on_both(async |mut client| {
        let mut seen = Vec::new();
        for _ in 0..2 {
            client.start().await;
            for _ in 0..2 {
                let params =
                    json!({ "name": "describe", "arguments": { "a": [1] }, "_meta": { "trace": 3 } });
                seen.push(client.call(params).await.next().await);
            }
            client.http("DELETE", &[], String::new()).await;
            assert_eq!(client.told().await, "dropped");
        }
        seen.into()
    })
    .await;
    let calls = |index: usize| &seen[index]["result"]["structuredContent"]["seen"]["calls"];
    assert_eq!([calls(0), calls(1), calls(2)], [1, 2, 1]);
}

#[tokio::test]
async fn errors_and_the_session_layers_own_methods_are_the_handlers() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut seen = Vec::new();
        for (method, params) in [
            ("tools/call", json!({ "name": "missing" })),
            ("tools/call", json!({ "name": "panic" })),
            ("tools/call", json!({ "name": "describe", "arguments": null })),
            ("tools/call", json!({ "arguments": {} })),
            ("tools/list", json!({})),
            ("resources/subscribe", json!({ "uri": "file:///a" })),
            ("custom/method", json!({})),
            ("logging/setLevel", json!({ "level": "error" })),
            ("ping", json!({})),
        ] {
            seen.push(client.post(json!({ "id": 1, "method": method, "params": params })).await.next().await);
        }
        assert_eq!(client.told().await, "error");
        seen.into()
    })
    .await;
    assert_eq!(seen[0]["error"], json!({ "code": -32002, "message": "no such tool", "data": 7 }));
}

#[tokio::test]
async fn progress_sampling_and_elicitation_travel_with_their_call() {
    let sampled = json!({ "role": "assistant", "content": { "type": "text", "text": "hi" }, "model": "m" });
    for (tool, answer, expected) in [
        ("sample", json!({ "result": sampled }), "hi"),
        ("sample", json!({ "error": { "code": -1, "message": "declined" } }), "declined"),
        ("elicit", json!({ "result": { "action": "accept", "content": { "name": "Ada" } } }), "Ada"),
    ] {
        let seen = on_both(async |mut client| {
            client.start().await;
            let mut stream = client.call(json!({ "name": tool, "_meta": { "progressToken": "p" } })).await;
            json!([
                stream.next().await,
                client.answer(&mut stream, answer.clone()).await,
                stream.next().await
            ])
        })
        .await;
        assert_eq!(seen[0]["params"]["progressToken"], "p");
        assert!(seen[2].to_string().contains(expected), "{seen}");
    }
}

#[tokio::test]
async fn what_belongs_to_no_call_travels_on_the_listen_stream() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut stream = client.listen().await;
        client.call(json!({ "name": "log" })).await.next().await;
        let log = stream.next().await;
        client.post(json!({ "method": "notifications/roots/list_changed" })).await;
        let asked =
            client.answer(&mut stream, json!({ "result": { "roots": [{ "uri": "file:///a" }] } })).await;
        json!([log, asked, client.told().await])
    })
    .await;
    assert_eq!(seen[2]["roots"][0]["uri"], "file:///a");
}

#[tokio::test]
async fn a_cancellation_reaches_the_token_and_the_hook() {
    let seen = on_both(async |mut client| {
        client.start().await;
        let mut stream = client.call(json!({ "name": "wait", "_meta": { "progressToken": 1 } })).await;
        stream.next().await;
        client.post(json!({ "method": "notifications/cancelled", "params": { "requestId": "call", "reason": "bored" } })).await;
        let mut told = [client.told().await, client.told().await];
        told.sort_by_key(Value::is_object);
        json!(told)
    })
    .await;
    assert_eq!(seen, json!(["cancelled", { "requestId": "call", "reason": "bored" }]));
}

#[tokio::test]
async fn a_request_that_times_out_is_taken_back_under_the_id_that_the_client_saw() {
    let (mut client, _) = Client::ours();
    client.start().await;
    let mut stream = client.call(json!({ "name": "give_up" })).await;
    let (asked, retracted) = (stream.next().await, stream.next().await);
    assert_eq!(retracted["method"], "notifications/cancelled");
    assert_eq!(retracted["params"]["requestId"], asked["id"]);
}

#[tokio::test]
async fn calls_that_share_an_id_each_get_their_own_outcome() {
    let (mut client, _) = Client::ours();
    client.start().await;
    let mut streams =
        [client.call(json!({ "name": "elicit" })).await, client.call(json!({ "name": "elicit" })).await];
    for (stream, action) in streams.iter_mut().zip(["decline", "cancel"]) {
        client.answer(stream, json!({ "result": { "action": action } })).await;
        assert_eq!(stream.next().await["result"]["structuredContent"]["seen"]["action"], action);
    }
}

#[tokio::test]
async fn an_http_sse_client_that_skips_the_handshake_is_served() {
    let (mut client, _) = Client::ours();
    let mut stream = client.listen().await;
    client.call(json!({ "name": "describe" })).await;
    assert_eq!(stream.next().await["result"]["structuredContent"]["seen"]["tenant"], "acme");
}

#[tokio::test]
async fn stateless_requests_get_the_same_statuses_and_messages() {
    let answers = json!({ "roots": { "roots": [] } });
    let seen = on_both(async |mut client| {
        let mut seen = Vec::new();
        for (method, params, messages) in [
            ("tools/call", json!({ "name": "rounds" }), 1),
            (
                "tools/call",
                json!({ "name": "rounds", "requestState": "first", "inputResponses": answers }),
                1,
            ),
            ("tools/call", json!({ "name": "describe", "_meta": { "progressToken": 1 } }), 2),
            ("tools/call", json!({ "name": "log" }), 2),
            ("tools/call", json!({ "name": "sample" }), 1),
            ("tools/call", json!({ "name": "missing" }), 1),
            ("tools/list", json!({}), 1),
            ("prompts/list", json!({}), 1),
            ("server/discover", json!({}), 1),
        ] {
            let (status, mut stream) = client.stateless(method, params).await;
            for _ in 0..messages {
                seen.push(json!([status, stream.next().await]));
            }
        }
        let (status, mut unmirrored) = client
            .stateless("tools/call", json!({ "name": "describe", "arguments": { "region": "eu" } }))
            .await;
        assert_eq!((status, &unmirrored.next().await["error"]["code"]), (400, &json!(-32020)));
        seen.into()
    })
    .await;
    assert_eq!(seen[1][1]["result"]["structuredContent"]["seen"], json!(["first", answers]));
}

#[tokio::test]
async fn a_subscription_lasts_until_its_client_leaves() {
    let seen = on_both(async |mut client| {
        let filter = json!({ "notifications": { "toolsListChanged": true, "promptsListChanged": true } });
        let (_, mut stream) = client.stateless("subscriptions/listen", filter).await;
        let messages = [stream.next().await, stream.next().await];
        drop(stream);
        json!([messages, client.told().await])
    })
    .await;
    assert_eq!(seen[0][1]["method"], "notifications/tools/list_changed");
}

#[tokio::test]
async fn a_shutdown_ends_a_subscription_cleanly() {
    let (mut client, server) = Client::ours();
    let filter = json!({ "notifications": { "toolsListChanged": true } });
    let (_, mut stream) = client.stateless("subscriptions/listen", filter).await;
    stream.next().await;
    stream.next().await;
    server.shut_down();
    assert_eq!(stream.next().await["result"]["resultType"], "complete");
    assert_eq!(client.told().await, "unsubscribed");
}
