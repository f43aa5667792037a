//! The ways to run a server, for adapters and hosts, and how to stop it.

use std::future::{pending, poll_fn};
use std::io;
use std::net::SocketAddr;
use std::task::Poll;

use mcp_session_core::pipe::Lines;
use mcp_session_core::server::{Caller, Phase, RequestHead, Response};

#[cfg(feature = "websocket")]
use super::hosted::Upgrade;
use super::hosted::{self, Request, RequestBody, ResponseBody, ResponseHead};
use super::lifecycle::{self, Registration};
use super::pipe::{self, OpenPipe};
use super::{Server, accept, intake};
use crate::clock;
use crate::pipe::FramedSocket;
use crate::runtime::{Listener, Runtime, Socket};
use crate::wait::unless;

impl Server {
    /// Serves connections from `listener` until [`Self::shut_down`] has drained them. This is what
    /// an adapter's `serve` calls.
    pub async fn serve_on<R: Runtime, Peer: Into<Option<SocketAddr>>>(
        &self,
        runtime: R,
        listener: impl Listener<Peer>,
    ) {
        self.attach(&runtime);
        unless(accept::run(self, runtime, listener), self.drain()).await;
    }

    /// Serves one client on a byte stream, one message to a line. This is what an adapter's
    /// `serve_stdio` and `serve_pipe` call.
    ///
    /// It returns once the input has ended and every call has its response, or once
    /// [`Self::shut_down`] has drained it. Whoever can write to the stream is `caller`: the
    /// authentication hook does not run.
    pub async fn serve_pipe_on<R: Runtime>(
        &self,
        runtime: R,
        socket: impl Socket,
        caller: Caller,
    ) -> io::Result<()> {
        self.attach(&runtime);
        let lifecycle = &self.0.lifecycle;
        let head = RequestHead::default();
        let holder = self.0.gate.holder_of(&head, &caller);
        let registration = Registration::for_connection(self, holder);
        let shard = lifecycle.connections() % self.0.shards.len();
        let open_pipe = OpenPipe::new(self, shard, &head, &caller).map_err(io::Error::other)?;
        let lines = Lines::new(self.config().limits.message_bytes);
        let framed = FramedSocket::new(socket, lines, Vec::new());

        // There may be no accept loop to see a shutdown through. The registration wakes this task
        // when one begins.
        let draining = async {
            poll_fn(|_| match lifecycle.phase() {
                Phase::Serving => Poll::Pending,
                _ => Poll::Ready(()),
            })
            .await;
            self.drain().await;
            pending::<()>().await;
        };
        let served = unless(
            draining,
            pipe::run(runtime, registration, open_pipe, framed),
        )
        .await;
        served.unwrap_or(Ok(()))
    }

    /// Serves one request, with every check, hook and limit that a connection of our own gets. The
    /// server must have a runtime: see [`Self::attach`]. Dropping the future counts as a disconnect.
    ///
    /// ```
    /// use mcp_session_driver::hosted::Request;
    /// use mcp_session_driver::{RequestHead, Server};
    ///
    /// async fn ping(server: &Server) -> u16 {
    ///     let head = RequestHead::new("POST", "/mcp", [("content-type", &b"application/json"[..])]);
    ///     let mut body = &br#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#[..];
    ///     let (head, _body) = server.handle(Request::new(head), &mut body).await;
    ///     head.status()
    /// }
    /// ```
    pub async fn handle(
        &self,
        request: Request,
        body: &mut impl RequestBody,
    ) -> (ResponseHead, ResponseBody) {
        let head = request.head.clone();
        let served = hosted::serve(self, request, body).await;
        served.unwrap_or_else(|response| ResponseBody::whole(self.0.gate.reply_to(&head, response)))
    }

    /// Like [`Self::handle`], for a request that [wants a WebSocket](RequestHead::wants_websocket)
    /// on a connection that the host can hand over. The error is the response to send in place of
    /// the switch.
    #[cfg(feature = "websocket")]
    pub async fn handle_upgrade(
        &self,
        request: Request,
    ) -> Result<Upgrade, (ResponseHead, ResponseBody)> {
        let head = request.head.clone();
        let upgrade = hosted::upgrade(self, request).await;
        upgrade.map_err(|response| ResponseBody::whole(self.0.gate.reply_to(&head, response)))
    }

    /// Starts to drain, and returns at once; `serve` returns when that is done.
    ///
    /// New calls get 503, listen streams close and subscriptions get their result. Running calls
    /// have until [`Limits::drain_timeout`](crate::Limits::drain_timeout), and then fail with an
    /// error.
    pub fn shut_down(&self) {
        // The phase comes first, so that a WebSocket which ends now can say why.
        self.0.lifecycle.enter(Phase::Draining);
        self.each_shard(|shard| shard.endpoint.shut_down(clock::now()));
    }

    /// Whether [`Self::shut_down`] has been called. A readiness check should fail from then on.
    pub fn is_draining(&self) -> bool {
        self.0.lifecycle.phase() != Phase::Serving
    }

    /// Waits for [`Self::shut_down`], and sees it through. An adapter's `serve` does this; a host
    /// that calls [`Self::handle`] stops accepting connections once it returns.
    pub async fn drain(&self) {
        lifecycle::drain(self).await;
    }

    /// Runs the authentication hook, for a request that another node has passed on.
    pub(super) async fn authenticate(&self, head: RequestHead) -> Result<Caller, Response> {
        intake::within_hook_timeout(self, &head, intake::authenticate(self, &head)).await?
    }
}
