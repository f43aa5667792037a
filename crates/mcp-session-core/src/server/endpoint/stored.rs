//! What a host with a store needs: the journal, and restores.

use std::sync::Arc;

use super::Endpoint;
use super::room::Need;
use crate::replay::Lane;
use crate::server::event::SessionKey;
use crate::server::journal::{self, Expiry, snapshot};
use crate::server::record::{self, Record, StreamKind, StreamRecord};
use crate::server::session::State;
use crate::server::{
    Admitted, Batch, BatchId, EndReason, ExchangeId, Holder, Outcome, Refusal, RestoreError,
    SessionId, SessionInfo, SharedLimit, Write,
};
use crate::{Dialect, Json, RpcError, Time};

/// The journal.
impl Endpoint {
    /// Starts to keep a journal, before any session opens. From now on no client sees a session ID or an
    /// event that [`Self::handle_commit`] has not covered.
    pub fn keep_journal(&mut self) {
        self.cx.journal.start();
    }

    /// Whether [`Self::poll_journal`] has something to give.
    #[inline]
    pub fn has_journal_writes(&self) -> bool {
        self.cx.journal.has_writes()
    }

    /// Takes all that has been recorded since the last batch. However long it is left, what waits for a
    /// session stays within a few times the session's own size, and so does its stored copy.
    pub fn poll_journal(&mut self, now: Time) -> Option<Batch> {
        if !self.has_journal_writes() {
            return None;
        }
        self.cx.set_time(now);
        let (mut batch, changed) = self.cx.journal.start_batch();
        for key in changed {
            let streams = self.delivery.streams();
            let appended = |stream| Some(streams.get(stream)?.log().appended());
            self.cx.journal.await_messages(key, appended);
            batch.writes.extend(self.take_write(key));
        }
        Some(batch)
    }

    pub(super) fn take_write(&mut self, key: SessionKey) -> Option<Write> {
        let cx = &mut self.cx;
        let session = &self.sessions[key];
        let expiry = Expiry {
            idle_since: match session.state() {
                State::Busy => cx.now,
                State::Idle(_) => session.last_active(),
            },
            timeout: session.idle_state().timeout(cx.limits()),
        };
        let snapshot = || snapshot::write(key, session, self.delivery.streams());
        cx.journal
            .take_write(&mut cx.timers, cx.now, key, expiry, snapshot)
    }

    /// Says that a batch and all before it are durable, which releases the output that waited for them.
    pub fn handle_commit(&mut self, batch: BatchId) {
        let released = self.cx.journal.commit(batch);
        self.release_output(released);
    }

    /// The same for the writes of one session, so that a slow write holds up no other session's output.
    pub fn handle_session_commit(&mut self, id: SessionId, batch: BatchId) {
        let released = self
            .cx
            .journal
            .commit_session(id, self.sessions.key_of(id), batch);
        self.release_output(released);
    }

    /// Makes the session's next write a snapshot, for a store that has lost some or all of its copy.
    pub fn rewrite(&mut self, id: SessionId) {
        if let Some(key) = self.sessions.key_of(id) {
            self.cx.journal.rewrite(key);
        }
    }

    /// The stored sessions that have a call or a listener, or have been active since `since`.
    pub fn sessions_in_use(&self, since: Time) -> impl Iterator<Item = SessionId> {
        self.sessions.iter().filter_map(move |(key, session)| {
            let is_in_use = session.state() == State::Busy || session.last_active() >= since;
            (is_in_use && self.cx.journal.is_stored(key)).then(|| session.info().id())
        })
    }

    fn release_output(&mut self, released: Vec<journal::Output>) {
        for output in released {
            match output {
                journal::Output::Head(exchange) => self.cx.events.wake(exchange),
                journal::Output::Messages(stream, through) => {
                    self.delivery
                        .streams_mut()
                        .commit(&mut self.cx, stream, through);
                }
            }
        }
    }

    /// Says that the store has refused a session's write, because the session is another node's now.
    /// Call it before [`Self::handle_commit`] for that batch.
    ///
    /// Nothing that is not stored goes out. Streams break off, so that their clients resume and hear
    /// from the new owner. A call that has no stream to resume gets an error.
    pub fn abandon(&mut self, now: Time, id: SessionId) {
        self.end_session(now, id, EndReason::Released);
        self.at(now, |this| {
            for exchange in this.cx.journal.abandon(id) {
                this.delivery.interrupt(&mut this.cx, exchange);
            }
        });
    }

    /// Says that the store is down. Handshakes, GETs and DELETEs that wait for it get 503. Calls wait on.
    pub fn handle_outage(&mut self, now: Time) {
        self.at(now, |this| {
            for id in this.cx.journal.held() {
                let exchange = this.delivery.exchange(id);
                if exchange
                    .is_some_and(|exchange| exchange.is_repeatable() && exchange.head().is_some())
                {
                    this.delivery
                        .refuse(&mut this.cx, id, &Refusal::store_unavailable());
                }
            }
        });
    }

    /// Like [`Self::handle_request`], but a drain does not refuse it. This is for a session that a long call
    /// keeps on this node, so that no other node can serve the rest of it.
    pub fn handle_request_despite_drain(
        &mut self,
        now: Time,
        request: &mut Admitted,
    ) -> Result<ExchangeId, Refusal> {
        self.room.set_admits_during_drain(true);
        let opened = self.handle_request(now, request);
        self.room.set_admits_during_drain(false);
        opened
    }

    /// Releases every session that has no call and no listener, so that another node can have it.
    pub fn release_idle(&mut self, now: Time) {
        let idle = self
            .sessions
            .iter()
            .filter(|(_, session)| session.state() != State::Busy);
        for key in idle.map(|(key, _)| key).collect::<Vec<_>>() {
            self.at(now, |this| this.remove_session(key, EndReason::Released));
        }
    }

