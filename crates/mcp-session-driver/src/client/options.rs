//! A client's settings and callbacks.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::prelude::{
    Config, Connector, Proxy, Revision, RpcError, ServerRequest, Token, TokenError, TokenOutcome,
    TokenRequest,
};
use crate::runtime::BoxFuture;

type Callback<In, Out> = Arc<dyn Fn(In) -> BoxFuture<Out> + Send + Sync>;

/// A client's settings and callbacks.
///
/// ```
/// use mcp_session_driver::client::prelude::*;
///
/// let options = Options::new()
///     .client_info("my-agent", "1.0")
///     .header("X-Tenant", "blue")
///     .configure(|config| config.log_level = Some(LogLevel::Info))
///     .on_request(json!({"roots": {}}), async |request| match request.method() {
///         "roots/list" => Ok(json!({"roots": []})),
///         method => Err(RpcError::method_not_found(method)),
///     });
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) config: Config,
    pub(super) event_backlog: usize,
    pub(super) is_unrouted: bool,
    pub(super) on_request: Option<Callback<ServerRequest, Result<Box<RawValue>, RpcError>>>,
    pub(super) token_provider: Option<Callback<TokenRequest, Result<Option<Token>, TokenError>>>,
    pub(super) connector: Connector,
    #[cfg(feature = "oauth")]
    pub(crate) oauth: Option<crate::oauth::OAuth>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            config: Config::default(),
            event_backlog: 16 << 20,
            is_unrouted: false,
            on_request: None,
            token_provider: None,
            connector: Connector::new(),
            #[cfg(feature = "oauth")]
            oauth: None,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes time-outs, limits, or any other part of the [`Config`].
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// How the application introduces itself.
    pub fn client_info(self, name: &str, version: &str) -> Self {
        self.configure(|config| config.client_info = json!({"name": name, "version": version}))
    }

    /// Which revision to speak.
    pub fn revision(self, revision: Revision) -> Self {
        self.configure(|config| config.revision = revision)
    }

    /// Adds a header to every request.
    pub fn header(self, name: &str, value: &str) -> Self {
        self.configure(|config| config.headers.push((name.into(), value.into())))
    }

    /// How many bytes of events may wait for `next_event`: 16 MiB.
    pub fn event_backlog(self, bytes: usize) -> Self {
        Self {
            event_backlog: bytes,
            ..self
        }
    }

    /// Has all outputs come from [`Client::poll_output`](super::Client::poll_output), in the order of their
    /// arrival, and none from `next_event` or [`Self::on_request`]. This is for a relay.
    pub fn unrouted(mut self) -> Self {
        self.is_unrouted = true;
        self
    }

    /// Declares `capabilities`, and answers what the server then asks: its requests, and the input
    /// requests of 2026-07-28. Each answer runs as a task, which is dropped if the server withdraws.
    pub fn on_request<F, T>(
        mut self,
        capabilities: Value,
        answer: impl FnOnce(ServerRequest) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<T, RpcError>> + Send + 'static,
        T: Serialize,
    {
        self.config.capabilities = capabilities;
        self.on_request = Some(Arc::new(move |request| {
            let answer = answer.clone()(request);
            Box::pin(async { to_raw_value(&answer.await?).map_err(RpcError::internal) })
        }));
        self
    }

    /// Gets a bearer token before the first request, and again after a 401 or a 403 for `insufficient_scope`,
    /// then with its `WWW-Authenticate` challenge. Requests wait meanwhile, and each refused one is sent once more.
    ///
    /// `provide` gives an `Option<String>`, or a `Result` as [`TokenOutcome`] lists them. Its error ends the
    /// calls that wait, as `Error::Token`.
    pub fn token_provider<F>(
        self,
        provide: impl FnOnce(Option<String>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: TokenOutcome> + Send + 'static,
    {
        self.on_token_request(move |request| provide(request.challenge))
    }

    /// Like [`Self::token_provider`], for a provider that tells a first refusal from a second. See also
    /// [`Config::token_retries`].
    pub fn on_token_request<F>(
        mut self,
        provide: impl FnOnce(TokenRequest) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: TokenOutcome> + Send + 'static,
    {
        self.config.asks_for_tokens = true;
        self.token_provider = Some(Arc::new(move |request| {
            let outcome = provide.clone()(request);
            Box::pin(async { outcome.await.into_token() })
        }));
        self
    }

    /// Logs in when the server asks for that, and keeps the token fresh. This replaces a token provider,
    /// and gives way to an `Authorization` header or a password in the URL.
    ///
    /// A failure is `Error::Token`, which holds an [`oauth::Error`](crate::oauth::Error).
    #[cfg(feature = "oauth")]
    pub fn oauth(mut self, oauth: crate::oauth::OAuth) -> Self {
        self.config.asks_for_tokens = true;
        // One request can need a refresh, then a login, and then a step up.
        self.config.token_retries = self.config.token_retries.max(3);
        self.oauth = Some(oauth);
        self
    }

    /// Replaces the way in which connections are opened, and with it any earlier proxy and TLS settings.
    pub fn connector(mut self, connector: Connector) -> Self {
        self.connector = connector;
        self
    }

    /// Chooses the proxy. By default the environment does: see [`Proxy::from_env`].
    pub fn proxy(mut self, proxy: Proxy) -> Self {
        self.connector = self.connector.proxy(proxy);
        self
    }

    /// Replaces the default TLS settings, which trust the system's certificate authorities.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: Arc<rustls::ClientConfig>) -> Self {
        self.connector = self.connector.tls(config);
        self
    }

    /// The connector, with the time-out that the [`Config`] sets.
    pub(crate) fn timed_connector(&self) -> Connector {
        self.connector.clone().timeout(self.config.connect_timeout)
    }

    /// The settings for a new client's core.
    pub(super) fn core_config(&self) -> Config {
        let mut config = self.config.clone();
        config.trace = crate::wire::is_wanted();
        config
    }
}

impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
