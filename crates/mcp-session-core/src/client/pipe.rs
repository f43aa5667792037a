//! The pipe transport: one channel that carries whole messages both ways.

use std::collections::VecDeque;

use super::message::number;
use super::protocol::{Class, Directive, Outgoing, Protocol, Serial};
use super::timing::Alarm;
use super::{
    CallId, Config, Error, Output, Reply, Request, RequestId, Revision, ServerInfo, Subscription,
    message,
};
use crate::jsonrpc::Kind;
use crate::pipe::{Incoming, Outline};
use crate::{Json, RpcError, Seed, Time};

/// A client of one server, over stdio, another byte stream or a WebSocket. It ends with its channel,
/// unless the host can start the server again: see [`Self::handle_exit`].
///
/// The host frames messages, as with [`Lines`](crate::pipe::Lines). Methods that [`Client`](super::Client)
/// has too mean the same here.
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
pub struct PipeClient {
    protocol: Protocol,
    unsent: VecDeque<(Serial, Outgoing)>,
    subscription: Option<Serial>,
    may_drop_probe: bool,
    is_closing: bool,
    is_closed: bool,
}

impl PipeClient {
    /// Starts to find what the server speaks, by probing with `server/discover`.
    pub fn new(mut config: Config, seed: Seed, now: Time) -> Self {
        // No pipe can be resumed, so a session has no advantage. Some servers also keep to the probe's era.
        if config.revision == Revision::PreferSession {
            config.revision = Revision::Newest;
        }
        config.force_http_sse = false;
        let mut client = Self {
            may_drop_probe: config.revision == Revision::Newest,
            protocol: Protocol::new(config, seed, now),
            unsent: VecDeque::new(),
            subscription: None,
            is_closing: false,
            is_closed: false,
        };
        client.protocol.is_on_pipe = true;
        client.act(now, Protocol::open);
        client
    }

