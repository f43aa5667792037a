//! Sessions' stored copies, in the object's SQLite database, and the alarm that expires them.
//!
//! Writes with no `await` between them commit together. An object that holds no session has no tables, so
//! a request for an unknown one leaves nothing behind. Sessions are stored under a hash of their ID.

use std::collections::BTreeMap;

use mcp_session_core::Time;
use mcp_session_core::server::{Edit, Endpoint, SessionId};
use worker::wasm_bindgen::JsValue;
use worker::{Result, SqlStorageValue as Sql, Storage, js_sys};

/// A row may hold 2 MB.
const ROW_BYTES: usize = 1 << 20;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS sessions (key TEXT PRIMARY KEY, expires REAL NOT NULL, knows TEXT) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS journal (session TEXT NOT NULL, bytes BLOB NOT NULL)";

pub(crate) struct Journal {
    storage: Storage,
    has_tables: bool,
    /// The server's version. The column `knows` holds it for each client that has heard of every change.
    version: String,
    entries: BTreeMap<String, Entry>,
    /// What this instance last set the alarm to, if that is still to come.
    alarm: Option<Time>,
}

struct Entry {
    expires: Time,
    /// Its client has heard of every change to this version of the server.
    is_current: bool,
    /// Known once this instance has had the session in memory.
    id: Option<SessionId>,
}

/// A session's name in storage and in logs, where its ID would be a credential.
pub(crate) fn key_of(id: SessionId) -> String {
    format!("{:032x}", id.digest())
}

fn millis(time: Time) -> f64 {
    (time - Time::EPOCH).as_millis() as f64
}

impl Journal {
    pub(crate) fn open(storage: Storage, version: String) -> Result<Self> {
        let sql = storage.sql();
        let has_tables = sql
            .exec("SELECT 1 FROM sqlite_master WHERE name = 'sessions'", None)?
            .raw()
            .next()
            .is_some();
        let mut entries = BTreeMap::new();
        if has_tables {
            for row in sql
                .exec("SELECT key, expires, knows FROM sessions", None)?
                .raw()
            {
                if let [Sql::String(key), Sql::Integer(expires), knows] = &row?[..] {
                    let expires =
                        Time::EPOCH + std::time::Duration::from_millis(expires.unsigned_abs());
                    let is_current = matches!(knows, Sql::String(known) if *known == version);
                    entries.insert(
                        key.clone(),
                        Entry {
                            expires,
                            is_current,
                            id: None,
                        },
                    );
                }
            }
        }
        Ok(Self {
            storage,
            has_tables,
            version,
            entries,
            alarm: None,
        })
    }

    pub(crate) fn expiry(&self, id: SessionId) -> Option<Time> {
        self.entries.get(&key_of(id)).map(|entry| entry.expires)
    }

