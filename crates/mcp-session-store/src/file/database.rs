//! The open file: its checks, its transactions and its size.

use std::fs::{self, OpenOptions};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{Claim, Findings, Key, Upkeep};
use redb::backends::FileBackend;
use redb::{
    CompactionMode, ReadableDatabase, ReadableTable, ReadableTableMetadata, WriteTransaction,
};

use super::millis;
use super::tables::{self, BY_EXPIRY, EVENTS, PIECES, SESSIONS, STAGED, Tables};
use crate::parts::{Part, Progress};

/// Sessions are read once, when they are restored, so a large cache would be wasted.
const CACHE_BYTES: usize = 16 << 20;
/// A sweep looks at no more sessions than this, so that it holds up no commit for long.
const SWEEP_LEN: usize = 20_000;
/// The file is compacted when it is this many times as large as its contents, and [`SPARE_BYTES`] more.
/// A busy file gets to about half of that between snapshots, and needs the room again.
const SPARSE_FACTOR: u64 = 8;
const SPARE_BYTES: u64 = 4 << 20;
/// After a compaction, the next waits this many times as long as it took.
const COMPACTION_PAUSE: u32 = 50;

pub(super) struct Database {
    database: redb::Database,
    file: fs::File,
    openings: u64,
    /// Some page fails its checksum. redb checks them all after a crash and would then refuse the whole
    /// file, so each commit saves what lets it skip that.
    is_damaged: bool,
    /// About how many bytes the sessions take.
    contents: u64,
    compact_after: Instant,
    /// Where the next search for stale sessions starts.
    events_cursor: u128,
}

/// What has been read of a session so far.
#[derive(Default)]
pub(super) struct Download {
    sequence: u64,
    next_piece: u64,
    bytes: Vec<u8>,
}

impl Database {
    /// A new file gets `state_key`, and one that has a key already changes it.
    pub(super) fn open(path: &Path, state_key: &mut StateKey) -> Result<Self, redb::Error> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.open(path)?;
        let passes_check = file.metadata()?.len() == 0 || passes_check(path);

