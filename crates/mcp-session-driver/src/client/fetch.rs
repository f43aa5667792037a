//! One plain HTTP request, over the same proxies and TLS as a client's own.
//!
//! ```no_run
//! use mcp_session_driver::client::fetch::{self, http};
//! use mcp_session_driver::client::net::Connector;
//! use mcp_session_driver::runtime::Runtime;
//!
//! # async fn health(runtime: impl Runtime) -> Result<(), Box<dyn std::error::Error>> {
//! let request = http::Request::get("https://example.com/health").body(Vec::new())?;
//! let mut response = fetch::send(&runtime, &Connector::new(), request).await?;
//! let body = response.body_mut().read_to_end(64 << 10).await?;
//! println!("{}: {} bytes", response.status(), body.len());
//! # Ok(())
//! # }
//! ```

use std::io;

use mcp_session_core::client::{self as core, ResponsePiece, ResponseReader};
pub use ureq_proto::http;

use super::net::{ConnectError, Connection, Connector, Origin};
use super::trace;
use crate::runtime::Runtime;
use crate::wire::{BodyTracer, Direction, Tracer};

/// Why a request got no complete response.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FetchError {
    /// No connection could be opened, so nothing was sent.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The connection broke.
    #[error("the connection broke: {0}")]
    Io(#[from] io::Error),
    /// The request is unusable, or the response is not HTTP, is cut short or is too long.
    #[error(transparent)]
    Http(#[from] core::Error),
}

/// Sends `request` on a new connection, and returns when the head of the response has come, whatever its
/// status. It follows no redirect and keeps no cookie. Only connecting has a time-out.
pub async fn send(
    runtime: &impl Runtime,
    connector: &Connector,
    request: http::Request<Vec<u8>>,
) -> Result<http::Response<Body>, FetchError> {
    let origin = Origin::of(&request.uri().to_string())?;
    let mut connection = connector.connect(runtime, &origin).await?;
    let tracer = Tracer::start("client");
    let body_tracer = tracer.and_then(|tracer| trace_request(tracer, &request));
    let (bytes, reader) = ResponseReader::send(request, connection.forwarding())?;
    connection.write_all(&bytes).await?;
    let mut body = Body {
        connection,
        reader,
        tracer: body_tracer,
        buffer: vec![0; 16 << 10],
    };
    match body.next_piece().await? {
        ResponsePiece::Head(head) => {
            if let Some(tracer) = tracer {
                trace::response(tracer, Direction::Received, &head);
            }
            Ok(head.map(|()| body))
        }
        _ => Err(core::Error::BadReply("the response has no head".into()).into()),
    }
}

/// Traces `request`, and gives the tracer for its response's body. Only MCP's bodies are traced, since those of
/// OAuth hold tokens.
fn trace_request(tracer: Tracer, request: &http::Request<Vec<u8>>) -> Option<BodyTracer> {
    trace::request(tracer, Direction::Sent, request);
    let accept = request.headers().get(http::header::ACCEPT)?.to_str().ok()?;
    if !accept.contains("text/event-stream") {
        return None;
    }
    if !request.body().is_empty() {
        tracer.message(Direction::Sent, request.body());
    }
    Some(BodyTracer::new(tracer, Direction::Received))
}

/// The body of a response. Dropping it closes the connection.
pub struct Body {
    connection: Connection,
    reader: ResponseReader,
    tracer: Option<BodyTracer>,
    buffer: Vec<u8>,
}

impl Body {
    /// The next bytes, or `None` at the end. Nothing is lost if the future is dropped.
    pub async fn chunk(&mut self) -> Result<Option<Vec<u8>>, FetchError> {
        let chunk = match self.next_piece().await? {
            ResponsePiece::Body(bytes) => Some(bytes),
            _ => None,
        };
        match (&mut self.tracer, &chunk) {
            (Some(tracer), Some(bytes)) => tracer.push(bytes),
            (Some(tracer), None) => tracer.finish_line(),
            (None, _) => {}
        }
        Ok(chunk)
    }

    /// All that is left. It fails if that is more than `max_bytes`.
    pub async fn read_to_end(&mut self, max_bytes: usize) -> Result<Vec<u8>, FetchError> {
        let mut all = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if all.len() + chunk.len() > max_bytes {
                let fault = format!("the body is over {max_bytes} bytes");
                return Err(core::Error::BadReply(fault).into());
            }
            all.extend(chunk);
        }
        Ok(all)
    }

    async fn next_piece(&mut self) -> Result<ResponsePiece, FetchError> {
        loop {
            if let Some(piece) = self.reader.poll_piece()? {
                return Ok(piece);
            }
            let len = self.connection.read(&mut self.buffer).await?;
            self.reader.handle_read(&self.buffer[..len]);
        }
    }
}

impl std::fmt::Debug for Body {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
