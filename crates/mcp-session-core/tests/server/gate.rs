//! The gate's checks that hold in every revision, whichever host calls it.

use std::sync::Arc;

use mcp_session_core::mirror::ParamHeaders;
use mcp_session_core::pipe::Incoming;
use mcp_session_core::server::{
    Action, AskError, Caller, Config, Endpoint, Event, Gate, Reason, RequestHead, Screened,
};
use mcp_session_core::{Json, Time, Version};
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::world::{World, seconds, slow};

fn head(method: &str, headers: &[(&str, &str)]) -> RequestHead {
    let headers = headers
        .iter()
        .map(|(name, value)| (*name, value.as_bytes()));
    RequestHead::new(method, "/mcp", headers)
}

fn gate() -> Gate {
    Gate::new(Config::new("test", "1"), [0; 32])
}

#[test]
fn a_host_that_admits_in_one_call_skips_no_check() {
    let session = ("mcp-session-id", "0b5f4a5e-7c1d-4f3a-9e2b-6d8c0a1b2c3d");
    for (method, header, reason) in [
        ("PUT", ("host", "localhost"), Reason::HttpMethod),
        ("HEAD", ("host", "localhost"), Reason::HttpMethod),
        ("OPTIONS", ("host", "localhost"), Reason::HttpMethod),
        ("DELETE", ("host", "other.example"), Reason::Host),
        ("GET", ("origin", "https://other.example"), Reason::Origin),
        ("POST", ("content-type", "text/plain"), Reason::MediaType),
    ] {
        let head = head(method, &[session, header]);
        let refusal = gate().admit(Time::EPOCH, head, b"", Caller::default());
        assert_eq!(refusal.unwrap_err().reason(), reason, "{method}");
    }
}

#[test]
fn a_mirrored_header_that_is_present_must_be_true_in_every_revision() {
    let mut world = World::new();
    let session = world.open();
    let handled = world.handled;
    let echo = rpc::echo(1, "x");
    let cancel = rpc::cancel(1);
    for (request, name, value) in [
        (Request::post(&echo).session(&session), "Mcp-Name", "other"),
        (Request::post(&echo), "Mcp-Name", "other"),
        (Request::post(&echo), "Mcp-Method", "tools/list"),
        (
            Request::post(&rpc::initialize(LATEST)),
            "Mcp-Method",
            "ping",
        ),
        (Request::post(&json!([echo, slow(2)])), "Mcp-Name", "echo"),
        (Request::stateless(&cancel), "Mcp-Method", "ping"),
    ] {
        let refused = world.fetch(request.header(name, value));
        refused.assert_refused(400, name);
        assert_eq!(refused.json()["error"]["code"], -32020);
    }
    assert_eq!(world.handled, handled);

    for name in ["echo", ""] {
        let request = Request::post(&echo).session(&session);
        let served = world.fetch(request.header("Mcp-Name", name));
        assert_eq!(text_of(&served.json()), "x");
    }
}

#[test]
fn a_parameter_header_is_optional_before_2026_but_must_be_true() {
    let schema =
        json!({ "properties": { "region": { "type": "string", "x-mcp-header": "Region" } } });
    let mirrored = ParamHeaders::from_schema(&schema).unwrap();
    let request = Request::post(&rpc::call(1, "slow", json!({ "region": "eu, west" })));
    for (header, is_valid) in [
        (None, true),
        (Some("eu, west"), true),
        (Some("eu, west, eu, west"), true),
        (Some("eu, west, us"), false),
        (Some("us"), false),
    ] {
        let mut request = request.clone();
        if let Some(header) = header {
            request = request.header("Mcp-Param-Region", header);
        }
        let (_, call) = World::new().begin(request);
        let checked = call.check_param_headers(&mirrored);
        assert_eq!(checked.is_ok(), is_valid, "{header:?}");
    }
}

#[test]
fn equal_copies_of_a_header_count_as_one() {
    let mut world = World::new();
    let opened = world.fetch(Request::post(&rpc::initialize(LATEST)).by("alice"));
    let echo = rpc::echo(1, "x");
    let in_session = Request::post(&echo)
        .session(opened.header("mcp-session-id").unwrap())
        .header("MCP-Protocol-Version", LATEST)
        .header("Content-Length", &echo.to_string().len().to_string())
        .header("Origin", "http://localhost:3000")
        .by("alice");
    for request in [in_session, Request::stateless(&echo)] {
        for (name, value) in &request.headers {
            let joined = request.clone().header(name, &format!("{value}, {value}"));
            let thrice = request.clone().header(name, &format!("{value},{value}"));
            for copied in [
                joined,
                thrice.also(name, value),
                request.clone().also(name, value),
            ] {
                assert_eq!(text_of(&world.fetch(copied).json()), "x", "{name}");
            }
        }
    }
}

