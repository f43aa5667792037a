//! Sessions in one file, on redb.

use std::fs::OpenOptions;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{Claim, Edit, Key, Outcome, Renewal, Store, Verdict, Write};
use redb::backends::FileBackend;
use redb::{
    Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition,
};

use crate::worker::{Worker, random};

/// Each session's expiry in Unix milliseconds, token and last sequence.
const SESSIONS: TableDefinition<u128, (u64, u64, u64)> = TableDefinition::new("sessions");
/// The bytes of each session's writes, by sequence.
const PIECES: TableDefinition<(u128, u64), &[u8]> = TableDefinition::new("pieces");
const BY_EXPIRY: TableDefinition<(u64, u128), ()> = TableDefinition::new("by_expiry");
const STATE_KEY: TableDefinition<(), [u8; 32]> = TableDefinition::new("state_key");
/// How often the file has been opened.
const OPENINGS: TableDefinition<(), u64> = TableDefinition::new("openings");

/// Sessions are read once, when they are restored, so a large cache would be wasted.
const CACHE_BYTES: usize = 16 << 20;
/// A sweep removes no more than this, so that it holds up no commit for long.
const SWEEP_LEN: usize = 20_000;

/// Keeps sessions in a file, for one node. Each commit is synced to disk.
///
/// The file is locked while the store is open, and on Unix only its owner can read it.
pub struct FileStore {
    worker: Worker<File>,
    state_key: StateKey,
}

struct File {
    path: PathBuf,
    /// `None` after an error: redb has to be opened again before it takes more writes.
    database: Option<Database>,
    /// The token of its claims, which counts openings. An error frees the lock, and another process may
    /// have had the file in the meantime.
    token: u64,
    state_key: StateKey,
    capacity: u64,
}

struct Tables<'t> {
    sessions: Table<'t, u128, (u64, u64, u64)>,
    pieces: Table<'t, (u128, u64), &'static [u8]>,
    by_expiry: Table<'t, (u64, u128), ()>,
}

impl FileStore {
    /// Opens or creates the file at `path`, for up to 1,000,000 sessions.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_capacity(path, 1_000_000)
    }

    /// Like [`Self::open`]. Past `sessions`, those that would expire soonest are removed.
    pub fn with_capacity(path: impl AsRef<Path>, sessions: u64) -> io::Result<Self> {
        let (path, state_key) = (std::path::absolute(path)?, StateKey(random()?));
        let mut file = File {
            path,
            database: None,
            token: 0,
            state_key,
            capacity: sessions,
        };
        file.with(|_, _| Ok(()))?;
        let state_key = file.state_key.clone();
        Ok(Self {
            worker: Worker::start(file)?,
            state_key,
        })
    }
}

impl Store for FileStore {
    fn state_key(&self) -> StateKey {
        self.state_key.clone()
    }

    fn renew(&self) -> Outcome<Renewal> {
        self.worker.run(|file| {
            file.with(|file, database| sweep(database, file.capacity))?;
            Ok(Renewal {
                term: Duration::MAX,
                lapsed: false,
            })
        })
    }

    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>> {
        self.worker
            .run(move |file| file.with(|file, database| claim(database, file.token, &keys)))
    }

    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>> {
        self.worker.run(move |file| {
            file.with(|_, database| {
                let (transaction, now) = (database.begin_write()?, now());
                let mut tables = Tables::open(&transaction)?;
                let verdicts = writes
                    .iter()
                    .map(|write| tables.write(now, write))
                    .collect::<Result<_, _>>()?;
                drop(tables);
                transaction.commit()?;
                Ok(verdicts)
            })
        })
    }
}

impl std::fmt::Debug for FileStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FileStore").finish_non_exhaustive()
    }
}

