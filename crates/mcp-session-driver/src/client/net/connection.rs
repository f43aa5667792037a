//! An open connection, whatever it goes through.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use ureq_proto::http::{Response, StatusCode};
use ureq_proto::parser::try_parse_response;

use super::Forwarding;
use crate::runtime::Socket;

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;

/// A connection that a [`Connector`](super::Connector) has opened.
pub struct Connection {
    socket: Box<dyn Socket>,
    peer: Option<SocketAddr>,
    forwarding: Option<Forwarding>,
}

impl Connection {
    pub(super) fn new(socket: impl Socket, peer: Option<SocketAddr>) -> Self {
        Self {
            socket: Box::new(socket),
            peer,
            forwarding: None,
        }
    }

    pub(super) fn with_forwarding(mut self, forwarding: Forwarding) -> Self {
        self.forwarding = Some(forwarding);
        self
    }

    /// The address that was connected to, which may be a proxy's. A connection from
    /// [`Connector::dial`](super::Connector::dial) has none.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// How to write requests, if they go to a proxy that forwards them.
    pub fn forwarding(&self) -> Option<&Forwarding> {
        self.forwarding.as_ref()
    }

    /// Writes and flushes all of `bytes`.
    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match poll_fn(|cx| self.poll_write(cx, bytes)).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => bytes = &bytes[len..],
            }
        }
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Reads some bytes. Zero means that the peer has closed its side.
    pub async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_read(cx, buffer)).await
    }

    /// Reads the head of a response, past any interim ones such as 103. The body of the result is what
    /// arrived behind the head.
    pub(in crate::client) async fn read_head(&mut self) -> io::Result<Response<Vec<u8>>> {
        let mut input = vec![0; MAX_HEAD_BYTES];
        let mut start = 0;
        let mut end = 0;
        loop {
            let parsed = try_parse_response::<MAX_HEADERS>(&input[start..end]);
            if let Some((len, head)) = parsed.map_err(io::Error::other)? {
                start += len;
                let status = head.status();
                if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
                    return Ok(head.map(|()| input[start..end].to_vec()));
                }
            } else if end == MAX_HEAD_BYTES {
                return Err(io::Error::other("the response's head is over 64 KiB"));
            } else {
                match self.read(&mut input[end..]).await? {
                    0 => return Err(io::Error::other("the connection closed with no response")),
                    len => end += len,
                }
            }
        }
    }
}

impl Socket for Connection {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.socket.poll_read(cx, buffer)
    }

    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_read_now(cx, buffer)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.socket.poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        self.socket.close_write();
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close(cx)
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}
