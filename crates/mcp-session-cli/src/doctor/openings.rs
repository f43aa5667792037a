//! Plays what real clients send first, up to their `tools/list`.

use mcp_session_core::{Dialect, Version, mask};
use serde_json::json;
use tokio::time::Instant;
use url::Url;

use super::events::{Event, Events};
use super::finding::Evidence;
use super::probe::{PATIENCE, Probe};
use super::reply::{Failure, Reply, seconds};
use super::request::Request;
use super::session::Session;

/// How far one client got.
pub(super) struct Opening {
    /// Present once the server has accepted the client, even if it refused a later request.
    pub(super) session: Option<Session>,
    /// The reply to the first request.
    pub(super) first: Reply,
    /// The stream of an HTTP+SSE session, which ends when this is dropped.
    pub(super) events: Option<Events>,
    pub(super) obstacle: Option<Obstacle>,
}

/// What stopped a client.
pub(super) enum Obstacle {
    /// The first request was not answered as the client expects.
    First,
    /// The same, for a later request.
    Later(Box<Reply>),
    /// A GET got no head, or a stream with no `endpoint` event.
    NoEndpoint(Evidence),
    /// The `endpoint` event leads to another origin, which clients refuse.
    ForeignEndpoint(Evidence),
}

impl Opening {
    fn refused(first: Reply, obstacle: Obstacle) -> Self {
        Self {
            session: None,
            first,
            events: None,
            obstacle: Some(obstacle),
        }
    }

    pub(super) fn got_in(&self) -> bool {
        self.obstacle.is_none()
    }

    /// The reply that stopped the client, or else the first.
    pub(super) fn last_reply(&self) -> &Reply {
        match &self.obstacle {
            Some(Obstacle::Later(reply)) => reply,
            _ => &self.first,
        }
    }

    pub(super) fn evidence(&self) -> Evidence {
        match &self.obstacle {
            Some(Obstacle::NoEndpoint(evidence) | Obstacle::ForeignEndpoint(evidence)) => {
                evidence.clone()
            }
            _ => self.last_reply().evidence(),
        }
    }
}

/// POSTs `initialize` to the URL as it was given, and keeps no cookies.
pub(super) async fn streamable(probe: &Probe, url: &Url, offer: Version) -> Opening {
    let mut session = Session::new(Dialect::Streamable, url);
    let first = probe.ask(session.initialize(offer)).await;
    let Some(version) = first.result().and_then(|it| it["protocolVersion"].as_str()) else {
        return Opening::refused(first, Obstacle::First);
    };
    let id = first.header("mcp-session-id");
    session.settle(&first.request().url, id, Some(version));

    let initialized = session.notification("notifications/initialized", json!({}));
    let mut last = probe.ask(initialized.clone()).await;
    if last.is_success() {
        last = probe.ask(session.request("tools/list", json!({}))).await;
    } else {
        // A client would stop here, but later checks need a session that is ready.
        probe.ask_until_known(initialized).await;
    }
    Opening {
        session: Some(session),
        first,
        events: None,
        obstacle: unless_answered(last),
    }
}

/// Sends `server/discover`, as a client of 2026-07-28 does.
pub(super) async fn stateless(probe: &Probe, url: &Url) -> Opening {
    let session = Session::new(Dialect::Stateless, url);
    let first = probe.ask(session.ping()).await;
    let versions = first
        .result()
        .and_then(|result| result["supportedVersions"].as_array());
    let wanted = json!(Version::V2026_07_28.as_str());
    if !versions.is_some_and(|versions| versions.contains(&wanted)) {
        return Opening::refused(first, Obstacle::First);
    }
    let last = probe.ask(session.request("tools/list", json!({}))).await;
    Opening {
        session: Some(session),
        first,
        events: None,
        obstacle: unless_answered(last),
    }
}

/// Opens a stream, waits for its `endpoint` event, POSTs there, and reads the responses from the stream.
pub(super) async fn http_sse(probe: &Probe, url: &Url) -> Opening {
    let started = Instant::now();
    let until = probe.after(PATIENCE);
    let mut first = probe.open(Request::listen(url), until).await;
    let evidence = first.evidence();
    if let Some(Failure::Silent(_)) = first.failure() {
        return Opening::refused(first, Obstacle::NoEndpoint(evidence));
    }
    let Some(mut events) = first.take_events() else {
        return Opening::refused(first, Obstacle::First);
    };
    let announced = read_endpoint(&mut events, until).await;
    let base = &first.request().url;
    let Some(endpoint) = announced
        .as_ref()
        .and_then(|it| base.join(it.data.trim()).ok())
    else {
        let seen = format!("no endpoint event in {}", seconds(started.elapsed()));
        return Opening::refused(first, Obstacle::NoEndpoint(evidence.then(seen)));
    };
    if endpoint.origin() != url.origin() {
        let seen = format!("endpoint: {}", mask::url(endpoint.as_str()));
        return Opening::refused(first, Obstacle::ForeignEndpoint(evidence.then(seen)));
    }

    let session = Session::new(Dialect::HttpSse, &endpoint);
    // Only a server that can resume this stream keeps the session after it closes. Others expect no DELETE.
    if announced.is_some_and(|event| event.id.is_some()) {
        probe.end_later(session.delete());
    }
    let initialize = session.initialize(Version::V2024_11_05);
    let mut last = ask_over(&mut events, probe, initialize).await;
    if last.result().is_some() {
        let initialized = session.notification("notifications/initialized", json!({}));
        probe.ask(initialized).await;
        let list = session.request("tools/list", json!({}));
        last = ask_over(&mut events, probe, list).await;
    }
    Opening {
        session: Some(session),
        first,
        events: Some(events),
        obstacle: unless_answered(last),
    }
}

async fn read_endpoint(events: &mut Events, until: Instant) -> Option<Event> {
    loop {
        let event = events.next(until).await.ok()?;
        if event.name == "endpoint" {
            return Some(event);
        }
    }
}

/// POSTs a request of an HTTP+SSE session, and reads its response from the session's stream.
async fn ask_over(events: &mut Events, probe: &Probe, request: Request) -> Reply {
    let id = request.id().cloned().unwrap_or_default();
    let mut reply = probe.ask(request).await;
    if reply.is_success() {
        let response = events.response_to(&id, probe.reply_deadline()).await;
        reply.set_response(response.unwrap_or_default());
    }
    reply
}

/// A server that has no tools says "method not found", and that stops no client.
fn unless_answered(reply: Reply) -> Option<Obstacle> {
    if reply.result().is_some() || reply.is_method_not_found() {
        None
    } else {
        Some(Obstacle::Later(Box::new(reply)))
    }
}
