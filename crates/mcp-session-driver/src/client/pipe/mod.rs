//! The client on a pipe: a child process, any other byte stream, or a WebSocket.

mod child;
#[cfg(feature = "websocket")]
pub(super) mod websocket;

use std::future::poll_fn;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mcp_session_core::client::PipeClient;
use mcp_session_core::pipe::Lines;

use self::child::Child;
use super::Client;
use super::prelude::{Error, Options, Revision};
use super::state::{Shared, register};
use super::transport::{Transport, pipe_id};
use crate::alarm::Alarm;
use crate::clock;
use crate::pipe::{Framing, Link};
use crate::runtime::{Runtime, Socket};

/// How long the last messages may take to go out, and a server that is not our child to close its side.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Reads in a row before other tasks get a turn.
const READS_PER_TURN: usize = 16;

impl<R: Runtime + Default> Client<R> {
    /// Starts `command`, and speaks to it over its standard input and output.
    ///
    /// Closing the client closes the child's input. A child that stays gets SIGTERM after 2 s, and is killed
    /// after 2 s more.
    pub async fn spawn(command: &mut Command, options: Options) -> Result<Self, Error> {
        Self::spawn_on(R::default(), command, options).await
    }
}

impl<R: Runtime> Client<R> {
    /// Like [`Self::spawn`], on the given runtime.
    pub async fn spawn_on(runtime: R, command: &mut Command, options: Options) -> Result<Self, Error> {
        let mut attempt = |open: fn(_, _, _) -> PipeClient| {
            let (child, socket) = Child::spawn(command)?;
            let core = open(options.config.clone(), clock::seed(), clock::now());
            Self::start_pipe(runtime.clone(), core, lines(socket, &options), Some(child), options.clone())
        };
        match attempt(PipeClient::new)?.connected().await {
            // Old servers may exit at a request that they do not know.
            Err(Error::Unreachable(_)) if !matches!(options.config.revision, Revision::Exactly(_)) => {
                attempt(PipeClient::without_probe)?.connected().await
            }
            outcome => outcome,
        }
    }

    /// Speaks over any byte stream, one message to a line. This is what an adapter's `connect_pipe` calls.
    pub async fn connect_pipe_on(runtime: R, socket: impl Socket, options: Options) -> Result<Self, Error> {
        Self::over(runtime, lines(socket, &options), options).await
    }

    async fn over(
        runtime: R,
        link: Link<impl Socket, impl Framing>,
        options: Options,
    ) -> Result<Self, Error> {
        let core = PipeClient::new(options.config.clone(), clock::seed(), clock::now());
        Self::start_pipe(runtime, core, link, None, options)?.connected().await
    }

    fn start_pipe(
        runtime: R,
        core: PipeClient,
        link: Link<impl Socket, impl Framing>,
        child: Option<Child>,
        options: Options,
    ) -> Result<Self, Error> {
        let client = Self::new(Shared::start(runtime, Transport::Pipe(core), options, &[])?);
        let shared = client.shared();
        shared.lock().links.insert(pipe_id(), Default::default());
        shared.runtime.spawn(run(shared.clone(), link, child));
        Ok(client)
    }
}

fn lines<S: Socket>(socket: S, options: &Options) -> Link<S, Lines> {
    Link::new(socket, Lines::new(options.config.max_message_bytes), Vec::new())
}

async fn run<R: Runtime>(
    shared: Arc<Shared<R>>,
    mut link: Link<impl Socket, impl Framing>,
    child: Option<Child>,
) {
    let ended = poll_fn(|cx| pump(&shared, &mut link, cx)).await;
    let mut cause = ended.map_or_else(|error| error.to_string(), |()| "the server closed the pipe".into());

    let (mut alarm, deadline) = (Alarm::new(shared.runtime.clone()), clock::now() + CLOSE_TIMEOUT);
    let mut in_time = |cx: &mut Context<'_>, is_done: bool| {
        if is_done || alarm.is_late(cx, deadline) { Poll::Ready(()) } else { Poll::Pending }
    };
    link.say_goodbye();
    poll_fn(|cx| {
        let is_done = link.poll_close(cx).is_ready();
        in_time(cx, is_done)
    })
    .await;
    let mut exit = child.map(Child::end);
    // A server that cannot write its last output may never get to exit.
    poll_fn(|cx| {
        let is_done = link.poll_linger(cx).is_ready();
        match &mut exit {
            Some(exit) => {
                exit.poll(cx).map(|status| cause = format!("the server's process ended ({status})"))
            }
            None => in_time(cx, is_done),
        }
    })
    .await;
    drop(link);
    shared.with(|state, now| state.core.pipe().map(|core| core.handle_closed(&cause, now)));
}

/// Moves messages until the client closes or the server's output ends.
fn pump<R: Runtime>(
    shared: &Arc<Shared<R>>,
    link: &mut Link<impl Socket, impl Framing>,
    cx: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    for _ in 0..READS_PER_TURN {
        // After a failed write, the server's last output may still be on its way. Reading will tell.
        let can_send = matches!(link.poll_write(cx), Poll::Ready(Ok(())));
        let (is_closing, is_paused) = shared.with(|state, now| {
            let Some(core) = state.core.pipe() else { return Ok((true, false)) };
            while let Some(taken) = link.pop(|incoming| core.handle_message(incoming, now))? {
                taken.unwrap_or_else(|error| tracing::warn!(%error, "skipped a message from an MCP server"));
            }
            let is_closing = core.is_closing();
            if can_send || is_closing {
                link.send(|out| core.poll_send(out, now));
            }
            let Some(it) = state.links.get_mut(pipe_id()) else { return Ok((true, false)) };
            it.is_full = !can_send;
            register(&mut it.waker, cx);
            state.drain(Some(pipe_id()), now);
            io::Result::Ok((is_closing, state.links.get(pipe_id()).is_some_and(|it| it.is_paused)))
        })?;
        if is_closing || link.input_ended() {
            return Poll::Ready(Ok(()));
        }
        if can_send && link.unwritten() > 0 {
            continue;
        }
        if is_paused {
            return Poll::Pending;
        }
        ready!(link.poll_read::<R>(cx))?;
    }
    cx.waker().wake_by_ref();
    Poll::Pending
}
