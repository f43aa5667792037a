//! A scripted stdio server that speaks one era only. It is this test program, started again.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use testkit::rpc;

pub(crate) const BIG: &str = "123456789012345678901234567890.10";
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
/// The argument that selects [`run`]. The one after it says how to behave.
const ENTRY: &str = "child::run";

/// The command line of a child: `old`, `new`, `nameless` (new, with no `serverInfo`), `stubborn` (old, and stays
/// after its input ends) or `broken`.
pub(crate) fn command(kind: &str) -> Vec<String> {
    let test = std::env::current_exe().unwrap();
    let words = [
        test.to_str().unwrap(),
        "--ignored",
        "--nocapture",
        "--exact",
        ENTRY,
        kind,
    ];
    words.map(String::from).into()
}

#[test]
#[ignore = "the other tests start it as their server"]
fn run() {
    let Some(kind) = std::env::args().skip_while(|word| word != ENTRY).nth(1) else {
        return;
    };
    if kind == "broken" {
        eprintln!("no module named weather");
        std::process::exit(3);
    }
    // The test runner has begun a line.
    println!();
    let mut child = Child {
        is_new: kind == "new" || kind == "nameless",
        is_nameless: kind == "nameless",
        ..Child::default()
    };
    for line in std::io::stdin().lines() {
        child.receive(line.unwrap());
    }
    if kind == "stubborn" {
        std::thread::sleep(std::time::Duration::from_secs(300));
    }
    std::process::exit(0);
}

#[derive(Default)]
struct Child {
    is_new: bool,
    is_nameless: bool,
    lines: Vec<String>,
    /// The calls that wait for an answer, by the ID of their question.
    asking: BTreeMap<String, Value>,
    subscriptions: Vec<Value>,
}

impl Child {
    fn receive(&mut self, line: String) {
        let message: Value = line.parse().unwrap();
        self.lines.push(line);
        let (id, params) = (&message["id"], &message["params"]);
        let capabilities = json!({"tools": {"listChanged": true}, "resources": {"subscribe": true}, "logging": {}, "experimental": {"x": {}}});
        let info = json!({"name": "scripted", "version": "9"});
        let is_marked = params["_meta"]["io.modelcontextprotocol/protocolVersion"].is_string();
        match (message["method"].as_str(), self.is_new) {
            (None, _) => {
                if let Some(call) = self.asking.remove(id.as_str().unwrap()) {
                    self.reply(&call, json!({"answer": message}));
                }
            }
            (Some("notifications/cancelled"), _) => self
                .subscriptions
                .retain(|open| *open != params["requestId"]),
            (Some("notifications/ask"), _) => {
                println!("{}", rpc::request("early", "roots/list", json!({})))
            }
            _ if id.is_null() => {}
            _ if is_marked != self.is_new => fail(id, r#"{"code":-32601,"message":"wrong era"}"#),
            (Some("initialize"), false) => {
                let version = &params["protocolVersion"];
                self.reply(id, json!({"protocolVersion": version, "capabilities": capabilities, "serverInfo": info, "instructions": "Be kind."}));
            }
            (Some("server/discover"), true) => {
                let meta = match self.is_nameless {
                    true => json!({}),
                    false => json!({"io.modelcontextprotocol/serverInfo": info}),
                };
                self.reply(id, json!({"supportedVersions": [rpc::STATELESS], "capabilities": capabilities, "_meta": meta, "instructions": "Be kind."}));
            }
            (Some("subscriptions/listen"), true) => {
                self.subscriptions.push(id.clone());
                let agreed = json!({"notifications": params["notifications"], "_meta": {SUBSCRIPTION_ID: id}});
                notify("notifications/subscriptions/acknowledged", agreed);
            }
            (Some("tools/call"), _) => self.call(id, params),
            (Some("tasks/get"), true) => self.reply(id, json!({"pid": std::process::id()})),
            (Some("vendor/big"), _) => {
                println!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"big":{BIG}}}}}"#)
            }
            (Some("vendor/fail"), _) => fail(
                id,
                &format!(r#"{{"code":-1,"message":"no","data":{BIG},"extra":true}}"#),
            ),
            (
                Some("ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe"),
                false,
            ) => self.reply(id, json!({})),
            _ => fail(id, r#"{"code":-32601,"message":"unknown"}"#),
        }
    }

    fn call(&mut self, id: &Value, params: &Value) {
        let pid = std::process::id();
        let progress = json!({"progressToken": params["_meta"]["progressToken"], "progress": 1, "extra": "kept"});
        let question =
            json!({"messages": [], "maxTokens": 1, "systemPrompt": params["arguments"]["text"]});
        match params["name"].as_str().unwrap() {
            "inspect" => {
                let environment: BTreeMap<_, _> = std::env::vars().collect();
                let arguments: Vec<_> = std::env::args().collect();
                let folder = std::env::current_dir().unwrap();
                self.reply(id, json!({"pid": pid, "lines": self.lines, "env": environment, "args": arguments, "cwd": folder}));
            }
            "report" => {
                notify("notifications/progress", progress);
                notify(
                    "notifications/message",
                    json!({"level": "debug", "data": 1}),
                );
                notify(
                    "notifications/message",
                    json!({"level": "error", "data": 2}),
                );
                notify("vendor/news", json!({"data": 3}));
                self.reply(id, json!({}));
            }
            "ask" if !self.is_new => {
                let name = format!("question {}", self.lines.len());
                println!(
                    "{}",
                    rpc::request(&*name, "sampling/createMessage", question)
                );
                self.asking.insert(name, id.clone());
            }
            "ask" if params["requestState"] == json!(pid.to_string()) => self.reply(
                id,
                json!({"answer": {"result": params["inputResponses"]["q"]}}),
            ),
            "ask" => {
                let requests =
                    json!({"q": {"method": "sampling/createMessage", "params": question}});
                let result = json!({"resultType": "input_required", "inputRequests": requests, "requestState": pid.to_string()});
                println!("{}", rpc::result(id, result));
            }
            "change" => {
                let tags = self
                    .subscriptions
                    .iter()
                    .map(|open| json!({SUBSCRIPTION_ID: open}));
                for meta in tags.chain((!self.is_new).then(|| json!({}))) {
                    notify("notifications/tools/list_changed", json!({"_meta": meta}));
                    notify(
                        "notifications/resources/updated",
                        json!({"uri": "file:///a", "_meta": meta}),
                    );
                }
                self.reply(id, json!({}));
            }
            "task" => {
                let task = json!({"resultType": "task", "taskId": pid.to_string()});
                println!("{}", rpc::result(id, task));
            }
            "hang" => notify("notifications/progress", progress),
            "spawn" => {
                #[allow(clippy::zombie_processes, reason = "ending it is the program's job")]
                let helper = Command::new("sleep")
                    .arg("300")
                    .stdin(Stdio::null())
                    .spawn()
                    .unwrap();
                self.reply(id, json!({"pids": [pid, helper.id()]}));
            }
            _ => {
                eprintln!("out of cheese");
                std::process::exit(7);
            }
        }
    }

    fn reply(&self, id: &Value, mut result: Value) {
        if self.is_new {
            result["resultType"] = "complete".into();
        }
        println!("{}", rpc::result(id, result));
    }
}

fn notify(method: &str, params: Value) {
    println!("{}", rpc::notification(method, params));
}

fn fail(id: &Value, error: &str) {
    println!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#);
}
