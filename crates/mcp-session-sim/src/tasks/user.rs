//! The real client, and what its application is promised.

use std::collections::BTreeMap;
use std::time::Duration;

use mcp_session_core::client::{
    CallId, Client, Config, Error, Event, Output, Reply, Request, Revision,
};
use mcp_session_core::{Json, Version};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CallRecord, Context};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Arguments {
    pub(super) number: usize,
    pub(super) steps: u32,
    /// The tool asks a question after its last step.
    pub(super) asks: bool,
}

pub(super) struct User {
    client: Client,
    calls: BTreeMap<CallId, Running>,
}

struct Running {
    arguments: Arguments,
    last_step: u32,
    has_gap: bool,
    is_cancelled: bool,
}

fn config() -> Config {
    let mut config = Config::default();
    config.revision = Revision::Exactly(Version::V2026_07_28);
    config.capabilities = json!({ "roots": {} });
    config.call_timeout = Duration::from_secs(3600);
    config
}

impl User {
    pub(super) fn new(cx: &mut Context<'_>) -> Self {
        Self {
            client: Client::new("http://localhost/mcp", config(), cx.seed(), cx.now).unwrap(),
            calls: BTreeMap::new(),
        }
    }

    pub(super) fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    pub(super) fn is_connected(&self) -> bool {
        self.client.server().is_some()
    }

    pub(super) fn is_done(&self) -> bool {
        self.calls.is_empty()
    }

    pub(super) fn call(&mut self, cx: &mut Context<'_>) {
        let arguments = Arguments {
            number: cx.calls.len(),
            steps: cx.below(50) as u32,
            asks: cx.below(3) == 0,
        };
        cx.calls.push(CallRecord::default());
        let id = self
            .client
            .call(Request::tool("run", arguments).with_progress(), cx.now);
        let running = Running {
            arguments,
            last_step: 0,
            has_gap: false,
            is_cancelled: false,
        };
        self.calls.insert(id, running);
    }

    pub(super) fn save_and_restore(&mut self, cx: &mut Context<'_>) {
        self.tick(cx);
        let saved = self.client.save(Vec::new()).expect("it is connected");
        self.client = Client::restore(&saved, config(), cx.seed(), cx.now)
            .unwrap()
            .0;
    }

    pub(super) fn tick(&mut self, cx: &mut Context<'_>) {
        self.client.handle_timeout(cx.now);
        if let Some((&id, call)) = self.calls.iter_mut().next()
            && cx.fault_one_in(100, "cancellations")
        {
            call.is_cancelled = true;
            self.client.cancel(id, cx.now);
        }
        while let Some(output) = self.client.poll_output() {
            match output {
                Output::Progress(id, progress) => {
                    let call = self
                        .calls
                        .get_mut(&id)
                        .expect("progress came after the outcome");
                    let step = progress.progress() as u32;
                    assert!(step > call.last_step, "progress was repeated");
                    assert!(
                        step == call.last_step + 1 || call.has_gap,
                        "progress was lost in silence"
                    );
                    call.last_step = step;
                }
                Output::Event(Event::Missed { call: Some(id), .. }) => {
                    self.calls
                        .get_mut(&id)
                        .expect("a gap came after the outcome")
                        .has_gap = true;
                }
                Output::Request(id, _) => {
                    let roots = Json::new(r#"{"roots":[]}"#).unwrap();
                    self.client.respond(id, Ok(roots), cx.now);
                }
                Output::Finished(id, outcome) => {
                    self.calls
                        .remove(&id)
                        .expect("a call ended twice")
                        .check(cx, outcome);
                }
                _ => {}
            }
        }
    }
}

impl Running {
    fn check(self, cx: &mut Context<'_>, outcome: Result<Reply, Error>) {
        let record = &cx.calls[self.arguments.number];
        let name = match outcome {
            Ok(reply) => {
                assert_eq!(reply.text(), self.arguments.number.to_string());
                assert!(self.last_step == self.arguments.steps || self.has_gap);
                if record.is_known {
                    "results of tasks"
                } else {
                    "plain results"
                }
            }
            Err(Error::Cancelled) if self.is_cancelled => "cancelled calls",
            Err(Error::Rpc(error))
                if record.may_have_died && error.message.contains("restarted") =>
            {
                "tasks that died"
            }
            Err(Error::OutcomeUnknown(_)) if !record.is_known => "calls cut before their task",
            Err(error) => panic!("call {} has failed: {error}", self.arguments.number),
        };
        cx.note(name);
    }
}
