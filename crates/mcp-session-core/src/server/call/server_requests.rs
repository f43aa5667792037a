//! The requests that the server has sent to clients, and that have no answer yet.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::json::safe_integer;
use crate::server::context::Moved;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::timers::{Alarm, Timer, Timers};
use crate::server::{AskId, CallId};
use crate::{Json, Time};

/// Who wants a request's answer.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Asker {
    /// The host, outside any call.
    Session,
    /// The handler of this call.
    Call(CallId),
    /// The input round of this call, under this key. The host is not told of these.
    Round(CallId, String),
}

impl Asker {
    pub(super) fn call(&self) -> Option<CallId> {
        match *self {
            Self::Session => None,
            Self::Call(call) | Self::Round(call, _) => Some(call),
        }
    }
}

/// Where a request's message is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) stream: StreamKey,
    pub(super) position: u64,
}

struct ServerRequest {
    asker: Asker,
    place: Place,
    alarm: Alarm,
}

#[derive(Default)]
pub(super) struct ServerRequests(BTreeMap<AskId, ServerRequest>);

impl ServerRequests {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn asker(&self, id: AskId) -> Option<&Asker> {
        Some(&self.0.get(&id)?.asker)
    }

    pub(super) fn insert(
        &mut self,
        timers: &mut Timers,
        id: AskId,
        asker: Asker,
        place: Place,
        deadline: Time,
    ) {
        let mut alarm = Alarm::default();
        timers.set(&mut alarm, Timer::ServerRequest(id), deadline);
        self.0.insert(
            id,
            ServerRequest {
                asker,
                place,
                alarm,
            },
        );
    }

    pub(super) fn remove(&mut self, timers: &mut Timers, id: AskId) -> Option<Asker> {
        let mut request = self.0.remove(&id)?;
        timers.clear(&mut request.alarm, Timer::ServerRequest(id));
        Some(request.asker)
    }

    /// The requests of a session that `is_wanted` picks.
    pub(super) fn select(
        &self,
        session: SessionKey,
        is_wanted: impl Fn(&Asker, Place) -> bool,
    ) -> Vec<AskId> {
        self.0
            .range(all_of(session))
            .filter(|(_, request)| is_wanted(&request.asker, request.place))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Follows the requests among the messages that a listener has taken from the session's queue.
    pub(super) fn handle_move(&mut self, session: SessionKey, moved: Moved) {
        for (_, ServerRequest { place, .. }) in self.0.range_mut(all_of(session)) {
            if place.stream == moved.queue && place.position <= moved.through {
                let later_messages = moved.through - place.position;
                *place = Place {
                    stream: moved.to,
                    position: moved.to_position.saturating_sub(later_messages),
                };
            }
        }
    }
}

impl AskId {
    /// The ID of a session's `count`th request in `epoch`.
    pub(super) fn new(session: SessionKey, epoch: u32, count: u32) -> Self {
        // Part of the epoch keeps a late answer from before a restore off a new request. JavaScript needs the
        // number to stay below 2^53.
        let wire_id = u64::from(epoch >> 12) << 32 | u64::from(count);
        Self { session, wire_id }
    }

    /// The request that a response's `id` means. Some clients give a number back as a float or a string.
    pub(super) fn read(session: SessionKey, id: Json<'_>) -> Option<Self> {
        let number = safe_integer(id.text().trim_matches('"'))?;
        let wire_id = number.try_into().ok()?;
        Some(Self { session, wire_id })
    }
}

fn all_of(session: SessionKey) -> RangeInclusive<AskId> {
    let id = |wire_id| AskId { session, wire_id };
    id(0)..=id(u64::MAX)
}