    /// What the handshake found.
    pub fn server(&self) -> Option<&ServerInfo> {
        self.protocol.server.as_ref()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn deadline(&self) -> Option<Time> {
        Some(self.protocol.alarm.0).filter(|deadline| *deadline != Time::NEVER)
    }

    /// Whether [`Self::poll_send`] has something to give.
    pub fn wants_to_send(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether the host should send what is left, close the channel, and then call [`Self::handle_closed`].
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Sends a request or a notification. It ends in exactly one [`Output::Finished`].
    pub fn call(&mut self, request: Request, now: Time) -> CallId {
        self.act(now, |protocol| protocol.call(request))
    }

    /// Replaces the client's subscription.
    pub fn subscribe(&mut self, subscription: Subscription, now: Time) -> CallId {
        self.act(now, |protocol| protocol.subscribe(subscription))
    }

    /// Ends a call with [`Error::Cancelled`], and tells the server.
    pub fn cancel(&mut self, call: CallId, now: Time) {
        self.act(now, |protocol| protocol.abort(call, Error::Cancelled));
    }

    /// Answers an [`Output::Request`], and says whether the answer was still wanted.
    pub fn respond(
        &mut self,
        request: RequestId,
        answer: Result<Json<'_>, RpcError>,
        now: Time,
    ) -> bool {
        self.act(now, |protocol| protocol.respond(request, answer))
    }

    /// Cancels all calls, and starts closing.
    pub fn close(&mut self, now: Time) {
        self.act(now, |protocol| protocol.close(&Error::Closed));
    }

    /// Acts on whatever is due.
    pub fn handle_timeout(&mut self, now: Time) {
        self.act(now, |protocol| {
            protocol.alarm = Alarm(Time::NEVER);
            protocol.handle_timeout();
        });
    }

    /// Takes a message from the server. An error is only for the log: a call that the message answered has
    /// failed with it, and the pipe carries on.
    pub fn handle_message(&mut self, incoming: Incoming<'_>, now: Time) -> Result<(), Error> {
        let (error, outline) = match incoming {
            Incoming::Message(bytes) => {
                let text = simdutf8::basic::from_utf8(bytes)
                    .map_err(|_| Error::BadReply("it is not UTF-8".into()));
                match text.and_then(message::parse) {
                    Ok(payload) => {
                        payload
                            .messages()
                            .iter()
                            .for_each(|message| self.receive(message, now));
                        return Ok(());
                    }
                    Err(error) => (error, Outline::of(bytes)),
                }
            }
            Incoming::TooLarge(outline) => (
                Error::BadReply("it is larger than `max_message_bytes`".into()),
                outline,
            ),
        };
        if let Some(serial) = outline
            .id(Kind::Response)
            .and_then(|id| number(Json::trusted(&id)))
        {
            self.act(now, |protocol| protocol.settle(serial, Err(error.clone())));
        }
        Err(error)
    }

    /// Says that the server's process has ended, and asks whether to start another. If so, do that once
    /// [`Self::wants_to_send`]; if not, call [`Self::handle_closed`].
    ///
    /// A server that `crashed` after a handshake is started again, with back-off if that keeps happening. So is,
    /// once, one that ends during the first: old servers may exit at a probe that they do not know.
    pub fn handle_exit(&mut self, cause: &str, crashed: bool, now: Time) -> bool {
        let died_of_probe = self.server().is_none() && std::mem::take(&mut self.may_drop_probe);
        if self.is_closing || !(died_of_probe || crashed && self.protocol.is_ready()) {
            return false;
        }
        let unsent = std::mem::take(&mut self.unsent);
        self.act(now, |protocol| {
            protocol.undelivered_controls = 0;
            if died_of_probe {
                return protocol.open_without_probe();
            }
            let lost = Error::OutcomeUnknown(cause.into());
            protocol.lose_session(lost.clone());
            protocol
                .directives
                .retain(|directive| !matches!(directive, Directive::Cancel(_)));
            unsent
                .iter()
                .for_each(|(serial, _)| protocol.give_back(*serial, None));
            for serial in protocol.requests_in_flight() {
                protocol.settle(serial, Err(lost.clone()));
            }
        });
        true
    }

    /// Says that the channel has ended, and why. [`Output::Closed`] follows.
    pub fn handle_closed(&mut self, cause: &str, now: Time) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        if !self.is_closing && self.server().is_none() {
            self.protocol.failure = Some(Error::Unreachable(cause.into()));
        }
        let error = self
            .protocol
            .failure
            .clone()
            .unwrap_or_else(|| Error::OutcomeUnknown(cause.into()));
        self.act(now, |protocol| protocol.close(&error));
        self.unsent.clear();
        self.protocol.alarm = Alarm(Time::NEVER);
        self.protocol
            .outputs
            .push_back(Output::Closed(self.protocol.failure.take()));
    }

    /// Appends the messages that wait, each with a line feed at its end and nowhere else. Call it only when
    /// the channel can take more: until then, a call that is cancelled is never sent.
    pub fn poll_send(&mut self, out: &mut Vec<u8>, now: Time) {
        while let Some((serial, Outgoing { body, class, .. })) = self.unsent.pop_front() {
            out.extend_from_slice(&body);
            out.push(b'\n');
            if matches!(class, Class::Control | Class::Notification) {
                self.protocol.undelivered_controls -= usize::from(class == Class::Control);
                self.act(now, |protocol| protocol.settle(serial, Ok(Reply::empty())));
            }
        }
    }

    /// The next thing for the application.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.protocol.outputs.pop_front()
    }

    fn receive(&mut self, message: &message::Message, now: Time) {
        // This is how a server on a pipe closes a subscription's stream.
        let torn_down = self.subscription.filter(|&serial| {
            let named = || number(message.params()?.get("requestId")?);
            message.method() == "notifications/cancelled" && named() == Some(serial)
        });
        self.act(now, |protocol| match torn_down {
            Some(serial) => protocol.settle(serial, Ok(Reply::empty())),
            None => protocol.receive(message, None),
        });
    }

    /// Every command and input runs inside this.
    fn act<T>(&mut self, now: Time, action: impl FnOnce(&mut Protocol) -> T) -> T {
        self.protocol.now = self.protocol.now.max(now);
        let outcome = action(&mut self.protocol);
        while let Some(directive) = self.protocol.directives.pop_front() {
            match directive {
                Directive::Send(serial, message) => {
                    if message.class == Class::Subscription {
                        self.subscription = Some(serial);
                    }
                    self.unsent.push_back((serial, message));
                }
                Directive::Cancel(serial) => {
                    match self.unsent.iter().position(|(unsent, _)| *unsent == serial) {
                        Some(index) => drop(self.unsent.remove(index)),
                        None => self.protocol.send_cancellation(serial),
                    }
                }
                Directive::Close => self.is_closing = true,
                _ => {}
            }
        }
        outcome
    }
}

impl std::fmt::Debug for PipeClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PipeClient")
            .field("is_closing", &self.is_closing)
            .finish_non_exhaustive()
    }
}
