//! Keeping a token fresh, and what follows when that fails.

use std::time::Duration;

use mcp_session_oauth::Error;
use mcp_session_oauth::client::{Credentials, Need};
use serde_json::json;

use crate::world::*;

#[test]
fn a_token_is_refreshed_once_and_ahead_of_its_expiry() {
    let mut world = World::new();
    let first = world.log_in();
    assert_eq!(
        first.refresh_at,
        Some(world.now + Duration::from_secs(3540))
    );
    world.requests.clear();
    for expected in ["access-2", "access-3"] {
        world.wait(3540);
        assert_eq!(text(world.run(Need::Current)), expected);
        // Other processes find the result, whichever way they notice the expiry.
        assert_eq!(text(world.run(Need::Current)), expected);
        assert_eq!(
            text(world.run(refused(Some(&first), "Bearer", false))),
            expected
        );
    }
    assert_eq!(world.requests.len(), 2);
}

#[test]
fn the_resource_is_sent_unchanged_every_time_or_never() {
    for sends in [true, false] {
        let mut world = World::new();
        world.config.send_resource = sends;
        world.page(RESOURCE_METADATA)["resource"] = json!("https://notes.example");
        world.log_in();
        world.wait(3600);
        world.run(Need::Current).unwrap();
        let requests = world.requests_to(TOKEN);
        for parameters in [world.last_login(), form(requests[0]), form(requests[1])] {
            let resource = parameters.get("resource").map(String::as_str);
            assert_eq!(resource, sends.then_some("https://notes.example"));
        }
    }
}

#[test]
fn a_refresh_token_that_is_not_rotated_is_kept() {
    let mut world = World::new();
    world.log_in();
    world.serve(
        TOKEN,
        200,
        json!({"access_token": "plain", "expires_in": "100"}),
    );
    world.wait(3600);
    assert_eq!(text(world.run(Need::Current)), "plain");
    world.pages.remove(TOKEN);
    world.wait(80);
    assert_eq!(text(world.run(Need::Current)), "access-2");
}

#[test]
fn an_outage_of_the_issuer_costs_neither_the_token_nor_the_grant() {
    let mut world = World::new();
    world.log_in();
    world.serve(TOKEN, 503, json!({"error": "server_error"}));
    world.wait(3550);
    let token = world.run(Need::Current).unwrap().unwrap();
    assert_eq!(token.value.expose(), "access-1");
    assert_eq!(token.refresh_at, Some(world.now + Duration::from_secs(25)));
    world.wait(50);
    assert!(matches!(
        world.run(Need::Current),
        Err(Error::Unavailable { .. })
    ));
    world.pages.remove(TOKEN);
    assert_eq!(text(world.run(Need::Current)), "access-2");
    assert_eq!(world.logins.len(), 1);
}

#[test]
fn an_outage_that_is_reported_with_another_status_does_not_cost_the_grant() {
    for (status, code) in [(400, "temporarily_unavailable"), (200, "server_error")] {
        let mut world = World::new();
        world.log_in();
        world.serve(TOKEN, status, json!({"error": code}));
        world.wait(3600);
        let outcome = world.run(Need::Current);
        assert!(matches!(outcome, Err(Error::Unavailable { .. })), "{code}");
        world.pages.remove(TOKEN);
        assert_eq!(text(world.run(Need::Current)), "access-2");
    }
}

#[test]
fn a_revoked_grant_leads_to_a_new_login_by_the_same_client() {
    let mut world = World::new();
    let token = world.log_in();
    world.refresh_token.clear();
    assert_eq!(
        text(world.run(refused(Some(&token), "Bearer", false))),
        "access-2"
    );
    assert_eq!(world.logins.len(), 2);
    assert_eq!(world.requests_to(REGISTER).len(), 1);
}

#[test]
fn a_revoked_registration_leads_to_a_new_one() {
    let mut world = World::new();
    let token = world.log_in();
    world.serve(TOKEN, 401, json!({"error": "invalid_client"}));
    world.user = |_| None;
    world.run(refused(Some(&token), "Bearer", false)).unwrap();
    assert_eq!(world.last_login()["client_id"], "client-2");
}

#[test]
fn a_server_that_refuses_every_token_gets_one_refresh_and_one_login() {
    let mut world = World::new();
    let mut token = Some(world.log_in());
    for is_repeat in [false, true] {
        token = world
            .run(refused(token.as_ref(), "Bearer", is_repeat))
            .unwrap();
    }
    let outcome = world.run(refused(token.as_ref(), "Bearer", true));
    assert!(matches!(outcome, Err(Error::TokenRefused(_))));
    assert_eq!(world.logins.len(), 2);
}

#[test]
fn client_credentials_need_no_user_and_renew_themselves() {
    let mut world = World::new();
    world.page(ISSUER_METADATA)["token_endpoint_auth_methods_supported"] =
        json!(["client_secret_post"]);
    let users_key = world.config.store_key(&SERVER.parse().unwrap());
    world.config.credentials = Some(Credentials::new("robot").secret("hidden"));
    world.config.use_client_credentials = true;
    assert_ne!(world.config.store_key(&SERVER.parse().unwrap()), users_key);
    world.log_in();
    world.wait(3600);
    assert_eq!(text(world.run(Need::Current)), "access-2");
    let renewal = form(world.requests_to(TOKEN)[1]);
    assert_eq!(renewal["grant_type"], "client_credentials");
    assert_eq!(renewal["client_secret"], "hidden");
    assert_eq!(renewal["scope"], "read");
    assert!(world.logins.is_empty());
}

#[test]
fn an_error_does_not_repeat_the_secret_that_the_issuer_quotes() {
    let mut world = World::new();
    world.config.credentials = Some(Credentials::new("robot").secret("hidden"));
    world.config.use_client_credentials = true;
    let refusal = json!({"error": "invalid_client", "error_description": "hidden is wrong"});
    world.serve(TOKEN, 200, refusal);
    let error = world.first_request().unwrap_err();
    assert!(matches!(error, Error::GrantRefused(_)));
    assert!(
        !format!("{error} {error:?} {:?} {:?}", world.config, world.requests).contains("hidden")
    );
}

#[test]
fn a_client_whose_secret_would_not_outlast_the_login_registers_again() {
    const START: u64 = 1_800_000_000;
    for (expires_at, registrations) in [
        (0, 1),
        (START + 3600, 1),
        (START + 1060, 2),
        (START + 500, 2),
    ] {
        let mut world = World::new();
        let client = json!({
            "client_id": "confidential",
            "client_secret": "hidden",
            "client_secret_expires_at": expires_at,
        });
        world.serve(REGISTER, 201, client);
        let token = world.log_in();
        world.wait(1000);
        world.refresh_token.clear();
        world.run(refused(Some(&token), "Bearer", false)).unwrap();
        assert_eq!(world.logins.len(), 2);
        let registered = world.requests_to(REGISTER).len();
        assert_eq!(registered, registrations, "{expires_at}");
    }
}
