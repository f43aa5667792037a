//! Calls through a proxy that breaks connections.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mcp_session_driver::client::prelude::*;
use mcp_session_driver::client::{Call, Client};
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{self as server, Server, Tool};
use tokio::sync::watch;

use crate::proxy::Proxy;
use crate::{DIALECTS, Served, on_each_runtime, sleep, speaking, steps};

on_each_runtime!(
    a_thousand_calls_on_streamable_http_lose_and_repeat_nothing,
    a_thousand_calls_on_http_sse_lose_and_repeat_nothing,
    a_call_cut_anywhere_is_exact_or_unknown_and_runs_at_most_once,
    connections_have_tcp_keep_alive,
    a_call_cut_with_no_event_id_ends_as_unknown_without_waiting_for_its_time_out,
);

const STEPS: u32 = 20;

/// A tool that counts its runs, and stops after its first step until the test opens the gate for its key.
struct Course {
    proxy: Proxy,
    gate: watch::Sender<u64>,
    runs: Arc<Mutex<BTreeMap<u64, u32>>>,
    _served: Served,
}

impl Course {
    fn new() -> Self {
        let (gate, open_below) = watch::channel(0);
        let runs = Arc::<Mutex<BTreeMap<u64, u32>>>::default();
        let counted = runs.clone();
        let tool = Tool::new("run", "Counts", json!({"type": "object"}));
        let router =
            server::Router::new().tool(tool, move |call: server::Call, arguments: Value| {
                let (key, mut open_below) =
                    (arguments["key"].as_u64().unwrap(), open_below.clone());
                *counted.lock().unwrap().entry(key).or_default() += 1;
                async move {
                    for step in 1..=STEPS {
                        call.progress(server::Progress::new(step).message(&key.to_string()))
                            .await?;
                        drop(open_below.wait_for(|limit| key < *limit).await.map(drop));
                        call.sleep(Duration::from_millis(key % 3)).await?;
                    }
                    Ok(server::Reply::text(key.to_string()))
                }
            });
        let served = Served::new(Server::new(everything::config(), router));
        Self {
            proxy: Proxy::to(served.address),
            gate,
            runs,
            _served: served,
        }
    }

    async fn connect<R: Runtime + Default>(&self, dialect: Dialect) -> Client<R> {
        let options = speaking(dialect).configure(|config| {
            (config.read_timeout, config.call_timeout) =
                (Duration::from_secs(2), Duration::from_secs(3600));
        });
        Client::connect_with(&self.proxy.url, options)
            .await
            .unwrap()
    }
}

fn start<R: Runtime>(client: &Client<R>, key: u64) -> (u64, Call<R>) {
    (
        key,
        client.start(Request::tool("run", json!({"key": key})).with_progress()),
    )
}

/// Whatever arrives must be this call's steps in order, and a result must follow all of them.
async fn check<R: Runtime>(key: u64, mut call: Call<R>, mut seen: Vec<f64>) -> Result<(), Error> {
    while let Some(step) = call.progress().await {
        assert_eq!(step.message().unwrap(), key.to_string());
        seen.push(step.progress());
    }
    assert!(steps(STEPS).starts_with(&seen), "call {key}: {seen:?}");
    assert_eq!(
        (call.finish().await?.text(), seen),
        (key.to_string(), steps(STEPS))
    );
    Ok(())
}

async fn a_thousand_calls<R: Runtime + Default>(dialect: Dialect, bytes_per_cut: u64) {
    let course = Course::new();
    let client = course.connect::<R>(dialect).await;
    for wave in 0..4 {
        let mut calls: Vec<_> = (wave * 250..(wave + 1) * 250)
            .map(|key| start(&client, key))
            .collect();
        // Once each has an event ID, nothing may be lost.
        for (_, call) in &mut calls {
            assert_eq!(call.progress().await.unwrap().progress(), 1.0);
        }
        course.proxy.weather().bytes_per_cut = Some(bytes_per_cut);
        course.proxy.weather().is_down = wave == 2;
        if wave == 2 {
            course.proxy.reset_all();
        }
        course.gate.send_replace((wave + 1) * 250);
        if wave == 2 {
            sleep::<R>(2000).await;
            course.proxy.weather().is_down = false;
        }
        for (key, call) in calls {
            check(key, call, vec![1.0]).await.unwrap();
        }
        course.proxy.weather().bytes_per_cut = None;
    }
    assert_eq!(
        *course.runs.lock().unwrap(),
        (0..1000).map(|key| (key, 1)).collect()
    );
    let cuts = course.proxy.weather().cuts;
    println!("closes, resets and half-open connections: {cuts:?}");
    assert!(cuts.iter().all(|count| *count > 0));
}

async fn a_thousand_calls_on_streamable_http_lose_and_repeat_nothing<R: Runtime + Default>() {
    a_thousand_calls::<R>(Dialect::Streamable, 8000).await;
}

async fn a_thousand_calls_on_http_sse_lose_and_repeat_nothing<R: Runtime + Default>() {
    a_thousand_calls::<R>(Dialect::HttpSse, 120_000).await;
}

async fn a_call_cut_anywhere_is_exact_or_unknown_and_runs_at_most_once<R: Runtime + Default>() {
    for dialect in DIALECTS {
        let course = Course::new();
        let client = course.connect::<R>(dialect).await;
        course.proxy.weather().is_loud = true;
        course.gate.send_replace(u64::MAX);
        course.proxy.weather().bytes_per_cut = Some(if dialect == Dialect::HttpSse {
            30_000
        } else {
            5000
        });
        let mut exact = 0;
        for (key, call) in (0..100).map(|key| start(&client, key)).collect::<Vec<_>>() {
            match check(key, call, Vec::new()).await {
                Ok(()) => exact += 1,
                Err(error) => assert!(matches!(error, Error::OutcomeUnknown(_)), "{error}"),
            }
        }
        assert!(exact > 0 && course.runs.lock().unwrap().values().all(|runs| *runs == 1));
    }
}

async fn a_call_cut_with_no_event_id_ends_as_unknown_without_waiting_for_its_time_out<
    R: Runtime + Default,
>() {
    for dialect in [Dialect::Streamable, Dialect::Stateless] {
        let course = Course::new();
        let client = course.connect::<R>(dialect).await;
        course.proxy.weather().is_loud = true;
        course.proxy.weather().bytes_per_cut = Some(20);
        for (_, call) in (0..9).map(|key| start(&client, key)).collect::<Vec<_>>() {
            let error = call.finish().await.unwrap_err();
            assert!(
                matches!(error, Error::OutcomeUnknown(_)) && error.may_have_run(),
                "{error}"
            );
        }
        assert!(course.runs.lock().unwrap().values().all(|runs| *runs == 1));
    }
}

/// Only Linux shows a socket's timers to others. It is kind 2 once all that was sent is acknowledged.
async fn connections_have_tcp_keep_alive<R: Runtime + Default>() {
    let served = Served::everything();
    let _client = Client::<R>::connect(&served.url).await.unwrap();
    let server = format!(":{:04X}", served.address.port());
    let is_probed = |socket: &str| {
        let columns: Vec<_> = socket.split_whitespace().collect();
        columns[2].ends_with(&server) && columns[3] == "01" && columns[5].starts_with("02:")
    };
    crate::until::<R>(|| {
        std::fs::read_to_string("/proc/net/tcp")
            .ok()
            .is_none_or(|all| all.lines().any(is_probed))
    })
    .await;
}
