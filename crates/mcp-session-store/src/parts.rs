//! Splits large writes and reads into parts, so that no operation takes long.
//!
//! A store *stages* the parts of a write beside the stored session, and applies them together with the last.
//! So a write is still all or nothing.

use std::collections::HashMap;

use mcp_session_driver::store::{Edit, Key, Verdict, Write};

/// The most bytes of one write in one commit. A stream's default window fits, with its framing.
const PART_BYTES: usize = 320 * 1024;
/// About the most bytes in one commit or claim.
const OPERATION_BYTES: usize = 2 << 20;
/// A write up to this size never waits for its turn.
const SMALL_BYTES: usize = 4096;

/// What one commit takes of a write.
pub(crate) struct Part<'w> {
    /// The write's place in the commit.
    pub(crate) index: usize,
    pub(crate) write: &'w Write,
    /// How many of the write's bytes come before these.
    pub(crate) offset: usize,
    pub(crate) bytes: &'w [u8],
    pub(crate) is_last: bool,
}

/// What became of a [`Part`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Stored,
    Fenced,
    /// The store has staged this many of the write's bytes, and the next part starts there.
    Staged(usize),
}

/// The writes that a store has not finished.
#[derive(Default)]
pub(crate) struct Uploads {
    unfinished: HashMap<Key, Upload>,
    commits: u64,
}

#[derive(Clone, Copy)]
struct Upload {
    token: u64,
    sequence: u64,
    staged: usize,
    /// The commit in which it arrived or last had a turn.
    waits_since: u64,
}

impl Uploads {
    /// Chooses the parts for one commit. The writes that have waited longest go first.
    pub(crate) fn plan<'w>(&mut self, writes: &'w [Write]) -> Vec<Part<'w>> {
        self.commits += 1;
        let mut parts = Vec::new();
        let mut large = Vec::new();
        for (index, write) in writes.iter().enumerate() {
            if bytes_of(write).len() <= SMALL_BYTES {
                parts.push(Part::new(index, write, 0));
            } else {
                large.push((self.upload_of(write), index));
            }
        }
        large.sort_by_key(|(upload, _)| upload.waits_since);
        let mut planned = 0;
        for (mut upload, index) in large {
            if planned < OPERATION_BYTES {
                let part = Part::new(index, &writes[index], upload.staged);
                planned += part.bytes.len();
                parts.push(part);
                upload.waits_since = self.commits + 1;
            }
            self.unfinished.insert(writes[index].key, upload);
        }
        parts
    }

    /// Takes the outcome of each part, and gives the verdicts for the commit's `len` writes.
    pub(crate) fn finish(
        &mut self,
        len: usize,
        parts: &[Part<'_>],
        outcomes: &[Progress],
    ) -> Vec<Verdict> {
        let mut verdicts = vec![Verdict::Partial; len];
        for (part, outcome) in parts.iter().zip(outcomes) {
            let key = part.write.key;
            verdicts[part.index] = match *outcome {
                Progress::Stored => Verdict::Stored,
                Progress::Fenced => Verdict::Fenced,
                Progress::Staged(staged) => {
                    if let Some(upload) = self.unfinished.get_mut(&key) {
                        upload.staged = staged;
                    }
                    continue;
                }
            };
            self.unfinished.remove(&key);
        }
        verdicts
    }

    fn upload_of(&self, write: &Write) -> Upload {
        match self.unfinished.get(&write.key) {
            Some(&upload) if (upload.token, upload.sequence) == (write.token, write.sequence) => {
                upload
            }
            _ => Upload {
                token: write.token,
                sequence: write.sequence,
                staged: 0,
                waits_since: self.commits,
            },
        }
    }
}

impl<'w> Part<'w> {
    fn new(index: usize, write: &'w Write, offset: usize) -> Self {
        let rest = bytes_of(write).get(offset..).unwrap_or_default();
        Self {
            index,
            write,
            offset,
            bytes: &rest[..rest.len().min(PART_BYTES)],
            is_last: rest.len() <= PART_BYTES,
        }
    }

    /// Whether the stored session has events after this part, if the part decides that.
    pub(crate) fn leaves_events(&self) -> Option<bool> {
        match self.write.edit {
            _ if !self.is_last => None,
            _ if self.write.has_events() => Some(true),
            Edit::Replace(_) if self.write.sequence > 1 => Some(false),
            Edit::Delete => Some(false),
            _ => None,
        }
    }
}

fn bytes_of(write: &Write) -> &[u8] {
    match &write.edit {
        Edit::Replace(bytes) | Edit::Append(bytes) => bytes,
        Edit::Keep | Edit::Delete => &[],
    }
}

/// How many bytes one claim of `sessions` reads of each. It reads whole pieces, and at least one.
pub(crate) fn claim_bytes(sessions: usize) -> usize {
    (OPERATION_BYTES / sessions.max(1)).min(PART_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_is_bounded_and_every_write_gets_its_turn() {
        let write = |key, len| Write {
            key: Key(key),
            token: 0,
            sequence: 1,
            edit: Edit::Replace(vec![0; len]),
            keep_for: None,
            release: false,
        };
        let mut writes: Vec<_> = (0..20).map(|key| write(key, 4 * PART_BYTES)).collect();
        writes.push(write(20, 100));
        let mut uploads = Uploads::default();
        let mut served = Vec::new();
        for _ in 0..3 {
            let parts = uploads.plan(&writes);
            let bytes: usize = parts.iter().map(|part| part.bytes.len()).sum();
            assert!(bytes < OPERATION_BYTES + PART_BYTES + SMALL_BYTES);
            assert_eq!(parts[0].index, 20);
            served.extend(parts[1..].iter().map(|part| part.index));
        }
        assert_eq!(served[..20], Vec::from_iter(0..20));
    }
}
