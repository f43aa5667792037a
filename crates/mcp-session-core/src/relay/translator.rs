//! The state of one back end, for either kind of client.

use std::time::Duration;

use super::independent::IndependentRequests;
use super::outlets::Outlets;
use super::session::Session;
use super::{Action, Answer, ClientRequest, Scope, Upstream, error_for_client};
use crate::client::{Error, Output, Request, RequestId, ServerInfo};
use crate::id_key::IdKey;
use crate::mirror::ParamHeaders;
use crate::{Json, RpcError, Seed, Time};

/// Passes messages between one back end and the clients that use it.
///
/// `H` is the host's handle on a client's request, and `U` is its client of the back end.
#[derive(Debug)]
pub struct Translator<H, U> {
    outlets: Outlets<H, U>,
    clients: Clients<H>,
    input_time: Duration,
    /// Set once the back end has ended. Later requests fail with it.
    failure: Option<RpcError>,
}

#[derive(Debug)]
enum Clients<H> {
    Session(Session<H>),
    Independent(Box<IndependentRequests<H>>),
}

/// How much would be lost with a back end, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// It takes no more requests, and has none.
    Spent,
    Idle,
    /// A call waits for its client to come back with input.
    Parked,
    /// The server has a task whose end its client has not seen.
    HasTask,
    /// Both of the above, so it is kept wherever either would be.
    HasTaskAndParked,
    /// A client has a stream open to hear from it.
    Listening,
    Running,
}

impl<H: Clone + PartialEq, U: Upstream> Translator<H, U> {
    /// For a back end that has shaken hands with `server`. A client that is sent an input round has `input_time`
    /// to come back.
    pub fn new(
        upstream: U,
        server: ServerInfo,
        scope: &Scope,
        input_time: Duration,
        seed: Seed,
    ) -> Self {
        let mut outlets = Outlets::new(upstream, server);
        let clients = match scope {
            Scope::Session(_) => Clients::Session(Session::new(&mut outlets)),
            Scope::Pipe(_) => Clients::Independent(Box::new(IndependentRequests::new(true, seed))),
            Scope::Shared { .. } => {
                Clients::Independent(Box::new(IndependentRequests::new(false, seed)))
            }
        };
        Self {
            outlets,
            clients,
            input_time,
            failure: None,
        }
    }

    /// The client of the back end.
    pub fn upstream(&mut self) -> &mut U {
        self.outlets.upstream()
    }

    /// Says whether the session's client has a listen stream open. Keep it fresh ahead of each request from
    /// either side.
    pub fn set_listener(&mut self, has_listener: bool) {
        if let Clients::Session(session) = &mut self.clients {
            session.set_listener(has_listener);
        }
    }

    /// Takes a client's request. It gets exactly one [`Action::Respond`] or [`Action::Move`].
    pub fn handle_request(&mut self, now: Time, handle: H, request: &ClientRequest<'_>) {
        if let Some(failure) = &self.failure {
            return self.outlets.fail(handle, failure);
        }
        match &mut self.clients {
            Clients::Session(session) => session.handle_request(&mut self.outlets, handle, request),
            Clients::Independent(requests) => {
                requests.handle_request(&mut self.outlets, now, handle, request)
            }
        }
    }

    /// Takes a client's notification. For a cancellation, use [`Self::find`] and [`Self::cancel`].
    pub fn handle_notification(&mut self, method: &str, params: Json<'_>) {
        let is_redundant = match method {
            // The back end's own handshake has sent it.
            "notifications/initialized" => true,
            // Such a server asks for the roots whenever it needs them.
            "notifications/roots/list_changed" => self.outlets.server_is_stateless(),
            _ => false,
        };
        if !is_redundant {
            self.outlets
                .upstream()
                .send(Request::relayed(method, params).into_notification());
        }
    }

    /// The waiting requests that have this ID. A client may use one ID twice.
    pub fn find(&self, request_id: Json<'_>) -> Vec<H> {
        let callers: Vec<_> = match &self.clients {
            Clients::Session(session) => session.callers().collect(),
            Clients::Independent(requests) => requests.callers().collect(),
        };
        let wanted = IdKey::of(request_id);
        let matching = callers
            .into_iter()
            .filter(|caller| IdKey::of(caller.id.json()) == wanted);
        matching.map(|caller| caller.handle.clone()).collect()
    }

