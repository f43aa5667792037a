//! Calls that the host goes on running after their client has had a response, as the calls of tasks do.

use super::running::Response;
use super::{Calls, OpenCall, Purpose, Scope, State};
use crate::server::context::{AccountOwner, Budget};
use crate::server::reply::Encoded;
use crate::server::{
    CallId, CancelReason, Charge, Event, Holder, Notification, Outcome, SendError, Sender,
    SharedLimit,
};

/// A longer progress notification is not kept, since no limit counts it.
const LONGEST_PROGRESS: usize = 2048;

impl Calls<'_> {
    /// See [`Endpoint::detach`](crate::server::Endpoint::detach).
    pub(crate) fn detach(
        &mut self,
        id: CallId,
        outcome: Outcome<'_>,
    ) -> Result<Option<String>, SendError> {
        if !matches!(
            self.table.running(id)?.state,
            State::Running(Purpose::Plain)
        ) {
            return Err(SendError::Gone);
        }
        let Encoded::Response {
            line,
            error_code,
            is_tool_error,
        } = outcome.0
        else {
            return Err(SendError::Unserialisable);
        };
        let response = Response {
            line,
            error_code,
            is_tool_error,
        };
        self.leave_stream(id, Some(response), SendError::Gone);
        // Its handler may be waiting for room on the stream that it has just left.
        self.cx.events.push(Event::Writable(Sender::Call(id)));

        let call = &mut self.table.calls[id];
        call.detach(&mut self.cx.budget, id);
        let progress = String::from_utf8(std::mem::take(&mut call.latest_progress));
        Ok(progress.ok().filter(|progress| !progress.is_empty()))
    }

    pub(super) fn cancel_detached(&mut self, id: CallId, reason: CancelReason) {
        self.table.calls[id].cancel(reason);
        self.cx.events.push(Event::Cancelled(id, reason));
    }

    /// See [`Endpoint::leave_subscription_to_host`](crate::server::Endpoint::leave_subscription_to_host).
    pub(crate) fn leave_subscription_to_host(&mut self, id: CallId) -> Result<(), SendError> {
        if let State::Running(Purpose::Listen(_)) = self.table.running(id)?.state {
            self.table.calls[id].set_purpose(Purpose::HostSubscription);
        }
        Ok(())
    }
}

impl OpenCall {
    pub(crate) fn is_detached(&self) -> bool {
        matches!(self.state, State::Detached)
    }

    pub(super) fn keep_if_progress(&mut self, notification: &Notification<'_>) {
        let may_be_detached = matches!(self.scope, Scope::Request { .. }) && !self.is_detached();
        if may_be_detached
            && notification.is_progress()
            && notification.line.len() <= LONGEST_PROGRESS
        {
            self.latest_progress.clear();
            self.latest_progress
                .extend_from_slice(notification.line.trim_ascii_end());
        }
    }

    /// It gets an account of its own, so that it can be found and cancelled if its holder has to make room.
    fn detach(&mut self, budget: &mut Budget, id: CallId) {
        self.state = State::Detached;
        self.session = None;
        let holder = budget.holder(self.place.account()).cloned();
        let holder = holder.unwrap_or(Holder::Unknown);
        let place = budget.open(holder, AccountOwner::Call(id), SharedLimit::Calls);
        let buffered = budget.charge(place.account(), SharedLimit::Buffered);
        move_charge(budget, &mut self.place, place);
        move_charge(budget, &mut self.buffered, buffered);
    }
}

fn move_charge(budget: &mut Budget, charge: &mut Charge, mut new: Charge) {
    budget.set(&mut new, charge.amount());
    budget.release(std::mem::replace(charge, new));
}
