//! Running the resource server: the lock around its verifier, and the fetching of keys.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mcp_session_core::Time;
use mcp_session_core::server::{Caller, RequestHead, Response};
use mcp_session_oauth::http::HeaderMap;
use mcp_session_oauth::server::{Check, Config, Rejection, Resource, Verifier};
use mcp_session_oauth::{Error, Fetch};
use serde_json::Value;

use super::{POLL_INTERVAL, perform, sleep, wall_time, within};
use crate::client::net::Connector;
use crate::clock;
use crate::runtime::{BoxFuture, Runtime};
use crate::server::Protection;

type HookError = Box<dyn std::error::Error + Send + Sync>;
type Introspect = dyn Fn(String) -> BoxFuture<Result<Value, HookError>> + Send + Sync;

/// Admits the requests that have a token from one issuer. Pass it to [`Builder::oauth`](crate::Builder::oauth).
/// Clones share their keys. `R` is the runtime on which those are fetched.
pub struct ResourceServer<R> {
    resource: Arc<Resource>,
    verifier: Arc<Mutex<Verifier>>,
    connector: Arc<Connector>,
    introspect: Option<Arc<Introspect>>,
    runtime: PhantomData<fn() -> R>,
}

impl<R: Runtime + Default> ResourceServer<R> {
    /// Checks the settings. The issuer's keys are fetched when the first token comes.
    pub fn new(config: Config) -> Result<Self, Error> {
        let resource = Arc::new(Resource::new(config)?);
        let verifier = Verifier::new(resource.clone(), clock::seed())?;
        Ok(Self {
            resource,
            verifier: Arc::new(Mutex::new(verifier)),
            connector: Arc::default(),
            introspect: None,
            runtime: PhantomData,
        })
    }

    /// Reaches the issuer with these proxy and TLS settings.
    #[must_use]
    pub fn connector(mut self, connector: Connector) -> Self {
        self.connector = Arc::new(connector);
        self
    }

    /// Takes tokens that are not JWTs too. `introspect` gets each, for every request, and describes it as an
    /// introspection response does (RFC 7662): `active`, `aud` and `sub`, and any `scope` and `exp`. Its
    /// error is a 503.
    #[must_use]
    pub fn opaque_tokens<F>(
        mut self,
        introspect: impl FnOnce(String) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Value, HookError>> + Send + 'static,
    {
        self.introspect = Some(Arc::new(move |token| Box::pin(introspect.clone()(token))));
        self
    }

    /// The metadata, the challenges and the settings.
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Says who sent a request, or gives its challenge. This is for a server that takes other credentials
    /// in place of a token. It calls this from its `authenticate` hook, and does without `Builder::oauth`.
    pub async fn authenticate(&self, head: &RequestHead) -> Result<Caller, Response> {
        let verdict = match head.bearer_token() {
            Some(token) => self.verify_token(token).await,
            None => Err(Rejection::NoToken),
        };
        match verdict {
            Ok(caller) => Ok(on_server_clock(caller, wall_time(), clock::now())),
            Err(rejection) => {
                tracing::debug!("refused a token: {rejection}");
                Err(self.resource.refuse(&rejection))
            }
        }
    }

    async fn verify_token(&self, token: &str) -> Result<Caller, Rejection> {
        let mut check = self.verifier().check(token, false, wall_time());
        loop {
            check = match check {
                Check::Done(Err(Rejection::NotJwt)) => return self.introspect(token).await,
                Check::Done(verdict) => return verdict,
                Check::Verify(unverified) => {
                    let verified = unverified.verify(token, wall_time());
                    self.verifier().conclude(token, verified, wall_time())
                }
                Check::AwaitKeys(fetch) => {
                    // The box keeps this rare case out of the future that each request allocates.
                    Box::pin(self.await_keys(fetch)).await;
                    self.verifier().check(token, true, wall_time())
                }
            };
        }
    }

    async fn introspect(&self, token: &str) -> Result<Caller, Rejection> {
        let introspect = self.introspect.as_ref().ok_or(Rejection::NotJwt)?;
        let response = introspect(token.to_owned()).await.map_err(|error| {
            tracing::warn!(%error, "cannot check an opaque token");
            Rejection::Unavailable
        })?;
        self.resource.admit_introspected(response, wall_time())
    }

    async fn await_keys(&self, fetch: Option<Fetch>) {
        let runtime = R::default();
        // Other requests wait for this fetch too, so it must not end if this request's client leaves.
        if let Some(fetch) = fetch {
            runtime.spawn(self.clone().fetch_keys(runtime.clone(), fetch));
        }
        let fetched = async {
            while self.verifier().is_fetching(wall_time()) {
                sleep(&runtime, POLL_INTERVAL).await;
            }
        };
        within(&runtime, Verifier::MAX_WAIT, fetched).await;
    }

    async fn fetch_keys(self, runtime: R, first: Fetch) {
        let mut next = Some(first);
        while let Some(fetch) = next {
            let fetched = perform(&runtime, &self.connector, &fetch, &HeaderMap::new()).await;
            let progress = self.verifier().handle_response(fetched, wall_time());
            next = progress.unwrap_or_else(|error| {
                tracing::warn!("cannot get the issuer's keys: {error}");
                None
            });
        }
    }

    fn verifier(&self) -> MutexGuard<'_, Verifier> {
        self.verifier.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<R: Runtime + Default> Protection for ResourceServer<R> {
    fn recognize(&self, head: &RequestHead, now: Time) -> Option<Caller> {
        let wall = wall_time();
        let caller = self.verifier().recognize(head.bearer_token()?, wall)?;
        Some(on_server_clock(caller, wall, now))
    }

    fn verify(&self, head: RequestHead) -> BoxFuture<Result<Caller, Response>> {
        let server = self.clone();
        Box::pin(async move { server.authenticate(&head).await })
    }

    fn metadata(&self, head: &RequestHead) -> Option<Response> {
        self.resource.metadata(head)
    }
}

/// A token expires by the wall clock, and streams close by the server's, which does not follow when
/// the wall clock is set back.
fn on_server_clock(mut caller: Caller, wall: Time, now: Time) -> Caller {
    caller.expires_at = caller.expires_at.map(|expiry| now + (expiry - wall));
    caller
}

impl<R> Clone for ResourceServer<R> {
    fn clone(&self) -> Self {
        Self {
            resource: self.resource.clone(),
            verifier: self.verifier.clone(),
            connector: self.connector.clone(),
            introspect: self.introspect.clone(),
            runtime: PhantomData,
        }
    }
}

impl<R> std::fmt::Debug for ResourceServer<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResourceServer")
            .field("config", self.resource.config())
            .finish_non_exhaustive()
    }
}
