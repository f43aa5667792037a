//! Translates for a back end that serves requests with no session.
//!
//! Those may come from different clients, so a message from the server is passed on only if it is certain whose it
//! is. [`IndependentRequests::accepts`] keeps it certain, by turning away a request that would make it ambiguous.

use std::collections::BTreeMap;
use std::time::Duration;

use super::annotations::Annotations;
use super::calls::{Call, Hears, IndependentCalls, Kind};
use super::issued::Issued;
use super::listeners::Listeners;
use super::outlets::{self, Caller, Outlets};
use super::rounds::{self, Rounds};
use super::{ClientRequest, Upstream, rewrite};
use crate::client::{CallId, Error, Event, Notification, Output, Reply, RequestId, ServerRequest};
use crate::jsonrpc::meta;
use crate::mirror::ParamHeaders;
use crate::{Json, LogLevel, RpcError, Seed, Time};

/// How long a call that cannot carry a question runs before the server is taken to be waiting for the answer.
const BLOCKED_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct IndependentRequests<H> {
    /// Whether all requests come from one client, as on a pipe.
    is_one_client: bool,
    calls: IndependentCalls<H>,
    /// Subscriptions that a 2026-07-28 server serves itself.
    subscriptions: BTreeMap<CallId, Caller<H>>,
    /// Subscriptions that the relay serves from an older server.
    listeners: Listeners<H>,
    rounds: Rounds,
    annotations: Annotations,
    issued: Issued,
    /// Whether an older server has been told to send logs of every level.
    has_set_log_level: bool,
    /// A cancelled call may still ask something, and that must not reach the next client.
    is_retired: bool,
}

impl<H: Clone + PartialEq> IndependentRequests<H> {
    pub(super) fn new(is_one_client: bool, seed: Seed) -> Self {
        Self {
            is_one_client,
            calls: IndependentCalls::new(),
            subscriptions: BTreeMap::new(),
            listeners: Listeners::new(),
            rounds: Rounds::new(seed),
            annotations: Annotations::default(),
            issued: Issued::default(),
            has_set_log_level: false,
            is_retired: false,
        }
    }

    pub(super) fn callers(&self) -> impl Iterator<Item = &Caller<H>> {
        let calls = self.calls.iter().filter_map(|(_, call)| call.caller());
        calls
            .chain(self.subscriptions.values())
            .chain(self.listeners.callers())
    }

    pub(super) fn has_other_client_than(&self, handle: &H) -> bool {
        !self.is_one_client && self.callers().any(|caller| caller.handle != *handle)
    }

    pub(super) fn has_running_call(&self) -> bool {
        self.calls.iter().any(|(_, call)| call.caller().is_some())
    }

    pub(super) fn has_parked_call(&self) -> bool {
        self.calls.iter().any(|(_, call)| call.caller().is_none())
    }

    pub(super) fn has_open_task(&self) -> bool {
        self.issued.has_open_task()
    }

    pub(super) fn has_listener(&self) -> bool {
        !self.subscriptions.is_empty() || self.listeners.callers().next().is_some()
    }

    pub(super) fn param_headers(&self, tool: &str) -> Option<&ParamHeaders> {
        self.annotations.get(tool)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_retired
    }

    /// Whether the server's logs and questions could still be traced to their calls, with this one running too.
    pub(super) fn accepts(
        &self,
        outlets: &Outlets<H, impl Upstream>,
        request: &ClientRequest<'_>,
    ) -> bool {
        if self.is_retired {
            return false;
        }
        if self.is_one_client
            || matches!(request.method, "server/discover" | "subscriptions/listen")
        {
            return true;
        }
        let hears = hears(outlets, request);
        if outlets.server_is_stateless() {
            // Its logs go only to calls that ask, and on streams of their own they show whose they are.
            let may_be_confused = hears.logs() && outlets.is_one_stream();
            return !may_be_confused || self.calls.iter().all(|(_, call)| !call.hears().logs());
        }
        // A call that hears anything runs alone, so the first one tells.
        let running = self.calls.iter().next();
        running.is_none_or(|(_, call)| !call.hears().anything() && !hears.anything())
    }

