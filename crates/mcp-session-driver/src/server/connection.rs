//! The one loop that serves an HTTP/1.1 connection, on any runtime.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use mcp_session_core::Time;
use mcp_session_core::server::{
    self as core, Caller, LINGER, Refusal, RequestHead, Response, Step,
};

use super::exchange::Exchange;
use super::lifecycle::{Phase, Ticket};
#[cfg(feature = "websocket")]
use super::websocket::Upgrade;
use super::{Server, buffers, turns};
use crate::alarm::Alarm;
use crate::clock;
use crate::runtime::{Runtime, Socket};

/// A peer that is always ready gets this many turns before the thread's other tasks get one.
const TURNS_BEFORE_YIELD: u32 = 64;

/// The connection is over: the peer left, a deadline passed, or the server stopped.
struct Closed;

#[cfg(not(feature = "websocket"))]
type Upgrade = std::convert::Infallible;

/// What the loop waits for next. It is small, since an idle stream's memory is mostly this task.
enum Next {
    Input,
    Authentication(RequestHead),
    OtherPath(RequestHead, Vec<u8>),
    Response(Exchange),
    #[cfg(feature = "websocket")]
    Upgrade(RequestHead),
    Flush,
    Close,
}

struct Connection<'s, R: Runtime, S> {
    server: &'s Server,
    alarm: Alarm<R>,
    socket: &'s mut S,
    http: core::Connection,
    out: Vec<u8>,
    /// This connection's share of the buffer budget.
    held: usize,
    home_shard: usize,
    /// The server's phase when this connection last acted on it.
    phase: Phase,
    /// The last reading of the clock, until the task has waited.
    fresh_time: Option<Time>,
}

pub(super) async fn serve<R: Runtime>(
    ticket: Ticket,
    runtime: R,
    mut socket: impl Socket,
    peer: SocketAddr,
    home_shard: usize,
) {
    ticket.wake_on_shutdown().await;
    let http = core::Connection::new(clock::now(), Some(peer));
    let mut connection = Connection {
        server: &ticket.server,
        alarm: Alarm::new(runtime),
        socket: &mut socket,
        http,
        out: Vec::new(),
        held: 0,
        home_shard,
        phase: Phase::Serving,
        fresh_time: None,
    };
    let _upgrade = connection.run().await;
    #[cfg(feature = "websocket")]
    if let Ok(upgrade) = _upgrade {
        let (runtime, input) = (connection.alarm.runtime.clone(), connection.http.upgrade());
        drop(connection);
        let response = upgrade.response();
        Box::pin(upgrade.run(runtime, socket, input, response)).await;
    }
}