    /// Stops a request that still waits, and tells the server why.
    pub fn cancel(&mut self, handle: &H, reason: Option<&str>) {
        match &mut self.clients {
            Clients::Session(session) => session.cancel(&mut self.outlets, handle, reason),
            Clients::Independent(requests) => requests.cancel(&mut self.outlets, handle, reason),
        }
    }

    /// Takes the outcome of an [`Action::Ask`].
    pub fn handle_answer(&mut self, question: RequestId, answer: Answer<'_>) {
        if let Clients::Session(session) = &mut self.clients {
            session.handle_answer(&mut self.outlets, question, answer);
        }
    }

    /// Takes the next output of the back end's client.
    pub fn handle_output(&mut self, now: Time, output: Output) {
        match (output, &mut self.clients) {
            (Output::Closed(cause), _) => {
                self.fail(error_for_client(&cause.unwrap_or(Error::Closed)))
            }
            (output, Clients::Session(session)) => session.handle_output(&mut self.outlets, output),
            (output, Clients::Independent(requests)) => {
                requests.handle_output(&mut self.outlets, now, output)
            }
        }
    }

    /// Ends every request with `error`, now and from now on.
    pub fn fail(&mut self, error: RpcError) {
        let error = self.failure.get_or_insert(error);
        match &mut self.clients {
            Clients::Session(session) => session.fail_all(&mut self.outlets, error),
            Clients::Independent(requests) => requests.fail_all(&mut self.outlets, error),
        }
    }

    /// Why the back end serves no more requests, once that is so.
    pub fn failure(&self) -> Option<&RpcError> {
        self.failure.as_ref()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn deadline(&self) -> Time {
        match &self.clients {
            Clients::Session(_) => Time::NEVER,
            Clients::Independent(requests) => requests.deadline(self.input_time),
        }
    }

    /// Acts on whatever is due.
    pub fn handle_timeout(&mut self, now: Time) {
        if let Clients::Independent(requests) = &mut self.clients {
            requests.handle_timeout(&mut self.outlets, now, self.input_time);
        }
    }

    /// Whether [`Self::poll_action`] has something.
    pub fn has_actions(&self) -> bool {
        self.outlets.has_actions()
    }

    /// The next thing to send to a client.
    pub fn poll_action(&mut self) -> Option<Action<H>> {
        self.outlets.poll_action()
    }

    /// For a request whose client has stopped reading: cancels it if that holds up other clients' requests, and
    /// returns whether it did.
    pub fn cancel_if_in_the_way(&mut self, handle: &H) -> bool {
        let is_in_the_way = match &self.clients {
            Clients::Session(_) => false,
            Clients::Independent(requests) => requests.has_other_client_than(handle),
        };
        if is_in_the_way {
            self.cancel(
                handle,
                Some("the client stopped reading the call's messages"),
            );
        }
        is_in_the_way
    }

    pub(super) fn server(&self) -> &ServerInfo {
        self.outlets.server()
    }

    pub(super) fn server_is_stateless(&self) -> bool {
        self.outlets.server_is_stateless()
    }

    pub(super) fn accepts(&self, request: &ClientRequest<'_>) -> bool {
        match &self.clients {
            Clients::Session(_) => true,
            Clients::Independent(requests) => {
                self.failure.is_none() && requests.accepts(&self.outlets, request)
            }
        }
    }

    pub(super) fn param_headers(&self, tool: &str) -> Option<&ParamHeaders> {
        match &self.clients {
            Clients::Session(_) => None,
            Clients::Independent(requests) => requests.param_headers(tool),
        }
    }

    pub(super) fn issued(&self, request_state: Json<'_>) -> bool {
        match &self.clients {
            Clients::Session(_) => false,
            Clients::Independent(requests) => requests.issued(request_state),
        }
    }

    pub(super) fn activity(&self) -> Activity {
        match &self.clients {
            _ if self.failure.is_some() => Activity::Spent,
            Clients::Session(session) if session.callers().next().is_some() => Activity::Running,
            Clients::Session(session) if session.has_listener() => Activity::Listening,
            Clients::Independent(requests) if requests.has_running_call() => Activity::Running,
            Clients::Independent(requests) if requests.is_retired() => Activity::Spent,
            Clients::Independent(requests) if requests.has_listener() => Activity::Listening,
            Clients::Independent(requests) => {
                match (requests.has_open_task(), requests.has_parked_call()) {
                    (true, true) => Activity::HasTaskAndParked,
                    (true, false) => Activity::HasTask,
                    (false, true) => Activity::Parked,
                    (false, false) => Activity::Idle,
                }
            }
            Clients::Session(_) => Activity::Idle,
        }
    }
}
