use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::client::{self, PipeClient, Request, Subscription};
use mcp_session_core::jsonrpc::Payload;
use mcp_session_core::pipe::Lines;
use mcp_session_core::server::{
    Caller, Config, Endpoint, Event, Gate, Input, Notification, Output, Reply, RequestHead, Usage,
};
use mcp_session_core::{Json, Time};

/// Whatever either end of a pipe is sent, it writes whole JSON-RPC messages, one to a line and alike for any
/// split. The server ends with its input and frees all that it took, and the client's calls each end once.
pub fn pipe(bytes: &[u8]) {
    check_end(bytes, play_server);
    check_end(bytes, play_client);
}

fn check_end(bytes: &[u8], play: fn(&[u8], usize) -> Vec<u8>) {
    let whole = play(bytes, usize::MAX);
    assert!(
        play(bytes, super::piece_len(bytes)) == whole,
        "the split matters"
    );
    assert!(!whole.contains(&b'\r') && whole.last().is_none_or(|&last| last == b'\n'));
    for line in str::from_utf8(&whole)
        .expect("the output is not UTF-8")
        .lines()
    {
        Payload::parse(line, 256, 1024).unwrap_or_else(|fault| panic!("{fault}: {line}"));
    }
}

fn play_server(bytes: &[u8], piece_len: usize) -> Vec<u8> {
    let mut config = Config::new("pipe", "1");
    config
        .capabilities
        .insert("resources".into(), serde_json::json!({ "subscribe": true }));
    config.limits.message_bytes = 1000;
    config.limits.calls_per_session = 3;
    let (gate, now, mut lines) = (
        Arc::new(Gate::new(config, [1; 32])),
        Time::EPOCH,
        Lines::new(1000),
    );
    let (mut endpoint, mut out, mut buffer) =
        (Endpoint::new(gate.clone(), [2; 32]), Vec::new(), Vec::new());
    let pipe = endpoint
        .open_pipe(now, RequestHead::default(), Caller::default())
        .unwrap();
    let mut serve = |endpoint: &mut Endpoint| {
        while let Some(event) = endpoint.poll_event() {
            let Event::Call(call) = event else { continue };
            // The call may have been cancelled, and a reply may be too large: neither is a fault.
            let notification =
                Notification::new(&mut buffer, call.method(), &call.params()).unwrap();
            let _ = endpoint.send(now, (&call).into(), &notification);
            let returned = match call.name().as_deref() {
                Some("ask") if call.input("roots").is_none() => {
                    Ok(Input::new().roots("roots").into())
                }
                _ => Reply::json(&call.arguments()),
            };
            let _ = endpoint.respond(
                now,
                call.id(),
                gate.encode(now, &call, returned, &mut buffer),
            );
        }
        endpoint.poll_pipe(now, &pipe, &mut out)
    };
    for piece in bytes.chunks(piece_len).map(Some).chain([None]) {
        match piece {
            Some(piece) => lines.receive(piece),
            None => lines.receive_end(),
        }
        while let Some(incoming) = lines.pop() {
            // The error can be ignored, because the endpoint has already queued its refusal on the pipe.
            let _ = endpoint.handle_message(now, &pipe, gate.admit_message(now, &pipe, incoming));
            serve(&mut endpoint);
        }
        assert!(
            lines.buffered() <= 1001,
            "more is held than the limit allows"
        );
    }
    endpoint.handle_end_of_input(now, &pipe);
    assert_eq!(
        serve(&mut endpoint),
        Output::End,
        "the pipe outlives its input"
    );
    assert_eq!(
        (
            endpoint.usage(),
            endpoint.stats().streams,
            endpoint.deadline()
        ),
        (Usage::default(), 0, None)
    );
    out
}

fn play_client(bytes: &[u8], piece_len: usize) -> Vec<u8> {
    let mut config = client::Config::default();
    config.capabilities = serde_json::json!({ "roots": {} });
    let (now, later, mut lines) = (
        Time::EPOCH,
        Time::EPOCH + config.call_timeout,
        Lines::new(1000),
    );
    let (mut client, mut out, mut closings) =
        (PipeClient::new(config, [1; 32], now), Vec::new(), 0);
    let mut calls: BTreeSet<_> = ["a", "b"]
        .map(|name| client.call(Request::tool(name, ()).with_progress(), now))
        .into();
    calls.insert(client.subscribe(
        Subscription {
            tools: true,
            ..Subscription::default()
        },
        now,
    ));
    let first = *calls.first().unwrap();
    let mut serve = |client: &mut PipeClient, now| loop {
        client.poll_send(&mut out, now);
        match client.poll_output() {
            Some(client::Output::Finished(call, _)) => {
                assert!(calls.remove(&call), "a call had two outcomes")
            }
            Some(client::Output::Request(id, _)) => {
                _ = client.respond(id, Ok(Json::EMPTY_OBJECT), now)
            }
            Some(client::Output::Closed(_)) => closings += 1,
            Some(_) => {}
            None => return,
        }
    };
    serve(&mut client, now);
    for piece in bytes.chunks(piece_len) {
        lines.receive(piece);
        while let Some(incoming) = lines.pop() {
            // The error is only for logging. The client has already failed any call that it affects.
            let _ = client.handle_message(incoming, now);
            serve(&mut client, now);
        }
    }
    client.cancel(first, now);
    client.handle_timeout(later);
    serve(&mut client, later);
    assert!(
        client.deadline().is_none_or(|deadline| deadline > later),
        "a deadline has passed"
    );
    client.handle_closed("the server left", later + Duration::from_secs(1));
    serve(&mut client, later);
    assert_eq!(
        (
            calls.len(),
            closings,
            client.deadline(),
            client.wants_to_send()
        ),
        (0, 1, None, false)
    );
    out
}
