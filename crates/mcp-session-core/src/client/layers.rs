//! The client that a host sees: the protocol layer over a transport.

use super::http::Http;
use super::pipe::Pipe;
use super::protocol::Protocol;
use super::saved::Saved;
use super::{
    CallId, Config, ConnectionId, Error, Forwarding, Io, Origin, Output, Request, RequestId,
    Revision, ServerInfo, Subscription, Token, TokenError, Transport, Unread,
};
use crate::entropy::Entropy;
use crate::pipe::Incoming;
use crate::{Json, RpcError, Seed, Time};

/// A client of one server, over the transport `T`. Use it as [`Client`] or [`PipeClient`].
///
/// Its methods are getters, commands, `handle_*` inputs and `poll_*` outputs. They may be called in any
/// order, and stale IDs are ignored. After a command or an input, take what the `poll_*` methods have, and
/// look at [`Self::deadline`].
pub struct ClientOver<T: ?Sized> {
    protocol: Protocol,
    transport: T,
}

/// A client of one server over HTTP, in any dialect.
pub type Client = ClientOver<Http>;

/// A client of one server over stdio, another byte stream or a WebSocket. It ends with its channel, unless
/// the host can start the server again: see [`Self::handle_exit`].
///
/// The host frames messages, as with [`Lines`](crate::pipe::Lines).
///
/// ```
/// use mcp_session_core::Time;
/// use mcp_session_core::client::{Config, Output, PipeClient};
/// use mcp_session_core::pipe::Incoming;
///
/// let (now, mut lines) = (Time::EPOCH, Vec::new());
/// let mut client = PipeClient::new(Config::default(), [7; 32], now);
/// client.poll_send(&mut lines, now);
/// assert!(lines.starts_with(br#"{"jsonrpc":"2.0","id":1,"method":"server/discover""#));
///
/// let reply = br#"{"jsonrpc":"2.0","id":1,"result":{"supportedVersions":["2026-07-28"]}}"#;
/// client.handle_message(Incoming::Message(reply), now)?;
/// assert!(matches!(client.poll_output(), Some(Output::Connected)));
/// # Ok::<(), mcp_session_core::client::Error>(())
/// ```
pub type PipeClient = ClientOver<Pipe>;

/// Either client. A reference to a [`Client`] or a [`PipeClient`] converts to one.
pub type AnyClient = ClientOver<dyn Transport>;

impl<T: Transport + ?Sized> ClientOver<T> {
    /// What the latest handshake found.
    pub fn server(&self) -> Option<&ServerInfo> {
        self.protocol.server()
    }

