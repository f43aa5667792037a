//! What the gate hands to the endpoint.

use super::{Accept, Gate, RequestParts, Resolution};
use crate::jsonrpc::{Envelope, Kind, Payload, Text};
use crate::resolution::{Decision, Fallbacks, SessionTable};
use crate::server::{Caller, RequestHead, SessionId};
use crate::{Json, LogLevel, Version};

/// A request that has passed the [`Gate`], for [`Endpoint::handle_request`](crate::server::Endpoint::handle_request).
#[derive(Clone, Debug)]
pub struct Admitted {
    pub(in crate::server) head: RequestHead,
    pub(in crate::server) caller: Caller,
    pub(in crate::server) accept: Accept,
    /// From `_meta` or else the header. A session's own version overrides it.
    pub(in crate::server) version: Option<Version>,
    pub(in crate::server) resolution: Resolution,
    pub(in crate::server) action: Action,
}

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "boxing the message would cost every call an allocation"
)]
pub(in crate::server) enum Action {
    Post(Post),
    Get,
    Delete,
}

#[derive(Clone, Debug)]
pub(in crate::server) struct Post {
    pub(in crate::server) payload: Payload<Text>,
    /// What a 2026-07-28 request asked for in `_meta`.
    pub(in crate::server) log_level: Option<LogLevel>,
    /// The opened `requestState`.
    pub(in crate::server) state: Option<String>,
}

impl Post {
    /// Keeps what the checks of a 2026-07-28 request have read from it.
    #[inline]
    pub(super) fn set_stateless_parts(
        &mut self,
        log_level: Option<LogLevel>,
        state: Option<String>,
    ) {
        self.log_level = log_level;
        self.state = state;
    }

    pub(in crate::server) fn first(&self) -> &Envelope<Text> {
        &self.payload.messages()[0]
    }

    pub(in crate::server) fn requests(&self) -> impl Iterator<Item = &Envelope<Text>> {
        self.payload
            .messages()
            .iter()
            .filter(|message| message.kind() == Kind::Request)
    }

    pub(in crate::server) fn is_initialize(&self) -> bool {
        is_initialize(self.first())
    }

    /// The ID under which a refusal of the whole POST is reported.
    pub(super) fn sole_request_id(&self) -> Option<Json<'_>> {
        match &self.payload {
            Payload::One(message) if message.kind() == Kind::Request => message.id(),
            _ => None,
        }
    }
}

pub(super) fn is_initialize(message: &Envelope<Text>) -> bool {
    message.kind() == Kind::Request && message.method() == "initialize"
}

impl Admitted {
    /// How the session was looked for. An endpoint adds the fallbacks that it tries.
    pub fn resolution(&self) -> &Resolution {
        &self.resolution
    }

    /// Its method, target and headers.
    pub fn head(&self) -> &RequestHead {
        &self.head
    }

    /// Who sent it.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// The JSON-RPC requests in it, each of which becomes a call. A host that limits what a caller
    /// may do looks at these before it passes the request on.
    pub fn requests(&self) -> impl Iterator<Item = &Envelope<Text>> {
        let post = match &self.action {
            Action::Post(post) => Some(post),
            Action::Get | Action::Delete => None,
        };
        post.into_iter().flat_map(Post::requests)
    }

    /// Whether this is a message from before 2026-07-28 that should have named a session, and did not.
    pub fn lacks_session(&self, gate: &Gate) -> bool {
        let expects_one = matches!(&self.action, Action::Post(post) if !post.is_initialize());
        expects_one
            && gate.config.issue_sessions
            && !self.is_stateless()
            && self.resolution.names_nothing()
    }

    /// Whether serving it may find or open a session.
    pub fn involves_session(&self, gate: &Gate) -> bool {
        let Action::Post(post) = &self.action else {
            return true;
        };
        let opens_one = gate.config.issue_sessions && post.is_initialize();
        let may_guess_one = !self.is_stateless() && !gate.config.fallbacks.is_empty();
        self.resolution.session().is_some() || opens_one || may_guess_one
    }

    /// The head, body and caller, for passing the request to another node's [`Gate::admit`].
    pub fn parts(&self) -> (&RequestHead, &[u8], &Caller) {
        let body = if let Action::Post(post) = &self.action {
            post.first().source()
        } else {
            ""
        };
        (&self.head, body.as_bytes(), &self.caller)
    }

    /// The second step of resolution.
    pub(crate) fn resolve(
        &mut self,
        sessions: &impl SessionTable<SessionId>,
        fallbacks: Fallbacks<'_>,
    ) -> Decision<SessionId> {
        let parts = RequestParts::new(&self.head, &self.caller, &self.action);
        self.resolution.decide(&parts, sessions, fallbacks)
    }

    pub(in crate::server) fn is_stateless(&self) -> bool {
        self.version.is_some_and(|version| !version.has_handshake())
    }

    pub(in crate::server) fn request_id(&self) -> Option<Json<'_>> {
        match &self.action {
            Action::Post(post) => post.sole_request_id(),
            Action::Get | Action::Delete => None,
        }
    }
}
