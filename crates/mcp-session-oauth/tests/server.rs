//! The resource server's checks, against a scripted issuer in virtual time.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use mcp_session_core::server::{Caller, RequestHead, Response};
use mcp_session_oauth::client::{PrivateKey, Signer};
use mcp_session_oauth::server::{Check, Claims, Config, Rejection, Resource, Verifier};
use mcp_session_oauth::{Challenge, Scopes, Time, http};
use serde_json::{Value, json};

const RESOURCE: &str = "https://notes.example/mcp";
const ISSUER: &str = "https://login.example";
const START: u64 = 1_800_000_000;
const EC: &str = include_str!("keys/ec.pem");
const OTHER_EC: &str = include_str!("keys/other-ec.pem");

struct World {
    verifier: Verifier,
    now: Time,
    /// What the issuer publishes, or `None` while it is down.
    keys: Option<Vec<Jwk>>,
    key_fetches: usize,
    verifications: usize,
}

impl World {
    fn new() -> Self {
        Self::with(Config::new(RESOURCE, ISSUER))
    }

    fn with(config: Config) -> Self {
        let resource = Arc::new(Resource::new(config).unwrap());
        Self {
            verifier: Verifier::new(resource, [3; 32]).unwrap(),
            now: at(START),
            keys: Some(vec![ec_key(EC, "one")]),
            key_fetches: 0,
            verifications: 0,
        }
    }

    fn check(&mut self, token: &str) -> Result<Caller, Rejection> {
        let mut check = self.verifier.check(token, false, self.now);
        loop {
            check = match check {
                Check::Done(verdict) => return verdict,
                Check::Verify(unverified) => {
                    self.verifications += 1;
                    let verified = unverified.verify(token, self.now);
                    self.verifier.conclude(token, verified, self.now)
                }
                Check::AwaitKeys(mut next) => {
                    while let Some(fetch) = next {
                        let response = self.answer(fetch.url().path());
                        let outcome = self.verifier.handle_response(Ok(response), self.now);
                        next = outcome.unwrap_or_default();
                    }
                    self.verifier.check(token, true, self.now)
                }
            };
        }
    }

    fn answer(&mut self, path: &str) -> http::Response<Vec<u8>> {
        let (status, body) = match (path, &self.keys) {
            (_, None) => (503, Value::Null),
            ("/.well-known/openid-configuration", _) => (
                200,
                json!({"issuer": ISSUER, "jwks_uri": format!("{ISSUER}/keys")}),
            ),
            ("/keys", Some(keys)) => {
                self.key_fetches += 1;
                let mut keys: Vec<Value> = keys.iter().map(|key| json!(key)).collect();
                keys.push(json!({"kty": "from the future"}));
                (200, json!({"keys": keys}))
            }
            _ => (404, Value::Null),
        };
        let response = http::Response::builder().status(status);
        response.body(body.to_string().into_bytes()).unwrap()
    }

    fn rejection(&mut self, token: &str) -> Rejection {
        self.check(token).unwrap_err()
    }
}

fn at(seconds: u64) -> Time {
    Time::EPOCH + Duration::from_secs(seconds)
}

fn ec_key(pem: &str, id: &str) -> Jwk {
    let key = EncodingKey::from_ec_pem(pem.as_bytes()).unwrap();
    let mut key = Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap();
    key.common.key_id = Some(id.to_owned());
    key
}

/// Valid claims with `changes`, in which null removes a claim.
fn claims(changes: Value) -> Value {
    let mut claims = json!({"iss": ISSUER, "aud": RESOURCE, "sub": "alice", "exp": START + 3600});
    let members = claims.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    claims
}

fn signed(pem: &str, id: &str, changes: Value) -> String {
    let key = PrivateKey::from_pem(pem, "ES256").unwrap().id(id);
    key.sign(&claims(changes)).unwrap()
}

fn token(changes: Value) -> String {
    signed(EC, "one", changes)
}

fn claims_of(caller: &Caller) -> &Claims {
    caller.extension.as_ref().unwrap().downcast_ref().unwrap()
}

