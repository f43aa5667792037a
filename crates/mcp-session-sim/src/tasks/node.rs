//! One process: a real server and table of tasks, with a tool that takes a step at each tick.

use std::collections::BTreeSet;

use mcp_session_core::cluster::NodeId;
use mcp_session_core::server::{
    self, Action, Call, Caller, CancelReason, Config, ConnectionId, Input, Progress, Reply, Server,
};
use mcp_session_core::tasks::{
    self, CallKey, Event, Place, Request, Retry, Returned, Served, TaskId, TaskSettings, Tasks,
};
use mcp_session_core::{Json, RpcError, Time};
use serde_json::json;

use super::Context;
use super::store::Store;
use super::user::Arguments;

pub(super) struct Node {
    id: NodeId,
    server: Server,
    tasks: Tasks,
    tools: Vec<Tool>,
    /// The `tasks/*` requests that have no answer yet.
    requests: Vec<(Call, Request)>,
    closed: BTreeSet<ConnectionId>,
    store_is_back_at: Time,
}

/// A run of the tool.
struct Tool {
    call: Call,
    arguments: Arguments,
    steps: u32,
    /// Its task waits for the client's answer.
    waiting: Option<(TaskId, Retry)>,
}

fn key_of(call: &Call) -> CallKey {
    CallKey {
        shard: 0,
        call: call.id(),
    }
}

impl Node {
    pub(super) fn new(cx: &mut Context<'_>) -> Self {
        let mut config = Config::new("node", "1");
        tasks::declare(&mut config.capabilities);
        let mut server = Server::new(config, cx.seed());
        let gate = server.endpoint().gate().clone();
        Self {
            id: NodeId(cx.below(u64::MAX)),
            tasks: Tasks::new(TaskSettings::default(), gate, cx.seed(), true),
            server,
            tools: Vec::new(),
            requests: Vec::new(),
            closed: BTreeSet::new(),
            store_is_back_at: Time::EPOCH,
        }
    }

    pub(super) fn id(&self) -> NodeId {
        self.id
    }

    pub(super) fn server(&mut self) -> &mut Server {
        &mut self.server
    }

    pub(super) fn has_closed(&self, connection: ConnectionId) -> bool {
        self.closed.contains(&connection)
    }

    pub(super) fn lose_store_until(&mut self, time: Time) {
        self.store_is_back_at = time;
    }

    pub(super) fn assert_empty(&mut self) {
        assert_eq!((self.tasks.count(), self.tasks.bytes()), (0, 0));
        assert!(!self.tasks.has_operation());
        assert_eq!(self.server.endpoint().usage().calls, 0);
    }

    pub(super) fn tick(&mut self, cx: &mut Context<'_>, store: &mut Store, other: &mut Self) {
        self.tasks.handle_timeout(cx.now);
        self.act(cx, other);
        for tool in std::mem::take(&mut self.tools) {
            self.step(cx, tool);
            self.act(cx, other);
        }
        for (call, request) in std::mem::take(&mut self.requests) {
            let served = self.tasks.serve(cx.now, &request);
            if let Served::NotHere = served {
                self.tasks
                    .locate(request.task().expect("the client makes up no IDs"));
            }
            self.answer(cx, call, request, served);
        }
        if cx.now >= self.store_is_back_at {
            store.renew_lease(self.id);
            if let Some(operation) = self.tasks.poll_operation() {
                let answer = store.run(cx, self.id, operation);
                self.tasks.handle_answer(cx.now, answer);
            }
        }
        self.act(cx, other);
    }

    fn act(&mut self, cx: &mut Context<'_>, other: &mut Self) {
        loop {
            if let Some(action) = self.server.poll(cx.now) {
                self.handle_action(cx, action);
            } else if let Some(event) = self.tasks.poll_event() {
                self.handle_event(cx, event, other);
            } else {
                return;
            }
        }
    }

    fn handle_action(&mut self, cx: &mut Context<'_>, action: Action) {
        match action {
            Action::Authenticate(id, _) => self.server.identify(cx.now, id, Caller::new("user")),
            Action::Close(id) | Action::CloseWrite(id) => _ = self.closed.insert(id),
            Action::Event(server::Event::Reported(call, notification)) => {
                let key = CallKey { shard: 0, call };
                self.tasks
                    .handle_report(cx.now, key, Json::new(&notification).unwrap());
            }
            Action::Event(server::Event::Call(call)) => match Request::read(&call) {
                Some(request) => {
                    let request = request.unwrap();
                    for record in &mut cx.calls {
                        record.is_known |= record.task.map(|(id, _)| id) == request.task();
                    }
                    self.requests.push((call, request));
                }
                None => {
                    self.tasks.watch(cx.now, key_of(&call), &call);
                    self.start(cx, call);
                }
            },
            _ => {}
        }
    }

