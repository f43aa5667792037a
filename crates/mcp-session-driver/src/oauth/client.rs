//! Running the client's flows: the store and its lock, requests, and the browser.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use futures_channel::oneshot;
use futures_lite::FutureExt;
use mcp_session_core::Time;
use mcp_session_core::client::{self as core, TokenRequest};
use mcp_session_oauth::client::{Flow, Goal, Input, Lookup, Need, Saved, Step, Token};
use mcp_session_oauth::http::{HeaderMap, HeaderName, HeaderValue, header};
use mcp_session_oauth::{Challenge, Error, Fetch, Fetched, Network, Secret, Url};

use super::store::StoreLock;
use super::{OAuth, POLL_INTERVAL, network_of, perform, sleep, wall_time, within};
use crate::client::prelude::{Connector, Options};
use crate::clock;
use crate::runtime::Runtime;

type Outcome = Result<Option<Token>, Error>;

/// Logs in to the server at `url` now, whatever is saved, and saves the tokens for later clients.
pub async fn log_in(runtime: impl Runtime, url: &str, options: &Options) -> Result<(), Error> {
    let source = TokenSource::new(runtime, url, options)?;
    source.meet(Need::Login).await.map(drop)
}

/// Forgets the tokens for the server at `url`, and asks their issuer to revoke them.
pub async fn log_out(runtime: impl Runtime, url: &str, options: &Options) -> Result<(), Error> {
    let source = TokenSource::new(runtime, url, options)?;
    source.meet(Need::Logout).await.map(drop)
}

/// The access token that is saved for the server at `url`, refreshed if that is due. It starts no login.
pub async fn saved_token(
    runtime: impl Runtime,
    url: &str,
    options: &Options,
) -> Result<Option<Secret>, Error> {
    let source = TokenSource::new(runtime, url, options)?;
    Ok(source.meet(Need::Current).await?.map(|token| token.value))
}

/// Turns the OAuth settings of `options`, if it has any, into the token provider of one client.
pub(crate) fn install<R: Runtime>(
    runtime: &R,
    url: &str,
    options: Options,
) -> Result<Options, core::Error> {
    if options.oauth.is_none() {
        return Ok(options);
    }
    let mut names = options.config.headers.iter().map(|(name, _)| name);
    let has_other_credentials = names.any(|name| name.eq_ignore_ascii_case("authorization"))
        || Url::parse(url).is_ok_and(|url| !url.username().is_empty());
    if has_other_credentials {
        return Ok(options.configure(|config| config.asks_for_tokens = false));
    }
    let source = TokenSource::new(runtime.clone(), url, &options)
        .map_err(|error| core::Error::Invalid(error.to_string()))?;
    Ok(options.on_token_request(move |request| source.provide(request)))
}

/// The source of one client's tokens.
struct TokenSource<R> {
    runtime: R,
    oauth: OAuth,
    server: Url,
    store_key: String,
    connector: Connector,
    /// The application's own headers. A gateway in front of the server may need them for its metadata too.
    headers: HeaderMap,
    /// The token that the client has, which is the one that a refusal is about.
    current: Mutex<Option<Secret>>,
}

impl<R: Runtime> TokenSource<R> {
    fn new(runtime: R, url: &str, options: &Options) -> Result<Arc<Self>, Error> {
        let oauth = options.oauth.clone().unwrap_or_default();
        let server = server_url(url)?;
        let mut headers = HeaderMap::new();
        for (name, value) in &options.config.headers {
            if let (Ok(name), Ok(value)) =
                (HeaderName::try_from(name), HeaderValue::try_from(value))
            {
                headers.insert(name, value);
            }
        }
        headers.remove(header::AUTHORIZATION);
        Ok(Arc::new(Self {
            runtime,
            store_key: oauth.config.store_key(&server),
            oauth,
            server,
            connector: options.timed_connector(),
            headers,
            current: Mutex::default(),
        }))
    }

    /// The client's token provider.
    async fn provide(self: Arc<Self>, request: TokenRequest) -> Result<Option<core::Token>, Error> {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let need = match request.refusals {
            0 => Need::Current,
            refusals => Need::Refused {
                token: current().clone(),
                challenge: Challenge::parse(&request.challenge.unwrap_or_default()),
                is_repeat: refusals > 1,
            },
        };
        let Some(token) = self.meet(need).await? else {
            return Ok(None);
        };
        let provided = core::Token::new(token.value.expose());
        *current() = Some(token.value);
        Ok(Some(match token.refresh_at {
            Some(time) => provided.renew_after(time - wall_time()),
            None => provided,
        }))
    }

    async fn meet(self: &Arc<Self>, need: Need) -> Outcome {
        let asked_at = wall_time();
        let saved = match self.load() {
            // A server that needs no login works even where the store does not.
            Err(_) if matches!(need, Need::Current) => return Ok(None),
            saved => saved?,
        };
        match saved.look_up(&self.oauth.config, &need, asked_at) {
            Lookup::Token(token) => return Ok(Some(token)),
            Lookup::Nothing => return Ok(None),
            Lookup::NeedsFlow => {}
        }
        // The flow is a task of its own. If it were dropped with its caller half way through a refresh, the
        // rotated refresh token would be lost, and with it the grant.
        let (mut caller, outcome) = oneshot::channel();
        let source = self.clone();
        self.runtime.spawn(async move {
            if let Some(outcome) = source
                .run_flow(need, asked_at, &mut caller)
                .await
                .transpose()
            {
                let _ = caller.send(outcome);
            }
        });
        let panicked = |_| Error::Invalid("an OAuth callback or token store panicked".to_owned());
        outcome.await.map_err(panicked)?
    }

