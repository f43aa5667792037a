//! Requests from the server to a client, and the input rounds that are played over them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::Endpoint;
use super::calls::Role;
use super::timers::{Armed, Timer};
use crate::json::{JsonWriter, safe_integer};
use crate::jsonrpc::{Envelope, write};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::input::missing_capability;
use crate::server::log::Lane;
use crate::server::message::Round;
use crate::server::notification::cancellation;
use crate::server::{AskError, AskId, Call, CallId, Event, Input, SendError, Sender};
use crate::{Json, RpcError, Time};

pub(super) struct Ask {
    sender: Sender,
    /// Its key in an input round. The host is not told of these.
    round_key: Option<String>,
    /// Where its message is.
    stream: StreamKey,
    position: u64,
    armed: Armed,
}

impl AskId {
    /// The request that a response's `id` means. Some clients give a number back as a float or a string.
    pub(super) fn read(session: SessionKey, id: Json<'_>) -> Option<Self> {
        Some(Self {
            session,
            wire_id: safe_integer(id.text().trim_matches('"'))?.try_into().ok()?,
        })
    }
}

fn all_in(session: SessionKey) -> RangeInclusive<AskId> {
    AskId {
        session,
        wire_id: 0,
    }..=AskId {
        session,
        wire_id: u64::MAX,
    }
}

/// A call that waits for the answers to a round.
pub(super) struct Gathering {
    call: Call,
    state: Option<String>,
    /// The members of the `inputResponses` object so far.
    responses: Vec<String>,
    expected: usize,
}

impl Endpoint {
    /// Sends a request to a client that has a session. [`Event::Answered`] gives its outcome.
    ///
    /// 2026-07-28 has no such requests: [`Input`] works in every revision.
    pub fn ask(
        &mut self,
        now: Time,
        sender: Sender,
        method: &str,
        params: Json<'_>,
    ) -> Result<AskId, AskError> {
        if let Sender::Call(call) = sender {
            self.live_call(call)?;
        }
        self.send_request(now, sender, method, params, None)
    }

    fn send_request(
        &mut self,
        now: Time,
        sender: Sender,
        method: &str,
        params: Json<'_>,
        round_key: Option<String>,
    ) -> Result<AskId, AskError> {
        let key = match sender {
            Sender::Call(call) => self.calls[call]
                .governing_session()
                .ok_or(AskError::NoRoute)?,
            Sender::Session(id) => *self.by_id.get(&id).ok_or(SendError::Gone)?,
        };
        if self.is_deaf(key) {
            return Err(AskError::NoRoute);
        }
        let params = if params.is_null() {
            Json::EMPTY_OBJECT
        } else {
            params
        };
        if !params.is_object() {
            return Err(SendError::Unserialisable.into());
        }
        let session = &mut self.sessions[key];
        if let Some((capability, _)) =
            missing_capability(session.info.client_capabilities(), method, params)
        {
            return Err(AskError::MissingCapability(capability));
        }
        // Part of the epoch keeps a late answer from before a restore off a new request, within 2^53.
        session.asks_made = session.asks_made.wrapping_add(1);
        let id = AskId {
            session: key,
            wire_id: u64::from(session.epoch >> 12) << 32 | u64::from(session.asks_made),
        };
        let mut line = Vec::new();
        write::open_request(&mut line, id.wire_id, method)
            .json(params)
            .text("}\n");
        if line.len() - 1 > self.limits().message_bytes {
            return Err(SendError::TooLarge.into());
        }
        let stream = self
            .route(now, sender, Some(key))
            .ok_or(AskError::NoRoute)?;
        self.push(now, stream, Lane::Pinned, &line);
        let position = self.streams[stream].log.appended();
        if !self.streams[stream].log.holds_any_after(position - 1) {
            return Err(AskError::Lost);
        }
        let (mut armed, deadline) = (Armed::default(), now + self.limits().input_timeout);
        self.timers.arm(&mut armed, Timer::Ask(id), deadline);
        self.asks.insert(
            id,
            Ask {
                sender,
                round_key,
                stream,
                position,
                armed,
            },
        );
        if let Sender::Call(call) = sender {
            self.calls[call].asks.push(id.wire_id);
        }
        Ok(id)
    }

    /// An answer to nothing that is open is ignored: it may have crossed a time-out.
    pub(super) fn handle_answer(
        &mut self,
        now: Time,
        session: SessionKey,
        response: &Envelope<Arc<str>>,
    ) {
        let Some(id) = response.id().and_then(|id| AskId::read(session, id)) else {
            return;
        };
        let answer = match (response.result(), response.error()) {
            (Some(result), _) => Ok(result),
            (None, error) => {
                let error = error.and_then(|error| error.parse().ok());
                Err(AskError::Refused(error.unwrap_or_else(|| {
                    RpcError::internal("the error object is malformed")
                })))
            }
        };
        self.resolve_ask(now, id, answer);
    }

    /// Takes back a request whose answer is no longer wanted, and tells the client. It gets no outcome.
    pub fn withdraw(&mut self, now: Time, id: AskId) {
        self.retract(now, id);
        self.remove_ask(id);
    }

