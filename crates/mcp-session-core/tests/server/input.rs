//! Requests from the server, and input rounds in both eras.

use mcp_session_core::Json;
use mcp_session_core::server::{
    AskError, AskId, Call, CancelReason, Event, Input, Limits, SendError, Sender, StateKey,
};
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, text_of};

use crate::world::{TICK, World, id_of, seconds, slow};

impl World {
    fn ask(&mut self, sender: impl Into<Sender>, method: &str) -> Result<AskId, AskError> {
        self.server
            .endpoint()
            .ask(self.now, sender.into(), method, Json::EMPTY_OBJECT)
    }

    fn answers(&mut self) -> Vec<Result<String, AskError>> {
        self.run();
        self.pick(|event| {
            if let Event::Answered(_, answer) = event {
                Some(answer.clone().map(|raw| raw.to_string()))
            } else {
                None
            }
        })
    }

    /// Plays a first 2026-07-28 round as Alice, and gives the request that would follow it.
    fn first_round(&mut self) -> Value {
        let mut message = rpc::call(1, "slow", json!({ "a": 1, "b": 2 }));
        let (wire, call) = self.begin(Request::stateless(&message).by("alice"));
        self.reply(&call, Input::new().roots("where").state("secret"));
        let result = &self.seen(wire).json()["result"];
        assert_eq!(
            (
                &result["resultType"],
                &result["inputRequests"]["where"]["method"]
            ),
            (&json!("input_required"), &json!("roots/list"))
        );
        message["params"]["requestState"] = result["requestState"].clone();
        message["params"]["inputResponses"] = json!({ "where": { "roots": [] } });
        message
    }
}

