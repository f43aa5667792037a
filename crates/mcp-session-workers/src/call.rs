//! Calls and sessions, with what only Workers gives them.

use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use mcp_session_core::server::{self as core, Change, Endpoint};
use mcp_session_core::{RpcError, Time};
use mcp_session_handler::{self as handler, Waiters};
use serde_json::Value;
use worker::{Delay, Env};

use crate::host::Host;
use crate::identity::Claims;
use crate::platform;

/// JavaScript treats a longer delay as none.
const LONGEST_DELAY: Duration = Duration::from_millis(i32::MAX as u64);

/// One request from a client, and the way back to that client. Cloning it is cheap.
///
/// It dereferences to [`handler::Call`], which sends and waits, and on to [`core::Call`] and
/// [`core::Message`], which say what was asked and by whom.
#[derive(Clone, Debug)]
pub struct Call(handler::Call<HostHandle>);

/// One client's session, for messages that belong to no call.
///
/// Use it from its call, or from a task of [`Call::spawn`]: no other request may do its object's I/O.
pub type Session = handler::Session<HostHandle>;

impl Call {
    pub(crate) fn new(host: Rc<Host>, request: core::Call) -> Self {
        Self(handler::Call::new(HostHandle(host), request))
    }

    /// The Worker's bindings.
    pub fn env(&self) -> &Env {
        &self.host().0.server.env
    }

    /// What authentication gave to [`Identity::with_claims`](crate::Identity::with_claims); else null.
    pub fn claims(&self) -> &Value {
        self.extension()
            .map_or(&Value::Null, |Claims(claims)| claims)
    }

    /// Runs `task` beyond the call, as the platform's `waitUntil` does.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.host().0.spawn(task);
    }

    /// Tells the sessions and subscriptions in this call's object of a change: its own, or with
    /// [`Server::by_principal`](crate::Server::by_principal) all of its principal's. No other client hears
    /// of it, since an object cannot find the others.
    ///
    /// # Errors
    ///
    /// If the call runs in the Worker, where it would reach nobody.
    pub fn announce_in_object(&self, change: &Change) -> Result<(), RpcError> {
        let HostHandle(host) = self.host();
        let Some(durable) = host.durable() else {
            return Err(RpcError::internal(
                "a call with no session has nobody to announce a change to",
            ));
        };
        host.with(|endpoint, now| endpoint.announce(now, change));
        let mut journal = durable.journal.borrow_mut();
        journal
            .note_announcement(&host.endpoint.borrow())
            .map_err(|error| {
                RpcError::internal(format!("the announcement was not stored: {error}"))
            })
    }
}

impl Deref for Call {
    type Target = handler::Call<HostHandle>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// The object or request that holds a call or session.
#[derive(Clone)]
pub struct HostHandle(Rc<Host>);

impl handler::Host for HostHandle {
    type Sleep = Delay;

    fn change<T>(&self, work: impl FnOnce(&mut Endpoint, &mut Waiters) -> T) -> T {
        let Self(host) = self;
        host.with(|endpoint, _| work(endpoint, &mut host.waiters.borrow_mut()))
    }

    fn inspect<T>(&self, work: impl FnOnce(&Endpoint, &mut Waiters) -> T) -> T {
        let Self(host) = self;
        work(&host.endpoint.borrow(), &mut host.waiters.borrow_mut())
    }

    fn now(&self) -> Time {
        platform::now()
    }

    fn sleep(&self, span: Duration) -> Delay {
        Delay::from(span.min(LONGEST_DELAY))
    }
}

impl std::fmt::Debug for HostHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostHandle").finish_non_exhaustive()
    }
}
