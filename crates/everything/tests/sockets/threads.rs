//! Handlers that block their threads, on std.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use mcp_session_std::{Caller, Reply, Router};
use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, eventually};

use crate::handlers::tool;
use crate::host::{Host, builder};

fn router() -> Router {
    Router::new().tool(tool("quick"), |_, _: Value| Ok(Reply::text("done")))
}

fn call(tool: &str) -> Value {
    rpc::call(1, tool, json!({}))
}

#[test]
fn handlers_that_block_hold_up_no_other_call() {
    const BLOCKED: usize = 50;
    let release = Arc::new(Barrier::new(BLOCKED + 1));
    let released = release.clone();
    let router = router().tool(tool("block"), move |_, _: Value| {
        released.wait();
        Ok(Reply::text("released"))
    });
    let site = Host::std().serve(builder(|_| {}, router).build());
    let start = |_| site.start(Request::stateless(&call("block")));
    let blocked: Vec<_> = (0..BLOCKED).map(start).collect();
    eventually(|| site.server.stats().calls == BLOCKED);

    let quick = site.post(&site.open(), &call("quick"));
    assert_eq!(text_of(&quick.last()), "done");
    release.wait();
    for mut wire in blocked {
        assert_eq!(text_of(&wire.whole().last()), "released");
    }
}

#[test]
fn a_light_user_is_served_when_another_has_used_up_the_threads() {
    const BATCH: usize = 4;
    const THREADS: usize = 40 * BATCH;
    let router = router().tool(tool("slow"), |call, _: Value| {
        call.sleep(Duration::from_secs(600))?;
        Ok(Reply::empty())
    });
    let server = builder(|config| config.limits.threads = THREADS, router)
        .authenticate(async |head| Ok(Caller::new(head.bearer_token().unwrap())));
    let site = Host::std().serve(server.build());
    let by = |user: &str, message: &Value| {
        Request::post(message).header("Authorization", &format!("Bearer {user}"))
    };
    let batch = (0..).take(BATCH).map(|id| rpc::call(id, "slow", json!({})));
    let batch = Value::from_iter(batch);
    let start = |_| site.start(by("heavy", &batch));
    let _waiting: Vec<_> = (0..THREADS / BATCH).map(start).collect();
    eventually(|| site.server.stats().calls == THREADS);

    assert_eq!(site.fetch(by("heavy", &call("quick"))).status, 503);
    let opened = site.fetch(by("light", &rpc::initialize(rpc::LATEST)));
    let session = opened.header("mcp-session-id").unwrap();
    let served = site.fetch(by("light", &call("quick")).session(session));
    assert_eq!(text_of(&served.last()), "done");
}