fn assert_second_round(call: &Call) {
    assert_eq!(
        (call.state(), call.input("where").map(Json::text)),
        (Some("secret"), Some(r#"{"roots":[]}"#))
    );
}

#[test]
fn a_request_travels_on_its_calls_stream_and_only_its_session_can_answer() {
    let mut world = World::new();
    let [session, other] = [(); 2].map(|()| world.open());
    let (listener, (wire, call)) = (
        world.start(Request::get().session(&session)),
        world.begin_in(&session, 1),
    );
    world.ask(&call, "roots/list").unwrap();
    let request = world.seen(wire).last();
    assert_eq!(
        (&request["method"], world.seen(listener).messages()),
        (&json!("roots/list"), vec![])
    );
    for (session, from) in [(&other, "other"), (&session, "own"), (&session, "again")] {
        assert_eq!(
            world
                .post(
                    session,
                    &rpc::result(&request["id"], json!({ "from": from }))
                )
                .status,
            202
        );
    }
    assert_eq!(world.answers(), [Ok(r#"{"from":"own"}"#.into())]);
}

#[test]
fn a_request_fails_at_once_without_a_route_or_the_capability() {
    let mut world = World::new();
    let session = world.open();
    let json_only = Request::post(&slow(1))
        .session(&session)
        .header("Accept", "application/json");
    for request in [
        json_only,
        Request::post(&slow(1)),
        Request::stateless(&slow(1)),
    ] {
        let (_, call) = world.begin(request);
        assert_eq!(world.ask(&call, "ping"), Err(AskError::NoRoute));
    }
    let (_, call) = world.begin_in(&session, 2);
    assert_eq!(
        world.ask(&call, "elicitation/create"),
        Err(AskError::MissingCapability("elicitation"))
    );
}

#[test]
fn a_request_that_times_out_is_taken_back() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.ask(&call, "roots/list").unwrap();
    world.wait(seconds(600) - TICK);
    assert_eq!(world.answers(), []);
    world.wait(TICK);
    let [request, retraction] = &world.seen(wire).messages()[..] else {
        panic!()
    };
    assert_eq!(
        (retraction, world.answers()),
        (
            &rpc::cancel(request["id"].clone()),
            vec![Err(AskError::TimedOut)]
        )
    );
}

#[test]
fn open_requests_fail_when_their_call_or_session_ends() {
    let mut world = World::new();
    let session = world.open();
    let (_, call) = world.begin_in(&session, 1);
    world.ask(&call, "ping").unwrap();
    world.ask(id_of(&session), "ping").unwrap();
    assert_eq!(
        world.fetch(Request::get().session(&session)).last()["method"],
        "ping"
    );
    world.post(&session, &rpc::cancel(1));
    world.fetch(Request::new("DELETE").session(&session));
    assert_eq!(
        world.answers(),
        [SendError::Cancelled(CancelReason::Client), SendError::Gone].map(|why| Err(why.into()))
    );
}

#[test]
fn in_a_session_a_round_is_played_over_server_requests() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.reply(
        &call,
        Input::new()
            .roots("where")
            .sample("what", json!({ "messages": [] }))
            .state("secret"),
    );
    for request in world.seen(wire).messages() {
        assert!(world.calls.is_empty());
        world.post(
            &session,
            &rpc::result(&request["id"], json!({ "roots": [] })),
        );
    }
    let again = world.calls.pop_front().unwrap();
    assert_second_round(&again);
    world.finish(&again);
    assert_eq!(
        (text_of(&world.seen(wire).last()), world.answers()),
        ("done", vec![])
    );
}

#[test]
fn a_round_that_the_client_refuses_fails_the_call() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.reply(&call, Input::new().roots("where"));
    let id = &world.seen(wire).last()["id"];
    world.post(
        &session,
        &json!({ "jsonrpc": "2.0", "id": id, "error": { "code": -1, "message": "the user said no" } }),
    );
    assert!(
        world.seen(wire).last()["error"]["message"]
            .as_str()
            .unwrap()
            .contains("the user said no")
    );
    assert_eq!((world.calls.len(), world.stats().usage.calls), (0, 0));
}

#[test]
fn a_client_in_a_session_cannot_bring_its_own_answers() {
    let (mut world, mut message) = (World::new(), slow(1));
    message["params"]["inputResponses"] = json!({ "confirm": { "action": "accept" } });
    let session = world.open();
    assert_eq!(
        world
            .begin(Request::post(&message).session(&session))
            .1
            .input("confirm"),
        None
    );
}

#[test]
fn input_that_the_client_cannot_give_is_a_missing_capability() {
    let mut world = World::new();
    let (wire, call) = world.begin(Request::stateless(&slow(1)));
    world.reply(
        &call,
        Input::new()
            .elicit("a", json!({ "mode": "url" }))
            .sample("b", json!({ "tools": [] }))
            .roots("c"),
    );
    let (seen, required) = (
        world.seen(wire),
        json!({ "elicitation": { "url": {} }, "sampling": { "tools": {} } }),
    );
    assert_eq!(
        (seen.status, &seen.json()["error"]["code"]),
        (400, &json!(-32021))
    );
    assert_eq!(
        seen.json()["error"]["data"]["requiredCapabilities"],
        required
    );
}

#[test]
fn sealed_state_is_bound_to_its_principal_request_and_time() {
    let mut world = World::new();
    let retry = world.first_round();
    let changed = |key: &str, value: Value| {
        let mut message = retry.clone();
        message["params"][key] = value;
        Request::stateless(&message).by("alice")
    };
    let sealed = retry["params"]["requestState"].as_str().unwrap();
    for request in [
        Request::stateless(&retry).by("bob"),
        Request::stateless(&retry),
        changed("name", json!("other")),
        changed("arguments", json!({ "a": 1, "b": 3 })),
        changed("requestState", json!(format!("AAAA{}", &sealed[4..]))),
        changed("requestState", json!("secret")),
    ] {
        world.fetch(request).assert_refused(400, "requestState");
    }
    world.wait(seconds(600));
    let mut respelled = Request::stateless(&retry).by("alice");
    respelled.body = String::from_utf8(respelled.body)
        .unwrap()
        .replace(r#"{"a":1,"b":2}"#, r#"{ "b": 2, "a": 1 }"#)
        .into();
    assert_second_round(&world.begin(respelled.clone()).1);
    world.wait(TICK);
    world.fetch(respelled).assert_refused(400, "expired");
}

#[test]
fn another_node_opens_state_only_with_the_same_key() {
    let node = |key| World::with(|config| config.state_key = Some(StateKey([key; 32])));
    let retry = Request::stateless(&node(1).first_round()).by("alice");
    assert_second_round(&node(1).begin(retry.clone()).1);
    node(2).fetch(retry).assert_refused(400, "requestState");
}

#[test]
fn a_request_that_the_queue_drops_fails_at_once() {
    for limit in [
        |limits: &mut Limits| limits.queue_bytes = 1000,
        |it: &mut Limits| it.replay_bytes = 1000,
    ] {
        let mut world = World::with(|config| limit(&mut config.limits));
        let session = world.open();
        world.ask(id_of(&session), "ping").unwrap();
        assert_eq!(
            world.fetch(Request::get().session(&session)).last()["method"],
            "ping"
        );
        world.ask(id_of(&session), "roots/list").unwrap();
        world.tell(&session, 1..=100);
        world.ask(id_of(&session), "ping").unwrap();
        assert_eq!(world.answers(), [Err(AskError::Lost)]);
    }
    let mut world = World::with(|config| config.limits.replay_bytes = 0);
    let session = world.open();
    world.ask(id_of(&session), "ping").unwrap();
    assert_eq!(world.answers(), [Err(AskError::Lost)]);
}

#[test]
fn a_request_fails_once_its_client_resumes_across_a_gap_that_held_it() {
    for from_call in [false, true] {
        let mut world = World::with(|config| config.limits.replay_bytes = 0);
        let session = world.open();
        let (listener, (wire, call)) = (
            world.start(Request::get().session(&session)),
            world.begin_in(&session, 1),
        );
        let (wire, sender): (_, Sender) = if from_call {
            (wire, (&call).into())
        } else {
            (listener, id_of(&session).into())
        };
        world.ask(sender, "ping").unwrap();
        let cursor = world.seen(wire).cursor().unwrap();
        world.ask(sender, "roots/list").unwrap();
        assert_eq!(world.answers(), []);
        let resumed = world.fetch(Request::get().session(&session).after(&cursor));
        assert_eq!(
            (resumed.header("mcp-replay-missed"), world.answers()),
            (Some("1"), vec![Err(AskError::Lost)])
        );
    }
}

#[test]
fn an_answer_may_spell_its_id_as_a_float_or_a_string() {
    let mut world = World::new();
    let session = world.open();
    for id in [json!(1.0), json!("2")] {
        world.ask(id_of(&session), "ping").unwrap();
        world.post(&session, &rpc::result(&id, json!({})));
    }
    assert_eq!(world.answers(), [Ok("{}".into()), Ok("{}".into())]);
}

#[test]
fn progress_never_goes_back_when_a_handler_runs_again() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin_in(&session, 1);
    world.progress(&call, 1..=2);
    world.reply(&call, Input::new().roots("where"));
    let id = &world.seen(wire).last()["id"];
    world.post(&session, &rpc::result(id, json!({ "roots": [] })));
    let again = world.calls.pop_front().unwrap();
    world.progress(&again, 1..=3);
    assert_eq!(world.seen(wire).numbers(), [1, 2, 3]);
}
