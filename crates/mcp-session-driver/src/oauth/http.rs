//! Making the requests that the state machines ask for.

use mcp_session_oauth::{Fetch, Fetched, Network, Url};

use super::within;
use crate::client::fetch::{self, FetchError, http};
use crate::client::net::{ConnectError, Connector, Origin};
use crate::runtime::Runtime;

/// Makes the request of `fetch`, within its limits of time, size and addresses. It adds those of `headers`
/// that the request does not have.
pub async fn perform(
    runtime: &impl Runtime,
    connector: &Connector,
    fetch: &Fetch,
    headers: &http::HeaderMap,
) -> Fetched {
    let rule = fetch.clone();
    let connector = connector
        .clone()
        .allow_addresses(move |address| rule.may_reach(address));
    let mut request = fetch.request().clone();
    for (name, value) in headers {
        request.headers_mut().entry(name).or_insert(value.clone());
    }
    let exchange = async {
        let (head, mut body) = fetch::send(runtime, &connector, request)
            .await?
            .into_parts();
        let body = body.read_to_end(Fetch::MAX_BODY_BYTES).await?;
        Ok(http::Response::from_parts(head, body))
    };
    match within(runtime, Fetch::TIMEOUT, exchange).await {
        Some(Ok(response)) => Ok(response),
        Some(Err(FetchError::Connect(ConnectError::Forbidden { .. }))) => {
            Err(fetch.private_address())
        }
        Some(Err(error)) => Err(fetch.failed(error)),
        None => Err(fetch.failed("no response in time")),
    }
}

/// The network that `server` is on.
///
/// Whoever owns a name can make it resolve to a private address for a moment. So a name counts as private
/// only if a server at such an address has its certificate.
pub async fn network_of(runtime: &impl Runtime, connector: &Connector, server: &Url) -> Network {
    if let Some(network) = Network::of_url(server) {
        return network;
    }
    let Ok(origin) = Origin::of(server.as_str()) else {
        return Network::Public;
    };
    if !origin.tls || !matches!(connector.proxy_for(&origin), Ok(None)) {
        return Network::Public;
    }
    let is_inside = |address| Network::of_address(address).is_some_and(|it| it != Network::Public);
    let connector = connector.clone().allow_addresses(is_inside);
    let connection = connector.tunnel(runtime, &origin).await.ok();
    let peer = connection.and_then(|connection| connection.peer());
    peer.and_then(|peer| Network::of_address(peer.ip()))
        .unwrap_or(Network::Public)
}
