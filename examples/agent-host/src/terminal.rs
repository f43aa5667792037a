//! What the person sees and types. In a real host, a model makes the requests and reads the results.

use std::collections::BTreeMap;

use mcp_session_tokio::client::{
    Client, Content, Error, Json, Reply, Request, RpcError, ServerRequest, Value, json,
};

/// The next request that the person types, and its server. `None` at the end of the input.
pub async fn next_request(clients: &BTreeMap<String, Client>) -> Option<(&Client, Request)> {
    loop {
        let line = read_line().await?;
        let request = match Vec::from_iter(line.splitn(3, ' '))[..] {
            [server, uri] => Some((server, Request::new("resources/read", json!({"uri": uri})))),
            [server, tool, arguments] => Json::new(arguments)
                .ok()
                .map(|arguments| (server, Request::tool(tool, arguments))),
            _ => None,
        };
        match request {
            Some((server, request)) if clients.contains_key(server) => {
                return Some((&clients[server], request));
            }
            _ => println!("type `SERVER TOOL JSON` or `SERVER URI`"),
        }
    }
}

/// Puts a server's question to the person.
pub async fn ask(request: ServerRequest) -> Result<Value, RpcError> {
    if request.method() != "elicitation/create" {
        return Err(RpcError::method_not_found(request.method()));
    }
    let question: Value = request.params().parse().map_err(RpcError::invalid_params)?;
    println!("question: {}", question["message"]);
    println!("answer with JSON for {}", question["requestedSchema"]);
    Ok(match read_line().await.map(|line| line.parse::<Value>()) {
        Some(Ok(content)) => json!({ "action": "accept", "content": content }),
        _ => json!({ "action": "decline" }),
    })
}

pub fn show_tools(server: &str, listed: Result<Reply, Error>) {
    match listed {
        Ok(list) => {
            let names = list.items().into_iter().filter_map(|tool| tool.get("name"));
            let names = Vec::from_iter(names.map(Json::text));
            println!("{server} has {}", names.join(" "));
        }
        Err(error) => println!("{server} lists no tools: {error}"),
    }
}

/// A server's text is shown escaped, so that it cannot drive the terminal.
pub fn show_outcome(outcome: Result<Reply, Error>) {
    let reply = match outcome {
        Ok(reply) => reply,
        Err(error) => return println!("failed: {:?}", error.to_string()),
    };
    if reply.is_error() {
        println!("the tool reports a failure");
    }
    for content in reply.contents() {
        match content {
            Content::Text(text) => println!("text: {text:?}"),
            Content::Image { bytes, mime_type } => {
                println!("image: {} bytes of {mime_type:?}", bytes.len());
            }
            Content::TextResource { uri, text, .. } => println!("resource {uri:?}: {text:?}"),
            Content::BlobResource { uri, bytes, .. } => {
                println!("resource {uri:?}: {} bytes", bytes.len());
            }
            other => println!("{other:?}"),
        }
    }
}

async fn read_line() -> Option<String> {
    let reading = tokio::task::spawn_blocking(|| std::io::stdin().lines().next());
    reading.await.ok()??.ok()
}
