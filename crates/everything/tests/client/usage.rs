//! What applications do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{self as server, Caller, Change, Response, Server, Tool};

use crate::{DIALECTS, Served, on_each_runtime, sleep, speaking, steps, until};

on_each_runtime!(
    concurrent_and_large_calls_work_in_every_dialect,
    one_callback_answers_server_requests_and_input_rounds,
    a_callback_that_panics_fails_only_its_call,
    a_dropped_or_timed_out_call_stops_at_the_server,
    subscriptions_and_logs_arrive_as_events,
    unread_events_give_way_to_a_count_of_those_missed,
    unread_progress_holds_the_server_back_and_none_is_lost,
    a_suspended_client_is_restored_with_nothing_missed_or_repeated,
    a_forgotten_session_is_renewed,
    closing_or_dropping_the_client_deletes_its_session,
    the_token_provider_is_asked_again_with_the_challenge,
    marked_arguments_are_mirrored_with_no_listing_first,
);

async fn connect<R: Runtime + Default>(served: &Served, options: Options) -> Client<R> {
    Client::connect_with(&served.url, options).await.unwrap()
}

async fn concurrent_and_large_calls_work_in_every_dialect<R: Runtime + Default>() {
    let served = Served::everything();
    for dialect in DIALECTS {
        let client = connect::<R>(&served, speaking(dialect)).await;
        assert_eq!(client.server().dialect(), dialect);
        let calls: Vec<_> = (0..300)
            .map(|n| client.start(Request::tool("echo", json!({"text": n.to_string()}))))
            .collect();
        for (n, call) in calls.into_iter().enumerate() {
            assert_eq!(call.finish().await.unwrap().text(), n.to_string());
        }
        let text = format!("é\"\n{}", "x".repeat(1020)).repeat(1024);
        assert!(
            client
                .call_tool("echo", json!({"text": text}))
                .await
                .unwrap()
                .text()
                == text
        );
        let mut seen = Vec::new();
        let reply = client
            .call_tool_with_progress("count", json!({"n": 500}), |it| seen.push(it.progress()))
            .await;
        assert_eq!(
            (reply.unwrap().text(), seen),
            ("counted 500".into(), steps(500))
        );
        let unknown = client.request("no/such", ()).await.unwrap_err();
        assert!(
            matches!(
                unknown,
                Error::Rpc(RpcError {
                    code: RpcError::METHOD_NOT_FOUND,
                    ..
                })
            ),
            "{unknown}"
        );
    }
}

async fn one_callback_answers_server_requests_and_input_rounds<R: Runtime + Default>() {
    let served = Served::everything();
    for dialect in DIALECTS {
        let options = speaking(dialect).on_request(json!({"elicitation": {}}), async |request| {
            Ok(json!({"action": "accept", "content": {"name": request.method()}}))
        });
        let reply = connect::<R>(&served, options)
            .await
            .call_tool("test_input_required_result_elicitation", ())
            .await;
        assert_eq!(reply.unwrap().text(), "Hello, elicitation/create!");
    }
}

async fn a_callback_that_panics_fails_only_its_call<R: Runtime + Default>() {
    let served = Served::everything();
    let options = speaking(Dialect::Stateless)
        .on_request::<_, Value>(json!({"elicitation": {}}), async |_| panic!("on purpose"));
    let client = connect::<R>(&served, options).await;
    assert!(matches!(
        client
            .call_tool("test_input_required_result_elicitation", ())
            .await,
        Err(Error::Input(_))
    ));
    client.call_tool("test_simple_text", ()).await.unwrap();
}

async fn a_dropped_or_timed_out_call_stops_at_the_server<R: Runtime + Default>() {
    let served = Served::everything();
    for dialect in DIALECTS {
        let client = connect::<R>(&served, speaking(dialect)).await;
        let endless = || Request::tool("count", json!({"n": 1_000_000, "interval_ms": 10}));
        let mut call = client.start(endless().with_progress());
        call.progress().await.unwrap();
        assert_eq!(served.server.stats().calls, 1);
        drop(call);
        until::<R>(|| served.server.stats().calls == 0).await;
        let outcome = client
            .start(endless().with_timeout(Duration::from_secs(1)))
            .finish()
            .await;
        assert_eq!(outcome.unwrap_err(), Error::TimedOut);
        until::<R>(|| served.server.stats().calls == 0).await;
    }
}

