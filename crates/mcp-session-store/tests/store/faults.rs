//! A server whose store fails in the ways that a real one can.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use mcp_session_driver::store::{Claim, Edit, Key, Outcome, Renewal, Store, Verdict, Write};
use mcp_session_driver::{Change, Reason, SessionId, StateKey, json};
use mcp_session_store::FileStore;
use testkit::{Request, eventually, rpc};

use crate::node::{Node, large};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Down,
    /// Every third commit is made, and its answer is lost.
    LostAnswers,
    /// The first byte of what is claimed becomes this.
    Format(u8),
    Cut,
    /// No write of more than 100 KB is ever finished.
    SlowLargeWrites,
}

struct State {
    fault: Fault,
    commits: usize,
}

struct Faulty(FileStore, Arc<Mutex<State>>);

impl Faulty {
    fn unless_down<T: Send + 'static>(&self, start: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let is_down = self.1.lock().unwrap().fault == Fault::Down;
        if is_down {
            Box::pin(async { Err(io::Error::other("down")) })
        } else {
            start()
        }
    }
}

impl Store for Faulty {
    fn state_key(&self) -> StateKey {
        self.0.state_key()
    }

    fn renew(&self) -> Outcome<Renewal> {
        self.unless_down(|| self.0.renew())
    }

    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>> {
        let (claimed, fault) = (
            self.unless_down(|| self.0.claim(keys)),
            self.1.lock().unwrap().fault,
        );
        Box::pin(async move {
            let mut claims = claimed.await?;
            match (&mut claims[0], fault) {
                (Claim::Granted { bytes, .. }, Fault::Format(format)) => bytes[0] = format,
                (Claim::Granted { bytes, .. }, Fault::Cut) => _ = bytes.pop(),
                _ => {}
            }
            Ok(claims)
        })
    }

    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>> {
        let state = self.1.clone();
        let is_slow = state.lock().unwrap().fault == Fault::SlowLargeWrites;
        let is_put_off = move |write: &Write| match &write.edit {
            Edit::Append(bytes) | Edit::Replace(bytes) => is_slow && bytes.len() > 100_000,
            Edit::Keep | Edit::Delete => false,
        };
        let taken = writes.iter().filter(|write| !is_put_off(write));
        let committed = self.unless_down(|| self.0.commit(taken.cloned().collect()));
        Box::pin(async move {
            let mut verdicts = committed.await?;
            for (index, write) in writes.iter().enumerate() {
                if is_put_off(write) {
                    verdicts.insert(index, Verdict::Partial);
                }
            }
            let mut state = state.lock().unwrap();
            state.commits += 1;
            let is_lost = state.fault == Fault::LostAnswers && state.commits.is_multiple_of(3);
            if is_lost {
                Err(io::Error::other("timed out"))
            } else {
                Ok(verdicts)
            }
        })
    }

    fn close(&self) -> Outcome<()> {
        self.0.close()
    }
}

struct FaultyNode {
    node: Node,
    state: Arc<Mutex<State>>,
}

impl FaultyNode {
    fn start(folder: &Path, sessions: usize) -> Self {
        let state = Arc::new(Mutex::new(State {
            fault: Fault::None,
            commits: 0,
        }));
        let file = FileStore::open(folder.join("sessions")).unwrap();
        let node = Node::start(Faulty(file, state.clone()), |limits| {
            limits.sessions = sessions;
        });
        Self { node, state }
    }

    fn fail(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    fn stop(self) {
        self.node.stop();
    }
}

impl std::ops::Deref for FaultyNode {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

#[test]
fn while_the_store_is_down_sessions_get_503_and_stateless_calls_carry_on() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 10);
    let (site, session) = (node.site, node.site.open());
    node.fail(Fault::Down);
    site.fetch(Request::post(&rpc::initialize(rpc::LATEST)))
        .assert_refused(503, "try again");
    site.fetch(Request::get()).assert_refused(503, "try again");
    for named in [&*session, "00000000-0000-4000-8000-000000000001"] {
        site.post(named, &rpc::ping(1))
            .assert_refused(503, "try again");
    }
    assert_eq!(
        site.fetch(Request::stateless(&rpc::call(
            1,
            "count",
            json!({ "n": 3 })
        )))
        .numbers(),
        [1, 2, 3]
    );
    node.fail(Fault::None);
    eventually(|| site.post(&session, &rpc::ping(1)).status == 200);
    assert_eq!(
        site.post("00000000-0000-4000-8000-000000000001", &rpc::ping(1))
            .status,
        404
    );
    node.stop();
}

