//! The names of the keys and channels.

use mcp_session_driver::store::{Key, NodeId};

#[derive(Clone)]
pub(super) struct Names {
    pub(super) prefix: String,
    /// Channels, unlike keys, are shared by all of a server's databases.
    pub(super) database: i64,
    pub(super) node: NodeId,
}

impl Names {
    /// A hash, so that a session expires, is evicted, or moves to another primary as a whole.
    pub(super) fn session(&self, key: Key) -> String {
        format!("{}session:{}", self.prefix, key_name(key))
    }

    /// One hash for all nodes, however many sessions each owns.
    pub(super) fn leases(&self) -> String {
        format!("{}leases", self.prefix)
    }

    /// A sorted set of the sessions that hold events, by when each last had one written or was in use.
    pub(super) fn events(&self) -> String {
        format!("{}events", self.prefix)
    }

    pub(super) fn state_key(&self) -> String {
        format!("{}state-key", self.prefix)
    }

    /// One node's channel, or the one for all.
    pub(super) fn channel(&self, node: Option<NodeId>) -> String {
        let name = node.map_or_else(|| "all".into(), node_name);
        format!("{}{}:{name}", self.prefix, self.database)
    }
}

pub(super) fn node_name(node: NodeId) -> String {
    format!("{:016x}", node.0)
}

pub(super) fn key_name(key: Key) -> String {
    format!("{:032x}", key.0)
}
