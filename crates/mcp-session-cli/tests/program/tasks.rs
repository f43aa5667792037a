//! Tasks behind `serve`, for servers that have none and for one that has its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mcp_session_tokio::{
    Builder, Call, Caller, Input, Reply, Response, Server, TaskPolicy, TaskSettings, Tool,
};
use serde_json::{Value, json};
use testkit::{eventually, rpc, tasks};
use tokio::sync::Semaphore;

use crate::bridge::Bridge;
use crate::support::{Remote, program, stdout};

const SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";

/// A server that makes tasks of `count`, and of `ask`, which asks a question.
pub(crate) fn remote() -> Remote {
    Remote::start(builder().build())
}

fn builder() -> Builder {
    let ask = async |call: Call, (): ()| {
        if let Some(answer) = call.input("word") {
            return Ok(Reply::text(answer.to_string()));
        }
        Ok(Input::new().elicit("word", json!({"message": "?"})).into())
    };
    let tool = Tool::new("ask", "Asks", json!({})).task_policy(TaskPolicy::Required);
    let router = everything::router().tool(tool, ask);
    let mut settings = TaskSettings::default();
    settings.tools.insert("count".into(), TaskPolicy::Always);
    Server::builder(everything::config(), router).tasks(settings)
}

/// A `serve` that has met the server already, so that no call waits for that.
fn warm_bridge(remote: &Remote, flags: &[&str]) -> Bridge {
    let bridge = Bridge::start(Bridge::command(flags).arg(&remote.url));
    let discover = rpc::request(1, "server/discover", json!({}));
    bridge.anonymous().send(&discover);
    bridge
}

