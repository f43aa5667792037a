//! The entry for a host that has parsed HTTP itself, such as hyper.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};

use mcp_session_core::server::{
    Caller, Output, Reason, Received, Refusal, RequestHead, Response, Screened, Unidentified,
    Upload,
};
pub use mcp_session_core::server::{LINGER, ResponseHead};
use mcp_session_core::{Grace, Time};

use super::exchange::Exchange;
use super::lifecycle::Registration;
#[cfg(feature = "websocket")]
pub use super::websocket::Upgrade;
use super::{Server, buffers, intake, trace, turns};
use crate::clock;
use crate::runtime::BoxFuture;
use crate::wait::yield_now;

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

    /// Appends the next bytes to `buffer`, and gives true if they were the last.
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
        let mut head = None;
        let mut body = Self {
            ready: Vec::new(),
            rest: Some(exchange),
        };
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
        let Some(exchange) = &mut self.rest else {
            return;
        };
        let has_ended = exchange.pull_response(cx.waker(), clock::now(), |poll| {
            loop {
                match poll(&mut self.ready) {
                    Output::Head(first) => *head = Some(first),
                    output => return output == Output::End,
                }
            }
        });
        if has_ended {
            self.rest = None;
        }
    }
}

impl std::fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseBody")
            .field("is_finished", &self.is_finished())
            .finish_non_exhaustive()
    }
}

/// Serves one request. The error is a response that needs no exchange.
pub(super) async fn serve(
    server: &Server,
    request: Request,
    body: &mut impl RequestBody,
) -> Result<(ResponseHead, ResponseBody), Response> {
    let head = request.head.clone();
    let refuse = |refusal| intake::refuse(server, &head, &refusal);
    let upload = match screen(server, &request, body.declared_len())? {
        Screened::Endpoint(unidentified) => {
            let caller = authenticate(server, &unidentified, request.caller).await?;
            unidentified.identify(&server.0.gate, caller)
        }
        Screened::OtherPath(upload) => upload,
        Screened::Preflight(response) => {
            trace::answered(&head, response.head());
            return Err(response);
        }
    };
    let mut admitted = match receive(server, upload, body).await.map_err(refuse)? {
        Received::Admitted(admitted) => admitted,
        Received::OtherPath(_, body) => {
            let answer = intake::answer_other_path(server, &head, body);
            return Err(Box::pin(intake::within_hook_timeout(server, &head, answer)).await?);
        }
    };
    let now = clock::now();
    let exchange = Exchange::open(server, now, &mut admitted, next_home(server));
    drop(admitted);
    let exchange = exchange.map_err(|refusal| server.0.gate.refuse(&head, &refusal))?;
    if poll_fn(|cx| Poll::Ready(turns::should_yield_before_writing(server, cx.waker(), now))).await
    {
        yield_now().await;
    }
    let response = ResponseBody::after_head(exchange).await;
    response.ok_or_else(|| Response::new(500))
}

/// Agrees to a switch to WebSocket. The error is the response to send in its place.
#[cfg(feature = "websocket")]
pub(super) async fn upgrade(server: &Server, request: Request) -> Result<Upgrade, Response> {
    let Screened::Endpoint(unidentified) = screen(server, &request, Some(0))? else {
        // It is for another path, where it is a request like any other.
        return Err(match serve(server, request, &mut &[][..]).await {
            Err(response) => response,
            Ok(_) => Response::new(500),
        });
    };
    let caller = authenticate(server, &unidentified, request.caller).await?;
    unidentified
        .upgrade(caller)
        .and_then(|upgrade| Upgrade::agree(server, next_home(server), &upgrade))
        .map_err(|refusal| intake::refuse(server, &request.head, &refusal))
}

fn screen(server: &Server, request: &Request, len: Option<usize>) -> Result<Screened, Response> {
    if !server.is_attached() {
        let cause = "the server has no runtime: call `Server::attach` before `Server::handle`";
        tracing::error!("{cause}");
        return Err(Response::new(500).body("text/plain", cause));
    }
    let screened = if request.routed {
        server.0.gate.screen_routed(&request.head, len)
    } else {
        server.0.gate.screen(&request.head, len)
    };
    screened.map_err(|refusal| intake::refuse(server, &request.head, &refusal))
}

