//! A Model Context Protocol server as a [`tower_service::Service`], for axum, hyper and the like. The host
//! brings HTTP/2, TLS and middleware; every dialect is served at whatever path the service is mounted on.
//!
//! ```no_run
#![doc = include_str!("../examples/axum.rs")]
//! ```
//!
//! Middleware names the principal by putting a [`Caller`] in the request's extensions. Handlers read any
//! other extension with [`extension`].
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `axum`, on by default | the path that a nested router strips, and the peer's address, from axum's extensions |
//! | `oauth` | the module `oauth`, for [`Builder`]'s method of that name |
//! | `websocket` | WebSocket, on HTTP/1.1 connections that hyper hands over |
//! | `validation`, on by default | the enforcement of each tool's input and output schema |
//! | `schemars` | `Tool::of`, which derives a tool's schema from the type of its arguments |

#![forbid(unsafe_code)]

mod request;
mod response;
#[cfg(feature = "websocket")]
mod websocket;

use std::convert::Infallible;
use std::fmt::Display;
use std::task::{Context, Poll};

use http::request::Parts;
#[doc(inline)]
pub use mcp_session_driver::prelude::*;
use mcp_session_driver::runtime::Runtime;
use mcp_session_tokio::Tokio;
#[cfg(feature = "oauth")]
#[doc(inline)]
pub use mcp_session_tokio::oauth;
pub use response::Body;

/// A [`Server`] as a service. Clones share it.
///
/// Dropping a response, or the future of one, counts as the client's disconnect.
#[derive(Clone, Debug)]
pub struct McpService {
    server: Server,
    routed: bool,
    #[cfg(feature = "websocket")]
    upgrades: websocket::Upgrades,
}

impl McpService {
    /// A service whose calls and timers run on the current tokio runtime. Panics outside one.
    pub fn new(server: Server) -> Self {
        Self::on(&Tokio::current(), server)
    }

    /// A service whose calls and timers run on `runtime`.
    pub fn on(runtime: &impl Runtime, server: Server) -> Self {
        server.attach(runtime);
        Self {
            server,
            routed: true,
            #[cfg(feature = "websocket")]
            upgrades: websocket::Upgrades::on(runtime.clone()),
        }
    }

    /// For a service with no router in front of it: only [`Config::paths`] are the endpoint, and the rest
    /// go to [`Builder::other_paths`]. Otherwise every request that reaches the service is for the endpoint.
    #[must_use]
    pub fn with_own_routing(self) -> Self {
        Self {
            routed: false,
            ..self
        }
    }
}

impl<B> tower_service::Service<http::Request<B>> for McpService
where
    B: http_body::Body<Error: Display> + Send + Unpin + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Result<Self::Response, Infallible>>;

    /// Always ready: past a limit, a request gets a refusal that names it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        #[cfg(feature = "websocket")]
        let connection = request
            .extensions()
            .get::<hyper::upgrade::OnUpgrade>()
            .cloned();
        let (request, mut body) = request::split(request, self.routed);
        let server = self.server.clone();
        #[cfg(feature = "websocket")]
        if request.head.wants_websocket()
            && let Some(connection) = connection
        {
            return Box::pin(self.upgrades.clone().answer(server, request, connection));
        }
        Box::pin(async move {
            let response = server.handle(request, &mut body).await;
            body.discard_rest(&server);
            Ok(response::join(response))
        })
    }
}

/// The extension of type `T` on the HTTP request that carried `message`, as middleware left it.
///
/// ```
/// use mcp_session_tower::{Call, extension};
///
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// fn tenant(call: &Call) -> Option<&str> {
///     extension(call).map(|Tenant(name)| name.as_str())
/// }
/// ```
pub fn extension<T: Send + Sync + 'static>(message: &Message) -> Option<&T> {
    message.extension::<Parts>()?.extensions.get()
}

#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;
