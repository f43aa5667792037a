//! What handlers can do, what they are told, and what happens when they fail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mcp_session_driver::{
    Call, CancelReason, EndReason, Progress, Reply, Router, SendError, SessionEvent, Tool,
};
use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, eventually};

use crate::host::{Host, builder};
use crate::on_hosts;
use crate::wire::count;

on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum]:
    a_handler_is_told_why_its_call_was_cancelled,
    a_panic_fails_only_its_own_call,
    a_handler_asks_the_client_directly_or_by_a_round,
    one_announcement_reaches_sessions_and_subscribers,
    the_application_hears_a_session_open_and_expire,
    shutdown_lets_a_call_finish_and_be_answered,
    shutdown_fails_a_call_that_outlasts_the_deadline,
    the_session_cap_and_replay_budget_hold_across_shards,
    the_router_explains_bad_calls,
    an_async_closure_shares_its_state_between_calls_and_returns_data,
);

pub(crate) fn tool(name: &str) -> Tool {
    Tool::new(name, "", json!({ "type": "object" }))
}

fn an_async_closure_shares_its_state_between_calls_and_returns_data(host: Host) {
    let notes = Arc::new(std::sync::Mutex::new(Vec::new()));
    let router = Router::new().tool(tool("note"), async move |_, note: Value| {
        notes.lock().unwrap().push(note);
        Reply::structured(&json!({ "notes": *notes.lock().unwrap() }))
    });
    let (site, note) = (
        host.serve(builder(|_| {}, router).build()),
        json!({ "text": "a \"quote\"\n" }),
    );
    let call = rpc::call(1, "note", note.clone());
    for (request, notes) in [
        (Request::post(&call), json!([note])),
        (Request::stateless(&call), json!([note, note])),
    ] {
        let (response, data) = (site.fetch(request).last(), json!({ "notes": notes }));
        assert_eq!(response["result"]["structuredContent"], data);
        assert_eq!(text_of(&response).parse::<Value>().unwrap(), data);
    }
}

fn a_handler_is_told_why_its_call_was_cancelled(host: Host) {
    let (told, reasons) = mpsc::channel();
    let router = Router::new().tool(tool("wait"), move |call: Call, _: Value| {
        let told = told.clone();
        async move {
            told.send(call.cancelled().await).unwrap();
            Ok(Reply::empty())
        }
    });
    let (site, wait) = (
        host.serve(builder(|_| {}, router).build()),
        rpc::call(1, "wait", json!({})),
    );
    let session = site.open();
    let in_session = Request::post(&wait)
        .session(&session)
        .header("Accept", "application/json");
    for (request, canceller, reason) in [
        (Request::stateless(&wait), None, CancelReason::Disconnected),
        (
            in_session.clone(),
            Some(Request::post(&rpc::cancel(1))),
            CancelReason::Client,
        ),
        (
            in_session,
            Some(Request::new("DELETE")),
            CancelReason::SessionEnded,
        ),
    ] {
        let mut wire = site.start(request);
        eventually(|| site.server.stats().calls == 1);
        if let Some(canceller) = canceller {
            site.fetch(canceller.session(&session));
            assert_eq!(wire.whole().last()["error"]["code"], -32800);
        }
        drop(wire);
        eventually(|| site.server.stats().calls == 0);
        assert_eq!(reasons.recv().unwrap(), SendError::Cancelled(reason));
    }
}

fn a_panic_fails_only_its_own_call(host: Host) {
    let router = everything::router().tool(tool("panic"), async |call: Call, arguments: Value| {
        if arguments["late"] == true {
            call.sleep(Duration::from_millis(1)).await?;
        }
        panic!("on purpose")
    });
    let site = host.serve(builder(|_| {}, router).build());
    let (session, mut wire) = (site.open(), site.connect());
    for late in [false, true] {
        wire.send(
            &Request::post(&rpc::call(1, "panic", json!({ "late": late })))
                .session(&session)
                .bytes(),
        );
        assert_eq!(wire.whole().last()["error"]["code"], -32603);
        wire.send(
            &Request::post(&rpc::echo(2, "alive"))
                .session(&session)
                .bytes(),
        );
        assert_eq!(text_of(&wire.whole().last()), "alive");
    }
}

