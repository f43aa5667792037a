//! The order of the checks.

use mcp_session_core::Version;
use mcp_session_driver::client::net::Origin;
use url::Url;

use super::call::{self, Tool};
use super::clients::Clients;
use super::finding::{Check, Finding, Level};
use super::probe::Probe;
use super::quiet::Watch;
use super::report::Findings;
use super::{headers, oauth, openings, route, sessions, streams};

/// Whether the doctor got far enough to judge the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Judged,
    CouldNotRun,
}

pub(super) struct Examination<'a> {
    pub(super) probe: &'a Probe,
    pub(super) url: &'a Url,
    pub(super) origin: &'a Origin,
    pub(super) tool: Option<&'a Tool>,
    pub(super) watch: Watch,
}

impl Examination<'_> {
    pub(super) async fn run(&self, findings: &mut Findings) -> Reach {
        let Self { probe, url, .. } = *self;
        if !route::connect(self.origin, findings).await {
            findings.skip_the_rest("The server was not reached.");
            // A bad certificate is the server's own fault. The other causes may lie on this side.
            return reach_if(findings.is_fault(Check::Tls));
        }

        let sdk = openings::streamable(probe, url, Version::V2025_11_25).await;
        route::judge_redirects(probe, findings);
        if let Some(finding) = headers::judge_usual_accept(&sdk.first) {
            findings.add(Check::Accept, finding);
        }
        if findings.is_fault(Check::Redirect) {
            findings.skip_the_rest("The URL leads elsewhere.");
            return Reach::Judged;
        }
        findings.add(Check::OAuth, oauth::check(probe, url, &sdk.first).await);
        if sdk.first.status() == Some(401) {
            findings.skip_the_rest(NEEDS_CREDENTIALS);
            return reach_if(findings.has_fault());
        }

        let mut clients = Clients::play(probe, url, sdk).await;
        if clients.http_sse.first.status() == Some(401) && clients.any_session().is_none() {
            let challenge = &clients.http_sse.first;
            findings.add(Check::OAuth, oauth::check(probe, url, challenge).await);
            findings.skip_the_rest(NEEDS_CREDENTIALS);
            return reach_if(findings.has_fault());
        }
        sessions::check(probe, &clients, findings).await;
        self.check_requests_and_streams(&mut clients, findings)
            .await;
        route::judge_redirects(probe, findings);
        self.check_slash(&clients, findings).await;
        clients.judge(findings);
        self.explain_skips(&clients, findings);
        reach_if(clients.any_got_a_reply())
    }

    /// Watching takes the longest, so the remaining requests are sent meanwhile.
    async fn check_requests_and_streams(&self, clients: &mut Clients, findings: &mut Findings) {
        let probe = self.probe;
        let can_listen = !findings.is_fault(Check::SessionHeader);
        let watching = streams::watch(probe, clients, can_listen, self.watch);
        let ((mut watched, suspects), ()) =
            tokio::join!(watching, self.send_requests(clients, findings));
        if findings.is_fault(Check::Affinity) && watched.level(Check::Listen) != Some(Level::Ok) {
            let skipped = Finding::skipped(sessions::UNTIL_AFFINITY_IS_MENDED);
            watched.replace(Check::Listen, skipped);
        }
        findings.merge(watched);

        if let Some(session) = clients.any_session()
            && session.has_id()
            && !findings.is_fault(Check::SessionHeader)
        {
            let mut deleted = sessions::delete(probe, session).await;
            if findings.is_fault(Check::Affinity) {
                deleted = Finding::skipped(sessions::UNTIL_AFFINITY_IS_MENDED);
            }
            findings.add(Check::Delete, deleted);
        }
        for suspect in suspects {
            if let Some(finding) = suspect.judge(probe).await {
                findings.add(Check::Buffering, finding);
            }
        }
        if clients.streamable().is_none() && clients.stateless.session.is_none() {
            streams::watch_http_sse(probe, clients, self.watch, findings).await;
        }
    }

    async fn send_requests(&self, clients: &Clients, findings: &mut Findings) {
        let Some(session) = clients.any_session() else {
            return;
        };
        findings.add(Check::Accept, headers::accept(self.probe, session).await);
        findings.add(Check::Origin, headers::origin(self.probe, session).await);
        if let Some(tool) = self.tool {
            call::check(self.probe, session, tool, findings).await;
        }
    }

    async fn check_slash(&self, clients: &Clients, findings: &mut Findings) {
        let first = &clients.sdk.first;
        if clients.any_session().is_some() {
            let finding = Finding::ok("The path is served as it is written.");
            findings.add(Check::TrailingSlash, finding);
        } else if matches!(first.status(), Some(404 | 405)) && !findings.has_fault() {
            let finding = route::try_other_slash(self.probe, self.url, first.evidence()).await;
            findings.add(Check::TrailingSlash, finding);
        }
    }

    /// Gives a reason to each check that has not run.
    fn explain_skips(&self, clients: &Clients, findings: &mut Findings) {
        if clients.any_session().is_none() {
            return findings.skip_the_rest("No client got in.");
        }
        if self.tool.is_none() {
            let why = "It needs `--tool NAME`, for a tool that reports progress.";
            findings.add(Check::Resume, Finding::skipped(why));
        }
        if !matches!(self.watch, Watch::Idle(_)) {
            findings.add(Check::Idle, Finding::skipped("It needs `--idle SECONDS`."));
        }
        if matches!(self.watch, Watch::Opening) {
            findings.add(
                Check::KeepAlive,
                Finding::skipped("`--quick` leaves it out."),
            );
        }
        if findings.level(Check::Buffering) < Some(Level::Ok) && self.tool.is_none() {
            let why = "No stream could be watched. `--tool NAME` may open one.";
            findings.add(Check::Buffering, Finding::skipped(why));
        }
        findings.skip_the_rest("There was no such stream to watch, or not for long enough.");
    }
}

const NEEDS_CREDENTIALS: &str =
    "The server wants credentials. Run `mcp-session login URL` first, or pass `--header`.";

fn reach_if(could_judge: bool) -> Reach {
    if could_judge {
        Reach::Judged
    } else {
        Reach::CouldNotRun
    }
}
