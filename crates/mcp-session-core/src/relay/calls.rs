//! The calls with no session that run on one back end.

use std::collections::BTreeMap;

use super::outlets::Caller;
use super::{ClientRequest, JsonText};
use crate::client::CallId;
use crate::id_key::IdKey;
use crate::{Json, LogLevel, Time};

/// A result, or an error object.
pub(super) type Outcome = Result<JsonText, JsonText>;

#[derive(Debug)]
pub(super) struct IndependentCalls<H>(BTreeMap<CallId, Call<H>>);

#[derive(Debug)]
pub(super) struct Call<H> {
    state: State<H>,
    /// When it entered that state.
    since: Time,
    kind: Kind,
    hears: Hears,
}

#[derive(Debug)]
enum State<H> {
    /// A client waits for the response.
    Attached(Caller<H>),
    /// The client has been sent an input round. The server's call carries on, and may even finish.
    Parked {
        request_state: JsonText,
        outcome: Option<Outcome>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// From a client with a handshake that named no session.
    Older,
    Discover,
    ListTools,
    /// A 2026-07-28 call of the tool, prompt or resource whose name has this checksum.
    TakesInput(u32),
    /// A request about the task whose ID has this checksum.
    GetTask(u32),
    CancelTask(u32),
    Other,
}

/// What a 2026-07-28 client has asked to be sent that names no call.
#[derive(Debug)]
pub(super) struct Hears {
    pub(super) log_level: Option<LogLevel>,
    /// The methods of the questions that it can answer.
    pub(super) questions: Vec<&'static str>,
}

impl Kind {
    pub(super) fn of(request: &ClientRequest<'_>) -> Self {
        match request.method {
            _ if !request.is_stateless() => Self::Older,
            "server/discover" => Self::Discover,
            "tools/list" => Self::ListTools,
            "tasks/get" => Self::GetTask(request.task_id().map_or(0, checksum)),
            "tasks/cancel" => Self::CancelTask(request.task_id().map_or(0, checksum)),
            method if request.takes_input() => {
                let key = if method == "resources/read" {
                    "uri"
                } else {
                    "name"
                };
                Self::TakesInput(request.params.get(key).map_or(0, checksum))
            }
            _ => Self::Other,
        }
    }
}

impl Hears {
    pub(super) fn logs(&self) -> bool {
        self.log_level.is_some()
    }

    pub(super) fn anything(&self) -> bool {
        self.logs() || !self.questions.is_empty()
    }
}

impl<H: Clone> Call<H> {
    pub(super) fn new(now: Time, caller: Caller<H>, kind: Kind, hears: Hears) -> Self {
        Self {
            state: State::Attached(caller),
            since: now,
            kind,
            hears,
        }
    }

    pub(super) fn kind(&self) -> Kind {
        self.kind
    }

    pub(super) fn since(&self) -> Time {
        self.since
    }

    pub(super) fn hears(&self) -> &Hears {
        &self.hears
    }

    /// The client that waits, unless the call is parked.
    pub(super) fn caller(&self) -> Option<&Caller<H>> {
        match &self.state {
            State::Attached(caller) => Some(caller),
            State::Parked { .. } => None,
        }
    }

    pub(super) fn can_answer(&self, method: &str) -> bool {
        matches!(self.kind, Kind::TakesInput(_)) && self.hears.questions.contains(&method)
    }

    pub(super) fn wants_log(&self, level: Option<LogLevel>) -> bool {
        // An older client gets whatever the server sees fit to send.
        self.kind == Kind::Older
            || self
                .hears
                .log_level
                .is_some_and(|least| level >= Some(least))
    }

    /// Notes that the client has been sent away with `request_state`.
    pub(super) fn park(&mut self, now: Time, request_state: JsonText) {
        self.state = State::Parked {
            request_state,
            outcome: None,
        };
        self.since = now;
    }

    /// Notes that the client is back. It returns the server's outcome, if that came meanwhile.
    pub(super) fn attach(&mut self, now: Time, caller: Caller<H>) -> Option<Outcome> {
        self.since = now;
        match std::mem::replace(&mut self.state, State::Attached(caller)) {
            State::Parked { outcome, .. } => outcome,
            State::Attached(_) => None,
        }
    }
}

impl<H: Clone> IndependentCalls<H> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (CallId, &Call<H>)> {
        self.0.iter().map(|(&id, call)| (id, call))
    }

    pub(super) fn get(&self, id: CallId) -> Option<&Call<H>> {
        self.0.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: CallId) -> Option<&mut Call<H>> {
        self.0.get_mut(&id)
    }

    pub(super) fn insert(&mut self, id: CallId, call: Call<H>) {
        self.0.insert(id, call);
    }

    pub(super) fn remove(&mut self, id: CallId) -> Option<Call<H>> {
        self.0.remove(&id)
    }

    pub(super) fn newest(&self, matches: impl Fn(&Call<H>) -> bool) -> Option<CallId> {
        let found = self.0.iter().rfind(|(_, call)| matches(call));
        found.map(|(&id, _)| id)
    }

    pub(super) fn parked_under(&self, state: Json<'_>) -> Option<CallId> {
        let wanted = IdKey::of(state);
        self.newest(|call| match &call.state {
            State::Parked { request_state, .. } => IdKey::of(request_state.json()) == wanted,
            State::Attached(_) => false,
        })
    }

    /// Ends a call, and returns whom to give the outcome. A parked call keeps it until its client is back.
    pub(super) fn finish(&mut self, id: CallId, outcome: Outcome) -> Option<(H, Outcome)> {
        match &mut self.0.get_mut(&id)?.state {
            State::Parked { outcome: kept, .. } => {
                *kept = Some(outcome);
                None
            }
            State::Attached(caller) => {
                let handle = caller.handle.clone();
                self.0.remove(&id);
                Some((handle, outcome))
            }
        }
    }
}

/// Of a string's contents, however they were escaped.
pub(super) fn checksum(string: Json<'_>) -> u32 {
    crc32fast::hash(string.string().unwrap_or_default().as_bytes())
}
