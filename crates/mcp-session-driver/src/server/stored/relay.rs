//! Passes a request to the node that owns its session, and the response back. Each piece is sent only
//! once the one before has been taken, so a slow client holds up its sender as it would on one node.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::Poll;

use mcp_session_core::server::{Caller, Reason, Refusal, RequestHead};
use serde::{Deserialize, Serialize};

use super::detour::Detour;
use super::links::Link;
use super::until;
use crate::clock;
use crate::server::Server;
use crate::server::exchange::Exchange;
use crate::server::hosted::ResponseBody;
use crate::store::NodeId;

const PIECE_BYTES: usize = 256 * 1024;

/// What travels on a link. Those that carry a piece of a body have it after them.
#[derive(Serialize, Deserialize)]
pub(super) enum Part {
    Request(Box<Request>),
    RequestBody,
    /// The first has the head.
    Response {
        head: Option<Head>,
        is_last: bool,
    },
    /// The last piece has been taken.
    More,
    /// Nothing ran: the session is not this node's to serve.
    Declined,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    method: String,
    target: String,
    headers: Vec<(String, String)>,
    body_len: usize,
    principal: Option<String>,
    peer: Option<SocketAddr>,
    /// An extension cannot travel, so the owner's own authentication hook has to make it again.
    has_extension: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    status: u16,
    headers: Vec<(String, String)>,
    is_stream: bool,
}

