//! The file's tables, and the rules of a write.
//!
//! Layout 1 had no `layout`, `staged` or `events` table. Its other tables are the same, so it opens as it is.

use std::ops::Range;

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{Edit, Key, Write};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::millis;
use crate::parts::{Part, Progress};

const CURRENT_LAYOUT: u64 = 2;

/// Each session's expiry in Unix milliseconds, token and last sequence.
pub(super) const SESSIONS: TableDefinition<u128, (u64, u64, u64)> =
    TableDefinition::new("sessions");
/// Each session's bytes, in numbered pieces.
pub(super) const PIECES: TableDefinition<(u128, u64), &[u8]> = TableDefinition::new("pieces");
pub(super) const BY_EXPIRY: TableDefinition<(u64, u128), ()> = TableDefinition::new("by_expiry");
/// For a write that is being staged, the number of its first piece and how many bytes there are so far.
pub(super) const STAGED: TableDefinition<u128, (u64, u64)> = TableDefinition::new("staged");
/// The sessions that hold events, and when each last had one written or was in use.
pub(super) const EVENTS: TableDefinition<u128, u64> = TableDefinition::new("events");
const STATE_KEY: TableDefinition<(), [u8; 32]> = TableDefinition::new("state_key");
/// How often the file has been opened.
const OPENINGS: TableDefinition<(), u64> = TableDefinition::new("openings");
const LAYOUT: TableDefinition<(), u64> = TableDefinition::new("layout");

/// About what a piece takes besides its bytes, with its share of its session's rows.
const PIECE_OVERHEAD: usize = 64;

/// Makes the tables that are missing, and settles the state key. Returns how often the file has been opened.
pub(super) fn prepare(
    transaction: &WriteTransaction,
    state_key: &mut StateKey,
) -> Result<u64, redb::Error> {
    let mut layouts = transaction.open_table(LAYOUT)?;
    let layout = layouts.entry(())?.or_insert(CURRENT_LAYOUT)?.value();
    if layout > CURRENT_LAYOUT {
        return Err(redb::Error::Io(std::io::Error::other(format!(
            "it has layout {layout}, and this release reads up to {CURRENT_LAYOUT}: upgrade it"
        ))));
    }
    Tables::open(transaction)?;
    let mut state_keys = transaction.open_table(STATE_KEY)?;
    state_key.0 = state_keys.entry(())?.or_insert(state_key.0)?.value();
    let mut openings = transaction.open_table(OPENINGS)?;
    let count = openings.get(())?.map_or(0, |count| count.value()) + 1;
    openings.insert((), count)?;
    Ok(count)
}

/// About how many bytes the sessions take.
pub(super) fn measure(transaction: &WriteTransaction) -> Result<u64, redb::Error> {
    let mut bytes = 0;
    for piece in transaction.open_table(PIECES)?.iter()? {
        bytes += size_of_piece(piece?.1.value()).unsigned_abs();
    }
    Ok(bytes)
}

fn size_of_piece(bytes: &[u8]) -> i64 {
    (bytes.len() + PIECE_OVERHEAD) as i64
}

/// The tables in one transaction.
pub(super) struct Tables<'t> {
    sessions: Table<'t, u128, (u64, u64, u64)>,
    pieces: Table<'t, (u128, u64), &'static [u8]>,
    by_expiry: Table<'t, (u64, u128), ()>,
    staged: Table<'t, u128, (u64, u64)>,
    events: Table<'t, u128, u64>,
    /// How much [`measure`] has changed.
    growth: i64,
}

