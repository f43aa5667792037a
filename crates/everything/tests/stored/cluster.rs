//! Three healthy nodes, where every request goes to one that does not own its session.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, eventually};

use crate::node::{LONG_LEASE_MS, Node, cluster, count, follow, post, resume};

#[test]
#[ignore = "needs valkey-server"]
fn a_call_its_resume_its_cancellation_and_an_answer_may_each_land_anywhere() {
    let (_valkey, nodes) = cluster(LONG_LEASE_MS, &[]);
    requests_land_anywhere(&nodes);
}

pub(crate) fn requests_land_anywhere([owner, second, third]: &[Node; 3]) {
    let session = owner.site.open();

    let cut = second
        .site
        .start(post(&session, count(1, 200, 1)))
        .until(|seen| seen.numbers().len() >= 3);
    assert_eq!(text_of(&follow(third.site, &session, cut)), "counted 200");

    let mut endless = second.site.start(post(&session, count(2, 1_000_000, 5)));
    endless.until(|seen| !seen.numbers().is_empty());
    assert_eq!(third.site.post(&session, &rpc::cancel(2)).status, 202);
    let ended = endless.whole();
    assert_eq!(third.site.fetch(resume(&session, &ended)).status, 204);

    let mut asking = second.site.start(post(
        &session,
        rpc::call(3, "test_sampling", json!({ "prompt": "?" })),
    ));
    let question = asking.until(|seen| !seen.messages().is_empty()).last();
    let answer = json!({ "role": "assistant", "model": "m", "content": { "type": "text", "text": "forty-two" } });
    assert_eq!(
        third
            .site
            .post(&session, &rpc::result(&question["id"], answer))
            .status,
        202
    );
    assert!(text_of(&asking.whole().last()).contains("forty-two"));

    let large = "é".repeat(1 << 20);
    for accept in ["application/json", "text/event-stream"] {
        let echoed = third
            .site
            .fetch(post(&session, rpc::echo(4, &large)).header("Accept", accept));
        assert!(echoed.header("content-type") == Some(accept) && text_of(&echoed.last()) == large);
    }

    assert_eq!(
        second
            .site
            .fetch(Request::new("DELETE").session(&session))
            .status,
        200
    );
    for node in [owner, second, third] {
        node.site
            .post(&session, &rpc::ping(5))
            .assert_refused(404, "no such session");
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn http_sse_posts_and_resumes_through_any_node() {
    let (_valkey, nodes) = cluster(LONG_LEASE_MS, &[]);
    http_sse_lands_anywhere(&nodes);
}

pub(crate) fn http_sse_lands_anywhere([owner, second, third]: &[Node; 3]) {
    let (mut stream, endpoint) = owner.site.open_http_sse();
    assert_eq!(
        second
            .site
            .fetch(Request::post(&count(1, 50, 1)).to(&endpoint))
            .status,
        202
    );
    let before = stream.until(|seen| !seen.numbers().is_empty());
    let mut resumed = third
        .site
        .start(Request::get().after(&before.cursor().unwrap()));
    let after = resumed.until(|seen| {
        seen.body.contains("counted 50\"") && seen.body.ends_with("\n\n")
            || before.numbers().len() == 50
    });
    assert_eq!(
        [before.numbers(), after.numbers()].concat(),
        (1..=50).collect::<Vec<_>>()
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn an_announcement_reaches_every_nodes_clients_once() {
    let (_valkey, nodes) = cluster(LONG_LEASE_MS, &[]);
    announcements_reach_everyone(&nodes);
}

pub(crate) fn announcements_reach_everyone(nodes: &[Node; 3]) {
    let listen = |index: usize| {
        nodes[(index + 1) % 3]
            .site
            .start(Request::get().session(&nodes[index].site.open()))
    };
    let filter =
        json!({ "notifications": { "toolsListChanged": true, "promptsListChanged": true } });
    let subscription = nodes[2].site.start(Request::stateless(&rpc::request(
        1,
        "subscriptions/listen",
        filter,
    )));
    let mut listeners = [listen(0), listen(1), listen(2), subscription];
    listeners
        .iter_mut()
        .for_each(|listener| _ = listener.until(|_| true));
    for tool in ["test_trigger_tool_change", "test_trigger_prompt_change"] {
        nodes[0]
            .site
            .fetch(Request::stateless(&rpc::call(1, tool, json!({}))));
    }
    for mut listener in listeners {
        let heard = listener.until(|seen| seen.body.contains("prompts/list_changed"));
        assert_eq!(heard.body.matches("tools/list_changed").count(), 1);
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn an_announcement_that_is_lost_between_nodes_is_made_good() {
    let (valkey, [first, second, _]) = cluster(LONG_LEASE_MS, &[]);
    let mut listener = second
        .site
        .start(Request::get().session(&second.site.open()));
    listener.until(|_| true);
    valkey.command("ACL SETUSER default -subscribe");
    valkey.command("CLIENT KILL TYPE pubsub");
    first.site.fetch(Request::stateless(&rpc::call(
        1,
        "test_trigger_tool_change",
        json!({}),
    )));
    first.site.open();
    valkey.command("ACL SETUSER default +subscribe");
    listener.until(|seen| seen.body.contains("tools/list_changed"));
}

#[test]
#[ignore = "needs valkey-server"]
fn valkey_sees_neither_the_token_nor_the_session_id_of_a_relayed_request() {
    let (valkey, [owner, second, _]) = cluster(LONG_LEASE_MS, &["--auth-demo"]);
    let opened = owner
        .site
        .fetch(Request::post(&rpc::initialize(rpc::LATEST)).by("a-token"));
    let session = opened.header("mcp-session-id").unwrap();
    let mut monitor = TcpStream::connect(("127.0.0.1", valkey.port())).unwrap();
    monitor.write_all(b"MONITOR\r\n").unwrap();
    let mut commands = BufReader::new(monitor).lines().map(Result::unwrap);
    assert_eq!(commands.next().unwrap(), "+OK");

    assert_eq!(
        second
            .site
            .fetch(post(session, rpc::ping(1)).by("a-token"))
            .status,
        200
    );
    valkey.command("ECHO over");
    let seen: String = commands
        .take_while(|command| !command.ends_with("\"over\""))
        .collect();
    assert!(
        seen.contains("jsonrpc") && !seen.contains("a-token") && !seen.contains(session),
        "{seen}"
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_relayed_request_keeps_its_headers_and_principal_and_none_of_it_is_stored() {
    let (valkey, [owner, second, _]) = cluster(LONG_LEASE_MS, &["--auth-demo"]);
    let opened = owner
        .site
        .fetch(Request::post(&rpc::initialize(rpc::LATEST)).by("alice"));
    let session = opened.header("mcp-session-id").unwrap();
    let request = post(session, rpc::call(1, "request_info", json!({})));
    second
        .site
        .fetch(request.clone().by("bob"))
        .assert_refused(404, "no such session");
    let reply = second
        .site
        .fetch(request.by("alice").header("Origin", "http://localhost:1"));
    assert_eq!(
        reply
            .headers
            .iter()
            .filter(|(name, _)| name == "access-control-allow-origin")
            .count(),
        1
    );
    let info: Value = serde_json::from_str(text_of(&reply.last())).unwrap();
    assert_eq!(
        (&info["principal"], &info["headers"]["authorization"]),
        (&json!("alice"), &json!("Bearer alice"))
    );

    let other = owner
        .site
        .fetch(Request::post(&rpc::initialize(rpc::LATEST)).by("alice"));
    let other = other.header("mcp-session-id").unwrap();
    second.site.fetch(
        post(other, count(1, 3, 0))
            .by("alice")
            .header("Cookie", "a-secret"),
    );
    let files = std::fs::read_dir(valkey.folder().join("appendonlydir")).unwrap();
    let on_disk: Vec<u8> = files
        .flat_map(|file| std::fs::read(file.unwrap().path()).unwrap())
        .collect();
    let on_disk = String::from_utf8_lossy(&on_disk);
    assert!(
        on_disk.contains("counted 3") && !on_disk.contains(other) && !on_disk.contains("a-secret")
    );
}

#[test]
#[ignore = "needs valkey-server"]
fn a_node_that_shuts_down_hands_over_idle_sessions_at_once_and_busy_ones_when_their_calls_end() {
    let (_valkey, [mut owner, second, third]) = cluster(LONG_LEASE_MS, &[]);
    let (idle, busy) = (owner.site.open(), owner.site.open());
    let mut asking = second.site.start(post(
        &busy,
        rpc::call(1, "test_sampling", json!({ "prompt": "?" })),
    ));
    let question = asking.until(|seen| !seen.messages().is_empty()).last();
    owner.signal("TERM");
    eventually(|| owner.site.post(&idle, &rpc::ping(1)).status == 503);
    assert_eq!(
        text_of(&third.site.post(&idle, &rpc::echo(2, "moved")).last()),
        "moved"
    );

    // The call keeps its session on the draining node, where the rest of it goes on working.
    for node in [&owner, &second, &third] {
        assert_eq!(node.site.post(&busy, &rpc::ping(2)).status, 200);
        let counted = node.site.post(&busy, &count(3, 3, 0));
        assert_eq!(counted.numbers(), [1, 2, 3]);
    }
    let answer = json!({ "role": "assistant", "model": "m", "content": { "type": "text", "text": "in time" } });
    assert_eq!(
        third
            .site
            .post(&busy, &rpc::result(&question["id"], answer))
            .status,
        202
    );
    assert!(text_of(&asking.whole().last()).contains("in time"));
    let after = third.site.post(&busy, &rpc::echo(4, "moved"));
    assert_eq!(text_of(&after.last()), "moved");
    owner.await_exit();
}

#[test]
#[ignore = "needs valkey-server"]
fn a_relaying_node_that_shuts_down_ends_listen_streams_and_sees_calls_through() {
    let (_valkey, [owner, mut relay, _third]) = cluster(LONG_LEASE_MS, &[]);
    let session = owner.site.open();
    let mut listening = relay.site.start(Request::get().session(&session));
    listening.until(|seen| seen.status == 200);
    let mut calling = relay.site.start(post(&session, count(1, 100, 10)));
    calling.until(|seen| !seen.numbers().is_empty());
    relay.signal("TERM");
    assert!(listening.whole().messages().is_empty());
    assert_eq!(text_of(&calling.whole().last()), "counted 100");
    relay.await_exit();
}
