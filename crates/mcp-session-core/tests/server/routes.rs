//! The table that routers are built on.

use mcp_session_core::server::{Reply, Routed, Routes, Tool};
use serde_json::{Value, json};
use testkit::{Request, rpc};

use crate::world::World;

fn with_a_tool() -> Routes<&'static str> {
    let mut routes = Routes::default();
    routes.add_tool(
        Tool::new("add", "Adds", json!({ "type": "object" })).with("title", "Add"),
        "the tool",
    );
    routes
}

/// The name of the route that is taken, the listing, or the error's code.
fn outcome(routes: &Routes<&str>, method: &str, mut params: Value) -> Value {
    let mut world = World::new();
    params["left_to_the_test"] = true.into();
    let (wire, call) = world.begin(Request::post(&rpc::request(1, method, params)));
    let returned = routes.find(&call).and_then(|routed| match routed {
        Routed::To(route) => Reply::structured(&json!({ "route": route })),
        Routed::Listing => routes.listing(),
    });
    world.server.respond(world.now, &call, returned).unwrap();
    let response = world.seen(wire).json();
    let found = [
        "/result/structuredContent/route",
        "/result/tools",
        "/error/code",
    ];
    found
        .into_iter()
        .find_map(|path| response.pointer(path))
        .unwrap()
        .clone()
}

#[test]
fn a_call_goes_to_its_tool_or_gets_the_code_of_its_fault() {
    let listing = json!([{ "name": "add", "title": "Add", "description": "Adds", "inputSchema": { "type": "object" } }]);
    for (method, params, expected) in [
        ("tools/call", json!({ "name": "add" }), json!("the tool")),
        (
            "tools/call",
            json!({ "name": "add", "arguments": [1, 2] }),
            json!(-32602),
        ),
        ("tools/call", json!({ "name": "other" }), json!(-32602)),
        ("tools/call", json!({ "name": 7 }), json!(-32602)),
        ("tools/list", json!({}), listing),
        ("resources/read", json!({}), json!(-32601)),
    ] {
        assert_eq!(
            outcome(&with_a_tool(), method, params.clone()),
            expected,
            "{method} {params}"
        );
    }
    assert_eq!(outcome(&Routes::default(), "tools/list", json!({})), -32601);
}

#[test]
fn a_method_replaces_the_listing_and_gets_only_unknown_tools() {
    let mut routes = with_a_tool();
    routes.add_method("tools/list", "own listing");
    routes.add_method("tools/call", "any other");
    assert_eq!(outcome(&routes, "tools/list", json!({})), "own listing");
    assert_eq!(
        outcome(&routes, "tools/call", json!({ "name": "other" })),
        "any other"
    );
    assert_eq!(
        outcome(&routes, "tools/call", json!({ "name": "add" })),
        "the tool"
    );
}

#[test]
fn capabilities_follow_the_routes_but_never_offer_subscriptions() {
    let mut routes = with_a_tool();
    routes.add_method("resources/subscribe", "");
    routes.add_method("completion/complete", "");
    let changes = json!({ "listChanged": true });
    assert_eq!(
        json!(routes.capabilities()),
        json!({ "tools": changes, "resources": changes, "completions": {} })
    );
}

#[test]
#[should_panic = "two tools called `add`"]
fn a_tools_name_cannot_be_taken_twice() {
    with_a_tool().add_tool(Tool::new("add", "", json!({})), "");
}
