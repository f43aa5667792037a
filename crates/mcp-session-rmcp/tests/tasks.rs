//! The Tasks extension between this library and rmcp's own, in both directions.

use std::time::Duration;

use mcp_session_rmcp::Rmcp;
use mcp_session_tokio::client::{Client, Options, Revision};
use mcp_session_tokio::{Server, TaskPolicy, TaskSettings, Version, bind, json};
use rmcp::model::*;
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, RequestContext};
use rmcp::task_manager::{TaskManager, TaskOptions};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};

fn text(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

/// Makes one of rmcp's tasks of each call.
#[derive(Clone)]
struct WithOwnTasks(TaskManager);

impl ServerHandler for WithOwnTasks {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_tasks()
                .build(),
        )
    }

    async fn call_tool(
        &self,
        _: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let task = self
            .0
            .spawn(TaskOptions::new().with_poll_interval_ms(10), |_| {
                Box::pin(async {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    Ok(text("done in rmcp's task"))
                })
            });
        Ok(CallToolResponse::Task(CreateTaskResult::new(task)))
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetTaskResult, ErrorData> {
        Ok(GetTaskResult::new(self.0.get_task(&request.task_id)?))
    }
}

/// Knows nothing of tasks. It asks for the client's roots, and returns what it was sent.
struct Asking;

impl ServerHandler for Asking {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if let Some(responses) = request.input_responses {
            return Ok(text(json!([responses, request.request_state]).to_string()).into());
        }
        let requests = json!({ "roots": { "method": "roots/list" } });
        let round = json!({ "resultType": "input_required", "inputRequests": requests, "requestState": "mine" });
        Ok(CallToolResponse::InputRequired(
            serde_json::from_value(round).unwrap(),
        ))
    }
}

fn pinned() -> Options {
    Options::new().revision(Revision::Exactly(Version::V2026_07_28))
}

fn server_with<H: ServerHandler>(handler: Rmcp<H>, policy: TaskPolicy) -> Server {
    let mut settings = TaskSettings::default();
    settings.tools.insert("run".into(), policy);
    Server::builder(handler.config().unwrap(), handler)
        .tasks(settings)
        .build()
}

#[tokio::test]
async fn our_client_follows_a_task_of_rmcp_s_server() {
    let handler = WithOwnTasks(TaskManager::new());
    let sessions = LocalSessionManager::default().into();
    let service = StreamableHttpService::new(
        move || Ok(handler.clone()),
        sessions,
        StreamableHttpServerConfig::default(),
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().nest_service("/mcp", service)).into_future(),
    );

    let client = Client::connect_with(&url, pinned()).await.unwrap();
    assert_eq!(
        client.call_tool("run", ()).await.unwrap().text(),
        "done in rmcp's task"
    );
}

#[tokio::test]
async fn a_handler_keeps_its_own_tasks_beside_ours() {
    let handler = WithOwnTasks(TaskManager::new());
    let server = server_with(Rmcp::new(move || Ok(handler.clone())), TaskPolicy::Never);
    let listener = bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    tokio::spawn(mcp_session_tokio::serve(listener, server));

    let client = Client::connect_with(&url, pinned()).await.unwrap();
    assert_eq!(
        client.call_tool("run", ()).await.unwrap().text(),
        "done in rmcp's task"
    );
}

#[tokio::test]
async fn rmcp_s_client_answers_and_fetches_our_task_of_an_rmcp_handler() {
    let server = server_with(Rmcp::new(|| Ok(Asking)), TaskPolicy::Always);
    let (ours, theirs) = tokio::io::duplex(4096);
    tokio::spawn(mcp_session_tokio::serve_pipe(
        ours,
        server,
        Default::default(),
    ));

    let capabilities =
        json!({ "roots": {}, "extensions": { "io.modelcontextprotocol/tasks": {} } });
    let info = ClientConfig::new(
        serde_json::from_value(capabilities).unwrap(),
        Implementation::new("rmcp", "1"),
    );
    let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
    let lifecycle = ClientLifecycleMode::Discover { preferred_versions };
    let client = info.serve_with_lifecycle(theirs, lifecycle).await.unwrap();
    assert!(client.peer_info().unwrap().capabilities.supports_tasks());

    let created = client
        .call_tool_once(CallToolRequestParams::new("run"))
        .await
        .unwrap();
    let CallToolResponse::Task(created) = created else {
        panic!("no task: {created:?}");
    };
    let id = created.task.task_id;
    let result = loop {
        match client
            .get_task(GetTaskParams::new(id.clone()))
            .await
            .unwrap()
            .task
            .payload
        {
            TaskPayload::Working => tokio::time::sleep(Duration::from_millis(5)).await,
            TaskPayload::InputRequired { input_requests } => {
                let answers = input_requests
                    .into_keys()
                    .map(|key| (key, json!({ "roots": [] })));
                client
                    .update_task(UpdateTaskParams::new(id.clone(), answers.collect()))
                    .await
                    .unwrap();
            }
            TaskPayload::Completed { result } => break result,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(
        result["content"][0]["text"],
        r#"[{"roots":{"roots":[]}},"mine"]"#
    );
}
