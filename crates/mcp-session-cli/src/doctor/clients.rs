//! Which clients would get in, and why the others would not.

use mcp_session_core::{RpcError, Version};
use url::Url;

use super::finding::{Check, Finding};
use super::openings::{self, Obstacle, Opening};
use super::probe::Probe;
use super::reply::{Failure, Reply};
use super::report::Findings;
use super::session::Session;
use super::sessions::UNTIL_AFFINITY_IS_MENDED;

const PUT_SERVE_IN_FRONT: &str =
    "If you have such users, run `mcp-session serve URL` in front: it speaks every dialect.";

/// The openings of the four kinds of client.
pub(super) struct Clients {
    pub(super) sdk: Opening,
    pub(super) cursor: Opening,
    pub(super) http_sse: Opening,
    pub(super) stateless: Opening,
}

impl Clients {
    /// Plays the openings that follow the current SDK's.
    pub(super) async fn play(probe: &Probe, url: &Url, sdk: Opening) -> Self {
        let (cursor, http_sse, stateless) = tokio::join!(
            openings::streamable(probe, url, Version::V2025_06_18),
            openings::http_sse(probe, url),
            openings::stateless(probe, url),
        );
        Self {
            sdk,
            cursor,
            http_sse,
            stateless,
        }
    }

    fn all(&self) -> [&Opening; 4] {
        [&self.sdk, &self.cursor, &self.stateless, &self.http_sse]
    }

    /// The opening of Streamable HTTP that the server accepted.
    pub(super) fn streamable(&self) -> Option<&Opening> {
        let openings = [&self.sdk, &self.cursor];
        openings.into_iter().find(|it| it.session.is_some())
    }

    /// The session that suits a check of any dialect best.
    pub(super) fn any_session(&self) -> Option<&Session> {
        self.all().into_iter().find_map(|it| it.session.as_ref())
    }

    pub(super) fn any_got_a_reply(&self) -> bool {
        self.all().into_iter().any(|it| it.first.status().is_some())
    }

    /// Comes last, so that a fault that another check has explained is not reported twice.
    pub(super) fn judge(&self, findings: &mut Findings) {
        findings.add(Check::Endpoint, self.judge_endpoint(findings));
        let is_turned_away = |opening: &Opening| opening.session.is_none();
        if self.all().into_iter().all(is_turned_away) {
            return;
        }
        // Cursor tries HTTP+SSE when its POST is refused.
        let falls_back = matches!(self.cursor.first.status(), Some(400..500));
        let cursor = if falls_back && self.http_sse.session.is_some() {
            &self.http_sse
        } else {
            &self.cursor
        };
        for (check, client, opening) in [
            (Check::ClientCursor, "Cursor", cursor),
            (Check::ClientHttpSse, "An HTTP+SSE client", &self.http_sse),
            (Check::ClientSdk, "A current SDK", &self.sdk),
        ] {
            // An opening can get through by luck, and the client would still fail soon after.
            let is_doomed = opening.session.is_some() && findings.is_fault(Check::Affinity);
            let finding = if is_doomed {
                Finding::skipped(UNTIL_AFFINITY_IS_MENDED)
            } else {
                self.judge_client(client, opening, findings)
            };
            findings.add(check, finding);
        }
        let client = "A client that speaks only 2026-07-28";
        let finding = self.judge_client(client, &self.stateless, findings);
        findings.add(Check::ClientStateless, finding);
    }

    fn judge_endpoint(&self, findings: &Findings) -> Finding {
        if let Some(opening) = self.all().into_iter().find(|it| it.got_in()) {
            return Finding::ok("An MCP server answers here.").shown_by(opening.evidence());
        }
        if findings.has_fault() {
            return Finding::skipped("No client got in, because of the fault that is reported.");
        }
        let got_furthest = |opening: &&Opening| !matches!(opening.obstacle, Some(Obstacle::First));
        let opening = self.all().into_iter().find(got_furthest);
        let opening = opening.unwrap_or(&self.sdk);
        let (cause, fix) = explain(opening).unwrap_or((
            "No MCP server answers at this path.",
            "Check the path, which is usually /mcp or /sse, and any prefix that a proxy adds or removes.",
        ));
        Finding::fault(format!("No client gets in. {cause}"), fix).shown_by(opening.evidence())
    }

