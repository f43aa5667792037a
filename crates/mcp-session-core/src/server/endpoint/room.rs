//! Admits new work within the limits that all clients share, and takes room back from whoever must give it up.
//!
//! [`fairness`](super::fairness) decides who that is.

use std::time::Duration;

use super::{Endpoint, fairness};
use crate::server::context::AccountOwner;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::gate::RequestParts;
use crate::server::record::StreamKind;
use crate::server::session::State;
use crate::server::{
    AccountId, CallId, CancelReason, EndReason, Event, ExchangeId, Holder, LimitCounts, Limits,
    Reason, Refusal, SharedLimit, Usage,
};
use crate::{Dialect, Time};

/// The host hears no more often than this that one limit has been reached.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What a request wants of a shared limit, and who sent it.
#[derive(Clone)]
pub(super) struct Need {
    pub(super) limit: SharedLimit,
    pub(super) amount: usize,
    pub(super) holder: Holder,
    /// The account of its session, if it has one.
    pub(super) account: Option<AccountId>,
}

impl Need {
    pub(super) fn new(
        limit: SharedLimit,
        amount: usize,
        holder: &Holder,
        account: Option<AccountId>,
    ) -> Self {
        Self {
            limit,
            amount,
            holder: holder.clone(),
            account,
        }
    }
}

/// One endpoint's view of the shared limits.
pub(super) struct Room {
    /// Whether there are other shards, so that only the host can bring all holders together.
    is_sharded: bool,
    elsewhere: Usage,
    ceilings: Usage,
    /// What the last request was refused for.
    unmet: Option<Need>,
    /// The limits that the next request may pass, because a heavier holder has paid for it.
    allowances: Vec<SharedLimit>,
    /// Whether the request that is being served is taken even during a drain.
    admits_during_drain: bool,
    limits_reached: LimitCounts,
    last_warnings: [Option<Time>; SharedLimit::ALL.len()],
}

impl Room {
    pub(super) fn new(limits: &Limits, is_sharded: bool) -> Self {
        Self {
            is_sharded,
            elsewhere: Usage::default(),
            ceilings: limits.ceilings(),
            unmet: None,
            allowances: Vec::new(),
            admits_during_drain: false,
            limits_reached: LimitCounts::default(),
            last_warnings: [None; SharedLimit::ALL.len()],
        }
    }

    pub(super) fn elsewhere(&self) -> &Usage {
        &self.elsewhere
    }

    pub(super) fn ceilings(&self) -> &Usage {
        &self.ceilings
    }

    pub(super) fn limits_reached(&self) -> LimitCounts {
        self.limits_reached
    }

    /// Whether an endpoint that is alone has grown past what it may hold. The host does this for shards.
    #[inline]
    pub(super) fn is_exceeded(&self, usage: &Usage) -> bool {
        !self.is_sharded && usage.exceeds_in_bytes(&self.ceilings)
    }

    /// Forgets what an earlier request was refused for.
    #[inline]
    pub(super) fn start_request(&mut self) {
        self.unmet = None;
    }

    /// Ends the allowances of a request that has been served or refused for good.
    #[inline]
    pub(super) fn finish_request(&mut self) {
        if self.unmet.is_none() {
            self.allowances.clear();
        }
    }

    pub(super) fn allow(&mut self, limit: SharedLimit) {
        self.allowances.push(limit);
    }

    pub(super) fn set_admits_during_drain(&mut self, admits: bool) {
        self.admits_during_drain = admits;
    }

    /// Counts that `limit` has been reached. Returns whether it is time to tell the host.
    fn note_reached(&mut self, now: Time, limit: SharedLimit) -> bool {
        self.limits_reached.count(limit);
        let last = &mut self.last_warnings[limit as usize];
        if last.is_some_and(|last| now < last + WARNING_INTERVAL) {
            return false;
        }
        *last = Some(now);
        true
    }
}

/// For a host that has several shards.
impl Endpoint {
    /// Says what counts against the limits outside this endpoint: other shards, and connections' buffers.
    #[inline]
    pub fn set_usage_elsewhere(&mut self, usage: Usage) {
        self.room.elsewhere = usage;
    }

    /// Whether the last request was refused for want of room that [`Self::make_room`] might find.
    #[inline]
    pub fn needs_room(&self) -> bool {
        self.room.unmet.is_some()
    }