#[test]
fn unequal_copies_of_a_header_are_refused() {
    let mut world = World::new();
    let request = Request::stateless(&rpc::echo(1, "x"))
        .session("a")
        .header("Origin", "http://localhost")
        .header("X-Connection-ID", "a")
        .after("a");
    for (name, value) in request.headers.iter().filter(|(name, _)| name != "Accept") {
        let joined = request.clone().header(name, &format!("{value}, b"));
        for differing in [joined, request.clone().also(name, "b")] {
            assert_eq!(world.fetch(differing).status, 400, "{name}");
        }
    }
    world.assert_untouched();

    let tokens = [("authorization", "Bearer a"), ("authorization", "Bearer b")];
    assert_eq!(head("GET", &tokens).bearer_token(), None);
}

#[test]
fn a_meta_that_names_a_handshake_revision_is_served_in_that_revision() {
    let mut world = World::new();
    let session = world.open();
    let mut message = slow(1);
    message["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"] = LATEST.into();
    let request = Request::post(&message);

    let (_, call) = world.begin(request.clone().session(&session));
    assert_eq!(call.session_id().unwrap().to_string(), session);
    let (_, call) = world.begin(request.clone());
    assert_eq!(call.version(), Version::V2025_11_25);
    world
        .fetch(request.header("MCP-Protocol-Version", rpc::STATELESS))
        .assert_refused(400, "MCP-Protocol-Version");
}

#[test]
fn ids_and_progress_tokens_have_a_small_limit() {
    let mut world = World::new();
    let (longest, too_long) = ("x".repeat(1022), "x".repeat(1023));
    let mut with_token = rpc::echo(1, "x");
    with_token["params"]["_meta"]["progressToken"] = too_long.as_str().into();
    for message in [
        rpc::ping(too_long.as_str()),
        json!([rpc::ping(1), rpc::ping(too_long.as_str())]),
        rpc::result(&too_long.as_str().into(), json!({})),
        with_token,
    ] {
        let refused = world.fetch(Request::post(&message));
        refused.assert_refused(400, "id_bytes");
        assert!(refused.body.len() < 200);
    }
    world.assert_untouched();
    let served = world.fetch(Request::post(&rpc::ping(longest.as_str())));
    assert_eq!(served.json()["id"], longest);
}

/// Sends the answer that `spell` makes to a request of the server's, and gives the answer's status
/// and how the request ended.
fn refuse_answer(spell: impl Fn(&Value) -> Request) -> (u16, Option<AskError>) {
    let mut world = World::with(|config| config.limits.message_bytes = 1000);
    let session = world.open();
    let (stream, call) = world.begin_in(&session, 1);
    let endpoint = world.server.endpoint();
    let asked = endpoint.ask(world.now, (&call).into(), "roots/list", Json::EMPTY_OBJECT);
    asked.unwrap();
    let answer = spell(&world.seen(stream).last()["id"]).session(&session);

    let wire = world.connect();
    for piece in answer.bytes().chunks(100) {
        world.feed(wire, piece);
    }
    world.wait(seconds(1));
    let mut errors = world.pick(|event| match event {
        Event::Answered(_, answer) => answer.clone().err(),
        _ => None,
    });
    (world.seen(wire).status, errors.pop())
}

