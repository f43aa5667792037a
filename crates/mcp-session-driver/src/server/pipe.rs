//! The one loop that serves a pipe, whatever its framing and runtime.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::task::{Context, Poll};

use mcp_session_core::server::{
    Caller, LINGER, Output, Phase, Pipe, PipeMessage, Refusal, RequestHead,
};
use mcp_session_core::{Grace, Time};

use super::exchange::LocalExchange;
use super::lifecycle::Registration;
use super::trace::Trace;
use super::{Server, intake, turns};
use crate::alarm::Alarm;
use crate::clock;
use crate::pipe::{Farewell, FramedSocket, Framing};
use crate::runtime::{Runtime, Socket};

/// The messages of a burst share a write, up to this many.
const MESSAGES_PER_ROUND: usize = 64;
/// A peer that is always ready gets this many rounds before the thread's other tasks get a turn.
const ROUNDS_PER_TURN: usize = 8;

/// Serves `pipe` on `framed`, until either ends.
pub(super) async fn run<R: Runtime, S: Socket, F: Framing>(
    runtime: R,
    registration: Registration,
    mut pipe: OpenPipe,
    framed: FramedSocket<S, F>,
) -> io::Result<()> {
    let mut transport = Transport {
        registration,
        alarm: Alarm::new(runtime),
        framed,
        last_write: clock::now(),
        grace: Grace::default(),
        is_evicted: false,
    };
    let served = poll_fn(|cx| pipe.poll(cx, &mut transport)).await;
    drop(pipe);
    // A byte stream has no way to say why it failed, and an evicted peer's output must go at once.
    let cannot_say_why = F::HALF_CLOSES || transport.is_evicted && transport.framed.unwritten() > 0;
    if served.is_err() && cannot_say_why {
        return served;
    }
    served.and(transport.close().await)
}

/// The session's side of the loop. The pipe is open in its shard until this is dropped.
pub(super) struct OpenPipe {
    pipe: Pipe,
    exchange: LocalExchange,
    trace: Option<Box<Trace>>,
    shard: usize,
    input: Input,
}

enum Input {
    Open,
    /// The message is held back, at most until this time. Nothing is read meanwhile.
    Paused(Box<PipeMessage>, Time),
    Ended,
}

/// Whether a round left work that can be done at once. If not, the task is woken when there is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    More,
    Waiting,
}

impl OpenPipe {
    pub(super) fn new(
        server: &Server,
        shard: usize,
        head: &RequestHead,
        caller: &Caller,
    ) -> Result<Self, Refusal> {
        let pipe = server.with_room(shard, |shard| {
            let endpoint = &mut shard.endpoint;
            endpoint.open_pipe(clock::now(), head.clone(), caller.clone())
        })?;
        Ok(Self {
            exchange: LocalExchange::new(server, shard, pipe.exchange()),
            trace: Trace::of_pipe(head),
            pipe,
            shard,
            input: Input::Open,
        })
    }

