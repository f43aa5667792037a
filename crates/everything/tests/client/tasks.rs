//! Calls of 2026-07-28 that become tasks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mcp_session_driver::client::prelude::*;
use mcp_session_driver::client::{Call, Client};
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{self as server, Server, TaskPolicy, TaskSettings, Tool};
use tokio::sync::watch;

use crate::proxy::Proxy;
use crate::{Served, on_each_runtime, sleep, steps, until};

on_each_runtime!(
    a_thousand_calls_that_are_cut_after_their_task_all_return_and_run_once,
    a_task_has_the_same_input_errors_and_cancellation_as_a_call,
    a_saved_client_picks_its_tasks_up_again,
    an_application_can_follow_tasks_itself_or_have_none,
);

const STEPS: u32 = 4;

fn pinned() -> Options {
    Options::new().revision(Revision::Exactly(Version::V2026_07_28))
}

fn with_tasks(router: server::Router) -> Served {
    let builder = Server::builder(everything::config(), router);
    Served::new(builder.tasks(TaskSettings::default()).build())
}

/// A tool that counts its runs, and stops after its first step until the test opens the gate for its key.
struct Course {
    served: Served,
    gate: watch::Sender<u64>,
    runs: Arc<Mutex<BTreeMap<u64, u32>>>,
}

impl Course {
    fn new() -> Self {
        let (gate, open_below) = watch::channel(0);
        let runs = Arc::<Mutex<BTreeMap<u64, u32>>>::default();
        let counted = runs.clone();
        let tool = Tool::new("run", "Counts", json!({})).task_policy(TaskPolicy::Always);
        let run = async move |call: server::Call, arguments: Value| {
            let key = arguments["key"].as_u64().unwrap();
            *counted.lock().unwrap().entry(key).or_default() += 1;
            for step in 1..=STEPS {
                call.progress(server::Progress::new(step)).await?;
                drop(open_below.clone().wait_for(|limit| key < *limit).await);
                call.sleep(Duration::from_millis(key % 20)).await?;
            }
            Ok(server::Reply::text(key.to_string()))
        };
        let served = with_tasks(server::Router::new().tool(tool, run));
        Self { served, gate, runs }
    }
}

/// Starts calls, and waits for the first step of each. That comes through its task, so the client has the ID.
async fn start<R: Runtime>(client: &Client<R>, keys: std::ops::Range<u64>) -> Vec<Call<R>> {
    let start = |key| client.start(Request::tool("run", json!({ "key": key })).with_progress());
    let mut calls: Vec<_> = keys.map(start).collect();
    for call in &mut calls {
        assert_eq!(call.progress().await.unwrap().progress(), 1.0);
    }
    calls
}

async fn check<R: Runtime>(key: u64, mut call: Call<R>) {
    let mut seen = vec![1.0];
    while let Some(step) = call.progress().await {
        seen.push(step.progress());
    }
    assert_eq!(call.finish().await.unwrap().text(), key.to_string());
    assert_eq!(seen, steps(STEPS));
}

async fn a_thousand_calls_that_are_cut_after_their_task_all_return_and_run_once<
    R: Runtime + Default,
>() {
    let course = Course::new();
    let proxy = Proxy::to(course.served.address);
    for wave in 0..10 {
        let options = pinned().configure(|config| {
            config.read_timeout = Duration::from_secs(6);
            config.call_timeout = Duration::from_secs(3600);
        });
        let client = Client::<R>::connect_with(&proxy.url, options)
            .await
            .unwrap();
        let keys = wave * 100..(wave + 1) * 100;
        let calls = start(&client, keys.clone()).await;

        // Half-open connections and an outage take time, so only the last wave has them.
        let is_last = wave == 9;
        proxy.weather().bytes_per_cut = Some(5000);
        proxy.weather().is_loud = !is_last;
        proxy.weather().is_down = is_last;
        proxy.reset_all();
        course.gate.send_replace(keys.end);
        if is_last {
            sleep::<R>(1000).await;
        }
        proxy.weather().is_down = false;
        for (key, call) in keys.zip(calls) {
            check(key, call).await;
        }
        proxy.weather().bytes_per_cut = None;
    }
    assert_eq!(
        *course.runs.lock().unwrap(),
        (0..1000).map(|key| (key, 1)).collect()
    );
    assert_eq!(course.served.server.stats().tasks, 1000);
    let cuts = proxy.weather().cuts;
    println!("closes, resets and half-open connections: {cuts:?}");
    assert!(cuts[0] > 0 && cuts[1] > 0);
}

