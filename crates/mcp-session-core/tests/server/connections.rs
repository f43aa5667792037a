//! A connection's deadlines, and who gives way when connections or buffers run out.

use mcp_session_core::Time;
use mcp_session_core::server::{
    self as server, Action, Caller, Config, Connection, ConnectionId, Gate, Output, Reply, Step,
};
use serde_json::json;
use testkit::Request;
use testkit::rpc::{self, LATEST, text_of};

use crate::world::{TICK, World, seconds, slow};

fn ping() -> Request {
    Request::post(&rpc::ping(1))
}

impl World {
    /// Sends the head and the first `len` bytes of a call of 30,000 bytes. Gives the rest.
    fn upload(
        &mut self,
        request: impl Fn(Request) -> Request,
        len: usize,
    ) -> (ConnectionId, Vec<u8>) {
        let request = request(Request::post(&rpc::echo(1, &"x".repeat(30_000))));
        let wire = self.connect();
        self.feed(wire, request.head().as_bytes());
        self.feed(wire, &request.body[..len]);
        (wire, request.body[len..].to_vec())
    }

    fn count_closed(&mut self, wires: &[ConnectionId]) -> usize {
        wires.iter().filter(|&&wire| self.wire(wire).closed).count()
    }

    /// Sends a request, and leaves its hook unanswered.
    fn start_unanswered(&mut self, request: Request) -> ConnectionId {
        let wire = self.connect();
        self.server.handle_input(self.now, wire, &request.bytes());
        let action = self.server.poll(self.now);
        assert!(matches!(
            action,
            Some(Action::Authenticate(..) | Action::OtherPath(..))
        ));
        wire
    }

    fn connect_when_allowed(&mut self) -> ConnectionId {
        if !self.server.can_accept() {
            self.wait(seconds(1));
        }
        assert!(self.server.can_accept());
        self.connect()
    }
}

#[test]
fn a_hook_has_a_deadline_and_its_late_answer_serves_nobody() {
    for request in [ping(), Request::get().to("/health")] {
        let mut world = World::new();
        let wire = world.start_unanswered(request);
        world.wait(seconds(30) - TICK);
        assert!(world.wire(wire).received.is_empty());
        world.wait(TICK);
        world.seen(wire).assert_refused(503, "hook_timeout");
        assert!(world.wire(wire).closed);

        world.feed(wire, &Request::post(&slow(2)).bytes());
        world.server.identify(world.now, wire, Caller::new("alice"));
        world.run();
        world.assert_untouched();
    }
}

#[test]
fn input_that_waited_through_a_stop_is_read_before_deadlines_fire() {
    let mut world = World::new();
    let [session, abandoned] = [(); 2].map(|()| world.half_open(LATEST));
    let bytes = ping().bytes();
    let cuts = [0, 10, bytes.len() - 1];
    let wires = cuts.map(|cut| {
        let wire = world.connect();
        world.feed(wire, &bytes[..cut]);
        wire
    });
    let silent = world.connect();

    // The host wakes, and runs its timers before it looks at its sockets.
    world.now = world.now + seconds(65);
    world.run();
    for (wire, cut) in wires.into_iter().zip(cuts) {
        world.feed(wire, &bytes[cut..]);
        assert_eq!(world.seen(wire).status, 200);
    }
    assert_eq!(world.post(&session, &rpc::ping(1)).status, 200);

    world.wait(seconds(2));
    assert!(world.wire(silent).closed && !world.is_live(&abandoned));
    assert!(world.is_live(&session));
}

#[test]
fn stalled_uploads_cost_their_sender_and_not_a_light_user() {
    let by_principal: [fn(Request) -> Request; 2] = [|it| it.by("heavy"), |it| it.by("light")];
    let anonymous: [fn(Request) -> Request; 2] = [|it| it, |it| it];
    for ([heavy, light], light_ip) in [(by_principal, 1), (anonymous, 2)] {
        let mut world = World::with(|config| config.limits.buffered_bytes = 300_000);
        world.peer = ([127, 0, 0, light_ip], 1).into();
        // It is the oldest, the slowest and the largest.
        let (light_upload, rest) = world.upload(light, 29_000);

        world.peer = ([127, 0, 0, 1], 1).into();
        let stalled = Vec::from_iter((0..52).map(|_| world.upload(heavy, 20_000).0));
        assert_eq!(world.count_closed(&stalled), 52 - 12);
        world.seen(stalled[0]).assert_refused(503, "buffered_bytes");

        world.peer = ([127, 0, 0, light_ip], 1).into();
        let opened = world.fetch(light(Request::post(&rpc::initialize(LATEST))));
        assert_eq!(opened.status, 200);
        world.feed(light_upload, &rest);
        assert_eq!(text_of(&world.seen(light_upload).json()).len(), 30_000);
    }
}

#[test]
fn among_one_holders_uploads_the_slowest_gives_way() {
    let mut world = World::with(|config| config.limits.buffered_bytes = 40_000);
    let (moving, rest) = world.upload(|it| it, 10_000);
    let (stalled, _) = world.upload(|it| it, 10_000);
    for piece in rest.chunks(1000) {
        world.feed(moving, piece);
    }
    world.seen(stalled).assert_refused(503, "buffered_bytes");
    assert_eq!(world.seen(moving).status, 200);
}

