//! The Tasks extension, as a client sees it on the wire.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use mcp_session_driver::runtime::BoxFuture;
use mcp_session_driver::{
    Call, Caller, Config, Handler, Input, Progress, Reply, Response, Router, RpcError, TaskPolicy,
    TaskSettings, Tool,
};
use serde_json::{Value, json};
use testkit::tasks::{self, EXTENSION};
use testkit::{Request, eventually, rpc};

use crate::host::{Host, Running, builder};
use crate::on_hosts;

on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum, #[cfg(feature = "rmcp")] rmcp]:
    a_slow_call_becomes_a_task_and_a_quick_one_does_not,
    a_task_belongs_to_its_principal,
    a_subscription_hears_each_status_and_ends_with_a_drain,
);

on_hosts!([tokio, smol, std]:
    cancelling_or_forgetting_a_task_stops_its_handler,
    each_round_of_input_has_new_keys_and_the_handler_s_state,
    progress_is_the_status_even_with_no_token,
    progress_from_before_the_task_is_its_first_status,
    a_panic_fails_only_its_task,
    a_drain_waits_for_a_task,
    the_tasks_of_the_heaviest_client_make_room_for_another_s_call,
);

on_hosts!([std]:
    a_handler_that_blocks_becomes_a_task,
    a_blocking_router_follows_its_tool_s_policy,
);

fn soon() -> TaskSettings {
    let mut settings = TaskSettings::default();
    settings.after = Duration::from_millis(20);
    settings
}

fn serve(
    host: Host,
    settings: TaskSettings,
    change: impl FnOnce(&mut Config),
    handler: impl Handler,
) -> Running {
    let builder = builder(change, handler).tasks(settings);
    let by_name = async |head: mcp_session_driver::RequestHead| {
        Ok::<_, Response>(head.bearer_token().map(Caller::new).unwrap_or_default())
    };
    host.serve(builder.authenticate(by_name).build())
}

fn demo(host: Host, settings: TaskSettings) -> Running {
    #[cfg(feature = "rmcp")]
    if host == Host::Rmcp {
        return serve(host, settings, |_| {}, everything::rmcp_handler());
    }
    serve(host, settings, |_| {}, everything::router())
}