    fn judge_client(&self, client: &str, opening: &Opening, findings: &Findings) -> Finding {
        let evidence = opening.evidence();
        let explained_by = match &opening.obstacle {
            None => return Finding::ok(format!("{client} gets in.")).shown_by(evidence),
            Some(Obstacle::NoEndpoint(_)) => Some((Check::Buffering, "buffering")),
            Some(Obstacle::Later(reply)) if reply.denies_session() => {
                Some((Check::SessionHeader, "session-header"))
            }
            Some(_) if opening.last_reply().location().is_some() => {
                Some((Check::TrailingSlash, "trailing-slash"))
            }
            Some(_) => None,
        };
        if let Some((check, name)) = explained_by
            && findings.is_fault(check)
        {
            return Finding::skipped(format!("Not usable until {name} is mended."));
        }
        if let Some(Failure::NotSent) = opening.last_reply().failure() {
            return Finding::inconclusive(evidence);
        }
        let unsupported = (
            "The server does not offer its dialect here.",
            PUT_SERVE_IN_FRONT,
        );
        let (cause, fix) = explain(opening).unwrap_or(unsupported);
        Finding::warning(format!("{client} would not get in. {cause}"), fix).shown_by(evidence)
    }
}

/// The likely cause and its fix, unless the server simply does not know the request.
fn explain(opening: &Opening) -> Option<(&'static str, &'static str)> {
    let reply = opening.last_reply();
    match opening.obstacle {
        Some(Obstacle::ForeignEndpoint(_)) => Some((
            "The `endpoint` event names another origin, probably the server's address behind the proxy.",
            "Send only a path in that event.",
        )),
        Some(Obstacle::Later(_)) if reply.status() == Some(404) => Some((
            "The server accepted it, and then did not find its next request. With HTTP+SSE, the `endpoint` event probably lacks the proxy's prefix.",
            "Tell the server its public path (`root_path` in Python, the transport's first argument in TypeScript).",
        )),
        Some(Obstacle::Later(_)) => explain_reply(reply).or(Some((
            "The server accepted it, and then failed one of its next requests.",
            "Look in the server's log for the request shown.",
        ))),
        _ => explain_reply(reply),
    }
}

fn explain_reply(reply: &Reply) -> Option<(&'static str, &'static str)> {
    if reply.error_code() == Some(RpcError::HEADER_MISMATCH) {
        return Some((
            "The `Mcp-*` headers did not reach the server as they were sent.",
            "Let the proxy pass every header whose name starts with `Mcp-`.",
        ));
    }
    if reply.error_message().contains("already initialized") {
        return Some((
            "All clients share one transport, so only the first gets in.",
            "Make a new transport for each `initialize`, and keep them by session ID.",
        ));
    }
    match reply.status() {
        None => Some((
            "The connection opens, but no reply comes.",
            "Check that this port speaks HTTP, and that the server behind any proxy is running.",
        )),
        Some(300..400) => Some((
            "It is redirected in a way that clients cannot follow.",
            "Serve this URL directly, or redirect once, with 307 or 308, on the same origin.",
        )),
        Some(403 | 421) => Some((
            "The request is forbidden: the server does not expect this `Host`, or a firewall or the token's scope stops it.",
            "Add the public host name to the server's allowed hosts (`allowed_hosts`, `allowedHosts`), or let the request through.",
        )),
        Some(429) => Some((
            "A rate limit refused the request.",
            "Try again later, or raise the limit.",
        )),
        Some(502..=504) => Some((
            "A proxy answers, but the server behind it does not.",
            "Start the server, and check the address that the proxy forwards to.",
        )),
        Some(500) => Some((
            "The server failed on the request.",
            "Look in the server's log for the request shown.",
        )),
        Some(_) => None,
    }
}
