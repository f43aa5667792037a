//! Which connection gives way when the server runs out of connections or of buffers.
//!
//! Both limits are reached before a request gets to the endpoint, so they are kept here. In both,
//! the cost falls on the [`Holder`] who has the most:
//!
//! - **Connections.** A full server first pauses, since a burst soon passes. If it stays full, each
//!   new connection takes the place of one of the heaviest holder's, an idle one if there is any. If
//!   there is none, and the newcomer holds about as many itself, it is turned away.
//! - **Buffers.** These are requests that are still arriving, and output that the peer has not read.
//!   When the budget is nearly spent, the heaviest holder loses the connection that has gone longest
//!   without progress.

use std::collections::BTreeSet;
use std::time::Duration;

use slotmap::SlotMap;

use super::event::lowest_key;
use super::{Charge, Holder, Limits, SharedLimit, Shares};
use crate::Time;

/// How many of a holder's connections are looked at, in search of an idle one.
const MAX_SEARCH: usize = 32;
/// A connection never gives way for so few bytes. They may be a resume or a cancellation, which
/// frees memory, and which must not fail for arriving in two pieces.
const SMALL_BYTES: usize = 4096;
/// A change of so many bytes always counts as progress.
const PROGRESS_BYTES: usize = 256 * 1024;

slotmap::new_key_type! {
    /// One connection of a server.
    pub struct ConnectionId;
}

impl ConnectionId {
    /// The ID as a number, for a poller's token.
    pub fn to_bits(self) -> u64 {
        slotmap::Key::data(&self).as_ffi()
    }

    /// The ID that [`Self::to_bits`] gave this number for.
    pub fn from_bits(bits: u64) -> Self {
        slotmap::KeyData::from_ffi(bits).into()
    }
}

/// What it takes to stay within a limit.
#[derive(Debug, PartialEq, Eq)]
pub struct Eviction {
    /// The limit.
    pub limit: SharedLimit,
    /// Who holds the most of it.
    pub holder: Holder,
    /// The connection that must close, or `None` if the new one is to be turned away.
    pub connection: Option<ConnectionId>,
}

#[derive(Debug)]
enum Entry {
    Staying {
        place: Share,
        buffers: Share,
    },
    /// It has been told to close, and still holds so many bytes.
    Leaving(usize),
}

/// What one connection holds of one limit.
#[derive(Debug)]
struct Share {
    charge: Charge,
    /// Its position in [`Queues`].
    turn: u64,
}

/// For each limit and holder, the connections in the order in which they would give way.
#[derive(Debug, Default)]
struct Queues {
    shares: Shares<()>,
    order: BTreeSet<(SharedLimit, Holder, u64, ConnectionId)>,
    last_turn: u64,
}

impl Queues {
    /// Changes the amount of a share, and sends it to the back of its queue.
    fn set(&mut self, id: ConnectionId, share: &mut Share, limit: SharedLimit, amount: usize) {
        let Some(holder) = self.shares.holder(share.charge.account()).cloned() else {
            return;
        };
        if share.charge.amount() > 0 {
            self.order.remove(&(limit, holder.clone(), share.turn, id));
        }
        self.shares.set(&mut share.charge, amount);
        if amount > 0 {
            self.last_turn += 1;
            share.turn = self.last_turn;
            self.order.insert((limit, holder, share.turn, id));
        }
    }

    fn first(&self, limit: SharedLimit, holder: &Holder) -> Option<ConnectionId> {
        let start = (limit, holder.clone(), 0, lowest_key());
        let end = (limit, holder.clone(), u64::MAX, lowest_key());
        let &(.., id) = self.order.range(start..end).next()?;
        Some(id)
    }

    fn open(&mut self, id: ConnectionId, holder: Holder, places: usize, bytes: usize) -> Entry {
        let charge = self.shares.open(holder, (), SharedLimit::Connections);
        let mut buffers = Share {
            charge: self.shares.charge(charge.account(), SharedLimit::Buffered),
            turn: 0,
        };
        let mut place = Share { charge, turn: 0 };
        self.set(id, &mut place, SharedLimit::Connections, places);
        self.set(id, &mut buffers, SharedLimit::Buffered, bytes);
        Entry::Staying { place, buffers }
    }

