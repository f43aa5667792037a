//! The client's OAuth flows, against servers that say anything.

use std::time::Duration;

use mcp_session_oauth::client::{Config, Credentials, Flow, Goal, Input, Need, Saved, Step};
use mcp_session_oauth::{Challenge, Error, Fetch, Network, Secret, Time, Url, http};

use super::steps;

const SERVER: &str = "https://notes.example/mcp";
/// The most steps that a flow may take. It allows three URLs for each of two documents, three
/// redirects for each URL, and then the longest way to a token.
const MAX_STEPS: usize = 40;

/// Whatever the servers and the browser say, each flow ends, opens at most one login, and stays on the
/// public web. A refresh token goes only where it came from, and is not used again once it has been rotated.
/// No token is handed out before it is saved, or shows in `Debug` output.
///
/// Outside a flow, a step of the script starts one: `c` for the current token, `r` or `R` for a first or a
/// repeated refusal with this challenge, `i` to log in and `o` to log out. `w` waits, and `s` switches to
/// client credentials. Inside a flow, a step is the next response, as a status and a body, or the query of
/// the callback, in which `STATE` stands for the right state. `k` kills the process.
pub fn oauth(script: &[u8]) {
    let mut host = Host::default();
    let mut steps = steps(script)
        .map(|(command, bytes)| (command, String::from_utf8_lossy(bytes).into_owned()));
    while let Some((command, text)) = steps.next() {
        let need = match command {
            b'c' => Need::Current,
            b'r' | b'R' => Need::Refused {
                token: host.token.clone(),
                challenge: Challenge::parse(&text),
                is_repeat: command == b'R',
            },
            b'i' => Need::Login,
            b'o' => Need::Logout,
            b'w' => {
                host.now = host.now + Duration::from_secs(text.trim().parse().unwrap_or(60));
                continue;
            }
            b's' => {
                host.config.credentials = Some(Credentials::new("robot").secret("hidden"));
                host.config.use_client_credentials = true;
                host.store.clear();
                continue;
            }
            _ => continue,
        };
        host.run(need, &mut steps);
    }
}

#[derive(Default)]
struct Host {
    config: Config,
    now: Time,
    store: Vec<u8>,
    token: Option<Secret>,
    /// The newest refresh token, and the endpoint that gave it.
    refresh_token: Option<(String, Url)>,
    issued: u32,
}

impl Host {
    fn run(&mut self, need: Need, script: &mut impl Iterator<Item = (u8, String)>) {
        let may_log_in = matches!(need, Need::Refused { .. } | Need::Login);
        let mut logins_left = u8::from(may_log_in && !self.config.use_client_credentials);
        let goal = Goal {
            server: SERVER.parse().unwrap(),
            network: Network::Public,
            need,
            asked_at: self.now,
        };
        let saved = Saved::from_bytes(&self.store).unwrap();
        let mut flow = Flow::start(self.config.clone(), goal, saved, [1; 32], self.now);
        for _ in 0..MAX_STEPS {
            let step = flow
                .poll_step()
                .expect("the flow has neither ended nor asked for anything");
            let shown = format!("{flow:?} {step:?}");
            let newest = mark(self.issued);
            assert!(!shown.contains(&newest), "{shown}");
            let input = match step {
                Step::Save(saved) => {
                    self.store = saved.to_bytes();
                    assert_eq!(Saved::from_bytes(&self.store).unwrap(), *saved);
                    continue;
                }
                Step::Listen { .. } => Input::RedirectUri(Ok("http://127.0.0.1:1/callback".into())),
                Step::Fetch(fetch) => {
                    self.check_request(&fetch);
                    assert!(
                        flow.handle(Input::Callback(Ok(String::new())), self.now)
                            .is_err()
                    );
                    match script.next() {
                        Some((b'k', _)) => return,
                        Some((_, text)) => Input::Response(Ok(self.respond(&fetch, &text))),
                        None => Input::Response(Err(fetch.failed("the script has ended"))),
                    }
                }
                Step::Authorize(login) => {
                    assert_public(login.url());
                    logins_left = logins_left.checked_sub(1).expect("a login too many");
                    let query = login.url().query_pairs();
                    let (_, state) = query.filter(|(name, _)| name == "state").last().unwrap();
                    match script.next() {
                        Some((b'k', _)) => return,
                        Some((_, text)) => {
                            Input::Callback(Ok(format!("/?{}", text.replace("STATE", &state))))
                        }
                        None => Input::Callback(Err(Error::TimedOut)),
                    }
                }
                Step::Done(outcome) => {
                    assert!(flow.poll_step().is_none());
                    if let Ok(Some(token)) = outcome {
                        let value = serde_json::to_string(token.value.expose()).unwrap();
                        assert!(String::from_utf8_lossy(&self.store).contains(&value));
                        self.token = Some(token.value);
                    }
                    return;
                }
            };
            flow.handle(input, self.now).unwrap();
        }
        panic!("the flow does not end");
    }

    fn check_request(&self, fetch: &Fetch) {
        assert_public(fetch.url());
        let body = String::from_utf8_lossy(fetch.request().body());
        let Some(token) = body.strip_prefix("grant_type=refresh_token&refresh_token=") else {
            return;
        };
        let (newest, source) = self.refresh_token.as_ref().unwrap();
        assert_eq!(token.split('&').next().unwrap(), newest);
        assert_eq!(fetch.url(), source);
    }

    /// The body `TOKENS` stands for a good token response. For a redirect, the body is the location, and
    /// for a 401 the challenge.
    fn respond(&mut self, fetch: &Fetch, text: &str) -> http::Response<Vec<u8>> {
        let (status, body) = text.trim().split_once(' ').unwrap_or_default();
        // The checks can track only the tokens that are made below.
        let mut response =
            http::Response::new(body.replace("refresh_", "").replace('\\', "").into_bytes());
        *response.status_mut() = status.parse().unwrap_or(http::StatusCode::NOT_FOUND);
        if let Ok(value) = http::HeaderValue::try_from(body) {
            response.headers_mut().insert("location", value.clone());
            response.headers_mut().insert("www-authenticate", value);
        }
        if body == "TOKENS"
            && response.status() == 200
            && fetch.request().body().starts_with(b"grant_type")
        {
            self.issued += 1;
            let token = mark(self.issued);
            let tokens = serde_json::json!({"access_token": token, "refresh_token": token, "expires_in": 100});
            *response.body_mut() = tokens.to_string().into_bytes();
            self.refresh_token = Some((token, fetch.url().clone()));
        }
        response
    }
}

/// A token that is longer than any script, so that no script can name it.
fn mark(number: u32) -> String {
    format!("{number}{}", "t".repeat(5000))
}

fn assert_public(url: &Url) {
    assert_eq!(url.scheme(), "https");
    let host = url.host_str().unwrap().trim_matches(['[', ']']);
    assert_ne!(host, "localhost");
    match host
        .parse::<std::net::IpAddr>()
        .map(|address| address.to_canonical())
    {
        Ok(std::net::IpAddr::V4(it)) => assert!(
            !(it.is_private() || it.is_loopback() || it.is_link_local() || it.is_unspecified())
        ),
        Ok(std::net::IpAddr::V6(it)) => assert!(
            !(it.is_unique_local()
                || it.is_loopback()
                || it.is_unicast_link_local()
                || it.is_unspecified())
        ),
        Err(_) => {}
    }
}