impl<R: Runtime, S: Socket> Connection<'_, R, S> {
    async fn run(&mut self) -> Result<Box<Upgrade>, Closed> {
        let mut turns = 0_u32;
        loop {
            let next = self.advance();
            self.flush().await?;
            match next {
                Next::Flush => {}
                Next::Input => turns = if self.read().await? { 0 } else { turns + 1 },
                Next::Response(exchange) => self.stream(exchange).await?,
                Next::Authentication(head) => Box::pin(self.authenticate(head)).await,
                Next::OtherPath(head, body) => Box::pin(self.answer_other_path(head, body)).await,
                #[cfg(feature = "websocket")]
                Next::Upgrade(head) => {
                    if let Some(upgrade) = Box::pin(self.upgrade(head)).await {
                        return Ok(upgrade);
                    }
                }
                Next::Close => return Err(self.close().await),
            }
            if turns == TURNS_BEFORE_YIELD {
                turns = 0;
                turns::yield_now().await;
            }
        }
    }

    /// Goes as far as it can without waiting.
    fn advance(&mut self) -> Next {
        let (server, now) = (
            self.server,
            self.fresh_time.take().unwrap_or_else(clock::now),
        );
        self.follow_phase();
        if self.phase == Phase::Stopped || self.phase == Phase::Drained && self.http.is_idle() {
            return Next::Close;
        }
        buffers::borrow_into(&mut self.out);
        loop {
            return match self.http.step(
                now,
                &server.0.gate,
                server.0.totals.buffered_bytes(),
                &mut self.out,
            ) {
                Step::Read => Next::Input,
                #[cfg(feature = "websocket")]
                Step::Authenticate(head) if head.wants_websocket() => Next::Upgrade(head),
                Step::Authenticate(head) if server.0.hooks.authenticate.is_some() => {
                    Next::Authentication(head)
                }
                Step::Authenticate(_) => {
                    self.http.identify(now, Caller::default(), &mut self.out);
                    continue;
                }
                Step::OtherPath(head, body) => Next::OtherPath(head, body),
                Step::Admitted(mut request) => {
                    self.release_input();
                    server
                        .open_exchange(now, &mut request, self.home_shard)
                        .map_or_else(|refusal| self.refuse(&refusal), Next::Response)
                }
                Step::Refused(refusal) => {
                    server.note_refusal(&refusal);
                    Next::Flush
                }
                Step::Wait | Step::Close => Next::Close,
            };
        }
    }

    fn follow_phase(&mut self) {
        self.phase = self.server.0.lifecycle.phase();
        if self.phase != Phase::Serving {
            self.http.shut_down();
        }
    }

    fn refuse(&mut self, refusal: &Refusal) -> Next {
        self.server.note_refusal(refusal);
        self.http
            .refuse(clock::now(), &self.server.0.gate, refusal, &mut self.out);
        Next::Flush
    }

    fn respond(&mut self, response: Response) {
        self.http
            .respond(clock::now(), &self.server.0.gate, response, &mut self.out);
    }

    async fn authenticate(&mut self, head: RequestHead) {
        match self.server.authenticate(head).await {
            Ok(caller) => self.http.identify(clock::now(), caller, &mut self.out),
            Err(response) => self.respond(response),
        }
    }

    #[cfg(feature = "websocket")]
    async fn upgrade(&mut self, head: RequestHead) -> Option<Box<Upgrade>> {
        let mut caller = self
            .server
            .authenticate(head.clone())
            .await
            .map_err(|response| self.respond(response))
            .ok()?;
        caller.peer = caller.peer.or(self.http.peer());
        let upgrade = self.server.accept_upgrade(self.home_shard, &head, &caller);
        upgrade
            .map(Box::new)
            .map_err(|refusal| self.refuse(&refusal))
            .ok()
    }

    async fn answer_other_path(&mut self, head: RequestHead, body: Vec<u8>) {
        match self.server.answer_other_path(head, body).await {
            Ok(response) => self.respond(response),
            Err(refusal) => _ = self.refuse(&refusal),
        }
    }

    async fn stream(&mut self, mut exchange: Exchange) -> Result<(), Closed> {
        self.server.wait_for_writing_turn().await;
        for turn in (1..=TURNS_BEFORE_YIELD).cycle() {
            let ended = poll_fn(|cx| self.poll_output(cx, &mut exchange)).await?;
            self.flush().await?;
            if ended {
                break;
            }
            self.alarm.clear();
            if turn == TURNS_BEFORE_YIELD {
                turns::yield_now().await;
            }
        }
        Ok(())
    }

    /// Waits for output, and says whether it is the last. Meanwhile it notices the peer leaving.
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        exchange: &mut Exchange,
    ) -> Poll<Result<bool, Closed>> {
        let now = *self.fresh_time.insert(clock::now());
        self.follow_phase();
        buffers::borrow_into(&mut self.out);
        let ended = exchange.pull(cx.waker(), |endpoint, id| {
            self.http.pull(now, endpoint, id, &mut self.out)
        });
        if ended || !self.out.is_empty() {
            return Poll::Ready(Ok(ended));
        }
        buffers::take_back(&mut self.out);
        while self.http.wants_input(&self.server.config().limits) {
            ready!(self.poll_input(cx, S::poll_read_now))?;
        }
        Poll::Pending
    }

    fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut S, &mut Context<'_>, &mut [u8]) -> Poll<std::io::Result<usize>>,
    ) -> Poll<Result<(), Closed>> {
        buffers::with_read_buffer(|buffer| match ready!(read(self.socket, cx, buffer)) {
            Ok(0) | Err(_) => Poll::Ready(Err(Closed)),
            Ok(len) => {
                self.http
                    .spare_buffer()
                    .into_iter()
                    .for_each(buffers::borrow_into);
                self.http
                    .receive(*self.fresh_time.insert(clock::now()), &buffer[..len]);
                Poll::Ready(Ok(()))
            }
        })
    }

    /// Waits for input, a deadline or a change of phase. Says whether it had to wait.
    async fn read(&mut self) -> Result<bool, Closed> {
        self.release_input();
        let deadline = self
            .http
            .deadline(&self.server.config().limits)
            .unwrap_or(Time::NEVER);
        let mut waited = false;
        poll_fn(|cx| {
            if self.server.0.lifecycle.phase() != self.phase
                || self.poll_input(cx, S::poll_read)?.is_ready()
                || self.alarm.is_late(cx, deadline)
            {
                return Poll::Ready(Ok(waited));
            }
            waited = true;
            Poll::Pending
        })
        .await
    }

    async fn flush(&mut self) -> Result<(), Closed> {
        let (mut written, mut deadline) = (0, None);
        poll_fn(|cx| {
            while written < self.out.len() {
                match self.socket.poll_write(cx, &self.out[written..]) {
                    Poll::Ready(Ok(0) | Err(_)) => return Poll::Ready(Err(Closed)),
                    Poll::Ready(Ok(len)) => (written, deadline) = (written + len, None),
                    Poll::Pending => {
                        self.fresh_time = None;
                        self.account();
                        let deadline = *deadline.get_or_insert_with(|| {
                            clock::now() + self.server.config().limits.write_timeout
                        });
                        let given_up = self.alarm.is_late(cx, deadline)
                            || self.server.0.lifecycle.phase() == Phase::Stopped;
                        return if given_up {
                            Poll::Ready(Err(Closed))
                        } else {
                            Poll::Pending
                        };
                    }
                }
            }
            buffers::take_back(&mut self.out);
            self.account();
            Poll::Ready(Ok(()))
        })
        .await
    }

    async fn close(&mut self) -> Closed {
        if self.http.should_linger() {
            self.socket.close_write();
            let deadline = clock::now() + LINGER;
            while clock::now() < deadline && self.server.0.lifecycle.phase() < Phase::Drained {
                let dropped = poll_fn(|cx| match self.poll_input(cx, S::poll_read) {
                    Poll::Pending
                        if self.alarm.is_late(cx, deadline)
                            || self.server.0.lifecycle.phase() >= Phase::Drained =>
                    {
                        Err(Closed).into()
                    }
                    other => other,
                });
                if dropped.await.is_err() {
                    break;
                }
                turns::yield_now().await;
            }
        }
        Closed
    }

    fn release_input(&mut self) {
        self.http
            .spare_buffer()
            .into_iter()
            .for_each(buffers::take_back);
        self.account();
    }

    fn account(&mut self) {
        self.server
            .0
            .totals
            .hold(&mut self.held, self.http.buffered() + self.out.len());
    }
}

impl<R: Runtime, S> Drop for Connection<'_, R, S> {
    fn drop(&mut self) {
        self.server.0.totals.hold(&mut self.held, 0);
    }
}
