//! A session: what its handshake settled, what its client has asked for since, and whether it is in use.
//!
//! The part that outlives a process changes only by [`Session::apply`], so a journal of those records rebuilds
//! it. The session's streams are kept apart, in [`stream`](super::stream).

mod idle;
mod info;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use idle::{Idle, IdleSummary};
pub use info::SessionInfo;
pub(crate) use table::Sessions;

use super::context::{AccountOwner, Budget};
use super::event::SessionKey;
use super::record::Record;
use super::watchers::subscription_bytes;
use super::{AccountId, CallId, Charge, Holder, SharedLimit};
use crate::handshake::{ServerHandshake, ServerState};
use crate::{Dialect, LogLevel, Rules, Time};

/// Before 2026-07-28, the logs that a client gets until it sets a level.
pub(crate) const DEFAULT_LOG_LEVEL: LogLevel = LogLevel::Info;

/// Whether a session is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A call or a listener holds off its expiry.
    Busy,
    /// It expires, or makes room for another, unless a request comes first.
    Idle(Idle),
}

pub(crate) struct Session {
    info: Arc<SessionInfo>,
    handshake: ServerHandshake,
    log_level: LogLevel,
    /// The URIs of the resources that it has subscribed to.
    resources: BTreeSet<Box<str>>,
    /// What the application has attached to it.
    value: Box<[u8]>,

    state: State,
    last_active: Time,
    calls: SmallVec<[CallId; 2]>,
    has_listener: bool,
    server_requests_sent: u32,

    /// Its one place among `limits.sessions`.
    place: Charge,
    state_bytes: Charge,
}

impl Session {
    /// A session counts as busy until it is first [touched](Self::touch), so that it cannot be evicted while it
    /// is being opened or restored.
    fn new(
        budget: &mut Budget,
        key: SessionKey,
        holder: Holder,
        info: SessionInfo,
        now: Time,
    ) -> Self {
        let mut place = budget.open(holder, AccountOwner::Session(key), SharedLimit::Sessions);
        budget.set(&mut place, 1);
        let mut state_bytes = budget.charge(place.account(), SharedLimit::SessionState);
        budget.set(&mut state_bytes, info.bytes());
        Self {
            handshake: ServerHandshake::new(info.dialect(), info.version()),
            info: Arc::new(info),
            log_level: DEFAULT_LOG_LEVEL,
            resources: BTreeSet::new(),
            value: Box::default(),
            state: State::Busy,
            last_active: now,
            calls: SmallVec::new(),
            has_listener: false,
            server_requests_sent: 0,
            place,
            state_bytes,
        }
    }

    pub(crate) fn info(&self) -> &Arc<SessionInfo> {
        &self.info
    }

    pub(crate) fn handshake(&self) -> &ServerHandshake {
        &self.handshake
    }

    pub(crate) fn rules(&self) -> Rules {
        self.info.dialect().rules(self.info.version())
    }

    pub(crate) fn log_level(&self) -> LogLevel {
        self.log_level
    }

    pub(crate) fn resources(&self) -> &BTreeSet<Box<str>> {
        &self.resources
    }

    pub(crate) fn value(&self) -> &[u8] {
        &self.value
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }

    pub(crate) fn last_active(&self) -> Time {
        self.last_active
    }

    /// Its calls in flight, oldest first.
    pub(crate) fn calls(&self) -> &[CallId] {
        &self.calls
    }

    pub(crate) fn account(&self) -> AccountId {
        self.place.account()
    }

    /// How much of `limits.session_state_bytes` it uses.
    pub(crate) fn state_bytes(&self) -> usize {
        self.state_bytes.amount()
    }

    /// Whether it is told when a list changes. Until its client has spoken, that has listed nothing.
    pub(crate) fn hears_of_list_changes(&self) -> bool {
        match self.handshake.state() {
            ServerState::AwaitingInitialize => false,
            // Over HTTP, the client may have shaken hands and listed things in an earlier session, before it
            // reconnected. A pipe has no earlier session, so its client has never shaken hands.
            ServerState::Skipped => self.info.dialect() != Dialect::Pipe,
            ServerState::Unconfirmed | ServerState::Established => true,
        }
    }

    /// Whether it is a pipe whose client has shown no sign of a revision that has sessions.
    pub(crate) fn may_be_stateless(&self) -> bool {
        self.info.dialect() == Dialect::Pipe
            && self.handshake.state() == ServerState::AwaitingInitialize
    }

    /// The state that it is in whenever it is not busy.
    pub(crate) fn idle_state(&self) -> Idle {
        if self.info.dialect() == Dialect::HttpSse {
            Idle::StreamLost
        } else if self.handshake.state().is_confirmed() {
            Idle::Established
        } else {
            Idle::Unconfirmed
        }
    }

    /// Makes the change that `record` describes. Records about streams are for those to apply.
    fn apply(&mut self, budget: &mut Budget, record: Record<'_>) {
        let mut bytes = self.state_bytes();
        match record {
            Record::Initialized {
                version,
                capabilities,
                client_info,
            } => {
                let info = self.info.initialized(version, capabilities, client_info);
                bytes = bytes - self.info.bytes() + info.bytes();
                self.info = Arc::new(info);
                self.handshake.handle_initialize(version);
            }
            Record::Confirmed => self.handshake.handle_request(),
            Record::LogLevel(level) => self.log_level = level,
            Record::Subscribed(uri) if self.resources.insert(uri.into()) => {
                bytes += subscription_bytes(uri);
            }
            Record::Unsubscribed(uri) if self.resources.remove(uri) => {
                bytes -= subscription_bytes(uri);
            }
            Record::Value(value) => {
                bytes = bytes - self.value.len() + value.len();
                self.value = value.into();
            }
            _ => {}
        }
        budget.set(&mut self.state_bytes, bytes);
    }

    /// Notes activity. Every change of [`State`] happens here.
    fn touch(&mut self, now: Time) {
        self.last_active = self.last_active.max(now);
        self.state = if self.calls.is_empty() && !self.has_listener {
            State::Idle(self.idle_state())
        } else {
            State::Busy
        };
    }

    fn release(self, budget: &mut Budget) -> Arc<SessionInfo> {
        budget.release(self.place);
        budget.release(self.state_bytes);
        self.info
    }
}
