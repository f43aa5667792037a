//! What is particular to a server behind a router and middleware.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, Request};
use axum::middleware::map_request;
use http_body_util::{BodyExt, channel::Channel};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use mcp_session_tower::{
    Builder, Call, Caller, CancelReason, Config, McpService, Progress, Reply, Response, SendError,
    Server, Value, extension, json,
};
use tokio::sync::mpsc;
use tower_service::Service;

#[derive(Clone)]
struct Tenant(&'static str);
struct Claims(&'static str);

/// A server whose every method describes its caller.
fn describing(change: impl FnOnce(&mut Config)) -> Builder {
    let mut config = Config::new("test", "1");
    change(&mut config);
    Server::builder(config, async |call: Call| {
        Reply::json(&json!({
            "principal": call.principal(),
            "peer": call.peer(),
            "tenant": extension(&call).map(|Tenant(name)| name),
            "claims": call.extension().map(|Claims(claims)| claims),
        }))
    })
}

fn mounted(builder: Builder) -> axum::Router {
    axum::Router::new().route_service("/mcp", McpService::new(builder.build()))
}

fn post(target: &str) -> http::request::Builder {
    Request::post(target).header("content-type", "application/json")
}

fn message(method: &str, params: Value) -> Body {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })
        .to_string()
        .into()
}

fn describe(request: http::request::Builder) -> Request {
    request.body(message("describe", json!({}))).unwrap()
}

async fn json_of(response: http::Response<impl http_body::Body<Error: std::fmt::Debug>>) -> Value {
    serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap()
}

async fn next_data(body: &mut Body) -> String {
    let frame = body.frame().await.unwrap().unwrap().into_data().unwrap();
    str::from_utf8(&frame)
        .unwrap()
        .lines()
        .find_map(|line| line.strip_prefix("data: "))
        .unwrap()
        .into()
}

#[tokio::test]
async fn http_sse_is_told_the_path_that_it_used_however_the_service_is_mounted() {
    let service = McpService::new(describing(|_| {}).build());
    let inner = axum::Router::new().route_service("/tools", service.clone());
    let mut app = axum::Router::new()
        .route_service("/plain", service.clone())
        .nest_service("/nested", service)
        .nest("/teams/{team}", inner);
    for path in ["/plain", "/nested", "/nested/sse", "/teams/a%20b/tools"] {
        let mut stream = app
            .call(Request::get(path).body(Body::empty()).unwrap())
            .await
            .unwrap()
            .into_body();
        let endpoint = next_data(&mut stream).await;
        assert!(
            endpoint.starts_with(&format!("{path}?sessionId=")),
            "{endpoint}"
        );
        assert_eq!(
            app.call(describe(post(&endpoint))).await.unwrap().status(),
            202
        );
        assert!(next_data(&mut stream).await.contains(r#""result""#));
    }
}

#[tokio::test]
async fn its_own_routing_serves_only_the_configured_paths() {
    let server = describing(|_| {})
        .other_paths(async |head, _| (head.path() == "/health").then(|| Response::new(204)));
    let mut service = McpService::new(server.build()).with_own_routing();
    for (path, status) in [("/mcp", 200), ("/health", 204), ("/other", 404)] {
        assert_eq!(
            service.call(describe(post(path))).await.unwrap().status(),
            status,
            "{path}"
        );
    }
}

#[tokio::test]
async fn what_middleware_and_the_hook_attach_both_reach_the_handler() {
    let server =
        describing(|_| {}).authenticate(async |_| Ok(Caller::default().with(Claims("admin"))));
    let mut app = mounted(server).layer(map_request(async |mut request: Request| {
        request.extensions_mut().insert(Caller::new("alice"));
        request.extensions_mut().insert(Tenant("acme"));
        request
    }));
    let peer = ConnectInfo(SocketAddr::from(([127, 0, 0, 1], 5000)));
    let response = app
        .call(describe(post("/mcp").extension(peer)))
        .await
        .unwrap();
    let expected = json!({ "principal": "alice", "peer": "127.0.0.1:5000", "tenant": "acme", "claims": "admin" });
    assert_eq!(json_of(response).await["result"], expected);
}

#[tokio::test]
async fn a_session_serves_only_the_principal_that_middleware_named() {
    let mut app = mounted(describing(|_| {}));
    let hello = message("initialize", json!({ "protocolVersion": "2025-11-25" }));
    let opened = app
        .call(
            post("/mcp")
                .extension(Caller::new("alice"))
                .body(hello)
                .unwrap(),
        )
        .await
        .unwrap();
    for (caller, status) in [
        (Caller::new("alice"), 200),
        (Caller::new("bob"), 404),
        (Caller::default(), 404),
    ] {
        let request = post("/mcp").header("mcp-session-id", &opened.headers()["mcp-session-id"]);
        assert_eq!(
            app.call(describe(request.extension(caller)))
                .await
                .unwrap()
                .status(),
            status
        );
    }
}

#[tokio::test]
async fn dropping_a_response_or_its_future_cancels_a_stateless_call() {
    let (tell, mut told) = mpsc::unbounded_channel();
    let server = Server::new(Config::new("test", "1"), move |call: Call| {
        let tell = tell.clone();
        async move {
            call.progress(Progress::new(1)).await?;
            tell.send(None).unwrap();
            tell.send(Some(call.cancelled().await)).unwrap();
            Ok(Reply::empty())
        }
    });
    let mut service = McpService::new(server);
    for token in [json!(1), Value::Null] {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "progressToken": token,
        });
        let request = post("/")
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", "wait");
        let responding = service.call(
            request
                .body(message("wait", json!({ "_meta": meta })))
                .unwrap(),
        );
        if token.is_null() {
            tokio::select! {
                _ = responding => panic!("there is nothing to respond with"),
                started = told.recv() => assert_eq!(started, Some(None)),
            }
        } else {
            let _streaming = responding.await;
            assert_eq!(told.recv().await, Some(None));
        }
        assert_eq!(
            told.recv().await,
            Some(Some(SendError::Cancelled(CancelReason::Disconnected)))
        );
    }
}

