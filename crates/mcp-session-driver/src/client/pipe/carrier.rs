//! Moves messages between the core and one open pipe, and closes the pipe in good order.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mcp_session_core::Time;

use super::child::{Child, Ending};
use crate::alarm::Alarm;
use crate::client::shared::Shared;
use crate::client::transport::ChannelId;
use crate::clock;
use crate::pipe::{FramedSocket, Framing};
use crate::runtime::{Runtime, Socket};

/// How long the last messages may take to go out, and a server that is not our child to close its side.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Reads in a row before other tasks get a turn.
const READS_PER_TURN: usize = 16;

pub(super) struct Carrier<R: Runtime, S, F> {
    shared: Arc<Shared<R>>,
    framed: FramedSocket<S, F>,
    alarm: Alarm<R>,
    next_heartbeat: Time,
}

/// What the core wants of the pipe now.
enum Wish {
    Read,
    Pause,
    Close,
}

impl<R: Runtime, S: Socket, F: Framing> Carrier<R, S, F> {
    /// Only a WebSocket has control frames, and it alone cannot be half closed.
    const IS_WEBSOCKET: bool = !F::HALF_CLOSES;

    pub(super) fn new(shared: Arc<Shared<R>>, framed: FramedSocket<S, F>) -> Self {
        Self {
            alarm: Alarm::new(shared.runtime().clone()),
            next_heartbeat: next_heartbeat(&shared),
            shared,
            framed,
        }
    }

    /// Runs until the pipe has ended, and returns why.
    pub(super) async fn run(mut self) -> String {
        let ended = poll_fn(|cx| self.poll_messages(cx)).await;
        let deadline = clock::now() + CLOSE_TIMEOUT;
        self.framed.say_goodbye();
        if Self::IS_WEBSOCKET && ended.is_ok() {
            self.until(deadline, Self::poll_close_frame).await;
        }
        self.until(deadline, Self::poll_close).await;
        self.until(deadline, |this, cx| this.framed.poll_linger(cx))
            .await;
        match ended {
            Ok(()) => "the server closed the pipe".into(),
            Err(error) => error.to_string(),
        }
    }

    /// Runs until the pipe and then its process have ended.
    pub(super) async fn run_with(mut self, child: Child) -> Ending {
        // The process's status says more than the pipe's error.
        let _ = poll_fn(|cx| self.poll_messages(cx)).await;
        self.until(clock::now() + CLOSE_TIMEOUT, Self::poll_close)
            .await;
        let mut ending = pin!(child.end());
        poll_fn(|cx| {
            // A server that cannot write its last output may never get to exit.
            let _ = self.framed.poll_linger(cx);
            ending.as_mut().poll(cx)
        })
        .await
    }

    /// Polls `step` until it is done, or `deadline` has come.
    async fn until(
        &mut self,
        deadline: Time,
        step: impl Fn(&mut Self, &mut Context<'_>) -> Poll<()>,
    ) {
        poll_fn(|cx| {
            if step(self, cx).is_ready() || self.alarm.is_late(cx, deadline) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.framed.poll_close(cx).map(drop)
    }

    /// Sends our Close frame, and reads up to the server's. The TCP connection stays whole until then (RFC 6455,
    /// section 7.1.1), or the server would take the close for a broken connection.
    fn poll_close_frame(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let _ = self.framed.poll_write(cx);
        for _ in 0..READS_PER_TURN {
            match self.framed.pop(|_| ()) {
                Ok(Some(())) => {}
                Ok(None) if ready!(self.framed.poll_read(cx)).is_ok() => {}
                Ok(None) | Err(_) => return Poll::Ready(()),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Moves messages until the client closes or the server's output ends.
    fn poll_messages(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if Self::IS_WEBSOCKET && self.alarm.is_late(cx, self.next_heartbeat) {
            self.next_heartbeat = next_heartbeat(&self.shared);
            if self.framed.unwritten() == 0 {
                self.framed.keep_alive();
            }
            // The next poll sets the alarm again.
            cx.waker().wake_by_ref();
        }
        for _ in 0..READS_PER_TURN {
            // After a failed write, the server's last output may still be on its way. Reading will tell.
            let can_send = matches!(self.framed.poll_write(cx), Poll::Ready(Ok(())));
            match self.visit_core(can_send, cx)? {
                Wish::Close => return Poll::Ready(Ok(())),
                _ if self.framed.input_ended() => return Poll::Ready(Ok(())),
                _ if can_send && self.framed.unwritten() > 0 => {}
                Wish::Pause => return Poll::Pending,
                Wish::Read => ready!(self.framed.poll_read(cx))?,
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Gives the core the messages that were read, and takes those that it has to send.
    fn visit_core(&mut self, can_send: bool, cx: &Context<'_>) -> io::Result<Wish> {
        let framed = &mut self.framed;
        self.shared.with(|state, now| {
            let Some(core) = state.pipe() else {
                return Ok(Wish::Close);
            };
            while let Some(outcome) = framed.pop(|incoming| core.handle_message(incoming, now))? {
                if let Err(error) = outcome {
                    tracing::warn!(%error, "skipped a message from an MCP server");
                }
            }
            let is_closing = core.is_closing();
            if can_send || is_closing {
                framed.send(|out| core.poll_send(out, now));
            }
            state.drain(Some(ChannelId::Pipe), now);
            let channel = match state.watch_channel(ChannelId::Pipe, cx) {
                Some(channel) if !is_closing => channel,
                _ => return Ok(Wish::Close),
            };
            channel.set_full(!can_send);
            Ok(if channel.is_paused() {
                Wish::Pause
            } else {
                Wish::Read
            })
        })
    }
}

/// Proxies close quiet connections, commonly after 30 or 60 s. `read_timeout` stands for three keep-alives.
fn next_heartbeat<R: Runtime>(shared: &Shared<R>) -> Time {
    let interval = shared.options().config.read_timeout / 3;
    clock::now() + interval.max(Duration::from_millis(1))
}
