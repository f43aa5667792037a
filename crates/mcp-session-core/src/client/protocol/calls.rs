//! Takes each call from the application to its one outcome.

use std::time::Duration;

use super::opening::Phase;
use super::{Class, Directive, Outgoing, Protocol, Serial};
use crate::client::{CallId, Error, Output, Reply, Request};
use crate::jsonrpc::write;
use crate::{Dialect, Excerpt, RpcError, Time, mirror};

/// Who wants a call's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Application,
    Subscription,
    /// A `tools/list` that fetches schemas, with the number of pages before it.
    Schemas(u32),
    /// A `ping` after a time-out, to tell a slow call from a shared stream that has died in silence.
    Check,
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) request: Request,
    pub(super) role: Role,
    /// The latest request sent for it.
    pub(super) serial: Option<Serial>,
    /// Progress moves this.
    pub(super) deadline: Time,
    pub(super) last_deadline: Time,
    pub(super) rounds: u32,
    /// The server has shown that it has the request.
    heard: bool,
    resent: bool,
    refetched_schema: bool,
}

impl Protocol {
    pub(in crate::client) fn call(&mut self, request: Request) -> CallId {
        self.start(request, Role::Application)
    }

    pub(super) fn start(&mut self, mut request: Request, role: Role) -> CallId {
        let id = CallId(self.next_serial());
        let fault = request
            .fault
            .take()
            .or(matches!(self.phase, Phase::Closed).then_some(Error::Closed));
        self.track(id, request, role);
        match fault {
            Some(fault) => self.finish(id, Err(fault)),
            None => self.enqueue(id),
        }
        id
    }

    pub(super) fn track(&mut self, id: CallId, request: Request, role: Role) -> &mut Call {
        let timeout = request.timeout.unwrap_or(self.config.call_timeout);
        self.calls.entry(id).or_insert(Box::new(Call {
            request,
            role,
            serial: None,
            deadline: self.alarm.set(self.now + timeout),
            last_deadline: self.now + timeout.max(self.config.max_call_time),
            rounds: 0,
            heard: false,
            resent: false,
            refetched_schema: false,
        }))
    }

    pub(super) fn enqueue(&mut self, id: CallId) {
        self.waiting.push_back(id);
        self.send_waiting();
    }

    pub(super) fn is_stateless(&self) -> bool {
        self.server
            .as_ref()
            .is_some_and(|server| !server.version.has_handshake())
    }

    pub(super) fn send_waiting(&mut self) {
        while self.is_ready()
            && self.in_flight.len() < self.config.max_in_flight.max(1)
            && let Some(id) = self.waiting.pop_front()
        {
            let Some(call) = self.calls.get_mut(&id) else {
                continue;
            };
            // A request that is sent again needs a new ID.
            self.last_serial += u64::from(call.serial.is_some());
            let serial = if call.serial.is_some() {
                self.last_serial
            } else {
                id.0
            };
            (call.serial, call.heard) = (Some(serial), false);
            let call = &self.calls[&id];
            let class = match call.role {
                Role::Subscription if self.is_stateless() => Class::Subscription,
                _ if call.request.is_notification => Class::Notification,
                _ => Class::Call,
            };
            let outgoing = self.encode(&call.request, serial, id.0, class, self.is_stateless());
            self.in_flight.insert(serial, id);
            self.directives.push_back(Directive::Send(serial, outgoing));
        }
    }

    pub(super) fn encode(
        &self,
        request: &Request,
        serial: Serial,
        token: u64,
        class: Class,
        stateless: bool,
    ) -> Outgoing {
        let identity: [&[u8]; 2] = match &self.identity {
            _ if !stateless || request.is_notification => [b"", b""],
            [client, _] if request.sets_log_level => [client, b""],
            [client, level] => [client, level],
        };
        let mut body = Vec::with_capacity(128 + request.params.len() + identity[0].len());
        if request.is_notification {
            write::open_notification(&mut body, &request.method);
        } else {
            write::open_request(&mut body, serial, &request.method);
        }
        request.write_params(&mut body, token, identity);
        body.push(b'}');
        let mut mirrored = Vec::new();
        if stateless {
            mirrored.push((
                "mcp-method".into(),
                mirror::encode(&request.method).into_owned(),
            ));
            mirrored.extend(
                request
                    .name
                    .iter()
                    .map(|name| ("mcp-name".into(), mirror::encode(name).into_owned())),
            );
            mirrored.extend(
                self.tools
                    .headers(request)
                    .map(|(name, value)| (name.to_owned().into(), value)),
            );
        }
        Outgoing {
            body,
            class,
            mirrored,
        }
    }

    /// Takes the outcome of a call's request, which may not be the call's last.
    pub(super) fn conclude(&mut self, id: CallId, outcome: Result<Reply, Error>) {
        let mirrors = self
            .server
            .as_ref()
            .is_some_and(|server| server.dialect.facts(server.version).mirrors_headers);
        let result_type = outcome
            .as_ref()
            .ok()
            .filter(|_| self.is_stateless())
            .and_then(Reply::incomplete_type);
        let Some(call) = self.calls.get_mut(&id) else {
            return;
        };
        match outcome {
            Ok(reply) if result_type.as_deref() == Some("input_required") => {
                self.begin_round(id, &reply)
            }
            // Only an extension can add result types, and then they are the application's to read.
            Ok(_)
                if result_type.is_some()
                    && self.config.capabilities.get("extensions").is_none() =>
            {
                let name = result_type.unwrap_or_default();
                self.finish(
                    id,
                    Err(Error::BadReply(format!(
                        "the `resultType` {} is unknown",
                        Excerpt(&name)
                    ))),
                );
            }
            Ok(reply) if mirrors && call.request.method == "tools/list" => {
                let reply = self.learn_tools(reply);
                self.finish(id, Ok(reply));
            }
            // The server checks headers before it runs anything, so the call can be sent again.
            Err(Error::Rpc(error))
                if mirrors
                    && error.code == RpcError::HEADER_MISMATCH
                    && call.request.method == "tools/call"
                    && !std::mem::replace(&mut call.refetched_schema, true) =>
            {
                self.refetch_schemas(id);
            }
            outcome => self.finish(id, outcome),
        }
    }

