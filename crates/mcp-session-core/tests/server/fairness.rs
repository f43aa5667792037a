//! One heavy client, and what a light one gets meanwhile.

use mcp_session_core::server::{
    Call, CancelReason, Config, EndReason, Event, Limits, Reply, SendError, SharedLimit,
};
use serde_json::{Value, json};
use testkit::rpc::{self, LATEST};
use testkit::{Request, Response};

use crate::world::{World, seconds, slow};

/// One of the ways in which a server tells its clients apart.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ApartBy {
    Principal,
    Address,
    /// They are anonymous, behind one proxy that is trusted to name their addresses.
    ForwardedAddress,
    /// They are anonymous, at one address.
    Session,
}

const EVERY_WAY: [ApartBy; 4] = [
    ApartBy::Principal,
    ApartBy::Address,
    ApartBy::ForwardedAddress,
    ApartBy::Session,
];
const HEAVY: u8 = 2;
const LIGHT: u8 = 3;

struct Scene {
    world: World,
    apart: ApartBy,
}

impl Scene {
    fn new(apart: ApartBy, limit: impl FnOnce(&mut Limits)) -> Self {
        let world = World::with(|config: &mut Config| {
            limit(&mut config.limits);
            if apart == ApartBy::ForwardedAddress {
                config.trusted_proxies.push([127, 0, 0, 1].into());
            }
        });
        Self { world, apart }
    }

    /// Makes `request` that of the client `who`.
    fn from(&mut self, who: u8, request: Request) -> Request {
        match self.apart {
            ApartBy::Principal => return request.by(&format!("user{who}")),
            ApartBy::Address => self.world.peer = ([127, 0, 0, who], 50_000).into(),
            ApartBy::ForwardedAddress => {
                return request.header("X-Forwarded-For", &format!("127.0.0.{who}"));
            }
            ApartBy::Session => {}
        }
        request
    }

    fn fetch(&mut self, who: u8, request: Request) -> Response {
        let request = self.from(who, request);
        self.world.fetch(request)
    }

    fn initialize(&mut self, who: u8, version: &str, pad: usize) -> Response {
        let mut message = rpc::initialize(version);
        message["params"]["clientInfo"]["pad"] = "x".repeat(pad).into();
        self.fetch(who, Request::post(&message))
    }

    fn open_at(&mut self, who: u8, version: &str, pad: usize) -> Option<String> {
        let session = self
            .initialize(who, version, pad)
            .header("mcp-session-id")?
            .to_owned();
        let initialized = rpc::notification("notifications/initialized", json!({}));
        assert_eq!(self.post(who, &session, &initialized).status, 202);
        Some(session)
    }

    fn open(&mut self, who: u8) -> String {
        self.open_at(who, LATEST, 0).expect("a session")
    }

    fn post(&mut self, who: u8, session: &str, message: &Value) -> Response {
        self.fetch(who, Request::post(message).session(session))
    }

    /// Starts a call that sends `events` notifications, and cuts its connection. Gives the call and its first cursor.
    fn cut_call(&mut self, who: u8, session: &str, events: u64) -> (Call, String) {
        let request = self.from(who, Request::post(&slow(1)).session(session));
        let (wire, call) = self.world.begin(request);
        self.world.progress(&call, 1..=events);
        let first = self.world.cut(wire).events()[0].id.clone().unwrap();
        (call, first)
    }

    fn resume(&mut self, who: u8, session: &str, cursor: &str) -> Response {
        self.fetch(who, Request::get().session(session).after(cursor))
    }

    /// The light client still has its session, and can open another and call in both.
    #[track_caller]
    fn assert_light_is_served(&mut self, session: &str) {
        let apart = self.apart;
        let another = self.open_at(LIGHT, LATEST, 0);
        for session in [
            session,
            &another.unwrap_or_else(|| panic!("no new session, {apart:?}")),
        ] {
            let echoed = self.post(LIGHT, session, &rpc::echo(7, "hi"));
            assert_eq!(echoed.status, 200, "{apart:?}: {echoed:?}");
            assert_eq!(rpc::text_of(&echoed.last()), "hi");
        }
    }

    /// The host was told once, of the limit and the heavy client.
    #[track_caller]
    fn assert_warned_of(&mut self, limit: SharedLimit) {
        let warnings = self.world.pick(|event| match event {
            Event::LimitReached(limit, holder) => Some((*limit, holder.to_string())),
            _ => None,
        });
        let holder = match self.apart {
            ApartBy::Principal => "principal 'user2'",
            ApartBy::Address | ApartBy::ForwardedAddress => "address 127.0.0.2",
            ApartBy::Session => "address 127.0.0.1",
        };
        assert_eq!(warnings, [(limit, holder.into())]);
        assert!(self.world.stats().limits_reached.get(limit) > 0);
    }
}

