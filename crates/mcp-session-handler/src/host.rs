//! What calls and sessions need from the program that runs them.

use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::Endpoint;

use crate::Waiters;

/// A handle to one [`Endpoint`], with a clock and a timer.
pub trait Host: Clone {
    /// The future of [`Self::sleep`].
    type Sleep: Future<Output = ()>;

    /// Runs `work`, then passes each of the endpoint's events through [`Waiters::handle_event`] and acts on
    /// the rest.
    fn change<T>(&self, work: impl FnOnce(&mut Endpoint, &mut Waiters) -> T) -> T;

    /// Runs `work`, which causes no event.
    fn inspect<T>(&self, work: impl FnOnce(&Endpoint, &mut Waiters) -> T) -> T {
        self.change(|endpoint, waiters| work(endpoint, waiters))
    }

    /// The time.
    fn now(&self) -> Time;

    /// The time for a message that a handler sends. It may be a few milliseconds behind, if that is quicker.
    fn recent_time(&self) -> Time {
        self.now()
    }

    /// Waits for `span`.
    fn sleep(&self, span: Duration) -> Self::Sleep;

    /// Lends a buffer to encode a message into. A host may keep one, to save an allocation.
    fn with_buffer<T>(&self, encode: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        encode(&mut Vec::new())
    }

    /// Whether a task that has just sent a message should let other tasks run before it goes on.
    fn should_yield(&self, _now: Time) -> bool {
        false
    }
}
