//! Finding the authorization server, and where metadata may not lead.

use mcp_session_oauth::client::Need;
use mcp_session_oauth::discovery::{ResourceMetadata, issuer_metadata_urls};
use mcp_session_oauth::{Challenge, Error, Network};
use serde_json::json;

use crate::world::*;

#[test]
fn the_bearer_challenge_is_found_among_others() {
    let header = r#"Basic realm="a, b", bearer Scope="write read", error=insufficient_scope"#;
    let challenge = Challenge::parse(header);
    assert_eq!(challenge.scopes.to_string(), "read write");
    assert!(challenge.is_insufficient_scope());
    assert_eq!(Challenge::parse("\"=,"), Challenge::default());
}

#[test]
fn the_bearer_challenge_is_found_beside_one_that_cannot_be_read() {
    for header in [
        r#"Negotiate abc==, Bearer scope="read""#,
        r#"Bearer scope="read", Negotiate abc=="#,
    ] {
        let scopes = Challenge::parse(header).scopes;
        assert_eq!(scopes.to_string(), "read", "{header}");
    }
}

#[test]
fn an_issuer_with_a_path_has_three_well_known_urls() {
    let urls = issuer_metadata_urls(&"https://login.example/tenant/".parse().unwrap());
    let paths: Vec<_> = urls.iter().map(|url| url.path()).collect();
    let expected = [
        "/.well-known/oauth-authorization-server/tenant",
        "/.well-known/openid-configuration/tenant",
        "/tenant/.well-known/openid-configuration",
    ];
    assert_eq!(paths, expected);
}

#[test]
fn the_resource_is_the_server_or_a_path_above_it() {
    for (resource, is_accepted) in [
        ("https://notes.example", true),
        ("https://NOTES.example:443/mcp/", true),
        ("https://notes.example/m", false),
        ("https://notes.example/mcp/admin", false),
        ("https://notes.example:8443/mcp", false),
        ("https://bank.example/mcp", false),
        ("notes", false),
    ] {
        let body = json!({"resource": resource, "authorization_servers": [ISSUER]}).to_string();
        let outcome = ResourceMetadata::parse(body.as_bytes(), &SERVER.parse().unwrap());
        assert_eq!(outcome.is_ok(), is_accepted, "{resource}");
    }
}

#[test]
fn a_resource_with_another_query_is_another_resource() {
    let server = format!("{SERVER}?tenant=a&key=1").parse().unwrap();
    for (query, is_accepted) in [
        ("", true),
        ("?tenant=a", true),
        ("?key=1&tenant=a", true),
        ("?tenant=b", false),
        ("?tenant=a&admin=1", false),
    ] {
        let resource = format!("{SERVER}{query}");
        let body = json!({"resource": resource, "authorization_servers": [ISSUER]}).to_string();
        let outcome = ResourceMetadata::parse(body.as_bytes(), &server);
        assert_eq!(outcome.is_ok(), is_accepted, "{resource}");
    }
}

#[test]
fn the_metadata_of_another_issuer_is_not_used() {
    let mut world = World::new();
    world.page(ISSUER_METADATA)["issuer"] = json!("https://bank.example");
    assert!(matches!(
        world.first_request(),
        Err(Error::IssuerMismatch { .. })
    ));
    assert!(world.requests_to(REGISTER).is_empty());
}

#[test]
fn an_issuer_may_be_listed_with_a_final_slash() {
    let mut world = World::new();
    world.page(RESOURCE_METADATA)["authorization_servers"] = json!(["https://login.example/"]);
    world.user = |query| callback(query, "&iss=https://login.example");
    assert_eq!(text(world.first_request()), "access-1");
}

#[test]
fn a_final_slash_after_a_path_makes_another_issuer() {
    let document = br#"{"issuer": "https://login.example/tenant/"}"#;
    let parsed = mcp_session_oauth::discovery::IssuerMetadata::parse(
        document,
        "https://login.example/tenant",
    );
    assert!(matches!(parsed, Err(Error::IssuerMismatch { .. })));
}

#[test]
fn a_challenge_that_names_an_inner_address_falls_back_on_the_well_known_url() {
    let mut world = World::new();
    let challenge = r#"Bearer resource_metadata="http://localhost:8000/metadata""#;
    assert_eq!(text(world.run(refused(None, challenge, false))), "access-1");
    assert_eq!(world.requests[0].url().as_str(), RESOURCE_METADATA);
}

