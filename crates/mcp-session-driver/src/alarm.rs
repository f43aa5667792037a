//! One task's timer.

use std::pin::Pin;
use std::task::Context;

use mcp_session_core::Time;

use crate::clock;
use crate::runtime::Runtime;

/// Set lazily: a timer that is due earlier than needed is left alone, and set again when it fires.
pub(crate) struct Alarm<R: Runtime> {
    pub(crate) runtime: R,
    timer: Option<(Time, Pin<Box<R::Sleep>>)>,
}

impl<R: Runtime> Alarm<R> {
    pub(crate) fn new(runtime: R) -> Self {
        Self {
            runtime,
            timer: None,
        }
    }

    /// Frees the timer, ahead of a long wait with no deadline.
    pub(crate) fn clear(&mut self) {
        self.timer = None;
    }

    /// If `deadline` has not passed, the task is woken by then.
    pub(crate) fn is_late(&mut self, cx: &mut Context<'_>, deadline: Time) -> bool {
        loop {
            self.timer.take_if(|(due, _)| *due > deadline);
            let (due, sleep) = self.timer.get_or_insert_with(|| {
                (
                    deadline,
                    Box::pin(self.runtime.sleep_until(clock::instant(deadline))),
                )
            });
            if sleep.as_mut().poll(cx).is_pending() {
                return false;
            }
            let late = *due == deadline;
            self.timer = None;
            if late {
                return true;
            }
        }
    }
}
