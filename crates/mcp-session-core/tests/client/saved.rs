//! Saved clients of every format still open.

use crate::wire::*;

/// Release 0.1.0 wrote this one.
const FORMAT_1: &[u8] = include_bytes!("golden/format-1.bin");
const FORMAT_2: &[u8] = include_bytes!("golden/format-2.bin");

/// Each golden file is a client in the session `s1`, with a cookie, a subscription, an unanswered request from the
/// server, a call with a cursor, a call with none, and a call whose result had not been read.
fn check_restored(saved: &[u8]) -> Wire {
    let (client, calls) = Client::restore(saved, Config::default(), [2; 32], Time::EPOCH).unwrap();
    let [finished, resumable, hopeless] = calls[..] else {
        panic!("{calls:?}")
    };
    let mut wire = Wire::around(client);
    let (get, listen) = (wire.next(), wire.next());
    assert_eq!(wire.found(), (Dialect::Streamable, Version::V2025_11_25));
    assert_eq!(get.header("last-event-id"), Some("e1"));
    assert_eq!(get.header("mcp-session-id"), Some("s1"));
    assert_eq!(get.header("cookie"), Some("node=a"));
    assert_eq!(listen.header("last-event-id"), Some("l1"));
    assert_eq!(
        wire.expect("resources/subscribe").body["params"]["uri"],
        "a:1"
    );
    assert_eq!(wire.requests()[0].1.method(), "roots/list");
    assert_eq!(wire.steps(), [1.0]);
    assert_eq!(wire.outcome(finished), Some(Ok(json!({"done": true}))));
    assert!(matches!(wire.error(hopeless), Error::OutcomeUnknown(_)));
    wire.stream(&get, "");
    wire.event(
        &get,
        "e2",
        json!({"jsonrpc": "2.0", "id": resumable, "result": {}}),
    );
    assert_eq!(wire.outcome(resumable), Some(Ok(json!({}))));
    wire
}

#[test]
fn each_format_opens_whole_and_knows_that_a_tool_has_run() {
    for (saved, level) in [(FORMAT_1, None), (FORMAT_2, Some("debug"))] {
        let mut wire = check_restored(saved);
        let call = wire.start();
        wire.refuse_next(404);
        wire.initialize("s2");
        wire.wait(ms(5000));
        let levels = wire
            .sent
            .iter()
            .map(|sent| sent.body["params"]["level"].as_str());
        assert_eq!(levels.flatten().next(), level);
        assert_eq!(wire.error(call), Error::SessionLost);
    }
}
