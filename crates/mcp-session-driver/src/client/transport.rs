//! The core's client, whichever transport it has.

use std::ops::{Deref, DerefMut};

use mcp_session_core::client::{AnyClient, Client, ConnectionId, PipeClient};

pub(super) enum Core {
    Http(Box<Client>),
    Pipe(Box<PipeClient>),
}

/// Names something that a task reads and writes for the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ChannelId {
    Connection(ConnectionId),
    Pipe,
}

impl Deref for Core {
    type Target = AnyClient;

    fn deref(&self) -> &AnyClient {
        match self {
            Self::Http(client) => &**client,
            Self::Pipe(client) => &**client,
        }
    }
}

impl DerefMut for Core {
    fn deref_mut(&mut self) -> &mut AnyClient {
        match self {
            Self::Http(client) => &mut **client,
            Self::Pipe(client) => &mut **client,
        }
    }
}

impl Core {
    /// Whether the channel waits for something that the server owes. A pipe always does.
    pub(super) fn expects_data(&self, channel: ChannelId) -> bool {
        match (self, channel) {
            (Self::Http(client), ChannelId::Connection(id)) => client.expects_data(id),
            _ => true,
        }
    }
}
