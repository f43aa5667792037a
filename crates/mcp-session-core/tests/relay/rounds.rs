//! An older server's questions, for clients of 2026-07-28.

use std::time::Duration;

use mcp_session_core::{Value, json};
use testkit::rpc;

use crate::world::*;

fn question(id: &str, method: &str) -> Value {
    rpc::request(id, method, json!({}))
}

fn able() -> Value {
    stateless(json!({"elicitation": {}, "roots": {}}))
}

/// The retry that answers every question of `round`.
fn retry(round: &Value) -> Value {
    let mut params = able();
    params["requestState"] = round["requestState"].clone();
    for key in round["inputRequests"].as_object().unwrap().keys() {
        params["inputResponses"][key] = json!({"action": "accept"});
    }
    params
}

/// A back end with one parked call, the call's ID there, and its round.
fn parked() -> (Backend, Value, Value) {
    let mut backend = open(&shared());
    let id = call(&mut backend, "first", &able())[0]["id"].clone();
    let round = response(
        &server_sends(&mut backend, &question("a", "elicitation/create")),
        "first",
    );
    (backend, id, round)
}

#[test]
fn a_question_that_comes_while_the_client_is_away_makes_the_next_round() {
    let (mut backend, id, round) = parked();
    assert!(server_sends(&mut backend, &question("b", "roots/list")).is_empty());
    let answer = json!({"action": "accept"});
    assert_eq!(
        call(&mut backend, "second", &retry(&round)),
        [rpc::result(&json!("a"), answer.clone())]
    );

    let next = response(&actions(&mut backend), "second");
    assert_ne!(next["requestState"], round["requestState"]);
    assert_eq!(
        call(&mut backend, "third", &retry(&next)),
        [rpc::result(&json!("b"), answer)]
    );
    let done = server_sends(&mut backend, &rpc::result(&id, json!({"done": 1})));
    assert_eq!(response(&done, "third"), json!({"done": 1}));
}

#[test]
fn a_result_that_comes_while_the_client_is_away_is_kept_for_it() {
    let (mut backend, id, round) = parked();
    assert!(server_sends(&mut backend, &rpc::result(&id, json!({"done": 1}))).is_empty());
    call(&mut backend, "second", &retry(&round));
    assert_eq!(
        response(&actions(&mut backend), "second"),
        json!({"done": 1})
    );
}

#[test]
fn a_state_does_not_fit_another_tool() {
    let (mut backend, _, round) = parked();
    let mut other = retry(&round);
    other["name"] = "other".into();
    assert!(call(&mut backend, "second", &other).is_empty());
    assert_eq!(response(&actions(&mut backend), "second")["code"], -32602);
}

#[test]
fn a_client_that_stays_away_has_its_call_cancelled_and_not_run_again() {
    let (mut backend, id, round) = parked();
    assert_eq!(backend.deadline(), START + INPUT_TIME);
    backend.handle_timeout(START + INPUT_TIME);
    let sent = backend.upstream().sent();
    assert_eq!(sent[0]["params"]["requestId"], id);
    assert!(sent[1]["id"] == "a" && sent[1]["error"].is_object());

    assert!(call(&mut backend, "late", &retry(&round)).is_empty());
    assert_eq!(response(&actions(&mut backend), "late")["code"], -32602);
}

#[test]
fn with_no_call_only_a_request_for_roots_waits_for_the_next() {
    let mut backend = open(&shared());
    server_sends(&mut backend, &question("a", "elicitation/create"));
    assert!(backend.upstream().sent()[0]["error"].is_object());
    server_sends(&mut backend, &question("b", "roots/list"));
    call(&mut backend, "first", &able());
    let round = response(&actions(&mut backend), "first");
    let asked: Vec<_> = round["inputRequests"]
        .as_object()
        .unwrap()
        .values()
        .collect();
    assert_eq!(asked, [&json!({"method": "roots/list", "params": {}})]);
}

#[test]
fn a_request_for_roots_does_not_hold_up_a_call_that_cannot_carry_it() {
    let mut backend = open(&shared());
    call(&mut backend, "first", &stateless(json!({})));
    server_sends(&mut backend, &question("a", "roots/list"));
    assert_eq!(backend.deadline(), START + Duration::from_secs(5));
    backend.handle_timeout(backend.deadline());
    assert!(backend.upstream().sent()[0]["error"].is_object());
}

#[test]
fn a_notification_that_could_be_for_either_of_two_clients_goes_to_neither() {
    let mut backend = open(&shared());
    let news = rpc::notification("vendor/news", json!({}));
    call(&mut backend, "first", &stateless(json!({})));
    assert_eq!(server_sends(&mut backend, &news).len(), 1);
    assert!(!backend.cancel_if_in_the_way(&"first"));
    call(&mut backend, "second", &stateless(json!({})));
    assert!(server_sends(&mut backend, &news).is_empty());
    assert!(backend.cancel_if_in_the_way(&"first"));
}
