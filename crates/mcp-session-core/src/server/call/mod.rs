//! A call: a request that is owed exactly one outcome.
//!
//! [`OpenCall`] is one call's state. [`Calls`] runs them all: `running.rs` takes a call from its request to its
//! outcome, `builtin.rs` answers the methods of the session layer, `subscriptions.rs` keeps clients told of
//! changes, and `rounds.rs` puts the server's own requests to a client. `detached.rs` lets a call outlast its
//! response.

mod builtin;
mod detached;
mod filter;
mod rounds;
mod running;
mod server_requests;
mod subscriptions;

use std::collections::VecDeque;

use slotmap::SlotMap;

pub(crate) use running::NewCall;

use self::server_requests::ServerRequests;
use super::call_stats::{EndedCalls, MethodLabel};
use super::context::{Budget, Context};
use super::delivery::Delivery;
use super::event::{SessionKey, StreamKey};
use super::message::Round;
use super::notification::Topic;
use super::session::Sessions;
use super::watchers::Watchers;
use super::{AccountId, Call, CallId, CancelReason, Change, Charge, SendError, SharedLimit};
use crate::id_key::IdKey;
use crate::jsonrpc::SharedId;
use crate::{Json, LogLevel, Time};

/// Every open call, and what they wait for.
#[derive(Default)]
pub(crate) struct CallTable {
    calls: SlotMap<CallId, OpenCall>,
    server_requests: ServerRequests,
    watchers: Watchers<CallId>,
    ended: EndedCalls,
    /// Whether the host wants [`Event::Served`](super::Event::Served).
    reports_served: bool,
}

impl CallTable {
    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = CallId> {
        self.calls.keys()
    }

    pub(crate) fn get(&self, id: CallId) -> Option<&OpenCall> {
        self.calls.get(id)
    }

    /// A call that may still send: it is with the host, and has not been cancelled.
    #[inline]
    pub(crate) fn running(&self, id: CallId) -> Result<&OpenCall, SendError> {
        let call = self.calls.get(id).ok_or(SendError::Gone)?;
        match call.state {
            State::Running(_) | State::Detached => Ok(call),
            State::Cancelled(reason) => Err(SendError::Cancelled(reason)),
            State::Gathering(_) | State::Subscribed(_) => Err(SendError::Gone),
        }
    }

    pub(crate) fn ended(&self) -> &EndedCalls {
        &self.ended
    }

    pub(crate) fn report_served(&mut self) {
        self.reports_served = true;
    }

    pub(crate) fn awaits_answers(&self) -> bool {
        !self.server_requests.is_empty()
    }
}

/// The calls, with the parts of the endpoint that they act on.
pub(crate) struct Calls<'a> {
    table: &'a mut CallTable,
    sessions: &'a mut Sessions,
    delivery: &'a mut Delivery,
    cx: &'a mut Context,
}

impl<'a> Calls<'a> {
    #[inline]
    pub(crate) fn new(
        table: &'a mut CallTable,
        sessions: &'a mut Sessions,
        delivery: &'a mut Delivery,
        cx: &'a mut Context,
    ) -> Self {
        Self {
            table,
            sessions,
            delivery,
            cx,
        }
    }
}

/// What a call waits for.
enum State {
    /// The host owes it a response.
    Running(Purpose),
    /// Its handler has asked for input. Once the client has answered, the call goes to the host again.
    Gathering(Box<Gathering>),
    /// It is a `subscriptions/listen` that has been accepted, and it lasts until either side ends it.
    Subscribed(Box<Subscription>),
    /// Its client has had a response, and the host still runs it. It has no stream or session any more.
    Detached,
    /// Nobody waits for it. It keeps its place until the host responds, since its handler may still be running.
    Cancelled(CancelReason),
}

