//! Sessions with many or large results, and what becomes of those in each store.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use mcp_session_driver::store::{
    Claim, Edit, Findings, Key, Outcome, Peers, Renewal, Store, Upkeep, Verdict, Write,
};
use mcp_session_driver::{SessionId, StateKey, json};
use mcp_session_store::FileStore;
use testkit::{Request, eventually, rpc};

use crate::contract::granted;
use crate::node::{Node, large};

/// Counts the snapshots without events that it has stored, other than a session's first.
struct Watched<S>(S, Arc<AtomicUsize>);

impl<S: Store> Store for Watched<S> {
    fn state_key(&self) -> StateKey {
        self.0.state_key()
    }

    fn renew(&self) -> Outcome<Renewal> {
        self.0.renew()
    }

    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>> {
        self.0.claim(keys)
    }

    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>> {
        let is_trim = |write: &&Write| {
            matches!(write.edit, Edit::Replace(_)) && write.sequence > 1 && !write.has_events()
        };
        let trims = writes.iter().filter(is_trim).count();
        let committed = self.0.commit(writes);
        let count = self.1.clone();
        Box::pin(async move {
            let verdicts = committed.await?;
            count.fetch_add(trims, Ordering::SeqCst);
            Ok(verdicts)
        })
    }

    fn upkeep(&self, upkeep: Upkeep) -> Outcome<Findings> {
        self.0.upkeep(upkeep)
    }

    fn close(&self) -> Outcome<()> {
        self.0.close()
    }

    fn peers(&self) -> Option<&dyn Peers> {
        self.0.peers()
    }
}

/// One session's client never returns after a restart, and another's session stays in memory.
fn events_leave_the_store_after_the_replay_time<S: Store>(open: impl Fn() -> S) {
    let node = Node::start(open(), |_| {});
    let left = node.site.open();
    let live = node.server.session(SessionId::parse(&left).unwrap());
    live.unwrap().set_value(b"cart").unwrap();
    for id in 0..5 {
        node.site.post(&left, &large(id, 200_000));
    }
    node.stop();

    let trims = Arc::new(AtomicUsize::new(0));
    let node = Node::start(Watched(open(), trims.clone()), |limits| {
        limits.replay_time = Duration::from_millis(200);
    });
    eventually(|| trims.load(Ordering::SeqCst) == 1);
    let held = node.site.open();
    let counted = rpc::call(1, "count", json!({ "n": 1 }));
    node.site.post(&held, &counted);
    eventually(|| trims.load(Ordering::SeqCst) == 2);

    assert_eq!(node.site.post(&left, &rpc::ping(9)).status, 200);
    let restored = node.server.session(SessionId::parse(&left).unwrap());
    assert_eq!(restored.unwrap().value(), b"cart");
    node.stop();
    let store = open();
    for session in [left, held] {
        let key = SessionId::parse(&session).unwrap().digest();
        assert!(granted(&store, key).2.len() < 500);
    }
}

/// Notifications are trimmed as they come, so the journal is replaced by snapshots of several parts.
fn a_large_session_survives_its_snapshots<S: Store>(open: impl Fn() -> S) {
    let start = || Node::start(open(), |limits| limits.session_replay_bytes = 1 << 20);
    let node = start();
    let session = node.site.open();
    let first = node.site.post(&session, &large(1, 500_000));
    let flood = rpc::call(2, "count", json!({ "n": 5000 }));
    assert_eq!(node.site.post(&session, &flood).numbers().len(), 5000);
    node.stop();

    let node = start();
    let start_of_first = first.events()[0].id.clone().unwrap();
    let resume = Request::get().session(&session).after(&start_of_first);
    assert!(node.site.fetch(resume).messages() == first.messages());
    node.stop();
}

#[test]
fn events_leave_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let open = || FileStore::open(folder.path().join("sessions")).unwrap();
    events_leave_the_store_after_the_replay_time(open);
}

#[test]
fn a_file_takes_large_snapshots() {
    let folder = tempfile::tempdir().unwrap();
    let open = || FileStore::open(folder.path().join("sessions")).unwrap();
    a_large_session_survives_its_snapshots(open);
}

#[cfg(feature = "valkey")]
mod valkey {
    use std::io::{self, Read, Write};
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::thread;

    use mcp_session_store::{ValkeyOptions, ValkeyStore};
    use testkit::Valkey;

    use super::*;
    use crate::contract::HOUR;

    fn connect(url: &str) -> ValkeyStore {
        let mut options = ValkeyOptions::default();
        options.lease = HOUR;
        ValkeyStore::connect_with(url, options).unwrap()
    }

    #[test]
    #[ignore = "needs valkey-server"]
    fn events_leave_valkey() {
        let valkey = Valkey::start();
        events_leave_the_store_after_the_replay_time(|| connect(&valkey.url()));
        assert_eq!(valkey.number("ZCARD mcp-session:events"), 0);
    }

    #[test]
    #[ignore = "needs valkey-server"]
    fn valkey_takes_large_snapshots() {
        let valkey = Valkey::start();
        a_large_session_survives_its_snapshots(|| connect(&valkey.url()));
        let key = valkey.strings("KEYS mcp-session:session:*").remove(0);
        assert_eq!(valkey.strings(&format!("HGET {key} layout")), ["2"]);
    }

    /// Carries 1 MB a second to `port` on each connection, and counts the bytes.
    fn slow_link_to(port: u16, carried: Arc<AtomicUsize>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else {
                    return;
                };
                let mut replies = (server.try_clone().unwrap(), client.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut replies.0, &mut replies.1));
                let carried = carried.clone();
                thread::spawn(move || {
                    let mut buffer = [0; 50_000];
                    while let Ok(len @ 1..) = client.read(&mut buffer) {
                        thread::sleep(Duration::from_micros(len as u64));
                        carried.fetch_add(len, Ordering::SeqCst);
                        let _ = server.write_all(&buffer[..len]);
                    }
                    server.shutdown(Shutdown::Both)
                });
            }
        });
        url
    }

    #[test]
    #[ignore = "needs valkey-server"]
    fn a_large_result_crosses_a_slow_link_once_while_other_sessions_are_served() {
        let valkey = Valkey::start();
        let carried = Arc::new(AtomicUsize::new(0));
        let url = slow_link_to(valkey.port(), carried.clone());
        let node = Node::start(connect(&url), |_| {});
        let site = node.site;
        let session = site.open();
        let heavy = thread::spawn(move || site.post(&session, &large(1, 5_000_000)));
        eventually(|| carried.load(Ordering::SeqCst) > 100_000);

        let counted = rpc::call(1, "count", json!({ "n": 1 }));
        assert_eq!(site.post(&site.open(), &counted).numbers(), [1]);
        assert!(carried.load(Ordering::SeqCst) < 5_000_000);
        let result = heavy.join().unwrap().last();
        assert_eq!(rpc::text_of(&result).len(), 5_000_000);
        assert!(carried.load(Ordering::SeqCst) < 5_300_000);
        assert!(node.server.stats().refusals.is_empty());
        node.stop();
    }
}
