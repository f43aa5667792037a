//! The part of a session that handlers see.

use std::fmt;
use std::sync::Arc;

use crate::server::SessionId;
use crate::{Dialect, Json, Version};

/// What the handshake settled.
#[derive(Clone, PartialEq, Eq)]
pub struct SessionInfo {
    id: SessionId,
    principal: Option<Arc<str>>,
    dialect: Dialect,
    version: Version,
    /// The client's capabilities and then its description, in one allocation. Empty before `initialize`.
    client: Box<str>,
    capabilities_len: u32,
}

impl SessionInfo {
    pub(crate) fn new(
        id: SessionId,
        principal: Option<Arc<str>>,
        dialect: Dialect,
        version: Version,
    ) -> Self {
        Self {
            id,
            principal,
            dialect,
            version,
            client: Box::default(),
            capabilities_len: 0,
        }
    }

    /// The same session after `initialize`. `client_info` is empty if the client gave none.
    pub(super) fn initialized(
        &self,
        version: Version,
        capabilities: &str,
        client_info: &str,
    ) -> Self {
        Self {
            client: [capabilities, client_info].concat().into(),
            capabilities_len: capabilities.len() as u32,
            ..Self::new(self.id, self.principal.clone(), self.dialect, version)
        }
    }

    /// The session's ID.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Whom the session belongs to.
    pub fn principal(&self) -> Option<&str> {
        self.principal.as_deref()
    }

    /// The dialect that opened it.
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// The negotiated version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// What the client declared; `{}` before `initialize`.
    pub fn client_capabilities(&self) -> Json<'_> {
        non_empty(self.client_texts().0).unwrap_or(Json::EMPTY_OBJECT)
    }

    /// How the client described itself.
    pub fn client_info(&self) -> Option<Json<'_>> {
        non_empty(self.client_texts().1)
    }

    /// The client's capabilities and its description, each empty if it has given none.
    pub(crate) fn client_texts(&self) -> (&str, &str) {
        self.client.split_at(self.capabilities_len as usize)
    }

    /// What this adds to the session's state.
    pub(super) fn bytes(&self) -> usize {
        self.client.len() + self.principal().map_or(0, str::len)
    }
}

fn non_empty(text: &str) -> Option<Json<'_>> {
    (!text.is_empty()).then_some(Json::trusted(text))
}

impl fmt::Debug for SessionInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionInfo")
            .field("id", &self.id)
            .field("dialect", &self.dialect)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
