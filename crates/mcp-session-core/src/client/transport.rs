//! All that passes between the protocol layer and a transport: directives go down, and reports come up.
//!
//! Neither side can see the other's state. The types here are `pub` only because [`Transport`] bounds a public
//! type. Nothing outside the crate can name them.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use super::{Error, TokenRequest, Trace};
use crate::jsonrpc::Payload;
use crate::{Dialect, Time, Version};

/// Numbers each message that goes out. A request's number is its JSON-RPC ID.
pub(super) type Serial = u64;

/// Carries messages to one server and back. Only this crate implements it.
pub trait Transport: Debug {
    #[doc(hidden)]
    fn advance(&mut self, now: Time);
    #[doc(hidden)]
    fn follow(&mut self, directive: Directive);
    #[doc(hidden)]
    fn poll_report(&mut self) -> Option<Report>;
    #[doc(hidden)]
    fn deadline(&self) -> Option<Time>;
    #[doc(hidden)]
    fn handle_timeout(&mut self);
}

/// What the transport is to do.
#[derive(Debug)]
pub enum Directive {
    /// Leave the session. What follows opens a new one, in this dialect.
    Begin(Dialect),
    /// The revision is chosen.
    Agree(Dialect, Version),
    /// The handshake is done. If `listen`, open the stream for messages that belong to no call.
    Established {
        listen: bool,
    },
    Send(Serial, Outgoing),
    /// The message has its outcome.
    Forget(Serial),
    /// The request is given up. Send `notification` if the server needs it to stop working.
    Cancel {
        serial: Serial,
        notification: Vec<u8>,
    },
    /// Not even a `ping` is answered on HTTP+SSE's stream.
    StreamIsSilent,
    /// End the session, and then report [`Report::Closed`].
    Close,
}

/// What has happened on the transport. Any report on a message that has its outcome is ignored.
#[derive(Debug)]
pub enum Report {
    /// Messages have arrived, in the response to `origin` if there is one.
    Received {
        payload: Payload<Arc<str>>,
        origin: Option<Serial>,
        /// They come from a session that the client has left.
        is_stale: bool,
    },
    /// The server has taken the message.
    Delivered(Serial),
    /// The response to this `initialize` names a session.
    SessionIssued(Serial),
    /// Nothing more will come for the message.
    Failed(Serial, Error),
    /// The body that should have held the request's response has ended.
    BodyEnded(Serial),
    /// The request's POST broke on HTTP+SSE. Only its progress can show that it arrived.
    Unconfirmed(Serial),
    /// The message was never sent, and its session is gone.
    Unsent(Serial),
    /// The server refused the message unread, because it does not know the session.
    TurnedAway(Serial, Error),
    /// The session is gone. Reports on its messages follow.
    SessionLost(Error),
    /// A stream has lost messages, or may have. It is that of the request `origin`, if there is one.
    Missed {
        origin: Option<Serial>,
        count: Option<u64>,
    },
    /// The host is not reading the request's response, so its silence is not the server's fault.
    Paused(Serial),
    /// The server asked for the handshake's message to be sent again at this time.
    Postponed(Time),
    /// The listen stream's request has been written.
    ListenRequested,
    ListenOpened,
    ListenFailed(Error),
    /// Nothing is sent until [`Self::TokenAnswered`].
    TokenNeeded(TokenRequest),
    TokenAnswered,
    Trace(Trace),
    /// A pipe has ended unasked, for this cause.
    Broken(String),
    Closed,
}

/// A message to send.
#[derive(Debug)]
pub struct Outgoing {
    pub(super) body: Vec<u8>,
    pub(super) class: Class,
    /// The headers in which 2026-07-28 repeats parts of the body.
    pub(super) mirrored: Vec<(Cow<'static, str>, String)>,
}

impl Outgoing {
    pub(super) fn control(body: Vec<u8>) -> Self {
        Self {
            body,
            class: Class::Control,
            mirrored: Vec::new(),
        }
    }
}

/// What a transport must know of a message, to follow it and to handle its loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// `server/discover`.
    Probe,
    /// `initialize`.
    Initialize,
    /// `notifications/initialized`.
    Initialized,
    /// A request that must not be repeated.
    Call,
    /// The client's own `subscriptions/listen`, which it renews if the stream breaks.
    Subscription,
    /// A request about a task, which the client sends again if it breaks or goes silent.
    #[cfg_attr(not(feature = "tasks"), expect(dead_code))]
    Task,
    /// A notification that must not be repeated.
    Notification,
    /// A cancellation or an answer, which is harmless to repeat.
    Control,
}

impl Class {
    pub(super) fn has_response(self) -> bool {
        matches!(
            self,
            Self::Probe | Self::Initialize | Self::Call | Self::Subscription | Self::Task
        )
    }

    /// The handshake's messages are harmless to repeat.
    pub(super) fn is_handshake(self) -> bool {
        matches!(self, Self::Probe | Self::Initialize | Self::Initialized)
    }
}