    /// Announces every list and every watched resource, for a host that has missed some announcement.
    pub fn announce_everything(&mut self, now: Time) {
        self.at(now, |this| this.calls().announce_everything());
    }

    /// Tells one session that the lists and the resources that it watches may have changed. Call it after
    /// [`Self::restore`], unless it is sure that the session has missed no announcement and no deploy.
    pub fn announce_everything_to(&mut self, now: Time, id: SessionId) {
        if let Some(key) = self.sessions.key_of(id) {
            self.at(now, |this| this.calls().announce_everything_to(key));
        }
    }
}

/// Snapshots and restores.
impl Endpoint {
    /// The shortest list of records that rebuilds a session, for [`Self::restore`].
    pub fn snapshot(&self, id: SessionId) -> Option<Vec<u8>> {
        let key = self.sessions.key_of(id)?;
        let session = &self.sessions[key];
        let mut frame = snapshot::write(key, session, self.delivery.streams());
        if session.info().dialect() == Dialect::Pipe {
            self.calls.write_pipe_calls(session.calls(), &mut frame);
        }
        Some(frame.finish())
    }

    /// Rebuilds a session from a snapshot or a journal. Calls that were running end in an error on their
    /// streams, and do not run again.
    pub fn restore(&mut self, now: Time, id: SessionId, stored: &[u8]) -> Result<(), RestoreError> {
        if self.sessions.key_of(id).is_some() || self.cx.journal.has_last_write(id) {
            return Err(RestoreError::Live);
        }
        let mut records = Vec::new();
        record::decode(stored, |record| {
            records.push(record);
            Ok(())
        })?;
        self.at(now, |this| {
            this.room.start_request();
            let (&opened, rest) = records.split_first().ok_or(RestoreError::Truncated)?;
            let (key, holder) = this.reopen(id, opened)?;
            // Room is made only after the records have proved good, so that bad bytes evict nobody.
            let rebuilt = this
                .rebuild(key, rest)
                .and_then(|()| this.claim_restored(key, &holder));
            if let Err(error) = rebuilt {
                this.discard_session(key);
                return Err(error);
            }
            this.revive(key, holder, rest, stored.len());
            Ok(())
        })
    }

    fn reopen(
        &mut self,
        id: SessionId,
        first: Record<'_>,
    ) -> Result<(SessionKey, Holder), RestoreError> {
        let Record::Opened {
            dialect,
            version,
            tag,
            principal,
        } = first
        else {
            return Err(RestoreError::Corrupt);
        };
        let principal = principal.map(Arc::from);
        let holder = Holder::new(principal.as_ref(), None);
        let info = SessionInfo::new(id, principal, dialect, version);
        Ok((self.insert_session(holder.clone(), info, tag), holder))
    }

    fn rebuild(&mut self, key: SessionKey, records: &[Record<'_>]) -> Result<(), RestoreError> {
        let streams = self.delivery.streams_mut();
        for &record in records {
            if !snapshot::can_follow(key, &self.sessions[key], streams, record) {
                return Err(RestoreError::Corrupt);
            }
            self.sessions.apply(&mut self.cx.budget, key, record);
            streams.apply_stored(&mut self.cx, key, record);
        }
        let is_http_sse = self.sessions[key].info().dialect() == Dialect::HttpSse;
        if is_http_sse && streams.of_session(key).shared().is_none() {
            return Err(RestoreError::Truncated);
        }
        Ok(())
    }

    /// Makes room for a session that is counted already.
    fn claim_restored(&mut self, key: SessionKey, holder: &Holder) -> Result<(), RestoreError> {
        let account = Some(self.sessions[key].account());
        for limit in [SharedLimit::Sessions, SharedLimit::SessionState] {
            let claimed = self.claim(Need::new(limit, 0, holder, account));
            claimed.map_err(|_| RestoreError::Full)?;
        }
        Ok(())
    }

    /// Puts a session that has been rebuilt into service, in a new epoch.
    fn revive(
        &mut self,
        key: SessionKey,
        holder: Holder,
        records: &[Record<'_>],
        stored_bytes: usize,
    ) {
        let info = self.sessions[key].info().clone();
        if info.dialect() != Dialect::Pipe {
            self.cx.journal.add_session(key, info.id(), stored_bytes);
        }
        self.report_opened(key);
        let epoch = u32::from_le_bytes(self.entropy.draw());
        let streams = self.delivery.streams_mut();
        streams.begin_epoch(&mut self.cx, key, epoch);

        let mut line = Vec::new();
        for stream in streams.of_session(key).all() {
            streams.revive(&mut self.cx, stream);
            for request_id in streams[stream].awaiting().to_vec() {
                Outcome::error(
                    Json::trusted(&request_id),
                    &RpcError::restarted(),
                    &mut line,
                );
                streams.append(&mut self.cx, stream, Lane::Pinned, &line);
                streams.record(&mut self.cx, stream, StreamRecord::Answered(&request_id));
            }
            if streams[stream].kind() == StreamKind::Call && !streams[stream].log().is_closed() {
                streams.close(&mut self.cx, stream);
            }
            streams.enforce_session_limit(&mut self.cx, stream);
        }
        self.sessions.touch(&mut self.cx, key);

        if info.dialect() == Dialect::Pipe {
            let stream = self.open_pipe_stream(key, holder);
            for record in records {
                if let Record::PipeCall { id, filter } = *record {
                    self.calls().revive_on_pipe(stream, id, filter);
                }
            }
        }
    }
}