    /// When to call [`Self::handle_timeout`]. Nothing may turn out to be due then.
    pub fn deadline(&self) -> Option<Time> {
        let deadlines = [self.protocol.deadline(), self.transport.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Sends a request or a notification. It ends in exactly one [`Output::Finished`].
    pub fn call(&mut self, request: Request, now: Time) -> CallId {
        self.command(now, |protocol| protocol.call(request))
    }

    /// Replaces the client's subscription, and renews it from then on. It finishes like a call, once the
    /// server has agreed. The result's `notifications` is the part of it that can arrive.
    pub fn subscribe(&mut self, subscription: Subscription, now: Time) -> CallId {
        self.command(now, |protocol| protocol.subscribe(subscription))
    }

    /// Ends a call with [`Error::Cancelled`], and tells the server.
    pub fn cancel(&mut self, call: CallId, now: Time) {
        self.cancel_with_reason(call, None, now);
    }

    /// Like [`Self::cancel`], with a `reason` for `notifications/cancelled`.
    pub fn cancel_with_reason(&mut self, call: CallId, reason: Option<&str>, now: Time) {
        self.command(now, |protocol| protocol.cancel(call, reason));
    }

    /// Answers an [`Output::Request`]. It returns `false` if the answer is no longer wanted.
    pub fn respond(
        &mut self,
        request: RequestId,
        answer: Result<Json<'_>, RpcError>,
        now: Time,
    ) -> bool {
        self.command(now, |protocol| protocol.respond(request, answer))
    }

    /// Ends all calls and the session. [`Output::Closed`] follows: over HTTP within a few seconds, and on a
    /// pipe once the host has closed the channel.
    pub fn close(&mut self, now: Time) {
        self.command(now, Protocol::close);
    }

    /// Acts on whatever is due.
    pub fn handle_timeout(&mut self, now: Time) {
        // The transport goes first, since its reports can put off the time-outs of calls.
        self.input(now, T::handle_timeout);
        self.command(now, Protocol::handle_timeout);
    }

    /// The next thing for the application.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.protocol.poll_output()
    }

    fn command<R>(&mut self, now: Time, action: impl FnOnce(&mut Protocol) -> R) -> R {
        self.advance(now);
        let outcome = action(&mut self.protocol);
        self.pass_between_layers();
        outcome
    }

    fn input<R>(&mut self, now: Time, action: impl FnOnce(&mut T) -> R) -> R {
        self.advance(now);
        let outcome = action(&mut self.transport);
        self.pass_between_layers();
        outcome
    }

    fn advance(&mut self, now: Time) {
        self.protocol.advance(now);
        self.transport.advance(now);
    }

    /// Carries directives down and reports up, until neither layer has more.
    fn pass_between_layers(&mut self) {
        loop {
            if let Some(report) = self.transport.poll_report() {
                self.protocol.handle_report(report);
            } else if let Some(directive) = self.protocol.poll_directive() {
                self.transport.follow(directive);
            } else {
                return;
            }
        }
    }
}

impl ClientOver<Http> {
    /// Starts to find what the server at `url` speaks. Calls may be made at once: they wait for that.
    pub fn new(url: &str, config: Config, seed: Seed, now: Time) -> Result<Self, Error> {
        let mut client = Self::unopened(url, config, seed, now)?;
        client.command(now, Protocol::open);
        Ok(client)
    }

    /// Takes up where [`Self::save`] left off. Each call that is returned will finish: with its result if
    /// it is a task or its stream can be resumed, and otherwise with [`Error::OutcomeUnknown`].
    pub fn restore(
        saved: &[u8],
        config: Config,
        seed: Seed,
        now: Time,
    ) -> Result<(Self, Vec<CallId>), Error> {
        let Saved { http, protocol } = Saved::from_bytes(saved)?;
        let mut client = Self::unopened(&http.url, config, seed, now)?;
        let (calls, session) = client.protocol.restore(protocol);
        client.input(now, |transport| transport.restore(http, session))?;
        Ok((client, calls))
    }

    fn unopened(url: &str, config: Config, seed: Seed, now: Time) -> Result<Self, Error> {
        let mut entropy = Entropy::new(seed);
        Ok(Self {
            transport: Http::new(url, &config, entropy.draw(), now)?,
            protocol: Protocol::over_http(config, entropy.draw(), now),
        })
    }

    /// The server's URL.
    pub fn url(&self) -> String {
        self.transport.url().to_string()
    }

    /// Where to connect.
    pub fn origin(&self) -> &Origin {
        self.transport.origin()
    }

    /// The ID of the Streamable HTTP session. It is a credential.
    pub fn session_id(&self) -> Option<&str> {
        self.transport.session_id()
    }

    /// Whether the connection waits for a response. If not, an [`Io::Send`] may come for it at any time.
    pub fn expects_data(&self, connection: ConnectionId) -> bool {
        self.transport.expects_data(connection)
    }

    /// The session, the calls in flight and every stream's cursor. `unread` is what the host has taken
    /// from [`Self::poll_output`] and not yet passed on, in order.
    ///
    /// The bytes hold the URL, the IDs of the session and of tasks, and cookies: keep them as you would a password. There are
    /// none before the first handshake is done, or after closing.
    pub fn save(&self, unread: Vec<Unread>) -> Option<Vec<u8>> {
        let saved = Saved {
            http: self.transport.save(),
            protocol: self.protocol.save(unread)?,
        };
        saved.to_bytes()
    }

    /// Answers [`Output::TokenNeeded`], or replaces the token unasked.
    ///
    /// With `Ok(None)`, the requests that wait go on with the token that they had. With an error, or a token
    /// that no header can hold, they fail with [`Error::Token`].
    pub fn set_token(&mut self, token: Result<Option<Token>, TokenError>, now: Time) {
        self.input(now, |transport| transport.set_token(token));
    }

