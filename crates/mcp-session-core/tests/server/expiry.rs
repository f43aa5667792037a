//! What becomes of a stream when the credentials that opened it expire.

use mcp_session_core::server::CancelReason;
use serde_json::json;
use testkit::{Request, rpc};

use crate::world::{TICK, World, seconds, slow};

fn expiring(request: Request) -> Request {
    request.header("x-expires", "10")
}

#[test]
fn a_calls_stream_closes_and_is_resumed_with_nothing_lost() {
    let mut world = World::new();
    let session = world.open();
    let (wire, call) = world.begin(expiring(Request::post(&slow(1)).session(&session)));
    world.progress(&call, [1]);
    world.wait(seconds(10) - TICK);
    assert!(!world.seen(wire).complete);
    world.wait(TICK);
    world.progress(&call, [2]);
    let first = world.seen(wire);
    assert_eq!((first.numbers(), first.complete), (vec![1], true));

    world.finish(&call);
    let rest = world.fetch(
        Request::get()
            .session(&session)
            .after(&first.cursor().unwrap()),
    );
    assert_eq!(rest.numbers(), [2]);
    assert_eq!(rpc::text_of(&rest.last()), "done");
}

#[test]
fn a_listen_stream_closes_in_every_revision_and_its_session_lives_on() {
    for version in ["2025-11-25", "2025-06-18", "2025-03-26"] {
        let mut world = World::new();
        let session = world.open_at(version);
        let wire = world.start(expiring(Request::get().session(&session)));
        world.wait(seconds(10));
        world.tell(&session, [1]);
        let first = world.seen(wire);
        assert_eq!((first.numbers(), first.complete), (vec![], true));
        assert_eq!(world.fetch(Request::get().session(&session)).numbers(), [1]);
    }
}

#[test]
fn an_http_sse_stream_closes() {
    let mut world = World::new();
    let (wire, session) = world.open_http_sse(expiring(Request::get()));
    world.wait(seconds(10));
    assert!(world.seen(wire).complete);
    assert!(world.is_live(&session));
}

#[test]
fn a_subscription_ends_and_leaves_nothing() {
    let mut world = World::new();
    let filter = json!({ "notifications": { "toolsListChanged": true } });
    let listen = Request::stateless(&rpc::request(1, "subscriptions/listen", filter));
    let wire = world.start(expiring(listen));
    assert_eq!(world.stats().usage.calls, 1);
    world.wait(seconds(10));
    assert!(world.seen(wire).complete);
    assert_eq!(world.stats().usage.calls, 0);
}

#[test]
fn a_call_that_could_not_be_resumed_keeps_its_stream() {
    let mut world = World::new();
    let session = world.open_at("2025-06-18");
    for request in [
        Request::stateless(&slow(1)),
        Request::post(&slow(1)).session(&session),
    ] {
        let (wire, call) = world.begin(expiring(request));
        world.progress(&call, [1]);
        world.wait(seconds(20));
        world.finish(&call);
        assert_eq!(rpc::text_of(&world.seen(wire).last()), "done");
    }
    assert_eq!(world.cancellations(), [] as [CancelReason; 0]);
}