#[test]
fn a_server_with_no_metadata_gets_the_fixed_paths() {
    let mut world = World::new();
    world.pages.clear();
    world.serve(RESOURCE_METADATA, 200, json!("<html>"));
    assert_eq!(text(world.first_request()), "access-1");
    assert_eq!(world.logins[0].url().path(), "/authorize");
    assert_eq!(world.last_login()["resource"], SERVER);
}

#[test]
fn a_server_that_wants_an_api_key_is_named_as_such() {
    let mut world = World::new();
    world.pages.clear();
    world.serve("https://notes.example/register", 404, json!(null));
    assert_eq!(world.first_request(), Err(Error::NoOAuth));
}

#[test]
fn an_outage_is_not_taken_for_an_older_server() {
    let mut world = World::new();
    world.serve(RESOURCE_METADATA, 503, json!(null));
    assert!(matches!(
        world.first_request(),
        Err(Error::Unavailable { .. })
    ));
}

#[test]
fn an_explicit_login_asks_the_server_for_its_challenge() {
    let mut world = World::new();
    world.serve(SERVER, 401, json!(r#"Bearer scope="admin""#));
    assert_eq!(text(world.run(Need::Login)), "access-1");
    assert_eq!(world.last_login()["scope"], "admin");
}

#[test]
fn a_public_server_cannot_lead_inwards_or_off_the_web() {
    let targets = [
        "http://login.example/x",
        "http://127.0.0.1:6379/x",
        "https://localhost/x",
        "https://10.1.2.3/x",
        "https://0x0a010203/x",
        "https://169.254.0.7/x",
        "https://[::ffff:192.168.0.1]/x",
        "https://[64:ff9b::7f00:1]/x",
        "https://[fd00::1]/x",
        "https://0.0.0.0/x",
        "file:///x",
        "javascript:alert(1)",
    ];
    let places: [fn(&mut World, &str); 6] = [
        |world, url| world.serve(RESOURCE_METADATA, 302, json!(url)),
        |world, url| world.page(RESOURCE_METADATA)["authorization_servers"] = json!([url]),
        |world, url| world.serve(ISSUER_METADATA, 307, json!(url)),
        |world, url| world.page(ISSUER_METADATA)["registration_endpoint"] = json!(url),
        |world, url| world.page(ISSUER_METADATA)["authorization_endpoint"] = json!(url),
        |world, url| world.page(ISSUER_METADATA)["token_endpoint"] = json!(url),
    ];
    for target in targets {
        for place in places {
            let mut world = World::new();
            place(&mut world, target);
            let outcome = world.first_request();
            assert!(
                matches!(
                    outcome,
                    Err(Error::PrivateAddress { .. } | Error::InsecureUrl { .. })
                ),
                "{target}: {outcome:?}"
            );
            assert!(world.logins.is_empty());
            for fetch in &world.requests {
                assert_eq!(fetch.url().scheme(), "https");
                assert!(fetch.url().domain().unwrap().ends_with(".example"));
            }
        }
    }
}

#[test]
fn what_a_name_may_resolve_to_depends_on_the_servers_network() {
    let addresses = ["127.0.0.1", "192.168.1.1", "93.184.216.34", "fe80::1"];
    for (network, expected) in [
        (Network::Public, [false, false, true, false]),
        (Network::Private, [false, true, true, false]),
        (Network::Loopback, [true, true, true, false]),
    ] {
        let mut world = World::new();
        world.network = network;
        world.log_in();
        for fetch in &world.requests {
            let allowed = addresses.map(|address| fetch.may_reach(address.parse().unwrap()));
            assert_eq!(allowed, expected);
        }
    }
}

#[test]
fn no_token_is_got_for_a_server_on_plain_http() {
    let mut world = World::new();
    world.server = "http://notes.example/mcp?key=hidden";
    assert_eq!(world.run(Need::Current), Ok(None));
    let url = "http://notes.example/mcp".to_owned();
    assert_eq!(world.first_request(), Err(Error::InsecureUrl { url }));
}

#[test]
fn redirects_are_followed_a_few_times() {
    let mut world = World::new();
    let metadata = world.page(ISSUER_METADATA).clone();
    world.serve("https://login.example/moved", 200, metadata);
    world.serve(ISSUER_METADATA, 301, json!("/moved"));
    assert_eq!(text(world.first_request()), "access-1");

    let mut world = World::new();
    world.serve(ISSUER_METADATA, 301, json!(ISSUER_METADATA));
    assert!(matches!(world.first_request(), Err(Error::NotFound { .. })));
    assert_eq!(world.requests_to(ISSUER_METADATA).len(), 4);
}
