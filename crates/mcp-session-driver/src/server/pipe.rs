//! The one loop that serves a pipe, whatever its framing and runtime.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::pipe::Lines;
use mcp_session_core::server::{Caller, Output, Pipe, PipeMessage, Refusal, RequestHead};

use super::Server;
use super::exchange::Exchange;
use super::lifecycle::{Phase, Ticket};
use crate::alarm::Alarm;
use crate::clock;
use crate::pipe::{Framing, Link};
use crate::runtime::{Runtime, Socket};

/// The messages of a burst share a write, up to this many.
const MESSAGES_PER_TURN: usize = 64;
/// A peer that is always ready gets this many turns before the thread's other tasks get one.
const TURNS_BEFORE_YIELD: usize = 8;
/// How long a peer has to take a goodbye and return it.
const LINGER: Duration = Duration::from_secs(5);

/// A pipe that is open in its shard, until this is dropped.
pub(super) struct Opened {
    pipe: Pipe,
    exchange: Exchange,
    shard: usize,
}

impl Server {
    /// Serves one client on a byte stream, one message to a line. This is what an adapter's `serve_stdio`
    /// and `serve_pipe` call.
    ///
    /// It returns once the input has ended and every call has its response, or once [`Self::shut_down`] has
    /// drained it. Whoever can write to the stream is `caller`: the authentication hook does not run.
    pub async fn serve_pipe_on<R: Runtime>(
        &self,
        runtime: R,
        socket: impl Socket,
        caller: Caller,
    ) -> io::Result<()> {
        self.attach(&runtime);
        let ticket = Ticket::new(self);
        ticket.wake_on_shutdown().await;
        let home = self.0.lifecycle.connections() % self.0.shards.len();
        let opened = self
            .open_pipe(home, &RequestHead::default(), &caller)
            .map_err(io::Error::other)?;
        let link = Link::new(
            socket,
            Lines::new(self.config().limits.message_bytes),
            Vec::new(),
        );
        let (mut serving, mut draining) = (
            pin!(self.run_pipe(runtime, opened, link)),
            pin!(Some(self.drain())),
        );
        poll_fn(|cx| {
            // There may be no accept loop to see a shutdown through.
            if self.0.lifecycle.phase() != Phase::Serving
                && draining
                    .as_mut()
                    .as_pin_mut()
                    .is_some_and(|drain| drain.poll(cx).is_ready())
            {
                draining.set(None);
            }
            serving.as_mut().poll(cx)
        })
        .await
    }

    pub(super) fn open_pipe(
        &self,
        shard: usize,
        head: &RequestHead,
        caller: &Caller,
    ) -> Result<Opened, Refusal> {
        let pipe = self.with_room(shard, |shard| {
            shard
                .endpoint
                .open_pipe(clock::now(), head.clone(), caller.clone())
        })?;
        Ok(Opened {
            exchange: Exchange::new(self, shard, pipe.exchange()),
            pipe,
            shard,
        })
    }

    pub(super) async fn run_pipe<R: Runtime, S: Socket, F: Framing>(
        &self,
        runtime: R,
        opened: Opened,
        link: Link<S, F>,
    ) -> io::Result<()> {
        let mut port = Port {
            server: self,
            alarm: Alarm::new(runtime),
            link,
            last_write: clock::now(),
            held: 0,
        };
        let mut flow = Flow {
            opened,
            waiting: None,
            input_is_over: false,
        };
        let served = poll_fn(|cx| flow.poll(cx, &mut port)).await;
        drop(flow);
        if served.is_err() && F::HALF_CLOSES {
            return served;
        }
        served.and(port.close().await)
    }
}

/// The socket's side of the loop.
struct Port<'s, R: Runtime, S, F> {
    server: &'s Server,
    alarm: Alarm<R>,
    link: Link<S, F>,
    last_write: Time,
    /// This pipe's share of the buffer budget.
    held: usize,
}

/// The session's side.
struct Flow {
    opened: Opened,
    /// A message that is held back, and until when. Nothing is read meanwhile.
    waiting: Option<(PipeMessage, Time)>,
    input_is_over: bool,
}

