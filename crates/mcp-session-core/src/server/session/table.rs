//! The session table.

use std::collections::BTreeMap;
use std::sync::Arc;

use slotmap::SlotMap;

use super::idle::{Entry, IdleQueues};
use super::{Idle, IdleSummary, Session, SessionInfo, State};
use crate::Time;
use crate::resolution::{Fallbacks, KnownSession, OpenStreams, Request, SessionTable};
use crate::server::context::{Budget, Context};
use crate::server::event::SessionKey;
use crate::server::record::Record;
use crate::server::watchers::Watchers;
use crate::server::{CallId, Change, EndReason, Holder, Limits, SessionId};

/// The live sessions, and the indexes that must agree with them.
pub(crate) struct Sessions {
    sessions: SlotMap<SessionKey, Session>,
    by_id: BTreeMap<SessionId, SessionKey>,
    idle: IdleQueues,
    resource_watchers: Watchers<SessionKey>,
    open_streams: OpenStreams<SessionId>,
}

/// Finding sessions.
impl Sessions {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            sessions: SlotMap::default(),
            by_id: BTreeMap::new(),
            idle: IdleQueues::new(limits),
            resource_watchers: Watchers::default(),
            open_streams: OpenStreams::default(),
        }
    }

    pub(crate) fn key_of(&self, id: SessionId) -> Option<SessionKey> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn contains(&self, key: SessionKey) -> bool {
        self.sessions.contains_key(key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (SessionKey, &Session)> {
        self.sessions.iter()
    }

    /// The sessions that are to hear of `change`.
    pub(crate) fn audience(&self, change: &Change) -> Vec<SessionKey> {
        if let Change::Resource(_) = change {
            return self.resource_watchers.of(change);
        }
        self.iter()
            .filter(|(_, session)| session.hears_of_list_changes())
            .map(|(key, _)| key)
            .collect()
    }

    pub(crate) fn watched_resources(&self) -> impl Iterator<Item = &Change> {
        self.resource_watchers.changes()
    }
}

impl std::ops::Index<SessionKey> for Sessions {
    type Output = Session;

    fn index(&self, key: SessionKey) -> &Session {
        &self.sessions[key]
    }
}

impl SessionTable<SessionId> for Sessions {
    fn get(&self, id: &SessionId) -> Option<KnownSession<'_>> {
        let session = &self[self.key_of(*id)?];
        Some(KnownSession {
            principal: session.info.principal(),
            dialect: session.info.dialect(),
            is_initialized: session.handshake.state().is_initialized(),
        })
    }

    fn open_streams(&self) -> &OpenStreams<SessionId> {
        &self.open_streams
    }
}

/// Changing sessions.
impl Sessions {
    pub(crate) fn insert(
        &mut self,
        cx: &mut Context,
        holder: Holder,
        info: SessionInfo,
    ) -> SessionKey {
        let id = info.id();
        let new = |key| Session::new(&mut cx.budget, key, holder, info, cx.now);
        let key = self.sessions.insert_with_key(new);
        self.by_id.insert(id, key);
        key
    }

    pub(crate) fn remove(
        &mut self,
        budget: &mut Budget,
        key: SessionKey,
    ) -> Option<Arc<SessionInfo>> {
        let session = self.sessions.remove(key)?;
        self.idle.set(key, holder_of(budget, &session), None);
        for uri in &session.resources {
            let change = Change::Resource(uri.to_string());
            self.resource_watchers.remove(&change, key);
        }
        self.open_streams.remove(&session.info.id());
        self.by_id.remove(&session.info.id());
        Some(session.release(budget))
    }

    /// Makes a change that outlives the process.
    pub(crate) fn record(&mut self, cx: &mut Context, key: SessionKey, record: Record<'_>) {
        cx.journal.record(key, record);
        self.apply(&mut cx.budget, key, record);
    }

    /// Makes a change that is in the journal already.
    pub(crate) fn apply(&mut self, budget: &mut Budget, key: SessionKey, record: Record<'_>) {
        self.sessions[key].apply(budget, record);
        let watchers = &mut self.resource_watchers;
        match record {
            Record::Subscribed(uri) => watchers.add(Change::Resource(uri.into()), key),
            Record::Unsubscribed(uri) => watchers.remove(&Change::Resource(uri.into()), key),
            _ => {}
        }
    }

    /// Notes a request that has named the session.
    pub(crate) fn handle_request(&mut self, cx: &mut Context, key: SessionKey) {
        if !self[key].handshake.state().is_confirmed() {
            self.record(cx, key, Record::Confirmed);
        }
        self.touch(cx, key);
    }