impl File {
    fn with<T>(
        &mut self,
        work: impl FnOnce(&Self, &Database) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        let outcome = self
            .database
            .take()
            .map_or_else(|| self.open(), Ok)
            .and_then(|database| {
                let outcome = work(self, &database)?;
                self.database = Some(database);
                Ok(outcome)
            });
        outcome.map_err(|error| match (self.path.display(), error) {
            (path, redb::Error::DatabaseAlreadyOpen) => io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!(
                    "{path} is in use: a file serves one node, and several need Valkey or Redis"
                ),
            ),
            (path, redb::Error::Io(error)) => {
                io::Error::new(error.kind(), format!("{path}: {error}"))
            }
            (path, error) => io::Error::other(format!("{path}: {error}")),
        })
    }

    fn open(&mut self) -> Result<Database, redb::Error> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.path)?;
        let backend = FileBackend::new(file.try_clone()?);
        let database = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .create_with_backend(backend)?;
        #[cfg(unix)]
        {
            // For a file that was there already, and only now that it is known to be a store.
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            // A commit syncs the file's bytes, and not its name.
            std::fs::File::open(self.path.canonicalize()?.with_file_name(""))?.sync_all()?;
        }
        let transaction = database.begin_write()?;
        Tables::open(&transaction)?;
        self.state_key.0 = transaction
            .open_table(STATE_KEY)?
            .entry(())?
            .or_insert(self.state_key.0)?
            .value();
        self.token = transaction
            .open_table(OPENINGS)?
            .entry(())?
            .or_insert(0)?
            .value()
            + 1;
        transaction.open_table(OPENINGS)?.insert((), self.token)?;
        transaction.commit()?;
        Ok(database)
    }
}

fn now() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

fn claim(database: &Database, token: u64, keys: &[Key]) -> Result<Vec<Claim>, redb::Error> {
    let (transaction, now) = (database.begin_read()?, now());
    let (sessions, pieces) = (
        transaction.open_table(SESSIONS)?,
        transaction.open_table(PIECES)?,
    );
    let claim = |&Key(key): &Key| {
        let session = sessions.get(key)?.map(|session| session.value());
        let Some((_, _, sequence)) = session.filter(|&(expiry, ..)| expiry > now) else {
            return Ok(Claim::Absent);
        };
        let mut bytes = Vec::new();
        for piece in pieces.range((key, 0)..=(key, u64::MAX))? {
            bytes.extend_from_slice(piece?.1.value());
        }
        Ok(Claim::Granted {
            token,
            sequence,
            bytes,
        })
    };
    keys.iter().map(claim).collect()
}

/// Removes what has expired, and what is over `capacity`. With neither, it writes nothing.
fn sweep(database: &Database, capacity: u64) -> Result<(), redb::Error> {
    let (by_expiry, now) = (database.begin_read()?.open_table(BY_EXPIRY)?, now());
    let (surplus, mut doomed) = (by_expiry.len()?.saturating_sub(capacity), Vec::new());
    let mut unexpired = 0;
    for entry in by_expiry.iter()?.take(SWEEP_LEN) {
        let (expiry, key) = entry?.0.value();
        if expiry > now && doomed.len() as u64 >= surplus {
            break;
        }
        doomed.push(key);
        unexpired += usize::from(expiry > now);
    }
    if unexpired > 0 {
        tracing::warn!(
            sessions = unexpired,
            capacity,
            "the session file is full: dropping unexpired sessions"
        );
    }
    if !doomed.is_empty() {
        let transaction = database.begin_write()?;
        let mut tables = Tables::open(&transaction)?;
        doomed.into_iter().try_for_each(|key| tables.remove(key))?;
        drop(tables);
        transaction.commit()?;
    }
    Ok(())
}

impl<'t> Tables<'t> {
    fn open(transaction: &'t redb::WriteTransaction) -> Result<Self, redb::Error> {
        Ok(Self {
            sessions: transaction.open_table(SESSIONS)?,
            pieces: transaction.open_table(PIECES)?,
            by_expiry: transaction.open_table(BY_EXPIRY)?,
        })
    }