    /// Gives `None` if the caller has left during a wait for the lock or for the user.
    async fn run_flow(
        &self,
        need: Need,
        asked_at: Time,
        caller: &mut oneshot::Sender<Outcome>,
    ) -> Result<Option<Option<Token>>, Error> {
        let network = match self.oauth.allows_private_addresses {
            true => Network::Loopback,
            false => network_of(&self.runtime, &self.connector, &self.server).await,
        };
        let Some(_lock) = while_wanted(caller, self.lock()).await.transpose()? else {
            return Ok(None);
        };
        let goal = Goal {
            server: self.server.clone(),
            network,
            need,
            asked_at,
        };
        let config = self.oauth.config.clone();
        let mut flow = Flow::start(config, goal, self.load()?, clock::seed(), wall_time());
        let mut visit = None;
        loop {
            let input = match flow.poll_step().expect("a step follows each input") {
                Step::Save(saved) => {
                    self.save(&saved)?;
                    continue;
                }
                Step::Fetch(fetch) => Input::Response(self.fetch(&fetch).await),
                Step::Listen { previous } => {
                    let prepared = self.oauth.browser.prepare(previous.as_deref())?;
                    Input::RedirectUri(Ok(visit.insert(prepared).redirect_uri().to_owned()))
                }
                Step::Authorize(login) => {
                    let visit = visit.take().expect("a login has a redirect URI");
                    match while_wanted(caller, visit.complete(&self.runtime, login)).await {
                        Some(callback) => Input::Callback(callback),
                        None => return Ok(None),
                    }
                }
                Step::Done(outcome) => return outcome.map(Some),
            };
            flow.handle(input, wall_time())
                .expect("each input answers its step");
        }
    }

    async fn fetch(&self, fetch: &Fetch) -> Fetched {
        let none = HeaderMap::new();
        let is_for_server = fetch.url().origin() == self.server.origin();
        let headers = if is_for_server { &self.headers } else { &none };
        let fetched = perform(&self.runtime, &self.connector, fetch, headers).await;
        let outcome = fetched.as_ref().map(|response| response.status().as_u16());
        tracing::debug!(request = ?fetch, ?outcome, "made an OAuth request");
        fetched
    }

    /// Waits for as long as another client's login can take.
    async fn lock(&self) -> Result<StoreLock, Error> {
        let locking = async {
            let mut has_told = false;
            loop {
                if let Some(lock) = self
                    .oauth
                    .store
                    .try_lock(&self.store_key)
                    .map_err(store_error)?
                {
                    return Ok(lock);
                }
                if !has_told && let Some(login) = self.load()?.open_login(wall_time()) {
                    tracing::info!(
                        "waiting for the login that another client opened at {}",
                        login.url()
                    );
                    has_told = true;
                }
                sleep(&self.runtime, POLL_INTERVAL).await;
            }
        };
        let patience = self
            .oauth
            .config
            .login_timeout
            .saturating_add(4 * Fetch::TIMEOUT);
        let stuck = || Error::Store("another client has it locked; end that program".to_owned());
        within(&self.runtime, patience, locking)
            .await
            .ok_or_else(stuck)?
    }

    fn load(&self) -> Result<Saved, Error> {
        let entry = self
            .oauth
            .store
            .load(&self.store_key)
            .map_err(store_error)?;
        Saved::from_bytes(&entry.unwrap_or_default())
    }

    fn save(&self, saved: &Saved) -> Result<(), Error> {
        let entry = (!saved.is_empty()).then(|| saved.to_bytes());
        let store = &self.oauth.store;
        store
            .save(&self.store_key, entry.as_deref())
            .map_err(store_error)
    }
}

/// Runs `work`, and drops it if the caller leaves first.
async fn while_wanted<T>(
    caller: &mut oneshot::Sender<Outcome>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let left = async {
        caller.cancellation().await;
        None
    };
    left.or(async { Some(work.await) }).await
}

/// A WebSocket begins as an HTTP request, and is the same resource as the HTTP URL.
fn server_url(url: &str) -> Result<Url, Error> {
    let mut url = Url::parse(url.trim())
        .map_err(|fault| Error::Invalid(format!("the server's URL is unusable: {fault}")))?;
    // These fail only for a URL with no host, which the flow refuses.
    let _ = match url.scheme() {
        "ws" => url.set_scheme("http"),
        "wss" => url.set_scheme("https"),
        _ => Ok(()),
    };
    let _ = url.set_password(None);
    let _ = url.set_username("");
    Ok(url)
}

fn store_error(error: io::Error) -> Error {
    Error::Store(error.to_string())
}
