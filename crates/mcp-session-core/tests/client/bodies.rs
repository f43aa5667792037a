//! Responses whose headers are wrong or repeated.

use crate::wire::*;

#[test]
fn a_reply_is_read_by_its_first_bytes_whatever_its_label_and_however_it_is_split() {
    let forms = [
        "@",
        "\u{feff}@",
        "\r\n [@]",
        "data: @\n\n",
        "\n: hello\n\nevent: message\ndata: @\n\n",
        "id:1\ndata:@\n\n",
    ];
    for label in [
        "text/event-stream",
        "application/json",
        "text/plain",
        "text/html",
    ] {
        for (form, piece) in forms.into_iter().flat_map(|form| [(form, 1), (form, 1000)]) {
            let mut wire = Wire::session(config(|_| ()));
            let (call, post) = wire.call();
            let body = form.replace('@', &post.result(json!({"a": 1})).to_string());
            let length = body.len();
            wire.raw(
                &post,
                format!(
                    "HTTP/1.1 200 OK\r\nContent-Type: {label}\r\nContent-Length: {length}\r\n\r\n"
                ),
            );
            for bytes in body.as_bytes().chunks(piece) {
                wire.raw(&post, bytes);
            }
            assert_eq!(
                wire.outcome(call),
                Some(Ok(json!({"a": 1}))),
                "{label}: {form:?}"
            );
        }
    }
}

#[test]
fn a_mislabelled_stream_is_resumed_like_any_other() {
    let mut wire = Wire::session(config(|_| ()));
    let (_, post) = wire.call();
    wire.reply(
        &post,
        200,
        "Content-Type: text/plain\r\n",
        "id: e1\ndata:\n\n",
    );
    assert_eq!(wire.next().header("last-event-id"), Some("e1"));
}

#[test]
fn half_an_emoji_is_replaced_in_a_result_and_in_an_error() {
    let mut wire = Wire::session(config(|_| ()));
    let cut = |message: Value| message.to_string().replace("CUT", r"report \ud83d");
    let (call, post) = wire.call();
    let result = post.result(json!({"content": [{"text": "CUT"}]}));
    wire.reply(&post, 200, "", cut(result));
    let expected = json!({"content": [{"text": "report \u{fffd}"}]});
    assert_eq!(wire.outcome(call), Some(Ok(expected)));

    for status in [200, 400, 403] {
        let (call, post) = wire.call();
        wire.reply(&post, status, "", cut(post.error(7, json!("CUT"))));
        let data = wire.error(call).rpc().unwrap().data.clone();
        assert_eq!(data, Some(json!("report \u{fffd}")), "{status}");
    }
}

#[test]
fn an_html_page_is_called_that() {
    for (status, label) in [
        (200, "text/html"),
        (200, "text/event-stream"),
        (502, "text/html"),
    ] {
        let mut wire = Wire::session(config(|_| ()));
        let (call, post) = wire.call();
        let page = "\n<!DOCTYPE html><html><head><title>Oops</title>";
        wire.reply(&post, status, &format!("Content-Type: {label}\r\n"), page);
        let error = wire.error(call).to_string();
        assert!(error.contains("an HTML page"), "{error}");
    }
}

fn initialized_with(headers: &str) -> Wire {
    let mut wire = Wire::new(config(|it| {
        it.revision = Revision::Exactly(Version::V2025_11_25)
    }));
    let initialize = wire.next();
    let result = initialize.result(json!({"protocolVersion": "2025-11-25"}));
    wire.reply(&initialize, 200, headers, result);
    wire
}

#[test]
fn equal_copies_of_the_session_id_count_as_one_and_unequal_ones_are_refused() {
    for (lines, id) in [
        (&["a", "a"][..], "a"),
        (&["a, a, a"], "a"),
        (&["a,b"], "a,b"),
        (&["a,b, a,b"], "a,b"),
    ] {
        let headers: String = lines
            .iter()
            .map(|line| format!("Mcp-Session-Id: {line}\r\n"))
            .collect();
        let mut wire = initialized_with(&headers);
        assert_eq!(wire.next().header("mcp-session-id"), Some(id), "{lines:?}");
    }
    for headers in [
        "Mcp-Session-Id: a, b\r\n",
        "Mcp-Session-Id: a\r\nMcp-Session-Id: b\r\n",
    ] {
        let error = initialized_with(headers).failure().to_string();
        assert!(error.contains("two different `Mcp-Session-Id`"), "{error}");
    }
}

#[test]
fn equal_copies_of_any_other_header_count_as_one() {
    let mut wire = Wire::session(config(|_| ()));
    let (call, post) = wire.call();
    wire.reply(&post, 307, "Location: /b, /b\r\n", "");
    let post = wire.next();
    assert_eq!(post.line, "POST /b");
    let body = post.result(json!({})).to_string();
    let length = body.len();
    let headers =
        format!("Content-Encoding: identity, identity\r\nContent-Length: {length}, {length}\r\n");
    wire.reply(&post, 200, &headers, body);
    assert_eq!(wire.outcome(call), Some(Ok(json!({}))));

    let date = "Thu, 01 Jan 1970 00:00:07 GMT";
    for value in ["7", date] {
        let mut wire = Wire::session(Config::default());
        let get = wire.next();
        wire.reply(&get, 503, &format!("Retry-After: {value}, {value}\r\n"), "");
        assert_eq!(wire.next().at - get.at, ms(7000), "{value}");
    }
}
