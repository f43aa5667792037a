//! The tasks that wait on an endpoint, and the events that wake them.

use std::collections::HashMap;
use std::task::{Poll, Waker};

use mcp_session_core::server::{AskError, AskId, CallId, Event, Sender, SessionId};
use serde_json::value::RawValue;
use slotmap::SecondaryMap;

/// The client's result for a request from the server, or why there is none.
pub(crate) type Answer = Result<Box<RawValue>, AskError>;

/// The tasks that wait on one endpoint: for room to send, for the end of a call, or for a client's answer.
///
/// It hands wakers out and wakes none itself, so that a host can release its lock first.
#[derive(Default)]
pub struct Waiters {
    calls: SecondaryMap<CallId, Vec<Waker>>,
    sessions: HashMap<SessionId, Vec<Waker>>,
    requests: HashMap<AskId, Request>,
}

/// A request from the server whose sender still wants the answer.
enum Request {
    Waiting(Waker),
    Answered(Answer),
}

impl Waiters {
    /// Adds the tasks that `event` concerns to `wakers`. Returns the event if it concerns the host too.
    #[inline]
    pub fn handle_event(&mut self, event: Event, wakers: &mut impl Extend<Waker>) -> Option<Event> {
        match event {
            Event::Writable(sender) => {
                wakers.extend(self.take(sender));
                None
            }
            Event::Cancelled(call, _) => {
                wakers.extend(self.take(Sender::Call(call)));
                Some(event)
            }
            Event::SessionEnded(ref session, _) => {
                wakers.extend(self.take(Sender::Session(session.id())));
                Some(event)
            }
            Event::Answered(id, answer) => {
                let request = self.requests.get_mut(&id)?;
                if let Request::Waiting(waker) =
                    std::mem::replace(request, Request::Answered(answer))
                {
                    wakers.extend([waker]);
                }
                None
            }
            _ => Some(event),
        }
    }

    /// Takes the tasks that wait on `sender`. A host wakes those of a call once it has responded to it.
    #[inline]
    pub fn take(&mut self, sender: Sender) -> Vec<Waker> {
        let wakers = match sender {
            Sender::Call(call) => self.calls.remove(call),
            Sender::Session(session) => self.sessions.remove(&session),
        };
        wakers.unwrap_or_default()
    }

    /// Has `waker` woken when `sender` has room to send, or ends.
    pub(crate) fn wait_for(&mut self, sender: Sender, waker: &Waker) {
        let wakers = match sender {
            Sender::Call(call) => match self.calls.entry(call) {
                Some(entry) => entry.or_default(),
                None => return,
            },
            Sender::Session(session) => self.sessions.entry(session).or_default(),
        };
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// Keeps the answer to `id` when it comes, until [`Self::forget_answer`].
    pub(crate) fn expect_answer(&mut self, id: AskId) {
        self.requests
            .insert(id, Request::Waiting(Waker::noop().clone()));
    }

    pub(crate) fn poll_answer(&mut self, id: AskId, waker: &Waker) -> Poll<Answer> {
        match self.requests.insert(id, Request::Waiting(waker.clone())) {
            Some(Request::Answered(answer)) => Poll::Ready(answer),
            _ => Poll::Pending,
        }
    }

    pub(crate) fn forget_answer(&mut self, id: AskId) {
        self.requests.remove(&id);
    }
}

impl std::fmt::Debug for Waiters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Waiters").finish_non_exhaustive()
    }
}
