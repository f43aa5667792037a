//! An endpoint with the tasks that wait on it. There is one for each object, and one for each request
//! that needs none, since the runtime lets no request do another's I/O.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use mcp_session_core::Time;
use mcp_session_core::server::{
    self as core, AskError, AskId, Endpoint, Event, ExchangeId, Gate, Sender,
};
use serde_json::value::RawValue;
use worker::{Context, console_warn};

use crate::object::Durable;
use crate::platform::{now, random};
use crate::upkeep::Upkeep;
use crate::{Call, Server};

pub(crate) enum Place {
    Worker(Context),
    Object(Durable),
}

/// What a task waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    Output(ExchangeId),
    /// Room to send, or the end of the call or session.
    Sender(Sender),
    Answer(AskId),
}

pub(crate) type Answer = Result<Box<RawValue>, AskError>;

pub(crate) struct Host {
    pub(crate) server: Server,
    pub(crate) gate: Arc<Gate>,
    place: Place,
    /// Anything that changes it goes through [`Self::with`].
    pub(crate) endpoint: RefCell<Endpoint>,
    pub(crate) answers: RefCell<BTreeMap<AskId, Answer>>,
    pub(crate) upkeep: Upkeep,
    /// Handlers, and what they have spawned.
    pub(crate) tasks: Cell<usize>,
    waiting: RefCell<BTreeMap<Wait, Vec<Waker>>>,
}

impl Host {
    pub(crate) fn new(server: Server, gate: Arc<Gate>, place: Place) -> Rc<Self> {
        let mut endpoint = Endpoint::new(gate.clone(), random());
        if let Place::Object(_) = place {
            endpoint.keep_journal();
        }
        Rc::new(Self {
            server,
            gate,
            place,
            endpoint: RefCell::new(endpoint),
            answers: RefCell::default(),
            upkeep: Upkeep::default(),
            tasks: Cell::default(),
            waiting: RefCell::default(),
        })
    }

    pub(crate) fn durable(&self) -> Option<&Durable> {
        match &self.place {
            Place::Worker(_) => None,
            Place::Object(durable) => Some(durable),
        }
    }

    /// Works on the endpoint, and sees to all that follows from it.
    pub(crate) fn with<T>(self: &Rc<Self>, work: impl FnOnce(&mut Endpoint, Time) -> T) -> T {
        let result = self.without_upkeep(work);
        self.request_upkeep();
        result
    }

    pub(crate) fn without_upkeep<T>(
        self: &Rc<Self>,
        work: impl FnOnce(&mut Endpoint, Time) -> T,
    ) -> T {
        let result = work(&mut self.endpoint.borrow_mut(), now());
        let next = || self.endpoint.borrow_mut().poll_event();
        std::iter::from_fn(next).for_each(|event| self.act_on(event));
        result
    }

    fn act_on(self: &Rc<Self>, event: Event) {
        match event {
            Event::Call(call) => self.start_call(call),
            Event::Notification(message) => self.server.handler.notified(&self.server.env, message),
            Event::Output(exchange) => self.wake(Wait::Output(exchange)),
            Event::Writable(sender) => self.wake(Wait::Sender(sender)),
            Event::Cancelled(call, _) => self.wake(Wait::Sender(Sender::Call(call))),
            Event::SessionEnded(session, _) => self.wake(Wait::Sender(session.id().into())),
            Event::Answered(ask, answer) => {
                self.answers.borrow_mut().insert(ask, answer);
                self.wake(Wait::Answer(ask));
            }
            Event::Gap(core::Gap {
                session,
                missed: Some(missed),
                ..
            }) => {
                console_warn!("session {session:?} missed {missed} messages");
            }
            Event::Gap(core::Gap {
                session,
                missed: None,
                ..
            }) => {
                console_warn!(
                    "session {session:?} came back without a cursor, and may have missed messages"
                );
            }
            _ => {}
        }
    }

    pub(crate) fn wait(&self, wait: Wait, waker: &Waker) {
        let mut waiting = self.waiting.borrow_mut();
        let wakers = waiting.entry(wait).or_default();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    pub(crate) fn wake(&self, wait: Wait) {
        let wakers = self.waiting.borrow_mut().remove(&wait);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    /// Runs `task` on, whether or not a client is connected.
    pub(crate) fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        self.tasks.update(|tasks| tasks + 1);
        let host = self.clone();
        let task = async move {
            task.await;
            host.tasks.update(|tasks| tasks - 1);
            host.request_upkeep();
        };
        match &self.place {
            Place::Worker(context) => context.wait_until(task),
            Place::Object(durable) => durable.state.wait_until(task),
        }
    }

    fn start_call(self: &Rc<Self>, call: core::Call) {
        let host = self.clone();
        self.spawn(async move {
            let returned = host
                .server
                .handler
                .clone()
                .call(Call::new(host.clone(), call.clone()))
                .await;
            let mut buffer = Vec::new();
            let outcome = host.gate.encode(now(), &call, returned, &mut buffer);
            // An error means that the call was cancelled, and that has been dealt with.
            let _ = host.with(|endpoint, now| endpoint.respond(now, call.id(), outcome));
            host.wake(Wait::Sender(Sender::Call(call.id())));
        });
    }
}
