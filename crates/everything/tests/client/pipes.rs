//! The client on a child process, on other byte streams, and on a WebSocket.

use std::process::Command;

use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{Caller, RawValue, Server};

use crate::{on_each_runtime, steps};

on_each_runtime!(a_child_process_serves_both_eras);

const ERAS: [(Revision, Version); 2] = [
    (Revision::PreferSession, Version::V2026_07_28),
    (
        Revision::Exactly(Version::V2025_11_25),
        Version::V2025_11_25,
    ),
];

fn options(revision: Revision) -> Options {
    let options = Options::new().revision(revision);
    // A loaded machine must not make the client fall back.
    let options = options.configure(|config| config.probe_timeout = config.handshake_timeout);
    options.on_request(json!({"roots": {}}), async |_| Ok(json!({"roots": []})))
}

fn everything() -> Server {
    Server::new(everything::config(), everything::router())
}

async fn exercise<R: Runtime>(client: &Client<R>, version: Version) {
    assert_eq!(
        (client.server().dialect(), client.server().version()),
        (Dialect::Pipe, version)
    );
    // Both directions are full at once, and there are more calls than either side lets run.
    let text = |n: usize| n.to_string().repeat(if n < 4 { 300_000 } else { 1 });
    let calls: Vec<_> = (0..300)
        .map(|n| client.start(Request::tool("echo", json!({"text": text(n)}))))
        .collect();
    for (n, call) in calls.into_iter().enumerate() {
        assert!(call.finish().await.unwrap().text() == text(n));
    }
    let (spread_out, mut seen) = (
        RawValue::from_string("{\r\n\"n\":\n500}".into()).unwrap(),
        Vec::new(),
    );
    let reply = client
        .call_tool_with_progress("count", spread_out, |it| seen.push(it.progress()))
        .await;
    assert_eq!(
        (reply.unwrap().text(), seen),
        ("counted 500".into(), steps(500))
    );

    let roots = client
        .call_tool("test_input_required_result_list_roots", ())
        .await;
    assert_eq!(roots.unwrap().text(), r#"{"roots":[]}"#);
    let tools = Subscription {
        tools: true,
        ..Subscription::default()
    };
    assert_eq!(client.subscribe(tools.clone()).await.unwrap(), tools);
    client
        .call_tool("test_trigger_tool_change", ())
        .await
        .unwrap();
    let event = client.next_event().await;
    assert!(
        matches!(event, Some(Event::Notification(it)) if it.method() == "notifications/tools/list_changed")
    );
    assert!(matches!(client.save(), Err(Error::Invalid(_))));
}

async fn a_child_process_serves_both_eras<R: Runtime + Default>() {
    for (revision, version) in ERAS {
        let mut command = Command::new(env!("CARGO_BIN_EXE_everything-server"));
        command.arg("--stdio");
        let client = Client::<R>::spawn(command, options(revision))
            .await
            .unwrap();
        exercise(&client, version).await;
        client.close().await;
        assert_eq!(
            client.call_tool("echo", ()).await.unwrap_err(),
            Error::Closed
        );
    }
}

#[tokio::test]
async fn tokio_streams_carry_both_ends_even_if_they_buffer() {
    let (near, far) = tokio::io::duplex(4096);
    let server = everything();
    let serving = tokio::spawn(mcp_session_tokio::serve_pipe(
        tokio::io::BufStream::new(far),
        server.clone(),
        Caller::new("alice"),
    ));
    let near = tokio::io::BufStream::new(near);
    let client = mcp_session_tokio::client::connect_pipe(near, options(Revision::Newest))
        .await
        .unwrap();
    exercise(&client, Version::V2026_07_28).await;
    assert!(
        client
            .call_tool("request_info", ())
            .await
            .unwrap()
            .text()
            .contains(r#""principal":"alice""#)
    );

    let mut endless = client
        .start(Request::tool("count", json!({"n": 100_000, "interval_ms": 10})).with_progress());
    endless.progress().await;
    drop(endless);
    crate::until::<mcp_session_tokio::Tokio>(|| server.stats().calls == 1).await;
    client.close().await;
    serving.await.unwrap().unwrap();
    assert!(holds_nothing(&server));
}

#[test]
fn std_streams_carry_both_ends() {
    let ((requests, to_server), (responses, to_client)) =
        (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let serving = std::thread::spawn(|| {
        mcp_session_std::serve_pipe(requests, to_client, everything(), Caller::default())
    });
    let client =
        mcp_session_std::client::connect_pipe(responses, to_server, Options::new()).unwrap();
    assert_eq!(
        client
            .call_tool("echo", json!({"text": "hello"}))
            .unwrap()
            .text(),
        "hello"
    );
    client.close();
    serving.join().unwrap().unwrap();
}

#[cfg(unix)]
mod unix {
    use mcp_session_smol::smol;
    use mcp_session_std::client::Client;

    use super::*;

    /// Answers `initialize`, or else the probe.
    const OLD: &str =
        r#"echo '{"jsonrpc":"2.0","id":2,"result":{"protocolVersion":"2024-11-05"}}'"#;
    const NEW: &str = r#"read line; echo '{"jsonrpc":"2.0","id":1,"result":{"supportedVersions":["2026-07-28"]}}'"#;

    fn script(script: &str) -> Result<Client, Error> {
        let options = options(Revision::Newest).configure(|config| config.max_message_bytes = 1000);
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Client::spawn(command, options)
    }

    #[test]
    fn smol_streams_carry_both_ends() {
        let (near, far) = smol::net::unix::UnixStream::pair().unwrap();
        let serving = smol::spawn(mcp_session_smol::serve_pipe(
            far,
            everything(),
            Caller::default(),
        ));
        smol::block_on(async {
            let client = mcp_session_smol::client::connect_pipe(near, options(Revision::Newest))
                .await
                .unwrap();
            exercise(&client, Version::V2026_07_28).await;
            client.close().await;
            serving.await.unwrap();
        });
    }

    #[test]
    fn a_program_that_is_missing_or_exits_is_named_as_the_cause() {
        let missing =
            Client::spawn(Command::new("no-such-mcp-server"), Options::new()).unwrap_err();
        assert!(
            missing
                .to_string()
                .contains("cannot start no-such-mcp-server"),
            "{missing}"
        );
        let early = script("exit 3").unwrap_err();
        assert!(
            matches!(&early, Error::Unreachable(cause) if cause.contains("status: 3")),
            "{early}"
        );
        let late = script(&format!("{NEW}; read line; exit 4"))
            .unwrap()
            .call_tool("echo", ())
            .unwrap_err();
        assert!(
            matches!(&late, Error::OutcomeUnknown(cause) if cause.contains("status: 4")),
            "{late}"
        );
    }

    #[test]
    fn a_server_that_dies_of_the_probe_is_started_again_without_it() {
        let client = script(&format!(
            "read line; case $line in *discover*) exit 1;; esac; {OLD}; cat >/dev/null"
        ));
        assert_eq!(client.unwrap().server().version(), Version::V2024_11_05);
    }

    #[test]
    fn a_server_that_crashes_is_started_again_and_one_that_exits_cleanly_is_not() {
        let client = script(
            r#"while read -r line; do
                 id=${line#*'"id":'}
                 case $line in *crash*) exit 1;; *quit*) exit 0;; esac
                 echo '{"jsonrpc":"2.0","id":'${id%%,*}',"result":{"supportedVersions":["2026-07-28"]}}'
               done"#,
        );
        let client = client.unwrap();
        for _ in 0..3 {
            assert!(matches!(
                client.request("crash", ()),
                Err(Error::OutcomeUnknown(_))
            ));
            client.request("work", ()).unwrap();
            assert!(matches!(client.next_event(), Some(Event::SessionRenewed)));
        }
        assert!(matches!(
            client.request("quit", ()),
            Err(Error::OutcomeUnknown(_))
        ));
        assert!(client.next_event().is_none());
    }

    #[test]
    fn stray_output_is_skipped_and_an_oversize_response_fails_only_its_call() {
        let respond = |id, text: &str| {
            format!(r#"read line; echo '{{"result":{{"a":"{text}"}},"jsonrpc":"2.0","id":{id}}}'"#)
        };
        let steps = [
            "echo Starting up",
            NEW,
            &respond(2, &"x".repeat(2000)),
            &respond(3, "b"),
            "read line",
        ];
        let client = script(&steps.join("; ")).unwrap();
        assert!(
            client
                .request("first", ())
                .unwrap_err()
                .to_string()
                .contains("max_message_bytes")
        );
        assert_eq!(
            client.request("second", ()).unwrap().json().text(),
            r#"{"a":"b"}"#
        );
    }

    #[test]
    fn a_subscription_that_the_server_cancels_is_renewed() {
        let tell = |method, params: &str| {
            format!(
                r#"echo '{{"jsonrpc":"2.0","method":"notifications/{method}","params":{params}}}'"#
            )
        };
        let acknowledge = |id| {
            tell(
                "subscriptions/acknowledged",
                &format!(r#"{{"_meta":{{"io.modelcontextprotocol/subscriptionId":{id}}}}}"#),
            )
        };
        let cancel = tell("cancelled", r#"{"requestId":3}"#);
        let steps = [
            NEW,
            "read line",
            &acknowledge(3),
            &cancel,
            "read line",
            &acknowledge(4),
            "read line",
        ];
        let client = script(&steps.join("; ")).unwrap();
        client
            .subscribe(Subscription {
                tools: true,
                ..Subscription::default()
            })
            .unwrap();
        assert!(matches!(
            client.next_event(),
            Some(Event::Missed {
                call: None,
                count: None
            })
        ));
    }

    #[test]
    fn closing_ends_even_a_child_that_ignores_its_input_and_sigterm() {
        let report = r#"echo "{\"jsonrpc\":\"2.0\",\"method\":\"pid\",\"params\":{\"pid\":$$}}""#;
        let client = script(&format!("trap '' TERM; {NEW}; {report}; exec sleep 600")).unwrap();
        let Some(Event::Notification(report)) = client.next_event() else {
            panic!("no process ID")
        };
        let probe = format!(
            "kill -0 {} 2>/dev/null",
            report.params().get("pid").unwrap()
        );
        let is_alive = || {
            Command::new("sh")
                .args(["-c", &probe])
                .status()
                .unwrap()
                .success()
        };
        assert!(is_alive());
        client.close();
        assert!(!is_alive());
    }
}

#[cfg(feature = "websocket")]
mod websocket {
    use mcp_session_driver::Response;

    use super::*;
    use crate::{Served, until};

    on_each_runtime!(
        it_serves_both_eras,
        the_upgrade_carries_headers_and_a_refreshed_token
    );

    async fn it_serves_both_eras<R: Runtime + Default>() {
        let served = Served::everything();
        for (revision, version) in ERAS {
            let url = served.url.replace("http", "ws");
            let client = Client::<R>::connect_with(&url, options(revision))
                .await
                .unwrap();
            exercise(&client, version).await;
            client.close().await;
            until::<R>(|| holds_nothing(&served.server)).await;
        }
    }

    async fn the_upgrade_carries_headers_and_a_refreshed_token<R: Runtime + Default>() {
        let server = Server::builder(everything::config(), everything::router()).authenticate(
            async |head| {
                let caller = head
                    .bearer_token()
                    .filter(|token| *token == "fresh")
                    .map(Caller::new);
                caller.ok_or(Response::new(401).header("www-authenticate", "fresh"))
            },
        );
        let served = Served::new(server.build());
        let url = served.url.replace("http", "ws");
        assert_eq!(
            Client::<R>::connect(&url).await.unwrap_err().status(),
            Some(401)
        );

        let options = Options::new().header("X-Tenant", "blue");
        let options = options
            .token_provider(async |challenge: Option<String>| challenge.or(Some("stale".into())));
        let client = Client::<R>::connect_with(&url, options).await.unwrap();
        let info: Value = client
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

        served.server.shut_down();
        assert!(client.next_event().await.is_none());
    }
}

fn holds_nothing(server: &Server) -> bool {
    let mut stats = server.stats();
    stats.ended_calls.clear();
    stats == Default::default()
}
