//! The stored form of a session. The files in `golden/` must stay readable for as long as their format is.

use mcp_session_core::server::{Change, Config, Endpoint, Gate, RestoreError};
use mcp_session_core::{Dialect, LogLevel, Version};
use serde_json::json;
use testkit::{Request, rpc};

use crate::stored::Node;
use crate::world::{id_of, slow};

const JOURNAL: &[u8] = include_bytes!("../golden/journal.v1");
const SNAPSHOT: &[u8] = include_bytes!("../golden/snapshot.v1");
const ID: &str = "00000000-0000-4000-8000-000000000001";

/// What a session that uses every kind of record leaves in its store.
struct Recorded {
    /// The journal before the session's first stream expires, which makes its next write a snapshot.
    journal_start: Vec<u8>,
    /// What is appended after that write.
    journal_end: Vec<u8>,
    snapshot: Vec<u8>,
}

fn record() -> Recorded {
    let mut node = Node::new();
    let session = node.open_as(|request| request.by("alice"));
    let (id, post) = (id_of(&session), |message| {
        Request::post(&message).session(&session).by("alice")
    });
    let (dropped, call) = node.world.begin(post(slow(1)));
    node.world.progress(&call, [1]);
    node.world.finish(&call);
    node.commit();
    let journal_start = node.stored[&id].0.clone();
    node.world.cut(dropped);
    trim_one_segment(&mut node);
    node.world.wait(crate::world::seconds(301));
    node.fetch(post(rpc::request(
        2,
        "logging/setLevel",
        json!({ "level": "notice" }),
    )));
    let rewritten_len = node.stored[&id].0.len();
    for (method, uri) in [
        ("subscribe", "test://kept"),
        ("subscribe", "test://left"),
        ("unsubscribe", "test://left"),
    ] {
        node.fetch(post(rpc::request(
            3,
            &format!("resources/{method}"),
            json!({ "uri": uri }),
        )));
    }
    node.world
        .server
        .endpoint()
        .set_session_value(node.world.now, id, b"cart")
        .unwrap();
    node.world.log(id.into(), LogLevel::Error, 1).unwrap();
    node.fetch(Request::get().session(&session).by("alice"));
    let (_, call) = node.world.begin(post(slow(4)));
    node.world.progress(&call, [1, 2]);
    node.world.log(id.into(), LogLevel::Error, 2).unwrap();
    node.commit();
    let journal = &node.stored[&id].0;
    let mut restored = restored(journal).unwrap();
    Recorded {
        journal_start,
        journal_end: journal[rewritten_len..].to_vec(),
        snapshot: restored
            .world
            .server
            .endpoint()
            .snapshot(id_of(ID))
            .unwrap(),
    }
}

/// Holds the node to the limits of another shard, which are one byte short of what it keeps for replay.
fn trim_one_segment(node: &mut Node) {
    let endpoint = node.world.server.endpoint();
    let mut config = Config::new("test", "1");
    config.limits.replay_bytes = endpoint.usage().replay_bytes - 1;
    let mut strict = Endpoint::new(Gate::new(config, [0; 32]).into(), [0; 32]);
    Endpoint::enforce_limits(node.world.now, &mut [&mut strict, endpoint]);
}

fn restored(bytes: &[u8]) -> Result<Node, RestoreError> {
    let mut node = Node::new();
    node.world
        .server
        .endpoint()
        .restore(node.world.now, id_of(ID), bytes)
        .map(|()| node)
}

/// The first release wrote the files. If the format has changed, give it a new number and keep reading them.
#[test]
fn what_is_written_is_what_the_golden_files_hold() {
    let recorded = record();
    let end = JOURNAL.len() - recorded.journal_end.len();
    assert!(!recorded.journal_start.is_empty() && !recorded.journal_end.is_empty());
    assert_eq!(
        recorded.journal_start,
        JOURNAL[..recorded.journal_start.len()]
    );
    assert_eq!(recorded.journal_end, JOURNAL[end..]);
    assert_eq!(recorded.snapshot, SNAPSHOT);
}

