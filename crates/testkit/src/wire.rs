//! Blocking connections to a server under test.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Request, Response, rpc};

/// Reached only when a test is about to fail, so it can be far longer than a loaded machine needs.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for `condition`.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A server's address.
#[derive(Clone, Copy, Debug)]
pub struct Site(pub SocketAddr);

impl Site {
    pub fn connect(self) -> Wire {
        let socket = TcpStream::connect(self.0).expect("the server listens");
        socket
            .set_nodelay(true)
            .and(socket.set_read_timeout(Some(PATIENCE)))
            .and(socket.set_write_timeout(Some(PATIENCE)))
            .unwrap();
        Wire {
            socket,
            received: Vec::new(),
        }
    }

    pub fn start(self, request: Request) -> Wire {
        let mut wire = self.connect();
        wire.send(&request.bytes());
        wire
    }

    #[track_caller]
    pub fn fetch(self, request: Request) -> Response {
        self.start(request).whole()
    }

    #[track_caller]
    pub fn post(self, session: &str, message: &Value) -> Response {
        self.fetch(Request::post(message).session(session))
    }

    /// Shakes hands, and gives the session's ID.
    #[track_caller]
    pub fn open(self) -> String {
        let opened = self.fetch(Request::post(&rpc::initialize(rpc::LATEST)));
        let session = opened
            .header("mcp-session-id")
            .unwrap_or_else(|| panic!("no session in {opened:?}"));
        assert_eq!(
            self.post(
                session,
                &rpc::notification("notifications/initialized", json!({}))
            )
            .status,
            202
        );
        session.into()
    }

    /// An initialized HTTP+SSE session: its stream, and where to POST.
    #[track_caller]
    pub fn open_http_sse(self) -> (Wire, String) {
        let mut stream = self.start(Request::get());
        let endpoint = stream
            .until(|seen| seen.endpoint().is_some())
            .endpoint()
            .unwrap();
        assert_eq!(
            self.fetch(Request::post(&rpc::initialize("2024-11-05")).to(&endpoint))
                .status,
            202
        );
        stream.until(|seen| !seen.messages().is_empty());
        (stream, endpoint)
    }
}

#[derive(Debug)]
pub struct Wire {
    pub socket: TcpStream,
    /// What has arrived of the current response.
    pub received: Vec<u8>,
}

impl Wire {
    #[track_caller]
    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).expect("the server reads");
    }

    /// Reads until the response so far satisfies `enough`.
    #[track_caller]
    pub fn until(&mut self, enough: impl Fn(&Response) -> bool) -> Response {
        // Keep-alives hold off the socket's own time-out.
        let started = Instant::now();
        loop {
            let seen = Response::parse(&self.received);
            assert!(started.elapsed() < 2 * PATIENCE, "it never came: {seen:?}");
            match seen {
                Some(seen) if enough(&seen) => return seen,
                _ => assert!(
                    !seen.as_ref().is_some_and(|seen| seen.complete) && self.read_more(),
                    "it ended early: {seen:?}"
                ),
            }
        }
    }

    /// Reads a whole response, and leaves what follows for the next.
    #[track_caller]
    pub fn whole(&mut self) -> Response {
        let response = self.until(|seen| seen.complete);
        self.received.drain(..response.len);
        response
    }

    /// Reads until the server closes the connection.
    #[track_caller]
    pub fn to_close(&mut self) -> Option<Response> {
        while self.read_more() {}
        Response::parse(&self.received)
    }

    /// Says whether the connection is still open.
    #[track_caller]
    pub fn read_more(&mut self) -> bool {
        // Reads grow with the response, so that parsing it again after each stays cheap.
        let mut buffer = vec![0; 65_536 + self.received.len()];
        let len = self
            .socket
            .read(&mut buffer)
            .expect("the server sends or closes");
        self.received.extend_from_slice(&buffer[..len]);
        len > 0
    }
}
