//! Tasks behind `serve`, for servers that have none and for one that has its own.

use mcp_session_tokio::{Call, Input, Reply, Server, TaskPolicy, TaskSettings, Tool};
use serde_json::json;
use testkit::{eventually, rpc, tasks};

use crate::bridge::Bridge;
use crate::support::Remote;

/// A server that makes tasks of `count`, and of `ask_late`, which asks a question once `serve` has a task too.
pub(crate) fn remote() -> Remote {
    let ask_late = async |call: Call, (): ()| {
        if let Some(answer) = call.input("word") {
            return Ok(Reply::text(answer.to_string()));
        }
        call.sleep(TaskSettings::default().after * 2).await?;
        Ok(Input::new().elicit("word", json!({"message": "?"})).into())
    };
    let tool = Tool::new("ask_late", "Asks", json!({})).task_policy(TaskPolicy::Required);
    let router = everything::router().tool(tool, ask_late);
    let mut settings = TaskSettings::default();
    settings.tools.insert("count".into(), TaskPolicy::Always);
    Remote::start(
        Server::builder(everything::config(), router)
            .tasks(settings)
            .build(),
    )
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
fn a_task_of_the_server_behind_is_one_of_serve_s_with_its_questions() {
    let remote = remote();
    let bridge = Bridge::start(&mut Bridge::command(&[&remote.url]));
    let site = bridge.site;
    let id = site.create_task(tasks::call("ask_late", json!({})));
    let task = site.await_task(&tasks::get(&id), "input_required");
    let key = task["inputRequests"]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    site.response_to(tasks::update(&id, json!({key: {"action": "decline"}})));
    let task = site.await_task(&tasks::get(&id), "completed");
    assert_eq!(rpc::text_of(&task), r#"{"action":"decline"}"#);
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