/// What the host's response to a call means to the session layer.
#[derive(Default)]
enum Purpose {
    /// Nothing: it goes to the client as it is.
    #[default]
    Plain,
    /// It settles the version, or refuses the session.
    Handshake,
    /// It allows or refuses a subscription to this resource.
    Subscribe(String),
    Unsubscribe(String),
    /// It allows or refuses a 2026-07-28 subscription to these changes.
    Listen(Vec<Change>),
    /// It ends a subscription that the host keeps going itself.
    HostSubscription,
}

/// The answers to an input round so far.
struct Gathering {
    call: Call,
    state: Option<String>,
    /// The members of the `inputResponses` object.
    responses: Vec<String>,
    expected: usize,
}

struct Subscription {
    changes: Vec<Change>,
    /// The position and length of each of its notifications that its client has yet to read.
    unread: VecDeque<(u64, usize)>,
    unread_bytes: usize,
}

/// Whose settings govern a call.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// Its session's, or the defaults if it has none.
    Session,
    /// Its own, as in 2026-07-28. On a pipe it is in a session all the same, so that it can be cancelled.
    Request { log_level: Option<LogLevel> },
}

pub(crate) struct OpenCall {
    state: State,
    request_id: SharedId,
    /// It is made when a cancellation first needs it.
    id_key: Option<IdKey>,
    method: MethodLabel,
    started: Time,
    scope: Scope,
    /// Where it is. Neither applies once it is cancelled or detached.
    session: Option<SessionKey>,
    stream: StreamKey,
    /// The progress that it last sent, and the same before its handler was last run again.
    progress: f64,
    progress_before_round: f64,
    /// Its latest progress notification, while it may yet be detached.
    latest_progress: Vec<u8>,
    /// Its one place among `limits.calls`.
    place: Charge,
    /// The request and the answers that it keeps alive.
    buffered: Charge,
    /// How much of that is a reply that waits for room.
    reply_bytes: usize,
}

/// What a call is.
impl OpenCall {
    fn new(
        budget: &mut Budget,
        account: AccountId,
        session: Option<SessionKey>,
        new: NewCall,
        now: Time,
    ) -> Self {
        let mut place = budget.charge(account, SharedLimit::Calls);
        budget.set(&mut place, 1);
        let mut buffered = budget.charge(account, SharedLimit::Buffered);
        budget.set(&mut buffered, new.request_bytes);
        Self {
            state: State::Running(Purpose::Plain),
            request_id: new.request_id,
            id_key: None,
            method: new.method,
            started: now,
            scope: new.scope,
            session,
            stream: new.stream,
            progress: f64::NEG_INFINITY,
            progress_before_round: f64::NEG_INFINITY,
            latest_progress: Vec::new(),
            place,
            buffered,
            reply_bytes: 0,
        }
    }

    pub(crate) fn request_id(&self) -> Json<'_> {
        self.request_id.json()
    }

    fn has_request_id(&mut self, wanted: &IdKey) -> bool {
        let id = self.request_id.json();
        self.id_key.get_or_insert_with(|| IdKey::of(id)) == wanted
    }

    /// Its stream, unless it has been cancelled or detached.
    pub(crate) fn stream(&self) -> Option<StreamKey> {
        match self.state {
            State::Cancelled(_) | State::Detached => None,
            _ => Some(self.stream),
        }
    }

    /// How much of `limits.buffered_bytes` it uses.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.buffered.amount()
    }

    /// The session whose log level and capabilities apply to it.
    fn governing_session(&self) -> Option<SessionKey> {
        match self.scope {
            Scope::Session => self.session,
            Scope::Request { .. } => None,
        }
    }

    fn is_subscription(&self) -> bool {
        matches!(
            self.state,
            State::Subscribed(_) | State::Running(Purpose::HostSubscription)
        )
    }

    /// The changes that it watches, if the endpoint keeps it going as a subscription.
    fn changes(&self) -> Option<&[Change]> {
        match &self.state {
            State::Subscribed(subscription) => Some(&subscription.changes),
            _ => None,
        }
    }

    /// Whether the specification lets a notification of this kind go out for it.
    #[inline]
    fn admits(&self, topic: Topic) -> bool {
        match (&self.state, topic) {
            // A subscription opens with its acknowledgement, and then has only what was asked for.
            (State::Running(Purpose::Listen(_)), _) => false,
            (State::Running(Purpose::HostSubscription), Topic::Progress(_) | Topic::Log(_)) => {
                false
            }
            (State::Running(_), Topic::Status) => false,
            // Progress must grow, and a handler that runs again starts it again.
            (_, Topic::Progress(done)) => done > self.progress_before_round,
            _ => true,
        }
    }
}