fn one_tool<F>(run: impl FnOnce(Call) -> F + Clone + Send + Sync + 'static) -> Router
where
    F: Future<Output = Result<Reply, RpcError>> + Send + 'static,
{
    let tool = Tool::new("run", "Runs", json!({})).task_policy(TaskPolicy::Always);
    Router::new().tool(tool, move |call, (): ()| run(call))
}

fn run() -> Request {
    tasks::call("run", json!({}))
}

fn endless_count() -> Request {
    tasks::call("count", json!({ "n": 1_000_000, "interval_ms": 5 }))
}

fn a_slow_call_becomes_a_task_and_a_quick_one_does_not(host: Host) {
    let mut settings = soon();
    settings
        .tools
        .insert("request_info".into(), TaskPolicy::Required);
    let site = demo(host, settings);
    let discovered = site.response_to(tasks::declaring(rpc::request(
        1,
        "server/discover",
        json!({}),
    )));
    assert_eq!(
        discovered["result"]["capabilities"]["extensions"][EXTENSION],
        json!({})
    );

    let initialized = site.response_to(Request::post(&rpc::initialize(rpc::LATEST)));
    assert!(initialized["result"]["capabilities"]["extensions"][EXTENSION].is_null());

    let slow = json!({ "n": 2, "interval_ms": 500 });
    let id = site.create_task(tasks::call("count", slow.clone()));
    let undeclared = site.response_to(Request::stateless(&rpc::call(1, "count", slow)));
    let task = site.await_task(&tasks::get(&id), "completed");
    assert_eq!(task["result"], undeclared["result"]);
    assert_eq!(rpc::text_of(&task), "counted 2");

    let refused = site.response_to(Request::stateless(&rpc::call(1, "request_info", json!({}))));
    assert_eq!(refused["error"]["code"], -32021);

    let mut settings = soon();
    settings.after = Duration::from_secs(3600);
    let site = demo(host, settings);
    let quick = site.response_to(tasks::call("count", json!({ "n": 2, "interval_ms": 1 })));
    assert_eq!(rpc::text_of(&quick), "counted 2");
    assert_eq!(site.server.stats().tasks, 0);
}

fn a_task_belongs_to_its_principal(host: Host) {
    let site = demo(host, soon());
    let id = site.create_task(endless_count().by("alice"));
    let unknown = site.response_to(tasks::get("00000000-0000-0000-0000-000000000000").by("alice"));
    assert_eq!(unknown["error"]["code"], -32602);
    for request in [
        tasks::get(&id),
        tasks::update(&id, json!({})),
        tasks::cancel(&id),
    ] {
        assert_eq!(site.response_to(request.clone())["error"], unknown["error"]);
        assert_eq!(
            site.response_to(request.by("bob"))["error"],
            unknown["error"]
        );
    }
    let heard = site
        .start(tasks::listen(&[&id]).by("bob"))
        .until(|seen| !seen.messages().is_empty());
    assert_eq!(
        heard.messages()[0]["params"]["notifications"],
        json!({ "taskIds": [] })
    );
    site.await_task(&tasks::get(&id).by("alice"), "working");
}

fn a_subscription_hears_each_status_and_ends_with_a_drain(host: Host) {
    let site = demo(host, soon());
    let id = site.create_task(endless_count());
    let mut subscription = site.start(tasks::listen(&[&id, "no such task"]));
    subscription.until(|seen| seen.messages().len() > 3);
    site.response_to(tasks::cancel(&id));
    let heard = subscription.until(|seen| seen.last()["params"]["status"] == "cancelled");

    let [acknowledged, statuses @ ..] = &heard.messages()[..] else {
        unreachable!()
    };
    assert_eq!(
        acknowledged["params"]["notifications"],
        json!({ "taskIds": [id] })
    );
    for status in statuses {
        assert_eq!(status["method"], "notifications/tasks");
        assert_eq!(status["params"]["taskId"], id);
        assert_eq!(
            status["params"]["_meta"],
            json!({ "io.modelcontextprotocol/subscriptionId": 5 })
        );
    }
    site.server.shut_down();
    assert_eq!(
        subscription.whole().last()["result"]["resultType"],
        "complete"
    );
}

fn cancelling_or_forgetting_a_task_stops_its_handler(host: Host) {
    let site = demo(host, soon());
    let id = site.create_task(endless_count());
    assert_eq!(
        site.response_to(tasks::cancel(&id))["result"]["resultType"],
        "complete"
    );
    eventually(|| site.server.stats().calls == 0);
    site.await_task(&tasks::get(&id), "cancelled");

    let mut settings = soon();
    settings.ttl = Duration::from_millis(500);
    let site = demo(host, settings);
    let id = site.create_task(endless_count());
    eventually(|| site.server.stats().calls + site.server.stats().tasks == 0);
    assert_eq!(site.response_to(tasks::get(&id))["error"]["code"], -32602);
}

fn each_round_of_input_has_new_keys_and_the_handler_s_state(host: Host) {
    let ask_twice = one_tool(async |call| {
        let answer = call.input("word").map_or("", |answer| answer.text());
        let so_far = format!("{}{answer};", call.state().unwrap_or_default());
        if so_far.matches(';').count() == 3 {
            return Ok(Reply::text(so_far));
        }
        Ok(Input::new()
            .elicit("word", json!({ "message": "?" }))
            .state(so_far)
            .into())
    });
    let site = serve(host, soon(), |_| {}, ask_twice);
    let id = site.create_task(run());
    let mut keys = Vec::new();
    for word in ["first", "second"] {
        let task = site.await_task(&tasks::get(&id), "input_required");
        let (key, request) = task["inputRequests"]
            .as_object()
            .unwrap()
            .iter()
            .next()
            .unwrap();
        assert_eq!(request["method"], "elicitation/create");
        assert!(!keys.contains(key));
        keys.push(key.clone());
        // The answer to an earlier round comes again, and is ignored.
        let responses = keys
            .iter()
            .map(|key| (key.clone(), json!({ "said": word })));
        site.response_to(tasks::update(&id, Value::Object(responses.collect())));
    }
    let task = site.await_task(&tasks::get(&id), "completed");
    assert_eq!(
        rpc::text_of(&task),
        r#";{"said":"first"};{"said":"second"};"#
    );
}

fn progress_is_the_status_even_with_no_token(host: Host) {
    let report = one_tool(async |call| {
        call.progress(Progress::new(3).of(10)).await?;
        Err(call.cancelled().await.into())
    });
    let site = serve(host, soon(), |_| {}, report);
    let id = site.create_task(tasks::declaring(rpc::request(
        1,
        "tools/call",
        json!({ "name": "run" }),
    )));
    eventually(|| site.response_to(tasks::get(&id))["result"]["statusMessage"] == "3 of 10");
}

fn progress_from_before_the_task_is_its_first_status(host: Host) {
    let report = one_tool(async |call| {
        call.progress(Progress::new(1).of(2)).await?;
        Err(call.cancelled().await.into())
    });
    let mut settings = soon();
    settings.tools.insert("run".into(), TaskPolicy::WhenSlow);
    let site = serve(host, settings, |_| {}, report);
    let id = site.create_task(run());
    eventually(|| site.response_to(tasks::get(&id))["result"]["statusMessage"] == "1 of 2");
}

fn a_panic_fails_only_its_task(host: Host) {
    let site = serve(
        host,
        soon(),
        |_| {},
        one_tool(async |_| panic!("on purpose")),
    );
    for _ in 0..2 {
        let id = site.create_task(run());
        let task = site.await_task(&tasks::get(&id), "failed");
        assert_eq!(task["error"]["code"], -32603);
    }
    eventually(|| site.server.stats().calls == 0);
}

fn a_drain_waits_for_a_task(host: Host) {
    let finished = Arc::new(AtomicUsize::new(0));
    let counted = finished.clone();
    let slow = one_tool(async move |call| {
        call.sleep(Duration::from_millis(300)).await?;
        counted.fetch_add(1, Ordering::SeqCst);
        Ok(Reply::text("done"))
    });
    let patient = |config: &mut Config| config.limits.drain_timeout = Duration::from_secs(600);
    let mut site = serve(host, soon(), patient, slow);
    site.create_task(run());
    site.server.shut_down();
    site.join();
    assert_eq!(finished.load(Ordering::SeqCst), 1);
}

fn the_tasks_of_the_heaviest_client_make_room_for_another_s_call(host: Host) {
    const CALLS: usize = 32;
    let endless = one_tool(async |call| Err(call.cancelled().await.into()));
    let site = serve(host, soon(), |config| config.limits.calls = CALLS, endless);
    let hogged: Vec<_> = (0..CALLS)
        .map(|_| site.create_task(run().by("hog")))
        .collect();
    assert_eq!(site.fetch(run().by("hog")).status, 503);
    assert_eq!(site.fetch(tasks::get(&hogged[0]).by("hog")).status, 200);
    let light: Vec<_> = (0..CALLS / 4)
        .map(|_| {
            let mut created = Value::Null;
            // A displaced call has its place until its handler has stopped.
            eventually(|| {
                created = site.response_to(run().by("light"));
                created["result"]["taskId"].is_string()
            });
            created["result"]["taskId"].as_str().unwrap().to_owned()
        })
        .collect();
    for id in &light {
        site.await_task(&tasks::get(id).by("light"), "working");
        eventually(|| site.response_to(tasks::cancel(id).by("light"))["result"].is_object());
    }
    eventually(|| {
        let status =
            |id: &String| site.response_to(tasks::get(id).by("hog"))["result"]["status"].clone();
        hogged.iter().any(|id| status(id) == "failed")
    });
}

fn a_blocking_router_follows_its_tool_s_policy(host: Host) {
    let tool = Tool::new("run", "Runs", json!({})).task_policy(TaskPolicy::Required);
    let router = mcp_session_std::Router::new().tool(tool, |_, (): ()| Ok(Reply::text("ran")));
    let site = serve(host, soon(), |_| {}, router);
    let refused = site.response_to(Request::stateless(&rpc::call(1, "run", json!({}))));
    assert_eq!(refused["error"]["code"], RpcError::MISSING_CAPABILITY);
}

fn a_handler_that_blocks_becomes_a_task(host: Host) {
    let gate = Arc::new(std::sync::Barrier::new(2));
    let blocking = gate.clone();
    let router = Router::new().tool(
        Tool::new("run", "Blocks", json!({})),
        async move |_, (): ()| {
            blocking.wait();
            Ok(Reply::text("done"))
        },
    );
    let site = serve(host, soon(), |_| {}, router);
    let id = site.create_task(run());
    gate.wait();
    assert_eq!(
        rpc::text_of(&site.await_task(&tasks::get(&id), "completed")),
        "done"
    );
}

/// A handler that implements the whole protocol, and fails every request with this code.
struct Failing(i64);

impl Handler for Failing {
    fn call(self: Arc<Self>, _: Call) -> BoxFuture<Result<Reply, RpcError>> {
        Box::pin(async move { Err(RpcError::new(self.0, "no")) })
    }

    fn answers_everything(&self) -> bool {
        true
    }
}

#[test]
fn a_handler_s_own_failure_is_not_taken_for_an_unknown_task() {
    for (code, expected) in [(-32603, -32603), (-32601, -32602)] {
        let site = serve(Host::tokio(), soon(), |_| {}, Failing(code));
        let reply = site.fetch(tasks::get("its-own"));
        assert_eq!(reply.last()["error"]["code"], expected);
    }
}

#[test]
fn a_handler_without_subscriptions_does_not_fail_one_to_unknown_tasks() {
    let site = serve(Host::tokio(), soon(), |_| {}, Failing(-32601));
    let mut listen = site.start(tasks::listen(&["unknown"]));
    let agreed = &listen.until(|seen| !seen.messages().is_empty()).messages()[0];
    assert_eq!(agreed["params"]["notifications"], json!({ "taskIds": [] }));
}
