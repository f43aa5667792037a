//! One plain HTTP request on a connection of its own, for what goes on around a session, such as OAuth.

use ureq_proto::http::{HeaderValue, Method, Request, Response, header};

use super::Forwarding;
use super::framing::{self, Piece, Reader};
use crate::client::{Error, USER_AGENT};

/// Reads the response to one plain request.
pub struct ResponseReader {
    reader: Reader,
    /// Bytes that have arrived and have not been read.
    input: Vec<u8>,
    scratch: Vec<u8>,
    is_closed: bool,
    has_ended: bool,
}

/// A part of a response.
#[derive(Debug)]
pub enum ResponsePiece {
    /// The status and the headers.
    Head(Response<()>),
    /// Some of the body.
    Body(Vec<u8>),
    /// The response is complete.
    End,
}

impl ResponseReader {
    /// The bytes of `request`, and the reader for its response.
    pub fn send(
        request: Request<Vec<u8>>,
        forwarding: Option<&Forwarding>,
    ) -> Result<(Vec<u8>, Self), Error> {
        let invalid = |fault: &dyn std::fmt::Display| {
            Error::Invalid(format!("the request is unusable: {fault}"))
        };
        let (mut head, body) = request.into_parts();
        let headers = &mut head.headers;
        if matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
            headers.insert(header::CONTENT_LENGTH, body.len().into());
        }
        headers
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static(USER_AGENT));
        headers
            .entry(header::ACCEPT_ENCODING)
            .or_insert(HeaderValue::from_static("identity"));
        if let Some(credentials) = forwarding.and_then(|proxy| proxy.authorization.as_deref()) {
            let value = HeaderValue::try_from(credentials).map_err(|fault| invalid(&fault))?;
            headers.insert(header::PROXY_AUTHORIZATION, value);
        }
        let head = Request::from_parts(head, ());
        let (bytes, reader) =
            framing::write(head, &body, forwarding.is_some()).map_err(|fault| invalid(&fault))?;
        let reader = Self {
            reader,
            input: Vec::new(),
            scratch: vec![0; 16 << 10],
            is_closed: false,
            has_ended: false,
        };
        Ok((bytes, reader))
    }

    /// Takes bytes from the connection. An empty slice says that it has closed.
    pub fn handle_read(&mut self, bytes: &[u8]) {
        self.is_closed |= bytes.is_empty();
        self.input.extend_from_slice(bytes);
    }

    /// The next piece, or `None` if more bytes are needed.
    pub fn poll_piece(&mut self) -> Result<Option<ResponsePiece>, Error> {
        if self.has_ended {
            return Ok(Some(ResponsePiece::End));
        }
        let mut unread = self.input.as_slice();
        let piece = self.reader.read(&mut unread, &mut self.scratch);
        let used = self.input.len() - unread.len();
        self.input.drain(..used);
        match piece.map_err(Error::BadReply)? {
            Some(Piece::Head(head)) => Ok(Some(ResponsePiece::Head(head))),
            Some(Piece::Body(len)) => Ok(Some(ResponsePiece::Body(self.scratch[..len].to_vec()))),
            None if !self.is_closed => Ok(None),
            None if !self.reader.ends_at_close() => Err(Error::OutcomeUnknown(
                "the connection closed before the response was complete".into(),
            )),
            Some(Piece::End { .. }) | None => {
                self.has_ended = true;
                Ok(Some(ResponsePiece::End))
            }
        }
    }
}

impl std::fmt::Debug for ResponseReader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseReader").finish_non_exhaustive()
    }
}
