//! Pipes, at the level of lines.

use std::sync::Arc;

use mcp_session_core::pipe::{Incoming, Lines};
use mcp_session_core::server::*;
use mcp_session_core::{Json, LogLevel, Time};
use serde_json::{Value, json};
use testkit::{Request, rpc};

use crate::world::seconds;

struct Line {
    endpoint: Endpoint,
    pipe: Pipe,
    lines: Lines,
    now: Time,
    ended: bool,
}

fn endpoint(change: impl FnOnce(&mut Limits)) -> Endpoint {
    let mut config = Config::new("test", "1");
    config
        .capabilities
        .insert("tools".into(), json!({ "listChanged": true }));
    change(&mut config.limits);
    Endpoint::new(Arc::new(Gate::new(config, [1; 32])), [2; 32])
}

fn modern(message: &Value) -> Value {
    serde_json::from_slice(&Request::stateless(message).body).unwrap()
}

fn listen(id: &str) -> Value {
    modern(&rpc::request(
        id,
        "subscriptions/listen",
        json!({ "notifications": { "toolsListChanged": true } }),
    ))
}

impl Line {
    fn new() -> Self {
        Self::on(endpoint(|_| {}))
    }

    fn on(mut endpoint: Endpoint) -> Self {
        let pipe = endpoint
            .open_pipe(Time::EPOCH, RequestHead::default(), Caller::default())
            .unwrap();
        let lines = Lines::new(endpoint.gate().config().limits.message_bytes);
        Self {
            endpoint,
            pipe,
            lines,
            now: Time::EPOCH,
            ended: false,
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        self.lines.receive(bytes);
        while let Some(line) = self.lines.pop() {
            let message = self
                .endpoint
                .gate()
                .admit_message(self.now, &self.pipe, line);
            let _ = self.endpoint.handle_message(self.now, &self.pipe, message);
        }
    }

    fn send(&mut self, message: &Value) {
        self.write(format!("{message}\n").as_bytes());
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.endpoint.poll_event()).collect()
    }

    fn start(&mut self, message: &Value) -> Call {
        self.send(message);
        let call = |event| {
            if let Event::Call(call) = event {
                Some(call)
            } else {
                None
            }
        };
        self.events().into_iter().find_map(call).expect("a call")
    }

    fn respond(&mut self, call: &Call, reply: Reply) {
        let mut buffer = Vec::new();
        let outcome = self
            .endpoint
            .gate()
            .encode(self.now, call, Ok(reply), &mut buffer);
        let _ = self.endpoint.respond(self.now, call.id(), outcome);
    }

    fn subscribe(&mut self, id: &str) {
        let call = self.start(&listen(id));
        self.respond(&call, Reply::empty());
        assert_eq!(
            self.one()["method"],
            "notifications/subscriptions/acknowledged"
        );
    }

    fn read(&mut self) -> Vec<Value> {
        let (mut out, mut output) = (Vec::new(), Output::More);
        while output == Output::More {
            output = self.endpoint.poll_pipe(self.now, &self.pipe, &mut out);
            assert!(out.is_empty() || out.ends_with(b"\n"));
        }
        self.ended = output == Output::End;
        str::from_utf8(&out)
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    }

    #[track_caller]
    fn one(&mut self) -> Value {
        let [message] = self.read().try_into().unwrap();
        message
    }

    fn shake_hands(&mut self, version: &str) {
        self.send(&rpc::initialize(version));
        assert_eq!(self.one()["result"]["protocolVersion"], version);
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(
            (self.endpoint.stats(), self.endpoint.deadline()),
            (Stats::default(), None)
        );
    }
}

#[test]
fn each_request_chooses_its_era() {
    let mut line = Line::new();
    line.shake_hands(rpc::LATEST);
    let (old, new) = (
        line.start(&rpc::echo(1, "")),
        line.start(&modern(&rpc::echo(2, ""))),
    );
    assert_eq!(
        (old.version().as_str(), old.session_id()),
        (rpc::LATEST, Some(line.pipe.session()))
    );
    assert_eq!(
        (new.version().as_str(), new.session_id()),
        (rpc::STATELESS, None)
    );

    // The session's log level and capabilities are not the stateless call's.
    let mut buffer = Vec::new();
    let log = Notification::log(&mut buffer, LogLevel::Error, None, "text").unwrap();
    line.endpoint.send(line.now, (&new).into(), &log).unwrap();
    let ask = line.endpoint.ask(
        line.now,
        (&new).into(),
        "roots/list",
        Json::new("{}").unwrap(),
    );
    assert_eq!((ask, line.read()), (Err(AskError::NoRoute), vec![]));
    line.endpoint.send(line.now, (&old).into(), &log).unwrap();
    assert_eq!(line.one()["params"]["data"], "text");

    line.respond(&new, Reply::text("new"));
    assert_eq!(line.one()["result"]["resultType"], "complete");
    line.respond(&old, Reply::text("old"));
    assert_eq!(
        line.one()["result"],
        json!({ "content": [{ "type": "text", "text": "old" }] })
    );
}