    /// Gives the amount that the share had.
    fn close(&mut self, id: ConnectionId, mut share: Share, limit: SharedLimit) -> usize {
        let amount = share.charge.amount();
        self.set(id, &mut share, limit, 0);
        self.shares.release(share.charge);
        amount
    }
}

/// A server's connections, with who holds each and how many bytes it buffers.
#[derive(Debug)]
pub struct Occupancy {
    max_connections: usize,
    entries: SlotMap<ConnectionId, Entry>,
    queues: Queues,
    /// The sum of every [`Entry::Leaving`].
    leaving_bytes: usize,
    /// Since when the server has been full, or nearly so.
    full_since: Option<Time>,
}

impl Occupancy {
    /// How long a full server waits for a connection to close by itself.
    pub const PAUSE: Duration = Duration::from_secs(1);

    /// A table with no connections.
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            entries: SlotMap::default(),
            queues: Queues::default(),
            leaving_bytes: 0,
            full_since: None,
        }
    }

    /// From when the next connection may be accepted. If that is not yet, ask again then, or when
    /// one has been removed.
    pub fn accepts_at(&self) -> Time {
        // Those that are closing are past the limit, and need a bound of their own.
        let leaving = self.entries.len().saturating_sub(self.places());
        match self.full_since {
            _ if self.places() < self.max_connections => Time::EPOCH,
            Some(since) if leaving < self.max_connections / 8 + 16 => since + Self::PAUSE,
            _ => Time::NEVER,
        }
    }

    /// Adds a connection, and says what must close if that takes the server past its limit.
    pub fn accept(
        &mut self,
        now: Time,
        holder: Holder,
        is_idle: impl Fn(ConnectionId) -> bool,
    ) -> (ConnectionId, Option<Eviction>) {
        let mut eviction = None;
        if self.places() >= self.max_connections {
            eviction = self.free_place(&holder, is_idle);
        }
        let id = self.entries.insert_with_key(|id| match &eviction {
            Some(eviction) if eviction.connection.is_none() => Entry::Leaving(0),
            _ => self.queues.open(id, holder, 1, 0),
        });
        if self.places() >= self.max_connections {
            self.full_since.get_or_insert(now);
        }
        (id, eviction)
    }

    /// Adds something that has buffers but takes no place, such as a request on a connection that
    /// another HTTP server has accepted.
    pub fn add_buffers(&mut self, holder: Holder) -> ConnectionId {
        self.entries
            .insert_with_key(|id| self.queues.open(id, holder, 0, 0))
    }

    /// Removes a connection that has closed.
    pub fn remove(&mut self, id: ConnectionId) {
        self.dismiss(id);
        if let Some(Entry::Leaving(bytes)) = self.entries.remove(id) {
            self.leaving_bytes -= bytes;
        }
        // A place that is taken again at once must not start a new pause.
        if self.places() < self.max_connections - self.max_connections / 8 {
            self.full_since = None;
        }
    }

    /// Says whose a connection is, now that a request on it has been authenticated.
    pub fn set_holder(&mut self, id: ConnectionId, holder: &Holder) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        *entry = match std::mem::replace(entry, Entry::Leaving(0)) {
            Entry::Staying { place, buffers }
                if self.queues.shares.holder(place.charge.account()) != Some(holder) =>
            {
                let places = self.queues.close(id, place, SharedLimit::Connections);
                let bytes = self.queues.close(id, buffers, SharedLimit::Buffered);
                self.queues.open(id, holder.clone(), places, bytes)
            }
            unchanged => unchanged,
        };
    }

    /// The amount to record for a connection that holds `bytes`, if it differs enough from the one
    /// that is `recorded`. A host can thereby skip most calls of [`Self::set_buffered`].
    #[inline]
    pub fn amount_to_record(recorded: usize, bytes: usize) -> Option<usize> {
        let amount = if bytes > SMALL_BYTES { bytes } else { 0 };
        let has_changed = amount.abs_diff(recorded) > (recorded / 8).min(PROGRESS_BYTES);
        has_changed.then_some(amount)
    }

    /// Says how many bytes a connection holds.
    pub fn set_buffered(&mut self, id: ConnectionId, bytes: usize) {
        match self.entries.get_mut(id) {
            Some(Entry::Staying { buffers, .. }) => {
                if let Some(amount) = Self::amount_to_record(buffers.charge.amount(), bytes) {
                    self.queues.set(id, buffers, SharedLimit::Buffered, amount);
                }
            }
            Some(Entry::Leaving(held)) => {
                self.leaving_bytes = self.leaving_bytes - *held + bytes;
                *held = bytes;
            }
            None => {}
        }
    }

    /// Whether [`Self::free_buffers`] may have work to do. `total` is the whole server's
    /// [`Usage::buffered_bytes`](super::Usage::buffered_bytes).
    #[inline]
    pub fn is_short_of_buffers(limits: &Limits, total: usize) -> bool {
        // The last sixteenth is kept free, so that the endpoint has room for the next request.
        total > limits.buffered_bytes - limits.buffered_bytes / 16
    }

    /// The next connection that must close to keep the buffer budget. Call it until it gives `None`.
    pub fn free_buffers(&mut self, limits: &Limits, total: usize) -> Option<Eviction> {
        let limit = SharedLimit::Buffered;
        if !Self::is_short_of_buffers(limits, total.saturating_sub(self.leaving_bytes)) {
            return None;
        }
        // Otherwise the endpoint holds most of the budget, and its heaviest user must pay.
        if self.queues.shares.total(limit) <= limits.buffered_bytes / 4 {
            return None;
        }
        let holder = self.queues.shares.heaviest_holder(limit)?;
        let slowest = self.queues.first(limit, &holder)?;
        self.dismiss(slowest);
        Some(Eviction {
            limit,
            holder,
            connection: Some(slowest),
        })
    }

    /// Chooses a connection to close for the sake of one more of `newcomer`'s. A host also calls
    /// this when the system has no file descriptor left.
    pub fn free_place(
        &mut self,
        newcomer: &Holder,
        is_idle: impl Fn(ConnectionId) -> bool,
    ) -> Option<Eviction> {
        let limit = SharedLimit::Connections;
        let holder = self.queues.shares.heaviest_holder(limit)?;
        let held = self.queues.shares.held_by(&holder, limit);
        let mut connection = self.find_idle(&holder, held, is_idle);
        if connection.is_none() && held > self.queues.shares.held_by(newcomer, limit) + 1 {
            connection = self.queues.first(limit, &holder);
        }
        if let Some(id) = connection {
            self.dismiss(id);
        }
        Some(Eviction {
            limit,
            holder,
            connection,
        })
    }

    /// Each busy connection that it passes goes to the back, so the next search starts elsewhere.
    fn find_idle(
        &mut self,
        holder: &Holder,
        held: usize,
        is_idle: impl Fn(ConnectionId) -> bool,
    ) -> Option<ConnectionId> {
        for _ in 0..held.min(MAX_SEARCH) {
            let id = self.queues.first(SharedLimit::Connections, holder)?;
            if is_idle(id) {
                return Some(id);
            }
            if let Some(Entry::Staying { place, .. }) = self.entries.get_mut(id) {
                self.queues.set(id, place, SharedLimit::Connections, 1);
            }
        }
        None
    }

    /// Stops counting a connection against its holder, so that it is not chosen twice.
    fn dismiss(&mut self, id: ConnectionId) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        *entry = match std::mem::replace(entry, Entry::Leaving(0)) {
            Entry::Staying { place, buffers } => {
                self.queues.close(id, place, SharedLimit::Connections);
                let bytes = self.queues.close(id, buffers, SharedLimit::Buffered);
                self.leaving_bytes += bytes;
                Entry::Leaving(bytes)
            }
            leaving => leaving,
        };
    }

    fn places(&self) -> usize {
        self.queues.shares.total(SharedLimit::Connections)
    }
}
