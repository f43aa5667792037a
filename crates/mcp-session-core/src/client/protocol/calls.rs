//! Takes each call from the application to its one outcome.

use super::Protocol;
use super::call::{Call, CallState, Role};
use super::encoder::{self, Era};
use super::session::State;
use crate::client::transport::{Class, Directive, Serial};
use crate::client::{CallId, Error, Listing, Output, Reply, Request, ServerInfo};
use crate::{Dialect, Excerpt, Json, RpcError};

impl Protocol {
    pub(in crate::client) fn call(&mut self, request: Request) -> CallId {
        let fault = match request.fault() {
            None if self.is_closed() => Some(Error::Closed),
            fault => fault.cloned(),
        };
        if let Some(fault) = fault {
            let id = CallId::new(self.outbox.next_serial());
            self.outbox.output(Output::Finished(id, Err(fault)));
            return id;
        }
        let id = self.start(request, Role::Application);
        self.make_progress();
        id
    }

    pub(in crate::client) fn cancel(&mut self, id: CallId, reason: Option<&str>) {
        self.subscriber.cancel(id, &mut self.outbox);
        self.abort(id, Error::Cancelled, reason);
        self.make_progress();
    }

    pub(super) fn start(&mut self, request: Request, role: Role) -> CallId {
        let id = CallId::new(self.outbox.next_serial());
        let call = Call::new(request, role, &self.config, &mut self.clock);
        self.calls.insert(id, call);
        self.calls.enqueue(id);
        id
    }

    pub(super) fn send_queued(&mut self) {
        while self.calls.in_flight() < self.config.max_in_flight.max(1) {
            let next = match self.state {
                State::Ready { .. } => self
                    .calls
                    .pop_own()
                    .or_else(|| self.calls.pop_application()),
                State::Restoring { .. } => self.calls.pop_own(),
                _ => None,
            };
            let Some(id) = next else { return };
            self.send(id);
        }
    }

    fn send(&mut self, id: CallId) {
        #[cfg(feature = "tasks")]
        if self.send_task_request(id) {
            return;
        }
        let era = if self.is_stateless() {
            Era::Stateless
        } else {
            Era::Handshake
        };
        let guards_state = self.guards_tool_state();
        let Some(call) = self.calls.get(id) else {
            return;
        };
        let request = call.request();
        let newest_call = CallId::new(self.outbox.last_serial());
        if request.is_tool_call() && self.tool_state.stops(id, newest_call) {
            return self.finish(id, Err(Error::SessionLost));
        }
        let class = match call.role() {
            Role::Subscription if era == Era::Stateless => Class::Subscription,
            _ if request.is_notification() => Class::Notification,
            _ => Class::Call,
        };
        // A request that is sent again needs a new ID.
        let serial = if call.was_sent() {
            self.outbox.next_serial()
        } else {
            id.number()
        };
        let message = self
            .encoder
            .encode(request, serial, id.number(), class, era);
        let session = (guards_state && request.is_tool_call()).then(|| self.tool_state.session());
        self.calls.send(id, serial, session);
        self.outbox.direct(Directive::Send(serial, message));
    }

    /// Whether to watch for the loss of tools' state. The server has a place for it only in a session, or
    /// in a process of this client's own.
    pub(super) fn guards_tool_state(&self) -> bool {
        let dialect = self.server.as_ref().map(ServerInfo::dialect);
        !self.config.resend_in_new_session
            && matches!(
                dialect,
                Some(Dialect::Streamable | Dialect::HttpSse | Dialect::Pipe)
            )
    }

    /// Whether the message `serial` still lacks its outcome.
    pub(super) fn awaits(&self, serial: Serial) -> bool {
        self.calls.is_in_flight(serial) || self.state.awaits(serial)
    }

    pub(super) fn handle_delivered(&mut self, serial: Serial) {
        let has_response = match self.calls.by_serial(serial) {
            Some(call) => {
                if let Some(session) = call.session() {
                    self.tool_state.note_run(session);
                }
                !call.request().is_notification()
            }
            None => self.state.awaits_response(serial),
        };
        if !has_response {
            self.end_message(serial, Ok(Reply::empty()));
        }
    }

    pub(super) fn handle_unconfirmed(&mut self, serial: Serial) {
        if self
            .calls
            .by_serial(serial)
            .is_some_and(|call| !call.has_progressed())
        {
            let cause = "the connection broke before the server took the call";
            self.end_message(serial, Err(Error::OutcomeUnknown(cause.into())));
        }
    }

    pub(super) fn handle_unsent(&mut self, serial: Serial) {
        self.outbox.forget_answer(serial);
        if let Some(id) = self.calls.end_request(serial) {
            self.calls.enqueue(id);
        }
    }

