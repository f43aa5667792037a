//! How long the tasks of a 2026-07-28 server keep its back end.

use std::time::Duration;

use mcp_session_core::relay::{BackendId, ClientRequest, Placement, Pool, Requester};
use mcp_session_core::server::Holder;
use mcp_session_core::{Value, json};
use testkit::rpc;

use crate::world::*;

const IDLE: Duration = Duration::from_secs(60);

/// A full pool, whose one back end has given its client the task `open`.
struct World {
    pool: Pool<&'static str, Pipe>,
    id: BackendId,
}

impl World {
    fn new() -> Self {
        let mut pool = Pool::new(1, IDLE);
        let Placement::Open { id, .. } = place(&mut pool, "ann") else {
            panic!("no back end is opened");
        };
        pool.opened(id, open_stateless(&shared()));
        let mut world = Self { pool, id };
        let call = world.send("tools/call", &able());
        let task = json!({"resultType": "task", "taskId": "open", "status": "working"});
        let created = server_sends(world.backend(), &rpc::result(&call, task));
        assert_eq!(response(&created, "tools/call")["taskId"], "open");
        world
    }

    fn backend(&mut self) -> &mut Backend {
        self.pool.translator(self.id).unwrap()
    }

    /// Sends a request whose client takes tasks, and gives its ID at the server. Its method is its handle.
    fn send(&mut self, method: &'static str, params: &Value) -> Value {
        with_request(params, |request| {
            let request = ClientRequest {
                method,
                returns_task: true,
                ..*request
            };
            self.backend().handle_request(START, method, &request);
        });
        self.backend().upstream().sent()[0]["id"].clone()
    }

    fn has_room_for_another_user(&mut self) -> bool {
        matches!(place(&mut self.pool, "bob"), Placement::Open { .. })
    }

    fn outlasts_idle_timeout(&mut self) -> bool {
        self.pool.check_idle(START + IDLE, self.id);
        self.pool.is_serving(self.id)
    }
}

fn able() -> Value {
    let mut params = stateless(json!({"elicitation": {}}));
    params["_meta"]["io.modelcontextprotocol/protocolVersion"] = rpc::STATELESS.into();
    params
}

fn place(pool: &mut Pool<&'static str, Pipe>, user: &str) -> Placement {
    let requester = Requester {
        principal: Some(user.into()),
        scope: shared(),
    };
    let holder = Holder::Principal(user.into());
    with_request(&able(), |request| {
        pool.place(START, &requester, &holder, request)
    })
}

#[test]
fn a_task_that_nobody_asks_about_ends_with_its_idle_back_end() {
    assert!(!World::new().outlasts_idle_timeout());
}

#[test]
fn a_parked_call_and_an_open_task_each_protect_their_back_end() {
    // The relay follows this call's task itself, and makes a round of its question.
    let mut world = World::new();
    let id = call(world.backend(), "parked", &able())[0]["id"].clone();
    let question = json!({"method": "elicitation/create", "params": {"message": "?"}});
    let task = json!({
        "resultType": "task",
        "taskId": "followed",
        "status": "input_required",
        "inputRequests": {"word": question},
    });
    let round = server_sends(world.backend(), &rpc::result(&id, task));
    assert_eq!(response(&round, "parked")["resultType"], "input_required");

    assert!(world.outlasts_idle_timeout());
    assert!(!world.has_room_for_another_user());
}

#[test]
fn a_task_whose_end_is_notified_no_longer_keeps_its_back_end() {
    for (status, has_ended) in [
        ("working", false),
        ("input_required", false),
        ("unheard_of", false),
        ("completed", true),
        ("failed", true),
        ("cancelled", true),
    ] {
        let mut world = World::new();
        let mut params = able();
        params["notifications"] = json!({"taskIds": ["open"]});
        let subscription = world.send("subscriptions/listen", &params);
        let meta = json!({"io.modelcontextprotocol/subscriptionId": subscription});
        let task = json!({"taskId": "open", "status": status, "_meta": meta});
        let notification = rpc::notification("notifications/tasks", task);
        assert_eq!(server_sends(world.backend(), &notification).len(), 1);

        world.backend().cancel(&"subscriptions/listen", None);
        assert_eq!(world.has_room_for_another_user(), has_ended, "{status}");
    }
}
