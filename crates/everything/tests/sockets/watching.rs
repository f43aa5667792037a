//! Who may watch a resource.

use mcp_session_driver::{Call, Caller, Change, Handler, Reply, Router, RpcError};
use serde_json::{Value, json};
use testkit::{Request, Wire, rpc};

use crate::host::{Host, Running, builder};
use crate::on_hosts;

on_hosts!([tokio, std]:
    a_route_for_resources_subscribe_guards_both_eras,
    a_route_for_subscriptions_listen_guards_both_eras,
    a_plain_handler_guards_both_eras,
    a_route_that_allows_listening_does_not_bypass_the_one_for_subscribing,
    the_last_of_many_uris_is_checked_too,
    a_change_for_one_principal_reaches_no_other,
);

fn serve(host: Host, handler: impl Handler) -> Running {
    let server = builder(|_| {}, handler)
        .authenticate(async |head| Ok(head.bearer_token().map(Caller::new).unwrap_or_default()));
    host.serve(server.build())
}

fn only_owner(call: &Call, uri: &str) -> Result<Reply, RpcError> {
    if uri.starts_with(&format!("notes://{}/", call.principal().unwrap())) {
        return Ok(Reply::empty());
    }
    Err(RpcError::invalid_params(format!("not yours: {uri}")))
}

async fn guard_subscribe(call: Call) -> Result<Reply, RpcError> {
    if !call.version().has_handshake() {
        assert!(call.meta().is_some() && call.request_id().text() == "7");
    }
    assert_eq!(
        call.params().parse::<Value>().unwrap()["uri"],
        *call.name().unwrap()
    );
    only_owner(&call, &call.name().unwrap())
}

fn listen(site: &Running, user: &str, filter: Value) -> Wire {
    let request = rpc::request(
        7,
        "subscriptions/listen",
        json!({ "notifications": filter }),
    );
    site.start(Request::stateless(&request).by(user))
}

fn open(site: &Running, user: &str) -> String {
    let opened = site.fetch(Request::post(&rpc::initialize(rpc::LATEST)).by(user));
    opened.header("mcp-session-id").unwrap().into()
}

fn assert_guarded(site: &Running) {
    let uris = |uris: &[&str]| json!({ "resourceSubscriptions": uris });
    let refused = listen(
        site,
        "eve",
        uris(&["notes://eve/1", "notes://bob/1", "notes://eve/2"]),
    )
    .whole();
    assert_eq!(refused.last()["id"], 7);
    assert_eq!(
        refused.last()["error"]["message"],
        "not yours: notes://bob/1"
    );

    let mut allowed = listen(site, "bob", uris(&["notes://bob/1", "notes://bob/2"]));
    allowed.until(|seen| seen.messages().len() == 1);
    site.server
        .announce(&Change::Resource("notes://bob/2".into()));
    let update = allowed.until(|seen| seen.messages().len() == 2).last();
    assert_eq!(update["params"]["uri"], "notes://bob/2");

    let subscribe = |user| {
        let request = rpc::request(7, "resources/subscribe", json!({ "uri": "notes://bob/1" }));
        site.fetch(Request::post(&request).session(&open(site, user)).by(user))
            .last()
    };
    assert_eq!(
        subscribe("eve")["error"]["message"],
        "not yours: notes://bob/1"
    );
    assert_eq!(subscribe("bob")["result"], json!({}));
}

fn a_route_for_resources_subscribe_guards_both_eras(host: Host) {
    assert_guarded(&serve(
        host,
        Router::new().method("resources/subscribe", guard_subscribe),
    ));
}

fn a_route_for_subscriptions_listen_guards_both_eras(host: Host) {
    let router = Router::new().method("subscriptions/listen", async |call: Call| {
        let params: Value = call.params().parse().unwrap();
        for uri in params["notifications"]["resourceSubscriptions"]
            .as_array()
            .unwrap()
        {
            only_owner(&call, uri.as_str().unwrap())?;
        }
        Ok(Reply::empty())
    });
    assert_guarded(&serve(host, router));
}

fn a_plain_handler_guards_both_eras(host: Host) {
    assert_guarded(&serve(host, async |call: Call| match call.method() {
        "resources/subscribe" => guard_subscribe(call).await,
        other => Err(RpcError::method_not_found(other)),
    }));
}

fn a_route_that_allows_listening_does_not_bypass_the_one_for_subscribing(host: Host) {
    let router = Router::new()
        .method("subscriptions/listen", async |_| Ok(Reply::empty()))
        .method("resources/subscribe", guard_subscribe);
    assert_guarded(&serve(host, router));
}

fn the_last_of_many_uris_is_checked_too(host: Host) {
    let router = Router::new().method("resources/subscribe", guard_subscribe);
    let mut uris = Vec::from_iter((0..300).map(|n| format!("notes://eve/{n}")));
    uris.push("notes://bob/1".into());
    let filter = json!({ "resourceSubscriptions": uris });
    let refused = listen(&serve(host, router), "eve", filter).whole().last();
    assert_eq!(refused["error"]["message"], "not yours: notes://bob/1");
}

fn a_change_for_one_principal_reaches_no_other(host: Host) {
    let site = serve(host, everything::router());
    let filter = json!({ "toolsListChanged": true, "promptsListChanged": true });
    let listeners = |user| {
        let mut subscription = listen(&site, user, filter.clone());
        subscription.until(|seen| seen.messages().len() == 1);
        let session = open(&site, user);
        [
            subscription,
            site.start(Request::get().session(&session).by(user)),
        ]
    };
    let (of_bob, of_eve) = (listeners("bob"), listeners("eve"));
    site.server.announce_to(&Change::Tools, "bob");
    site.server.announce(&Change::Prompts);

    let is_about =
        |message: &Value, list| message["method"] == format!("notifications/{list}/list_changed");
    for (listeners, hears_of_tools) in [(of_bob, true), (of_eve, false)] {
        for mut listener in listeners {
            let seen =
                listener.until(|seen| seen.messages().iter().any(|it| is_about(it, "prompts")));
            assert_eq!(
                seen.messages().iter().any(|it| is_about(it, "tools")),
                hears_of_tools
            );
        }
    }
}
