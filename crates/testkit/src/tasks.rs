//! Requests of a client that declares the Tasks extension.

use serde_json::{Value, json};

use crate::{Request, Site, eventually, rpc};

pub const EXTENSION: &str = "io.modelcontextprotocol/tasks";

/// `message` from such a client, which can also elicit.
pub fn declaring(mut message: Value) -> Request {
    let capabilities = json!({ "elicitation": {}, "extensions": { EXTENSION: {} } });
    message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] = capabilities;
    let request = Request::stateless(&message);
    match message["params"]["taskId"].as_str() {
        Some(id) => request.header("Mcp-Name", id),
        None => request,
    }
}

pub fn call(tool: &str, arguments: Value) -> Request {
    declaring(rpc::call(1, tool, arguments))
}

pub fn get(id: &str) -> Request {
    declaring(rpc::request(2, "tasks/get", json!({ "taskId": id })))
}

pub fn update(id: &str, responses: Value) -> Request {
    let params = json!({ "taskId": id, "inputResponses": responses });
    declaring(rpc::request(3, "tasks/update", params))
}

pub fn cancel(id: &str) -> Request {
    declaring(rpc::request(4, "tasks/cancel", json!({ "taskId": id })))
}

pub fn listen(ids: &[&str]) -> Request {
    let params = json!({ "notifications": { "taskIds": ids } });
    declaring(rpc::request(5, "subscriptions/listen", params))
}

impl Site {
    /// The JSON-RPC response to `request`, whether it comes as JSON or at the end of a stream.
    #[track_caller]
    pub fn response_to(self, request: Request) -> Value {
        self.fetch(request).last()
    }

    /// Sends a call that is to become a task, and gives the task's ID.
    #[track_caller]
    pub fn create_task(self, call: Request) -> String {
        let response = self.response_to(call);
        assert_eq!(response["result"]["resultType"], "task", "{response}");
        response["result"]["taskId"].as_str().unwrap().into()
    }

    /// Repeats a `tasks/get` until the task has `status`, and gives the task.
    #[track_caller]
    pub fn await_task(self, get: &Request, status: &str) -> Value {
        let mut task = Value::Null;
        eventually(|| {
            let response = self.response_to(get.clone());
            task = response["result"].clone();
            let is_final = ["completed", "failed", "cancelled"]
                .map(Value::from)
                .contains(&task["status"]);
            let is_gone = response["error"]["code"] == -32602;
            assert!(
                task["status"] == status || !(is_final || is_gone),
                "{response}"
            );
            task["status"] == status
        });
        task
    }
}
