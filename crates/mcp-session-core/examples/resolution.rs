//! Finds sessions in a host's own table, whose IDs are nanoids.

use std::collections::BTreeSet;

use mcp_session_core::Dialect;
use mcp_session_core::resolution::{
    Carrier, Decision, Fallback, Fallbacks, KnownSession, OpenStreams, Request, Resolution,
    SessionTable,
};

struct Http {
    method: &'static str,
    query: &'static str,
}

impl Request for Http {
    fn method(&self) -> &str {
        self.method
    }

    fn query(&self) -> &str {
        self.query
    }

    fn headers(&self, _name: &str) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
}

#[derive(Default)]
struct Sessions {
    ids: BTreeSet<String>,
    open_streams: OpenStreams<String>,
}

impl SessionTable<String> for Sessions {
    fn get(&self, id: &String) -> Option<KnownSession<'_>> {
        self.ids.contains(id).then_some(KnownSession {
            principal: None,
            dialect: Dialect::HttpSse,
            is_initialized: true,
        })
    }

    fn open_streams(&self) -> &OpenStreams<String> {
        &self.open_streams
    }
}

const FALLBACKS: Fallbacks<'_> = Fallbacks {
    enabled: &[Fallback::Sole],
    trusted_proxies: &[],
};

fn post(sessions: &Sessions, query: &'static str) -> Decision<String> {
    let method = "POST";
    let request = Http { method, query };
    let mut resolution = Resolution::read(&Carrier::ALL, &request).expect("one ID at most");
    let decision = resolution.decide(&request, sessions, FALLBACKS);
    println!("?{query}: {resolution}");
    decision
}

fn main() {
    let id = String::from("V1StGXR8_Z5jdHi6B-myT");
    let get = Http {
        method: "GET",
        query: "",
    };
    let mut sessions = Sessions::default();
    sessions.ids.insert(id.clone());
    sessions.open_streams.insert(id.clone(), &get, FALLBACKS);

    let found = Decision::Session(id.clone());
    assert_eq!(post(&sessions, "sessionId=V1StGXR8_Z5jdHi6B-myT"), found);
    // A POST with no ID joins the only open stream, but a wrong ID is never replaced by a guess.
    assert_eq!(post(&sessions, ""), found);
    assert_eq!(post(&sessions, "sessionId=another"), Decision::Unknown);

    sessions.open_streams.remove(&id);
    assert_eq!(post(&sessions, ""), Decision::Unnamed);
}
