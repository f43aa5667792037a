//! The session's states: it opens, is lost and opens again, until the client closes.

use serde_json::json;

use super::Protocol;
use super::call::{CallState, Role};
use super::encoder::Era;
use crate::client::timing::STEADY;
use crate::client::transport::{Class, Directive, Serial};
use crate::client::{Attempt, Error, Event, Output, Reply, Request, ServerInfo};
use crate::handshake::{ClientHandshake, ClientState};
use crate::{Dialect, Time, Version};

#[derive(Debug)]
pub(super) enum State {
    /// The handshake waits for the outcome of the message `serial`.
    Opening {
        handshake: Box<ClientHandshake>,
        serial: Serial,
        deadline: Time,
    },
    /// The log level and the subscription are being set, and the listen stream is being asked for. The
    /// application's calls wait for that. They then find the session as they left the last one, and the changes
    /// that they cause have a stream to come on.
    Restoring {
        deadline: Time,
    },
    Ready {
        since: Time,
    },
    /// Between attempts at a new session.
    Resting {
        until: Time,
    },
    /// `cause` is there unless the application asked for it.
    Closed {
        cause: Option<Error>,
    },
}

impl State {
    /// Whether `message` is that of the handshake's current step.
    pub(super) fn awaits(&self, message: Serial) -> bool {
        matches!(self, Self::Opening { serial, .. } if *serial == message)
    }

    /// Like [`Self::awaits`], if that message is a request.
    pub(super) fn awaits_response(&self, message: Serial) -> bool {
        self.awaits(message) && !matches!(self.step(), Some(ClientState::Confirming(_)))
    }

    pub(super) fn is_probing(&self) -> bool {
        matches!(self.step(), Some(ClientState::Discovering))
    }

    fn step(&self) -> Option<&ClientState> {
        match self {
            Self::Opening { handshake, .. } => Some(handshake.state()),
            _ => None,
        }
    }
}

