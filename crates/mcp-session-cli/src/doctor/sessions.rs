//! Checks that a session is known while it lasts, and only then.

use mcp_session_core::Dialect;
use mcp_session_core::server::SessionId;

use super::clients::Clients;
use super::finding::{Check, Finding};
use super::openings::Opening;
use super::probe::Probe;
use super::reply::Reply;
use super::report::Findings;
use super::session::Session;

/// A balancer that picks one of two replicas at random passes this many by chance once in 4,096 runs.
const PINGS: usize = 12;

pub(super) const UNTIL_AFFINITY_IS_MENDED: &str =
    "Results are down to chance until affinity is mended.";
const PASS_THE_HEADER: &str = "Let every proxy, CDN and API gateway on the way pass `Mcp-Session-Id`, in requests and in responses.";

/// Checks affinity, the session header, and the reply for an unknown session.
pub(super) async fn check(probe: &Probe, clients: &Clients, findings: &mut Findings) {
    let streamable = clients.streamable();
    if let Some(opening) = streamable
        && let Some(session) = &opening.session
    {
        if session.has_id() {
            return check_issued(probe, opening, session, findings).await;
        }
        findings.add(Check::SessionHeader, judge_unissued(opening));
    }
    if let Some(session) = &clients.http_sse.session
        && !findings.is_fault(Check::SessionHeader)
    {
        let pings = Pings::send(probe, session).await;
        // An `endpoint` URL that never works is a wrong path, which the opening reports.
        if !pings.served.is_empty() {
            let finding = judge_affinity(probe, &clients.http_sse, session, &pings).await;
            findings.add(Check::Affinity, finding);
        }
    }
    for check in [
        Check::Affinity,
        Check::SessionHeader,
        Check::UnknownSession,
        Check::Delete,
    ] {
        findings.add(check, Finding::skipped("No `Mcp-Session-Id` was issued."));
    }
}

async fn check_issued(
    probe: &Probe,
    opening: &Opening,
    session: &Session,
    findings: &mut Findings,
) {
    let pings = Pings::send(probe, session).await;
    let made_up = session.ping().with("mcp-session-id", &made_up_id());
    let made_up = probe.ask(made_up).await;

    let header = judge_header(probe, session, &pings, &made_up).await;
    findings.add(Check::SessionHeader, header);
    if findings.is_fault(Check::SessionHeader) {
        for check in [Check::Affinity, Check::UnknownSession, Check::Delete] {
            let why = "The session's ID does not reach the server.";
            findings.add(check, Finding::skipped(why));
        }
        return;
    }
    let affinity = judge_affinity(probe, opening, session, &pings).await;
    findings.add(Check::Affinity, affinity);
    findings.add(Check::UnknownSession, judge_unknown(&made_up));
}

/// It is random, so that it cannot be another user's.
fn made_up_id() -> String {
    let mut random = [0; 16];
    getrandom::fill(&mut random).expect("the operating system gives no entropy");
    SessionId::new(random).to_string()
}

/// The replies to a series of pings in one session.
#[derive(Default)]
struct Pings {
    served: Vec<Reply>,
    denied: Vec<Reply>,
    /// A reply of another kind, which ended the series.
    other: Option<Reply>,
}

impl Pings {
    async fn send(probe: &Probe, session: &Session) -> Self {
        let mut pings = Self::default();
        for _ in 0..PINGS {
            let reply = probe.ask(session.ping()).await;
            if reply.is_success() || reply.is_method_not_found() {
                pings.served.push(reply);
            } else if reply.denies_session() {
                pings.denied.push(reply);
            } else {
                pings.other = Some(reply);
                break;
            }
        }
        pings
    }
}

/// A server that issued no ID, and then asks for one, did issue one that was lost on the way.
fn judge_unissued(opening: &Opening) -> Finding {
    let next = opening.last_reply();
    let asks_for_one = next.error_message().to_lowercase().contains("session");
    if next.denies_session() && asks_for_one {
        let message = "The server asks for a session ID, but none came with its reply to `initialize`. A proxy probably strips the header from responses.";
        return Finding::fault(message, PASS_THE_HEADER)
            .shown_by(opening.first.evidence())
            .shown_by(next.evidence());
    }
    Finding::skipped("No `Mcp-Session-Id` was issued.")
}

