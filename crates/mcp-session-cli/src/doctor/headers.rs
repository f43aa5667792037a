//! Checks how the server treats `Accept` and `Origin`.

use mcp_session_core::Dialect;

use super::finding::Finding;
use super::probe::Probe;
use super::reply::Reply;
use super::request::JSON;
use super::session::Session;

/// No page can have this origin: the name is reserved by RFC 6761.
const FOREIGN_ORIGIN: &str = "https://doctor.invalid";

/// The fault, if the `Accept` that every client sends was refused.
pub(super) fn judge_usual_accept(first: &Reply) -> Option<Finding> {
    if first.status() != Some(406) {
        return None;
    }
    let finding = Finding::fault(
        "The `Accept` header that the specification requires is refused. A proxy probably replaces or drops it.",
        "Pass `Accept` unchanged, and serve `application/json, text/event-stream`.",
    );
    Some(finding.shown_by(first.evidence()))
}

pub(super) async fn accept(probe: &Probe, session: &Session) -> Finding {
    if session.dialect() == Dialect::HttpSse {
        return Finding::skipped("HTTP+SSE has no choice of response.");
    }
    let reordered = "text/event-stream, application/json;q=0.9";
    let reordered = session.ping().with("accept", reordered);
    let reordered = probe.ask_until_known(reordered).await;
    if reordered.status() == Some(406) {
        return Finding::warning(
            "A valid `Accept` header in another order is refused. The server probably compares it as text.",
            "Parse `Accept` as a list of media types.",
        )
        .shown_by(reordered.evidence());
    }
    if !reordered.is_success() {
        return Finding::inconclusive(reordered.evidence());
    }
    let json_only = session.ping().with("accept", JSON);
    let json_only = probe.ask_until_known(json_only).await;
    let finding = match json_only.status() {
        Some(406) => Finding::ok(
            "Clients that accept both forms are served. One that takes only JSON gets 406, which is allowed.",
        ),
        Some(200..300) if json_only.is_stream() => Finding::warning(
            "A client that takes only JSON gets an event stream, which it cannot read.",
            "Answer it with JSON, or with 406.",
        ),
        Some(200..300) => Finding::ok("Clients are served whether or not they accept a stream."),
        _ => return Finding::inconclusive(json_only.evidence()),
    };
    finding.shown_by(json_only.evidence())
}

pub(super) async fn origin(probe: &Probe, session: &Session) -> Finding {
    let request = session.ping().with("origin", FOREIGN_ORIGIN);
    let reply = probe.ask_until_known(request).await;
    let finding = match reply.status() {
        Some(403) => Finding::ok("A request from an unknown web page gets 403."),
        Some(200..300) => Finding::warning(
            "A request from an unknown web page is served. If the server is private and needs no login, any site that its user visits can reach it by DNS rebinding.",
            "Answer 403 to an `Origin` that you do not know (`allowed_origins`, `allowedOrigins`).",
        ),
        _ => return Finding::inconclusive(reply.evidence()),
    };
    finding.shown_by(reply.evidence())
}
