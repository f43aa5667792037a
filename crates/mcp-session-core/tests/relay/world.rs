//! A translator whose back end is a pipe, with the test as the server and as the clients.

use std::time::Duration;

use mcp_session_core::client::{
    CallId, Config, PipeClient, Request, RequestId, Revision, Subscription,
};
use mcp_session_core::pipe::Incoming;
use mcp_session_core::relay::{Action, ClientRequest, Scope, Translator, Upstream};
use mcp_session_core::server::SessionId;
use mcp_session_core::{Json, RpcError, Time, Value, Version, json};
use testkit::rpc;

pub(crate) const INPUT_TIME: Duration = Duration::from_secs(600);
pub(crate) const START: Time = Time::EPOCH;

/// Each request's handle is its name.
pub(crate) type Backend = Translator<&'static str, Pipe>;

pub(crate) struct Pipe(PipeClient);

impl Upstream for Pipe {
    fn send(&mut self, request: Request) -> CallId {
        self.0.call(request, START)
    }

    fn subscribe(&mut self, subscription: Subscription) -> CallId {
        self.0.subscribe(subscription, START)
    }

    fn cancel(&mut self, call: CallId, reason: Option<&str>) {
        self.0.cancel_with_reason(call, reason, START);
    }

    fn respond(&mut self, request: RequestId, answer: Result<Json<'_>, RpcError>) {
        self.0.respond(request, answer, START);
    }
}

impl Pipe {
    /// What the server has been sent since the last look.
    pub(crate) fn sent(&mut self) -> Vec<Value> {
        let mut lines = Vec::new();
        self.0.poll_send(&mut lines, START);
        str::from_utf8(&lines)
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    }

    fn receive(&mut self, message: &Value) {
        self.0
            .handle_message(Incoming::Message(message.to_string().as_bytes()), START)
            .unwrap();
    }
}

pub(crate) fn session(number: u8) -> Scope {
    Scope::Session(SessionId::parse(&format!("00000000-0000-4000-8000-{number:012}")).unwrap())
}

pub(crate) fn shared() -> Scope {
    Scope::Shared {
        is_stateless: true,
        headers: Vec::new(),
    }
}

/// A back end whose server speaks 2025-11-25.
pub(crate) fn open(scope: &Scope) -> Backend {
    let result = json!({"protocolVersion": rpc::LATEST, "capabilities": {"logging": {}}});
    open_with(scope, Revision::Prefer(Version::LATEST_HANDSHAKE), result)
}

/// A back end whose server speaks 2026-07-28.
#[cfg(feature = "tasks")]
pub(crate) fn open_stateless(scope: &Scope) -> Backend {
    let result = json!({"resultType": "complete", "supportedVersions": [rpc::STATELESS], "capabilities": {}});
    open_with(scope, Revision::Newest, result)
}

/// A back end whose server answers the first request with `result`.
fn open_with(scope: &Scope, revision: Revision, result: Value) -> Backend {
    let mut config = Config::default();
    config.revision = revision;
    let mut pipe = Pipe(PipeClient::new(config, [1; 32], START));
    let first = pipe.sent().remove(0);
    pipe.receive(&rpc::result(&first["id"], result));
    pipe.sent();
    while pipe.0.poll_output().is_some() {}
    let server = pipe.0.server().unwrap().clone();
    Translator::new(pipe, server, scope, INPUT_TIME, [2; 32])
}

/// Runs `take` on a `tools/call`, which is of 2026-07-28 if its `_meta` has capabilities.
pub(crate) fn with_request<T>(params: &Value, take: impl FnOnce(&ClientRequest<'_>) -> T) -> T {
    let is_stateless = params["_meta"]["io.modelcontextprotocol/clientCapabilities"].is_object();
    let text = params.to_string();
    let params = Json::new(&text).unwrap();
    take(&ClientRequest {
        id: Json::new("1").unwrap(),
        method: "tools/call",
        params,
        meta: params.get("_meta").unwrap_or(Json::EMPTY_OBJECT),
        version: if is_stateless {
            Version::V2026_07_28
        } else {
            Version::LATEST_HANDSHAKE
        },
        is_acknowledged: false,
        returns_task: false,
    })
}

/// The parameters of a 2026-07-28 call from a client with these capabilities.
pub(crate) fn stateless(capabilities: Value) -> Value {
    json!({"name": "tool", "_meta": {"io.modelcontextprotocol/clientCapabilities": capabilities}})
}

/// Makes a call, and gives what the server is sent for it.
pub(crate) fn call(backend: &mut Backend, name: &'static str, params: &Value) -> Vec<Value> {
    with_request(params, |request| {
        backend.handle_request(START, name, request)
    });
    backend.upstream().sent()
}

/// Has the server send `message`, and gives what the clients are to be sent.
pub(crate) fn server_sends(backend: &mut Backend, message: &Value) -> Vec<Action<&'static str>> {
    backend.upstream().receive(message);
    while let Some(output) = backend.upstream().0.poll_output() {
        backend.handle_output(START, output);
    }
    actions(backend)
}

pub(crate) fn actions(backend: &mut Backend) -> Vec<Action<&'static str>> {
    std::iter::from_fn(|| backend.poll_action()).collect()
}

/// The result or error of the only action, which must be the response to `name`.
#[track_caller]
pub(crate) fn response(actions: &[Action<&str>], name: &str) -> Value {
    match actions {
        [Action::Respond(to, Ok(json) | Err(json))] if *to == name => json.json().parse().unwrap(),
        _ => panic!("expected the response to {name}: {actions:?}"),
    }
}
