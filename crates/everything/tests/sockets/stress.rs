//! Many threads on the driver's locks and wakers. Every send waits, and no timer is short enough to make
//! up for a lost wake-up, so one shows as a read that never returns.

use std::time::Duration;

use mcp_session_driver::{Call, Change, Config, LogLevel, Progress, Reply, Router};
use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, Site, eventually};

use crate::handlers::tool;
use crate::host::{Host, builder};
use crate::on_hosts;

on_hosts!([tokio, smol, std]: no_wake_up_is_lost_and_nothing_crosses_between_threads);

const SESSIONS: u64 = 3;
const THREADS_PER_SESSION: u64 = 3;
const ROUNDS: u64 = 12;
const STEPS: u64 = 10;

/// Reports progress, logs its ID in the session, asks the client, and then waits to be cancelled or ends.
fn router() -> Router {
    Router::new().tool(tool("work"), async |call: Call, arguments: Value| {
        for step in 1..=STEPS {
            call.progress(Progress::new(step as f64)).await?;
            call.server()
                .announce(&Change::Resource("nobody:subscribes".into()));
        }
        call.session()
            .unwrap()
            .log(LogLevel::Error, call.request_id())
            .await?;
        let answer = call.request("roots/list", ()).await?;
        if arguments["wait"] == true {
            call.cancelled().await;
        }
        Ok(Reply::text(answer.to_string()))
    })
}

fn one_call(site: Site, session: &str, id: u64) {
    let (waits, is_cut) = (id.is_multiple_of(3), id.is_multiple_of(2));
    let mut wire = site
        .start(Request::post(&rpc::call(id, "work", json!({ "wait": waits }))).session(session));
    let mut numbers = Vec::new();
    if is_cut {
        let seen = wire.until(|seen| seen.cursor().is_some());
        numbers = seen.numbers();
        // If the request has come already, the resume must bring it again.
        let events = seen.events();
        let cursor = events
            .iter()
            .filter_map(|event| event.id.as_deref())
            .nth(numbers.len())
            .unwrap();
        wire = site.start(Request::get().session(session).after(cursor));
    }
    let request = wire
        .until(|seen| {
            seen.messages()
                .last()
                .is_some_and(|last| last["id"].is_u64())
        })
        .last();
    site.post(session, &rpc::result(&request["id"], json!({ "id": id })));
    if waits {
        site.post(session, &rpc::cancel(id));
    }
    let seen = wire.whole();
    numbers.extend(seen.numbers());
    assert_eq!(numbers, Vec::from_iter(1..=STEPS));
    assert!(
        waits || text_of(&seen.last()) == format!(r#"{{"id":{id}}}"#),
        "{seen:?}"
    );
}

fn one_session(site: Site, first_id: u64) {
    let session = site.open();
    let mut listener = site.start(Request::get().session(&session));
    let ids = first_id..first_id + THREADS_PER_SESSION * ROUNDS;
    std::thread::scope(|scope| {
        for first in ids.clone().step_by(ROUNDS as usize) {
            let session = &session;
            scope.spawn(move || (first..first + ROUNDS).for_each(|id| one_call(site, session, id)));
        }
        let mut logged = listener
            .until(|seen| seen.numbers().len() >= ids.clone().count())
            .numbers();
        logged.sort_unstable();
        assert_eq!(logged, Vec::from_iter(ids.clone()));
    });
    assert_eq!(
        site.fetch(Request::new("DELETE").session(&session)).status,
        200
    );
    listener.whole();
}

fn no_wake_up_is_lost_and_nothing_crosses_between_threads(host: Host) {
    let tighten = |config: &mut Config| {
        (config.limits.stream_window, config.limits.keep_alive) = (1, Duration::from_secs(3600));
    };
    let running = host.serve(builder(tighten, router()).build());
    let site = *running;
    std::thread::scope(|scope| {
        for session in 0..SESSIONS {
            scope.spawn(move || one_session(site, session * 1000));
        }
    });
    eventually(|| {
        let stats = running.server.stats();
        (stats.calls, stats.sessions, stats.streams) == (0, 0, 0)
    });
}