    /// Sets or removes one of [`Config::headers`], for all later requests.
    pub fn set_header(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        self.transport.set_header(name, value)
    }

    /// Says that connections go to a proxy that forwards requests, and not to the server.
    pub fn set_forwarding(&mut self, forwarding: Option<Forwarding>) {
        self.transport.set_forwarding(forwarding);
    }

    /// Says that the host has stopped reading a connection, because the application is behind, or has
    /// started again. Silence meanwhile is not held against the server.
    pub fn set_paused(&mut self, connection: ConnectionId, paused: bool, now: Time) {
        self.input(now, |transport| transport.set_paused(connection, paused));
    }

    /// A connection has opened.
    pub fn handle_connected(&mut self, connection: ConnectionId, now: Time) {
        self.input(now, |transport| transport.handle_connected(connection));
    }

    /// Bytes have arrived, split in any way.
    pub fn handle_data(&mut self, connection: ConnectionId, bytes: &[u8], now: Time) {
        let Some(mut input) = self.transport.begin_input(connection, bytes) else {
            return;
        };
        // Each message takes effect before the next is read, so it does not matter how the bytes were split.
        while self.input(now, |transport| transport.read_next(&mut input)) {}
    }

    /// A connection has ended, or could not be opened. `fault` is `None` if the server closed it in order.
    pub fn handle_closed(&mut self, connection: ConnectionId, fault: Option<&str>, now: Time) {
        self.input(now, |transport| transport.handle_closed(connection, fault));
    }

    /// The next thing to do with the network.
    pub fn poll_io(&mut self) -> Option<Io> {
        self.transport.poll_io()
    }
}

impl ClientOver<Pipe> {
    /// Starts to find what the server speaks.
    pub fn new(mut config: Config, seed: Seed, now: Time) -> Self {
        // No pipe can be resumed, so a session has no advantage. Some servers also keep to the probe's era.
        if config.revision == Revision::PreferSession {
            config.revision = Revision::Newest;
        }
        config.force_http_sse = false;
        let mut client = Self {
            transport: Pipe::new(&config),
            protocol: Protocol::over_pipe(config, seed, now),
        };
        client.command(now, Protocol::open);
        client
    }

    /// Whether [`Self::poll_send`] has something to give.
    pub fn wants_to_send(&self) -> bool {
        self.transport.wants_to_send()
    }

    /// Whether the host should send what is left, close the channel, and then call [`Self::handle_closed`].
    pub fn is_closing(&self) -> bool {
        self.transport.is_closing()
    }

    /// Takes a message from the server. An error is only for the log: a call that the message answered has
    /// failed with it, and the pipe carries on.
    pub fn handle_message(&mut self, incoming: Incoming<'_>, now: Time) -> Result<(), Error> {
        self.input(now, |transport| transport.handle_message(incoming))
    }

    /// Says that the server's process has ended, and returns whether to start another. If so, do that once
    /// [`Self::wants_to_send`]. If not, call [`Self::handle_closed`].
    ///
    /// A server that `crashed` after a handshake is started again, with back-off if that keeps happening. So is,
    /// once, one that ends during the first: old servers may exit at a probe that they do not know.
    pub fn handle_exit(&mut self, cause: &str, crashed: bool, now: Time) -> bool {
        let restarts = self.protocol.survives_exit(crashed);
        if restarts {
            self.input(now, |transport| transport.handle_restart(cause));
        }
        restarts
    }

    /// Says that the channel has ended, and why. [`Output::Closed`] follows.
    pub fn handle_closed(&mut self, cause: &str, now: Time) {
        self.input(now, |transport| transport.handle_closed(cause));
    }

    /// Appends the messages that wait, each with a line feed at its end and nowhere else. Call it only when
    /// the channel can take more: until then, a call that is cancelled is never sent.
    pub fn poll_send(&mut self, out: &mut Vec<u8>, now: Time) {
        while self.wants_to_send() {
            self.input(now, |transport| transport.write_unsent(out));
        }
    }
}

impl<T: Transport + ?Sized> std::fmt::Debug for ClientOver<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Client").field(&&self.transport).finish()
    }
}
