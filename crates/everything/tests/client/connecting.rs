//! The way to a server: names, addresses, proxies, a connection of the caller's own, and tokens.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;

use crate::{Served, on_each_runtime};

on_each_runtime!(
    an_address_that_drops_packets_is_overtaken,
    each_step_that_fails_has_its_own_error,
    plain_http_is_forwarded_by_the_proxy_with_its_credentials,
    the_caller_can_supply_the_connection,
    a_failed_token_provider_is_the_error,
);

/// The schemes that need no certificate.
const SCHEMES: &[&str] = if cfg!(feature = "websocket") {
    &["http", "ws"]
} else {
    &["http"]
};

async fn assert_echoes<R: Runtime + Default>(url: &str, options: Options) {
    let client = Client::<R>::connect_with(url, options).await.unwrap();
    let reply = client.call_tool("echo", json!({"text": "through"})).await;
    assert_eq!(reply.unwrap().text(), "through");
    client.close().await;
}

fn resolving_to(addresses: Vec<SocketAddr>) -> Connector {
    Connector::new().resolver(async move |_, _| Ok(addresses))
}

/// A listener whose queue is full, so that the system drops further attempts in silence.
fn black_hole() -> (TcpListener, Vec<TcpStream>) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    socket.listen(1).unwrap();
    let listener = TcpListener::from(socket);
    let address = listener.local_addr().unwrap();
    let attempts =
        (0..16).map(|_| TcpStream::connect_timeout(&address, Duration::from_millis(200)));
    (listener, attempts.map_while(Result::ok).collect())
}

async fn an_address_that_drops_packets_is_overtaken<R: Runtime + Default>() {
    let served = Served::everything();
    let (hole, _queued) = black_hole();
    let connector = resolving_to(vec![hole.local_addr().unwrap(), served.address]);
    for scheme in SCHEMES {
        let url = format!("{scheme}://localhost:{}/mcp", served.address.port());
        assert_echoes::<R>(&url, Options::new().connector(connector.clone())).await;
    }
}

async fn each_step_that_fails_has_its_own_error<R: Runtime + Default>() {
    let served = Served::everything();
    let origin = Origin::of("http://localhost:1").unwrap();
    let fail =
        async |connector: Connector| connector.tunnel(&R::default(), &origin).await.unwrap_err();

    let error = fail(resolving_to(Vec::new())).await;
    assert!(matches!(error, ConnectError::Name { .. }), "{error}");

    let public_only = resolving_to(vec![served.address]).allow_addresses(|ip| !ip.is_loopback());
    let error = fail(public_only.clone()).await;
    assert!(matches!(error, ConnectError::Forbidden { .. }), "{error}");

    let (hole, _queued) = black_hole();
    let silent = resolving_to(vec![hole.local_addr().unwrap()]);
    let error = fail(silent.timeout(Duration::from_millis(100))).await;
    assert!(matches!(error, ConnectError::Connect { .. }), "{error}");

    let proxy = ForwardProxy::to(served.address);
    let anonymous = Proxy::url(&proxy.address.to_string()).unwrap();
    let error = fail(Connector::new().proxy(anonymous.clone())).await;
    assert!(
        matches!(
            error,
            ConnectError::Proxy {
                status: Some(407),
                ..
            }
        ),
        "{error}"
    );
    let error = fail(public_only.proxy(anonymous)).await;
    assert!(matches!(error, ConnectError::Forbidden { .. }), "{error}");

    let not_tls = Origin::of(&served.url.replace("http", "https")).unwrap();
    let outcome = Connector::new().connect(&R::default(), &not_tls).await;
    assert!(
        matches!(outcome, Err(ConnectError::Tls { .. })),
        "{outcome:?}"
    );
}

/// Wants the user `me` with the password `p@ss`, and passes each connection on to one server.
struct ForwardProxy {
    address: SocketAddr,
    /// The first line of each connection.
    lines: Arc<Mutex<Vec<String>>>,
}

