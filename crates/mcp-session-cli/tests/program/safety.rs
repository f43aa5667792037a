//! The defaults of `serve` that keep strangers and secrets where they belong.

use serde_json::Value;
use testkit::{Request, rpc};

use crate::bridge::Bridge;
use crate::child;
use crate::support::Remote;

#[test]
fn another_host_or_origin_is_refused_with_the_flag_that_allows_it() {
    let bridge = Bridge::with_child("old", &["--allow-origin", "https://app.example"]);
    let initialize = |name, value| {
        let request = Request::post(&rpc::initialize(rpc::LATEST));
        bridge.site.fetch(request.header(name, value))
    };
    for (name, value, flag) in [
        ("host", "rebound.example", "--allow-host"),
        ("origin", "https://other.example", "--allow-origin"),
    ] {
        let refusal = initialize(name, value);
        assert_eq!(refusal.status, 403);
        assert!(refusal.body.contains(flag), "{refusal:?}");
    }
    assert_eq!(initialize("origin", "https://app.example").status, 200);
}

#[test]
fn a_token_is_required_and_reaches_no_child() {
    let mut command = Bridge::command(&["--env", "GIVEN=a=b", "--"]);
    command.args(child::command("old"));
    let bridge = Bridge::start(command.envs([
        ("MCP_SESSION_TOKEN", "s3cret"),
        ("COPY", "s3cret"),
        ("PLAIN", "kept"),
    ]));
    assert_eq!(bridge.anonymous().initialize().status, 401);
    assert_eq!(
        bridge.anonymous().with_token("s3cre").initialize().status,
        401
    );
    assert_eq!(bridge.site.fetch(Request::get().to("/health")).status, 200);

    let seen = bridge.anonymous().with_token("s3cret").call("inspect");
    assert!(!seen.to_string().contains("s3cret"));
    assert_eq!(
        [&seen["env"]["PLAIN"], &seen["env"]["GIVEN"]],
        ["kept", "a=b"]
    );
}

#[test]
fn a_clients_authorization_goes_upstream_only_if_it_is_named() {
    let remote = Remote::demo();
    for (flags, is_passed) in [
        (&[][..], false),
        (&["--pass-header", "Authorization"][..], true),
    ] {
        let bridge = Bridge::start(Bridge::command(flags).arg(&remote.url));
        for peer in [
            bridge.anonymous().with_token("first").opened(),
            bridge.anonymous(),
        ] {
            for token in ["first", "renewed"] {
                let result = peer.clone().with_token(token).call("request_info");
                let info: Value = result["content"][0]["text"]
                    .as_str()
                    .unwrap()
                    .parse()
                    .unwrap();
                let expected = is_passed.then(|| format!("Bearer {token}"));
                assert_eq!(
                    info["headers"]["authorization"].as_str(),
                    expected.as_deref()
                );
            }
        }
    }
}
