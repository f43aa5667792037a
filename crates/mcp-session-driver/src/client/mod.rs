//! The client, on any [`Runtime`]. Each adapter names it `client::Client`.

mod call;
mod channels;
mod connection;
pub mod fetch;
pub mod net;
mod options;
mod pipe;
mod queues;
mod shared;
mod state;
mod tasks;
mod token;
mod trace;
mod transport;
mod unrouted;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use mcp_session_core::client as core;
use serde::Serialize;

pub use self::call::Call;
pub use self::pipe::ChildPipes;
use self::prelude::*;
use self::shared::Shared;
use self::state::State;
use self::transport::Core;
use crate::clock;
use crate::runtime::Runtime;
use crate::spans;
pub use mcp_session_core::client::{Output, RequestId};

/// What a client's user needs besides [`Client`] and [`Call`], for adapters to re-export.
pub mod prelude {
    pub use mcp_session_core::client::{
        Attempt, CallId, Config, Content, Error, Event, HttpError, Notification, Progress, Reply,
        Request, Revision, ServerInfo, ServerRequest, Subscription, Token, TokenError,
        TokenRequest,
    };
    pub use mcp_session_core::{Dialect, Json, LogLevel, RpcError, Version};
    #[cfg(feature = "tls")]
    pub use rustls;
    pub use serde_json::{Value, json};

    pub use super::net::{ConnectError, Connector, Origin, Proxy};
    pub use super::options::Options;
    pub use super::token::TokenOutcome;
    #[cfg(feature = "oauth")]
    pub use crate::oauth::OAuth;
}

/// A connection to one server. Clones share it, and calls may run at the same time.
///
/// Dropping the last clone and the last [`Call`] closes it in the background. [`Self::close`] waits for that.
pub struct Client<R: Runtime>(Arc<Owner<R>>);

/// Background tasks hold the [`Shared`] alone, so they do not keep the session open.
struct Owner<R: Runtime>(Arc<Shared<R>>);

impl<R: Runtime> Drop for Owner<R> {
    fn drop(&mut self) {
        self.0.with(|state, now| state.core().close(now));
    }
}

impl<R: Runtime + Default> Client<R> {
    /// Connects to `url`, and finds what the server there speaks. A `ws` or `wss` URL needs the cargo feature
    /// `websocket`.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, Options::default()).await
    }

    /// Like [`Self::connect`], with settings and callbacks.
    pub async fn connect_with(url: &str, options: Options) -> Result<Self, Error> {
        Self::connect_on(R::default(), url, options).await
    }

    /// Takes up the session and streams of [`Self::save`] or [`Self::suspend`]. The calls are those whose
    /// outcome had not been taken, under their old [`Call::id`]s.
    pub fn restore(saved: &[u8], options: Options) -> Result<(Self, Vec<Call<R>>), Error> {
        Self::restore_on(R::default(), saved, options)
    }
}

impl<R: Runtime> Client<R> {
    /// Like [`Self::connect_with`], on the given runtime.
    pub async fn connect_on(runtime: R, url: &str, options: Options) -> Result<Self, Error> {
        #[cfg(feature = "oauth")]
        let options = crate::oauth::install(&runtime, url, options)?;
        if let Some((scheme, _)) = url.trim().split_once(':')
            && ["ws", "wss"]
                .iter()
                .any(|known| known.eq_ignore_ascii_case(scheme))
        {
            #[cfg(feature = "websocket")]
            return Box::pin(Self::connect_websocket(runtime, url, options)).await;
            #[cfg(not(feature = "websocket"))]
            return Err(Error::Invalid(
                "a ws or wss URL needs the cargo feature `websocket`".into(),
            ));
        }
        let core = core::Client::new(url, options.core_config(), clock::seed(), clock::now())?;
        check_tls(core.origin())?;
        let shared = Shared::start(runtime, Core::Http(Box::new(core)), options, &[]);
        Self::new(shared).connected().await
    }

    fn new(shared: Arc<Shared<R>>) -> Self {
        Self(Arc::new(Owner(shared)))
    }

    async fn connected(self) -> Result<Self, Error> {
        poll_fn(|cx| {
            let mut state = self.shared().lock();
            if state.core().server().is_some() {
                return Poll::Ready(Ok(()));
            }
            if let Some(error) = state.ending() {
                return Poll::Ready(Err(error.clone()));
            }
            state.watch(cx);
            Poll::Pending
        })
        .await?;
        Ok(self)
    }

    /// Like [`Self::restore`], on the given runtime.
    pub fn restore_on(
        runtime: R,
        saved: &[u8],
        options: Options,
    ) -> Result<(Self, Vec<Call<R>>), Error> {
        let (core, ids) =
            core::Client::restore(saved, options.core_config(), clock::seed(), clock::now())?;
        #[cfg(feature = "oauth")]
        let options = crate::oauth::install(&runtime, &core.url(), options)?;
        check_tls(core.origin())?;
        let client = Self::new(Shared::start(
            runtime,
            Core::Http(Box::new(core)),
            options,
            &ids,
        ));
        let calls = ids
            .into_iter()
            .map(|id| Call::new(client.clone(), id))
            .collect();
        Ok((client, calls))
    }

    fn shared(&self) -> &Arc<Shared<R>> {
        &self.0.0
    }

    /// The dialect, revision and capabilities that the latest handshake found.
    pub fn server(&self) -> ServerInfo {
        self.shared()
            .lock()
            .core()
            .server()
            .cloned()
            .expect("a client is handed out only once it has connected")
    }

