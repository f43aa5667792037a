//! A server, its authorization server and a user, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mcp_session_oauth::client::{
    Authorization, Config, Flow, Goal, Input, Need, Saved, Step, Token,
};
use mcp_session_oauth::{Challenge, Error, Fetch, Network, Time, Url, http};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub(crate) const SERVER: &str = "https://notes.example/mcp";
pub(crate) const ISSUER: &str = "https://login.example";
pub(crate) const RESOURCE_METADATA: &str =
    "https://notes.example/.well-known/oauth-protected-resource/mcp";
pub(crate) const ISSUER_METADATA: &str =
    "https://login.example/.well-known/oauth-authorization-server";
pub(crate) const TOKEN: &str = "https://login.example/token";
pub(crate) const REGISTER: &str = "https://login.example/register";

pub(crate) type Form = BTreeMap<String, String>;
pub(crate) type Outcome = Result<Option<Token>, Error>;

/// What the user does with the login page. `None` stands for the process being killed.
pub(crate) type User = fn(&Form) -> Option<Result<String, Error>>;

pub(crate) struct World {
    pub(crate) config: Config,
    pub(crate) server: &'static str,
    pub(crate) network: Network,
    pub(crate) now: Time,
    pub(crate) store: Vec<u8>,
    /// Fixed responses by URL. For a redirect, the value is its target.
    pub(crate) pages: BTreeMap<String, (u16, Value)>,
    pub(crate) user: User,
    /// The application's own, in place of a loopback port.
    pub(crate) redirect_uri: Option<&'static str>,
    pub(crate) requests: Vec<Fetch>,
    pub(crate) logins: Vec<Authorization>,
    /// The one refresh token that the issuer accepts.
    pub(crate) refresh_token: String,
    issued: u32,
    flows: u8,
}

impl World {
    pub(crate) fn new() -> Self {
        let resource = json!({
            "resource": SERVER,
            "authorization_servers": [ISSUER],
            "scopes_supported": ["read"],
        });
        let mut world = Self {
            config: Config::default(),
            server: SERVER,
            network: Network::Public,
            now: Time::EPOCH + Duration::from_secs(1_800_000_000),
            store: Vec::new(),
            pages: BTreeMap::from([(RESOURCE_METADATA.to_owned(), (200, resource))]),
            user: consent,
            redirect_uri: None,
            requests: Vec::new(),
            logins: Vec::new(),
            refresh_token: String::new(),
            issued: 0,
            flows: 0,
        };
        world.add_issuer(ISSUER);
        world
    }

    pub(crate) fn add_issuer(&mut self, issuer: &str) {
        let metadata = json!({
            "issuer": issuer,
            "authorization_endpoint": format!("{issuer}/authorize"),
            "token_endpoint": format!("{issuer}/token"),
            "registration_endpoint": format!("{issuer}/register"),
            "revocation_endpoint": format!("{issuer}/revoke"),
            "code_challenge_methods_supported": ["S256"],
        });
        let url = format!("{issuer}/.well-known/oauth-authorization-server");
        self.serve(&url, 200, metadata);
    }

    pub(crate) fn serve(&mut self, url: &str, status: u16, body: Value) {
        self.pages.insert(url.to_owned(), (status, body));
    }

    pub(crate) fn page(&mut self, url: &str) -> &mut Value {
        &mut self.pages.get_mut(url).unwrap().1
    }