#[test]
fn a_valid_token_gives_its_subject_claims_and_expiry() {
    let token = token(json!({"scope": "read write", "azp": "app", "team": 7}));
    let caller = World::new().check(&token).unwrap();
    assert_eq!(caller.principal.as_deref(), Some("alice"));
    assert_eq!(caller.expires_at, Some(at(START + 3600)));
    let claims = claims_of(&caller);
    assert_eq!(claims.scopes(), &Scopes::parse("write read"));
    assert_eq!(claims.client_id(), Some("app"));
    assert_eq!(claims.get("team"), Some(&json!(7)));
}

#[test]
fn rsa_and_edwards_keys_work() {
    let (rsa, ed) = (include_str!("keys/rsa.pem"), include_str!("keys/ed.pem"));
    for (pem, key, algorithm) in [
        (rsa, EncodingKey::from_rsa_pem(rsa.as_bytes()), "RS256"),
        (rsa, EncodingKey::from_rsa_pem(rsa.as_bytes()), "PS256"),
        (ed, EncodingKey::from_ed_pem(ed.as_bytes()), "EdDSA"),
    ] {
        let mut world = World::new();
        let public = Jwk::from_encoding_key(&key.unwrap(), algorithm.parse().unwrap());
        world.keys.as_mut().unwrap().push(public.unwrap());
        let token = PrivateKey::from_pem(pem, algorithm)
            .unwrap()
            .sign(&claims(json!({})));
        assert!(world.check(&token.unwrap()).is_ok(), "{algorithm}");
    }
}

#[test]
fn an_expired_token_is_refused() {
    assert_eq!(
        World::new().rejection(&token(json!({"exp": START}))),
        Rejection::Expired
    );
}

#[test]
fn a_token_is_verified_once_and_still_expires() {
    let mut world = World::new();
    let token = token(json!({"exp": START + 10}));
    assert!(world.check(&token).is_ok() && world.check(&token).is_ok());
    world.now = at(START + 10);
    assert_eq!(world.rejection(&token), Rejection::Expired);
    assert_eq!(world.verifications, 1);
}

#[test]
fn an_unsigned_token_is_refused() {
    let encode = |part: Value| URL_SAFE_NO_PAD.encode(part.to_string());
    for (algorithm, expected) in [
        ("none", Rejection::Algorithm),
        ("ES256", Rejection::Signature),
    ] {
        let header = encode(json!({"alg": algorithm, "kid": "one"}));
        let token = format!("{header}.{}.", encode(claims(json!({}))));
        assert_eq!(World::new().rejection(&token), expected);
    }
}

#[test]
fn no_change_to_a_known_token_passes() {
    let mut world = World::new();
    let token = token(json!({}));
    assert!(world.check(&token).is_ok());
    for index in 0..token.len() {
        let mut changed = token.clone().into_bytes();
        changed[index] = if changed[index] == b'A' { b'B' } else { b'A' };
        assert!(world.check(str::from_utf8(&changed).unwrap()).is_err());
        assert!(world.check(&token[..index]).is_err());
    }
}

#[test]
fn a_token_signed_with_the_public_key_as_a_secret_is_refused() {
    let secret = EncodingKey::from_secret(json!(ec_key(EC, "one")).to_string().as_bytes());
    let header = Header::new(Algorithm::HS256);
    let token = jsonwebtoken::encode(&header, &claims(json!({})), &secret.unwrap());
    assert_eq!(
        World::new().rejection(&token.unwrap()),
        Rejection::Algorithm
    );
}

#[test]
fn a_jwt_of_another_kind_is_refused() {
    let key = EncodingKey::from_ec_pem(EC.as_bytes()).unwrap();
    for (token_type, is_accepted) in [
        (None, true),
        (Some("JWT"), true),
        (Some("at+JWT"), true),
        (Some("application/at+jwt"), true),
        (Some("application/okta-internal-at+jwt"), true),
        (Some("logout+jwt"), false),
        (Some("application/secevent+JWT"), false),
    ] {
        let mut header = Header::new(Algorithm::ES256);
        header.typ = token_type.map(str::to_owned);
        let token = jsonwebtoken::encode(&header, &claims(json!({})), &key).unwrap();
        let rejection = World::new().check(&token).err();
        let expected = (!is_accepted).then_some(Rejection::NotAccessToken);
        assert_eq!(rejection, expected, "{token_type:?}");
    }
}

