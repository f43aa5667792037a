//! The way to a server: names, addresses, proxies and TLS.
//!
//! Every connection of a client, for HTTP or WebSocket and on any runtime, comes from a [`Connector`].
//! It also works alone:
//!
//! ```no_run
//! use mcp_session_driver::client::net::{Connector, Origin};
//! use mcp_session_driver::runtime::Runtime;
//!
//! # async fn greet(runtime: impl Runtime) -> Result<(), Box<dyn std::error::Error>> {
//! let origin = Origin::of("https://example.com/mcp")?;
//! let mut connection = Connector::new().tunnel(&runtime, &origin).await?;
//! connection.write_all(b"HEAD /mcp HTTP/1.1\r\nHost: example.com\r\n\r\n").await?;
//! # Ok(())
//! # }
//! ```

mod addresses;
mod connection;
mod proxy;
#[cfg(feature = "tls")]
mod tls;

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use mcp_session_core::client::{Forwarding, Origin};

pub use self::connection::Connection;
pub use self::proxy::Proxy;
use self::proxy::ProxyServer;
#[cfg(feature = "websocket")]
pub(super) use self::proxy::basic_authorization;
use crate::clock;
use crate::runtime::{BoxFuture, Runtime, Socket};

type Resolver = dyn Fn(String, u16) -> BoxFuture<io::Result<Vec<SocketAddr>>> + Send + Sync;
type Dialer = dyn Fn(Origin) -> BoxFuture<io::Result<Connection>> + Send + Sync;

/// Why no connection could be opened. A step that takes too long fails with [`io::ErrorKind::TimedOut`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The host's name has no address.
    #[error("cannot resolve {host}: {cause}")]
    Name {
        /// The name.
        host: String,
        /// What the resolver said.
        cause: io::Error,
    },
    /// The host has an address that [`Connector::allow_addresses`] refuses.
    #[error("{host} is at {address}, which is not allowed")]
    Forbidden {
        /// The host, as the URL has it.
        host: String,
        /// The address.
        address: IpAddr,
    },
    /// No address took the connection.
    #[error("cannot connect to {origin}: {cause}")]
    Connect {
        /// Where it was to go.
        origin: Origin,
        /// How the last attempt failed.
        cause: io::Error,
    },
    /// The proxy is set wrongly, cannot be reached, or refused.
    #[error("the proxy {proxy} {cause}")]
    Proxy {
        /// Its address, or the variable that names it.
        proxy: String,
        /// Its answer to `CONNECT`, such as 407 for missing credentials.
        status: Option<u16>,
        /// What went wrong.
        cause: String,
    },
    /// The TLS handshake failed.
    #[error("TLS with {host} failed: {cause}")]
    Tls {
        /// The name that the certificate must have.
        host: String,
        /// What went wrong.
        cause: io::Error,
    },
}

/// Opens connections. By default it obeys the proxy variables, and trusts the system's certificate
/// authorities.
#[derive(Clone)]
#[must_use]
pub struct Connector {
    proxy: Option<Proxy>,
    timeout: Duration,
    resolver: Arc<Resolver>,
    is_allowed: Option<Arc<dyn Fn(IpAddr) -> bool + Send + Sync>>,
    dialer: Option<Arc<Dialer>>,
    #[cfg(feature = "tls")]
    tls: Option<Arc<rustls::ClientConfig>>,
}

