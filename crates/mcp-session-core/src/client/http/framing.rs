//! HTTP/1.1 on one connection, by ureq-proto.

use ureq_proto::BodyMode;
use ureq_proto::client::state::{RecvBody, RecvResponse};
use ureq_proto::client::{Call, RecvBodyResult, RecvResponseResult, SendRequestResult};
use ureq_proto::http::{Request, Response};

/// Also bounds a chunk's size line and a trailer.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// Reads one response.
#[derive(Default)]
pub(super) enum Reader {
    Head(Call<RecvResponse>),
    Body(Call<RecvBody>),
    Ended {
        reusable: bool,
    },
    #[default]
    Idle,
}

pub(super) enum Piece {
    Head(Response<()>),
    /// This many bytes, at the start of the scratch buffer.
    Body(usize),
    End {
        reusable: bool,
    },
}

/// The bytes of a request, and the reader for its response. A body's length must be in the headers.
pub(super) fn write(
    head: Request<()>,
    body: &[u8],
    absolute_form: bool,
) -> Result<(Vec<u8>, Reader), ureq_proto::Error> {
    let target = head
        .uri()
        .path_and_query()
        .map_or(0, |target| target.as_str().len());
    // Room for `Host`, and for `Authorization` if the URL has a password.
    let derived = head
        .uri()
        .authority()
        .map_or(0, |authority| authority.as_str().len() * 4)
        + 112;
    let headers: usize = head
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + 4)
        .sum();
    let mut bytes = Vec::with_capacity(target + derived + headers + body.len());
    bytes.resize(target + derived + headers, 0);
    let mut call = Call::new(head)?;
    call.absolute_form(absolute_form);
    let mut call = call.proceed();
    let written = call.write(&mut bytes)?;
    bytes.truncate(written);
    bytes.extend_from_slice(body);
    let call = match call.proceed()? {
        Some(SendRequestResult::RecvResponse(call)) => Some(call),
        Some(SendRequestResult::SendBody(mut call)) => {
            call.consume_direct_write(body.len())?;
            call.proceed()
        }
        _ => None,
    };
    Ok((
        bytes,
        Reader::Head(call.ok_or(ureq_proto::Error::OutputOverflow)?),
    ))
}

impl Reader {
    /// Takes the next piece from the front of `input`. With `None`, what is left must be offered again,
    /// followed by more.
    pub(super) fn read(
        &mut self,
        input: &mut &[u8],
        scratch: &mut [u8],
    ) -> Result<Option<Piece>, String> {
        let broken = |fault: ureq_proto::Error| format!("broken HTTP: {fault}");
        loop {
            let window = &input[..input.len().min(MAX_HEAD_BYTES)];
            let (used, piece) = match self {
                Self::Idle if input.is_empty() => return Ok(None),
                Self::Idle => return Err("bytes that answer no request".into()),
                Self::Ended { reusable } => {
                    let reusable = *reusable;
                    *self = Self::Idle;
                    return Ok(Some(Piece::End { reusable }));
                }
                Self::Head(call) => {
                    let (used, head) = call.try_response(window, false).map_err(broken)?;
                    (used, head.map(Piece::Head))
                }
                Self::Body(call) => {
                    let (used, len) = call.read(window, scratch).map_err(broken)?;
                    (used, (len > 0).then_some(Piece::Body(len)))
                }
            };
            *input = &input[used..];
            self.advance();
            match piece {
                Some(piece) => return Ok(Some(piece)),
                None if used > 0 => {}
                None if input.len() < MAX_HEAD_BYTES => return Ok(None),
                None => {
                    return Err(format!(
                        "an HTTP head or chunk line of more than {MAX_HEAD_BYTES} bytes"
                    ));
                }
            }
        }
    }

    fn advance(&mut self) {
        let is_due = match self {
            Self::Head(call) => call.can_proceed(),
            Self::Body(call) => call.can_proceed() && call.body_mode() != BodyMode::CloseDelimited,
            _ => false,
        };
        if !is_due {
            return;
        }
        let must_close = match std::mem::take(self) {
            Self::Head(call) => match call.proceed() {
                Some(RecvResponseResult::RecvBody(call)) => return *self = Self::Body(call),
                Some(RecvResponseResult::Cleanup(call)) => call.must_close_connection(),
                _ => true,
            },
            Self::Body(call) => match call.proceed() {
                Some(RecvBodyResult::Cleanup(call)) => call.must_close_connection(),
                _ => true,
            },
            _ => true,
        };
        *self = Self::Ended {
            reusable: !must_close,
        };
    }

    /// Whether the server's closing the connection is the proper end of the response.
    pub(super) fn ends_at_close(&self) -> bool {
        matches!(self, Self::Body(call) if call.body_mode() == BodyMode::CloseDelimited || call.is_ended_chunked())
    }
}
