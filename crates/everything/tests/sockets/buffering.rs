//! An application's own socket that holds back what is written until it is flushed, as TLS does.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mcp_session_driver::Server;
use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::{Connector, Options};
use mcp_session_driver::runtime::{Listener, Socket};
use mcp_session_tokio::Tokio;
use serde_json::json;
use testkit::rpc::{self, text_of};
use testkit::{Request, Site};
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

use crate::host::Host;
use crate::wire::count;

struct Buffered(BufWriter<TcpStream>);

impl Socket for Buffered {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        ready!(Pin::new(&mut self.0).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(buffer.filled().len()))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn close_write(&mut self) {}
}

struct BufferedListener(TcpListener);

impl Listener for BufferedListener {
    type Socket = Buffered;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Buffered, SocketAddr)>> {
        let (stream, peer) = ready!(self.0.poll_accept(cx))?;
        Poll::Ready(Ok((Buffered(BufWriter::new(stream)), peer)))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_events_and_refusals_are_flushed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let site = Site(listener.local_addr().unwrap());
    let server = Server::new(everything::config(), everything::router());
    let listener = BufferedListener(listener);
    tokio::spawn(async move { server.serve_on(Tokio::current(), listener).await });

    let reply = site.fetch(Request::post(&rpc::echo(1, "hello")));
    assert_eq!(text_of(&reply.last()), "hello");

    let long_call = count(1_000_000, json!({ "interval_ms": 200 }));
    let mut stream = site.start(Request::stateless(&long_call));
    let first_events = stream.until(|seen| !seen.numbers().is_empty());
    assert!(
        first_events.numbers().len() < 40,
        "they waited for a full buffer"
    );

    let refusal = site.fetch(Request::post_bytes(*b"{"));
    assert_eq!(refusal.status, 400);
}

fn dial_buffered(address: SocketAddr) -> Connector {
    Connector::new().dial(async move |_| {
        let stream = TcpStream::connect(address).await?;
        Ok(Buffered(BufWriter::new(stream)))
    })
}

#[tokio::test]
async fn a_clients_requests_are_flushed() {
    let site = Host::tokio().start();
    let options = Options::new().connector(dial_buffered(site.0));
    let client = Client::<Tokio>::connect_with("http://localhost/mcp", options);
    let client = client.await.unwrap();
    let reply = client.call_tool("echo", json!({ "text": "hello" })).await;
    assert_eq!(reply.unwrap().text(), "hello");
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn a_clients_tls_records_are_flushed() {
    use mcp_session_driver::client::prelude::{Origin, rustls};
    use tokio::io::AsyncReadExt;

    /// The first byte of a TLS record that holds a handshake message.
    const HANDSHAKE: u8 = 22;

    #[allow(deprecated, reason = "it is the provider that the client has")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let connector = dial_buffered(listener.local_addr().unwrap()).tls(config.into());
    let origin = Origin::of("https://localhost").unwrap();
    tokio::spawn(async move { connector.connect(&Tokio::current(), &origin).await });

    let (mut stream, _) = listener.accept().await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), HANDSHAKE);
}
