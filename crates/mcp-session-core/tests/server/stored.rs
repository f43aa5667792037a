//! What waits for a store, what a restored session keeps, and what a node that lost a session says.

use std::collections::BTreeMap;

use mcp_session_core::server::{
    CancelReason, Change, Config, Edit, EndReason, Reply, SendError, SessionId, Write,
};
use mcp_session_core::{LogLevel, Time};
use proptest::prelude::*;
use serde_json::json;
use testkit::{Request, Response, rpc};

use crate::world::{World, id_of, seconds, slow};

/// A server, and a store that commits only when a test says so.
pub(crate) struct Node {
    pub(crate) world: World,
    pub(crate) stored: BTreeMap<SessionId, (Vec<u8>, Time)>,
    configure: fn(&mut Config),
}

impl Node {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(configure: fn(&mut Config)) -> Self {
        let mut world = World::with(configure);
        world.server.endpoint().keep_journal();
        Self {
            world,
            stored: BTreeMap::new(),
            configure,
        }
    }

    /// Commits until nothing is left, and gives the writes.
    pub(crate) fn commit(&mut self) -> Vec<Write> {
        let (mut all, now) = (Vec::new(), self.world.now);
        while let Some(batch) = self.world.server.endpoint().poll_journal(now) {
            for write in &batch.writes {
                let (bytes, expiry) = self.stored.entry(write.session).or_default();
                *expiry = now + write.keep_for;
                match &write.edit {
                    Edit::Replace(new) => bytes.clone_from(new),
                    Edit::Append(more) => bytes.extend(more),
                    Edit::Keep => {}
                    Edit::Delete => _ = self.stored.remove(&write.session),
                }
            }
            self.world.server.endpoint().handle_commit(batch.id);
            self.world.run();
            all.extend(batch.writes);
        }
        all
    }

    #[track_caller]
    pub(crate) fn fetch(&mut self, request: Request) -> Response {
        let id = self.world.start(request);
        self.commit();
        self.world.cut(id)
    }

    pub(crate) fn open_as(&mut self, sign: impl Fn(Request) -> Request) -> String {
        let opened = self.fetch(sign(Request::post(&rpc::initialize(rpc::LATEST))));
        let session = opened.header("mcp-session-id").unwrap();
        self.fetch(
            sign(Request::post(&rpc::notification(
                "notifications/initialized",
                json!({}),
            )))
            .session(session),
        );
        session.into()
    }

    fn open(&mut self) -> String {
        self.open_as(|request| request)
    }

    /// Another process, with all that this one has committed.
    #[track_caller]
    fn successor(&self) -> Self {
        let mut next = Self::with(self.configure);
        (next.world.now, next.stored) = (self.world.now, self.stored.clone());
        for (&id, (bytes, _)) in &self.stored {
            next.world
                .server
                .endpoint()
                .restore(self.world.now, id, bytes)
                .unwrap();
        }
        next.commit();
        next
    }

    fn abandon(&mut self, session: &str) {
        self.world
            .server
            .endpoint()
            .abandon(self.world.now, id_of(session));
    }

    fn is_silent(&mut self, id: mcp_session_core::server::ConnectionId) -> bool {
        self.world.run();
        self.world.wire(id).received.is_empty()
    }
}

fn resume(session: &str, seen: &Response) -> Request {
    Request::get()
        .session(session)
        .after(&seen.cursor().unwrap())
}

#[test]
fn a_session_id_an_event_and_a_change_each_wait_for_their_commit() {
    let mut node = Node::new();
    let handshake = node
        .world
        .start(Request::post(&rpc::initialize(rpc::LATEST)));
    assert!(node.is_silent(handshake));
    node.commit();
    let session = node
        .world
        .seen(handshake)
        .header("mcp-session-id")
        .unwrap()
        .to_owned();

    let (stream, call) = node.world.begin_in(&session, 1);
    node.world.progress(&call, [1]);
    assert!(node.is_silent(stream));
    node.commit();
    node.world.progress(&call, [2, 3]);
    assert_eq!(node.world.seen(stream).numbers(), [1]);
    assert_eq!(node.commit().len(), 1, "events share a write");
    assert_eq!(node.world.seen(stream).numbers(), [1, 2, 3]);

    let (setter, call) = node.world.begin_in(&session, 2);
    node.world
        .server
        .endpoint()
        .set_session_value(node.world.now, id_of(&session), b"cart")
        .unwrap();
    node.world.finish(&call);
    assert!(node.is_silent(setter));
    node.commit();
    assert_eq!(rpc::text_of(&node.world.seen(setter).json()), "done");

    let delete = node.world.start(Request::new("DELETE").session(&session));
    assert!(node.is_silent(delete));
    node.commit();
    assert_eq!(
        (node.world.seen(delete).status, node.stored.len()),
        (200, 0)
    );
}