#[test]
fn the_golden_files_restore_all_that_the_session_had() {
    for bytes in [JOURNAL, SNAPSHOT] {
        let (mut node, id) = (restored(bytes).unwrap(), id_of(ID));
        let endpoint: &Endpoint = node.world.server.endpoint();
        let info = endpoint.session(id).unwrap();
        assert_eq!(
            (info.dialect(), info.version(), info.principal()),
            (Dialect::Streamable, Version::V2025_11_25, Some("alice"))
        );
        assert!(
            info.client_capabilities().get("sampling").is_some() && info.client_info().is_some()
        );
        assert_eq!(endpoint.session_value(id), Some(&b"cart"[..]));
        assert_eq!(
            node.world.post(ID, &rpc::ping(1)).status,
            404,
            "it is alice's"
        );

        node.world.log(id.into(), LogLevel::Info, 3).unwrap();
        node.world.log(id.into(), LogLevel::Notice, 4).unwrap();
        for uri in ["test://kept", "test://left"] {
            node.world.announce(&Change::Resource(uri.into()));
        }
        let get = Request::get().session(ID).by("alice");
        let heard = node.fetch(get.clone());
        assert_eq!(
            (heard.numbers(), &heard.last()["params"]["uri"]),
            (vec![2, 4], &json!("test://kept"))
        );

        let cursor = heard.cursor().unwrap();
        let call = node.fetch(get.after(&format!("{}.0.c3.0", cursor.split('.').next().unwrap())));
        assert_eq!(
            (call.numbers(), &call.last()["id"]),
            (vec![1, 2], &json!(4))
        );
    }
}

#[test]
fn a_cut_corrupt_or_newer_copy_is_refused_and_touches_no_other_session() {
    let mut node = Node::new();
    let other = node.open_as(|request| request);
    let before = node.world.stats();
    let mut restore = |bytes: &[u8]| {
        node.world
            .server
            .endpoint()
            .restore(node.world.now, id_of(ID), bytes)
            .unwrap_err()
    };
    for at in 0..SNAPSHOT.len() {
        assert_eq!(restore(&SNAPSHOT[..at]), RestoreError::Truncated);
    }
    for at in 0..JOURNAL.len() {
        let mut flipped = JOURNAL.to_vec();
        flipped[at] ^= 0x10;
        restore(&flipped);
    }
    assert_eq!(
        restore(&[SNAPSHOT, SNAPSHOT].concat()),
        RestoreError::Corrupt
    );
    assert_eq!(
        restore(&JOURNAL[..JOURNAL.len() - 1]),
        RestoreError::Truncated
    );
    let newer = restore(&[&[2], &SNAPSHOT[1..]].concat());
    assert!(newer == RestoreError::Format(2) && newer.to_string().contains("upgrade"));
    assert_eq!((node.commit(), node.world.stats()), (vec![], before));
    assert_eq!(node.world.post(&other, &rpc::ping(1)).status, 200);
}

/// A fault in a writer would come with a good checksum.
#[test]
fn records_that_make_no_sense_never_panic() {
    for (at, value) in
        (9..SNAPSHOT.len()).flat_map(|at| [0, 1, 2, 3, 9, 0x7f, 0xff].map(|value| (at, value)))
    {
        let mut bytes = SNAPSHOT.to_vec();
        bytes[at] = value;
        let checksum = crc32fast::hash(&bytes[9..]).to_le_bytes();
        bytes[5..9].copy_from_slice(&checksum);
        if let Ok(mut node) = restored(&bytes) {
            let status = node.fetch(Request::get().session(ID).by("alice")).status;
            assert!([200, 404].contains(&status), "byte {at}: {status}");
        }
    }
}

#[test]
fn a_session_is_stored_under_a_hash_of_its_id() {
    assert_eq!(id_of(ID).digest(), 0x0355a87a32008690898c081829f238d2);
}
