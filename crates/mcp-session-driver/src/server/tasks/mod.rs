//! Runs the core's [`Tasks`]: one table for the whole server, behind a lock of its own.
//!
//! | File | Does |
//! |---|---|
//! | `run` | runs a handler whose call may become a task |
//! | `requests` | answers `tasks/*` and subscriptions, wherever the task is |

mod requests;
mod run;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};

use mcp_session_core::server::{self as core, CallId, CancelReason, Gate};
use mcp_session_core::tasks::{
    self, CallKey, Event, Listen, Place, Request, Snapshot, TaskId, TaskSettings, Tasks,
};
use mcp_session_core::{Json, RpcError, Time};
use serde_json::Value;

pub(super) use self::requests::answer_other_node;
pub(super) use self::run::{becomes_task_when_slow, run_and_watch};
use super::handler::Serving;
use super::{Call, Server, Shared, buffers, lock, stored};
use crate::clock;
use crate::wait::unless;

/// What a server with tasks has, besides its shards.
pub(super) struct SharedTasks {
    settings: TaskSettings,
    state: Mutex<State>,
}

struct State {
    table: Tasks,
    /// By the task that they wait for, and a number of their own.
    waiters: BTreeMap<(TaskId, u64), Waiting>,
    last_waiter: u64,
    /// The future that keeps the table's time, and when it will wake by itself.
    timekeeper: Option<Waker>,
    alarm: Time,
}

#[derive(Default)]
struct Waiting {
    waker: Option<Waker>,
    /// Where the store has last said that the task is.
    place: Option<Place>,
}

impl SharedTasks {
    pub(super) fn new(settings: TaskSettings, gate: Arc<Gate>, is_stored: bool) -> Self {
        let state = State {
            table: Tasks::new(settings.clone(), gate, clock::seed(), is_stored),
            waiters: BTreeMap::new(),
            last_waiter: 0,
            timekeeper: None,
            alarm: Time::NEVER,
        };
        Self {
            settings,
            state: Mutex::new(state),
        }
    }

    fn of(server: &Server) -> &Self {
        let tasks = server.0.tasks.as_ref();
        tasks.expect("only a server with tasks comes here")
    }
}

/// Whether `server` makes tasks of slow calls.
#[cfg(feature = "relay")]
pub(crate) fn has_tasks(server: &Server) -> bool {
    server.0.tasks.is_some()
}

/// Makes no task of `call`, so that its handler can. Returns `false` if the call is one already.
#[cfg(feature = "relay")]
pub(crate) async fn leave_task_to_handler(call: &Call) -> bool {
    // A call is watched only after its handler's first poll.
    futures_lite::future::yield_now().await;
    let key = CallKey {
        shard: call.shard(),
        call: call.id(),
    };
    change(call.server(), |table, now| table.unwatch(now, key))
}

impl State {
    /// Turns events into wakers, and returns those that need the lock released first.
    fn drain(&mut self, wakers: &mut Vec<Waker>) -> Vec<Event> {
        let mut rest = Vec::new();
        while let Some(event) = self.table.poll_event() {
            let (id, place) = match event {
                Event::Changed(id) => (id, None),
                Event::Located(id, place) => (id, Some(place)),
                other => {
                    rest.push(other);
                    continue;
                }
            };
            for (_, waiting) in self.waiters.range_mut((id, 0)..=(id, u64::MAX)) {
                waiting.place = place.or(waiting.place);
                wakers.extend(waiting.waker.take());
            }
        }
        if self.table.deadline() < self.alarm {
            self.alarm = self.table.deadline();
            wakers.extend(self.timekeeper.take());
        }
        rest
    }
}

/// So that the timekeeper ends with the server.
impl Drop for State {
    fn drop(&mut self) {
        if let Some(timekeeper) = self.timekeeper.take() {
            timekeeper.wake();
        }
    }
}

/// Does `work` on the table, if the server has tasks, and then all that follows from it.
pub(super) fn with_table<T>(
    server: &Server,
    work: impl FnOnce(&mut Tasks, Time) -> T,
) -> Option<T> {
    server.0.tasks.as_ref()?;
    Some(change(server, work))
}

fn change<T>(server: &Server, work: impl FnOnce(&mut Tasks, Time) -> T) -> T {
    change_state(server, |state| work(&mut state.table, clock::now()))
}

fn change_state<T>(server: &Server, work: impl FnOnce(&mut State) -> T) -> T {
    let mut wakers = Vec::new();
    let mut state = lock(&SharedTasks::of(server).state);
    let had_operation = state.table.has_operation();
    let outcome = work(&mut state);
    let events = state.drain(&mut wakers);
    let needs_store = !had_operation && state.table.has_operation();
    drop(state);

    for event in events {
        act_on(server, event);
    }
    for waker in wakers {
        waker.wake();
    }
    if needs_store {
        stored::tasks::wake_store_task(server);
    }
    outcome
}

