//! Answers a client's requests about a task, whichever node has it.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use mcp_session_core::RpcError;
use mcp_session_core::cluster::NodeId;
use mcp_session_core::server::Reply;
use mcp_session_core::tasks::{Listen, Place, Request, Served, Snapshot, TaskId};
use serde::{Deserialize, Serialize};

use super::{SharedTasks, Waiter, call_handler, change, server_info, unless_cancelled};
use crate::clock;
use crate::server::lifecycle::Phase;
use crate::server::stored::tasks::{ask_other_node, patience};
use crate::server::{Call, Server};
use crate::wait::unless;

/// The longest that a `tasks/get` waits for a change. Proxies allow a silent response more than this.
const HOLD: Duration = Duration::from_secs(5);
/// The pause before a task that is changing hands is looked up again.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
enum Answer {
    Task(Box<Snapshot>),
    Done,
    /// The task is another principal's.
    Refused,
    Absent,
}

/// Why this node has no answer.
enum Miss {
    Elsewhere(NodeId),
    Failed(RpcError),
}

/// Serves `tasks/get`, `tasks/update` or `tasks/cancel`.
pub(super) async fn serve(call: Call, mut request: Request) -> Result<Reply, RpcError> {
    let server = call.server();
    // A client that waited again and again would hold up the drain.
    if server.0.lifecycle.phase() != Phase::Serving {
        request.forbid_waiting();
    }
    match unless_cancelled(&call, answer(server, &request)).await?? {
        Answer::Task(mut task) => {
            task.name_server(server_info(server, &call));
            Ok(task.to_reply())
        }
        Answer::Done => Request::done(server_info(server, &call)),
        Answer::Absent if server.config().host_answers_everything => ask_handler(call).await,
        Answer::Refused | Answer::Absent => Err(Request::not_found()),
    }
}

/// A handler that implements the whole protocol may have tasks of its own.
async fn ask_handler(call: Call) -> Result<Reply, RpcError> {
    match call_handler(call).await {
        Ok(reply) if !reply.is_error() => Ok(reply),
        // The task may well exist, and its client must not be told to give it up.
        outcome if error_code(&outcome) == Some(RpcError::INTERNAL_ERROR) => outcome,
        _ => Err(Request::not_found()),
    }
}

fn error_code(outcome: &Result<Reply, RpcError>) -> Option<i64> {
    match outcome {
        Ok(reply) => reply.error_code(),
        Err(error) => Some(error.code),
    }
}

/// Serves a subscription to the status of tasks, until they have all ended and the client leaves.
pub(super) async fn listen(call: Call, listen: Listen) -> Result<Reply, RpcError> {
    let server = call.server();
    server.with_shard(call.shard(), |shard| {
        shard.endpoint.leave_subscription_to_host(call.id())
    })?;
    let lookups = listen
        .requests()
        .iter()
        .map(|request| answer(server, request));
    let answers = unless_cancelled(&call, join_all(lookups)).await?;
    let mut found = Vec::new();
    for (request, answer) in listen.requests().iter().zip(answers) {
        if let Answer::Task(task) = answer? {
            found.push((request.clone(), *task));
        }
    }
    // A handler that implements the whole protocol may have tasks of its own.
    if found.is_empty() && server.config().host_answers_everything {
        let outcome = call_handler(call.clone()).await;
        // One that has no subscriptions leaves the acknowledgement to this server.
        if error_code(&outcome) != Some(RpcError::METHOD_NOT_FOUND) {
            return outcome;
        }
    }
    let tasks: Vec<_> = found.iter().map(|(_, task)| task).collect();
    let (method, params) = listen.acknowledgement(&tasks);
    call.notify(method, params).await?;

    let each = found
        .into_iter()
        .map(|(request, task)| follow(&call, &listen, request, task));
    unless_cancelled(&call, try_join_all(each)).await??;
    Err(call.cancelled().await.into())
}

