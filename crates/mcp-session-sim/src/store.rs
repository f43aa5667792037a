//! A store that writes when it is told to.

use std::collections::{BTreeMap, VecDeque};

use mcp_session_core::Time;
use mcp_session_core::server::{Batch, BatchId, Edit, SessionId};

use crate::ledger::Ledger;

#[derive(Default)]
pub(crate) struct Store {
    pub(crate) sessions: BTreeMap<SessionId, Vec<u8>>,
    pub(crate) expiries: BTreeMap<SessionId, Time>,
    pub(crate) waiting: VecDeque<Batch>,
    /// The latest batch that is durable, until the server has been told.
    pub(crate) unacknowledged: Option<BatchId>,
    pub(crate) failing: bool,
}

impl Store {
    /// Makes the oldest waiting batch durable. Returns whether there was one.
    pub(crate) fn write(&mut self, ledger: &mut Ledger) -> bool {
        let Some(batch) = self.waiting.pop_front() else {
            return false;
        };
        self.unacknowledged = Some(batch.id);
        for write in batch.writes {
            self.expiries
                .insert(write.session, ledger.now + write.keep_for);
            self.apply(write.session, write.edit, ledger);
        }
        true
    }

    pub(crate) fn apply(&mut self, id: SessionId, edit: Edit, ledger: &mut Ledger) {
        if let Edit::Replace(bytes) | Edit::Append(bytes) = &edit {
            if let Some(durable) = &mut ledger.durable {
                durable.extend_from_slice(bytes);
            }
            ledger.sessions[ledger.by_id[&id]].stored = true;
        }
        match edit {
            Edit::Keep => {}
            Edit::Replace(bytes) => _ = self.sessions.insert(id, bytes),
            Edit::Append(bytes) => self
                .sessions
                .get_mut(&id)
                .expect("appended to nothing")
                .extend(bytes),
            Edit::Delete => _ = self.sessions.remove(&id),
        }
    }
}