    /// Whether a request with this `requestState` or task ID has to come to this back end.
    pub(super) fn issued(&self, state: Json<'_>) -> bool {
        self.calls.parked_under(state).is_some() || self.issued.contains(state)
    }

    pub(super) fn handle_request(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        match (
            request.method,
            request.is_stateless(),
            outlets.server_is_stateless(),
        ) {
            ("initialize", false, _) => {
                let result = rewrite::initialize_result(outlets.server(), request.version);
                outlets.respond(handle, Ok(result));
            }
            ("ping" | "logging/setLevel", false, true) => outlets.respond_empty(handle),
            ("server/discover", true, false) => {
                outlets.respond(handle, Ok(rewrite::discover_result(outlets.server())))
            }
            ("subscriptions/listen", true, false) => self.listeners.add(outlets, handle, request),
            ("subscriptions/listen", true, true) => {
                let call = outlets.send(request.method, request.params);
                self.subscriptions
                    .insert(call, Caller::new(handle, request));
            }
            (_, true, false) => match request.request_state() {
                Some(state) => self.resume(outlets, now, handle, request, state),
                None => self.start(outlets, now, handle, request),
            },
            // Where the relay follows such a server's task, it makes rounds of the task's questions.
            (_, true, true) => match request.request_state() {
                Some(state) if self.calls.parked_under(state).is_some() => {
                    self.resume(outlets, now, handle, request, state);
                }
                _ => self.start(outlets, now, handle, request),
            },
            _ => self.start(outlets, now, handle, request),
        }
    }

    pub(super) fn cancel(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: &H,
        reason: Option<&str>,
    ) {
        let is_its = |caller: &Caller<H>| caller.handle == *handle;
        let call = self.calls.newest(|call| call.caller().is_some_and(is_its));
        let subscription = self.subscriptions.iter().find(|(_, caller)| is_its(caller));
        let Some(id) = call.or(subscription.map(|(&id, _)| id)) else {
            return self.listeners.cancel(outlets, handle, reason);
        };
        self.subscriptions.remove(&id);
        self.abandon(outlets, id, reason);
        outlets.confirm_cancellation(handle.clone(), reason);
    }

    pub(super) fn handle_output(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        output: Output,
    ) {
        match output {
            Output::Progress(id, progress) => {
                if let Some(caller) = self.calls.get(id).and_then(Call::caller) {
                    outlets.report_progress(caller, &progress);
                }
            }
            Output::Finished(id, finished) => self.finish(outlets, id, &finished),
            Output::Request(id, request) => self.ask(outlets, now, id, request),
            Output::RequestWithdrawn(id) => self.rounds.withdraw(id),
            Output::Event(Event::Notification(notification)) => {
                self.pass_on(outlets, &notification)
            }
            Output::Event(Event::Missed { call: None, .. } | Event::SessionRenewed) => {
                self.listeners.announce_everything(outlets);
            }
            _ => {}
        }
    }

    /// When to call [`Self::handle_timeout`], if a client has `input_time` to come back with its answers.
    pub(super) fn deadline(&self, input_time: Duration) -> Time {
        // Only an older server's questions start any clock.
        if !self.rounds.has_begun() {
            return Time::NEVER;
        }
        let has_unassigned = self.rounds.has_unassigned();
        let deadlines = self.calls.iter().map(|(_, call)| match call.caller() {
            None => call.since() + input_time,
            Some(_) if has_unassigned => call.since() + BLOCKED_AFTER,
            Some(_) => Time::NEVER,
        });
        deadlines.min().unwrap_or(Time::NEVER)
    }

