//! An authorization server on loopback whose user consents at once, and a browser to go with it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use mcp_session_driver::oauth::{Authorization, PrivateKey, Signer, Url};
use mcp_session_driver::{RequestHead, Response, Router, Server, Value, json};

use crate::Served;

const KEY: &str = include_str!("../../../mcp-session-oauth/tests/keys/ec.pem");
const JWK: &str = include_str!("../../../mcp-session-oauth/tests/keys/ec.jwk");

pub(crate) struct Issuer {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
    _served: Served,
}

#[derive(Default)]
pub(crate) struct State {
    url: String,
    /// How many seconds a token lasts.
    pub(crate) lifetime: u64,
    pub(crate) denies: bool,
    /// The scope of each authorization request.
    pub(crate) logins: Vec<String>,
    pub(crate) issued: Vec<String>,
    /// It is rotated, and a wrong one revokes it.
    pub(crate) refresh_token: Option<String>,
}

impl Issuer {
    pub(crate) fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let served = Served::start(everything::Runtime::Tokio, |origin| {
            let mut settings = shared.lock().unwrap();
            settings.url = origin.to_owned();
            settings.lifetime = 3600;
            let state = shared.clone();
            Server::builder(everything::config(), Router::new())
                .other_paths(async move |head, body| state.lock().unwrap().answer(&head, &body))
        });
        Self {
            url: served.origin.clone(),
            state,
            _served: served,
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A token for `resource`, with no login.
    pub(crate) fn token(&self, resource: &str, scope: &str) -> String {
        self.state().sign(resource, scope)
    }
}

impl State {
    fn answer(&mut self, head: &RequestHead, body: &[u8]) -> Option<Response> {
        let url = &self.url;
        let (status, document) = match head.path() {
            "/.well-known/oauth-authorization-server" => (
                200,
                json!({
                    "issuer": url,
                    "authorization_endpoint": format!("{url}/authorize"),
                    "token_endpoint": format!("{url}/token"),
                    "registration_endpoint": format!("{url}/register"),
                    "jwks_uri": format!("{url}/keys"),
                    "code_challenge_methods_supported": ["S256"],
                }),
            ),
            "/keys" => (200, json!({"keys": [JWK.parse::<Value>().unwrap()]})),
            "/register" => (201, json!({"client_id": "registered"})),
            "/authorize" => return Some(self.authorize(&fields(head.query()))),
            "/token" => self.issue(&fields(str::from_utf8(body).unwrap())),
            _ => return None,
        };
        Some(Response::new(status).body("application/json", document.to_string()))
    }

    fn authorize(&mut self, query: &Value) -> Response {
        self.logins
            .push(query["scope"].as_str().unwrap_or_default().to_owned());
        let outcome = if self.denies {
            "error=access_denied"
        } else {
            "code=1"
        };
        let (uri, state) = (text(query, "redirect_uri"), text(query, "state"));
        Response::new(302).header("location", format!("{uri}?state={state}&{outcome}"))
    }

    fn issue(&mut self, form: &Value) -> (u16, Value) {
        let current = self.refresh_token.take();
        if form["grant_type"] == "refresh_token" && form["refresh_token"] != json!(current) {
            return (400, json!({"error": "invalid_grant"}));
        }
        let token = self.sign(text(form, "resource"), self.logins.last().unwrap());
        self.issued.push(token.clone());
        self.refresh_token = Some(format!("refresh-{}", self.issued.len()));
        let tokens = json!({
            "access_token": token,
            "refresh_token": self.refresh_token,
            "expires_in": self.lifetime,
        });
        (200, tokens)
    }

    fn sign(&self, resource: &str, scope: &str) -> String {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let claims = json!({
            "iss": self.url,
            "aud": resource,
            "sub": "alice",
            "scope": scope,
            "exp": now + self.lifetime as f64,
        });
        PrivateKey::from_pem(KEY, "ES256")
            .unwrap()
            .sign(&claims)
            .unwrap()
    }
}

fn fields(form: &str) -> Value {
    let url = Url::parse(&format!("http://localhost/?{form}")).unwrap();
    url.query_pairs().collect()
}

fn text<'a>(fields: &'a Value, name: &str) -> &'a str {
    fields[name].as_str().unwrap()
}

/// Follows the login's redirect, as a browser does. Like one, it also holds an idle connection and asks for
/// an icon.
pub(crate) fn browse(login: &Authorization) -> io::Result<()> {
    let callback = get(login.url())?
        .header("location")
        .unwrap()
        .parse::<Url>()
        .unwrap();
    let _idle = TcpStream::connect(&*callback.socket_addrs(|| None)?)?;
    assert_eq!(get(&callback.join("/favicon.ico").unwrap())?.status, 404);
    assert_eq!(
        get(&callback.join("?state=guess&code=1").unwrap())?.status,
        404
    );
    assert_eq!(get(&callback)?.status, 200);
    Ok(())
}

pub(crate) fn get(url: &Url) -> io::Result<testkit::Response> {
    let mut stream = TcpStream::connect(&*url.socket_addrs(|| None)?)?;
    let target = format!("{}?{}", url.path(), url.query().unwrap_or_default());
    let request = format!("GET {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    Ok(testkit::Response::parse(&bytes).unwrap())
}