    pub(super) fn ask_timed_out(&mut self, now: Time, id: AskId) {
        self.retract(now, id);
        self.resolve_ask(now, id, Err(AskError::TimedOut));
    }

    /// Ends the open requests of a call that is ending.
    #[inline]
    pub(super) fn withdraw_asks(&mut self, now: Time, call: CallId, why: SendError) {
        let Some(session) = self.calls[call].session else {
            return;
        };
        for wire_id in std::mem::take(&mut self.calls[call].asks) {
            let id = AskId { session, wire_id };
            self.retract(now, id);
            if self
                .remove_ask(id)
                .is_some_and(|ask| ask.round_key.is_none())
            {
                self.events.push_back(Event::Answered(id, Err(why.into())));
            }
        }
    }

    pub(super) fn fail_session_asks(&mut self, now: Time, session: SessionKey) {
        for id in self
            .asks
            .range(all_in(session))
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
        {
            self.resolve_ask(now, id, Err(SendError::Gone.into()));
        }
    }

    /// Fails the requests among a stream's messages that its client will never get.
    pub(super) fn fail_lost_asks(
        &mut self,
        now: Time,
        stream: StreamKey,
        lost: RangeInclusive<u64>,
    ) {
        let asks = self.streams[stream]
            .session
            .into_iter()
            .flat_map(|key| self.asks.range(all_in(key)));
        let lost = asks.filter(|(_, ask)| ask.stream == stream && lost.contains(&ask.position));
        for id in lost.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.resolve_ask(now, id, Err(AskError::Lost));
        }
    }

    /// Follows the requests among the messages that a listener has just drawn, up to `through` in the queue.
    pub(super) fn move_asks(&mut self, queue: StreamKey, through: u64, listener: StreamKey) {
        let (Some(session), end) = (
            self.streams[queue].session,
            self.streams[listener].log.appended(),
        ) else {
            return;
        };
        for (_, ask) in self.asks.range_mut(all_in(session)) {
            if ask.stream == queue && ask.position <= through {
                (ask.stream, ask.position) = (listener, end - (through - ask.position));
            }
        }
    }

    /// Tells the client to stop, so that it can take a question off its user's screen.
    fn retract(&mut self, now: Time, id: AskId) {
        let sender = self.asks.get(&id).map(|ask| ask.sender);
        if let Some(stream) = sender.and_then(|sender| self.route(now, sender, Some(id.session))) {
            let line = cancellation(Json::trusted(&id.wire_id.to_string()));
            self.push(now, stream, Lane::Notifications, &line);
        }
    }

    fn remove_ask(&mut self, id: AskId) -> Option<Ask> {
        let ask = self.asks.remove(&id)?;
        self.timers.disarm(ask.armed, Timer::Ask(id));
        if let Sender::Call(call) = ask.sender {
            self.calls[call]
                .asks
                .retain(|&wire_id| wire_id != id.wire_id);
        }
        Some(ask)
    }

    pub(super) fn resolve_ask(&mut self, now: Time, id: AskId, answer: Result<Json<'_>, AskError>) {
        match (self.remove_ask(id), answer) {
            (None, _) => {}
            (
                Some(Ask {
                    sender: Sender::Call(call),
                    round_key: Some(key),
                    ..
                }),
                Ok(result),
            ) => {
                let (state, member) = (
                    &mut self.calls[call],
                    format!("{}:{result}", serde_json::Value::from(key)),
                );
                state.charge += member.len();
                self.usage.buffered_bytes += member.len();
                if let Role::Gathering(gathering) = &mut state.role {
                    gathering.responses.push(member);
                }
                self.call_again_if_answered(call);
            }
            (
                Some(Ask {
                    sender: Sender::Call(call),
                    round_key: Some(_),
                    ..
                }),
                Err(error),
            ) => self.fail(now, call, &error.into()),
            (Some(_), answer) => {
                let owned = |result: Json<'_>| {
                    RawValue::from_string(result.text().into())
                        .expect("it was validated on arrival")
                };
                self.events
                    .push_back(Event::Answered(id, answer.map(owned)));
            }
        }
    }

    pub(super) fn gather(&mut self, now: Time, id: CallId, call: Call, input: Input) {
        for (key, method, params) in input.each() {
            if let Err(error) = self.send_request(
                now,
                Sender::Call(id),
                method,
                Json::trusted(&params),
                Some(key.into()),
            ) {
                return self.fail(now, id, &error.into());
            }
        }
        let gathering = Gathering {
            call,
            state: input.state,
            responses: Vec::new(),
            expected: input.requests.len(),
        };
        self.calls[id].progress_before_round = self.calls[id].progress;
        self.calls[id].role = Role::Gathering(Box::new(gathering));
        self.call_again_if_answered(id);
    }

    fn call_again_if_answered(&mut self, id: CallId) {
        let role = &mut self.calls[id].role;
        match std::mem::take(role) {
            Role::Gathering(gathering) if gathering.responses.len() == gathering.expected => {
                let round = Round {
                    responses: Some(format!("{{{}}}", gathering.responses.join(","))),
                    state: gathering.state,
                };
                self.events.push_back(Event::Call(Call {
                    id,
                    round: Some(round.into()),
                    ..gathering.call
                }));
            }
            other => *role = other,
        }
    }
}
