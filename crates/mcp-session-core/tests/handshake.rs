//! Properties of each half of the handshake, used alone.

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

/// The client's half, used alone.
#[cfg(feature = "client")]
mod client {
    use mcp_session_core::client::{Error, HttpError, Revision, ServerInfo, TokenError};
    use mcp_session_core::handshake::{ClientHandshake, ClientState};
    use mcp_session_core::{Dialect, Json, RpcError, Time, Version, json};
    use proptest::prelude::*;
    use proptest::sample::select;
    use ureq_proto::http::Response;

    use self::Outcome::*;
    use self::Revision::{Exactly, Newest, Prefer, PreferSession};

    const STATELESS: &str = "2026-07-28";
    const NOVEMBER: &str = "2025-11-25";
    const JUNE: &str = "2025-06-18";
    const MARCH: &str = "2025-03-26";
    const PREFER_JUNE: Revision = Prefer(Version::V2025_06_18);
    const ONLY_JUNE: Revision = Exactly(Version::V2025_06_18);
    const ONLY_STATELESS: Revision = Exactly(Version::V2026_07_28);

    /// How the message of one step went.
    #[derive(Clone, Copy, Debug)]
    enum Outcome {
        /// The result of `server/discover`.
        Lists(&'static [&'static str]),
        /// The result of `initialize`.
        Chooses(&'static str),
        /// The same, with a session ID.
        Issues(&'static str),
        Accepted,
        Status(u16),
        /// A 503 with `Retry-After`.
        Unavailable,
        Code(i64),
        /// Error -32022.
        Supports(&'static [&'static str]),
        Silence,
        Unreachable,
        NoToken,
        Exit,
    }

    fn refusal(status: u16, retry_after: Option<&str>) -> Error {
        let mut response = Response::builder().status(status);
        if let Some(seconds) = retry_after {
            response = response.header("retry-after", seconds);
        }
        let response = response.body(Vec::new()).unwrap();
        Error::Http(Box::new(HttpError::of(&response, Time::EPOCH)))
    }

    fn apply(handshake: &mut ClientHandshake, outcome: Outcome) {
        let outcome = match outcome {
            Lists(versions) => Ok(json!({ "supportedVersions": versions })),
            Chooses(version) => Ok(json!({ "protocolVersion": version })),
            Issues(version) => {
                handshake.handle_session_id();
                Ok(json!({ "protocolVersion": version }))
            }
            Accepted => Ok(json!({})),
            Status(status) => Err(refusal(status, None)),
            Unavailable => Err(refusal(503, Some("1"))),
            Code(code) => Err(Error::Rpc(RpcError::new(code, "no"))),
            Supports(versions) => {
                let error = RpcError::new(RpcError::UNSUPPORTED_VERSION, "no");
                Err(Error::Rpc(
                    error.with_data(json!({ "supported": versions })),
                ))
            }
            Silence => Err(Error::TimedOut),
            Unreachable => Err(Error::Unreachable("refused".into())),
            NoToken => Err(Error::Token(TokenError::new("denied"))),
            Exit => return handshake.handle_exit(),
        };
        match outcome {
            Ok(result) => handshake.handle_result(Json::new(&result.to_string()).unwrap()),
            Err(error) => handshake.handle_error(error),
        }
    }

    fn after(revision: Revision, outcomes: &[Outcome]) -> ClientHandshake {
        let mut handshake = ClientHandshake::new(revision);
        for outcome in outcomes {
            apply(&mut handshake, *outcome);
        }
        handshake
    }

    fn describe(handshake: &ClientHandshake) -> String {
        match handshake.state() {
            ClientState::Discovering => "discover".into(),
            ClientState::Initializing(version) => format!("initialize {version}"),
            ClientState::InitializingOverSse(version) => format!("sse {version}"),
            ClientState::Confirming(server) => format!("confirm {:?}", server.dialect()),
            ClientState::Done(server) => format!("{:?} {}", server.dialect(), server.version()),
            ClientState::Failed(_) => "failed".into(),
        }
    }

    /// Each row has the outcomes so far, and the state that they lead to.
    #[track_caller]
    fn check(revision: Revision, rows: &[(&[Outcome], &str)]) {
        for (outcomes, expected) in rows {
            let state = describe(&after(revision, outcomes));
            assert_eq!(state, *expected, "{revision:?} after {outcomes:?}");
        }
    }

    fn found(outcomes: &[Outcome]) -> ServerInfo {
        match after(Newest, outcomes).state() {
            ClientState::Done(server) => server.clone(),
            state => panic!("{state:?}"),
        }
    }

