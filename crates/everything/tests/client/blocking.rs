//! The blocking client.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;

use mcp_session_std::client::{Client, Error, Options, ServerRequest, blocking, json};

use crate::{DIALECTS, Served, speaking};

fn echo(client: &Client, text: &str) {
    assert!(
        client
            .call_tool("echo", json!({"text": text}))
            .unwrap()
            .text()
            == text
    );
}

#[test]
fn many_threads_call_at_once_and_a_progress_callback_may_call_too() {
    let served = Served::everything();
    for dialect in DIALECTS {
        let client = &Client::connect_with(&served.url, speaking(dialect)).unwrap();
        thread::scope(|scope| {
            for caller in 0..8 {
                scope.spawn(move || {
                    (0..50).for_each(|call| echo(client, &format!("{caller} {call}")));
                    echo(client, &caller.to_string().repeat(300_000));
                    let reply = client.call_tool_with_progress("count", json!({"n": 5}), |_| {
                        echo(client, "inner")
                    });
                    assert_eq!(reply.unwrap().text(), "counted 5");
                });
            }
        });
    }
}

#[test]
fn a_thread_that_has_panicked_in_a_call_keeps_no_connection_to_itself() {
    struct Faulty;
    impl serde::Serialize for Faulty {
        fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            std::panic::resume_unwind(Box::new(()))
        }
    }
    let served = Served::everything();
    let client = Client::connect(&served.url).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| client.call_tool("echo", Faulty))).is_err());
    let call = client.start(mcp_session_std::client::Request::new("ping", ()));
    thread::spawn(|| call.finish()).join().unwrap().unwrap();
}

#[test]
fn a_callback_that_blocks_does_not_hold_the_calling_thread() {
    let served = Served::everything();
    let ((asked, question), (_release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = std::sync::Arc::new(std::sync::Mutex::new(released));
    let answer = blocking(move |_: ServerRequest| {
        asked.send(()).unwrap();
        let _ = released.lock().unwrap().recv();
        Ok(json!({"roots": []}))
    });
    let client = &Client::connect_with(
        &served.url,
        Options::new().on_request(json!({"roots": {}}), answer),
    )
    .unwrap();
    thread::scope(|scope| {
        scope.spawn(move || question.recv().map(|()| client.close()));
        assert_eq!(
            client
                .call_tool("test_input_required_result_list_roots", ())
                .unwrap_err(),
            Error::Closed
        );
    });
}