#[test]
fn a_request_whose_answer_is_refused_fails_at_once() {
    let large = json!({ "text": "x".repeat(5000) });
    let id_first = |id: &Value| format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{large}}}"#);
    let id_last = |id: &Value| format!(r#"{{"result":{large},"jsonrpc":"2.0","id":{id}}}"#);
    let broken_off =
        |id: &Value| Request::post_bytes(&id_first(id)[..500]).header("Content-Length", "40000000");
    for (status, error) in [
        refuse_answer(|id| Request::post_bytes(id_first(id))),
        refuse_answer(|id| Request::post_bytes(id_last(id))),
        refuse_answer(|id| Request::post_bytes(id_last(id)).chunked(300)),
        refuse_answer(broken_off),
    ] {
        assert_eq!(status, 413);
        assert!(error.unwrap().to_string().contains("message_bytes"));
    }

    let nested = format!("{}{}", "[".repeat(200), "]".repeat(200));
    let too_deep = |id: &Value| format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{nested}}}"#);
    let (status, error) = refuse_answer(|id| Request::post_bytes(too_deep(id)));
    assert_eq!(status, 400);
    assert!(error.unwrap().to_string().contains("nest"));

    // Neither a stranger's answer nor a request with the same ID is taken for it.
    let from_bob = refuse_answer(|id| Request::post_bytes(id_first(id)).by("bob"));
    assert_eq!(from_bob, (413, None));
    let request = refuse_answer(|id| Request::post(&rpc::request(id.clone(), "x", large.clone())));
    assert_eq!(request, (413, None));
    let silent = refuse_answer(|_| Request::post_bytes("").header("Content-Length", "5000"));
    assert_eq!(silent, (413, None));
}

#[test]
fn a_websocket_key_is_sixteen_bytes_in_base64() {
    for (key, is_valid) in [
        ("dGhlIHNhbXBsZSBub25jZQ==", true),
        ("dGhlIHNhbXBsZSBub25jZQ==, dGhlIHNhbXBsZSBub25jZQ==", true),
        ("!!!!!!!!!!!!!!!!!!!!!!!!", false),
        ("AAAAAAAAAAAAAAAAAAAAAAAA", false),
    ] {
        let headers = [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-version", "13"),
            ("sec-websocket-key", key),
        ];
        let Ok(Screened::Endpoint(request)) = gate().screen(&head("GET", &headers), Some(0)) else {
            panic!("the head did not pass");
        };
        let upgrade = request.upgrade(Caller::default());
        assert_eq!(upgrade.is_ok(), is_valid, "{key}");
    }
}

#[test]
fn a_hosts_own_check_can_refuse_a_call_over_http_or_on_a_pipe() {
    let gate = Arc::new(gate());
    let refusal = Reason::RateLimited
        .because("slow down")
        .with_header("retry-after", "30");
    let (response, _) = gate.refuse(&head("POST", &[]), &refusal).into_parts();
    let retry_after = response
        .headers()
        .filter(|(name, _)| *name == "retry-after");
    assert_eq!(response.status(), 429);
    assert_eq!(Vec::from_iter(retry_after), [("retry-after", "30")]);

    let now = Time::EPOCH;
    let mut endpoint = Endpoint::new(gate.clone(), [0; 32]);
    let pipe = endpoint.open_pipe(now, RequestHead::default(), Caller::new("alice"));
    let pipe = pipe.unwrap();
    let text = rpc::echo(7, "x").to_string();
    let message = gate.admit_message(now, &pipe, Incoming::Message(text.as_bytes()));
    let message = message.checked(|request| {
        assert_eq!(request.caller().principal.as_deref(), Some("alice"));
        assert_eq!(request.requests().next().unwrap().method(), "tools/call");
        Err(refusal)
    });
    assert!(endpoint.handle_message(now, &pipe, message).is_err());
    let mut out = Vec::new();
    endpoint.poll_pipe(now, &pipe, &mut out);
    let error: Value = serde_json::from_slice(&out).unwrap();
    assert_eq!(error["id"], 7);
    assert_eq!(error["error"]["message"], "slow down");
}

#[test]
fn a_pipe_on_a_byte_servers_endpoint_hears_of_its_output() {
    let mut world = World::new();
    let now = world.now;
    let endpoint = world.server.endpoint();
    let pipe = endpoint.open_pipe(now, RequestHead::default(), Caller::default());
    let pipe = pipe.unwrap();
    endpoint.poll_pipe(now, &pipe, &mut Vec::new());
    let ping = rpc::ping(1).to_string();
    let ping = Incoming::Message(ping.as_bytes());
    let message = endpoint.gate().admit_message(now, &pipe, ping);
    endpoint.handle_message(now, &pipe, message).unwrap();

    let mut actions = std::iter::from_fn(|| world.server.poll(now));
    assert!(actions.any(|action| {
        matches!(action, Action::Event(Event::Output(exchange)) if exchange == pipe.exchange())
    }));
}
