//! Following a task of a server that has only what the extension specifies.

use mcp_session_core::tasks::EXTENSION;

use crate::wire::*;

fn task(status: &str, more: Value) -> Value {
    let mut task =
        json!({"taskId": "t 1", "status": status, "ttlMs": 600_000, "pollIntervalMs": 2000});
    let more = more.as_object().unwrap().clone();
    task.as_object_mut().unwrap().extend(more);
    task
}

/// A call that has become a task, and the first `tasks/get` for it.
fn following(config: Config) -> (Wire, CallId, Sent) {
    let mut wire = Wire::stateless(config);
    let (call, post) = wire.call();
    let declared = &post.body["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"];
    assert_eq!(declared["extensions"][EXTENSION], json!({}));
    wire.answer(&post, task("working", json!({"resultType": "task"})));
    let get = wire.expect("tasks/get");
    (wire, call, get)
}

fn patient() -> Config {
    config(|config| config.call_timeout = ms(3_600_000))
}

#[test]
fn it_asks_as_often_as_it_is_told_and_a_new_status_is_progress() {
    let (mut wire, call, mut get) = following(patient());
    assert_eq!(get.at, Time::EPOCH + ms(2000));
    assert_eq!(get.header("mcp-name"), Some("t 1"));
    for message in ["one", "one", "two"] {
        wire.answer(
            &get,
            task(
                "working",
                json!({"statusMessage": message, "pollIntervalMs": 300}),
            ),
        );
        let next = wire.expect("tasks/get");
        assert_eq!(next.at, get.at + ms(300));
        get = next;
    }
    wire.answer(
        &get,
        task("completed", json!({"result": {"isError": true}})),
    );
    assert_eq!(wire.steps(), [1.0, 2.0]);
    assert_eq!(wire.outcome(call), Some(Ok(json!({"isError": true}))));
    wire.expect_silence();
}

#[test]
fn a_cut_silence_or_an_outage_only_makes_it_ask_again() {
    let (mut wire, call, get) = following(patient());
    wire.cut(&get);
    let _never_answered = wire.expect("tasks/get");
    let get = wire.expect("tasks/get");
    wire.reply(&get, 503, "Retry-After: 20\r\n", "");
    let get_again = wire.expect("tasks/get");
    assert!(get_again.at >= get.at + ms(20_000));
    wire.reply(&get_again, 200, "", get_again.error(-32603, Value::Null));
    wire.refuses = true;
    let get = wire.expect("tasks/get");
    wire.cut(&get);
    wire.wait(ms(200_000));
    wire.refuses = false;
    let get = wire.expect("tasks/get");
    wire.answer(
        &get,
        task("failed", json!({"error": {"code": 7, "message": "no"}})),
    );
    assert_eq!(wire.error(call), Error::Rpc(RpcError::new(7, "no")));
}

#[test]
fn a_task_that_is_gone_has_an_unknown_outcome() {
    for status in [200, 400] {
        let (mut wire, call, get) = following(patient());
        wire.reply(&get, status, "", get.error(-32602, Value::Null));
        assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
        wire.expect_silence();
    }
    let (mut wire, call, get) = following(patient());
    wire.refuses = true;
    wire.cut(&get);
    wire.wait(ms(700_000));
    assert!(matches!(wire.error(call), Error::OutcomeUnknown(_)));
}

#[test]
fn each_question_is_asked_once_and_its_answer_is_sent_until_it_is_taken() {
    let (mut wire, call, get) = following(patient());
    let roots = json!({"method": "roots/list"});
    wire.answer(
        &get,
        task(
            "input_required",
            json!({"inputRequests": {"a": roots, "b": roots}}),
        ),
    );
    let asking = task("input_required", json!({"inputRequests": {"a": roots}}));
    let get = wire.expect("tasks/get");
    wire.answer(&get, asking.clone());
    let [(first, _), (second, _)] = wire.requests()[..] else {
        panic!("{:?}", wire.outputs);
    };
    assert!(
        !wire
            .client
            .respond(second, Ok(Json::EMPTY_OBJECT), wire.now)
    );
    assert!(wire.client.respond(first, Ok(Json::EMPTY_OBJECT), wire.now));

    let update = wire.expect("tasks/update");
    wire.cut(&update);
    let update = wire.expect("tasks/update");
    assert_eq!(update.body["params"]["inputResponses"], json!({"a": {}}));
    wire.answer(&update, json!({}));
    // The server may show the question for a while yet.
    let get = wire.expect("tasks/get");
    wire.answer(&get, asking);
    let get = wire.expect("tasks/get");
    wire.answer(&get, task("completed", json!({"result": {}})));
    assert_eq!(
        (wire.requests().len(), wire.outcome(call)),
        (2, Some(Ok(json!({}))))
    );
}

#[test]
fn cancelling_a_time_out_and_closing_each_cancel_the_task() {
    let stops: [fn(&mut Wire, CallId); 3] = [
        |wire, call| wire.client.cancel(call, wire.now),
        |wire, _| wire.wait(ms(10_000)),
        |wire, _| wire.client.close(wire.now),
    ];
    for (stop, error) in stops
        .into_iter()
        .zip([Error::Cancelled, Error::TimedOut, Error::Closed])
    {
        let (mut wire, call, _) = following(config(|config| config.call_timeout = ms(10_000)));
        stop(&mut wire, call);
        assert_eq!(wire.expect("tasks/cancel").body["params"]["taskId"], "t 1");
        assert_eq!(wire.error(call), error);
    }
}

#[test]
fn only_a_tool_call_may_become_a_task() {
    let mut wire = Wire::stateless(patient());
    let call = wire.client.call(Request::new("prompts/list", ()), wire.now);
    let post = wire.expect("prompts/list");
    wire.answer(&post, task("working", json!({"resultType": "task"})));
    assert!(matches!(wire.error(call), Error::BadReply(_)));
}

#[test]
fn a_restored_client_follows_its_task_with_no_new_call() {
    let (wire, call, _) = following(patient());
    let saved = wire.client.save(Vec::new()).unwrap();
    let (client, calls) = Client::restore(&saved, patient(), [2; 32], Time::EPOCH).unwrap();
    assert_eq!(calls, [call]);
    let mut wire = Wire::around(client);
    let get = wire.expect("tasks/get");
    wire.answer(&get, task("cancelled", json!({})));
    assert_eq!(wire.error(call).rpc().unwrap().code, RpcError::CANCELLED);
}