/// Its transitions.
impl OpenCall {
    fn set_purpose(&mut self, purpose: Purpose) {
        self.state = State::Running(purpose);
    }

    /// Takes the host's response, and says what that means.
    fn take_purpose(&mut self) -> Result<Purpose, SendError> {
        match &mut self.state {
            State::Running(purpose) => Ok(std::mem::take(purpose)),
            State::Cancelled(reason) => Err(SendError::Cancelled(*reason)),
            State::Gathering(_) | State::Subscribed(_) | State::Detached => Err(SendError::Gone),
        }
    }

    fn note_progress(&mut self, done: f64) {
        self.progress = done;
    }

    fn keep_alive(&mut self, budget: &mut Budget, bytes: usize) {
        let total = self.buffered.amount() + bytes;
        budget.set(&mut self.buffered, total);
    }

    fn hold_reply(&mut self, budget: &mut Budget, bytes: usize) {
        let total = self.buffered.amount() - self.reply_bytes + bytes;
        self.reply_bytes = bytes;
        budget.set(&mut self.buffered, total);
    }

    fn start_gathering(&mut self, call: Call, state: Option<String>, expected: usize) {
        self.progress_before_round = self.progress;
        self.state = State::Gathering(Box::new(Gathering {
            call,
            state,
            responses: Vec::new(),
            expected,
        }));
    }

    /// Keeps the client's answer to the question `key` of the present round.
    fn add_answer(&mut self, budget: &mut Budget, key: &str, answer: Json<'_>) {
        let member = format!("{}:{answer}", serde_json::Value::from(key));
        self.keep_alive(budget, member.len());
        if let State::Gathering(gathering) = &mut self.state {
            gathering.responses.push(member);
        }
    }

    /// If every question of the round has its answer, gives the call for the host to run again.
    fn finish_round(&mut self) -> Option<Call> {
        let State::Gathering(gathering) = &mut self.state else {
            return None;
        };
        if gathering.responses.len() < gathering.expected {
            return None;
        }
        let round = Round {
            responses: Some(format!("{{{}}}", gathering.responses.join(","))),
            state: gathering.state.take(),
        };
        let call = gathering.call.clone().in_round(round);
        self.state = State::Running(Purpose::Plain);
        Some(call)
    }

    fn subscribe(&mut self, changes: Vec<Change>) {
        self.state = State::Subscribed(Box::new(Subscription {
            changes,
            unread: VecDeque::new(),
            unread_bytes: 0,
        }));
    }

    /// How many bytes of this subscription's notifications lie beyond the position `written`.
    fn unread_bytes(&mut self, written: u64) -> usize {
        let State::Subscribed(subscription) = &mut self.state else {
            return 0;
        };
        while let Some(&(position, len)) = subscription.unread.front()
            && position <= written
        {
            subscription.unread.pop_front();
            subscription.unread_bytes -= len;
        }
        subscription.unread_bytes
    }

    fn note_notification(&mut self, position: u64, len: usize) {
        if let State::Subscribed(subscription) = &mut self.state {
            subscription.unread.push_back((position, len));
            subscription.unread_bytes += len;
        }
    }

    /// Returns whether the host still has the call, and so has yet to respond to it.
    fn cancel(&mut self, reason: CancelReason) -> bool {
        let is_with_host = matches!(self.state, State::Running(_) | State::Detached);
        self.state = State::Cancelled(reason);
        self.session = None;
        is_with_host
    }

    fn release(self, budget: &mut Budget) {
        budget.release(self.place);
        budget.release(self.buffered);
    }
}
