//! An `http` request, as the driver takes it.

use std::fmt::Display;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use http::Uri;
use http::header::{EXPECT, HOST};
use http::request::Parts;
use mcp_session_driver::hosted::{LINGER, Request, RequestBody};
use mcp_session_driver::{Caller, RequestHead, Server};

pub(crate) struct Incoming<B> {
    body: B,
    /// The client is sending, as opposed to having finished or waiting for `100 Continue`.
    arriving: bool,
}

pub(crate) fn split<B: http_body::Body>(
    request: http::Request<B>,
    routed: bool,
) -> (Request, Incoming<B>) {
    let (parts, body) = request.into_parts();
    let arriving = !body.is_end_stream() && !parts.headers.contains_key(EXPECT);
    let mut request = Request::new(head_of(&parts));
    let named = parts
        .extensions
        .get::<Caller>()
        .cloned()
        .unwrap_or_default();
    let mut seen = Caller::default();
    seen.peer = peer_of(&parts);
    request.caller = named.or(seen.with(parts));
    request.routed = routed;
    (request, Incoming { body, arriving })
}

fn head_of(parts: &Parts) -> RequestHead {
    let uri = original_uri(parts);
    // HTTP/2 has an authority in place of `Host`, and it comes first in HTTP/1.1 too.
    let authority = uri
        .authority()
        .map(|authority| ("host", authority.as_str().as_bytes()));
    let headers = parts
        .headers
        .iter()
        .filter(|(name, _)| authority.is_none() || *name != HOST);
    let headers = headers
        .map(|(name, value)| (name.as_str(), value.as_bytes()))
        .chain(authority);
    RequestHead::new(
        parts.method.as_str(),
        uri.path_and_query().map_or("/", |target| target.as_str()),
        headers,
    )
}

fn original_uri(parts: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = parts.extensions.get() {
        return uri;
    }
    &parts.uri
}

fn peer_of(parts: &Parts) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = parts.extensions.get() {
        return Some(*peer);
    }
    parts.extensions.get().copied()
}

impl<B: http_body::Body<Error: Display> + Unpin> RequestBody for Incoming<B> {
    fn declared_len(&self) -> Option<usize> {
        self.body
            .size_hint()
            .exact()
            .map(|len| len.try_into().unwrap_or(usize::MAX))
    }

    fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
    ) -> Poll<io::Result<bool>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.arriving = matches!(frame, Some(Ok(_))) && !self.body.is_end_stream();
        let frame = frame
            .transpose()
            .map_err(|error| io::Error::other(error.to_string()))?;
        if let Some(data) = frame.and_then(|frame| frame.into_data().ok()) {
            buffer.put(data);
        }
        Poll::Ready(Ok(!self.arriving))
    }
}

impl<B: http_body::Body + Send + Unpin + 'static> Incoming<B> {
    /// A host closes the connection under a body that is dropped, and the reset can destroy the refusal.
    pub(crate) fn discard_rest(mut self, server: &Server) {
        if self.arriving {
            let mut patience = server.sleep(LINGER);
            server.spawn(poll_fn(move |cx| {
                if patience.as_mut().poll(cx).is_ready() {
                    return Poll::Ready(());
                }
                if !matches!(ready!(Pin::new(&mut self.body).poll_frame(cx)), Some(Ok(_))) {
                    return Poll::Ready(());
                }
                cx.waker().wake_by_ref();
                Poll::Pending
            }));
        }
    }
}
