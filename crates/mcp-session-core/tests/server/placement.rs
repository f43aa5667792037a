//! What a host needs that keeps each session in an endpoint of its own.

use mcp_session_core::server::SessionId;
use testkit::Request;
use testkit::rpc::{self, LATEST};

use crate::world::{World, id_of};

#[test]
fn with_no_id_on_offer_only_what_opens_a_session_is_misdirected() {
    let mut world = World::new();
    world.server.endpoint().offer_session_id(None);
    let dead = format!("/sse?sessionId={}", SessionId::new([1; 16]));
    for request in [
        Request::post(&rpc::initialize(LATEST)),
        Request::get(),
        Request::get().to(&dead),
    ] {
        world.fetch(request).assert_refused(421, "cannot open here");
    }
    world.assert_untouched();
    assert_eq!(world.fetch(Request::post(&rpc::echo(1, "x"))).status, 200);
}

#[test]
fn an_offered_id_opens_one_session() {
    let (mut world, id) = (World::new(), SessionId::new([1; 16]));
    world.server.endpoint().offer_session_id(Some(id));
    assert_eq!(id_of(&world.open()), id);
    assert_eq!(
        world.fetch(Request::post(&rpc::initialize(LATEST))).status,
        421
    );
    world.server.endpoint().offer_session_id(Some(id));
    assert_eq!(
        world.fetch(Request::post(&rpc::initialize(LATEST))).status,
        421
    );
    assert_eq!(world.stats().usage.sessions, 1);
}
