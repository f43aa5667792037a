//! Who gets which child process, and how each ends.

use serde_json::json;
use testkit::{Request, eventually, rpc};

use crate::bridge::{Bridge, Peer, is_running, signal};

fn with_users(kind: &str, flags: &[&str]) -> (Bridge, Peer, Peer) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "# users\nalice a-token\r\nbob b-token\n").unwrap();
    let bridge = Bridge::with_child(
        kind,
        &[flags, &["--token-file", file.path().to_str().unwrap()]].concat(),
    );
    let (alice, bob) = (
        bridge.anonymous().with_token("a-token"),
        bridge.anonymous().with_token("b-token"),
    );
    (bridge, alice, bob)
}

/// The child and a process that it has started.
fn tree(peer: &Peer) -> Vec<u64> {
    serde_json::from_value(peer.call("spawn")["pids"].clone()).unwrap()
}

#[test]
fn each_session_has_a_child_whose_whole_tree_ends_with_it() {
    let bridge = Bridge::with_child("stubborn", &[]);
    let (first, second) = (bridge.old(), bridge.old());
    let (ended, kept) = (tree(&first), tree(&second));
    assert_eq!(first.start_raw(Request::new("DELETE")).whole().status, 200);
    eventually(|| !ended.iter().copied().any(is_running));
    assert!(kept.iter().copied().all(is_running));
    assert_eq!(second.pid(), kept[0]);
}

#[test]
fn requests_with_no_session_share_a_warm_child_with_their_principal_only() {
    for kind in ["old", "new"] {
        let (_bridge, alice, bob) = with_users(kind, &[]);
        let first = alice.pid();
        let _running = alice.hang("slow");
        assert_ne!(bob.pid(), first);
        assert_eq!(alice.pid(), first);
    }
}

#[test]
fn the_longest_idle_child_makes_room_and_its_session_ends() {
    let bridge = Bridge::with_child("old", &["--max-children", "2"]);
    let (first, second) = (bridge.old(), bridge.old());
    let (evicted, kept) = (second.pid(), first.pid());
    bridge.old();
    assert!(!is_running(evicted));
    assert_eq!(second.send(&rpc::ping(1)).status, 404);
    assert_eq!(first.pid(), kept);
}

#[test]
fn children_in_use_go_only_to_someone_who_holds_fewer() {
    let (_bridge, alice, bob) = with_users("old", &["--max-children", "2"]);
    let (busy, listening) = (alice.clone().opened(), alice.clone().opened());
    let _call = busy.hang("slow");
    let mut stream = listening.start_raw(Request::get());
    stream.until(|seen| seen.status == 200);
    let refused = alice.initialize().last();
    assert!(
        refused["error"]["message"]
            .as_str()
            .unwrap()
            .contains("limit of 2"),
        "{refused}"
    );

    let bob = bob.opened();
    assert_eq!(listening.send(&rpc::ping(1)).status, 404);
    assert_eq!(busy.send(&rpc::ping(1)).status, 200);
    assert_eq!(bob.send(&rpc::ping(1)).status, 200);
}

#[test]
fn an_idle_child_ends_and_a_busy_one_does_not() {
    let bridge = Bridge::with_child("old", &["--idle-timeout", "3s"]);
    let busy = bridge.old();
    let _call = busy.hang("slow");
    let idle = bridge.old();
    let pids = [idle.pid(), bridge.anonymous().pid()];
    eventually(|| !pids.into_iter().any(is_running));
    assert_eq!(idle.send(&rpc::ping(1)).status, 404);
    assert_eq!(busy.send(&rpc::ping(1)).status, 200);
}

#[test]
fn a_child_that_dies_fails_only_its_own_calls_with_its_exit_status() {
    let bridge = Bridge::with_child("old", &[]);
    let (unlucky, other) = (bridge.old(), bridge.old());
    let mut running = unlucky.hang("slow");
    let crash = rpc::call(1, "crash", json!({}));
    for response in [
        unlucky.send(&crash),
        running.whole(),
        bridge.anonymous().send(&crash),
    ] {
        let error = &response.last()["error"];
        assert!(
            error["message"]
                .as_str()
                .unwrap()
                .contains("exit status: 7"),
            "{error}"
        );
        assert_eq!(error["data"]["mayHaveRun"], true);
    }
    eventually(|| unlucky.send(&rpc::ping(1)).status == 404);
    assert_ne!(other.pid(), bridge.anonymous().pid());
}

#[test]
fn a_child_that_cannot_start_gives_the_end_of_its_stderr() {
    let bridge = Bridge::with_child("broken", &[]);
    let peer = bridge.anonymous();
    for response in [
        peer.initialize(),
        peer.send(&rpc::call(1, "inspect", json!({}))),
    ] {
        let error = &response.last()["error"];
        assert!(
            error["message"]
                .as_str()
                .unwrap()
                .contains("no module named weather"),
            "{error}"
        );
        assert_eq!(error["data"]["mayHaveRun"], false);
    }
}

#[test]
fn no_process_outlives_the_program() {
    for name in ["KILL", "TERM"] {
        let bridge = Bridge::with_child("stubborn", &[]);
        let pids = [tree(&bridge.old()), tree(&bridge.anonymous())].concat();
        assert!(signal(name, bridge.process.id().into()));
        eventually(|| !pids.iter().copied().any(is_running));
    }
}

#[test]
fn sigterm_lets_a_running_call_finish() {
    let mut bridge = Bridge::with_child("old", &[]);
    let peer = bridge.old();
    let mut call = peer.start(&rpc::call(1, "ask", json!({})));
    let question = call.until(|seen| !seen.messages().is_empty()).last();
    assert!(signal("TERM", bridge.process.id().into()));
    eventually(|| peer.send(&rpc::ping(2)).status == 503);
    peer.send(&rpc::result(&question["id"], json!({})));
    assert!(call.whole().last()["result"]["answer"].is_object());
    assert!(bridge.process.wait().unwrap().success());
}
