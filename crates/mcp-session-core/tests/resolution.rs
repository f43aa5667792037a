//! Properties of resolution, used alone on a table whose IDs are not UUIDs.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use mcp_session_core::Dialect;
use mcp_session_core::resolution::{
    Carrier, Decision, Fallback, Fallbacks, Id, KnownSession, OpenStreams, Request, Resolution,
    SessionTable, client_address,
};
use mcp_session_core::server::SessionId;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

#[derive(Clone, Debug, Default)]
struct Http {
    method: &'static str,
    query: String,
    headers: Vec<(&'static str, String)>,
    in_body: Option<String>,
    in_params: Option<String>,
    is_initialize: bool,
    principal: Option<&'static str>,
    peer: Option<IpAddr>,
}

impl Http {
    fn new(method: &'static str) -> Self {
        Self {
            method,
            ..Self::default()
        }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    fn naming(mut self, carrier: Carrier, id: &str) -> Self {
        match carrier {
            Carrier::SessionHeader => return self.with("mcp-session-id", id),
            Carrier::ConnectionHeader => return self.with("x-connection-id", id),
            Carrier::Query => self.query = format!("other=1&session_id=&connection_id={id}"),
            Carrier::Body => self.in_body = Some(id.into()),
            _ => self.in_params = Some(id.into()),
        }
        self
    }
}

impl Request for Http {
    fn method(&self) -> &str {
        self.method
    }

    fn query(&self) -> &str {
        &self.query
    }

    fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.headers.iter().filter(move |(other, _)| *other == name);
        named.map(|(_, value)| value.as_str())
    }

    fn id_in_body(&self) -> Option<Cow<'_, str>> {
        self.in_body.as_deref().map(Cow::from)
    }

    fn id_in_params(&self) -> Option<Cow<'_, str>> {
        self.in_params.as_deref().map(Cow::from)
    }

    fn is_initialize(&self) -> bool {
        self.is_initialize
    }

    fn principal(&self) -> Option<&str> {
        self.principal
    }

    fn peer(&self) -> Option<IpAddr> {
        self.peer
    }
}

#[derive(Default)]
struct Table {
    sessions: BTreeMap<String, KnownSession<'static>>,
    open_streams: OpenStreams<String>,
}

impl SessionTable<String> for Table {
    fn get(&self, id: &String) -> Option<KnownSession<'_>> {
        self.sessions.get(id).copied()
    }

    fn open_streams(&self) -> &OpenStreams<String> {
        &self.open_streams
    }
}

impl Table {
    /// Opens an HTTP+SSE session as `get` would.
    fn open(&mut self, id: &str, get: &Http, is_initialized: bool) {
        let session = KnownSession {
            principal: get.principal,
            dialect: Dialect::HttpSse,
            is_initialized,
        };
        self.sessions.insert(id.into(), session);
        self.open_streams
            .insert(id.into(), get, Fallbacks::default());
    }

    fn resolve(
        &self,
        request: &Http,
        enabled: &[Fallback],
    ) -> (Decision<String>, Resolution<String>) {
        let mut resolution = Resolution::read(&Carrier::ALL, request).unwrap();
        let decision = resolution.decide(request, self, fallbacks(enabled));
        (decision, resolution)
    }

    fn decide(&self, request: &Http, enabled: &[Fallback]) -> Decision<String> {
        self.resolve(request, enabled).0
    }
}

fn fallbacks(enabled: &[Fallback]) -> Fallbacks<'_> {
    Fallbacks {
        enabled,
        trusted_proxies: &[],
    }
}

fn session(id: &str) -> Decision<String> {
    Decision::Session(id.into())
}

fn fresh(adopted: Option<&str>) -> Decision<String> {
    let adopted = adopted.map(String::from);
    Decision::OpenHttpSse { adopted }
}

/// One of a few clients, so that several often look alike.
fn client() -> impl Strategy<Value = Http> {
    let principal = select(vec![None, Some("ann"), Some("bob")]);
    let peer = prop::option::of((1..3u8).prop_map(|last| IpAddr::from([127, 0, 0, last])));
    (principal, peer, select(vec!["a", "b"])).prop_map(|(principal, peer, agent)| Http {
        principal,
        peer,
        ..Http::new("POST").with("user-agent", agent)
    })
}