#[test]
fn a_small_call_needs_no_write_and_the_stored_copy_still_outlasts_the_session() {
    let mut node = Node::new();
    let (session, mut writes) = (node.open(), 0);
    for _ in 0..48 * 6 {
        node.world.wait(seconds(600));
        assert_eq!(
            rpc::text_of(&node.world.post(&session, &rpc::echo(1, "now")).json()),
            "now"
        );
        writes += node
            .commit()
            .into_iter()
            .inspect(|write| assert_eq!(write.edit, Edit::Keep))
            .count();
        let left = node.stored[&id_of(&session)].1 - node.world.now;
        assert!(
            (seconds(24 * 3600)..=seconds(27 * 3600)).contains(&left),
            "{left:?}"
        );
    }
    assert_eq!(writes, 48 / 3);
    node.world.wait(seconds(24 * 3600));
    node.commit();
    assert!(node.stored.is_empty());
}

#[test]
fn a_quiet_listener_keeps_the_stored_copy_alive() {
    let mut node = Node::new();
    node.world.start(Request::get());
    for _ in 0..200 {
        node.commit();
        let (_, expiry) = node.stored.values().next().unwrap();
        assert!(*expiry - node.world.now >= seconds(300));
        node.world.wait(seconds(10));
    }
}

#[test]
fn a_call_that_died_ends_in_an_error_after_its_committed_events_and_does_not_run_again() {
    let mut node = Node::new();
    let session = node.open();
    let (stream, call) = node.world.begin_in(&session, 7);
    node.world.progress(&call, [1]);
    node.commit();
    let seen = node.world.cut(stream);
    node.world.progress(&call, [2]);
    node.commit();
    node.world.progress(&call, [3]);

    let mut next = node.successor();
    for _ in 0..3 {
        let rest = next.fetch(resume(&session, &seen));
        assert_eq!(
            (rest.numbers(), rest.messages().len(), rest.complete),
            (vec![2], 2, true)
        );
        assert_eq!(rest.last()["id"], 7);
        assert!(
            rest.last()["error"]["message"]
                .as_str()
                .unwrap()
                .contains("restarted")
        );
        assert_eq!(next.world.handled, 0);
        next = next.successor();
    }
}

#[test]
fn a_cursor_past_what_the_store_kept_never_skips_a_new_event() {
    let mut node = Node::new();
    let session = node.open();
    let listener = node.world.start(Request::get().session(&session));
    node.world.tell(&session, [1]);
    node.commit();
    let mut next = node.successor();
    node.world.tell(&session, [2, 3]);
    node.commit();
    next.world.tell(&session, [4, 5, 6]);
    assert_eq!(
        next.fetch(resume(&session, &node.world.seen(listener)))
            .numbers(),
        [4, 5, 6]
    );
}

#[test]
fn a_fenced_session_gives_out_nothing_uncommitted_and_holds_up_no_other() {
    let mut node = Node::new();
    let (lost, kept) = (node.open(), node.open());
    let [(stream, streaming), (unopened, opening), (json, plain)] =
        [1, 2, 3].map(|id| node.world.begin_in(&lost, id));
    let (neighbour, other) = node.world.begin_in(&kept, 1);
    node.world.progress(&streaming, [1]);
    node.commit();
    node.world.progress(&streaming, [2]);
    node.world.finish(&streaming);
    node.world.progress(&opening, [1]);
    node.world.progress(&other, [1]);
    let level = node.world.start(
        Request::post(&rpc::request(
            4,
            "logging/setLevel",
            json!({ "level": "error" }),
        ))
        .session(&lost),
    );

    let batch = node
        .world
        .server
        .endpoint()
        .poll_journal(node.world.now)
        .unwrap();
    node.abandon(&lost);
    node.world.server.endpoint().handle_commit(batch.id);
    assert!(
        node.commit()
            .iter()
            .all(|write| write.session != id_of(&lost))
    );

    let broken = node.world.seen(stream);
    assert_eq!(
        (broken.numbers(), broken.messages().len(), broken.complete),
        (vec![1], 1, true)
    );
    for unanswered in [unopened, level, json] {
        node.world
            .seen(unanswered)
            .assert_refused(500, "may or may not have taken effect");
    }
    assert_eq!(
        node.world.try_progress(&plain, 1, 0),
        Err(SendError::Cancelled(CancelReason::Released))
    );
    assert_eq!(node.world.seen(neighbour).numbers(), [1]);
}

#[test]
fn a_fenced_node_adds_no_error_to_a_stream_that_the_new_owner_will_finish() {
    let mut node = Node::new();
    let session = node.open();
    let (stream, call) = node.world.begin_in(&session, 1);
    node.world.progress(&call, [1]);
    node.commit();
    node.abandon(&session);
    assert_eq!(node.commit(), []);
    let seen = node.world.seen(stream);
    assert_eq!((seen.messages().len(), seen.complete), (1, true));
}

#[test]
fn closing_stores_each_calls_error_before_it_goes_out_and_releases_the_session() {
    let mut node = Node::new();
    let session = node.open();
    let (stream, call) = node.world.begin_in(&session, 1);
    node.world.progress(&call, [1]);
    node.commit();
    let before = node.world.seen(stream);
    node.world.server.endpoint().close(node.world.now);
    assert_eq!(node.world.seen(stream), before);
    assert!(matches!(&node.commit()[..], [write] if write.release));
    let last = node.world.seen(stream).events().pop().unwrap();
    assert!(last.data.as_ref().unwrap().contains("shut down") && last.id.is_some());
    assert_eq!(
        node.successor().fetch(resume(&session, &before)).messages(),
        [node.world.seen(stream).last()]
    );
}

