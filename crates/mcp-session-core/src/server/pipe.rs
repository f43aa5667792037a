//! A pipe as its host holds it.

use super::{Admitted, Caller, ExchangeId, Refusal, RequestHead, SessionId};
use crate::Time;

/// One client on a channel that carries whole messages both ways, such as stdio or a WebSocket.
///
/// A pipe is a session that lasts as long as its channel. It serves both eras at once: a request that
/// names 2026-07-28 in `_meta` stands alone, and any other belongs to the session.
///
/// Its output is an exchange with no head, whose body is one message to a line. So
/// [`Event::Output`](super::Event::Output) says when to poll it, and
/// [`handle_disconnect`](super::Endpoint::handle_disconnect) ends it.
///
/// ```
/// use std::sync::Arc;
///
/// use mcp_session_core::Time;
/// use mcp_session_core::pipe::Incoming;
/// use mcp_session_core::server::{Caller, Config, Endpoint, Gate, Output, RequestHead};
///
/// let gate = Arc::new(Gate::new(Config::new("example", "1.0.0"), [7; 32]));
/// let (mut endpoint, now) = (Endpoint::new(gate.clone(), [8; 32]), Time::EPOCH);
/// let pipe = endpoint.open_pipe(now, RequestHead::default(), Caller::default())?;
///
/// let ping = Incoming::Message(br#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#);
/// endpoint.handle_message(now, &pipe, gate.admit_message(now, &pipe, ping))?;
/// endpoint.handle_end_of_input(now, &pipe);
///
/// let mut out = Vec::new();
/// assert_eq!(endpoint.poll_pipe(now, &pipe, &mut out), Output::End);
/// assert_eq!(out, b"{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{}}\n");
/// # Ok::<(), mcp_session_core::server::Refusal>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pipe {
    pub(super) session: SessionId,
    pub(super) exchange: ExchangeId,
    pub(super) head: RequestHead,
    pub(super) caller: Caller,
    /// Since when a request has found every place for a call taken.
    full_since: Option<Time>,
}

impl Pipe {
    pub(super) fn new(
        session: SessionId,
        exchange: ExchangeId,
        head: RequestHead,
        caller: Caller,
    ) -> Self {
        Self {
            session,
            exchange,
            head,
            caller,
            full_since: None,
        }
    }

    /// Notes whether every place for a call is taken, and gives the time since which that has been so.
    pub(super) fn note_fullness(&mut self, now: Time, is_full: bool) -> Option<Time> {
        self.full_since = is_full.then(|| self.full_since.unwrap_or(now));
        self.full_since
    }

    /// Its session, which no HTTP request can name.
    pub fn session(&self) -> SessionId {
        self.session
    }

    /// The exchange that is its output.
    pub fn exchange(&self) -> ExchangeId {
        self.exchange
    }
}

/// The gate's verdict on a message from a pipe, for
/// [`Endpoint::handle_message`](super::Endpoint::handle_message). A refusal too has to be sent in its turn.
#[derive(Debug)]
pub struct PipeMessage {
    pub(super) verdict: Result<Admitted, Refusal>,
    /// The ID of a response that could not be read, so that its request need not wait.
    pub(super) unread_answer: Option<Box<str>>,
    /// What the host's own check says of a message that the gate has admitted.
    pub(super) host_verdict: Result<(), Refusal>,
}

impl PipeMessage {
    /// Lets the host's own `check` refuse a message that the gate has admitted.
    #[must_use]
    pub fn checked(mut self, check: impl FnOnce(&Admitted) -> Result<(), Refusal>) -> Self {
        if let (Ok(request), Ok(())) = (&self.verdict, &self.host_verdict) {
            self.host_verdict = check(request);
        }
        self
    }
}