    pub(super) fn handle_turned_away(&mut self, serial: Serial, error: Error) {
        if self
            .calls
            .by_serial(serial)
            .is_some_and(Call::may_try_another_session)
        {
            self.handle_unsent(serial);
        } else {
            self.end_message(serial, Err(error));
        }
    }

    /// Gives the message `serial` its outcome, unless it has one already.
    pub(super) fn end_message(&mut self, serial: Serial, outcome: Result<Reply, Error>) {
        if self.state.awaits(serial) {
            self.outbox.direct(Directive::Forget(serial));
            self.advance_handshake(outcome);
        } else if let Some(id) = self.calls.end_request(serial) {
            self.outbox.direct(Directive::Forget(serial));
            match outcome {
                #[cfg(feature = "tasks")]
                _ if self.tasks.contains_key(&id) => self.take_task_outcome(id, outcome),
                Ok(reply) => self.take_response(id, reply),
                Err(error) => self.take_failure(id, error),
            }
        } else {
            self.outbox.forget_answer(serial);
        }
    }

    /// Takes the response to a call's request, which may not be the call's last.
    fn take_response(&mut self, id: CallId, reply: Reply) {
        let is_stateless = self.is_stateless();
        let mirrors_headers = self.mirrors_headers();
        let Some(call) = self.calls.get(id) else {
            return;
        };
        if let Some(session) = call.session() {
            self.tool_state.note_run(session);
        }
        let request = call.request();
        if reply.rpc_error().is_some() {
            let outcome = if request.keeps_raw_error() {
                Ok(reply)
            } else {
                reply.into_result()
            };
            return self.finish(id, outcome);
        }
        let result_type = if is_stateless {
            reply.incomplete_type()
        } else {
            None
        };
        // Only an extension can add result types, and then they are the application's to read.
        let takes_any_type =
            request.is_relayed() || self.config.capabilities.get("extensions").is_some();
        match result_type.as_deref() {
            Some("input_required") if !request.has_own_identity() => self.begin_round(id, &reply),
            #[cfg(feature = "tasks")]
            Some(crate::tasks::wire::CREATED)
                if request.is_tool_call()
                    && self.config.follows_tasks()
                    && !request.returns_task() =>
            {
                self.follow_task(id, &reply);
            }
            Some(name) if !takes_any_type => {
                let fault = format!("the `resultType` {} is unknown", Excerpt(name));
                self.finish(id, Err(Error::BadReply(fault)));
            }
            _ if mirrors_headers && request.method() == "tools/list" => {
                let (valid, rejections) = self.encoder.tool_headers().learn(&reply);
                if request.is_relayed() {
                    return self.finish(id, Ok(reply));
                }
                for rejection in rejections {
                    self.outbox.event(rejection);
                }
                self.finish(id, Ok(valid));
            }
            _ => self.finish(id, Ok(reply)),
        }
    }

    fn take_failure(&mut self, id: CallId, error: Error) {
        let mirrors_headers = self.mirrors_headers();
        let Some(call) = self.calls.get(id) else {
            return;
        };
        // The status shows that the server checked the headers before it ran anything. The code alone would not.
        let is_header_mismatch = error.status() == Some(400)
            && error
                .rpc()
                .is_some_and(|error| error.code == RpcError::HEADER_MISMATCH);
        if is_header_mismatch
            && mirrors_headers
            && call.request().is_tool_call()
            && call.await_schema()
        {
            return self.fetch_schemas();
        }
        if let Error::Http(refusal) = &error
            && let Some(answer) = refusal.servers_answer()
        {
            return self.take_response(id, answer);
        }
        if let Some(session) = call.session()
            && error.may_have_run()
        {
            self.tool_state.note_run(session);
        }
        self.finish(id, Err(error));
    }

    fn mirrors_headers(&self) -> bool {
        let server = self.server.as_ref();
        server.is_some_and(|server| server.dialect().rules(server.version()).mirrors_headers)
    }