    pub(super) fn handle_timeout(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        input_time: Duration,
    ) {
        let mut expired = Vec::new();
        for (id, call) in self.calls.iter() {
            match call.caller() {
                None if call.since() + input_time <= now => expired.push(id),
                Some(_) if call.since() + BLOCKED_AFTER <= now => self.rounds.refuse(outlets, None),
                _ => {}
            }
        }
        for id in expired {
            self.abandon(
                outlets,
                id,
                Some("the client did not come back with the input"),
            );
        }
    }

    pub(super) fn fail_all(&mut self, outlets: &mut Outlets<H, impl Upstream>, error: &RpcError) {
        self.listeners.fail_all(outlets, error);
        for caller in self.callers() {
            outlets.fail(caller.handle.clone(), error);
        }
        self.calls = IndependentCalls::new();
        self.subscriptions.clear();
    }

    fn start(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        let hears = hears(outlets, request);
        let id = if request.is_stateless() && !outlets.server_is_stateless() {
            if hears.log_level.is_some() && !self.has_set_log_level {
                // Each call has a level of its own, so the relay takes all logs and filters them.
                outlets.send("logging/setLevel", Json::trusted(r#"{"level":"debug"}"#));
                self.has_set_log_level = true;
            }
            let params = rewrite::edit(request.params, &[("inputResponses", None)]);
            let params = rewrite::edit_meta(params.json(), meta::LOG_LEVEL, None);
            outlets.send(request.method, params.json())
        } else {
            outlets.forward(request)
        };
        let call = Call::new(now, Caller::new(handle, request), Kind::of(request), hears);
        let carries_roots = call.can_answer("roots/list");
        self.calls.insert(id, call);
        if carries_roots {
            self.rounds.assign_to(id);
            self.begin_round(outlets, now, id);
        }
    }

    /// Joins a retry to the call that waits for its answers.
    fn resume(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        handle: H,
        retry: &ClientRequest<'_>,
        state: Json<'_>,
    ) {
        let parked = self.calls.parked_under(state);
        let parked = parked.and_then(|id| Some((id, self.calls.get_mut(id)?)));
        let Some((id, call)) = parked.filter(|(_, call)| call.kind() == Kind::of(retry)) else {
            let error = "`requestState` was changed, has been used or has expired. Nothing ran for this request, \
                         but the call that it came from had started";
            return outlets.fail(handle, &RpcError::invalid_params(error));
        };
        self.rounds.answer(outlets, id, retry);
        let Some(outcome) = call.attach(now, Caller::new(handle.clone(), retry)) else {
            return self.begin_round(outlets, now, id);
        };
        self.calls.remove(id);
        self.rounds.refuse(outlets, Some(id));
        outlets.respond(handle, outcome);
    }

    /// If a call has open questions and its client is waiting, sends the client away to answer them.
    fn begin_round(&mut self, outlets: &mut Outlets<H, impl Upstream>, now: Time, id: CallId) {
        if let Some(call) = self.calls.get_mut(id)
            && let Some(caller) = call.caller()
            && let Some((result, request_state)) = self.rounds.begin(id)
        {
            outlets.respond(
                caller.handle.clone(),
                Ok(rewrite::with_server_info(result.json(), outlets.server())),
            );
            call.park(now, request_state);
        }
    }

    /// Stops a call that nobody waits for.
    fn abandon(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: CallId,
        reason: Option<&str>,
    ) {
        outlets.upstream().cancel(id, reason);
        self.rounds.refuse(outlets, Some(id));
        if let Some(call) = self.calls.remove(id) {
            let may_still_ask =
                !outlets.server_is_stateless() && !call.hears().questions.is_empty();
            if may_still_ask && !self.is_one_client {
                self.is_retired = true;
                self.listeners.move_all(outlets);
            }
        }
    }

    fn finish(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: CallId,
        finished: &Result<Reply, Error>,
    ) {
        let outcome = rewrite::outcome(finished);
        if let Some(caller) = self.subscriptions.remove(&id) {
            let tagged = outcome.map(|result| {
                rewrite::edit_meta(result, meta::SUBSCRIPTION_ID, Some(caller.id.json()))
            });
            return outlets.respond(caller.handle, tagged);
        }
        let Some(kind) = self.calls.get(id).map(Call::kind) else {
            return self.listeners.handle_finished(outlets, id, outcome.is_ok());
        };
        if outlets.server_is_stateless() {
            self.issued.learn(kind, &outcome);
        }
        if let (Ok(result), Kind::ListTools) = (&outcome, kind) {
            self.annotations.learn(*result);
        }
        let outcome = outcome.map(|result| match kind {
            Kind::Older if outlets.server_is_stateless() => {
                rewrite::without_stateless_members(result)
            }
            Kind::Older => result.into(),
            Kind::Discover => rewrite::with_every_version(result),
            _ => rewrite::with_server_info(result, outlets.server()),
        });
        if let Some((handle, outcome)) = self.calls.finish(id, outcome) {
            outlets.respond(handle, outcome);
        }
    }

    fn ask(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        now: Time,
        id: RequestId,
        request: ServerRequest,
    ) {
        let carrier = self.origin(request.call(), |call| call.can_answer(request.method()));
        // Servers ask for the roots as they start, on behalf of whoever calls first.
        if carrier.is_none() && request.method() != "roots/list" {
            return outlets.upstream().respond(id, Err(rounds::unanswerable()));
        }
        self.rounds.add(id, request, carrier);
        if let Some(carrier) = carrier {
            self.begin_round(outlets, now, carrier);
        }
    }

    fn pass_on(&mut self, outlets: &mut Outlets<H, impl Upstream>, notification: &Notification) {
        let (method, params) = (notification.method(), notification.params());
        if let Some(caller) = notification
            .call()
            .and_then(|id| self.subscriptions.get(&id))
        {
            self.issued.learn_from_notification(method, params);
            let params = rewrite::edit_meta(params, meta::SUBSCRIPTION_ID, Some(caller.id.json()));
            return outlets.notify(caller.route(), method.to_owned(), params);
        }
        if outlets::is_change(method) {
            return self.listeners.handle_change(outlets, method, params);
        }
        let level = params
            .get("level")
            .and_then(|level| level.parse::<LogLevel>().ok());
        let is_wanted_by = |call: &Call<H>| method != outlets::LOG || call.wants_log(level);
        let origin = match notification.call() {
            // Such a server logs only for the calls that ask, and `accepts` lets one of those run at a time.
            None if method == outlets::LOG && outlets.server_is_stateless() => {
                self.calls.newest(|call| call.hears().logs())
            }
            shown => self.origin(shown, is_wanted_by),
        };
        if let Some(call) = origin.and_then(|id| self.calls.get(id))
            && let Some(caller) = call.caller()
            && is_wanted_by(call)
        {
            outlets.notify(caller.route(), method.to_owned(), params.into());
        }
    }

    /// The call that a message from the server belongs to, if that is certain and the call `can_take` it. `shown`
    /// is what the transport says. Where all calls are one client's, any of them will do.
    fn origin(&self, shown: Option<CallId>, can_take: impl Fn(&Call<H>) -> bool) -> Option<CallId> {
        match shown {
            Some(id) => self.calls.get(id).is_some_and(can_take).then_some(id),
            None if self.is_one_client || self.calls.len() == 1 => self.calls.newest(can_take),
            None => None,
        }
    }
}

/// What this server might send for `request`, besides its progress and its result.
fn hears<H: Clone>(outlets: &Outlets<H, impl Upstream>, request: &ClientRequest<'_>) -> Hears {
    Hears {
        log_level: request.log_level().filter(|_| outlets.server_logs()),
        questions: request.answerable_methods(),
    }
}
