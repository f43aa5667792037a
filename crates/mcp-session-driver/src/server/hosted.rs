//! The entry for a host that has parsed HTTP itself, such as hyper.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};

use mcp_session_core::server::{Caller, Output, Reason, Refusal, RequestHead, Response, Screened};
pub use mcp_session_core::server::{LINGER, ResponseHead};

use super::exchange::Exchange;
#[cfg(feature = "websocket")]
pub use super::websocket::Upgrade;
use super::{Server, buffers};
use crate::clock;

thread_local!(static NEXT_HOME: Cell<usize> = const { Cell::new(0) });

/// A request whose head has been parsed, for [`Server::handle`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// The method, the target as the client sent it, and the headers.
    pub head: RequestHead,
    /// What the host knows of the sender. The authentication hook still runs, and what it says comes first.
    pub caller: Caller,
    /// Whether the host's own router chose the endpoint, so that [`Config::paths`](crate::Config::paths)
    /// does not apply.
    pub routed: bool,
}

impl Request {
    /// A request from an anonymous caller, which no router has seen.
    pub fn new(head: RequestHead) -> Self {
        Self {
            head,
            caller: Caller::default(),
            routed: false,
        }
    }
}

/// The body of a [`Request`]. A byte slice is one.
pub trait RequestBody {
    /// The length, where the request declares it.
    fn declared_len(&self) -> Option<usize>;

    /// Appends the next bytes to `buffer`, and says whether they were the last.
    fn poll_append(&mut self, cx: &mut Context<'_>, buffer: &mut Vec<u8>)
    -> Poll<io::Result<bool>>;
}

impl RequestBody for &[u8] {
    fn declared_len(&self) -> Option<usize> {
        Some(self.len())
    }

    fn poll_append(&mut self, _: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<io::Result<bool>> {
        buffer.extend_from_slice(std::mem::take(self));
        Poll::Ready(Ok(true))
    }
}

/// The body of a response. Dropping it before its end counts as a disconnect.
#[derive(Default)]
pub struct ResponseBody {
    ready: Vec<u8>,
    rest: Option<Exchange>,
}

impl ResponseBody {
    pub(super) fn whole(response: Response) -> (ResponseHead, Self) {
        let (head, ready) = response.into_parts();
        (head, Self { ready, rest: None })
    }

    /// Waits for the head. `None` if the exchange ends without one.
    pub(super) async fn after_head(exchange: Exchange) -> Option<(ResponseHead, Self)> {
        let (mut head, mut body) = (
            None,
            Self {
                ready: Vec::new(),
                rest: Some(exchange),
            },
        );
        poll_fn(|cx| {
            body.pull(cx, &mut head);
            if head.is_some() || body.rest.is_none() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        Some((head?, body))
    }

    /// The next bytes, or `None` at the end. Poll only when the client can take more: that is what makes
    /// a sender wait for a slow reader.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Vec<u8>>> {
        if self.ready.is_empty() {
            self.pull(cx, &mut None);
        }
        match std::mem::take(&mut self.ready) {
            chunk if !chunk.is_empty() => Poll::Ready(Some(chunk)),
            _ if self.rest.is_none() => Poll::Ready(None),
            _ => Poll::Pending,
        }
    }

    /// Whether every byte has been given.
    pub fn is_finished(&self) -> bool {
        self.ready.is_empty() && self.rest.is_none()
    }

    fn pull(&mut self, cx: &Context<'_>, head: &mut Option<ResponseHead>) {
        let Self { ready, rest } = self;
        rest.take_if(|exchange| {
            let now = clock::now();
            exchange.pull(cx.waker(), |endpoint, id| {
                loop {
                    match endpoint.poll_output(now, id, ready) {
                        Output::Head(first) => *head = Some(first),
                        output => return output == Output::End,
                    }
                }
            })
        });
    }
}

impl std::fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseBody")
            .field("is_finished", &self.is_finished())
            .finish_non_exhaustive()
    }
}

/// A body that is being read, with its share of the buffer budget.
struct Received<'s> {
    server: &'s Server,
    bytes: Vec<u8>,
    held: usize,
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        self.server.0.totals.hold(&mut self.held, 0);
    }
}

