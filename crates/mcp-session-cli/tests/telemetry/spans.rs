//! Spans, as an OpenTelemetry exporter gets them.

use mcp_session_tokio::client::Client;
use mcp_session_tokio::{Call, Reply};
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, TraceId};
use opentelemetry_sdk::trace::SpanData;
use serde_json::{Value, json};
use testkit::{Request, eventually, rpc};
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::serve::Serve;
use crate::support::Remote;
use crate::{EXPORTER, observe};

const CALLER: &str = "00f067aa0ba902b7";

/// Waits until a trace has `count` spans, and gives them in the order in which they started.
fn spans_of(trace: &str, count: usize) -> Vec<SpanData> {
    let mut spans = Vec::new();
    eventually(|| {
        spans = EXPORTER.get_finished_spans().unwrap();
        spans.retain(|span| span.span_context.trace_id().to_string() == trace);
        spans.len() >= count
    });
    assert_eq!(spans.len(), count, "{spans:#?}");
    spans.sort_by_key(|span| span.start_time);
    spans
}

fn attribute(span: &SpanData, key: &str) -> Option<String> {
    let found = span.attributes.iter().find(|it| it.key.as_str() == key);
    found.map(|it| it.value.to_string())
}

fn in_trace(trace: &str, mut message: Value) -> Value {
    message["params"]["_meta"]["traceparent"] = format!("00-{trace}-{CALLER}-01").into();
    message
}

#[test]
fn a_handler_runs_in_a_span_whose_parent_is_its_callers() {
    let trace = "a1".repeat(16);
    let handler = async |call: Call| {
        tracing::info_span!("at once").in_scope(|| {});
        call.sleep(std::time::Duration::from_millis(1)).await?;
        tracing::info_span!("after a wait").in_scope(|| {});
        Ok(Reply::text("done"))
    };
    let (_remote, site) = observe(|| Remote::with(handler));
    let session = site.open();
    site.post(&session, &in_trace(&trace, rpc::echo("first", "private")));

    let spans = spans_of(&trace, 3);
    let call = &spans[0];
    assert_eq!(call.name, "tools/call echo");
    assert_eq!(
        (&call.span_kind, &call.status),
        (&SpanKind::Server, &Status::Unset)
    );
    assert_eq!(call.parent_span_id.to_string(), CALLER);
    for (key, value) in [
        ("mcp.method.name", "tools/call"),
        ("gen_ai.operation.name", "execute_tool"),
        ("gen_ai.tool.name", "echo"),
        ("jsonrpc.request.id", "first"),
        ("mcp.protocol.version", "2025-11-25"),
        ("mcp.session.id", &format!("{}…", &session[..6])),
        ("network.transport", "tcp"),
    ] {
        assert_eq!(attribute(call, key).as_deref(), Some(value), "{key}");
    }
    for inner in &spans[1..] {
        assert_eq!(inner.parent_span_id, call.span_context.span_id());
    }
    let exported = format!("{spans:?}");
    assert!(!exported.contains("private") && !exported.contains(&session));
}

#[test]
fn a_span_says_how_its_call_failed() {
    let trace = "a2".repeat(16);
    let (_remote, site) = observe(Remote::demo);
    let session = site.open();
    for message in [
        rpc::request(1, "ping", json!({})),
        rpc::request(2, "logging/setLevel", json!({"level": "loud"})),
        rpc::call(3, "test_error_handling", json!({})),
        rpc::request(4, "made/up", json!({})),
    ] {
        site.post(&session, &in_trace(&trace, message));
    }
    let endless = rpc::call(5, "count", json!({"n": 100_000, "interval_ms": 10}));
    let mut running = site.start(Request::post(&in_trace(&trace, endless)).session(&session));
    running.until(|response| !response.numbers().is_empty());
    site.post(&session, &rpc::cancel(5));

    let spans = spans_of(&trace, 5);
    let errors = [
        None,
        Some("-32602"),
        Some("tool_error"),
        Some("-32601"),
        Some("cancelled"),
    ];
    for (span, error) in spans.iter().zip(errors) {
        assert_eq!(
            attribute(span, "error.type").as_deref(),
            error,
            "{}",
            span.name
        );
        assert_eq!(matches!(span.status, Status::Error { .. }), error.is_some());
    }
}

#[test]
fn a_context_that_is_unusable_fails_no_call() {
    let (_remote, site) = observe(Remote::demo);
    for traceparent in [
        json!(7),
        json!("nonsense"),
        json!("00-".repeat(9000)),
        json!(null),
    ] {
        let mut message = rpc::echo(1, "fine");
        message["params"]["_meta"]["traceparent"] = traceparent;
        let response = site.fetch(Request::stateless(&message));
        assert_eq!(rpc::text_of(&response.last()), "fine");
    }
}

async fn work(_: Call) -> Result<Reply, mcp_session_tokio::RpcError> {
    tracing::info_span!("work").in_scope(|| Ok(Reply::tool_error("no luck")))
}

/// Calls [`work`] at `url`, and checks that one trace leads from the application to there.
async fn assert_one_trace_to(url: &str) {
    let client = Client::connect(url).await.unwrap();
    let application = tracing::info_span!("application");
    let trace = application.context().span().span_context().trace_id();
    let calling = client.call_tool("build", ()).instrument(application);
    assert!(calling.await.unwrap().is_error());
    client.close().await;
    assert_leads_to_work(trace);
}

fn assert_leads_to_work(trace: TraceId) {
    let spans = spans_of(&trace.to_string(), 4);
    let found: Vec<_> = spans.iter().map(|it| (&*it.name, &it.span_kind)).collect();
    assert_eq!(
        found,
        [
            ("application", &SpanKind::Internal),
            ("tools/call build", &SpanKind::Client),
            ("tools/call build", &SpanKind::Server),
            ("work", &SpanKind::Internal),
        ]
    );
    for pair in spans.windows(2) {
        assert_eq!(pair[1].parent_span_id, pair[0].span_context.span_id());
    }
    assert_eq!(attribute(&spans[1], "error.type").unwrap(), "tool_error");
}

#[tokio::test]
async fn a_trace_crosses_from_a_client_to_a_handler() {
    let (remote, _) = observe(|| Remote::with(work));
    assert_one_trace_to(&remote.url).await;
}

#[test]
fn a_trace_crosses_from_a_blocking_client_though_another_thread_sends_the_call() {
    let (remote, _) = observe(|| Remote::with(work));
    let client = mcp_session_std::client::Client::connect(&remote.url).unwrap();
    let application = tracing::info_span!("application").entered();
    let trace = application.context().span().span_context().trace_id();
    assert!(client.call_tool("build", ()).unwrap().is_error());
    drop(application);
    client.close();
    assert_leads_to_work(trace);
}

#[tokio::test]
async fn a_trace_crosses_serve_in_either_era() {
    let (remote, _) = observe(|| Remote::with(work));
    let serve = Serve::start(&["--revision", "2026-07-28", &remote.url]);
    assert_one_trace_to(&serve.url).await;
    let serve = Serve::start(&["--revision", "2025-11-25", &remote.url]);
    assert_one_trace_to(&serve.url).await;
}