    /// Ends a call that has no request in flight.
    pub(super) fn finish(&mut self, id: CallId, mut outcome: Result<Reply, Error>) {
        let Some(call) = self.calls.remove(id) else {
            return;
        };
        if call.has_had_a_round() {
            #[cfg(feature = "tasks")]
            self.cancel_task(id);
            self.questions.withdraw_round(id, &mut self.outbox);
            outcome = outcome.map_err(Error::after_a_round);
        }
        match call.role() {
            Role::Application => {
                if outcome
                    .as_ref()
                    .is_ok_and(|reply| reply.rpc_error().is_none())
                {
                    self.remember_setting(call.request());
                }
                self.outbox.output(Output::Finished(id, outcome));
            }
            _ if self.is_closed() => {}
            Role::Subscription => {
                let (clock, outbox) = (&mut self.clock, &mut self.outbox);
                self.subscriber
                    .handle_outcome(call.request(), outcome, clock, outbox);
                if !self.subscriber.awaits_server() {
                    self.drop_calls(Role::Subscription);
                }
            }
            // The session is usable even if the server kept its own level.
            Role::LogLevel => {
                if let Err(error) = outcome {
                    self.warn("logging/setLevel", error);
                }
            }
            Role::Schemas => self.take_schemas(outcome),
            Role::Ping if outcome.is_err_and(|error| error == Error::TimedOut) => {
                self.outbox.direct(Directive::StreamIsSilent);
            }
            Role::Ping => {}
        }
    }

    /// Notes what a successful request has set in the session, so that the next session gets it too.
    fn remember_setting(&mut self, request: &Request) {
        let text = |key| Some(request.param(key).and_then(Json::string)?.into_owned());
        match request.method() {
            "logging/setLevel" => {
                if let Some(level) = text("level") {
                    self.encoder.set_requested_level(level);
                }
            }
            "resources/subscribe" => {
                if let Some(uri) = text("uri") {
                    self.subscriber.note_subscribed(uri);
                }
            }
            "resources/unsubscribe" => {
                if let Some(uri) = text("uri") {
                    self.subscriber.note_unsubscribed(&uri);
                }
            }
            _ => {}
        }
    }

    /// Ends a call before the server has.
    pub(super) fn abort(&mut self, id: CallId, error: Error, reason: Option<&str>) {
        self.cancel_request(id, reason);
        self.finish(id, Err(error));
    }

    fn cancel_request(&mut self, id: CallId, reason: Option<&str>) {
        if let Some(serial) = self.calls.end_request_of(id) {
            if let Some(session) = self.calls.get(id).and_then(|call| call.session()) {
                self.tool_state.note_run(session);
            }
            let notification = encoder::cancellation(serial, reason);
            self.outbox.direct(Directive::Cancel {
                serial,
                notification,
            });
        }
    }

    /// Stops the client's own calls of one kind, with no outcome.
    pub(super) fn drop_calls(&mut self, role: Role) {
        for id in self.calls.ids_where(|call| call.role() == role) {
            self.cancel_request(id, None);
            self.calls.remove(id);
        }
    }

    pub(super) fn send_subscription(&mut self) {
        self.drop_calls(Role::Subscription);
        for request in self.subscriber.requests(self.is_stateless()) {
            self.start(request, Role::Subscription);
        }
    }

    fn fetch_schemas(&mut self) {
        if self.schema_listing.is_none() {
            let listing = Listing::new("tools/list", self.config.max_message_bytes);
            self.continue_schemas(listing);
        }
    }

    fn take_schemas(&mut self, page: Result<Reply, Error>) {
        let Some(mut listing) = self.schema_listing.take() else {
            return;
        };
        match page.and_then(|page| listing.push(page)) {
            Ok(()) => self.continue_schemas(listing),
            Err(_) => self.resend_after_schemas(),
        }
    }

    fn continue_schemas(&mut self, listing: Listing) {
        match listing.next_request() {
            Some(request) => {
                self.schema_listing = Some(listing);
                self.start(request, Role::Schemas);
            }
            None => self.resend_after_schemas(),
        }
    }

    fn resend_after_schemas(&mut self) {
        for id in self
            .calls
            .ids_where(|call| call.state() == CallState::AwaitingSchema)
        {
            self.calls.enqueue(id);
        }
    }

    pub(super) fn time_calls(&mut self) {
        let now = self.clock.now();
        let mut overdue = Vec::new();
        let mut rested = Vec::new();
        for (id, call) in self.calls.iter_mut() {
            // A person may be filling in a form, and that is no fault of the server's.
            if call.deadline() <= now && self.questions.may_hold_up(id) {
                call.restart_timeout(now);
            }
            if self.clock.is_due(call.deadline()) {
                overdue.push(id);
            } else if let CallState::Pausing(until) = call.state()
                && self.clock.is_due(until)
            {
                rested.push(id);
            }
        }
        let dialect = self.server.as_ref().map(ServerInfo::dialect);
        if dialect == Some(Dialect::HttpSse)
            && !overdue.is_empty()
            && !self.calls.has_role(Role::Ping)
        {
            let ping = Request::new("ping", ()).with_timeout(self.config.read_timeout);
            self.start(ping, Role::Ping);
        }
        for id in overdue {
            self.abort(id, Error::TimedOut, None);
        }
        for id in rested {
            self.calls.enqueue(id);
        }
    }
}
