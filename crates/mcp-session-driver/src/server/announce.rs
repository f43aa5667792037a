//! Telling clients of a change.

use mcp_session_core::server::Change;
use serde::{Deserialize, Serialize};

use super::{Server, stored};
use crate::clock;

/// A change, and who is to hear of it. Nodes pass this to one another.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Announcement {
    change: Change,
    /// `None` for everyone.
    principal: Option<String>,
}

impl Announcement {
    pub(super) fn new(change: &Change, principal: Option<&str>) -> Self {
        Self {
            change: change.clone(),
            principal: principal.map(Into::into),
        }
    }

    pub(super) fn make_on_every_node(&self, server: &Server) {
        self.make_here(server);
        stored::announce(server, self);
    }

    pub(super) fn make_here(&self, server: &Server) {
        let now = clock::now;
        server.each_shard(|shard| match &self.principal {
            Some(principal) => shard.endpoint.announce_to(now(), &self.change, principal),
            None => shard.endpoint.announce(now(), &self.change),
        });
    }
}