async fn judge_header(probe: &Probe, session: &Session, pings: &Pings, made_up: &Reply) -> Finding {
    if made_up.is_success() {
        let message = "A session is issued, but a request with a made-up ID is served too. A proxy probably strips the header from requests, or else the server ignores it.";
        return Finding::fault(message, PASS_THE_HEADER).shown_by(made_up.evidence());
    }
    if let Some(served) = pings.served.first() {
        return Finding::ok("The issued ID is served, and a made-up one is not.")
            .shown_by(served.evidence());
    }
    let Some(denied) = pings.denied.first() else {
        return Finding::inconclusive(made_up.evidence());
    };
    // A server that requires the header says 400 if it is missing, and 404 if it names no session.
    let without = probe.ask(session.ping().without("mcp-session-id")).await;
    let is_same =
        without.status() == denied.status() && without.error_message() == denied.error_message();
    if is_same && denied.status() == Some(400) {
        let message = "Every request with the issued ID is refused just like one with no ID. A proxy probably strips the header from requests.";
        return Finding::fault(message, PASS_THE_HEADER)
            .shown_by(denied.evidence())
            .shown_by(without.evidence());
    }
    Finding::inconclusive(denied.evidence())
}

async fn judge_affinity(
    probe: &Probe,
    opening: &Opening,
    session: &Session,
    pings: &Pings,
) -> Finding {
    let Some(denied) = pings.denied.first() else {
        if let Some(other) = &pings.other {
            return Finding::inconclusive(other.evidence());
        }
        return Finding::ok(format!(
            "The session was known on {PINGS} new connections with no cookies."
        ));
    };
    let cause = if cookies_help(probe, opening, session).await {
        "With the balancer's cookie it was known every time, but Cursor and the TypeScript SDK keep no cookies."
    } else if pings.served.is_empty() {
        "Each request probably reaches a new process, or the server does not keep its sessions."
    } else {
        "Requests probably reach several replicas or workers, and only one of them has the session."
    };
    let message = format!(
        "A session that was just issued was unknown on {} of {} requests. {cause}",
        pings.denied.len(),
        pings.denied.len() + pings.served.len(),
    );
    let fix = match session.dialect() {
        Dialect::HttpSse => "Run one replica, or move to Streamable HTTP without sessions.",
        _ => {
            "Issue no sessions (`stateless_http=True` in Python, no `sessionIdGenerator` in TypeScript), keep them in a shared store, or run one replica."
        }
    };
    Finding::fault(message, fix)
        .shown_by(opening.first.evidence())
        .shown_by(denied.evidence())
}

/// Whether the opening set cookies that keep the session known.
async fn cookies_help(probe: &Probe, opening: &Opening, session: &Session) -> bool {
    let cookies: Vec<_> = opening
        .first
        .headers()
        .filter(|(name, _)| *name == "set-cookie")
        .filter_map(|(_, value)| value.split(';').next())
        .collect();
    if cookies.is_empty() {
        return false;
    }
    for _ in 0..PINGS / 2 {
        let ping = session.ping().with("cookie", &cookies.join("; "));
        if !probe.ask(ping).await.is_success() {
            return false;
        }
    }
    true
}

fn judge_unknown(made_up: &Reply) -> Finding {
    let finding = match made_up.status() {
        Some(404) => Finding::ok("An unknown session gets 404."),
        None | Some(429) => return Finding::inconclusive(made_up.evidence()),
        Some(_) => Finding::warning(
            "An unknown session does not get 404. Only that status tells clients to start a new session, so after a restart they stay broken.",
            "Answer 404 when `Mcp-Session-Id` names no live session.",
        ),
    };
    finding.shown_by(made_up.evidence())
}

/// Ends the session, and checks that it is gone.
pub(super) async fn delete(probe: &Probe, session: &Session) -> Finding {
    let deleted = probe.ask_until_known(session.delete()).await;
    match deleted.status() {
        Some(200..300) => {}
        Some(405) => {
            return Finding::ok("The server does not let clients end sessions, which is allowed.")
                .shown_by(deleted.evidence());
        }
        None | Some(429) => return Finding::inconclusive(deleted.evidence()),
        Some(_) => {
            let message = "DELETE is refused, so sessions stay until they expire. A proxy may allow only GET and POST.";
            let fix = "Let DELETE reach the server, and end the session there, or answer 405.";
            return Finding::warning(message, fix).shown_by(deleted.evidence());
        }
    }
    let after = probe.ask(session.ping()).await;
    let finding = if after.is_success() {
        Finding::warning(
            "A session is still served after DELETE, so it outlives its client.",
            "Forget the session on DELETE, and answer 404 from then on.",
        )
    } else if after.denies_session() {
        Finding::ok("DELETE ends the session.")
    } else {
        return Finding::inconclusive(after.evidence());
    };
    finding
        .shown_by(deleted.evidence())
        .shown_by(after.evidence())
}
