//! OAuth's resource server, for [`Server::oauth`](crate::Server::oauth).

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::server::{Caller, RequestHead, Response};
use mcp_session_oauth::server::{Check, Rejection, Verifier};
pub use mcp_session_oauth::server::{Claims, Config as ServerConfig, Resource};
pub use mcp_session_oauth::{Error, Scopes};
use mcp_session_oauth::{Fetch, Fetched, http};
use serde_json::Value;
use worker::{Context, Delay, Request, RequestInit, RequestRedirect, console_warn};

use crate::platform::{now, random, within};
use crate::{Identity, LocalFuture};

/// No request may wake another, so one that waits for another's fetch of keys looks this often.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

type Introspect = dyn Fn(String) -> LocalFuture<worker::Result<Value>>;
type SharedVerifier = (Arc<Resource>, Rc<RefCell<Verifier>>);

thread_local! {
    /// A server is made anew for each request, so the keys and the tokens that have passed are kept here.
    static VERIFIERS: RefCell<Vec<SharedVerifier>> = const { RefCell::new(Vec::new()) };
}

/// Admits the requests that have a token from one issuer. Those with equal settings share their keys,
/// for as long as the isolate lives.
pub struct ResourceServer {
    resource: Arc<Resource>,
    verifier: Rc<RefCell<Verifier>>,
    introspect: Option<Box<Introspect>>,
}

impl ResourceServer {
    /// Checks the settings. The issuer's keys are fetched when the first token comes.
    pub fn new(config: ServerConfig) -> worker::Result<Self> {
        let (resource, verifier) = shared_verifier(config).map_err(|error| error.to_string())?;
        Ok(Self {
            resource,
            verifier,
            introspect: None,
        })
    }

    /// Takes tokens that are not JWTs too. `introspect` gets each, for every request, and describes it as an
    /// introspection response does (RFC 7662): `active`, `aud` and `sub`, and any `scope` and `exp`. Its
    /// error is a 503.
    #[must_use]
    pub fn opaque_tokens<F>(
        mut self,
        introspect: impl FnOnce(String) -> F + Clone + 'static,
    ) -> Self
    where
        F: Future<Output = worker::Result<Value>> + 'static,
    {
        self.introspect = Some(Box::new(move |token| Box::pin(introspect.clone()(token))));
        self
    }

    /// The metadata, the challenges and the settings.
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Says who sent a request, or gives its challenge.
    pub(crate) async fn authenticate(
        &self,
        head: &RequestHead,
        context: &Context,
    ) -> Result<Identity, Response> {
        let verdict = match head.bearer_token() {
            Some(token) => self.verify(token, context).await,
            None => Err(Rejection::NoToken),
        };
        match verdict {
            Ok(caller) => Ok(Identity::of_token(&caller)),
            Err(rejection) => Err(self.resource.refuse(&rejection)),
        }
    }

    async fn verify(&self, token: &str, context: &Context) -> Result<Caller, Rejection> {
        let mut check = self.verifier.borrow_mut().check(token, false, now());
        loop {
            check = match check {
                Check::Done(Err(Rejection::NotJwt)) => return self.introspect(token).await,
                Check::Done(verdict) => return verdict,
                Check::Verify(unverified) => {
                    let verified = unverified.verify(token, now());
                    self.verifier.borrow_mut().conclude(token, verified, now())
                }
                Check::AwaitKeys(fetch) => {
                    // Other requests wait for this fetch too, so it must not end if this one's client leaves.
                    if let Some(fetch) = fetch {
                        context.wait_until(fetch_keys(self.verifier.clone(), fetch));
                    }
                    within(Verifier::MAX_WAIT, self.await_keys()).await;
                    self.verifier.borrow_mut().check(token, true, now())
                }
            };
        }
    }

    async fn introspect(&self, token: &str) -> Result<Caller, Rejection> {
        let introspect = self.introspect.as_ref().ok_or(Rejection::NotJwt)?;
        let response = introspect(token.to_owned()).await.map_err(|error| {
            console_warn!("cannot check an opaque token: {error}");
            Rejection::Unavailable
        })?;
        self.resource.admit_introspected(response, now())
    }

    async fn await_keys(&self) {
        while self.verifier.borrow().is_fetching(now()) {
            Delay::from(POLL_INTERVAL).await;
        }
    }
}

impl std::fmt::Debug for ResourceServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResourceServer")
            .field("config", self.resource.config())
            .finish_non_exhaustive()
    }
}

fn shared_verifier(config: ServerConfig) -> Result<SharedVerifier, Error> {
    VERIFIERS.with_borrow_mut(|known| {
        if let Some(pair) = known
            .iter()
            .find(|(resource, _)| *resource.config() == config)
        {
            return Ok(pair.clone());
        }
        let resource = Arc::new(Resource::new(config)?);
        let verifier = Verifier::new(resource.clone(), random())?;
        let pair = (resource, Rc::new(RefCell::new(verifier)));
        known.push(pair.clone());
        Ok(pair)
    })
}

async fn fetch_keys(verifier: Rc<RefCell<Verifier>>, first: Fetch) {
    let mut next = Some(first);
    while let Some(fetch) = next {
        let fetched = perform(&fetch).await;
        let progress = verifier.borrow_mut().handle_response(fetched, now());
        next = progress.unwrap_or_else(|error| {
            console_warn!("cannot get the issuer's keys: {error}");
            None
        });
    }
}

async fn perform(fetch: &Fetch) -> Fetched {
    match within(Fetch::TIMEOUT, get(fetch.url().as_str())).await {
        Some(response) => response.map_err(|error| fetch.failed(error)),
        None => Err(fetch.failed("no response in time")),
    }
}

/// The verifier asks only for documents, and checks and follows redirects itself.
async fn get(url: &str) -> worker::Result<http::Response<Vec<u8>>> {
    let mut init = RequestInit::new();
    init.with_redirect(RequestRedirect::Manual);
    init.headers.set("accept", "application/json")?;
    let request = Request::new_with_init(url, &init)?;
    let mut received = worker::Fetch::Request(request).send().await?;
    let mut response = http::Response::builder().status(received.status_code());
    if let Some(location) = received.headers().get("location")? {
        response = response.header("location", location);
    }
    let response = response.body(received.bytes().await?);
    response.map_err(|error| error.to_string().into())
}
