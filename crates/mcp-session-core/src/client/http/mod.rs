//! The HTTP transport, in every dialect, and the client's public face.

mod connection;
mod credentials;
mod exchange;
pub(super) mod fields;
mod framing;
mod pool;
mod recovery;
mod response;
mod saved;
mod session;
mod single;
mod url;

use std::collections::BTreeMap;

use ureq_proto::http::Uri;

use self::credentials::Credentials;
use self::exchange::{Exchange, Link};
use self::pool::Pool;
pub use self::pool::{ConnectionId, Io};
use self::session::{Life, Route};
pub use self::single::{ResponsePiece, ResponseReader};
pub use self::url::{Forwarding, Origin};
use super::protocol::{Protocol, Serial};
use super::timing::Alarm;
use super::{
    CallId, Config, Error, Output, Request, RequestId, ServerInfo, Subscription, Token, TokenError,
    TokenRequest,
};
use crate::{Json, RpcError, Seed, Time};

/// A client of one server, over HTTP.
///
/// Its methods are getters, commands, `handle_*` inputs and `poll_*` outputs. They may be called in any
/// order, and stale IDs are ignored. After a command or an input, take what there is from
/// [`Self::poll_io`] and [`Self::poll_output`], and look at [`Self::deadline`].
pub struct Client {
    protocol: Protocol,
    origin: Origin,
    url: Uri,
    credentials: Credentials,
    pool: Pool,
    /// Boxed, because the map shifts its values at every removal.
    exchanges: BTreeMap<Serial, Box<Exchange>>,
    route: Route,
    /// Where an HTTP+SSE session takes POSTs.
    endpoint: Option<Uri>,
    life: Life,
    /// How often in a row a standing stream with no cursor was replaced for its silence.
    quiet_spells: u32,
    scratch: Vec<u8>,
}

impl Client {
    /// Starts to find what the server at `url` speaks. Calls may be made at once: they wait for that.
    pub fn new(url: &str, config: Config, seed: Seed, now: Time) -> Result<Self, Error> {
        let mut client = Self::unopened(url, config, seed, now)?;
        client.act(now, |client| client.protocol.open());
        Ok(client)
    }

    fn unopened(url: &str, config: Config, seed: Seed, now: Time) -> Result<Self, Error> {
        let (origin, url) = url::parse(url)?;
        let mut client = Self {
            credentials: Credentials::new(&config.headers)?,
            protocol: Protocol::new(config, seed, now),
            origin,
            url,
            pool: Pool::default(),
            exchanges: BTreeMap::new(),
            route: Route::default(),
            endpoint: None,
            life: Life::Open,
            quiet_spells: 0,
            scratch: Vec::new(),
        };
        if client.protocol.config.asks_for_tokens {
            client.ask_for_token(TokenRequest::default());
        }
        Ok(client)
    }

    /// The server's URL.
    pub fn url(&self) -> String {
        self.url.to_string()
    }

    /// Where to connect.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// What the latest handshake found.
    pub fn server(&self) -> Option<&ServerInfo> {
        self.protocol.server.as_ref()
    }

    /// The ID of the Streamable HTTP session. It is a credential.
    pub fn session_id(&self) -> Option<&str> {
        self.route.session_id.as_ref()?.to_str().ok()
    }

    /// When to call [`Self::handle_timeout`]. Nothing may turn out to be due then.
    pub fn deadline(&self) -> Option<Time> {
        Some(self.protocol.alarm.0).filter(|deadline| *deadline != Time::NEVER)
    }

    /// Whether the connection waits for a response. If not, a [`Io::Send`] may come for it at any time.
    pub fn expects_data(&self, connection: ConnectionId) -> bool {
        self.pool
            .connections
            .get(connection)
            .is_some_and(|it| !matches!(it.reader, framing::Reader::Idle))
    }

    /// Sends a request or a notification. It ends in exactly one [`Output::Finished`].
    pub fn call(&mut self, request: Request, now: Time) -> CallId {
        self.act(now, |client| client.protocol.call(request))
    }

