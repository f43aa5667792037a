//! The calls that have no outcome yet, and the order in which they are sent.

use std::collections::{BTreeMap, VecDeque};

use super::call::{Call, CallState, Role};
use super::tool_state::SessionNumber;
use crate::client::CallId;
use crate::client::transport::Serial;

#[derive(Debug, Default)]
pub(super) struct CallTable {
    /// Boxed, because the map shifts its values at every removal.
    calls: BTreeMap<CallId, Box<Call>>,
    in_flight: BTreeMap<Serial, CallId>,
    /// The client's own calls go ahead of the application's. Both queues may name calls that have ended.
    own_queue: VecDeque<CallId>,
    application_queue: VecDeque<CallId>,
}

impl CallTable {
    pub(super) fn get(&mut self, id: CallId) -> Option<&mut Call> {
        self.calls.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn by_serial(&mut self, serial: Serial) -> Option<&mut Call> {
        self.get(*self.in_flight.get(&serial)?)
    }

    pub(super) fn is_in_flight(&self, serial: Serial) -> bool {
        self.in_flight.contains_key(&serial)
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The application's call that the request `serial` is for.
    pub(super) fn application_call(&self, serial: Serial) -> Option<CallId> {
        let id = self.in_flight.get(&serial)?;
        (self.calls.get(id)?.role() == Role::Application).then_some(*id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (CallId, &Call)> {
        self.calls.iter().map(|(id, call)| (*id, call.as_ref()))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (CallId, &mut Call)> {
        self.calls.iter_mut().map(|(id, call)| (*id, call.as_mut()))
    }

    pub(super) fn ids_where(&self, is_wanted: impl Fn(&Call) -> bool) -> Vec<CallId> {
        let wanted = self.iter().filter(|(_, call)| is_wanted(call));
        wanted.map(|(id, _)| id).collect()
    }

    pub(super) fn has_role(&self, role: Role) -> bool {
        self.iter().any(|(_, call)| call.role() == role)
    }

    pub(super) fn insert(&mut self, id: CallId, call: Call) {
        self.calls.insert(id, Box::new(call));
    }

    pub(super) fn enqueue(&mut self, id: CallId) {
        let Some(call) = self.get(id) else { return };
        call.queue();
        if call.role() == Role::Application {
            self.application_queue.push_back(id);
        } else {
            self.own_queue.push_back(id);
        }
    }

    pub(super) fn pop_own(&mut self) -> Option<CallId> {
        self.own_queue.pop_front()
    }

    pub(super) fn pop_application(&mut self) -> Option<CallId> {
        self.application_queue.pop_front()
    }

    pub(super) fn send(&mut self, id: CallId, serial: Serial, session: Option<SessionNumber>) {
        if let Some(call) = self.get(id) {
            call.send(serial, session);
            self.in_flight.insert(serial, id);
        }
    }

    /// Takes the request `serial` out of flight. Its call must then end, or be given its next state.
    pub(super) fn end_request(&mut self, serial: Serial) -> Option<CallId> {
        self.in_flight.remove(&serial)
    }

    /// Like [`Self::end_request`], for whichever request the call has in flight.
    pub(super) fn end_request_of(&mut self, id: CallId) -> Option<Serial> {
        let CallState::InFlight(serial) = self.get(id)?.state() else {
            return None;
        };
        self.end_request(serial).map(|_| serial)
    }

    pub(super) fn remove(&mut self, id: CallId) -> Option<Box<Call>> {
        self.calls.remove(&id)
    }
}
