//! rmcp's typed client, over our client, against our server in each dialect.
#![allow(deprecated, reason = "roots and logging are still in use")]

use std::sync::Arc;
use std::time::Duration;

use mcp_session_tokio::client::{Client, Error, Revision, connect_pipe};
use mcp_session_tokio::{
    Call, Caller, Change, Config, Input, LogLevel, Progress, Reply, Router, RpcError, Server, Tool,
    Value, bind, json,
};
use rmcp::model::*;
use rmcp::service::{NotificationContext, RequestContext, RunningService, SubscriptionEnd};
use rmcp::{ClientHandler, ErrorData, RoleClient, ServiceError};
use tokio::sync::mpsc;

struct Application(mpsc::UnboundedSender<Value>);

impl ClientHandler for Application {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(
            ClientCapabilities::builder().enable_roots().build(),
            Implementation::new("typed", "1"),
        )
    }

    async fn list_roots(
        &self,
        _: RequestContext<RoleClient>,
    ) -> Result<ListRootsResult, ErrorData> {
        Ok(ListRootsResult::new(vec![Root::new("file:///a")]))
    }

    async fn on_progress(
        &self,
        progress: ProgressNotificationParam,
        _: NotificationContext<RoleClient>,
    ) {
        let _ = self.0.send(json!(progress));
    }

    async fn on_logging_message(
        &self,
        log: LoggingMessageNotificationParam,
        _: NotificationContext<RoleClient>,
    ) {
        let _ = self.0.send(log.data);
    }
}

struct Pair {
    server: Server,
    client: RunningService<RoleClient, Arc<Application>>,
    /// What either side's handlers saw.
    told: mpsc::UnboundedReceiver<Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    HttpSse,
    Session,
    Stateless,
    Pipe(Revision),
    WebSocket(Revision),
}

async fn pair(way: Way) -> Pair {
    let (tell, told) = mpsc::unbounded_channel();
    let (application, tool) = (Application(tell.clone()), |name| {
        Tool::new(name, "", json!({ "type": "object" }))
    });
    let tools = Router::new()
        .tool(tool("roots"), async |call: Call, _: Value| {
            Ok(match call.input("roots") {
                Some(roots) => Reply::text(format!(
                    "{} {roots}",
                    call.client_info().unwrap().get("name").unwrap()
                )),
                None => Input::new().roots("roots").into(),
            })
        })
        .tool(tool("poll"), async |call: Call, _: Value| {
            call.log(LogLevel::Error, "before").await?;
            call.close_connection()?;
            call.sleep(Duration::from_millis(20)).await?;
            Ok(Reply::text("after"))
        })
        .tool(tool("wait"), move |call: Call, _: Value| {
            let tell = tell.clone();
            async move {
                call.progress(Progress::new(1)).await?;
                call.cancelled().await;
                let _ = tell.send("cancelled".into());
                Err(RpcError::internal("unheard"))
            }
        });
    let mut config = Config::new("ours", "2");
    (config.retry, config.limits.drain_timeout) = (Duration::from_millis(1), Duration::ZERO);
    let (server, listener) = (Server::new(config, tools), bind("127.0.0.1:0").unwrap());
    let scheme = match way {
        Way::WebSocket(_) => "ws",
        _ => "http",
    };
    let url = format!("{scheme}://{}/mcp", listener.local_addr().unwrap());
    tokio::spawn(mcp_session_tokio::serve(listener, server.clone()));
    let client = mcp_session_rmcp::connect_by(application, async |options| {
        let options = options.configure(|config| {
            config.force_http_sse = way == Way::HttpSse;
            config.revision = match way {
                Way::HttpSse | Way::Session => Revision::PreferSession,
                Way::Stateless => Revision::Newest,
                Way::Pipe(revision) | Way::WebSocket(revision) => revision,
            };
            (config.log_level, config.outage_timeout) =
                (Some(LogLevel::Info), Duration::from_millis(200));
        });
        if !matches!(way, Way::Pipe(_)) {
            return Client::connect_with(&url, options).await;
        }
        let (near, far) = tokio::io::duplex(4096);
        tokio::spawn(mcp_session_tokio::serve_pipe(
            far,
            server.clone(),
            Caller::default(),
        ));
        connect_pipe(near, options).await
    });
    let client = client.await.unwrap();
    Pair {
        server,
        client,
        told,
    }
}

