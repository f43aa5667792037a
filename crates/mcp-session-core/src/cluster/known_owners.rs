//! Remembers which node a session was last found on.

use std::collections::BTreeMap;

use super::NodeId;
use crate::server::SessionId;

/// When this many sessions have been looked up, those that were not among them are forgotten.
const GENERATION_LEN: usize = 100_000;

/// The owners of the sessions that were lately relayed to.
///
/// An entry is only a hint, since a node declines a request for a session that it does not own.
#[derive(Debug, Default)]
pub struct KnownOwners {
    recent: BTreeMap<SessionId, NodeId>,
    older: BTreeMap<SessionId, NodeId>,
}

impl KnownOwners {
    /// Where the session was last found.
    pub fn get(&mut self, session: SessionId) -> Option<NodeId> {
        if let Some(&owner) = self.recent.get(&session) {
            return Some(owner);
        }
        let owner = self.older.remove(&session)?;
        self.insert(session, owner);
        Some(owner)
    }

    /// Notes where the session has been found.
    pub fn insert(&mut self, session: SessionId, owner: NodeId) {
        if self.recent.len() >= GENERATION_LEN {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(session, owner);
    }

    /// Forgets a hint that has turned out to be wrong.
    pub fn remove(&mut self, session: SessionId) {
        self.recent.remove(&session);
        self.older.remove(&session);
    }
}
