//! The stream on which a session gets the server's questions.

use mcp_session_core::client::RequestId;
use mcp_session_core::relay::{Action, Answer, Route};
use mcp_session_core::{Json, json};
use testkit::rpc;

use crate::world::*;

#[track_caller]
fn asked(actions: &[Action<&'static str>]) -> (Route<&'static str>, RequestId) {
    match actions.last() {
        Some(Action::Ask(route, id, ..)) => (route.clone(), *id),
        _ => panic!("no question in {actions:?}"),
    }
}

fn ask(backend: &mut Backend) -> (Route<&'static str>, RequestId) {
    asked(&server_sends(
        backend,
        &rpc::request("q", "roots/list", json!({})),
    ))
}

#[test]
fn a_question_travels_with_the_only_call_or_else_on_the_listen_stream() {
    for (calls, has_listener, route) in [
        (&[][..], false, Route::Session),
        (&["a"], true, Route::Call("a")),
        (&["a", "b"], true, Route::Session),
        (&["a", "b"], false, Route::Call("b")),
    ] {
        let mut backend = open(&session(1));
        backend.set_listener(has_listener);
        for name in calls {
            call(&mut backend, name, &json!({}));
        }
        assert_eq!(ask(&mut backend).0, route);
    }
}

#[test]
fn a_question_outlives_the_call_that_happened_to_carry_it() {
    let mut backend = open(&session(1));
    call(&mut backend, "asker", &json!({}));
    let other = call(&mut backend, "other", &json!({})).remove(0);
    let (_, question) = ask(&mut backend);
    server_sends(&mut backend, &rpc::result(&other["id"], json!({})));
    backend.handle_answer(question, Answer::NoRoute);
    assert_eq!(asked(&actions(&mut backend)).0, Route::Call("asker"));

    backend.handle_answer(question, Answer::Result(Json::EMPTY_OBJECT));
    assert_eq!(
        backend.upstream().sent(),
        [rpc::result(&json!("q"), json!({}))]
    );
}

#[test]
fn a_question_is_cancelled_only_with_the_last_call_that_may_have_asked_it() {
    let mut backend = open(&session(1));
    call(&mut backend, "asker", &json!({}));
    call(&mut backend, "other", &json!({}));
    let (_, question) = ask(&mut backend);
    backend.cancel(&"other", None);
    backend.handle_answer(question, Answer::Cancelled);
    assert_eq!(asked(&actions(&mut backend)).0, Route::Call("asker"));

    call(&mut backend, "later", &json!({}));
    backend.cancel(&"asker", None);
    backend.handle_answer(question, Answer::Cancelled);
    let sent = backend.upstream().sent();
    let answer = sent.iter().find(|message| message["id"] == "q").unwrap();
    assert_eq!(answer["error"]["code"], -32800);
}

#[test]
fn a_question_with_no_route_left_is_answered_with_an_error() {
    let mut backend = open(&session(1));
    call(&mut backend, "json only", &json!({}));
    let (_, question) = ask(&mut backend);
    backend.handle_answer(question, Answer::NoRoute);
    assert_eq!(asked(&actions(&mut backend)).0, Route::Session);
    backend.handle_answer(question, Answer::NoRoute);
    assert!(backend.upstream().sent()[0]["error"].is_object());
}

#[test]
fn a_question_that_the_server_takes_back_is_withdrawn() {
    let mut backend = open(&session(1));
    let (_, question) = ask(&mut backend);
    assert!(
        matches!(server_sends(&mut backend, &rpc::cancel("q"))[..], [Action::Withdraw(id)] if id == question)
    );
}
