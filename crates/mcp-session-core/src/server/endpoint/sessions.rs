//! The session table: opening a session, the records that change it, and its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::Endpoint;
use super::expiry::EvictionRank;
use super::streams::Stream;
use super::subscriptions::Watcher;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::event_id::Owner;
use crate::server::record::{Record, StreamKind};
use crate::server::{
    CallId, CancelReason, Change, EndReason, Event, Reason, Refusal, SendError, SessionId,
    SessionInfo,
};
use crate::{Dialect, LogLevel, Time, Version};

/// The stream numbers that are the same in every session.
pub(super) const QUEUE: u64 = 0;
pub(super) const SHARED: u64 = 1;
/// Before 2026-07-28, the logs that a client gets until its session says otherwise.
pub(super) const DEFAULT_LOG_LEVEL: LogLevel = LogLevel::Info;
/// Cursors from this many earlier epochs stay valid.
const EPOCHS_KEPT: usize = 256;

pub(super) struct Session {
    // Changed only by `Endpoint::apply`:
    pub(super) info: Arc<SessionInfo>,
    pub(super) tag: u32,
    pub(super) epoch: u32,
    pub(super) confirmed: bool,
    pub(super) log_level: LogLevel,
    pub(super) resources: BTreeSet<Box<str>>,
    pub(super) value: Box<[u8]>,
    pub(super) streams: BTreeMap<u64, StreamKey>,
    pub(super) next_stream: u64,
    pub(super) state_bytes: usize,

    pub(super) calls: SmallVec<[CallId; 2]>,
    /// The attached streams that can draw from the queue. The last one does.
    pub(super) listeners: SmallVec<[StreamKey; 2]>,
    /// The last listen stream, if it had carried messages and broke, until the client's next GET shows
    /// whether it resumes that. The null key is one that was gone before a restore.
    pub(super) tail_in_doubt: Option<StreamKey>,
    pub(super) asks_made: u32,
    /// Written notifications that are kept for replay.
    pub(super) replay_bytes: usize,
    pub(super) last_active: Time,
    pub(super) queued: Option<EvictionRank>,
}

/// Where the IDs of new sessions come from.
pub(super) enum NewIds {
    Drawn,
    Offered(Option<SessionId>),
}

impl Session {
    /// What its event IDs begin with.
    pub(super) fn owner(&self) -> Owner {
        match self.info.dialect {
            Dialect::HttpSse => Owner::Session(self.info.id),
            _ => Owner::Tag(self.tag),
        }
    }

    /// A client that has not will list everything afterwards, so it needs no word of a change.
    pub(super) fn has_shaken_hands(&self) -> bool {
        self.confirmed || self.info.is_initialized()
    }

    pub(super) fn queue(&self) -> Option<StreamKey> {
        self.streams.get(&QUEUE).copied()
    }

    pub(super) fn shared_stream(&self) -> Option<StreamKey> {
        match self.info.dialect {
            Dialect::HttpSse => self.streams.get(&SHARED).copied(),
            _ => self.pipe_stream(),
        }
    }

    pub(super) fn pipe_stream(&self) -> Option<StreamKey> {
        self.listeners
            .first()
            .copied()
            .filter(|_| self.info.dialect == Dialect::Pipe)
    }
}

/// What a subscription to `uri` adds to a session's state: it is held twice, in two trees.
pub(super) fn subscription_bytes(uri: &str) -> usize {
    2 * uri.len() + 128
}

impl Endpoint {
    /// What the handshake of a live session settled.
    pub fn session(&self, id: SessionId) -> Option<&Arc<SessionInfo>> {
        Some(&self.sessions[*self.by_id.get(&id)?].info)
    }

    /// For a host that finds endpoints by session ID: the next session to open gets `id`, and the endpoint
    /// draws no more IDs of its own. With none on offer, a request that would open a session is refused with
    /// [`Reason::Misdirected`], so that the host can pick an ID and take it to that ID's endpoint.
    pub fn offer_session_id(&mut self, id: Option<SessionId>) {
        self.new_ids = NewIds::Offered(id);
    }

