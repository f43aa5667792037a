//! Tasks that outlive their process.

use serde_json::json;
use testkit::{Request, ValkeyCluster, eventually, rpc, tasks};

use crate::node::{LONG_LEASE_MS, Node, assert_died, cluster, nodes_on};

fn sleep_for(seconds: u32) -> Request {
    tasks::call("slow_compute", json!({ "seconds": seconds })).by("alice")
}

fn get(id: &str) -> Request {
    tasks::get(id).by("alice")
}

#[test]
fn with_a_file_a_result_survives_each_kill_and_a_running_task_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let mut node = Node::start(0, &["--auth-demo", "--store", path.to_str().unwrap()]);
    let mut ended = Vec::new();
    for _ in 0..3 {
        let finished = node.site.create_task(sleep_for(0));
        ended.push((node.site.await_task(&get(&finished), "completed"), finished));
        let running = node.site.create_task(sleep_for(3600));
        node.restart();

        let died = node.site.await_task(&get(&running), "failed");
        assert_died(&died);
        ended.push((died, running));
        for (task, id) in &ended {
            assert_eq!(
                node.site.response_to(tasks::get(id).by("bob"))["error"]["code"],
                -32602
            );
            assert_eq!(node.site.response_to(get(id))["result"], *task);
        }
    }
}

#[test]
fn with_no_store_a_drain_lets_a_client_fetch_its_result() {
    let mut node = Node::start(0, &["--auth-demo"]);
    let asking = tasks::call("confirm_delete", json!({ "filename": "a" })).by("alice");
    let id = node.site.create_task(asking);
    let task = node.site.await_task(&get(&id), "input_required");
    node.signal("TERM");
    let list = tasks::declaring(rpc::request(1, "tools/list", json!({}))).by("alice");
    eventually(|| node.site.fetch(list.clone()).status == 503);

    let key = task["inputRequests"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    node.site
        .response_to(tasks::update(&id, json!({ key: { "action": "decline" } })).by("alice"));
    assert!(rpc::text_of(&node.site.await_task(&get(&id), "completed")).contains("decline"));
    node.await_exit();
}

#[test]
fn a_task_that_ends_during_a_drain_is_there_after_the_restart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let mut node = Node::start(0, &["--auth-demo", "--store", path.to_str().unwrap()]);
    let id = node.site.create_task(sleep_for(1));
    node.signal("TERM");
    node.await_exit();
    node.restart();
    assert_eq!(
        rpc::text_of(&node.site.await_task(&get(&id), "completed")),
        "slept for 1 s"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn any_node_reads_answers_cancels_and_follows_any_task() {
    let (_valkey, [owner, second, third]) = cluster(LONG_LEASE_MS, &["--auth-demo"]);
    let asking = tasks::call("confirm_delete", json!({ "filename": "a" })).by("alice");
    let id = owner.site.create_task(asking);
    let task = second.site.await_task(&get(&id), "input_required");
    assert_eq!(
        second.site.response_to(tasks::cancel(&id).by("bob"))["error"]["code"],
        -32602
    );

    let mut subscription = second.site.start(tasks::listen(&[&id]).by("alice"));
    subscription.until(|seen| seen.messages().len() == 2);
    let key = task["inputRequests"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    third
        .site
        .response_to(tasks::update(&id, json!({ key: { "action": "decline" } })).by("alice"));
    let heard = subscription.until(|seen| seen.last()["params"]["status"] == "completed");
    assert!(rpc::text_of(&heard.last()["params"]).contains("decline"));

    let id = owner.site.create_task(sleep_for(3600));
    third.site.response_to(tasks::cancel(&id).by("alice"));
    for node in [&second, &third, &owner] {
        node.site.await_task(&get(&id), "cancelled");
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn after_a_kill_other_nodes_give_the_result_and_fail_the_running_task() {
    let (_valkey, nodes) = cluster(2000, &["--auth-demo"]);
    kill_the_owner(nodes);
}

#[test]
#[ignore = "needs valkey-server"]
fn on_a_valkey_cluster_other_nodes_do_the_same() {
    let valkey = ValkeyCluster::start();
    kill_the_owner(nodes_on(&valkey.url(), 2000, &["--auth-demo"]));
}

fn kill_the_owner([mut owner, second, third]: [Node; 3]) {
    let finished = owner.site.create_task(sleep_for(0));
    let task = owner.site.await_task(&get(&finished), "completed");
    let running = owner.site.create_task(sleep_for(3600));
    third.site.await_task(&get(&running), "working");
    owner.kill();
    let died = second.site.await_task(&get(&running), "failed");
    assert_died(&died);
    owner.restart();
    for node in [&second, &third, &owner] {
        assert_eq!(node.site.await_task(&get(&finished), "completed"), task);
        assert_eq!(node.site.await_task(&get(&running), "failed"), died);
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn a_task_that_was_failed_while_its_node_was_paused_stays_failed() {
    let (_valkey, [owner, second, _]) = cluster(1000, &["--auth-demo"]);
    let asking = tasks::call("confirm_delete", json!({ "filename": "a" })).by("alice");
    let id = owner.site.create_task(asking);
    let task = owner.site.await_task(&get(&id), "input_required");
    owner.signal("STOP");
    let died = second.site.await_task(&get(&id), "failed");
    owner.signal("CONT");

    let key = task["inputRequests"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    let answer = tasks::update(&id, json!({ key: { "action": "accept" } })).by("alice");
    eventually(|| owner.site.response_to(answer.clone())["result"].is_object());
    assert_eq!(owner.site.await_task(&get(&id), "failed"), died);
}
