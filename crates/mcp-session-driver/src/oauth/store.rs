//! Where a client keeps its tokens.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Holds the lock on an entry until it is dropped.
pub type StoreLock = Box<dyn Any + Send>;

/// Keeps one entry for each server. Entries are secret. Keys have only letters, digits and hyphens.
///
/// The methods are called on the runtime's threads, about once for each token, and should be quick.
pub trait TokenStore: Send + Sync + 'static {
    /// The entry, if there is one. This is called without the lock, and must never see half of a write.
    fn load(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Replaces the entry, or with `None` removes it. The caller holds the lock.
    fn save(&self, key: &str, entry: Option<&[u8]>) -> io::Result<()>;

    /// Locks the entry against everyone who shares the store, or gives `None` if another has it. A lock
    /// must not outlive its process.
    fn try_lock(&self, key: &str) -> io::Result<Option<StoreLock>>;
}

/// A folder of files that only their owner can read. Any number of processes may share it.
#[derive(Clone, Debug)]
pub struct FileStore {
    folder: Option<PathBuf>,
}

impl FileStore {
    /// Keeps tokens in `folder`, which is made when it is first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: Some(folder.into()),
        }
    }

    fn folder(&self) -> io::Result<&PathBuf> {
        let missing = || io::Error::other("there is no home folder; name a folder for tokens");
        self.folder.as_ref().ok_or_else(missing)
    }

    /// Runs `action` on the file for `key`, and names that file in its error.
    fn with_file<T>(
        &self,
        key: &str,
        extension: &str,
        action: impl FnOnce(&PathBuf) -> io::Result<T>,
    ) -> io::Result<T> {
        let path = self.folder()?.join(key).with_extension(extension);
        action(&path)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }
}

/// `.mcp-session/tokens` in the user's home. The XDG variables are not used, because hosts start their
/// servers without them, and a login made in a shell would not be found.
impl Default for FileStore {
    fn default() -> Self {
        let home = std::env::home_dir();
        Self {
            folder: home.map(|home| home.join(".mcp-session").join("tokens")),
        }
    }
}

impl TokenStore for FileStore {
    fn load(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.with_file(key, "json", |path| if_present(fs::read(path)))
    }

    fn save(&self, key: &str, entry: Option<&[u8]>) -> io::Result<()> {
        self.with_file(key, "json", |path| {
            // A process that was killed while it wrote may have left this behind.
            let draft = path.with_extension("new");
            if_present(fs::remove_file(&draft))?;
            let Some(entry) = entry else {
                return if_present(fs::remove_file(path)).map(drop);
            };
            let mut file = private_file().create_new(true).open(&draft)?;
            file.write_all(entry)?;
            file.sync_all()?;
            fs::rename(&draft, path)
        })
    }

    /// The lock is on a file of its own, since the entry's file is replaced by each write.
    fn try_lock(&self, key: &str) -> io::Result<Option<StoreLock>> {
        self.with_file(key, "lock", |path| {
            let mut folders = DirBuilder::new();
            #[cfg(unix)]
            folders.mode(0o700);
            folders.recursive(true).create(self.folder()?)?;
            let file: File = private_file().create(true).open(path)?;
            match file.try_lock() {
                Ok(()) => Ok(Some(Box::new(file) as StoreLock)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        })
    }
}

/// On Windows a file takes the permissions of its folder, and those of a user's profile admit no other user.
fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true);
    #[cfg(unix)]
    options.mode(0o600);
    options
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Keeps tokens until the process ends. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    saved: HashMap<String, Vec<u8>>,
    locked: HashSet<String>,
}

struct MemoryLock {
    store: MemoryStore,
    key: String,
}

impl MemoryStore {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl TokenStore for MemoryStore {
    fn load(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.entries().saved.get(key).cloned())
    }

    fn save(&self, key: &str, entry: Option<&[u8]>) -> io::Result<()> {
        match entry {
            Some(entry) => self.entries().saved.insert(key.to_owned(), entry.to_vec()),
            None => self.entries().saved.remove(key),
        };
        Ok(())
    }

    fn try_lock(&self, key: &str) -> io::Result<Option<StoreLock>> {
        if !self.entries().locked.insert(key.to_owned()) {
            return Ok(None);
        }
        Ok(Some(Box::new(MemoryLock {
            store: self.clone(),
            key: key.to_owned(),
        })))
    }
}

impl Drop for MemoryLock {
    fn drop(&mut self) {
        self.store.entries().locked.remove(&self.key);
    }
}

impl std::fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
