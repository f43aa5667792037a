//! A blocking client, which checks that the server at a URL authenticates, reports progress and answers.

use mcp_session_std::client::{Client, Error, Options, Progress, json};

fn main() -> Result<(), Error> {
    let url = std::env::args().nth(1).expect("a URL");
    assert_eq!(
        Client::connect(&url).err().and_then(|error| error.status()),
        Some(401)
    );

    let token = std::sync::Arc::new("secret".to_owned());
    let client = Client::connect_with(
        &url,
        Options::new().token_provider(async move |_| Some(token.to_string())),
    )?;
    let mut steps = Vec::new();
    let reply = client.call_tool_with_progress("count", json!({"n": 3}), |step: Progress| {
        steps.push(step.progress())
    })?;
    assert_eq!(
        (steps, &*reply.text()),
        (vec![1.0, 2.0, 3.0], "3 for alice")
    );
    client.close();
    Ok(())
}
