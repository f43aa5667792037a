//! The session as HTTP sees it: what each request must say of it, and where POSTs go.

use ureq_proto::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use crate::{Dialect, Version};

pub(super) const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");

/// Each exchange keeps a copy of the session that it belongs to.
#[derive(Clone)]
pub(super) struct Session {
    /// Counts sessions, so that a late 404 is not taken for news of the next one.
    number: u64,
    dialect: Dialect,
    version: Option<Version>,
    id: Option<HeaderValue>,
    /// Where an HTTP+SSE session takes POSTs, once its stream has said.
    endpoint: Option<Uri>,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            number: 0,
            dialect: Dialect::Sessionless,
            version: None,
            id: None,
            endpoint: None,
        }
    }
}

impl Session {
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.number == other.number
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(super) fn id(&self) -> Option<&HeaderValue> {
        self.id.as_ref()
    }

    pub(super) fn endpoint(&self) -> Option<&Uri> {
        self.endpoint.as_ref()
    }

    /// Whether requests name it, so that the server can fail to know it.
    pub(super) fn is_named(&self) -> bool {
        self.id.is_some() || self.dialect == Dialect::HttpSse
    }

    pub(super) fn write_headers(&self, headers: &mut HeaderMap) {
        if let Some(version) = self.version {
            headers.insert(PROTOCOL_VERSION, HeaderValue::from_static(version.as_str()));
        }
        if let Some(id) = &self.id {
            headers.insert(SESSION_ID, id.clone());
        }
    }

    pub(super) fn begin(&mut self, dialect: Dialect) {
        self.dialect = dialect;
    }

    pub(super) fn set_id(&mut self, id: HeaderValue) {
        self.id = Some(id);
    }

    pub(super) fn set_endpoint(&mut self, endpoint: Uri) {
        self.endpoint = Some(endpoint);
    }

    pub(super) fn agree(&mut self, dialect: Dialect, version: Version) {
        self.dialect = dialect;
        self.version = Some(version);
        if dialect != Dialect::Streamable {
            self.id = None;
        }
    }

    pub(super) fn leave(&mut self) {
        *self = Self {
            number: self.number + 1,
            ..Self::default()
        };
    }
}
