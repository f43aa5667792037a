//! What is particular to Valkey and Redis: leases, access, and the ways in which a server is run.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use mcp_session_driver::store::{Claim, Edit, Store, Verdict};
use mcp_session_std::block_on;
use mcp_session_store::{ValkeyOptions, ValkeyStore};
use testkit::{Valkey, ValkeyCluster, eventually};

use crate::contract::{HOUR, claim, commit, create, granted, keeps_the_contract, write};

const ACL: &str =
    "ACL SETUSER mcp on >p@ss ~mcp-session:* resetchannels &mcp-session:* +@all -@dangerous +info";

fn node(url: &str, lease: Duration) -> ValkeyStore {
    let mut options = ValkeyOptions::default();
    options.lease = lease;
    let store = ValkeyStore::connect_with(url, options).unwrap();
    block_on(store.renew()).unwrap();
    store
}

#[test]
#[ignore = "needs valkey-server"]
fn valkey_keeps_the_contract() {
    let valkey = Valkey::start();
    keeps_the_contract(|| ValkeyStore::connect(&valkey.url()).unwrap());
}

#[test]
#[ignore = "needs valkey-server"]
fn a_session_is_taken_only_after_its_owners_lease_and_then_the_old_owner_is_fenced() {
    let valkey = Valkey::start();
    let [steady, stalled] =
        [HOUR, Duration::from_millis(100)].map(|lease| node(&valkey.url(), lease));
    commit(&steady, [create(1, b"steady")]);
    commit(&stalled, [create(2, b"taken"), create(3, b"left alone")]);
    assert_eq!(
        claim(&stalled, 1),
        Claim::HeldBy(steady.peers().unwrap().node())
    );

    eventually(|| matches!(claim(&steady, 2), Claim::Granted { .. }));
    assert!(block_on(stalled.renew()).unwrap().lapsed);
    assert_eq!(
        commit(&stalled, [2, 3].map(|key| write(key, 0, 2, Edit::Delete))),
        [Verdict::Fenced, Verdict::Stored]
    );
    assert_eq!(granted(&steady, 2).2, b"taken");
}