    /// The stored sessions that are not in memory.
    fn sleeping<'j>(
        &'j mut self,
        endpoint: &'j Endpoint,
    ) -> impl Iterator<Item = (&'j String, &'j mut Entry)> {
        self.entries
            .iter_mut()
            .filter(|(_, entry)| entry.id.and_then(|id| endpoint.session(id)).is_none())
    }

    /// Notes that the sessions which `endpoint` lacks have missed an announcement.
    pub(crate) fn note_announcement(&mut self, endpoint: &Endpoint) -> Result<()> {
        let sql = self.storage.sql();
        for (key, entry) in self
            .sleeping(endpoint)
            .filter(|(_, entry)| entry.is_current)
        {
            sql.exec(
                "UPDATE sessions SET knows = NULL WHERE key = ?",
                vec![key.clone().into()],
            )?;
            entry.is_current = false;
        }
        Ok(())
    }

    /// Returns `true` if the session has missed an announcement or a deploy, of which it must now be told.
    pub(crate) fn note_restored(&mut self, id: SessionId) -> bool {
        let Some(entry) = self.entries.get_mut(&key_of(id)) else {
            return false;
        };
        entry.id = Some(id);
        let has_missed_changes = !entry.is_current;
        entry.is_current = true;
        has_missed_changes
    }

    pub(crate) fn read(&self, id: SessionId) -> Result<Vec<u8>> {
        let mut stored = Vec::new();
        let query = "SELECT bytes FROM journal WHERE session = ? ORDER BY rowid";
        for row in self
            .storage
            .sql()
            .exec(query, vec![key_of(id).into()])?
            .raw()
        {
            if let [Sql::Blob(bytes)] = &row?[..] {
                stored.extend_from_slice(bytes);
            }
        }
        Ok(stored)
    }

    pub(crate) fn write(&mut self, id: SessionId, edit: &Edit, expires: Time) -> Result<()> {
        let bytes = match edit {
            Edit::Delete => return self.delete(id),
            Edit::Keep => &[][..],
            Edit::Replace(bytes) | Edit::Append(bytes) => bytes,
        };
        let sql = self.storage.sql();
        let name = key_of(id);
        let key = || Sql::from(name.clone());
        if !std::mem::replace(&mut self.has_tables, true) {
            sql.exec(SCHEMA, None)?;
        }
        if let Edit::Replace(_) = edit {
            sql.exec("DELETE FROM journal WHERE session = ?", vec![key()])?;
        }
        for part in bytes.chunks(ROW_BYTES) {
            sql.exec(
                "INSERT INTO journal VALUES (?, ?)",
                vec![key(), part.to_vec().into()],
            )?;
        }
        let is_current = self.entries.get(&name).is_none_or(|entry| entry.is_current);
        let knows = if is_current {
            self.version.clone().into()
        } else {
            Sql::Null
        };
        sql.exec(
            "REPLACE INTO sessions VALUES (?, ?, ?)",
            vec![key(), millis(expires).into(), knows],
        )?;
        self.entries.insert(
            name,
            Entry {
                expires,
                is_current,
                id: Some(id),
            },
        );
        Ok(())
    }

    pub(crate) fn delete(&mut self, id: SessionId) -> Result<()> {
        self.delete_key(&key_of(id))
    }

    fn delete_key(&mut self, key: &str) -> Result<()> {
        if self.entries.remove(key).is_some() {
            for query in [
                "DELETE FROM journal WHERE session = ?",
                "DELETE FROM sessions WHERE key = ?",
            ] {
                self.storage.sql().exec(query, vec![key.into()])?;
            }
        }
        Ok(())
    }

    /// Deletes the expired sessions that `endpoint` lacks. It ends the others itself.
    pub(crate) fn handle_alarm(&mut self, now: Time, endpoint: &Endpoint) -> Result<()> {
        self.alarm = None;
        let expired = self
            .sleeping(endpoint)
            .filter(|(_, entry)| entry.expires <= now);
        let keys: Vec<_> = expired.map(|(key, _)| key.clone()).collect();
        keys.iter().try_for_each(|key| self.delete_key(key))
    }

    /// Sets the alarm for the first expiry or for `heartbeat`, whichever is sooner. If the object holds no
    /// session, it frees the storage. Setting an alarm is a write, so one that is too early stays.
    ///
    /// These take effect at once, like SQL, and the runtime resets the object if one fails.
    pub(crate) fn schedule(&mut self, heartbeat: Option<Time>) -> Result<()> {
        let storage = self.storage.as_raw();
        let expiries = self.entries.values().map(|entry| entry.expires);
        match expiries.chain(heartbeat).min() {
            Some(first) if self.alarm.is_none_or(|alarm| first < alarm) => {
                let date = js_sys::Date::new(&millis(first).into());
                drop(storage.set_alarm(date, JsValue::NULL.into())?);
                self.alarm = Some(first);
            }
            None if self.has_tables => {
                drop(storage.delete_alarm(JsValue::NULL.into())?);
                drop(storage.delete_all()?);
                self.has_tables = false;
                self.alarm = None;
            }
            _ => {}
        }
        Ok(())
    }
}