impl Flow {
    fn poll<R: Runtime, S: Socket, F: Framing>(
        &mut self,
        cx: &mut Context<'_>,
        port: &mut Port<'_, R, S, F>,
    ) -> Poll<io::Result<()>> {
        for _ in 0..TURNS_BEFORE_YIELD {
            let now = clock::now();
            let mut again = self.take_input(cx, now, port)?;
            let mut flushed = port.write(cx, now)?;
            if flushed {
                let (Opened { pipe, exchange, .. }, mut output) = (&mut self.opened, Output::End);
                port.link.send(|out| {
                    exchange.pull(cx.waker(), |endpoint, _| {
                        output = endpoint.poll_pipe(now, pipe, out);
                        output == Output::End
                    })
                });
                if output == Output::End {
                    return Poll::Ready(Ok(()));
                }
                again |=
                    output == Output::More || self.waiting.is_some() && port.link.unwritten() > 0;
                flushed = port.write(cx, now)?;
            }
            let until = self
                .waiting
                .as_ref()
                .map_or(Time::NEVER, |&(_, until)| until);
            if !(again || port.is_late(cx, now, flushed, until)?) {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Says whether more input may be ready. If not, the task is woken when it is.
    fn take_input<R: Runtime, S: Socket, F: Framing>(
        &mut self,
        cx: &mut Context<'_>,
        now: Time,
        port: &mut Port<'_, R, S, F>,
    ) -> io::Result<bool> {
        let (server, Opened { pipe, shard, .. }) = (port.server, &mut self.opened);
        let mut has_read = false;
        for _ in 0..MESSAGES_PER_TURN {
            let mut message = match self.waiting.take() {
                Some((message, _)) => Some(message),
                None => port
                    .link
                    .pop(|incoming| server.0.gate.admit_message(now, pipe, incoming))?,
            };
            if message.is_none() {
                if port.link.input_ended() {
                    if !std::mem::replace(&mut self.input_is_over, true) {
                        server.with_shard(*shard, |shard| {
                            shard.endpoint.handle_end_of_input(now, pipe)
                        });
                    }
                    return Ok(false);
                }
                // What has been answered goes out before the next read.
                if has_read || !port.read(cx)? {
                    return Ok(has_read);
                }
                has_read = true;
                continue;
            }
            let served = server.with_room(*shard, |shard| {
                // The output is polled next, so this task needs no waking.
                shard.readers.remove(pipe.exchange());
                let Some(message) = message.take() else {
                    return Ok(());
                };
                match shard.endpoint.delay_for(now, pipe, &message) {
                    Some(until) => self.waiting = Some((message, until)),
                    None => shard.endpoint.handle_message(now, pipe, message)?,
                }
                Ok(())
            });
            served.unwrap_or_else(|refusal| server.note_refusal(&refusal));
            if self.waiting.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl<R: Runtime, S: Socket, F: Framing> Port<'_, R, S, F> {
    /// Says whether anything came.
    fn read(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let (shared, unread) = (&self.server.0, self.link.unread());
        // Only a large message that is still arriving is worth ending a pipe for.
        if unread > shared.gate.config().limits.head_bytes {
            shared
                .gate
                .check_buffered(unread, shared.totals.buffered_bytes())
                .map_err(io::Error::other)?;
        }
        Ok(self.link.poll_read::<R>(cx)?.is_ready())
    }

    /// Says whether everything is out.
    fn write(&mut self, cx: &mut Context<'_>, now: Time) -> io::Result<bool> {
        let before = self.link.unwritten();
        let flushed = self.link.poll_write(cx)?.is_ready();
        if self.link.unwritten() < before {
            self.last_write = now;
        }
        self.server
            .0
            .totals
            .hold(&mut self.held, self.link.unread() + self.link.unwritten());
        Ok(flushed)
    }

    /// Acts on the write and keep-alive deadlines. Says whether one of them or `other` has passed.
    fn is_late(
        &mut self,
        cx: &mut Context<'_>,
        now: Time,
        flushed: bool,
        other: Time,
    ) -> io::Result<bool> {
        let limits = &self.server.config().limits;
        let own = self.last_write
            + if flushed {
                limits.keep_alive
            } else {
                limits.write_timeout
            };
        if !flushed && (own <= now || self.server.0.lifecycle.phase() == Phase::Stopped) {
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                "the client has stopped reading",
            ));
        }
        if own <= now {
            self.link.keep_alive();
            self.last_write = now;
            return Ok(true);
        }
        Ok(self.alarm.is_late(cx, own.min(other)))
    }

    async fn close(&mut self) -> io::Result<()> {
        self.link.say_goodbye();
        poll_fn(|cx| {
            loop {
                let now = clock::now();
                if self.write(cx, now)? && self.link.poll_close(cx)?.is_ready() {
                    return Poll::Ready(io::Result::Ok(()));
                }
                if !self.is_late(cx, now, false, Time::NEVER)? {
                    return Poll::Pending;
                }
            }
        })
        .await?;
        let deadline = clock::now() + LINGER;
        poll_fn(|cx| {
            let over = F::HALF_CLOSES || self.server.0.lifecycle.phase() == Phase::Stopped;
            if over || self.alarm.is_late(cx, deadline) {
                Poll::Ready(())
            } else {
                self.link.poll_linger(cx)
            }
        })
        .await;
        Ok(())
    }
}

impl<R: Runtime, S, F> Drop for Port<'_, R, S, F> {
    fn drop(&mut self) {
        self.server.0.totals.hold(&mut self.held, 0);
    }
}
