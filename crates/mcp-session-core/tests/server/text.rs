//! Text that needs care on its way in or out.

use mcp_session_core::server::{Progress, Reply};
use serde_json::json;
use testkit::{Request, rpc};

use crate::world::World;

const SEPARATORS: &str = "a\u{85}b\u{2028}c\u{2029}";

#[test]
fn no_unicode_line_break_is_written_raw() {
    let mut world = World::with(|config| {
        config.server_info["title"] = SEPARATORS.into();
        config.instructions = Some(SEPARATORS.into());
    });
    let session = world.open_at(rpc::LATEST);
    let mut message = rpc::call(SEPARATORS, "slow", json!({}));
    message["params"]["_meta"]["progressToken"] = SEPARATORS.into();
    for request in [
        Request::post(&message).session(&session),
        Request::stateless(&message),
    ] {
        let (wire, call) = world.begin(request);
        let progress = Progress::new(1).message(SEPARATORS);
        world.server.progress(world.now, &call, progress).unwrap();
        let reply = Reply::structured(&json!({ SEPARATORS: SEPARATORS }));
        world.server.respond(world.now, &call, reply).unwrap();
        let response = world.seen(wire).last();
        assert_eq!(response["id"], SEPARATORS);
        assert_eq!(
            response["result"]["structuredContent"][SEPARATORS],
            SEPARATORS
        );
    }
    for wire in world.wires.values() {
        let text = str::from_utf8(&wire.received).unwrap();
        assert!(!text.contains(['\u{85}', '\u{2028}', '\u{2029}']), "{text}");
    }
}