    /// The ID of the Streamable HTTP session. It is a credential.
    pub fn session_id(&self) -> Option<String> {
        self.shared().lock().http()?.session_id().map(str::to_owned)
    }

    /// Sets or removes one of the extra headers, for all later HTTP requests. A pipe has none.
    pub fn set_header(&self, name: &str, value: Option<&str>) -> Result<(), Error> {
        match self.shared().lock().http() {
            Some(core) => core.set_header(name, value),
            None => Ok(()),
        }
    }

    /// Calls a tool. Dropping the future cancels the call.
    pub async fn call_tool(&self, name: &str, arguments: impl Serialize) -> Result<Reply, Error> {
        self.start(Request::tool(name, arguments)).finish().await
    }

    /// Calls a tool, and hands each step of its progress to `on_progress`.
    pub async fn call_tool_with_progress(
        &self,
        name: &str,
        arguments: impl Serialize,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Reply, Error> {
        let mut call = self.start(Request::tool(name, arguments).with_progress());
        while let Some(progress) = call.progress().await {
            on_progress(progress);
        }
        call.finish().await
    }

    /// Sends a request of any method, such as `prompts/get`. `()` stands for no parameters.
    pub async fn request(&self, method: &str, params: impl Serialize) -> Result<Reply, Error> {
        self.start(Request::new(method.to_owned(), params))
            .finish()
            .await
    }

    /// Gets every page of a list such as `tools/list`, and returns them as one result.
    ///
    /// It stops at a cursor that repeats. The pages together may have [`Config::max_message_bytes`].
    pub async fn list(&self, method: &str) -> Result<Reply, Error> {
        let max_bytes = self.shared().options().config.max_message_bytes;
        let mut listing = core::Listing::new(method, max_bytes);
        while let Some(request) = listing.next_request() {
            listing.push(self.start(request).finish().await?)?;
        }
        Ok(listing.finish())
    }

    /// Sends a notification of any method, and waits until the server has taken it.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> Result<(), Error> {
        self.start(Request::notification(method.to_owned(), params))
            .finish()
            .await
            .map(drop)
    }

    /// Sends `request` now, and returns the means to follow it.
    pub fn start(&self, request: Request) -> Call<R> {
        let start = self.prepare(request);
        start()
    }

    /// Returns a function that does what [`Self::start`] does, on any thread. The call's span belongs to the
    /// trace that is current here and now.
    pub fn prepare(&self, request: Request) -> impl FnOnce() -> Call<R> + Send + use<R> {
        let (request, span) = spans::of_sent(request);
        let client = self.clone();
        move || client.track(|state, now| state.call(request, span, now))
    }

    /// Replaces the client's subscription, in any dialect, and renews it after every break. The changes
    /// come from [`Self::next_event`]. It returns the part of `subscription` that this server can deliver.
    pub async fn subscribe(&self, subscription: Subscription) -> Result<Subscription, Error> {
        let reply = self
            .clone()
            .track(|state, now| state.core().subscribe(subscription, now))
            .finish()
            .await?;
        Ok(reply
            .json()
            .get("notifications")
            .and_then(|agreed| agreed.parse().ok())
            .unwrap_or_default())
    }

    fn track(self, begin: impl FnOnce(&mut State, mcp_session_core::Time) -> CallId) -> Call<R> {
        let id = self.shared().with(|state, now| {
            let id = begin(state, now);
            state.open_inbox(id);
            id
        });
        Call::new(self, id)
    }

    /// The next log message, change notification or notice; `None` once the client has closed.
    ///
    /// Nobody need call this. Past [`Options::event_backlog`] the oldest give way to an [`Event::Missed`].
    pub async fn next_event(&self) -> Option<Event> {
        poll_fn(|cx| self.shared().lock().poll_event(cx)).await
    }

    /// The session, the calls in flight, and all that has arrived but has not been taken. A client
    /// restored from it sees again whatever this one takes from now on.
    ///
    /// The bytes hold the URL, the session ID and cookies: keep them as you would a password.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        self.shared().lock().save()
    }

    /// Saves the client and stops it in one step, so that a restored one misses and repeats nothing. The
    /// session and its calls carry on at the server; here they end with [`Error::Closed`].
    pub fn suspend(&self) -> Result<Vec<u8>, Error> {
        self.shared().with(|state, now| state.suspend(now))
    }

    /// Cancels the calls in flight and ends the session, for every clone. It takes 3 s at most, or 5 s for a
    /// child process that will not exit.
    pub async fn close(&self) {
        self.shared().with(|state, now| state.core().close(now));
        poll_fn(|cx| {
            let mut state = self.shared().lock();
            if state.ending().is_some() {
                return Poll::Ready(());
            }
            state.watch(cx);
            Poll::Pending
        })
        .await;
    }
}

fn check_tls(origin: &Origin) -> Result<(), Error> {
    if origin.tls && !cfg!(feature = "tls") {
        let fault = "an https or wss URL needs the cargo feature `tls`";
        return Err(Error::Invalid(fault.into()));
    }
    Ok(())
}

impl<R: Runtime> Clone for Client<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Runtime> std::fmt::Debug for Client<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let origin = self
            .shared()
            .lock()
            .http()
            .map(|core| core.origin().clone());
        f.debug_struct("Client")
            .field("origin", &origin)
            .finish_non_exhaustive()
    }
}
