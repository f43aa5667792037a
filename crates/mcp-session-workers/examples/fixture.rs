//! The Worker that `interop/workers` checks in workerd. For one to deploy, see `examples/worker` at the
//! root of the repository.
#![cfg(target_arch = "wasm32")]

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use mcp_session_workers::oauth::{Claims, ResourceServer, Scopes, ServerConfig};
use mcp_session_workers::{
    Call, Change, Config, Content, Fallback, Identity, Input, LogLevel, Progress, Prompt, Refusal,
    Reply, Resource, Response, Router, RpcError, Server, Session, Tool, Value, json,
};
use worker::{Context, Env, Request, event};

type Outcome = Result<Reply, RpcError>;

thread_local!(static CANCELLATIONS: Cell<u32> = const { Cell::new(0) });

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Args {
    text: String,
    n: u32,
    interval_ms: u64,
    pad: usize,
}

fn session(call: &Call) -> Result<Session, RpcError> {
    call.session()
        .ok_or_else(|| RpcError::invalid_params("this tool needs a session"))
}

async fn count(
    call: Call,
    Args {
        n,
        interval_ms,
        pad,
        ..
    }: Args,
) -> Outcome {
    let message = "x".repeat(pad);
    for step in 1..=n {
        if interval_ms > 0 {
            call.sleep(Duration::from_millis(interval_ms)).await?;
        }
        call.progress(Progress::new(step).of(n).message(&message))
            .await?;
    }
    Ok(Reply::text(format!("counted {n}")))
}

async fn notify(call: Call, Args { n, .. }: Args) -> Outcome {
    let session = session(&call)?;
    call.spawn(async move {
        for number in 1..=n {
            let _ = session.log(LogLevel::Warning, number).await;
        }
    });
    Ok(Reply::text("started"))
}

/// Gives the session's value, and puts `text` in its place.
async fn swap(call: Call, Args { text, .. }: Args) -> Outcome {
    let session = session(&call)?;
    let old = String::from_utf8_lossy(&session.value()).into_owned();
    session.set_value(text.as_bytes())?;
    Ok(Reply::text(old))
}

async fn hang(call: Call, _: Args) -> Outcome {
    call.progress(Progress::new(1)).await?;
    let why = call.cancelled().await;
    CANCELLATIONS.set(CANCELLATIONS.get() + 1);
    Err(why.into())
}

async fn confirm(call: Call, _: Args) -> Outcome {
    let form =
        json!({ "message": "Sure?", "requestedSchema": { "type": "object", "properties": {} } });
    Ok(match call.input("sure") {
        Some(answer) => {
            Reply::text(json!([call.state(), answer.parse::<Value>().ok()]).to_string())
        }
        None => Input::new().elicit("sure", form).state("asked").into(),
    })
}

fn tools() -> Router {
    let tool = |name| Tool::new(name, name, json!({ "type": "object" }));
    // The handler is made anew for each request, and each time that an object wakes.
    let calls = Rc::new(Cell::new(0));
    let info = move |call: Call, _: Args| {
        calls.set(calls.get() + 1);
        let info = json!({
            "session": call.session_id().map(|id| id.to_string()),
            "version": call.version().as_str(),
            "principal": call.principal(),
            "claims": call.claims(),
            "scopes": call.extension::<Claims>().map(Claims::scopes),
            "headers": call.head().headers().map(|(name, _)| name).collect::<Vec<_>>(),
            "awake_for": calls.get(),
            "cancellations": CANCELLATIONS.get(),
        });
        async move { Ok(Reply::text(info.to_string())) }
    };
    let counted = json!({ "properties": { "n": { "type": "integer", "maximum": 1_000_000 } } });
    Router::new()
        .tool(tool("echo"), async |_, Args { text, .. }| {
            Ok(Reply::text(text))
        })
        .tool(Tool::new("count", "Counts", counted), count)
        .tool(tool("notify"), notify)
        .tool(tool("swap"), swap)
        .tool(tool("hang"), hang)
        .tool(tool("confirm"), confirm)
        .tool(tool("info"), info)
        .tool(tool("ping"), async |call: Call, _: Args| {
            Ok(Reply::text(
                call.request("ping", json!({})).await?.to_string(),
            ))
        })
        .tool(tool("announce"), async |call: Call, _: Args| {
            call.announce_in_object(&Change::Tools)?;
            Ok(Reply::text("announced"))
        })
        .tool(tool("large"), async |_, Args { pad, .. }| {
            Ok(Reply::text("x".repeat(pad)))
        })
        .prompt(
            Prompt::new("say", "Says it").argument("text", "What"),
            async |_, Args { text, .. }| Ok(Reply::prompt([Content::text(text)])),
        )
        .resource(
            Resource::template("echo://{text}", "Echoes"),
            async |_, Args { text, .. }| Ok(Reply::resource_text("echo://", "text/plain", text)),
        )
        .method("resources/subscribe", async |call: Call| {
            match call.name().as_deref() {
                Some("echo://secret") => Err(RpcError::invalid_params("not yours")),
                _ => Ok(Reply::empty()),
            }
        })
}

