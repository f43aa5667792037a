//! Translates for a back end that belongs to one session. Whatever the server sends is for that one client.

use std::collections::BTreeMap;

use serde_json::json;

use super::outlets::{self, Caller, Outlets};
use super::questions::Questions;
use super::watch::Watch;
use super::{Action, Answer, ClientRequest, JsonText, Route, Upstream, rewrite};
use crate::client::{CallId, Error, Event, Notification, Output, Reply, RequestId, ServerRequest};
use crate::jsonrpc::meta;
use crate::{Json, LogLevel, RpcError};

#[derive(Debug)]
pub(super) struct Session<H> {
    calls: BTreeMap<CallId, Call<H>>,
    questions: Questions,
    /// Whether the client has a stream open for messages that belong to no call.
    has_listener: bool,
    /// Present if the server speaks 2026-07-28.
    stand_in: Option<StandIn<H>>,
}

#[derive(Debug)]
struct Call<H> {
    caller: Caller<H>,
    /// Whether messages that name no call may travel on its stream.
    is_carrier: bool,
}

/// The state of a session that a 2026-07-28 server does not keep.
#[derive(Debug)]
struct StandIn<H> {
    log_level: LogLevel,
    watch: Watch<H>,
}

impl<H: Clone + PartialEq> Session<H> {
    pub(super) fn new(outlets: &mut Outlets<H, impl Upstream>) -> Self {
        let stand_in = outlets.server_is_stateless().then(|| StandIn {
            log_level: LogLevel::Info,
            watch: Watch::start(outlets),
        });
        Self {
            calls: BTreeMap::new(),
            questions: Questions::default(),
            has_listener: false,
            stand_in,
        }
    }

    pub(super) fn has_listener(&self) -> bool {
        self.has_listener
    }

    pub(super) fn set_listener(&mut self, has_listener: bool) {
        self.has_listener = has_listener;
    }

    pub(super) fn callers(&self) -> impl Iterator<Item = &Caller<H>> {
        self.calls.values().map(|call| &call.caller)
    }

    pub(super) fn handle_request(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        let call = match (request.method, &mut self.stand_in) {
            ("initialize", _) => {
                let result = rewrite::initialize_result(outlets.server(), request.version);
                return outlets.respond(handle, Ok(result));
            }
            ("ping", Some(_)) => return outlets.respond_empty(handle),
            ("logging/setLevel", Some(stand_in)) => {
                return stand_in.set_log_level(outlets, handle, request);
            }
            ("resources/subscribe" | "resources/unsubscribe", Some(stand_in)) => {
                return stand_in.watch.handle_request(outlets, handle, request);
            }
            (method, Some(stand_in)) if outlets.server_logs() => {
                let level = JsonText::of(&stand_in.log_level);
                let params =
                    rewrite::edit_meta(request.params, meta::LOG_LEVEL, Some(level.json()));
                outlets.send(method, params.json())
            }
            (method, _) => outlets.send(method, request.params),
        };
        if !self.has_listener && request.takes_input() {
            self.questions.move_to_call(outlets, call, &handle);
        }
        let caller = Caller::new(handle, request);
        self.calls.insert(
            call,
            Call {
                caller,
                is_carrier: request.method != "ping",
            },
        );
    }

    pub(super) fn cancel(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: &H,
        reason: Option<&str>,
    ) {
        let found = self
            .calls
            .iter()
            .find(|(_, call)| call.caller.handle == *handle);
        let Some((&id, _)) = found else {
            return;
        };
        self.calls.remove(&id);
        outlets.upstream().cancel(id, reason);
        outlets.confirm_cancellation(handle.clone(), reason);
    }