proptest! {
    #[test]
    fn the_first_carrier_that_is_present_decides(
        id in "[A-Za-z0-9_-]{21}|[0-9a-f]{64}",
        carriers in subsequence(&Carrier::ALL[..5], 1..=5),
    ) {
        let mut table = Table::default();
        table.open(&id, &Http::new("GET"), true);
        let mut request = Http::new("POST").naming(carriers[0], &id);
        for &later in &carriers[1..] {
            request = request.naming(later, "another");
        }
        let (decision, resolution) = table.resolve(&request, &Fallback::ALL);
        prop_assert_eq!(decision, session(&id));
        prop_assert_eq!((resolution.carrier(), resolution.fallback()), (Some(carriers[0]), None));
        prop_assert_eq!(resolution.carriers_tried().last(), Some(&carriers[0]));
        prop_assert!(!resolution.to_string().contains(&id));
    }

    #[test]
    fn a_name_is_never_replaced_by_a_guess(name in "nobody|not visible|é", carrier in select(&Carrier::ALL[..5])) {
        let mut table = Table::default();
        table.open("only", &Http::new("GET"), true);
        let request = Http::new("POST").naming(carrier, &name);
        prop_assert_eq!(table.decide(&request, &Fallback::ALL), Decision::Unknown);
    }

    #[test]
    fn no_request_reaches_another_principals_session(owner in client(), caller in client(), is_named: bool) {
        let mut table = Table::default();
        table.open("id", &owner, true);
        let mut request = caller.with("cookie", "mcp_session=id");
        if is_named {
            request = request.naming(Carrier::Query, "id");
        }
        let is_reached = table.decide(&request, &Fallback::ALL) == session("id");
        prop_assert_eq!(is_reached, request.principal == owner.principal);
    }

    #[test]
    fn a_guess_picks_the_only_open_stream_that_fits(
        streams in prop::collection::vec((client(), any::<bool>()), 0..5),
        caller in client(),
        fallback in select(vec![Fallback::Principal, Fallback::Sole, Fallback::Peer]),
    ) {
        let mut table = Table::default();
        let mut fitting = Vec::new();
        for (number, (get, stays_open)) in streams.iter().enumerate() {
            let id = number.to_string();
            // A resume from elsewhere takes the place of the first stream.
            table.open(&id, &Http::new("GET"), true);
            table.open(&id, get, true);
            let fits = match fallback {
                Fallback::Principal => caller.principal.is_some(),
                Fallback::Peer => caller.peer.is_some() && (get.peer, &get.headers) == (caller.peer, &caller.headers),
                _ => true,
            };
            if !stays_open {
                table.open_streams.remove(&id);
            } else if fits && get.principal == caller.principal {
                fitting.push(id);
            }
        }
        let (decision, resolution) = table.resolve(&caller, &[Fallback::Adopt, fallback]);
        if let [only] = &fitting[..] {
            prop_assert_eq!(decision, session(only));
            prop_assert_eq!((resolution.carrier(), resolution.fallback()), (None, Some(fallback)));
        } else {
            prop_assert_eq!(decision, Decision::Unnamed);
        }
        prop_assert_eq!(table.decide(&caller, &[]), Decision::Unnamed);
    }
}

#[test]
fn only_a_post_is_guessed_and_an_initialize_only_for_a_session_that_has_had_none() {
    for is_initialized in [false, true] {
        let mut table = Table::default();
        table.open("id", &Http::new("GET"), is_initialized);
        let decide = |request: Http| table.decide(&request, &[Fallback::Sole]);
        assert_eq!(
            decide(Http::new("POST").with("mcp-session-id", "")),
            session("id")
        );
        assert_eq!(decide(Http::new("DELETE")), Decision::Unnamed);
        assert_eq!(decide(Http::new("GET")), fresh(None));
        let initialize = Http {
            is_initialize: true,
            ..Http::new("POST")
        };
        assert_eq!(decide(initialize) == session("id"), !is_initialized);
    }
}

#[test]
fn a_cookie_names_an_open_stream_if_it_stands_once() {
    let mut table = Table::default();
    table.open("one", &Http::new("GET"), true);
    table.open("two", &Http::new("GET"), true);
    table.open_streams.remove(&"two".into());
    let decide = |cookies| {
        table.decide(
            &Http::new("POST").with("cookie", cookies),
            &[Fallback::Cookie],
        )
    };
    assert_eq!(decide("a=b; mcp_session=one"), session("one"));
    assert_eq!(decide("mcp_session=two"), Decision::Unnamed);
    assert_eq!(
        decide("mcp_session=one; mcp_session=two"),
        Decision::Unnamed
    );

    let cookie = |enabled, proto| {
        let get = Http::new("GET").with("x-forwarded-proto", proto);
        fallbacks(enabled).cookie(&String::from("one"), &get)
    };
    let plain = "mcp_session=one; Path=/; HttpOnly; SameSite=Strict";
    assert_eq!(cookie(&[Fallback::Cookie], "http").unwrap(), plain);
    assert_eq!(
        cookie(&[Fallback::Cookie], "https").unwrap(),
        format!("{plain}; Secure")
    );
    assert_eq!(cookie(&[Fallback::Sole], "https"), None);
}