    /// Makes room for the request that `shards[asking]` has just refused, at the cost of whoever holds the most.
    ///
    /// Returns whether to try the request again. Do that before the shard takes any other, and after telling it
    /// the new [usage elsewhere](Self::set_usage_elsewhere). An endpoint that is alone does all this by itself.
    pub fn make_room(now: Time, shards: &mut [&mut Self], asking: usize) -> bool {
        for shard in shards.iter_mut() {
            shard.cx.set_time(now);
        }
        let Some(need) = shards
            .get_mut(asking)
            .and_then(|shard| shard.room.unmet.take())
        else {
            return false;
        };
        let is_made = fairness::make_room(shards, asking, &need);
        if !is_made {
            shards[asking].room.finish_request();
        }
        for shard in shards {
            shard.follow_up();
        }
        is_made
    }

    /// Takes room back from whoever holds the most, until the shards together are within
    /// [`Limits::ceilings`]. Call it when their [usage](Self::usage) has grown past that.
    pub fn enforce_limits(now: Time, shards: &mut [&mut Self]) {
        for shard in shards.iter_mut() {
            shard.cx.set_time(now);
        }
        fairness::enforce_limits(shards);
    }

    /// Counts and reports a limit that was reached outside the endpoint, by connections or their
    /// buffers, in the same way as its own.
    pub fn note_limit(&mut self, now: Time, limit: SharedLimit, holder: &Holder) {
        self.at(now, |this| this.report_limit(limit, holder));
    }
}

/// Admission.
impl Endpoint {
    /// Says whether new work is taken, whose request holds `bytes`.
    #[inline]
    pub(super) fn check_accepting(
        &mut self,
        request: RequestParts<'_>,
        session: Option<SessionKey>,
        bytes: usize,
    ) -> Result<(), Refusal> {
        if self.cx.is_draining() && !self.room.admits_during_drain {
            return Err(
                Reason::ShuttingDown.because("the server is shutting down: try again shortly")
            );
        }
        self.claim_for(SharedLimit::Buffered, bytes, request, session)
    }

    /// A request about a task belongs to work that was admitted earlier, and may be what ends that work. So it
    /// is taken during a drain, and may use half of the margin above `limits.calls`.
    pub(super) fn check_room_for_task_request(
        &mut self,
        request: RequestParts<'_>,
        session: Option<SessionKey>,
        bytes: usize,
    ) -> Result<(), Refusal> {
        self.claim_for(SharedLimit::Buffered, bytes, request, session)?;
        let calls = self.cx.budget.total(SharedLimit::Calls) + self.room.elsewhere.calls;
        if calls < self.cx.limits().calls.midpoint(self.room.ceilings.calls) {
            return Ok(());
        }
        self.claim_for(SharedLimit::Calls, 1, request, session)
    }

    #[inline]
    pub(super) fn claim_for(
        &mut self,
        limit: SharedLimit,
        amount: usize,
        request: RequestParts<'_>,
        session: Option<SessionKey>,
    ) -> Result<(), Refusal> {
        if self.fits(limit, amount) {
            return Ok(());
        }
        let account = session.map(|key| self.sessions[key].account());
        let holder = match account.and_then(|account| self.cx.budget.holder(account)) {
            Some(holder) => holder.clone(),
            None => self.holder_of(request),
        };
        self.claim(Need::new(limit, amount, &holder, account))
    }

    /// Finds room for `need`, or refuses it.
    pub(super) fn claim(&mut self, need: Need) -> Result<(), Refusal> {
        while !self.fits(need.limit, need.amount) && !self.room.allowances.contains(&need.limit) {
            if self.room.is_sharded {
                self.room.unmet = Some(need.clone());
                return Err(refusal_for(need.limit));
            }
            if !fairness::make_room(&mut [self], 0, &need) {
                return Err(refusal_for(need.limit));
            }
        }
        Ok(())
    }

    #[inline]
    fn fits(&self, limit: SharedLimit, amount: usize) -> bool {
        let used = self.cx.budget.total(limit) + self.room.elsewhere.of(limit);
        let max = self.cx.limits().of(limit);
        match limit {
            // One message may cross a limit in bytes, so that even the largest can be served.
            SharedLimit::Buffered => used < max,
            SharedLimit::SessionState => used <= max,
            _ => used + amount <= max,
        }
    }

    pub(super) fn report_limit(&mut self, limit: SharedLimit, holder: &Holder) {
        if self.room.note_reached(self.cx.now, limit) {
            self.cx
                .events
                .push(Event::LimitReached(limit, holder.clone()));
        }
    }
}

/// Taking room back.
impl Endpoint {
    /// Ends a session to make room. With a journal, one that its client has used is only released, and can be
    /// restored.
    pub(super) fn evict(&mut self, key: SessionKey) {
        let session = &self.sessions[key];
        let is_used = session.handshake().state().is_confirmed() || session.state() == State::Busy;
        let is_pipe = session.info().dialect() == Dialect::Pipe;
        let stays_stored = self.cx.journal.is_kept() && is_used && !is_pipe;
        let reason = if stays_stored {
            EndReason::Released
        } else {
            EndReason::Evicted
        };
        self.remove_session(key, reason);
    }