    fn handle_event(&mut self, cx: &mut Context<'_>, event: Event, other: &mut Self) {
        match event {
            Event::Created(key, created) => {
                let (call, task) = *created;
                let arguments: Arguments = call.arguments().parse().unwrap();
                let id = TaskId::parse(json!(task)["taskId"].as_str().unwrap()).unwrap();
                cx.calls[arguments.number].task = Some((id, self.id));

                let endpoint = self.server.endpoint();
                let mut buffer = Vec::new();
                let response =
                    endpoint
                        .gate()
                        .encode(cx.now, &call, Ok(task.to_reply()), &mut buffer);
                if endpoint.detach(cx.now, key.call, response).is_err() {
                    self.tasks.withdraw(key);
                }
            }
            Event::Unwanted(key) => {
                self.server
                    .endpoint()
                    .cancel(cx.now, key.call, CancelReason::TaskEnded)
            }
            Event::Located(id, Place::Elsewhere(owner)) if owner == other.id => {
                let is_for_task = |(_, request): &mut (Call, Request)| request.task() == Some(id);
                for (call, request) in self
                    .requests
                    .extract_if(.., is_for_task)
                    .collect::<Vec<_>>()
                {
                    cx.note("requests passed on");
                    let served = other.tasks.serve(cx.now, &request);
                    if let Served::NotHere = served {
                        other.tasks.locate(id);
                    }
                    self.answer(cx, call, request, served);
                }
            }
            Event::Located(_, Place::Absent | Place::Unreadable) | Event::Evicted(_) => {
                panic!("a task was lost: {event:?}")
            }
            Event::Located(..) | Event::Changed(_) => {}
        }
    }

    /// Answers a request, or keeps it for the next tick.
    fn answer(&mut self, cx: &mut Context<'_>, call: Call, request: Request, served: Served) {
        let is_wanted = self.server.endpoint().check_call(call.id()).is_ok();
        let reply = match served {
            Served::Unchanged(_) | Served::NotHere if is_wanted => {
                return self.requests.push((call, request));
            }
            Served::Unchanged(_) | Served::NotHere | Served::Done => Reply::empty(),
            Served::Refused => panic!("a task has lost its principal"),
            Served::Task(task) => {
                if task.status().is_final() {
                    let shown = json!(task);
                    let outcome = json!([shown["status"], shown["result"], shown["error"]]);
                    let first = cx
                        .outcomes
                        .entry(request.task().unwrap())
                        .or_insert(outcome.clone());
                    assert_eq!(*first, outcome, "a task has had two outcomes");
                }
                task.to_reply()
            }
        };
        let _ = self.server.respond(cx.now, &call, Ok(reply));
    }

    fn start(&mut self, cx: &mut Context<'_>, call: Call) {
        let arguments: Arguments = call.arguments().parse().unwrap();
        let round = usize::from(call.input("roots").is_some());
        let runs = &mut cx.calls[arguments.number].runs[round];
        *runs += 1;
        assert_eq!(*runs, 1, "a tool ran twice");
        self.tools.push(Tool {
            call,
            steps: if round == 0 { 0 } else { arguments.steps },
            arguments,
            waiting: None,
        });
    }

    fn step(&mut self, cx: &mut Context<'_>, mut tool: Tool) {
        if let Err(reason) = self.server.endpoint().check_call(tool.call.id()) {
            return self.finish(cx, tool, Err(reason.into()));
        }
        if let Some((id, retry)) = tool.waiting.take() {
            let Some(answers) = self.tasks.take_answers(id) else {
                tool.waiting = Some((id, retry));
                return self.tools.push(tool);
            };
            cx.note("answered questions");
            return self.start(cx, retry.into_call(&tool.call, Some(&answers)).unwrap());
        }
        if tool.steps < tool.arguments.steps {
            tool.steps += 1;
            self.server
                .progress(cx.now, &tool.call, Progress::new(tool.steps))
                .unwrap();
            return self.tools.push(tool);
        }
        let reply = if tool.arguments.asks && tool.call.input("roots").is_none() {
            Input::new().roots("roots").into()
        } else {
            Reply::text(tool.arguments.number.to_string())
        };
        self.finish(cx, tool, Ok(reply));
    }

    fn finish(&mut self, cx: &mut Context<'_>, mut tool: Tool, returned: Result<Reply, RpcError>) {
        let key = key_of(&tool.call);
        if let Some(id) = self.tasks.task_of(cx.now, key) {
            let gate = self.server.endpoint().gate();
            let step = Returned::new(cx.now, gate, &tool.call, returned.clone());
            if let Some(retry) = self.tasks.handle_return(cx.now, id, step) {
                tool.waiting = Some((id, retry));
                return self.tools.push(tool);
            }
            self.tasks.release(cx.now, key);
        }
        let _ = self.server.respond(cx.now, &tool.call, returned);
    }
}