    pub(super) fn finish(&mut self, id: CallId, outcome: Result<Reply, Error>) {
        let Some(call) = self.calls.remove(&id) else {
            return;
        };
        if call.rounds > 0 {
            self.withdraw_where(|open| open.is_input_for(id));
        }
        match call.role {
            Role::Application => self.outputs.push_back(Output::Finished(id, outcome)),
            // The server may never have had that subscription, and the new one does not depend on it.
            Role::Subscription if call.request.method == "resources/unsubscribe" => {
                self.subscription_call_ended(Ok(Reply::empty()))
            }
            Role::Subscription => self.subscription_call_ended(outcome),
            Role::Check if matches!(outcome, Err(Error::TimedOut)) => {
                self.directives.push_back(Directive::Dead)
            }
            Role::Check => {}
            Role::Schemas(pages) => self.schemas_arrived(pages, outcome.ok()),
        }
    }

    /// Ends a call before the server has.
    pub(in crate::client) fn abort(&mut self, id: CallId, error: Error) {
        self.recall(id);
        self.forget_subscriber(id, &error);
        self.finish(id, Err(error));
        self.send_waiting();
    }

    fn recall(&mut self, id: CallId) {
        if let Some(serial) = self.calls.get(&id).and_then(|call| call.serial)
            && self.in_flight.remove(&serial).is_some()
        {
            self.directives.push_back(Directive::Cancel(serial));
        }
    }

    /// Stops the client's own calls of one kind, with no outcome.
    pub(super) fn drop_calls_in(&mut self, role: Role) {
        for id in self
            .calls
            .iter()
            .filter(|(_, call)| call.role == role)
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
        {
            self.recall(id);
            self.calls.remove(&id);
        }
    }

    /// Takes back a request that certainly did not run, for the next session. If the server `refused` it,
    /// that happens only once.
    pub(in crate::client) fn give_back(&mut self, serial: Serial, refused: Option<Error>) {
        let call = self
            .in_flight
            .get(&serial)
            .and_then(|id| Some((*id, self.calls.get_mut(id)?)));
        match (call, refused) {
            (Some((id, call)), refused) if refused.is_none() || !call.resent => {
                call.resent |= refused.is_some();
                self.in_flight.remove(&serial);
                self.enqueue(id);
            }
            (_, Some(error)) => self.settle(serial, Err(error)),
            (_, None) => {}
        }
    }

    pub(in crate::client) fn requests_in_flight(&self) -> Vec<Serial> {
        self.in_flight.keys().copied().collect()
    }

    pub(in crate::client) fn has_heard_of(&self, serial: Serial) -> bool {
        self.in_flight
            .get(&serial)
            .and_then(|id| self.calls.get(id))
            .is_some_and(|call| call.heard)
    }

    /// Restarts the time-out of a request whose answers the host is not reading.
    pub(in crate::client) fn excuse_silence(&mut self, serial: Serial) {
        if let Some(call) = self
            .in_flight
            .get(&serial)
            .and_then(|id| self.calls.get_mut(id))
        {
            call.extend(self.now, self.config.call_timeout);
        }
    }

    /// Says whether the call wants to hear of its progress.
    pub(super) fn note_progress(&mut self, id: CallId) -> bool {
        let Some(call) = self
            .calls
            .get_mut(&id)
            .filter(|call| call.request.wants_progress)
        else {
            return false;
        };
        call.heard = true;
        call.extend(self.now, self.config.call_timeout);
        true
    }

    pub(super) fn time_calls(&mut self) {
        let (alarm, now) = (&mut self.alarm, self.now);
        let mut overdue = Vec::new();
        for (id, call) in &mut self.calls {
            // A person may be filling in a form, and that is no fault of the server's.
            if call.deadline <= now && self.open.values().any(|open| open.may_hold_up(*id)) {
                call.extend(now, self.config.call_timeout);
            }
            if alarm.is_due(call.deadline, now) {
                overdue.push(*id);
            }
        }
        let shares_a_stream = self
            .server
            .as_ref()
            .is_some_and(|server| server.dialect == Dialect::HttpSse);
        let must_check = shares_a_stream
            && !overdue.is_empty()
            && self.calls.values().all(|it| it.role != Role::Check);
        // Newest first, so that the room one leaves is not given to another that is overdue too.
        overdue
            .into_iter()
            .rev()
            .for_each(|id| self.abort(id, Error::TimedOut));
        if must_check {
            self.start(
                Request::new("ping", ()).with_timeout(self.config.read_timeout),
                Role::Check,
            );
        }
    }
}

impl Call {
    pub(super) fn extend(&mut self, now: Time, default: Duration) {
        self.deadline = self
            .deadline
            .max(now + self.request.timeout.unwrap_or(default))
            .min(self.last_deadline);
    }
}
