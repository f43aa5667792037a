//! Which session a request ends up in.

use std::sync::Arc;

use mcp_session_core::Time;
use mcp_session_core::server::{Caller, Carrier, Config, Fallback, Gate, RequestHead, SessionId};
use serde_json::{Value, json};
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::world::{World, id_of, slow};

const OWN: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

fn with_id_at(pointer: &[&str], id: &str) -> Value {
    let mut message = slow(1);
    *pointer
        .iter()
        .fold(&mut message, |value, key| &mut value[key]) = id.into();
    message
}

impl World {
    fn falling_back(fallback: Fallback) -> Self {
        Self::with(|config| config.fallbacks = vec![fallback])
    }

    fn joined_by(&mut self, request: Request) -> Option<SessionId> {
        self.begin(request).1.session_id()
    }
}

fn unnamed() -> Request {
    Request::post(&slow(1)).to("/sse")
}

#[test]
fn each_carrier_names_a_session_and_the_session_decides_where_the_reply_goes() {
    let mut world = World::new();
    let (streamable, (stream, http_sse)) = (world.open(), world.open_http_sse(Request::get()));
    for session in [&streamable, &http_sse] {
        let queries = ["sessionId", "session_id", "connection_id"]
            .map(|key| unnamed().to(&format!("/mcp?a=b&{key}={}", session.replace('-', "%2D"))));
        let others = [
            unnamed().session(session),
            unnamed().header("X-Connection-ID", &session.to_uppercase()),
            Request::post(&with_id_at(&["connection_id"], session)),
            Request::post(&with_id_at(&["params", "connection_id"], session)),
        ];
        for request in queries.into_iter().chain(others) {
            let (wire, call) = world.begin(request);
            world.finish(&call);
            assert_eq!(
                (call.session_id(), world.seen(wire).status),
                (
                    Some(id_of(session)),
                    if session == &http_sse { 202 } else { 200 }
                )
            );
        }
        assert_eq!(
            world.joined_by(Request::post(&with_id_at(
                &["params", "arguments", "connection_id"],
                session
            ))),
            None
        );
    }
    assert_eq!(world.seen(stream).messages().len(), 1 + 7);
}

#[test]
fn the_first_carrier_present_decides_even_if_it_is_wrong() {
    let mut world = World::with(|config| config.fallbacks = Fallback::ALL.into());
    let (_, session) = world.open_http_sse(Request::get());
    world
        .fetch(
            unnamed()
                .to(&format!("/sse?sessionId={session}"))
                .header("X-Connection-ID", OWN),
        )
        .assert_refused(404, "no such session");
    world
        .fetch(unnamed().to("/sse?sessionId=a&sessionId=b"))
        .assert_refused(400, "two values");
}

#[test]
fn the_resolution_says_what_it_tried_and_never_shows_the_id() {
    let mut config = Config::new("test", "1");
    config.carriers = vec![Carrier::Body, Carrier::Query, Carrier::SessionHeader];
    let gate = Arc::new(Gate::new(config, [0; 32]));
    let head = RequestHead::new(
        "POST",
        &format!("/mcp?sessionId={OWN}"),
        [
            ("X-Connection-ID", &b"not a carrier here"[..]),
            ("Content-Type", b"application/json"),
        ],
    );
    let admitted = gate
        .admit(
            Time::EPOCH,
            head,
            slow(1).to_string().as_bytes(),
            Caller::default(),
        )
        .unwrap();
    let resolution = admitted.resolution();
    assert_eq!(
        (resolution.carriers_tried(), resolution.carrier()),
        (&[Carrier::Body, Carrier::Query][..], Some(Carrier::Query))
    );
    assert_eq!(
        resolution.to_string(),
        "by Query (tried [Body, Query], then [])"
    );
    assert!(resolution.session() == Some(id_of(OWN)) && !format!("{admitted:?}").contains(OWN));
}

#[test]
fn a_request_that_names_no_session_is_served_on_its_own_response() {
    let mut world = World::new();
    let (stream, _) = world.open_http_sse(Request::get().to("/sse"));
    let (wire, call) = world.begin(unnamed());
    world.progress(&call, [1, 2]);
    world.finish(&call);
    assert_eq!(
        (
            world.seen(wire).numbers(),
            text_of(&world.seen(wire).last())
        ),
        (vec![1, 2], "done")
    );
    assert_eq!(world.seen(stream).messages().len(), 1);
}

#[test]
fn a_setting_makes_the_session_required() {
    let mut world = World::with(|config| config.require_session = true);
    world.fetch(unnamed()).assert_refused(400, "initialize");
    assert_eq!(
        world.fetch(Request::stateless(&rpc::echo(1, ""))).status,
        200
    );
    let session = world.open();
    assert_eq!(world.post(&session, &rpc::ping(1)).status, 200);
}

