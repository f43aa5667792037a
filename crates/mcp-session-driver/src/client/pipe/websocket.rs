//! Opens a WebSocket (RFC 6455, section 4.1).

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use mcp_session_core::client::Origin;
use tungstenite::client::IntoClientRequest;
use tungstenite::handshake::client::{Response, generate_request};
use tungstenite::handshake::derive_accept_key;
use tungstenite::handshake::machine::TryParse;
use tungstenite::protocol::Role;
use tungstenite::{ClientRequestBuilder, http};

use crate::client::Client;
use crate::client::prelude::{Error, HttpError, Options};
use crate::client::tasks::application;
use crate::clock;
use crate::pipe::Link;
use crate::pipe::websocket::{Frames, SUBPROTOCOL};
use crate::runtime::{Runtime, Socket};

const MAX_HEAD_BYTES: usize = 64 * 1024;

/// `url` starts with `ws`. A 401 is tried once more, with a new token.
pub(in crate::client) async fn connect<R: Runtime>(
    runtime: R,
    url: &str,
    options: Options,
) -> Result<Client<R>, Error> {
    let mut challenge = None;
    loop {
        let is_last = options.token_provider.is_none() || challenge.is_some();
        let token = application::<R, _>(async {
            options.token_provider.as_ref()?(challenge.flatten()).await
        })
        .await;
        match attempt(&runtime, url, token.flatten(), &options).await {
            Err(Error::Http(refusal)) if refusal.status == 401 && !is_last => {
                challenge = Some(refusal.challenge)
            }
            outcome => return outcome,
        }
    }
}

async fn attempt<R: Runtime>(
    runtime: &R,
    url: &str,
    token: Option<String>,
    options: &Options,
) -> Result<Client<R>, Error> {
    let origin = Origin::of(&format!("http{}", url[2..].to_ascii_lowercase()))?;
    let request = request(url, token, options).map_err(|fault| {
        Error::Invalid(format!(
            "the WebSocket's URL or headers are unusable: {fault}"
        ))
    })?;
    if origin.tls && !cfg!(feature = "tls") {
        return Err(Error::Invalid(
            "a wss URL needs the cargo feature `tls`".into(),
        ));
    }
    let socket = in_time(runtime, options, runtime.connect(&origin.host, origin.port)).await?;
    #[cfg(feature = "tls")]
    if origin.tls {
        let handshake = crate::client::tls::connect(socket, &origin.host, options.tls.clone());
        return upgrade(
            runtime,
            in_time(runtime, options, handshake).await?,
            request,
            options,
        )
        .await;
    }
    upgrade(runtime, socket, request, options).await
}

/// The request's bytes, and its key.
fn request(
    url: &str,
    token: Option<String>,
    options: &Options,
) -> tungstenite::Result<(Vec<u8>, String)> {
    let mut request =
        ClientRequestBuilder::new(url.parse::<http::Uri>()?).with_sub_protocol(SUBPROTOCOL);
    let replaced = |name: &str| token.is_some() && name.eq_ignore_ascii_case("authorization");
    for (name, value) in options
        .config
        .headers
        .iter()
        .filter(|(name, _)| !replaced(name))
    {
        request = request.with_header(name, value.trim());
    }
    // Common firewall rules refuse a request that has none.
    if !options
        .config
        .headers
        .iter()
        .any(|(name, _)| name.eq_ignore_ascii_case("user-agent"))
    {
        request = request.with_header("user-agent", mcp_session_core::client::USER_AGENT);
    }
    if let Some(token) = token {
        request = request.with_header("authorization", format!("Bearer {}", token.trim()));
    }
    generate_request(request.into_client_request()?)
}

async fn upgrade<R: Runtime>(
    runtime: &R,
    mut socket: impl Socket,
    (request, key): (Vec<u8>, String),
    options: &Options,
) -> Result<Client<R>, Error> {
    let (response, rest) = in_time(runtime, options, exchange(&mut socket, &request)).await?;
    let header = |name| {
        response
            .headers()
            .get(name)
            .and_then(|value| value.to_str().ok())
    };
    let lists = |name, token: &str| {
        header(name).is_some_and(|list| {
            list.split(',')
                .any(|it| it.trim().eq_ignore_ascii_case(token))
        })
    };
    match response.status().as_u16() {
        101 if lists("upgrade", "websocket")
            && lists("connection", "upgrade")
            && header("sec-websocket-accept") == Some(&derive_accept_key(key.as_bytes()))
            && header("sec-websocket-protocol").is_none_or(|name| name == SUBPROTOCOL)
            && header("sec-websocket-extensions").is_none() => {}
        101 => {
            return Err(Error::BadReply(
                "its WebSocket handshake does not match the request".into(),
            ));
        }
        200..300 => {
            return Err(Error::BadReply(
                "it does not serve WebSocket here: try an http URL".into(),
            ));
        }
        status => {
            let challenge = header("www-authenticate").map(str::to_owned);
            return Err(Error::Http(Box::new(HttpError::new(
                status,
                challenge,
                &String::from_utf8_lossy(&rest),
            ))));
        }
    }
    let frames = Frames::new(Role::Client, options.config.max_message_bytes, rest);
    Client::over(
        runtime.clone(),
        Link::new(socket, frames, Vec::new()),
        options.clone(),
    )
    .await
}

/// Gives the response's head, and what arrived behind it.
async fn exchange(socket: &mut impl Socket, mut request: &[u8]) -> io::Result<(Response, Vec<u8>)> {
    while !request.is_empty() {
        match poll_fn(|cx| socket.poll_write(cx, request)).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            len => request = &request[len..],
        }
    }
    let (mut input, mut len) = (vec![0; MAX_HEAD_BYTES], 0);
    while len < MAX_HEAD_BYTES {
        match poll_fn(|cx| socket.poll_read(cx, &mut input[len..])).await? {
            0 => return Err(io::Error::other("the server closed the connection")),
            read => len += read,
        }
        if let Some((head_len, response)) =
            Response::try_parse(&input[..len]).map_err(io::Error::other)?
        {
            return Ok((response, input[head_len..len].to_vec()));
        }
    }
    Err(io::Error::other(
        "the response's head is larger than 64 KiB",
    ))
}

async fn in_time<T>(
    runtime: &impl Runtime,
    options: &Options,
    step: impl Future<Output = io::Result<T>>,
) -> Result<T, Error> {
    let deadline = clock::instant(clock::now() + options.config.connect_timeout);
    let (mut step, mut late) = (pin!(step), pin!(runtime.sleep_until(deadline)));
    let outcome = poll_fn(|cx| match step.as_mut().poll(cx) {
        Poll::Pending => late
            .as_mut()
            .poll(cx)
            .map(|_| Err(io::ErrorKind::TimedOut.into())),
        ready => ready,
    });
    outcome
        .await
        .map_err(|error| Error::Unreachable(error.to_string()))
}