#[test]
fn a_token_signed_by_another_key_is_refused() {
    let token = signed(OTHER_EC, "one", json!({}));
    assert_eq!(World::new().rejection(&token), Rejection::Signature);
}

#[test]
fn a_token_for_another_audience_is_refused() {
    for audience in [
        json!("https://bank.example/mcp"),
        json!("https://notes.example"),
        json!(["https://notes.example/mcp2"]),
        json!(null),
    ] {
        let token = token(json!({"aud": audience}));
        assert_eq!(World::new().rejection(&token), Rejection::Audience);
    }
}

#[test]
fn the_audience_may_be_written_as_clients_and_issuers_write_it() {
    let mut config = Config::new(RESOURCE, ISSUER);
    config.audiences.push("api://notes".to_owned());
    let mut world = World::with(config);
    for audience in [
        json!(["x", RESOURCE]),
        json!("HTTPS://NOTES.example/mcp/"),
        json!("api://notes"),
    ] {
        assert!(world.check(&token(json!({"aud": audience}))).is_ok());
    }
}

#[test]
fn a_token_from_another_issuer_is_refused() {
    for issuer in [json!("https://other.example"), json!([ISSUER]), json!(null)] {
        let token = token(json!({"iss": issuer}));
        assert_eq!(World::new().rejection(&token), Rejection::Issuer);
    }
}

#[test]
fn other_faulty_claims_are_refused() {
    for (changes, expected) in [
        (json!({"exp": null}), Rejection::MissingClaim("exp")),
        (json!({"exp": "never"}), Rejection::MissingClaim("exp")),
        (json!({"sub": null}), Rejection::MissingClaim("sub")),
        (json!({"nbf": START + 600}), Rejection::NotYetValid),
        (json!({"cnf": {"jkt": "x"}}), Rejection::SenderConstrained),
    ] {
        assert_eq!(World::new().rejection(&token(changes)), expected);
    }
}

#[test]
fn a_new_key_is_fetched_at_once() {
    for id in ["two", "one"] {
        let mut world = World::new();
        world.check(&token(json!({}))).unwrap();
        world.keys = Some(vec![ec_key(OTHER_EC, id)]);
        assert!(world.check(&signed(OTHER_EC, id, json!({}))).is_ok());
    }
}

#[test]
fn a_withdrawn_key_stops_working_even_for_a_known_token() {
    let mut world = World::new();
    let token = token(json!({}));
    world.check(&token).unwrap();
    world.keys = Some(vec![ec_key(OTHER_EC, "two")]);
    world.now = at(START + 300);
    assert_eq!(world.rejection(&token), Rejection::UnknownKey);
}

#[test]
fn unknown_keys_cause_a_bounded_number_of_fetches() {
    let mut world = World::new();
    let token = signed(OTHER_EC, "made up", json!({}));
    for second in 0..=60 {
        world.now = at(START + second);
        assert_eq!(world.rejection(&token), Rejection::UnknownKey);
    }
    assert_eq!(world.key_fetches, 3 + 60 / 5);
}

#[test]
fn while_the_issuer_is_down_old_keys_work_and_no_client_is_blamed() {
    let mut world = World::new();
    let keys = world.keys.take();
    assert_eq!(world.rejection(&token(json!({}))), Rejection::Unavailable);
    world.keys = keys;
    assert!(world.check(&token(json!({}))).is_ok());
    world.keys = None;
    world.now = at(START + 1000);
    assert!(world.check(&token(json!({"sub": "bob"}))).is_ok());
}