fn act_on(server: &Server, event: Event) {
    match event {
        Event::Created(key, created) => detach(server, key, &created.0, created.1),
        Event::Unwanted(key) => server.with_shard(key.shard, |shard| {
            let endpoint = &mut shard.endpoint;
            endpoint.cancel(clock::now(), key.call, CancelReason::TaskEnded);
        }),
        Event::Evicted(task) => {
            tracing::warn!(
                ?task,
                "dropped a task, since tasks have used up `TaskSettings::bytes`"
            );
        }
        Event::Changed(_) | Event::Located(..) => {}
    }
}

fn detach(server: &Server, key: CallKey, call: &core::Call, mut task: Snapshot) {
    task.name_server(server_info(server, call));
    let now = clock::now();
    let detached = buffers::with_scratch(|buffer| {
        let response = server.0.gate.encode(now, call, Ok(task.to_reply()), buffer);
        server.with_shard(key.shard, |shard| {
            shard.endpoint.detach(now, key.call, response)
        })
    });
    let Ok(progress) = detached else {
        return change(server, |table, _| table.withdraw(key));
    };
    tracing::debug!(tool = ?call.name(), "a call became a task");
    if let Some(Ok(progress)) = progress.as_deref().map(Json::new) {
        change(server, |table, now| {
            table.handle_earlier_progress(now, key, progress)
        });
    }
}

fn server_info(server: &Server, request: &core::Message) -> Option<Value> {
    server.run_application(|| server.0.handler.server_info(request))?
}

/// Takes a notification that a detached call has sent.
pub(super) fn report(server: &Server, shard: usize, call: CallId, notification: &str) {
    let key = CallKey { shard, call };
    if let Ok(notification) = Json::new(notification) {
        with_table(server, |table, now| {
            table.handle_report(now, key, notification)
        });
    }
}

/// One wait for news of one task.
struct Waiter<'s> {
    server: &'s Server,
    key: (TaskId, u64),
}

impl<'s> Waiter<'s> {
    fn new(server: &'s Server, id: TaskId) -> Self {
        let mut state = lock(&SharedTasks::of(server).state);
        state.last_waiter += 1;
        let key = (id, state.last_waiter);
        state.waiters.insert(key, Waiting::default());
        Self { server, key }
    }

    /// Runs `check` now, and again whenever the task changes or is located, until it gives something.
    async fn until<T>(&self, mut check: impl FnMut(&mut Tasks, Option<Place>) -> Option<T>) -> T {
        poll_fn(|cx| {
            change_state(self.server, |state| {
                let waiting = state.waiters.entry(self.key).or_default();
                if let Some(outcome) = check(&mut state.table, waiting.place) {
                    return Poll::Ready(outcome);
                }
                waiting.waker = Some(cx.waker().clone());
                Poll::Pending
            })
        })
        .await
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = lock(&SharedTasks::of(self.server).state);
        state.waiters.remove(&self.key);
    }
}

/// Gives a 2026-07-28 call to the handler, unless the extension has a part in it.
pub(super) fn serve(call: Call) -> Serving {
    if call.method() == "tools/call" {
        return run::call_tool(call);
    }
    // Only a handler that implements the whole protocol gets this.
    if call.method() == "server/discover" {
        return Box::pin(async { tasks::declare_in_discovery(call_handler(call).await?) });
    }
    if let Some(request) = Request::read(&call) {
        return Box::pin(async { requests::serve(call, request?).await });
    }
    if let Some(listen) = Listen::read(&call) {
        return Box::pin(async { requests::listen(call, listen?).await });
    }
    call_handler(call)
}

fn call_handler(call: Call) -> Serving {
    call.server().0.handler.clone().call(call)
}

/// `work`'s output, unless `call` is cancelled first.
async fn unless_cancelled<T>(call: &Call, work: impl Future<Output = T>) -> Result<T, RpcError> {
    match unless(call.cancelled(), work).await {
        Some(output) => Ok(output),
        None => Err(call.cancelled().await.into()),
    }
}

/// Starts the timekeeper, if the server has tasks. It does not keep the server alive.
pub(super) fn start(server: &Server) {
    if server.0.tasks.is_some() {
        let keep_time = keep_time(Arc::downgrade(&server.0));
        server.executor().spawn(Box::pin(keep_time));
    }
}

fn keep_time(shared: Weak<Shared>) -> impl Future<Output = ()> {
    let mut sleep = None;
    poll_fn(move |cx| {
        while let Some(server) = shared.upgrade().map(Server) {
            let alarm = change_state(&server, |state| {
                state.table.handle_timeout(clock::now());
                state.timekeeper = Some(cx.waker().clone());
                state.alarm = state.table.deadline();
                state.alarm
            });
            let sleep = sleep.insert(server.sleep(alarm - clock::now()));
            if sleep.as_mut().poll(cx).is_pending() {
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    })
}
