//! The connections, and which exchange has each.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use slotmap::SlotMap;

use super::exchange::ExchangeId;
use super::fields;
use super::framing::{Piece, Reader};
use crate::Time;
use crate::client::timing::Clock;

/// How long the end of a response that is no longer needed may take, for its connection to be used again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PARTIAL_BYTES: usize = 64 << 10;

slotmap::new_key_type! {
    /// Names a connection. It is never used for another.
    pub struct ConnectionId;
}

/// What the host is to do with the network, in order.
#[derive(Clone, PartialEq, Eq)]
pub enum Io {
    /// Connect to the client's [`Origin`](super::Origin), TLS included, and report how that went.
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

struct Connection {
    state: State,
    /// When it is given up, in any state.
    deadline: Option<Time>,
    reader: Reader,
    /// The start of a head or of a chunk's size line.
    partial: Vec<u8>,
    /// From the latest response's `Keep-Alive`.
    idle_limit: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Opening(ExchangeId),
    InUse(ExchangeId),
    /// It is in use, and the host is not reading it.
    Paused(ExchangeId),
    /// It reads the rest of a response that is no longer needed.
    Draining,
    Idle,
}

/// What a connection was doing when it was closed.
pub(super) enum Closed {
    Unused,
    Unopened(ExchangeId),
    InResponse(ExchangeId),
    /// An orderly close is a proper end for the response.
    AtEndOfResponse(ExchangeId),
}

#[derive(Default)]
pub(super) struct Pool {
    connections: SlotMap<ConnectionId, Connection>,
    /// The last used is taken first, so that the others can expire.
    idle: Vec<ConnectionId>,
    io: VecDeque<Io>,
}

impl Pool {
    fn state(&self, id: ConnectionId) -> Option<State> {
        Some(self.connections.get(id)?.state)
    }

    pub(super) fn owner(&self, id: ConnectionId) -> Option<ExchangeId> {
        match self.state(id)? {
            State::Opening(owner) | State::InUse(owner) | State::Paused(owner) => Some(owner),
            State::Draining | State::Idle => None,
        }
    }

    pub(super) fn is_opening(&self, id: ConnectionId) -> bool {
        matches!(self.state(id), Some(State::Opening(_)))
    }

    pub(super) fn is_paused(&self, id: ConnectionId) -> bool {
        matches!(self.state(id), Some(State::Paused(_)))
    }

    pub(super) fn expects_data(&self, id: ConnectionId) -> bool {
        !matches!(self.state(id), None | Some(State::Opening(_) | State::Idle))
    }

    pub(super) fn paused_owners(&self) -> Vec<ExchangeId> {
        let paused = self.connections.keys().filter(|id| self.is_paused(*id));
        paused.filter_map(|id| self.owner(id)).collect()
    }

    pub(super) fn overdue(&self, clock: &mut Clock) -> Vec<ConnectionId> {
        let mut overdue = Vec::new();
        for (id, connection) in &self.connections {
            if connection
                .deadline
                .is_some_and(|deadline| clock.is_due(deadline))
            {
                overdue.push(id);
            }
        }
        overdue
    }

    pub(super) fn poll_io(&mut self) -> Option<Io> {
        self.io.pop_front()
    }

    /// Gives `owner` an idle connection, if there is one that has not expired.
    pub(super) fn reuse(&mut self, owner: ExchangeId, now: Time) -> Option<ConnectionId> {
        while let Some(id) = self.idle.pop() {
            match self.connections.get_mut(id) {
                Some(connection) if connection.deadline > Some(now) => {
                    connection.state = State::InUse(owner);
                    return Some(id);
                }
                _ => drop(self.close(id)),
            }
        }
        None
    }

    pub(super) fn open(&mut self, owner: ExchangeId, deadline: Time) -> ConnectionId {
        let id = self.connections.insert(Connection {
            state: State::Opening(owner),
            deadline: Some(deadline),
            reader: Reader::default(),
            partial: Vec::new(),
            idle_limit: None,
        });
        self.io.push_back(Io::Connect(id));
        id
    }

    /// Returns the exchange that waited for the connection.
    pub(super) fn handle_connected(&mut self, id: ConnectionId) -> Option<ExchangeId> {
        let connection = self.connections.get_mut(id)?;
        let State::Opening(owner) = connection.state else {
            return None;
        };
        connection.state = State::InUse(owner);
        Some(owner)
    }