    fn write(&mut self, now: u64, write: &Write) -> Result<Verdict, redb::Error> {
        let Write {
            key: Key(key),
            token,
            sequence,
            ..
        } = *write;
        let stored = self.sessions.get(key)?.map(|session| session.value());
        let old_expiry = match stored.filter(|&(expiry, ..)| expiry > now) {
            Some((_, newest, last)) if token < newest || sequence > last + 1 => {
                return Ok(Verdict::Fenced);
            }
            Some((_, _, last)) if sequence <= last => return Ok(Verdict::Stored),
            Some((expiry, ..)) => expiry,
            None if write.edit == Edit::Delete || (token, sequence) == (0, 1) => {
                self.remove(key).map(|()| 0)?
            }
            None => return Ok(Verdict::Fenced),
        };
        match &write.edit {
            Edit::Delete => return self.remove(key).map(|()| Verdict::Stored),
            Edit::Replace(_) => self.remove_pieces(key)?,
            Edit::Append(_) | Edit::Keep => {}
        }
        if let Edit::Replace(bytes) | Edit::Append(bytes) = &write.edit {
            self.pieces.insert((key, sequence), &bytes[..])?;
        }
        let expiry = write
            .keep_for
            .map_or(old_expiry, |span| now.saturating_add(millis(span)));
        self.by_expiry.remove((old_expiry, key))?;
        self.by_expiry.insert((expiry, key), ())?;
        self.sessions.insert(key, (expiry, token, sequence))?;
        Ok(Verdict::Stored)
    }

    fn remove(&mut self, key: u128) -> Result<(), redb::Error> {
        let Some((expiry, ..)) = self.sessions.remove(key)?.map(|session| session.value()) else {
            return Ok(());
        };
        self.by_expiry.remove((expiry, key))?;
        self.remove_pieces(key)
    }

    fn remove_pieces(&mut self, key: u128) -> Result<(), redb::Error> {
        Ok(self
            .pieces
            .retain_in((key, 0)..=(key, u64::MAX), |_, _| false)?)
    }
}

#[cfg(test)]
mod tests {
    use mcp_session_std::block_on;

    use super::*;

    fn write(store: &FileStore, token: u64, sequence: u64, bytes: &[u8]) -> Verdict {
        let (edit, keep_for) = (Edit::Append(bytes.into()), Some(Duration::from_secs(3600)));
        let write = Write {
            key: Key(1),
            token,
            sequence,
            edit,
            keep_for,
            release: false,
        };
        block_on(store.commit([write].into())).unwrap()[0]
    }

    fn token(store: &FileStore) -> u64 {
        match block_on(store.claim(vec![Key(1)])).unwrap()[0] {
            Claim::Granted { token, .. } => token,
            ref other => panic!("{other:?}"),
        }
    }

    fn fail(store: &FileStore) {
        let full = |_: &File, _: &Database| {
            Err::<(), _>(io::Error::from(io::ErrorKind::StorageFull).into())
        };
        block_on(store.worker.run(move |file| file.with(full))).unwrap_err();
    }

    #[test]
    fn a_process_that_had_the_file_during_an_outage_fences_the_first() {
        let folder = tempfile::tempdir().unwrap();
        let open = || FileStore::open(folder.path().join("sessions")).unwrap();
        let first = open();
        write(&first, 0, 1, b"a");
        let early = token(&first);
        fail(&first);
        let second = open();
        assert_eq!(write(&second, token(&second), 2, b"b"), Verdict::Stored);
        drop(second);
        assert_eq!(write(&first, early, 2, b"not a retry"), Verdict::Fenced);
        assert_eq!(write(&first, token(&first), 3, b"c"), Verdict::Stored);
    }

    #[test]
    fn a_file_that_is_deleted_during_an_outage_is_made_again_with_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sessions");
        let store = FileStore::open(&path).unwrap();
        fail(&store);
        std::fs::remove_file(&path).unwrap();
        block_on(store.renew()).unwrap();
        let key = store.state_key();
        drop(store);
        assert_eq!(FileStore::open(&path).unwrap().state_key().0, key.0);
    }
}
