//! Registration, the browser's part, and stepping up.

use mcp_session_oauth::client::{Config, Credentials, Need, Saved};
use mcp_session_oauth::{Error, Scopes};
use serde_json::{Value, json};

use crate::world::*;

const NEEDS_WRITE: &str = r#"Bearer error="insufficient_scope", scope="write""#;

#[test]
fn nothing_happens_until_the_server_refuses() {
    let mut world = World::new();
    assert_eq!(world.run(Need::Current), Ok(None));
    assert!(world.requests.is_empty() && world.store.is_empty());
}

#[test]
fn a_login_registers_a_native_client_and_uses_pkce() {
    let mut world = World::new();
    assert_eq!(text(world.first_request()), "access-1");
    let registration = world.requests_to(REGISTER)[0].request().body();
    let registration: Value = serde_json::from_slice(registration).unwrap();
    assert_eq!(registration["application_type"], "native");
    assert_eq!(
        registration["grant_types"],
        json!(["authorization_code", "refresh_token"])
    );
    let login = world.last_login();
    assert_eq!(login["code_challenge_method"], "S256");
    assert_eq!(login["scope"], "read");
    assert_eq!(login["redirect_uri"], registration["redirect_uris"][0]);
    assert_eq!(text(world.run(Need::Current)), "access-1");
}

#[test]
fn an_issuer_without_pkce_is_refused() {
    let mut world = World::new();
    world.page(ISSUER_METADATA)["code_challenge_methods_supported"] = json!(null);
    assert_eq!(world.first_request(), Err(Error::NoPkce));
}

#[test]
fn without_registration_the_error_asks_for_a_client_id() {
    let mut world = World::new();
    world.page(ISSUER_METADATA)["registration_endpoint"] = json!(null);
    assert!(matches!(
        world.first_request(),
        Err(Error::NoRegistration { .. })
    ));

    world.config.credentials = Some(Credentials::new("my app").secret("a:b"));
    world.log_in();
    let exchange = world.requests_to(TOKEN)[0].request();
    // This is `my+app:a%3Ab`.
    assert_eq!(
        exchange.headers()["authorization"],
        "Basic bXkrYXBwOmElM0Fi"
    );
}

#[test]
fn a_client_id_that_was_given_once_is_remembered() {
    let mut world = World::new();
    world.config.credentials = Some(Credentials::new("mine"));
    let token = world.log_in();
    world.config = Config::default();
    world
        .run(refused(Some(&token), NEEDS_WRITE, false))
        .unwrap();
    assert_eq!(world.last_login()["client_id"], "mine");
    assert!(world.requests_to(REGISTER).is_empty());
}

#[test]
fn a_metadata_document_is_used_only_where_it_is_supported() {
    let url = "https://app.example/client.json";
    for (is_supported, client_id) in [(true, url), (false, "client-1")] {
        let mut world = World::new();
        world.config.client_metadata_url = Some(url.to_owned());
        world.page(ISSUER_METADATA)["client_id_metadata_document_supported"] = json!(is_supported);
        world.log_in();
        assert_eq!(world.last_login()["client_id"], client_id);
    }
}

#[test]
fn a_metadata_document_must_be_at_an_https_url_with_a_path() {
    for url in [
        "http://app.example/client.json",
        "https://app.example",
        "app",
    ] {
        let mut world = World::new();
        world.page(ISSUER_METADATA)["client_id_metadata_document_supported"] = json!(true);
        world.config.client_metadata_url = Some(url.to_owned());
        assert!(matches!(world.first_request(), Err(Error::Invalid(_))));
    }
}

#[test]
fn a_code_is_sent_back_only_over_https_or_loopback() {
    for (uri, is_allowed) in [
        ("https://app.example/back", true),
        ("http://app.example/back", false),
        ("app://back", false),
    ] {
        let mut world = World::new();
        world.redirect_uri = Some(uri);
        assert_eq!(world.first_request().is_ok(), is_allowed, "{uri}");
    }
}

#[test]
fn a_code_is_not_redeemed_unless_its_state_and_issuer_are_right() {
    let users: [User; 4] = [
        |_| Some(Ok("/callback?code=1&state=guess".to_owned())),
        |query| callback(query, "&iss=https://login.example/"),
        |query| callback(query, "&iss=https://other.example&error=phishing"),
        consent,
    ];
    for user in users {
        let mut world = World::new();
        world.page(ISSUER_METADATA)["authorization_response_iss_parameter_supported"] = json!(true);
        world.user = user;
        assert!(
            !world
                .first_request()
                .unwrap_err()
                .to_string()
                .contains("phishing")
        );
        assert!(world.requests_to(TOKEN).is_empty());
    }
}

#[test]
fn those_who_waited_for_a_login_share_its_token() {
    let mut world = World::new();
    let asked_at = world.now;
    world.log_in();
    for need in [refused(None, "Bearer", false), Need::Login] {
        assert_eq!(text(world.run_asked_at(need, asked_at)), "access-1");
    }
    assert_eq!(world.logins.len(), 1);
}