async fn next_notification<R: Runtime>(client: &Client<R>) -> Notification {
    match client.next_event().await {
        Some(Event::Notification(notification)) => notification,
        other => panic!("{other:?}"),
    }
}

async fn subscriptions_and_logs_arrive_as_events<R: Runtime + Default>() {
    let served = Served::everything();
    for dialect in DIALECTS {
        let client = connect::<R>(
            &served,
            speaking(dialect).configure(|it| it.log_level = Some(LogLevel::Info)),
        )
        .await;
        client
            .subscribe(Subscription {
                uris: vec!["test://watched-resource".into()],
                ..Default::default()
            })
            .await
            .unwrap();
        served
            .server
            .announce(&Change::Resource("test://watched-resource".into()));
        assert_eq!(
            next_notification(&client).await.method(),
            "notifications/resources/updated"
        );
        client
            .call_tool("test_tool_with_logging", ())
            .await
            .unwrap();
        assert_eq!(
            next_notification(&client).await.method(),
            "notifications/message"
        );
    }
}

async fn unread_events_give_way_to_a_count_of_those_missed<R: Runtime + Default>() {
    let chatty = Tool::new("chatty", "Logs 1 to 1000", json!({"type": "object"}));
    let router = server::Router::new().tool(chatty, async |call: server::Call, _: Value| {
        for line in 1..=1000 {
            call.log(LogLevel::Error, line).await?;
        }
        Ok(server::Reply::text(""))
    });
    let served = Served::new(Server::new(everything::config(), router));
    let client = connect::<R>(&served, Options::new().event_backlog(4000)).await;
    client.call_tool("chatty", ()).await.unwrap();
    let Some(Event::Missed {
        count: Some(missed @ 900..1000),
        ..
    }) = client.next_event().await
    else {
        panic!()
    };
    for line in missed + 1..=1000 {
        assert_eq!(
            next_notification(&client)
                .await
                .params()
                .get("data")
                .unwrap()
                .text(),
            line.to_string()
        );
    }
}

async fn unread_progress_holds_the_server_back_and_none_is_lost<R: Runtime + Default>() {
    let sent = Arc::new(AtomicU32::new(0));
    let flood = Tool::new(
        "flood",
        "Sends 64 MB of progress",
        json!({"type": "object"}),
    );
    let counter = sent.clone();
    let router = server::Router::new().tool(flood, move |call: server::Call, _: Value| {
        let (sent, message) = (counter.clone(), "x".repeat(64_000));
        async move {
            for step in 1..=1000 {
                call.progress(server::Progress::new(step).message(&message))
                    .await?;
                sent.store(step, SeqCst);
            }
            Ok(server::Reply::text(""))
        }
    });
    let served = Served::new(Server::new(everything::config(), router));
    let mut call = connect::<R>(&served, Options::new())
        .await
        .start(Request::tool("flood", ()).with_progress());
    let mut before = 0;
    while before == 0 || before != sent.load(SeqCst) {
        before = sent.load(SeqCst);
        sleep::<R>(300).await;
    }
    assert!(before < 1000, "the client took it all in");
    for step in steps(1000) {
        assert_eq!(call.progress().await.unwrap().progress(), step);
    }
    call.finish().await.unwrap();
}

async fn a_suspended_client_is_restored_with_nothing_missed_or_repeated<R: Runtime + Default>() {
    let served = Served::everything();
    for dialect in [Dialect::Streamable, Dialect::HttpSse] {
        let mut client = connect::<R>(&served, speaking(dialect)).await;
        let mut call = client
            .start(Request::tool("count", json!({"n": 200, "interval_ms": 1})).with_progress());
        let id = call.id();
        for step in 1..=200 {
            assert_eq!(call.progress().await.unwrap().progress(), f64::from(step));
            if step % 40 == 0 {
                let saved = client.suspend().unwrap();
                assert_eq!(call.finish().await.unwrap_err(), Error::Closed);
                let mut calls;
                (client, calls) = Client::restore(&saved, Options::new()).unwrap();
                call = calls.pop().unwrap();
            }
        }
        assert_eq!(
            (call.id(), call.finish().await.unwrap().text()),
            (id, "counted 200".into())
        );
        client.call_tool("test_simple_text", ()).await.unwrap();
    }
}

