//! The client on a pipe: a child process, any other byte stream, or a WebSocket.

mod carrier;
mod child;
#[cfg(feature = "websocket")]
mod websocket;

use std::future::poll_fn;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll};

use mcp_session_core::client::PipeClient;
use mcp_session_core::pipe::Lines;

use self::carrier::Carrier;
pub use self::child::ChildPipes;
use self::child::{Child, Ending, Program};
use super::Client;
use super::prelude::{Error, Options};
use super::shared::Shared;
use super::transport::{ChannelId, Core};
use crate::clock;
use crate::pipe::{FramedSocket, Framing};
use crate::runtime::{Runtime, Socket};

impl<R: Runtime + Default> Client<R> {
    /// Starts `command`, and speaks to it over its standard input and output.
    ///
    /// Closing the client closes the child's input. A process tree that stays gets SIGTERM after 2 s, and is
    /// killed after 2 s more. One that crashes is started again, which [`Event::SessionRenewed`](super::Event) reports.
    pub async fn spawn(command: Command, options: Options) -> Result<Self, Error> {
        Self::spawn_on(R::default(), command, options).await
    }
}

impl<R: Runtime> Client<R> {
    /// Like [`Self::spawn`], on the given runtime.
    pub async fn spawn_on(runtime: R, command: Command, options: Options) -> Result<Self, Error> {
        let mut program = Program::new(command);
        let first = program.start(&runtime)?;
        Self::start_pipe(runtime, options, |shared| supervise(shared, program, first))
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
        let framed = websocket::open(&runtime, url, &options).await;
        let framed = framed.map_err(|error| error.at_step("WebSocket upgrade"))?;
        Self::over(runtime, framed, options).await
    }

    async fn over(
        runtime: R,
        framed: FramedSocket<impl Socket, impl Framing>,
        options: Options,
    ) -> Result<Self, Error> {
        let carry = async |shared| Carrier::new(shared, framed).run().await;
        Self::start_pipe(runtime, options, carry).connected().await
    }

    /// `run` carries the messages, and gives the cause of its end.
    fn start_pipe<F: Future<Output = String> + Send + 'static>(
        runtime: R,
        options: Options,
        run: impl FnOnce(Arc<Shared<R>>) -> F,
    ) -> Self {
        let core = PipeClient::new(options.core_config(), clock::seed(), clock::now());
        let shared = Shared::start(runtime, Core::Pipe(Box::new(core)), options, &[]);
        let client = Self::new(shared.clone());
        let running = run(shared.clone());
        client.shared().runtime().spawn(async move {
            let cause = running.await;
            shared.with(|state, now| state.pipe().map(|core| core.handle_closed(&cause, now)));
        });
        client
    }
}

fn lines<S: Socket>(socket: S, options: &Options) -> FramedSocket<S, Lines> {
    FramedSocket::new(
        socket,
        Lines::new(options.config.max_message_bytes),
        Vec::new(),
    )
}

/// Carries messages to one process after another, for as long as the core wants a new one.
async fn supervise<R: Runtime>(
    shared: Arc<Shared<R>>,
    mut program: Program,
    mut next: (Child, Box<dyn Socket>),
) -> String {
    loop {
        let (child, socket) = next;
        let carrier = Carrier::new(shared.clone(), lines(socket, shared.options()));
        let Ending { cause, is_crash } = carrier.run_with(child).await;
        let restarts = shared.with(|state, now| {
            state
                .pipe()
                .is_some_and(|core| core.handle_exit(&cause, is_crash, now))
        });
        if !restarts || !poll_fn(|cx| poll_restart(&shared, cx)).await {
            return cause;
        }
        tracing::warn!(cause, "starting an MCP server again");
        match program.start(shared.runtime()) {
            Ok(started) => next = started,
            Err(error) => return error.to_string(),
        }
    }
}

/// Waits out the core's back-off. `false` if the client closes first.
fn poll_restart<R: Runtime>(shared: &Shared<R>, cx: &Context<'_>) -> Poll<bool> {
    let mut state = shared.lock();
    if let Some(channel) = state.watch_channel(ChannelId::Pipe, cx) {
        channel.set_full(false);
    }
    match state.pipe() {
        Some(core) if core.is_closing() => Poll::Ready(false),
        Some(core) if !core.wants_to_send() => Poll::Pending,
        core => Poll::Ready(core.is_some()),
    }
}