impl ForwardProxy {
    fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let lines = Arc::<Mutex<Vec<String>>>::default();
        let seen = lines.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let seen = seen.clone();
                std::thread::spawn(move || Self::relay(client, server, &seen));
            }
        });
        Self { address, lines }
    }

    fn relay(
        mut client: TcpStream,
        server: SocketAddr,
        seen: &Mutex<Vec<String>>,
    ) -> std::io::Result<()> {
        let mut requests = BufReader::new(client.try_clone()?);
        let mut head = String::new();
        while requests.read_line(&mut head)? > 2 {}
        seen.lock()
            .unwrap()
            .extend(head.lines().next().map(String::from));
        if !head.contains("uthorization: Basic bWU6cEBzcw==\r\n") {
            return client.write_all(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n");
        }
        let mut upstream = TcpStream::connect(server)?;
        if head.starts_with("CONNECT") {
            client.write_all(b"HTTP/1.0 200 Connection established\r\n\r\n")?;
        } else {
            upstream.write_all(head.as_bytes())?;
        }
        let mut responses = upstream.try_clone()?;
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut responses, &mut client);
            client.shutdown(std::net::Shutdown::Both)
        });
        std::io::copy(&mut requests, &mut upstream)?;
        upstream.shutdown(std::net::Shutdown::Both)
    }
}

async fn plain_http_is_forwarded_by_the_proxy_with_its_credentials<R: Runtime + Default>() {
    let served = Served::everything();
    let expected = [
        format!("POST {} HTTP/1.1", served.url),
        format!("CONNECT {} HTTP/1.1", served.address),
    ];
    for (scheme, expected) in SCHEMES.iter().zip(expected) {
        let proxy = ForwardProxy::to(served.address);
        let through = |credentials| {
            let url = format!("http://{credentials}@{}", proxy.address);
            Options::new().proxy(Proxy::url(&url).unwrap())
        };
        let url = served.url.replace("http", scheme);
        assert_echoes::<R>(&url, through("me:p%40ss")).await;
        assert_eq!(proxy.lines.lock().unwrap()[0], expected);

        let error = Client::<R>::connect_with(&url, through("me:wrong"))
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("407") && !error.may_have_run(),
            "{error}"
        );
    }
}

async fn the_caller_can_supply_the_connection<R: Runtime + Default>() {
    let served = Served::everything();
    let address = served.address;
    let connector = resolving_to(Vec::new()).dial(async move |origin: Origin| {
        assert_eq!(origin.to_string(), "localhost:80");
        R::default().connect("127.0.0.1", address.port()).await
    });
    for scheme in SCHEMES {
        let url = format!("{scheme}://localhost/mcp");
        assert_echoes::<R>(&url, Options::new().connector(connector.clone())).await;
    }
}

#[cfg(unix)]
#[test]
fn each_adapter_calls_a_server_on_a_unix_socket() {
    use mcp_session_smol::{Smol, smol};
    use mcp_session_std::Threads;
    use mcp_session_tokio::Tokio;

    async fn check<R: Runtime + Default>(connector: Connector) {
        for scheme in SCHEMES {
            let options = Options::new().connector(connector.clone());
            assert_echoes::<R>(&format!("{scheme}://localhost/mcp"), options).await;
        }
    }

    let served = Served::everything();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mcp.sock");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(async { tokio::net::UnixListener::bind(&path).unwrap() });
    let address = served.address;
    runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = tokio::net::TcpStream::connect(address).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    runtime.block_on(check::<Tokio>(mcp_session_tokio::client::unix_socket(
        &path,
    )));
    smol::block_on(check::<Smol>(mcp_session_smol::client::unix_socket(&path)));
    mcp_session_std::block_on(check::<Threads>(mcp_session_std::client::unix_socket(
        &path,
    )));
}

async fn a_failed_token_provider_is_the_error<R: Runtime + Default>() {
    let served = Served::everything();
    for scheme in SCHEMES {
        let deny = async |_| Err::<String, _>(std::io::Error::other("the login was denied"));
        let url = served.url.replace("http", scheme);
        let outcome = Client::<R>::connect_with(&url, Options::new().token_provider(deny)).await;
        let Err(Error::Token(cause)) = outcome else {
            panic!("{outcome:?}")
        };
        let cause = cause.downcast_ref::<std::io::Error>().unwrap();
        assert_eq!(cause.to_string(), "the login was denied");
    }
}