/// Adds what the hook says of the caller to what the host has `seen`.
async fn authenticate(
    server: &Server,
    request: &Unidentified,
    seen: Caller,
) -> Result<Caller, Response> {
    let head = request.head();
    if let Some(caller) = intake::recognize(server, head, clock::now()) {
        return Ok(caller.or(seen));
    }
    let verdict = intake::within_hook_timeout(server, head, intake::authenticate(server, head));
    Ok(Box::pin(verdict).await??.or(seen))
}

/// Requests that name no session take the shards in turn.
fn next_home(server: &Server) -> usize {
    let turn = NEXT_HOME.get();
    NEXT_HOME.set(turn.wrapping_add(1));
    turn % server.0.shards.len()
}

/// Reads `body` to its end, and passes the request through the rest of the gate.
async fn receive(
    server: &Server,
    upload: Upload,
    body: &mut impl RequestBody,
) -> Result<Received, Refusal> {
    let mut reader = BodyReader {
        server,
        upload,
        registration: None,
        stall: None,
    };
    let mut last = poll_fn(|cx| reader.poll(cx, body)).await?;
    if turns::should_yield_after_reading(reader.upload.buffered() + last.len()) {
        yield_now().await;
    }
    let received = reader.upload.finish(clock::now(), &server.0.gate, &last);
    buffers::take_back(&mut last);
    received
}

struct BodyReader<'s> {
    server: &'s Server,
    upload: Upload,
    /// Only a body that comes in pieces needs one.
    registration: Option<Box<Registration>>,
    stall: Option<Stall>,
}

/// A wait for the next piece of a body.
struct Stall {
    deadline: Time,
    grace: Grace,
    timer: BoxFuture<()>,
}

impl BodyReader<'_> {
    /// Pushes each piece into the upload, except the last, which it gives.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut impl RequestBody,
    ) -> Poll<Result<Vec<u8>, Refusal>> {
        let mut piece = buffers::borrow();
        self.account(cx)?;
        while let Poll::Ready(appended) = body.poll_append(cx, &mut piece) {
            let broken = |error| Reason::Framing.because(format!("the body broke off: {error}"));
            if appended.map_err(broken)? {
                return Poll::Ready(Ok(piece));
            }
            self.upload
                .push(clock::now(), &self.server.0.gate, &piece)?;
            piece.clear();
            self.stall = None;
            self.account(cx)?;
        }
        buffers::take_back(&mut piece);
        self.poll_stall(cx).map(Err)
    }

    /// Counts the body against the buffer budget, and fails if it must give way.
    fn account(&mut self, cx: &Context<'_>) -> Result<(), Refusal> {
        let bytes = self.upload.buffered();
        if bytes == 0 && self.registration.is_none() {
            return Ok(());
        }
        let registration = self.registration.get_or_insert_with(|| {
            let holder = self.upload.holder(&self.server.0.gate);
            Box::new(Registration::for_upload(self.server, holder))
        });
        registration.watch(cx);
        registration.hold(bytes, bytes);
        match registration.take_eviction() {
            Some(limit) => Err(Refusal::overloaded(limit.name())),
            None => Ok(()),
        }
    }

    /// Gives the refusal, once the body has made no progress for too long.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Refusal> {
        let server = self.server;
        let stall = self.stall.get_or_insert_with(|| {
            let patience = self.upload.patience(&server.config().limits);
            Stall {
                deadline: clock::now() + patience,
                grace: Grace::default(),
                timer: server.sleep(patience),
            }
        });
        loop {
            ready!(stall.timer.as_mut().poll(cx));
            let now = clock::now();
            if stall.grace.has_passed(now, stall.deadline) {
                return Poll::Ready(self.upload.time_out(now, &server.0.gate));
            }
            stall.timer = server.sleep(stall.grace.extend(stall.deadline) - now);
        }
    }
}
