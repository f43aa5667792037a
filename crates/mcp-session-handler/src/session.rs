//! A handle to one session, for what belongs to no call.

use std::sync::Arc;

use mcp_session_core::LogLevel;
use mcp_session_core::server::{AskError, EndReason, SendError, Sender, SessionId, SessionInfo};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::Host;
use crate::channel::Channel;

/// One client's session. Cloning it is cheap, and holding it does not keep the session alive.
///
/// Messages go to the client's listen stream. While that is attached, sending waits for a slow reader.
/// While it is not, they queue, and past `limits.queue_bytes` the oldest
/// become a reported gap.
#[derive(Clone)]
pub struct Session<H> {
    id: SessionId,
    channel: Channel<H>,
}

impl<H: Host> Session<H> {
    /// A handle to a session of `host`'s endpoint.
    pub fn new(host: H, id: SessionId) -> Self {
        let channel = Channel::new(host, Sender::Session(id));
        Self { id, channel }
    }

    /// The session's ID.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// What its handshake settled; `None` once it has ended.
    pub fn info(&self) -> Option<Arc<SessionInfo>> {
        let host = self.channel.host();
        host.inspect(|endpoint, _| endpoint.session(self.id).cloned())
    }

    /// Whether the client has a stream open for messages that belong to no call.
    pub fn has_listener(&self) -> bool {
        let host = self.channel.host();
        host.inspect(|endpoint, _| endpoint.has_listener(self.id))
    }

    /// Sends a log message, if the client wants this level.
    pub async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.channel.log(level, data).await
    }

    /// Sends any other notification.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> Result<(), SendError> {
        self.channel.notify(method, params).await
    }

    /// Sends the client a request, and gives its result.
    pub async fn request(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Box<RawValue>, AskError> {
        self.channel.request(method, params).await
    }

    /// The value that was attached with [`Self::set_value`]; empty if there is none.
    pub fn value(&self) -> Vec<u8> {
        let host = self.channel.host();
        host.inspect(|endpoint, _| endpoint.session_value(self.id).unwrap_or_default().to_vec())
    }

    /// Attaches a small value, which is stored with the session and ends with it.
    pub fn set_value(&self, value: &[u8]) -> Result<(), SendError> {
        let host = self.channel.host();
        host.change(|endpoint, _| endpoint.set_session_value(host.now(), self.id, value))
    }

    /// Ends the session. Its running calls are cancelled, and its client gets 404 from now on.
    pub fn close(&self) {
        let host = self.channel.host();
        host.change(|endpoint, _| endpoint.end_session(host.now(), self.id, EndReason::Closed));
    }
}

impl<H> std::fmt::Debug for Session<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(&self.id).finish()
    }
}
