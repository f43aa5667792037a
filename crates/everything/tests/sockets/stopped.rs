//! A process that is stopped for longer than its time-outs, and whose timers run first when it goes on.

use std::io;
use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::Duration;

use mcp_session_driver::Caller;
use mcp_session_driver::hosted::RequestBody;
use mcp_session_driver::runtime::Socket;
use mcp_session_smol::smol::block_on;
use testkit::rpc;

use crate::process::{Process, poll_once, post};

const TIMEOUT: Duration = Duration::from_millis(1);

/// A client that sends what the test gives it, and has no room for what it is sent.
struct Peer(mpsc::Receiver<String>);

impl Socket for Peer {
    fn poll_read(&mut self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        match self.0.try_recv() {
            Ok(text) => Poll::Ready(io::Read::read(&mut text.as_bytes(), buffer)),
            Err(_) => Poll::Pending,
        }
    }

    fn poll_write(&mut self, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Pending
    }

    fn close_write(&mut self) {}
}

impl RequestBody for Peer {
    fn declared_len(&self) -> Option<usize> {
        None
    }

    fn poll_append(&mut self, _: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<io::Result<bool>> {
        let Ok(text) = self.0.try_recv() else {
            return Poll::Pending;
        };
        buffer.extend(text.bytes());
        Poll::Ready(Ok(true))
    }
}

#[test]
fn a_session_is_kept_for_a_request_that_may_be_waiting() {
    let process = Process::default();
    let server = process.server(|limits| limits.handshake_timeout = TIMEOUT);
    let initialize = rpc::initialize(rpc::LATEST).to_string();
    block_on(server.handle(post(), &mut initialize.as_bytes()));
    process.stop_and_continue();
    assert_eq!(server.stats().sessions, 1);
}

#[test]
fn a_body_that_a_host_has_yet_to_read_is_served() {
    let process = Process::default();
    let server = process.server(|limits| limits.body_timeout = TIMEOUT);
    let (client, sent) = mpsc::channel();
    let mut body = Peer(sent);
    let mut serving = pin!(server.handle(post(), &mut body));
    assert!(poll_once(serving.as_mut()).is_pending());
    process.stop_and_continue();
    assert!(poll_once(serving.as_mut()).is_pending());
    client.send(rpc::ping(1).to_string()).unwrap();
    assert_eq!(block_on(serving).0.status(), 200);
}

#[test]
fn a_pipe_is_kept_for_a_reader_that_may_have_caught_up() {
    let process = Process::default();
    let server = process.server(|limits| limits.write_timeout = TIMEOUT);
    let (client, sent) = mpsc::channel();
    let mut serving = pin!(server.serve_pipe_on(process.clone(), Peer(sent), Caller::default()));
    assert!(poll_once(serving.as_mut()).is_pending());
    process.stop_and_continue();
    client.send(format!("{}\n", rpc::ping(1))).unwrap();
    assert!(poll_once(serving).is_pending());
    assert!(server.stats().buffered_bytes > 0, "no write is waiting");
}