/// Sends the status of one task now, and whenever it changes.
async fn follow(
    call: &Call,
    listen: &Listen,
    mut request: Request,
    mut task: Snapshot,
) -> Result<(), RpcError> {
    let server = call.server();
    let mut sent = None;
    loop {
        let revision = task.revision().unwrap_or_default();
        let status = task.status();
        if sent.replace((revision, status)) != Some((revision, status)) {
            let (method, params) = listen.notification(task);
            call.notify(method, params).await?;
        }
        if status.is_final() {
            return Ok(());
        }
        // A burst of progress is one change of status.
        server
            .sleep(SharedTasks::of(server).settings.poll_interval / 10)
            .await;
        request.wait_for_change(revision);
        task = match answer(server, &request).await? {
            Answer::Task(task) => *task,
            // It has expired, and the subscription's other tasks go on.
            _ => return Ok(()),
        };
    }
}

/// Serves a request that another node has passed on. `None` if the task is not this node's after all.
pub(in crate::server) async fn answer_other_node(
    server: &Server,
    request: &[u8],
) -> Option<Vec<u8>> {
    server.0.tasks.as_ref()?;
    let request = serde_json::from_slice(request).ok()?;
    let mut answer = answer_here(server, &request).await.ok()?;
    if let Answer::Task(task) = &mut answer {
        task.set_id(None);
    }
    serde_json::to_vec(&answer).ok()
}

async fn answer(server: &Server, request: &Request) -> Result<Answer, RpcError> {
    let deadline = clock::now() + patience(server);
    loop {
        let owner = match answer_here(server, request).await {
            Ok(answer) => return Ok(answer),
            Err(Miss::Failed(error)) => return Err(error),
            Err(Miss::Elsewhere(owner)) => owner,
        };
        // Each of the three requests is harmless to repeat.
        let passed_on = serde_json::to_vec(request).map_err(RpcError::internal)?;
        if let Some(bytes) = ask_other_node(server, owner, &passed_on).await {
            let mut answer = serde_json::from_slice(&bytes).map_err(RpcError::internal)?;
            if let Answer::Task(task) = &mut answer {
                task.set_id(request.task());
            }
            return Ok(answer);
        }
        if clock::now() >= deadline {
            return Err(RpcError::internal(
                "the task's node does not answer: try again shortly",
            ));
        }
        server.sleep(RETRY).await;
    }
}

/// Answers from memory, or from the store if no other node has the task.
async fn answer_here(server: &Server, request: &Request) -> Result<Answer, Miss> {
    let Some(id) = request.task() else {
        return Ok(Answer::Absent);
    };
    loop {
        if let Some(answer) = answer_from_memory(server, id, request).await {
            return Ok(answer);
        }
        match locate(server, id).await {
            Some(Place::Here) => {}
            Some(Place::Absent) => return Ok(Answer::Absent),
            Some(Place::Elsewhere(owner)) => return Err(Miss::Elsewhere(owner)),
            Some(Place::Unreadable) => {
                let cause = "the stored task is damaged, or a later release has written it";
                return Err(Miss::Failed(RpcError::internal(cause)));
            }
            None => {
                let cause = "the store of tasks does not answer: try again shortly";
                return Err(Miss::Failed(RpcError::internal(cause)));
            }
        }
    }
}

async fn answer_from_memory(server: &Server, id: TaskId, request: &Request) -> Option<Answer> {
    let serve = || change(server, |table, now| table.serve(now, request));
    let mut served = serve();
    if let Served::Unchanged(_) = served {
        let waiter = Waiter::new(server, id);
        let changed = waiter.until(|table, _| match table.serve(clock::now(), request) {
            Served::Unchanged(_) => None,
            changed => Some(changed),
        });
        served = unless(server.sleep(HOLD), changed)
            .await
            .unwrap_or_else(serve);
    }
    match served {
        Served::Task(task) | Served::Unchanged(task) => Some(Answer::Task(task)),
        Served::Done => Some(Answer::Done),
        Served::Refused => Some(Answer::Refused),
        Served::NotHere => None,
    }
}

/// `None` if the store does not say in time.
async fn locate(server: &Server, id: TaskId) -> Option<Place> {
    if server.0.stored.is_none() {
        return Some(Place::Absent);
    }
    let waiter = Waiter::new(server, id);
    if !change(server, |table, _| table.locate(id)) {
        return None;
    }
    unless(
        server.sleep(patience(server)),
        waiter.until(|_, place| place),
    )
    .await
}