impl Protocol {
    pub(super) fn is_in_session(&self) -> bool {
        matches!(self.state, State::Restoring { .. } | State::Ready { .. })
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed { .. })
    }

    /// Whether the session has a stream of its own for messages that belong to no call.
    pub(super) fn listens(&self) -> bool {
        let dialect = self.server.as_ref().map(ServerInfo::dialect);
        self.config.listen && dialect == Some(Dialect::Streamable)
    }

    pub(in crate::client) fn open(&mut self) {
        let revision = self.config.revision;
        let handshake = match &self.server {
            // If the same way in has failed once, another kind of server may be at the URL.
            Some(server) if self.is_on_pipe || self.renewals.failures() <= 1 => {
                ClientHandshake::again(revision, server)
            }
            _ if self.config.force_http_sse => ClientHandshake::over_sse(revision),
            _ => ClientHandshake::new(revision),
        };
        self.take_step(Box::new(handshake));
    }

    /// Does what the handshake's state calls for.
    fn take_step(&mut self, handshake: Box<ClientHandshake>) {
        let (request, class) = match handshake.state() {
            ClientState::Discovering => {
                self.begin(Dialect::Stateless);
                self.outbox
                    .direct(Directive::Agree(Dialect::Stateless, Version::V2026_07_28));
                (Request::new("server/discover", ()), Class::Probe)
            }
            ClientState::Initializing(version) => {
                self.begin(Dialect::Sessionless);
                (self.initialize(*version), Class::Initialize)
            }
            ClientState::InitializingOverSse(version) => {
                self.begin(Dialect::HttpSse);
                (self.initialize(*version), Class::Initialize)
            }
            ClientState::Confirming(server) => {
                self.outbox
                    .direct(Directive::Agree(server.dialect(), server.version()));
                (
                    Request::notification("notifications/initialized", ()),
                    Class::Initialized,
                )
            }
            ClientState::Done(server) => return self.establish(server.clone()),
            ClientState::Failed(error) => return self.fail_opening(error.clone()),
        };
        let era = if class == Class::Probe {
            Era::Stateless
        } else {
            Era::Handshake
        };
        let serial = self.outbox.next_serial();
        let message = self.encoder.encode(&request, serial, serial, class, era);
        self.outbox.direct(Directive::Send(serial, message));
        let deadline = self.clock.wake_in(self.step_timeout(&handshake));
        self.state = State::Opening {
            handshake,
            serial,
            deadline,
        };
    }

    fn begin(&mut self, dialect: Dialect) {
        self.questions.withdraw_all_requests(&mut self.outbox);
        self.outbox.direct(Directive::Begin(dialect));
    }

    fn initialize(&self, version: Version) -> Request {
        let mut params = self.config.initialize_extras.clone();
        params.insert("protocolVersion".into(), version.as_str().into());
        params.insert("capabilities".into(), self.config.capabilities.clone());
        params.insert("clientInfo".into(), self.config.client_info.clone());
        Request::new("initialize", params)
    }

    fn step_timeout(&self, handshake: &ClientHandshake) -> std::time::Duration {
        if handshake.may_go_unanswered() {
            self.config.probe_timeout
        } else {
            self.config.handshake_timeout
        }
    }

    /// Gives the handshake's current step its whole time again, from `start` on.
    pub(super) fn restart_step_timeout(&mut self, start: Time) {
        let State::Opening { handshake, .. } = &self.state else {
            return;
        };
        let end = start + self.step_timeout(handshake);
        if let State::Opening { deadline, .. } = &mut self.state {
            *deadline = end.max(*deadline);
        }
    }

    pub(super) fn handle_session_id(&mut self, answered: Serial) {
        if let State::Opening {
            handshake, serial, ..
        } = &mut self.state
            && *serial == answered
        {
            handshake.handle_session_id();
        }
    }

    /// Takes the outcome of the handshake's current step.
    pub(super) fn advance_handshake(&mut self, outcome: Result<Reply, Error>) {
        let State::Opening { handshake, .. } = &self.state else {
            return;
        };
        let mut handshake = handshake.clone();
        match outcome.and_then(Reply::into_result) {
            Ok(reply) => handshake.handle_result(reply.json()),
            Err(error) => {
                let was_confirming = matches!(handshake.state(), ClientState::Confirming(_));
                handshake.handle_error(error.clone());
                if was_confirming && matches!(handshake.state(), ClientState::Done(_)) {
                    self.warn("notifications/initialized", error);
                }
            }
        }
        self.take_step(handshake);
    }

    pub(super) fn warn(&mut self, step: &'static str, error: Error) {
        self.outbox.output(Output::Warning(Attempt { step, error }));
    }

    fn establish(&mut self, server: ServerInfo) {
        self.outbox
            .direct(Directive::Agree(server.dialect(), server.version()));
        let has_logging = server.capabilities().get("logging").is_some();
        self.server = Some(if self.is_on_pipe {
            server.on_pipe()
        } else {
            server
        });
        self.outbox.direct(Directive::Established {
            listen: self.listens(),
        });
        self.state = State::Restoring {
            deadline: self.clock.wake_in(self.config.probe_timeout),
        };

        let level = match (self.encoder.requested_level(), self.config.log_level) {
            _ if self.is_stateless() => None,
            (Some(level), _) => Some(json!(level)),
            (None, Some(level)) if has_logging => Some(json!(level)),
            (None, _) => None,
        };
        if let Some(level) = level {
            self.start(
                Request::new("logging/setLevel", json!({ "level": level })),
                Role::LogLevel,
            );
        }
        self.subscribe_anew();
    }

    pub(super) fn subscribe_anew(&mut self) {
        let listen_by = self
            .listens()
            .then(|| self.clock.wake_in(self.config.probe_timeout));
        self.subscriber.begin_session(listen_by);
        self.send_subscription();
    }

    pub(super) fn finish_restoring(&mut self) {
        if matches!(self.state, State::Restoring { .. })
            && !self.subscriber.awaits_server()
            && !self.subscriber.is_connecting_listen_stream()
            && !self.calls.has_role(Role::LogLevel)
        {
            self.become_ready();
        }
    }

    fn become_ready(&mut self) {
        self.state = State::Ready {
            since: self.clock.now(),
        };
        if std::mem::replace(&mut self.has_connected, true) {
            self.outbox.event(Event::SessionRenewed);
        } else {
            self.outbox.output(Output::Connected);
        }
    }

    /// `error` must be one that says that no call has run.
    fn fail_opening(&mut self, error: Error) {
        if !self.has_connected {
            return self.end(&error, Some(error.clone()));
        }
        self.rest();
        for id in self
            .calls
            .ids_where(|call| call.state() == CallState::Queued)
        {
            self.finish(id, Err(error.clone()));
        }
    }

    fn rest(&mut self) {
        let delay = self.renewals.next(&mut self.clock);
        self.state = State::Resting {
            until: self.clock.wake_in(delay),
        };
    }

    /// The server has forgotten the session. The transport reports on each call in flight.
    pub(super) fn lose_session(&mut self, cause: Error) {
        self.questions.withdraw_all_requests(&mut self.outbox);
        self.drop_calls(Role::Subscription);
        self.drop_calls(Role::LogLevel);
        self.subscriber.lose_session();
        match &self.state {
            State::Ready { since } => {
                if self.clock.now() - *since >= STEADY {
                    self.renewals.reset();
                }
                self.tool_state.lose_session();
                self.rest();
                if self.renewals.failures() == 1 {
                    self.open();
                }
            }
            State::Restoring { .. } => self.fail_opening(cause.at_step("setting up the session")),
            State::Opening { handshake, .. } => match handshake.state() {
                _ if self.is_on_pipe => {
                    let mut handshake = handshake.clone();
                    handshake.handle_exit();
                    self.take_step(handshake);
                }
                // Any other failure of this step would leave the session usable.
                ClientState::Confirming(_) => {
                    self.fail_opening(cause.at_step("notifications/initialized"))
                }
                _ => self.advance_handshake(Err(cause)),
            },
            State::Resting { .. } | State::Closed { .. } => {}
        }
    }

    /// Whether to start the server's process again, now that it has ended.
    pub(in crate::client) fn survives_exit(&self, crashed: bool) -> bool {
        match &self.state {
            State::Opening { handshake, .. } => !self.has_connected && handshake.survives_exit(),
            State::Ready { .. } => crashed && self.config.restart,
            _ => false,
        }
    }

    pub(super) fn time_session(&mut self) {
        match self.state {
            State::Opening {
                serial, deadline, ..
            } if self.clock.is_due(deadline) => {
                self.end_message(serial, Err(Error::TimedOut));
            }
            State::Restoring { deadline } if self.clock.is_due(deadline) => self.become_ready(),
            State::Resting { until } if self.clock.is_due(until) => self.open(),
            _ => {}
        }
    }

    pub(in crate::client) fn close(&mut self) {
        self.end(&Error::Closed, None);
    }

    pub(super) fn handle_broken_pipe(&mut self, cause: String) {
        let mut unreachable = Error::Unreachable(cause.clone());
        if let Some(step) = self.state.step().and_then(ClientState::step) {
            unreachable = unreachable.at_step(step);
        }
        let error = if self.has_connected {
            Error::OutcomeUnknown(cause)
        } else {
            unreachable.clone()
        };
        self.end(&error, Some(unreachable));
    }

    /// Ends every call with `error`, and then the session.
    fn end(&mut self, error: &Error, cause: Option<Error>) {
        if self.is_closed() {
            return;
        }
        self.state = State::Closed { cause };
        self.subscriber
            .answer_callers(&Err(error.clone()), &mut self.outbox);
        for id in self.calls.ids_where(|_| true) {
            self.abort(id, error.clone(), None);
        }
        self.questions.withdraw_all_requests(&mut self.outbox);
        self.outbox.direct(Directive::Close);
    }

    pub(super) fn handle_transport_closed(&mut self) {
        if let State::Closed { cause } = &mut self.state {
            self.outbox.output(Output::Closed(cause.take()));
            self.clock.clear_alarm();
        }
    }
}
