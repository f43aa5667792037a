//! The part of the client that is the same on every transport: the handshake, calls, input rounds and
//! subscriptions. It takes whole messages, and gives [`Directive`]s to its transport.

mod calls;
mod handshake;
mod input;
mod opening;
mod saved;
mod subscription;
mod tools;

use std::collections::{BTreeMap, VecDeque};

use self::calls::{Call, Role};
use self::input::Open;
use self::opening::Phase;
pub(super) use self::saved::Saved;
pub use self::saved::Unread;
use super::message::{self, Message, number};
use super::timing::{Alarm, Backoff};
use super::{
    CallId, Config, Error, Event, Notification, Output, Progress, Reply, RequestId, ServerInfo,
};
use crate::entropy::Entropy;
use crate::json::JsonWriter;
use crate::jsonrpc::{Kind, meta};
use crate::{Dialect, Seed, Time, Version};

/// Numbers each message that goes out. A request's number is its JSON-RPC ID.
pub(super) type Serial = u64;

/// What the transport is to do.
#[derive(Debug)]
pub(super) enum Directive {
    /// Forget the session: what follows opens a new one, in this dialect.
    Begin(Dialect),
    /// The revision is settled.
    Agree(Dialect, Version),
    /// Open the session's stream for messages that belong to no call.
    Listen,
    Send(Serial, Outgoing),
    /// The request has its outcome.
    Forget(Serial),
    /// The same, but the server may still be working: close the response, or [`Protocol::send_cancellation`].
    Cancel(Serial),
    /// Not even a `ping` is answered on the shared stream.
    Dead,
    /// End the session.
    Close,
}

#[derive(Debug)]
pub(super) struct Outgoing {
    pub(super) body: Vec<u8>,
    pub(super) class: Class,
    /// What 2026-07-28 repeats outside the body.
    pub(super) mirrored: Vec<(std::borrow::Cow<'static, str>, String)>,
}

/// What a transport must know of a message to handle its loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// It has a response, and must not be repeated.
    Call,
    /// It has a response, and is harmless to repeat.
    Handshake,
    /// It has a response only in the end, and is renewed if its stream breaks.
    Subscription,
    /// It has no response, and must not be repeated.
    Notification,
    /// It has no response, and is harmless to repeat: `initialized`, a cancellation, or an answer.
    Control,
}

#[derive(Debug)]
pub(super) struct Protocol {
    pub(super) config: Config,
    pub(super) entropy: Entropy,
    pub(super) alarm: Alarm,
    pub(super) now: Time,
    pub(super) outputs: VecDeque<Output>,
    pub(super) directives: VecDeque<Directive>,
    /// Present from the first handshake on.
    pub(super) server: Option<ServerInfo>,
    /// Control messages that the transport has yet to deliver.
    pub(super) undelivered_controls: usize,
    /// Why the first handshake failed.
    pub(super) failure: Option<Error>,
    /// Whether the transport is a pipe, which is then the dialect whatever the handshake finds.
    pub(super) is_on_pipe: bool,
    phase: Phase,
    renewals: Backoff,
    last_serial: Serial,
    /// Boxed, because the map shifts its values at every removal.
    calls: BTreeMap<CallId, Box<Call>>,
    in_flight: BTreeMap<Serial, CallId>,
    waiting: VecDeque<CallId>,
    open: BTreeMap<RequestId, Open>,
    subscriber: subscription::Subscriber,
    tools: tools::Tools,
    /// The members of `_meta` that describe the client in 2026-07-28, and the one for the log level.
    identity: [Vec<u8>; 2],
}

impl Protocol {
    /// Follow with [`Self::open`] or [`Self::restore`].
    pub(super) fn new(config: Config, seed: Seed, now: Time) -> Self {
        let mut identity = [Vec::new(), Vec::new()];
        let mut describe = |part: usize, key, value: serde_json::Value| {
            identity[part]
                .string(key)
                .text(":")
                .text(&crate::json::one_line(&value))
                .text(",");
        };
        describe(
            0,
            meta::PROTOCOL_VERSION,
            handshake::STATELESS.as_str().into(),
        );
        describe(0, meta::CLIENT_INFO, config.client_info.clone());
        describe(0, meta::CLIENT_CAPABILITIES, config.capabilities.clone());
        if let Some(level) = config.log_level {
            describe(1, meta::LOG_LEVEL, serde_json::json!(level));
        }
        Self {
            config,
            entropy: Entropy::new(seed),
            alarm: Alarm(Time::NEVER),
            now,
            outputs: VecDeque::new(),
            directives: VecDeque::new(),
            server: None,
            undelivered_controls: 0,
            failure: None,
            is_on_pipe: false,
            phase: Phase::Closed,
            renewals: Backoff::default(),
            last_serial: 0,
            calls: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            waiting: VecDeque::new(),
            open: BTreeMap::new(),
            subscriber: Default::default(),
            tools: Default::default(),
            identity,
        }
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        self.last_serial
    }