    /// Replaces the client's subscription, and renews it from then on. It finishes like a call, once the
    /// server has agreed; the result's `notifications` is the part of it that can arrive.
    pub fn subscribe(&mut self, subscription: Subscription, now: Time) -> CallId {
        self.act(now, |client| client.protocol.subscribe(subscription))
    }

    /// Ends a call with [`Error::Cancelled`], and tells the server.
    pub fn cancel(&mut self, call: CallId, now: Time) {
        self.act(now, |client| client.protocol.abort(call, Error::Cancelled));
    }

    /// Answers an [`Output::Request`], and says whether the answer was still wanted.
    pub fn respond(
        &mut self,
        request: RequestId,
        answer: Result<Json<'_>, RpcError>,
        now: Time,
    ) -> bool {
        self.act(now, |client| client.protocol.respond(request, answer))
    }

    /// Answers [`Output::TokenNeeded`], or replaces the token unasked.
    ///
    /// With `Ok(None)`, the requests that wait go on with the token that they had. With an error, or a token
    /// that no header can hold, they fail with [`Error::Token`].
    pub fn set_token(&mut self, token: Result<Option<Token>, TokenError>, now: Time) {
        let outcome = token.and_then(|token| self.credentials.set_token(token, now));
        self.credentials.token_number = self.credentials.token_number.wrapping_add(1);
        self.act(now, |client| {
            if !std::mem::take(&mut client.credentials.awaits_token) {
                return;
            }
            client.protocol.restart_handshake_clock();
            match outcome {
                Ok(()) => client.release_held(),
                Err(error) => client.fail_held(&Error::Token(error)),
            }
        });
    }

    /// Says that connections go to a proxy that forwards requests, and not to the server.
    pub fn set_forwarding(&mut self, forwarding: Option<Forwarding>) {
        self.credentials.forwarding = forwarding;
    }

    /// Says that the host has stopped reading a connection, because the application is behind, or has
    /// started again. Silence meanwhile is not held against the server.
    pub fn set_paused(&mut self, connection: ConnectionId, paused: bool, now: Time) {
        self.act(now, |client| {
            if let Some(it) = client
                .pool
                .connections
                .get_mut(connection)
                .filter(|it| it.is_open)
            {
                it.is_paused = paused;
                it.owner
                    .into_iter()
                    .for_each(|serial| client.protocol.excuse_silence(serial));
                client.restart_read_clock(connection);
            }
        });
    }

    /// Ends all calls and the session. [`Output::Closed`] follows, within a few seconds.
    pub fn close(&mut self, now: Time) {
        self.act(now, |client| client.protocol.close(&Error::Closed));
    }

    /// Acts on whatever is due.
    pub fn handle_timeout(&mut self, now: Time) {
        self.act(now, |client| {
            client.protocol.alarm = Alarm(Time::NEVER);
            if client.credentials.awaits_token {
                // A person may be signing in.
                client.protocol.restart_handshake_clock();
            }
            let paused = client.pool.connections.values().filter(|it| it.is_paused);
            paused
                .filter_map(|it| it.owner)
                .for_each(|serial| client.protocol.excuse_silence(serial));
            client.protocol.handle_timeout();
            client.follow_directives();
            client.time_connections();
            let (alarm, now) = (&mut client.protocol.alarm, client.protocol.now);
            let due = client
                .exchanges
                .iter()
                .filter(|(_, exchange)| match exchange.link {
                    Link::Waiting(until) | Link::Doubted(until) => alarm.is_due(until, now),
                    Link::Held | Link::On(_) => false,
                });
            due.map(|(serial, _)| *serial)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|serial| client.wake(serial));
        });
    }

    /// The next thing to do with the network.
    pub fn poll_io(&mut self) -> Option<Io> {
        self.pool.io.pop_front()
    }

    /// The next thing for the application.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.protocol.outputs.pop_front()
    }

    /// Every command and input runs inside this.
    fn act<T>(&mut self, now: Time, action: impl FnOnce(&mut Self) -> T) -> T {
        self.protocol.now = self.protocol.now.max(now);
        let outcome = action(self);
        self.follow_directives();
        self.finish_closing();
        outcome
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("origin", &self.origin)
            .field("life", &self.life)
            .finish_non_exhaustive()
    }
}