fn owned<'n, 'v>(headers: impl Iterator<Item = (&'n str, &'v str)>) -> Vec<(String, String)> {
    headers
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// How far a relayed request came.
enum Ending {
    NotTaken,
    Unanswered,
    BrokenOff,
    Over,
}

impl Detour {
    /// Says whether the exchange is settled. If not, the request can safely be tried again.
    pub(super) async fn relay_to(&self, owner: NodeId) -> bool {
        let link = Link::open(self.server.stored(), owner);
        match self.converse(&link).await {
            Ending::NotTaken => return false,
            Ending::Unanswered if self.request.parts().0.method() == "GET" => return false,
            Ending::Unanswered | Ending::BrokenOff => {
                tracing::warn!(session = ?self.request.resolution().session(), "lost the node that served a relayed request");
                self.server.with_shard(self.shard, |shard| {
                    shard.endpoint.interrupt(clock::now(), self.id)
                });
            }
            Ending::Over => {}
        }
        true
    }

    async fn converse(&self, link: &Link) -> Ending {
        let (head, body, caller) = self.request.parts();
        let request = Request {
            method: head.method().into(),
            target: head.target().into(),
            headers: owned(head.headers()),
            body_len: body.len(),
            principal: caller.principal.as_deref().map(String::from),
            peer: caller.peer,
            has_extension: caller.extension.is_some(),
        };
        let mut pieces = body.chunks(PIECE_BYTES);
        match link
            .send(
                Part::Request(request.into()),
                pieces.next().unwrap_or_default(),
            )
            .await
        {
            Ok(true) => {}
            Ok(false) => return Ending::NotTaken,
            Err(_) => return Ending::Unanswered,
        }
        // A body of known length is gathered whole: cut short, it would leave its client waiting.
        let (mut whole, mut is_streaming) = (None::<(Head, Vec<u8>)>, false);
        loop {
            let Some(part) = until(self.client_leaves(), link.receive()).await else {
                return Ending::Over;
            };
            match part {
                Some((Part::More, _)) => {
                    drop(link.send(Part::RequestBody, pieces.next().unwrap_or_default()))
                }
                Some((Part::Declined, _)) => return Ending::NotTaken,
                Some((Part::Response { head, is_last }, bytes)) => {
                    match head {
                        Some(head) if head.is_stream => {
                            self.give_head(&head, None);
                            is_streaming = true;
                        }
                        Some(head) => whole = Some((head, Vec::new())),
                        None => {}
                    }
                    match &mut whole {
                        Some((_, body)) => body.extend(bytes),
                        None => self.server.with_shard(self.shard, |shard| {
                            shard.endpoint.relay_events(self.id, &bytes, is_last)
                        }),
                    }
                    if is_last {
                        if let Some((head, body)) = whole {
                            self.give_head(&head, Some(body));
                        }
                        link.finish();
                        return Ending::Over;
                    }
                    if !self.wait_for_client(true).await {
                        return Ending::Over;
                    }
                    drop(link.send(Part::More, &[]));
                }
                _ if pieces.len() > 0 => return Ending::NotTaken,
                _ => {
                    return if is_streaming {
                        Ending::BrokenOff
                    } else {
                        Ending::Unanswered
                    };
                }
            }
        }
    }

    fn give_head(&self, head: &Head, body: Option<Vec<u8>>) {
        let headers = head.headers.iter().map(|(name, value)| (&**name, &**value));
        self.server.with_shard(self.shard, |shard| {
            shard
                .endpoint
                .relay_head(self.id, head.status, headers, body)
        });
    }
}

impl Server {
    /// The owner's side of a link.
    pub(super) async fn serve_relayed(self, link: Link) {
        self.answer_relayed(&link).await;
    }

    /// `None` if the other node has gone, or its client has.
    async fn answer_relayed(&self, link: &Link) -> Option<()> {
        let (Part::Request(request), mut body) = link.receive().await? else {
            return None;
        };
        while body.len()
            < request
                .body_len
                .min(self.config().limits.message_bytes.saturating_add(1))
        {
            drop(link.send(Part::More, &[]));
            body.extend(link.receive().await?.1);
        }
        let headers = request
            .headers
            .iter()
            .map(|(name, value)| (&**name, value.as_bytes()));
        let request_head = RequestHead::new(&request.method, &request.target, headers);
        let (head, mut body) = match self.open_relayed(*request, &request_head, body).await {
            Ok(Some(exchange)) => {
                until(link.receive(), ResponseBody::after_head(exchange)).await??
            }
            Err(refusal)
                if !matches!(
                    refusal.reason(),
                    Reason::ShuttingDown | Reason::StoreUnavailable
                ) =>
            {
                self.note_refusal(&refusal);
                ResponseBody::whole(self.0.gate.refuse(&request_head, &refusal))
            }
            Ok(None) | Err(_) => return last(link, Part::Declined, &[]).await,
        };
        let is_stream = head.content_length().is_none();
        let mut head = Some(Head {
            status: head.status(),
            headers: owned(head.headers()),
            is_stream,
        });
        loop {
            let next = poll_fn(|cx| match body.poll_chunk(cx) {
                Poll::Pending if head.is_some() => Poll::Ready(None),
                polled => polled,
            });
            let bytes = until(link.receive(), next).await?.unwrap_or_default();
            let part = Part::Response {
                head: head.take(),
                is_last: body.is_finished(),
            };
            if body.is_finished() {
                return last(link, part, &bytes).await;
            }
            drop(link.send(part, &bytes));
            link.receive().await?;
        }
    }

    /// `None` if another node has the session after all.
    async fn open_relayed(
        &self,
        request: Request,
        head: &RequestHead,
        body: Vec<u8>,
    ) -> Result<Option<Exchange>, Refusal> {
        let mut caller = Caller::default();
        if request.has_extension {
            let turned_down = |_| {
                Reason::Unauthenticated.because("the session's node turned the credentials down")
            };
            caller = self.authenticate(head.clone()).await.map_err(turned_down)?;
        }
        (caller.principal, caller.peer) = (request.principal.map(Into::into), request.peer);
        let request = self
            .0
            .gate
            .admit(clock::now(), head.clone(), &body, caller)?;
        drop(body);
        let Some(shard) = request
            .resolution()
            .session()
            .map(|session| self.shard_of(session))
        else {
            return Ok(None);
        };
        let id = self.with_shard(shard, |shard| shard.endpoint.defer(clock::now(), &request));
        let exchange = Exchange::new(self, shard, id);
        let mut detour = Detour {
            server: self.clone(),
            shard,
            id,
            request,
        };
        Ok(detour
            .serve_here(detour.deadline())
            .await?
            .is_none()
            .then_some(exchange))
    }
}

/// Waits until the part has gone, since a shutdown waits for that. If it may not have, the other node is told.
async fn last(link: &Link, part: Part, bytes: &[u8]) -> Option<()> {
    link.send(part, bytes).await.ok().map(|_| link.finish())
}
