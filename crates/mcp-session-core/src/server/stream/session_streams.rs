//! The streams of one session, and what their event IDs have in common.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::Dialect;
use crate::replay::{self, SessionName};
use crate::server::event::StreamKey;
use crate::server::{AccountId, SessionId};

/// The number of a session's queue.
pub(crate) const QUEUE_NUMBER: u64 = 0;
/// The number of a session's first other stream, which in HTTP+SSE is its only one.
pub(crate) const SHARED_NUMBER: u64 = 1;

/// A listen stream that had carried messages when its connection broke. The last of them may not have arrived,
/// and only the client's next GET shows whether it resumes that stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BrokenListener {
    Kept(StreamKey),
    /// It was gone before the session was restored.
    Forgotten,
}

pub(crate) struct SessionStreams {
    id: SessionId,
    dialect: Dialect,
    /// The session's account, which pays for its streams.
    account: AccountId,
    tag: u32,
    epoch: u32,
    numbered: BTreeMap<u64, StreamKey>,
    next_number: u64,
    /// The attached streams that can take from the queue. The last one does.
    listeners: SmallVec<[StreamKey; 2]>,
    broken_listener: Option<BrokenListener>,
    /// A pipe's one stream, which has no number because it is never resumed.
    pipe: Option<StreamKey>,
}

impl SessionStreams {
    pub(crate) fn new(id: SessionId, dialect: Dialect, account: AccountId, tag: u32) -> Self {
        Self {
            id,
            dialect,
            account,
            tag,
            epoch: 0,
            numbered: BTreeMap::new(),
            next_number: SHARED_NUMBER,
            listeners: SmallVec::new(),
            broken_listener: None,
            pipe: None,
        }
    }

    pub(crate) fn id(&self) -> SessionId {
        self.id
    }

    pub(super) fn account(&self) -> AccountId {
        self.account
    }

    pub(crate) fn tag(&self) -> u32 {
        self.tag
    }

    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// The number that the next stream gets. Those below it have been used, even if their streams are gone.
    pub(crate) fn next_number(&self) -> u64 {
        self.next_number
    }

    /// What the resume decision needs to know.
    pub(crate) fn for_replay(&self) -> replay::Session {
        let is_http_sse = self.dialect == Dialect::HttpSse;
        replay::Session {
            session_name: if is_http_sse {
                SessionName::Session(self.id)
            } else {
                SessionName::Tag(self.tag)
            },
            epoch: self.epoch,
            has_one_stream: is_http_sse,
        }
    }

    pub(crate) fn get(&self, number: u64) -> Option<StreamKey> {
        self.numbered.get(&number).copied()
    }

    /// The streams that have a number, oldest first.
    pub(crate) fn numbered(&self) -> impl ExactSizeIterator<Item = (u64, StreamKey)> {
        self.numbered.iter().map(|(&number, &key)| (number, key))
    }

    /// Every stream that can outlast a single reply: those with a number, and a pipe's.
    pub(crate) fn all(&self) -> Vec<StreamKey> {
        let numbered = self.numbered.values().copied();
        self.pipe.into_iter().chain(numbered).collect()
    }

    /// The stream that holds the messages which belong to no call.
    pub(crate) fn queue(&self) -> Option<StreamKey> {
        self.get(QUEUE_NUMBER)
    }

    /// The stream that carries every message, in the dialects that have only one.
    pub(crate) fn shared(&self) -> Option<StreamKey> {
        match self.dialect {
            Dialect::HttpSse => self.get(SHARED_NUMBER),
            _ => self.pipe,
        }
    }

    pub(crate) fn pipe(&self) -> Option<StreamKey> {
        self.pipe
    }

    /// The streams that are attached to take from the queue, oldest first.
    pub(crate) fn listeners(&self) -> &[StreamKey] {
        &self.listeners
    }

    /// Starts a new epoch, and returns the one that has ended.
    pub(super) fn begin_epoch(&mut self, epoch: u32) -> u32 {
        std::mem::replace(&mut self.epoch, epoch)
    }

    pub(super) fn skip_to_number(&mut self, number: u64) {
        self.next_number = self.next_number.max(number);
    }

    pub(super) fn insert(&mut self, number: u64, key: StreamKey) {
        self.numbered.insert(number, key);
        self.skip_to_number(number + 1);
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<StreamKey> {
        self.numbered.remove(&number)
    }

    pub(super) fn set_pipe(&mut self, key: StreamKey) {
        self.pipe = Some(key);
    }

    /// Makes `key` the newest listener.
    pub(super) fn add_listener(&mut self, key: StreamKey) {
        self.remove_listener(key);
        self.listeners.push(key);
    }

    /// Returns whether `key` was a listener.
    pub(super) fn remove_listener(&mut self, key: StreamKey) -> bool {
        let before = self.listeners.len();
        self.listeners.retain(|listener| *listener != key);
        self.listeners.len() < before
    }

    pub(super) fn replace_broken_listener(
        &mut self,
        broken: Option<BrokenListener>,
    ) -> Option<BrokenListener> {
        std::mem::replace(&mut self.broken_listener, broken)
    }
}
