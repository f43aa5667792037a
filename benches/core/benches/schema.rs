//! A small call's arguments, checked and decoded with and without the short cut for flat schemas:
//! `cargo bench -p core-benches --bench schema`.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use std::sync::Arc;

use criterion::{Criterion, criterion_group, criterion_main};
use mcp_session_core::Time;
use mcp_session_core::server::{Call, Caller, Config, Endpoint, Event, Gate, RequestHead};
use mcp_session_handler::{CompiledTool, Tool};
use serde::Deserialize;
use serde_json::json;
use testkit::rpc;

#[derive(Deserialize)]
struct Echo {
    text: String,
}

fn small_call() -> Call {
    let gate = Arc::new(Gate::new(Config::new("bench", "1"), [0; 32]));
    let head = RequestHead::new("POST", "/mcp", [("content-type", &b"application/json"[..])]);
    let body = rpc::echo(1, "What is the weather in Lisbon today?").to_string();
    let admitted = gate.admit(Time::EPOCH, head, body.as_bytes(), Caller::default());
    let mut endpoint = Endpoint::new(gate, [0; 32]);
    endpoint
        .handle_request(Time::EPOCH, &mut admitted.unwrap())
        .unwrap();
    match endpoint.poll_event() {
        Some(Event::Call(call)) => call,
        other => panic!("{other:?} is no call"),
    }
}

fn arguments(criterion: &mut Criterion) {
    let flat = json!({ "properties": { "text": { "type": "string" } }, "required": ["text"] });
    // This keyword allows every object, and rules the short cut out.
    let mut other = flat.clone();
    other["minProperties"] = 0.into();

    let call = small_call();
    let mut group = criterion.benchmark_group("arguments");
    for (name, schema) in [("short cut", flat), ("validator", other)] {
        let tool = CompiledTool::new(Tool::new("echo", "", schema)).unwrap();
        group.bench_function(name, |bencher| {
            bencher.iter(|| tool.arguments::<Echo>(&call).unwrap().text)
        });
    }
}

criterion_group!(benches, arguments);
criterion_main!(benches);