#[test]
fn in_an_outage_handshakes_get_503_and_senders_wait() {
    let mut node = Node::new();
    let session = node.open();
    let handshake = node
        .world
        .start(Request::post(&rpc::initialize(rpc::LATEST)).header("Origin", "http://localhost"));
    let (stream, call) = node.world.begin(Request::post(&slow(1)).session(&session));
    let sent = (1..)
        .take_while(|&step| node.world.try_progress(&call, step, 10_000).is_ok())
        .count();
    node.world.server.endpoint().handle_outage(node.world.now);
    let refused = node.world.seen(handshake);
    refused.assert_refused(503, "try again");
    assert_eq!(
        refused.header("access-control-allow-origin"),
        Some("http://localhost")
    );
    assert!(node.is_silent(stream) && sent < 30);
    node.commit();
    assert_eq!(node.world.seen(stream).numbers().len(), sent);
}

#[test]
fn eviction_releases_a_session_that_was_used_and_deletes_an_abandoned_handshake() {
    let mut node = Node::with(|config| config.limits.sessions = 1);
    node.fetch(Request::post(&rpc::initialize(rpc::LATEST)));
    let (first, second) = (node.open(), node.open());
    assert_eq!(
        node.world.endings(),
        [EndReason::Evicted, EndReason::Released]
    );
    assert_eq!(node.stored.len(), 2);
    let bytes = &node.stored[&id_of(&first)].0;
    node.world
        .server
        .endpoint()
        .restore(node.world.now, id_of(&first), bytes)
        .unwrap();
    assert!(node.world.is_live(&first) && !node.world.is_live(&second));
}

#[test]
fn a_journal_stays_near_its_sessions_size_whether_or_not_the_store_takes_writes() {
    for commit_every in [1, usize::MAX] {
        let mut node = Node::with(|config| config.limits.queue_bytes = 8192);
        let session = node.open();
        for count in 1..5000 {
            node.world.announce(&Change::Tools);
            if count % commit_every == 0 {
                node.commit();
            }
            assert!(node.stored[&id_of(&session)].0.len() < 64 << 10);
        }
        node.commit();
        assert!(node.stored[&id_of(&session)].0.len() < 64 << 10);
    }
}

#[test]
fn a_stored_copy_shrinks_once_its_streams_are_dropped() {
    let mut node = Node::new();
    let session = node.open();
    let (_, call) = node.world.begin_in(&session, 1);
    node.world.reply(&call, Reply::text("x".repeat(200_000)));
    node.commit();
    assert!(node.stored[&id_of(&session)].0.len() > 200_000);
    node.world.wait(seconds(301));
    node.commit();
    assert!(node.stored[&id_of(&session)].0.len() < 200);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// Logs, pauses, cuts, commits and crashes in any order. A crash loses the logs since the last commit.
    #[test]
    fn a_listener_gets_each_committed_message_once_across_crashes(steps in prop::collection::vec(0..7_u8, 1..60)) {
        let mut node = Node::new();
        let session = node.open();
        let first = node.fetch(Request::get().session(&session));
        let (mut cursor, mut listener) = (first.cursor().unwrap(), None);
        let (mut got, mut sent, mut committed) = (Vec::new(), Vec::new(), 0);
        for (number, step) in (0..).zip(steps.into_iter().chain([3, 4, 3, 5])) {
            match step {
                0 | 1 => {
                    node.world.log(id_of(&session).into(), LogLevel::Info, number).unwrap();
                    sent.push(number);
                }
                2 => node.world.wait(seconds(2)),
                3 => (_, committed) = (node.commit(), sent.len()),
                4 => _ = listener.get_or_insert_with(|| node.world.start(Request::get().session(&session).after(&cursor))),
                _ => {
                    if let Some(id) = listener.take() {
                        if let Some(seen) = Response::parse(&node.world.wire(id).received) {
                            got.extend(seen.numbers());
                            cursor = seen.cursor().unwrap();
                        }
                        node.world.hang_up(id);
                    }
                    if step == 6 {
                        node = node.successor();
                        sent.truncate(committed);
                    }
                }
            }
        }
        prop_assert_eq!(got, sent);
    }
}

#[test]
fn a_session_that_is_restored_again_and_again_is_told_once_that_the_lists_may_have_changed() {
    let mut node = Node::with(|config| {
        _ = config
            .capabilities
            .insert("tools".into(), json!({ "listChanged": true }))
    });
    let session = node.open();
    for _ in 0..3 {
        node = node.successor();
        node.world
            .server
            .endpoint()
            .announce_everything_to(node.world.now, id_of(&session));
        node.commit();
    }
    let listener = node.world.start(Request::get().session(&session));
    node.commit();
    let heard = node.world.seen(listener).messages();
    assert_eq!(
        heard,
        [rpc::notification(
            "notifications/tools/list_changed",
            json!({})
        )]
    );
}
