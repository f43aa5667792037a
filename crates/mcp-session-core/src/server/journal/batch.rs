//! What an endpoint gives a store to write.

use std::time::Duration;

use crate::server::SessionId;

/// Names a [`Batch`], for [`Endpoint::handle_commit`](crate::server::Endpoint::handle_commit).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

impl BatchId {
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// What a store has to write before the output that depends on it can go.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Give this back once every write here, and in each earlier batch, is durable or
    /// [abandoned](crate::server::Endpoint::abandon).
    pub id: BatchId,
    /// At most one for each session.
    pub writes: Vec<Write>,
}

/// A change to one session's stored copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Write {
    /// Whose copy it is.
    pub session: SessionId,
    /// What becomes of its bytes.
    pub edit: Edit,
    /// The copy expires this long from now, unless a later write says otherwise.
    pub keep_for: Duration,
    /// The endpoint has let go of the session, so after this write any other may restore it.
    pub release: bool,
}

/// What a [`Write`] does to the stored bytes.
#[derive(Clone, PartialEq, Eq)]
pub enum Edit {
    /// These bytes take the place of any that are there.
    Replace(Vec<u8>),
    /// These bytes go after those that are there.
    Append(Vec<u8>),
    /// The bytes stay as they are.
    Keep,
    /// The session has ended.
    Delete,
}

impl std::fmt::Debug for Edit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Replace(bytes) => write!(f, "Replace({} bytes)", bytes.len()),
            Self::Append(bytes) => write!(f, "Append({} bytes)", bytes.len()),
            Self::Keep => f.write_str("Keep"),
            Self::Delete => f.write_str("Delete"),
        }
    }
}
