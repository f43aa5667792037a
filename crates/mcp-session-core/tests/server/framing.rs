//! The same request in the spellings that real peers use, and the ambiguous ones that are refused.

use serde_json::json;
use testkit::rpc::{self, text_of};
use testkit::{Request, Response};

use crate::world::{World, slow};

const TEXT: &str = "line\none \"é\" 𝄞";

#[test]
fn every_spelling_of_a_request_gets_the_same_reply_however_it_is_split() {
    let message = rpc::echo(1, TEXT);
    let (clean, pretty) = (
        Request::post(&message),
        serde_json::to_string_pretty(&message).unwrap(),
    );
    let mut shouting = clean.clone();
    shouting
        .headers
        .iter_mut()
        .for_each(|(name, _)| name.make_ascii_uppercase());
    let with_head = |head: String| [head.as_bytes(), &clean.body].concat();
    let spellings = [
        clean.clone().chunked(7).bytes(),
        clean.clone().header("Expect", "100-continue").bytes(),
        clean.clone().session("").bytes(),
        shouting.bytes(),
        Request::post_bytes(pretty.replace('\n', "\r\n")).bytes(),
        Request::post_bytes(format!("\u{feff}{message}\n")).bytes(),
        Request::post_bytes(
            message
                .to_string()
                .replace('/', "\\/")
                .replace("\"params\"", "\"par\\u0061ms\""),
        )
        .bytes(),
        with_head(clean.head().replace("HTTP/1.1", "HTTP/1.0")),
        with_head(clean.head().replace("\r\n", "\n")),
        with_head(clean.head().replacen(" /", " http://localhost:8808/", 1)),
        clean
            .clone()
            .header("Connection", "Upgrade, HTTP2-Settings")
            .header("Upgrade", "h2c")
            .bytes(),
        Request::post_bytes(format!(
            "{:X} ;a=\"b\"\r\n{message}\r\n0;c\r\nDigest: d\r\n\r\n",
            clean.body.len()
        ))
        .header("Transfer-Encoding", "Chunked")
        .bytes(),
        with_head(format!("\r\n{}", clean.head())),
        [
            &clean.head().as_bytes()[..clean.head().len() - 2],
            b"User-Agent: caf\xe9\r\n\r\n",
            &clean.body,
        ]
        .concat(),
        (0..500)
            .fold(clean.clone(), |request, n| {
                request.also(&format!("X-{n}"), "1")
            })
            .bytes(),
    ];
    let expected = World::new().fetch(clean.clone());
    assert_eq!(text_of(&expected.json()), TEXT);
    for bytes in spellings {
        let [whole, trickled] = [bytes.len(), 1].map(|size| {
            let mut world = World::new();
            let wire = world.connect();
            bytes.chunks(size).for_each(|piece| world.feed(wire, piece));
            std::mem::take(&mut world.wire(wire).received)
        });
        assert_eq!(whole, trickled);
        assert_eq!(
            Response::parse(&whole).unwrap().body,
            expected.body,
            "{}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn absent_parameters_may_be_null_or_an_empty_array() {
    for params in [json!(null), json!([])] {
        assert_eq!(
            World::new()
                .fetch(Request::post(&rpc::request(1, "ping", params)))
                .json()["result"],
            json!({})
        );
    }
}

#[test]
fn continue_is_sent_only_for_a_request_that_will_be_read() {
    let (mut world, request) = (
        World::new(),
        Request::post(&rpc::ping(1)).header("Expect", "100-continue"),
    );
    let [wanted, unwanted] = [world.connect(), world.connect()];
    world.feed(wanted, request.head().as_bytes());
    assert_eq!(
        world.wire(wanted).received,
        b"HTTP/1.1 100 Continue\r\n\r\n"
    );
    world.feed(
        unwanted,
        request
            .header("Content-Type", "text/plain")
            .head()
            .as_bytes(),
    );
    assert!(
        world.wire(unwanted).received.starts_with(b"HTTP/1.1 415") && world.wire(unwanted).closed
    );
}

#[test]
fn a_stream_to_an_http_1_0_peer_is_not_chunked_and_ends_with_its_connection() {
    let (mut world, request) = (World::new(), Request::post(&slow(1)));
    let wire = world.connect();
    world.feed(
        wire,
        &[
            request.head().replace("HTTP/1.1", "HTTP/1.0").as_bytes(),
            &request.body,
        ]
        .concat(),
    );
    let call = world.calls.pop_front().unwrap();
    world.progress(&call, [1]);
    world.finish(&call);
    let seen = world.seen(wire);
    assert_eq!(
        (
            seen.header("transfer-encoding"),
            seen.messages().len(),
            world.wire(wire).closed
        ),
        (None, 2, true)
    );
}

#[test]
fn pipelined_requests_are_answered_in_order_and_a_refusal_keeps_the_connection() {
    let mut world = World::new();
    let wire = world.connect();
    world.feed(
        wire,
        &[
            Request::post(&slow(1)),
            Request::post_bytes("{"),
            Request::post(&rpc::ping(3)),
        ]
        .map(|request| request.bytes())
        .concat(),
    );
    let call = world.calls.pop_front().unwrap();
    world.finish(&call);
    let mut rest = &world.wire(wire).received[..];
    for (status, id) in [(200, json!(1)), (400, json!(null)), (200, json!(3))] {
        let response = Response::parse(rest).unwrap();
        assert_eq!((response.status, &response.json()["id"]), (status, &id));
        assert_eq!(
            response.header("date"),
            Some("Fri, 15 Jan 2027 08:00:00 GMT")
        );
        rest = &rest[response.len..];
    }
    assert!(rest.is_empty() && !world.wire(wire).closed);
}

#[test]
fn ambiguous_framing_is_refused_and_closes_the_connection() {
    let (mut world, echo) = (World::new(), Request::post(&rpc::echo(1, "x")));
    let len = echo.body.len().to_string();
    let chunks = |body: &str| {
        Request::post_bytes(body)
            .header("Transfer-Encoding", "chunked")
            .bytes()
    };
    for (bytes, status, cause) in [
        (
            echo.clone()
                .also("Content-Length", &len)
                .also("Content-Length", "1")
                .bytes(),
            400,
            "twice",
        ),
        (
            echo.clone()
                .chunked(9)
                .header("Content-Length", &len)
                .bytes(),
            400,
            "not both",
        ),
        (
            echo.clone()
                .header("Content-Length", &format!("+{len}"))
                .bytes(),
            400,
            "decimal",
        ),
        (
            echo.clone()
                .header("Transfer-Encoding", "gzip, chunked")
                .bytes(),
            501,
            "chunked",
        ),
        (
            echo.clone()
                .header("Transfer-Encoding", "GZIP, Chunked")
                .bytes(),
            501,
            "chunked",
        ),
        (
            echo.clone().header("Transfer-Encoding", "identity").bytes(),
            400,
            "chunked",
        ),
        (echo.clone().without("Host").bytes(), 400, "Host"),
        (echo.clone().also("Host", "127.0.0.1").bytes(), 400, "twice"),
        (echo.clone().also("X-Space ", "1").bytes(), 400, "not HTTP"),
        (chunks("2\n{}\r\n0\r\n\r\n"), 400, "malformed"),
        (chunks("2\r\n{}x\r\n0\r\n\r\n"), 400, "malformed"),
        (chunks("-2\r\n"), 400, "malformed"),
        (b"\x16\x03\x01".to_vec(), 400, "https"),
    ] {
        let wire = world.connect();
        world.feed(wire, &bytes);
        world.seen(wire).assert_refused(status, cause);
        assert!(world.wire(wire).closed, "{cause}");
    }
    world.assert_untouched();
}

#[test]
fn ambiguous_bodies_are_refused_before_any_handler_runs() {
    let mut world = World::new();
    for (body, code, cause) in [
        (
            &br#"{"jsonrpc":"2.0","id":1,"id":2,"method":"x"}"#[..],
            -32600,
            "`id` appears twice",
        ),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":"x","m\u0065thod":"y"}"#,
            -32600,
            "`method` appears twice",
        ),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":"x","params":{"name":"a","name":"b"}}"#,
            -32600,
            "`name` appears twice",
        ),
        (
            b"{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"\xff\"}",
            -32700,
            "UTF-8",
        ),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":"x"}{}"#,
            -32700,
            "not valid JSON",
        ),
        (b"", -32700, "not valid JSON"),
        (b"\"text\"", -32600, "object"),
        (br#"{"jsonrpc":"1.0","id":1,"method":"x"}"#, -32600, "2.0"),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":5}"#,
            -32600,
            "`method`",
        ),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":"x","params":[1]}"#,
            -32600,
            "`params`",
        ),
        (
            br#"{"jsonrpc":"2.0","id":1,"method":"x","result":{}}"#,
            -32600,
            "exactly one",
        ),
        (br#"{"jsonrpc":"2.0","id":1}"#, -32600, "exactly one"),
    ] {
        let refused = world.fetch(Request::post_bytes(body));
        refused.assert_refused(400, cause);
        assert_eq!(refused.json()["error"]["code"], code, "{cause}");
    }
    world.assert_untouched();
}