#[test]
fn a_get_for_no_live_session_opens_one_unless_it_has_the_header() {
    let mut table = Table::default();
    let anns = Http {
        principal: Some("ann"),
        ..Http::new("GET")
    };
    table.open("anns", &anns, true);
    let get = |carrier, id| Http::new("GET").naming(carrier, id);
    let adopting = |request: Http| table.decide(&request, &[Fallback::Adopt]);

    assert_eq!(
        adopting(get(Carrier::SessionHeader, "new")),
        Decision::Unknown
    );
    assert_eq!(adopting(get(Carrier::Query, "new")), fresh(Some("new")));
    assert_eq!(
        adopting(get(Carrier::Query, "a+b%2Fc=")),
        fresh(Some("a+b/c="))
    );
    assert_eq!(adopting(get(Carrier::Query, "anns")), fresh(None));
    assert_eq!(table.decide(&get(Carrier::Query, "new"), &[]), fresh(None));
    let in_header = get(Carrier::Query, "new").naming(Carrier::ConnectionHeader, "new");
    assert_eq!(adopting(in_header), fresh(None));
    let stale = Http {
        query: "sessionId=old&connection_id=new".into(),
        ..Http::new("GET")
    };
    assert_eq!(adopting(stale), fresh(None));

    let (_, resolution) = table.resolve(&get(Carrier::Query, "new"), &[Fallback::Adopt]);
    assert_eq!(resolution.carrier(), Some(Carrier::Query));
    let story =
        "by the fallback Adopt (tried [SessionHeader, ConnectionHeader, Query], then [Adopt])";
    assert_eq!(resolution.to_string(), story);
}

#[test]
fn a_pipe_cannot_be_named() {
    let mut table = Table::default();
    table.open("pipe", &Http::new("GET"), true);
    table.sessions.get_mut("pipe").unwrap().dialect = Dialect::Pipe;
    let request = Http::new("POST").naming(Carrier::SessionHeader, "pipe");
    assert_eq!(table.decide(&request, &[]), Decision::Unknown);
}

#[test]
fn a_query_that_names_two_sessions_is_refused() {
    let read = |query: &str| {
        let request = Http {
            query: query.into(),
            ..Http::new("POST")
        };
        Resolution::<String>::read(&Carrier::ALL, &request).map(|it| it.session())
    };
    assert_eq!(read("sessionId=a&sessionId=%61"), Ok(Some("a".into())));
    assert_eq!(read("sessionId=a%20b"), Ok(None));
    assert_eq!(read("sessionId=a+b"), Ok(Some("a+b".into())));
    let error = read("sessionId=a&sessionId=b").unwrap_err();
    assert_eq!(
        error.to_string(),
        "the query gives two values for `sessionId`"
    );
}

#[test]
fn a_cursor_names_a_session_only_on_a_get_and_only_where_ids_hold_one() {
    let id = SessionId::new([9; 16]);
    let named = |method, owner: &str| {
        let request = Http::new(method).with("last-event-id", &format!("{owner}.0.l1.3"));
        Resolution::<SessionId>::read(&Carrier::ALL, &request)
            .unwrap()
            .session()
    };
    assert_eq!(named("GET", &id.to_string()), Some(id));
    assert_eq!(named("POST", &id.to_string()), None);
    assert_eq!(named("GET", "00000007"), None);
    assert_eq!(String::in_cursor("anything"), None);
    assert_eq!(<SessionId as Id>::parse(&id.to_string()), Some(id));
}

#[test]
fn only_a_trusted_proxy_can_say_whose_request_it_is() {
    let [proxy, inner, client] = [1, 2, 3].map(|last| IpAddr::from([127, 0, 0, last]));
    let request = Http {
        peer: Some("::ffff:127.0.0.1".parse().unwrap()),
        ..Http::new("POST").with("x-forwarded-for", "127.0.0.9, 127.0.0.3, 127.0.0.2")
    };
    assert_eq!(client_address(&request, &[]), Some(proxy));
    assert_eq!(client_address(&request, &[proxy]), Some(inner));
    assert_eq!(client_address(&request, &[proxy, inner]), Some(client));
}

#[test]
fn what_a_host_leaves_out_of_a_request_is_absent() {
    struct Bare;
    impl Request for Bare {
        fn method(&self) -> &str {
            "POST"
        }

        fn query(&self) -> &str {
            ""
        }

        fn headers(&self, _: &str) -> impl Iterator<Item = &str> {
            std::iter::empty()
        }
    }
    assert!(Bare.id_in_body().is_none() && Bare.id_in_params().is_none());
    assert!(Bare.principal().is_none() && !Bare.is_initialize());
}

#[test]
fn a_fallback_is_named_in_any_case() {
    assert_eq!("peer".parse(), Ok(Fallback::Peer));
    assert!("everyone".parse::<Fallback>().is_err());
}

#[test]
fn the_debug_output_of_open_streams_is_only_their_number() {
    let streams = OpenStreams::<String>::default();
    assert_eq!(format!("{streams:?}"), "OpenStreams(0)");
}
