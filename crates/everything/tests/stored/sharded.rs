//! Three nodes on a Valkey Cluster of three shards.

use testkit::rpc::{self, text_of};
use testkit::{ValkeyCluster, eventually};

use crate::cluster::{
    announcements_reach_everyone, http_sse_lands_anywhere, requests_land_anywhere,
};
use crate::node::{LONG_LEASE_MS, assert_died, count, follow, nodes_on, open, persist, post};

#[test]
#[ignore = "needs valkey-server"]
fn calls_resumes_and_announcements_work_through_any_node() {
    let valkey = ValkeyCluster::start();
    let nodes = nodes_on(&valkey.url(), LONG_LEASE_MS, &[]);
    requests_land_anywhere(&nodes);
    http_sse_lands_anywhere(&nodes);
    announcements_reach_everyone(&nodes);
}

#[test]
#[ignore = "needs valkey-server"]
fn streams_resume_whole_through_a_resharding_and_a_fail_over_of_each_shard() {
    let mut valkey = ValkeyCluster::start();
    let nodes = nodes_on(&valkey.url(), 5000, &[]);
    let mut sessions = Vec::new();
    while valkey.primaries().iter().any(|primary| {
        let keys = primary.strings("KEYS mcp-session:session:*");
        keys.is_empty()
    }) {
        sessions.push(open(nodes[sessions.len() % 3].site));
    }
    // Each stream is relayed, and is resumed through the third node.
    let stream_through = |disturbance: &mut dyn FnMut()| {
        let start = |(index, session): (usize, &String)| {
            let relay = nodes[(index + 1) % 3].site;
            let mut stream = persist(relay, &post(session, count(1, 100, 10)));
            stream.until(|seen| seen.numbers().len() >= 3);
            stream
        };
        let streams: Vec<_> = sessions.iter().enumerate().map(start).collect();
        disturbance();
        for (index, mut stream) in streams.into_iter().enumerate() {
            let third = nodes[(index + 2) % 3].site;
            let outcome = follow(third, &sessions[index], stream.whole());
            assert_eq!(text_of(&outcome), "counted 100");
        }
    };

    let key = valkey.primaries()[0]
        .strings("KEYS mcp-session:session:*")
        .remove(0);
    stream_through(&mut || {
        let target = &valkey.primaries()[1];
        let was_asked = || {
            target
                .command("INFO commandstats")
                .contains("cmdstat_asking")
        };
        valkey.move_slot_of(&key, |has_moved| eventually(|| !has_moved || was_asked()));
    });
    // So the one in the nodes' URL goes, the one with the leases, and those with their channels.
    for shard in 0..3 {
        let mut replica = Some(valkey.add_replica(shard));
        stream_through(&mut || valkey.fail_over(shard, replica.take().unwrap()));
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn when_the_owner_is_killed_another_node_takes_over() {
    let valkey = ValkeyCluster::start();
    let [mut owner, second, third] = nodes_on(&valkey.url(), 1000, &[]);
    let session = open(owner.site);
    let mut relayed = persist(second.site, &post(&session, count(1, 1_000_000, 1)));
    relayed.until(|seen| seen.numbers().len() >= 5);
    owner.kill();
    assert_died(&follow(third.site, &session, relayed.whole()));
    let ping = post(&session, rpc::ping(2));
    assert_eq!(persist(second.site, &ping).whole().status, 200);
}
