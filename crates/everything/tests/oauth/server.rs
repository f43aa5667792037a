//! The resource server, and the check of each request, as a client sees them on the wire.

use std::time::Duration;

use mcp_session_driver::oauth::{Claims, Scopes};
use mcp_session_driver::{
    Call, Caller, Refusal, Reply, Response, Router, Server, Tool, Value, json,
};
use mcp_session_oauth::Challenge;
use testkit::{Request, Site, rpc};

use crate::issuer::{Issuer, get};
use crate::{Adapter, Served, demo, on_each_adapter, resource_server};

on_each_adapter!(
    challenges_lead_to_the_issuer_and_only_its_tokens_pass,
    claims_reach_handlers_from_jwts_and_from_opaque_tokens,
    a_request_must_pass_both_the_issuer_and_the_hook,
    a_check_refuses_requests_and_nothing_else,
);

async fn challenges_lead_to_the_issuer_and_only_its_tokens_pass<R: Adapter>() {
    let issuer = Issuer::start();
    assert_protected(&Served::protected::<R>(&issuer), &issuer);
}

#[cfg(feature = "axum")]
#[test]
fn a_tower_service_is_protected_alike() {
    let issuer = Issuer::start();
    let served = Served::hosted(
        |origin| demo().oauth(resource_server::<mcp_session_tokio::Tokio>(&issuer, origin)),
        |listener, server| {
            everything::serve_with_axum(std::num::NonZeroUsize::MIN, listener, server)
        },
    );
    assert_protected(&served, &issuer);
}

fn assert_protected(served: &Served, issuer: &Issuer) {
    let site = Site(served.address);
    let challenge = |response: &testkit::Response| {
        Challenge::parse(response.header("www-authenticate").unwrap())
    };
    let echo = || Request::post(&rpc::echo(1, "hello"));

    let anonymous = site.fetch(echo());
    assert_eq!(anonymous.status, 401);
    let metadata = challenge(&anonymous).resource_metadata.unwrap();
    let metadata = get(&metadata.parse().unwrap()).unwrap().json();
    assert_eq!(metadata["resource"], served.url);
    assert_eq!(metadata["authorization_servers"], json!([issuer.url]));

    let valid = issuer.token(&served.url, "read");
    for _ in 0..2 {
        assert_eq!(rpc::text_of(&site.fetch(echo().by(&valid)).last()), "hello");
    }

    let info = rpc::call(7, "request_info", json!({}));
    for request in [Request::post(&info), Request::stateless(&info)] {
        let refused = site.fetch(request.by(&valid));
        assert_eq!((refused.status, &refused.json()["id"]), (403, &json!(7)));
        assert!(challenge(&refused).is_insufficient_scope());
        assert_eq!(challenge(&refused).scopes, Scopes::parse("admin read"));
    }
    assert_eq!(
        site.fetch(echo().by(&issuer.token(&served.url, "other")))
            .status,
        403
    );

    let (signed, _) = valid.rsplit_once('.').unwrap();
    let unsigned = format!("{signed}.");
    let misaddressed = issuer.token("https://other.example/mcp", "read");
    let foreign = Issuer::start().token(&served.url, "read");
    issuer.state().lifetime = 0;
    let expired = issuer.token(&served.url, "read");
    for (token, cause) in [
        (unsigned, "signature"),
        (misaddressed, "audience"),
        (foreign, "another issuer"),
        (expired, "expired"),
        ("opaque".to_owned(), "not a signed JWT"),
    ] {
        let refused = site.fetch(echo().by(&token));
        assert_eq!(refused.status, 401);
        assert!(
            challenge(&refused).description.unwrap().contains(cause),
            "{cause}"
        );
    }
}

async fn claims_reach_handlers_from_jwts_and_from_opaque_tokens<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::start(R::NAME, |origin| {
        let audience = format!("{origin}/mcp");
        let introspect = async move |token: String| match token.as_str() {
            "known" => {
                Ok(json!({"active": true, "aud": audience, "sub": "bob", "scope": "read b"}))
            }
            "unknown" => Ok(json!({"active": false})),
            _ => Err("the issuer is down".into()),
        };
        let tool = Tool::new("whoami", "", json!({"type": "object"}));
        let router = Router::new().tool(tool, async |call: Call, _: Value| {
            let claims = call.extension::<Claims>().unwrap();
            Ok(Reply::text(format!(
                "{}: {}",
                claims.subject(),
                claims.scopes()
            )))
        });
        Server::builder(everything::config(), router)
            .oauth(resource_server::<R>(&issuer, origin).opaque_tokens(introspect))
    });
    let whoami = |token: &str| {
        Site(served.address).fetch(Request::post(&rpc::call(1, "whoami", json!({}))).by(token))
    };
    let jwt = issuer.token(&served.url, "read a");
    assert_eq!(rpc::text_of(&whoami(&jwt).last()), "alice: a read");
    assert_eq!(rpc::text_of(&whoami("known").last()), "bob: b read");
    assert_eq!(whoami("unknown").status, 401);
    assert_eq!(whoami("any other").status, 503);
}

async fn a_request_must_pass_both_the_issuer_and_the_hook<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::start(R::NAME, |origin| {
        demo()
            .authenticate(async |head| match head.header("x-banned") {
                Some(_) => Err(Response::new(403)),
                None => Ok(Caller::default()),
            })
            .oauth(resource_server::<R>(&issuer, origin))
    });
    let site = Site(served.address);
    let token = issuer.token(&served.url, "read admin");
    let info = || Request::post(&rpc::call(1, "request_info", json!({})));
    assert_eq!(site.fetch(info()).status, 401);
    assert!(rpc::text_of(&site.fetch(info().by(&token)).last()).contains("alice"));
    assert_eq!(
        site.fetch(info().by(&token).header("x-banned", "yes"))
            .status,
        403
    );
}

async fn a_check_refuses_requests_and_nothing_else<R: Adapter>() {
    let served = Served::start(R::NAME, |_| {
        demo().check(|request| match request.method() {
            "initialize" => Ok(()),
            "ping" => panic!("a faulty check"),
            _ => Err(Refusal::rate_limited(Duration::from_millis(6500))),
        })
    });
    let site = Site(served.address);
    let echo = rpc::echo(1, "hello");
    assert_eq!(site.fetch(Request::stateless(&echo)).status, 429);
    for version in ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"] {
        let opened = site.fetch(Request::post(&rpc::initialize(version)));
        let session = opened.header("mcp-session-id").unwrap();
        let post = |message: &Value| site.fetch(Request::post(message).session(session));
        let refused = post(&echo);
        assert_eq!(
            (refused.status, refused.header("retry-after")),
            (429, Some("7"))
        );
        assert_eq!(post(&rpc::cancel(1)).status, 202);
        let cancel_task = rpc::request(2, "tasks/cancel", json!({"taskId": "1"}));
        assert_ne!(post(&cancel_task).status, 429);
        assert_eq!(post(&rpc::result(&json!(1), json!({}))).status, 202);
    }
    assert_eq!(
        site.fetch(Request::post(&json!([rpc::cancel(1), echo])))
            .status,
        429
    );
    assert_eq!(site.fetch(Request::post(&rpc::ping(1))).status, 500);
}
