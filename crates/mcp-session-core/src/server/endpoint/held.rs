//! Output that waits for the store, and what becomes of it when the store will not have it.

use super::Endpoint;
use super::journal::{Edit, Journal};
use crate::Time;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::{EndReason, ExchangeId, Refusal, SessionId};

/// An exchange that sends nothing until one of the session's writes is durable.
pub(super) struct Held {
    pub(super) exchange: ExchangeId,
    session: SessionId,
}

impl Endpoint {
    /// Says that the store has refused a session's write, because the session is another node's now.
    /// Call it before [`Self::handle_commit`] for that batch.
    ///
    /// Nothing that is not stored goes out. Streams break off, so that their clients resume and hear
    /// from the new owner. A call that has no stream to resume gets an error.
    pub fn abandon(&mut self, now: Time, id: SessionId) {
        self.end_session(now, id, EndReason::Released);
        let Some(journal) = &mut self.journal else {
            return;
        };
        journal.ended.remove(&id);
        let lost: Vec<_> = journal
            .held
            .extract_if(.., |held| held.session == id)
            .collect();
        lost.into_iter()
            .for_each(|held| self.interrupt(now, held.exchange));
    }

    /// Says that the store is down. Handshakes, GETs and DELETEs that wait for it get 503. Calls wait on.
    pub fn handle_outage(&mut self, now: Time) {
        let Some(journal) = &mut self.journal else {
            return;
        };
        let can_repeat = |held: &mut Held| {
            self.exchanges
                .get(held.exchange)
                .is_none_or(|exchange| exchange.repeatable && exchange.head.is_some())
        };
        let refused: Vec<_> = journal.held.extract_if(.., can_repeat).collect();
        refused
            .into_iter()
            .for_each(|held| self.refuse(now, held.exchange, &Refusal::store_unavailable()));
    }

    /// Holds an exchange back until the store has all of the session's records so far.
    pub(super) fn hold_until_stored(&mut self, id: ExchangeId, session: SessionKey) {
        self.hold(id, session, |journal| journal.batch_of(session));
    }

    /// Holds an exchange back until the store has the last write of a session that is ending.
    pub(super) fn hold_until_ended(&mut self, id: ExchangeId, session: SessionKey) {
        self.hold(id, session, |journal| {
            journal.batch_of(session).map(|_| journal.next_batch())
        });
    }

    /// Holds back the JSON replies of a session's running calls, since one of them has changed it.
    pub(super) fn hold_replies(&mut self, session: SessionKey) {
        if self.journal.is_none() {
            return;
        }
        for call in self.sessions[session].calls.clone() {
            let reader = self.calls[call]
                .stream
                .and_then(|stream| self.streams[stream].reader);
            if let Some(reader) =
                reader.filter(|&reader| self.exchanges[reader].undecided.is_some())
            {
                self.hold_until_stored(reader, session);
            }
        }
    }

    /// Follows the end of a stream's session: what is not stored yet goes out after the last write.
    pub(super) fn hold_last_output(&mut self, reader: ExchangeId, key: StreamKey) {
        let stream = &mut self.streams[key];
        let Some(session) = stream
            .session
            .filter(|_| stream.log.committed() < stream.log.appended())
        else {
            return;
        };
        stream.log.commit(u64::MAX);
        self.hold_until_ended(reader, session);
        let last = self
            .journal
            .as_ref()
            .and_then(|journal| journal.ended.get(&self.sessions[session].info.id));
        // The client needs its calls' outcomes, but must get no cursor for what the store never has.
        if last.is_none_or(|write| write.edit == Edit::Delete) {
            self.exchanges[reader].id_prefix = Box::default();
        }
    }

    fn hold(
        &mut self,
        id: ExchangeId,
        session: SessionKey,
        batch: impl FnOnce(&Journal) -> Option<u64>,
    ) {
        let Some(journal) = &mut self.journal else {
            return;
        };
        let exchange = &mut self.exchanges[id];
        let Some(batch) = batch(journal).filter(|&batch| batch > journal.stored) else {
            return;
        };
        if std::mem::replace(&mut exchange.batch, batch) <= journal.stored {
            journal.held.push(Held {
                exchange: id,
                session: self.sessions[session].info.id,
            });
        }
    }

    #[inline]
    pub(super) fn is_stored(&self, batch: u64) -> bool {
        batch == 0
            || self
                .journal
                .as_ref()
                .is_some_and(|journal| batch <= journal.stored)
    }
}