fn resource_server(issuer: &str) -> worker::Result<ResourceServer> {
    const RESOURCE: &str = "https://fixture.test/mcp";
    let mut config = ServerConfig::new(RESOURCE, issuer);
    config
        .tool_scopes
        .push(("swap".into(), Scopes::parse("write")));
    let introspect =
        async |token| Ok(json!({ "active": token == "opaque", "aud": RESOURCE, "sub": "bob" }));
    Ok(ResourceServer::new(config)?.opaque_tokens(introspect))
}

fn server(env: &Env) -> worker::Result<Server> {
    let millis = |name| {
        env.var(name)
            .ok()?
            .to_string()
            .parse()
            .ok()
            .map(Duration::from_millis)
    };
    let by_principal = env.var("BY_PRINCIPAL").is_ok();
    let mut config = Config::new(
        "fixture",
        &env.var("VERSION")
            .map_or("1".into(), |version| version.to_string()),
    );
    let resources = json!({ "subscribe": true });
    config.capabilities.insert("resources".into(), resources);
    config.max_connection_age = millis("MAX_CONNECTION_AGE_MS");
    // The runtime finds that a client has left when it next writes.
    config.limits.keep_alive = Duration::from_millis(250);
    config.retry = Duration::from_millis(20);
    if let Some(timeout) = millis("IDLE_TIMEOUT_MS") {
        config.limits.idle_session_timeout = timeout;
    }
    if let Some(timeout) = millis("HOOK_TIMEOUT_MS") {
        config.limits.hook_timeout = timeout;
    }
    if by_principal {
        config.fallbacks.push(Fallback::Principal);
    }
    let mut server =
        Server::new(env, config, tools())?.check(|request| match request.name().as_deref() {
            Some("limited") => Err(Refusal::rate_limited(Duration::from_secs(7))),
            _ => Ok(()),
        });
    server = match env.var("ISSUER") {
        Ok(issuer) => server.oauth(resource_server(&issuer.to_string())?),
        Err(_) => server.authenticate(async |head| match head.bearer_token() {
            None => Ok(Identity::default()),
            Some("endless") => std::future::pending().await,
            Some(token) => match token.strip_prefix("token-of-") {
                Some(name) => Ok(Identity::new(name).with_claims(json!({ "motto": "ça va" }))),
                None => Err(Response::new(401).header("www-authenticate", "Bearer")),
            },
        }),
    };
    if by_principal {
        server = server.by_principal();
    }
    if let Some(heartbeat) = millis("HEARTBEAT_MS") {
        server = server.heartbeat(Some(heartbeat));
    }
    Ok(server)
}

mcp_session_workers::session_object!(McpSession, server);

#[event(fetch)]
async fn fetch(request: Request, env: Env, context: Context) -> worker::Result<worker::Response> {
    server(&env)?.fetch(request, context).await
}
