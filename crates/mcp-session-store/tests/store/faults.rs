//! A server whose store fails in the ways that a real one can.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use mcp_session_driver::store::{Claim, Key, Outcome, Renewal, Store, Verdict, Write};
use mcp_session_driver::{
    Call, Change, Config, Progress, Reply, RpcError, Server, SessionId, StateKey, bind, json,
};
use mcp_session_store::FileStore;
use testkit::{Request, Site, eventually, rpc};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Down,
    /// Every third commit is made, and its answer is lost.
    LostAnswers,
    /// The first byte of what is claimed becomes this.
    Format(u8),
    Cut,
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
        let (committed, state) = (self.unless_down(|| self.0.commit(writes)), self.1.clone());
        Box::pin(async move {
            let (verdicts, mut state) = (committed.await?, state.lock().unwrap());
            state.commits += 1;
            let is_lost = state.fault == Fault::LostAnswers && state.commits % 3 == 0;
            if is_lost {
                Err(io::Error::other("timed out"))
            } else {
                Ok(verdicts)
            }
        })
    }
}

/// Reports progress up to its argument `n`.
async fn count(call: Call) -> Result<Reply, RpcError> {
    for step in 1..=call
        .arguments()
        .get("n")
        .map_or(0, |n| n.parse::<u32>().unwrap())
    {
        call.progress(Progress::new(step).message(&"x".repeat(1000)))
            .await?;
    }
    Ok(Reply::text("done"))
}

struct Node {
    site: Site,
    server: Server,
    state: Arc<Mutex<State>>,
    serving: JoinHandle<io::Result<()>>,
}

impl Node {
    fn start(folder: &Path, sessions: usize) -> Self {
        let (mut file, state) = (
            None,
            Arc::new(Mutex::new(State {
                fault: Fault::None,
                commits: 0,
            })),
        );
        // An earlier server lets go of the file when its last task has ended.
        eventually(|| {
            file = FileStore::open(folder.join("sessions")).ok();
            file.is_some()
        });
        let mut config = Config::new("test", "1");
        config.limits.sessions = sessions;
        config
            .capabilities
            .insert("resources".into(), json!({ "subscribe": true }));
        let server = Server::builder(config, count)
            .store(Faulty(file.unwrap(), state.clone()))
            .build();
        let (listener, served) = (bind("127.0.0.1:0").unwrap(), server.clone());
        let site = Site(listener.local_addr().unwrap());
        Self {
            site,
            server,
            state,
            serving: std::thread::spawn(|| mcp_session_std::serve(listener, served)),
        }
    }

    fn fail(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    fn stop(self) {
        self.server.shut_down();
        self.serving.join().unwrap().unwrap();
    }
}

#[test]
fn while_the_store_is_down_sessions_get_503_and_stateless_calls_carry_on() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::start(folder.path(), 10);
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
    let node = Node::start(folder.path(), 10);
    let (session, all) = (node.site.open(), (1..=2000).collect::<Vec<_>>());
    eventually(|| node.state.lock().unwrap().commits == 2);
    node.fail(Fault::LostAnswers);
    let live = node
        .site
        .post(&session, &rpc::call(1, "count", json!({ "n": 2000 })));
    assert_eq!(live.numbers(), all);
    node.stop();

    let node = Node::start(folder.path(), 10);
    let from_the_start = Request::get()
        .session(&session)
        .after(live.events()[0].id.as_ref().unwrap());
    assert_eq!(node.site.fetch(from_the_start).messages(), live.messages());
    node.stop();
}

#[test]
fn sessions_beyond_the_limit_take_turns_in_memory_with_their_values() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::start(folder.path(), 2);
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
    let node = Node::start(folder.path(), 1);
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
    let node = Node::start(folder.path(), 1);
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
