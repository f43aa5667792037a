//! Three nodes, of which one dies or stalls, or whose Valkey does.

use serde_json::json;
use testkit::rpc::{self, text_of};
use testkit::{Request, Valkey, eventually};

use crate::node::{
    LONG_LEASE_MS, assert_died, cluster, count, follow, nodes_on, open, persist, post,
};

const LEASE_MS: u32 = 1000;

#[test]
#[ignore = "needs valkey-server"]
fn when_the_owner_is_killed_another_node_takes_over() {
    let (_valkey, [mut owner, second, third]) = cluster(LEASE_MS, &[]);
    let session = open(owner.site);
    let mut relayed = persist(second.site, &post(&session, count(1, 1_000_000, 1)));
    relayed.until(|seen| seen.numbers().len() >= 5);
    owner.kill();
    assert_died(&follow(third.site, &session, relayed.whole()));
    assert_eq!(
        text_of(
            &persist(second.site, &post(&session, rpc::echo(2, "on")))
                .whole()
                .last()
        ),
        "on"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn when_a_relaying_node_is_killed_the_call_goes_on() {
    let (_valkey, [owner, mut second, third]) = cluster(LONG_LEASE_MS, &[]);
    let session = open(owner.site);
    let before = persist(second.site, &post(&session, count(1, 300, 2)))
        .until(|seen| seen.numbers().len() >= 5);
    second.kill();
    assert_eq!(
        text_of(&follow(third.site, &session, before)),
        "counted 300"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_node_that_was_paused_past_its_lease_says_nothing_that_the_new_owner_does_not() {
    let (_valkey, [owner, second, third]) = cluster(LEASE_MS, &[]);
    let (session, untouched) = (open(owner.site), open(owner.site));
    let [mut direct, mut relayed] = [(&owner, 1), (&second, 2)].map(|(node, id)| {
        let mut stream = persist(node.site, &post(&session, count(id, 1_000_000, 1)));
        stream.until(|seen| seen.numbers().len() >= 5);
        stream
    });
    owner.signal("STOP");
    // It ends either way: with the new owner's result, or as one that the old owner may have had.
    let caught = persist(third.site, &post(&session, rpc::echo(3, "caught"))).whole();
    assert!(
        caught.status == 200 || caught.body.contains("may or may not"),
        "{caught:?}"
    );
    assert_died(&follow(third.site, &session, relayed.whole()));

    owner.signal("CONT");
    assert_died(&follow(owner.site, &session, direct.whole()));
    assert_eq!(
        persist(owner.site, &post(&untouched, rpc::ping(4)))
            .whole()
            .status,
        200
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_node_that_was_paused_does_not_serve_a_session_that_has_since_been_deleted() {
    let (_valkey, [owner, second, _]) = cluster(LEASE_MS, &[]);
    let session = open(owner.site);
    persist(
        owner.site,
        &post(
            &session,
            rpc::request(1, "logging/setLevel", json!({ "level": "info" })),
        ),
    )
    .whole();
    owner.signal("STOP");
    assert_eq!(
        persist(second.site, &Request::new("DELETE").session(&session))
            .whole()
            .status,
        200
    );
    let mut queued = owner.site.start(post(&session, rpc::ping(2)));
    owner.signal("CONT");
    assert!([404, 503].contains(&queued.whole().status));
    assert_eq!(
        persist(owner.site, &post(&session, rpc::ping(3)))
            .whole()
            .status,
        404
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn while_valkey_restarts_senders_wait_and_requests_get_503() {
    let (mut valkey, nodes) = cluster(5000, &[]);
    let session = open(nodes[0].site);
    let streams = [0, 1].map(|index| {
        let mut stream = persist(
            nodes[index].site,
            &post(&session, count(index as u32, 500, 2)),
        );
        stream.until(|seen| seen.numbers().len() >= 5);
        stream
    });
    valkey.kill();
    for node in &nodes {
        node.site
            .fetch(Request::post(&rpc::initialize(rpc::LATEST)))
            .assert_refused(503, "try again");
        node.site
            .post(&session, &rpc::ping(3))
            .assert_refused(503, "try again");
        assert_eq!(
            text_of(
                &node
                    .site
                    .fetch(Request::stateless(&rpc::echo(4, "still")))
                    .json()
            ),
            "still"
        );
    }
    // As if it had been down for longer than the leases.
    valkey.restart();
    valkey.command(
        "EVAL \"for _, key in ipairs(redis.call('KEYS', '*lease*')) do redis.call('DEL', key) end\" 0",
    );
    for mut stream in streams {
        assert_eq!(
            text_of(&follow(nodes[2].site, &session, stream.whole())),
            "counted 500"
        );
    }
    eventually(|| {
        nodes
            .iter()
            .all(|node| node.site.post(&session, &rpc::ping(5)).status == 200)
    });
}

#[test]
#[ignore = "needs valkey-server"]
fn nodes_warn_of_a_valkey_that_can_lose_data_and_store_again_what_it_loses() {
    let mut valkey = Valkey::start_with(&[]);
    let [mut owner, second, third] = nodes_on(&valkey.url(), 5000, &[]);
    eventually(|| owner.has_logged("set `appendonly yes`"));
    let idle = owner.site.open();
    let busy = owner.site.open();
    // First it restarts empty, and then from a snapshot that lacks the last events.
    for has_snapshot in [false, true] {
        let mut stream = persist(owner.site, &post(&busy, count(1, 300, 5)));
        stream.until(|seen| seen.numbers().len() >= 5);
        if has_snapshot {
            valkey.command("SAVE");
        }
        stream.until(|seen| seen.numbers().len() >= 20);
        valkey.restart();
        let outcome = follow(third.site, &busy, stream.whole());
        assert_eq!(text_of(&outcome), "counted 300");
        let ping = post(&idle, rpc::ping(2));
        assert_eq!(persist(second.site, &ping).whole().status, 200);
    }
    owner.signal("TERM");
    owner.await_exit();
    for session in [&idle, &busy] {
        let ping = post(session, rpc::ping(3));
        assert_eq!(persist(second.site, &ping).whole().status, 200);
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn a_full_valkey_evicts_abandoned_sessions_first_and_never_a_lease() {
    let (valkey, [owner, second, _third]) = cluster(LONG_LEASE_MS, &[]);
    let sessions = || valkey.strings("KEYS mcp-session:session:*");
    let idle_time = |key: &String| valkey.number(&format!("OBJECT IDLETIME {key}"));
    let busy = owner.site.open();
    let busy_key = sessions().remove(0);
    owner.site.open();
    let abandoned_key = sessions().into_iter().find(|key| *key != busy_key).unwrap();
    // `volatile-lru` goes by idle time, and a small call writes nothing.
    eventually(|| {
        assert_eq!(owner.site.post(&busy, &rpc::ping(1)).status, 200);
        idle_time(&abandoned_key) >= idle_time(&busy_key) + 2
    });

    let mut stream = second.site.start(post(&busy, count(2, 200, 5)));
    stream.until(|seen| seen.numbers().len() >= 5);
    // For a moment it is so full that it evicts all that it may.
    valkey.command("CONFIG SET maxmemory-policy volatile-lru");
    let pressure = "CONFIG SET maxmemory 1\r\nEXISTS x\r\nCONFIG SET maxmemory 0";
    eventually(|| {
        valkey.command(pressure);
        !sessions().contains(&abandoned_key)
    });
    assert_eq!(valkey.number("HLEN mcp-session:leases"), 3);
    let outcome = follow(second.site, &busy, stream.whole());
    assert_eq!(text_of(&outcome), "counted 200");
}
