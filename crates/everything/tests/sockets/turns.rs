//! A task yields before it parses a huge message, so that another worker serves the other clients meanwhile.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use mcp_session_driver::Caller;
use mcp_session_driver::runtime::{BoxFuture, Listener, Socket};
use serde_json::Value;
use testkit::{Request, rpc};

use crate::process::{Process, poll_once, post};

const HUGE: usize = 3 << 20;

/// A client that is always ready to be written to.
#[derive(Clone, Default)]
struct Peer {
    unread: Arc<Mutex<VecDeque<u8>>>,
    writes: Arc<Mutex<usize>>,
}

impl Peer {
    fn send(&self, bytes: &[u8]) {
        self.unread.lock().unwrap().extend(bytes);
    }

    fn take_writes(&self) -> usize {
        std::mem::take(&mut self.writes.lock().unwrap())
    }
}

impl Socket for Peer {
    fn poll_read(&mut self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        match self.unread.lock().unwrap().read(buffer)? {
            0 => Poll::Pending,
            len => Poll::Ready(Ok(len)),
        }
    }

    fn poll_write(&mut self, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        *self.writes.lock().unwrap() += 1;
        Poll::Ready(Ok(bytes.len()))
    }

    fn close_write(&mut self) {}
}

struct AcceptOnce(Option<Peer>);

impl Listener<Option<SocketAddr>> for AcceptOnce {
    type Socket = Peer;

    fn poll_accept(&mut self, _: &mut Context<'_>) -> Poll<io::Result<(Peer, Option<SocketAddr>)>> {
        match self.0.take() {
            Some(peer) => Poll::Ready(Ok((peer, None))),
            None => Poll::Pending,
        }
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Polls `task` for as long as it yields, and gives the number of writes to `peer` in each turn.
fn writes_by_turn(task: &mut BoxFuture<()>, peer: &Peer) -> Vec<usize> {
    let woken = Arc::new(Woken::default());
    let waker = Waker::from(woken.clone());
    let mut turns = Vec::new();
    loop {
        let polled = task.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(polled.is_pending());
        turns.push(peer.take_writes());
        if !woken.0.swap(false, Ordering::SeqCst) {
            return turns;
        }
    }
}

/// Sends `request`, with a pause before its last byte. Gives the writes in each turn after that byte.
fn serve_in_turns(mut task: BoxFuture<()>, peer: &Peer, request: &[u8]) -> Vec<usize> {
    let (most, last_byte) = request.split_at(request.len() - 1);
    peer.send(most);
    writes_by_turn(&mut task, peer);
    peer.send(last_byte);
    writes_by_turn(&mut task, peer)
}

fn echo(len: usize) -> Value {
    rpc::echo(1, &"x".repeat(len))
}

fn echo_on_a_connection(len: usize) -> Vec<usize> {
    let process = Process::default();
    let server = process.server(|_| {});
    let peer = Peer::default();
    let mut serving = pin!(server.serve_on(process.clone(), AcceptOnce(Some(peer.clone()))));
    assert!(poll_once(serving.as_mut()).is_pending());
    let connection = process.take_tasks().pop().unwrap();
    let request = Request::post(&echo(len)).without("Accept");
    serve_in_turns(connection, &peer, &request.bytes())
}

fn echo_on_a_pipe(len: usize) -> Vec<usize> {
    let process = Process::default();
    let server = process.server(|_| {});
    let peer = Peer::default();
    let socket = peer.clone();
    let pipe = async move {
        let serving = server.serve_pipe_on(process, socket, Caller::default());
        serving.await.unwrap();
    };
    let line = format!("{}\n", echo(len));
    serve_in_turns(Box::pin(pipe), &peer, line.as_bytes())
}

#[test]
fn a_connection_yields_before_it_parses_a_huge_request() {
    let turns = echo_on_a_connection(HUGE);
    assert!(matches!(turns[..], [0, (1..), ..]), "{turns:?}");
}

#[test]
fn a_pipe_yields_before_it_parses_a_message_only_if_that_is_huge() {
    assert_eq!(echo_on_a_pipe(100)[0], 1);
    assert_eq!(echo_on_a_pipe(HUGE)[..2], [0, 1]);
}

#[test]
fn a_hosts_task_yields_before_it_parses_a_huge_request() {
    let server = Process::default().server(|_| {});
    let body = echo(HUGE).to_string();
    let mut body = body.as_bytes();
    let mut serving = pin!(server.handle(post(), &mut body));
    assert!(poll_once(serving.as_mut()).is_pending());
    let status = poll_once(serving).map(|(head, _)| head.status());
    assert_eq!(status, Poll::Ready(200));
}
