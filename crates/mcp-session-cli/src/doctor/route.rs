//! Checks the way to the server: its name, a proxy, TLS, redirects and the trailing slash.

use std::io::ErrorKind;
use std::time::Duration;

use mcp_session_core::{Version, mask};
use mcp_session_driver::client::net::{ConnectError, Connector, Origin};
use mcp_session_tokio::Tokio;
use url::Url;

use super::finding::{Check, Evidence, Finding};
use super::openings;
use super::probe::{Probe, Redirect};
use super::report::Findings;

const CONNECT_TIME: Duration = Duration::from_secs(8);

/// Opens one connection as a client would, and returns whether that worked.
pub(super) async fn connect(origin: &Origin, findings: &mut Findings) -> bool {
    let connector = Connector::new().timeout(CONNECT_TIME);
    let proxy = connector.proxy_for(origin).ok().flatten();
    let connected = connector.connect(&Tokio::current(), origin).await;

    // These are the steps in their order. Those before the one that failed have passed.
    let steps = [
        match &proxy {
            Some(_) => (Check::Name, Finding::skipped("The proxy resolves it.")),
            None => (Check::Name, Finding::ok("The host has an address.")),
        },
        match &proxy {
            Some(proxy) => (Check::Proxy, Finding::ok(format!("It goes by {proxy}."))),
            None => (Check::Proxy, Finding::skipped("Not used for this URL.")),
        },
        (Check::Connection, Finding::ok("A connection opens.")),
        match origin.tls {
            true => (Check::Tls, Finding::ok("The certificate is trusted.")),
            false => (Check::Tls, Finding::skipped("Not used for this URL.")),
        },
    ];
    let failure = connected.err().map(|error| explain(origin, &error));
    let failed_step = failure.as_ref().map(|(check, _)| *check);
    for (check, passed) in steps {
        if Some(check) == failed_step {
            break;
        }
        findings.add(check, passed);
    }
    if let Some((check, finding)) = failure {
        findings.add(check, finding);
    }
    failed_step.is_none()
}

fn explain(origin: &Origin, error: &ConnectError) -> (Check, Finding) {
    let (check, message, fix) = match error {
        ConnectError::Name { .. } => (
            Check::Name,
            "The host's name has no address.",
            "Check its spelling and its DNS record, and whether it needs a VPN.",
        ),
        ConnectError::Proxy {
            status: Some(407), ..
        } => (
            Check::Proxy,
            "The proxy wants credentials.",
            "Put them in the variable, as in HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT.",
        ),
        ConnectError::Proxy { .. } => (
            Check::Proxy,
            "The proxy that the environment names does not let the connection through.",
            "Correct HTTPS_PROXY or HTTP_PROXY, or list the host in NO_PROXY.",
        ),
        ConnectError::Tls { .. } => (
            Check::Tls,
            "Clients cannot trust this server's certificate, or the port does not speak TLS.",
            "Serve a current certificate for this name, with its whole chain. For a private authority, set SSL_CERT_FILE (Node: NODE_EXTRA_CA_CERTS). For a plain port, use http://.",
        ),
        ConnectError::Connect { cause, .. } if cause.kind() == ErrorKind::TimedOut => (
            Check::Connection,
            "Nothing answers at this address. A firewall probably drops the packets.",
            "Open the port, or set HTTPS_PROXY if this network needs a proxy.",
        ),
        _ => (
            Check::Connection,
            "Nothing takes a connection at this address and port.",
            "Start the server, and check its port. In a container it must listen on 0.0.0.0.",
        ),
    };
    let evidence = Evidence {
        request: format!("connect to {origin}"),
        reply: error.to_string(),
    };
    (check, Finding::fault(message, fix).shown_by(evidence))
}

/// Judges the redirects that the requests so far have met.
pub(super) fn judge_redirects(probe: &Probe, findings: &mut Findings) {
    findings.add(Check::Redirect, Finding::ok("The URL stays on its origin."));
    for redirect in probe.take_redirects() {
        let (check, finding) = judge_redirect(&redirect);
        findings.add(check, finding.shown_by(redirect.evidence));
    }
}

fn judge_redirect(redirect: &Redirect) -> (Check, Finding) {
    let Redirect { from, to, .. } = redirect;
    let shown = mask::url(to.as_str());
    let use_it = format!("Give clients {shown}, or serve the first URL directly.");
    let only_adds_a_slash = from.path() != to.path()
        && from.path().trim_end_matches('/') == to.path().trim_end_matches('/');
    if from.origin() != to.origin() {
        let message = "The URL redirects to another scheme, host or port. Clients refuse that, or follow it without their credentials.";
        let finding = if only_adds_a_slash {
            Finding::fault(
                format!(
                    "{message} The server corrects the trailing slash, and does not know its public address."
                ),
                format!(
                    "Use the path {}, or let the server trust `Host` and `X-Forwarded-Proto` from its proxy (uvicorn: `--forwarded-allow-ips`).",
                    mask::url(to.path())
                ),
            )
        } else {
            Finding::fault(message, use_it)
        };
        return (Check::Redirect, finding);
    }
    let turns_into_get = "The URL redirects with a status that turns a POST into a GET.";
    let costs_a_trip =
        "The URL redirects. That doubles every request, and some clients do not follow.";
    match (only_adds_a_slash, redirect.keeps_method) {
        (true, false) => (Check::TrailingSlash, Finding::fault(turns_into_get, use_it)),
        (true, true) => (Check::TrailingSlash, Finding::warning(costs_a_trip, use_it)),
        (false, false) => (Check::Redirect, Finding::warning(turns_into_get, use_it)),
        (false, true) => (Check::Redirect, Finding::warning(costs_a_trip, use_it)),
    }
}

/// For a URL that is not found: tries it with the trailing slash added or removed.
pub(super) async fn try_other_slash(probe: &Probe, url: &Url, not_found: Evidence) -> Finding {
    let mut other = url.clone();
    match url.path().strip_suffix('/') {
        Some(without) => other.set_path(without),
        None => other.set_path(&format!("{}/", url.path())),
    }
    let mut opening = openings::streamable(probe, &other, Version::V2025_11_25).await;
    if !opening.got_in() {
        opening = openings::http_sse(probe, &other).await;
    }
    if !opening.got_in() {
        return Finding::skipped("The URL is not served with or without one.");
    }
    Finding::fault(
        "The server is at this path, but for the trailing slash.",
        format!("Give clients {}, or serve both.", mask::url(other.as_str())),
    )
    .shown_by(not_found)
    .shown_by(opening.first.evidence())
}
