//! Sessions in one file, on redb.

mod database;
mod tables;

use std::collections::HashMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{
    Claim, Findings, Key, Outcome, Renewal, Store, Upkeep, Verdict, Write,
};

use self::database::{Database, Download};
use crate::parts::{self, Uploads};
use crate::worker::{Worker, random};

/// Keeps sessions in a file, for one node. Each commit is synced to disk.
///
/// The file is locked while the store is open, and on Unix only its owner can read it.
pub struct FileStore {
    worker: Worker<File>,
    state_key: StateKey,
}

struct File {
    path: PathBuf,
    /// `None` after an error, since redb has to be opened again before it takes more writes.
    database: Option<Database>,
    /// How often the file had been opened when this store last did so. It is the token of its claims.
    openings: u64,
    /// An error frees the file's lock, and another process has had the file since.
    was_taken: bool,
    state_key: StateKey,
    capacity: u64,
    uploads: Uploads,
    downloads: HashMap<Key, Download>,
}

impl FileStore {
    /// Opens or creates the file at `path`, for up to 1,000,000 sessions.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_capacity(path, 1_000_000)
    }

    /// Like [`Self::open`]. Past `sessions`, those that would expire soonest are removed.
    pub fn with_capacity(path: impl AsRef<Path>, sessions: u64) -> io::Result<Self> {
        let mut file = File {
            path: std::path::absolute(path)?,
            database: None,
            openings: 0,
            was_taken: false,
            state_key: StateKey(random()?),
            capacity: sessions,
            uploads: Uploads::default(),
            downloads: HashMap::new(),
        };
        file.with(|_, _| Ok(()))?;
        Ok(Self {
            state_key: file.state_key.clone(),
            worker: Worker::start(file)?,
        })
    }

    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut File, &mut Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Outcome<T> {
        self.worker.run(|file| file.with(work))
    }
}

impl Store for FileStore {
    fn state_key(&self) -> StateKey {
        self.state_key.clone()
    }

    fn renew(&self) -> Outcome<Renewal> {
        self.run(|file, database| {
            database.remove_expired(now(), file.capacity)?;
            database.compact_if_mostly_empty()?;
            Ok(Renewal {
                term: Duration::MAX,
                lapsed: std::mem::take(&mut file.was_taken),
            })
        })
    }

    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>> {
        self.run(move |file, database| {
            let mut earlier = std::mem::take(&mut file.downloads);
            let mut claims = Vec::new();
            for &key in &keys {
                let mut download = earlier.remove(&key).unwrap_or_default();
                let bytes = parts::claim_bytes(keys.len());
                let claim = database.claim(now(), key, bytes, &mut download)?;
                if claim == Claim::Partial {
                    file.downloads.insert(key, download);
                }
                claims.push(claim);
            }
            Ok(claims)
        })
    }

    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>> {
        self.run(move |file, database| {
            let parts = file.uploads.plan(&writes);
            let outcomes = database.write(now(), &parts)?;
            Ok(file.uploads.finish(writes.len(), &parts, &outcomes))
        })
    }

    fn upkeep(&self, upkeep: Upkeep) -> Outcome<Findings> {
        self.run(move |_, database| database.upkeep(now(), &upkeep))
    }

    fn close(&self) -> Outcome<()> {
        self.worker.run(|file| match file.database.take() {
            Some(database) => database.close().map_err(|error| file.explain(error)),
            None => Ok(()),
        })
    }
}

impl std::fmt::Debug for FileStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FileStore").finish_non_exhaustive()
    }
}

impl File {
    /// Does `work` on the database, which it opens first if need be.
    fn with<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Database) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        // redb may panic on a page that is damaged.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut database = match self.database.take() {
                Some(database) => database,
                None => self.open()?,
            };
            let output = work(self, &mut database)?;
            self.database = Some(database);
            Ok(output)
        }));
        outcome
            .unwrap_or_else(|_| Err(redb::Error::Corrupted("a page cannot be read".into())))
            .map_err(|error| self.explain(error))
    }

    fn open(&mut self) -> Result<Database, redb::Error> {
        let database = Database::open(&self.path, &mut self.state_key)?;
        self.was_taken |= self.openings > 0 && database.openings() > self.openings + 1;
        self.openings = database.openings();
        Ok(database)
    }

    fn explain(&self, error: redb::Error) -> io::Error {
        let path = self.path.display();
        let unreadable = |cause: &dyn std::fmt::Display| {
            let message = format!(
                "{path} cannot be read ({cause}), and has been left as it is: restore it from a \
                 backup, or move it away to start with no sessions"
            );
            io::Error::new(io::ErrorKind::InvalidData, message)
        };
        match error {
            redb::Error::DatabaseAlreadyOpen => io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!(
                    "{path} is in use: a file serves one node, and several need Valkey or Redis"
                ),
            ),
            redb::Error::Corrupted(cause) => unreadable(&cause),
            redb::Error::Io(error) => match error.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => unreadable(&error),
                kind => io::Error::new(kind, format!("{path}: {error}")),
            },
            error => io::Error::other(format!("{path}: {error}")),
        }
    }
}

/// The time in Unix milliseconds, which is how the file has it.
fn now() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use mcp_session_driver::store::Edit;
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
        let full = |_: &mut File, _: &mut Database| {
            Err::<(), _>(io::Error::from(io::ErrorKind::StorageFull).into())
        };
        block_on(store.run(full)).unwrap_err();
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
        assert!(block_on(first.renew()).unwrap().lapsed);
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