async fn a_forgotten_session_is_renewed<R: Runtime + Default>() {
    let forget = Tool::new("forget", "Ends the session", json!({"type": "object"}));
    let router = everything::router().tool(forget, async |call: server::Call, _: Value| {
        call.session().unwrap().close();
        Ok(server::Reply::text(""))
    });
    let served = Served::new(Server::new(everything::config(), router));
    for dialect in [Dialect::Streamable, Dialect::HttpSse] {
        let client = connect::<R>(&served, speaking(dialect)).await;
        let before = client
            .call_tool("request_info", ())
            .await
            .unwrap()
            .text()
            .parse::<Value>()
            .unwrap();
        client.call_tool("forget", ()).await.unwrap_err();
        let stopped = client.call_tool("request_info", ()).await.unwrap_err();
        assert_eq!(stopped, Error::SessionLost);
        let after = client
            .call_tool("request_info", ())
            .await
            .unwrap()
            .text()
            .parse::<Value>()
            .unwrap();
        assert_ne!(before["session_id"], after["session_id"]);
        assert!(matches!(
            client.next_event().await,
            Some(Event::SessionRenewed)
        ));
    }
}

async fn closing_or_dropping_the_client_deletes_its_session<R: Runtime + Default>() {
    let served = Served::everything();
    let (closed, dropped) = (
        connect::<R>(&served, Options::new()).await,
        connect::<R>(&served, Options::new()).await,
    );
    assert_eq!(served.server.stats().sessions, 2);
    closed.close().await;
    assert_eq!(closed.request("ping", ()).await.unwrap_err(), Error::Closed);
    assert!(closed.next_event().await.is_none());
    drop(dropped);
    until::<R>(|| served.server.stats().sessions == 0).await;
}

async fn the_token_provider_is_asked_again_with_the_challenge<R: Runtime + Default>() {
    let builder =
        Server::builder(everything::config(), everything::router()).authenticate(async |head| {
            let refusal = || Response::new(401).header("www-authenticate", "Bearer realm=fresh");
            head.bearer_token()
                .filter(|token| *token == "fresh")
                .map(Caller::new)
                .ok_or_else(refusal)
        });
    let served = Served::new(builder.build());
    let refused = Client::<R>::connect(&served.url).await.unwrap_err();
    assert_eq!(
        refused.to_string(),
        "initialize: HTTP 401 (WWW-Authenticate: Bearer realm=fresh)"
    );
    let options = Options::new()
        .header("X-Tenant", "blue")
        .token_provider(async |challenge| {
            Some(challenge.map_or("stale".into(), |challenge| {
                challenge.replace("Bearer realm=", "")
            }))
        });
    let info: Value = connect::<R>(&served, options)
        .await
        .call_tool("request_info", ())
        .await
        .unwrap()
        .text()
        .parse()
        .unwrap();
    assert_eq!(
        (&info["principal"], &info["headers"]["x-tenant"]),
        (&json!("fresh"), &json!("blue"))
    );
}

async fn marked_arguments_are_mirrored_with_no_listing_first<R: Runtime + Default>() {
    let served = Served::everything();
    let client = connect::<R>(&served, speaking(Dialect::Stateless)).await;
    let reply = client
        .call_tool("test_custom_headers", json!({"region": " é "}))
        .await;
    assert_eq!(reply.unwrap().text(), r#"{"region":" é "}"#);
}

#[test]
fn the_blocking_client_serves_many_threads_and_its_callbacks_may_call_it() {
    use mcp_session_std::client::{Client, blocking};

    let served = Served::everything();
    let inner = Client::connect(&served.url).unwrap();
    let ask = blocking(move |_| {
        let name = inner
            .call_tool("echo", json!({"text": "Ada"}))
            .map_err(RpcError::internal)?
            .text();
        Ok(json!({"action": "accept", "content": {"name": name}}))
    });
    let client = Client::connect_with(
        &served.url,
        Options::new().on_request(json!({"elicitation": {}}), ask),
    )
    .unwrap();
    let greet = || {
        client
            .call_tool("test_input_required_result_elicitation", ())
            .unwrap()
            .text()
    };
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..25).for_each(|_| assert_eq!(greet(), "Hello, Ada!")));
        }
    });
    client.close();
}
