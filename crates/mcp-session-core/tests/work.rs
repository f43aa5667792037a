//! The work for a message does not grow with its size times the number of open requests.
//!
//! Decoding a string that has escapes allocates, so the bytes that are allocated stand for the work.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]
#![allow(clippy::disallowed_macros, reason = "each test counts on its thread")]

#[cfg(feature = "relay")]
#[allow(dead_code, reason = "the relay's own tests use the rest")]
#[path = "relay/world.rs"]
mod relay;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use mcp_session_core::pipe::Incoming;
use mcp_session_core::server::{Caller, Config, Endpoint, Event, Gate, RequestHead};
use mcp_session_core::{Time, Value, json};
use testkit::rpc;

const NOW: Time = Time::EPOCH;
const OPEN_REQUESTS: usize = 200;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct CountingBytes;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for CountingBytes {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingBytes = CountingBytes;

/// Runs `work`, which must allocate far less than its `input` times [`OPEN_REQUESTS`].
#[track_caller]
fn assert_linear(input: &str, work: impl FnOnce(&str)) {
    let before = ALLOCATED.get();
    work(input);
    let ratio = ALLOCATED.get().wrapping_sub(before) / input.len();
    assert!(ratio < 50, "it allocated {ratio} times its input");
}

/// An ID that has escapes, and is just within the limit.
fn long_id(number: usize) -> String {
    format!("\n{number:01000}")
}

/// A batch of cancellations, of which only the last names an open request.
fn cancellations() -> String {
    let numbers = (OPEN_REQUESTS..2 * OPEN_REQUESTS).chain([7]);
    Value::from_iter(numbers.map(long_id).map(rpc::cancel)).to_string()
}

#[test]
fn a_server_decodes_each_id_once_for_a_batch_of_cancellations() {
    let gate = Arc::new(Gate::new(Config::new("test", "1"), [1; 32]));
    let mut endpoint = Endpoint::new(gate.clone(), [2; 32]);
    let pipe = endpoint.open_pipe(NOW, RequestHead::default(), Caller::default());
    let pipe = pipe.unwrap();
    let mut receive = |text: &str| {
        let message = gate.admit_message(NOW, &pipe, Incoming::Message(text.as_bytes()));
        endpoint.handle_message(NOW, &pipe, message).unwrap();
    };
    receive(&rpc::initialize("2025-03-26").to_string());
    for number in 0..OPEN_REQUESTS {
        receive(&rpc::call(long_id(number), "slow", json!({})).to_string());
    }
    assert_linear(&cancellations(), receive);
    let events = std::iter::from_fn(|| endpoint.poll_event());
    let cancelled = events.filter(|event| matches!(event, Event::Cancelled(..)));
    assert_eq!(cancelled.count(), 1);
}

#[cfg(feature = "relay")]
#[test]
fn a_relay_decodes_a_cancellations_id_once() {
    use mcp_session_core::Json;
    use mcp_session_core::relay::ClientRequest;

    let mut backend = relay::open(&relay::session(1));
    for _ in 0..OPEN_REQUESTS {
        relay::with_request(&json!({ "name": "slow" }), |request| {
            let id = Json::new(r#""call""#).unwrap();
            backend.handle_request(NOW, "call", &ClientRequest { id, ..*request });
        });
    }
    let find = |id: &str| backend.find(Json::new(id).unwrap()).len();
    assert_eq!(find(r#""\u0063all""#), OPEN_REQUESTS);
    let huge = json!(long_id(0).repeat(100)).to_string();
    assert_linear(&huge, |id| assert_eq!(find(id), 0));
}

#[cfg(feature = "client")]
#[test]
fn a_client_limits_a_servers_ids_and_decodes_each_once() {
    use mcp_session_core::client::{Config, Output, PipeClient, Revision};
    use mcp_session_core::{RpcError, Version};

    let mut config = Config::default();
    config.revision = Revision::Prefer(Version::LATEST_HANDSHAKE);
    let mut client = PipeClient::new(config, [1; 32], NOW);
    client.poll_send(&mut Vec::new(), NOW);
    let mut receive = |text: &str| {
        let message = Incoming::Message(text.as_bytes());
        client.handle_message(message, NOW).unwrap();
        let mut sent = Vec::new();
        client.poll_send(&mut sent, NOW);
        sent
    };
    let agreed = json!({ "protocolVersion": "2025-03-26", "capabilities": {} });
    receive(&rpc::result(&json!(1), agreed).to_string());
    let question = |id: String| rpc::request(id, "roots/list", json!({})).to_string();
    for number in 0..OPEN_REQUESTS {
        receive(&question(long_id(number)));
    }
    assert_linear(&cancellations(), |batch| drop(receive(batch)));

    let refusal: Value = serde_json::from_slice(&receive(&question("x".repeat(1023)))).unwrap();
    assert_eq!(refusal["error"]["code"], RpcError::INVALID_REQUEST);
    let outputs = std::iter::from_fn(|| client.poll_output());
    let withdrawn = outputs.filter(|output| matches!(output, Output::RequestWithdrawn(_)));
    assert_eq!(withdrawn.count(), 1);
}
