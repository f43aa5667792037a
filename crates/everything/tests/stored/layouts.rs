//! What earlier releases stored, which must open whole.
//!
//! Each folder in `golden` has a session file, the commands that make Valkey's keys, and what the clients
//! knew. Each store has two sessions of `alice`. One counted to 3 and was released by a shutdown. The other
//! had counted to 3 when its node was killed. The files were written under a clock set 100 years ahead, so
//! that their sessions do not expire.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use testkit::rpc::{self, text_of};
use testkit::{Request, Valkey};

use crate::node::{Node, assert_died, count, persist, post};

fn layouts() -> impl Iterator<Item = PathBuf> {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/golden");
    fs::read_dir(golden)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn check(mut node: Node, layout: &Path, store: &str) {
    let clients: Value =
        serde_json::from_slice(&fs::read(layout.join("clients.json")).unwrap()).unwrap();
    // The second time, each session is a mixture of what the two releases wrote.
    for _ in 0..2 {
        for (name, client) in clients[store].as_object().unwrap() {
            let session = client["session"].as_str().unwrap();
            let cursor = client["cursor"].as_str().unwrap();
            let resume = Request::get().session(session).after(cursor).by("alice");
            let replay = persist(node.site, &resume).whole();
            assert_eq!(replay.numbers(), [1, 2, 3]);
            if name == "killed" {
                assert_died(&replay.last());
            } else {
                assert_eq!(text_of(&replay.last()), "counted 3");
            }
            let again = post(session, count(2, 2, 0)).by("alice");
            assert_eq!(persist(node.site, &again).whole().numbers(), [1, 2]);
            let stranger = post(session, rpc::ping(3)).by("bob");
            assert_eq!(persist(node.site, &stranger).whole().status, 404);
        }
        node.restart();
    }
}

#[test]
fn files_open_whole() {
    for layout in layouts() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sessions");
        fs::copy(layout.join("sessions.redb"), &path).unwrap();
        let node = Node::start(0, &["--auth-demo", "--store", path.to_str().unwrap()]);
        check(node, &layout, "file");
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn valkeys_keys_open_whole() {
    for layout in layouts() {
        let valkey = Valkey::start();
        let commands = fs::read_to_string(layout.join("valkey.txt")).unwrap();
        for command in commands.lines() {
            assert!(!valkey.command(command).starts_with('-'), "{command}");
        }
        let url = valkey.url();
        let node = Node::start(0, &["--auth-demo", "--store", &url, "--lease-ms", "500"]);
        check(node, &layout, "valkey");
    }
}
