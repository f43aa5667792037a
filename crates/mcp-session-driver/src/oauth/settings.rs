//! A client's OAuth settings.

use std::io;
use std::sync::Arc;

use mcp_session_oauth::Scopes;
use mcp_session_oauth::client::{Authorization, Config, Credentials};

use super::browser::Browser;
use super::store::{FileStore, TokenStore};

/// How a client gets its tokens. Pass it to `Options::oauth`.
///
/// By default the client registers itself, opens the user's browser, takes the answer on a loopback port,
/// and keeps its tokens in a [`FileStore`]. A service has no user, and gives its own credentials:
///
/// ```
/// use mcp_session_driver::oauth::{Credentials, MemoryStore, OAuth};
///
/// let oauth = OAuth::new()
///     .client_credentials(Credentials::new("nightly-report").secret("its secret"))
///     .issuer("https://login.example.com")
///     .store(MemoryStore::default());
/// ```
#[derive(Clone)]
#[must_use]
pub struct OAuth {
    pub(super) config: Config,
    pub(super) store: Arc<dyn TokenStore>,
    pub(super) browser: Browser,
    pub(super) allows_private_addresses: bool,
}

impl Default for OAuth {
    fn default() -> Self {
        Self {
            config: Config::default(),
            store: Arc::new(FileStore::default()),
            browser: Browser::default(),
            allows_private_addresses: false,
        }
    }
}

impl OAuth {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes the time-out, or any other part of the [`ClientConfig`](super::ClientConfig).
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Logs users in as a client that was registered by hand.
    pub fn client(self, credentials: Credentials) -> Self {
        self.configure(|config| config.credentials = Some(credentials))
    }

    /// Acts for the client itself, with no user and no browser.
    pub fn client_credentials(self, credentials: Credentials) -> Self {
        self.client(credentials)
            .configure(|config| config.use_client_credentials = true)
    }

    /// The URL of this application's client ID metadata document, for issuers that take one.
    pub fn client_metadata_url(self, url: &str) -> Self {
        self.configure(|config| config.client_metadata_url = Some(url.to_owned()))
    }

    /// Uses no authorization server but this one, whatever a server's metadata says.
    pub fn issuer(self, issuer: &str) -> Self {
        self.configure(|config| config.issuer = Some(issuer.to_owned()))
    }

    /// Asks for these scopes, separated by spaces, in place of all those in the server's metadata.
    pub fn scopes(self, scopes: &str) -> Self {
        self.configure(|config| config.scopes = Some(Scopes::parse(scopes)))
    }

    /// Keeps tokens in `store`. Clients that act for different users need different stores.
    pub fn store(mut self, store: impl TokenStore) -> Self {
        self.store = Arc::new(store);
        self
    }

    /// Listens at exactly this loopback URL, such as `http://localhost:7777/callback`, for an issuer that
    /// does not let the port vary.
    pub fn redirect_uri(mut self, uri: &str) -> Self {
        self.browser.redirect_uri = Some(uri.to_owned());
        self
    }

    /// Replaces [`open_in_browser`](super::open_in_browser). The answer still comes to the loopback port.
    /// `open` runs on a thread of its own, and its error ends the login.
    pub fn open_with(
        mut self,
        open: impl Fn(&Authorization) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.browser.open = Arc::new(open);
        self
    }

    /// Replaces both the browser and the loopback port, as a web or mobile application must. `authorize`
    /// shows the login, and gives the URL under `redirect_uri` to which the user came back. That must be
    /// HTTPS or loopback.
    pub fn authorize_with<F>(
        mut self,
        redirect_uri: &str,
        authorize: impl FnOnce(Authorization) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<String>> + Send + 'static,
    {
        self.browser.authorize = Some(Arc::new(move |login| Box::pin(authorize.clone()(login))));
        self.redirect_uri(redirect_uri)
    }

    /// Lets the metadata of a public server lead to private and loopback addresses. A hostile server can
    /// then make this client send requests into its own network.
    pub fn danger_allow_private_addresses(mut self) -> Self {
        self.allows_private_addresses = true;
        self
    }
}

impl std::fmt::Debug for OAuth {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OAuth")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