impl<'t> Tables<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction) -> Result<Self, redb::Error> {
        Ok(Self {
            sessions: transaction.open_table(SESSIONS)?,
            pieces: transaction.open_table(PIECES)?,
            by_expiry: transaction.open_table(BY_EXPIRY)?,
            staged: transaction.open_table(STAGED)?,
            events: transaction.open_table(EVENTS)?,
            growth: 0,
        })
    }

    /// Returns by how many bytes the sessions have grown.
    pub(super) fn close(self) -> i64 {
        self.growth
    }

    pub(super) fn write(&mut self, now: u64, part: &Part<'_>) -> Result<Progress, redb::Error> {
        let &Write {
            key: Key(key),
            token,
            sequence,
            ref edit,
            keep_for,
            ..
        } = part.write;
        let stored = self.sessions.get(key)?.map(|row| row.value());
        let old_expiry = match stored.filter(|&(expiry, ..)| expiry > now) {
            Some((_, newest, last)) if token < newest || sequence > last + 1 => {
                return Ok(Progress::Fenced);
            }
            Some((_, _, last)) if sequence <= last => return Ok(Progress::Stored),
            Some((expiry, ..)) => expiry,
            None if *edit == Edit::Delete || (token, sequence) == (0, 1) => {
                self.remove(key)?;
                0
            }
            None => return Ok(Progress::Fenced),
        };
        if *edit == Edit::Delete {
            self.remove(key)?;
            return Ok(Progress::Stored);
        }
        let progress = self.add(key, part)?;
        let last = match progress {
            Progress::Stored => sequence,
            _ => sequence - 1,
        };
        let expiry = keep_for.map_or(old_expiry, |span| now.saturating_add(millis(span)));
        self.by_expiry.remove((old_expiry, key))?;
        self.by_expiry.insert((expiry, key), ())?;
        self.sessions.insert(key, (expiry, token, last))?;
        if progress == Progress::Stored {
            match part.leaves_events() {
                Some(true) => _ = self.events.insert(key, now)?,
                Some(false) => _ = self.events.remove(key)?,
                None => {}
            }
        }
        Ok(progress)
    }

    pub(super) fn set_event_times(&mut self, times: &[(u128, u64)]) -> Result<(), redb::Error> {
        for &(key, time) in times {
            self.events.insert(key, time)?;
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, key: u128) -> Result<(), redb::Error> {
        let Some((expiry, ..)) = self.sessions.remove(key)?.map(|row| row.value()) else {
            return Ok(());
        };
        self.by_expiry.remove((expiry, key))?;
        self.staged.remove(key)?;
        self.events.remove(key)?;
        self.remove_pieces(key, 0..u64::MAX)
    }

    /// Stages a part, and applies its write if it is the last.
    fn add(&mut self, key: u128, part: &Part<'_>) -> Result<Progress, redb::Error> {
        let staged = self.staged.get(key)?.map(|row| row.value());
        let first_staged = match staged {
            Some((first, _)) if part.offset == 0 => {
                // They are from a write that was never finished.
                self.remove_pieces(key, first..u64::MAX)?;
                None
            }
            Some((first, bytes)) if bytes == part.offset as u64 => Some(first),
            Some((_, bytes)) => return Ok(Progress::Staged(bytes as usize)),
            None if part.offset == 0 => None,
            None => return Ok(Progress::Staged(0)),
        };
        let number = self.next_piece(key)?;
        if part.write.edit != Edit::Keep {
            self.pieces.insert((key, number), part.bytes)?;
            self.growth += size_of_piece(part.bytes);
        }
        let first = first_staged.unwrap_or(number);
        if !part.is_last {
            let bytes = part.offset + part.bytes.len();
            self.staged.insert(key, (first, bytes as u64))?;
            return Ok(Progress::Staged(bytes));
        }
        if staged.is_some() {
            self.staged.remove(key)?;
        }
        if let Edit::Replace(_) = part.write.edit {
            self.remove_pieces(key, 0..first)?;
        }
        Ok(Progress::Stored)
    }

    fn next_piece(&self, key: u128) -> Result<u64, redb::Error> {
        let last = self.pieces.range((key, 0)..(key, u64::MAX))?.next_back();
        Ok(match last {
            Some(piece) => piece?.0.value().1 + 1,
            None => 1,
        })
    }

    fn remove_pieces(&mut self, key: u128, numbers: Range<u64>) -> Result<(), redb::Error> {
        let range = (key, numbers.start)..(key, numbers.end);
        self.pieces.retain_in(range, |_, bytes| {
            self.growth -= size_of_piece(bytes);
            false
        })?;
        Ok(())
    }
}