#[test]
fn a_client_that_reads_much_erases_only_its_own_replay() {
    for apart in EVERY_WAY {
        let mut scene = Scene::new(apart, |limits| {
            limits.replay_bytes = 100_000;
            limits.json_reply_bytes = 1000;
        });
        let (light, heavy) = (scene.open(LIGHT), scene.open(HEAVY));
        let mut cursors = Vec::new();
        for round in 0..100 {
            if round % 50 == 0 {
                cursors.push(scene.cut_call(LIGHT, &light, 30).1);
            }
            scene.post(HEAVY, &heavy, &rpc::echo(1, &"x".repeat(10_000)));
            assert!(scene.world.stats().usage.replay_bytes <= 100_000);
        }
        assert!(
            scene.world.stats().usage.replay_bytes > 85_000,
            "one user may have nearly all"
        );
        for cursor in cursors {
            assert_eq!(
                scene.resume(LIGHT, &light, &cursor).numbers(),
                Vec::from_iter(1..=30)
            );
        }
        scene.assert_warned_of(SharedLimit::Replay);
    }
}

#[test]
fn a_client_that_leaves_its_streams_unread_shuts_out_only_itself() {
    for apart in EVERY_WAY {
        let mut scene = Scene::new(apart, |limits| {
            limits.buffered_bytes = 200_000;
            limits.message_bytes = 10_000;
            limits.stream_window = 20_000;
        });
        let light = scene.open(LIGHT);
        let (waiting, cursor) = scene.cut_call(LIGHT, &light, 1);
        scene.world.progress(&waiting, 2..=30);

        let heavy = scene.open(HEAVY);
        let calls: Vec<_> = (0..40)
            .map(|_| scene.cut_call(HEAVY, &heavy, 1).0)
            .collect();
        for call in calls {
            for step in 2.. {
                if scene.world.try_progress(&call, step, 2000).is_err() {
                    break;
                }
            }
            assert!(scene.world.stats().usage.buffered_bytes <= 225_000);
        }
        for _ in 0..20 {
            scene.assert_light_is_served(&light);
        }
        assert_eq!(
            scene.resume(LIGHT, &light, &cursor).numbers(),
            Vec::from_iter(1..=30)
        );
        assert_eq!(scene.world.try_progress(&waiting, 31, 0), Ok(()));
        assert!(
            scene
                .world
                .cancellations()
                .contains(&CancelReason::Displaced)
        );
        scene.assert_warned_of(SharedLimit::Buffered);
    }
}

#[test]
fn a_client_that_initializes_in_a_loop_evicts_only_its_own_sessions() {
    let cases = [
        (0, SharedLimit::Sessions),
        (5000, SharedLimit::SessionState),
    ];
    for apart in EVERY_WAY {
        for (pad, limit) in cases {
            for completes_handshake in [false, true] {
                // At one address, finished sessions of one size have nothing to tell them apart.
                if apart == ApartBy::Session && completes_handshake && pad == 0 {
                    continue;
                }
                let mut scene = Scene::new(apart, |limits| {
                    limits.sessions = 50;
                    limits.total_session_state_bytes = 100_000;
                });
                let light = scene.open(LIGHT);
                scene.world.wait(seconds(600));
                for _ in 0..200 {
                    if completes_handshake {
                        scene.open_at(HEAVY, LATEST, pad).unwrap();
                    } else {
                        assert_eq!(scene.initialize(HEAVY, LATEST, pad).status, 200);
                    }
                }
                scene.assert_light_is_served(&light);
                scene.assert_warned_of(limit);
            }
        }
    }
}

#[test]
fn a_client_that_holds_large_sessions_open_gives_one_up_for_a_newcomer() {
    for apart in EVERY_WAY {
        let mut scene = Scene::new(apart, |limits| limits.total_session_state_bytes = 100_000);
        let light = scene.open(LIGHT);
        let mut held = 0;
        while let Some(session) = scene.open_at(HEAVY, LATEST, 5000) {
            let listen = scene.from(HEAVY, Request::get().session(&session));
            scene.world.start(listen);
            held += 1;
        }
        assert_eq!((held, scene.world.endings()), (20, vec![]));
        scene.assert_light_is_served(&light);
        assert_eq!(scene.world.endings(), [EndReason::Evicted]);
    }
}

#[test]
fn a_client_that_fills_the_server_with_slow_calls_is_the_one_that_is_refused() {
    for apart in EVERY_WAY {
        let mut scene = Scene::new(apart, |limits| limits.calls = 200);
        let light = scene.open(LIGHT);
        let batch = Request::post(&(0..20).map(slow).collect());
        for _ in 0..10 {
            let batch = scene.from(HEAVY, batch.clone());
            scene.world.start(batch);
        }
        assert_eq!(
            scene.world.stats().usage.calls,
            200,
            "one user may have them all"
        );
        scene
            .fetch(HEAVY, batch)
            .assert_refused(503, "limits.calls");
        scene.assert_light_is_served(&light);
        assert_eq!(scene.world.cancellations(), [], "the margin was enough");
        scene.assert_warned_of(SharedLimit::Calls);
    }
}