    pub(super) fn send(&mut self, id: ConnectionId, request: Vec<u8>, reader: Reader) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.reader = reader;
            self.io.push_back(Io::Send(id, request));
        }
    }

    /// Returns the exchange that uses the connection. Any other connection cannot be paused.
    pub(super) fn set_paused(&mut self, id: ConnectionId, is_paused: bool) -> Option<ExchangeId> {
        let connection = self.connections.get_mut(id)?;
        let (State::InUse(owner) | State::Paused(owner)) = connection.state else {
            return None;
        };
        connection.state = if is_paused {
            State::Paused(owner)
        } else {
            State::InUse(owner)
        };
        Some(owner)
    }

    pub(super) fn set_read_timeout(
        &mut self,
        id: ConnectionId,
        timeout: Option<Duration>,
        clock: &mut Clock,
    ) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.deadline = match connection.state {
                State::Paused(_) => None,
                _ => timeout.map(|timeout| clock.wake_in(timeout)),
            };
        }
    }

    /// Puts `bytes` behind what is left of the earlier ones, and returns them if they are worth reading.
    pub(super) fn join_input<'a>(
        &mut self,
        id: ConnectionId,
        bytes: &'a [u8],
    ) -> Option<Cow<'a, [u8]>> {
        let connection = self.connections.get_mut(id)?;
        if matches!(connection.state, State::Opening(_)) {
            return None;
        }
        if connection.partial.is_empty() {
            return Some(bytes.into());
        }
        connection.partial.extend_from_slice(bytes);
        // Only a line's end can complete what is held, so a trickle is not parsed again and again.
        let is_worth_reading =
            bytes.contains(&b'\n') || connection.partial.len() >= MAX_PARTIAL_BYTES;
        is_worth_reading.then(|| std::mem::take(&mut connection.partial).into())
    }

    /// Takes the next piece of the response from `input`. If there is none, the rest is kept for later.
    pub(super) fn read(
        &mut self,
        id: ConnectionId,
        input: &mut &[u8],
        scratch: &mut [u8],
    ) -> Result<Option<Piece>, String> {
        let Some(connection) = self.connections.get_mut(id) else {
            return Ok(None);
        };
        let piece = connection.reader.read(input, scratch)?;
        match &piece {
            None => connection.partial = input.to_vec(),
            Some(Piece::Head(head)) => connection.idle_limit = fields::idle_limit(head.headers()),
            Some(_) => {}
        }
        Ok(piece)
    }

    /// Takes the connection from its exchange. It can be used again if its response ends soon.
    pub(super) fn drain(&mut self, id: ConnectionId, clock: &mut Clock) {
        match self.connections.get_mut(id) {
            Some(connection)
                if matches!(connection.reader, Reader::Body(_) | Reader::Ended { .. }) =>
            {
                connection.state = State::Draining;
                connection.deadline = Some(clock.wake_in(DRAIN_TIMEOUT));
            }
            _ => drop(self.close(id)),
        }
    }

    pub(super) fn forbid_reuse(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.idle_limit = Some(Duration::ZERO);
        }
    }

    pub(super) fn keep_idle(&mut self, id: ConnectionId, timeout: Duration, clock: &mut Clock) {
        if let Some(connection) = self.connections.get_mut(id) {
            let timeout = connection
                .idle_limit
                .map_or(timeout, |limit| limit.min(timeout));
            connection.state = State::Idle;
            connection.deadline = Some(clock.wake_in(timeout));
            self.idle.push(id);
        }
    }

    pub(super) fn close(&mut self, id: ConnectionId) -> Closed {
        let Some(connection) = self.connections.remove(id) else {
            return Closed::Unused;
        };
        self.io.push_back(Io::Close(id));
        match connection.state {
            State::Opening(owner) => Closed::Unopened(owner),
            State::InUse(owner) | State::Paused(owner) if connection.reader.ends_at_close() => {
                Closed::AtEndOfResponse(owner)
            }
            State::InUse(owner) | State::Paused(owner) => Closed::InResponse(owner),
            State::Draining => Closed::Unused,
            State::Idle => {
                self.idle.retain(|idle| *idle != id);
                Closed::Unused
            }
        }
    }

    pub(super) fn close_all(&mut self) {
        self.idle.clear();
        self.io
            .extend(self.connections.drain().map(|(id, _)| Io::Close(id)));
    }
}