    fn poll<R: Runtime, S: Socket, F: Framing>(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut Transport<R, S, F>,
    ) -> Poll<io::Result<()>> {
        transport.registration.watch(cx);
        for _ in 0..ROUNDS_PER_TURN {
            let now = clock::now();
            transport.check_eviction()?;
            let mut progress = self.take_input(cx, now, transport)?;
            let mut written = transport.poll_write(cx, now)?;
            if written.is_ready() {
                let output = transport.framed.send(|out| self.pull(cx, now, out));
                if output == Output::End {
                    return Poll::Ready(Ok(()));
                }
                // Output may have made room for the message that is held back.
                let may_resume = self.paused_until().is_some() && transport.framed.unwritten() > 0;
                if output == Output::More || may_resume {
                    progress = Progress::More;
                }
                written = transport.poll_write(cx, now)?;
            }
            if progress == Progress::Waiting {
                let resume_at = self.paused_until().unwrap_or(Time::NEVER);
                let due = match written {
                    Poll::Ready(()) => transport.poll_keep_alive(cx, now, resume_at),
                    Poll::Pending => transport.poll_write_deadline(cx, now, resume_at)?,
                };
                if due.is_pending() {
                    return Poll::Pending;
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn paused_until(&self) -> Option<Time> {
        match self.input {
            Input::Paused(_, until) => Some(until),
            Input::Open | Input::Ended => None,
        }
    }

    fn pull(&mut self, cx: &Context<'_>, now: Time, out: &mut Vec<u8>) -> Output {
        let start = out.len();
        let mut output = Output::End;
        self.exchange.pull(cx.waker(), |endpoint, _| {
            output = endpoint.poll_pipe(now, &self.pipe, out);
            output == Output::End
        });
        if let Some(trace) = &mut self.trace {
            trace.sent(&output, &out[start..]);
        }
        output
    }

    /// Serves the messages that are at hand, and reads at most once.
    fn take_input<R: Runtime, S: Socket, F: Framing>(
        &mut self,
        cx: &mut Context<'_>,
        now: Time,
        transport: &mut Transport<R, S, F>,
    ) -> io::Result<Progress> {
        let server = transport.registration.server();
        let framed = &mut transport.framed;
        let mut has_read = false;
        for _ in 0..MESSAGES_PER_ROUND {
            let message = match std::mem::replace(&mut self.input, Input::Open) {
                Input::Paused(message, _) => Some(*message),
                Input::Open => framed.pop(|incoming| {
                    if let Some(trace) = &mut self.trace {
                        trace.received_on_pipe(&incoming);
                    }
                    let message = server.0.gate.admit_message(now, &self.pipe, incoming);
                    message.checked(|request| intake::check(server, request))
                })?,
                Input::Ended => {
                    self.input = Input::Ended;
                    return Ok(Progress::Waiting);
                }
            };
            if let Some(message) = message {
                self.serve(server, now, message);
                if self.paused_until().is_some() {
                    return Ok(Progress::Waiting);
                }
            } else if framed.input_ended() {
                self.input = Input::Ended;
                server.with_shard(self.shard, |shard| {
                    shard.endpoint.handle_end_of_input(now, &self.pipe);
                });
            } else if has_read {
                // What has been answered goes out before the next read.
                return Ok(Progress::More);
            } else if framed.poll_read(cx)?.is_ready() {
                has_read = true;
                if turns::should_yield_after_reading(framed.buffered()) {
                    // `Progress::More` would start another round at once, with no yield.
                    cx.waker().wake_by_ref();
                    return Ok(Progress::Waiting);
                }
            } else {
                return Ok(Progress::Waiting);
            }
        }
        Ok(Progress::More)
    }

    /// Gives `message` to the endpoint, or holds it back if the endpoint asks for that.
    fn serve(&mut self, server: &Server, now: Time, message: PipeMessage) {
        let mut message = Some(message);
        let served = server.with_room(self.shard, |shard| {
            // The output is polled next, so this task needs no waking.
            shard.readers.remove(self.pipe.exchange());
            let Some(message) = message.take() else {
                return Ok(());
            };
            match shard.endpoint.delay_for(now, &mut self.pipe, &message) {
                Some(until) => self.input = Input::Paused(Box::new(message), until),
                None => shard.endpoint.handle_message(now, &self.pipe, message)?,
            }
            Ok(())
        });
        if let Err(refusal) = served {
            server.note_refusal(&refusal);
        }
    }
}

impl Drop for OpenPipe {
    fn drop(&mut self) {
        if let Some(trace) = &self.trace
            && !self.exchange.has_ended()
        {
            trace.disconnected();
        }
    }
}

/// The socket's side of the loop.
struct Transport<R: Runtime, S, F> {
    registration: Registration,
    alarm: Alarm<R>,
    framed: FramedSocket<S, F>,
    last_write: Time,
    grace: Grace,
    is_evicted: bool,
}

impl<R: Runtime, S: Socket, F: Framing> Transport<R, S, F> {
    fn phase(&self) -> Phase {
        self.registration.server().0.lifecycle.phase()
    }

    fn check_eviction(&mut self) -> io::Result<()> {
        let Some(limit) = self.registration.take_eviction() else {
            return Ok(());
        };
        self.is_evicted = true;
        let refusal = Refusal::overloaded(limit.name());
        self.registration.server().note_refusal(&refusal);
        Err(io::Error::other(refusal))
    }

    /// Ready once everything is out. It also counts what is held against the buffer budget.
    fn poll_write(&mut self, cx: &mut Context<'_>, now: Time) -> io::Result<Poll<()>> {
        let before = self.framed.unwritten();
        let written = self.framed.poll_write(cx)?;
        if self.framed.unwritten() < before {
            self.last_write = now;
        }
        let bytes = self.framed.buffered();
        self.registration.hold(bytes, bytes);
        Ok(written)
    }

    /// Breaks a silence that has lasted too long. Ready if it did, or if `other` has come.
    fn poll_keep_alive(&mut self, cx: &mut Context<'_>, now: Time, other: Time) -> Poll<()> {
        let due = self.last_write + self.registration.server().config().limits.keep_alive;
        if due <= now {
            self.framed.keep_alive();
            self.last_write = now;
            return Poll::Ready(());
        }
        self.poll_alarm(cx, due.min(other))
    }

    /// Fails if the peer has read nothing for too long. Ready if it is time to look again.
    fn poll_write_deadline(
        &mut self,
        cx: &mut Context<'_>,
        now: Time,
        other: Time,
    ) -> io::Result<Poll<()>> {
        let due = self.last_write + self.registration.server().config().limits.write_timeout;
        if self.grace.has_passed(now, due) || self.phase() == Phase::Stopped {
            let cause = "the client has stopped reading";
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        Ok(self.poll_alarm(cx, self.grace.extend(due).min(other)))
    }

    fn poll_alarm(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        if self.alarm.is_late(cx, deadline) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Says goodbye, writes the rest, and gives the peer a little time to close its own side.
    async fn close(&mut self) -> io::Result<()> {
        let farewell = match self.phase() {
            _ if self.is_evicted => Farewell::Overloaded,
            Phase::Serving => Farewell::Done,
            _ => Farewell::ShuttingDown,
        };
        self.framed.say_farewell(farewell);
        poll_fn(|cx| self.poll_close(cx)).await?;
        if F::HALF_CLOSES {
            return Ok(());
        }
        let deadline = clock::now() + LINGER;
        poll_fn(|cx| {
            if self.phase() == Phase::Stopped || self.alarm.is_late(cx, deadline) {
                return Poll::Ready(());
            }
            self.framed.poll_linger(cx)
        })
        .await;
        Ok(())
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let now = clock::now();
            self.check_eviction()?;
            if self.poll_write(cx, now)?.is_ready() && self.framed.poll_close(cx)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if self.poll_write_deadline(cx, now, Time::NEVER)?.is_pending() {
                return Poll::Pending;
            }
        }
    }
}