async fn in_each(ways: &[Way], check: impl AsyncFn(Pair)) {
    for &way in ways {
        tokio::time::timeout(Duration::from_secs(120), async {
            check(pair(way).await).await
        })
        .await
        .expect("it hangs");
    }
}

const ALL: &[Way] = &[
    Way::HttpSse,
    Way::Session,
    Way::Stateless,
    Way::Pipe(Revision::PreferSession),
    Way::Pipe(Revision::Newest),
    Way::WebSocket(Revision::PreferSession),
    Way::WebSocket(Revision::Newest),
];

async fn text_of(pair: &Pair, tool: &'static str) -> Result<String, ServiceError> {
    let result = pair
        .client
        .call_tool(CallToolRequestParams::new(tool))
        .await?;
    Ok(result.content[0].as_text().unwrap().text.clone())
}

#[tokio::test]
async fn typed_calls_give_typed_results_and_errors() {
    in_each(ALL, async |pair| {
        assert_eq!(
            pair.client
                .peer_info()
                .unwrap()
                .server_info
                .as_ref()
                .unwrap()
                .name,
            "ours"
        );
        assert_eq!(pair.client.list_all_tools().await.unwrap().len(), 3);
        let code = |error| {
            if let ServiceError::McpError(error) = error {
                error.code
            } else {
                panic!("{error}")
            }
        };
        assert_eq!(
            code(text_of(&pair, "missing").await.unwrap_err()),
            ErrorCode::INVALID_PARAMS
        );
        assert_eq!(
            code(pair.client.list_prompts(None).await.unwrap_err()),
            ErrorCode::METHOD_NOT_FOUND
        );
        pair.client.cancel().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn the_handler_introduces_the_application_and_answers_the_server() {
    in_each(ALL, async |pair| {
        assert_eq!(
            text_of(&pair, "roots").await.unwrap(),
            r#""typed" {"roots":[{"uri":"file:///a"}]}"#
        );
    })
    .await;
}

#[tokio::test]
async fn a_call_logs_and_outlives_its_connection() {
    in_each(ALL, async |mut pair| {
        assert_eq!(text_of(&pair, "poll").await.unwrap(), "after");
        assert_eq!(pair.told.recv().await.unwrap(), "before");
    })
    .await;
}

#[tokio::test]
async fn progress_has_rmcps_token_and_a_cancellation_reaches_the_server() {
    in_each(ALL, async |mut pair| {
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(
            CallToolRequestParams::new("wait"),
        ));
        let handle = pair
            .client
            .send_cancellable_request(request, Default::default())
            .await
            .unwrap();
        assert_eq!(
            pair.told.recv().await.unwrap(),
            json!({ "progressToken": handle.progress_token, "progress": 1.0 })
        );
        handle.cancel(None).await.unwrap();
        assert_eq!(pair.told.recv().await.unwrap(), "cancelled");
    })
    .await;
}

#[tokio::test]
async fn a_subscription_gets_its_changes_and_its_end() {
    let ways = [
        Way::Stateless,
        Way::Pipe(Revision::Newest),
        Way::WebSocket(Revision::Newest),
    ];
    in_each(&ways, async |pair| {
        let filter = serde_json::from_value(json!({ "toolsListChanged": true })).unwrap();
        let mut subscription = pair.client.listen(filter).await.unwrap();
        pair.server.announce(&Change::Tools);
        assert!(matches!(
            subscription.next().await,
            Ok(Some(ServerNotification::ToolListChangedNotification(_)))
        ));
        pair.server.shut_down();
        assert!(subscription.next().await.unwrap().is_none());
        assert!(matches!(
            subscription.end(),
            Some(SubscriptionEnd::Graceful(_))
        ));
    })
    .await;
}

#[tokio::test]
async fn ending_the_service_ends_the_session() {
    in_each(&[Way::Session], async |pair| {
        assert_eq!(pair.server.stats().sessions, 1);
        pair.client.cancel().await.unwrap();
        while pair.server.stats().sessions > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_failure_on_the_way_holds_our_error() {
    in_each(&[Way::Stateless], async |pair| {
        pair.server.shut_down();
        let Err(ServiceError::TransportSend(failure)) = text_of(&pair, "roots").await else {
            panic!("it was served")
        };
        assert!(failure.error.is::<Error>());
    })
    .await;
}