#[test]
fn long_text_survives_wherever_its_characters_fall() {
    let mut world = World::new();
    for shift in 0..8 {
        let text = "a".repeat(shift) + &"é\"𝄞\\\n".repeat(3000);
        assert_eq!(
            text_of(&world.fetch(Request::post(&rpc::echo(1, &text))).json()),
            text
        );
    }
}

#[test]
fn a_connection_lingers_after_refusing_a_body_that_is_still_arriving() {
    let mut world = World::new();
    let wire = world.start(Request::post_bytes(*b"{").header("Content-Length", "40000000"));
    world.seen(wire).assert_refused(413, "message_bytes");
    world.wait(mcp_session_core::server::LINGER - crate::world::TICK);
    world.feed(wire, &[b' '; 100_000]);
    assert!(world.wire(wire).closed && world.server.wants_input(wire));
    world.wait(crate::world::TICK);
    assert!(!world.server.wants_input(wire));
}

#[test]
fn a_refusal_has_the_requests_id_wherever_that_can_be_read() {
    let nested = format!("{}{}", "[".repeat(200), "]".repeat(200));
    let with =
        |params: &str| format!(r#"{{"jsonrpc":"2.0","method":"x","params":{params},"id":7}}"#);
    for (body, id) in [
        (with(r#"{"name":"a","name":"b"}"#), json!(7)),
        (with(&format!(r#"{{"deep":{nested}}}"#)), json!(7)),
        (with(r#"{},"id":8"#), json!(null)),
        // Nothing in the batch is served, so the error is not that one member's.
        (format!("[{},{}]", rpc::ping(1), with("5")), json!(null)),
    ] {
        let refused = World::new().fetch(Request::post_bytes(body));
        assert_eq!((refused.status, &refused.json()["id"]), (400, &id));
    }
}

/// The response to `request`, once `from` in its head has become `to`.
fn with_first_line(request: &Request, from: &str, to: &str) -> Response {
    let mut world = World::new();
    let wire = world.connect();
    world.feed(wire, request.head().replacen(from, to, 1).as_bytes());
    Response::parse(&world.wire(wire).received).unwrap()
}

#[test]
fn a_url_that_is_too_long_or_names_no_host_is_refused() {
    with_first_line(&Request::get(), " /", &format!(" /{}", "a".repeat(65_536)))
        .assert_refused(414, "head_bytes");
    with_first_line(&Request::get(), " /", " http:///").assert_refused(400, "no host");
}

#[test]
fn an_upgrade_is_ignored_in_http_1_0() {
    let upgrade = Request::get()
        .header("Connection", "Upgrade")
        .header("Upgrade", "websocket");
    with_first_line(&upgrade, "HTTP/1.1", "HTTP/1.1").assert_refused(400, "WebSocket");
    assert_eq!(
        with_first_line(&upgrade, "HTTP/1.1", "HTTP/1.0").status,
        200
    );
}

#[test]
fn a_401_has_one_challenge() {
    use mcp_session_core::server::Response;
    let headers = |response: Response| {
        Vec::from_iter(
            response
                .into_parts()
                .0
                .headers()
                .map(|(name, value)| format!("{name}: {value}")),
        )
    };
    assert_eq!(headers(Response::new(401)), ["www-authenticate: Bearer"]);
    assert_eq!(
        headers(Response::new(401).header("WWW-Authenticate", "Basic")),
        ["WWW-Authenticate: Basic"]
    );
    assert_eq!(headers(Response::new(403)), [""; 0]);
}