fn a_handler_asks_the_client_directly_or_by_a_round(host: Host) {
    let router = everything::router().tool(tool("ask"), async |call: Call, _: Value| {
        Ok(Reply::text(
            call.request("roots/list", ()).await?.to_string(),
        ))
    });
    let site = host.serve(builder(|_| {}, router).build());
    let session = site.open();
    for tool in ["ask", "test_input_required_result_list_roots"] {
        let mut wire = site.start(Request::post(&rpc::call(1, tool, json!({}))).session(&session));
        let request = wire.until(|seen| !seen.messages().is_empty()).last();
        site.post(
            &session,
            &rpc::result(&request["id"], json!({ "roots": [] })),
        );
        assert_eq!(
            (&request["method"], text_of(&wire.whole().last())),
            (&json!("roots/list"), r#"{"roots":[]}"#)
        );
    }
    let stateless = site
        .fetch(Request::stateless(&rpc::call(1, "ask", json!({}))))
        .last();
    assert!(
        stateless["error"]["message"]
            .as_str()
            .unwrap()
            .contains("no request can reach")
    );
}

fn one_announcement_reaches_sessions_and_subscribers(host: Host) {
    let site = host.start();
    let mut subscriber = site.start(Request::stateless(&rpc::request(
        1,
        "subscriptions/listen",
        json!({ "notifications": { "toolsListChanged": true } }),
    )));
    subscriber.until(|seen| !seen.messages().is_empty());
    let mut wires = vec![subscriber, site.open_http_sse().0];
    wires.extend((0..8).map(|_| site.start(Request::get().session(&site.open()))));
    site.server.announce(&mcp_session_driver::Change::Tools);
    for mut wire in wires {
        wire.until(|seen| {
            seen.messages()
                .last()
                .is_some_and(|last| last["method"] == "notifications/tools/list_changed")
        });
    }
}

fn the_application_hears_a_session_open_and_expire(host: Host) {
    let (tell, heard) = mpsc::channel();
    let server = builder(
        |config| config.limits.handshake_timeout = Duration::from_millis(20),
        everything::router(),
    );
    let site = host.serve(server.on_session(move |event| _ = tell.send(event)).build());
    let opened = site.fetch(Request::post(&rpc::initialize(rpc::LATEST)));
    let events = [(); 2].map(|()| heard.recv_timeout(Duration::from_secs(60)).unwrap());
    let [
        SessionEvent::Opened(info),
        SessionEvent::Ended(_, EndReason::HandshakeTimeout),
    ] = &events
    else {
        panic!("{events:?}")
    };
    assert_eq!(
        Some(&*info.id().to_string()),
        opened.header("mcp-session-id")
    );
}

fn shutdown_lets_a_call_finish_and_be_answered(host: Host) {
    let mut site = host.configured(|config| config.limits.drain_timeout = Duration::from_secs(600));
    let session = site.open();
    let (mut listener, mut idle) = (
        site.start(Request::get().session(&session)),
        site.start(Request::post(&rpc::ping(1))),
    );
    let mut call = site.start(
        Request::post(&rpc::call(
            1,
            "test_input_required_result_list_roots",
            json!({}),
        ))
        .session(&session),
    );
    let request = call.until(|seen| !seen.messages().is_empty()).last();
    listener.until(|_| true);
    idle.whole();
    site.server.shut_down();
    assert!(listener.whole().is_stream());
    site.post(&session, &rpc::ping(2))
        .assert_refused(503, "shutting down");
    assert_eq!(
        site.post(
            &session,
            &rpc::result(&request["id"], json!({ "roots": [] }))
        )
        .status,
        202
    );
    assert_eq!(text_of(&call.whole().last()), r#"{"roots":[]}"#);
    site.join();
    assert_eq!(idle.to_close(), None);
}

fn shutdown_fails_a_call_that_outlasts_the_deadline(host: Host) {
    let mut site =
        host.configured(|config| config.limits.drain_timeout = Duration::from_millis(50));
    let mut wire = site.start(Request::stateless(&count(
        u32::MAX.into(),
        json!({ "interval_ms": 5 }),
    )));
    wire.until(|seen| !seen.numbers().is_empty());
    site.server.shut_down();
    assert_eq!(
        wire.whole().last()["error"]["message"],
        "the server shut down during the call"
    );
    site.join();
}

fn the_session_cap_and_replay_budget_hold_across_shards(host: Host) {
    let site = host
        .configured(|config| (config.limits.sessions, config.limits.replay_bytes) = (5, 200_000));
    let sessions: Vec<_> = (0..12).map(|_| site.open()).collect();
    let statuses: Vec<_> = sessions
        .iter()
        .map(|session| {
            site.post(session, &count(60, json!({ "pad": 1000 })))
                .status
        })
        .collect();
    assert_eq!(statuses, [[404; 7].as_slice(), &[200; 5]].concat());
    eventually(|| (150_000..205_000).contains(&site.server.stats().replay_bytes));
}

fn the_router_explains_bad_calls(host: Host) {
    let site = host.start();
    let call = |tool, arguments| {
        site.fetch(Request::post(&rpc::call(1, tool, arguments)))
            .last()
    };
    assert_eq!(
        call("no\nsuch", json!({}))["error"],
        json!({ "code": -32602, "message": "unknown tool 'no\\nsuch'" })
    );
    assert_eq!(call("echo", json!(["positional"]))["error"]["code"], -32602);
    let wrong = call("echo", json!({ "txt": "x" }));
    assert!(
        wrong["result"]["isError"] == true
            && text_of(&wrong).contains(r#""text" is a required property"#)
    );
    assert!(text_of(&call("request_info", json!(null))).contains("headers"));
}

/// It waits, without yielding, for the client to have seen what it reported.
fn busy_until(seen: &AtomicBool) -> Reply {
    eventually(|| seen.load(Ordering::Relaxed));
    Reply::text("seen")
}

#[test]
fn a_blocking_handler_does_not_hold_back_its_progress_or_miss_a_close() {
    let (seen, (told, reasons)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let flag = seen.clone();
    let router = mcp_session_std::Router::new()
        .tool(tool("busy"), move |call, _: Value| {
            Ok(call
                .progress(Progress::new(1))
                .map(|()| busy_until(&flag))?)
        })
        .tool(tool("watch"), move |call, _: Value| {
            eventually(|| call.is_cancelled());
            told.send(call.cancelled()).unwrap();
            Ok(Reply::empty())
        });
    let site = Host::std().serve(mcp_session_std::Server::new(everything::config(), router));
    let mut wire = site.start(Request::stateless(&rpc::call(1, "busy", json!({}))));
    wire.until(|seen| seen.numbers() == [1]);
    seen.store(true, Ordering::Relaxed);
    assert_eq!(text_of(&wire.whole().last()), "seen");
    wire.send(&Request::stateless(&rpc::call(2, "watch", json!({}))).bytes());
    drop(wire);
    assert_eq!(
        reasons.recv_timeout(Duration::from_secs(60)),
        Ok(SendError::Cancelled(CancelReason::Disconnected))
    );
}
