//! Passing on another client's requests, and showing what crosses the wire.

use crate::wire::*;

fn relay(wire: &mut Wire, method: &str, params: Value) -> Sent {
    let params = params.to_string();
    let request = Request::relayed(method, Json::new(&params).unwrap());
    wire.client.call(request, wire.now);
    wire.expect(method)
}

fn last_reply(wire: &Wire) -> &Reply {
    match wire.outputs.last() {
        Some(Output::Finished(_, Ok(reply))) => reply,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_relayed_error_comes_back_as_it_was_written_however_late() {
    let error = r#"{"code":-32601,"message":"no","data":123456789012345678901234567890,"x":1}"#;
    for status in [200, 404] {
        let mut wire = Wire::stateless(config(|_| ()));
        let post = relay(&mut wire, "x/y", json!({}));
        wire.wait(ms(86_400_000));
        wire.reply(
            &post,
            status,
            "",
            format!(
                r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#,
                post.body["id"]
            ),
        );
        assert_eq!(last_reply(&wire).rpc_error().unwrap().text(), error);
    }
}

#[test]
fn a_relayed_stateless_request_keeps_its_identity_and_its_input_rounds() {
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": {"name": "editor"},
    });
    let mut wire = Wire::stateless(config(|_| ()));
    let post = relay(&mut wire, "tools/call", json!({"name": "a", "_meta": meta}));
    assert_eq!(
        (&post.body["params"]["_meta"], post.header("mcp-name")),
        (&meta, Some("a"))
    );
    let round = json!({"resultType": "input_required", "requestState": "s"});
    wire.answer(&post, round.clone());
    assert_eq!(last_reply(&wire).parse::<Value>().unwrap(), round);

    let post = relay(&mut wire, "tools/call", json!({"name": "a"}));
    wire.answer(&post, round);
    assert_eq!(
        wire.expect("tools/call").body["params"]["requestState"],
        "s"
    );
}

#[test]
fn a_reason_a_new_header_and_a_replaced_meta_member_go_out() {
    let mut wire = Wire::session(config(|it| it.headers.push(("X-Key".into(), "old".into()))));
    wire.client.set_header("x-key", Some("new")).unwrap();
    let mut request = Request::new("x/y", json!({"_meta": {"a": 1, "traceparent": "theirs"}}));
    request.set_meta("traceparent", "ours");
    let call = wire.client.call(request, wire.now);
    let post = wire.next();
    assert_eq!(post.header("x-key"), Some("new"));
    assert_eq!(
        post.body["params"]["_meta"],
        json!({"a": 1, "traceparent": "ours"})
    );
    wire.client
        .cancel_with_reason(call, Some("too slow"), wire.now);
    assert_eq!(
        wire.expect("notifications/cancelled").body["params"]["reason"],
        "too slow"
    );
}

#[test]
fn a_trace_has_each_head_and_each_message() {
    let wire = Wire::stateless(config(|it| it.trace = true));
    assert!(matches!(
        &wire.outputs[..],
        [
            Output::Trace(Trace::Request(..)),
            Output::Trace(Trace::Sent(sent)),
            Output::Trace(Trace::Response(..)),
            Output::Trace(Trace::Received(received)),
            Output::Connected,
        ] if sent.contains("server/discover") && received.contains("supportedVersions")
    ));
}
