//! One node that is killed or shut down, and started again, with each store.

use std::time::Duration;

use mcp_session_std::client::{Client, Error, Request as Call};
use serde_json::json;
use testkit::rpc::{self, text_of};
use testkit::{Request, Valkey};

use crate::node::{Node, assert_died, count, follow, open, persist, post};

/// `KILLS` sets how many, and `SEED` when.
fn our_client_carries_on_through_kills(mut node: Node) {
    let number =
        |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (mut random, mut interrupted) = (number("SEED", 1), 0);
    let client = Client::connect(&format!("http://{}/mcp", node.site.0)).unwrap();
    let session = client.session_id().unwrap();
    for _ in 0..number("KILLS", 6) {
        // A flood that never ends, a trickle, and one that ends at about the time of the kill.
        let mut calls = [(100_000_000, 0), (1_000_000, 2), (12, 2)].map(|(n, interval_ms)| {
            let mut call = client.start(
                Call::tool("count", json!({ "n": n, "interval_ms": interval_ms })).with_progress(),
            );
            assert_eq!(call.progress().map(|step| step.progress()), Some(1.0));
            (call, n)
        });
        random = random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        std::thread::sleep(Duration::from_micros((random >> 33) % 60_000));
        node.restart();
        let last_steps = calls.each_mut().map(|(call, _)| {
            let steps = std::iter::from_fn(|| call.progress()).zip(2..);
            steps
                .map(|(step, expected)| assert_eq!(step.progress(), f64::from(expected)))
                .count()
                + 1
        });
        for ((call, n), last_step) in calls.into_iter().zip(last_steps) {
            match call.finish() {
                Ok(reply) => assert_eq!((reply.text(), last_step), (format!("counted {n}"), n)),
                Err(Error::Rpc(error)) if error.message.contains("restarted") => interrupted += 1,
                Err(other) => panic!("{other}"),
            }
        }
        let info = client.call_tool("request_info", json!({})).unwrap().text();
        assert!(info.contains(&session), "{info}");
    }
    assert!(interrupted >= 2 * number("KILLS", 6));
}

fn each_dialect_resumes_after_a_kill(mut node: Node) {
    let (site, session) = (node.site, open(node.site));
    let mut stream = persist(site, &post(&session, count(1, 1_000_000, 1)));
    let before = stream.until(|seen| seen.numbers().len() >= 5);
    let mut shared = persist(site, &Request::get());
    let endpoint = shared
        .until(|seen| seen.endpoint().is_some())
        .endpoint()
        .unwrap();
    persist(site, &Request::post(&count(2, 1_000_000, 1)).to(&endpoint));
    let shared_before = shared.until(|seen| seen.numbers().len() >= 5);
    let mut confirm = rpc::call(3, "test_input_required_result_request_state", json!({}));
    confirm["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
        json!({ "elicitation": {} });
    confirm["params"]["requestState"] =
        site.fetch(Request::stateless(&confirm)).json()["result"]["requestState"].clone();
    confirm["params"]["inputResponses"] =
        json!({ "confirm": { "action": "accept", "content": { "ok": true } } });

    node.restart();
    assert_died(&follow(site, &session, before));
    let mut shared = persist(
        site,
        &Request::get().after(&shared_before.cursor().unwrap()),
    );
    let after = shared.until(|seen| seen.messages().iter().any(|message| message["id"] == 2));
    assert_eq!(after.endpoint(), Some(endpoint));
    assert!(
        shared_before
            .numbers()
            .into_iter()
            .chain(after.numbers())
            .zip(1..)
            .all(|(step, expected)| step == expected)
    );
    assert_died(
        after
            .messages()
            .iter()
            .find(|message| message["id"] == 2)
            .unwrap(),
    );
    assert_eq!(
        text_of(&site.fetch(Request::stateless(&confirm)).json()),
        "state-ok"
    );

    assert_eq!(
        persist(site, &Request::new("DELETE").session(&session))
            .whole()
            .status,
        200
    );
    node.restart();
    assert_eq!(
        persist(site, &post(&session, rpc::ping(4))).whole().status,
        404
    );
}

#[test]
fn with_a_file() {
    for test in [
        our_client_carries_on_through_kills,
        each_dialect_resumes_after_a_kill,
    ] {
        let folder = tempfile::tempdir().unwrap();
        test(Node::start(
            0,
            &["--store", folder.path().join("sessions").to_str().unwrap()],
        ));
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn with_valkey() {
    for test in [
        our_client_carries_on_through_kills,
        each_dialect_resumes_after_a_kill,
    ] {
        let valkey = Valkey::start();
        test(Node::start(
            0,
            &["--store", &valkey.url(), "--lease-ms", "1000"],
        ));
    }
}

#[test]
fn a_file_holds_no_session_id_and_a_shutdown_leaves_it_ready() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let mut node = Node::start(0, &["--store", path.to_str().unwrap()]);
    let session = node.site.open();
    node.site
        .fetch(post(&session, count(1, 3, 0)).by("a-secret-token"));
    node.signal("TERM");
    node.await_exit();
    let stored = String::from_utf8_lossy(&std::fs::read(&path).unwrap()).into_owned();
    assert!(
        stored.contains("counted 3")
            && !stored.contains(&session)
            && !stored.contains("a-secret-token")
    );
    node.restart();
    assert_eq!(node.site.post(&session, &rpc::ping(2)).status, 200);
}