#[test]
fn a_broad_scope_implies_narrow_ones() {
    let mut config = Config::new(RESOURCE, ISSUER);
    config.scopes = Scopes::parse("read");
    config.implied_scopes = vec![
        ("write".to_owned(), Scopes::parse("read")),
        ("admin".to_owned(), Scopes::parse("write")),
    ];
    let mut world = World::with(config);
    assert!(world.check(&token(json!({"scp": ["admin"]}))).is_ok());
    let rejection = world.rejection(&token(json!({"scope": "other"})));
    assert_eq!(
        rejection,
        Rejection::InsufficientScope(Scopes::parse("read"))
    );
}

#[test]
fn a_scope_that_oauth_does_not_allow_is_required_all_the_same() {
    let mut config = Config::new(RESOURCE, ISSUER);
    config.scopes = Scopes::parse("l\u{e4}sa\"");
    assert_eq!(config.scopes.to_string(), "l%C3%A4sa%22");
    let mut world = World::with(config);
    assert!(world.check(&token(json!({"scope": "read"}))).is_err());
    assert!(world.check(&token(json!({"scope": "l\u{e4}sa\""}))).is_ok());
}

#[test]
fn an_introspected_token_must_be_active_and_for_this_server() {
    let resource = Resource::new(Config::new(RESOURCE, ISSUER)).unwrap();
    let verdict = |changes| {
        resource
            .admit_introspected(claims(changes), at(START))
            .err()
    };
    assert_eq!(
        verdict(json!({"active": true, "iss": null, "exp": null})),
        None
    );
    assert_eq!(verdict(json!({"active": false})), Some(Rejection::Inactive));
    assert_eq!(
        verdict(json!({"active": true, "aud": null})),
        Some(Rejection::Audience)
    );
    assert_eq!(
        verdict(json!({"active": true, "iss": "x"})),
        Some(Rejection::Issuer)
    );
}

fn challenge_of(response: Response) -> (u16, Challenge) {
    let (head, _) = response.into_parts();
    let (_, challenge) = head
        .headers()
        .find(|(name, _)| *name == "www-authenticate")
        .unwrap();
    (head.status(), Challenge::parse(challenge))
}

#[test]
fn a_request_with_no_token_gets_no_error_code() {
    let resource = Resource::new(Config::new(RESOURCE, ISSUER)).unwrap();
    let code = |rejection| {
        let (_, body) = resource.refuse(&rejection).into_parts();
        let body: Value = serde_json::from_slice(&body).unwrap();
        body.get("error").cloned()
    };
    assert_eq!(code(Rejection::NoToken), None);
    assert_eq!(code(Rejection::Expired), Some(json!("invalid_token")));
}

#[test]
fn challenges_lead_to_the_metadata_and_name_the_scopes() {
    let mut config = Config::new(RESOURCE, ISSUER);
    config.scopes = Scopes::parse("read");
    let resource = Resource::new(config).unwrap();

    let (status, challenge) = challenge_of(resource.refuse(&Rejection::NoToken));
    assert_eq!((status, challenge.error), (401, None));
    let url = challenge.resource_metadata.unwrap();
    let path = url.strip_prefix("https://notes.example").unwrap();
    assert_eq!(path, "/.well-known/oauth-protected-resource/mcp");
    let (_, body) = resource
        .metadata(&RequestHead::new("GET", path, []))
        .unwrap()
        .into_parts();
    let document: Value = serde_json::from_slice(&body).unwrap();
    assert_eq!(document["resource"], RESOURCE);
    assert_eq!(document["authorization_servers"], json!([ISSUER]));
    assert!(
        resource
            .metadata(&RequestHead::new("GET", "/other", []))
            .is_none()
    );

    let (status, challenge) = challenge_of(resource.refuse(&Rejection::Signature));
    assert_eq!(
        (status, challenge.error.as_deref()),
        (401, Some("invalid_token"))
    );

    let (status, challenge) =
        challenge_of(resource.refuse(&Rejection::InsufficientScope(Scopes::parse("write"))));
    assert!(status == 403 && challenge.is_insufficient_scope());
    assert_eq!(challenge.scopes, Scopes::parse("read write"));
}

#[test]
fn an_issuer_on_plain_http_is_refused() {
    assert!(Resource::new(Config::new(RESOURCE, "http://login.example")).is_err());
}
