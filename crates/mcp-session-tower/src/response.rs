//! The driver's response, as `http` types.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body::{Frame, SizeHint};
use mcp_session_driver::hosted::{ResponseBody, ResponseHead};

/// A response's body: JSON of a known length, or an event stream.
#[derive(Debug, Default)]
pub struct Body {
    chunks: ResponseBody,
    remaining: Option<usize>,
}

pub(crate) fn join((head, chunks): (ResponseHead, ResponseBody)) -> http::Response<Body> {
    build(
        head.status(),
        head.headers(),
        Body {
            chunks,
            remaining: head.content_length(),
        },
    )
}

pub(crate) fn build<'h>(
    status: u16,
    headers: impl Iterator<Item = (&'static str, &'h str)>,
    body: Body,
) -> http::Response<Body> {
    let mut response = http::Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    // The driver gives only names and values that are valid.
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            response.headers_mut().append(name, value);
        }
    }
    response
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(chunk) = ready!(self.chunks.poll_chunk(cx)) else {
            return Poll::Ready(None);
        };
        self.remaining = self
            .remaining
            .map(|remaining| remaining.saturating_sub(chunk.len()));
        Poll::Ready(Some(Ok(Frame::data(chunk.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.chunks.is_finished()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map_or_else(SizeHint::new, |remaining| {
            SizeHint::with_exact(remaining as u64)
        })
    }
}
