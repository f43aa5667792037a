//! When a task lets the others on its thread go first.

use std::cell::Cell;
use std::task::Waker;
use std::time::Duration;

use mcp_session_core::Time;

use super::Server;

/// Requests from different tasks that are closer than this have most likely queued for the thread.
const BUSY_GAP: Duration = Duration::from_micros(100);

/// A message that is larger than this keeps a thread busy for milliseconds.
const HUGE_BYTES: usize = 2 << 20;

/// Whether a task that holds so much input should yield before it looks at it. That wakes an idle
/// worker, which then watches the sockets while this one is busy. tokio would leave them unwatched.
pub(super) fn should_yield_after_reading(buffered: usize) -> bool {
    buffered > HUGE_BYTES
}

/// Whether the task should let the other requests that are ready be handled before it writes its
/// response. On a busy thread the writes then come in a run, so the kernel wakes a local reader once
/// for many, and each kind of work finds its code in the cache. That saves a tenth to a third of a
/// small call's cost.
///
/// On a quiet thread a yield would only wake another worker. Where handlers block, the task waits
/// for its call's own task, and the others get their turn meanwhile.
pub(super) fn should_yield_before_writing(server: &Server, task: &Waker, now: Time) -> bool {
    // Under a host such as hyper, only the waker tells one connection from another. If it does not,
    // the cost is one yield too many or too few.
    !server.executor().handlers_block() && is_busy(task.data().addr(), now)
}

fn is_busy(task: usize, now: Time) -> bool {
    thread_local!(static LAST: Cell<(usize, Time)> = const { Cell::new((0, Time::EPOCH)) });
    let (other, then) = LAST.replace((task, now));
    other != task && now - then < BUSY_GAP
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_busy_only_while_different_tasks_follow_closely() {
        let requests = [
            (1, 1000),
            (1, 1020),
            (2, 1040),
            (3, 1060),
            (1, 2000),
            (2, 2099),
            (2, 2100),
        ];
        let busy = requests
            .map(|(task, micros)| is_busy(task, Time::EPOCH + Duration::from_micros(micros)));
        assert_eq!(busy, [false, false, true, true, false, true, false]);
    }
}
