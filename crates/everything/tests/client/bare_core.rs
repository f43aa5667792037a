//! The core's example of a client, against the demo server.

use mcp_session_driver::client::prelude::{Request, json};

use crate::Served;

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../../mcp-session-core/examples/client.rs"]
mod example;

#[test]
fn the_example_calls_a_tool_and_ends_its_session() {
    let served = Served::everything();
    let reply = example::call(&served.url, Request::tool("count", json!({"n": 3})));
    assert_eq!(reply.unwrap().text(), "counted 3");
    assert_eq!(served.server.stats().sessions, 0);
}