#[test]
fn one_user_can_fill_nearly_the_whole_buffer_budget() {
    let mut world = World::with(|config| config.limits.buffered_bytes = 300_000);
    let uploads = Vec::from_iter((0..14).map(|_| world.upload(|it| it, 20_000).0));
    assert_eq!(world.count_closed(&uploads), 0);
}

#[test]
fn output_that_nobody_reads_gives_way_too() {
    let mut world = World::with(|config| config.limits.buffered_bytes = 300_000);
    let mut unread = Vec::new();
    for id in 0..14 {
        let (wire, call) = world.begin(Request::stateless(&slow(id)).by("heavy"));
        world.stall(wire, true);
        world.reply(&call, Reply::text("x".repeat(20_000)));
        unread.push(wire);
    }
    // A reader first gets a little time.
    assert_eq!(world.count_closed(&unread), 0);
    world.wait(seconds(1));
    let (upload, rest) = world.upload(|it| it.by("light"), 29_000);
    world.feed(upload, &rest);
    assert_eq!(world.seen(upload).status, 200);
    assert_eq!(world.count_closed(&unread), 2);
}

#[test]
fn a_server_that_stays_full_closes_an_idle_connection_before_a_busy_one() {
    let mut world = World::with(|config| config.limits.connections = 3);
    let (busy, _) = world.begin(Request::stateless(&slow(1)));
    let idle = [world.connect(), world.connect()];
    world.wait(seconds(1) - TICK);
    assert!(!world.server.can_accept());
    world.wait(TICK);
    assert!(world.server.can_accept());

    assert_eq!(world.fetch(ping()).status, 200);
    assert!(world.wire(idle[0]).closed);
    assert_eq!(world.count_closed(&[busy, idle[1]]), 0);
}

#[test]
fn a_principal_that_holds_every_connection_gives_one_up_to_another() {
    let mut world = World::with(|config| config.limits.connections = 8);
    let (light, _) = world.begin(Request::stateless(&slow(0)).by("light"));
    let mut heavy = Vec::new();
    for id in 1..=30 {
        let wire = world.connect_when_allowed();
        world.feed(wire, &Request::stateless(&slow(id)).by("heavy").bytes());
        heavy.push(wire);
    }
    assert_eq!(world.count_closed(&heavy), 30 - 7);

    let wire = world.connect_when_allowed();
    world.feed(wire, &ping().by("light").bytes());
    assert_eq!(world.seen(wire).status, 200);
    assert!(!world.wire(light).closed);
}

#[test]
fn an_address_that_holds_every_connection_is_itself_turned_away() {
    let mut world = World::with(|config| config.limits.connections = 4);
    let busy = [0, 1, 2, 3].map(|id| world.begin(Request::stateless(&slow(id))).0);
    let one_more = world.connect_when_allowed();
    world
        .seen(one_more)
        .assert_refused(503, "limits.connections");
    assert_eq!(world.count_closed(&busy), 0);

    world.peer = ([127, 0, 0, 2], 1).into();
    assert_eq!(world.fetch(ping()).status, 200);
    assert_eq!(world.count_closed(&busy), 1);
}

#[test]
fn a_shutdown_ends_calls_and_then_connections_at_their_deadlines() {
    let mut world = World::new();
    let (running, _) = world.begin(Request::post(&slow(1)));
    let (unread, call) = world.begin(Request::post(&slow(2)));
    world.stall(unread, true);
    world.finish(&call);
    let idle = world.start(ping());

    world.server.shut_down(world.now);
    world.run();
    assert!(world.wire(idle).closed);
    world.wait(seconds(30) - TICK);
    assert_eq!(world.count_closed(&[running, unread]), 0);
    world.wait(TICK);
    assert_ne!(world.seen(running).last()["error"], json!(null));
    assert!(!world.wire(unread).closed && !world.server.can_accept());
    world.wait(seconds(1));
    assert_eq!(world.count_closed(&[running, unread]), 2);
}

#[test]
fn a_response_that_ends_short_of_its_length_closes_the_connection() {
    let now = Time::EPOCH;
    let gate = Gate::new(Config::new("test", "1"), [0; 32]);
    for (sent, stays_open) in [("whole", true), ("who", false)] {
        let mut connection = Connection::new(now, None);
        connection.receive(now, &ping().bytes());
        connection.step(now, &gate);
        connection.identify(now, &gate, Caller::default());
        assert!(matches!(connection.step(now, &gate), Step::Admitted(_)));

        let response = server::Response::new(200).body("text/plain", "whole");
        let mut head = Some(response.into_parts().0);
        assert!(connection.pull(now, |out| match head.take() {
            Some(head) => Output::Head(head),
            None => {
                out.extend_from_slice(sent.as_bytes());
                Output::End
            }
        }));
        connection.handle_written(now, usize::MAX);
        let is_open = matches!(connection.step(now, &gate), Step::Read);
        assert_eq!(is_open, stays_open);
    }
}

#[test]
fn a_small_request_that_arrives_in_pieces_never_gives_way() {
    let mut world = World::with(|config| config.limits.buffered_bytes = 1000);
    let (small, _) = world.upload(|it| it, 4000);
    let (large, _) = world.upload(|it| it, 5000);
    assert!(!world.wire(small).closed && world.wire(large).closed);
}
