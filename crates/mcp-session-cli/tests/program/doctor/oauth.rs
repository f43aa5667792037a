//! Breaks in the OAuth discovery chain.

use serde_json::{Value, json};

use super::{behind, doctor};

const TOKEN: [&str; 3] = ["--quick", "--header", "Authorization: Bearer letmein"];

/// A server that wants a token, and whose two documents `spoil` may change. A null one is not served.
fn protected(spoil: fn(&mut Value, &mut Value)) -> String {
    behind(move |visit, server| {
        let origin = visit.origin();
        let mut resource =
            json!({"resource": format!("{origin}/mcp"), "authorization_servers": [origin]});
        let mut issuer = json!({
            "issuer": origin,
            "authorization_endpoint": format!("{origin}/authorize"),
            "token_endpoint": format!("{origin}/token"),
            "registration_endpoint": format!("{origin}/register"),
            "code_challenge_methods_supported": ["S256"],
        });
        spoil(&mut resource, &mut issuer);
        let has_token = visit.head.get("authorization") == Some("Bearer letmein");
        let document = match visit.target() {
            target if target.starts_with("/mcp") && has_token => return visit.pass_to(server),
            "/mcp" => {
                let challenge = format!("Bearer resource_metadata=\"{origin}/about\"");
                return visit.answer(&format!("401 No\r\nwww-authenticate: {challenge}"), "");
            }
            // The user's credentials are for the endpoint alone.
            _ if has_token => Value::Null,
            "/about" => resource,
            "/.well-known/oauth-authorization-server" => issuer,
            _ => Value::Null,
        };
        match document {
            Value::Null => visit.answer("404 Not Found", ""),
            _ => visit.answer(
                "200 OK\r\ncontent-type: application/json",
                &document.to_string(),
            ),
        }
    })
}

#[test]
fn a_sound_chain_passes_and_the_rest_waits_for_a_token() {
    let url = protected(|_, _| {});
    let without = doctor(&url, &[]);
    without.assert_problems(&[]);
    assert_eq!(without.level("oauth"), "ok");
    assert_eq!(without.level("affinity"), "skipped");
    assert_eq!(without.status, 2);

    let with = doctor(&url, &TOKEN);
    with.assert_problems(&[]);
    assert_eq!([with.level("oauth"), with.level("affinity")], ["ok", "ok"]);
    assert_eq!(with.status, 0);
}

#[test]
fn each_break_in_the_chain_is_named() {
    let fault = |spoil, words| doctor(&protected(spoil), &[]).assert_only("fault", "oauth", words);
    fault(
        |resource, _| *resource = Value::Null,
        "no protected resource metadata",
    );
    fault(
        |resource, _| resource["resource"] = json!("http://localhost/other"),
        "Set `resource`",
    );
    fault(
        |_, issuer| *issuer = Value::Null,
        "no authorization server metadata",
    );
    fault(
        |_, issuer| issuer["issuer"] = json!("http://localhost/other"),
        "identical",
    );
    fault(
        |_, issuer| issuer["code_challenge_methods_supported"] = json!([]),
        "PKCE",
    );
}

#[test]
fn no_way_to_register_is_a_warning() {
    let url = protected(|_, issuer| issuer["registration_endpoint"] = Value::Null);
    doctor(&url, &TOKEN).assert_only("warning", "oauth", "client ID");
}

#[test]
fn a_fixed_token_is_no_fault() {
    let url = behind(|visit, server| match visit.head.get("authorization") {
        Some(_) => visit.pass_to(server),
        None => visit.answer("401 Unauthorized", ""),
    });
    doctor(&url, &TOKEN).assert_only("warning", "oauth", "no OAuth metadata");
}