    /// Takes some of `limit` from an account, about `wanted` if it can, and returns how much.
    ///
    /// A cancelled call counts as taken, though it holds its room until its handler has stopped.
    pub(super) fn take_from(
        &mut self,
        account: AccountId,
        limit: SharedLimit,
        wanted: usize,
    ) -> usize {
        let Some(&owner) = self.cx.budget.owner(account) else {
            return 0;
        };
        let held = self.cx.budget.held_in(account, limit);
        match (limit, owner) {
            (SharedLimit::Calls, _) => {
                let mut calls = self.calls_of(owner);
                let newest = calls.split_off(calls.len().saturating_sub(wanted));
                let taken = newest.len();
                self.calls().cancel_all(newest, CancelReason::Displaced);
                taken
            }
            (SharedLimit::Buffered, AccountOwner::Exchange(id)) => self.cut_short(id),
            // Finding a session's streams is a scan, so each one has to pay for itself.
            (SharedLimit::Buffered, _) => self.take_bytes(owner, wanted.max(held / 8)),
            (SharedLimit::Replay, AccountOwner::Session(key)) => {
                // A trim counts the stream anew, and can find that it has grown by more than was dropped.
                while self.delivery.streams_mut().trim_replay(&mut self.cx, key)
                    && self.cx.budget.held_in(account, limit) >= held
                {}
                held.saturating_sub(self.cx.budget.held_in(account, limit))
            }
            (SharedLimit::SessionState, AccountOwner::Session(key))
                if self.sessions.contains(key) =>
            {
                self.evict(key);
                held
            }
            _ => 0,
        }
    }

    /// The calls that an account pays for and that have not been cancelled, oldest first.
    fn calls_of(&self, owner: AccountOwner) -> Vec<CallId> {
        match owner {
            AccountOwner::Session(key) if self.sessions.contains(key) => {
                self.sessions[key].calls().to_vec()
            }
            AccountOwner::Stream(key) => match self.delivery.streams().get(key) {
                Some(stream) => stream.calls().collect(),
                None => Vec::new(),
            },
            AccountOwner::Call(id) if self.calls.running(id).is_ok() => vec![id],
            _ => Vec::new(),
        }
    }

    /// Drops a reply that its client has not read.
    fn cut_short(&mut self, id: ExchangeId) -> usize {
        let Some(exchange) = self.delivery.exchange_mut(id) else {
            return 0;
        };
        let taken = exchange.discard_bytes(&mut self.cx);
        let refusal = Reason::OutcomeUnknown.because(
            "the reply was dropped unread, because this client holds the most of `limits.buffered_bytes`",
        );
        if exchange.len() == 0 && taken > refusal.message().len() {
            self.delivery.refuse(&mut self.cx, id, &refusal);
        }
        taken
    }

    /// Drops unread messages, oldest stream first, and then cancels calls for the requests that they keep alive.
    fn take_bytes(&mut self, owner: AccountOwner, wanted: usize) -> usize {
        let streams = match owner {
            AccountOwner::Session(key) if self.sessions.contains(key) => {
                self.delivery.streams().of_session(key).all()
            }
            AccountOwner::Stream(key) => vec![key],
            _ => Vec::new(),
        };
        let mut taken = 0;
        for key in streams {
            if taken < wanted {
                taken += self.drop_unread(key);
            }
        }
        for id in self.calls_of(owner).into_iter().rev() {
            if taken < wanted {
                taken += self.calls.get(id).map_or(0, |call| call.buffered_bytes());
                self.calls().cancel(id, CancelReason::Displaced);
            }
        }
        taken
    }

    fn drop_unread(&mut self, key: StreamKey) -> usize {
        let stream = self.delivery.streams().get(key);
        let Some(stream) = stream.filter(|stream| stream.buffered_bytes() > 0) else {
            return 0;
        };
        let taken = stream.buffered_bytes();
        let calls = stream.calls().collect();
        // A stream that carries every reply cannot lose some and go on, since their calls would wait for ever.
        let whole_session = match stream.kind() {
            StreamKind::Shared => stream.session(),
            _ => None,
        };
        self.delivery.discard_unread(&mut self.cx, key);
        self.calls().cancel_all(calls, CancelReason::Displaced);
        if let Some(session) = whole_session {
            self.evict(session);
        }
        taken
    }
}

fn refusal_for(limit: SharedLimit) -> Refusal {
    match limit {
        SharedLimit::Sessions | SharedLimit::SessionState => Reason::SessionsFull.because(format!(
            "the server has reached `limits.{}`, and no session can make room: try again shortly",
            limit.name()
        )),
        _ => Refusal::overloaded(limit.name()),
    }
}
