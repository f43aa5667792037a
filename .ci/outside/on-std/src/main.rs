//! A tool server on threads, with authentication and progress.

use std::collections::HashMap;
use std::sync::Arc;

use mcp_session_std::{
    Call, Caller, Config, Progress, Reply, Response, Router, RpcError, Server, Tool, bind, json,
    serve,
};

#[derive(serde::Deserialize)]
struct Count {
    n: u64,
}

fn count(call: Call, Count { n }: Count) -> Result<Reply, RpcError> {
    for step in 1..=n {
        call.progress(Progress::new(step).of(n).message(&format!("step {step}")))?;
    }
    Ok(Reply::text(format!(
        "{n} for {}",
        call.principal().unwrap_or("nobody")
    )))
}

fn main() -> std::io::Result<()> {
    let schema = json!({ "type": "object", "properties": { "n": { "type": "integer" } } });
    let tools = Router::new().tool(Tool::new("count", "Counts to n", schema), count);
    let tokens = Arc::new(HashMap::from([("secret".to_owned(), "alice")]));
    let server = Server::builder(Config::new("counter", "1.0.0"), tools)
        .authenticate(async move |head| {
            match head.bearer_token().and_then(|token| tokens.get(token)) {
                Some(&name) => Ok(Caller::new(name)),
                None => Err(Response::new(401).header("www-authenticate", "Bearer")),
            }
        })
        .build();
    let listener = bind("127.0.0.1:0")?;
    println!("listening on http://{}/mcp", listener.local_addr()?);
    serve(listener, server)
}