    /// The value that the application attached to a session; empty if there is none.
    pub fn session_value(&self, id: SessionId) -> Option<&[u8]> {
        Some(&self.sessions[*self.by_id.get(&id)?].value)
    }

    /// Attaches a small value to a session. It is stored and restored with it.
    pub fn set_session_value(
        &mut self,
        now: Time,
        id: SessionId,
        value: &[u8],
    ) -> Result<(), SendError> {
        let key = *self.by_id.get(&id).ok_or(SendError::Gone)?;
        if !self.has_room_in(
            key,
            value.len().saturating_sub(self.sessions[key].value.len()),
        ) {
            return Err(SendError::TooLarge);
        }
        self.record(now, key, Record::Value(value));
        self.hold_replies(key);
        Ok(())
    }

    /// Ends a session, with [`EndReason::Closed`] or [`EndReason::Released`]. Says whether it was live.
    pub fn end_session(&mut self, now: Time, id: SessionId, reason: EndReason) -> bool {
        self.by_id
            .get(&id)
            .copied()
            .map(|key| self.remove_session(now, key, reason))
            .is_some()
    }

    pub(super) fn has_room_in(&self, key: SessionKey, bytes: usize) -> bool {
        let total = self.usage.session_state_bytes + self.elsewhere.session_state_bytes;
        bytes == 0
            || self.sessions[key].state_bytes + bytes <= self.limits().session_state_bytes
                && total <= self.limits().total_session_state_bytes
    }

    pub(super) fn open_session(
        &mut self,
        now: Time,
        id: Option<SessionId>,
        dialect: Dialect,
        version: Version,
        principal: Option<&str>,
    ) -> Result<SessionKey, Refusal> {
        let id = match (id, &mut self.new_ids) {
            (None, NewIds::Offered(offer)) => {
                let unused = offer.take().filter(|id| !self.by_id.contains_key(id));
                Some(
                    unused
                        .ok_or_else(|| Reason::Misdirected.because("a session cannot open here"))?,
                )
            }
            _ => id,
        };
        self.make_room(now, 0)?;
        let [a, b, c, d, random @ ..] = self.entropy.draw::<20>();
        let key = self.insert_session(
            now,
            id.unwrap_or(SessionId::generate(random, self.shard, self.shards)),
        );
        self.record(
            now,
            key,
            Record::Opened {
                dialect,
                version,
                tag: u32::from_le_bytes([a, b, c, d]),
                principal,
            },
        );
        self.touch(now, key);
        Ok(key)
    }

    /// A blank session, for [`Record::Opened`] to fill in.
    pub(super) fn insert_session(&mut self, now: Time, id: SessionId) -> SessionKey {
        let (dialect, version) = (Dialect::Streamable, Version::LATEST_HANDSHAKE);
        let key = self.sessions.insert(Session {
            info: Arc::new(SessionInfo {
                id,
                principal: None,
                dialect,
                version,
                client: "".into(),
                capabilities_len: 0,
            }),
            tag: 0,
            epoch: 0,
            confirmed: false,
            log_level: DEFAULT_LOG_LEVEL,
            resources: BTreeSet::new(),
            value: Box::default(),
            streams: BTreeMap::new(),
            next_stream: SHARED,
            state_bytes: 0,
            calls: SmallVec::new(),
            listeners: SmallVec::new(),
            tail_in_doubt: None,
            asks_made: 0,
            replay_bytes: 0,
            last_active: now,
            queued: None,
        });
        self.by_id.insert(id, key);
        key
    }

    /// The only way in which a session's durable state changes.
    pub(super) fn record(&mut self, now: Time, key: SessionKey, record: Record<'_>) {
        self.journal_record(key, record);
        self.apply(now, key, record);
    }

