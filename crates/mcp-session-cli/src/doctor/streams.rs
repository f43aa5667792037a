//! Chooses which of the server's streams to watch.

use serde_json::json;

use super::clients::Clients;
use super::finding::{Check, Finding};
use super::openings::Obstacle;
use super::probe::Probe;
use super::quiet::{self, Kind, STOP_BUFFERING, Suspect, Watch};
use super::report::Findings;

/// Watches the listen stream and a subscription at the same time, where the server has them.
pub(super) async fn watch<'a>(
    probe: &'a Probe,
    clients: &Clients,
    can_listen: bool,
    watch: Watch,
) -> (Findings, Vec<Suspect<'a>>) {
    let session = clients.streamable().and_then(|it| it.session.as_ref());
    let listen = match session {
        Some(session) if can_listen => Some(session.listen()),
        _ => None,
    };
    let subscribe = clients.stateless.session.as_ref().map(|session| {
        let params = json!({"notifications": {"toolsListChanged": true}});
        session.request("subscriptions/listen", params)
    });
    let watch_one = async |request, kind| {
        let mut findings = Findings::default();
        let suspect = match request {
            Some(request) => quiet::open(probe, request, kind, watch, &mut findings).await,
            None => None,
        };
        (findings, suspect)
    };
    let ((mut findings, listen), (more_findings, subscription)) = tokio::join!(
        watch_one(listen, Kind::Listen),
        watch_one(subscribe, Kind::Subscription),
    );
    findings.merge(more_findings);
    (findings, listen.into_iter().chain(subscription).collect())
}

/// For a server that speaks only HTTP+SSE, whose one stream is already open or has failed to.
pub(super) async fn watch_http_sse(
    probe: &Probe,
    clients: &mut Clients,
    watch: Watch,
    findings: &mut Findings,
) {
    let is_refused = matches!(clients.sdk.first.status(), Some(400..500));
    let opening = &mut clients.http_sse;
    if let Some(events) = &mut opening.events {
        let evidence = opening.first.evidence();
        quiet::keep_watching(probe, events, evidence, watch, findings).await;
    } else if let Some(Obstacle::NoEndpoint(evidence)) = &opening.obstacle
        && is_refused
    {
        let message = "A POST is refused at once, but the stream's `endpoint` event never comes, so clients wait for ever. A proxy probably buffers the response.";
        let finding = Finding::fault(message, STOP_BUFFERING).shown_by(evidence.clone());
        findings.add(Check::Buffering, finding);
    }
}
