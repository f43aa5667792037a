//! Requests from the server to a client, and the input rounds that are played over them in a session.

use std::ops::RangeInclusive;

use serde_json::value::RawValue;

use super::Calls;
use super::server_requests::{Asker, Place};
use crate::json::JsonWriter;
use crate::jsonrpc::{Envelope, Text, write};
use crate::replay::Lane;
use crate::server::context::Moved;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::exchange::State;
use crate::server::input::missing_capability;
use crate::server::notification::cancellation;
use crate::server::{AskError, AskId, Call, CallId, Event, Input, SendError, Sender};
use crate::{Json, RpcError};

/// Asking.
impl Calls<'_> {
    /// See [`Endpoint::ask`](crate::server::Endpoint::ask).
    pub(crate) fn ask(
        &mut self,
        sender: Sender,
        method: &str,
        params: Json<'_>,
    ) -> Result<AskId, AskError> {
        match sender {
            Sender::Call(id) => {
                let session = self.table.running(id)?.governing_session();
                self.send_request(session, Asker::Call(id), method, params)
            }
            Sender::Session(id) => {
                let session = self.sessions.key_of(id).ok_or(SendError::Gone)?;
                self.send_request(Some(session), Asker::Session, method, params)
            }
        }
    }

    /// Asks the questions of the [`Input`] that a handler has returned.
    pub(super) fn start_round(&mut self, id: CallId, call: Call, input: Input) {
        let session = self.table.calls[id].governing_session();
        for (key, method, params) in input.each() {
            let asker = Asker::Round(id, key.into());
            if let Err(error) = self.send_request(session, asker, method, Json::trusted(&params)) {
                return self.fail(id, &error.into());
            }
        }
        self.table.calls[id].start_gathering(call, input.state, input.requests.len());
        self.run_again_if_answered(id);
    }

    fn send_request(
        &mut self,
        session: Option<SessionKey>,
        asker: Asker,
        method: &str,
        params: Json<'_>,
    ) -> Result<AskId, AskError> {
        let session = session.ok_or(AskError::NoRoute)?;
        let streams = self.delivery.streams().of_session(session);
        if streams
            .pipe()
            .is_some_and(|pipe| self.is_input_closed(pipe))
        {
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
        let capabilities = self.sessions[session].info().client_capabilities();
        if let Some((capability, _)) = missing_capability(capabilities, method, params) {
            return Err(AskError::MissingCapability(capability));
        }

        let id = AskId::new(
            session,
            streams.epoch(),
            self.sessions.count_server_request(session),
        );
        let mut line = Vec::new();
        write::open_request(&mut line, id.wire_id, method)
            .json(params)
            .text("}\n");
        if line.len() - 1 > self.cx.limits().message_bytes {
            return Err(SendError::TooLarge.into());
        }
        let stream = self
            .stream_for(asker.call(), Some(session))
            .ok_or(AskError::NoRoute)?;
        let streams = self.delivery.streams_mut();
        streams.push(self.cx, stream, Lane::Pinned, &line);

        let place = Place {
            stream,
            position: streams[stream].log().appended(),
        };
        let deadline = self.cx.now + self.cx.limits().input_timeout;
        let requests = &mut self.table.server_requests;
        requests.insert(&mut self.cx.timers, id, asker, place, deadline);
        Ok(id)
    }

    /// Whether `stream` is that of a pipe whose client will send no more.
    pub(super) fn is_input_closed(&self, stream: StreamKey) -> bool {
        let state = self.delivery.reader(stream).map(|reader| reader.state());
        matches!(
            state,
            Some(State::Pipe {
                is_input_closed: true,
                ..
            })
        )
    }
}

