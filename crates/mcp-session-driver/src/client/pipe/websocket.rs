//! Opens a WebSocket (RFC 6455, section 4.1).

use std::time::Duration;

use mcp_session_core::client::{Origin, USER_AGENT};
use tungstenite::ClientRequestBuilder;
use tungstenite::client::IntoClientRequest;
use tungstenite::handshake::client::generate_request;
use tungstenite::handshake::derive_accept_key;
use tungstenite::http::Response;
use tungstenite::protocol::Role;
use url::{Position, Url};

use crate::client::net::{Connection, basic_authorization, before};
use crate::client::prelude::{Error, HttpError, Options, Token, TokenRequest};
use crate::client::tasks::provide_token;
use crate::clock;
use crate::pipe::FramedSocket;
use crate::pipe::websocket::{Frames, SUBPROTOCOL};
use crate::runtime::Runtime;

/// The least wait after a 503, so that `Retry-After: 0` makes no busy loop.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// Connects and upgrades. As over HTTP, a refusal that asks for a new token gets one, and a server that is
/// unavailable for a moment is waited for.
pub(super) async fn open<R: Runtime>(
    runtime: &R,
    url: &str,
    options: &Options,
) -> Result<FramedSocket<Connection, Frames>, Error> {
    let mut token = provide_token(options, TokenRequest::default())
        .await
        .map_err(Error::Token)?;
    let mut refusals = 0;
    let give_up_at = clock::now() + options.config.outage_timeout;
    // How long the server has asked us to stay away. After that it may be out of reach while it restarts.
    let mut wait = None;
    loop {
        let error = match upgrade(runtime, url, token.as_ref(), options).await {
            Ok(framed) => return Ok(framed),
            Err(error) => error,
        };
        match &error {
            Error::Http(refusal)
                if options.token_provider.is_some()
                    && refusal.wants_new_token()
                    && refusals < options.config.token_retries =>
            {
                refusals += 1;
                let request = TokenRequest::after_refusal(refusal.challenge.clone(), refusals);
                let renewed = provide_token(options, request).await;
                token = renewed.map_err(Error::Token)?.or(token);
                continue;
            }
            Error::Http(refusal) => wait = refusal.unavailable_for(),
            Error::Unreachable(_) => {}
            _ => return Err(error),
        }
        match wait.map(|wait| clock::now() + wait.max(SHORTEST_WAIT)) {
            Some(retry_at) if retry_at < give_up_at => {
                runtime.sleep_until(clock::instant(retry_at)).await;
            }
            _ => return Err(error),
        }
    }
}

async fn upgrade(
    runtime: &impl Runtime,
    url: &str,
    token: Option<&Token>,
    options: &Options,
) -> Result<FramedSocket<Connection, Frames>, Error> {
    let origin = Origin::of(url)?;
    crate::client::check_tls(&origin)?;
    let (request, key) = request(url, token, options).map_err(|fault| {
        Error::Invalid(format!(
            "the WebSocket's URL or headers are unusable: {fault}"
        ))
    })?;
    let connection = options.timed_connector().tunnel(runtime, &origin).await;
    let mut connection = connection.map_err(|error| Error::Unreachable(error.to_string()))?;
    let exchange = async {
        connection.write_all(&request).await?;
        connection.read_head().await
    };
    let deadline = clock::instant(clock::now() + options.config.connect_timeout);
    let response = before(runtime, deadline, exchange).await;
    let response = response.map_err(|error| Error::Unreachable(error.to_string()))?;
    check_response(&response, &key)?;
    let limit = options.config.max_message_bytes;
    let frames = Frames::new(Role::Client, limit, response.into_body());
    Ok(FramedSocket::new(connection, frames, Vec::new()))
}

/// The request's bytes, and its key.
fn request(
    url: &str,
    token: Option<&Token>,
    options: &Options,
) -> Result<(Vec<u8>, String), Box<dyn std::error::Error>> {
    let url = Url::parse(url)?;
    let mut headers = options.config.headers.clone();
    if let Some(token) = token {
        headers.retain(|(name, _)| !name.eq_ignore_ascii_case("authorization"));
        headers.push(("authorization".into(), token.authorization()));
    }
    let defaults = [
        ("authorization", basic_authorization(&url)),
        // Common firewall rules refuse a request that has none.
        ("user-agent", Some(USER_AGENT.into())),
    ];
    for (name, value) in defaults {
        let is_set = headers
            .iter()
            .any(|(set, _)| set.eq_ignore_ascii_case(name));
        if !is_set && let Some(value) = value {
            headers.push((name.into(), value));
        }
    }
    let without_credentials = &url[Position::BeforeHost..Position::AfterQuery];
    let uri = format!("{}://{without_credentials}", url.scheme()).parse()?;
    let mut request = ClientRequestBuilder::new(uri).with_sub_protocol(SUBPROTOCOL);
    for (name, value) in headers {
        request = request.with_header(name, value.trim());
    }
    Ok(generate_request(request.into_client_request()?)?)
}

fn check_response(response: &Response<Vec<u8>>, key: &str) -> Result<(), Error> {
    // A header may be repeated, on several lines or on one.
    let values = |name| {
        let lines = response.headers().get_all(name).into_iter();
        let values = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
        values.map(<[u8]>::trim_ascii)
    };
    let lists = |name, token: &[u8]| values(name).any(|value| value.eq_ignore_ascii_case(token));
    let has_only = |name, wanted: &str| values(name).all(|value| value == wanted.as_bytes());
    let accept_key = derive_accept_key(key.as_bytes());
    match response.status().as_u16() {
        101 if lists("upgrade", b"websocket")
            && lists("connection", b"upgrade")
            && values("sec-websocket-accept").next().is_some()
            && has_only("sec-websocket-accept", &accept_key)
            && has_only("sec-websocket-protocol", SUBPROTOCOL)
            && has_only("sec-websocket-extensions", "") =>
        {
            Ok(())
        }
        101 => Err(Error::BadReply(
            "its WebSocket handshake does not match the request".into(),
        )),
        200..300 => Err(Error::BadReply(
            "it does not serve WebSocket here: try an http URL".into(),
        )),
        _ => {
            let refusal = HttpError::of(response, clock::now());
            Err(Error::Http(Box::new(refusal)))
        }
    }
}