    pub(super) fn apply(&mut self, now: Time, key: SessionKey, record: Record<'_>) {
        let session = &mut self.sessions[key];
        let (mut added, mut freed) = (0, 0);
        match record {
            Record::Opened {
                dialect,
                version,
                tag,
                principal,
            } => {
                let info = Arc::make_mut(&mut session.info);
                (info.dialect, info.version, info.principal) =
                    (dialect, version, principal.map(Arc::from));
                session.tag = tag;
                added = principal.map_or(0, str::len);
            }
            Record::Initialized {
                version,
                capabilities,
                client_info,
            } => {
                let info = Arc::make_mut(&mut session.info);
                (added, freed) = (capabilities.len() + client_info.len(), info.client.len());
                (info.version, info.client) =
                    (version, [capabilities, client_info].concat().into());
                info.capabilities_len = capabilities.len() as u32;
            }
            Record::Confirmed => session.confirmed = true,
            Record::LogLevel(level) => session.log_level = level,
            Record::Subscribed(uri) if session.resources.insert(uri.into()) => {
                added = subscription_bytes(uri);
                self.watch(Change::Resource(uri.into()), Watcher::Session(key));
            }
            Record::Unsubscribed(uri) if session.resources.remove(uri) => {
                freed = subscription_bytes(uri);
                self.unwatch(&Change::Resource(uri.into()), Watcher::Session(key));
            }
            Record::Subscribed(_) | Record::Unsubscribed(_) | Record::PipeCall { .. } => {}
            Record::Value(value) => {
                (added, freed) = (
                    value.len(),
                    std::mem::replace(&mut session.value, value.into()).len(),
                )
            }
            Record::Epoch(epoch) => {
                let ended = std::mem::replace(&mut session.epoch, epoch);
                for &stream in session.streams.values() {
                    let stream = &mut self.streams[stream];
                    stream.earlier_epochs.push((ended, stream.log.appended()));
                    stream
                        .earlier_epochs
                        .drain(..stream.earlier_epochs.len().saturating_sub(EPOCHS_KEPT));
                }
            }
            Record::NextStream(number) => session.next_stream = session.next_stream.max(number),
            Record::StreamOpened(number, kind) => {
                // A call's stream exists before it turns out to need a number.
                let stream = *session
                    .streams
                    .entry(number)
                    .or_insert_with(|| self.streams.insert(Stream::new(now, kind, Some(key))));
                self.streams[stream].number = Some(number);
                session.next_stream = session.next_stream.max(number + 1);
            }
            Record::Stream(number, record) => {
                if let Some(&stream) = session.streams.get(&number) {
                    self.apply_to_stream(now, stream, record);
                }
            }
            Record::StreamDropped(number) => {
                if let Some(stream) = session.streams.remove(&number) {
                    self.remove_stream(stream);
                }
            }
        }
        let session = &mut self.sessions[key];
        session.state_bytes = session.state_bytes + added - freed;
        self.usage.session_state_bytes = self.usage.session_state_bytes + added - freed;
    }

    pub(super) fn open_stream(
        &mut self,
        now: Time,
        key: SessionKey,
        kind: StreamKind,
    ) -> StreamKey {
        let number = if kind == StreamKind::Queue {
            QUEUE
        } else {
            self.sessions[key].next_stream
        };
        self.record(now, key, Record::StreamOpened(number, kind));
        self.sessions[key].streams[&number]
    }

    pub(super) fn remove_session(&mut self, now: Time, key: SessionKey, reason: EndReason) {
        self.leave_pipe(now, key, reason);
        for call in self.sessions[key].calls.clone() {
            let released = reason == EndReason::Released;
            self.cancel(
                now,
                call,
                if released {
                    CancelReason::Released
                } else {
                    CancelReason::SessionEnded
                },
            );
        }
        self.fail_session_asks(now, key);
        self.journal_end(now, key, reason);
        let info = self.discard_session(now, key);
        self.events.push_back(Event::SessionEnded(info, reason));
    }

    /// Frees a session that has no calls. Connections still get what is ready for them, and then end.
    pub(super) fn discard_session(&mut self, now: Time, key: SessionKey) -> Arc<SessionInfo> {
        for stream in std::mem::take(&mut self.sessions[key].streams).into_values() {
            self.orphan(now, stream);
        }
        self.close_ledger(key);
        let mut session = self.sessions.remove(key).expect("the key is live");
        for uri in std::mem::take(&mut session.resources) {
            self.unwatch(&Change::Resource(uri.into()), Watcher::Session(key));
        }
        self.idle.set(key, &mut session, None);
        self.by_id.remove(&session.info.id);
        self.usage.session_state_bytes -= session.state_bytes;
        session.info
    }
}
