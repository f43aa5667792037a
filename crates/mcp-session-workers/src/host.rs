//! An endpoint with the tasks that wait on it. There is one for each object, and one for each request
//! that needs none, since the runtime lets no request do another's I/O.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use mcp_session_core::Time;
use mcp_session_core::server::{self as core, Endpoint, Event, ExchangeId, Gap, Gate, Sender};
use mcp_session_handler::Waiters;
use worker::{Context, console_warn};

use crate::object::Durable;
use crate::platform::{now, random};
use crate::upkeep::Upkeep;
use crate::{Call, Server};

pub(crate) enum Place {
    Worker(Context),
    Object(Durable),
}

pub(crate) struct Host {
    pub(crate) server: Server,
    pub(crate) gate: Arc<Gate>,
    place: Place,
    /// Anything that changes it goes through [`Self::with`].
    pub(crate) endpoint: RefCell<Endpoint>,
    pub(crate) waiters: RefCell<Waiters>,
    pub(crate) upkeep: Upkeep,
    /// How many handlers, and tasks that they spawned, are running.
    pub(crate) tasks: Cell<usize>,
    /// The task that reads each response.
    readers: RefCell<BTreeMap<ExchangeId, Waker>>,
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
            waiters: RefCell::default(),
            upkeep: Upkeep::default(),
            tasks: Cell::default(),
            readers: RefCell::default(),
        })
    }

    pub(crate) fn durable(&self) -> Option<&Durable> {
        match &self.place {
            Place::Worker(_) => None,
            Place::Object(durable) => Some(durable),
        }
    }

    /// Runs `work` on the endpoint, acts on the events that it causes, and schedules the upkeep.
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
        while let Some(event) = self.next_event() {
            self.act_on(event);
        }
        result
    }

    /// Wakes the handlers that the endpoint's events concern, up to the next event for the host.
    fn next_event(&self) -> Option<Event> {
        loop {
            let event = self.endpoint.borrow_mut().poll_event()?;
            let mut wakers = Vec::new();
            let event = self.waiters.borrow_mut().handle_event(event, &mut wakers);
            wakers.into_iter().for_each(Waker::wake);
            if event.is_some() {
                return event;
            }
        }
    }

    fn act_on(self: &Rc<Self>, event: Event) {
        match event {
            Event::Call(call) => self.start_call(call),
            Event::Notification(message) => self.server.handler.notified(&self.server.env, message),
            Event::Output(exchange) => self.wake_reader(exchange),
            Event::Gap(Gap {
                session, missed, ..
            }) => match missed {
                Some(missed) => console_warn!("session {session:?} missed {missed} messages"),
                None => console_warn!(
                    "session {session:?} came back without a cursor, and may have missed messages"
                ),
            },
            _ => {}
        }
    }

    /// Has `waker` woken when `exchange` has output.
    pub(crate) fn wait_for_output(&self, exchange: ExchangeId, waker: &Waker) {
        self.readers.borrow_mut().insert(exchange, waker.clone());
    }

    pub(crate) fn wake_reader(&self, exchange: ExchangeId) {
        let reader = self.readers.borrow_mut().remove(&exchange);
        if let Some(reader) = reader {
            reader.wake();
        }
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
            let handle = Call::new(host.clone(), call.clone());
            let mut returned = host.server.handler.clone().call(handle.clone()).await;
            if let Ok(reply) = &returned
                && reply.size_hint() > host.gate.config().limits.stream_window
                && let Err(error) = poll_fn(|cx| handle.poll_room_for(reply, cx.waker())).await
            {
                returned = Err(error);
            }
            let mut buffer = Vec::new();
            let outcome = host.gate.encode(now(), &call, returned, &mut buffer);
            // An error means that the call was cancelled, and that has been dealt with.
            let _ = host.with(|endpoint, now| endpoint.respond(now, call.id(), outcome));
            let wakers = host.waiters.borrow_mut().take(Sender::Call(call.id()));
            wakers.into_iter().for_each(Waker::wake);
        });
    }
}
