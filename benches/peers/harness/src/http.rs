//! An HTTP/1.1 client connection that is cheap enough to keep a fast server busy.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, ensure};
use httparse::Status;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const READ_BYTES: usize = 16 << 10;

/// What a response's head says.
#[derive(Default)]
pub struct Head {
    pub status: u16,
    pub is_event_stream: bool,
    pub session: Option<String>,
}

/// What comes next in the body.
#[derive(Clone, Copy)]
enum Framing {
    Length(usize),
    ChunkSize,
    Chunk(usize),
    ChunkEnd,
    Trailers,
    UntilClose,
}

pub struct Connection {
    socket: TcpStream,
    input: Vec<u8>,
    consumed: usize,
    framing: Framing,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        // Leaves no port in TIME_WAIT, or rounds of 10,000 connections would run out of them.
        socket.set_zero_linger()?;
        Ok(Self {
            socket,
            input: Vec::new(),
            consumed: 0,
            framing: Framing::Length(0),
        })
    }

    /// Sends a whole request and reads the head of its response.
    pub async fn request(&mut self, request: &[u8]) -> Result<Head> {
        self.socket.write_all(request).await?;
        loop {
            ensure!(
                self.fill().await?,
                "the server closed the connection without a response"
            );
            if let Some(head) = self.parse_head()? {
                return Ok(head);
            }
        }
    }

    /// Appends at least one more byte of the body to `body`, or returns false at its end.
    pub async fn read_body(&mut self, body: &mut Vec<u8>) -> Result<bool> {
        let before = body.len();
        loop {
            while self.decode(body)? {}
            if body.len() > before || matches!(self.framing, Framing::Length(0)) {
                return Ok(body.len() > before);
            }
            if !self.fill().await? {
                ensure!(
                    matches!(self.framing, Framing::UntilClose),
                    "the body was cut short"
                );
                return Ok(false);
            }
        }
    }

    async fn fill(&mut self) -> Result<bool> {
        self.input.drain(..self.consumed);
        self.consumed = 0;
        self.input.reserve(READ_BYTES);
        let read = self.socket.read_buf(&mut self.input).await?;
        if self.input.len() == self.input.capacity() {
            self.input.reserve(read);
        }
        Ok(read > 0)
    }

    fn parse_head(&mut self) -> Result<Option<Head>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let Status::Complete(length) = response.parse(&self.input[self.consumed..])? else {
            return Ok(None);
        };
        let mut head = Head {
            status: response.code.context("no status")?,
            ..Head::default()
        };
        self.framing = if head.status == 204 {
            Framing::Length(0)
        } else {
            Framing::UntilClose
        };
        for header in response.headers {
            let is = |name: &str| header.name.eq_ignore_ascii_case(name);
            if is("content-length") {
                self.framing = Framing::Length(str::from_utf8(header.value)?.parse()?);
            } else if is("transfer-encoding") {
                self.framing = Framing::ChunkSize;
            } else if is("content-type") {
                head.is_event_stream = header.value.starts_with(b"text/event-stream");
            } else if is("mcp-session-id") {
                head.session = Some(str::from_utf8(header.value)?.to_owned());
            }
        }
        self.consumed += length;
        Ok(Some(head))
    }

    /// Takes one step through the buffered body, and says whether there was one to take.
    fn decode(&mut self, body: &mut Vec<u8>) -> Result<bool> {
        let input = &self.input[self.consumed..];
        let mut take = |limit: usize| {
            let taken = limit.min(input.len());
            body.extend_from_slice(&input[..taken]);
            taken
        };
        let (used, next) = match self.framing {
            Framing::UntilClose => (take(usize::MAX), Framing::UntilClose),
            Framing::Length(left) => (
                take(left),
                Framing::Length(left.saturating_sub(input.len())),
            ),
            Framing::Chunk(left) if left > input.len() => {
                (take(left), Framing::Chunk(left - input.len()))
            }
            Framing::Chunk(left) => (take(left), Framing::ChunkEnd),
            Framing::ChunkSize => {
                match httparse::parse_chunk_size(input).map_err(|error| anyhow!("{error}"))? {
                    Status::Partial => return Ok(false),
                    Status::Complete((used, 0)) => (used, Framing::Trailers),
                    Status::Complete((used, size)) => (used, Framing::Chunk(size.try_into()?)),
                }
            }
            Framing::ChunkEnd if input.len() < 2 => return Ok(false),
            Framing::ChunkEnd => {
                ensure!(
                    input.starts_with(b"\r\n"),
                    "a chunk is longer than it declared"
                );
                (2, Framing::ChunkSize)
            }
            Framing::Trailers => {
                match httparse::parse_headers(input, &mut [httparse::EMPTY_HEADER; 8])? {
                    Status::Partial => return Ok(false),
                    Status::Complete((used, _)) => (used, Framing::Length(0)),
                }
            }
        };
        self.consumed += used;
        self.framing = next;
        Ok(used > 0)
    }
}
