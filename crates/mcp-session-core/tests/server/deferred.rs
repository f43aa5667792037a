//! Requests that wait for their session to be restored, or that carry another node's response.

use std::sync::Arc;

use mcp_session_core::Time;
use mcp_session_core::server::*;
use testkit::rpc;

const NOW: Time = Time::EPOCH;
const ORIGIN: &str = "http://localhost:3000";

/// An endpoint with one deferred request from a web page: a POST of `body`, or a GET if that is empty.
fn deferred(body: &str) -> (Endpoint, Admitted, ExchangeId) {
    let gate = Arc::new(Gate::new(Config::new("test", "1"), [1; 32]));
    let head = RequestHead::new(
        if body.is_empty() { "GET" } else { "POST" },
        "/mcp",
        [
            ("origin", ORIGIN.as_bytes()),
            ("content-type", b"application/json"),
        ],
    );
    let request = gate
        .admit(NOW, head, body.as_bytes(), Caller::default())
        .unwrap();
    let mut endpoint = Endpoint::new(gate, [2; 32]);
    let id = endpoint.defer(NOW, &request);
    assert_eq!(body_of(&mut endpoint, id), (String::new(), Output::Pending));
    (endpoint, request, id)
}

fn head_of(endpoint: &mut Endpoint, id: ExchangeId) -> ResponseHead {
    assert!(
        std::iter::from_fn(|| endpoint.poll_event())
            .any(|event| matches!(event, Event::Output(it) if it == id))
    );
    let Output::Head(head) = endpoint.poll_output(NOW, id, &mut Vec::new()) else {
        panic!("no head")
    };
    assert!(
        head.headers()
            .any(|header| header == ("access-control-allow-origin", ORIGIN))
    );
    head
}

fn body_of(endpoint: &mut Endpoint, id: ExchangeId) -> (String, Output) {
    let mut out = Vec::new();
    let output = endpoint.poll_output(NOW, id, &mut out);
    (String::from_utf8(out).unwrap(), output)
}

#[test]
fn a_deferred_request_is_answered_on_its_own_exchange_unless_its_client_has_left() {
    let (mut endpoint, mut request, id) = deferred(&rpc::ping(7).to_string());
    endpoint.serve_deferred(NOW, id, &mut request).unwrap();
    assert_eq!(head_of(&mut endpoint, id).status(), 200);
    assert_eq!(
        body_of(&mut endpoint, id),
        (
            r#"{"jsonrpc":"2.0","id":7,"result":{}}"#.into(),
            Output::End
        )
    );
    assert_eq!(endpoint.stats(), Stats::default());

    let (mut endpoint, mut request, id) = deferred(&rpc::echo(1, "").to_string());
    endpoint.handle_disconnect(NOW, id);
    endpoint.serve_deferred(NOW, id, &mut request).unwrap();
    assert_eq!(endpoint.stats(), Stats::default());
}

#[test]
fn a_relayed_response_keeps_only_the_headers_that_an_endpoint_sets() {
    let (mut endpoint, _, id) = deferred(&rpc::ping(1).to_string());
    let headers = [
        ("retry-after", "1"),
        ("content-type", "text/plain"),
        ("content-length", "999"),
    ];
    endpoint.relay_head(id, 429, headers, Some(b"busy".into()));
    let head = head_of(&mut endpoint, id);
    assert_eq!((head.status(), head.content_length()), (429, Some(4)));
    assert_eq!(
        headers.map(|header| head.headers().any(|kept| kept == header)),
        [true, true, false]
    );
    assert_eq!(body_of(&mut endpoint, id), ("busy".into(), Output::End));
}

#[test]
fn a_relayed_stream_counts_its_backlog_and_says_when_that_has_gone() {
    let (mut endpoint, _, id) = deferred("");
    endpoint.relay_head(id, 200, [], None);
    assert_eq!(head_of(&mut endpoint, id).content_length(), None);
    endpoint.relay_events(id, b"first", false);
    assert_eq!(
        (endpoint.relay_backlog(id), endpoint.usage().buffered_bytes),
        (Some(5), 5)
    );
    assert_eq!(
        body_of(&mut endpoint, id),
        ("first".into(), Output::Pending)
    );
    assert!(matches!(endpoint.poll_event(), Some(Event::Consumed(it)) if it == id));
    endpoint.relay_events(id, b"last", true);
    assert_eq!(body_of(&mut endpoint, id), ("last".into(), Output::End));
    assert_eq!(
        (endpoint.relay_backlog(id), endpoint.stats()),
        (None, Stats::default())
    );
}

#[test]
fn an_interrupted_get_may_be_repeated_and_an_interrupted_call_may_have_run() {
    for (body, status) in [(String::new(), 503), (rpc::echo(1, "").to_string(), 500)] {
        let (mut endpoint, _, id) = deferred(&body);
        endpoint.interrupt(NOW, id);
        assert_eq!(head_of(&mut endpoint, id).status(), status);
    }
}
