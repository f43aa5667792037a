//! The one loop that serves an HTTP/1.1 connection, on any runtime.
//!
//! The core's [`Connection`] has every rule. This moves its bytes, and runs the hook or polls the
//! exchange that it waits for.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mcp_session_core::Time;
use mcp_session_core::server::{
    Admitted, Caller, Connection, Holder, Refusal, RequestHead, Response, Step,
};

use super::exchange::Exchange;
use super::lifecycle::Registration;
#[cfg(feature = "websocket")]
use super::websocket::Upgrade;
use super::{Server, buffers, intake, trace, turns};
use crate::alarm::Alarm;
use crate::clock;
use crate::runtime::{Runtime, Socket};

/// A peer that is always ready gets this many steps before the thread's other tasks get a turn.
const STEPS_PER_TURN: usize = 192;

/// Why the loop has stopped.
enum End {
    Closed,
    #[cfg(feature = "websocket")]
    Upgraded(Box<Upgrade>),
}

/// What the connection is owed at [`Step::Wait`].
enum Owed<'s> {
    Nothing,
    Verdict(Pin<Box<dyn Future<Output = Verdict> + Send + 's>>),
    Response(Exchange),
}

/// What the application's hook says of a request.
enum Verdict {
    Serve(RequestHead, Caller),
    Answer(Response),
}

/// An idle stream's memory is mostly this, so it is kept small.
struct Driver<'s, R: Runtime, S> {
    server: &'s Server,
    registration: &'s mut Registration,
    socket: &'s mut S,
    alarm: Alarm<R>,
    http: Connection,
    owed: Owed<'s>,
    /// The shard for requests that name no session.
    home_shard: usize,
    /// The end of the output, which the socket has taken and not yet flushed.
    unflushed: usize,
    /// The clock is read as each turn begins, and after any step that may have taken long.
    now: Time,
}

/// Counts a new connection at once, and gives the task that serves it.
pub(super) fn serve<R: Runtime, S: Socket>(
    server: &Server,
    runtime: R,
    mut socket: S,
    peer: Option<SocketAddr>,
    home_shard: usize,
) -> impl Future<Output = ()> + Send + use<R, S> {
    let holder = Holder::new(None, peer.map(|peer| peer.ip()));
    let mut registration = Registration::for_connection(server, holder);
    let turned_away_by = registration.take_eviction();
    async move {
        let server = registration.server().clone();
        let now = clock::now();
        let mut driver = Driver {
            server: &server,
            registration: &mut registration,
            socket: &mut socket,
            alarm: Alarm::new(runtime),
            http: Connection::new(now, peer),
            owed: Owed::Nothing,
            home_shard,
            unflushed: 0,
            now,
        };
        if let Some(limit) = turned_away_by {
            driver.refuse(None, &Refusal::overloaded(limit.name()));
        }
        match poll_fn(|cx| driver.poll(cx)).await {
            End::Closed => {}
            #[cfg(feature = "websocket")]
            End::Upgraded(upgrade) => {
                let runtime = driver.alarm.runtime.clone();
                let input = driver.http.switch();
                drop(driver);
                Box::pin(upgrade.take_over(runtime, socket, registration, input)).await;
            }
        }
    }
}