/// Answers, and the other ways in which a request ends.
impl Calls<'_> {
    /// An answer to nothing that is open is ignored, because it may have crossed a time-out.
    pub(crate) fn handle_answer(&mut self, session: SessionKey, response: &Envelope<Text>) {
        let answer = match response.result() {
            Some(result) => Ok(result),
            None => {
                let error = response.error().and_then(|error| error.parse().ok());
                let malformed = || RpcError::internal("the error object is malformed");
                Err(AskError::Refused(error.unwrap_or_else(malformed)))
            }
        };
        if let Some(id) = response.id() {
            self.end_request_by_wire_id(session, id, answer);
        }
    }

    pub(crate) fn end_request_by_wire_id(
        &mut self,
        session: SessionKey,
        wire_id: Json<'_>,
        answer: Result<Json<'_>, AskError>,
    ) {
        if let Some(id) = AskId::read(session, wire_id) {
            self.end_request(id, answer);
        }
    }

    /// Takes back a request whose answer is no longer wanted. It gets no outcome.
    pub(crate) fn withdraw(&mut self, id: AskId) -> bool {
        self.tell_client_to_stop(id);
        let asker = self.table.server_requests.remove(&mut self.cx.timers, id);
        matches!(asker, Some(Asker::Call(_) | Asker::Session))
    }

    pub(crate) fn handle_request_timeout(&mut self, id: AskId) {
        self.tell_client_to_stop(id);
        self.end_request(id, Err(AskError::TimedOut));
    }

    /// Ends the open requests of a call that is ending.
    #[inline]
    pub(super) fn withdraw_requests_of(&mut self, call: CallId, why: SendError) {
        let requests = &self.table.server_requests;
        if requests.is_empty() {
            return;
        }
        let Some(session) = self.table.calls[call].session else {
            return;
        };
        for id in requests.select(session, |asker, _| asker.call() == Some(call)) {
            let is_hosts = self.withdraw(id);
            if is_hosts {
                self.cx.events.push(Event::Answered(id, Err(why.into())));
            }
        }
    }

    /// Fails every request to a client that can no longer answer.
    pub(crate) fn fail_requests_in(&mut self, session: SessionKey) {
        for id in self.table.server_requests.select(session, |_, _| true) {
            self.end_request(id, Err(SendError::Gone.into()));
        }
    }

    /// Fails the requests among the messages that a client will never get.
    pub(crate) fn fail_lost_requests(
        &mut self,
        session: SessionKey,
        stream: StreamKey,
        lost: RangeInclusive<u64>,
    ) {
        let is_lost =
            |_: &Asker, place: Place| place.stream == stream && lost.contains(&place.position);
        for id in self.table.server_requests.select(session, is_lost) {
            self.end_request(id, Err(AskError::Lost));
        }
    }

    pub(crate) fn follow_moved_requests(&mut self, session: SessionKey, moved: Moved) {
        self.table.server_requests.handle_move(session, moved);
    }

    /// Lets the client take a question off its user's screen.
    fn tell_client_to_stop(&mut self, id: AskId) {
        let Some(asker) = self.table.server_requests.asker(id) else {
            return;
        };
        if let Some(stream) = self.stream_for(asker.call(), Some(id.session)) {
            let line = cancellation(Json::trusted(&id.wire_id.to_string()));
            let streams = self.delivery.streams_mut();
            streams.push(self.cx, stream, Lane::Notifications, &line);
        }
    }

    fn end_request(&mut self, id: AskId, answer: Result<Json<'_>, AskError>) {
        let Some(asker) = self.table.server_requests.remove(&mut self.cx.timers, id) else {
            return;
        };
        match (asker, answer) {
            (Asker::Round(call, key), Ok(result)) => {
                self.table.calls[call].add_answer(&mut self.cx.budget, &key, result);
                self.run_again_if_answered(call);
            }
            (Asker::Round(call, _), Err(error)) => self.fail(call, &error.into()),
            (Asker::Call(_) | Asker::Session, answer) => {
                let answer = answer.map(|result| {
                    RawValue::from_string(result.text().into())
                        .expect("it was validated on arrival")
                });
                self.cx.events.push(Event::Answered(id, answer));
            }
        }
    }

    fn run_again_if_answered(&mut self, id: CallId) {
        if let Some(call) = self.table.calls[id].finish_round() {
            self.cx.events.push(Event::Call(call));
        }
    }
}
