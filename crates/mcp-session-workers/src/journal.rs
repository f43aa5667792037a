//! Sessions' stored copies, in the object's SQLite database, and the alarm that expires them.
//!
//! Writes with no `await` between them commit together. An object that holds no session has no tables, so
//! a request for an unknown one leaves nothing behind.

use std::collections::BTreeMap;

use mcp_session_core::Time;
use mcp_session_core::server::{Edit, SessionId};
use worker::wasm_bindgen::JsValue;
use worker::{Result, SqlStorageValue as Sql, Storage, js_sys};

/// A row may hold 2 MB.
const ROW_BYTES: usize = 1 << 20;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS sessions (id TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS journal (session TEXT NOT NULL, bytes BLOB NOT NULL)";

pub(crate) struct Journal {
    storage: Storage,
    has_tables: bool,
    expiries: BTreeMap<SessionId, Time>,
    /// What this instance last set the alarm to, if that is still to come.
    alarm: Option<Time>,
}

fn millis(time: Time) -> f64 {
    (time - Time::EPOCH).as_millis() as f64
}

impl Journal {
    pub(crate) fn open(storage: Storage) -> Result<Self> {
        let sql = storage.sql();
        let has_tables =
            sql.exec("SELECT 1 FROM sqlite_master WHERE name = 'sessions'", None)?.raw().next().is_some();
        let mut expiries = BTreeMap::new();
        if has_tables {
            for row in sql.exec("SELECT id, expires FROM sessions", None)?.raw() {
                if let [Sql::String(id), Sql::Integer(expires)] = &row?[..] {
                    let expires = Time::EPOCH + std::time::Duration::from_millis(expires.unsigned_abs());
                    expiries.extend(SessionId::parse(id).map(|id| (id, expires)));
                }
            }
        }
        Ok(Self { storage, has_tables, expiries, alarm: None })
    }

    /// Every stored session, and when it expires.
    pub(crate) fn sessions(&self) -> Vec<(SessionId, Time)> {
        self.expiries.iter().map(|(&id, &expires)| (id, expires)).collect()
    }

    pub(crate) fn expiry(&self, id: SessionId) -> Option<Time> {
        self.expiries.get(&id).copied()
    }

    pub(crate) fn read(&self, id: SessionId) -> Result<Vec<u8>> {
        let mut stored = Vec::new();
        let query = "SELECT bytes FROM journal WHERE session = ? ORDER BY rowid";
        for row in self.storage.sql().exec(query, vec![id.to_string().into()])?.raw() {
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
        let (sql, key) = (self.storage.sql(), || Sql::from(id.to_string()));
        if !std::mem::replace(&mut self.has_tables, true) {
            sql.exec(SCHEMA, None)?;
        }
        if let Edit::Replace(_) = edit {
            sql.exec("DELETE FROM journal WHERE session = ?", vec![key()])?;
        }
        for part in bytes.chunks(ROW_BYTES) {
            sql.exec("INSERT INTO journal VALUES (?, ?)", vec![key(), part.to_vec().into()])?;
        }
        sql.exec("REPLACE INTO sessions VALUES (?, ?)", vec![key(), millis(expires).into()])?;
        self.expiries.insert(id, expires);
        Ok(())
    }

    pub(crate) fn delete(&mut self, id: SessionId) -> Result<()> {
        if self.expiries.remove(&id).is_some() {
            for query in ["DELETE FROM journal WHERE session = ?", "DELETE FROM sessions WHERE id = ?"] {
                self.storage.sql().exec(query, vec![id.to_string().into()])?;
            }
        }
        Ok(())
    }

    pub(crate) fn alarm_rang(&mut self) {
        self.alarm = None;
    }

    /// Sets the alarm for the first expiry, or frees the object if it holds nothing. Setting an alarm is a
    /// write, so one that is too early stays.
    ///
    /// These take effect at once, like SQL, and the runtime resets the object if one fails.
    pub(crate) fn tidy(&mut self) -> Result<()> {
        let storage = self.storage.as_raw();
        match self.expiries.values().min() {
            Some(&first) if self.alarm.is_none_or(|alarm| first < alarm) => {
                drop(storage.set_alarm(js_sys::Date::new(&millis(first).into()), JsValue::NULL.into())?);
                self.alarm = Some(first);
            }
            None if self.has_tables => {
                drop((storage.delete_alarm(JsValue::NULL.into())?, storage.delete_all()?));
                (self.has_tables, self.alarm) = (false, None);
            }
            _ => {}
        }
        Ok(())
    }
}