    pub(super) fn handle_output(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        output: Output,
    ) {
        match output {
            Output::Progress(id, progress) => {
                if let Some(call) = self.calls.get(&id) {
                    outlets.report_progress(&call.caller, &progress);
                }
            }
            Output::Finished(id, finished) => self.finish(outlets, id, &finished),
            Output::Request(id, request) => self.ask(outlets, id, request),
            Output::RequestWithdrawn(id) => {
                self.questions.remove(id);
                outlets.act(Action::Withdraw(id));
            }
            Output::Event(Event::Notification(notification)) => {
                self.pass_on(outlets, &notification)
            }
            Output::Event(Event::Missed { call, count }) => self.report_gap(outlets, call, count),
            Output::Event(Event::SessionRenewed) => announce_every_list(outlets),
            _ => {}
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: RequestId,
        answer: Answer<'_>,
    ) {
        let Some((request, carrier)) = self.questions.remove(id) else {
            return;
        };
        let answer = match (answer, carrier) {
            (Answer::Result(result), _) => Ok(result),
            (Answer::Error(error), _) => Err(error),
            (Answer::NoRoute | Answer::Cancelled, None) => {
                Err(RpcError::internal("no request can reach the client"))
            }
            (Answer::Cancelled, Some(carrier)) if !self.may_be_another_calls(&request, carrier) => {
                Err(RpcError::new(
                    RpcError::CANCELLED,
                    "the client cancelled the call",
                ))
            }
            (Answer::NoRoute | Answer::Cancelled, Some(carrier)) => {
                if let Some(call) = self.calls.get_mut(&carrier) {
                    call.is_carrier = false;
                }
                return self.ask(outlets, id, request);
            }
        };
        outlets.upstream().respond(id, answer);
    }

    pub(super) fn fail_all(&mut self, outlets: &mut Outlets<H, impl Upstream>, error: &RpcError) {
        for call in std::mem::take(&mut self.calls).into_values() {
            outlets.fail(call.caller.handle, error);
        }
        if let Some(stand_in) = self.stand_in.take() {
            for handle in stand_in.watch.waiting() {
                outlets.fail(handle.clone(), error);
            }
        }
    }

    fn finish(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: CallId,
        finished: &Result<Reply, Error>,
    ) {
        let Some(call) = self.calls.remove(&id) else {
            if let Some(stand_in) = &mut self.stand_in {
                stand_in.watch.handle_finished(outlets, id, finished);
            }
            return;
        };
        let outcome = rewrite::outcome(finished).map(|result| match self.stand_in {
            Some(_) => rewrite::without_stateless_members(result),
            None => result.into(),
        });
        outlets.respond(call.caller.handle, outcome);
    }

    /// A question travels with its call. Where that is not known and could be one of several, the listen stream
    /// is safer, because it does not end with any of them.
    fn ask(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        id: RequestId,
        request: ServerRequest,
    ) {
        let carrier = match request
            .call()
            .and_then(|call| self.carriers().find(|(id, _)| *id == call))
        {
            Some(own) => Some(own),
            None if self.has_listener && (self.calls.len() > 1 || !outlets.is_one_stream()) => None,
            None => self.carriers().next(),
        };
        self.questions.ask(outlets, id, request, carrier);
    }

    /// Whether a running call other than `carrier` may be waiting for the answer. A question that names no call
    /// travels with the newest, so it may come from any older one.
    fn may_be_another_calls(&self, question: &ServerRequest, carrier: CallId) -> bool {
        match question.call() {
            Some(own) => own != carrier && self.calls.contains_key(&own),
            None => self.calls.keys().any(|id| *id < carrier),
        }
    }

    /// The calls that can carry a message, newest first.
    fn carriers(&self) -> impl Iterator<Item = (CallId, H)> {
        let carriers = self.calls.iter().rev().filter(|(_, call)| call.is_carrier);
        carriers.map(|(&id, call)| (id, call.caller.handle.clone()))
    }

    fn pass_on(&mut self, outlets: &mut Outlets<H, impl Upstream>, notification: &Notification) {
        let method = notification.method();
        let own = notification.call().and_then(|id| self.calls.get(&id));
        let route = match own {
            Some(call) => call.caller.route(),
            // A log that comes during a call is most likely about it, and must not arrive after its result.
            None if outlets.is_one_stream() && !outlets::is_change(method) => self
                .carriers()
                .next()
                .map_or(Route::Session, |(_, handle)| Route::Call(handle)),
            None => Route::Session,
        };
        let params = match self.stand_in {
            Some(_) => rewrite::edit_meta(notification.params(), meta::SUBSCRIPTION_ID, None),
            None => notification.params().into(),
        };
        outlets.notify(route, method.to_owned(), params);
    }

    fn report_gap(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        call: Option<CallId>,
        count: Option<u64>,
    ) {
        if call.is_none() {
            announce_every_list(outlets);
        }
        // Without a count, it is only possible that something was lost.
        let Some(count) = count else {
            return;
        };
        let own = call.and_then(|id| self.calls.get(&id));
        let route = own.map_or(Route::Session, |call| call.caller.route());
        let data = format!("{count} messages from the server were lost on the way");
        let log = json!({ "level": LogLevel::Warning, "logger": "mcp-session", "data": data });
        outlets.notify(route, outlets::LOG, JsonText::of(&log));
    }
}

impl<H: Clone> StandIn<H> {
    fn set_log_level(
        &mut self,
        outlets: &mut Outlets<H, impl Upstream>,
        handle: H,
        request: &ClientRequest<'_>,
    ) {
        if !outlets.server_logs() {
            return outlets.fail(handle, &RpcError::method_not_found(request.method));
        }
        let Some(level) = request
            .params
            .get("level")
            .and_then(|level| level.parse().ok())
        else {
            return outlets.fail(
                handle,
                &RpcError::invalid_params("`level` must be a log level, from debug to emergency"),
            );
        };
        self.log_level = level;
        outlets.respond_empty(handle);
    }
}

/// Tells the client that every list may have changed. Call it when the relay may have missed some of the
/// server's notifications.
fn announce_every_list<H: Clone>(outlets: &mut Outlets<H, impl Upstream>) {
    for method in outlets::list_notifications(&outlets.list_changes()) {
        outlets.notify(Route::Session, method, Json::EMPTY_OBJECT.into());
    }
}
