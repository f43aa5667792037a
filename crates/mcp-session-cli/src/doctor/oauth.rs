//! Follows the OAuth discovery chain as a client would, up to the point of a login.

use mcp_session_core::{Dialect, Version, mask};
use mcp_session_driver::client::net::Connector;
use mcp_session_driver::oauth::network_of;
use mcp_session_oauth::Error;
use mcp_session_oauth::discovery::{Discovered, Discovery, Progress};
use mcp_session_tokio::Tokio;
use url::Url;

use super::finding::{Evidence, Finding};
use super::probe::Probe;
use super::reply::Reply;
use super::session::Session;

/// `first` is the reply to the first request, which had the user's credentials if there are any.
pub(super) async fn check(probe: &Probe, url: &Url, first: &Reply) -> Finding {
    if first.status() == Some(401) {
        return follow(probe, url, first).await;
    }
    if probe.has_user_headers() {
        let initialize = Session::new(Dialect::Streamable, url).initialize(Version::V2025_11_25);
        let anonymous = probe.ask(initialize.anonymous()).await;
        if anonymous.status() == Some(401) {
            return follow(probe, url, &anonymous).await;
        }
    }
    Finding::skipped("The server asks for no login.")
}

async fn follow(probe: &Probe, url: &Url, refusal: &Reply) -> Finding {
    let challenge = refusal.challenge();
    let named = match &challenge.resource_metadata {
        Some(named) => format!("resource_metadata: {}", mask::url(named)),
        None => "no resource_metadata in WWW-Authenticate".to_owned(),
    };
    let mut evidence: Vec<Evidence> = vec![refusal.evidence().then(named)];

    let network = network_of(&Tokio::current(), &Connector::new(), url).await;
    let (mut discovery, mut progress) = Discovery::start(url, network, &challenge, None);
    let discovered = loop {
        match progress {
            Progress::Done(discovered) => break discovered,
            Progress::Fetch(fetch) => {
                let (fetched, shown) = probe.fetch_document(&fetch).await;
                evidence.push(shown);
                progress = discovery.handle_response(fetched);
            }
        }
    };
    let finding = match discovered {
        Ok(discovered) => judge(&discovered),
        Err(error) => broken(&error),
    };
    evidence.into_iter().fold(finding, Finding::shown_by)
}

fn judge(discovered: &Discovered) -> Finding {
    let publish = "Publish protected resource metadata (RFC 9728), and name it in the 401's `WWW-Authenticate`.";
    let issuer = &discovered.issuer;
    if discovered.is_assumed {
        let message = "The server wants credentials, but has no OAuth metadata. Only clients that are given a token can get in.";
        return Finding::warning(message, format!("If users should log in: {publish}"));
    }
    if let Err(error) = issuer.require_pkce() {
        return broken(&error);
    }
    if issuer.authorization_endpoint.is_none() || issuer.token_endpoint.is_none() {
        return Finding::fault(
            "No client can log in: the authorization server's metadata lacks an endpoint.",
            "Give it `authorization_endpoint` and `token_endpoint`.",
        );
    }
    if discovered.resource.is_none() {
        let message = "The server has only the OAuth metadata of 2025-03-26, which newer clients need not look for.";
        return Finding::warning(message, publish);
    }
    let takes_documents = issuer.client_id_metadata_document_supported == Some(true);
    if issuer.registration_endpoint.is_none() && !takes_documents {
        return Finding::warning(
            "Clients cannot get a client ID by themselves, so each user must be given one.",
            "Turn on client ID metadata documents or dynamic registration at the authorization server.",
        );
    }
    Finding::ok(format!(
        "Clients can log in at {}.",
        mask::url(&issuer.issuer)
    ))
}

/// The library's messages end in advice for a client's user, which a fix for the server's operator replaces.
fn broken(error: &Error) -> Finding {
    let fix = match error {
        Error::ResourceMismatch { .. } => {
            "Set `resource` to the URL that clients use. Behind a proxy that is the public one."
        }
        Error::IssuerMismatch { .. } => {
            "Make the entry in `authorization_servers` identical to that server's `issuer`."
        }
        Error::NoPkce => "Turn on PKCE with S256, and list it in the metadata.",
        Error::InsecureUrl { .. } | Error::PrivateAddress { .. } => {
            "Use public https URLs throughout the metadata."
        }
        _ => "Serve valid metadata at the last URL shown, and let it through without credentials.",
    };
    let error = error.to_string();
    let cause = error.split_once("; ").map_or(&*error, |(cause, _)| cause);
    Finding::fault(format!("No client can log in: {cause}."), fix)
}
