//! Which back end serves a request, and which one ends.

use std::time::Duration;

use mcp_session_core::relay::{BackendId, Placement, Pool, Requester, Scope};
use mcp_session_core::server::Holder;
use mcp_session_core::{Time, Value, json};

use crate::world::*;

const IDLE: Duration = Duration::from_secs(60);

struct World(Pool<&'static str, Pipe>);

impl World {
    fn new(capacity: usize) -> Self {
        Self(Pool::new(capacity, IDLE))
    }

    fn place(&mut self, user: &str, scope: &Scope, params: &Value) -> Placement {
        let requester = Requester {
            principal: Some(user.into()),
            scope: scope.clone(),
        };
        with_request(params, |request| {
            self.0
                .place(START, &requester, &Holder::Principal(user.into()), request)
        })
    }

    /// Opens a back end, and gives it with the one that it replaces.
    #[track_caller]
    fn open(
        &mut self,
        user: &str,
        scope: &Scope,
        params: &Value,
    ) -> (BackendId, Option<BackendId>) {
        let Placement::Open { id, replaces } = self.place(user, scope, params) else {
            panic!("no back end is opened");
        };
        self.0.opened(id, open(scope));
        (id, replaces)
    }

    fn run(&mut self, id: BackendId, params: &Value) {
        call(self.0.translator(id).unwrap(), "running", params);
    }
}

#[test]
fn a_client_that_can_be_asked_does_not_share_an_older_server() {
    let (mut world, able) = (World::new(2), stateless(json!({"sampling": {}})));
    let (first, _) = world.open("ann", &shared(), &able);
    assert_eq!(
        world.place("ann", &shared(), &able),
        Placement::Ready(first)
    );
    world.run(first, &able);
    let (second, _) = world.open("ann", &shared(), &able);
    world.run(second, &able);
    assert_eq!(world.place("ann", &shared(), &able), Placement::Busy);

    // The cancelled call may still ask, so its process serves nobody else.
    world.0.translator(first).unwrap().cancel(&"running", None);
    assert_eq!(world.open("ann", &shared(), &able).1, Some(first));
}

#[test]
fn an_older_server_serves_only_clients_like_the_one_that_it_met() {
    let mut world = World::new(4);
    let plain = stateless(json!({}));
    let (first, _) = world.open("ann", &shared(), &plain);
    world.run(first, &plain);
    assert_eq!(
        world.place("ann", &shared(), &plain),
        Placement::Ready(first)
    );
    assert_ne!(
        world
            .open("ann", &shared(), &stateless(json!({"experimental": {}})))
            .0,
        first
    );
}

#[test]
fn requests_wait_for_the_back_end_that_is_opening() {
    let (mut world, plain) = (World::new(4), stateless(json!({})));
    let Placement::Open { id, .. } = world.place("ann", &shared(), &plain) else {
        panic!("no back end is opened");
    };
    assert_eq!(
        world.place("ann", &shared(), &plain),
        Placement::Opening(id)
    );
}

#[test]
fn a_heavy_user_never_takes_a_light_users_back_end() {
    let (mut world, params) = (World::new(3), json!({}));
    let (light, _) = world.open("light", &session(0), &params);
    for number in 1..50 {
        let (id, replaces) = world.open("heavy", &session(number), &params);
        world
            .0
            .touch(START + Duration::from_secs(number.into()), id);
        assert_eq!(replaces.is_some(), number > 2);
        assert!(world.0.is_serving(light));
        if let Some(replaced) = replaces {
            world.0.remove(replaced);
        }
    }
}

#[test]
fn a_back_end_that_is_ending_keeps_its_place_until_it_is_gone() {
    let (mut world, params) = (World::new(1), json!({}));
    let (first, _) = world.open("ann", &session(1), &params);
    world.0.end(first);
    let (second, replaces) = world.open("ann", &session(2), &params);
    assert_eq!(replaces, Some(first));
    world.run(second, &params);
    assert_eq!(world.place("bob", &session(3), &params), Placement::Full);
}

#[test]
fn only_a_back_end_with_no_call_and_no_listener_times_out() {
    let (mut world, params) = (World::new(3), json!({}));
    let [idle, busy, listening] =
        [1, 2, 3].map(|number| world.open("ann", &session(number), &params).0);
    world.run(busy, &params);
    world.0.translator(listening).unwrap().set_listener(true);
    let mut is_serving_at = |now: Time, id| {
        world.0.check_idle(now, id);
        world.0.is_serving(id)
    };
    assert!(is_serving_at(START + IDLE / 2, idle));
    assert_eq!(
        [idle, busy, listening].map(|id| is_serving_at(START + IDLE, id)),
        [false, true, true]
    );
    assert_eq!(world.0.idle_deadline(busy), START + 2 * IDLE);
}
