//! The notes, in one file. A real server would have a database here.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Note {
    pub uri: String,
    pub title: String,
    pub text: String,
}

pub struct Notebook {
    path: PathBuf,
    by_owner: Mutex<BTreeMap<String, Vec<Note>>>,
}

impl Notebook {
    pub fn open(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        let by_owner = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => BTreeMap::new(),
            Err(error) => return Err(error),
        };
        let by_owner = Mutex::new(by_owner);
        Ok(Self { path, by_owner })
    }

    pub fn all(&self, owner: &str) -> Vec<Note> {
        let by_owner = self.by_owner.lock().unwrap();
        by_owner.get(owner).cloned().unwrap_or_default()
    }

    pub fn find(&self, owner: &str, uri: &str) -> Option<Note> {
        self.all(owner).into_iter().find(|note| note.uri == uri)
    }

    /// Adds a note, or replaces the text of the owner's note that has this title.
    pub fn write(&self, owner: &str, title: String, text: String) -> io::Result<Note> {
        let mut by_owner = self.by_owner.lock().unwrap();
        let mut changed = by_owner.clone();
        let count: usize = changed.values().map(Vec::len).sum();
        let mut note = Note {
            uri: format!("notes://{}", count + 1),
            title,
            text,
        };
        let notes = changed.entry(owner.into()).or_default();
        match notes.iter_mut().find(|old| old.title == note.title) {
            Some(old) => {
                note.uri = old.uri.clone();
                *old = note.clone();
            }
            None => notes.push(note.clone()),
        }

        let draft = self.path.with_extension("draft");
        fs::write(&draft, serde_json::to_vec(&changed)?)?;
        fs::rename(draft, &self.path)?;
        *by_owner = changed;
        Ok(note)
    }
}