    pub(crate) fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
    }

    /// The first request, which has no token, is refused.
    pub(crate) fn first_request(&mut self) -> Outcome {
        self.run(refused(None, "Bearer", false))
    }

    pub(crate) fn log_in(&mut self) -> Token {
        self.first_request().unwrap().unwrap()
    }

    pub(crate) fn run(&mut self, need: Need) -> Outcome {
        self.run_asked_at(need, self.now)
    }

    pub(crate) fn run_asked_at(&mut self, need: Need, asked_at: Time) -> Outcome {
        let goal = Goal {
            server: self.server.parse().unwrap(),
            network: self.network,
            need,
            asked_at,
        };
        self.flows += 1;
        let saved = Saved::from_bytes(&self.store)?;
        let mut flow = Flow::start(self.config.clone(), goal, saved, [self.flows; 32], self.now);
        loop {
            let input = match flow.poll_step().unwrap() {
                Step::Save(saved) => {
                    self.store = saved.to_bytes();
                    continue;
                }
                Step::Fetch(fetch) => Input::Response(Ok(self.answer(fetch))),
                Step::Listen { previous } => {
                    let free_port = format!("http://127.0.0.1:40{:02}/callback", self.flows);
                    let own = self.redirect_uri.map(str::to_owned);
                    Input::RedirectUri(Ok(own.or(previous).unwrap_or(free_port)))
                }
                Step::Authorize(login) => {
                    let query = query(&login);
                    self.logins.push(login);
                    self.wait(10);
                    match (self.user)(&query) {
                        Some(callback) => Input::Callback(callback),
                        None => return Ok(None),
                    }
                }
                Step::Done(outcome) => return outcome,
            };
            flow.handle(input, self.now).unwrap();
        }
    }

    fn answer(&mut self, fetch: Fetch) -> http::Response<Vec<u8>> {
        let (status, body) = match self.pages.get(fetch.url().as_str()) {
            Some(page) => page.clone(),
            None if fetch.url().path() == "/register" => {
                (201, json!({"client_id": format!("client-{}", self.flows)}))
            }
            None if fetch.url().path() == "/token" => self.issue(&form(&fetch)),
            None => (404, Value::Null),
        };
        self.requests.push(fetch);
        let mut response = http::Response::builder().status(status);
        match (status, body.as_str()) {
            (300..=308, Some(target)) => response = response.header("location", target),
            (401, Some(challenge)) => response = response.header("www-authenticate", challenge),
            _ => {}
        }
        response.body(body.to_string().into_bytes()).unwrap()
    }

    fn issue(&mut self, form: &Form) -> (u16, Value) {
        let is_valid = match form["grant_type"].as_str() {
            // The code is the challenge itself, so only the right verifier redeems it.
            "authorization_code" => {
                form["code"] == URL_SAFE_NO_PAD.encode(Sha256::digest(&form["code_verifier"]))
            }
            "refresh_token" => form["refresh_token"] == self.refresh_token,
            _ => true,
        };
        if !is_valid {
            return (400, json!({"error": "invalid_grant"}));
        }
        self.issued += 1;
        let mut tokens = json!({
            "access_token": format!("access-{}", self.issued),
            "token_type": "Bearer",
            "expires_in": 3600,
        });
        if form["grant_type"] != "client_credentials" {
            self.refresh_token = format!("refresh-{}", self.issued);
            tokens["refresh_token"] = json!(self.refresh_token);
        }
        (200, tokens)
    }

    pub(crate) fn requests_to(&self, url: &str) -> Vec<&Fetch> {
        let requests = self.requests.iter();
        requests
            .filter(|fetch| fetch.url().as_str() == url)
            .collect()
    }

    pub(crate) fn last_login(&self) -> Form {
        query(self.logins.last().unwrap())
    }
}

pub(crate) fn refused(token: Option<&Token>, challenge: &str, is_repeat: bool) -> Need {
    Need::Refused {
        token: token.map(|token| token.value.clone()),
        challenge: Challenge::parse(challenge),
        is_repeat,
    }
}

pub(crate) fn consent(query: &Form) -> Option<Result<String, Error>> {
    callback(query, "")
}

pub(crate) fn callback(query: &Form, extra: &str) -> Option<Result<String, Error>> {
    let (state, code) = (&query["state"], &query["code_challenge"]);
    Some(Ok(format!("/callback?state={state}&code={code}{extra}")))
}

pub(crate) fn form(fetch: &Fetch) -> Form {
    let pairs = url::form_urlencoded::parse(fetch.request().body());
    pairs.into_owned().collect()
}

fn query(login: &Authorization) -> Form {
    Url::query_pairs(login.url()).into_owned().collect()
}

pub(crate) fn text(outcome: Outcome) -> String {
    outcome.unwrap().unwrap().value.expose().to_owned()
}