/// Declines the question of a task of `ask`, and fetches the result.
fn complete(bridge: &Bridge, id: &str) {
    let site = bridge.site;
    let task = site.await_task(&tasks::get(id), "input_required");
    let questions = task["inputRequests"].as_object().unwrap();
    let key = questions.keys().next().unwrap();
    site.response_to(tasks::update(id, json!({key: {"action": "decline"}})));
    let task = site.await_task(&tasks::get(id), "completed");
    assert_eq!(rpc::text_of(&task), r#"{"action":"decline"}"#);
}

#[test]
fn a_long_call_of_any_child_becomes_a_task_that_can_be_cancelled() {
    for kind in ["old", "new"] {
        let bridge = Bridge::with_child(kind, &["--max-children", "1"]);
        let site = bridge.site;
        let id = site.create_task(tasks::call("hang", json!({})));
        eventually(|| site.response_to(tasks::get(&id))["result"]["statusMessage"] == "1");
        site.response_to(tasks::cancel(&id));
        site.await_task(&tasks::get(&id), "cancelled");
        // The one child is free again.
        eventually(|| {
            bridge
                .anonymous()
                .send(&rpc::call(1, "inspect", json!({})))
                .last()["result"]["pid"]
                .is_u64()
        });
    }
}

#[test]
fn replies_about_a_task_of_serve_s_name_the_child() {
    let bridge = Bridge::with_child("old", &[]);
    let result = |request| bridge.site.response_to(request)["result"].clone();
    result(tasks::call("inspect", json!({})));
    let created = result(tasks::call("hang", json!({})));
    let id = created["taskId"].as_str().unwrap();
    for reply in [
        &created,
        &result(tasks::get(id)),
        &result(tasks::cancel(id)),
    ] {
        assert_eq!(reply["_meta"][SERVER_INFO]["name"], "scripted", "{reply}");
    }
}

#[test]
fn a_server_s_own_task_reaches_the_client() {
    let remote = remote();
    let bridge = warm_bridge(&remote, &[]);
    let id = bridge.site.create_task(tasks::call("ask", json!({})));
    let mut listen = bridge.site.start(tasks::listen(&[&id]));
    let agreed = &listen.until(|seen| !seen.messages().is_empty()).messages()[0];
    assert_eq!(agreed["params"]["notifications"]["taskIds"], json!([id]));

    complete(&bridge, &id);
    let is_the_end = |message: &Value| message["params"]["status"] == "completed";
    listen.until(|seen| seen.messages().iter().any(is_the_end));
    let unknown = bridge.site.response_to(tasks::get("unknown"));
    assert_eq!(unknown["error"]["code"], -32602);
}

#[test]
fn a_subscription_to_unknown_tasks_reaches_a_server_that_gives_no_name() {
    let bridge = Bridge::with_child("nameless", &[]);
    let discover = rpc::request(1, "server/discover", json!({}));
    let discovered = bridge.anonymous().send(&discover).last();
    assert!(discovered["result"]["capabilities"].is_object());

    let mut listen = bridge.site.start(tasks::listen(&["its-own"]));
    let agreed = &listen.until(|seen| !seen.messages().is_empty()).messages()[0];
    assert_eq!(
        agreed["params"]["notifications"]["taskIds"],
        json!(["its-own"])
    );
}

#[test]
fn the_progress_of_a_server_s_own_task_reaches_its_call() {
    let remote = remote();
    let bridge = warm_bridge(&remote, &[]);
    let arguments = ["call", "--json", "count", r#"{"n": 2}"#, &bridge.url()];
    let mut call = program(&arguments);
    let printed = stdout(&call.args(["--revision", rpc::STATELESS]).output().unwrap());
    let lines: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines.len(), 3, "{printed}");
    assert_eq!(lines[..2], [json!({"progress": 1}), json!({"progress": 2})]);
}

#[test]
fn a_back_end_keeps_its_place_until_the_end_of_its_task_is_fetched() {
    let remote = remote();
    let bridge = warm_bridge(&remote, &["--max-children", "1"]);
    let id = bridge.site.create_task(tasks::call("ask", json!({})));
    assert!(bridge.anonymous().initialize().last()["error"].is_object());
    complete(&bridge, &id);
    bridge.old();
}

#[test]
fn a_server_that_cannot_be_reached_has_not_lost_its_task() {
    let outage = Arc::new(AtomicBool::new(false));
    let is_down = outage.clone();
    let server = builder().authenticate(async move |_| match is_down.load(Ordering::SeqCst) {
        true => Err(Response::new(502)),
        false => Ok(Caller::default()),
    });
    let remote = Remote::start(server.build());
    let bridge = warm_bridge(&remote, &[]);
    let id = bridge.site.create_task(tasks::call("ask", json!({})));
    outage.store(true, Ordering::SeqCst);
    let response = bridge.site.response_to(tasks::get(&id));
    assert_eq!(response["error"]["code"], -32603, "{response}");
    outage.store(false, Ordering::SeqCst);
    complete(&bridge, &id);
}

#[test]
fn a_call_that_became_a_task_while_its_server_started_follows_the_server_s_task() {
    let starting = Arc::new(Semaphore::new(0));
    let started = starting.clone();
    let server = builder().authenticate(async move |_| {
        started.acquire().await.expect_err("it is only ever closed");
        Ok(Caller::default())
    });
    let remote = Remote::start(server.build());
    let bridge = Bridge::start(&mut Bridge::command(&[&remote.url]));
    let id = bridge.site.create_task(tasks::call("ask", json!({})));
    starting.close();
    complete(&bridge, &id);
    assert_eq!(remote.server.stats().tasks, 1);
}

#[test]
fn no_tasks_leaves_the_extension_out() {
    let bridge = Bridge::with_child("new", &["--no-tasks"]);
    let discover = rpc::request(1, "server/discover", json!({}));
    let discovered = bridge.anonymous().send(&discover).last();
    assert!(discovered["result"]["capabilities"]["extensions"].is_null());
}

#[test]
fn with_no_tasks_a_request_about_a_task_goes_to_the_child_that_made_it() {
    let bridge = Bridge::with_child("new", &["--no-tasks"]);
    // Two calls that ask for logs do not share a child.
    let with_logs = |tool: &str| {
        let mut call = rpc::call(1, tool, json!({}));
        call["params"]["_meta"]["io.modelcontextprotocol/logLevel"] = "info".into();
        call
    };
    let mut first = bridge.anonymous().start(&with_logs("hang"));
    first.until(|seen| !seen.messages().is_empty());
    let id = bridge.site.create_task(tasks::declaring(with_logs("task")));
    let response = bridge.site.response_to(tasks::get(&id));
    assert_eq!(response["result"]["pid"].to_string(), id);
}
