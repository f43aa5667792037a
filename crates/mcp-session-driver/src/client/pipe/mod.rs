//! The client on a pipe: a child process, any other byte stream, or a WebSocket.

mod child;
#[cfg(feature = "websocket")]
mod websocket;

use std::future::poll_fn;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mcp_session_core::client::PipeClient;
use mcp_session_core::pipe::Lines;

use self::child::{Child, Ending, Program};
use super::Client;
use super::prelude::{Error, Options};
use super::state::{Shared, register};
use super::transport::{Transport, pipe_id};
use crate::alarm::Alarm;
use crate::clock;
use crate::pipe::{Framing, Link};
use crate::runtime::{Blocking, Runtime, Socket};

/// How long the last messages may take to go out, and a server that is not our child to close its side.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Reads in a row before other tasks get a turn.
const READS_PER_TURN: usize = 16;

impl<R: Runtime + Default> Client<R> {
    /// Starts `command`, and speaks to it over its standard input and output.
    ///
    /// Closing the client closes the child's input. A child that stays gets SIGTERM after 2 s, and is killed
    /// after 2 s more. One that crashes is started again, which [`Event::SessionRenewed`](super::Event) reports.
    pub async fn spawn(command: Command, options: Options) -> Result<Self, Error> {
        Self::spawn_on(R::default(), command, options).await
    }
}

impl<R: Runtime> Client<R> {
    /// Like [`Self::spawn`], on the given runtime.
    pub async fn spawn_on(runtime: R, command: Command, options: Options) -> Result<Self, Error> {
        let mut program = Program::new(command);
        let first = program.start()?;
        Self::start_pipe(runtime, options, |shared| supervise(shared, program, first))?
            .connected()
            .await
    }

    /// Speaks over any byte stream, one message to a line. This is what an adapter's `connect_pipe` calls.
    pub async fn connect_pipe_on(
        runtime: R,
        socket: impl Socket,
        options: Options,
    ) -> Result<Self, Error> {
        Self::over(runtime, lines(socket, &options), options).await
    }

    #[cfg(feature = "websocket")]
    pub(super) async fn connect_websocket(
        runtime: R,
        url: &str,
        options: Options,
    ) -> Result<Self, Error> {
        let link = websocket::open(&runtime, url, &options).await?;
        Self::over(runtime, link, options).await
    }

    async fn over(
        runtime: R,
        link: Link<impl Socket, impl Framing>,
        options: Options,
    ) -> Result<Self, Error> {
        Self::start_pipe(runtime, options, async |shared| {
            carry(&shared, link, None).await.cause
        })?
        .connected()
        .await
    }

    /// `run` carries the messages, and gives the cause of its end.
    fn start_pipe<F: Future<Output = String> + Send + 'static>(
        runtime: R,
        options: Options,
        run: impl FnOnce(Arc<Shared<R>>) -> F,
    ) -> Result<Self, Error> {
        let core = PipeClient::new(options.config.clone(), clock::seed(), clock::now());
        let shared = Shared::start(runtime, Transport::Pipe(core), options, &[])?;
        shared.lock().links.insert(pipe_id(), Default::default());
        let (client, running) = (Self::new(shared.clone()), run(shared.clone()));
        client.shared().runtime.spawn(async move {
            let cause = running.await;
            shared.with(|state, now| {
                state
                    .core
                    .pipe()
                    .map(|core| core.handle_closed(&cause, now))
            });
        });
        Ok(client)
    }
}

fn lines<S: Socket>(socket: S, options: &Options) -> Link<S, Lines> {
    Link::new(
        socket,
        Lines::new(options.config.max_message_bytes),
        Vec::new(),
    )
}

/// Carries messages to one process after another, for as long as the core wants a new one.
async fn supervise<R: Runtime>(
    shared: Arc<Shared<R>>,
    mut program: Program,
    mut next: (Child, Blocking),
) -> String {
    loop {
        let Ending { cause, is_crash } =
            carry(&shared, lines(next.1, &shared.options), Some(next.0)).await;
        let restarts = shared.with(|state, now| {
            state
                .core
                .pipe()
                .is_some_and(|core| core.handle_exit(&cause, is_crash, now))
        });
        if !restarts || !poll_fn(|cx| poll_restart(&shared, cx)).await {
            return cause;
        }
        tracing::warn!(cause, "starting an MCP server again");
        match program.start() {
            Ok(started) => next = started,
            Err(error) => return error.to_string(),
        }
    }
}

/// Waits out the core's back-off. `false` if the client closes first.
fn poll_restart<R: Runtime>(shared: &Shared<R>, cx: &Context<'_>) -> Poll<bool> {
    let state = &mut *shared.lock();
    match state
        .core
        .pipe()
        .filter(|core| !core.is_closing())
        .zip(state.links.get_mut(pipe_id()))
    {
        Some((core, link)) if !core.wants_to_send() => {
            link.is_full = false;
            register(&mut link.waker, cx);
            Poll::Pending
        }
        open => Poll::Ready(open.is_some()),
    }
}

/// Moves messages until the pipe ends, then closes it and sees its process off.
async fn carry<R: Runtime>(
    shared: &Arc<Shared<R>>,
    mut link: Link<impl Socket, impl Framing>,
    child: Option<Child>,
) -> Ending {
    let ended = poll_fn(|cx| pump(shared, &mut link, cx)).await;
    let cause = ended.map_or_else(
        |error| error.to_string(),
        |()| "the server closed the pipe".into(),
    );

    let (mut alarm, deadline) = (
        Alarm::new(shared.runtime.clone()),
        clock::now() + CLOSE_TIMEOUT,
    );
    let mut in_time = |cx: &mut Context<'_>, is_done: bool| {
        if is_done || alarm.is_late(cx, deadline) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    };
    link.say_goodbye();
    poll_fn(|cx| {
        let is_done = link.poll_close(cx).is_ready();
        in_time(cx, is_done)
    })
    .await;
    let mut exit = child.map(|child| Box::pin(child.end()));
    // A server that cannot write its last output may never get to exit.
    poll_fn(|cx| {
        let is_done = link.poll_linger(cx).is_ready();
        match &mut exit {
            Some(exit) => exit.as_mut().poll(cx),
            None => in_time(cx, is_done).map(|()| Ending {
                cause: cause.clone(),
                is_crash: false,
            }),
        }
    })
    .await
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
            let Some(core) = state.core.pipe() else {
                return Ok((true, false));
            };
            while let Some(taken) = link.pop(|incoming| core.handle_message(incoming, now))? {
                taken.unwrap_or_else(
                    |error| tracing::warn!(%error, "skipped a message from an MCP server"),
                );
            }
            let is_closing = core.is_closing();
            if can_send || is_closing {
                link.send(|out| core.poll_send(out, now));
            }
            let Some(it) = state.links.get_mut(pipe_id()) else {
                return Ok((true, false));
            };
            it.is_full = !can_send;
            register(&mut it.waker, cx);
            state.drain(Some(pipe_id()), now);
            io::Result::Ok((
                is_closing,
                state.links.get(pipe_id()).is_some_and(|it| it.is_paused),
            ))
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