impl Default for Connector {
    fn default() -> Self {
        Self {
            proxy: None,
            timeout: Duration::from_secs(10),
            resolver: Arc::new(|host, port| Box::pin(addresses::look_up(host, port))),
            is_allowed: None,
            dialer: None,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl Connector {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the proxy, in place of [`Proxy::from_env`].
    pub fn proxy(mut self, proxy: Proxy) -> Self {
        self.proxy = Some(proxy);
        self
    }

    /// How long all the steps of one connection may take: 10 s. A client sets this to its
    /// `Config::connect_timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Replaces the default TLS settings.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: Arc<rustls::ClientConfig>) -> Self {
        self.tls = Some(config);
        self
    }

    /// Refuses a host unless `is_allowed` accepts each of its addresses. The addresses that are checked
    /// are the ones that are connected to. A second call adds to the first.
    ///
    /// A proxy resolves names itself, so behind one the check covers what the name resolves to here, and a
    /// name that does not resolve here passes. The proxy's own address is not checked.
    pub fn allow_addresses(
        mut self,
        is_allowed: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.is_allowed.take();
        self.is_allowed = Some(Arc::new(move |address| {
            is_allowed(address) && earlier.as_ref().is_none_or(|earlier| earlier(address))
        }));
        self
    }

    /// Replaces the system's resolver. `resolve` gets a name and a port.
    pub fn resolver<F>(
        mut self,
        resolve: impl FnOnce(String, u16) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        self.resolver = Arc::new(move |host, port| Box::pin(resolve.clone()(host, port)));
        self
    }

    /// Takes each connection from `open`, in place of TCP: a Unix socket, say, or a tunnel of the
    /// application's own. TLS is still added where the URL asks for it. The proxy variables no longer apply.
    pub fn dial<F, S>(
        mut self,
        open: impl FnOnce(Origin) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: Socket,
    {
        self.proxy.get_or_insert_with(Proxy::none);
        self.dialer = Some(Arc::new(move |origin| {
            let opening = open.clone()(origin);
            Box::pin(async { Ok(Connection::new(opening.await?, None)) })
        }));
        self
    }

    /// The proxy through which `origin` is reached, if there is one.
    pub fn proxy_for(&self, origin: &Origin) -> Result<Option<Origin>, ConnectError> {
        Ok(self.proxy_server(origin)?.map(|proxy| proxy.origin))
    }

    /// Opens a connection for HTTP requests to `origin`.
    ///
    /// Most proxies tunnel only to port 443, so plain HTTP is sent to the proxy itself. Each request must
    /// then be written as [`Connection::forwarding`] says.
    pub async fn connect(
        &self,
        runtime: &impl Runtime,
        origin: &Origin,
    ) -> Result<Connection, ConnectError> {
        let attempt = Attempt::new(self, runtime);
        match self.proxy_server(origin)? {
            Some(proxy) if !origin.tls => {
                let connection = attempt.reach_proxy(&proxy, origin).await?;
                Ok(connection.with_forwarding(proxy.forwarding))
            }
            proxy => attempt.tunnel(proxy, origin).await,
        }
    }

    /// Opens a connection whose bytes reach `origin` unchanged, as a WebSocket needs.
    pub async fn tunnel(
        &self,
        runtime: &impl Runtime,
        origin: &Origin,
    ) -> Result<Connection, ConnectError> {
        let proxy = self.proxy_server(origin)?;
        Attempt::new(self, runtime).tunnel(proxy, origin).await
    }

    fn proxy_server(&self, origin: &Origin) -> Result<Option<ProxyServer>, ConnectError> {
        match &self.proxy {
            Some(proxy) => proxy.server_for(origin),
            None => Proxy::from_env().server_for(origin),
        }
    }
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connector")
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// The steps that open one connection. They share a deadline.
struct Attempt<'a, R> {
    connector: &'a Connector,
    runtime: &'a R,
    deadline: Instant,
}

impl<'a, R: Runtime> Attempt<'a, R> {
    fn new(connector: &'a Connector, runtime: &'a R) -> Self {
        Self {
            connector,
            runtime,
            deadline: clock::instant(clock::now() + connector.timeout),
        }
    }

    async fn tunnel(
        &self,
        proxy: Option<ProxyServer>,
        origin: &Origin,
    ) -> Result<Connection, ConnectError> {
        let connection = match proxy {
            None => self.reach(origin, Peer::Server).await?,
            Some(proxy) => {
                let mut connection = self.reach_proxy(&proxy, origin).await?;
                let answer = self.in_time(proxy.ask_for_tunnel(&mut connection, origin));
                proxy.check_answer(answer.await, origin)?;
                connection
            }
        };
        self.secure(connection, origin).await
    }

    async fn reach_proxy(
        &self,
        proxy: &ProxyServer,
        target: &Origin,
    ) -> Result<Connection, ConnectError> {
        if self.connector.is_allowed.is_some()
            && let Ok(addresses) = self.resolve(target).await
        {
            self.check(target, &addresses)?;
        }
        let opening = async {
            let connection = self.reach(&proxy.origin, Peer::Proxy).await?;
            self.secure(connection, &proxy.origin).await
        };
        opening.await.map_err(|error| proxy.unreachable(&error))
    }

    /// Opens a byte stream to `origin`, with no TLS.
    async fn reach(&self, origin: &Origin, peer: Peer) -> Result<Connection, ConnectError> {
        let opened = match &self.connector.dialer {
            Some(dial) => self.in_time(dial(origin.clone())).await,
            None => {
                let addresses = self.resolve(origin).await?;
                if peer == Peer::Server {
                    self.check(origin, &addresses)?;
                }
                self.in_time(addresses::race(self.runtime, addresses)).await
            }
        };
        opened.map_err(|cause| ConnectError::Connect {
            origin: origin.clone(),
            cause,
        })
    }

    async fn resolve(&self, origin: &Origin) -> Result<Vec<SocketAddr>, ConnectError> {
        if let Ok(address) = origin.host.parse() {
            return Ok(vec![SocketAddr::new(address, origin.port)]);
        }
        let lookup = (self.connector.resolver)(origin.host.clone(), origin.port);
        let cause = match self.in_time(lookup).await {
            Ok(addresses) if addresses.is_empty() => io::Error::other("it has no address"),
            Ok(addresses) => return Ok(addresses),
            Err(cause) => cause,
        };
        let host = origin.host.clone();
        Err(ConnectError::Name { host, cause })
    }

    fn check(&self, origin: &Origin, addresses: &[SocketAddr]) -> Result<(), ConnectError> {
        let Some(is_allowed) = &self.connector.is_allowed else {
            return Ok(());
        };
        for address in addresses {
            // An IPv4 address can be written as an IPv6 one.
            let address = address.ip().to_canonical();
            if !is_allowed(address) {
                let host = origin.host.clone();
                return Err(ConnectError::Forbidden { host, address });
            }
        }
        Ok(())
    }

    /// Adds TLS, if `origin` has it.
    async fn secure(
        &self,
        connection: Connection,
        origin: &Origin,
    ) -> Result<Connection, ConnectError> {
        if !origin.tls {
            return Ok(connection);
        }
        #[cfg(feature = "tls")]
        let secured = {
            let peer = connection.peer();
            let handshake = tls::connect(connection, &origin.host, self.connector.tls.clone());
            let socket = self.in_time(handshake).await;
            socket.map(|socket| Connection::new(socket, peer))
        };
        #[cfg(not(feature = "tls"))]
        let secured = Err(io::Error::other("it needs the cargo feature `tls`"));
        secured.map_err(|cause| ConnectError::Tls {
            host: origin.host.clone(),
            cause,
        })
    }

    async fn in_time<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        before(self.runtime, self.deadline, step).await
    }
}

/// What is at the other end of a TCP connection.
#[derive(PartialEq, Eq)]
enum Peer {
    Server,
    Proxy,
}

/// Runs `step`, and fails it with [`io::ErrorKind::TimedOut`] at `deadline`.
pub(crate) async fn before<T>(
    runtime: &impl Runtime,
    deadline: Instant,
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let mut step = pin!(step);
    let mut timer = pin!(runtime.sleep_until(deadline));
    poll_fn(|cx| {
        let outcome = step.as_mut().poll(cx);
        if outcome.is_ready() {
            return outcome;
        }
        let timed_out = timer.as_mut().poll(cx);
        timed_out.map(|_| Err(io::ErrorKind::TimedOut.into()))
    })
    .await
}