impl Server {
    /// Serves one request, with every check, hook and limit that a connection of our own gets. The server
    /// must have a runtime: see [`Self::attach`]. Dropping the future counts as a disconnect.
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
        let response = match self.route(request, body).await {
            Ok(exchange) => {
                self.wait_for_writing_turn().await;
                match ResponseBody::after_head(exchange).await {
                    Some(response) => return response,
                    None => Response::new(500),
                }
            }
            Err(response) => response,
        };
        ResponseBody::whole(self.0.gate.reply_to(&head, response))
    }

    /// Like [`Self::handle`], for a request that [wants a WebSocket](RequestHead::wants_websocket) on a
    /// connection that the host can hand over. The error is the response to send in place of the switch.
    #[cfg(feature = "websocket")]
    pub async fn handle_upgrade(
        &self,
        request: Request,
    ) -> Result<Upgrade, (ResponseHead, ResponseBody)> {
        let head = request.head.clone();
        let accept = |caller| {
            self.accept_upgrade(self.next_home(), &head, &caller)
                .map_err(|refusal| self.refuse(&head, &refusal))
        };
        let upgrade = self.identify(request, &mut &[][..]).await.and_then(accept);
        upgrade.map_err(|response| ResponseBody::whole(self.0.gate.reply_to(&head, response)))
    }

    /// The error is a response that needs no exchange.
    async fn route(
        &self,
        request: Request,
        body: &mut impl RequestBody,
    ) -> Result<Exchange, Response> {
        let head = request.head.clone();
        let refuse = |refusal| self.refuse(&head, &refusal);
        let caller = self.identify(request, body).await?;
        let mut received = self.receive(body, false).await.map_err(refuse)?;
        let now = clock::now();
        let admitted = self
            .0
            .gate
            .admit(now, head.clone(), &received.bytes, caller);
        buffers::take_back(&mut received.bytes);
        drop(received);
        self.open_exchange(now, &mut admitted.map_err(refuse)?, self.next_home())
            .map_err(refuse)
    }

    /// Who is calling the endpoint, if the head passes the gate and the authentication hook.
    async fn identify(
        &self,
        request: Request,
        body: &mut impl RequestBody,
    ) -> Result<Caller, Response> {
        let (
            Request {
                head,
                caller,
                routed,
            },
            gate,
        ) = (request, &self.0.gate);
        let refuse = |refusal| self.refuse(&head, &refusal);
        let len = body.declared_len();
        let screened = if routed {
            gate.screen_routed(&head, len)
        } else {
            gate.screen(&head, len)
        };
        match screened.map_err(refuse)? {
            Screened::Endpoint if self.0.hooks.authenticate.is_none() => Ok(caller),
            Screened::Endpoint => Ok(Box::pin(self.authenticate(head)).await?.or(caller)),
            Screened::Preflight(response) => Err(response),
            Screened::OtherPath => {
                let bytes =
                    std::mem::take(&mut self.receive(body, true).await.map_err(refuse)?.bytes);
                Err(Box::pin(self.answer_other_path(head.clone(), bytes))
                    .await
                    .unwrap_or_else(refuse))
            }
        }
    }

    fn refuse(&self, head: &RequestHead, refusal: &Refusal) -> Response {
        self.note_refusal(refusal);
        self.0.gate.refuse(head, refusal)
    }

    /// Requests that name no session take the shards in turn.
    fn next_home(&self) -> usize {
        NEXT_HOME.replace(NEXT_HOME.get().wrapping_add(1)) % self.0.shards.len()
    }

    async fn receive(
        &self,
        body: &mut impl RequestBody,
        other_path: bool,
    ) -> Result<Received<'_>, Refusal> {
        let (gate, totals) = (&self.0.gate, &self.0.totals);
        let mut received = Received {
            server: self,
            bytes: Vec::new(),
            held: 0,
        };
        let Received { bytes, held, .. } = &mut received;
        let mut stalled = None;
        poll_fn(|cx| {
            buffers::borrow_into(bytes);
            while let Poll::Ready(appended) = body.poll_append(cx, bytes) {
                let is_last = appended.map_err(|error| {
                    Reason::Framing.because(format!("the body broke off: {error}"))
                })?;
                if other_path {
                    gate.check_other_body(bytes.len())?;
                }
                if is_last {
                    return Poll::Ready(gate.check_body(bytes.len(), 0));
                }
                stalled = None;
                totals.hold(held, bytes.len());
                gate.check_body(bytes.len(), totals.buffered_bytes())?;
            }
            if bytes.is_empty() {
                buffers::take_back(bytes);
            }
            let stalled =
                stalled.get_or_insert_with(|| self.sleep(gate.config().limits.body_timeout));
            ready!(stalled.as_mut().poll(cx));
            Poll::Ready(Err(Refusal::timed_out()))
        })
        .await?;
        Ok(received)
    }
}
