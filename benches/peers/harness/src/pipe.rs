//! Loads a server on its standard input and output or on a WebSocket, with small calls in one session.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{
    call::{Call, Check, excerpt},
    load::Sample,
    rows::{Dialect, Workload},
    samples,
    server::Server,
};

pub struct Client {
    input: Box<dyn AsyncWrite + Unpin>,
    output: BufReader<Box<dyn AsyncRead + Unpin>>,
    is_websocket: bool,
    next_id: u64,
    in_flight: BTreeSet<u64>,
    line: Vec<u8>,
}

#[derive(Deserialize)]
struct Response {
    id: u64,
}

/// The first byte of a WebSocket frame that holds a whole text.
const TEXT_FRAME: u8 = 0x81;
/// The length in a frame's second byte which says that two more bytes hold the real one.
const LONGER: u8 = 126;
/// The length in that byte which says that eight more bytes hold the real one.
const LONGEST: u8 = 127;
const MASKED: u8 = 0x80;

impl Client {
    fn new(
        input: impl AsyncWrite + Unpin + 'static,
        output: impl AsyncRead + Unpin + 'static,
    ) -> Self {
        Self {
            input: Box::new(input),
            output: BufReader::new(Box::new(output)),
            is_websocket: false,
            next_id: 0,
            in_flight: BTreeSet::new(),
            line: Vec::new(),
        }
    }

    async fn on_stdio(server: &mut Server) -> Result<Self> {
        let (input, output) = server.pipes()?;
        Self::new(input, output).initialize().await
    }

    pub async fn on_websocket(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (output, input) = socket.into_split();
        let mut client = Self::new(input, output);
        client.upgrade().await?;
        client.initialize().await
    }

    async fn initialize(mut self) -> Result<Self> {
        self.call(&Call::initialize()).await?;
        self.write(r#"{"method":"notifications/initialized","jsonrpc":"2.0"}"#)
            .await?;
        Ok(self)
    }

    pub async fn call(&mut self, call: &Call) -> Result<()> {
        self.send(call).await?;
        self.receive(call).await
    }

    async fn upgrade(&mut self) -> Result<()> {
        let request = "GET /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                       Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
        self.input.write_all(request.as_bytes()).await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && self.output.read_line(&mut head).await? > 0 {}
        ensure!(head.starts_with("HTTP/1.1 101"), "no WebSocket: {head}");
        self.is_websocket = true;
        Ok(())
    }

    async fn write(&mut self, message: &str) -> Result<()> {
        if !self.is_websocket {
            return Ok(self
                .input
                .write_all(format!("{message}\n").as_bytes())
                .await?);
        }
        let mut frame = vec![TEXT_FRAME];
        if let Ok(len @ ..LONGER) = u8::try_from(message.len()) {
            frame.push(MASKED | len);
        } else if let Ok(len) = u16::try_from(message.len()) {
            frame.push(MASKED | LONGER);
            frame.extend(len.to_be_bytes());
        } else {
            frame.push(MASKED | LONGEST);
            frame.extend(u64::try_from(message.len())?.to_be_bytes());
        }
        let mask = [1, 2, 3, 4];
        frame.extend(mask);
        frame.extend(
            message
                .bytes()
                .zip(mask.iter().cycle())
                .map(|(byte, mask)| byte ^ mask),
        );
        Ok(self.input.write_all(&frame).await?)
    }

    async fn read(&mut self) -> Result<()> {
        self.line.clear();
        if !self.is_websocket {
            self.output.read_until(b'\n', &mut self.line).await?;
            return Ok(());
        }
        ensure!(self.output.read_u8().await? == TEXT_FRAME, "not a text");
        let len = match self.output.read_u8().await? {
            LONGER => self.output.read_u16().await?.into(),
            LONGEST => self.output.read_u64().await?,
            len => len.into(),
        };
        self.line.resize(len.try_into()?, 0);
        self.output.read_exact(&mut self.line).await?;
        Ok(())
    }

    /// Each message has a write of its own, as with the SDKs.
    async fn send(&mut self, Call { method, params, .. }: &Call) -> Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        self.in_flight.insert(id);
        let params = format!(r#"{{{params}"_meta":{{"progressToken":{id}}}}}"#);
        let line =
            format!(r#"{{"method":"{method}","params":{params},"jsonrpc":"2.0","id":{id}}}"#);
        self.write(&line).await
    }

    async fn receive(&mut self, call: &Call) -> Result<()> {
        self.read().await?;
        let Response { id } = serde_json::from_slice(&self.line)
            .with_context(|| format!("not a response: {}", excerpt(&self.line)))?;
        ensure!(
            self.in_flight.remove(&id),
            "no call in flight has the ID {id}"
        );
        Check::new(call, id).message(&self.line)
    }

    /// Keeps `depth` calls in flight for `duration`, and says how many were made.
    async fn call_for(&mut self, call: &Call, depth: usize, duration: Duration) -> Result<u64> {
        let (first, deadline) = (self.next_id, Instant::now() + duration);
        loop {
            while self.in_flight.len() < depth && Instant::now() < deadline {
                self.send(call).await?;
            }
            if self.in_flight.is_empty() {
                return Ok(self.next_id - first);
            }
            self.receive(call).await?;
        }
    }
}

pub async fn measure(
    server: &mut Server,
    workload: Workload,
    duration: Duration,
) -> Result<Sample> {
    let mut client = match workload.dialect {
        Dialect::WebSocket => Client::on_websocket(server.address).await?,
        _ => Client::on_stdio(server).await?,
    };
    let depth = workload.connections;
    let echo = Call::echo(samples::SHORT_TEXT, None);
    client.call_for(&echo, depth, duration / 4).await?;

    let (start, cpu_before) = (Instant::now(), server.cpu_time()?);
    let calls = client.call_for(&echo, depth, duration).await?;
    let cpu = server.cpu_time()? - cpu_before;
    ensure!(calls > 0, "no call fitted into the duration");
    Ok(Sample {
        figure: cpu.as_secs_f64() * 1e6 / calls as f64,
        busy: Some(cpu.div_duration_f64(start.elapsed())),
    })
}