    #[test]
    fn the_revision_is_chosen_from_the_probes_list() {
        const ALL: Outcome = Lists(&["2099-01-01", MARCH, STATELESS, JUNE]);
        check(
            Newest,
            &[
                (&[], "discover"),
                (&[ALL], "Stateless 2026-07-28"),
                (&[Lists(&[MARCH, JUNE])], "initialize 2025-06-18"),
                (&[Lists(&["2099-01-01"])], "initialize 2025-11-25"),
                (&[Accepted], "initialize 2025-11-25"),
            ],
        );
        check(
            PreferSession,
            &[
                (&[Lists(&[STATELESS])], "Stateless 2026-07-28"),
                (&[ALL], "initialize 2025-06-18"),
                (&[ALL, Issues(JUNE)], "confirm Streamable"),
                (&[ALL, Issues(JUNE), Accepted], "Streamable 2025-06-18"),
                (&[ALL, Chooses(JUNE)], "Stateless 2026-07-28"),
                (&[ALL, Status(500)], "Stateless 2026-07-28"),
                (&[ALL, NoToken], "failed"),
            ],
        );
        check(
            ONLY_STATELESS,
            &[
                (&[ALL], "Stateless 2026-07-28"),
                (&[Lists(&[JUNE])], "failed"),
                (&[Status(400)], "failed"),
            ],
        );
    }

    #[test]
    fn the_server_chooses_among_the_revisions_that_the_client_allows() {
        check(
            PREFER_JUNE,
            &[
                (&[], "initialize 2025-06-18"),
                (&[Chooses(MARCH), Accepted], "Sessionless 2025-03-26"),
                (&[Chooses(STATELESS)], "discover"),
                (&[Chooses("2099-01-01")], "discover"),
                // The session ID of a failed step says nothing of a later one.
                (&[Issues(""), Silence, Chooses(JUNE)], "confirm Sessionless"),
            ],
        );
        check(
            ONLY_JUNE,
            &[
                (&[Issues(JUNE)], "confirm Streamable"),
                (&[Issues(MARCH)], "failed"),
                (&[Status(405)], "sse 2025-06-18"),
            ],
        );
    }

    #[test]
    fn a_refusal_leads_to_the_next_older_way_in() {
        const OLD: Outcome = Code(-32601);
        check(
            Newest,
            &[
                (&[OLD], "initialize 2025-11-25"),
                (&[OLD, Status(400)], "sse 2025-11-25"),
                (&[OLD, Status(404)], "sse 2025-11-25"),
                (&[OLD, Status(500)], "failed"),
                (&[OLD, OLD], "failed"),
                (&[OLD, Status(405), Chooses(MARCH)], "confirm HttpSse"),
                (&[OLD, Status(405), Status(405)], "failed"),
                (&[OLD, Issues(JUNE), Status(500)], "Streamable 2025-06-18"),
                (&[OLD, Issues(JUNE), Unreachable], "failed"),
                (&[Code(-32020)], "failed"),
                (&[Code(-32021)], "failed"),
                (&[Unreachable], "failed"),
                (&[Unavailable], "failed"),
                (&[Status(503)], "initialize 2025-11-25"),
            ],
        );
    }

    #[test]
    fn only_a_refusal_of_the_probe_may_be_a_gateways() {
        check(
            Newest,
            &[
                (&[Status(401)], "initialize 2025-11-25"),
                (&[Status(403)], "initialize 2025-11-25"),
                (&[Status(407)], "failed"),
                (&[Status(429)], "failed"),
                (&[Status(400), Status(401)], "failed"),
                (
                    &[Status(401), Supports(&[STATELESS]), Status(401)],
                    "failed",
                ),
            ],
        );
    }

    #[test]
    fn the_probe_is_returned_to_once() {
        const REFUSED: Outcome = Code(-32600);
        check(
            Newest,
            &[
                (&[Silence, REFUSED], "discover"),
                (&[Silence, Status(500)], "failed"),
                (&[Silence, REFUSED, Silence, REFUSED], "failed"),
                (&[Lists(&[JUNE]), REFUSED], "failed"),
            ],
        );
        check(
            PREFER_JUNE,
            &[
                (&[Status(400)], "discover"),
                (&[Status(400), Status(400)], "initialize 2025-06-18"),
                (&[Status(400), Status(400), Status(400)], "sse 2025-06-18"),
                (&[Exit, Lists(&[JUNE]), REFUSED], "failed"),
            ],
        );
        assert!(after(Newest, &[]).may_go_unanswered());
        assert!(!after(Newest, &[Silence]).may_go_unanswered());
        assert!(!after(Newest, &[Silence, REFUSED]).may_go_unanswered());
    }