    /// Whether the session has a stream of its own for messages that belong to no call.
    pub(super) fn listens(&self) -> bool {
        self.config.listen
            && self
                .server
                .as_ref()
                .is_some_and(|server| server.dialect == Dialect::Streamable)
    }

    pub(super) fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    /// The application's call that the request `serial` is for.
    pub(super) fn call_of(&self, serial: Serial) -> Option<CallId> {
        let id = self.in_flight.get(&serial)?;
        (self.calls.get(id)?.role == Role::Application).then_some(*id)
    }

    /// Takes a message from the server. `origin` is the request on whose response it came.
    pub(super) fn receive(&mut self, message: &Message, origin: Option<Serial>) {
        match message.kind() {
            Kind::Response => {
                let named = message
                    .id()
                    .and_then(number)
                    .filter(|serial| self.awaits(*serial));
                // An error on a request's own response is about that request, whatever ID it has.
                if let Some(serial) = named.or(origin.filter(|_| message.error().is_some())) {
                    self.settle(serial, message::outcome(message));
                }
            }
            _ if matches!(self.phase, Phase::Closed) => {}
            // An answer would go out under the probe's revision, in which clients send none.
            Kind::Request if origin.is_some() && self.phase.is_probing() => {}
            Kind::Request => {
                self.receive_request(message, origin.and_then(|serial| self.call_of(serial)))
            }
            Kind::Notification => self.receive_notification(message, origin),
        }
    }

    fn receive_notification(&mut self, message: &Message, origin: Option<Serial>) {
        let param = |key| message.params()?.get(key);
        match message.method() {
            "notifications/progress" => {
                let progress = Progress::new(message.shared_params());
                if let Some(id) = progress.call.filter(|id| self.note_progress(*id)) {
                    self.outputs.push_back(Output::Progress(id, progress));
                }
            }
            "notifications/cancelled" => param("requestId")
                .into_iter()
                .for_each(|id| self.withdraw(id)),
            "notifications/subscriptions/acknowledged" if self.acknowledge(message, origin) => {}
            method => {
                let call = origin.and_then(|serial| self.call_of(serial));
                let params = message.shared_params();
                self.emit(Event::Notification(Notification {
                    call,
                    method: method.into(),
                    params,
                }));
            }
        }
    }

    /// Whether the message `serial` still lacks its outcome.
    pub(super) fn awaits(&self, serial: Serial) -> bool {
        self.in_flight.contains_key(&serial) || self.phase.awaits(serial)
    }

    /// Ends the message `serial`, unless it has ended already.
    pub(super) fn settle(&mut self, serial: Serial, outcome: Result<Reply, Error>) {
        if self.phase.awaits(serial) {
            self.directives.push_back(Directive::Forget(serial));
            self.advance_handshake(outcome);
        } else if let Some(id) = self.in_flight.remove(&serial) {
            self.directives.push_back(Directive::Forget(serial));
            self.conclude(id, outcome);
            self.send_waiting();
        }
    }

    pub(super) fn send_cancellation(&mut self, serial: Serial) {
        let mut body = Vec::new();
        crate::jsonrpc::write::open_notification(&mut body, "notifications/cancelled");
        body.text(r#"{"requestId":"#).integer(serial).text("}}");
        self.send_control(body);
    }

    fn send_control(&mut self, body: Vec<u8>) {
        let serial = self.next_serial();
        self.undelivered_controls += 1;
        let outgoing = Outgoing {
            body,
            class: Class::Control,
            mirrored: Vec::new(),
        };
        self.directives.push_back(Directive::Send(serial, outgoing));
    }

    /// Acts on what is due, and sets the alarm for the rest.
    pub(super) fn handle_timeout(&mut self) {
        self.time_handshake();
        self.time_calls();
        self.time_subscription();
    }

    /// Ends every call, and then the session.
    pub(super) fn close(&mut self, error: &Error) {
        if matches!(
            std::mem::replace(&mut self.phase, Phase::Closed),
            Phase::Closed
        ) {
            return;
        }
        self.answer_subscribers(&Err(error.clone()));
        for id in self.calls.keys().copied().collect::<Vec<_>>() {
            self.abort(id, error.clone());
        }
        self.withdraw_where(|_| true);
        self.directives.push_back(Directive::Close);
    }
}