    pub(crate) fn add_call(&mut self, cx: &mut Context, key: SessionKey, call: CallId) {
        self.sessions[key].calls.push(call);
        self.touch(cx, key);
    }

    pub(crate) fn remove_call(&mut self, cx: &mut Context, key: SessionKey, call: CallId) {
        self.sessions[key].calls.retain(|other| *other != call);
        self.touch(cx, key);
    }

    pub(crate) fn set_has_listener(
        &mut self,
        cx: &mut Context,
        key: SessionKey,
        has_listener: bool,
    ) {
        let session = &mut self.sessions[key];
        session.has_listener = has_listener;
        if !has_listener {
            self.open_streams.remove(&session.info.id());
        }
        self.touch(cx, key);
    }

    /// Lets the fallbacks pick an HTTP+SSE session, whose stream `request` has attached.
    pub(crate) fn offer_to_fallbacks(
        &mut self,
        key: SessionKey,
        request: &impl Request,
        fallbacks: Fallbacks<'_>,
    ) {
        let mut enabled = fallbacks.enabled.iter();
        if enabled.any(|fallback| fallback.searches_sessions()) {
            let id = self[key].info.id();
            self.open_streams.insert(id, request, fallbacks);
        }
    }

    /// Numbers a request to the session's client.
    pub(crate) fn count_server_request(&mut self, key: SessionKey) -> u32 {
        let sent = &mut self.sessions[key].server_requests_sent;
        *sent = sent.wrapping_add(1);
        *sent
    }

    /// Notes activity, which puts off the expiry of the session and of its stored copy.
    pub(crate) fn touch(&mut self, cx: &mut Context, key: SessionKey) {
        let session = &mut self.sessions[key];
        session.touch(cx.now);
        let queued_as = self.idle.entry(key).map(|(idle, _)| idle);
        let must_move = match session.state {
            State::Idle(idle) => queued_as != Some(idle),
            // An established session is busy for each call, so its entry is left to be corrected later.
            State::Busy => queued_as.is_some_and(|idle| idle != Idle::Established),
        };
        if must_move {
            let holder = holder_of(&cx.budget, session);
            self.idle.set(key, holder, true_entry(session));
        }
        cx.journal.note_activity(cx.now, key);
    }
}

/// Idle sessions.
impl Sessions {
    /// When to call [`Self::next_expired`].
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.idle.deadline()
    }

    /// A session that has been idle for too long, and why it ends.
    pub(crate) fn next_expired(&mut self, cx: &Context) -> Option<(SessionKey, EndReason)> {
        for idle in Idle::ALL {
            while self
                .idle
                .expiry(idle)
                .is_some_and(|expiry| expiry <= cx.now)
            {
                let (_, key) = self.idle.first(None, idle)?;
                if self.check_entry(&cx.budget, key) {
                    return Some((key, idle.end_reason()));
                }
            }
        }
        None
    }

    /// Adds the idle sessions of one holder, or of all, to `summary`. `name` says what a session is called there.
    pub(crate) fn summarize_idle<K: Copy>(
        &mut self,
        budget: &Budget,
        holder: Option<&Holder>,
        summary: &mut IdleSummary<K>,
        name: impl Fn(SessionKey) -> K,
    ) {
        if holder.is_some() {
            let holder_of = |key| holder_of(budget, &self.sessions[key]).clone();
            self.idle.sort_by_holder(holder_of);
        }
        for idle in Idle::ALL {
            while let Some((since, key)) = self.idle.first(holder, idle) {
                if self.check_entry(budget, key) {
                    summary.add(idle, self.idle.len(holder, idle), since, name(key));
                    break;
                }
            }
        }
    }

    /// Returns true if the session's entry in the idle queues is right. Otherwise it corrects the entry.
    fn check_entry(&mut self, budget: &Budget, key: SessionKey) -> bool {
        let session = &self.sessions[key];
        let entry = true_entry(session);
        if entry == self.idle.entry(key) {
            return true;
        }
        self.idle.set(key, holder_of(budget, session), entry);
        false
    }
}

fn true_entry(session: &Session) -> Option<Entry> {
    match session.state {
        State::Idle(idle) => Some((idle, session.last_active)),
        State::Busy => None,
    }
}

fn holder_of<'b>(budget: &'b Budget, session: &Session) -> &'b Holder {
    budget.holder(session.account()).unwrap_or(&Holder::Unknown)
}