#[test]
fn those_who_waited_for_a_denied_login_open_no_tab() {
    let mut world = World::new();
    let asked_at = world.now;
    world.user = |query| callback(query, "&error=access_denied");
    assert!(matches!(world.first_request(), Err(Error::Denied(it)) if it.code == "access_denied"));
    let outcome = world.run_asked_at(refused(None, "Bearer", false), asked_at);
    assert!(matches!(outcome, Err(Error::OtherLoginFailed(_))));
    assert_eq!(world.logins.len(), 1);

    world.user = consent;
    assert_eq!(text(world.first_request()), "access-1");
}

#[test]
fn a_login_survives_a_restart_until_its_deadline() {
    for (downtime, is_resumed) in [(60, true), (300, false)] {
        let mut world = World::new();
        world.user = |_| None;
        world.first_request().unwrap();
        world.wait(downtime);
        world.user = consent;
        world.log_in();
        assert_eq!(world.logins[1].is_resumed(), is_resumed);
        assert_eq!(world.logins[0].url() == world.logins[1].url(), is_resumed);
    }
}

#[test]
fn a_client_that_may_not_log_in_says_so() {
    let mut world = World::new();
    world.config.may_log_in = false;
    assert_eq!(world.first_request(), Err(Error::LoginRequired));
}

#[test]
fn a_step_up_asks_once_for_the_union_and_does_not_refresh() {
    let mut world = World::new();
    let token = world.log_in();
    let token = world
        .run(refused(Some(&token), NEEDS_WRITE, false))
        .unwrap();
    assert_eq!(world.last_login()["scope"], "read write");
    let outcome = world.run(refused(token.as_ref(), NEEDS_WRITE, true));
    assert_eq!(
        outcome,
        Err(Error::InsufficientScope(Scopes::parse("write")))
    );
    assert_eq!(world.logins.len(), 2);
    assert_eq!(world.requests_to(TOKEN).len(), 2);
}

#[test]
fn offline_access_is_asked_for_where_it_is_listed() {
    let mut world = World::new();
    world.page(ISSUER_METADATA)["scopes_supported"] = json!(["offline_access"]);
    world.log_in();
    assert_eq!(world.last_login()["scope"], "offline_access read");
    assert_eq!(world.last_login()["prompt"], "consent");
}

fn move_to_another_issuer(world: &mut World) {
    world.add_issuer("https://new.example");
    world.page(RESOURCE_METADATA)["authorization_servers"] = json!(["https://new.example"]);
    world.requests.clear();
}

#[test]
fn a_new_issuer_gets_nothing_of_the_old_one() {
    let mut world = World::new();
    let token = world.log_in();
    move_to_another_issuer(&mut world);
    world.run(refused(Some(&token), "Bearer", false)).unwrap();
    let exchange = form(world.requests_to("https://new.example/token")[0]);
    assert_eq!(exchange["grant_type"], "authorization_code");
    assert_eq!(exchange["client_id"], "client-2");
}

#[test]
fn credentials_stay_with_their_issuer() {
    let mut world = World::new();
    world.config.credentials = Some(Credentials::new("mine").secret("hidden"));
    let token = world.log_in();
    move_to_another_issuer(&mut world);
    let outcome = world.run(refused(Some(&token), "Bearer", false));
    assert!(matches!(outcome, Err(Error::IssuerChanged { .. })));

    world.store.clear();
    world.config.issuer = Some(ISSUER.to_owned());
    assert!(matches!(
        world.first_request(),
        Err(Error::IssuerChanged { .. })
    ));
    assert!(
        world
            .requests
            .iter()
            .all(|fetch| fetch.request().method() == "GET")
    );
}

#[test]
fn a_logout_revokes_and_forgets() {
    let mut world = World::new();
    world.log_in();
    assert_eq!(world.run(Need::Logout), Ok(None));
    let revocation = form(world.requests_to("https://login.example/revoke")[0]);
    assert_eq!(revocation["token"], "refresh-1");
    assert!(Saved::from_bytes(&world.store).unwrap().is_empty());
}

#[test]
fn the_saved_format_is_stable() {
    let golden = include_str!("../golden/tokens.v1.json");
    let mut world = World::new();
    let token = world.log_in();
    world.user = |_| None;
    world
        .run(refused(Some(&token), NEEDS_WRITE, false))
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&world.store), golden.trim_end());
    assert_eq!(
        Saved::from_bytes(golden.as_bytes()).unwrap().to_bytes(),
        world.store
    );
}

#[test]
fn only_a_bearer_token_is_used() {
    for (token_type, is_used) in [
        (json!("bEaReR"), true),
        (Value::Null, true),
        (json!("user"), true),
        (json!("DPoP"), false),
        (json!("mac"), false),
        (json!("N_A"), false),
    ] {
        let mut world = World::new();
        let tokens = json!({"access_token": "access", "token_type": token_type});
        world.serve(TOKEN, 200, tokens);
        match world.first_request() {
            Ok(_) => assert!(is_used, "{token_type}"),
            Err(error) => {
                let is_named = error.to_string().contains(token_type.as_str().unwrap());
                assert!(!is_used && is_named, "{error}");
            }
        }
    }
}

#[test]
fn a_damaged_entry_leads_to_a_login_and_a_newer_one_to_an_error() {
    let mut world = World::new();
    world.store = br#"{"version": 1, "gra"#.to_vec();
    assert_eq!(text(world.first_request()), "access-1");
    world.store = br#"{"version": 2}"#.to_vec();
    assert!(matches!(world.first_request(), Err(Error::Store(_))));
}