        // A repair follows a crash, and succeeds only if every page is sound.
        let repaired = Rc::new(std::cell::Cell::new(false));
        let on_repair = repaired.clone();
        let database = redb::Builder::new()
            .set_cache_size(CACHE_BYTES)
            .set_repair_callback(move |_| on_repair.set(true))
            .create_with_backend(FileBackend::new(file.try_clone()?))?;
        let mut this = Self {
            database,
            file,
            openings: 0,
            is_damaged: !passes_check && !repaired.get(),
            contents: 0,
            compact_after: Instant::now(),
            events_cursor: 0,
        };
        let transaction = this.begin_write()?;
        this.openings = tables::prepare(&transaction, state_key)?;
        this.contents = tables::measure(&transaction)?;
        transaction.commit()?;
        if this.is_damaged {
            let path = path.display();
            tracing::warn!(%path, "the session file may be damaged: a session that is gets 404");
        }
        #[cfg(unix)]
        {
            // This is for a file that was there already, and waits until it is known to be a store.
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
            this.file.set_permissions(private)?;
            // A commit syncs the file's bytes, and not its name.
            fs::File::open(path.canonicalize()?.with_file_name(""))?.sync_all()?;
        }
        Ok(this)
    }

    /// How often the file has been opened, with this time.
    pub(super) fn openings(&self) -> u64 {
        self.openings
    }

    pub(super) fn close(self) -> Result<(), redb::Error> {
        Ok(self.database.close()?)
    }

    /// Reads about `limit` more bytes of a session.
    pub(super) fn claim(
        &self,
        now: u64,
        Key(key): Key,
        limit: usize,
        download: &mut Download,
    ) -> Result<Claim, redb::Error> {
        let transaction = self.database.begin_read()?;
        let sessions = transaction.open_table(SESSIONS)?;
        let sequence = match sessions.get(key)?.map(|row| row.value()) {
            // At sequence 0, its first write is still being staged.
            Some((expiry, _, sequence)) if expiry > now && sequence > 0 => sequence,
            _ => return Ok(Claim::Absent),
        };
        if download.sequence != sequence {
            *download = Download {
                sequence,
                ..Download::default()
            };
        }
        let staged = transaction.open_table(STAGED)?;
        let end = staged.get(key)?.map_or(u64::MAX, |row| row.value().0);
        let enough = download.bytes.len() + limit.max(1);
        let pieces = transaction.open_table(PIECES)?;
        for piece in pieces.range((key, download.next_piece)..(key, end))? {
            if download.bytes.len() >= enough {
                return Ok(Claim::Partial);
            }
            let (number, bytes) = piece?;
            download.next_piece = number.value().1 + 1;
            download.bytes.extend_from_slice(bytes.value());
        }
        Ok(Claim::Granted {
            token: self.openings,
            sequence,
            bytes: std::mem::take(&mut download.bytes),
        })
    }

    pub(super) fn write(
        &mut self,
        now: u64,
        parts: &[Part<'_>],
    ) -> Result<Vec<Progress>, redb::Error> {
        self.change(|tables| parts.iter().map(|part| tables.write(now, part)).collect())
    }

    /// Removes what has expired, and what is over `capacity`. With neither, it writes nothing.
    pub(super) fn remove_expired(&mut self, now: u64, capacity: u64) -> Result<(), redb::Error> {
        let by_expiry = self.database.begin_read()?.open_table(BY_EXPIRY)?;
        let surplus = by_expiry.len()?.saturating_sub(capacity);
        let mut doomed = Vec::new();
        let mut unexpired = 0;
        for entry in by_expiry.iter()?.take(SWEEP_LEN) {
            let (expiry, key) = entry?.0.value();
            if expiry > now {
                if doomed.len() as u64 >= surplus {
                    break;
                }
                unexpired += 1;
            }
            doomed.push(key);
        }
        drop(by_expiry);
        if unexpired > 0 {
            tracing::warn!(
                sessions = unexpired,
                capacity,
                "the session file is full: dropping unexpired sessions"
            );
        }
        if doomed.is_empty() {
            return Ok(());
        }
        self.change(|tables| doomed.into_iter().try_for_each(|key| tables.remove(key)))
    }

    pub(super) fn upkeep(&mut self, now: u64, upkeep: &Upkeep) -> Result<Findings, redb::Error> {
        let keep_for = millis(upkeep.keep_events_for);
        // Times are this coarse, so that a session in use seldom causes a write.
        let step = keep_for / 64;
        let transaction = self.database.begin_read()?;
        let events = transaction.open_table(EVENTS)?;
        let mut times = Vec::new();
        for &Key(key) in &upkeep.in_use {
            if events.get(key)?.is_some_and(|time| time.value() < now) {
                times.push((key, now.saturating_add(step)));
            }
        }
        let mut findings = Findings::default();
        let start = std::mem::take(&mut self.events_cursor);
        for (seen, entry) in events.range(start..)?.enumerate() {
            let (key, time) = entry?;
            let key = key.value();
            if seen == SWEEP_LEN {
                self.events_cursor = key;
                break;
            }
            if time.value().saturating_add(keep_for) <= now && !upkeep.in_use.contains(&Key(key)) {
                findings.stale.push(Key(key));
                // It comes up again later, unless it is rewritten.
                times.push((key, now - keep_for + keep_for / 8));
            }
        }
        drop((events, transaction));
        if !times.is_empty() {
            self.change(|tables| tables.set_event_times(&times))?;
        }
        Ok(findings)
    }

    pub(super) fn compact_if_mostly_empty(&mut self) -> Result<(), redb::Error> {
        let started = Instant::now();
        let is_mostly_empty =
            self.file.metadata()?.len() > self.contents * SPARSE_FACTOR + SPARE_BYTES;
        if is_mostly_empty && started >= self.compact_after && !self.is_damaged {
            self.database.compact(CompactionMode::Balanced)?;
            let pause = started.elapsed() * COMPACTION_PAUSE;
            self.compact_after = Instant::now() + pause.min(Duration::from_secs(600));
        }
        Ok(())
    }

    fn begin_write(&self) -> Result<WriteTransaction, redb::Error> {
        let mut transaction = self.database.begin_write()?;
        transaction.set_quick_repair(self.is_damaged);
        Ok(transaction)
    }

    /// Does `work` in one transaction.
    fn change<T>(
        &mut self,
        work: impl FnOnce(&mut Tables<'_>) -> Result<T, redb::Error>,
    ) -> Result<T, redb::Error> {
        let transaction = self.begin_write()?;
        let mut tables = Tables::open(&transaction)?;
        let output = work(&mut tables)?;
        let growth = tables.close();
        transaction.commit()?;
        self.contents = self.contents.saturating_add_signed(growth);
        Ok(output)
    }
}

/// Whether the file was closed cleanly, and every page has its checksum. This writes nothing.
fn passes_check(path: &Path) -> bool {
    redb::Builder::new()
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true)
        .open_read_only(path)
        .is_ok()
}