#[test]
fn a_sessions_log_goes_only_to_a_client_whose_revision_has_sessions() {
    for (first, expected) in [
        (modern(&rpc::echo(1, "")), 0),
        (rpc::cancel(1), 0),
        (rpc::initialize(rpc::LATEST), 1),
        (rpc::echo(1, ""), 1),
    ] {
        let mut line = Line::new();
        line.send(&first);
        line.read();
        let mut buffer = Vec::new();
        let log = Notification::log(&mut buffer, LogLevel::Error, None, "text").unwrap();
        let session = Sender::Session(line.pipe.session());
        line.endpoint.send(line.now, session, &log).unwrap();
        assert_eq!(line.read().len(), expected, "after {first}");
    }
}

#[test]
fn a_stateless_request_is_checked_as_over_http() {
    let mut line = Line::new();
    let mut future = modern(&rpc::echo(1, ""));
    future["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2099-01-01".into();
    for (message, code) in [(future, -32022), (modern(&rpc::ping(1)), -32601)] {
        line.send(&message);
        let refusal = line.one();
        assert_eq!(
            (&refusal["id"], &refusal["error"]["code"]),
            (&json!(1), &json!(code))
        );
    }
}

#[test]
fn a_bad_or_oversize_line_gets_an_error_however_it_is_split() {
    let late_id = |text: &str| {
        format!(r#"{{"method":"m","params":{{"id":9,"a":[{text}]}},"jsonrpc":"2.0","id":"x"}}"#)
    };
    let (long, deep) = (
        late_id(&format!(r#""{}""#, r#"}\"]"#.repeat(500))),
        late_id(&("[".repeat(200) + &"]".repeat(200))),
    );
    let input = format!(
        "\u{feff}{}\r\n\r\n  \nnot json\n{long}\n{}\n{deep}\n{}\n",
        rpc::ping(1),
        "x".repeat(2000),
        rpc::ping(2)
    );
    for piece in [1, 7, 1000, input.len()] {
        let mut line = Line::on(endpoint(|limits| limits.message_bytes = 1000));
        for bytes in input.as_bytes().chunks(piece) {
            line.write(bytes);
            assert!(line.lines.buffered() <= 1000);
        }
        let seen: Vec<_> = line
            .read()
            .iter()
            .map(|reply| json!([reply["id"], reply["error"]["code"]]))
            .collect();
        assert_eq!(
            json!(seen),
            json!([
                [1, null],
                [null, -32700],
                ["x", -32600],
                [null, -32600],
                ["x", -32600],
                [2, null]
            ])
        );
    }
}

#[test]
fn a_batch_is_served_only_where_the_revision_has_them() {
    for (version, error) in [("2025-03-26", json!(null)), (rpc::LATEST, json!(-32600))] {
        let mut line = Line::new();
        line.shake_hands(version);
        line.send(&json!([rpc::ping(1), rpc::cancel(9), rpc::ping(2)]));
        let seen: Vec<_> = line
            .read()
            .iter()
            .map(|it| json!([it["id"], it["error"]["code"]]))
            .collect();
        assert_eq!(seen, [json!([1, error]), json!([2, error])]);
    }
}

#[test]
fn a_notification_cancels_a_call_or_subscription_in_silence() {
    let mut line = Line::new();
    line.subscribe("s");
    for request in [rpc::echo(1, ""), modern(&rpc::echo(1, ""))] {
        let call = line.start(&request);
        line.send(&rpc::cancel(1));
        assert_eq!(
            line.endpoint.check_call(call.id()),
            Err(SendError::Cancelled(CancelReason::Client))
        );
        line.respond(&call, Reply::empty());
    }
    line.send(&rpc::cancel("s"));
    line.endpoint.announce(line.now, &Change::Tools);
    assert_eq!((line.read().len(), line.endpoint.usage().calls), (0, 0));
}

#[test]
fn changes_go_to_subscriptions_and_only_after_a_handshake_to_the_pipe() {
    let mut line = Line::new();
    line.subscribe("s");
    line.endpoint.announce(line.now, &Change::Tools);
    assert_eq!(
        line.one()["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"],
        "s"
    );
    line.shake_hands(rpc::LATEST);
    line.endpoint.announce(line.now, &Change::Tools);
    assert_eq!(line.read().len(), 2);
}

#[test]
fn at_the_end_of_input_calls_finish_and_subscriptions_are_torn_down() {
    let mut line = Line::new();
    line.subscribe("s");
    let (call, late) = (line.start(&rpc::echo(1, "")), line.start(&listen("late")));
    line.endpoint.handle_end_of_input(line.now, &line.pipe);
    let seen = line.read();
    assert_eq!(
        (&seen[0]["result"]["resultType"], &seen[1], line.ended),
        (&json!("complete"), &rpc::cancel("s"), false)
    );
    line.respond(&late, Reply::empty());
    assert_eq!(line.read()[2], rpc::cancel("late"));
    line.respond(&call, Reply::text("x".repeat(1 << 20)));
    assert_eq!(
        (rpc::text_of(&line.one()).len(), line.ended),
        (1 << 20, true)
    );
    line.assert_nothing_is_left();
}

#[test]
fn at_the_end_of_input_nothing_waits_for_an_answer_or_past_the_drain_timeout() {
    let mut line = Line::new();
    line.shake_hands(rpc::LATEST);
    let [asked, asks_late, endless] = [1, 2, 3].map(|id| line.start(&rpc::echo(id, "")));
    line.respond(&asked, Input::new().roots("r").into());
    assert_eq!(line.one()["method"], "roots/list");
    line.endpoint.handle_end_of_input(line.now, &line.pipe);
    line.respond(&asks_late, Input::new().roots("r").into());
    let failed: Vec<_> = line
        .read()
        .iter()
        .map(|reply| json!([reply["id"], reply["error"].is_object()]))
        .collect();
    assert_eq!(json!(failed), json!([[1, true], [2, true]]));

    line.now = line.endpoint.deadline().unwrap();
    assert_eq!(line.now, Time::EPOCH + seconds(30));
    line.endpoint.handle_timeout(line.now);
    assert_eq!((line.one()["id"].clone(), line.ended), (json!(3), true));
    line.respond(&endless, Reply::empty());
    line.assert_nothing_is_left();
}

#[test]
fn each_call_of_a_batch_that_the_host_refuses_gets_the_error() {
    let mut line = Line::new();
    let batch = json!([rpc::echo(1, ""), rpc::echo(2, "")]).to_string();
    let incoming = Incoming::Message(batch.as_bytes());
    let message = line
        .endpoint
        .gate()
        .admit_message(line.now, &line.pipe, incoming);
    let message = message.checked(|admitted| admitted.check(|_| Err(Refusal::forbidden("no"))));
    let served = line.endpoint.handle_message(line.now, &line.pipe, message);
    assert_eq!(served.unwrap_err().reason(), Reason::Forbidden);
    let errors = line.read();
    assert_eq!([&errors[0]["id"], &errors[1]["id"]], [1, 2]);
    assert!(errors.iter().all(|error| error["error"]["message"] == "no"));
}

#[test]
fn a_pipe_takes_no_more_once_its_credentials_expire_and_closes_after_its_calls() {
    let mut line = Line::new();
    let mut caller = Caller::default();
    caller.expires_at = Some(Time::EPOCH + seconds(10));
    let pipe = line
        .endpoint
        .pipe(line.pipe.session(), RequestHead::default(), caller);
    line.pipe = pipe.unwrap();
    let call = line.start(&modern(&rpc::echo(1, "")));
    assert!(line.read().is_empty());

    line.now = line.endpoint.deadline().unwrap();
    assert_eq!(line.now, Time::EPOCH + seconds(10));
    line.endpoint.handle_timeout(line.now);
    line.send(&modern(&rpc::echo(2, "")));
    assert!(
        !line
            .events()
            .iter()
            .any(|event| matches!(event, Event::Call(_)))
    );
    let refusal = line.one();
    assert_eq!(refusal["id"], 2);
    assert!(refusal["error"]["message"].to_string().contains("expired"));
    line.respond(&call, Reply::text("done"));
    assert_eq!((rpc::text_of(&line.one()), line.ended), ("done", true));
    line.assert_nothing_is_left();
}

#[test]
fn a_disconnect_cancels_every_call_and_ends_the_session() {
    let mut line = Line::new();
    line.subscribe("s");
    let call = line.start(&rpc::echo(1, ""));
    line.endpoint
        .handle_disconnect(line.now, line.pipe.exchange());
    assert_eq!(
        line.endpoint.check_call(call.id()),
        Err(SendError::Cancelled(CancelReason::Disconnected))
    );
    assert!(matches!(
        line.events().last(),
        Some(Event::SessionEnded(_, EndReason::Disconnected))
    ));
    line.respond(&call, Reply::empty());
    line.send(&rpc::ping(2));
    line.assert_nothing_is_left();
}

#[test]
fn a_session_that_the_server_ends_fails_its_calls_and_ends_the_pipe() {
    let mut line = Line::new();
    let call = line.start(&modern(&rpc::echo(1, "")));
    assert!(
        line.endpoint
            .end_session(line.now, line.pipe.session(), EndReason::Closed)
    );
    assert!(line.one()["error"].is_object() && line.ended);
    line.respond(&call, Reply::empty());
    line.assert_nothing_is_left();
}

#[test]
fn an_idle_pipe_is_never_expired_evicted_journaled_or_reached_over_http() {
    let mut endpoint = endpoint(|limits| limits.sessions = 1);
    endpoint.keep_journal();
    let mut line = Line::on(endpoint);
    line.shake_hands(rpc::LATEST);
    line.now = line.now + seconds(1_000_000);
    line.endpoint.handle_timeout(line.now);
    let (head, caller) = (RequestHead::default(), Caller::default());
    let second = line.endpoint.open_pipe(line.now, head, caller);
    assert_eq!(
        second.unwrap_err().reason(),
        mcp_session_core::server::Reason::SessionsFull
    );
    let id = line.pipe.session().to_string();
    let head = RequestHead::new("DELETE", "/mcp", [("mcp-session-id", id.as_bytes())]);
    let mut request = line
        .endpoint
        .gate()
        .admit(line.now, head, b"", Caller::default())
        .unwrap();
    assert_eq!(
        line.endpoint
            .handle_request(line.now, &mut request)
            .unwrap_err()
            .reason(),
        Reason::UnknownSession
    );
    line.endpoint.announce(line.now, &Change::Tools);
    assert_eq!(line.one()["method"], "notifications/tools/list_changed");
    line.endpoint
        .handle_disconnect(line.now, line.pipe.exchange());
    assert!(!line.endpoint.has_journal_writes());
}

#[test]
fn a_request_waits_a_while_for_a_place_and_any_message_for_unread_output() {
    let mut line = Line::on(endpoint(|limits| {
        (
            limits.calls_per_session,
            limits.message_bytes,
            limits.stream_window,
        ) = (1, 1000, 100)
    }));
    let delay = |line: &mut Line, message: &Value| {
        let text = message.to_string();
        let message = line.endpoint.gate().admit_message(
            line.now,
            &line.pipe,
            Incoming::Message(text.as_bytes()),
        );
        line.endpoint.delay_for(line.now, &mut line.pipe, &message)
    };
    line.start(&rpc::echo(1, ""));
    assert_eq!(delay(&mut line, &rpc::ping(2)), Some(line.now + seconds(5)));
    assert_eq!(delay(&mut line, &rpc::cancel(1)), None);
    line.now = line.now + seconds(5);
    assert_eq!(delay(&mut line, &rpc::ping(2)), None);
    (0..20).for_each(|id| line.send(&rpc::ping(id)));
    assert_eq!(delay(&mut line, &rpc::cancel(1)), Some(Time::NEVER));
    assert!(
        line.read()[19]["error"]["message"]
            .as_str()
            .unwrap()
            .contains("1 calls in flight")
    );
    assert_eq!(delay(&mut line, &rpc::cancel(1)), None);
}

#[test]
fn a_restored_pipe_keeps_its_handshake_and_subscriptions_and_fails_its_running_calls() {
    let mut line = Line::new();
    line.shake_hands("2025-06-18");
    line.subscribe("s");
    line.start(&rpc::echo(7, ""));
    let id = line.pipe.session();
    for first in [true, false] {
        let snapshot = line.endpoint.snapshot(id).unwrap();
        line.endpoint = endpoint(|_| {});
        line.endpoint.restore(line.now, id, &snapshot).unwrap();
        assert!(
            line.endpoint
                .pipe(id, RequestHead::default(), Caller::new("another"))
                .is_none()
        );
        line.pipe = line
            .endpoint
            .pipe(id, RequestHead::default(), Caller::default())
            .unwrap();
        let failed: Vec<_> = line
            .read()
            .iter()
            .map(|reply| json!([reply["id"], reply["error"]["code"]]))
            .collect();
        assert_eq!(failed, Vec::from_iter(first.then(|| json!([7, -32603]))));
        line.endpoint.announce(line.now, &Change::Tools);
        assert_eq!(line.read().len(), 2);
    }
    assert_eq!(
        line.start(&rpc::echo(8, "")).version().as_str(),
        "2025-06-18"
    );
}

#[test]
fn a_host_that_does_not_upgrade_says_so() {
    let head = RequestHead::new("GET", "/mcp", [("upgrade", &b"websocket"[..])]);
    let refusal = endpoint(|_| {})
        .gate()
        .admit(Time::EPOCH, head, b"", Caller::default())
        .unwrap_err();
    assert!(refusal.to_string().contains("does not serve WebSocket"));
}

#[test]
fn a_large_response_in_flight_does_not_end_a_subscription() {
    let mut line = Line::new();
    line.subscribe("sub");
    let call = line.start(&modern(&rpc::call(1, "large", json!({}))));
    line.respond(&call, Reply::text("x".repeat(2 << 20)));
    line.endpoint.announce(line.now, &Change::Tools);
    assert_eq!(line.read()[1]["method"], "notifications/tools/list_changed");
}

#[test]
fn the_server_cancels_a_subscription_that_the_host_runs_too() {
    let mut config = Config::new("test", "1");
    config.host_answers_everything = true;
    let mut line = Line::on(Endpoint::new(Arc::new(Gate::new(config, [1; 32])), [2; 32]));
    line.start(&listen("sub"));
    line.endpoint.shut_down(line.now);
    let messages = line.read();
    assert_eq!(
        (&messages[0]["result"]["resultType"], &messages[1..]),
        (&json!("complete"), &[rpc::cancel("sub")][..])
    );
}

#[test]
fn an_error_never_takes_the_id_of_a_bad_response_which_could_be_a_calls_too() {
    let mut line = Line::new();
    for bad in [
        json!({ "id": 1, "result": {} }),
        json!({ "jsonrpc": "2.0", "id": 1, "result": {}, "error": {} }),
    ] {
        line.send(&bad);
        assert_eq!(line.one().get("id"), None);
    }
}

#[test]
fn a_request_fails_at_once_if_its_answer_is_past_a_limit() {
    let mut line = Line::on(endpoint(|limits| {
        (limits.message_bytes, limits.json_depth) = (200, 3)
    }));
    for (result, reason) in [
        (json!({ "a": "x".repeat(200) }), Reason::TooLarge),
        (json!({ "a": [[[]]] }), Reason::Malformed),
    ] {
        line.endpoint
            .ask(
                line.now,
                line.pipe.session().into(),
                "ping",
                Json::EMPTY_OBJECT,
            )
            .unwrap();
        let request = line.one();
        line.send(&rpc::result(&request["id"], result));
        let last = line.events().pop();
        assert!(
            matches!(&last, Some(Event::Answered(_, Err(AskError::BadAnswer(why)))) if why.reason() == reason),
            "{last:?}"
        );
        assert_eq!(line.one().get("id"), None);
    }
}

#[test]
fn another_calls_large_notification_is_no_sign_that_a_subscription_has_stalled() {
    let mut line = Line::new();
    line.subscribe("watch");
    let call = line.start(&modern(&rpc::call(1, "slow", json!({}))));
    let (mut buffer, message) = (Vec::new(), "x".repeat(2 << 20));
    let large = Notification::progress(&mut buffer, &call, Progress::new(1).message(&message));
    let sent = line
        .endpoint
        .send(line.now, (&call).into(), &large.unwrap());
    assert_eq!(sent, Ok(()));

    line.endpoint.announce(line.now, &Change::Tools);
    let methods: Vec<_> = line.read().iter().map(|it| it["method"].clone()).collect();
    assert_eq!(
        methods,
        ["notifications/progress", "notifications/tools/list_changed"]
    );
}