#[tokio::test]
async fn a_body_of_unknown_length_is_held_to_the_limits() {
    type Change = fn(&mut Config);
    let cases: [(Change, u16); 3] = [
        (|config| config.limits.message_bytes = 1000, 413),
        (|config| config.limits.buffered_bytes = 1000, 503),
        (
            |config| config.limits.body_timeout = Duration::from_millis(1),
            408,
        ),
    ];
    for (change, status) in cases {
        let server = describing(change).build();
        let (mut sender, body) = Channel::<Bytes, Infallible>::new(1);
        sender.send_data(vec![b' '; 5000].into()).await.unwrap();
        let response = McpService::new(server.clone())
            .call(post("/").body(body).unwrap())
            .await
            .unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(server.stats().buffered_bytes, 0);
        assert_eq!(server.stats().refusals.values().sum::<u64>(), 1);
    }
}

#[tokio::test]
async fn http_2_is_served_and_its_authority_is_checked() {
    let (near, far) = tokio::io::duplex(4096);
    let service = TowerToHyperService::new(McpService::new(describing(|_| {}).build()));
    let serving = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(serving.serve_connection(TokioIo::new(far), service));
    let (mut client, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near))
            .await
            .unwrap();
    tokio::spawn(connection);
    let served = client
        .send_request(describe(post("http://localhost/mcp")))
        .await
        .unwrap();
    assert!(json_of(served).await["result"].is_object());
    let refused = client
        .send_request(describe(post("http://elsewhere.test/mcp")))
        .await
        .unwrap();
    assert_eq!(refused.status(), 403);
}

#[tokio::test]
async fn an_upgrade_on_a_connection_that_cannot_switch_is_refused_and_opens_no_session() {
    let server = describing(|_| {}).build();
    for protocols in ["websocket", "WebSocket", "other/1 , websocket"] {
        let upgrade = Request::get("/")
            .header("upgrade", protocols)
            .body(Body::empty())
            .unwrap();
        let refusal = McpService::new(server.clone()).call(upgrade).await.unwrap();
        assert_eq!(
            (refusal.status().as_u16(), server.stats().sessions),
            (400, 0)
        );
        assert!(
            json_of(refusal).await["error"]["message"]
                .as_str()
                .unwrap()
                .contains("not serve WebSocket")
        );
    }
    // Any other protocol is an offer that a server may pass over.
    let upgrade = Request::get("/")
        .header("upgrade", "h2c")
        .body(Body::empty())
        .unwrap();
    assert_eq!(
        McpService::new(server)
            .call(upgrade)
            .await
            .unwrap()
            .status(),
        200
    );
}
