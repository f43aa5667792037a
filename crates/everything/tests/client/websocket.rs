//! The client's side of a WebSocket, against scripted servers.
#![cfg(feature = "websocket")]

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mcp_session_std::client::{Client, Error, Options, blocking};
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

/// A server that the test plays, and a client that is connecting to it.
struct Script {
    listener: TcpListener,
    connecting: JoinHandle<Result<Client, Error>>,
}

/// An upgrade request that has no answer yet.
struct Upgrade {
    socket: TcpStream,
    head: Vec<String>,
}

impl Script {
    /// `url` has `ADDRESS` in place of the host and the port.
    fn start(url: &str, options: Options) -> Self {
        let listener = mcp_session_driver::bind("127.0.0.1:0").unwrap();
        let url = url.replace("ADDRESS", &listener.local_addr().unwrap().to_string());
        // A loaded machine must not make the client fall back.
        let options = options.configure(|config| config.probe_timeout = config.handshake_timeout);
        Self {
            listener,
            connecting: thread::spawn(move || Client::connect_with(&url, options)),
        }
    }

    fn accept(&self) -> Upgrade {
        self.listener.set_nonblocking(true).unwrap();
        let mut accepted = None;
        testkit::eventually(|| {
            assert!(!self.connecting.is_finished(), "the client has given up");
            accepted = self.listener.accept().ok();
            accepted.is_some()
        });
        let (socket, _) = accepted.unwrap();
        socket.set_nonblocking(false).unwrap();
        let patience = Some(Duration::from_secs(120));
        socket.set_read_timeout(patience).unwrap();
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let head = lines.take_while(|line| !line.is_empty()).collect();
        Upgrade { socket, head }
    }

    /// Switches protocols, and answers the probe.
    fn connect(self, mut upgrade: Upgrade) -> (Client, WebSocket<TcpStream>) {
        upgrade.write(&upgrade.switch());
        let mut server = WebSocket::from_raw_socket(upgrade.socket, Role::Server, None);
        while !server.read().unwrap().is_text() {}
        let found = r#"{"jsonrpc":"2.0","id":1,"result":{"supportedVersions":["2026-07-28"]}}"#;
        server.send(Message::text(found)).unwrap();
        (self.connecting.join().unwrap().unwrap(), server)
    }
}

impl Upgrade {
    fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(": "));
        let (_, value) = headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
        Some(value)
    }

    fn switch(&self) -> String {
        let key = derive_accept_key(self.header("sec-websocket-key").unwrap().as_bytes());
        format!(
            "HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Protocol: mcp\r\nSec-WebSocket-Accept: {key}\r\n\r\n"
        )
    }

    fn write(&mut self, response: &str) {
        self.socket.write_all(response.as_bytes()).unwrap();
    }
}

#[test]
fn the_upgrade_has_a_path_and_the_urls_credentials() {
    let script = Script::start("ws://me:p%40ss@ADDRESS?key=1", Options::new());
    let upgrade = script.accept();
    assert_eq!(upgrade.head[0], "GET /?key=1 HTTP/1.1");
    assert_eq!(upgrade.header("authorization"), Some("Basic bWU6cEBzcw=="));
    let address = script.listener.local_addr().unwrap().to_string();
    assert_eq!(upgrade.header("host"), Some(&*address));
    let user_agent = upgrade.header("user-agent").unwrap();
    assert!(user_agent.starts_with("mcp-session/"));
    script.connect(upgrade);
}

#[test]
fn early_hints_before_the_switch_are_passed_over() {
    let script = Script::start("ws://ADDRESS/mcp", Options::new());
    let mut upgrade = script.accept();
    upgrade.write("HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n");
    script.connect(upgrade);
}

#[test]
fn a_403_for_scope_reaches_the_token_provider() {
    let provide = blocking(|challenge: Option<String>| match challenge {
        Some(challenge) if challenge.contains("write") => Some("wide".to_owned()),
        _ => Some("narrow".to_owned()),
    });
    let script = Script::start("ws://ADDRESS/mcp", Options::new().token_provider(provide));
    let mut first = script.accept();
    assert_eq!(first.header("authorization"), Some("Bearer narrow"));
    let challenge = r#"Bearer error="insufficient_scope", scope="write""#;
    first.write(&format!(
        "HTTP/1.1 403 \r\nWWW-Authenticate: {challenge}\r\nContent-Length: 0\r\n\r\n"
    ));
    let second = script.accept();
    assert_eq!(second.header("authorization"), Some("Bearer wide"));
    script.connect(second);
}

#[test]
fn a_server_that_says_when_it_will_be_back_is_waited_for() {
    let script = Script::start("ws://ADDRESS/mcp", Options::new());
    let mut first = script.accept();
    first.write("HTTP/1.1 503 \r\nRetry-After: 0\r\nContent-Length: 0\r\n\r\n");
    // While it restarts, a connection gets no response.
    drop(script.accept());
    let third = script.accept();
    script.connect(third);
}

#[test]
fn a_refused_upgrade_names_its_step_and_has_run_nothing() {
    let script = Script::start("ws://ADDRESS/mcp", Options::new());
    let mut upgrade = script.accept();
    upgrade.write("HTTP/1.1 502 \r\nContent-Length: 0\r\n\r\n");
    let error = script.connecting.join().unwrap().unwrap_err();
    assert_eq!(error.to_string(), "WebSocket upgrade: HTTP 502");
    assert!(!error.may_have_run());
}

#[test]
fn a_switch_that_does_not_match_the_request_is_refused() {
    for (right, wrong) in [
        ("Upgrade: websocket", "Upgrade: h2c"),
        ("Connection: Upgrade", "Connection: close"),
        ("Accept: ", "Accept: x"),
        ("Protocol: mcp", "Protocol: chat"),
        ("Protocol: mcp", "Extensions: permessage-deflate"),
    ] {
        let script = Script::start("ws://ADDRESS/mcp", Options::new());
        let mut upgrade = script.accept();
        upgrade.write(&upgrade.switch().replace(right, wrong));
        let error = script.connecting.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("does not match"), "{error}");
    }
}

#[test]
fn an_idle_client_sends_heartbeats() {
    let options = Options::new().configure(|it| it.read_timeout = Duration::from_millis(30));
    let script = Script::start("ws://ADDRESS/mcp", options);
    let upgrade = script.accept();
    let (_client, mut server) = script.connect(upgrade);
    for _ in 0..3 {
        assert!(server.read().unwrap().is_ping());
    }
}

#[test]
fn closing_keeps_the_connection_whole_while_the_servers_close_may_come() {
    let script = Script::start("ws://ADDRESS/mcp", Options::new());
    let upgrade = script.accept();
    let (client, mut server) = script.connect(upgrade);
    let started = Instant::now();
    drop(client);
    // The server never answers, so the client waits for as long as it may.
    while !server.read().unwrap().is_close() {}
    std::io::copy(server.get_mut(), &mut std::io::sink()).unwrap();
    assert!(started.elapsed() >= Duration::from_millis(900));
}