async fn a_task_has_the_same_input_errors_and_cancellation_as_a_call<R: Runtime + Default>() {
    let served = with_tasks(everything::router());
    let accept = async |_| Ok(json!({ "action": "accept" }));
    let options = pinned().on_request(json!({ "elicitation": {} }), accept);
    let client = Client::<R>::connect_with(&served.url, options)
        .await
        .unwrap();

    let answered = client.call_tool("multi_input", ()).await.unwrap();
    assert_eq!(
        answered.text(),
        r#"{"action":"accept"} and {"action":"accept"}"#
    );
    let error = client
        .call_tool("protocol_error_job", ())
        .await
        .unwrap_err();
    assert_eq!(
        error.rpc().unwrap().message,
        "the job broke, as it always does"
    );

    let interval_ms = 5;
    let arguments = json!({ "n": 1_000_000, "interval_ms": interval_ms });
    let endless = Request::tool("count", arguments).with_progress();
    let start = Instant::now();
    let mut call = client.start(endless);
    until::<R>(|| served.server.stats().tasks == 3).await;
    // The client can cancel the task only once it has the task's ID. So the test reads past every step that
    // may have been sent before the call became a task.
    let most_steps_before_task = start.elapsed().as_millis() / interval_ms;
    for _ in 0..most_steps_before_task + 100 {
        call.progress().await.unwrap();
    }
    drop(call);
    until::<R>(|| served.server.stats().calls == 0).await;

    let silent = Request::tool("slow_compute", json!({ "seconds": 3600 }));
    let timed_out = client
        .start(silent.with_timeout(Duration::from_secs(1)))
        .finish()
        .await;
    assert!(matches!(timed_out, Err(Error::TimedOut)));
}

async fn a_saved_client_picks_its_tasks_up_again<R: Runtime + Default>() {
    let course = Course::new();
    let client = Client::<R>::connect_with(&course.served.url, pinned())
        .await
        .unwrap();
    let calls = start(&client, 0..3).await;
    let saved = client.suspend().unwrap();
    drop((calls, client));
    course.gate.send_replace(u64::MAX);

    let (_client, calls) = Client::<R>::restore(&saved, pinned()).unwrap();
    assert_eq!(calls.len(), 3);
    for (key, call) in (0..).zip(calls) {
        check(key, call).await;
    }
    assert!(course.runs.lock().unwrap().values().all(|runs| *runs == 1));
}

async fn an_application_can_follow_tasks_itself_or_have_none<R: Runtime + Default>() {
    let served = with_tasks(everything::router());
    let own = json!({ "extensions": { "io.modelcontextprotocol/tasks": {} } });
    let options = pinned().configure(|config| config.capabilities = own);
    let client = Client::<R>::connect_with(&served.url, options)
        .await
        .unwrap();
    let created = client.call_tool("slow_compute", ()).await.unwrap();
    let id = created.json().get("taskId").unwrap();
    let task = client
        .request("tasks/get", BTreeMap::from([("taskId", id)]))
        .await
        .unwrap();
    assert_eq!(task.json().get("taskId"), Some(id));

    let options = pinned().configure(|config| config.follow_tasks = false);
    let client = Client::<R>::connect_with(&served.url, options)
        .await
        .unwrap();
    assert_eq!(
        client.call_tool("slow_compute", ()).await.unwrap().text(),
        "slept for 0 s"
    );
    assert_eq!(served.server.stats().tasks, 1);
}