#[test]
fn sole_picks_the_only_attached_http_sse_session_of_the_same_principal() {
    let mut world = World::falling_back(Fallback::Sole);
    world.open();
    world.open_http_sse(Request::get().by("alice"));
    assert_eq!(world.joined_by(unnamed()), None);
    let (first_wire, first) = world.open_http_sse(Request::get());
    assert_eq!(world.joined_by(unnamed()), Some(id_of(&first)));
    assert_eq!(
        [unnamed().by("bob"), Request::stateless(&slow(1))].map(|request| world.joined_by(request)),
        [None; 2]
    );
    let (_, second) = world.open_http_sse(Request::get());
    assert_eq!(world.joined_by(unnamed()), None);
    world.hang_up(first_wire);
    assert_eq!(world.joined_by(unnamed()), Some(id_of(&second)));
    world.fetch(Request::new("DELETE").session(&second));
    assert_eq!(world.joined_by(unnamed()), None);
}

#[test]
fn initialize_joins_only_a_session_that_has_had_none() {
    let mut world = World::falling_back(Fallback::Sole);
    let stream = world.start(Request::get());
    let [first, second] = [(); 2].map(|()| world.fetch(Request::post(&rpc::initialize(LATEST))));
    assert_eq!(
        (first.status, world.seen(stream).messages().len()),
        (202, 1)
    );
    assert!(second.header("mcp-session-id").is_some());
}

#[test]
fn principal_picks_an_authenticated_callers_only_session() {
    let mut world = World::falling_back(Fallback::Principal);
    let [_, (_, alices), _, _] = [None, Some("alice"), Some("bob"), Some("bob")]
        .map(|name| world.open_http_sse(name.into_iter().fold(Request::get(), Request::by)));
    assert_eq!(
        [unnamed().by("alice"), unnamed().by("bob"), unnamed()]
            .map(|request| world.joined_by(request)),
        [Some(id_of(&alices)), None, None]
    );
}

#[test]
fn cookie_picks_the_session_that_set_it() {
    assert_eq!(
        World::new().fetch(Request::get()).header("set-cookie"),
        None
    );
    let mut world = World::falling_back(Fallback::Cookie);
    let [(wire, session), _] = [(); 2].map(|()| world.open_http_sse(Request::get()));
    assert_eq!(
        world.seen(wire).header("set-cookie").unwrap(),
        format!("mcp_session={session}; Path=/; HttpOnly; SameSite=Strict")
    );
    let with_cookie = unnamed().header("Cookie", &format!("a=b; mcp_session={session}"));
    assert_eq!(
        [
            with_cookie.clone(),
            with_cookie.clone().by("bob"),
            unnamed()
        ]
        .map(|request| world.joined_by(request)),
        [Some(id_of(&session)), None, None]
    );
    world.hang_up(wire);
    assert_eq!(world.joined_by(with_cookie), None);
}

#[test]
fn peer_picks_by_address_and_agent_and_believes_only_a_trusted_proxy() {
    let proxy = [127, 0, 0, 9].into();
    let mut world = World::with(|config| {
        (config.fallbacks, config.trusted_proxies) = (vec![Fallback::Peer], vec![proxy])
    });
    let [(_, session), _] =
        ["one", "two"].map(|agent| world.open_http_sse(Request::get().header("User-Agent", agent)));
    let (request, found) = (unnamed().header("User-Agent", "one"), Some(id_of(&session)));
    assert_eq!(
        [request.clone(), unnamed()].map(|request| world.joined_by(request)),
        [found, None]
    );
    let forwarded = |chain| request.clone().header("X-Forwarded-For", chain);
    world.peer.set_ip([127, 0, 0, 2].into());
    assert_eq!(world.joined_by(forwarded("127.0.0.1")), None);
    world.peer.set_ip(proxy);
    assert_eq!(
        [
            forwarded("127.0.0.2, 127.0.0.1"),
            forwarded("127.0.0.1, 127.0.0.2")
        ]
        .map(|request| world.joined_by(request)),
        [found, None]
    );
}

#[test]
fn adopt_takes_a_clients_own_uuid_unless_it_is_someone_elses() {
    let get = |id: &str| Request::get().to(&format!("/sse?connection_id={id}"));
    assert_ne!(World::new().open_http_sse(get(OWN)).1, OWN);
    let mut world = World::falling_back(Fallback::Adopt);
    assert_ne!(
        world
            .open_http_sse(Request::get().to(&format!("/sse?sessionId={OWN}")))
            .1,
        OWN
    );
    assert_eq!(world.open_http_sse(get(OWN)).1, OWN);
    assert_eq!(
        world.joined_by(Request::post(&with_id_at(&["connection_id"], OWN))),
        Some(id_of(OWN))
    );
    assert_ne!(world.open_http_sse(get(OWN).by("bob")).1, OWN);
    assert_ne!(json!(world.open_http_sse(get("guessable")).1), "guessable");
}
