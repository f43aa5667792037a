//! The connections, and which exchange has each.

use std::collections::VecDeque;
use std::time::Duration;

use slotmap::SlotMap;

use super::framing::Reader;
use crate::Time;
use crate::client::protocol::Serial;

slotmap::new_key_type! {
    /// Names a connection. It is never used for another.
    pub struct ConnectionId;
}

/// What the host is to do with the network, in order.
#[derive(Clone, PartialEq, Eq)]
pub enum Io {
    /// Connect to [`Client::origin`](super::Client::origin), TLS included, and report how that went.
    Connect(ConnectionId),
    /// Write all of these bytes.
    Send(ConnectionId, Vec<u8>),
    /// Drop the connection, or stop opening it. There is no need to report that.
    Close(ConnectionId),
}

/// Requests hold credentials, so their bytes are left out.
impl std::fmt::Debug for Io {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Connect(id) => write!(f, "Connect({id:?})"),
            Self::Send(id, bytes) => write!(f, "Send({id:?}, {} bytes)", bytes.len()),
            Self::Close(id) => write!(f, "Close({id:?})"),
        }
    }
}

#[derive(Default)]
pub(super) struct Connection {
    /// `None` while it is idle, or reads the rest of a response that is no longer needed.
    pub(super) owner: Option<Serial>,
    pub(super) is_open: bool,
    pub(super) is_paused: bool,
    pub(super) reader: Reader,
    /// The start of a head or chunk line.
    pub(super) partial: Vec<u8>,
    pub(super) deadline: Time,
    /// From the latest response's `Keep-Alive`.
    pub(super) idle_limit: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Pool {
    pub(super) connections: SlotMap<ConnectionId, Connection>,
    /// The last used is taken first, so that the others can expire.
    pub(super) idle: Vec<ConnectionId>,
    pub(super) io: VecDeque<Io>,
}

impl Pool {
    /// Gives `owner` a connection, and says whether it is open already.
    pub(super) fn acquire(
        &mut self,
        owner: Serial,
        now: Time,
        connect_by: Time,
    ) -> (ConnectionId, bool) {
        while let Some(id) = self.idle.pop() {
            match self.connections.get_mut(id) {
                Some(connection) if connection.deadline > now => {
                    connection.owner = Some(owner);
                    return (id, true);
                }
                _ => drop(self.close(id)),
            }
        }
        let id = self.connections.insert(Connection {
            owner: Some(owner),
            deadline: connect_by,
            ..Default::default()
        });
        self.io.push_back(Io::Connect(id));
        (id, false)
    }

    pub(super) fn close(&mut self, id: ConnectionId) -> Option<Connection> {
        let connection = self.connections.remove(id)?;
        if connection.owner.is_none() {
            self.idle.retain(|idle| *idle != id);
        }
        self.io.push_back(Io::Close(id));
        Some(connection)
    }
}