    #[test]
    fn an_unsupported_version_error_is_chosen_from() {
        const BOTH: Outcome = Supports(&[MARCH, STATELESS]);
        const OLDER: Outcome = Supports(&[MARCH]);
        check(
            Newest,
            &[
                (&[OLDER], "initialize 2025-03-26"),
                (&[BOTH], "discover"),
                (&[BOTH, BOTH], "initialize 2025-03-26"),
                (&[Supports(&[])], "failed"),
                (&[OLDER, Supports(&[JUNE])], "failed"),
                (&[Status(400), Status(400), OLDER], "failed"),
            ],
        );
        check(
            PREFER_JUNE,
            &[
                (&[OLDER], "initialize 2025-03-26"),
                (&[Supports(&[JUNE])], "failed"),
            ],
        );
        check(ONLY_JUNE, &[(&[BOTH], "failed")]);
    }

    #[test]
    fn a_process_that_exits_gets_the_other_opening_once() {
        check(Newest, &[(&[Exit], "initialize 2025-11-25")]);
        check(PREFER_JUNE, &[(&[Exit], "discover")]);
        assert!(after(Newest, &[]).survives_exit());
        assert!(!after(Newest, &[Exit]).survives_exit());
        assert!(!after(ONLY_JUNE, &[]).survives_exit());
    }

    #[test]
    fn a_new_session_starts_with_the_step_that_worked() {
        for (outcomes, expected) in [
            (&[Lists(&[STATELESS])][..], "discover"),
            (&[Silence, Issues(JUNE), Accepted], "initialize 2025-06-18"),
            (
                &[Status(405), Status(405), Chooses(MARCH), Accepted],
                "sse 2025-03-26",
            ),
        ] {
            let handshake = ClientHandshake::again(Newest, &found(outcomes));
            assert_eq!(describe(&handshake), expected);
        }
        let forced = ClientHandshake::over_sse(Newest);
        assert_eq!(describe(&forced), "sse 2025-11-25");
    }

    #[test]
    fn the_error_is_the_most_telling_failure_and_names_its_step() {
        for (outcomes, expected) in [
            (&[Status(401), Status(500)][..], "server/discover: HTTP 401"),
            (&[Status(401), Status(403)], "initialize: HTTP 403"),
            (&[Status(400), Status(502)], "initialize: HTTP 502"),
            (&[NoToken], "cannot get a token: denied"),
            (
                &[Silence, Issues(JUNE), Unreachable],
                "cannot reach the server: refused (at notifications/initialized)",
            ),
            (
                &[Status(502), Status(405), Status(404)],
                "found no MCP server there; server/discover: HTTP 502; initialize: HTTP 405; \
                 HTTP+SSE: HTTP 404",
            ),
        ] {
            let handshake = after(Newest, outcomes);
            let ClientState::Failed(error) = handshake.state() else {
                panic!("{outcomes:?} did not fail")
            };
            assert_eq!(error.to_string(), expected);
        }
    }

    fn any_answer() -> impl Strategy<Value = Outcome> {
        let lists: Vec<&[&str]> = vec![&[], &[STATELESS], &[JUNE], &[STATELESS, NOVEMBER, MARCH]];
        let version = select(vec![STATELESS, NOVEMBER, JUNE, "2099-01-01"]);
        prop_oneof![
            select(lists.clone()).prop_map(Lists),
            select(lists).prop_map(Supports),
            version.clone().prop_map(Chooses),
            version.prop_map(Issues),
            select(vec![400, 401, 404, 429, 500]).prop_map(Status),
            select(vec![-32020, -32601]).prop_map(Code),
            select(vec![Accepted, Silence, Unavailable]),
        ]
    }

    proptest! {
        #[test]
        fn any_server_is_found_or_given_up_within_seven_steps(
            revision in select(vec![Newest, PreferSession, PREFER_JUNE, ONLY_JUNE, ONLY_STATELESS]),
            outcomes in prop::collection::vec(any_answer(), 7),
            late in any_answer(),
        ) {
            let mut handshake = after(revision, &outcomes);
            match handshake.state() {
                ClientState::Done(server) => {
                    let is_stateless = server.dialect() == Dialect::Stateless;
                    prop_assert_eq!(is_stateless, !server.version().has_handshake());
                    if let Exactly(pinned) = revision {
                        prop_assert_eq!(server.version(), pinned);
                    }
                }
                ClientState::Failed(error) => prop_assert!(!error.may_have_run()),
                state => prop_assert!(false, "it is still at {state:?}"),
            }
            let end = describe(&handshake);
            apply(&mut handshake, late);
            prop_assert_eq!(describe(&handshake), end);
        }
    }
}