#[test]
fn a_second_user_can_grow_to_half_of_the_calls_at_the_cost_of_the_first() {
    let mut scene = Scene::new(ApartBy::Principal, |limits| limits.calls = 200);
    let mut running = Vec::new();
    let mut fill = |who| {
        let mut admitted = 0;
        loop {
            let request = scene.from(who, Request::post(&slow(1)));
            scene.world.start(request);
            let Some(call) = scene.world.calls.pop_front() else {
                return admitted;
            };
            running.push(call);
            admitted += 1;
            // The handlers of cancelled calls stop.
            let World { server, now, .. } = &mut scene.world;
            running.retain(|call| {
                let is_cancelled = server.endpoint().check_call(call.id()).is_err();
                if is_cancelled {
                    server.respond(*now, call, Ok(Reply::empty())).unwrap_err();
                }
                !is_cancelled
            });
        }
    };
    assert_eq!(fill(HEAVY), 200);
    assert!((100..=106).contains(&fill(LIGHT)));
}

#[test]
fn newcomers_finish_their_handshakes_in_a_table_full_of_abandoned_sessions() {
    for (one_principal_each, idle) in [(false, 5), (false, 7200), (true, 5), (true, 7200)] {
        let apart = if one_principal_each {
            ApartBy::Principal
        } else {
            ApartBy::Session
        };
        let mut scene = Scene::new(apart, |limits| limits.sessions = 100);
        let abandoned: Vec<_> = (0..100).map(|who| scene.open(who)).collect();
        scene.world.wait(seconds(idle));

        let mut newcomers = Vec::new();
        for who in 100..140 {
            let opened = scene.initialize(who, LATEST, 0);
            newcomers.push((who, opened.header("mcp-session-id").unwrap().to_owned()));
        }
        for (who, session) in newcomers {
            assert_eq!(scene.post(who, &session, &rpc::ping(1)).status, 200);
        }
        let left = abandoned
            .iter()
            .filter(|session| scene.world.is_live(session));
        assert_eq!(left.count(), 60);
    }
}

#[test]
fn a_handshake_outranks_a_session_that_is_hours_idle_even_among_many_handshakes() {
    let mut scene = Scene::new(ApartBy::Session, |limits| limits.sessions = 4);
    let stale = scene.open(1);
    scene.world.wait(seconds(7200));
    let newcomers = [(); 4].map(|()| scene.world.half_open(LATEST));
    assert!(!scene.world.is_live(&stale));
    assert!(newcomers.iter().all(|session| scene.world.is_live(session)));
}

/// A batch of `count` slow calls whose client reads nothing.
fn unread_batch(world: &mut World, count: u32, accept: &str) -> Vec<Call> {
    let wire = world.connect();
    world.stall(wire, true);
    let batch = Request::post(&(0..count).map(slow).collect()).header("Accept", accept);
    world.feed(wire, &batch.bytes());
    world.calls.drain(..).collect()
}

#[test]
fn results_that_nobody_reads_stay_under_the_ceiling() {
    for accept in ["application/json, text/event-stream", "application/json"] {
        let mut world = World::with(|config| {
            config.limits.buffered_bytes = 400_000;
            config.limits.message_bytes = 50_000;
        });
        for _ in 0..10 {
            for call in unread_batch(&mut world, 10, accept) {
                let reply = Reply::text("x".repeat(40_000));
                let _ = world.server.respond(world.now, &call, Ok(reply));
                assert!(world.stats().usage.buffered_bytes <= 450_000);
            }
            let ping = Request::post(&rpc::ping(1)).by("light");
            assert_eq!(world.fetch(ping).status, 200);
        }
    }
}

#[test]
fn a_large_result_in_a_batch_waits_until_the_earlier_ones_are_read() {
    let mut world = World::new();
    let calls = unread_batch(&mut world, 3, "application/json, text/event-stream");
    let wire = *world.wires.keys().next().unwrap();
    let large = || Reply::text("x".repeat(1 << 20));
    let check = |world: &mut World, call: &Call| {
        let endpoint = world.server.endpoint();
        endpoint.check_room_for_response(world.now, call.id(), &large())
    };
    assert_eq!(check(&mut world, &calls[0]), Ok(()));
    world.reply(&calls[0], large());
    let before = world.stats().usage.buffered_bytes;
    for _ in 0..2 {
        assert_eq!(check(&mut world, &calls[1]), Err(SendError::Blocked));
        assert_eq!(world.stats().usage.buffered_bytes, before + (1 << 20));
    }
    world.stall(wire, false);
    assert!(
        world
            .events
            .iter()
            .any(|event| matches!(event, Event::Writable(_)))
    );
    assert_eq!(check(&mut world, &calls[1]), Ok(()));
}

#[test]
fn a_batch_that_takes_only_json_gets_errors_for_the_results_that_do_not_fit() {
    let mut world = World::with(|config| {
        config.limits.message_bytes = 10_000;
        config.limits.stream_window = 1000;
    });
    let batch: Value = (0..4).map(slow).collect();
    let wire = world.start(Request::post(&batch).header("Accept", "application/json"));
    for call in std::mem::take(&mut world.calls) {
        world.reply(&call, Reply::text("x".repeat(9000)));
    }
    let replies = world.seen(wire).json();
    assert!(replies[1].get("result").is_some());
    for refused in [&replies[2], &replies[3]] {
        assert!(
            refused["error"]["message"]
                .as_str()
                .unwrap()
                .contains("the call ran")
        );
    }
}