#[test]
#[ignore = "needs valkey-server"]
fn a_damaged_key_fails_only_its_own_session() {
    let valkey = Valkey::start();
    let store = node(&valkey.url(), HOUR);
    commit(&store, [1, 2, 3].map(|key| create(key, b"x")));
    valkey.command(&format!("SET mcp-session:session:{:032x} nonsense", 1));
    valkey.command(&format!("HDEL mcp-session:session:{:032x} 1", 2));
    let verdicts = commit(
        &store,
        [1, 3].map(|key| write(key, 0, 2, Edit::Append(b"y".into()))),
    );
    assert_eq!(verdicts, [Verdict::Fenced, Verdict::Stored]);
    assert_eq!(
        (claim(&store, 1), granted(&store, 2).2, granted(&store, 3).2),
        (Claim::Absent, vec![], b"xy".into())
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn an_error_names_the_server_and_not_the_password() {
    let mut valkey = Valkey::start();
    valkey.kill();
    let error = ValkeyStore::connect(&valkey.url().replace("//", "//user:secret@"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("127.0.0.1") && !error.contains("secret"),
        "{error}"
    );
}

/// Whether the message may have reached `to`.
fn send(from: &ValkeyStore, to: &ValkeyStore, message: &str) -> bool {
    block_on(
        from.peers()
            .unwrap()
            .send(Some(to.peers().unwrap().node()), message.into()),
    )
    .unwrap_or(true)
}

/// Keeps both nodes alive and sends `message` until `to` has one, which it gives.
#[track_caller]
fn first_to_arrive(from: &ValkeyStore, to: &ValkeyStore, message: &str) -> String {
    let mut next = to.peers().unwrap().receive();
    let mut arrived = Poll::Pending;
    eventually(|| {
        let _ = (
            block_on(from.renew()),
            block_on(to.renew()),
            send(from, to, message),
        );
        arrived = next.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        arrived.is_ready()
    });
    let Poll::Ready(Some(message)) = arrived else {
        panic!("the store has been dropped")
    };
    String::from_utf8(message).unwrap()
}

#[test]
#[ignore = "needs valkey-server"]
fn the_acl_in_the_manual_is_enough_and_a_wrong_password_is_not_quoted() {
    let valkey = Valkey::start();
    valkey.command(ACL);
    let url = |password| format!("redis://mcp:{password}@127.0.0.1:{}/3", valkey.port());
    keeps_the_contract(|| ValkeyStore::connect(&url("p%40ss")).unwrap());
    let [first, second] = [(); 2].map(|()| node(&url("p%40ss"), HOUR));
    assert_eq!(first_to_arrive(&first, &second, "heard"), "heard");

    let error = ValkeyStore::connect(&url("secret"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("WRONGPASS") && !error.contains("secret"),
        "{error}"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_cluster_keeps_the_contract_with_the_acl_in_the_manual_and_sessions_on_every_primary() {
    let cluster = ValkeyCluster::start();
    for primary in cluster.primaries() {
        primary.command(ACL);
    }
    let url = cluster.url().replace("//", "//mcp:p%40ss@");
    keeps_the_contract(|| ValkeyStore::connect(&url).unwrap());
    for primary in cluster.primaries() {
        assert!(primary.number("DBSIZE") > 250);
    }
    let [first, second] = [(); 2].map(|()| node(&url, HOUR));
    assert_eq!(first_to_arrive(&first, &second, "heard"), "heard");
}

#[test]
#[ignore = "needs valkey-server"]
fn writes_and_messages_follow_a_slot_that_moves() {
    let cluster = ValkeyCluster::start();
    let [first, second] = [(); 2].map(|()| node(&cluster.url(), Duration::from_secs(5)));
    commit(&first, [create(1, b"a")]);
    let mut sequence = 1;
    let mut store = |edit| {
        sequence += 1;
        let verdicts = commit(&first, [write(1, 0, sequence, edit)]);
        assert_eq!(verdicts, [Verdict::Stored]);
    };
    cluster.move_slot_of(&format!("mcp-session:session:{:032x}", 1), |_| {
        store(Edit::Replace(vec![b'b'; 1 << 20]));
        store(Edit::Replace(b"c".into()));
        store(Edit::Append(b"d".into()));
    });
    store(Edit::Append(b"e".into()));
    assert_eq!(granted(&first, 1).2, b"cde");

    let channel = format!("mcp-session:0:{:016x}", second.peers().unwrap().node().0);
    cluster.move_slot_of(&channel, |_| {});
    assert_eq!(first_to_arrive(&first, &second, "moved"), "moved");
}

#[test]
#[ignore = "needs valkey-server"]
fn a_node_that_starts_after_the_server_lost_its_data_gets_the_running_nodes_key() {
    let valkey = Valkey::start();
    let running = node(&valkey.url(), HOUR);
    valkey.command("FLUSHALL");
    valkey.command("CONFIG RESETSTAT");
    thread::scope(|scope| {
        let starting = scope.spawn(|| ValkeyStore::connect(&valkey.url()).unwrap());
        eventually(|| valkey.command("INFO commandstats").contains("cmdstat_get:"));
        let error = block_on(running.renew()).unwrap_err().to_string();
        assert!(error.contains("lost data"), "{error}");
        assert_eq!(
            starting.join().unwrap().state_key().0,
            running.state_key().0
        );
    });
}

/// Stands for a host name: new connections go to the port that it has now, and open ones stay as they are.
fn name_for(port: Arc<AtomicU16>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", port.load(Ordering::SeqCst))) else {
                return;
            };
            for (mut from, mut to) in [
                (client.try_clone().unwrap(), server.try_clone().unwrap()),
                (server, client),
            ] {
                thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            }
        }
    });
    url
}

#[test]
#[ignore = "needs valkey-server"]
fn after_a_fail_over_nodes_meet_on_the_new_primary_and_what_reached_nobody_does_not_arrive() {
    let (old, new) = (Valkey::start(), Valkey::start());
    let port = Arc::new(AtomicU16::new(old.port()));
    let left_behind = node(&name_for(port.clone()), Duration::from_millis(500));
    // Its lease is so long that it stays subscribed to the old primary.
    let neighbour = node(&old.url(), HOUR);
    let witness = node(&old.url(), HOUR);
    assert_eq!(
        first_to_arrive(&left_behind, &witness, "connected"),
        "connected"
    );

    new.command("CONFIG SET repl-diskless-sync-delay 0");
    old.command(&format!("REPLICAOF 127.0.0.1 {}", new.port()));
    let moved = node(&new.url(), HOUR);
    eventually(|| {
        let _ = block_on(left_behind.renew());
        old.command("INFO replication")
            .contains("master_link_status:up")
    });
    // A replica passes this on to its subscribers, whom the primary does not count.
    assert!(
        !send(&moved, &left_behind, "safe to repeat")
            && !send(&moved, &neighbour, "safe to repeat")
    );
    new.command("SET marker 1");
    eventually(|| old.command("EXISTS marker").starts_with(":1"));
    old.command(&format!(
        "PUBLISH mcp-session:0:{:016x} later",
        neighbour.peers().unwrap().node().0
    ));
    assert_eq!(
        block_on(neighbour.peers().unwrap().receive()).unwrap(),
        b"later"
    );

    port.store(new.port(), Ordering::SeqCst);
    assert_eq!(first_to_arrive(&moved, &left_behind, "there"), "there");
    assert_eq!(
        first_to_arrive(&left_behind, &moved, "and back"),
        "and back"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_node_that_stops_listening_gets_each_message_that_was_not_refused() {
    let (valkey, cluster) = (Valkey::start(), ValkeyCluster::start());
    for url in [valkey.url(), cluster.url()] {
        let [staying, leaving] = [(); 2].map(|()| node(&url, HOUR));
        assert!(send(&staying, &leaving, "early"));
        assert!(leaving.peers().unwrap().stop_listening());
        let mut sent = 1;
        while send(&staying, &leaving, "late") {
            sent += 1;
        }
        let arrived = std::iter::from_fn(|| block_on(leaving.peers().unwrap().receive()));
        assert_eq!(arrived.count(), sent);
    }
}