impl<R: Runtime, S: Socket> Driver<'_, R, S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        self.registration.watch(cx);
        self.now = clock::now();
        for _ in 0..STEPS_PER_TURN {
            match self.poll_step(cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(end)) => return Poll::Ready(end),
                Poll::Pending => ready!(self.poll_deadline(cx)),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Does the one thing that the core asks for next.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        let server = self.server;
        self.follow_server();
        match self.http.step(self.now, &server.0.gate) {
            Step::Read => {
                if self.http.buffered() > 0 {
                    self.account();
                }
                ready!(self.poll_read(cx, S::poll_read))?;
                if turns::should_yield_after_reading(self.http.buffered()) {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
            Step::Write => return self.poll_write(cx),
            Step::Wait => return self.poll_owed(cx),
            Step::Authenticate(head) => {
                if let Some(caller) = intake::recognize(server, &head, self.now) {
                    return Poll::Ready(self.identify(&head, caller));
                }
                self.owed = Owed::Verdict(Box::pin(async move {
                    match intake::authenticate(server, &head).await {
                        Ok(caller) => Verdict::Serve(head, caller),
                        Err(response) => Verdict::Answer(response),
                    }
                }));
            }
            Step::OtherPath(head, body) => {
                self.owed = Owed::Verdict(Box::pin(async move {
                    Verdict::Answer(intake::answer_other_path(server, &head, body).await)
                }));
            }
            Step::Admitted(request) => {
                self.open_exchange(request);
                if turns::should_yield_before_writing(server, cx.waker(), self.now) {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                // A handler may have run.
                self.now = clock::now();
            }
            Step::Refused(head, refusal) => {
                self.owed = Owed::Nothing;
                intake::refused(server, head.as_ref(), &refusal);
            }
            Step::Preflight(request, response) => trace::answered(&request, &response),
            Step::CloseWrite => self.socket.close_write(),
            Step::Close => return Poll::Ready(Err(End::Closed)),
        }
        Poll::Ready(Ok(()))
    }

    /// Passes on a shutdown or an eviction.
    fn follow_server(&mut self) {
        self.http.set_phase(self.server.0.lifecycle.phase());
        if let Some(limit) = self.registration.take_eviction() {
            self.owed = Owed::Nothing;
            if let Some(refusal) = self.http.evict(self.now, &self.server.0.gate, limit) {
                intake::refused(self.server, None, &refusal);
            }
        }
    }

    /// Makes ready to wait, and is ready if the core's deadline has come.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.registration.set_idle(self.http.is_idle());
        if !self.http.is_idle() {
            self.registration.set_holder(self.http.holder());
        }
        self.account();
        match self.http.deadline(&self.server.config().limits) {
            Some(deadline) if self.alarm.is_late(cx, deadline) => {
                self.now = clock::now();
                Poll::Ready(())
            }
            _ => Poll::Pending,
        }
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut S, &mut Context<'_>, &mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<Result<(), End>> {
        let read = |buffer: &mut [u8]| read(self.socket, cx, buffer);
        let receive = |bytes: &[u8]| {
            if !bytes.is_empty() {
                self.registration.set_idle(false);
                self.http.supply_input(buffers::borrow);
                self.http.receive(self.now, bytes);
            }
        };
        Poll::Ready(match ready!(buffers::read_and_receive(read, receive)) {
            Ok(1..) => Ok(()),
            _ => Err(End::Closed),
        })
    }

    /// The last bytes count as written only after a flush, so the write deadline covers that too.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        if self.unflushed == 0 {
            let output = self.http.output();
            let Ok(len @ 1..) = ready!(self.socket.poll_write(cx, output)) else {
                return Poll::Ready(Err(End::Closed));
            };
            if len < output.len() {
                self.now = clock::now();
                self.http.handle_written(self.now, len);
                return Poll::Ready(Ok(()));
            }
            self.unflushed = len;
        }
        ready!(self.socket.poll_flush(cx)).map_err(|_| End::Closed)?;
        self.http.handle_written(self.now, self.unflushed);
        self.unflushed = 0;
        if matches!(self.owed, Owed::Response(_)) {
            // This is a stream, which may now wait for days with no deadline.
            self.alarm.clear();
            self.now = clock::now();
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for the hook or the exchange. Meanwhile it notices the peer leaving.
    fn poll_owed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        match &mut self.owed {
            Owed::Nothing => return Poll::Ready(Err(End::Closed)),
            Owed::Verdict(hook) => {
                if let Poll::Ready(verdict) = hook.as_mut().poll(cx) {
                    self.owed = Owed::Nothing;
                    self.now = clock::now();
                    return Poll::Ready(self.follow(verdict));
                }
            }
            Owed::Response(exchange) => {
                let now = self.now;
                self.http.supply_output(buffers::borrow);
                if exchange.pull_response(cx.waker(), now, |poll| self.http.pull(now, poll)) {
                    self.owed = Owed::Nothing;
                    return Poll::Ready(Ok(()));
                }
                if !self.http.output().is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
        }
        if !self.http.wants_input(&self.server.config().limits) {
            return Poll::Pending;
        }
        self.poll_read(cx, S::poll_read_now)
    }

    fn follow(&mut self, verdict: Verdict) -> Result<(), End> {
        match verdict {
            Verdict::Serve(head, caller) => self.identify(&head, caller),
            Verdict::Answer(response) => {
                self.http.supply_output(buffers::borrow);
                self.http.respond(self.now, &self.server.0.gate, response);
                Ok(())
            }
        }
    }

    #[cfg_attr(not(feature = "websocket"), expect(unused_variables))]
    fn identify(&mut self, head: &RequestHead, caller: Caller) -> Result<(), End> {
        #[cfg(feature = "websocket")]
        if head.wants_websocket() {
            let request = self.http.upgrade(caller);
            match request.and_then(|request| Upgrade::agree(self.server, self.home_shard, &request))
            {
                Ok(upgrade) => return Err(End::Upgraded(Box::new(upgrade))),
                Err(refusal) => self.refuse(Some(head), &refusal),
            }
            return Ok(());
        }
        self.http.identify(self.now, &self.server.0.gate, caller);
        Ok(())
    }

    fn open_exchange(&mut self, mut request: Box<Admitted>) {
        // The body has left the connection, and must not count twice.
        self.account();
        match Exchange::open(self.server, self.now, &mut request, self.home_shard) {
            Ok(exchange) => self.owed = Owed::Response(exchange),
            Err(refusal) => self.http.refuse(self.now, &self.server.0.gate, &refusal),
        }
    }

    fn refuse(&mut self, head: Option<&RequestHead>, refusal: &Refusal) {
        intake::refused(self.server, head, refusal);
        self.http.refuse(self.now, &self.server.0.gate, refusal);
    }

    /// Gives back the memory that is not in use, and counts the rest against the buffer budget.
    fn account(&mut self) {
        self.http.release_memory(buffers::keep);
        let bytes = self.http.buffered();
        if bytes > 0 {
            self.registration.set_holder(self.http.holder());
        }
        self.registration.hold(bytes, self.http.evictable_bytes());
    }
}
