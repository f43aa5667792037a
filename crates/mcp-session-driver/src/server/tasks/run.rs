//! Runs a handler whose call may become a task.

use std::future::ready;
use std::time::Duration;

use mcp_session_core::RpcError;
use mcp_session_core::server::Reply;
use mcp_session_core::tasks::{self, CallKey, Retry, Returned, TaskId, TaskPolicy};

use super::{SharedTasks, Waiter, call_handler, change, unless_cancelled};
use crate::clock;
use crate::server::Call;
use crate::server::handler::Serving;
use crate::wait::unless;

/// How long a tool that always makes a task waits for the store. After that it starts all the same.
const CREATION_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause before a handler runs again that asked for nothing but that.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Starts a `tools/call`. Most finish at once, and never touch the table.
pub(super) fn call_tool(call: Call) -> Serving {
    match policy(&call) {
        TaskPolicy::Always | TaskPolicy::Required if call.accepts_tasks() => {
            Box::pin(run_as_task(call))
        }
        TaskPolicy::Required => Box::pin(ready(Err(tasks::missing_capability()))),
        TaskPolicy::WhenSlow | TaskPolicy::Always | TaskPolicy::Never => call_handler(call),
    }
}

pub(in crate::server) fn becomes_task_when_slow(call: &Call) -> bool {
    call.method() == "tools/call" && call.accepts_tasks() && policy(call) == TaskPolicy::WhenSlow
}

fn policy(call: &Call) -> TaskPolicy {
    let by_name = &SharedTasks::of(call.server()).settings.tools;
    if !by_name.is_empty()
        && let Some(name) = call.name()
        && let Some(&policy) = by_name.get(&*name)
    {
        return policy;
    }
    call.server().0.handler.task_policy(call)
}

/// Runs a call on, and makes a task of it if it takes long. A handler that may block has not been `started`,
/// since it has to be watched first.
pub(in crate::server) async fn run_and_watch(
    call: Call,
    started: Option<Serving>,
) -> Result<Reply, RpcError> {
    let watched = Watched::new(&call);
    change(call.server(), |table, now| {
        table.watch(now, watched.key, &call)
    });
    let returned = started.unwrap_or_else(|| call_handler(call.clone())).await;
    watched.finish(returned).await
}

async fn run_as_task(call: Call) -> Result<Reply, RpcError> {
    let server = call.server();
    let watched = Watched::new(&call);
    let id = change(server, |table, now| table.create(now, watched.key, &call));
    let waiter = Waiter::new(server, id);
    let created = waiter.until(|table, _| (!table.is_creating(watched.key)).then_some(()));
    unless_cancelled(&call, unless(server.sleep(CREATION_TIMEOUT), created)).await?;
    drop(waiter);
    watched.finish(call_handler(call.clone()).await).await
}

/// A call that the table knows of. If its handler panics or is dropped, so is this, and its task fails.
struct Watched<'c> {
    call: &'c Call,
    key: CallKey,
}

impl<'c> Watched<'c> {
    fn new(call: &'c Call) -> Self {
        let key = CallKey {
            shard: call.shard(),
            call: call.id(),
        };
        Self { call, key }
    }

    /// Takes what the handler has returned, and returns the call's outcome. That reaches the client only if
    /// the call has not been detached.
    async fn finish(self, returned: Result<Reply, RpcError>) -> Result<Reply, RpcError> {
        match change(self.call.server(), |table, now| {
            table.task_of(now, self.key)
        }) {
            // The box keeps the future of every call small.
            Some(id) => Box::pin(self.finish_task(id, returned)).await,
            None => returned,
        }
    }

    async fn finish_task(
        &self,
        id: TaskId,
        mut returned: Result<Reply, RpcError>,
    ) -> Result<Reply, RpcError> {
        let server = self.call.server();
        loop {
            let step = Returned::new(clock::now(), &server.0.gate, self.call, returned.clone());
            let Some(retry) = change(server, |table, now| table.handle_return(now, id, step))
            else {
                break;
            };
            returned = self.run_again(id, retry).await;
        }
        // The call keeps its place until its outcome is stored, so that a shutdown waits for that.
        let waiter = Waiter::new(server, id);
        let stored = waiter.until(|table, _| (!table.is_open(id)).then_some(()));
        unless_cancelled(self.call, stored).await?;
        returned
    }

    async fn run_again(&self, id: TaskId, retry: Retry) -> Result<Reply, RpcError> {
        let server = self.call.server();
        let mut answers = None;
        if retry.has_questions() {
            let waiter = Waiter::new(server, id);
            let answered = waiter.until(|table, _| table.take_answers(id));
            answers = Some(unless_cancelled(self.call, answered).await?);
        } else {
            self.call.sleep(RETRY_PAUSE).await?;
        }
        let again = retry.into_call(self.call, answers.as_deref())?;
        call_handler(Call::new(server.clone(), self.key.shard, again)).await
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        change(self.call.server(), |table, now| {
            table.release(now, self.key)
        });
    }
}
