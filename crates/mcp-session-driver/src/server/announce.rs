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

impl Server {
    /// Tells every session and subscriber that should hear of `change`. It never waits for a client.
    ///
    /// With a store, every node does so. A session that was only stored, and the clients of a node that the
    /// message did not reach, are told later that anything may have changed.
    pub fn announce(&self, change: &Change) {
        self.announce_on_every_node(&Announcement {
            change: change.clone(),
            principal: None,
        });
    }

    /// Like [`Self::announce`], for the sessions and subscriptions of one principal.
    pub fn announce_to(&self, change: &Change, principal: &str) {
        self.announce_on_every_node(&Announcement {
            change: change.clone(),
            principal: Some(principal.into()),
        });
    }

    fn announce_on_every_node(&self, announcement: &Announcement) {
        self.announce_here(announcement);
        stored::announce(self, announcement);
    }

    pub(super) fn announce_here(&self, Announcement { change, principal }: &Announcement) {
        self.each_shard(|shard| match principal {
            Some(principal) => shard.endpoint.announce_to(clock::now(), change, principal),
            None => shard.endpoint.announce(clock::now(), change),
        });
    }
}