#[test]
fn a_commit_whose_answer_is_lost_is_stored_once() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 10);
    let (session, all) = (node.site.open(), (1..=2000).collect::<Vec<_>>());
    eventually(|| node.state.lock().unwrap().commits == 2);
    node.fail(Fault::LostAnswers);
    let live = node
        .site
        .post(&session, &rpc::call(1, "count", json!({ "n": 2000 })));
    assert_eq!(live.numbers(), all);
    node.stop();

    let node = FaultyNode::start(folder.path(), 10);
    let from_the_start = Request::get()
        .session(&session)
        .after(live.events()[0].id.as_ref().unwrap());
    assert_eq!(node.site.fetch(from_the_start).messages(), live.messages());
    node.stop();
}

#[test]
fn sessions_beyond_the_limit_take_turns_in_memory_with_their_values() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 2);
    let live = |session: &str| {
        node.server
            .session(SessionId::parse(session).unwrap())
            .unwrap()
    };
    let open = |value: u8| {
        let session = node.site.open();
        live(&session).set_value(&[value]).unwrap();
        (session, value)
    };
    for (session, value) in (0..6).map(open).collect::<Vec<_>>() {
        assert_eq!(node.site.post(&session, &rpc::ping(1)).status, 200);
        assert_eq!(
            (live(&session).value(), node.server.stats().sessions),
            (vec![value], 2)
        );
    }
    node.stop();
}

#[test]
fn an_unreadable_session_is_refused_with_the_cause_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 1);
    let (session, other) = (node.site.open(), node.site.open());
    for (fault, status, cause) in [
        (Fault::Format(2), 503, "has format 2"),
        (Fault::Cut, 404, "cut short"),
    ] {
        node.fail(fault);
        node.site
            .post(&session, &rpc::ping(1))
            .assert_refused(status, cause);
        assert_eq!(node.site.post(&other, &rpc::ping(1)).status, 200);
    }
    node.fail(Fault::None);
    assert_eq!(node.site.post(&session, &rpc::ping(1)).status, 200);
    node.stop();
}

#[test]
fn a_session_that_is_only_stored_hears_of_a_change_when_it_is_back() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 1);
    let (session, about) = (node.site.open(), json!({ "uri": "test://watched" }));
    node.site.post(
        &session,
        &rpc::request(1, "resources/subscribe", about.clone()),
    );
    node.site.open();
    node.server
        .announce(&Change::Resource("test://watched".into()));
    let heard = node
        .site
        .start(Request::get().session(&session))
        .until(|seen| !seen.messages().is_empty());
    assert_eq!(
        heard.messages(),
        [rpc::notification("notifications/resources/updated", about)]
    );
    node.stop();
}

#[test]
fn a_write_that_takes_long_holds_up_no_other_session() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 10);
    let heavy = node.site.open();
    node.fail(Fault::SlowLargeWrites);
    let mut waiting = node
        .site
        .start(Request::post(&large(1, 1 << 20)).session(&heavy));
    eventually(|| node.state.lock().unwrap().commits > 100);
    // Sessions take the shards in turn, so some of these share the heavy one's.
    for _ in 0..8 {
        let counted = rpc::call(1, "count", json!({ "n": 3 }));
        let reply = node.site.post(&node.site.open(), &counted);
        assert_eq!(reply.numbers(), [1, 2, 3]);
    }
    node.fail(Fault::None);
    assert_eq!(rpc::text_of(&waiting.whole().last()).len(), 1 << 20);
    node.stop();
}

#[test]
fn a_drain_with_a_healthy_store_refuses_for_the_shutdown() {
    let folder = tempfile::tempdir().unwrap();
    let node = FaultyNode::start(folder.path(), 10);
    let site = node.site;
    let (idle, busy) = (site.open(), site.open());
    node.fail(Fault::SlowLargeWrites);
    let commits = || node.state.lock().unwrap().commits;
    let mut waiting = site.start(Request::post(&large(1, 1 << 20)).session(&busy));
    eventually(|| commits() > 100);
    node.server.shut_down();
    let idle_id = SessionId::parse(&idle).unwrap();
    eventually(|| node.server.session(idle_id).is_none());

    for request in [
        Request::post(&rpc::initialize(rpc::LATEST)),
        Request::post(&large(2, 1)).session(&idle),
        Request::post(&large(2, 1)).session(&busy),
    ] {
        site.fetch(request).assert_refused(503, "shutting down");
    }
    let refusals = Vec::from_iter(node.server.stats().refusals);
    assert_eq!(refusals, [(Reason::ShuttingDown, 3)]);
    node.fail(Fault::None);
    assert_eq!(rpc::text_of(&waiting.whole().last()).len(), 1 << 20);
    node.stop();
}
