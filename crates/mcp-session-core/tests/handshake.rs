//! Properties of the server's half of the handshake, used alone.

use mcp_session_core::handshake::{
    AlreadyInitialized, Introduction, MissingVersion, Offer, ServerHandshake, ServerState,
    assumed_version, negotiate,
};
use mcp_session_core::{Dialect, Json, Version, json};
use proptest::prelude::*;
use proptest::sample::select;

fn handshake_version() -> impl Strategy<Value = Version> {
    select(&Version::ALL[1..])
}

proptest! {
    #[test]
    fn a_revision_with_a_handshake_is_granted(version in handshake_version()) {
        prop_assert_eq!(negotiate(version.as_str()), version);
    }

    #[test]
    fn any_other_offer_gets_the_newest_handshake(offered in "2026-07-28|20[3-9][0-9]-01-01|\\PC{0,9}") {
        prop_assert_eq!(negotiate(&offered), Version::V2025_11_25);
    }

    /// Each step is an `initialize` with its version, or else another request.
    #[test]
    fn the_state_follows_what_the_client_has_sent(
        dialect in select(vec![Dialect::Streamable, Dialect::HttpSse, Dialect::Pipe]),
        steps in prop::collection::vec(prop::option::of(handshake_version()), 0..8),
        header in handshake_version(),
    ) {
        let assumed = assumed_version(dialect);
        let mut handshake = ServerHandshake::new(dialect, assumed);
        let mut settled = None;
        let mut was_heard = false;
        for step in steps {
            match step {
                Some(_) if dialect == Dialect::Streamable && settled.is_some() => {
                    prop_assert_eq!(handshake.check_initialize(), Err(AlreadyInitialized));
                }
                Some(version) => {
                    prop_assert_eq!(handshake.check_initialize(), Ok(()));
                    handshake.handle_initialize(version);
                    settled = Some(version);
                }
                None => {
                    handshake.handle_request();
                    was_heard = true;
                }
            }
        }
        let expected = match (settled, was_heard) {
            (None, false) => ServerState::AwaitingInitialize,
            (None, true) => ServerState::Skipped,
            (Some(_), false) => ServerState::Unconfirmed,
            (Some(_), true) => ServerState::Established,
        };
        prop_assert_eq!(handshake.state(), expected);
        prop_assert_eq!(handshake.state().is_confirmed(), was_heard);
        prop_assert_eq!(handshake.version_for(Some(header)), settled.unwrap_or(header));
        prop_assert_eq!(handshake.version_for(None), settled.unwrap_or(assumed));
    }
}

#[test]
fn a_client_that_names_no_version_is_assumed_to_be_as_old_as_its_transport() {
    assert_eq!(assumed_version(Dialect::HttpSse), Version::V2024_11_05);
    assert_eq!(assumed_version(Dialect::Sessionless), Version::V2025_03_26);
}

#[test]
fn an_offer_keeps_objects_and_needs_only_a_version() {
    let read = |params| Offer::read(Json::new(params).unwrap());

    let whole = r#"{"protocolVersion":"2025-06-18","capabilities":{"a":1},"clientInfo":{"b":2}}"#;
    let whole = read(whole).unwrap();
    assert_eq!(whole.version, Version::V2025_06_18);
    assert_eq!(whole.capabilities.text(), r#"{"a":1}"#);
    assert_eq!(whole.client_info.map(Json::text), Some(r#"{"b":2}"#));

    let bare = read(r#"{"protocolVersion":"x","capabilities":[],"clientInfo":null}"#).unwrap();
    assert_eq!(bare.capabilities.text(), "{}");
    assert!(bare.client_info.is_none());

    assert_eq!(read(r#"{"protocolVersion":1}"#).err(), Some(MissingVersion));
}

#[test]
fn a_server_introduces_itself_in_the_form_of_each_era() {
    let introduction = Introduction {
        server_info: &json!({ "name": "s" }),
        capabilities: &Default::default(),
        instructions: Some("Be brief."),
    };
    let initialized = json!({
        "protocolVersion": "2025-06-18",
        "serverInfo": { "name": "s" },
        "capabilities": {},
        "instructions": "Be brief.",
    });
    assert_eq!(introduction.result(Version::V2025_06_18), initialized);

    let discovered = introduction.result(Version::V2026_07_28);
    assert_eq!(discovered["supportedVersions"][0], "2026-07-28");
    assert!(discovered.get("protocolVersion").is_none());
}
